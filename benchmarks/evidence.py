"""Measures how often `EvidenceRetriever` returns a question's evidence, and in how many tokens.

    python benchmarks/evidence.py DATA [TOKENS ...]

DATA holds `questions.jsonl`, and a folder for each `collection` that the questions name. No
language model is run. Evidence is found if a chunk is from one of the question's `pages`, or else
holds one of its `evidence` sentences.
"""

import json
import re
import statistics
import sys
import time
from collections import defaultdict
from pathlib import Path

from treadle import EvidenceRetriever, MetadataMode, Settings, VectorStoreIndex


def plain(text):
    return " ".join(re.findall(r"\w+", re.sub(r"(?<=\d),(?=\d)", "", text.lower())))


def checks(question, hits):
    """What can be told of these hits, by name."""
    own = [hit for hit in hits if hit.metadata["file"] in question["files"]]
    text = plain(" ".join(hit.get_content(MetadataMode.EMBED) for hit in own))
    kind, found = question["kind"], {}
    if kind == "two_documents":
        found["both documents"] = {hit.metadata["file"] for hit in own} == set(question["files"])
    elif kind != "arithmetic" and question["pages"]:
        found["evidence"] = any(hit.metadata["page"] in question["pages"] for hit in own)
    elif kind != "arithmetic" and question["evidence"]:
        found["evidence"] = any(plain(sentence) in text for sentence in question["evidence"])
    if kind != "arithmetic" and question["answers"][0] not in ("yes", "no"):
        bare = (re.sub(r" (million|thousand)$|(?<=\.\d)0%$", "", x) for x in question["answers"])
        found["answer's text"] = any(f" {plain(answer)} " in f" {text} " for answer in bare)
    return found


def main(data, budgets):
    lines = (data / "questions.jsonl").read_text().splitlines()
    questions = [question for question in map(json.loads, lines) if not question["unanswerable"]]
    indexes = {}
    for name in {question["collection"] for question in questions}:
        indexes[name] = VectorStoreIndex.for_folder(data / name)
        indexes[name].sync(data / name)
    for options in [{"tokens": budget} for budget in budgets] or [{}]:
        results, tokens, seconds = defaultdict(list), [], []
        for question in questions:
            retriever = EvidenceRetriever(indexes[question["collection"]], **options)
            start = time.perf_counter()
            hits = retriever.retrieve(question["question"])
            seconds.append(time.perf_counter() - start)
            texts = (hit.get_content(MetadataMode.EMBED) for hit in hits)
            tokens.append(sum(len(Settings.embed_model.tokenize(text)) for text in texts))
            for name, is_found in checks(question, hits).items():
                results[name].append(is_found)
        print(
            f"budget {retriever.tokens}:",
            *(f"{name} {sum(found)}/{len(found)}," for name, found in results.items()),
            f"tokens: median {statistics.median(tokens):.0f}, mean {statistics.mean(tokens):.0f},",
            f"median {statistics.median(seconds):.2f} s",
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), [int(budget) for budget in sys.argv[2:]])
