"""Copying a journal that is in use, to a file or to Postgres. Encrypted data stays encrypted."""

import os
import tempfile
from pathlib import Path

from treadle.journal.base import SQLJournal
from treadle.journal.memory import MemoryJournal
from treadle.journal.protocol import Journal
from treadle.journal.sqlite import database
from treadle.journal.sqlite.journal import SQLiteJournal
from treadle.support.errors import InputError


def copy(source: Journal, target: Journal) -> None:
    """Make `target`, which must be new, what `source` is at one moment; or else leave it empty."""
    if not (isinstance(source, SQLJournal) and isinstance(target, SQLJournal)):
        raise InputError("Only a SQLite or Postgres journal can be copied.")
    if isinstance(target, SQLiteJournal):
        return _to_file(source, target.path)
    with target.hold():
        if target.list(limit=1) or target.schedules():
            raise InputError(f"{target} has a journal already. Copy to an empty database.")
    with source.export() as rows_of:
        target.load(rows_of)


def _to_file(source: SQLJournal, path: Path) -> None:
    for each in (path, Path(f"{path}-wal")):  # a log that was left would be applied to the copy
        if each.exists():
            raise InputError(f"{each} exists already. Choose a new file for the backup.")
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=f".{path.name}-") as folder:
        partial = Path(folder, path.name)
        partial.touch(0o600)
        if isinstance(source, SQLiteJournal) and not isinstance(source, MemoryJournal):
            database.copy_file(source.path, partial)
        else:
            with source.export() as rows_of:
                SQLiteJournal(partial).load(rows_of)
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.rename(path)
