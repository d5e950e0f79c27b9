"""The SQLite journal. Its file is open only while it is held, claimed from or being used."""

import sqlite3
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from zlib import crc32

from treadle.journal import ownership, protocol, statements
from treadle.journal.background import BackgroundJob, log
from treadle.journal.base import COPIED, SQLJournal
from treadle.journal.protocol import Claim, History, RunInfo, Status
from treadle.journal.sqlite import database
from treadle.journal.sqlite.database import execute
from treadle.journal.statements import Rows, Values
from treadle.support.errors import JournalError

_POLL_SECONDS = 0.05
_LARGEST_REWRITTEN = 500_000_000  # bytes; every run waits while the file is rewritten
_APPEND = "INSERT INTO commits SELECT ?, ?, ? FROM runs WHERE number = ? AND epoch = ?"
_CLAIM = f"{statements.TAKE_OVER} WHERE number = %(number)s"
_SET_STATUS = f"UPDATE runs SET {statements.SET_STATUS} WHERE number = %(number)s"
_WAKE = f"UPDATE runs SET letters = letters + 1, {statements.MAKE_DUE} WHERE number = %(number)s"
_WITH_MESSAGES = "SELECT run_id FROM runs WHERE number IN (SELECT run FROM inbox)"

_inherited: list[sqlite3.Connection] = []
"""The connections of the process that this one was forked from, which it must not close."""


