"""Fitting passages into the room that a prompt leaves in a model's window."""

from bisect import bisect_right
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Self

from treadle.models.cutting import LONGEST_TOKEN, Cutter
from treadle.models.messages import LLMMetadata
from treadle.models.prompts.templates import BasePromptTemplate, as_template
from treadle.support.errors import ContextOverflowError, InputError
from treadle.support.settings import default_tokenizer

JOIN = "\n\n"
MAKE_ROOM = "Shorten the prompt, pass fewer chunks, or change context_window or num_output."
MESSAGE_TOKENS = 8  # tokens that a chat template puts around each message
_PADDING = 40  # and those that it adds once, such as a system prompt of its own


@dataclass(frozen=True)
class PromptHelper:
    """Sizes text for a prompt's one unfilled variable, leaving `num_output` tokens for the reply.

    Fill the others first, with `partial_format`. Neighbouring pieces share up to
    `chunk_overlap_ratio` of their text, and none has over `chunk_size_limit` tokens. `tokenizer`
    defaults to `Settings.tokenizer`.
    """

    context_window: int = 3900
    num_output: int = 256
    chunk_overlap_ratio: float = 0.1
    chunk_size_limit: int | None = None
    tokenizer: Callable[[str], Sized] | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.chunk_overlap_ratio < 1:
            raise InputError(
                f"chunk_overlap_ratio must be at least 0 and below 1: {self.chunk_overlap_ratio}."
            )
        if self.num_output < 0 or (self.chunk_size_limit is not None and self.chunk_size_limit < 1):
            raise InputError("num_output must be at least 0, and chunk_size_limit at least 1.")

    @classmethod
    def from_llm_metadata(cls, llm_metadata: LLMMetadata) -> Self:
        """A helper with a model's limits."""
        return cls(llm_metadata.context_window, llm_metadata.num_output)

    def repack(self, prompt: BasePromptTemplate, text_chunks: Sequence[str]) -> list[str]:
        """All the text, joined and cut again into pieces that each fit the prompt."""
        text = JOIN.join(filter(None, map(str.strip, checked_chunks(text_chunks))))
        return self._split(text, self._room(prompt, 1))

    def truncate(self, prompt: BasePromptTemplate, text_chunks: Sequence[str]) -> list[str]:
        """The start of each chunk, cut to an equal share so that together they fit the prompt."""
        if not checked_chunks(text_chunks):
            return []
        size = self._room(prompt, len(text_chunks))
        return [self._cut(chunk, size) for chunk in text_chunks]

    def _count(self, text: str) -> int:
        return len((self.tokenizer or default_tokenizer())(text))

    def _room(self, prompt: BasePromptTemplate, shares: int, beside: int = 0) -> int:
        prompt = as_template(prompt)
        blanks = [name for name in prompt.template_vars if name not in prompt.kwargs]
        messages = prompt.format_messages(**dict.fromkeys(blanks, ""))
        taken = _PADDING + sum(
            self._count(message.content) + MESSAGE_TOKENS for message in messages
        )
        taken += beside
        copies = max((prompt.get_template().count(f"{{{name}}}") for name in blanks), default=1)
        room = (self.context_window - self.num_output - taken) // copies
        size = (room - (shares - 1) * self._count(JOIN)) // shares
        if size < 1:
            raise ContextOverflowError(
                f"A window of {self.context_window} tokens has no room for {shares} piece(s) of "
                f"text: the prompt takes {taken}, and {self.num_output} are kept for the reply. "
                + MAKE_ROOM
            )
        return min(size, self.chunk_size_limit or size)

    def _split(self, text: str, size: int) -> list[str]:
        """All the text, in pieces of at most `size` tokens."""
        text = text.encode(errors="replace").decode()  # the library takes no lone surrogate
        cutter = Cutter(self._count, size, int(size * self.chunk_overlap_ratio))
        pieces = [text[start:end] for start, end in cutter.prose(text, 0, len(text))]
        if alone := next((p for p in pieces if len(p) == 1 and self._count(p) > size), None):
            raise _too_few(size, alone)
        return pieces

    def _cut(self, text: str, size: int) -> str:
        """The start of the text in `size` tokens. A first piece of `_split` may be just a title."""
        text = text.strip()
        if len(text) <= (reach := size * LONGEST_TOKEN) and self._count(text) <= size:
            return text
        ends = range(1, min(len(text), reach) + 1)
        end = bisect_right(ends, size, key=lambda end: self._count(text[:end].rstrip()))
        if not end:
            raise _too_few(size, text[0])
        words = text[: max(text.rfind(" ", end // 2, end + 1), 0)].rstrip()
        # Less text can be more tokens.
        return words if words and self._count(words) <= size else text[:end].rstrip()


def _too_few(size: int, character: str) -> ContextOverflowError:
    return ContextOverflowError(
        f"The prompt leaves {size} token(s) for a piece of text, too few for {character!r}. "
        + MAKE_ROOM
    )


def checked_chunks(given: Sequence[str]) -> Sequence[str]:
    """`given`, unless it is one text, whose letters would be taken for chunks."""
    if isinstance(given, str):
        raise InputError("text_chunks is a list of strings. Put a single text in a list.")
    return given
