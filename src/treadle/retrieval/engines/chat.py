"""Chat engines: a conversation over an index, which is searched on every turn."""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing, suppress
from enum import StrEnum
from typing import Protocol

from treadle.models.llm import LLM
from treadle.models.messages import ChatMessage
from treadle.models.prompts.templates import BasePromptTemplate, ChatPromptTemplate
from treadle.retrieval.engines import templates
from treadle.retrieval.engines.query import Index, QueryOptions, Search, retriever_for
from treadle.retrieval.engines.responses import Answer, Response, relayed, traced
from treadle.retrieval.engines.synthesis import (
    mode_named,
    streamed,
    synthesizer_for,
    window_of,
)
from treadle.retrieval.engines.templates import Prompted, Template
from treadle.retrieval.search.retrievers import MAX_QUERY, as_bundle
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import ContextOverflowError, InputError

_RESTATED_WITH = 6  # the newest messages, which are what a follow-up points back to

History = Sequence[ChatMessage] | None


class ChatMode(StrEnum):
    """What a chat engine searches for. Each mode equals its name in lower case.

    `CONTEXT` searches for the message itself. `CONDENSE_PLUS_CONTEXT`, which is also `BEST`, first
    restates it with the history. `CONDENSE_QUESTION` does too, and answers without the history.
    """

    CONTEXT = "context"
    CONDENSE_PLUS_CONTEXT = "condense_plus_context"
    CONDENSE_QUESTION = "condense_question"
    BEST = "best"


class Conversation(Protocol):
    """What a chat engine needs of a `Memory`."""

    async def aget(self, input: str | None = None) -> list[ChatMessage]: ...

    def get_all(self) -> list[ChatMessage]: ...

    def put_messages(self, messages: Iterable[ChatMessage]) -> None: ...

    def set(self, messages: Iterable[ChatMessage]) -> None: ...


class _Transcript(list[ChatMessage]):
    async def aget(self, input: str | None = None) -> list[ChatMessage]:
        return list(self)

    def get_all(self) -> list[ChatMessage]:
        return list(self)

    def put_messages(self, messages: Iterable[ChatMessage]) -> None:
        self.extend(messages)

    def set(self, messages: Iterable[ChatMessage]) -> None:
        self[:] = messages


class ChatOptions(QueryOptions, total=False):
    """The keywords of `as_chat_engine`."""

    memory: Conversation | None
    chat_history: History
    context_prompt: Template | None
    condense_prompt: Template | None


class BaseChatEngine(Prompted, ABC):
    """Holds a conversation, in `memory` if it is given. A turn is kept once its answer is whole.

    `index.as_chat_engine` makes one. A subclass writes `async def _areply(message, history)`, which
    returns a `Response` or a `StreamingResponse`.
    """

    def __init__(self, memory: Conversation | None = None) -> None:
        if not (memory is None or hasattr(memory, "put_messages")):
            raise InputError(
                f"memory is a Memory, not {type(memory).__name__}. For messages, use chat_history."
            )
        self._memory: Conversation = _Transcript() if memory is None else memory

    @abstractmethod
    async def _areply(self, message: str, history: Sequence[ChatMessage]) -> Answer:
        """The answer to `message`, streamed or whole."""

    @property
    def chat_history(self) -> list[ChatMessage]:
        """Every message so far."""
        return self._memory.get_all()

    def reset(self) -> None:
        """Forget the conversation."""
        self._memory.set([])

    async def astream_chat(self, message: str, chat_history: History = None) -> Answer:
        """The reply, written as you read it. `chat_history` replaces the conversation so far."""
        message = as_bundle(message).query_str
        if chat_history is not None:
            self._start_from(chat_history)

        async def kept(reply: Answer) -> AsyncGenerator[str, None]:
            async with aclosing(reply.async_response_gen()) as deltas:
                async for delta in deltas:
                    yield delta
            self._memory.put_messages([ChatMessage(message), ChatMessage(str(reply), "assistant")])

        async def turn() -> Answer:
            reply = await self._areply(message, await self._memory.aget(message))
            return relayed(kept(reply), reply)

        return await traced(self, message, turn)

    async def achat(self, message: str, chat_history: History = None) -> Response:
        """The whole reply, with its sources."""
        return await (await self.astream_chat(message, chat_history)).aget_response()

    def stream_chat(self, message: str, chat_history: History = None) -> Answer:
        """`astream_chat`, blocking."""
        return asyncio_run(self.astream_chat(message, chat_history))

    def chat(self, message: str, chat_history: History = None) -> Response:
        """`achat`, blocking."""
        return asyncio_run(self.achat(message, chat_history))

    def chat_repl(self) -> None:
        """Chat in the terminal, printing replies as they are written, until "exit" or Ctrl-D."""
        print('Type "exit" to leave.')
        with suppress(EOFError):
            while (message := input("You: ").strip()) != "exit":
                if message:
                    self.stream_chat(message).print_response_stream()
                    print()

    def _start_from(self, chat_history: Iterable[ChatMessage]) -> None:
        messages = list(chat_history)
        if not all(isinstance(message, ChatMessage) for message in messages):
            raise InputError("chat_history is a list of ChatMessage(text, role=...).")
        self._memory.set(messages)


