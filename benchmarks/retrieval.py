"""Retrieval's quality and speed, beside llama-index-core with the same embedding model.

    uv run --group bench python benchmarks/retrieval.py DATA [--rows NAME ...] [--model SPEC]

DATA holds a folder for each judged collection, and `xquad/` with `articles/` and `questions.jsonl`.
The table goes to stdout a row at a time. Run it on an idle machine.

A collection is in BEIR's layout: `corpus.jsonl` (`_id`, `title`, `text`), `queries.jsonl` (`_id`,
`text`), and `qrels/test.tsv` or `qrels.tsv` (`query-id`, `corpus-id`, `score`, under a header).
BEIR's own, such as SciFact, come so from https://github.com/beir-cellar/beir. Cranfield, CISI, MED,
CACM, TIME and LISA are at http://ir.dcs.gla.ac.uk/resources/test_collections/ in older layouts:
convert each document's title and abstract, each query's text, and the judgements.
"""

import argparse
import csv
import json
import math
import random
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from hashlib import sha256
from pathlib import Path
from statistics import mean, median

import numpy as np

import treadle

Row = tuple[str, str, str, str]  # the work, treadle's figure, LlamaIndex's, and the target

RANKED = 50  # chunks, enough to come from ten documents
RERANKED = 20  # chunks
SYNCED = 10_000  # files
PROMPT = (
    "Answer the question from the text alone, in a few words.\n\n"
    "Text:\n{text}\n\nQuestion: {question}"
)


class Remembered(treadle.HuggingFaceEmbedding):
    """The default model, with its vectors kept in a folder. No timed row uses it."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder / self.model_name
        self.folder.mkdir(parents=True, exist_ok=True)

    def _get_text_embedding(self, text: str) -> list[float]:
        file = self.folder / sha256(text.encode()).hexdigest()
        if file.exists() and (kept := np.fromfile(file, np.float32).tolist()):
            return kept
        vector = super()._get_text_embedding(text)
        np.array(vector, np.float32).tofile(file)
        return vector

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._get_text_embedding(query)


def default_splitter(**sizes):
    """LlamaIndex's, with its own sentence tokenizer.

    Left to itself, it also loads stop words that it doesn't use, and NLTK refuses that file where
    uv has hard-linked it.
    """
    from llama_index.core.node_parser import SentenceSplitter
    from llama_index.core.node_parser.text.utils import split_by_sentence_tokenizer_internal
    from nltk.tokenize import PunktSentenceTokenizer

    sentences = partial(split_by_sentence_tokenizer_internal, tokenizer=PunktSentenceTokenizer())
    return SentenceSplitter(chunking_tokenizer_fn=sentences, **sizes)


def llama_index(texts: dict[str, str], model: treadle.BaseEmbedding, metadata: dict | None = None):
    """LlamaIndex's default index of these texts, on a treadle embedding model."""
    from llama_index.core import Document, VectorStoreIndex
    from llama_index.core.embeddings import BaseEmbedding

    class Wrapped(BaseEmbedding):
        def _get_text_embedding(self, text):
            return model.get_text_embedding(text)

        def _get_query_embedding(self, query):
            return model.get_query_embedding(query)

        async def _aget_query_embedding(self, query):
            return await model.aget_query_embedding(query)

    about = metadata or {}
    documents = [Document(text=t, id_=id_, metadata=about.get(id_, {})) for id_, t in texts.items()]
    stages = [default_splitter()]
    return VectorStoreIndex.from_documents(documents, embed_model=Wrapped(), transformations=stages)


def json_lines(file: Path) -> list[dict]:
    return [json.loads(line) for line in file.read_text("utf-8").splitlines()]


@cache
def corpus(collection: Path) -> dict[str, str]:
    """Each document's text, led by its title unless it already is."""
    texts = {}
    for row in json_lines(collection / "corpus.jsonl"):
        title, text = row.get("title", ""), row["text"]
        if whole := (text if text.startswith(title) else f"{title} {text}").strip():
            texts[row["_id"]] = whole
    return texts


@cache
def corpus_index(collection: Path, vectors: Path) -> treadle.VectorStoreIndex:
    documents = [treadle.Document(text=text, id_=name) for name, text in corpus(collection).items()]
    return treadle.VectorStoreIndex.from_documents(documents, embed_model=Remembered(vectors))


