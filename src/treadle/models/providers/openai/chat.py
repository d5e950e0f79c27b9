"""OpenAI's Chat Completions protocol: a request's body, as its server wants it."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from copy import deepcopy
from dataclasses import replace
from enum import Enum
from typing import Any

from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    ImageBlock,
    TextBlock,
    ToolSelection,
)
from treadle.models.providers.remote import Json, plain_arguments, with_portable_ids
from treadle.models.providers.schemas import is_open, subschemas

_NOT_STRICT = {"oneOf", "allOf", "prefixItems", "uniqueItems", "patternProperties", "default"}


class Quirk(Enum):
    """What a compatible server may insist on. Each value matches its words when it refuses."""

    REASONING_ON_EVERY_TURN = r"reasoning_content.*(passed back|missing)|Missing .reasoning_content"
    SHORT_IDS = r"length of 9|9 alphanumeric|alphanumeric strings with length 9"
    ALTERNATING_ROLES = r"role .{1,8} after role|roles must alternate"
    NO_SYSTEM_ROLE = r"System role not supported|Developer instruction is not enabled"
    NO_STREAM_OPTIONS = r"stream_options"
    COMPLETION_TOKENS = r"Use .{1,2}max_completion_tokens"
    NO_ECHO = r"(?=.*(reasoning|thinking|messages))(?=.*(Extra inputs|extra_forbidden|unsupported))"


def body(
    request: ChatRequest,
    kept: Callable[[ChatMessage], Json],
    effort: str | None,
    quirks: Set[Quirk],
    is_official: bool,
) -> Json:
    """The request's fields; None stands for one that is left out."""
    tools = request.callable_tools  # no others are sent, since some servers ignore `tool_choice`
    if not is_official:
        request = replace(request, messages=_one_system_message(request.messages, quirks))
    messages = list(_messages(request, kept, quirks))
    limit = "max_completion_tokens" if Quirk.COMPLETION_TOKENS in quirks else "max_tokens"
    return {
        "messages": _alternating(messages) if Quirk.ALTERNATING_ROLES in quirks else messages,
        "stream_options": None if Quirk.NO_STREAM_OPTIONS in quirks else {"include_usage": True},
        "tools": [{"type": "function", "function": vars(tool)} for tool in tools] or None,
        "tool_choice": tool_choice(request),
        "response_format": None
        if request.schema is None
        else {"type": "json_schema", "json_schema": reply_format(request.schema)},
        limit: request.max_tokens,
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


def _one_system_message(messages: Sequence[ChatMessage], quirks: Set[Quirk]) -> list[ChatMessage]:
    """Many chat templates take only one, and only at the start."""
    texts = [each.content for each in messages if each.role == "system"]
    role = "user" if Quirk.NO_SYSTEM_ROLE in quirks else "system"
    first = [ChatMessage("\n\n".join(texts), role)] if texts else []
    return [*first, *(each for each in messages if each.role != "system")]


def _messages(
    request: ChatRequest, kept: Callable[[ChatMessage], Json], quirks: Set[Quirk]
) -> Iterator[Json]:
    # Only a user's message may hold images, and none may come between the results of one reply.
    waiting: list[Json] = []
    valid = r"[A-Za-z0-9]{9}" if Quirk.SHORT_IDS in quirks else r".{1,40}"
    renamed = with_portable_ids(request.messages, valid)
    for given, message in zip(request.messages, renamed, strict=True):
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
        # With no tools in play, services drop earlier reasoning, or refuse it.
        is_echoed = role == "assistant" and bool(message.tool_calls or request.tools)
        echo = dict(kept(message)) if is_echoed and Quirk.NO_ECHO not in quirks else {}
        of_calls, _ = echo.pop("calls", {}), echo.pop("model", None)
        if thoughts := echo.pop("thoughts", None):
            wire["content"] = [*thoughts, *map(_part, message.blocks)]
        if is_echoed and Quirk.REASONING_ON_EVERY_TURN in quirks:
            echo.setdefault("reasoning_content", "")
        if message.tool_calls:
            wire["tool_calls"] = [
                {
                    **of_calls.get(own.tool_id, {}),
                    "id": call.tool_id,
                    "type": "function",
                    "function": {"name": call.tool_name, "arguments": arguments(call)},
                }
                for own, call in zip(given.tool_calls, message.tool_calls, strict=True)
            ]
        yield echo | wire
    if waiting:
        yield {"role": "user", "content": waiting}


def _alternating(messages: list[Json]) -> list[Json]:
    """With no two user's messages in a row, and none straight after a tool's."""
    done: list[Json] = []
    for message in messages:
        before = done[-1]["role"] if done and message["role"] == "user" else None
        if before == "tool":
            done.append({"role": "assistant", "content": "I have the results."})
        if before != "user":
            done.append(message)
            continue
        both = done[-1]["content"], message["content"]
        if all(isinstance(each, str) for each in both):
            done[-1]["content"] = "\n\n".join(both)
        else:
            lists = ([{"type": "text", "text": c}] if isinstance(c, str) else c for c in both)
            done[-1]["content"] = [part for parts in lists for part in parts]
    return done


def _part(block: TextBlock | ImageBlock) -> Json:
    if isinstance(block, TextBlock):
        return {"type": "text", "text": block.text}
    detail = {"detail": block.detail} if block.detail else {}
    return {"type": "image_url", "image_url": {"url": block.as_url(), **detail}}
