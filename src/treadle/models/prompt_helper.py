"""Fitting passages into the room that a prompt leaves in a model's window."""

from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Self

from treadle.models.budget import JOIN, Budget
from treadle.models.messages import LLMMetadata
from treadle.models.prompts.templates import BasePromptTemplate
from treadle.support.errors import InputError
from treadle.support.settings import default_tokenizer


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
        budget = self._budget()
        return budget.split(text, budget.capped(budget.room(prompt)))

    def truncate(self, prompt: BasePromptTemplate, text_chunks: Sequence[str]) -> list[str]:
        """The start of each chunk, cut to an equal share so that together they fit the prompt."""
        if not checked_chunks(text_chunks):
            return []
        budget = self._budget()
        size = budget.capped(budget.room(prompt, shares=len(text_chunks)))
        return [budget.cut(chunk, size) for chunk in text_chunks]

    def _budget(self) -> Budget:
        limits = self.context_window, self.num_output, self.chunk_overlap_ratio
        return Budget(self.tokenizer or default_tokenizer(), *limits, self.chunk_size_limit)


def checked_chunks(given: Sequence[str]) -> Sequence[str]:
    """`given`, unless it is one text, whose letters would be taken for chunks."""
    if isinstance(given, str):
        raise InputError("text_chunks is a list of strings. Put a single text in a list.")
    return given
