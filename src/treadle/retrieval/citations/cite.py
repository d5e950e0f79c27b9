"""Citations, assigned in code: each sentence of an answer gets the passages that support it."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import UnionType
from typing import TypeVar

from treadle.retrieval.citations.passages import Citation, Passage
from treadle.retrieval.citations.sources import Sources
from treadle.retrieval.citations.wording import Wording
from treadle.retrieval.nodes import NodeWithScore
from treadle.support.errors import InputError
from treadle.support.unwrapped import refuse_unwrapped

T = TypeVar("T")

_LINE = re.compile(r"^```(?s:.+?)^```|^.*", re.MULTILINE)
_PARTS = re.compile(r"(\s*(?:(?:[-*+]|\d+[.)])\s+)?)(.*)", re.DOTALL)  # a list's bullet, the rest
_FRAME = re.compile(r"#{1,6} .*|[^.]*:\W*|```.*|[\W_]*", re.DOTALL)
_BOLD = re.compile(r"\*\*[^*.]*\*\*")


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
    """Give each sentence of `answer` the fewest passages of `sources` that support it.

    They must have each of its names and numbers, and an entailment model on this machine must find
    that it follows from them. A short answer is read with `question`. In languages other than
    English, they must hold it word for word. The answer's own marks, such as `[1]`, are removed.

    The result's `text` has `[n]` after each supported sentence, `citations` has each one's file,
    page and quote, and `unsupported` lists the others, which `drop_unsupported` takes out.
    """
    from treadle.retrieval.citations.claim_check import support_for

    known = Sources(
        passage
        for source in checked_sources(sources, NodeWithScore | Passage)
        for passage in ([source] if isinstance(source, Passage) else Passage.all_in(source))
    )
    claims = Claims(answer)
    support = {
        sentence: support_for(sentence, known, question, is_alone=sentence == claims.text)
        for sentence in claims.sentences
    }
    return claims.cited(support, drop_unsupported=drop_unsupported)


class Claims:
    """The `sentences` of an answer that need a source, and the lines in which they stand."""

    def __init__(self, answer: str) -> None:
        from treadle.retrieval.citations.claim_check import YES_OR_NO

        self.text = Wording(answer).unmarked.strip()
        self._lines: list[tuple[str, list[str]]] = []
        for line in _LINE.findall(self.text):
            [(bullet, rest), *_] = _PARTS.findall(line)
            # A heading, a lead-in or code claims nothing.
            if _FRAME.fullmatch(rest) or (_BOLD.fullmatch(rest) and rest != self.text):
                self._lines.append((line, []))
                continue
            sentences = [sentence.strip() for sentence in Wording(rest).sentences]
            if YES_OR_NO.fullmatch(sentences[0]):  # it rests on the reason that follows it
                sentences[:2] = [" ".join(sentences[:2])]
            self._lines.append((bullet, sentences))
        said = (sentence for _, sentences in self._lines for sentence in sentences)
        self.sentences = [each for each in dict.fromkeys(said) if any(map(str.isalnum, each))]

    def cited(
        self, support: Mapping[str, Sequence[Passage]], *, drop_unsupported: bool
    ) -> CitedAnswer:
        """The answer, with marks for the passages that `support` gives each sentence."""
        numbers: dict[Passage, int] = {}

        def marked(sentence: str) -> str:
            if not (passages := support.get(sentence)):
                return "" if drop_unsupported and sentence in support else sentence
            marks = sorted({numbers.setdefault(passage, len(numbers) + 1) for passage in passages})
            return f"{sentence} {''.join(f'[{n}]' for n in marks)}"

        lines = []
        for start, sentences in self._lines:
            if (kept := " ".join(filter(None, map(marked, sentences)))) or not sentences:
                lines.append(start + kept)
        text = re.sub(r"\n{3,}", "\n\n", "\n".join(lines)).strip()
        return CitedAnswer(text, list(numbers), [s for s in self.sentences if not support[s]])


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
