"""What `treadle eval` prints: the failures, the totals, and two runs side by side."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle.cli.terminal import table
from treadle.evaluation.results import QuestionResult, Totals, by_kind, has_changed

Pairs = Sequence[tuple[QuestionResult, QuestionResult]]

_CAUSES = {
    "reading": "the evidence is not in the text that was extracted",
    "retrieval": "the evidence was not retrieved",
    "model": "the model answered wrongly, or refused",
    "check": "a right answer was withheld",
}
_WIDTH = 200  # characters of a question or an answer


def as_json(results: Sequence[QuestionResult]) -> dict[str, Any]:
    """The totals, in all and by kind, and every result."""
    return {
        "totals": Totals.of(results).model_dump(),
        "kinds": {kind: totals.model_dump() for kind, totals in by_kind(results).items()},
        "causes": dict(Counter(result.cause for result in results if result.cause)),
        "questions": [result.model_dump() for result in results],
    }


def as_text(run_id: str, results: Sequence[QuestionResult]) -> str:
    """The failures by cause, and then the totals, which so stay on the screen."""
    parts, counts = [], []
    for cause, meaning in _CAUSES.items():
        if failed := [result for result in results if result.cause == cause]:
            parts.append("\n".join([f"{cause.title()}: {meaning}", *map(_failure, failed)]))
            counts.append(f"{cause} {len(failed)}")
    if kinds := by_kind(results):
        parts.append(_kinds_table(kinds))
    measures = _measures(Totals.of(results)) | {"failures": ", ".join(counts) or "none"}
    parts.append(table([("run", run_id), *(row for row in measures.items() if row[1] != "-")]))
    return "\n\n".join(parts)


def comparison_json(other: str, pairs: Pairs) -> dict[str, Any]:
    """Both runs' totals on the questions that they share, and the results that changed."""
    before, after = zip(*pairs, strict=True)
    return {
        "run_id": other,
        "before": Totals.of(before).model_dump(),
        "after": Totals.of(after).model_dump(),
        "changed": [
            {"id": new.id, "before": old.model_dump(), "after": new.model_dump()}
            for old, new in pairs
            if has_changed(old, new)
        ],
    }


def comparison_text(other: str, run_id: str, pairs: Pairs) -> str:
    """Both runs' totals and the results that changed, as text."""
    before, after = (_measures(Totals.of(side)) for side in zip(*pairs, strict=True))
    rows = [(name, before[name], after[name]) for name in after]
    totals = table([("in both runs", other, run_id), *(r for r in rows if r[1:] != ("-", "-"))])
    changes = [
        f"  {new.id}: {_line(new.question)}\n    was: {_outcome(old)}\n    now: {_outcome(new)}"
        for old, new in pairs
        if has_changed(old, new)
    ]
    return "\n".join(["Changed:" if changes else "No question changed.", *changes, "", totals])


def _measures(totals: Totals) -> dict[str, str]:
    tokens, count = totals.tokens, totals.questions
    spent = f"{tokens.prompt_tokens / count:,.0f} in, {tokens.completion_tokens / count:,.0f} out"
    return {
        "questions": str(count),
        "evidence retrieved": str(totals.evidence_retrieved),
        "  at least in part": str(totals.some_evidence_retrieved),
        "answers right": str(totals.answers_right),
        "unanswerable refused": str(totals.unanswerable_refused),
        "wrongly refused": str(totals.wrongly_refused),
        "given answers right": str(totals.given_answers_right),
        "median time": f"{totals.median_seconds:.1f} s",
        "total time": f"{totals.seconds:,.1f} s",
        "tokens a question": spent if tokens.prompt_tokens else "-",
    }


def _kinds_table(kinds: dict[str, Totals]) -> str:
    """Counts alone, to fit 80 columns. A column that applies to no kind is left out."""
    rows = [["kind", "n", "evidence", "right", "refused", "of given", "time", "tokens"]]
    for kind, totals in kinds.items():
        right, unanswerable = totals.answers_right, totals.unanswerable_refused
        refused, given = totals.wrongly_refused, totals.given_answers_right
        shares = [
            (totals.evidence_retrieved.count, totals.evidence_retrieved.of),
            (right.count + unanswerable.count, right.of + unanswerable.of),
            (refused.count + unanswerable.count, refused.of + unanswerable.of),
            (given.count, given.of),
        ]
        tokens = (totals.tokens.prompt_tokens + totals.tokens.completion_tokens) / totals.questions
        counts = [f"{count}/{of}" if of else "-" for count, of in shares]
        costs = [f"{totals.median_seconds:.1f} s", f"{tokens:,.0f}" if tokens else "-"]
        rows.append([kind, str(totals.questions), *counts, *costs])
    columns = [column for column in zip(*rows, strict=True) if set(column[1:]) != {"-"}]
    return table(list(zip(*columns, strict=True)))


def _failure(result: QuestionResult) -> str:
    lines = {
        "expected": "a refusal" if result.unanswerable else " | ".join(result.answers),
        "got": "a refusal" if result.status == "not_found" else result.answer,
        "working": result.working,
        "withheld": " ".join(result.omitted),
        "read": "; ".join(dict.fromkeys(result.sources)) if result.cause == "retrieval" else "",
    }
    details = (f"    {name}: {_line(text)}" for name, text in lines.items() if text)
    return "\n".join([f"  {result.id}: {_line(result.question)}", *details])


def _outcome(result: QuestionResult) -> str:
    evidence = "" if result.retrieved is None else f", with {result.retrieved:.0%} of the evidence"
    answer = f": {_line(result.answer)}" if result.status == "answered" else ""
    return f"{result.verdict}{evidence}{answer}"


def _line(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _WIDTH else f"{text[: _WIDTH - 3]}..."
