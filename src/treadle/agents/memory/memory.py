"""A conversation that its owner carries from one run to the next."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any, Self, TypeVar, cast
from uuid import uuid4
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from treadle.agents.memory.blocks import BaseMemoryBlock, FactExtractionMemoryBlock, text_of
from treadle.agents.memory.history import (
    Exchange,
    exchanges,
    fit,
    flatten,
    latest_question,
    newest_within,
)
from treadle.agents.memory.recall import Archive, old_rounds, recalled_text, with_recalled
from treadle.agents.memory.stored import StoredMessages
from treadle.models.budget import Budget
from treadle.models.llm import LLM
from treadle.models.messages import ChatMessage
from treadle.models.registry import resolve_llm
from treadle.support.concurrency import asyncio_run, in_thread
from treadle.support.errors import InputError
from treadle.support.settings import default_tokenizer
from treadle.support.unwrapped import refuse_unwrapped
from treadle.workflow.context import Context, ledger_of
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.handler import WorkflowHandler

T = TypeVar("T")


class InsertMethod(StrEnum):
    """Where a memory's blocks are shown: in the system prompt, or ahead of the user's message."""

    SYSTEM = "system"
    USER = "user"


class Memory(BaseModel):
    """A conversation. Pass it to `run(memory=...)`, and a run that completes adds its messages.

    It keeps every message; a model is shown the newest that fit in `token_limit`. With `recall=n`,
    the turns that no longer fit are indexed, and the model is also shown the n passages of them
    that best match the question. `vectors` holds their embeddings, so that none is made twice.

    With `memory_blocks`, messages have `chat_history_token_ratio` of the limit, and the blocks the
    rest. These are given the older messages, about `token_flush_size` tokens at a time; `flushed`
    counts those. Blocks and a `database` are no part of the memory's JSON.
    """

    model_config = ConfigDict(extra="forbid", defer_build=True, arbitrary_types_allowed=True)
    __incidental__ = (
        "memory_blocks",
        "chat_history_token_ratio",
        "token_flush_size",
        "insert_method",
    )

    session_id: str | None = None
    messages: list[ChatMessage] = Field(default_factory=list)
    token_limit: int = Field(default=30_000, gt=0)
    recall: int = Field(default=0, ge=0)
    vectors: dict[str, str] = Field(default_factory=dict, repr=False)
    memory_blocks: list[BaseMemoryBlock] = Field(default_factory=list, exclude=True)  # type: ignore[type-arg]
    chat_history_token_ratio: float = Field(default=0.7, gt=0, le=1)
    token_flush_size: int = Field(default=3000, ge=0)
    insert_method: InsertMethod = InsertMethod.SYSTEM
    flushed: int = Field(default=0, repr=False)
    database: StoredMessages | None = Field(default=None, exclude=True, repr=False)
    _archive: Archive = PrivateAttr(default_factory=Archive)

    @classmethod
    def from_defaults(
        cls,
        session_id: str | None = None,
        chat_history: Iterable[ChatMessage] | None = None,
        token_limit: int = 30_000,
        memory_blocks: Iterable[BaseMemoryBlock[Any]] | None = None,
        *,
        recall: int = 0,
        chat_history_token_ratio: float = 0.7,
        token_flush_size: int = 3000,
        insert_method: str = "system",
        async_database_uri: str | None = None,
        table_name: str = "memory",
    ) -> Self:
        """A memory that starts with `chat_history`.

        With `async_database_uri`, a SQLite or Postgres address, the messages are kept there under
        `table_name` and `session_id`, and it starts with those that are there.
        """
        refuse_unwrapped(blocks := list(memory_blocks or ()))
        memory = cls(
            session_id=session_id or (uuid4().hex if blocks or async_database_uri else None),
            messages=[],  # the fields that are given count in a stored call's identity
            token_limit=token_limit,
            recall=recall,
            memory_blocks=blocks,
            chat_history_token_ratio=chat_history_token_ratio,
            token_flush_size=token_flush_size,
            insert_method=InsertMethod(insert_method),
        )
        if async_database_uri and not async_database_uri.endswith(":memory:"):
            memory.database = StoredMessages(async_database_uri, table_name, str(memory.session_id))
        if chat_history is None:
            memory.get_all()
        else:
            memory.set(chat_history)
        return memory

    def put(self, message: ChatMessage) -> None:
        """Add a message."""
        self.put_messages([message])

    def put_messages(self, messages: Iterable[ChatMessage]) -> None:
        """Add several messages."""
        messages = checked_messages(messages)
        if self.database:
            self.database.add(messages)
        self.messages.extend(messages)

    def set(self, messages: Iterable[ChatMessage]) -> None:
        """Replace the conversation."""
        messages = checked_messages(messages)
        if self.database:
            self.database.add(messages, replacing=True)
        self._hold(messages)

    def get(self, input: str | None = None) -> list[ChatMessage]:
        """The newest messages that fit in `token_limit`. A tool call stays with its result.

        With `recall`, the user's newest message is led by the old passages that match `input`, or
        else that message. What blocks show leads that message too, or is a system message.
        """
        return asyncio_run(self.aget(input)) if self.memory_blocks else self._newest(input, "")

    def get_all(self) -> list[ChatMessage]:
        """Every message."""
        if self.database:
            messages, noted = self.database.read()
            self._hold(messages)
            if noted.get("flushed", 0) > self.flushed:  # by another object, or another process
                self.flushed = noted["flushed"]
                for block in self._with_facts():
                    block.facts = noted["facts"].get(block.name, block.facts)
        return list(self.messages)

    def reset(self) -> None:
        """Forget every message."""
        self.set([])

    async def aput(self, message: ChatMessage) -> None:
        """`put`, to await."""
        await self.aput_messages([message])

    async def aput_messages(self, messages: Iterable[ChatMessage]) -> None:
        """`put_messages`, to await. The blocks are given what no longer fits."""
        await self._apart(self.put_messages, messages)
        await self._flush(self.messages)

    async def aset(self, messages: Iterable[ChatMessage]) -> None:
        """`set`, to await."""
        await self._apart(self.set, messages)

    async def aget(self, input: str | None = None) -> list[ChatMessage]:
        """`get`, to await. Embedding is done off the event loop."""
        notes = ""
        if self.memory_blocks:
            asked = [ChatMessage(input)] if input else []
            notes = await self._notes([*await self.aget_all(), *asked])
        return await self._apart(self._newest, input, notes)

    async def aget_all(self) -> list[ChatMessage]:
        """`get_all`, to await."""
        return await self._apart(self.get_all)

    async def areset(self) -> None:
        """`reset`, to await."""
        await self.aset([])

    async def _apart(self, work: Callable[..., T], *args: object) -> T:
        return (
            cast(T, await in_thread(work, *args)) if self.recall or self.database else work(*args)
        )

    def _hold(self, messages: list[ChatMessage]) -> None:
        if messages[: len(self.messages)] != self.messages:
            self.vectors, self._archive, self.flushed = {}, Archive(), 0
        self.messages = messages

    def _newest(self, query: str | None, notes: str) -> list[ChatMessage]:
        history, room = exchanges(self.get_all()), room_for_messages(self)
        as_system = [ChatMessage(notes, "system")] if notes else []
        if not history:
            return as_system
        at, budget = latest_question(history) or 0, Budget(default_tokenizer())
        question = history[at].messages[0]
        lead = self._recalled(history, at, query or question.content, room, budget)
        if notes and self.insert_method == InsertMethod.USER:
            lead, as_system = f"{notes}\n{lead}", []
        return [*as_system, *fit(history, at, with_recalled(question, lead), room, budget)]

    async def _flush(self, messages: list[ChatMessage]) -> None:
        """Give the blocks the turns that no longer fit, and more, so that this is seldom due."""
        if not self.memory_blocks:
            return
        history, room = exchanges(messages[self.flushed :]), room_for_messages(self)
        places, budget = range(len(history)), Budget(default_tokenizer())
        if not newest_within(history, places, room, budget)[0]:
            return
        end, _ = newest_within(
            history, places, max(room - self.token_flush_size, room // 2), budget
        )
        asked = [at for at in places if history[at].role == "user"] or [0]
        old = flatten(history[: next((at for at in asked if at >= end), asked[-1])])
        if not old:
            return
        self.session_id = self.session_id or uuid4().hex  # by which blocks tell users apart
        start, self.flushed = self.flushed, self.flushed + len(old)  # so that no other task does it
        try:
            for block in self.memory_blocks:
                await block.aput(old, True, self.session_id)
        except BaseException:
            self.flushed = min(self.flushed, start)
            raise
        if self.database:
            facts = {block.name: block.facts for block in self._with_facts()}
            await in_thread(self.database.note, {"flushed": self.flushed, "facts": facts})

    def _with_facts(self) -> list[FactExtractionMemoryBlock]:
        return [each for each in self.memory_blocks if isinstance(each, FactExtractionMemoryBlock)]

    async def _notes(self, messages: list[ChatMessage]) -> str:
        """What the blocks show for a conversation, within what its messages leave of the limit."""
        await self._flush(messages)
        budget, newest = Budget(default_tokenizer()), messages[self.flushed :]
        left = self.token_limit - min(budget.cost(newest), room_for_messages(self))
        shown = []
        for block in sorted(self.memory_blocks, key=lambda block: block.priority):
            content = await block.aget(newest, session_id=self.session_id)
            text = text_of(content)
            if block.priority and (over := budget.count(text) - left) > 0:
                text = budget.trim(text_of(await block.atruncate(content, over)), max(left, 0))
            left -= budget.count(text)
            if text:
                shown.append(f"<{block.name}>\n{text}\n</{block.name}>")
        return "\n".join(["<memory>", *shown, "</memory>"]) if shown else ""

    def _recalled(
        self, history: Sequence[Exchange], at: int, query: str, room: int, budget: Budget
    ) -> str:
        if not (
            self.recall and query.strip() and (old := old_rounds(history, at, room, budget)[0])
        ):
            return ""
        passages, self.vectors = self._archive.search(old, self.vectors, query, self.recall)
        return recalled_text(passages, room, budget)


class ChatMemoryBuffer(Memory):
    """A `Memory` whose limit can be taken from a model."""

    @classmethod
    def from_defaults(  # type: ignore[override]
        cls,
        chat_history: Iterable[ChatMessage] | None = None,
        llm: LLM | str | None = None,
        token_limit: int | None = None,
    ) -> Self:
        """`token_limit` defaults to three quarters of `llm`'s window, or with no `llm` to 3,000."""
        if token_limit is None:
            token_limit = resolve_llm(llm).metadata.context_window * 3 // 4 if llm else 3000
        return super().from_defaults(None, chat_history, token_limit)


