"""Stored values as plain data, for those who read a journal without the workflow's code."""

import json
from collections.abc import Callable
from math import inf
from typing import Any

from treadle.journal import codec
from treadle.journal.classes import name_of
from treadle.workflow.core.ledger import Unpacker
from treadle.workflow.core.work import Payload, text_of

_BRIEF = 120


class Fields(dict[str, Any]):
    """The fields of a stored object. `name` is its class's, and `stored_as` has the module too."""

    name = stored_as = ""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(self.name)  # a frozen object can be a dict's key

    def __repr__(self) -> str:
        shown = (f"{key}={value!r}" for key, value in self.items() if value is not None)
        return f"{self.name}({', '.join(shown)})"


class PlainUnpacker(Unpacker):
    """Lets a `State` be rebuilt with no class looked up."""

    def __init__(self) -> None:
        super().__init__({})

    def __call__(self, payload: Payload) -> Any:
        return read(payload)


_SHAPES: dict[str, Callable[[Any], Any]] = {
    "tuple": tuple,
    "frozenset": tuple,
    "dict": dict,
    "ordereddict": dict,
    "counter": dict,
    "defaultdict": lambda data: dict(data[1]),
    "deque": lambda data: data[0],
    "datetime": lambda data: data[0],
    "timedelta": lambda data: data[0] * 86400 + data[1] + data[2] / 1e6,
}


def _revive(data: dict[str, Any]) -> Any:
    tag = data.get("$")
    if tag is None:
        return data
    value = data["v"]
    if ":" in tag and isinstance(value, dict):
        fields = Fields(value)
        fields.update(data.get("x", ()))
        fields.name, fields.stored_as = short_name(tag), tag
        return fields
    if tag in _SHAPES:
        return _SHAPES[tag](value)
    return tuple(value) if isinstance(value, list) and tag != "set" else value


def is_a(value: object, kind: type) -> bool:
    """Whether `read` gave this for an object of exactly that class."""
    return isinstance(value, Fields) and value.stored_as == name_of(kind)


def short_name(stored: str) -> str:
    """A class's own name, from the name that it is stored under."""
    return stored.rpartition(":")[2].rpartition(".")[2]


def read(payload: Payload | None) -> Any:
    """A payload's value. An object becomes `Fields`, and a date or the like becomes text."""
    return None if payload is None else json.loads(text_of(payload), object_hook=_revive)


def of(value: Any) -> Any:
    """A live value as `read` would give it back."""
    return read(codec.dumps(value, limit=inf))


def jsonable(value: Any) -> Any:
    """What `read` gave, with only text for keys, so that `json.dumps` takes it."""
    if isinstance(value, dict):
        return {_key(key, value): jsonable(item) for key, item in value.items()}
    return [jsonable(item) for item in value] if isinstance(value, list | tuple) else value


def _key(key: object, among: dict[Any, Any]) -> str:
    if isinstance(key, str):
        return key
    text = json.dumps(jsonable(key))
    return f"{text} ({type(key).__name__})" if text in among else text


def brief(value: Any) -> str:
    """The start of a value, on one line."""
    text = repr(value)
    return text if len(text) <= _BRIEF else f"{text[: _BRIEF - 3]}..."


def error_text(error: Fields) -> str:
    """A stored exception as Python would print it."""
    return f"{error.name}: {error['message']}" if error["message"] else error.name
