"""A conversation that its owner carries from one run to the next."""

from collections.abc import Iterable, Sequence
from typing import Any, Self
from weakref import WeakKeyDictionary

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr

from treadle.agents.memory.history import Exchange, exchanges, fit, latest_question
from treadle.agents.memory.recall import Archive, old_rounds, recalled_text, with_recalled
from treadle.models.budget import Budget
from treadle.models.llm import LLM
from treadle.models.messages import ChatMessage
from treadle.models.registry import resolve_llm
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError
from treadle.support.settings import default_tokenizer
from treadle.support.unwrapped import refuse_unwrapped
from treadle.workflow.context import Context, ledger_of
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.handler import WorkflowHandler


class Memory(BaseModel):
    """A conversation. Pass it to `run(memory=...)`, and a run that completes adds its messages.

    It keeps every message; a model is shown the newest that fit in `token_limit`. With `recall=n`,
    the turns that no longer fit are indexed, and the model is also shown the n passages of them
    that best match the question. `vectors` holds their embeddings, so that none is made twice.
    """

    model_config = ConfigDict(extra="forbid")

    session_id: str | None = None
    messages: list[ChatMessage] = Field(default_factory=list)
    token_limit: int = Field(default=30_000, gt=0)
    recall: int = Field(default=0, ge=0)
    vectors: dict[str, str] = Field(default_factory=dict, repr=False)
    _archive: Archive = PrivateAttr(default_factory=Archive)

    @classmethod
    def from_defaults(
        cls,
        session_id: str | None = None,
        chat_history: Iterable[ChatMessage] | None = None,
        token_limit: int = 30_000,
        *,
        recall: int = 0,
    ) -> Self:
        """A memory that starts with `chat_history`."""
        messages = checked_messages(chat_history or ())
        return cls(session_id=session_id, messages=messages, token_limit=token_limit, recall=recall)

    def put(self, message: ChatMessage) -> None:
        """Add a message."""
        self.put_messages([message])

    def put_messages(self, messages: Iterable[ChatMessage]) -> None:
        """Add several messages."""
        self.messages.extend(checked_messages(messages))

    def set(self, messages: Iterable[ChatMessage]) -> None:
        """Replace the conversation."""
        messages = checked_messages(messages)
        if messages[: len(self.messages)] != self.messages:
            self.vectors, self._archive = {}, Archive()
        self.messages = messages

    def get(self, input: str | None = None) -> list[ChatMessage]:
        """The newest messages that fit in `token_limit`. A tool call stays with its result.

        With `recall`, the user's newest message is led by the old passages that match `input`, or
        else that message.
        """
        if not self.messages:
            return []
        history = exchanges(self.messages)
        at = latest_question(history) or 0
        question, room = history[at].messages[0], self.token_limit
        budget = Budget(default_tokenizer())
        recalled = self._recalled(history, at, input or question.content, room, budget)
        return fit(history, at, with_recalled(question, recalled), room, budget)

    def get_all(self) -> list[ChatMessage]:
        """Every message."""
        return list(self.messages)

    def reset(self) -> None:
        """Forget every message."""
        self.set([])

    async def aput(self, message: ChatMessage) -> None:
        """`put`, to await."""
        self.put(message)

    async def aput_messages(self, messages: Iterable[ChatMessage]) -> None:
        """`put_messages`, to await."""
        self.put_messages(messages)

    async def aset(self, messages: Iterable[ChatMessage]) -> None:
        """`set`, to await."""
        self.set(messages)

    async def aget(self, input: str | None = None) -> list[ChatMessage]:
        """`get`, to await. Embedding is done off the event loop."""
        return await in_thread(self.get, input) if self.recall else self.get(input)

    async def aget_all(self) -> list[ChatMessage]:
        """`get_all`, to await."""
        return self.get_all()

    async def areset(self) -> None:
        """`reset`, to await."""
        self.reset()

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


def share_index(memory: Memory, handler: WorkflowHandler) -> None:
    """Let a run that has just been started use the memory's index, which no journal holds."""
    if memory.recall:
        _shared[ledger_of(handler.ctx)] = memory


def recall_from_memory(
    ctx: Context[Any], history: Sequence[Exchange], at: int, count: int, room: int, budget: Budget
) -> str:
    """Find what to show of the old rounds, for the question `at` that position.

    A run that was resumed without its memory indexes its own copy of the conversation.
    """
    memory = _shared.pop(ledger_of(ctx), None) or Memory(recall=count)
    return memory._recalled(history, at, history[at].messages[0].content, room, budget)
