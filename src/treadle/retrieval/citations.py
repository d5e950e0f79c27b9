"""Citations, assigned in code: each sentence of an answer gets the passages that have its words."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import UnionType
from typing import TypeVar

from treadle.retrieval.nodes import NodeWithScore
from treadle.retrieval.passages import Citation, Passage
from treadle.retrieval.wording import Wording
from treadle.support.errors import InputError
from treadle.support.unwrapped import refuse_unwrapped

T = TypeVar("T")

_LINE = re.compile(r"^```(?s:.+?)^```|^.*", re.MULTILINE)
_PARTS = re.compile(r"(\s*(?:(?:[-*+]|\d+[.)])\s+)?)(.*)", re.DOTALL)  # a list's bullet, the rest
_FRAME = re.compile(r"#{1,6} .*|\*\*[^*.]*\*\*|[^.]*:\W*|```.*", re.DOTALL)


@dataclass(frozen=True)
class CitedAnswer:
    """`text` has `[n]` after each sentence that the nth of `passages` supports.

    `unsupported` lists the sentences that no passage does.
    """

    text: str
    passages: list[Passage]
    unsupported: list[str]

    @property
    def citations(self) -> list[Citation]:
        """The file, page and quote of each `[n]`."""
        return [passage.cited_as(n) for n, passage in enumerate(self.passages, 1)]


def cite(
    answer: str,
    sources: Iterable[NodeWithScore | Passage],
    question: str = "",
    *,
    drop_unsupported: bool = False,
) -> CitedAnswer:
    """Give each sentence of `answer` the passages of `sources` that it rests on. No model is asked.

    A sentence is supported if the sources have every name and number that it adds to `question`,
    and a third of its other words. The answer's own marks, such as `[1]`, are removed.

    The result's `text` has `[n]` after each supported sentence, `citations` has each one's file,
    page and quote, and `unsupported` lists the others, which `drop_unsupported` takes out.
    """
    terms = {
        passage: Wording(passage.text).terms
        for source in checked_sources(sources, NodeWithScore | Passage)
        for passage in ([source] if isinstance(source, Passage) else Passage.all_in(source))
    }
    labels = " ".join({f"{passage.file} {passage.topic}" for passage in terms})
    known, asked = Wording(labels).terms.union(*terms.values()), Wording(question).terms
    numbers: dict[Passage, int] = {}
    unsupported: list[str] = []

    def checked(sentence: str) -> str:
        claim = Wording(sentence)
        if claim.is_refusal or not claim.terms:
            return sentence
        added = claim.terms - asked
        is_grounded = claim.specifics - asked <= known and 3 * len(added & known) >= len(added)
        if not (is_grounded and (passages := _support(claim, terms, asked))):
            unsupported.append(sentence)
            return "" if drop_unsupported else sentence
        marks = sorted(numbers.setdefault(passage, len(numbers) + 1) for passage in passages)
        return f"{sentence} {''.join(f'[{n}]' for n in marks)}"

    lines = []
    for line in _LINE.findall(Wording(answer).unmarked):
        [(bullet, rest), *_] = _PARTS.findall(line)
        if not rest or _FRAME.fullmatch(rest):  # a heading, a lead-in or code: it claims nothing
            lines.append(line)
        elif kept := " ".join(filter(None, (checked(s.strip()) for s in Wording(rest).sentences))):
            lines.append(bullet + kept)
    text = re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
    return CitedAnswer(text, list(numbers), unsupported)


def checked_sources(sources: Iterable[T], kind: type | UnionType) -> list[T]:
    """What an answer is written from or checked against, if each is a `kind`."""
    refuse_unwrapped(sources := list(sources))
    for source in sources:
        if not isinstance(source, kind):
            raise InputError(
                f"A source is a search hit, not a {type(source).__name__}. Give a retriever's, or "
                "NodeWithScore(node=TextNode(text=…), score=…)."
            )
    return sources


def _support(
    claim: Wording, terms: Mapping[Passage, frozenset[str]], asked: frozenset[str]
) -> list[Passage]:
    """The fewest passages that have the claim's terms; those that it adds count double."""
    wanted, vital = claim.terms, claim.specifics - asked
    chosen: list[Passage] = []
    while shared := {passage: both for passage, has in terms.items() if (both := wanted & has)}:
        best = max(shared, key=lambda p: len(shared[p]) + len(shared[p] - asked))
        if chosen and len(shared[best] - asked) < 2 and not shared[best] & vital:
            break
        chosen.append(best)
        wanted -= shared[best]
    return chosen
