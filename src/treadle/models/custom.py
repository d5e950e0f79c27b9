"""`CustomLLM`: a model written as two blocking methods, adapted onto `LLM.generate`."""

import inspect
from abc import abstractmethod
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar, copy_context
from copy import copy
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, TypeVar

from pydantic.fields import FieldInfo, ModelPrivateAttr

from treadle.models.llm import LLM, ReplyCheck, as_completion
from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    ChatResponse,
    CompletionResponse,
    MessageRole,
    ReplyChunk,
)
from treadle.models.prompts.templates import transcript
from treadle.support.concurrency import asyncio_run, in_thread, iterate
from treadle.support.errors import InputError, did_you_mean

F = TypeVar("F", bound=Callable[..., Any])

_answering: ContextVar[object] = ContextVar("treadle_custom_llm", default=None)


@dataclass(frozen=True)
class _Call(ChatRequest):
    """A request that says which of the user's methods answers it, and with what keywords."""

    method: str = "stream_complete"
    keywords: Mapping[str, Any] = field(default_factory=dict)


class CustomLLM(LLM):
    """A model of your own: write `metadata`, `complete` and, to stream, `stream_complete`.

    They run off the event loop, and are recorded and traced like any model's calls. Annotated class
    attributes are keywords of the constructor; pydantic's `Field` may give their defaults.
    """

    def __init__(self, **fields: Any) -> None:
        cls = type(self)
        hints = [hint for base in cls.__mro__ for hint in inspect.get_annotations(base).items()]
        names = {name for name, hint in hints if "ClassVar" not in str(hint)}  # it may be postponed
        if unknown := sorted(fields.keys() - names):
            hint = did_you_mean(unknown[0], names)
            raise TypeError(f"{cls.__name__} has no field {unknown[0]!r}.{hint}")
        for name in names:
            default = getattr(cls, name, FieldInfo())
            if name in fields:
                setattr(self, name, fields[name])
            elif name not in vars(self):
                self._set_default(name, default)

    def _set_default(self, name: str, default: object) -> None:
        if isinstance(default, FieldInfo):
            if not default.is_required():
                setattr(self, name, default.get_default(call_default_factory=True))
            elif not name.startswith("_"):
                raise TypeError(f"{type(self).__name__} needs a value for its field {name!r}.")
        elif isinstance(default, ModelPrivateAttr):
            factory: Any = default.default_factory
            setattr(self, name, factory() if factory else copy(default.default))
        elif isinstance(default, list | dict | set):
            setattr(self, name, copy(default))

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in ("complete", "stream_complete"):
            if name in vars(cls):
                setattr(cls, name, _through_generate(name, vars(cls)[name]))

    @abstractmethod
    def complete(self, prompt: str, **kwargs: Any) -> CompletionResponse:
        """Reply to a prompt."""

    def stream_complete(self, prompt: str, **kwargs: Any) -> Iterator[CompletionResponse]:
        """Yield the reply as it is written. If you leave this out, it comes in one piece."""
        yield self.complete(prompt, **kwargs)

    async def _reply(self, request: ChatRequest, check: ReplyCheck | None = None) -> ChatResponse:
        return await super()._reply(replace(_Call(**vars(request)), method="complete"), check)

    async def generate(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        call = request if isinstance(request, _Call) else _Call(**vars(request))
        limits = {"max_tokens": call.max_tokens, "temperature": call.temperature}
        keywords = {name: value for name, value in limits.items() if value is not None}
        chunks = self._chunks(call.method, self._prompt(call), {**keywords, **call.keywords})
        context = copy_context()
        context.run(_answering.set, self)
        while chunk := await in_thread(context.run, next, chunks, None):
            yield chunk

    def _prompt(self, request: ChatRequest) -> str:
        if request.callable_tools or any(message.images for message in request.messages):
            raise InputError(
                f"{type(self).__name__} is a CustomLLM, which takes only text. For tools, use "
                "ReActAgent; for tools or images of its own, subclass LLM and write `generate`."
            )
        first, *rest = request.messages
        if first.role == MessageRole.USER and not rest:
            return first.content
        return transcript(request.messages)

    def _chunks(self, method: str, prompt: str, keywords: dict[str, Any]) -> Iterator[ReplyChunk]:
        written = ""
        if method == "stream_complete":
            with suppress(NotImplementedError):
                for part in map(self._checked, self.stream_complete(prompt, **keywords) or ()):
                    delta = part.delta or part.text.removeprefix(written)
                    written += delta
                    yield ReplyChunk(delta, truncated=part.truncated, raw=part.raw)
                if written:
                    yield ReplyChunk(usage=part.usage)
                    return
            if written:
                raise InputError(f"{type(self).__name__}.stream_complete gave up midway.")
        whole = self._checked(self.complete(prompt, **keywords))
        yield ReplyChunk(whole.text, usage=whole.usage, truncated=whole.truncated, raw=whole.raw)

    def _checked(self, response: object) -> CompletionResponse:
        if not isinstance(response, CompletionResponse):
            raise InputError(
                f"{type(self).__name__} replied with a {type(response).__name__}. Its complete "
                "must return, and its stream_complete yield, CompletionResponse(text=...)."
            )
        return response


def _through_generate(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    """Send a direct call of the user's method the way that every other call goes."""

    @wraps(method)
    def call(self: CustomLLM, prompt: str, *args: Any, **keywords: Any) -> Any:
        if _answering.get() is self:
            return method(self, prompt, *args, **keywords)
        if args:
            named = inspect.signature(method).bind(self, prompt, *args).arguments
            keywords |= dict(list(named.items())[2:])
        request = _Call((ChatMessage(prompt),), method=name, keywords=keywords)
        if name == "complete":
            return as_completion(asyncio_run(self._reply(request)))
        return map(as_completion, iterate(self._respond(request)))

    return call


def llm_completion_callback() -> Callable[[F], F]:
    """Leaves a method as it is, since a `CustomLLM`'s calls are traced with or without it."""
    return lambda method: method
