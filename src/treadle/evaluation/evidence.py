"""`Excerpts` tells whether some chunks hold the evidence that a question names."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import PureWindowsPath

from treadle.evaluation.answers import is_number, is_yes_or_no, states, words
from treadle.evaluation.questions import KnownQuestion
from treadle.retrieval.citations.passages import Citation, origin
from treadle.retrieval.nodes import NodeWithScore

_ENOUGH = 0.7  # of a passage's word pairs: two readers never extract quite the same text
_LOOK_UPS = ("text", "table")


class Excerpts:
    """Chunks, each with its file and page: those that were retrieved, or all of an index."""

    def __init__(self, chunks: Sequence[Citation]) -> None:
        self.chunks = chunks

    @classmethod
    def of(cls, hits: Iterable[NodeWithScore]) -> "Excerpts":
        """The excerpts that these hits are."""
        placed = enumerate(((*origin(hit), hit.text) for hit in hits), 1)
        return cls([Citation(n=n, file=f, page=page, quote=text) for n, (f, page, text) in placed])

    def share_of(self, question: KnownQuestion) -> float | None:
        """How much is here of the question's evidence, or else of its pages, or else its files."""
        if question.evidence:
            found = [self._has_passage(passage) for passage in question.evidence]
        elif question.pages:
            pages = {chunk.page for chunk in self._in_files(question.files)}
            found = [page in pages for page in question.pages]
        else:
            found = [bool(self._in_files([file])) for file in question.files]
        return sum(found) / len(found) if found else None

    def has_answer(self, question: KnownQuestion) -> bool | None:
        """Whether an accepted answer is written here. None if it may have to be worked out."""
        written = [
            gold
            for gold in question.answers
            if not is_yes_or_no(gold) and (question.kind in _LOOK_UPS or not is_number(gold))
        ]
        chunks = self._in_files(question.files)
        found = (states(chunk.quote, gold) for chunk in chunks for gold in written)
        return any(found) if written else None

    def _in_files(self, files: Sequence[str]) -> Sequence[Citation]:
        if not files:
            return self.chunks
        names = {chunk.file for chunk in self.chunks}
        named = {name for name in names if any(_same_file(name, file) for file in files)}
        return [chunk for chunk in self.chunks if chunk.file in named]

    def _has_passage(self, passage: str) -> bool:
        wanted = words(passage)
        pairs = set(pairwise(wanted))
        if not pairs:
            return any(states(chunk.quote, passage) for chunk in self.chunks)
        return len(pairs & self._pairs) >= _ENOUGH * len(pairs)

    @cached_property
    def _pairs(self) -> set[tuple[str, str]]:
        return {pair for chunk in self.chunks for pair in pairwise(words(chunk.quote))}


def _same_file(one: str, other: str) -> bool:
    """Either path may leave out the folders at its start."""
    ends = (reversed(PureWindowsPath(path.casefold()).parts) for path in (one, other))
    return all(mine == theirs for mine, theirs in zip(*ends, strict=False))
