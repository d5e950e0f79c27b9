"""How often `cite` supports what is false, and rejects what is true.

    uv run python benchmarks/citations.py XQUAD [--qags FILE ...] [--cases N]

XQUAD holds `articles/` and `questions.jsonl`. Its cases are made by rule, and each is checked
against its whole article. A QAGS file is `data/mturk_cnndm.jsonl` or `data/mturk_xsum.jsonl` of
https://github.com/W4ngatang/qags: sentences of models' summaries, which three people each judged
against the article. Only those on which all three agreed are used.
"""

import argparse
import json
import random
import re
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from treadle import NodeWithScore, TextNode, Wording, cite


class Case(NamedTuple):
    """An answer to check. `kind` begins with "true" or "false"."""

    kind: str
    answer: str
    article: str
    question: str = ""


def lines_of(file: Path) -> list[dict]:
    """The records of a JSONL file."""
    return [json.loads(line) for line in file.read_text().splitlines()]


def xquad_cases(folder: Path, chance: random.Random) -> Iterator[Case]:
    """Bare answers, right and wrong, and the sentences that hold them, cut or altered."""
    questions = lines_of(folder / "questions.jsonl")
    for asked in questions:
        article = (folder / "articles" / Path(asked["file"]).name).read_text()
        question, right = asked["question"], asked["answers"][0]
        sentences = [s.strip() for line in article.splitlines() for s in Wording(line).sentences]
        if len(holders := [sentence for sentence in sentences if right in sentence]) != 1:
            continue
        [sentence] = holders
        others = [
            other
            for each in questions
            if each["file"] == asked["file"] and shape(other := each["answers"][0]) == shape(right)
            if right not in other and other not in right and len(other.split()) <= 5
        ]
        far, near = ([o for o in others if (o in sentence) == is_near] for is_near in (False, True))
        if len(right.split()) <= 5:
            yield Case("true: a bare answer", right, article, question)
            for kind, wrong in ("another sentence", far), ("the same sentence", near):
                if wrong:
                    yield Case(f"false: bare, from {kind}", chance.choice(wrong), article, question)
        if (cut := re.sub(r" \([^()]*\)", "", sentence)) != sentence:
            yield Case("true: asides cut", cut, article)
        if (
            denied := re.sub(r"\b(is|was|are|were) (?!not)", r"\1 not ", sentence, count=1)
        ) != sentence:
            yield Case("false: negated", denied, article)
        if shape(right) != "other" and far:
            altered = sentence.replace(right, chance.choice(far))
            yield Case(f"false: another {shape(right)} of the article", altered, article)


def shape(answer: str) -> str:
    """What an answer looks like, so that a wrong one can look the same."""
    return "number" if answer[0].isdigit() else "name" if answer.istitle() else "other"


def qags_cases(file: Path) -> Iterator[Case]:
    """Summaries' sentences on which the judges agreed."""
    for record in lines_of(file):
        for each in record["summary_sentences"]:
            if len(votes := {vote["response"] for vote in each["responses"]}) == 1:
                truth = "true" if votes == {"yes"} else "false"
                yield Case(f"{truth}: {file.stem}", each["sentence"], record["article"])


def is_supported(case: Case) -> bool:
    """Whether `cite` gives the whole answer a citation."""
    hit = NodeWithScore(node=TextNode(text=case.article))
    checked = cite(case.answer, [hit], case.question)
    return bool(checked.citations) and not checked.unsupported


def main() -> None:
    """Print a row for each kind of case."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("xquad", type=Path)
    parser.add_argument("--qags", type=Path, nargs="*", default=[])
    parser.add_argument("--cases", type=int, default=40, help="of each kind")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    chance, kinds = random.Random(options.seed), defaultdict(list)
    for cases in [xquad_cases(options.xquad, chance), *map(qags_cases, options.qags)]:
        for case in dict.fromkeys(cases):
            kinds[case.kind].append(case)
    print("| cases | supported | median ms |\n|---|---|---|")
    for kind, cases in sorted(kinds.items(), reverse=True):
        supported, times = 0, []
        for case in chance.sample(cases, min(options.cases, len(cases))):
            start = time.perf_counter()
            supported += is_supported(case)
            times.append(time.perf_counter() - start)
        print(f"| {kind} | {supported} of {len(times)} | {median(times) * 1000:.0f} |", flush=True)


if __name__ == "__main__":
    main()
