"""ResearchAgent: searches, records notes with their sources, and hands off to WriteAgent.

It keeps the `question`, the `passages` found and the `notes` chosen from them in the run's store.
A passage's number is its position in `passages`, from 1, so a note can only be a real span.
For an overview it keeps excerpts instead, as the `overview`.
"""

import asyncio
from functools import partial
from typing import Any

from treadle import (
    Answerer,
    ChatMessage,
    ChatRequest,
    Context,
    EvidenceRetriever,
    FunctionAgent,
    ToolOutput,
    ToolSelection,
    TreadleError,
    VectorStoreIndex,
)

from . import prompts
from .overview import overview_of, scope_of
from .passages import ResearchNote, as_list
from .web import WebSearch, searched

_MOST_TURNS = 8  # then what has been found goes to the writer
_MOST_NOTES = 300  # from the documents, and as many from the web
_HANDOFF = ToolSelection(tool_name="handoff", tool_kwargs={"to_agent": "WriteAgent"})


def research_agent(
    answerer: Answerer, index: VectorStoreIndex, web: WebSearch | None
) -> FunctionAgent:
    """The agent. A guided one has its steps chosen for it, and its model only reads."""

    async def search(ctx: Context[Any], query: str) -> str:
        """Search the documents. Gives numbered passages under their sources."""
        return await _numbered(ctx, await passages_for(answerer, index, ctx, query))

    async def search_web(ctx: Context[Any], query: str) -> str:
        """Search the web. Gives numbered passages under their sources."""
        assert web
        return await _numbered(ctx, await searched(ctx, web, query))

    async def overview(ctx: Context[Any], names: list[str], in_full: bool = False) -> str:
        """Have the writer summarize whole files or subfolders, by name, or with [] all of them.

        It reads excerpts, unless the user asked for every page to be read: then set in_full.
        """
        if not (found := await asyncio.to_thread(overview_of, answerer, index, names, in_full)):
            return "No file or subfolder has that name. If it is a subject, search for it."
        await ctx.store.set("overview", found)
        return "Recorded."

    usual_turn = partial(_guided_turn, answerer) if answerer.guided else _free_turn

    async def turn(
        ctx: Context[Any], request: ChatRequest
    ) -> ChatRequest | ToolSelection | list[ToolSelection]:
        if request.messages[-1].role == "user":
            return await _first_turn(answerer, ctx, request)
        if "overview" in ctx.store:
            return _HANDOFF
        return await _web_turn(ctx, request, web) or await usual_turn(ctx, request)

    return FunctionAgent(
        name="ResearchAgent",
        description="Searches the documents and records notes with their sources.",
        system_prompt=prompts.RESEARCHER + (prompts.WITH_THE_WEB if web else ""),
        tools=[search, *([search_web] if web else []), record_notes, overview],
        llm=answerer.llm,
        can_handoff_to=["WriteAgent"],
        before_turn=turn,
        after_turn=_keep_to_the_team,
    )


async def passages_for(
    answerer: Answerer, index: VectorStoreIndex, ctx: Context[Any], query: str
) -> list[ResearchNote]:
    """A search's passages. A small model is slow to read, so its later searches bring less."""
    is_further = answerer.guided and "passages" in ctx.store
    tokens = answerer.tokens // 2 + 1 if is_further else answerer.tokens
    hits = await EvidenceRetriever(index, tokens=tokens).aretrieve(query)
    return [note for hit in hits for note in ResearchNote.all_in(hit)]


async def _numbered(ctx: Context[Any], found: list[ResearchNote]) -> str:
    await ctx.store.update("passages", lambda old: _merged(old, found), default=[])
    known = await ctx.store.get("passages")
    return as_list({known.index(passage) + 1: passage for passage in found}) or "Nothing found."


async def record_notes(ctx: Context[Any], passages: list[int]) -> str | ToolOutput:
    """Keep the passages that help to answer the question, by their numbers in search results."""
    known = dict(enumerate(await ctx.store.get("passages", []), 1))
    if unknown := [n for n in passages if n not in known]:
        problem = f"Nothing was recorded: no search gave the passages {unknown}."
        return ToolOutput(content=problem, tool_name="record_notes", is_error=True)
    chosen = [known[n] for n in passages]
    await ctx.store.update("notes", lambda old: _merged(old, chosen), default=[])
    return "Recorded."


