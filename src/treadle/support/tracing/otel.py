"""The stream of spans as OpenTelemetry's, by its conventions for generative AI.

Attribute names are spelled out: the package of conventions has deprecated its constants for them.
"""

import json
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from treadle.support.errors import InputError, MissingExtraError
from treadle.support.tracing import Span, provider_of
from treadle.support.tracing.callbacks import BaseCallbackHandler, name_of

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider

_OPERATIONS = {
    "model": "chat",
    "tool": "execute_tool",
    "embedding": "embeddings",
    "retrieval": "retrieval",
}


class OpenTelemetryHandler(BaseCallbackHandler):
    """Sends spans to `tracer_provider`, by default the global one. Needs the `otel` extra.

    No text of a message, tool call, query or error is sent, unless `capture_content` is true.
    """

    def __init__(
        self, tracer_provider: "TracerProvider | None" = None, *, capture_content: bool = False
    ) -> None:
        try:
            from opentelemetry import context, trace
        except ImportError as error:
            raise MissingExtraError("otel") from error
        if not isinstance(tracer_provider, trace.TracerProvider | None):
            raise InputError(
                f"tracer_provider is a TracerProvider, not a {type(tracer_provider).__name__}."
            )
        if not isinstance(capture_content, bool):  # "false", from a file of settings, is true
            raise InputError(f"capture_content is True or False, not {capture_content!r}.")
        super().__init__()
        self.capture_content = capture_content
        self._context, self._trace = context, trace
        self._tracer = trace.get_tracer("treadle", tracer_provider=tracer_provider)

    def _span_started(self, span: Span) -> None:
        name, operation = name_of(span), _operation(span)
        is_client = span.kind in ("model", "embedding")
        span.kept[id(self)] = self._tracer.start_span(
            f"{operation or span.kind} {name}",
            kind=self._trace.SpanKind.CLIENT if is_client else self._trace.SpanKind.INTERNAL,
            attributes=_known({"gen_ai.operation.name": operation, **_opening(span, name)}),
        )

    def _span_entered(self, span: Span) -> Callable[[], object] | None:
        if (theirs := span.kept.get(id(self))) is None:
            return None
        token = self._context.attach(self._trace.set_span_in_context(theirs))
        return partial(self._context.detach, token)

    def _span_ended(self, span: Span) -> None:
        if (theirs := span.kept.get(id(self))) is None:
            return
        try:
            if theirs.is_recording():
                theirs.set_attributes(_known(_closing(span)))
                if failure := _failure(span):
                    kind, message = failure
                    theirs.set_attribute("error.type", kind)
                    description = _encodable(message) if self.capture_content else None
                    theirs.set_status(self._trace.StatusCode.ERROR, description)
                if self.capture_content:
                    theirs.set_attributes(_known(_content(span)))
        finally:
            theirs.end()


def _operation(span: Span) -> str | None:
    if span.kind == "run":
        return "invoke_agent" if span.notes["agent"] else "invoke_workflow"
    return _OPERATIONS.get(span.kind)


def _opening(span: Span, name: str) -> dict[str, Any]:
    source, given = span.source, span.given
    step = span.parent.notes if span.parent and span.parent.kind == "step" else {}
    match span.kind:
        case "run":
            key = "gen_ai.agent.name" if span.notes["agent"] else "gen_ai.workflow.name"
            return {key: name, "treadle.run.id": given, "gen_ai.conversation.id": _session_of(span)}
        case "step":
            return {"treadle.step.attempt": given}
        case "model":
            return {
                "gen_ai.provider.name": provider_of(source),
                "gen_ai.request.model": name,
                "gen_ai.request.stream": True,
                "gen_ai.conversation.id": _session_of(span),
                "gen_ai.request.max_tokens": given.max_tokens,
                "gen_ai.request.temperature": given.temperature,
                "gen_ai.output.type": None if given.schema is None else "json",
                "gen_ai.agent.name": step.get("agent"),
            }
        case "tool":
            return {
                "gen_ai.tool.name": name,
                "gen_ai.tool.type": "function",
                "gen_ai.tool.call.id": step.get("call_id"),
                "gen_ai.agent.name": step.get("agent"),
            }
        case "embedding":
            return {"gen_ai.provider.name": provider_of(source), "gen_ai.request.model": name}
    return {}


def _session_of(span: Span | None) -> str | None:
    return (span.notes.get("session") or _session_of(span.parent)) if span else None


def _closing(span: Span) -> dict[str, Any]:
    result = span.result
    facts: dict[str, Any] = {
        "treadle.outcome": span.outcome,
        "gen_ai.agent.name": span.notes.get("agent"),
    }
    if span.kind == "model" and result is not None:
        if span.outcome == "completed":
            facts["gen_ai.response.finish_reasons"] = [_finish_reason(span)]
        if not span.delegates:
            facts["gen_ai.usage.input_tokens"] = result.usage.prompt_tokens or None
            facts["gen_ai.usage.cache_read.input_tokens"] = result.usage.cached_tokens or None
            facts["gen_ai.usage.output_tokens"] = result.usage.completion_tokens or None
    elif span.kind == "embedding" and result is not None and len(result):
        facts["gen_ai.embeddings.dimension.count"] = len(result[0])
        facts["gen_ai.usage.input_tokens"] = span.notes.get("tokens")
    return facts


def _finish_reason(span: Span) -> str:
    if span.outcome != "completed":
        return "error"
    if span.result.truncated:
        return "length"
    return "tool_call" if span.result.message.tool_calls else "stop"


def _failure(span: Span) -> tuple[str, str] | None:
    """The type and the message of what went wrong. A traceback or a cause could hold a key."""
    if span.error is not None:
        return type(span.error).__qualname__, str(span.error)
    if span.kind == "tool" and span.result is not None and span.result.is_error:
        return "tool_error", span.result.content
    return None


def _content(span: Span) -> dict[str, Any]:
    given, result = span.given, span.result
    match span.kind:
        case "model":
            tools = [{"type": "function", **vars(tool)} for tool in given.tools]
            reply = result and {**_message(result.message), "finish_reason": _finish_reason(span)}
            return {
                "gen_ai.input.messages": _json([_message(each) for each in given.messages]),
                "gen_ai.output.messages": reply and _json([reply]),
                "gen_ai.tool.definitions": _json(tools) if tools else None,
            }
        case "tool":
            return {
                "gen_ai.tool.call.arguments": _json(dict(given)),
                "gen_ai.tool.call.result": result and result.content,
            }
        case "retrieval":
            hits = [{"id": hit.node.id_, "score": hit.score} for hit in result or ()]
            return {"gen_ai.retrieval.query.text": given, "gen_ai.retrieval.documents": _json(hits)}
        case "query":
            return {"treadle.query.text": given}
    return {}


def _message(message: Any) -> dict[str, Any]:
    parts: list[dict[str, Any]] = []
    if message.role == "tool":
        parts = [{"type": "tool_call_response", "id": message.tool_id, "response": message.content}]
    elif message.content:
        parts = [{"type": "text", "content": message.content}]
    parts += [
        {
            "type": "tool_call",
            "id": call.tool_id,
            "name": call.tool_name,
            "arguments": call.malformed or call.tool_kwargs,
        }
        for call in message.tool_calls
    ]
    return {"role": message.role, "parts": parts}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True, default=str)


def _known(attributes: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _encodable(value) if isinstance(value, str) else value
        for key, value in attributes.items()
        if value is not None
    }


def _encodable(text: str) -> str:
    """An exporter can't encode a lone surrogate."""
    return text.encode(errors="replace").decode()
