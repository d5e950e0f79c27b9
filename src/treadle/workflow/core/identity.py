"""What tells one recorded call from another, so that an outcome goes only to its own call.

A call's digest is that of its storable arguments, a dot, and then its *traits*: what is visible as
plain data in its function, receiver, closure and other arguments. Each trait is a letter for its
kind, a hash of where it is, and a hash of what it is. Journal 1 also has digests with no dot.
"""

import dis
import io
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from itertools import chain, islice
from logging import Logger
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any
from zlib import crc32

from pydantic import BaseModel

from treadle.journal.classes import known_as
from treadle.journal.codec import fingerprint, is_array
from treadle.support.secrets import SECRET
from treadle.workflow.core.values import is_immutable

NAME, NUMBER, PILE, CHANGING, KEYED = "nxpck"
"""A trait that names something; a number, which may be a counter; a container, or a count in one;
one that the call itself changed; and the mark of a call that takes an idempotency key."""

_TRAIT = 17  # characters
_LEVELS, _WIDTH = 2, 24  # of parts that are traits of their own; below or beyond, they are one
_DEEPEST, _ENDS, _MOST_PARTS = 5, 50, 2000  # bounds on what one trait reads

TRANSPARENT: set[CodeType] = set()
"""The code of wrappers that make no difference to which call a call is."""


class Identity:
    """`arguments` must match whole. `others`, by name, count by what is visible of them."""

    __slots__ = ("_arguments", "_base", "_others", "_traits", "digest")

    def __init__(self, arguments: object, *, is_keyed: bool = False, **others: object) -> None:
        unstorable: list[Any] = []
        self._arguments = arguments, is_keyed, others
        self._base = fingerprint(arguments, unstorable)
        self._others = others | {str(n): each for n, each in enumerate(unstorable[:_WIDTH])}
        if len(unstorable) > _WIDTH:
            self._others["more"] = unstorable[_WIDTH:]
        self._traits = self._read()
        self.digest = f"{self._base}.{''.join(self._traits)}{(KEYED * _TRAIT) * is_keyed}"

    def again(self) -> str:
        """Its digest, worked out anew."""
        arguments, is_keyed, others = self._arguments
        return Identity(arguments, is_keyed=is_keyed, **others).digest

    def changed(self, logged: str | None) -> list[str]:
        """Where its traits have changed by themselves, now that the call has been made.

        An object that keeps records of its calls is a service, and none of its piles name it.
        """
        after = self._read()
        if after == self._traits and logged == self.digest:
            return []
        moved = self._traits.keys() ^ after.keys()
        if logged != self.digest:  # it is being made again, after it was cut off
            moved |= {
                trait
                for trait in self._traits
                if trait[0] != NAME and trait not in (logged or trait)
            }
        places = self._traits | after
        services = {places[trait].partition(".")[0] for trait in moved if trait[0] == PILE}
        moved |= {
            t for t, place in places.items() if t[0] == PILE and place.partition(".")[0] in services
        }
        return sorted({trait[1:9] for trait in moved})

    def _read(self) -> dict[str, str]:
        """Each trait, and where it is."""
        traits: dict[str, str] = {}
        for name, value in self._others.items():
            is_fixed = type(value) is FunctionType and "<locals>" not in value.__code__.co_qualname
            traits |= (_fixed_traits if is_fixed else _hashed_traits)(name, value)
        return traits


def _hashed_traits(name: str, value: Any) -> dict[str, str]:
    traits = {}
    with suppress(RuntimeError):  # another thread changed a container as it was read
        for kind, place, seen in _traits_of(value, name, 0, NAME, frozenset()):
            traits[f"{kind}{_hash(place)}{_hash(seen)}"] = place
    return traits


_fixed_traits = lru_cache(1024)(_hashed_traits)


def base_of(digest: str | None) -> str | None:
    """The part that must be equal."""
    return digest and digest.partition(".")[0]


