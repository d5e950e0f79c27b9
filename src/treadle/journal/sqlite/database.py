"""A journal's SQLite file: its schema, the checks made before it is touched, and its errors."""

import os
import re
import sqlite3
import sys
import time
from collections.abc import Iterable
from contextlib import closing
from functools import lru_cache
from pathlib import Path

from treadle.journal.protocol import FORMAT, MissingJournalError, too_new
from treadle.journal.statements import Values, storable, upgrades
from treadle.support.errors import JournalError

_APPLICATION_ID = int.from_bytes(b"trdl")
_BUSY_SECONDS = 30.0

# A commit's id is its run's number shifted left by 32 bits, plus its position in the run, so that
# appending one touches a single page.
_SCHEMA = (
    """CREATE TABLE runs (
        number INTEGER PRIMARY KEY AUTOINCREMENT, run_id TEXT NOT NULL UNIQUE,
        workflow TEXT NOT NULL, input TEXT NOT NULL, parent TEXT, status TEXT NOT NULL,
        created REAL NOT NULL, updated REAL NOT NULL, owner TEXT, epoch INTEGER NOT NULL,
        served TEXT, due REAL, letters INTEGER NOT NULL DEFAULT 0, problem TEXT)""",
    "CREATE INDEX runs_by_name ON runs (served) WHERE served IS NOT NULL",
    "CREATE INDEX runs_by_name_and_status ON runs (served, status) WHERE served IS NOT NULL",
    "CREATE INDEX runs_by_due ON runs (due, served) WHERE due IS NOT NULL",
    "CREATE INDEX runs_by_status ON runs (status)",
    "CREATE INDEX runs_by_parent ON runs (parent) WHERE parent IS NOT NULL",
    "CREATE TABLE commits (id INTEGER PRIMARY KEY, crc INTEGER NOT NULL, data BLOB NOT NULL)",
    """CREATE TABLE snapshots (
        run INTEGER PRIMARY KEY, commits INTEGER NOT NULL,
        crc INTEGER NOT NULL, data BLOB NOT NULL)""",
    """CREATE TABLE inbox (
        id INTEGER PRIMARY KEY AUTOINCREMENT, run INTEGER NOT NULL, data BLOB NOT NULL)""",
    "CREATE INDEX inbox_by_run ON inbox (run)",
    "CREATE TABLE leases (owner TEXT PRIMARY KEY, expires REAL NOT NULL) WITHOUT ROWID",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    "PRAGMA user_version = 1",
)
_UPGRADES = upgrades("INTEGER PRIMARY KEY AUTOINCREMENT", "BLOB", "runs_by_due", "WITHOUT ROWID")


def connect(path: Path, *, create: bool) -> sqlite3.Connection:
    """Open a journal, refusing any other file before writing to it."""
    if create:
        path.parent.mkdir(parents=True, exist_ok=True)
    elif not (path.exists() and path.stat().st_size):
        raise MissingJournalError(f"There is no journal at {path}. Check the path.")
    if path.exists() and path.stat().st_size == 1:  # SQLite would take it for an empty file
        raise _not_a_database(path)
    db = sqlite3.connect(path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False)
    try:
        version = _format_of(db, path)
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA fullfsync = ON")  # on macOS, where a drive's cache outlasts an fsync
        db.execute("PRAGMA page_size = 1024")  # a commit is small, and writes a whole page
        db.execute("PRAGMA wal_autocheckpoint = 4000")
        _use_wal(db)
        db.execute("PRAGMA secure_delete = ON")
        if version < FORMAT:
            with begin(db):
                _bring_up(db, _format_of(db, path))
    except BaseException:
        db.close()
        raise
    return db


def copy_file(path: Path, to: Path) -> None:
    """Copy a journal as it is at one moment, in whichever format it has, with no run owned."""
    if not (path.exists() and path.stat().st_size):
        raise MissingJournalError(f"There is no journal at {path}. Check the path.")
    try:
        with closing(sqlite3.connect(path, timeout=_BUSY_SECONDS)) as db:
            _format_of(db, path)
            with closing(sqlite3.connect(to, isolation_level=None)) as copy:
                db.backup(copy)
                copy.execute("DELETE FROM leases")
    except sqlite3.Error as error:
        raise explain(path, error) from error


def in_memory() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA temp_store = MEMORY")
    _bring_up(db, 0)
    return db


def _bring_up(db: sqlite3.Connection, version: int) -> None:
    """Give a journal of this format, or an empty database, the present one."""
    for later in range(version + 1, FORMAT + 1):
        for statement in _UPGRADES.get(later, _SCHEMA):
            db.execute(statement)
    db.execute(f"PRAGMA user_version = {FORMAT}")


def begin(db: sqlite3.Connection, mode: str = "IMMEDIATE") -> sqlite3.Connection:
    """Start a transaction, which `with` then commits or rolls back."""
    db.execute(f"BEGIN {mode}")
    return db


def execute(db: sqlite3.Connection, statement: str, values: Values) -> sqlite3.Cursor:
    """Run a statement whose parameters are written `%(name)s`, as the shared ones are."""
    return db.execute(_with_colons(statement), storable(values))


def execute_many(db: sqlite3.Connection, statement: str, rows: Iterable[Values]) -> sqlite3.Cursor:
    return db.executemany(_with_colons(statement), rows)


@lru_cache
def _with_colons(statement: str) -> str:
    return re.sub(r"%\((\w+)\)s", r":\1", statement)


def _format_of(db: sqlite3.Connection, path: Path) -> int:
    """The journal's format, or 0 for an empty database."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, "
        "pragma_user_version"
    ).fetchone()
    if application == 0 and not tables:
        return 0
    if application != _APPLICATION_ID:
        raise JournalError(f"{path} is a database, but not a treadle journal. Choose another path.")
    if version > FORMAT:
        raise JournalError(too_new(f"The journal {path}", version))
    return int(version)


def _use_wal(db: sqlite3.Connection) -> None:
    """SQLite doesn't wait for the lock here, and two processes may create a journal at once."""
    deadline = time.monotonic() + _BUSY_SECONDS
    while True:
        try:
            db.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def sync_log(path: Path) -> None:
    """Flush the write-ahead log, which holds every commit that a checkpoint has not flushed."""
    descriptor = os.open(f"{path}-wal", os.O_RDWR)
    try:
        if sys.platform == "darwin":
            import fcntl

            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _not_a_database(path: Path) -> JournalError:
    return JournalError(f"{path} is not a database, so not a journal. Choose another path.")


def damaged(path: Path, detail: object) -> JournalError:
    return JournalError(
        f"The journal {path} is damaged ({detail}), and was left as it is. "
        "Restore it from a backup, or choose another path."
    )


def explain(path: Path, error: sqlite3.Error | OSError) -> JournalError:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    if code == sqlite3.SQLITE_NOTADB:
        return _not_a_database(path)
    if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_ERROR):
        return damaged(path, error)
    if code == sqlite3.SQLITE_BUSY:
        return JournalError(
            f"The journal {path} is locked by another program. Close it and resume."
        )
    return JournalError(
        f"The journal {path} can't be written ({error}). What was committed is intact. Check that "
        "the disk has room and that the path is a file that you may write, then resume the run."
    )
