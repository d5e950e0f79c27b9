"""`Tasks` asks a model for a word, a sentence or a few fields, and tolerates a sloppy reply."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from treadle.models.llm import LLM, Options
from treadle.models.messages import ChatMessage, ChatResponse
from treadle.retrieval.citations.wording import Wording
from treadle.support.errors import ReplyCutOffError


@dataclass(frozen=True)
class Tasks:
    """Asks `llm` for short replies. Only one that `is_small` is cut off: others may be thinking."""

    llm: LLM
    is_small: bool

    async def text(
        self,
        messages: Sequence[ChatMessage],
        tokens: int,
        on_delta: Callable[[str], object] | None = None,
    ) -> str:
        """The reply, less a last sentence that was cut off."""
        reply = await self._ask(messages, tokens, {}, on_delta)
        text = reply.message.content.strip()
        if reply.truncated:
            return "".join(Wording(text + " …").sentences[:-1]).strip() or text
        return text

    async def word(self, messages: Sequence[ChatMessage]) -> str:
        """The reply's first word, in lower case."""
        found = re.search(r"\w+", await self.text(messages, 1))
        return found[0].casefold() if found else ""

    async def fields(
        self, messages: Sequence[ChatMessage], tokens: int, *names: str, whole: bool = True
    ) -> tuple[str, str]:
        """A reply of text fields, and the last one. Unless it must be `whole`, it may be cut."""
        schema = {
            "type": "object",
            "properties": {name: {"type": "string"} for name in names},
            "required": list(names),
            "additionalProperties": False,
        }
        reply = await self._ask(messages, tokens, {"schema": schema})
        text = reply.message.content
        try:
            given: Any = from_json(text, allow_partial=False if whole else "trailing-strings")
        except ValueError:
            given = {}
        value = given.get(names[-1]) if isinstance(given, dict) else None
        return text, value if isinstance(value, str) else ""

    async def _ask(
        self,
        messages: Sequence[ChatMessage],
        tokens: int,
        options: Options,
        on_delta: Callable[[str], object] | None = None,
    ) -> ChatResponse:
        async def within(limits: Options) -> ChatResponse:
            async for reply in await self.llm.astream_chat(messages, **(limits | options)):
                if on_delta and reply.delta:
                    on_delta(reply.delta)
            return reply

        if not self.is_small:
            return await within({})
        with suppress(ReplyCutOffError):
            reply = await within({"max_tokens": tokens, "temperature": 0})
            if not (reply.truncated and reply.thinking.strip()):
                return reply
        # Its thinking took the tokens, though it was told not to think.
        return await within({"max_tokens": self.llm.metadata.context_window // 2, "temperature": 0})
