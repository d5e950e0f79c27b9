"""The token budget: what messages cost, what room a prompt leaves, and cutting text to fit it.

Agents, memories, chat engines and synthesizers all size their prompts here.
"""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass
from typing import ClassVar

from treadle.models.cutting import LONGEST_TOKEN, Cutter
from treadle.models.messages import ChatMessage
from treadle.models.prompts.templates import BasePromptTemplate, as_template
from treadle.support.errors import ContextOverflowError

JOIN = "\n\n"
_MAKE_ROOM = "Shorten the prompt, pass fewer chunks, or change context_window or num_output."
_PER_IMAGE = 1500  # about what providers count for a large one


@dataclass(frozen=True)
class Budget:
    """A window's limits, and a tokenizer that returns a text's tokens or their number."""

    tokenizer: Callable[[str], Sized | int]
    context_window: int = 0
    num_output: int = 0
    chunk_overlap_ratio: float = 0.0
    chunk_size_limit: int | None = None

    per_message: ClassVar[int] = 8  # tokens that a chat template puts around each message
    per_call: ClassVar[int] = 28  # for a tool call's id and framing, or the ReAct form's words
    per_request: ClassVar[int] = 40  # and those it adds once, such as a system prompt of its own

    @property
    def prompt_limit(self) -> int:
        """The tokens that a request's messages and tools may take."""
        return self.context_window - self.num_output - self.per_request

    def count(self, text: str) -> int:
        tokens = self.tokenizer(text)
        return tokens if isinstance(tokens, int) else len(tokens)

    def as_message(self, text: str) -> int:
        """Count a text that is sent as a message of its own."""
        return self.count(text) + self.per_message

    def cost(self, messages: Iterable[ChatMessage]) -> int:
        """Count messages, with their tool calls and images."""
        total = 0
        for message in messages:
            total += self.as_message(message.content) + _PER_IMAGE * len(message.images)
            for call in message.tool_calls:
                total += self.as_message(f"{call.tool_name}{call.tool_kwargs}") + self.per_call
        return total

    def room(
        self, prompt: BasePromptTemplate, beside: Sequence[ChatMessage] = (), shares: int = 1
    ) -> int:
        """Count what is left for each of `shares` texts in the blank of a prompt.

        `beside` holds the other messages of the request.
        """
        prompt = as_template(prompt)
        blanks = [name for name in prompt.template_vars if name not in prompt.kwargs]
        taken = self.cost([*prompt.format_messages(**dict.fromkeys(blanks, "")), *beside])
        copies = max((prompt.get_template().count(f"{{{name}}}") for name in blanks), default=1)
        size = ((self.prompt_limit - taken) // copies - (shares - 1) * self.count(JOIN)) // shares
        if size < 1:
            raise ContextOverflowError(
                f"A window of {self.context_window} tokens has no room for {shares} piece(s) of "
                f"text: the prompt takes {taken + self.per_request}, and {self.num_output} are "
                f"kept for the reply. {_MAKE_ROOM}"
            )
        return size

    def capped(self, size: int) -> int:
        """Lower `size` to the most that one piece of the sources may take."""
        return min(size, self.chunk_size_limit or size)

    def split(self, text: str, size: int) -> list[str]:
        """Divide all the text into pieces of at most `size` tokens."""
        text = text.encode(errors="replace").decode()  # the library takes no lone surrogate
        cutter = Cutter(self.count, size, int(size * self.chunk_overlap_ratio))
        pieces = [text[start:end] for start, end in cutter.prose(text, 0, len(text))]
        if alone := next((p for p in pieces if len(p) == 1 and self.count(p) > size), None):
            raise _too_few(size, alone)
        return pieces

    def cut(self, text: str, size: int) -> str:
        """Keep as many of the text's first words as fit in `size` tokens."""
        text, size = text.strip(), max(size, 1)
        if len(text) <= (reach := size * LONGEST_TOKEN) and self.count(text) <= size:
            return text
        ends = range(1, min(len(text), reach) + 1)
        end = bisect_right(ends, size, key=lambda end: self.count(text[:end].rstrip()))
        if not end:
            raise _too_few(size, text[0])
        words = text[: max(text.rfind(" ", end // 2, end + 1), 0)].rstrip()
        # Less text can be more tokens.
        return words if words and self.count(words) <= size else text[:end].rstrip()

    def trim(self, text: str, size: int) -> str:
        """Keep at most `size` tokens of the text's start. It counts far less often than `cut`."""
        text = text[: max(size, 0) * LONGEST_TOKEN]
        while text and (tokens := self.count(text)) > size:
            text = text[: len(text) * size // tokens]
        return text

    def shared(self, lines: Sequence[str], size: int) -> str:
        """Fit lines in `size` tokens. Short ones stay whole, and the rest share what is left."""
        kept, left = {}, size - len(lines) * self.count("\n")
        if left < len(lines):
            raise ContextOverflowError(
                f"The prompt leaves no room for a list of {len(lines)}. {_MAKE_ROOM}"
            )
        by_size = sorted(enumerate(lines), key=lambda pair: self.count(pair[1]))
        for done, (at, line) in enumerate(by_size):
            kept[at] = self.cut(line, left // (len(lines) - done))
            left -= self.count(kept[at])
        return "\n".join(kept[at] for at in range(len(lines)))

    def take(self, texts: deque[str], size: int, *, several: bool = True) -> str:
        """Remove and join the first texts that fit in `size`. Only one too large alone is split."""
        if self.count(texts[0]) > size:
            texts.extendleft(reversed(self.split(texts.popleft(), size)))
        taken = [texts.popleft()]
        left = size - self.count(taken[0])
        while several and texts and (left := left - self.count(JOIN + texts[0])) >= 0:
            taken.append(texts.popleft())
        while len(taken) > 1 and self.count(JOIN.join(taken)) > size:  # counts may not add up
            texts.appendleft(taken.pop())
        return JOIN.join(taken)


def _too_few(size: int, character: str) -> ContextOverflowError:
    return ContextOverflowError(
        f"The prompt leaves {size} token(s) for a piece of text, too few for {character!r}. "
        + _MAKE_ROOM
    )
