"""Callback handlers listen to the stream of spans, as LlamaIndex's callback events."""

from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from typing import Any

from treadle.support import tracing
from treadle.support.errors import InputError
from treadle.support.settings import Setting
from treadle.support.tracing import Span

ROOT = "root"
"""The `parent_id` of an event that has no parent."""


class CBEventType(StrEnum):
    """The kinds of work that a handler hears about."""

    RUN = "run"
    STEP = "step"
    LLM = "llm"
    FUNCTION_CALL = "function_call"
    EMBEDDING = "embedding"
    RETRIEVE = "retrieve"
    QUERY = "query"


class EventPayload(StrEnum):
    """The keys of an event's payload."""

    NAME = "name"
    RUN_ID = "run_id"
    MESSAGES = "messages"
    RESPONSE = "response"
    MODEL_NAME = "model_name"
    TOOL = "tool"
    FUNCTION_CALL = "function_call"
    FUNCTION_OUTPUT = "function_call_response"
    CHUNKS = "chunks"
    EMBEDDINGS = "embeddings"
    QUERY_STR = "query_str"
    NODES = "nodes"
    OUTCOME = "outcome"
    EXCEPTION = "exception"
    # Never sent, as every prompt is a chat; handlers written for LlamaIndex test for them.
    PROMPT = "formatted_prompt"
    COMPLETION = "completion"


_TYPES: dict[tracing.Kind, CBEventType] = {
    "run": CBEventType.RUN,
    "step": CBEventType.STEP,
    "model": CBEventType.LLM,
    "tool": CBEventType.FUNCTION_CALL,
    "embedding": CBEventType.EMBEDDING,
    "retrieval": CBEventType.RETRIEVE,
    "query": CBEventType.QUERY,
}
_RESULT_KEYS = {
    "tool": EventPayload.FUNCTION_OUTPUT,
    "embedding": EventPayload.EMBEDDINGS,
    "retrieval": EventPayload.NODES,
}


class BaseCallbackHandler:
    """Hears work start and end. Override the methods that you need.

    They are called in the task or thread that does the work, so keep them quick and thread-safe.
    What they raise is logged, and the work goes on.
    """

    event_starts_to_ignore: Sequence[CBEventType] = ()
    event_ends_to_ignore: Sequence[CBEventType] = ()

    def __init__(
        self,
        event_starts_to_ignore: Iterable[CBEventType] | None = None,
        event_ends_to_ignore: Iterable[CBEventType] | None = None,
    ) -> None:
        self.event_starts_to_ignore = tuple(event_starts_to_ignore or ())
        self.event_ends_to_ignore = tuple(event_ends_to_ignore or ())

    def on_event_start(
        self,
        event_type: CBEventType,
        payload: dict[str, Any] | None = None,
        event_id: str = "",
        parent_id: str = "",
        **kwargs: Any,
    ) -> str | None:
        """Work has begun, inside the event `parent_id`, which is `"root"` if there is none."""
        return event_id

    def on_event_end(
        self,
        event_type: CBEventType,
        payload: dict[str, Any] | None = None,
        event_id: str = "",
        **kwargs: Any,
    ) -> None:
        """Work has ended, in whichever way."""

    def start_trace(self, trace_id: str | None = None) -> None:
        """An event with no parent is about to start. `trace_id` is its id."""

    def end_trace(
        self, trace_id: str | None = None, trace_map: dict[str, list[str]] | None = None
    ) -> None:
        """An event with no parent has ended. `trace_map` has each event's children, by id."""

    def _span_started(self, span: Span) -> None:
        parent = next((each for each in span.ancestors() if id(self) in each.kept), None)
        parent_id = parent.id if parent else ROOT
        trace_map = span.kept[id(self)] = parent.kept[id(self)] if parent else {}
        if type(self).end_trace is not BaseCallbackHandler.end_trace:  # else it grows for nothing
            trace_map.setdefault(parent_id, []).append(span.id)
        try:
            if parent is None:
                self.start_trace(span.id)
        finally:
            if (kind := _TYPES[span.kind]) not in self.event_starts_to_ignore:
                self.on_event_start(kind, _opening(span), event_id=span.id, parent_id=parent_id)

    def _span_ended(self, span: Span) -> None:
        try:
            if (kind := _TYPES[span.kind]) not in self.event_ends_to_ignore:
                self.on_event_end(kind, _opening(span) | _closing(span), event_id=span.id)
        finally:
            if not any(id(self) in each.kept for each in span.ancestors()):
                self.end_trace(span.id, span.kept[id(self)])

    def _span_entered(self, span: Span) -> Callable[[], object] | None:
        return None


