"""The bookkeeping that all journals share. A subclass adds what its database does differently."""

import os
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import fields
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from treadle.journal import ownership, protocol, statements
from treadle.journal.background import SyncBatcher
from treadle.journal.listing import SQLListing
from treadle.journal.live import Subscribers
from treadle.journal.protocol import Claim, History, Journal, RunInfo
from treadle.journal.sessions import SQLSessions
from treadle.journal.statements import Rows, Values
from treadle.journal.timetable import SQLTimetable

Address = TypeVar("Address")

_ALL = 2**31 - 1
_GIVEN = (
    *("run_id", "workflow", "input", "parent", "status", "served", "caller", "session"),
    *("priority", "starts", "origin", "tags"),
)
_FACTS = (*_GIVEN, "created", "updated", "due", "letters", "problem", "number")

COPIED = {
    "runs": ", ".join(_FACTS),
    "commits": "run, position, data",
    "snapshots": "run, commits, data",
    "inbox": "run, id, data",
    "sessions": "number, id, key, workflow, served, caller, created",
    "turns": "session, position, run_id, data",
    "facts": "number, caller, id, data",
    "keys": "position, id",
    "schedules": ", ".join(field.name for field in fields(protocol.ScheduleInfo)),
}
"""The tables and columns that a copy of a journal needs, in either database."""


class SQLJournal(SQLListing, SQLSessions, SQLTimetable, Journal, ABC):
    """A journal that has a row for each run in a table `runs`, and knows which of them it owns."""

    _LEASE_END: str
    """A query for when the lease of a run's owner ends, by this machine's clock."""

    def __init__(self) -> None:
        self._start_afresh()

    def _start_afresh(self) -> None:
        """Set up all that belongs to one process. A fork calls this again, as a new owner."""
        self._me = ownership.this_process()
        self._claims: dict[str, Claim] = {}
        self._syncs = SyncBatcher(self._flush)
        self._live = Subscribers()

    @abstractmethod
    def _flush(self) -> None:
        """Return once every earlier write is on the disk."""

    @abstractmethod
    def _read(self, run_id: str, start: int, limit: int, *, with_snapshot: bool) -> History:
        """The commits after the first `start` or, if a snapshot is wanted and found, after it."""

    @abstractmethod
    def export(self) -> AbstractContextManager[Callable[[str], Iterable[Any]]]:
        """For the block, a function that gives the rows of a table of `COPIED`, as of one
        moment."""

    @abstractmethod
    def load(self, rows_of: Callable[[str], Iterable[Any]]) -> None:
        """Fill an empty journal, all at once, with what another's `export` gives."""

    def _process_of(self, owner: str) -> str:
        """The part of a stored owner that `ownership.this_process` gave."""
        return owner

    def _holds(self, claim: Claim) -> bool:
        return self._claims.get(claim.run_id) is claim

    def _new_row(self, run: RunInfo, owner: str | None, epoch: int) -> Values:
        now, given = time.time(), {name: getattr(run, name) for name in _GIVEN}
        due = None if run.served is None else max(now, run.starts or now)
        given["tags"] = "\n".join(run.tags) or None
        return {**given, "me": owner, "epoch": epoch, "now": now, "due": due}

    def _select(self, condition: str, source: str = "runs") -> str:
        """A query for runs, whose rows `_info` reads."""
        columns = f"{', '.join(_FACTS)}, owner, ({self._LEASE_END}), epoch"
        return f"SELECT {columns} FROM {source} WHERE {condition}"

    def _info(self, row: tuple[Any, ...]) -> RunInfo:
        *values, owner, lease_end, epoch = row
        facts = dict(zip(_FACTS, values, strict=True))
        facts["tags"] = tuple(facts["tags"].split("\n")) if facts["tags"] else ()
        if owner == self._me:
            is_live = (claim := self._claims.get(facts["run_id"])) and claim.epoch == epoch
        else:
            is_live = owner and ownership.is_alive(self._process_of(owner), lease_end)
        return RunInfo(**facts, owner=self._describe(owner) if is_live else None)

    def _describe(self, owner: str) -> str:
        return ownership.describe(self._process_of(owner))

    def _rows_of_run(self, query: str, run_id: str, **values: object) -> Rows:
        """Run a query that gives no row for an unknown run, and one of nulls if it has nothing."""
        self._unlock()
        if not (rows := self._rows(query, {"run_id": run_id, **values})):
            raise protocol.no_such_run(run_id, self)
        return [row for row in rows if any(value is not None for value in row)]

    def _find(self, run_id: str, *, unowned: bool = False) -> tuple[RunInfo, int]:
        """A run and the epoch of its latest claim. With `unowned`, a live owner is an error."""
        [row] = self._rows_of_run(self._select("run_id = %(run_id)s"), run_id)
        run, (*_, epoch) = self._info(row), row
        if unowned and run.owner:
            raise protocol.owned(run_id, run.owner)
        return run, epoch

    def info(self, run_id: str) -> RunInfo:
        run, _ = self._find(run_id)
        return run

    def read(self, run_id: str, *, whole: bool = False) -> History:
        return self._read(run_id, 0, _ALL, with_snapshot=not whole)

    def tail(self, run_id: str, start: int, limit: int = _ALL) -> list[bytes]:
        return self._read(run_id, start, limit, with_snapshot=False).commits

    def sync(self) -> Future[None]:
        return self._syncs.request()

    def inbox(self, run_id: str) -> list[tuple[int, bytes]]:
        rows = self._rows_of_run(statements.INBOX, run_id)
        return [(number, self._unseal(data)) for number, data in rows]

    def _unsealed(self, snapshot: bytes | None, commits: Iterable[bytes]) -> History:
        return History(snapshot and self._unseal(snapshot), [*map(self._unseal, commits)])

    def note_problem(self, seen: RunInfo, problem: str | None) -> bool:
        values = {"number": seen.number, "updated": seen.updated, "letters": seen.letters}
        return self._update(statements.NOTE_PROBLEM, values | {"problem": problem})

    def postpone(
        self, run_id: str, until: float, problem: str | None = None, *, seen: RunInfo | None = None
    ) -> bool:
        values = {"run_id": run_id, "until": until, "problem": problem}
        as_seen = {"due": seen and seen.due, "letters": seen and seen.letters}
        return self._update(statements.POSTPONE, {**values, **as_seen})

    def backlog(self, names: Collection[str], now: float) -> int:
        is_due, values = statements.is_due(names, now)
        is_idle = "status = 'waiting' AND owner IS NOT NULL"
        query = f"SELECT count(*) FROM runs WHERE {is_due} AND NOT ({is_idle})"
        [(count,)] = self._rows(query, values, patient=False)
        return int(count)

    def publish(self, run_id: str, message: bytes) -> None:
        self._live.publish(run_id, message)

    def subscribe(
        self, run_id: str, receive: Callable[[bytes], None]
    ) -> AbstractContextManager[object]:
        return self._live.subscribe(run_id, receive)


_journals: WeakValueDictionary[object, SQLJournal] = WeakValueDictionary()
_journals_lock = threading.Lock()


def journal_at(address: Address, kind: Callable[[Address], SQLJournal]) -> SQLJournal:
    """This process's one journal for an address, so that its runs share connections and syncs."""
    with _journals_lock:
        return _journals.get(address) or _journals.setdefault(address, kind(address))


def _after_fork() -> None:
    _journals_lock.release()
    for journal in _journals.values():
        journal._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_journals_lock.acquire,
        after_in_parent=_journals_lock.release,
        after_in_child=_after_fork,
    )
