"""`ctx.store`: the state that a run's steps share, which never loses an update."""

import inspect
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractAsyncContextManager
from types import TracebackType
from typing import Any, Generic, TypeVar

from pydantic import BaseModel

from treadle.support.errors import ContextStateError, InputError, StateConflict, did_you_mean
from treadle.workflow.core.diff import Change
from treadle.workflow.core.records import EditClosed, EditOpened
from treadle.workflow.core.store_values import KEYS, OWN
from treadle.workflow.core.values import ATOMS, MISSING, copy, entries
from treadle.workflow.effects.frame import Attempt, Frame, ended_frame, frame_in, refuse_if_cut_off
from treadle.workflow.effects.reads import overlap
from treadle.workflow.store.draft import Draft, Drafts
from treadle.workflow.store.edit_lock import EditLock, editing
from treadle.workflow.store.lazy import lazy_copy
from treadle.workflow.store.paths import dotted, parse
from treadle.workflow.store.shared import SharedStore
from treadle.workflow.store.unawaited import Unawaited, plain, proxy_of
from treadle.workflow.store.validation import DictState

S = TypeVar("S")
T = TypeVar("T")


class MissingKeyError(InputError, KeyError):
    __str__ = Exception.__str__


class Store(Generic[S]):
    """The state that a run's steps share, as `ctx.store`.

    A path is a key, or keys joined by dots to reach inside a value: `"user.name"`. Without `await`,
    use `store[path]`, `store[path] = value`, `del store[path]` and `path in store`.

    A step that writes a value which another step changed since it read it gets `StateConflict`,
    unless the two changes touch different entries, or both add to a list.
    """

    __slots__ = ("_attempt", "_ledger", "_prefix", "_shared")

    def __init__(self, shared: SharedStore, attempt: Attempt | None, prefix: str = "") -> None:
        self._shared, self._ledger = shared, shared.ledger
        self._attempt, self._prefix = attempt, prefix

    def _drafts(self, *, reading: bool = False) -> Drafts:
        """Outside a step, writes are blind; reads are kept so that changes in place count."""
        shared, frame = self._shared, frame_in(self._ledger, self._attempt)
        if frame.attempt is None and (ended := ended_frame(self._ledger, self._attempt)):
            if (refusal := ended.refusal()) and not reading:
                raise refusal
            if ended.is_stopped() and not refusal:  # what it read still guards what it writes
                if not isinstance(ended.drafts, Drafts):
                    ended.drafts = Drafts(frame, shared)
                ended.drafts.frame = frame
                return ended.drafts
        if frame.attempt is None and self._attempt is None:
            if reading:
                if not isinstance(shared.outside, Drafts):
                    shared.outside = Drafts(frame, shared)
                return shared.outside
            shared.flush_outside()
        if not isinstance(frame.drafts, Drafts):
            frame.drafts = Drafts(frame, shared)
        return frame.drafts

    def _get(self, path: str, default: Any, updating: Drafts | None = None) -> tuple[Draft, Any]:
        drafts, where = updating or self._drafts(reading=True), parse(path, self._prefix)
        draft, found = drafts.get(where, default, is_atomic=updating is not None)
        if found is MISSING and default is MISSING:
            hint = did_you_mean(path, self._ledger.state.store.peek(KEYS))
            raise MissingKeyError(
                f"The store has nothing at {path!r}.{hint} Set it first, or give a default."
            )
        return draft, default if found is MISSING else found

    async def _write(self, work: Callable[[], T]) -> T:
        ledger = self._ledger
        with ledger.lock:
            if self._shared.edit_lock is None:
                return work()
        return await self._shared.edit_lock.when_free(frame_in(ledger, self._attempt), work)

    def get(self, path: str, default: Any = MISSING) -> Any:
        """Await this for the value at `path`; a dict or a list also works without `await`.

        A container, dataclass or model comes as this step's private copy. Changes made to it in
        place are written when the step next sends, waits, calls or ends.
        """
        with self._ledger.lock:
            draft, value = self._get(path, default)
            if type(value) is not dict and type(value) is not list:
                return Unawaited(path, value)
            proxies = draft.proxies = draft.proxies or {}
            proxies[path] = proxy_of(value, proxies.get(path))
            return proxies[path]

    async def set(self, path: str, value: Any) -> None:
        """Store `value` at `path`, making the dicts that lead to it."""
        with self._ledger.lock:
            if self._shared.edit_lock is None:
                return self.__setitem__(path, value)
        await self._write(lambda: self.__setitem__(path, value))

    async def update(self, path: str, fn: Callable[[Any], Any], default: Any = MISSING) -> Any:
        """Replace the value at `path` by `fn(value)`, atomically, and give the new value."""

        def work() -> Any:
            drafts, where = self._drafts(), parse(path, self._prefix)
            seen = dict(drafts.by_key[where[0]].seen) if where[0] in drafts.by_key else {}
            value = plain(fn(copy(self._get(path, default, drafts)[1])))
            if inspect.iscoroutine(value):
                value.close()
                raise InputError("update takes a sync function. To await, use edit_state.")
            drafts.set({where: value}, f"update {dotted(where)}")
            if not seen:  # a later `set` is still a blind write
                drafts.by_key.pop(where[0], None)
            return value

        return await self._write(work)

    async def append(self, path: str, item: Any) -> None:
        """Add `item` to the list at `path`, or start one, atomically and in constant time."""
        await self._write(lambda: self._drafts().append(parse(path, self._prefix), plain(item)))

    def __getitem__(self, path: str) -> Any:
        with self._ledger.lock:
            return self._get(path, MISSING)[1]

    def __setitem__(self, path: str, value: Any) -> None:
        where, mark = parse(path, self._prefix), f"set {path}"
        with self._ledger.lock:
            drafts = self._drafts()
            is_scalar = len(where) == 1 and type(value) in ATOMS and value is not MISSING
            if not (is_scalar and drafts.set_scalar(where[0], value, mark)):
                drafts.set({where: plain(value)}, mark)

    def __delitem__(self, path: str) -> None:
        with self._ledger.lock:
            self._get(path, MISSING)
            self[path] = MISSING

    def __contains__(self, path: str) -> bool:
        with self._ledger.lock:
            return self._drafts().contains(parse(path, self._prefix))

    def __iter__(self) -> Iterator[str]:
        with self._ledger.lock:
            keys: list[str] = frame_in(self._ledger, self._attempt).read(KEYS)
        return iter(keys)

    async def get_state(self) -> S:
        """All of the state: the `Context`'s model, or a `DictState`. Write it with `set_state`."""
        with self._ledger.lock:
            drafts = self._drafts()
            drafts.listed = keys = drafts.frame.read(KEYS)
            values = {key: drafts.get((key,), MISSING)[1] for key in keys}
        model = self._shared.model
        state: Any = model.model_construct(**values) if model else DictState(**values)
        return state  # type: ignore[no-any-return]

    async def set_state(self, state: S) -> None:
        """Replace the state. An instance of the model's base sets only that base's fields."""
        model = self._shared.model
        values = state.to_dict() if isinstance(state, DictState) else entries(state)
        is_related = model and (isinstance(state, model) or issubclass(model, type(state)))
        if values is None or (model and not is_related):
            raise InputError(
                f"set_state takes a {model.__name__ if model else 'DictState'}, or an instance "
                f"of one of its bases, not a {type(state).__name__}."
            )
        await self._write(lambda: self._replace(dict(values), keep_others=model is not None))

    async def clear(self) -> None:
        """Remove every key or, with a model, go back to its defaults."""
        model = self._shared.model
        values = model.model_construct().__dict__ if model else {}
        await self._write(lambda: self._replace(values, keep_others=False, blind=True))

    def _replace(self, values: dict[str, Any], *, keep_others: bool, blind: bool = False) -> None:
        drafts = self._drafts()
        if blind:
            drafts.by_key = {key: draft for key, draft in drafts.by_key.items() if key[:1] == OWN}
        # After `get_state`, a key that another step has since added is not this step's to remove.
        known = None if blind else drafts.listed
        gone = () if keep_others else drafts.frame.read(KEYS) if known is None else known
        values = dict.fromkeys(gone, MISSING) | values
        for key in values if known is not None else ():  # `get_state` saw that these were absent
            if key not in drafts.by_key:
                draft = drafts.by_key[key] = Draft(MISSING)
                draft.seen[(key,)] = (MISSING, MISSING)
        drafts.set({(_checked(key),): plain(value) for key, value in values.items()}, "set_state")

    def edit_state(self) -> AbstractAsyncContextManager[S]:
        """`async with ctx.store.edit_state() as state:` changes the state with no other writer.

        The changes are one write, made when the block ends, and undone if it raises.
        """
        return Edit(self._shared, self._attempt)


