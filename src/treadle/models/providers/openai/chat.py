"""OpenAI's Chat Completions protocol: a request's body, and the reading of its stream."""

import json
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    ImageBlock,
    ReplyChunk,
    TextBlock,
    ToolSelection,
    Usage,
)
from treadle.models.providers.remote import (
    Json,
    is_open,
    plain_arguments,
    subschemas,
    with_portable_ids,
)
from treadle.models.providers.service import Service

if TYPE_CHECKING:
    from openai.types import CompletionUsage
    from openai.types.chat import ChatCompletionChunk
    from openai.types.chat.chat_completion_chunk import ChoiceDeltaToolCall

_NOT_STRICT = {"oneOf", "allOf", "prefixItems", "uniqueItems", "patternProperties", "default"}


def body(
    request: ChatRequest, kept: Callable[[ChatMessage], Json], effort: str | None, is_openais: bool
) -> Json:
    """The request's fields; None stands for one that is left out."""
    tools = request.callable_tools  # no others are sent, since some servers ignore `tool_choice`
    return {
        "messages": list(_messages(request, kept)),
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": vars(tool)} for tool in tools] or None,
        "tool_choice": tool_choice(request),
        "response_format": None
        if request.schema is None
        else {"type": "json_schema", "json_schema": reply_format(request.schema)},
        "max_completion_tokens" if is_openais else "max_tokens": request.max_tokens,
        "temperature": request.temperature,
        "reasoning_effort": effort,
    }


def tool_choice(request: ChatRequest) -> str | None:
    """The mode that goes with the request's `callable_tools`."""
    if not request.callable_tools:
        return None
    return "auto" if request.tool_choice == "auto" else "required"


def arguments(call: ToolSelection) -> str:
    """A call's arguments as JSON text."""
    return json.dumps(plain_arguments(call), ensure_ascii=False)


def reply_format(schema: Mapping[str, Any]) -> Json:
    """The schema as OpenAI takes it: `strict`, with its objects closed, if it allows that."""
    closed = deepcopy(dict(schema))
    for part in subschemas(closed):
        has_optional = set(part.get("properties", ())) != set(part.get("required", ()))
        is_described_ref = "$ref" in part and len(part) > 1
        if is_open(part) or has_optional or is_described_ref or part.keys() & _NOT_STRICT:
            return {"name": "reply", "schema": schema, "strict": False}
        if part.get("type") == "object":
            part["additionalProperties"] = False
    return {"name": "reply", "schema": closed, "strict": True}


def _messages(request: ChatRequest, kept: Callable[[ChatMessage], Json]) -> Iterator[Json]:
    # Only a user's message may hold images, and none may come between the results of one reply.
    waiting: list[Json] = []
    for message in with_portable_ids(request.messages, r".{1,40}"):
        if waiting and not message.tool_id:
            yield {"role": "user", "content": waiting}
            waiting = []
        role = "user" if message.role == "tool" and not message.tool_id else message.role.value
        wire: Json = {"role": role, "content": message.content}
        if role != "user":
            waiting += map(_part, message.images)
        elif message.images:
            wire["content"] = list(map(_part, message.blocks))
        if message.tool_id:
            wire["tool_call_id"] = message.tool_id
        if message.tool_calls:
            wire["tool_calls"] = [
                {
                    "id": call.tool_id,
                    "type": "function",
                    "function": {"name": call.tool_name, "arguments": arguments(call)},
                }
                for call in message.tool_calls
            ]
            if reasoning := kept(message).get("reasoning_content"):
                wire["reasoning_content"] = reasoning
        yield wire
    if waiting:
        yield {"role": "user", "content": waiting}


def _part(block: TextBlock | ImageBlock) -> Json:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    detail = {"detail": block.detail} if block.detail else {}
    return {"type": "image_url", "image_url": {"url": block.as_url(), **detail}}


async def read(
    stream: "AsyncIterable[ChatCompletionChunk]", service: Service, keep: Callable[..., Json]
) -> AsyncGenerator[ReplyChunk, None]:
    """Yield the text as it comes, then the calls and the usage."""
    calls: list[_PartialCall] = []
    chunk, finish, usage, refusal, reasoning = None, None, None, "", ""
    async for chunk in stream:
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            finish = choice.finish_reason or finish
            if delta := choice.delta:
                refusal += delta.refusal or ""
                reasoning += getattr(delta, "reasoning_content", None) or ""  # compatible servers
                _join(calls, delta.tool_calls or ())
                if delta.content:
                    yield ReplyChunk(delta.content)
    if chunk is None:
        raise service.garbled()
    if refusal or finish == "content_filter":
        raise service.refused(refusal or "content filter")
    if finish is None:
        raise service.cut_off()
    yield ReplyChunk(
        tool_calls=[ToolSelection.from_json(c.name, c.arguments, c.id) for c in calls],
        usage=_usage(usage) if usage else None,
        truncated=finish == "length",
        additional_kwargs=keep(reasoning_content=reasoning),
        raw=chunk.to_dict(warnings=False),
    )


@dataclass
class _PartialCall:
    index: int
    id: str
    name: str = ""
    arguments: str = ""


def _join(calls: list[_PartialCall], fragments: "Iterable[ChoiceDeltaToolCall]") -> None:
    """Add fragments to their calls. Some servers give every call index 0, and a new id."""
    for fragment in fragments:
        call = next((call for call in reversed(calls) if call.index == fragment.index), None)
        if call is None or (fragment.id and fragment.id != call.id):
            calls.append(call := _PartialCall(fragment.index, fragment.id or ""))
        if fragment.function:
            call.name = fragment.function.name or call.name
            call.arguments += fragment.function.arguments or ""


def _usage(usage: "CompletionUsage") -> Usage:
    details = usage.prompt_tokens_details
    return Usage(
        prompt_tokens=usage.prompt_tokens or 0,
        cached_tokens=(details.cached_tokens if details else None) or 0,
        completion_tokens=usage.completion_tokens or 0,
    )
