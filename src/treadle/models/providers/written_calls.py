"""Tool calls that a stream brings in pieces, or leaves in its text."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass

from pydantic_core import from_json

from treadle.models.messages import ReplyChunk, ToolSelection, ToolSpec
from treadle.models.prompts.parsers import json_values

_GROWTH = 1.1  # each showing of a call is of arguments this much longer, so the cost is linear


@dataclass
class WrittenCall:
    """A tool call whose arguments, as JSON text, come in pieces."""

    id: str = ""
    name: str = ""
    arguments: str = ""
    _shown: tuple[int, ToolSelection | None] = -1, None

    def has_grown(self) -> bool:
        return bool(self.name) and len(self.arguments) > self._shown[0] * _GROWTH

    def so_far(self) -> ToolSelection:
        if self.has_grown() or not (call := self._shown[1]):
            call = ToolSelection(tool_id=self.id, tool_name=self.name)
            with suppress(ValueError):
                given = from_json(self.arguments, allow_partial="trailing-strings")
                call = ToolSelection(tool_id=self.id, tool_name=self.name, tool_kwargs=given)
            self._shown = len(self.arguments), call
        return call

    def whole(self) -> ToolSelection:
        return ToolSelection.from_json(self.name, self.arguments, self.id)


def partial_calls(calls: Collection[WrittenCall]) -> list[ToolSelection]:
    """The calls as far as they are written, or none if there is little new to show."""
    has_news = any(call.has_grown() for call in calls)
    return [call.so_far() for call in calls if call.name] if has_news else []


def calls_left_in_text(
    chunks: Sequence[ReplyChunk], tools: Sequence[ToolSpec]
) -> list[ToolSelection]:
    """The call that a reply begins with as JSON, if its server read none. Some servers neither
    enforce a required call nor know one that lacks their tags."""
    if any(chunk.tool_calls for chunk in chunks):
        return []
    text = "".join(chunk.text for chunk in chunks).rpartition("</think>")[2]
    with suppress(ValueError):
        match from_json(next(json_values(text), "null")):
            case {"name": name, "arguments": dict(given)} if name in [t.name for t in tools]:
                return [ToolSelection(tool_name=name, tool_kwargs=given)]
    return []
