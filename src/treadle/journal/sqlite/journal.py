"""The SQLite journal. Its file is open only while it is held, claimed from or being used."""

import logging
import os
import sqlite3
import threading
import time
from collections.abc import Collection, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any
from weakref import WeakValueDictionary
from zlib import crc32

from treadle.journal import ownership, protocol
from treadle.journal.audience import Audience
from treadle.journal.protocol import Claim, History, RunInfo, Status
from treadle.journal.sqlite import database
from treadle.support.errors import JournalError

_POLL_SECONDS = 0.05
_RUNS = (
    "SELECT run_id, workflow, input, parent, status, created, updated, owner, served, due, "
    "letters, problem, number, expires FROM runs LEFT JOIN leases USING (owner)"
)
_DUE = "due <= ? AND +served IN ({})"  # the plus keeps the query on the index of due times
_WAKE = """due = CASE WHEN served IS NOT NULL AND status IN ('running', 'waiting')
    THEN min(coalesce(due, :now), :now) END"""
_SET_STATUS = """UPDATE runs SET status = :status, updated = :now,
    due = CASE WHEN served IS NOT NULL AND :status IN ('running', 'waiting')
    THEN coalesce(due, :now) END WHERE number = :number"""
_APPEND = "INSERT INTO commits SELECT ?, ?, ? FROM runs WHERE number = ? AND epoch = ?"

_log = logging.getLogger("treadle")
_journals: WeakValueDictionary[Path, "SQLiteJournal"] = WeakValueDictionary()
_journals_lock = threading.Lock()
_inherited: list[sqlite3.Connection | None] = []


def journal_at(path: Path) -> "SQLiteJournal":
    """This process's one journal object for a file, so that its runs share commits and syncs."""
    path = path.resolve()
    with _journals_lock:
        return _journals.get(path) or _journals.setdefault(path, SQLiteJournal(path))


def _forget_the_parents_work() -> None:
    """A fork is another owner. Its parent's connections are neither used nor closed."""
    _journals_lock.release()
    for journal in _journals.values():
        _inherited.append(journal._db)
        journal._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_journals_lock.acquire,
        after_in_parent=_journals_lock.release,
        after_in_child=_forget_the_parents_work,
    )


def _marks(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))


