"""Private copies of large dicts and lists, whose entries are copied only as they are reached.

An `edit_state` block that adds one entry then costs nothing for the thousands that it leaves alone.
Until an entry is reached it is the store's own object, which also makes it quick to compare.
"""

from collections.abc import Callable, Iterator
from typing import Any

from pydantic import BaseModel

from treadle.journal.codec import hidden
from treadle.workflow.core.values import ATOMS, Lazy, copy, is_frozen, shallow_copy

_LARGE = 32


def lazy_copy(value: Any) -> Any:
    try:
        return _lazy_copy(value)
    except RecursionError:
        return copy(value)


def _lazy_copy(value: Any) -> Any:
    kind = type(value)
    if kind is dict or kind is list:
        if ATOMS.issuperset(map(type, value.values() if kind is dict else value)):
            return value.copy()
        if len(value) >= _LARGE:
            lazy = LazyDict(value) if kind is dict else LazyList(value)
            lazy.shared = value
            return lazy
        if kind is dict:
            return {key: _lazy_copy(item) for key, item in value.items()}
        return [_lazy_copy(item) for item in value]
    if not isinstance(value, BaseModel) or is_frozen(value) or hidden(value) or value.model_extra:
        return copy(value)
    other = shallow_copy(value)
    other.__dict__.update(_lazy_copy(value.__dict__))
    return other


class LazyDict(Lazy, dict[Any, Any]):
    __slots__ = ("shared",)
    shared: Any

    def held(self) -> dict[Any, Any]:
        return dict(dict.items(self))

    def reach(self, key: Any) -> None:
        if key in self.shared and dict.get(self, key, self) is self.shared[key]:
            self[key] = lazy_copy(self.shared[key])

    def reach_all(self) -> None:
        for key in self.shared:
            self.reach(key)
        self.shared = {}

    def __iter__(self) -> Iterator[Any]:  # with dict's own, `dict(lazy)` would skip `__getitem__`
        return dict.__iter__(self)


class LazyList(Lazy, list[Any]):
    __slots__ = ("shared",)
    shared: Any

    def held(self) -> list[Any]:
        return list.copy(self)

    def reach(self, key: Any) -> None:
        if type(key) is not int:
            return self.reach_all()
        place = key + len(self) if key < 0 else key
        if 0 <= place < len(self.shared) and list.__getitem__(self, place) is self.shared[place]:
            list.__setitem__(self, place, lazy_copy(self.shared[place]))

    def reach_all(self) -> None:
        for place in range(len(self.shared)):
            self.reach(place)
        self.shared = []

    def __radd__(self, other: Any) -> Any:
        return other + self.copy()


def _reaching_one(method: Callable[..., Any]) -> Callable[..., Any]:
    def reaching(self: Any, key: Any, *rest: Any) -> Any:
        self.reach(key)
        return method(self, key, *rest)

    return reaching


def _reaching_all(method: Callable[..., Any]) -> Callable[..., Any]:
    def reaching(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.reach_all()
        return method(self, *args, **kwargs)

    return reaching


for _name in ("__getitem__", "get", "pop", "setdefault"):
    setattr(LazyDict, _name, _reaching_one(getattr(dict, _name)))
for _name in ("values", "items", "popitem", "copy", "__or__", "__ror__"):
    setattr(LazyDict, _name, _reaching_all(getattr(dict, _name)))
for _name in (
    *("__iter__", "__reversed__", "__add__", "__mul__", "__rmul__", "__imul__"),
    *("__delitem__", "copy", "pop", "insert", "remove", "sort", "reverse", "clear"),
):
    setattr(LazyList, _name, _reaching_all(getattr(list, _name)))
for _name in ("__getitem__", "__setitem__"):
    setattr(LazyList, _name, _reaching_one(getattr(list, _name)))
