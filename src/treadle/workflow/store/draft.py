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
from treadle.workflow.core.records import StoreWritten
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
from treadle.workflow.effects.frame import Frame, this_task
from treadle.workflow.effects.reads import ReadHistory, Written, overlap
from treadle.workflow.store.paths import dotted, locate, set_on_live_object
from treadle.workflow.store.shared import SharedStore
from treadle.workflow.store.validation import validated, validated_keys

_FREE_COMPARISONS = 1_000_000
_PARTS_FOR_A_BARRIER = 100


class Draft:
    """One key: `base` as it was last read or written, and `mine` as the step has it now."""

    __slots__ = (
        "base",
        "clean",
        "is_private",
        "mine",
        "part",
        "pause",
        "proxies",
        "seen",
        "weight",
    )

    def __init__(self, base: Any) -> None:
        self.base = self.mine = base
        self.is_private = False
        """`mine` is copied only once the step is given a part of it that can be changed."""
        self.part: Path = ()
        """Until then, the path of the one part that was copied."""
        self.seen: dict[Path, tuple[Any, Any]] = {}
        """Each path that was read: the scalar found there, and the default given if none was."""
        self.proxies: dict[str, Any] | None = None
        self.clean = self.pause = self.weight = 0

    def make_private(self, copy: Callable[[Any], Any] = copy) -> "Draft":
        if not self.is_private:
            copied = [[PUT, list(self.part), at(self.mine, self.part)]] if self.part else []
            self.mine, self.is_private = patch_in_place(copy(self.base), copied), True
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

    def is_paused(self, drafts: int) -> bool:
        """A step may pass a barrier for each item of a large value. Comparing that value at
        every one would be quadratic, so one that keeps being unchanged is compared less often."""
        if self.pause:
            self.pause -= 1
            return True
        self.clean += 1
        if self.clean == 8:
            self.weight = weight(self.base)
        if self.clean * self.weight * drafts > _FREE_COMPARISONS:
            self.pause = self.weight * drafts // _PARTS_FOR_A_BARRIER
        return False


def conflict_error(step: str, path: Path, other: str) -> StateConflict:
    return StateConflict(
        f"step '{step}' read \"{dotted(path)}\", then {other} changed it "
        f"before '{step}' wrote it.\n"
        f'Use `await ctx.store.update("{dotted(path)}", fn)` or '
        "`async with ctx.store.edit_state()` so that both changes are kept."
    )


