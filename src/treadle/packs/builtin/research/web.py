"""Searching the web for passages."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from treadle import (
    LLM,
    AgentSearchRetriever,
    BaseRetriever,
    Context,
    GoogleGenAI,
    SentenceTransformerRerank,
)

from . import prompts
from .passages import ResearchNote

WebSearch = Callable[[Context[Any], str], Awaitable[list[ResearchNote]]]

_PAGES, _FEW_PAGES = 6, 3


def web_retriever(
    llm: LLM, search: BaseRetriever | str | None, guided: bool
) -> BaseRetriever | None:
    """What searches the web, or None if the model does so itself."""
    if search is None and isinstance(llm, GoogleGenAI) and not guided:
        return None
    if isinstance(search, str | None):
        return AgentSearchRetriever(search, similarity_top_k=_PAGES)
    return search


def web_search(llm: LLM, retriever: BaseRetriever | None, guided: bool) -> WebSearch:
    """The way to search. A `guided` team keeps only the pages likeliest to answer."""
    return partial(_snippets, retriever, guided) if retriever else _google(llm)


async def _snippets(
    retriever: BaseRetriever, guided: bool, ctx: Context[Any], query: str
) -> list[ResearchNote]:
    hits = await ctx.call(retriever.aretrieve, query)
    if guided and hits:
        reranker = SentenceTransformerRerank(top_n=_FEW_PAGES)
        hits = await reranker.apostprocess_nodes(hits, query_str=query)
    return [passage for hit in hits for passage in ResearchNote.on_the_web(hit)]


def _google(llm: LLM) -> WebSearch:
    assert isinstance(llm, GoogleGenAI)
    searching = llm.with_google_search()

    async def google(_: Context[Any], query: str) -> list[ResearchNote]:
        """Only what Google ties to a page is kept: the rest may come from the model's memory."""
        reply = await searching.achat(prompts.search_the_web(query))
        text = reply.message.content
        return [
            ResearchNote(file=c.title, page=None, topic="", quote="", url=c.url, summary=said)
            for c in reply.message.citations
            if c.url.startswith(("https://", "http://")) and (said := text[c.start : c.end].strip())
        ]

    return google


async def searched(ctx: Context[Any], web: WebSearch, query: str) -> list[ResearchNote]:
    """The passages for a query, which a run pays for once."""
    known: dict[str, list[ResearchNote]] = await ctx.store.get("web", {})
    if query in known:
        return known[query]
    passages = await web(ctx, query)
    await ctx.store.update("web", lambda old: {**old, query: passages}, default={})
    return passages