async def _first_turn(
    answerer: Answerer, ctx: Context[Any], request: ChatRequest
) -> list[ToolSelection]:
    """Searches for the question itself, which no model's wording beats."""
    *earlier, asked = request.messages
    question = await answerer.restated(asked.content, earlier)
    kind = await answerer.kind(question) if answerer.guided else "fact"
    calls = [ToolSelection(tool_name="search", tool_kwargs={"query": question})]
    if kind == "overview":
        names, in_full = await scope_of(answerer, question)
        scope = {"names": names, "in_full": in_full}
        calls.append(ToolSelection(tool_name="overview", tool_kwargs=scope))
    for key, value in {"asked": asked.content, "question": question, "kind": kind}.items():
        await ctx.store.set(key, value)
    return calls


async def _guided_turn(answerer: Answerer, ctx: Context[Any], _: ChatRequest) -> ToolSelection:
    """The model reads what was found. If the answer is not there, it says what to search for."""
    question, passages = ctx.store["question"], await ctx.store.get("passages")
    if not passages or "notes" in ctx.store:
        return _HANDOFF
    if await answerer.has_answer(question, passages):
        return await _record_all(ctx)
    if "missing" in ctx.store:
        return _HANDOFF
    await ctx.store.set("missing", await answerer.missing(question, passages))
    return ToolSelection(tool_name="search", tool_kwargs={"query": ctx.store["missing"]})


async def _free_turn(ctx: Context[Any], request: ChatRequest) -> ChatRequest | list[ToolSelection]:
    await ctx.store.update("turns", lambda turns: turns + 1, default=0)
    if ctx.store["turns"] > _MOST_TURNS:
        return await _wrap_up(ctx)
    return request


async def _keep_to_the_team(ctx: Context[Any], reply: ChatMessage) -> list[ToolSelection] | None:
    """A model that answers by itself, or hands off with no notes, passes on what it found."""
    called = {call.tool_name for call in reply.tool_calls}
    if not called or (called == {"handoff"} and "notes" not in ctx.store):
        return await _wrap_up(ctx)
    if {"handoff", "record_notes"} <= called:  # it must see that the notes were taken
        known = range(1, len(ctx.store["passages"]) + 1)
        calls = [call for call in reply.tool_calls if call.tool_name != "handoff"]
        notes = [c.tool_kwargs.get("passages") for c in calls if c.tool_name == "record_notes"]
        if not all(isinstance(each, list) and all(n in known for n in each) for each in notes):
            return calls
    return None


async def _web_turn(
    ctx: Context[Any], request: ChatRequest, web: WebSearch | None
) -> ToolSelection | None:
    """After the documents, searches the web for the question."""
    if "passages" not in ctx.store:  # a failed search must not pass for "not found"
        raise TreadleError(f"The documents can't be searched: {request.messages[-1].content}")
    if web and "web" not in ctx.store:
        # Searched here, and not first in the tool, so that a failure stops the run, which can be
        # resumed, and doesn't pass for "not found".
        await searched(ctx, web, ctx.store["question"])
        return ToolSelection(tool_name="search_web", tool_kwargs={"query": ctx.store["question"]})
    return None


async def _wrap_up(ctx: Context[Any]) -> list[ToolSelection]:
    return [_HANDOFF] if "notes" in ctx.store else [await _record_all(ctx), _HANDOFF]


async def _record_all(ctx: Context[Any]) -> ToolSelection:
    known = dict(enumerate(await ctx.store.get("passages"), 1))
    numbers = [n for n in known if not known[n].url][:_MOST_NOTES]
    numbers += [n for n in known if known[n].url][:_MOST_NOTES]
    return ToolSelection(tool_name="record_notes", tool_kwargs={"passages": numbers})


def _merged(old: list[ResearchNote], new: list[ResearchNote]) -> list[ResearchNote]:
    return list(dict.fromkeys([*old, *new]))
