"""A model that says what it is told to, for tests."""

from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, field
from inspect import isawaitable
from typing import Any, TypeAlias

from treadle.journal.codec import fingerprint
from treadle.models.llm import LLM
from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    ChatResponse,
    LLMMetadata,
    ReplyChunk,
    ToolSelection,
    Usage,
)
from treadle.support.errors import InputError

Reply: TypeAlias = str | ToolSelection | Sequence[ToolSelection]
Replier: TypeAlias = Callable[[Sequence[ChatMessage]], Any]


def call(tool_name: str, /, **arguments: Any) -> ToolSelection:
    """A reply that calls a tool: `call("search", q="tides")`."""
    return ToolSelection(tool_name=tool_name, tool_kwargs=arguments)


@dataclass
class Tape:
    """What scripted models said to each request in the first run, and how far this run has come."""

    replies: dict[str, list[list[ChatResponse] | Exception]]
    is_recording: bool
    played: Counter[str] = field(default_factory=Counter)
    committed: Counter[str] = field(default_factory=Counter)

    def commit(self) -> None:
        self.committed = self.played.copy()


playing: ContextVar[Tape | None] = ContextVar("treadle_tape", default=None)


class ScriptedLLM(LLM):
    """Gives its replies in order: `ScriptedLLM([call("search", q="tides"), "The answer."])`.

    A reply is a string, a `call(...)`, a list of calls, or a function (sync or async) from the
    messages to one of those. `ScriptedLLM(fn)` answers every request with `fn`. `requests` has one
    entry a call, with `.messages` and `.tools`. Usage counts a token for each message sent, and one
    for each word or call of the reply. Under `check_recovery`, a request gets the reply that it got
    in the first run, so that a script keeps its place across a crash.
    """

    def __init__(
        self, replies: Sequence[Reply | Replier] | Replier, *, context_window: int = 128_000
    ) -> None:
        if isinstance(replies, str):
            raise InputError(f"ScriptedLLM takes a list of replies: ScriptedLLM([{replies!r}]).")
        self.requests: list[ChatRequest] = []
        self._replies = replies
        self._metadata = LLMMetadata(
            context_window=context_window, is_function_calling_model=True, model_name="scripted"
        )

    @property
    def metadata(self) -> LLMMetadata:
        return self._metadata

    async def generate(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        self.requests.append(request)
        reply: Any = self._next()
        if callable(reply):
            reply = reply(request.messages)
        if isawaitable(reply):
            reply = await reply
        sent = len(request.messages)
        if isinstance(reply, str):
            *words, last = reply.split(" ")
            for word in words:
                yield ReplyChunk(word + " ")
            yield ReplyChunk(
                last, usage=Usage(prompt_tokens=sent, completion_tokens=len(words) + 1)
            )
            return
        calls = reply if isinstance(reply, list | tuple) else [reply]
        if not all(isinstance(each, ToolSelection) for each in calls):
            raise InputError(f"A scripted reply is a string, a call or a list of calls: {reply!r}.")
        usage = Usage(prompt_tokens=sent, completion_tokens=len(calls))
        yield ReplyChunk(tool_calls=calls, usage=usage)

    async def _accumulate(self, request: ChatRequest) -> AsyncGenerator[ChatResponse, None]:
        tape = playing.get()
        if tape is None:
            async for response in super()._accumulate(request):
                yield response
            return
        # The ids of its tool calls tell an agent's turn, whatever order parallel tools ended in.
        ids = [message.tool_id for message in request.messages if message.tool_id]
        key = fingerprint([ids, len(request.messages)] if ids else request)
        replies = tape.replies.setdefault(key, [])
        if tape.is_recording or not replies:
            reply: list[ChatResponse] | Exception
            try:
                reply = [response async for response in super()._accumulate(request)]
            except Exception as error:  # noqa: BLE001 - raised below, and again in later runs
                reply = error
            replies.append(reply)
        else:
            reply = replies[min(tape.played[key], len(replies) - 1)]
        tape.played[key] += 1
        if isinstance(reply, Exception):
            raise reply
        for response in reply:
            yield deepcopy(response)

    def _next(self) -> Reply | Replier:
        if callable(self._replies):
            return self._replies
        if len(self.requests) > len(self._replies):
            raise InputError(
                f"ScriptedLLM got request {len(self.requests)}, but its script ends after "
                f"{len(self._replies)}. Add a reply to: {self.requests[-1].messages[-1]}"
            )
        return self._replies[len(self.requests) - 1]