def move(store: Store[Any], shared: SharedStore) -> None:
    """Have a store that was made before a run, and that the user may hold, follow that run."""
    store._shared, store._ledger = shared, shared.ledger


def peek(store: Store[Any], key: str, default: Any) -> Any:
    """The value itself, not a private copy, which must therefore not be changed."""
    with store._ledger.lock:
        value = frame_in(store._ledger, store._attempt).read(store._prefix + key)
    return default if value is MISSING else value


def _checked(key: str) -> str:
    if not isinstance(key, str) or key[:1] in (KEYS, OWN):
        raise InputError(f"A key of the state is a string that starts with no dot, not {key!r}.")
    return key


class Edit(MutableMapping[str, Any]):
    """An `edit_state` block, and the untyped state in it, whose keys are read when used."""

    _drafts: Drafts
    _state: BaseModel | None = None

    def __init__(self, shared: SharedStore, attempt: Attempt | None) -> None:
        self._shared, self._ledger, self._attempt = shared, shared.ledger, attempt

    async def __aenter__(self) -> Any:
        ledger = self._ledger
        with ledger.lock:
            lock = self._shared.edit_lock = self._shared.edit_lock or EditLock()
        if lock.is_mine():
            raise ContextStateError("edit_state blocks can't nest. Use the outer block's state.")
        return await lock.when_free(frame_in(ledger, self._attempt), lambda: self._open(lock))

    def _open(self, lock: EditLock) -> Any:
        ledger, mark = self._ledger, "open edit_state"
        refuse_if_cut_off(ledger, self._attempt)  # only now, as its step may have ended meanwhile
        frame = frame_in(ledger, self._attempt)
        if frame.job_id:
            frame.barrier(replayed=frame.will_replay(mark))
            frame.effect(mark, None, lambda: ledger.record(EditOpened(frame.job_id, frame.scope)))
        self._drafts, self._lock = Drafts(frame, self._shared), lock
        lock.holder, self._token = self, editing.set(self)
        if self._shared.model:
            self._state = self._shared.model.model_construct(**self)
            return self._state
        state = DictState()
        object.__setattr__(state, "_data", self)
        return state

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None
    ) -> None:
        ledger, drafts, mark = self._ledger, self._drafts, "close edit_state"
        with ledger.lock:
            refusal = None
            if not drafts.frame.is_live():
                refusal, drafts.frame = drafts.frame.refusal(), Frame(ledger)
            frame = drafts.frame
            is_replayed = frame.will_replay(mark)
            if frame.is_live() and not is_replayed:
                ledger.record(EditClosed())  # first, since the write may be committed at once
            try:
                if error is None:
                    if refusal:
                        raise refusal
                    self.update(entries(self._state) or {})
                    drafts.flush(replayed=is_replayed, final=True, mark=mark)
            finally:
                if frame.is_live() and error is not None:
                    Drafts(frame, self._shared).flush(replayed=is_replayed, mark=mark)
                drafts.frame = Frame(ledger)
                self._lock.holder = None
                editing.reset(self._token)
                self._lock.call_next(ledger)

    def refuse_overlap(self, changes: list[Change], writer: str) -> None:
        """A write that can't wait for the block must leave alone what the block depends on."""
        self.update(entries(self._state) or {})
        for _, path, _ in changes:
            if (draft := self._drafts.by_key.get(path[0])) is None:
                continue
            mine = [change[1] for _, _, made in self._drafts.changes(path[:1]) for change in made]
            overlaps = any(overlap(other, path) for other in mine)
            if (overlaps or type(draft.base) in ATOMS) and not self._shared.overwrites:
                attempt = self._drafts.frame.attempt
                raise StateConflict(
                    f"step '{writer}' wrote \"{dotted(path)}\" while "
                    f"{f'step {attempt.job.step!r}' if attempt else 'other code'} had it open in "
                    f'an edit_state block.\nUse `await ctx.store.set("{dotted(path)}", value)` or '
                    "`update`, which wait for the block to end."
                )

    def _draft(self, key: str) -> Draft:
        with self._ledger.lock:
            draft = self._drafts.by_key.get(key) or self._drafts.draft(_checked(key))
            return draft.make_private(lazy_copy)

    def __getitem__(self, key: str) -> Any:
        value = self._draft(key).mine
        if value is MISSING:
            raise KeyError(key)
        return value

    def __setitem__(self, key: str, value: Any) -> None:
        self._draft(key).mine = plain(value)

    def __delitem__(self, key: str) -> None:
        self[key]
        self[key] = MISSING

    def __iter__(self) -> Iterator[str]:
        with self._ledger.lock:
            drafts, stored = self._drafts.by_key, self._drafts.frame.read(KEYS)
        keys = dict.fromkeys([*stored, *drafts])
        return iter([key for key in keys if key not in drafts or drafts[key].mine is not MISSING])

    def __len__(self) -> int:
        return sum(1 for _ in self)
