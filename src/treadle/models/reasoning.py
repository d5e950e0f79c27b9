"""Splits off the reasoning that a model writes into its text, between `<think>` and `</think>`.

Some chat templates write the opening tag themselves, so that only the closing one shows where the
reply begins. What was streamed before it is then withdrawn, and that model's later replies are
taken for reasoning from their first word.
"""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from enum import Enum, auto
from typing import Protocol

from treadle.models.messages import ChatRequest, LLMMetadata, ReplyChunk

_OPEN, _CLOSE = "<think>", "</think>"
_KNOWN = re.compile(r"\b(r1|qwq|thinking)\b", re.IGNORECASE)  # their templates write the tag


class Model(Protocol):
    begins_in_reasoning: bool | None
    _last_began_in_reasoning: bool | None

    @property
    def metadata(self) -> LLMMetadata: ...


class _Place(Enum):
    START = auto()
    TAGGED = auto()  # in what is reasoning for certain
    PRESUMED = auto()  # in what is reasoning if a closing tag comes
    DOUBTFUL = auto()  # in what is the reply unless a closing tag comes
    AFTER = auto()  # in the white space ahead of the reply
    REPLY = auto()


class _Splitter:
    def __init__(self, model: Model, request: ChatRequest) -> None:
        self._model, self._request = model, request
        self._place, self._held, self._passed = _Place.START, "", ""

    def take(self, chunk: ReplyChunk) -> ReplyChunk:
        if chunk.withdraws:
            self._place, self._held, self._passed = _Place.START, "", ""
        if chunk.thinking and self._place is _Place.START:  # the server has split it off
            self._place = _Place.AFTER
        if not chunk.text or self._place is _Place.REPLY:
            return chunk
        text, self._held = self._held + chunk.text, ""
        if self._place is _Place.START:
            if (opening := text.lstrip()).startswith(_OPEN):
                self._place, text = _Place.TAGGED, opening.removeprefix(_OPEN)
            elif _OPEN.startswith(opening):
                self._held = text
                return replace(chunk, text="")
            else:
                self._place = self._without_a_tag()
        if self._place is _Place.AFTER:
            return replace(chunk, text=self._reply(text))
        if self._place is _Place.REPLY:
            return replace(chunk, text=text)
        return self._up_to_the_tag(chunk, text)

    def _without_a_tag(self) -> _Place:
        model = self._model
        if model.begins_in_reasoning is not None:
            return _Place.PRESUMED if model.begins_in_reasoning else _Place.REPLY
        if (is_likely := model._last_began_in_reasoning) is None:
            is_likely = bool(_KNOWN.search(model.metadata.model_name))
        return _Place.PRESUMED if is_likely else _Place.DOUBTFUL

    def _up_to_the_tag(self, chunk: ReplyChunk, text: str) -> ReplyChunk:
        is_doubtful, at = self._place is _Place.DOUBTFUL, text.find(_CLOSE)
        while at >= 0 and self._place is not _Place.TAGGED:
            before, after = self._passed + text[:at], text[at + len(_CLOSE) :]
            if before.endswith(" ") and not after.strip(" "):  # the next word will tell
                break
            if not (_is_mentioned(before, after) or (is_doubtful and self._is_in_the_prompt())):
                self._model._last_began_in_reasoning = True
                return self._closed(chunk, text, at)
            at = text.find(_CLOSE, at + 1)
        else:
            if at >= 0:
                return self._closed(chunk, text, at)
            at = text.rfind("<")
            at = at if at >= 0 and _CLOSE.startswith(text[at:]) else len(text)
        text, self._held = text[:at], text[at:]
        self._passed += text
        if is_doubtful:
            return chunk if text == chunk.text else replace(chunk, text=text)
        return replace(chunk, text="", thinking=chunk.thinking + text)

    def _closed(self, chunk: ReplyChunk, text: str, at: int) -> ReplyChunk:
        withdraws = self._place is _Place.DOUBTFUL
        thinking = (self._passed if withdraws else "") + text[:at]
        reply = self._reply(text[at + len(_CLOSE) :])
        return replace(chunk, text=reply, thinking=thinking, withdraws=withdraws)

    def _is_in_the_prompt(self) -> bool:
        return any(_CLOSE in m.content for m in self._request.messages if m.role != "assistant")

    def _reply(self, text: str) -> str:
        text = text.lstrip()
        self._place = _Place.REPLY if text else _Place.AFTER
        return text

    def rest(self, last: ReplyChunk) -> str:
        """What proves to be the reply, once that has ended."""
        if self._place is _Place.PRESUMED and not last.truncated:
            self._model._last_began_in_reasoning = False
            return self._passed + self._held
        return self._held if self._place in (_Place.START, _Place.DOUBTFUL) else ""


def _is_mentioned(before: str, after: str) -> bool:
    """Whether a closing tag stands in a sentence, in backticks, or in a string of JSON."""
    following = after.lstrip(" ")[:1]
    is_in_a_sentence = before.endswith(" ") and (following.islower() or following in (*".,;:)",))
    is_in_json = before.lstrip()[:1] in ("{", "[") and len(re.findall(r'(?<!\\)"', before)) % 2 == 1
    is_quoted = before.endswith("`") and not before.endswith("```")
    return is_in_a_sentence or is_in_json or is_quoted or _OPEN in before


async def split(
    chunks: AsyncGenerator[ReplyChunk, None], model: Model, request: ChatRequest
) -> AsyncGenerator[ReplyChunk, None]:
    """The chunks, with any reasoning moved from their `text` to their `thinking`."""
    splitter, last = _Splitter(model, request), ReplyChunk()
    async with aclosing(chunks):
        async for chunk in chunks:
            last = last if last.truncated else chunk
            yield splitter.take(chunk)
    if rest := splitter.rest(last):
        yield ReplyChunk(rest)
