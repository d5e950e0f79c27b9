"""Reads a Chat Completions stream, with what compatible servers add to it.

Whatever a server attaches to a message or a call is kept with the reply, to be sent back.
"""

import json
import re
from collections.abc import AsyncGenerator, AsyncIterable, Callable
from typing import TYPE_CHECKING, Any

from treadle.models.messages import ReplyChunk, Usage
from treadle.models.providers.remote import Json
from treadle.models.providers.service import Service
from treadle.models.providers.written_calls import WrittenCall, partial_calls

if TYPE_CHECKING:
    from openai.types import CompletionUsage
    from openai.types.chat import ChatCompletionChunk
    from openai.types.chat.chat_completion_chunk import ChoiceDelta

_IN_PIECES = re.compile("reasoning(_content|_text)?|text|summary")  # other texts come whole
_NEVER_SENT = {"annotations", "audio", "images", "index", "token_id", "model", "calls", "thoughts"}
_BROKEN_OFF = ("error", "insufficient_system_resource", "abort")


async def read(
    stream: "AsyncIterable[ChatCompletionChunk]", service: Service, keep: Callable[..., Json]
) -> AsyncGenerator[ReplyChunk, None]:
    """Yield the reasoning, text and calls as they come, then the whole calls and the usage."""
    reply, chunk, finish, usage = _Reply(), None, None, None
    async for chunk in stream:
        usage = chunk.usage or usage
        for choice in chunk.choices or ():
            finish = choice.finish_reason or finish
            if choice.delta and (news := reply.add(choice.delta)):
                yield news
    if chunk is None:
        raise service.garbled()
    if reply.refusal or finish == "content_filter":
        raise service.refused(reply.refusal or "content filter")
    if finish is None:
        raise service.cut_off()
    if finish in _BROKEN_OFF:
        raise service.rejected(None, f"The reply ended with {finish}")
    yield ReplyChunk(
        tool_calls=[call.whole() for call in reply.calls],
        usage=_usage(usage) if usage else None,
        truncated=finish in ("length", "model_length"),
        additional_kwargs=keep(**reply.attached),
        raw=chunk.to_dict(warnings=False),
    )


class _Reply:
    def __init__(self) -> None:
        self.calls: list[WrittenCall] = []
        self.attached: Json = {}
        self.refusal = ""
        self._by_index: dict[int, WrittenCall] = {}

    def add(self, delta: "ChoiceDelta") -> ReplyChunk | None:
        self.refusal += delta.refusal or ""
        extra = {k: v for k, v in (delta.model_extra or {}).items() if k not in _NEVER_SENT}
        _merge(self.attached, extra)
        details = (d.get("text") or d.get("summary") for d in extra.get("reasoning_details") or ())
        thinking = extra.get("reasoning_content") or extra.get("reasoning")
        thinking = thinking or "".join(filter(None, details))
        text: Any = delta.content or ""
        if isinstance(text, list):  # Mistral's
            thoughts = [part for part in text if part["type"] == "thinking"]
            _merge(self.attached, {"thoughts": thoughts})
            thinking += "".join(_text_in(part["thinking"]) for part in thoughts)
            text = _text_in(text)
        for fragment in delta.tool_calls or ():
            call = self._by_index.get(fragment.index)
            if call is None or (fragment.id and fragment.id != call.id):  # some give all index 0
                self.calls.append(call := WrittenCall(fragment.id or ""))
                self._by_index[fragment.index] = call
            _merge(
                self.attached, {"calls": fragment.model_extra and {call.id: fragment.model_extra}}
            )
            if fragment.function:
                more: Any = fragment.function.arguments or ""
                call.name = fragment.function.name or call.name
                call.arguments += json.dumps(more) if isinstance(more, dict) else more
        calls = partial_calls(self.calls) if delta.tool_calls else ()
        has_news = text or thinking or calls
        return ReplyChunk(text, thinking=thinking, partial_calls=calls) if has_news else None


def _text_in(parts: list[Json]) -> str:
    return "".join(part["text"] for part in parts if part["type"] == "text")


def _merge(whole: Json, piece: Json) -> None:
    for name, value in piece.items():
        if value in (None, "", [], {}):
            continue
        if isinstance(value, dict):
            _merge(whole.setdefault(name, {}), value)
        elif isinstance(value, list):
            items = whole.setdefault(name, [])
            for item in value:
                if items and _goes_on(items[-1], item):
                    _merge(items[-1], item)
                else:
                    items.append(item)
        else:
            whole[name] = whole.get(name, "") + value if _IN_PIECES.fullmatch(name) else value


def _goes_on(last: object, item: object) -> bool:
    """Whether an item of a list is the next piece of the last one. A signature ends one."""
    return (
        isinstance(last, dict)
        and isinstance(item, dict)
        and item.get("type") in ("reasoning.text", "reasoning.summary", "thinking", "text")
        and all(last.get(name) == item.get(name) for name in ("type", "index"))
        and not last.get("signature")
    )


def _usage(usage: "CompletionUsage") -> Usage:
    details = usage.prompt_tokens_details
    return Usage(
        prompt_tokens=usage.prompt_tokens or 0,
        cached_tokens=(details.cached_tokens if details else None) or 0,
        completion_tokens=usage.completion_tokens or 0,
    )
