"""Between treadle's messages and Gemini's parts, in both directions.

Gemini wants its own turns back as it sent them, with their thought signatures. A reply keeps its
parts as JSON in `additional_kwargs["gemini"]`, which passes through a journal unchanged.
"""

from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from google.genai import types

from treadle.models.messages import ChatMessage, ReplyChunk, TextBlock, ToolSelection, Usage
from treadle.models.providers.remote import Json, plain_arguments

# Google's stand-in for the signature of a call that Gemini did not make. The SDK reads it as
# base64, so it goes out as written.
_UNSIGNED = "skip_thought_signature_validator"


async def contents(
    messages: Sequence[ChatMessage], kept: Callable[[ChatMessage], Json], built_in_tools: bool
) -> list[types.Content]:
    """The conversation, less its system messages, as turns of the user and the model."""
    turns: list[types.Content] = []
    calls: dict[str | None, types.FunctionCall] = {}
    spoken = (message for message in messages if message.role != "system")
    for role, group in groupby(spoken, key=lambda message: message.role):
        parts: list[types.Part] = []
        if role == "tool":
            parts = await _results(list(group), calls)
        else:
            calls = {}
            for message in group:
                own = _echo(message, kept(message), built_in_tools) or await _written(message)
                made = [part.function_call for part in own if part.function_call]
                calls |= {c.tool_id: f for c, f in zip(message.tool_calls, made, strict=True)}
                parts += own
        if parts:
            turns.append(
                types.Content(role="model" if role == "assistant" else "user", parts=parts)
            )
    return turns


def _echo(message: ChatMessage, kept: Json, built_in_tools: bool) -> list[types.Part]:
    """The parts as this model sent them; none if it didn't, or the message has changed since."""
    if not kept or message.images:
        return []
    parts = [types.Part.model_validate(part) for part in kept["parts"]]
    if not built_in_tools and any(part.tool_call for part in parts):
        return []
    sent, held = (
        [(call.tool_name, call.tool_kwargs) for call in calls]
        for calls in (_calls(parts), message.tool_calls)
    )
    return parts if sent == held and _text(parts) == message.content else []


async def _written(message: ChatMessage) -> list[types.Part]:
    parts = []
    for block in message.blocks:
        if not isinstance(block, TextBlock):
            data, kind = await block.load()
            parts.append(types.Part.from_bytes(data=data, mime_type=kind))
        elif block.text:
            parts.append(types.Part(text=block.text))
    for call in message.tool_calls:
        made = {"name": call.tool_name, "args": plain_arguments(call)}
        unsigned = {"function_call": made, "thought_signature": _UNSIGNED}
        parts.append(types.Part.model_validate(unsigned))
    return parts


async def _results(
    messages: list[ChatMessage], calls: dict[str | None, types.FunctionCall]
) -> list[types.Part]:
    """Results in the order of their calls, by which Gemini pairs those that have no id."""
    order = {tool_id: n for n, tool_id in enumerate(calls)}
    results, others = [], []
    for message in sorted(messages, key=lambda message: order.get(message.tool_id, 0)):
        if call := calls.get(message.tool_id):
            response = {"error" if message.is_error else "output": message.content}
            result = types.FunctionResponse(id=call.id, name=call.name, response=response)
            results.append(types.Part(function_response=result))
            others += await _written(ChatMessage(blocks=message.images))
        else:  # its call has been trimmed from the history
            others += await _written(message)
    return results + others


class Reply:
    """A streamed reply, put together."""

    def __init__(self) -> None:
        self._parts: list[types.Part] = []
        self._sources: list[types.GroundingChunk] = []
        self._supports: list[types.GroundingSupport] = []

    def add(self, candidate: types.Candidate) -> ReplyChunk:
        """Take in a piece of the stream, and give its text and thoughts."""
        parts = (candidate.content and candidate.content.parts) or []
        for part in parts:
            if self._parts and _is_plain(part) and _is_plain(self._parts[-1]):
                self._parts[-1] = types.Part(text=_text([self._parts[-1], part]))
            elif part.text or not _is_plain(part):
                self._parts.append(part)
        if grounding := candidate.grounding_metadata:  # a stream numbers its sources throughout
            self._sources += grounding.grounding_chunks or []
            self._supports += grounding.grounding_supports or []
        thoughts = (part.text or "" for part in parts if part.thought)
        return ReplyChunk(_text(parts), thinking="".join(thoughts))

    def tool_calls(self) -> list[ToolSelection]:
        """The calls of functions; not those of Gemini's own tools."""
        return _calls(self._parts)

    def extras(self, keep: Callable[..., Json]) -> Json:
        """The message's `additional_kwargs`."""
        parts = [part.model_dump(mode="json", exclude_none=True) for part in self._parts]
        citations = self._citations()
        return keep(parts=parts) | ({"citations": citations} if citations else {})

    def _citations(self) -> list[dict[str, Any]]:
        pages = {n: source.web for n, source in enumerate(self._sources) if source.web}
        found = {
            (*span, page.uri): page.title or ""
            for support in self._supports
            if support.segment and (span := self._span(support.segment))
            for n in support.grounding_chunk_indices or []
            if (page := pages.get(n)) and page.uri
        }
        return [
            {"url": url, "title": title, "start": start, "end": end}
            for (start, end, url), title in found.items()
        ]

    def _span(self, segment: types.Segment) -> tuple[int, int] | None:
        """A segment's place in characters of the text. Gemini counts bytes of one part."""
        text = _text(self._parts)
        before = len(_text(self._parts[: segment.part_index or 0]))
        data = text[before:].encode(errors="replace")
        start, end = (
            before + len(data[: offset or 0].decode(errors="ignore"))
            for offset in (segment.start_index, segment.end_index)
        )
        if segment.text and text[start:end] != segment.text:  # a stream blurs where parts begin
            start = text.find(segment.text)
            end = start + len(segment.text)
        return (start, end) if 0 <= start < end else None


def usage(counts: types.GenerateContentResponseUsageMetadata) -> Usage:
    """What is billed: thoughts count as written, and what built-in tools fetch as read."""
    return Usage(
        prompt_tokens=(counts.prompt_token_count or 0) + (counts.tool_use_prompt_token_count or 0),
        cached_tokens=counts.cached_content_token_count or 0,
        completion_tokens=(counts.candidates_token_count or 0) + (counts.thoughts_token_count or 0),
    )


def _is_plain(part: types.Part) -> bool:
    return not any(value for name, value in part if name != "text")


def _text(parts: Sequence[types.Part]) -> str:
    return "".join(part.text for part in parts if part.text and not part.thought)


def _calls(parts: Sequence[types.Part]) -> list[ToolSelection]:
    return [
        ToolSelection(tool_id=call.id or "", tool_name=call.name or "", tool_kwargs=call.args or {})
        for part in parts
        if (call := part.function_call)
    ]
