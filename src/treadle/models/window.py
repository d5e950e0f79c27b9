"""The token budget of one model, within the limits that `Settings` has."""

from dataclasses import dataclass, replace
from typing import Self

from treadle.models.budget import Budget
from treadle.models.llm import LLM
from treadle.models.prompt_helper import PromptHelper
from treadle.models.registry import default_llm
from treadle.support.settings import current_choice, default_tokenizer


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
            helper.tokenizer or llm.count_tokens or default_tokenizer(),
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


def default_limit(name: str, llm: LLM | None = None) -> int:
    """`Settings.context_window` or `Settings.num_output`, for `llm` or the default model."""
    limit: int | None = current_choice(name).given
    if limit is not None:
        return limit
    limits = current_choice("prompt_helper").given or (llm or default_llm()).metadata
    return int(getattr(limits, name))


def default_prompt_helper(llm: LLM | None = None) -> PromptHelper:
    """`Settings.prompt_helper`, for `llm` or the default model."""
    window, reply = default_limit("context_window", llm), default_limit("num_output", llm)
    helper: PromptHelper = current_choice("prompt_helper").given or PromptHelper(window, reply)
    if (helper.context_window, helper.num_output) == (window, reply):
        return helper
    return replace(helper, context_window=window, num_output=reply)
