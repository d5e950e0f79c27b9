"""The limits of a prompt as `Settings` has them: those that were set, or else the model's own."""

from dataclasses import replace

from treadle.models.llm import LLM
from treadle.models.prompt_helper import PromptHelper
from treadle.models.registry import default_llm
from treadle.support.settings import current_choice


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
