"""The journal of a server that was given none, and of crash tests."""

import weakref
from concurrent.futures import Future
from pathlib import Path

from treadle.journal.sqlite import database
from treadle.journal.sqlite.journal import SQLiteJournal


class MemoryJournal(SQLiteJournal):
    """A SQLite journal with no file. No other process can reach it, so it needs no thread."""

    def __init__(self) -> None:
        super().__init__(Path(":memory:"))
        self._db, self._users = database.in_memory(), 1  # closing it would lose it
        weakref.finalize(self, self._db.close).atexit = False

    def __str__(self) -> str:
        return "the memory journal"

    def _describe(self, owner: str) -> str:
        return "this process"

    def _start_polling(self) -> None:
        """There is no lease to keep, and `deliver` tells a run of its messages."""

    def _flush(self) -> None:
        """There is no disk to wait for."""

    def _unlock(self, *, to_write: bool = False, patient: bool = True) -> None:
        """Nothing is stored, so nothing is encrypted."""

    def scrub(self, *, thoroughly: bool = False) -> None:
        """There is no file in which erased rows could linger."""

    def sync(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def deliver(self, run_id: str, message: bytes, *, sync: bool = True) -> str | None:
        woken = super().deliver(run_id, message, sync=sync)
        if (claim := self._claims.get(run_id)) and (notify := claim.on_mail):
            notify()
        return woken

    def release_all(self) -> None:
        """Give up every claim, as the death of a process would."""
        with self._lock:
            self._claims.clear()
