"""The token budget of one model."""

from dataclasses import dataclass
from typing import Self

from treadle.models.budget import Budget
from treadle.models.default_limits import default_prompt_helper
from treadle.models.llm import LLM
from treadle.models.prompt_helper import PromptHelper
from treadle.support.settings import default_tokenizer


@dataclass(frozen=True, kw_only=True)
class Window(Budget):
    """A budget that knows its model, and keeps within that model's window."""

    llm: LLM

    @classmethod
    def of(cls, llm: LLM, helper: PromptHelper | None = None) -> Self:
        """Take the limits of `helper` or `Settings`, where they are within the model's own."""
        helper = helper or default_prompt_helper(llm)
        size = min(helper.context_window, llm.metadata.context_window)
        return cls(
            helper.tokenizer or getattr(llm, "count_tokens", None) or default_tokenizer(),
            size,
            min(helper.num_output, size // 2),
            helper.chunk_overlap_ratio,
            helper.chunk_size_limit,
            llm=llm,
        )

    @property
    def max_tokens(self) -> int | None:
        """The limit to ask of a reply, where it is not the model's own."""
        reply = self.num_output
        return reply if reply and reply != self.llm.metadata.num_output else None
