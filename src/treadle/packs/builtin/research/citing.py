"""The report and its citations are made here from what a run left in its store."""

from collections.abc import Sequence
from typing import Any

from treadle import AgentOutput, Answerer, Context, Finding, Passage, Wording

from .passages import ResearchNote
from .report import DECLINED, NOT_FOUND, NOT_FOUND_ANYWHERE, ResearchCitation, ResearchReport


async def report(answerer: Answerer, ctx: Context[Any], output: AgentOutput) -> ResearchReport:
    """The run's result."""
    question, passages = ctx.store["question"], await ctx.store.get("passages", [])
    asked, overview = await ctx.store.get("asked", question), await ctx.store.get("overview", None)
    about: dict[str, Any] = {
        "run_id": ctx.run_id,
        "question": asked,
        "searched_for": "" if asked == question else question,
        "evidence": _citations(overview.notes if overview else passages),
        "usage": output.usage,
    }
    if "declined" in ctx.store:
        return ResearchReport(status="declined", answer=DECLINED, **about)
    found: Finding | None = await ctx.store.get("checked", None)
    if found is None:  # no text reaches a report unchecked, whoever wrote it
        notes = await ctx.store.get("notes", [])
        found = await answerer.check(str(output) if notes else "", notes, question)
    about |= {"omitted": found.unsupported, "working": found.working}
    if not found.text:
        answer = NOT_FOUND_ANYWHERE if "web" in ctx.store else NOT_FOUND
        closest = _citations(await answerer.closest(question, passages))
        return ResearchReport(status="not_found", answer=answer, closest=closest, **about)
    answer = f"{found.text}\n\n{Wording(overview.coverage).unmarked}" if overview else found.text
    citations = _citations(found.passages)
    return ResearchReport(status="answered", answer=answer, citations=citations, **about)


def _citations(passages: Sequence[Passage]) -> list[ResearchCitation]:
    return [ResearchNote(**dict(each)).cited_as(n) for n, each in enumerate(passages, 1)]
