"""Turning a model's name, such as `openai:gpt-4.1`, into a model."""

import os
from importlib.metadata import entry_points
from typing import Any

from treadle.models.llm import LLM
from treadle.support.errors import InputError, did_you_mean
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
    llm: LLM = named(model, "treadle.providers", f"model {model!r}{origin}")
    return llm


def named(spec: str, group: str, described: str) -> Any:
    """What the entry point `PREFIX` of `group` makes of the `NAME` in `PREFIX:NAME`."""
    prefix, _, name = spec.partition(":")
    providers = entry_points(group=group)
    if prefix not in providers.names or not name.strip():
        forms = " or ".join(f"{known}:NAME" for known in sorted(providers.names))
        hint = "" if prefix in providers.names else did_you_mean(prefix, providers.names)
        raise InputError(f"Unknown {described}. Name one as {forms}.{hint}")
    return providers[prefix].load()(name)