class _IndexChat(BaseChatEngine):
    """The engine that `index.as_chat_engine` gives."""

    def __init__(
        self, index: Index, chat_mode: str, llm: LLM | str | None, options: ChatOptions
    ) -> None:
        self._mode = mode_named(ChatMode, chat_mode, "chat_mode")
        names = ChatOptions.__annotations__.keys() - QueryOptions.__annotations__.keys()
        retriever, own = retriever_for(index, options, *names)
        self._search = Search(retriever, own.pop("node_postprocessors", None))
        memory, history = own.pop("memory", None), own.pop("chat_history", None)
        condense, self._verbose = own.pop("condense_prompt", None), own.get("verbose", False)
        if (context := own.pop("context_prompt", None)) is not None:
            context = templates.checked("context_prompt", context, templates.TEXT_QA)
            own["text_qa_template"] = _led_by(context)
        self._synthesizer = synthesizer_for(own.pop("response_synthesizer", None), llm, own)
        super().__init__(memory)
        condense = templates.checked("condense_prompt", condense, templates.CONDENSE)
        self._templates = {} if self._mode == ChatMode.CONTEXT else {"condense_prompt": condense}
        self._parts = {"response_synthesizer": self._synthesizer}
        if history is not None:
            self._start_from(history)

    async def _areply(self, message: str, history: Sequence[ChatMessage]) -> Answer:
        said = [  # a memory shared with an agent also has its tool calls
            each
            for each in history
            if each.role in ("user", "assistant") and each.content and not each.tool_calls
        ]
        system, question = [each for each in history if each.role == "system"], message
        if said and self._mode != ChatMode.CONTEXT:
            question = await self._restated(message, said[-_RESTATED_WITH:])
        if self._verbose:
            print(f"Searching for {question!r}")
        hits = await self._search.recorded_hits(as_bundle(question))
        if self._mode == ChatMode.CONDENSE_QUESTION:
            message, said = question, []
        reply = streamed(self._synthesizer, message, hits, [*system, *said])
        reply.metadata["searched_for"] = question
        return reply

    async def _restated(self, message: str, said: Sequence[ChatMessage]) -> str:
        """The message, made to stand alone; or as it is, if there is no room to do that."""
        window = window_of(self._synthesizer)
        prompt, blank = templates.filled(self, "condense_prompt", question=message)
        try:
            lines = window.shared([str(each) for each in said], window.room(prompt))
            messages = prompt.format_messages(**{blank: lines})
            reply = await window.llm.achat(messages, max_tokens=window.max_tokens)
        except ContextOverflowError:
            return message
        return reply.message.content.strip()[:MAX_QUERY] or message


chat_engine_for = _IndexChat  # the class keeps its name, which traces show


def _led_by(context: BasePromptTemplate) -> BasePromptTemplate:
    """The prompt. One with no `query_str` becomes the system prompt, and the message follows."""
    if "query_str" in context.template_vars:
        return context
    messages = [("system", context.get_template()), ("user", "{query_str}")]
    return ChatPromptTemplate(messages).partial_format(**context.kwargs)