def judged(collection: Path) -> list[tuple[str, dict[str, int]]]:
    """Each query that has a relevant document, with the grades of those by id."""
    grades: dict[str, dict[str, int]] = defaultdict(dict)
    qrels = collection / "qrels/test.tsv"
    with (qrels if qrels.exists() else collection / "qrels.tsv").open() as file:
        for row in csv.DictReader(file, delimiter="\t"):
            if int(row["score"]) > 0:
                grades[row["query-id"]][row["corpus-id"]] = int(row["score"])
    queries = json_lines(collection / "queries.jsonl")
    return [(query["text"], grades[query["_id"]]) for query in queries if query["_id"] in grades]


def ndcg_at_10(collection: Path, search: Callable[[str], list]) -> float:
    """The mean over the queries, with the grades as gains. A document ranks as its best chunk."""

    def dcg(gains: list[int]) -> float:
        return sum(gain / math.log2(rank + 2) for rank, gain in enumerate(gains[:10]))

    scores = []
    for query, grades in judged(collection):
        ranked = dict.fromkeys(hit.node.ref_doc_id for hit in search(query))
        best = sorted(grades.values(), reverse=True)
        scores.append(dcg([grades.get(name, 0) for name in ranked]) / dcg(best))
    return mean(scores)


def ranking(args: argparse.Namespace) -> Iterator[Row]:
    for collection in sorted(file.parent for file in args.data.glob("*/corpus.jsonl")):
        ours, theirs = (
            ndcg_at_10(collection, index.as_retriever(similarity_top_k=RANKED).retrieve)
            for index in (
                corpus_index(collection, args.vectors),
                llama_index(corpus(collection), Remembered(args.vectors)),
            )
        )
        work = f"{collection.name}, nDCG@10, {len(judged(collection))} queries"
        yield work, f"{ours:.3f} ({ours / theirs:.2f}x)", f"{theirs:.3f}", "at least 1.03x"


def reranked(args: argparse.Namespace) -> Iterator[Row]:
    cranfield = args.data / "cranfield"
    retriever = corpus_index(cranfield, args.vectors).as_retriever(similarity_top_k=RERANKED)
    reranker = treadle.SentenceTransformerRerank(top_n=RERANKED)
    figure = ndcg_at_10(
        cranfield, lambda q: reranker.postprocess_nodes(retriever.retrieve(q), query_str=q)
    )
    yield f"cranfield, nDCG@10, the top {RERANKED} reranked", f"{figure:.3f}", "", ""


def articles(data: Path) -> dict[Path, str]:
    return {file: file.read_text("utf-8") for file in sorted(data.glob("xquad/articles/*.md"))}


def index_of(files: list[Path], model: treadle.BaseEmbedding | None) -> treadle.VectorStoreIndex:
    documents = treadle.SimpleDirectoryReader(input_files=files).load_data()
    return treadle.VectorStoreIndex.from_documents(documents, embed_model=model)


def has_answer(text: str, case: dict) -> bool:
    return any(answer.casefold() in text.casefold() for answer in case["answers"])


def xquad(args: argparse.Namespace) -> Iterator[Row]:
    """Both sides' chunks are counted by one tokenizer, the embedding model's."""
    model, texts = Remembered(args.vectors), articles(args.data)
    cases = json_lines(args.data / "xquad/questions.jsonl")
    theirs = llama_index({file.name: text for file, text in texts.items()}, model)
    found, tokens = [], []
    for index in (index_of(list(texts), model), theirs):
        retriever = index.as_retriever(similarity_top_k=2)
        read = ["\n".join(hit.text for hit in retriever.retrieve(c["question"])) for c in cases]
        found.append(f"{mean(map(has_answer, read, cases)):.1%}")
        tokens.append(mean(len(model.tokenize(text)) for text in read))
    yield f"XQuAD, answer in the top two chunks, {len(cases)} questions", *found, "at least 96%"
    ours = f"{tokens[0]:.0f} ({tokens[0] / tokens[1]:.0%})"
    yield "XQuAD, mean tokens in those chunks", ours, f"{tokens[1]:.0f}", "at most a third"