class CallbackManager:
    """The handlers that hear about work. Make it `Settings.callback_manager`."""

    def __init__(self, handlers: Iterable[BaseCallbackHandler] | None = None) -> None:
        self.handlers: list[BaseCallbackHandler] = []
        self.set_handlers(handlers or ())
        tracing.audience = _handlers

    def add_handler(self, handler: BaseCallbackHandler) -> None:
        """Add a handler, unless it is already here."""
        self.set_handlers([*self.handlers, handler])

    def remove_handler(self, handler: BaseCallbackHandler) -> None:
        """Remove a handler. It still hears the end of what it heard start."""
        self.set_handlers([other for other in self.handlers if other is not handler])

    def set_handlers(self, handlers: Iterable[BaseCallbackHandler]) -> None:
        """Replace all the handlers."""
        if not isinstance(handlers, Iterable):
            raise InputError(
                "CallbackManager takes a list of handlers: CallbackManager([handler])."
            )
        distinct = {id(handler): handler for handler in handlers}
        for handler in distinct.values():
            if not isinstance(handler, BaseCallbackHandler):
                raise InputError(
                    "A handler is an instance of a subclass of treadle's BaseCallbackHandler, "
                    f"not a {type(handler).__name__}."
                )
        self.handlers = list(distinct.values())


default_callback_manager = Setting[CallbackManager](
    "callback_manager", lambda given: given or CallbackManager()
)


def _handlers(source: object) -> Sequence[BaseCallbackHandler]:
    """Those of `Settings`, and those of the manager that a model or the like was given."""
    own = getattr(source, "callback_manager", None)
    more = own.handlers if isinstance(own, CallbackManager) else []
    return [*{id(each): each for each in default_callback_manager().handlers + more}.values()]


def name_of(span: Span) -> str:
    """The name of the workflow, agent, step, model, tool, retriever or engine."""
    source, name = span.source, None
    match span.kind:
        case "run":
            name = span.notes.get("agent") or span.notes["name"]
        case "step":
            name = source
        case "model":
            name = source.metadata.model_name
        case "tool":
            name = source.metadata.name
        case "embedding":
            name = source.model_name
    return name or type(source).__name__


def _opening(span: Span) -> dict[str, Any]:
    name = name_of(span)
    payload: dict[str, Any] = {EventPayload.NAME: name}
    match span.kind:
        case "run":
            payload[EventPayload.RUN_ID] = span.given
        case "model":
            payload[EventPayload.MODEL_NAME] = name
            payload[EventPayload.MESSAGES] = list(span.given.messages)
        case "tool":
            payload[EventPayload.TOOL] = span.source.metadata
            payload[EventPayload.FUNCTION_CALL] = dict(span.given)
        case "embedding":
            payload[EventPayload.MODEL_NAME] = name
            payload[EventPayload.CHUNKS] = list(span.given)
        case "retrieval" | "query":
            payload[EventPayload.QUERY_STR] = span.given
    return payload


def _closing(span: Span) -> dict[str, Any]:
    payload: dict[str, Any] = {EventPayload.OUTCOME: span.outcome}
    if span.error is not None:
        payload[EventPayload.EXCEPTION] = span.error
    if span.result is not None:
        key = _RESULT_KEYS.get(span.kind, EventPayload.RESPONSE)
        payload[key] = str(span.result) if span.kind == "tool" else span.result
    return payload
