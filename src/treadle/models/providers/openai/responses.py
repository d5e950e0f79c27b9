"""OpenAI's Responses protocol: a request's body, and the reading of its stream.

Nothing is stored at OpenAI. A reply's reasoning comes back encrypted, and travels in its message.
"""

from collections.abc import AsyncGenerator, AsyncIterable, Callable, Iterator
from typing import TYPE_CHECKING

from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    ImageBlock,
    ReplyChunk,
    TextBlock,
    ToolSelection,
    Usage,
)
from treadle.models.providers.openai.chat import arguments, reply_format, tool_choice
from treadle.models.providers.remote import Json, is_unedited, with_portable_ids
from treadle.models.providers.sdk import VendorService
from treadle.models.providers.written_calls import WrittenCall, partial_calls

if TYPE_CHECKING:
    from openai.types.responses import ResponseStreamEvent

WITH_REASONING = {"include": ["reasoning.encrypted_content"]}
_FEWEST_TOKENS = 16  # a lower limit is refused


def body(request: ChatRequest, kept: Callable[[ChatMessage], Json], effort: str | None) -> Json:
    """The request's fields; None stands for one that is left out."""
    messages = with_portable_ids(request.messages, r".{1,64}")
    tools = [{"type": "function", "strict": False, **vars(t)} for t in request.callable_tools]
    return {
        "input": [item for message in messages for item in _items(message, kept(message))],
        "store": False,
        "tools": tools or None,
        "tool_choice": tool_choice(request),
        "text": None
        if request.schema is None
        else {"format": {"type": "json_schema", **reply_format(request.schema)}},
        "max_output_tokens": request.max_tokens and max(request.max_tokens, _FEWEST_TOKENS),
        "temperature": request.temperature,
        "reasoning": {"effort": effort} if effort else None,
    }


def _items(message: ChatMessage, kept: Json) -> Iterator[Json]:
    own = kept.get("items")
    if own and is_unedited(message, _said(own, "text"), [call["call_id"] for call in _calls(own)]):
        yield from own
        return
    role = "user" if message.role == "tool" else message.role.value
    has_images = message.images and role == "user"  # or a tool's
    content = list(map(_part, message.blocks)) if has_images else message.content
    if message.tool_id:
        yield {"type": "function_call_output", "call_id": message.tool_id, "output": content}
    elif content or not message.tool_calls:
        yield {"type": "message", "role": role, "content": content}
    for call in message.tool_calls:
        yield {
            "type": "function_call",
            "call_id": call.tool_id,
            "name": call.tool_name,
            "arguments": arguments(call),
        }


def _part(block: TextBlock | ImageBlock) -> Json:
    if isinstance(block, TextBlock):
        return {"type": "input_text", "text": block.text}
    return {"type": "input_image", "image_url": block.as_url(), "detail": block.detail or "auto"}


def _calls(items: list[Json]) -> list[Json]:
    return [item for item in items if item["type"] == "function_call"]


def _said(items: list[Json], kind: str) -> list[str]:
    """The `text` or `refusal` parts of a reply's messages."""
    parts = [part for item in items if item["type"] == "message" for part in item["content"]]
    return [part[kind] for part in parts if kind in part]


async def read(
    stream: "AsyncIterable[ResponseStreamEvent]", service: VendorService, keep: Callable[..., Json]
) -> AsyncGenerator[ReplyChunk, None]:
    """Yield the reasoning, text and calls as they come, then the whole calls and the usage."""
    event, response = None, None
    calls: dict[str | None, WrittenCall] = {}
    async for event in stream:
        if event.type == "response.output_text.delta":
            yield ReplyChunk(event.delta)
        elif event.type in (
            "response.reasoning_summary_text.delta",
            "response.reasoning_text.delta",
        ):
            yield ReplyChunk(thinking=event.delta)
        elif event.type == "response.output_item.added" and event.item.type == "function_call":
            calls[event.item.id] = WrittenCall(event.item.call_id, event.item.name)
        elif event.type == "response.function_call_arguments.delta" and event.item_id in calls:
            calls[event.item_id].arguments += event.delta
            if so_far := partial_calls(calls.values()):
                yield ReplyChunk(partial_calls=so_far)
        elif event.type == "error":
            raise service.failure(event.to_dict(warnings=False))
        elif event.type in ("response.completed", "response.incomplete", "response.failed"):
            response = event.to_dict(exclude_none=True, warnings=False)["response"]
    if not isinstance(response, dict):
        raise service.garbled() if event is None else service.cut_off()
    if response.get("status") == "failed":
        raise service.failure(response.get("error"))
    items, usage = response.get("output", []), response.get("usage", {})
    stopped_by = response.get("incomplete_details", {}).get("reason")
    if (refusal := "".join(_said(items, "refusal"))) or stopped_by == "content_filter":
        raise service.refused(refusal or "content filter")
    must_return = any(item.get("encrypted_content") or item.get("phase") for item in items)
    yield ReplyChunk(
        tool_calls=[
            ToolSelection.from_json(call["name"], call["arguments"], call["call_id"])
            for call in _calls(items)
        ],
        usage=Usage(
            prompt_tokens=usage.get("input_tokens", 0),
            cached_tokens=usage.get("input_tokens_details", {}).get("cached_tokens", 0),
            completion_tokens=usage.get("output_tokens", 0),
        ),
        truncated=response.get("status") == "incomplete",
        additional_kwargs=keep(items=items if must_return else None),
        # The rest repeats the request's tools and the reply, and would be journalled each turn.
        raw={name: response.get(name) for name in ("id", "model", "status", "usage")},
    )
