"""Writing an overview from its excerpts."""

import asyncio
from collections.abc import AsyncIterator
from itertools import chain, repeat
from typing import Any, cast

from treadle import Answerer, Context, Finding, Passage, Wording, cite

from . import prompts
from .overview import REWORDED, Overview, opening, part_size, parts
from .passages import ResearchNote
from .report import Summarizing

Excerpts = list[list[ResearchNote]]

_MOST_LINES = 12  # of a small model's overview of everything, unless there are more files


async def summarized(
    ctx: Context[Any], answerer: Answerer, overview: Overview, guidance: str
) -> Finding:
    """A strong model's text, checked; or else a line an excerpt: its gist, or its own words."""
    excerpts, request = overview.excerpts, ctx.store["question"]
    most = max(_MOST_LINES, overview.files) if answerer.guided else 1
    while overview.in_full and len(excerpts) > most:
        excerpts = await _condensed(ctx, answerer, excerpts, request)
    if answerer.guided:
        reworded = excerpts if overview.in_full else excerpts[:REWORDED]
        gists = [gist async for gist in _gists(ctx, answerer, reworded, request, guidance)]
        return await asyncio.to_thread(_as_lines, excerpts, gists, overview.files > 1)
    notes = [note for excerpt in excerpts for note in excerpt]
    found = await answerer.check(await _summary(answerer, notes, request, guidance), notes)
    return found if found.text else _as_lines(excerpts, [], overview.files > 1)


async def _condensed(
    ctx: Context[Any], answerer: Answerer, excerpts: Excerpts, request: str
) -> Excerpts:
    """The passages that each excerpt's summary rests on, which are at most a third of it."""
    gists = [gist async for gist in _gists(ctx, answerer, excerpts, request, "")]
    kept: list[ResearchNote] = []
    for excerpt, gist in zip(excerpts, gists, strict=True):
        cited = cast("list[ResearchNote]", (await asyncio.to_thread(cite, gist, excerpt)).passages)
        kept += opening(cited or excerpt, part_size(answerer) // 3)
    return parts(answerer, kept)


async def _gists(
    ctx: Context[Any], answerer: Answerer, excerpts: Excerpts, request: str, guidance: str
) -> AsyncIterator[str]:
    """A summary of each excerpt. Given several at once, a small model mixes them up."""
    for n, excerpt in enumerate(excerpts, 1):
        ctx.write_event_to_stream(Summarizing(source=excerpt[0].source, n=n, total=len(excerpts)))
        yield await _summary(answerer, excerpt, request, guidance)


async def _summary(
    answerer: Answerer, notes: list[ResearchNote], request: str, guidance: str
) -> str:
    if answerer.guided:
        messages = prompts.write_the_gist(notes, guidance)
        reply = await answerer.llm.achat(messages, max_tokens=56, temperature=0)
    else:
        reply = await answerer.llm.achat(prompts.write_an_overview(notes, request, guidance))
    sentences = Wording(reply.message.content + " …" * reply.truncated).sentences
    whole = sentences[:-1] if reply.truncated else sentences
    return " ".join("".join(whole[:1]).split()) if answerer.guided else "".join(whole)


def _as_lines(excerpts: Excerpts, gists: list[str], with_files: bool) -> Finding:
    lines, cited, omitted = [], list[Passage](), list[str]()
    for excerpt, gist in zip(excerpts, chain(gists, repeat("")), strict=False):
        checked = cite(gist, excerpt, drop_unsupported=True)
        if not (sources := checked.passages):
            sources = [next((note for note in excerpt if note.is_prose), excerpt[0])]
            gist = f'"{sources[0].text}"'
        label = f"{excerpt[0].file}: " if with_files else ""
        marks = "".join(f"[{n}]" for n, _ in enumerate(sources, len(cited) + 1))
        lines.append(f"- {Wording(label + gist).unmarked} {marks}")
        cited += sources
        omitted += checked.unsupported
    return Finding("\n".join(lines), cited, omitted)
