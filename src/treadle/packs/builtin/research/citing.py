"""From the writer's text to the report: each sentence gets its citations, or is left out."""

import re
from itertools import chain, repeat
from typing import Any, cast

from treadle import AgentOutput, Context, Wording, cite

from .checks import is_echo
from .overview import Overview
from .passages import ResearchNote
from .report import DECLINED, NOT_FOUND, NOT_FOUND_ANYWHERE, ResearchReport


async def report(ctx: Context[Any], output: AgentOutput) -> ResearchReport:
    """The run's result."""
    question, notes = ctx.store["question"], await ctx.store.get("notes", [])
    about: dict[str, Any] = {"run_id": ctx.run_id, "question": question, "usage": output.usage}
    if "declined" in ctx.store:
        return ResearchReport(status="declined", answer=DECLINED, **about)
    text = str(output).strip() if notes else ""
    if output.truncated:
        *whole, last = Wording(text + " ").sentences
        text = "".join(whole) or last
    if overview := await ctx.store.get("overview", None):
        gists = await ctx.store.get("gists", None)
        return ResearchReport(status="answered", **_overview(overview, text, gists), **about)
    answer, cited, omitted = _cite(text, notes, question)
    if not cited or is_echo(Wording(answer).unmarked, question):
        answer = NOT_FOUND_ANYWHERE if "web" in ctx.store else NOT_FOUND
        return ResearchReport(status="not_found", answer=answer, omitted=omitted, **about)
    finding = await ctx.store.get("finding", "")
    if found := _lost_wording(finding, answer, notes, question):
        words, source = found
        cited += [] if source in cited else [source]
        kind = "web page" if source.url else "document"
        answer += f' The {kind} says "{words}". [{cited.index(source) + 1}]'
    citations = [passage.cited_as(n) for n, passage in enumerate(cited, 1)]
    return ResearchReport(
        status="answered", answer=answer, citations=citations, omitted=omitted, **about
    )


def _overview(overview: Overview, text: str, gists: list[str] | None) -> dict[str, Any]:
    """A strong model's text, checked; or else a line an excerpt: its gist, or its own words."""
    answer, cited, omitted = _cite(text if gists is None else "", overview.notes)
    if not cited:
        lines = []
        for excerpt, gist in zip(overview.excerpts, chain(gists or [], repeat("")), strict=False):
            _, sources, unsupported = _cite(gist, excerpt)
            if not sources:
                sources = [next((note for note in excerpt if note.is_prose), excerpt[0])]
                gist = f'"{sources[0].text}"'
            label = f"{excerpt[0].file}: " if overview.files > 1 else ""
            marks = "".join(f"[{n}]" for n, _ in enumerate(sources, len(cited) + 1))
            lines.append(f"- {Wording(label + gist).unmarked} {marks}")
            cited += sources
            omitted += unsupported
        answer = "\n".join(lines)
    return {
        "answer": f"{answer}\n\n{Wording(overview.coverage).unmarked}",
        "citations": [passage.cited_as(n) for n, passage in enumerate(cited, 1)],
        "omitted": omitted,
    }


def _cite(
    text: str, notes: list[ResearchNote], question: str = ""
) -> tuple[str, list[ResearchNote], list[str]]:
    """The text with citations, the notes that it cites, and the sentences that none supports."""
    checked = cite(text, notes, question, drop_unsupported=True)
    return checked.text, cast("list[ResearchNote]", checked.passages), checked.unsupported


def _lost_wording(
    finding: str, answer: str, notes: list[ResearchNote], question: str
) -> tuple[str, ResearchNote] | None:
    """The phrase that the researcher found, and its note, if the writer reworded or dropped it."""
    phrase = finding.strip(' ."')
    if len(phrase.split()) < 3 or phrase.casefold() in answer.casefold():
        return None
    rest = r"[^,.;:()]*" if len(phrase.split()) > 10 else r"\w*"  # of one that was cut short
    for note in notes:
        found = re.search(re.escape(phrase) + rest, note.text, re.IGNORECASE)
        if found and len(found[0]) < len(note.text) - 1 and not is_echo(phrase, question):
            return found[0].strip(), note
    return None
