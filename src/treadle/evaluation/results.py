"""These models hold the result of each question, and the totals of many."""

from collections.abc import Iterable, Sequence
from statistics import median
from typing import Literal

from pydantic import BaseModel

from treadle.models.messages import Usage

Cause = Literal["reading", "retrieval", "model", "check"]


class QuestionResult(BaseModel):
    """One question's answer and verdicts. A verdict is None where there is nothing to judge by.

    `status` is None if no model was asked. `retrieved` is the share of the named evidence that was
    in the `sources`, and `cause` is set for a failure.
    """

    id: str
    collection: str
    kind: str
    question: str
    answers: list[str]
    unanswerable: bool
    status: str | None = None
    answer: str = ""
    omitted: list[str] = []
    working: str | None = None
    sources: list[str] = []
    seconds: float = 0.0
    tokens: Usage = Usage()
    right: bool | None = None
    retrieved: float | None = None
    answer_retrieved: bool | None = None
    cause: Cause | None = None

    @property
    def verdict(self) -> str:
        """The outcome, in a word or two."""
        if self.status is None:
            return "missed" if self.cause else "unscored" if self.retrieved is None else "found"
        if self.right is None:
            return "unscored"
        return "right" if self.right else "refused" if self.status == "not_found" else "wrong"


class Share(BaseModel):
    """A `count` of results, out `of` those to which a measure applies."""

    count: int
    of: int

    @classmethod
    def true_in(cls, verdicts: Iterable[bool | None]) -> "Share":
        """The share of the verdicts that are true. None is no verdict."""
        given = [verdict for verdict in verdicts if verdict is not None]
        return cls(count=sum(given), of=len(given))

    def __str__(self) -> str:
        return f"{self.count / self.of:.0%} ({self.count}/{self.of})" if self.of else "-"


class Totals(BaseModel):
    """The measures of some results."""

    questions: int
    evidence_retrieved: Share
    some_evidence_retrieved: Share
    answers_right: Share
    unanswerable_refused: Share
    wrongly_refused: Share
    given_answers_right: Share
    median_seconds: float
    seconds: float
    tokens: Usage

    @classmethod
    def of(cls, results: Sequence[QuestionResult]) -> "Totals":
        """The totals of one result or more."""
        shares = [each.retrieved for each in results if each.retrieved is not None]
        asked = [each for each in results if each.status is not None]
        answerable = [each for each in asked if not each.unanswerable]
        seconds = [each.seconds for each in results]
        return cls(
            questions=len(results),
            evidence_retrieved=Share.true_in(share == 1 for share in shares),
            some_evidence_retrieved=Share.true_in(share > 0 for share in shares),
            answers_right=Share.true_in(each.right for each in answerable),
            unanswerable_refused=Share.true_in(each.right for each in asked if each.unanswerable),
            wrongly_refused=Share.true_in(e.status == "not_found" for e in answerable if e.answers),
            given_answers_right=Share.true_in(e.right for e in asked if e.status == "answered"),
            median_seconds=round(median(seconds), 3),
            seconds=round(sum(seconds), 3),
            tokens=sum((each.tokens for each in results), Usage()),
        )


def by_kind(results: Sequence[QuestionResult]) -> dict[str, Totals]:
    """The totals of each kind of question. There are none if no question has a kind."""
    kinds: dict[str, list[QuestionResult]] = {}
    for result in results if any(each.kind for each in results) else ():
        kinds.setdefault(result.kind or "no kind", []).append(result)
    return {kind: Totals.of(kinds[kind]) for kind in sorted(kinds)}


def paired(
    before: Sequence[QuestionResult], after: Sequence[QuestionResult]
) -> list[tuple[QuestionResult, QuestionResult]]:
    """Two runs' results for each question that both asked. Ids may have shifted in between."""
    earlier: dict[tuple[str, str], list[QuestionResult]] = {}
    for result in reversed(before):
        earlier.setdefault((result.collection, result.question), []).append(result)
    return [
        (same.pop(), result)
        for result in after
        if (same := earlier.get((result.collection, result.question)))
    ]


def has_changed(before: QuestionResult, after: QuestionResult) -> bool:
    """Whether a question fared otherwise, in what both runs measured."""
    were_asked = before.status is not None and after.status is not None
    return before.retrieved != after.retrieved or (were_asked and before.verdict != after.verdict)