def with_changing(digest: str, places: list[str]) -> str:
    traits = _parsed(digest) | dict.fromkeys(places, (CHANGING, "0" * 8))
    return f"{base_of(digest)}.{''.join(k + place + v for place, (k, v) in traits.items())}"


def changing_in(digest: str | None) -> set[str]:
    return {place for place, (kind, _) in _parsed(digest).items() if kind == CHANGING}


def is_keyed(digest: str | None) -> bool:
    return bool(digest and KEYED * _TRAIT in digest)


def differences(logged: str | None, digest: str | None, changing: set[str]) -> set[str]:
    """The kinds of the traits that both calls have, with other values."""
    if logged == digest:
        return set()
    theirs = _parsed(logged)
    return {
        kind
        for place, (kind, value) in _parsed(digest).items()
        if place in theirs and place not in changing and theirs[place][1] != value
    }


def _parsed(digest: str | None) -> dict[str, tuple[str, str]]:
    text = (digest or "").partition(".")[2]
    traits = (text[at : at + _TRAIT] for at in range(0, len(text), _TRAIT))
    return {trait[1:9]: (trait[0], trait[9:]) for trait in traits}


def _hash(text: str) -> str:
    return f"{crc32(text.encode(errors='surrogatepass')):08x}"


def _traits_of(
    value: Any, place: str, level: int, numbers: str, assigned: frozenset[str]
) -> Iterator[tuple[str, str, str]]:
    """`assigned` are the attributes that the function sets, which are only its state."""
    if is_immutable(value):
        is_count = isinstance(value, int | float) and not place.lower().endswith("id")
        if not (level and isinstance(value, bool) and numbers != NAME):  # a flag
            yield numbers if is_count else NAME, place, repr(value)
        return
    if isinstance(value, MethodType | BuiltinFunctionType | FunctionType):
        value = _unwrapped(value)
        code = getattr(value, "__code__", None)
        assigned |= _assigned(code, "STORE_ATTR") if code else frozenset()
        if level <= _LEVELS:
            for name, part in _parts_of_function(value).items():
                is_nested = isinstance(part, MethodType | FunctionType)
                yield from _traits_of(part, f"{place}:{name}", level + is_nested, NAME, assigned)
        return
    parts = _parts(value)
    if parts is None or level >= _LEVELS or len(parts) > _WIDTH:
        yield PILE, place, repr(_seen(value, 0, [_MOST_PARTS]))
        return
    is_mapping = isinstance(value, Mapping)
    yield (PILE, place, repr(sorted(parts))) if is_mapping else (NAME, place, known_as(type(value)))
    for name, part in parts.items():
        if is_mapping or name not in assigned:
            inner = PILE if is_mapping else NUMBER
            yield from _traits_of(part, f"{place}.{name}", level + 1, inner, assigned)


def _unwrapped(function: Any) -> Any:
    """A function is the same with and without a decorator of treadle's, such as `rate_limit`."""
    while getattr(function, "__code__", None) in TRANSPARENT:
        inner, receiver = function.__wrapped__, getattr(function, "__self__", None)
        function = inner if receiver is None else MethodType(inner, receiver)
    return function


def _parts_of_function(function: Any) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    if not isinstance(receiver := getattr(function, "__self__", None), ModuleType | None):
        parts["self"] = receiver
    if (code := getattr(function, "__code__", None)) is None:
        return parts
    if function.__module__ != "__main__" and not _is_ours(function):  # a script may be imported
        parts["module"] = function.__module__
    parts["name"] = code.co_name
    if code.co_name == "<lambda>":
        parts["code"] = repr([code.co_names, [c for c in code.co_consts if isinstance(c, str)]])
    if "<locals>" in code.co_qualname:  # as in `lambda name=name:`
        parts |= {str(n): default for n, default in enumerate(function.__defaults__ or ())}
        parts |= {f"={name}": default for name, default in (function.__kwdefaults__ or {}).items()}
    own = _assigned(code, "STORE_DEREF")
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        if name not in own and not _is_secret(name):
            try:
                parts[f"cell {name}"] = cell.cell_contents
            except ValueError:  # not yet assigned
                continue
    return parts


