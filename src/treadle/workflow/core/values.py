"""Looking inside the store's values: their parts, private copies of them, and equality.

Containers, dataclasses and models have parts, and an array is copied whole. Any other object is
shared by reference.
"""

import copy as shallow
import dataclasses
from collections import deque
from collections.abc import Sequence
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from operator import is_
from pathlib import PurePath
from typing import Any
from uuid import UUID

from pydantic import AnyUrl, BaseModel

from treadle.journal.codec import Substitute, hidden, is_array
from treadle.support.pydantic_internals import (
    copy_with,
    extras_of,
    fields_of,
    fields_set_of,
    private_of,
    set_private,
)


class _Missing(Enum):
    MISSING = "missing"


MISSING: Any = _Missing.MISSING
ATOMS = frozenset({str, int, float, bool, bytes, type(None), _Missing})
_BY_VALUE = (
    *(set, frozenset, bytearray, complex, range),
    *(date, time, timedelta, Decimal, UUID, PurePath, AnyUrl),
)


class Lazy(Substitute):
    """A base for the dicts and lists of `lazy`."""

    __slots__ = ()

    def held(self) -> Any:
        """A plain container of what it holds now, with no entry copied."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: Any) -> Any:
        plain = self.copy()  # type: ignore[attr-defined]
        return type(plain), (plain,)


def entries(value: Any) -> dict[Any, Any] | None:
    """The named parts of a dict, a model or a dataclass; None for anything else."""
    if isinstance(value, dict):
        return value
    if isinstance(value, BaseModel):
        extras = extras_of(value)
        return {**value.__dict__, **extras} if extras else value.__dict__
    if dataclasses.is_dataclass(type(value)):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def is_frozen(value: Any) -> bool:
    if isinstance(value, BaseModel):
        return bool(value.model_config.get("frozen"))
    return bool(getattr(getattr(value, "__dataclass_params__", None), "frozen", False))


def is_immutable(value: Any) -> bool:
    """Whether it is one value, such as a number or a date, that can only be replaced."""
    if type(value) in ATOMS or isinstance(value, Enum):
        return True
    if isinstance(value, _BY_VALUE):
        return not isinstance(value, set | bytearray)
    return is_array(value) and type(value).__name__ != "ndarray"


def is_live_object(value: Any) -> bool:
    is_data = type(value) in ATOMS or isinstance(value, (list, tuple, deque, Enum, *_BY_VALUE))
    return not (is_data or is_array(value)) and entries(value) is None


def part(value: Any, key: Any) -> Any:
    """The entry, item or attribute `key` of `value`, or MISSING."""
    if isinstance(value, dict):
        return value.get(key, MISSING)
    if type(key) is int:
        fits = isinstance(value, list | tuple | deque) and -len(value) <= key < len(value)
        return value[key] if fits else MISSING
    if type(value) in ATOMS or isinstance(value, list | set) or type(value) is tuple:
        return MISSING
    return getattr(value, key, MISSING)


def at(value: Any, path: Sequence[Any]) -> Any:
    for key in path:
        value = part(value, key)
    return value


def set_part(value: Any, key: Any, item: Any) -> None:
    """Change one part in place, past validation and frozen flags. MISSING removes it."""
    if isinstance(value, BaseModel):
        fields_set_of(value).add(key)
        extras = extras_of(value)
        is_field = extras is None or key in value.__dict__ or key in fields_of(type(value))
        value = value.__dict__ if is_field else extras
    if not isinstance(value, dict | list | deque):
        object.__setattr__(value, key, item)
    elif item is not MISSING:
        value[key] = item
    elif isinstance(value, dict):
        value.pop(key, None)


def shallow_copy(value: Any) -> Any:
    """A copy one level deep. A model's private attributes stay shared."""
    if type(value) in (dict, list) or isinstance(value, Substitute):
        return value.copy()
    if _is_plain_model(type(value)):
        return copy_with(value, value.__dict__.copy())
    other = shallow.copy(value)
    if isinstance(value, BaseModel):
        set_private(other, private_of(value))
    return other


def _is_plain_model(kind: type) -> bool:
    return getattr(kind, "__copy__", None) is BaseModel.__copy__


def copy(value: Any) -> Any:
    """A private copy of `value` and of its parts."""
    if type(value) in ATOMS:
        return value
    try:
        return _copy(value)
    except RecursionError:  # it holds itself, so it is shared like a live object
        return value


def _copy(value: Any) -> Any:
    kind = type(value)
    if kind is list:
        return [item if type(item) in ATOMS else _copy(item) for item in value]
    if kind is dict:
        return {key: item if type(item) in ATOMS else _copy(item) for key, item in value.items()}
    if isinstance(value, Lazy):
        return _copy(value.held())
    if _is_plain_model(kind) and not (extras_of(value) or private_of(value)):
        return copy_with(value, _copy(value.__dict__))
    if isinstance(value, Enum):
        return value
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_fields")):
        return tuple.__new__(kind, map(_copy, value))
    if isinstance(value, set | bytearray):
        return shallow_copy(value)
    parts = dict(enumerate(value)) if isinstance(value, list | deque) else entries(value)
    if parts is None:
        return value.copy() if is_array(value) else value
    other = shallow_copy(value)
    if private := hidden(value):
        if isinstance(other, BaseModel):
            set_private(other, _copy(private))
        else:
            vars(other).update(_copy(private))
    for key, item in parts.items():
        if type(item) not in ATOMS:
            if isinstance(other, BaseModel) and key in other.__dict__:
                other.__dict__[key] = _copy(item)  # leaves the field unset if it was
            else:
                set_part(other, key, _copy(item))
    return other


def same(one: Any, other: Any) -> bool:
    """Equal in type, order and value, at every depth. A live object is only the same as itself."""
    if one is other:
        return True
    kind = type(one)
    if isinstance(one, Lazy) or isinstance(other, Lazy):
        return same(*(each.held() if isinstance(each, Lazy) else each for each in (one, other)))
    if kind is not type(other):
        return False
    if kind in ATOMS:
        return bool(one == other or (one != one and other != other))
    if not isinstance(one, list | tuple | deque):
        if isinstance(one, _BY_VALUE):
            return bool(one == other)
        if is_array(one):
            is_alike = (one.dtype, one.shape) == (other.dtype, other.shape)
            return is_alike and bool(one.tobytes() == other.tobytes())
        if kind is not dict and not same(hidden(one), hidden(other)):
            return False
        one, other = entries(one), entries(other)
        if one is None or list(one) != list(other):
            return False
        one, other = one.values(), other.values()
    try:
        return len(one) == len(other) and (all(map(is_, one, other)) or all(map(same, one, other)))
    except RecursionError:
        return False


def weight(value: Any) -> int:
    """Roughly how many parts a comparison of `value` visits. It must not hold itself."""
    parts = entries(value)
    items = parts.values() if parts else value if isinstance(value, list | tuple | set) else ()
    return 1 + sum(1 if type(item) in ATOMS else weight(item) for item in items)