def injection(args: argparse.Namespace) -> Iterator[Row]:
    """One model and prompt, given either the index's two best chunks or all the articles.

    The articles are a seeded draw that fits the model's window. They come before the question, so
    a model with a prompt cache reads them once: hence the first question is reported apart.
    """
    with treadle.Settings.override(llm=args.model or treadle.Settings.llm):
        llm = treadle.Settings.llm
    draw, texts = random.Random(args.seed), articles(args.data)
    room = args.tokens or llm.metadata.context_window - llm.metadata.num_output
    chosen: dict[Path, str] = {}
    for file in draw.sample(list(texts), len(texts)):
        if (size := len(treadle.Settings.tokenizer(texts[file]))) <= room:
            chosen[file], room = texts[file], room - size
    names = {file.name for file in chosen}
    cases = json_lines(args.data / "xquad/questions.jsonl")
    cases = [case for case in cases if Path(case["file"]).name in names]
    cases = draw.sample(cases, min(args.questions, len(cases)))

    def ask(text: str, question: str) -> treadle.ChatResponse:
        prompt = PROMPT.format(text=text, question=question)
        return llm.chat([treadle.ChatMessage(prompt)], max_tokens=32, temperature=0)

    ask("", "Ready?")  # neither side pays for loading the model
    started = time.perf_counter()
    retriever = index_of(list(chosen), None).as_retriever()
    contexts = {
        "index": lambda question: "\n\n".join(hit.text for hit in retriever.retrieve(question)),
        "context injection": lambda _: "\n\n".join(chosen.values()),
    }
    for way, context in contexts.items():
        right, usages, seconds = 0, [], []
        for case in cases:
            reply = ask(context(case["question"]), case["question"])
            seconds.append(time.perf_counter() - started)  # the first includes any indexing
            started = time.perf_counter()
            usages.append(reply.usage)
            right += has_answer(reply.message.content, case)
            print(way, case["question"], "->", reply.message.content, file=sys.stderr)
        work = f"{len(chosen)} articles by {way}"
        tokens = mean(usage.prompt_tokens for usage in usages)
        fresh = mean(usage.prompt_tokens - usage.cached_tokens for usage in usages)
        later = f"{median(seconds[1:]):.1f} s" if seconds[1:] else "none"
        yield f"{work}: right answers", f"{right} of {len(cases)}", "", ""
        yield f"{work}: mean prompt tokens; not cached", f"{tokens:.0f}; {fresh:.0f}", "", ""
        yield f"{work}: first question; median later", f"{seconds[0]:.1f} s; {later}", "", ""


def scale(_: argparse.Namespace) -> Iterator[Row]:
    from retrieval_scale import rows

    yield from rows()


def sync(_: argparse.Namespace) -> Iterator[Row]:
    """Opened files are counted by Python's audit hook, and embedded texts by the model."""
    opened, embedded = set(), []

    class Counted(treadle.MockEmbedding):
        def _get_text_embedding(self, text: str) -> list[float]:
            embedded.append(text)
            return super()._get_text_embedding(text)

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        for n in range(SYNCED):
            (folder / f"{n}.txt").write_text(f"Note number {n}.")
        index = treadle.VectorStoreIndex(embed_model=Counted(384))
        index.sync(folder)
        (folder / "7.txt").write_text("Note number 7, revised.")
        embedded.clear()
        sys.addaudithook(lambda event, about: event == "open" and opened.add(str(about[0])))
        started = time.perf_counter()
        index.sync(folder)
        seconds = time.perf_counter() - started
        read = sum(Path(file).parent == folder for file in list(opened))
    figure = f"{read} read, {len(embedded)} embedded, {seconds:.2f} s"
    yield f"syncing {SYNCED:,} files, one changed (mock vectors)", figure, "", "only that file"


ROWS = {row.__name__: row for row in (ranking, reranked, xquad, injection, scale, sync)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--model", help="the chat model of the injection rows")
    parser.add_argument("--questions", type=int, default=20, help="in the injection rows")
    parser.add_argument("--tokens", type=int, help="of articles there; by default, all that fit")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--vectors",
        type=Path,
        default=Path(tempfile.gettempdir(), "treadle-benchmark-vectors"),
        help="where vectors are kept between runs",
    )
    args = parser.parse_args()
    print("| work | treadle | LlamaIndex | target |\n|---|---|---|---|")
    for name in args.rows:
        for row in ROWS[name](args):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
