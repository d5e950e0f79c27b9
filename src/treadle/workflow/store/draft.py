"""A step's private copies of the store's values, and how changes to them become writes."""

from collections.abc import Callable, Iterable
from typing import Any

from treadle.support.errors import InputError, StateConflict
from treadle.workflow.core.diff import (
    DROP,
    GROW,
    PUT,
    Change,
    Path,
    diff,
    merge,
    overwrite,
    patch,
    patch_in_place,
    put,
)
from treadle.workflow.core.store_values import Writer
from treadle.workflow.core.values import (
    ATOMS,
    MISSING,
    at,
    copy,
    entries,
    is_frozen,
    is_immutable,
    same,
    weight,
)
from treadle.workflow.effects.frame import Frame, this_strand
from treadle.workflow.effects.reads import Sightings, Written
from treadle.workflow.store.paths import dotted, locate, set_on_live_object
from treadle.workflow.store.validation import validated, validated_keys

_FREE_COMPARISONS = 1_000_000
_PARTS_FOR_A_BARRIER = 100


class View:
    """One key: `base` as it was last read or written, and `mine` as the step has it now."""

    __slots__ = ("base", "clean", "is_private", "loans", "mine", "part", "pause", "seen", "weight")

    def __init__(self, base: Any) -> None:
        self.base = self.mine = base
        self.is_private = False
        """`mine` is copied only once the step is given a part of it that can be changed."""
        self.part: Path = ()
        """Until then, the path of the one part that was copied."""
        self.seen: dict[Path, tuple[Any, Any]] = {}
        """Each path that was read: the scalar found there, and the default given if none was."""
        self.loans: dict[str, Any] | None = None
        self.clean = self.pause = self.weight = 0

    def make_private(self, copy: Callable[[Any], Any] = copy) -> "View":
        if not self.is_private:
            lent = [[PUT, list(self.part), at(self.mine, self.part)]] if self.part else []
            self.mine, self.is_private = patch_in_place(copy(self.base), lent), True
            self.part = ()
        return self

    def private(self, inner: Path) -> Any:
        """The part at a path inside the value. Reading one part does not copy the others."""
        is_in_dicts = all(type(at(self.base, inner[:n])) is dict for n in range(len(inner)))
        if inner and is_in_dicts and not (self.is_private or self.part):
            self.part, self.mine = inner, patch(self.base, [put(inner, at(self.base, inner))])
        if not self.part or inner[: len(self.part)] != self.part:
            self.make_private()
        return at(self.mine, inner)

    def changes(self, key: str) -> list[Change]:
        return diff(at(self.base, self.part), at(self.mine, self.part), (key, *self.part))

    def was_read(self, path: Path) -> bool:
        seen = self.seen
        if any(path[:size] in seen for size in range(len(path), 0, -1)):
            return True
        return any(other[: len(path)] == path for other in seen)

    def is_paused(self, views: int) -> bool:
        """A step may pass a barrier for each item of a large value. Comparing that value at
        every one would be quadratic, so one that keeps being unchanged is compared less often."""
        if self.pause:
            self.pause -= 1
            return True
        self.clean += 1
        if self.clean == 8:
            self.weight = weight(self.base)
        if self.clean * self.weight * views > _FREE_COMPARISONS:
            self.pause = self.weight * views // _PARTS_FOR_A_BARRIER
        return False


def conflict_error(step: str, path: Path, other: str) -> StateConflict:
    return StateConflict(
        f"step '{step}' read \"{dotted(path)}\", then {other} changed it "
        f"before '{step}' wrote it.\n"
        f'Use `await ctx.store.update("{dotted(path)}", fn)` or '
        "`async with ctx.store.edit_state()` so that both changes are kept."
    )


