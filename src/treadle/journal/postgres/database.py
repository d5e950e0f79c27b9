"""A Postgres journal's connections, and what they do while the database is away."""

import time
from collections.abc import Callable
from contextlib import suppress

from treadle.journal import protocol
from treadle.journal.postgres import schema
from treadle.journal.protocol import Claim, JournalAwayError
from treadle.journal.statements import Rows, Values, storable
from treadle.support.errors import JournalError
from treadle.support.postgres import Pool, has_news, is_outage

_SLOW_SECONDS = 0.25
"""A commit that takes longer is finished off the event loop."""


class Database:
    """Runs a journal's statements, and remembers since when the database has not answered.

    A caller that can't wait out an outage calls `probe`, to have a thread find out when it ends.
    """

    def __init__(self, url: str, probe: Callable[[], object]) -> None:
        self._probe = probe
        self.pool = Pool(url, error=JournalError, prepare=schema.set_up)
        # Appends are made on the event loop, so they never queue behind reads and syncs.
        self._writer = Pool(url, error=JournalError, prepare=schema.set_up, size=1)
        self._prepared: object = None
        """The connection that knows the plain append."""
        self.identity: str | None = None
        self.down_since: float | None = None

    def run(
        self,
        statement: str,
        values: Values,
        *,
        urgent: bool = False,
        create: bool = False,
        patient: bool = True,
    ) -> Rows:
        """Run a statement, again if the connection breaks.

        An `urgent` one uses the appends' connection, a `patient` one waits out a restart, and one
        with `create` makes the journal if it is missing.
        """
        pool, values = self._writer if urgent else self.pool, storable(values)
        is_hurried, down = protocol.is_hurried(), self.down_since
        if is_hurried and down and time.monotonic() - down < protocol.PATIENCE_SECONDS:
            self._probe()
            raise JournalAwayError(
                f"Can't use {pool.name}. Check that Postgres is running and writable."
            )
        since, is_first_try = float("inf"), True
        while True:
            try:
                with pool.connection() as db:
                    self.identity = self.identity or schema.identify(db, pool.name, create=create)
                    cursor = db.execute(statement, values, prepare=True, binary=True)
                    self.down_since = None
                    return [] if cursor.rownumber is None else cursor.fetchall()
            except JournalError as error:
                if not (self.identity and is_outage(error.__cause__)):
                    raise
                self.down_since = self.down_since or time.monotonic()
                since = min(since, self.down_since)
                if time.monotonic() - since > protocol.PATIENCE_SECONDS:
                    raise
                if is_hurried and not is_first_try:
                    raise JournalAwayError(str(error)) from error.__cause__
                if not (patient or is_first_try):
                    raise
            time.sleep(0 if is_first_try else 0.1)
            is_first_try = False

    def append_plain(self, claim: Claim, commit: bytes) -> bool:
        """Try to store a commit that changes nothing else. False if that fails in any way.

        It goes straight through libpq, since a cursor would cost more than the rest of the step.
        """
        values = [b"%d" % claim.number, b"%d" % claim.epoch, b"%d" % claim.commits, commit]
        with suppress(JournalError), self._writer.connection() as db:
            libpq = db.pgconn
            if db is not self._prepared:
                libpq.prepare(b"append", schema.PLAIN_APPEND)
                self._prepared = db
            libpq.send_query_prepared(b"append", values, param_formats=(0, 0, 0, 1))
            if not (libpq.flush() or has_news(db, _SLOW_SECONDS)):
                self.down_since = time.monotonic()
                return False
            return [result.command_tuples for result in iter(libpq.get_result, None)] == [1]
        return False
