"""A model's name, such as `openai:gpt-4.1`, becomes a model here, as does the default."""

import os

from treadle.models.llm import LLM
from treadle.models.providers import from_entry_point
from treadle.support.errors import InputError
from treadle.support.settings import Setting
from treadle.support.unwrapped import refuse_unwrapped

DEFAULT_MODEL = "local:HuggingFaceTB/SmolLM3-3B"


def resolve_llm(model: LLM | str | None) -> LLM:
    """The model that `PREFIX:NAME` names; for None, `TREADLE_MODEL` or the default. Loads nothing.

    A prefix is an entry point in the group `treadle.providers`, which is called with the name.
    """
    if isinstance(model, LLM):
        return model
    refuse_unwrapped(model)
    origin = ""
    if model is None:
        model, origin = os.environ.get("TREADLE_MODEL") or DEFAULT_MODEL, " in TREADLE_MODEL"
    if not isinstance(model, str):
        raise InputError(
            f"A model is an LLM or a name such as {DEFAULT_MODEL!r}, not {type(model).__name__}."
        )
    llm: LLM = from_entry_point(model, "treadle.providers", f"model {model!r}{origin}")
    return llm


default_llm = Setting("llm", resolve_llm)


def llm_or_default(model: LLM | str | None) -> LLM:
    """The model that a caller gave or named; for None, `Settings.llm`."""
    return default_llm() if model is None else resolve_llm(model)


def llm_or_none(model: LLM | str | None) -> LLM | None:
    """The model that a caller gave or named. None stays, for the default at the time of use."""
    return None if model is None else resolve_llm(model)
