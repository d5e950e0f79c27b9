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

from treadle.models.messages import ChatRequest, ReplyChunk

_OPEN, _CLOSE = "<think>", "</think>"
_KNOWN = re.compile(r"\b(r1|qwq|thinking)\b", re.IGNORECASE)  # their templates write the tag

_begins_inside: dict[str, bool] = {}
"""By a model's name, whether its last reply began in its reasoning with no tag."""


class _Place(Enum):
    START = auto()
    TAGGED = auto()  # in reasoning that had its opening tag
    PRESUMED = auto()  # in what is reasoning if a closing tag comes
    DOUBTFUL = auto()  # in what is the reply unless a closing tag comes
    AFTER = auto()  # in the white space ahead of the reply
    REPLY = auto()


class _Splitter:
    def __init__(self, model: str, request: ChatRequest) -> None:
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
            elif _begins_inside.get(self._model, _KNOWN.search(self._model)):
                self._place = _Place.PRESUMED
            else:
                self._place = _Place.DOUBTFUL
        if self._place is _Place.AFTER:
            return replace(chunk, text=self._reply(text))
        return self._up_to_the_tag(chunk, text)

    def _up_to_the_tag(self, chunk: ReplyChunk, text: str) -> ReplyChunk:
        before, tag, after = text.partition(_CLOSE)
        if not tag and (at := text.rfind("<")) >= 0 and _CLOSE.startswith(text[at:]):
            before, self._held = text[:at], text[at:]
        self._passed += before
        is_doubtful = self._place is _Place.DOUBTFUL
        if not tag:
            if is_doubtful:
                return chunk if before == chunk.text else replace(chunk, text=before)
            return replace(chunk, text="", thinking=chunk.thinking + before)
        if is_doubtful and self._only_mentions_it():
            self._place = _Place.REPLY
            return replace(chunk, text=text)
        if self._place is not _Place.TAGGED and self._model != "unknown":
            _begins_inside[self._model] = True
        thinking = self._passed if is_doubtful else before
        return replace(chunk, text=self._reply(after), thinking=thinking, withdraws=is_doubtful)

    def _only_mentions_it(self) -> bool:
        told = (each.content for each in self._request.messages if each.role != "assistant")
        return _OPEN in self._passed or self._passed[-1:] == "`" or any(_CLOSE in t for t in told)

    def _reply(self, text: str) -> str:
        text = text.lstrip()
        self._place = _Place.REPLY if text else _Place.AFTER
        return text

    def rest(self, last: ReplyChunk) -> str:
        """What proves to be the reply, once that has ended."""
        if self._place is _Place.PRESUMED and not last.truncated:
            _begins_inside[self._model] = False
            return self._passed + self._held
        return self._held if self._place in (_Place.START, _Place.DOUBTFUL) else ""


async def split(
    chunks: AsyncGenerator[ReplyChunk, None], model: str, request: ChatRequest
) -> AsyncGenerator[ReplyChunk, None]:
    """The chunks, with any reasoning moved from their `text` to their `thinking`."""
    splitter, last = _Splitter(model, request), ReplyChunk()
    async with aclosing(chunks):
        async for chunk in chunks:
            last = last if last.truncated else chunk
            yield splitter.take(chunk)
    if rest := splitter.rest(last):
        yield ReplyChunk(rest)
