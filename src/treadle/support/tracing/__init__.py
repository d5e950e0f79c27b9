"""One stream of spans, for runs, steps, model calls, tools, embeddings, retrieval and queries.

The current span is a context variable, so tasks, threads and sync bridges inherit it. Work is
traced where it is done, inside its recorded call: what a journal replays makes no span.
"""

import logging
import os
from asyncio import CancelledError
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, Protocol, TypeVar

T = TypeVar("T")
Class = TypeVar("Class", bound=type)

Kind = Literal["run", "step", "model", "tool", "embedding", "retrieval", "query"]
Outcome = Literal["completed", "failed", "cancelled", "suspended", "closed"]


class Listener(Protocol):
    def _span_started(self, span: "Span") -> None: ...

    def _span_ended(self, span: "Span") -> None: ...

    def _span_entered(self, span: "Span") -> Callable[[], object] | None:
        """The span is now current. What this returns is called when it no longer is."""


audience: Callable[[object], Sequence[Listener]] | None = None
"""Gives the listeners to a source's work. None until the process makes a `CallbackManager`."""

counts: Counter[tuple[str, str]] = Counter()
"""For a server's metrics: what this process has counted, and for which model."""

hidden_from_listeners: list[ContextVar[Any]] = []
"""Variables of the layers above that are None while a listener runs."""

_current: ContextVar["Span | None"] = ContextVar("treadle_span", default=None)
_providers: dict[type, str] = {}
_in_listener = ContextVar("treadle_in_listener", default=False)


class Span:
    """A piece of work: `source` did it, and made `result` of `given`.

    | kind      | source       | given           | result                  |
    | run       | the workflow | its id          | the stop event          |
    | step      | its name     | which attempt   | what it returned        |
    | model     | the LLM      | a `ChatRequest` | the last `ChatResponse` |
    | tool      | the tool     | its arguments   | a `ToolOutput`          |
    | embedding | the model    | a list of texts | a list of vectors       |
    | retrieval | a retriever  | the query text  | the hits                |
    | query     | an engine    | the query text  | the response            |
    """

    def __init__(self, kind: Kind, source: Any, given: Any, listeners: Sequence[Listener]) -> None:
        self.kind, self.source, self.given, self.listeners = kind, source, given, listeners
        self.id, self.parent = os.urandom(16).hex(), _current.get()
        self.result: Any = None
        self.error: BaseException | None = None
        self.outcome: Outcome | None = None
        self.notes: dict[str, Any] = {}
        self.kept: dict[int, Any] = {}
        """Each listener's own data, by its `id`."""
        self.delegates = False
        """Another span of its kind did the work, as under a model that wraps a model."""
        if self.parent and self.parent.kind == kind:
            self.parent.delegates = True

    def ancestors(self) -> Iterator["Span"]:
        span = self.parent
        while span:
            yield span
            span = span.parent

    def enter(self) -> Callable[[], None]:
        """Make the span current in this context, until what this returns is called."""
        token = _current.set(self)
        exits = [(each, _tell(each, each._span_entered, self)) for each in self.listeners]

        def leave() -> None:
            for listener, undo in reversed(exits):
                if undo:
                    _tell(listener, undo)
            _current.reset(token)

        return leave

    def end(self, outcome: Outcome, error: BaseException | None = None) -> None:
        self.outcome, self.error = outcome, error
        for listener in self.listeners:
            _tell(listener, listener._span_ended, self)


def start(kind: Kind, source: Any, given: Any, **notes: Any) -> Span | None:
    """Begin a span under the current one, if anyone listens. The caller must end it."""
    if audience is None or _in_listener.get() or not (listeners := audience(source)):
        return None
    span = Span(kind, source, given, listeners)
    span.notes = notes
    for listener in listeners:
        _tell(listener, listener._span_started, span)
    return span


def provider(name: str) -> Callable[[Class], Class]:
    """A class decorator: spans of this class of model, or of a subclass, are of this provider."""

    def mark(cls: Class) -> Class:
        _providers[cls] = name
        return cls

    return mark


def provider_of(model: object) -> str:
    """The provider that the model's class is marked with; else the name of its class."""
    marked = (_providers[cls] for cls in type(model).__mro__ if cls in _providers)
    return next(marked, type(model).__name__)


def note(**facts: Any) -> None:
    """Add to the current span: the `agent` whose step it is, the `call_id` of its tool call."""
    if audience and (span := _current.get()):
        span.notes.update(facts)


def embedded(tokens: int) -> None:
    """Report what a provider charged for one request of the embedding under way."""
    if audience and (span := _current.get()) and span.kind == "embedding":
        span.notes["tokens"] = span.notes.get("tokens", 0) + tokens


def called(kind: Kind, source: Any, given: Any, work: Callable[[], T]) -> T:
    """`work()`, in a span."""
    if (span := start(kind, source, given)) is None:
        return work()
    with _ending(span), _inside(span):
        span.result = result = work()
    return result


async def awaiting(kind: Kind, source: Any, given: Any, work: Callable[[], Awaitable[T]]) -> T:
    """`await work()`, in a span."""
    if (span := start(kind, source, given)) is None:
        return await work()
    with _ending(span), _inside(span):
        span.result = result = await work()
    return result


def streamed(
    kind: Kind, source: Any, given: Any, items: AsyncGenerator[T, None]
) -> AsyncGenerator[T, None]:
    """`items`, in a span from its first read to its close. The last item is the result."""
    return _streamed(kind, source, given, items) if audience and audience(source) else items


async def _streamed(
    kind: Kind, source: Any, given: Any, items: AsyncGenerator[T, None]
) -> AsyncGenerator[T, None]:
    """A generator shares its reader's context, so the span is current only during each read."""
    span = start(kind, source, given) or Span(kind, source, given, ())
    with _ending(span):
        try:
            while True:
                with _inside(span):
                    try:
                        span.result = item = await anext(items)
                    except StopAsyncIteration:
                        return
                yield item
        finally:
            with _inside(span):
                await items.aclose()


@contextmanager
def _inside(span: Span) -> Iterator[None]:
    leave = span.enter()
    try:
        yield
    except GeneratorExit:  # the collector closes a dropped coroutine, from any context
        raise
    except BaseException:
        leave()
        raise
    leave()


@contextmanager
def _ending(span: Span) -> Iterator[None]:
    try:
        yield
    except GeneratorExit:
        span.end("closed")
        raise
    except (CancelledError, KeyboardInterrupt, SystemExit):
        span.end("cancelled")
        raise
    except BaseException as error:
        span.end("failed", error)
        raise
    span.end("completed")


def _tell(listener: Listener, method: Callable[..., T], *args: Any) -> T | None:
    """Call a listener. What it does is neither traced nor journalled; what it raises is logged."""
    tokens = [_in_listener.set(True), *(each.set(None) for each in hidden_from_listeners)]
    try:
        return method(*args)
    except (Exception, CancelledError) as error:  # noqa: BLE001 - it is reported
        _report(listener, error)
        return None
    finally:
        for token in tokens:
            token.var.reset(token)


def _report(listener: Listener, error: BaseException) -> None:
    reported = vars(listener).setdefault("_reported_errors", set())
    if type(error) not in reported:
        reported.add(type(error))
        logging.getLogger("treadle").error(
            "The handler %s failed; the work goes on. Repeats of this error are not shown.",
            type(listener).__name__,
            exc_info=error,
        )