class SQLiteJournal(Audience):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._me = ownership.this_process()
        self._lock = threading.RLock()
        self._db: sqlite3.Connection | None = None
        self._claims: dict[int, Claim] = {}
        self._holds = 0
        self._syncs: SimpleQueue[Future[None] | None] | None = None

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def _open(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock:
            try:
                self._db = self._db or database.connect(self.path, create=create)
                yield self._db
            except (sqlite3.Error, OSError) as error:
                raise database.explain(self.path, error) from error
            finally:
                if self._db and not (self._claims or self._holds):
                    self._db.close()
                    self._db = None

    @contextmanager
    def hold(self) -> Iterator[None]:
        with self._open(create=True):
            self._holds += 1
            self._tend_while_used()
        try:
            yield
        finally:
            with self._open():
                self._holds -= 1
                self._tend_while_used()

    @staticmethod
    def _begin(db: sqlite3.Connection, mode: str = "IMMEDIATE") -> sqlite3.Connection:
        """Start a transaction, which `with` then commits or rolls back."""
        db.execute(f"BEGIN {mode}")
        return db

    def _find(self, db: sqlite3.Connection, run_id: str) -> tuple[int, RunInfo]:
        row = db.execute(f"{_RUNS} WHERE run_id = ?", (run_id,)).fetchone()
        if row is None:
            raise protocol.no_such_run(run_id, self)
        run = self._info(row)
        return run.number, run

    def _info(self, row: tuple[Any, ...]) -> RunInfo:
        *facts, expires = row
        process, number = facts[7], facts[-1]
        if process == self._me:
            is_live = number in self._claims
        else:
            is_live = process is not None and ownership.is_alive(process, expires)
        facts[7] = ownership.describe(process) if is_live else None
        return RunInfo(*facts)

    def create(self, run: RunInfo, first_commit: bytes) -> Claim | None:
        with self._open(create=True) as db:
            with self._begin(db):
                claim = self._add(db, run, first_commit, self._me)
                self._renew(db)
            return claim and self._keep(claim)

    def enqueue(self, run: RunInfo, first_commit: bytes) -> bool:
        with self._open(create=True) as db, self._begin(db):
            return self._add(db, run, first_commit, None) is not None

    def _add(
        self, db: sqlite3.Connection, run: RunInfo, first_commit: bytes, process: str | None
    ) -> Claim | None:
        if db.execute("SELECT 1 FROM runs WHERE run_id = ?", (run.run_id,)).fetchone():
            return None
        now, facts = time.time(), (run.run_id, run.workflow, run.input, run.parent, run.status)
        number = db.execute(
            "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, 1, ?, ?, 0, NULL)",
            (*facts, now, now, process, run.served, None if run.served is None else now),
        ).lastrowid
        assert number is not None
        claim = Claim(run.run_id, number, epoch=1, commits=0)
        self._insert(db, claim, first_commit)
        claim.commits = 1
        return claim

    def claim(self, run_id: str, *, force: bool = False) -> tuple[Claim, History]:
        with self._open() as db:
            with self._begin(db):
                number, run = self._find(db, run_id)
                if run.owner and not force:
                    raise protocol.owned(run_id, run.owner)
                commits, history = self._read(db, number, whole=False)
                db.execute(
                    f"UPDATE runs SET owner = :me, epoch = epoch + 1, problem = NULL, {_WAKE} "
                    "WHERE number = :number",
                    {"me": self._me, "now": time.time(), "number": number},
                )
                [epoch] = db.execute(
                    "SELECT epoch FROM runs WHERE number = ?", (number,)
                ).fetchone()
                self._renew(db)
            return self._keep(Claim(run_id, number, epoch, commits)), history

    def _keep(self, claim: Claim) -> Claim:
        self._claims[claim.number] = claim
        self._tend_while_used()
        return claim

    def _tend_while_used(self) -> None:
        if not (self._claims or self._holds):
            if self._syncs:
                self._syncs.put(None)
            self._syncs = None
        elif self._syncs is None:
            self._syncs = SimpleQueue()
            threading.Thread(
                target=self._tend, args=(self._syncs,), name="treadle-journal", daemon=True
            ).start()

    def _renew(self, db: sqlite3.Connection) -> None:
        now = time.time()
        db.execute("DELETE FROM leases WHERE expires < ?", (now,))
        db.execute("REPLACE INTO leases VALUES (?, ?)", (self._me, now + ownership.LEASE_SECONDS))

    @staticmethod
    def _insert(db: sqlite3.Connection, claim: Claim, commit: bytes) -> None:
        row = (claim.number << 32 | claim.commits, crc32(commit), commit, claim.number, claim.epoch)
        if not db.execute(_APPEND, row).rowcount:
            raise protocol.taken_over(claim.run_id)

    def append(
        self,
        claim: Claim,
        commit: bytes,
        status: Status | None = None,
        snapshot: bytes | None = None,
        read_mail: int | None = None,
    ) -> None:
        with self._lock:
            db, number = self._db, claim.number
            if db is None or self._claims.get(number) is not claim:
                raise protocol.taken_over(claim.run_id)
            try:
                if not (status or snapshot or read_mail):
                    self._insert(db, claim, commit)
                else:
                    with self._begin(db):
                        self._insert(db, claim, commit)
                        if status:
                            facts = {"status": status, "now": time.time(), "number": number}
                            db.execute(_SET_STATUS, facts)
                        if snapshot:
                            row = (number, claim.commits + 1, crc32(snapshot), snapshot)
                            db.execute("REPLACE INTO snapshots VALUES (?, ?, ?, ?)", row)
                        if read_mail:
                            change = "DELETE FROM inbox WHERE run = ? AND id <= ?"
                            db.execute(change, (number, read_mail))
            except sqlite3.Error as error:
                raise database.explain(self.path, error) from error
            claim.commits += 1

    def sync(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_running_or_notify_cancel()
        with self._lock:
            if self._syncs is None:
                self._flush([done])
            else:
                self._syncs.put(done)
        return done

    def _tend(self, syncs: SimpleQueue[Future[None] | None]) -> None:
        """While the file is open: flush for all that ask at once, announce mail, keep the lease."""
        polled = renewed = time.monotonic()
        while True:
            try:
                asked = [syncs.get(timeout=_POLL_SECONDS)]
            except Empty:
                asked = []
            asked += [syncs.get() for _ in range(syncs.qsize())]
            self._flush([done for done in asked if done])
            if None in asked:
                return
            now = time.monotonic()
            if now - polled >= _POLL_SECONDS:
                polled, renew = now, now - renewed > ownership.LEASE_SECONDS / 3
                renewed = now if renew else renewed
                self._poll(renew)

    def _flush(self, waiting: list[Future[None]]) -> None:
        try:
            if waiting:
                database.sync_log(self.path)
        except FileNotFoundError:
            pass  # the last connection closed, which flushed the log and removed it
        except OSError as error:
            for done in waiting:
                done.set_exception(database.explain(self.path, error))
            return
        for done in waiting:
            done.set_result(None)

    def _poll(self, renew: bool) -> None:
        with self._lock:
            if not self._claims:
                return
            try:
                with self._open() as db:
                    if renew:
                        self._renew(db)
                    numbers = db.execute("SELECT DISTINCT run FROM inbox").fetchall()
            except JournalError as error:  # a run meets the same error at its next commit
                _log.debug("%s", error)
                return
            claims = [self._claims[number] for [number] in numbers if number in self._claims]
        for claim in claims:
            if notify := claim.on_mail:
                notify()

    def release(self, claim: Claim) -> None:
        with self._lock:
            if self._claims.get(claim.number) is not claim:
                return
            del self._claims[claim.number]
            self._tend_while_used()
            try:
                with self._open() as db:
                    change = "UPDATE runs SET owner = NULL WHERE number = ? AND epoch = ?"
                    db.execute(change, (claim.number, claim.epoch))
            except JournalError as error:  # the claim ends with this process or its lease instead
                _log.debug("%s", error)

    def park(self, claim: Claim, until: float | None, letters: int) -> bool:
        with self._open() as db, self._begin(db):
            query = "SELECT letters FROM runs WHERE number = ? AND epoch = ?"
            found = db.execute(query, (claim.number, claim.epoch)).fetchone()
            if found is None:
                raise protocol.taken_over(claim.run_id)
            change = "UPDATE runs SET due = ? WHERE number = ? AND letters = ?"
            return bool(db.execute(change, (until, claim.number, letters)).rowcount)

    def postpone(
        self, run_id: str, until: float, problem: str | None = None, *, seen: RunInfo | None = None
    ) -> bool:
        change = "UPDATE runs SET due = ?, problem = coalesce(?, problem) WHERE run_id = ? AND "
        change += "due = ? AND letters = ?" if seen else "due IS NOT NULL"
        values = (until, problem, run_id, *((seen.due, seen.letters) if seen else ()))
        with self._open() as db:
            return bool(db.execute(change, values).rowcount)

    def due(self, names: Collection[str], now: float, limit: int) -> list[RunInfo]:
        query = f"{_RUNS} WHERE {_DUE.format(_marks(names))} ORDER BY due"
        with self._open() as db, closing(db.execute(query, (now, *names))) as rows:
            return list(islice((run for run in map(self._info, rows) if not run.owner), limit))

    def backlog(self, names: Collection[str], now: float) -> int:
        query = f"SELECT count(*) FROM runs WHERE {_DUE.format(_marks(names))}"
        query += " AND NOT (status = 'waiting' AND owner IS NOT NULL)"
        with self._open() as db:
            return int(db.execute(query, (now, *names)).fetchone()[0])

    def deliver(self, run_id: str, message: bytes, *, sync: bool = True) -> str | None:
        with self._open() as db:
            with self._begin(db):
                number, run = self._find(db, run_id)
                if run.status in protocol.FINAL:
                    raise protocol.already_ended(run_id, run.status)
                db.execute("INSERT INTO inbox VALUES (NULL, ?, ?)", (number, message))
                while run.parent and not run.served:
                    number, run = self._find(db, run.parent)
                is_woken = run.served and run.status not in protocol.ENDED
                if is_woken:
                    change = f"UPDATE runs SET letters = letters + 1, {_WAKE} WHERE number = :run"
                    db.execute(change, {"now": time.time(), "run": number})
            if sync:
                database.sync_log(self.path)
        return run.run_id if is_woken else None

    def inbox(self, run_id: str) -> list[tuple[int, bytes]]:
        with self._open() as db:
            query = "SELECT id, data FROM inbox WHERE run = ? ORDER BY id"
            return db.execute(query, (self._find(db, run_id)[0],)).fetchall()

    def read(self, run_id: str, *, whole: bool = False) -> History:
        with self._open() as db, self._begin(db, "DEFERRED"):
            return self._read(db, self._find(db, run_id)[0], whole=whole)[1]

    def _read(self, db: sqlite3.Connection, number: int, *, whole: bool) -> tuple[int, History]:
        query = "SELECT commits, crc, data FROM snapshots WHERE run = ?"
        found = None if whole else db.execute(query, (number,)).fetchone()
        if found and not (isinstance(found[2], bytes) and crc32(found[2]) == found[1]):
            found = None  # the commits hold all that it did
        skipped, _, snapshot = found or (0, 0, None)
        commits = self._commits(db, number, skipped)
        if not commits and not snapshot:
            raise database.damaged(self.path, "a run has no commits")
        return skipped + len(commits), History(snapshot, commits)

    def tail(self, run_id: str, start: int) -> list[bytes]:
        with self._open() as db:
            return self._commits(db, self._find(db, run_id)[0], start)

    def _commits(self, db: sqlite3.Connection, number: int, start: int) -> list[bytes]:
        first = number << 32 | start
        query = "SELECT id, crc, data FROM commits WHERE id >= ? AND id < ? ORDER BY id"
        rows = db.execute(query, (first, number + 1 << 32)).fetchall()
        for expected, (position, crc, data) in enumerate(rows, first):
            if position != expected or not isinstance(data, bytes) or crc32(data) != crc:
                raise database.damaged(self.path, f"commit {expected & 0xFFFFFFFF} of a run")
        return [row[2] for row in rows]

    def info(self, run_id: str) -> RunInfo:
        with self._open() as db:
            return self._find(db, run_id)[1]

    def list(
        self,
        *,
        status: Status | None = None,
        parent: str | None = None,
        prefix: str = "",
        served: Collection[str] | None = None,
        top: bool = False,
        before: int | None = None,
        limit: int | None = None,
    ) -> list[RunInfo]:
        tests = {"status = ?": status, "parent = ?": parent, "number < ?": before}
        if prefix:  # as a range, which the index of ids serves
            tests |= {"run_id >= ?": prefix, "run_id < ?": prefix + chr(0x10FFFF)}
        wanted = {test: value for test, value in tests.items() if value is not None}
        where = " AND ".join(wanted) or "1"
        if served is not None:  # a query for each name: for `IN`, SQLite would sort all their runs
            where += " AND served = ?"
        if top:
            where += " AND parent IS NULL"
        query = f"{_RUNS} WHERE {where} ORDER BY number DESC LIMIT ?"
        names = [()] if served is None else [(name,) for name in set(served)]
        most = -1 if limit is None else limit
        with self._open() as db:
            rows = (row for n in names for row in db.execute(query, (*wanted.values(), *n, most)))
            return sorted(map(self._info, rows), key=lambda run: -run.number)[:limit]

    def erase(self, run_ids: Collection[str]) -> None:
        with self._open() as db:
            with self._begin(db):
                for run_id in set(run_ids):
                    number, run = self._find(db, run_id)
                    if run.owner:
                        raise protocol.owned(run_id, run.owner)
                    span = (number << 32, number + 1 << 32)
                    db.execute("DELETE FROM commits WHERE id >= ? AND id < ?", span)
                    db.execute("DELETE FROM snapshots WHERE run = ?", (number,))
                    db.execute("DELETE FROM inbox WHERE run = ?", (number,))
                    db.execute("DELETE FROM runs WHERE number = ?", (number,))
            db.execute("VACUUM")  # deleted rows linger in free pages, and then in the log
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
