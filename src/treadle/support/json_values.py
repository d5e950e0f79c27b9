"""Writing a value as JSON for a model to read, and measuring how deep JSON goes."""

import json
from typing import Any


def as_json_text(value: object) -> str:
    """Write JSON with its letters unescaped, and `str()` of whatever JSON has no type for."""
    return json.dumps(value, ensure_ascii=False, default=str)


def is_nested_over(value: object, levels: int) -> bool:
    """Measure the depth ourselves, since Python's own limit differs between versions."""
    level: list[Any] = [value]
    for _ in range(levels):
        lists = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        found = {id(v): v for items in lists for v in items if type(v) in (dict, list)}
        if not (level := list(found.values())):
            return False
    return True
