"""Finding the local names that a function's postponed type hints may use."""

import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any


def local_names(function: Callable[..., Any]) -> dict[str, Any]:
    """The names in the functions and classes around its definition, while those still run."""
    function = inspect.unwrap(function)
    module, place = getattr(function, "__globals__", None), getattr(function, "__qualname__", "")
    names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is module and place.startswith(f"{frame.f_code.co_qualname}."):
            names = {**frame.f_locals, **names}
        frame = frame.f_back
    return names