class Views:
    """Every method is called with the ledger's lock held."""

    __slots__ = ("by_key", "frame", "listed")

    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.by_key: dict[str, View] = {}
        self.listed: list[str] | None = None
        """The keys that `get_state` gave."""

    def view(self, key: str, path: Path = ()) -> View:
        """Read a key, and bring the private copy of the part at `path` up to date in place."""
        frame, view = self.frame, self.by_key.get(key)
        if view is None:
            value = frame.read(key)
            view = self.by_key[key] = View(value)
            return view
        is_live = not frame.will_replay_read(key)
        if is_live and not same(view.base, frame.ledger.state.cells.peek(key)):
            self._flush([key], replayed=False)
        value = frame.read(key)
        if same(view.base, value):
            return view
        if not is_live:
            self._flush([key], replayed=True)
        inner: Path = ()
        sightings = self._sightings(key) if path else None
        if sightings and frame.replay:  # the writes between replayed reads are in no chain
            for _, changed, _ in diff(view.base, value, (key,)):
                writer = frame.ledger.state.cells.last_writer(tuple(changed))
                if not (writer and writer[0] == frame.job):
                    sightings.add(Written(tuple(changed)))
        if (view.is_private or view.part) and view.seen:
            inner = _shared_part(view.base, value, locate(value, path)[1:] if path else ())
            self._refresh(view.make_private(), value, inner, replayed=not is_live)
        else:  # a value that was set but never read is the caller's own object: leave it alone
            view.mine, view.is_private = value, False
        verb = DROP if at(value, inner) is MISSING else PUT
        view.base = patch(view.base, [[verb, list(inner), at(value, inner)]])
        if sightings:
            sightings.renew((key, *inner))
        return view

    def _refresh(self, view: View, value: Any, inner: Path, *, replayed: bool) -> None:
        """Only the part that is read: what the step took from the rest is still the old value."""
        if type(view.mine) in ATOMS:
            view.mine = copy(value)
            return
        others = [key for key, other in self.by_key.items() if other is not view]
        self._flush(others, replayed)
        changes = diff(at(view.mine, inner), at(value, inner), inner)
        for place, (_, path, _) in enumerate(changes):
            # An item that the step holds must not turn into the one that moved to its position.
            lists = (n for n in range(len(path)) if isinstance(at(value, path[:n]), list))
            if (depth := next(lists, None)) is not None:
                changes[place] = put(path[: depth + 1], at(value, path[: depth + 1]))
        view.mine = patch_in_place(view.mine, changes)
        for _, other, _ in self.changes(others):  # set from this one, and no longer the same
            other.mine, other.is_private, other.part = other.base, False, ()

    def get(self, path: Path, default: Any, *, is_atomic: bool = False) -> tuple[View, Any]:
        view = self.view(path[0], path)
        path = locate(view.mine, path)
        found = at(view.mine, path[1:])
        if has_parts := type(found) not in ATOMS:
            found = view.private(path[1:])
        if (attempt := self.frame.attempt) and not is_atomic:
            key, known = path[0], attempt.sightings
            if key not in known:
                trails = attempt.run.trails
                known[key] = Sightings(
                    attempt.job, trails.get(key) or trails.setdefault(key, Written())
                )
            known[key].renew(path)
            known[key].read(path, self._side_strand(), has_parts=has_parts)
        base = at(view.base, path[1:])
        if len(view.seen) > 1 or path not in view.seen:
            for deeper in (
                [p for p in view.seen if p[: len(path)] == path] if entries(found) else ()
            ):
                del view.seen[deeper]
        view.seen[path] = (base, copy(default) if found is MISSING else MISSING)
        return view, found

    def contains(self, path: Path) -> bool:
        """Asking again whether a value exists does not count as having read its new version."""
        view = self.by_key.get(path[0])
        if view is None or not view.was_read(path):
            return self.get(path, MISSING)[1] is not MISSING
        if view.mine is not view.base:
            self._flush(path[:1], self.frame.will_replay_read(path[0]))
        value = self.frame.read(path[0])
        return at(value, locate(value, path)[1:]) is not MISSING

    def _side_strand(self) -> object:
        """The running task or thread, unless it is the step's own."""
        attempt, strand = self.frame.attempt, this_strand()
        return None if attempt is None or strand is attempt.task else (self.frame.scope, strand)

    def _sightings(self, key: str) -> Sightings | None:
        return self.frame.attempt.sightings.get(key) if self.frame.attempt else None

    def _check_sightings(self, path: Path, value: Any, is_blind: bool, made: list[Change]) -> None:
        """Refuse a value that may come from a read which a merge would not check it against."""
        sightings, view = self._sightings(path[0]), self.by_key.get(path[0])
        if not sightings or self.frame.ledger.overwrites:
            return
        is_the_copy = view and not is_immutable(value) and value is at(view.mine, path[1:])
        for miss, by_sibling in sightings.against(path, self._side_strand()):
            if by_sibling:
                if not (is_the_copy and miss.is_addition):
                    raise conflict_error(self._step(), path, "another of its own tasks")
            elif is_blind or (
                not is_the_copy and (miss.is_hidden or (is_immutable(value) and not made))
            ):
                raise conflict_error(self._step(), path, self._other_writer(path) or "another step")

    def _note(self, changes: list[Change]) -> None:
        """Add writes that are about to be made to the chains that readers follow."""
        frame, ledger, strand = self.frame, self.frame.ledger, self._side_strand()
        if frame.job and strand is None and len(ledger.state.jobs) == 1:
            return
        for verb, path, value in changes:
            if last := ledger.trails.get(path[0]):
                old = at(ledger.state.cells.peek(path[0]), path[1:])
                if not (verb == PUT and same(old, value)):
                    is_addition = verb == GROW or (old is MISSING and len(path) > 1)
                    written = Written(tuple(path), frame.job, strand, is_addition)
                    last.next = ledger.trails[path[0]] = written

    def set_scalar(self, key: str, value: Any, mark: str) -> bool:
        """The commonest write, done directly; False if it needs a replay, a merge or a check."""
        frame, ledger, view = self.frame, self.frame.ledger, self.by_key.get(key)
        if frame.replay or frame.attempt is None or ledger.model or ledger.edits:
            return False
        if ledger.schemas and key in ledger.schemas:
            return False
        if view is not None:
            read = view.seen.get((key,), (view.base,))[0]
            is_changed = read is not ledger.state.cells.values.get(key, MISSING)
            if is_changed or type(read) not in ATOMS:
                return False
        sightings, strand = frame.attempt.sightings.get(key), self._side_strand()
        if sightings and sightings.against((key,), strand):
            return False
        changes = [[PUT, [key], value]]
        parcel = ledger.pack(changes, f'The value for "{key}"')
        frame.attempt.note_strand()
        frame.effects += 1
        self._note(changes)
        ledger.record("write", frame.job, frame.scope, mark, parcel.digest(), parcel)
        frame.limit_buffer()
        if sightings:
            sightings.replaced((key,), strand)
        if view is not None:
            view.base = view.mine = value
            view.seen = {(key,): (value, MISSING)} if view.seen else {}
        return True

    def set(self, values: dict[Path, Any], mark: str) -> None:
        """Write values, as one effect. MISSING removes a key."""
        cells = self.frame.ledger.state.cells
        intent: list[Change] = []
        merges = []
        for path, value in values.items():
            view = self.by_key.get(path[0])
            if len(path) > 1 and set_on_live_object(cells.peek(path[0]), path, value):
                continue
            path = locate(view.mine if view else cells.peek(path[0]), path, writing=True)
            base: Any = None
            changes, is_blind = [], view is None or not view.was_read(path)
            if view and not is_blind:
                base, default = view.seen.get(path, (None, MISSING))
                if path not in view.seen or type(base) not in ATOMS:
                    base = at(view.base, path[1:])
                changes = diff(base, value, path)
                is_blind = not changes and self._undoes_own_write(view, path, value)
                if base is MISSING and at(cells.peek(path[0]), path[1:]) is not MISSING:
                    base = default
            changes = [put(path, value)] if is_blind else changes
            intent += changes
            merges.append((path, is_blind, base, value, changes))
        self._write(mark, intent, merges)
        for path, _, _, value, changes in merges:
            self._adopt(path, value, changes)
            if _replaces(mark, changes) and (sightings := self._sightings(path[0])):
                sightings.replaced(path, self._side_strand())

    def append(self, path: Path, item: Any) -> None:
        cells = self.frame.ledger.state.cells
        path = locate(cells.peek(path[0]), path, writing=True)
        mark = f"append {dotted(path)}"
        target = at(cells.peek(path[0]), path[1:])
        if not (target is MISSING or isinstance(target, list) or self.frame.will_replay(mark)):
            raise InputError(f'"{dotted(path)}" holds a {type(target).__name__}, not a list.')
        view = self.by_key.get(path[0])  # its earlier changes in place go first
        if view and view.mine is not view.base and not view.is_paused(len(self.by_key)):
            self._flush(path[:1], self.frame.will_replay(mark))
        self._write(mark, [[GROW, list(path), [copy(item)]]], None)

    def _undoes_own_write(self, view: View, path: Path, value: Any) -> bool:
        """Setting a value back after an `append`, a block or a call changed it is no no-op."""
        if type(value) not in ATOMS and value is at(view.mine, path[1:]):
            return False
        writer = self.frame.ledger.state.cells.last_writer(path)
        if writer is None or not self._is_own(writer):
            return False
        return writer[1] != self.frame.scope or (writer[3] or "").startswith(("append", "close"))

    def _adopt(self, path: Path, value: Any, changes: list[Change]) -> None:
        """The caller's object becomes the private copy, so later changes to it count too."""
        view = self.by_key.get(path[0])
        if view is None:
            if len(path) > 1 or type(value) in ATOMS:
                return
            view = self.by_key[path[0]] = View(MISSING)
        if type(value) in ATOMS or type(at(view.base, path[1:])) is not type(value):
            changes = changes if changes and len(changes[0][1]) == len(path) else [put(path, value)]
        if view.part or (type(value) not in ATOMS and len(path) > 1):
            view.make_private()
        view.base = patch(view.base, changes, 1)
        if len(path) == 1:
            view.mine, view.is_private = value, True
        elif view.is_private:
            verb = DROP if value is MISSING else PUT
            view.mine = patch_in_place(view.mine, [[verb, list(path[1:]), value]])
        else:
            view.mine = view.base
        for other in [p for p in view.seen if p[: len(path)] == path]:
            view.seen[other] = (at(view.base, other[1:]), MISSING)

    def changes(self, keys: Iterable[str]) -> list[tuple[str, View, list[Change]]]:
        views = ((key, self.by_key[key]) for key in keys)
        found = ((key, view, view.changes(key)) for key, view in views)
        return [change for change in found if change[2]]

    def is_changed(self) -> bool:
        return bool(self.changes(self.by_key))

    def flush(self, *, replayed: bool, final: bool = False, mark: str | None = None) -> None:
        """Write the changes that were made in place."""
        keys = [
            key
            for key, view in self.by_key.items()
            if view.mine is not view.base and (final or not view.is_paused(len(self.by_key)))
        ]
        if keys or mark:
            self._flush(keys, replayed, mark)

    def _flush(self, keys: Iterable[str], replayed: bool, mark: str | None = None) -> None:
        changed = self.changes(keys)
        if mark or (changed and not replayed):
            intent = [change for _, _, changes in changed for change in changes]
            merges = [((key,), False, view.base, view.mine, made) for key, view, made in changed]
            self._write(mark, intent, merges)
        for _, view, changes in changed:
            view.base, view.clean = patch(view.base, changes, 1), 0
            for path, (_, default) in view.seen.items():
                if any(
                    tuple(change[1][: len(path)]) == path[: len(change[1])] for change in changes
                ):
                    view.seen[path] = (at(view.base, path[1:]), default)

    def _write(self, mark: str | None, intent: list[Change], merges: list[Any] | None) -> None:
        """`intent` is the change from what was read: what a replay would ask for again. What is
        recorded is its merge with the store as it is now."""
        frame, ledger = self.frame, self.frame.ledger
        asked = ledger.pack(intent, _describe(intent), True) if ledger.buffer is not None else None
        digest = asked.digest() if asked else None

        def perform() -> None:
            changes = intent if merges is None else self._merged(merges, mark)
            if ledger.model is not None:
                changes = validated(ledger.model, ledger.state.cells, changes)
            elif ledger.schemas:
                changes = validated_keys(ledger.schemas, ledger.state.cells, changes)
            if ledger.edits and ledger.edits.holder is not None and not ledger.edits.is_mine():
                ledger.edits.holder.refuse_overlap(changes, self._step())
            is_as_asked = asked and len(changes) == len(intent) and all(map(same, changes, intent))
            parcel = asked if is_as_asked else ledger.pack(changes, _describe(changes))
            self._note(changes)
            ledger.record("write", frame.job, frame.scope, mark, digest, parcel)
            for _, path, _ in changes if mark and mark.startswith(("update", "close")) else ():
                if sightings := self._sightings(path[0]):  # this step is now the last writer
                    sightings.renew(tuple(path))

        try:
            if mark is None:
                perform()
            else:
                frame.effect(mark, digest, perform)
        except (StateConflict, ValueError):
            # The step may catch this, read again and retry.
            keys = [change[1][0] for change in intent] or [each[0][0] for each in merges or ()]
            for key in keys:
                self.by_key.pop(key, None)
                if sightings := self._sightings(key):
                    sightings.refused(self._side_strand())
            raise

    def _merged(self, merges: list[Any], mark: str | None) -> list[Change]:
        cells = self.frame.ledger.state.cells
        changes: list[Change] = []
        for path, is_blind, base, value, asked in merges:
            now = at(cells.peek(path[0]), path[1:])
            if mark and _replaces(mark, asked):
                self._check_sightings(path, value, is_blind, asked)
                if is_immutable(value) and not (
                    asked or same(now, value)
                ):  # set back as it was read
                    if not self.frame.ledger.overwrites:
                        self._conflict(path)
                    is_blind, asked = True, [put(path, value)]
            if is_blind:
                is_whole = type(now) is not type(value) or type(value) in ATOMS
                changes += asked if is_whole else diff(now, value, path)
            elif now is base and base is not MISSING:
                changes += asked
            else:
                conflict = overwrite if self.frame.ledger.overwrites else self._conflict
                changes += merge(base, value, now, path, conflict)
        return changes

    def _is_own(self, writer: Writer) -> bool:
        """Made by this step, and not by a call that runs beside this one."""
        job, scope = writer[:2]
        mine = self.frame.scope
        return job == self.frame.job and scope[: len(mine)] == mine[: len(scope)]

    def _step(self) -> str:
        return self.frame.attempt.state.step if self.frame.attempt else "outside the run"

    def _other_writer(self, path: Path) -> str | None:
        writer = self.frame.ledger.state.cells.last_writer(path)
        if writer is None:
            return "another step"
        if self._is_own(writer):
            return None
        return f"step '{writer[2]}'" if writer[2] else "code outside the steps"

    def _conflict(self, path: Path) -> None:
        if other := self._other_writer(path):
            raise conflict_error(self._step(), path, other)


def _replaces(mark: str, changes: list[Change]) -> bool:
    """Whether a write puts the step's own value in a place, and not atomically."""
    return mark.startswith("set ") or (mark == "set_state" and bool(changes))


def _shared_part(base: Any, value: Any, inner: Path) -> Path:
    """As much of a path as leads through named parts of both. A list's items may have moved."""
    for size in range(len(inner)):
        old, new = at(base, inner[:size]), at(value, inner[:size])
        if type(old) is not type(new) or entries(old) is None or is_frozen(old):
            return inner[:size]
    return inner


def _describe(changes: list[Change]) -> str:
    keys = dict.fromkeys(f'"{dotted(change[1])}"' for change in changes[:5])
    return f"The value for {' or '.join(keys)}"