@lru_cache(4096)
def _assigned(code: CodeType, operation: str) -> frozenset[str]:
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname == operation)


def _parts(value: Any) -> dict[str, Any] | None:
    """The named parts that anyone can see. None for a sequence, a set or an array."""
    kind: Any = type(value)
    if isinstance(value, Mapping):
        held = dict(value) if len(value) <= _WIDTH else None  # at once: threads may share it
        return held if held is not None and all(type(key) is str for key in held) else None
    if isinstance(value, list | tuple | set | frozenset | deque | bytearray) or is_array(value):
        return None
    if isinstance(value, type | ModuleType | Logger | FunctionType | MethodType):
        return {"name": getattr(value, "__name__", None) or getattr(value, "name", "")}
    if isinstance(value, io.IOBase):
        is_held = isinstance(value, io.BytesIO | io.StringIO) and not value.closed
        name = value.getvalue() if is_held else getattr(value, "name", "")  # type: ignore[attr-defined]
        return {} if isinstance(name, int) else {"name": name}
    if isinstance(value, BaseModel):  # a default may be a time or a random id
        return {name: part for name, part in value if name in value.model_fields_set}
    if _is_ours(kind) or hasattr(kind, "__is_workflow__"):  # the same all through a run
        return {}
    held = dict(getattr(value, "__dict__", ()))
    for name in chain.from_iterable(_slots(each) for each in kind.__mro__):
        held[name] = getattr(value, name, None)
    parts = {
        public: part
        for name, part in held.items()
        if (public := str(name).lstrip("_")) == name
        or isinstance(getattr(kind, public, None), property)
        if not _is_secret(public)
    }
    if not _is_from_a_library(kind):
        return parts
    if any(hasattr(kind, name) for name in ("close", "aclose", "__exit__", "__aexit__")):
        return {name: part for name, part in parts.items() if isinstance(part, str)}  # a connection
    if not parts and kind.__eq__ is not object.__eq__ and " at 0x" not in (shown := repr(value)):
        return {"value": shown}
    return parts


def _is_secret(name: str) -> bool:
    """Such a value may be renewed under a run. A plain `key` or `token` may name a file."""
    return name not in ("key", "token") and bool(SECRET.search(name))


def _slots(kind: type) -> list[str]:
    names = vars(kind).get("__slots__", ())
    return [name for name in ([names] if isinstance(names, str) else names) if name[:2] != "__"]


def _seen(value: Any, depth: int, budget: list[int]) -> object:
    """All that is visible of a value. Of a long container, that is its length and its two ends."""
    budget[0] -= 1
    if is_immutable(value):
        return value
    if depth > _DEEPEST or budget[0] < 0:
        return None
    if is_array(value) or isinstance(value, bytearray):
        flat = value.flat if is_array(value) else value
        return len(flat), crc32(bytes(flat[:: len(flat) // _MOST_PARTS + 1]))
    if (parts := _parts(value)) is not None:
        return {name: _seen(parts[name], depth + 1, budget) for name in sorted(parts)}
    if isinstance(value, set | frozenset):  # in no order, so it has no ends
        members = list(value) if len(value) <= _ENDS else []
        return len(value), sorted(repr(_seen(each, depth + 1, [10])) for each in members)
    items: Any = value.items() if isinstance(value, Mapping) else value
    ends = list(islice(items, _ENDS))
    if len(value) > _ENDS and isinstance(value, dict | list | tuple | deque):
        ends += islice(reversed(items), _ENDS)
    return len(value), [_seen(each, depth + 1, budget) for each in ends]


def _is_ours(thing: Any) -> bool:
    return str(thing.__module__).startswith("treadle.")


@lru_cache(1024)
def _is_from_a_library(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names or "-packages" in file
