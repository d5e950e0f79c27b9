"""Messages, tools and replies are converted here between LlamaIndex's models and treadle."""

import json
import re
from copy import deepcopy
from typing import Any

from llama_index.core.base.llms import types
from llama_index.core.tools import FunctionTool, ToolMetadata
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from treadle.interop.keys import without_keys
from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    ImageBlock,
    ReplyChunk,
    TextBlock,
    ToolSelection,
    ToolSpec,
    Usage,
)

_ECHO = "llama_index"  # in additional_kwargs: a reply as its model gave it, thinking and all
_ROLES = {"developer": "system", "function": "tool", "model": "assistant", "chatbot": "assistant"}
_CUT_OFF = re.compile(r'"(finish|stop|done)_?reason": "(length|max_tokens)"', re.I)
_PROMPT = ("prompt_tokens", "input_tokens", "prompt_token_count")
_COMPLETION = ("completion_tokens", "output_tokens", "candidates_token_count")
_CACHED = ("cached_tokens", "cached_content_token_count")


def our_message(message: Any) -> ChatMessage:
    """A message's text, images and tool calls."""
    blocks: list[TextBlock | ImageBlock] = []
    for block in message.blocks:
        if isinstance(block, types.TextBlock):
            blocks.append(TextBlock(text=block.text))
        elif isinstance(block, types.ImageBlock):
            blocks.append(ImageBlock(image=block.image, path=block.path, url=block.url))
    role = _ROLES.get(message.role.value, message.role.value)
    tool_id = message.additional_kwargs.get("tool_call_id") if role == "tool" else None
    return ChatMessage(role=role, blocks=blocks, tool_calls=_calls(message), tool_id=tool_id)


def their_message(message: ChatMessage, llm: Any) -> Any:
    """A message for `llm`. A reply of its own goes back with the parts that only it understands."""
    calls = [
        types.ToolCallBlock(
            tool_call_id=c.tool_id, tool_name=c.tool_name, tool_kwargs=c.tool_kwargs
        )
        for c in message.tool_calls
    ]
    echo = message.additional_kwargs.get(_ECHO, {})
    if echo.get("by") == _author(llm, message.tool_calls):
        echoed = types.ChatMessage.model_validate(deepcopy(echo["message"]))
        blocks = echoed.blocks  # the calls are treadle's, which has given each a distinct id
        echoed.blocks = [calls.pop(0) if isinstance(b, types.ToolCallBlock) else b for b in blocks]
        return echoed
    extras = {name: value for name, value in message.additional_kwargs.items() if name != _ECHO}
    if message.tool_id:
        extras["tool_call_id"] = message.tool_id
    blocks = [*map(_their_block, message.blocks), *calls]
    return types.ChatMessage(role=message.role.value, blocks=blocks, additional_kwargs=extras)


def their_tool(spec: ToolSpec) -> Any:
    """A tool to offer. treadle makes the calls, so it has a schema and nothing to run."""

    class Arguments(BaseModel):
        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return deepcopy({"properties": {}, **spec.parameters})

    return FunctionTool(lambda: None, ToolMetadata(spec.description, spec.name, Arguments))


def text_of(response: Any) -> str:
    """The text so far of a chat's or a completion's response."""
    return str((response.message.content if hasattr(response, "message") else response.text) or "")


def ending(llm: Any, responses: list[Any], request: ChatRequest) -> ReplyChunk:
    """All but the text of a reply, from the last `responses` of its stream."""
    message = getattr(responses[-1], "message", None)
    calls = _calls(message) if request.callable_tools else []
    if request.callable_tools and not calls:  # an older integration keeps them in its own form
        found = llm.get_tool_calls_from_response(responses[-1], error_on_no_tool_call=False)
        calls = [ToolSelection(**each.model_dump()) for each in found]
    dumped = _plain(message.model_dump()) if message else {}
    facts = [each.raw for each in responses], responses[-1].additional_kwargs
    text = without_keys(json.dumps([*_plain(facts), dumped.get("additional_kwargs")]), llm)
    raws, counts, notes = json.loads(text)
    echo = {"by": _author(llm, calls), "message": dumped | {"additional_kwargs": notes}}
    return ReplyChunk(
        tool_calls=calls,
        usage=_usage([*reversed(raws), notes, {"usage": counts}]),
        truncated=bool(_CUT_OFF.search(text)),
        additional_kwargs={_ECHO: echo} if calls else {},
        raw=raws[-1],
    )


def _plain(value: object) -> Any:
    """Convert to JSON's types, so that a journal can be read back without the SDK's classes."""
    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda _: None)


def _author(llm: Any, calls: list[ToolSelection]) -> list[str]:
    return [type(llm).__name__, *(call.tool_name for call in calls)]


def _calls(message: Any) -> list[ToolSelection]:
    """Read from the blocks, since LlamaIndex would complete arguments that were cut off."""
    return [
        ToolSelection.from_json(
            block.tool_name,
            given if isinstance(given := block.tool_kwargs, str) else json.dumps(given),
            block.tool_call_id or "",
        )
        for block in message.blocks
        if isinstance(block, types.ToolCallBlock)
    ]


def _their_block(block: TextBlock | ImageBlock) -> Any:
    if isinstance(block, TextBlock):
        return types.TextBlock(text=block.text)
    return types.ImageBlock(
        **block.model_dump(include={"image", "url", "image_mimetype", "detail"})
    )


def _usage(places: list[Any]) -> Usage | None:
    for place in places:
        counts = isinstance(place, dict) and (place.get("usage") or place.get("usage_metadata"))
        if isinstance(counts, dict):
            if isinstance(details := counts.get("prompt_tokens_details"), dict):
                counts = details | counts
            prompt, cached, completion = (
                next((counts[name] for name in names if counts.get(name)), 0)
                for names in (_PROMPT, _CACHED, _COMPLETION)
            )
            if prompt or completion:
                return Usage(
                    prompt_tokens=prompt, cached_tokens=cached, completion_tokens=completion
                )
    return None