def room_for_messages(memory: Memory) -> int:
    share = memory.chat_history_token_ratio if memory.memory_blocks else 1
    return max(int(memory.token_limit * share), 1)


def checked_messages(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """List the messages, and refuse anything that a memory can't hold."""
    listed = list(messages)
    for message in listed:
        if not isinstance(message, ChatMessage):
            refuse_unwrapped(message)
            raise InputError(
                f"A memory holds ChatMessages, not a {type(message).__name__}. "
                "Make each with ChatMessage(text, role=...)."
            )
    return listed


_shared: WeakKeyDictionary[Ledger, Memory] = WeakKeyDictionary()


def lend_to_run(memory: Memory, handler: WorkflowHandler) -> None:
    """Let a run that has just been started use the memory's index and blocks, which no journal
    holds."""
    if memory.recall or memory.memory_blocks:
        _shared[ledger_of(handler.ctx)] = memory


async def notes_from_memory(ctx: Context[Any], history: Sequence[Exchange]) -> str:
    """What the blocks of the run's memory show. One that was resumed without it has none."""
    memory = _shared.get(ledger_of(ctx))
    return await memory._notes(flatten(history)) if memory else ""


def recall_from_memory(
    ctx: Context[Any], history: Sequence[Exchange], at: int, count: int, room: int, budget: Budget
) -> str:
    """Find what to show of the old rounds, for the question `at` that position.

    A run that was resumed without its memory indexes its own copy of the conversation.
    """
    memory = _shared.pop(ledger_of(ctx), None) or Memory(recall=count)
    return memory._recalled(history, at, history[at].messages[0].content, room, budget)
