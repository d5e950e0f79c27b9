"""A write as its difference from what was read, which is what lets parallel writes merge.

A change is `[verb, path, value]`. Values in the store are never changed where a reader can see it:
`patch` copies each container on a change's path, and shares the rest.
"""

from collections.abc import Callable
from itertools import compress
from operator import is_, is_not
from typing import Any

from treadle.journal.codec import hidden
from treadle.workflow.core.values import (
    ATOMS,
    MISSING,
    Lazy,
    copy,
    entries,
    is_frozen,
    part,
    same,
    set_part,
    shallow_copy,
)

PUT, DROP, GROW, CUT = "put", "drop", "grow", "cut"

Path = tuple[Any, ...]
Change = list[Any]
OnConflict = Callable[[Path], None]
"""Told of a part that both sides changed. If it returns, the writer's value stands."""


def overwrite(path: Path) -> None:
    pass


def put(path: Path, value: Any) -> Change:
    return [DROP, list(path), None] if value is MISSING else [PUT, list(path), copy(value)]


def diff(base: Any, mine: Any, path: Path = ()) -> list[Change]:
    """The changes that turn `base` into `mine`."""
    return merge(base, mine, base, path, overwrite)


def merge(base: Any, mine: Any, current: Any, path: Path, conflict: OnConflict) -> list[Change]:
    """The changes that do to `current` what turned `base` into `mine`."""
    if base is mine:
        return []
    if isinstance(mine, Lazy):
        mine = mine.held()
    kind = type(mine)
    if kind not in ATOMS and type(current) is kind:
        both_made_it = (base is MISSING or base is None) and kind in (dict, list, set)
        start = kind() if both_made_it else base
        if type(start) is kind:
            changes = _merge_parts(start, mine, current, path, conflict)
            if changes is not None:
                return changes
    if same(base, mine):
        return []
    if not same(base, current):
        conflict(path)
    return [put(path, mine)]


def _merge_parts(
    base: Any, mine: Any, current: Any, path: Path, conflict: OnConflict
) -> list[Change] | None:
    """None where the value has to be replaced whole."""
    if isinstance(mine, list):
        return _merge_list(base, mine, current, path)
    if isinstance(mine, set):
        if current is not base and not current.isdisjoint(mine - base):
            conflict(path)
        return None if base - mine else [[GROW, list(path), list(mine - base)]] * (mine != base)
    new = entries(mine)
    if new is None or is_frozen(mine) or not same(hidden(base), hidden(mine)):
        return None
    old, now = entries(base) or {}, entries(current) or {}
    keys = list(new)
    if keys[: len(old)] == list(old):  # as is usual, and then the entries need no Python loop
        touched = [*compress(keys, map(is_not, old.values(), new.values())), *keys[len(old) :]]
    else:
        kept = [key for key in old if key in new]
        if keys[: len(kept)] != kept and same(base, current):
            return None  # reordered
        touched = keys + [key for key in old if key not in new]
    changes = []
    for key in touched:
        was, item = old.get(key, MISSING), new.get(key, MISSING)
        changes += merge(was, item, now.get(key, MISSING), (*path, key), conflict)
    return changes


def _merge_list(
    base: list[Any], mine: list[Any], current: list[Any], path: Path
) -> list[Change] | None:
    size = len(base)
    edited = []
    if not all(map(is_, base, mine)):
        touched = compress(range(size), map(is_not, base, mine))
        edited = [n for n in touched if not same(base[n], mine[n])]
    grown = [[GROW, list(path), copy(mine[size:])]] if len(mine) > size else []
    if not edited and len(mine) >= size:
        return grown
    if same(base, current):
        if len(edited) > size // 2 + 1:
            return None
        grown = [[CUT, list(path), len(mine)]] if len(mine) < size else grown
    elif len(mine) != size or len(current) < size:
        return None
    elif not all(same(base[n], current[n]) for n in edited):
        return None  # items may have moved, so a position both changed can't be merged
    return [change for n in edited for change in diff(base[n], mine[n], (*path, n))] + grown


def patch(
    value: Any, changes: list[Change], skip: int = 0, owned: dict[int, Any] | None = None
) -> Any:
    """`value` with the changes made. `skip` is how many keys of each path lead to `value` itself.

    `owned` holds, by id, the containers that no reader has seen; those are changed in place.
    """
    owned = {} if owned is None else owned

    def mine(container: Any) -> Any:
        if id(container) not in owned:
            container = shallow_copy(container)
            owned[id(container)] = container
        return container

    for verb, path, item in changes:
        value = _apply(value, verb, path[skip:], item, mine)
    return value


def patch_in_place(value: Any, changes: list[Change]) -> Any:
    """Like `patch`, but keeps the identity of every container, for those who hold one."""
    for verb, path, item in changes:
        value = _apply(value, verb, path, item, lambda container: container)
    return value


def _apply(value: Any, verb: str, path: list[Any], item: Any, mine: Callable[[Any], Any]) -> Any:
    if path:
        value = mine({} if value is MISSING else value)
        set_part(value, path[0], _apply(part(value, path[0]), verb, path[1:], item, mine))
    elif verb == PUT:
        return item
    elif verb == DROP:
        return MISSING
    else:
        value = mine([] if value is MISSING else value)
        if verb == CUT:
            del value[item:]
        elif isinstance(value, set):
            value.update(item)
        else:
            value.extend(item)
    return value
