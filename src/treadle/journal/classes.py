"""Naming classes in stored data, and finding them again without importing what the data names."""

import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextvars import ContextVar
from functools import lru_cache
from itertools import islice, product
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from treadle.support.errors import InputError

T = TypeVar("T")

Was = str | Collection[str]
"""The name that something had before it was renamed, or several."""

MAX_VARIANTS = 64
"""How many combinations of former names are tried for one call."""

_named: WeakValueDictionary[str, type] = WeakValueDictionary()
_former: WeakKeyDictionary[type, tuple[str, ...]] = WeakKeyDictionary()
_trying: ContextVar[dict[type, str] | None] = ContextVar("treadle_names", default=None)


def names_in(was: Was | None) -> tuple[str, ...]:
    names = [was] if isinstance(was, str) else was or ()
    if not (isinstance(names, Collection) and all(isinstance(n, str) and n for n in names)):
        raise InputError(f'was is a former name or a list of them, such as "old", not {was!r:.80}.')
    return tuple(names)


def note_rename(cls: type, was: Was) -> None:
    if was:
        _former[cls] = tuple(name.rpartition(".")[2] for name in names_in(was))


def former_names(cls: type) -> tuple[str, ...]:
    return _former.get(cls, ())


def known_as(cls: type) -> str:
    """A class's name, or inside `under_former_names` one that it had."""
    trying = _trying.get()
    if trying is None or cls not in _former:
        return cls.__name__
    return trying.setdefault(cls, cls.__name__)


def under_former_names(describe: Callable[[], T]) -> Iterator[T]:
    """What `describe` would have given before the renames of the classes that it asks about."""

    def under(names: dict[type, str]) -> T:
        token = _trying.set(names)
        try:
            return describe()
        finally:
            _trying.reset(token)

    met: dict[type, str] = {}
    if _former:
        under(met)
    for names in islice(product(*([cls.__name__, *_former[cls]] for cls in met)), 1, MAX_VARIANTS):
        yield under(dict(zip(met, names, strict=True)))


def module_of(cls: type) -> str:
    """treadle's own classes are known by the package alone, so that they are free to move."""
    return "treadle" if cls.__module__.startswith("treadle.") else cls.__module__


@lru_cache(1024)
def name_of(cls: type) -> str:
    """`module:qualname`."""
    name = f"{module_of(cls)}:{cls.__qualname__}"
    _named[name] = cls
    return name


def find_class(name: str, preferred: Mapping[str, type]) -> type | None:
    """The loaded class that `name` stands for. `preferred` holds a workflow's own, by qualname."""
    module, _, qualname = name.partition(":")
    liked = preferred.get(qualname)
    if liked is not None and liked.__module__ == module:
        return liked
    heirs = _renamed_from(qualname, preferred) if _former and not liked else []
    found = (
        next((cls for cls in heirs if cls.__module__ == module), None)
        or _in_module(module, qualname)
        or next((cls for cls in heirs if cls.__qualname__ in preferred), None)
        or _named.get(name)
        or liked
        or _search(module, qualname)
        or next(iter(heirs), None)
    )
    if found is not None:
        _named[name] = found
    return found


def _renamed_from(qualname: str, preferred: Mapping[str, type]) -> list[type]:
    """The preferred ones first, and then the newest."""
    old = qualname.rpartition(".")[2]
    heirs = [cls for cls, names in reversed([*_former.items()]) if old in names]
    return sorted(heirs, key=lambda cls: preferred.get(cls.__qualname__) is not cls)


def _in_module(module: str, qualname: str) -> type | None:
    found: object = sys.modules.get(module)
    if module == "treadle":  # the fixed table of public names
        found = getattr(found, qualname, None)
    else:
        for part in qualname.split("."):
            found = getattr(found, "__dict__", {}).get(part)  # a module's __getattr__ could import
    return found if isinstance(found, type) else None


def _search(module: str, qualname: str) -> type | None:
    """Find a local or moved class: a script is `__main__` in one process, a module in the next."""
    namesakes = [cls for cls in _loaded() if cls.__qualname__ == qualname]
    for cls in reversed(namesakes):
        if cls.__module__ == module or cls.__module__.startswith(f"{module}."):
            return cls
    if module == "__main__":
        namesakes = [cls for cls in namesakes if _is_users(cls)]
    else:
        namesakes = [cls for cls in namesakes if cls.__module__ == "__main__"]
    return namesakes[0] if len(namesakes) == 1 else None


def _is_users(cls: type) -> bool:
    """Not from the standard library, an installed package or treadle."""
    file = getattr(sys.modules.get(cls.__module__), "__dict__", {}).get("__file__") or ""
    is_library = cls.__module__.partition(".")[0] in (*sys.stdlib_module_names, "treadle")
    return not is_library and "-packages" not in file


def _loaded() -> Iterator[type]:
    seen, unvisited = set(), [object]
    while unvisited:
        for cls in type.__subclasses__(unvisited.pop()):
            if id(cls) not in seen:
                seen.add(id(cls))
                unvisited.append(cls)
                yield cls
