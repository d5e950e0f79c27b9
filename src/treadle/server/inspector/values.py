"""A stored value for the page, with nothing lost that JSON would lose.

A number, text, bool or None is itself. A container is `{"type", "size", "entries"}`, where
`entries` has `[label, value]` for its first parts, and `type` is "list", "dict" or the name of its
class.
"""

from itertools import islice
from typing import Any

from treadle.workflow.core import plain

MAX_TEXT, MAX_PARTS, MAX_DEPTH = 20_000, 20_000, 40
"""How much of a value is shown: the characters of a text, and the parts and depth of a nest."""


def clipped(text: str) -> str:
    more = len(text) - MAX_TEXT
    return f"{text[:MAX_TEXT]}… and {more:,} more characters" if more > 0 else text


def shown(value: Any, most: int = MAX_PARTS) -> Any:
    def node(value: Any, depth: int) -> Any:
        nonlocal most
        if not isinstance(value, dict | list | tuple):
            return clipped(value) if isinstance(value, str) else value
        is_dict = isinstance(value, dict)
        has_names = isinstance(value, dict) and all(isinstance(key, str) for key in value)
        parts, entries = value.items() if isinstance(value, dict) else enumerate(value), []
        for key, part in islice(parts, 0 if depth == MAX_DEPTH else None):
            if (most := most - 1) < 0:
                break
            entries.append([key if has_names else repr(key), node(part, depth + 1)])
        kind = value.name if isinstance(value, plain.Fields) else "dict" if is_dict else "list"
        return {"type": kind, "size": len(value), "entries": entries}

    return node(value, 0)
