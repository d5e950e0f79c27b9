"""Answers from real documents: the research pack's, or LlamaIndex's CitationQueryEngine's.

    uv run --group bench python benchmarks/answers.py DATA [--third] [--peer] [--model SPEC]

DATA holds `questions.jsonl`, a folder for each `collection` that the questions name, and
`score.py`, whose `correct` judges an answer. Each answer goes to stderr as it comes, and the
figures to stdout. Run it on an idle machine.

The peer has its defaults, with treadle's models and the text that treadle extracts. It has no
status, so an answer of which a sentence says that there is none counts as a refusal.
"""

import argparse
import json
import random
import resource
import runpy
import sys
import time
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import median

import treadle


def ours(folder: Path):
    pack = treadle.ResearchPack(folder)

    def ask(question: str) -> tuple[str, str]:
        report = pack.run(question)
        return report.answer, report.status

    return ask


def peer(folder: Path):
    from llama_index.core.llms import CompletionResponse, CustomLLM, LLMMetadata
    from llama_index.core.query_engine import CitationQueryEngine
    from retrieval import default_splitter, llama_index

    llm = treadle.Settings.llm

    class Wrapped(CustomLLM):
        @property
        def metadata(self):
            ours = llm.metadata
            return LLMMetadata(context_window=ours.context_window, num_output=ours.num_output)

        def complete(self, prompt, formatted=False, **_):
            return CompletionResponse(text=llm.complete(prompt).text)

        def stream_complete(self, prompt, formatted=False, **_):
            yield self.complete(prompt)

    documents = treadle.SimpleDirectoryReader(folder, recursive=True).load_data()
    texts = {each.id_: each.text for each in documents}
    names = {each.id_: {"file_name": each.metadata["file"]} for each in documents}
    index = llama_index(texts, treadle.Settings.embed_model, names)
    splitter = default_splitter(chunk_size=512, chunk_overlap=20)  # the engine's own sizes
    engine = CitationQueryEngine.from_args(index, llm=Wrapped(), text_splitter=splitter)
    return lambda question: (str(engine.query(question)), None)


def share(flags: list[bool]) -> str:
    return f"{sum(flags)} of {len(flags)} ({sum(flags) / max(len(flags), 1):.0%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--third", action="store_true", help="ask a seeded third")
    parser.add_argument("--peer", action="store_true", help="ask LlamaIndex")
    parser.add_argument("--model")
    options = parser.parse_args()
    if options.model:
        treadle.Settings.llm = options.model
    correct = runpy.run_path(options.data / "score.py")["correct"]
    lines = (options.data / "questions.jsonl").read_text("utf-8").splitlines()
    questions = list(map(json.loads, lines))
    third = random.Random(0).sample(questions, len(questions) // 3)
    engine = cache(peer if options.peer else ours)
    flags, seconds = defaultdict(list), defaultdict(list)
    for question in third if options.third else questions:
        ask, started = engine(options.data / question["collection"]), time.perf_counter()
        answer, status = ask(question["question"])
        took = time.perf_counter() - started
        if status is None:
            said = map(treadle.Wording, treadle.Wording(answer).sentences)
            is_right = not question["unanswerable"] and correct(question, answer, "answered")
            is_refused = not is_right and any(each.is_refusal for each in said)
            status = "not_found" if is_refused else "answered"
        right = correct(question, answer, status)
        told = [question["id"], right, status, round(took, 1), answer]
        print(json.dumps(told, ensure_ascii=False), file=sys.stderr, flush=True)
        names = ["unanswerable refused" if question["unanswerable"] else "answerable right"]
        names += ["given answers right"] * (status == "answered") + [f"kind {question['kind']}"]
        for part in ["all"] * (not options.third) + ["third"] * (question in third):
            for name in names:
                flags[f"{part}: {name}"].append(right)
            for name in ("seconds", f"seconds, {status}"):
                seconds[f"{part}: {name}"].append(took)
    for name in sorted(flags):
        print(f"{name:36}{share(flags[name])}")
    for name in sorted(seconds):
        print(f"{name:36}median {median(seconds[name]):.1f}, most {max(seconds[name]):.1f}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(f"{'peak memory':36}{peak * (1 if sys.platform == 'darwin' else 1024) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
