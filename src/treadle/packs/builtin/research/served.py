"""Research and search over a folder as workflows for a server, with the index following the
folder."""

import asyncio
import threading
import time
from typing import Any

from pydantic import AliasChoices, ConfigDict, Field

from treadle import (
    ChatMessage,
    Citation,
    Context,
    StartEvent,
    StopEvent,
    TreadleError,
    VectorStoreIndex,
    Workflow,
    step,
)

from .pack import ResearchPack
from .report import ResearchReport

_REMEMBERED, _ANSWER_LENGTH = 6, 600  # messages; characters of each
_MOST_NAMED = 1000  # skipped files


class Library:
    """An index that is brought up to date with its folder before each use."""

    def __init__(self, index: VectorStoreIndex) -> None:
        self.index, self._lock, self._began = index, threading.Lock(), 0.0
        self._status: dict[str, Any] = {"files": None, "skipped": [], "progress": None}

    def status(self) -> dict[str, Any]:
        """The folder's `name`, how many `files` were read and which were `skipped`; and the
        `progress` of a sync that is under way, or the `problem` that stopped the last."""
        return {"name": self.index.folder and self.index.folder.name, **self._status}

    async def refresh(self) -> None:
        """`sync`, off the event loop."""
        await asyncio.to_thread(self.sync)

    def sync(self) -> None:
        """Sync the index. Those who ask before a sync begins share it."""
        asked = time.monotonic()
        with self._lock:
            if self.index.folder and self._began < asked:
                began = time.monotonic()
                try:
                    report = self.index.sync(self.index.folder, on_progress=self._note)
                except TreadleError as error:
                    self._status = self._status | {"progress": None, "problem": str(error)}
                    raise
                files = report.added + report.updated + report.unchanged
                skipped = [vars(each) for each in report.skipped[:_MOST_NAMED]]
                self._status = {"files": files, "skipped": skipped, "progress": None}
                self._status["more_skipped"], self._began = (
                    len(report.skipped) - len(skipped),
                    began,
                )

    def _note(self, done: int, total: int, file: str) -> None:
        self._status = self._status | {"progress": {"done": done, "total": total, "file": file}}


class Question(StartEvent):
    """A question, which may follow on from `chat_history`, or from its session's messages."""

    model_config = ConfigDict(extra="forbid")

    question: str = Field(
        validation_alias=AliasChoices("question", "user_msg"), pattern=r"\S", max_length=2000
    )
    chat_history: list[ChatMessage] | None = None


class Answer(ResearchReport):
    """A report, and as `text` its answer with its sources."""

    text: str


class Research(Workflow):
    """Answer a question from the user's documents, with checked citations."""

    def __init__(self, pack: ResearchPack, library: Library) -> None:
        super().__init__(timeout=None, workflow_name="Research")
        self._pack, self._library = pack, library
        self.__library__ = library  # by which a server's page shows its progress and its sources

    @step
    async def research(self, ctx: Context[Any], ev: Question) -> StopEvent:
        await self._library.refresh()
        said = (ev.chat_history or await ctx.store.get("messages", []))[-_REMEMBERED:]
        earlier = [ChatMessage(each.content[:_ANSWER_LENGTH], each.role) for each in said]
        report = await self._pack.start(ev.question, chat_history=earlier)
        sources = (
            f"[{each.n}] {each.source}: {' '.join(each.excerpt.split())}"
            for each in report.citations
        )
        text = "\n\n".join([report.answer, *sources])
        turn = [ChatMessage(ev.question), ChatMessage(text, "assistant")]
        await ctx.store.update("messages", lambda old: old + turn, default=[])
        return StopEvent(Answer(**dict(report), text=text))


class Query(StartEvent):
    """Words, a phrase or a question, and how many passages to give."""

    model_config = ConfigDict(extra="forbid")

    query: str = Field(pattern=r"\S", max_length=10_000)
    k: int = Field(default=5, ge=1, le=50)


class Search(Workflow):
    """Find the passages of the user's documents that best match a query."""

    def __init__(self, library: Library) -> None:
        super().__init__(timeout=None, workflow_name="Search")
        self._library = library

    @step
    async def search(self, ev: Query) -> StopEvent:
        await self._library.refresh()
        hits = await self._library.index.as_retriever(similarity_top_k=ev.k).aretrieve(ev.query)
        found = [
            Citation.model_validate({**hit.metadata, "n": n, "quote": hit.text})
            for n, hit in enumerate(hits, 1)
        ]
        text = "\n\n".join(f"[{each.n}] {each.source}\n{each.quote}" for each in found)
        return StopEvent({"text": text or "Nothing was found.", "passages": found})


def workflows_of(pack: ResearchPack, library: Library) -> dict[str, Workflow]:
    """The workflows `research` and `search`, by those names, which share the pack's model and
    index."""
    return {"research": Research(pack, library), "search": Search(library)}
