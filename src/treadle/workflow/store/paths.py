"""Paths into the store's values: reading one as the user wrote it, and finding where it leads."""

from typing import Any

from treadle.support.errors import InputError
from treadle.workflow.core.diff import Path
from treadle.workflow.core.store_values import OWN
from treadle.workflow.core.values import MISSING, at, entries, is_live_object, part

MAX_PATH_DEPTH = 100


def parse(path: str, prefix: str) -> Path:
    if not isinstance(path, str) or not path or path[0] == ".":
        raise InputError(f"A store path is a key such as 'count' or 'user.name', not {path!r}.")
    if "." not in path:
        return (prefix + path,)
    key, *rest = path.split(".")
    if len(rest) >= MAX_PATH_DEPTH:
        raise InputError(f"A store path has at most {MAX_PATH_DEPTH} parts.")
    return (prefix + key, *rest)


def dotted(path: Path) -> str:
    return ".".join(map(str, path)).removeprefix(OWN)


def locate(value: Any, path: Path, *, writing: bool = False) -> Path:
    """The path with each number that stands for a position, or an integer key, made an int."""
    if len(path) == 1:
        return path
    located = [path[0]]
    for key in path[1:]:
        if isinstance(key, str) and key.removeprefix("-").isdecimal():
            if isinstance(value, list | tuple):
                key = int(key) + (len(value) if -len(value) <= int(key) < 0 else 0)
            elif isinstance(value, dict) and key not in value and int(key) in value:
                key = int(key)
        is_item = isinstance(value, list) and part(value, key) is not MISSING
        if writing and not (value is MISSING or is_item or entries(value) is not None):
            raise InputError(
                f'"{dotted(path)}" can\'t be set: "{dotted(tuple(located))}" holds a '
                f"{type(value).__name__}, which has no part {key!r} that the store can change."
            )
        located.append(key)
        value = part(value, key)
    return tuple(located)


def set_on_live_object(root: Any, path: Path, value: Any) -> bool:
    """A path may lead into an object that is shared by reference; that is simply changed."""
    *way, last = locate(root, path)[1:]
    for key in way:
        if is_live_object(root):
            break
        root, way = part(root, key), way[1:]
    if not is_live_object(root) or (holder := at(root, way)) is MISSING:
        return False
    if isinstance(holder, dict | list):
        holder[last] = value
    else:
        setattr(holder, last, value)
    return True
