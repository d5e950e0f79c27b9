"""A run's state together with its journal: records are applied at once, and committed at barriers.

A stored snapshot is the JSON list `[spent, state]`, compressed with zlib.
"""

import json
import threading
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any

from treadle.journal import codec
from treadle.journal.protocol import FINAL, Claim, History, Journal, Status
from treadle.support.errors import ContextSerdeError, JournalError
from treadle.workflow.core import snapshot, turns
from treadle.workflow.core.commits import commit_of, compressed, read_commits, to_bytes
from treadle.workflow.core.records import KeyRead, Record, RunParked, SessionJoined
from treadle.workflow.core.state import State
from treadle.workflow.core.store_values import TURN
from treadle.workflow.core.work import LiveValue, Payload, text_of

_MIN_COMMITS_BETWEEN_SNAPSHOTS = 256
_SNAPSHOT_BYTES_FOR_A_COMMIT = 500
"""Loading this many bytes of a snapshot takes about as long as replaying one commit."""


class Unpacker:
    """Decodes payloads. An object of a class that is gone becomes an `Unknown`, unless `strict`."""

    __slots__ = ("classes", "met_unknown")

    def __init__(self, classes: Mapping[str, type]) -> None:
        self.classes, self.met_unknown = classes, False

    def __call__(self, payload: Payload) -> Any:
        if isinstance(payload, LiveValue):
            return payload.value
        try:
            return codec.loads(payload, self.classes)
        except ContextSerdeError:
            self.met_unknown = True
            return codec.loads(payload, self.classes, lenient=True)

    def strict(self, payload: Payload | None) -> Any:
        if isinstance(payload, str):
            return codec.loads(payload, self.classes)
        return None if payload is None else payload.value

    def inherited(self, journal: Journal, place: SessionJoined) -> dict[str, Any]:
        """The store with which a session's turn begins."""
        return turns.store_at(journal, place, self, (type(self), *self.classes.values()))


def new_state(unpack: Unpacker, journal: Journal | None) -> State:
    """The state of a run that has no records yet."""
    return State(unpack, partial(unpack.inherited, journal)) if journal else State(unpack)


def _no_driver() -> None:
    pass


class Ledger:
    """A run's records. Without a journal it encodes nothing. `lock` guards it, for any thread."""

    __slots__ = (
        *("run_id", "state", "lock", "unpack", "is_open", "advance", "journal", "claim", "buffer"),
        *("stored_status", "read_mail", "is_held_up", "_tail", "_tail_bytes", "_snapshot_bytes"),
        *("last_request", "__weakref__"),
    )

    def __init__(
        self,
        unpack: Unpacker,
        run_id: str = "",
        journal: Journal | None = None,
        lock: "threading.RLock | None" = None,
    ) -> None:
        self.unpack, self.run_id, self.journal = unpack, run_id, journal
        self.state, self.lock = new_state(unpack, journal), lock or threading.RLock()
        self.is_open = False
        """True while a run is driven, so that its steps may have effects."""
        self.advance: Callable[[], None] = _no_driver
        """Pass a barrier: the run that is driving commits, and starts the work that is due."""
        self.claim: Claim | None = None
        self.buffer: list[Record] | None = None
        """The records not yet committed; None when none will be."""
        self.stored_status: Status = "running"
        self.read_mail: int | None = None
        """The last inbox message that was taken, which the next commit removes."""
        self.is_held_up = False
        """The journal holds commits back. No step or call begins until they are stored."""
        self.last_request: Sequence[str] = ()
        """The parts of the last request to a model that was recorded here."""
        self._tail = self._tail_bytes = self._snapshot_bytes = 0

    def open(self, advance: Callable[[], None]) -> None:
        self.is_open, self.advance = True, advance

    def close(self) -> None:
        self.is_open, self.advance, self.buffer = False, _no_driver, None

    def try_advance(self) -> None:
        """`advance`, for callers with no one to raise to: the run's handler has the error."""
        with suppress(JournalError):
            self.advance()

    def can_resume(self) -> bool:
        return self.journal is not None and self.stored_status not in FINAL

    def pack(self, value: Any, what: str, whole: bool = False) -> LiveValue:
        if self.buffer is None:
            return LiveValue(value)
        return LiveValue(value, codec.dumps(value, what, whole=whole))

    def record(self, record: Record) -> None:
        self.state.apply(record)
        if self.buffer is not None:
            self.buffer.append(record)

    def take_commit(self, spent: float) -> bytes:
        """Empty the buffer. A step that has since finished needs no record of what it read."""
        assert self.buffer is not None
        jobs = self.state.jobs
        records = [each for each in self.buffer if type(each) is not KeyRead or each.job in jobs]
        self.buffer.clear()
        return commit_of(records, spent)

    def commit(self, spent: float, status: Status) -> None:
        assert self.journal and self.claim
        commit, image = self.take_commit(spent), None
        self._tail += 1
        self._tail_bytes += len(commit)
        if self._is_snapshot_due():
            self._tail = self._tail_bytes = 0
            with suppress(ContextSerdeError):  # nested too deep as a whole; the commits hold it all
                data = to_bytes([int(spent * 1000), snapshot.dump(self.state, text_of)])
                image, self._snapshot_bytes = zlib.compress(data, 1), len(data)
        if TURN in self.state.store.values:
            commit = compressed(commit)
        changed = None if status == self.stored_status else status
        self.journal.append(self.claim, commit, changed, image, self.read_mail)
        self.stored_status, self.read_mail = status, None

    def _is_snapshot_due(self) -> bool:
        """Once the tail costs as much to replay as the last snapshot, so both costs stay linear."""
        if self._tail_bytes > 4 * self._snapshot_bytes + 4 * 2**20:
            return True
        worth = self._snapshot_bytes // _SNAPSHOT_BYTES_FOR_A_COMMIT
        return self._tail >= _MIN_COMMITS_BETWEEN_SNAPSHOTS and self._tail >= worth

    def recover(self, history: History, woken: float = inf, state: State | None = None) -> float:
        """Become the run that `history` describes. Gives the seconds of timeout already used,
        which for a parked run include those until it was `woken`."""
        self.state, spent = state or new_state(self.unpack, self.journal), 0
        self._tail, self._tail_bytes = len(history.commits), sum(map(len, history.commits))
        try:
            if history.snapshot:
                data = zlib.decompress(history.snapshot)
                self._snapshot_bytes = len(data)
                spent, image = json.loads(data)
                snapshot.load(self.state, image, str)
            for commit in read_commits(history.commits):
                spent = commit.spent
                for record in commit.records:
                    snapshot.apply_stored(self.state, record)
            if history.commits and commit.records and type(last := commit.records[-1]) is RunParked:
                spent += max(0, int(min(last.until, woken, time.time()) * 1000) - commit.time)
        except (LookupError, TypeError, AttributeError, json.JSONDecodeError, zlib.error) as error:
            raise JournalError(
                f"The records of run {self.run_id!r} in {self.journal} don't fit together "
                f"({error!r}). If a stored class changed shape, bring the old one back."
            ) from error
        return spent / 1000
