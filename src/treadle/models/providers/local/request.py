"""A `Runtime` is a loaded local model, and a `LocalRequest` is what it is asked."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from treadle.models.messages import ReplyChunk
from treadle.support.errors import ContextOverflowError


@dataclass(frozen=True)
class LocalRequest:
    """`messages` have OpenAI's form, and `grammar`, if any, is in llguidance's."""

    messages: list[dict[str, Any]]
    max_tokens: int
    temperature: float
    grammar: str | None

    @property
    def has_images(self) -> bool:
        return any(not isinstance(message["content"], str) for message in self.messages)


class Runtime(Protocol):
    """A loaded model, which takes one request at a time."""

    def reply(
        self, request: LocalRequest, put: Callable[[ReplyChunk], None], stop: Callable[[], bool]
    ) -> None:
        """Give the reply to `put` as it is written, unless `stop` comes true first."""


def overflow(model: str, tokens: int, room: int) -> ContextOverflowError:
    """The error for a prompt that is too long."""
    return ContextOverflowError(
        f"The prompt has {tokens} tokens, and {model} has room for {room}. Shorten it, or raise "
        "LocalLLM's context_window."
    )