class SQLiteJournal(SQLJournal):
    """A journal in one file, which the processes of one machine can share."""

    _LEASE_END = "SELECT expires FROM leases WHERE owner = runs.owner"
    _TERMS = "json_each(%(terms)s)"
    _SEALED = {"commits": ("id",), "snapshots": ("run",), "inbox": ("id",), **SQLJournal._SEALED}  # noqa: RUF012
    _CHECKSUMMED = ("commits", "snapshots")

    def __init__(self, path: Path) -> None:
        self.path = path
        self._db: sqlite3.Connection | None = None
        super().__init__()

    def _start_afresh(self) -> None:
        super()._start_afresh()
        if self._db:
            _inherited.append(self._db)
        self._db, self._users = None, 0
        self._lock = threading.RLock()
        self._polling = BackgroundJob(self._poll)

    def __str__(self) -> str:
        return str(self.path)

    @contextmanager
    def _open(self, *, create: bool = False) -> Iterator[sqlite3.Connection]:
        with self._lock:
            self._users += 1
            try:
                if not self._db:
                    self._db = database.connect(self.path, create=create)
                    self._trusted_until = 0.0  # it may be another file by now
                yield self._db
            except (sqlite3.Error, OSError) as error:
                raise database.explain(self.path, error) from error
            finally:
                self._users -= 1
                if self._db and not (self._claims or self._users):
                    self._db.close()
                    self._db = None

    @contextmanager
    def hold(self, *, create: bool = True) -> Iterator[None]:
        with self._open(create=create):
            self._unlock()
            self._users += 1
        try:
            yield
        finally:
            with self._open():
                self._users -= 1

    def _rows(self, query: str, values: Values, *, patient: bool = True) -> Rows:
        with self._open() as db:
            return execute(db, query, values).fetchall()

    def _update(self, statement: str, values: Values) -> bool:
        with self._open() as db:
            return bool(execute(db, statement, values).rowcount)

    def _update_many(self, statement: str, rows: Sequence[Values]) -> int:
        with self._open() as db, database.begin(db):
            return database.execute_many(db, statement, rows).rowcount

    def _unlock(self, *, to_write: bool = False, patient: bool = True) -> None:
        with self._open():
            super()._unlock(to_write=to_write)

    # Owning runs

    def create(self, run: RunInfo, first_commit: bytes) -> Claim | None:
        with self._open(create=True) as db:
            self._unlock(to_write=True)
            with database.begin(db):
                claim = self._add(db, run, first_commit, self._me)
                self._renew_lease(db)
            return claim and self._keep(claim)

    def _add(
        self, db: sqlite3.Connection, run: RunInfo, first_commit: bytes, owner: str | None
    ) -> Claim | None:
        if db.execute("SELECT 1 FROM runs WHERE run_id = ?", (run.run_id,)).fetchone():
            return None
        number = execute(db, statements.ADD_RUN, self._new_row(run, owner, epoch=1)).lastrowid
        assert number is not None
        claim = Claim(run.run_id, number, epoch=1, commits=0)
        self._insert(db, claim, first_commit)
        claim.commits = 1
        return claim

    def claim(self, run_id: str, *, force: bool = False) -> tuple[Claim, History]:
        with self._open() as db:
            self._unlock(to_write=True)
            with database.begin(db):
                run, seen = self._find(run_id, unowned=not force)
                commits, history = self._history(db, run.number, 0, -1, with_snapshot=True)
                values = {"me": self._me, "now": time.time(), "number": run.number}
                execute(db, _CLAIM, values | {"epoch": seen + 1})
                self._renew_lease(db)
            return self._keep(Claim(run_id, run.number, seen + 1, commits)), history

    def _keep(self, claim: Claim) -> Claim:
        self._claims[claim.run_id] = claim
        self._start_polling()
        return claim

    def release(self, claim: Claim) -> None:
        with self._lock:
            if self._holds(claim):
                del self._claims[claim.run_id]
                try:
                    self._update(statements.RELEASE, {"number": claim.number, "epoch": claim.epoch})
                except JournalError as error:  # the claim ends with this process or its lease
                    log.debug("%s", error)

    def _renew_lease(self, db: sqlite3.Connection) -> None:
        now = time.time()
        db.execute("DELETE FROM leases WHERE expires < ?", (now,))
        db.execute("REPLACE INTO leases VALUES (?, ?)", (self._me, now + ownership.LEASE_SECONDS))

    def _start_polling(self) -> None:
        self._polling.request()

    def _poll(self) -> None:
        """While this process owns runs, keep its lease and tell the runs that have messages."""
        renewed = time.monotonic()
        while True:
            time.sleep(_POLL_SECONDS)
            try:
                with self._lock:
                    if not self._claims:
                        return
                    with self._open() as db:
                        if time.monotonic() - renewed > ownership.LEASE_SECONDS / 3:
                            renewed = time.monotonic()
                            self._renew_lease(db)
                        self._unlock()
                        claims = [self._claims.get(run) for [run] in db.execute(_WITH_MESSAGES)]
            except JournalError as error:  # a run meets the same error at its next commit
                log.debug("%s", error)
                continue
            for claim in claims:
                if notify := claim and claim.on_mail:
                    notify()

    # Commits

    def _insert(self, db: sqlite3.Connection, claim: Claim, commit: bytes) -> None:
        commit = self._seal(commit)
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
            if db is None or not self._holds(claim):
                raise protocol.taken_over(claim.run_id)
            try:
                if not (status or snapshot or read_mail):
                    self._insert(db, claim, commit)
                else:
                    with database.begin(db):
                        self._insert(db, claim, commit)
                        if status:
                            facts = {"status": status, "now": time.time(), "number": number}
                            execute(db, _SET_STATUS, facts)
                        if snapshot:
                            snapshot = self._seal(snapshot)
                            row = (number, claim.commits + 1, crc32(snapshot), snapshot)
                            db.execute("REPLACE INTO snapshots VALUES (?, ?, ?, ?)", row)
                        if read_mail:
                            change = "DELETE FROM inbox WHERE run = ? AND id <= ?"
                            db.execute(change, (number, read_mail))
            except sqlite3.Error as error:
                raise database.explain(self.path, error) from error
            claim.commits += 1

    def _flush(self) -> None:
        try:
            database.sync_log(self.path)
        except FileNotFoundError:
            pass  # the last connection closed, which flushed the log and removed it
        except OSError as error:
            raise database.explain(self.path, error) from error

    def _read(self, run_id: str, start: int, limit: int, *, with_snapshot: bool) -> History:
        with self._open() as db, database.begin(db, "DEFERRED"):
            number = self.info(run_id).number
            _, history = self._history(db, number, start, limit, with_snapshot=with_snapshot)
            return history

    def _history(
        self, db: sqlite3.Connection, number: int, start: int, limit: int, *, with_snapshot: bool
    ) -> tuple[int, History]:
        """How many commits a run has, and its history with every checksum verified."""
        snapshot, query = None, "SELECT commits, crc, data FROM snapshots WHERE run = ?"
        for covered, crc, data in db.execute(query, (number,)).fetchall() if with_snapshot else ():
            if _is_intact(data, crc):  # if not, the commits hold all that it did
                start, snapshot = covered, data
        first = number << 32 | start
        query = "SELECT id, crc, data FROM commits WHERE id >= ? AND id < ? ORDER BY id LIMIT ?"
        rows = db.execute(query, (first, number + 1 << 32, limit)).fetchall()
        for expected, (position, crc, data) in enumerate(rows, first):
            if position != expected or not _is_intact(data, crc):
                raise database.damaged(self.path, f"commit {expected & 0xFFFFFFFF} of a run")
        if not (rows or start):
            raise database.damaged(self.path, "a run has no commits")
        return start + len(rows), self._unsealed(snapshot, (data for _, _, data in rows))

    def erase(self, run_ids: Collection[str], *, scrub: bool = True) -> None:
        with self._open() as db:
            with database.begin(db):
                runs = [self._find(run_id, unowned=True)[0] for run_id in set(run_ids)]
                for run in runs:
                    span = (run.number << 32, run.number + 1 << 32)
                    db.execute("DELETE FROM commits WHERE id >= ? AND id < ?", span)
                    for table in ("snapshots", "inbox", "terms"):
                        db.execute(f"DELETE FROM {table} WHERE run = ?", (run.number,))
                    db.execute("DELETE FROM runs WHERE number = ?", (run.number,))
                self._drop_sessions(run.session for run in runs)
            if scrub:
                self.scrub()

    def scrub(self, *, thoroughly: bool = False) -> None:
        """Deleted rows are overwritten, but linger in the log, and parts of them may in the
        file."""
        if thoroughly or self.path.stat().st_size < _LARGEST_REWRITTEN:
            self._rows("VACUUM", {})
        self._rows("PRAGMA wal_checkpoint(TRUNCATE)", {})

    # Copies

    @contextmanager
    def export(self) -> Iterator[Callable[[str], Iterable[Any]]]:
        def rows_of(table: str) -> Iterator[Any]:
            if table not in self._CHECKSUMMED:
                yield from db.execute(f"SELECT {COPIED[table]} FROM {table}")
                return
            place = "id >> 32, id & 0xFFFFFFFF" if table == "commits" else "run, commits"
            for *row, crc in db.execute(f"SELECT {place}, data, crc FROM {table}"):
                if _is_intact(row[-1], crc):
                    yield row
                elif table == "commits":
                    raise database.damaged(self.path, f"commit {row[1]} of a run")

        with self._open() as db, database.begin(db, "DEFERRED"):
            yield rows_of

    def load(self, rows_of: Callable[[str], Iterable[Any]]) -> None:
        with self._open(create=True) as db, database.begin(db):
            for table, columns in COPIED.items():
                rows = rows_of(table)
                if table == "runs":
                    columns, rows = f"{columns}, epoch", ((*row, 1) for row in rows)
                elif table == "commits":
                    columns, rows = "id, data", ((run << 32 | at, data) for run, at, data in rows)
                if table in self._CHECKSUMMED:
                    columns, rows = f"{columns}, crc", ((*row, crc32(row[-1])) for row in rows)
                marks = "?" + ", ?" * columns.count(",")
                db.executemany(f"INSERT INTO {table} ({columns}) VALUES ({marks})", rows)

    # The queue

    def enqueue(self, run: RunInfo, first_commit: bytes) -> bool:
        with self._open(create=True) as db:
            self._unlock(to_write=True)
            with database.begin(db):
                return self._add(db, run, first_commit, None) is not None

    def park(self, claim: Claim, until: float | None, letters: int) -> bool:
        with self._open() as db, database.begin(db):
            query = "SELECT 1 FROM runs WHERE number = ? AND epoch = ?"
            if not db.execute(query, (claim.number, claim.epoch)).fetchone():
                raise protocol.taken_over(claim.run_id)
            change = "UPDATE runs SET due = ? WHERE number = ? AND letters = ?"
            return bool(db.execute(change, (until, claim.number, letters)).rowcount)

    def due(self, names: Collection[str], now: float, limit: int) -> list[RunInfo]:
        is_due, values = statements.is_due(names, now)
        query = f"{self._select(is_due)} AND {statements.IS_ITS_TURN} {statements.BY_TURN}"
        with self._open() as db, closing(execute(db, query, values)) as rows:
            return list(islice((run for run in map(self._info, rows) if not run.owner), limit))

    def deliver(self, run_id: str, message: bytes, *, sync: bool = True) -> str | None:
        with self._open() as db:
            self._unlock(to_write=True)
            message = self._seal(message)
            with database.begin(db):
                run = self.info(run_id)
                if run.status in protocol.FINAL:
                    raise protocol.already_ended(run_id, run.status)
                db.execute("INSERT INTO inbox VALUES (NULL, ?, ?)", (run.number, message))
                while run.parent and not run.served:
                    run = self.info(run.parent)
                is_woken = run.served and run.status not in protocol.ENDED
                if is_woken:
                    execute(db, _WAKE, {"now": time.time(), "number": run.number})
            if sync:
                self._flush()
        return run.run_id if is_woken else None


def _is_intact(data: object, crc: int) -> bool:
    return isinstance(data, bytes) and crc32(data) == crc