class Drafts:
    """One frame's drafts, by key. Every sync method is called with the ledger's lock held."""

    __slots__ = ("by_key", "frame", "listed", "shared")

    def __init__(self, frame: Frame, shared: SharedStore) -> None:
        self.frame, self.shared = frame, shared
        self.by_key: dict[str, Draft] = {}
        self.listed: list[str] | None = None
        """The keys that `get_state` gave."""

    def draft(self, key: str, path: Path = ()) -> Draft:
        """Read a key, and bring the private copy of the part at `path` up to date in place."""
        frame, draft = self.frame, self.by_key.get(key)
        if draft is None:
            value = frame.read(key)
            draft = self.by_key[key] = Draft(value)
            return draft
        is_live = not frame.will_replay_read(key)
        if is_live and not same(draft.base, frame.ledger.state.store.peek(key)):
            self._flush([key], replayed=False)
        value = frame.read(key)
        if same(draft.base, value):
            return draft
        if not is_live:
            self._flush([key], replayed=True)
        inner: Path = ()
        reads = self._reads(key) if path else None
        if reads and frame.replay:  # the writes between replayed reads are in no chain
            for _, changed, _ in diff(draft.base, value, (key,)):
                writer = frame.ledger.state.store.last_writer(tuple(changed))
                if not (writer and writer.job == frame.job_id):
                    reads.add(Written(tuple(changed)))
        if (draft.is_private or draft.part) and draft.seen:
            inner = _shared_part(draft.base, value, locate(value, path)[1:] if path else ())
            self._refresh(draft.make_private(), value, inner, replayed=not is_live)
        else:  # a value that was set but never read is the caller's own object: leave it alone
            draft.mine, draft.is_private = value, False
        verb = DROP if at(value, inner) is MISSING else PUT
        draft.base = patch(draft.base, [[verb, list(inner), at(value, inner)]])
        if reads:
            reads.renew((key, *inner))
        return draft

    def _refresh(self, draft: Draft, value: Any, inner: Path, *, replayed: bool) -> None:
        """Only the part that is read: what the step took from the rest is still the old value."""
        if type(draft.mine) in ATOMS:
            draft.mine = copy(value)
            return
        others = [key for key, other in self.by_key.items() if other is not draft]
        self._flush(others, replayed)
        changes = diff(at(draft.mine, inner), at(value, inner), inner)
        for place, (_, path, _) in enumerate(changes):
            # An item that the step holds must not turn into the one that moved to its position.
            lists = (n for n in range(len(path)) if isinstance(at(value, path[:n]), list))
            if (depth := next(lists, None)) is not None:
                changes[place] = put(path[: depth + 1], at(value, path[: depth + 1]))
        draft.mine = patch_in_place(draft.mine, changes)
        for _, other, _ in self.changes(others):  # set from this one, and no longer the same
            other.mine, other.is_private, other.part = other.base, False, ()

    def get(self, path: Path, default: Any, *, is_atomic: bool = False) -> tuple[Draft, Any]:
        draft = self.draft(path[0], path)
        path = locate(draft.mine, path)
        found = at(draft.mine, path[1:])
        if has_parts := type(found) not in ATOMS:
            found = draft.private(path[1:])
        if (attempt := self.frame.attempt) and not is_atomic:
            key, known = path[0], attempt.reads
            if key not in known:
                last_writes = self.shared.last_writes
                known[key] = ReadHistory(
                    attempt.job_id, last_writes.get(key) or last_writes.setdefault(key, Written())
                )
            known[key].renew(path)
            known[key].read(path, self._side_task(), has_parts=has_parts)
        base = at(draft.base, path[1:])
        if len(draft.seen) > 1 or path not in draft.seen:
            for deeper in (
                [p for p in draft.seen if p[: len(path)] == path] if entries(found) else ()
            ):
                del draft.seen[deeper]
        draft.seen[path] = (base, copy(default) if found is MISSING else MISSING)
        return draft, found

    def contains(self, path: Path) -> bool:
        """Asking again whether a value exists does not count as having read its new version."""
        draft = self.by_key.get(path[0])
        if draft is None or not draft.was_read(path):
            return self.get(path, MISSING)[1] is not MISSING
        if draft.mine is not draft.base:
            self._flush(path[:1], self.frame.will_replay_read(path[0]))
        value = self.frame.read(path[0])
        return at(value, locate(value, path)[1:]) is not MISSING

    def _side_task(self) -> object:
        """The running task or thread, unless it is the step's own."""
        attempt, task = self.frame.attempt, this_task()
        return None if attempt is None or task is attempt.task else (self.frame.scope, task)

    def _reads(self, key: str) -> ReadHistory | None:
        return self.frame.attempt.reads.get(key) if self.frame.attempt else None

    def _check_reads(self, path: Path, value: Any, is_blind: bool, made: list[Change]) -> None:
        """Refuse a value that may come from a read which a merge would not check it against."""
        reads, draft = self._reads(path[0]), self.by_key.get(path[0])
        if not reads or self.shared.overwrites:
            return
        is_the_copy = draft and not is_immutable(value) and value is at(draft.mine, path[1:])
        for miss, by_sibling in reads.against(path, self._side_task()):
            if by_sibling:
                if not (is_the_copy and miss.is_addition):
                    raise conflict_error(self._step(), path, "another of its own tasks")
            elif is_blind or (
                not is_the_copy and (miss.is_hidden or (is_immutable(value) and not made))
            ):
                raise conflict_error(self._step(), path, self._other_writer(path) or "another step")

    def _note(self, changes: list[Change]) -> None:
        """Add writes that are about to be made to the chains that readers follow."""
        frame, ledger, task = self.frame, self.frame.ledger, self._side_task()
        if frame.job_id and task is None and len(ledger.state.jobs) == 1:
            return
        for verb, path, value in changes:
            if last := self.shared.last_writes.get(path[0]):
                old = at(ledger.state.store.peek(path[0]), path[1:])
                if not (verb == PUT and same(old, value)):
                    is_addition = verb == GROW or (old is MISSING and len(path) > 1)
                    written = Written(tuple(path), frame.job_id, task, is_addition)
                    last.next = self.shared.last_writes[path[0]] = written

    def set_scalar(self, key: str, value: Any, mark: str) -> bool:
        """The commonest write, done directly; False if it needs a replay, a merge or a check."""
        frame, ledger, draft = self.frame, self.frame.ledger, self.by_key.get(key)
        if frame.replay or frame.attempt is None or self.shared.model or self.shared.edit_lock:
            return False
        if self.shared.schemas and key in self.shared.schemas:
            return False
        if draft is not None:
            read = draft.seen.get((key,), (draft.base,))[0]
            is_changed = read is not ledger.state.store.values.get(key, MISSING)
            if is_changed or type(read) not in ATOMS:
                return False
        reads, task = frame.attempt.reads.get(key), self._side_task()
        if reads and reads.against((key,), task):
            return False
        changes = [[PUT, [key], value]]
        packed = ledger.pack(changes, f'The value for "{key}"')
        frame.attempt.note_task()
        frame.effects += 1
        self._note(changes)
        ledger.record(StoreWritten(frame.job_id, frame.scope, mark, packed.digest(), packed))
        frame.limit_buffer()
        if reads:
            reads.replaced((key,), task)
        if draft is not None:
            draft.base = draft.mine = value
            draft.seen = {(key,): (value, MISSING)} if draft.seen else {}
        return True

    def set(self, values: dict[Path, Any], mark: str) -> None:
        """Write values, as one effect. MISSING removes a key."""
        store = self.frame.ledger.state.store
        intent: list[Change] = []
        merges = []
        for path, value in values.items():
            draft = self.by_key.get(path[0])
            if len(path) > 1 and set_on_live_object(store.peek(path[0]), path, value):
                continue
            path = locate(draft.mine if draft else store.peek(path[0]), path, writing=True)
            base: Any = None
            changes, is_blind = [], draft is None or not draft.was_read(path)
            if draft and not is_blind:
                base, default = draft.seen.get(path, (None, MISSING))
                if path not in draft.seen or type(base) not in ATOMS:
                    base = at(draft.base, path[1:])
                changes = diff(base, value, path)
                is_blind = not changes and self._undoes_own_write(draft, path, value)
                if base is MISSING and at(store.peek(path[0]), path[1:]) is not MISSING:
                    base = default
            changes = [put(path, value)] if is_blind else changes
            intent += changes
            merges.append((path, is_blind, base, value, changes))
        self._write(mark, intent, merges)
        for path, _, _, value, changes in merges:
            self._adopt(path, value, changes)
            if _replaces(mark, changes) and (reads := self._reads(path[0])):
                reads.replaced(path, self._side_task())

    def append(self, path: Path, item: Any) -> None:
        store = self.frame.ledger.state.store
        path = locate(store.peek(path[0]), path, writing=True)
        mark = f"append {dotted(path)}"
        target = at(store.peek(path[0]), path[1:])
        if not (target is MISSING or isinstance(target, list) or self.frame.will_replay(mark)):
            raise InputError(f'"{dotted(path)}" holds a {type(target).__name__}, not a list.')
        draft = self.by_key.get(path[0])  # its earlier changes in place go first
        if draft and draft.mine is not draft.base and not draft.is_paused(len(self.by_key)):
            self._flush(path[:1], self.frame.will_replay(mark))
        self._write(mark, [[GROW, list(path), [copy(item)]]], None)

    def _undoes_own_write(self, draft: Draft, path: Path, value: Any) -> bool:
        """Setting a value back after an `append`, a block or a call changed it is no no-op."""
        if type(value) not in ATOMS and value is at(draft.mine, path[1:]):
            return False
        writer = self.frame.ledger.state.store.last_writer(path)
        if writer is None or not self._is_own(writer):
            return False
        return writer.scope != self.frame.scope or (writer.mark or "").startswith(
            ("append", "close")
        )

    def _adopt(self, path: Path, value: Any, changes: list[Change]) -> None:
        """The caller's object becomes the private copy, so later changes to it count too."""
        draft = self.by_key.get(path[0])
        if draft is None:
            if len(path) > 1 or type(value) in ATOMS:
                return
            draft = self.by_key[path[0]] = Draft(MISSING)
        if type(value) in ATOMS or type(at(draft.base, path[1:])) is not type(value):
            changes = changes if changes and len(changes[0][1]) == len(path) else [put(path, value)]
        if draft.part or (type(value) not in ATOMS and len(path) > 1):
            draft.make_private()
        draft.base = patch(draft.base, changes, 1)
        if len(path) == 1:
            draft.mine, draft.is_private = value, True
        elif draft.is_private:
            verb = DROP if value is MISSING else PUT
            draft.mine = patch_in_place(draft.mine, [[verb, list(path[1:]), value]])
        else:
            draft.mine = draft.base
        for other in [p for p in draft.seen if p[: len(path)] == path]:
            draft.seen[other] = (at(draft.base, other[1:]), MISSING)

    def changes(self, keys: Iterable[str]) -> list[tuple[str, Draft, list[Change]]]:
        drafts = ((key, self.by_key[key]) for key in keys)
        found = ((key, draft, draft.changes(key)) for key, draft in drafts)
        return [change for change in found if change[2]]

    async def wait_to_write(self) -> None:
        """Changes made in place queue behind an open block, as any write does."""
        lock = self.shared.edit_lock
        if lock and lock.blocks(self.frame) and self.changes(self.by_key):
            await lock.when_free(self.frame, bool)

    def flush(self, *, replayed: bool, final: bool = False, mark: str | None = None) -> None:
        """Write the changes that were made in place."""
        keys = [
            key
            for key, draft in self.by_key.items()
            if draft.mine is not draft.base and (final or not draft.is_paused(len(self.by_key)))
        ]
        if keys or mark:
            self._flush(keys, replayed, mark)

    def _flush(self, keys: Iterable[str], replayed: bool, mark: str | None = None) -> None:
        changed = self.changes(keys)
        if mark or (changed and not replayed):
            intent = [change for _, _, changes in changed for change in changes]
            merges = [((key,), False, draft.base, draft.mine, made) for key, draft, made in changed]
            self._write(mark, intent, merges)
        for _, draft, changes in changed:
            draft.base, draft.clean = patch(draft.base, changes, 1), 0
            for path, (_, default) in draft.seen.items():
                if any(overlap(tuple(changed), path) for _, changed, _ in changes):
                    draft.seen[path] = (at(draft.base, path[1:]), default)

    def _write(self, mark: str | None, intent: list[Change], merges: list[Any] | None) -> None:
        """`intent` is the change from what was read: what a replay would ask for again. What is
        recorded is its merge with the store as it is now."""
        frame, ledger = self.frame, self.frame.ledger
        asked = ledger.pack(intent, _describe(intent), True) if ledger.buffer is not None else None
        digest = asked.digest() if asked else None

        def perform() -> None:
            changes = intent if merges is None else self._merged(merges, mark)
            if self.shared.model is not None:
                changes = validated(self.shared.model, ledger.state.store, changes)
            elif self.shared.schemas:
                changes = validated_keys(self.shared.schemas, ledger.state.store, changes)
            if (
                self.shared.edit_lock
                and self.shared.edit_lock.holder is not None
                and not self.shared.edit_lock.is_mine()
            ):
                self.shared.edit_lock.holder.refuse_overlap(changes, self._step())
            is_as_asked = asked and len(changes) == len(intent) and all(map(same, changes, intent))
            packed = asked if asked and is_as_asked else ledger.pack(changes, _describe(changes))
            self._note(changes)
            ledger.record(StoreWritten(frame.job_id, frame.scope, mark, digest, packed))
            for _, path, _ in changes if mark and mark.startswith(("update", "close")) else ():
                if reads := self._reads(path[0]):  # this step is now the last writer
                    reads.renew(tuple(path))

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
                if reads := self._reads(key):
                    reads.refused(self._side_task())
            raise

    def _merged(self, merges: list[Any], mark: str | None) -> list[Change]:
        store = self.frame.ledger.state.store
        changes: list[Change] = []
        for path, is_blind, base, value, asked in merges:
            now = at(store.peek(path[0]), path[1:])
            if mark and _replaces(mark, asked):
                self._check_reads(path, value, is_blind, asked)
                if is_immutable(value) and not (
                    asked or same(now, value)
                ):  # set back as it was read
                    if not self.shared.overwrites:
                        self._conflict(path)
                    is_blind, asked = True, [put(path, value)]
            if is_blind:
                is_whole = type(now) is not type(value) or type(value) in ATOMS
                changes += asked if is_whole else diff(now, value, path)
            elif now is base and base is not MISSING:
                changes += asked
            else:
                conflict = overwrite if self.shared.overwrites else self._conflict
                changes += merge(base, value, now, path, conflict)
        return changes

    def _is_own(self, writer: Writer) -> bool:
        """Made by this step, and not by a call that runs beside this one."""
        job, scope = writer.job, writer.scope
        mine = self.frame.scope
        return job == self.frame.job_id and scope[: len(mine)] == mine[: len(scope)]

    def _step(self) -> str:
        return self.frame.attempt.job.step if self.frame.attempt else "outside the run"

    def _other_writer(self, path: Path) -> str | None:
        writer = self.frame.ledger.state.store.last_writer(path)
        if writer is None:
            return "another step"
        if self._is_own(writer):
            return None
        return f"step '{writer.step}'" if writer.step else "code outside the steps"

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
