"""How deep JSON goes. Python's own limit differs between versions, so it can't be the check."""

from typing import Any


def is_nested_over(value: object, levels: int) -> bool:
    level: list[Any] = [value]
    for _ in range(levels):
        lists = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        found = {id(v): v for items in lists for v in items if type(v) in (dict, list)}
        if not (level := list(found.values())):
            return False
    return True
