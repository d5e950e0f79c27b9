"""The Postgres journal, which many machines can share.

An append is one round trip, and does not wait for the disk. While many runs are busy, or the
database is away, appends are held instead, and a thread sends them with the next sync.

A crash of Postgres can lose a run's last commits. Its owner finds out at the next append or sync
and stops, and what is stored is still a true beginning of the run. A crash can also lose a claim,
so epochs come from the clock rather than from counting: no two claims ever share one.
"""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from treadle.journal import ownership, protocol, statements
from treadle.journal.background import log
from treadle.journal.base import COPIED, SQLJournal
from treadle.journal.postgres import schema
from treadle.journal.postgres.database import Database
from treadle.journal.postgres.notifications import Broadcast, Listener, drained
from treadle.journal.protocol import (
    Claim,
    History,
    JournalAwayError,
    JournalKeyError,
    RunInfo,
    Status,
)
from treadle.journal.statements import Rows, Values
from treadle.support.errors import JournalError, RunOwnedError

_BUSY_RUNS, _RECENT = 8, 32
"""When this many runs made this many latest commits, they share round trips."""


def _epoch_after(seen: int) -> int:
    return max(seen + 1, time.time_ns()) + secrets.randbelow(1_000_000)


def _loss_of(claim: Claim) -> JournalError | None:
    """The error, if some of a claim's commits were lost rather than refused for a new owner."""
    return None if isinstance(claim.refusal, RunOwnedError) else claim.refusal


class PostgresJournal(SQLJournal):
    """A journal in the schema `treadle_journal` of the database at a URL."""

    # The database's clock judges a lease, since the machines' clocks may disagree.
    _LEASE_END = "SELECT float8 'infinity' FROM leases WHERE owner = runs.owner AND expires > now()"
    # With a plain =, the planner may take the order from the primary key, and scan every run.
    _LEADING_FILTER = "{0} = ANY(ARRAY[%({0})s::text])"
    _TERMS = "json_array_elements_text(%(terms)s::json)"
    _SEALED = {  # noqa: RUF012
        "commits": ("run", "position"),
        "snapshots": ("run",),
        "inbox": ("run", "token"),
        **SQLJournal._SEALED,
    }

    def __init__(self, url: str) -> None:
        self._db = Database(url, probe=self.sync)
        super().__init__()

    def _start_afresh(self) -> None:
        super()._start_afresh()
        token, pool = secrets.token_hex(8), self._db.pool
        self._me = f"{token} {self._me}"
        self._claiming = threading.Lock()
        """Held while the database may have a claim that `_claims` does not yet."""
        self._unsynced: dict[int, Claim] = {}
        """The claims, by epoch, whose latest commits the next sync is to check."""
        self._ended: deque[Claim] = deque()
        """These are checked too, even if they have been released."""
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._held: deque[tuple[Claim, Values]] = deque()
        """The commits that the next sync is to send."""
        self._holding = threading.Lock()
        self._to_notify: set[str] = set()
        self._renewed = 0.0
        self._listener = Listener(
            pool, schema.INBOX_CHANNEL, lambda: self._claims, self._notify, self._maintain
        )
        self._live = Broadcast(pool, token, self._seal, self._unseal)

    def __str__(self) -> str:
        return self._db.pool.name

    def _process_of(self, owner: str) -> str:
        _token, process = owner.split(" ", 1)
        return process

    def _rows(self, query: str, values: Values, *, patient: bool = True) -> Rows:
        return self._db.run(query, values, patient=patient)

    def _update(self, statement: str, values: Values) -> bool:
        return bool(self._db.run(f"{statement} RETURNING true", values, patient=False))

    def _update_many(self, statement: str, rows: Sequence[Values]) -> int:
        with self._db.pool.connection() as db, db.cursor() as cursor:
            cursor.executemany(statement, rows)
            return cursor.rowcount

    def identity(self) -> str:
        """A random id that is the same from every machine. This makes the journal if need be."""
        if self._db.identity is None:
            self._db.run("SELECT", {}, create=True)
        return str(self._db.identity)

    @contextmanager
    def hold(self, *, create: bool = True) -> Iterator[None]:
        if create:
            self.identity()
        self._unlock()
        yield

    # Owning runs

    def _add(self, run: RunInfo, first_commit: bytes, owner: str | None) -> Claim | None:
        epoch, urgent = _epoch_after(0), owner is not None
        self.identity()
        self._unlock(to_write=True)
        values = self._new_row(run, owner, epoch) | {"data": self._seal(first_commit)}
        rows = self._db.run(schema.ADD, values, urgent=urgent)
        for number, is_mine, _ in rows or self._db.run(schema.ADDED, values, urgent=urgent):
            if is_mine:
                return Claim(run.run_id, number, epoch, commits=1)
        return None

    def create(self, run: RunInfo, first_commit: bytes) -> Claim | None:
        with self._claiming:
            if claim := self._add(run, first_commit, self._me):
                self._keep(claim)
                self._unsynced[claim.epoch] = claim
            return claim

    def claim(self, run_id: str, *, force: bool = False) -> tuple[Claim, History]:
        self._unlock(to_write=True)
        with self._claiming:
            rows: Rows = []
            while not rows:  # another process claimed it between the two statements
                run, seen = self._find(run_id, unowned=not force)
                epoch = _epoch_after(seen)
                values = {"me": self._me, "now": time.time(), "number": run.number}
                rows = self._db.run(schema.CLAIM, values | {"seen": seen, "epoch": epoch})
            [(commits,)] = rows
            claim = Claim(run_id, run.number, epoch, commits)
            self._keep(claim)
        try:
            history = self.read(run_id)
            if self.inbox(run_id):
                self._to_notify.add(run_id)
        except JournalError:
            self.release(claim)
            raise
        return claim, history

    def _keep(self, claim: Claim) -> None:
        self._forget(claim.run_id)
        self._claims[claim.run_id] = claim
        self._listener.request()

    def _forget(self, run_id: str) -> None:
        if claim := self._claims.pop(run_id, None):
            self._unsynced.pop(claim.epoch, None)

    def release(self, claim: Claim) -> None:
        with self._claiming:
            if not self._holds(claim):
                return
            self._forget(claim.run_id)
        try:
            values = {"number": claim.number, "epoch": claim.epoch}
            with protocol.in_a_hurry():
                self._db.run(statements.RELEASE, values, urgent=True)
        except JournalError as error:  # the next renewal lets it go, or else the lease ends
            log.debug("%s", error)

    def _maintain(self, is_new: bool) -> None:
        """Keep the lease, and look for the messages and losses that no notification told of."""
        if is_new or time.monotonic() - self._renewed > ownership.LEASE_SECONDS / 3:
            with self._claiming:
                values = {"me": self._me, "epochs": [c.epoch for c in self._claims.values()]}
                rows = self._db.run(schema.RENEW, values, patient=False)
                self._to_notify.update(run_id for [run_id] in rows)
            self._renewed = time.monotonic()
            self.sync()
        with suppress(JournalKeyError):  # the next commit raises it
            self._unlock(patient=False)
        for run_id in [self._to_notify.pop() for _ in range(len(self._to_notify))]:
            self._notify(run_id)

    def _notify(self, run_id: str) -> None:
        """Have a run read its inbox, now or as soon as its owner in this process is ready."""
        claim = self._claims.get(run_id)
        if claim and (notify := claim.on_mail):
            notify()
        elif claim or self._claiming.locked() or run_id in self._claims:
            self._to_notify.add(run_id)

    # Commits

    def append(
        self,
        claim: Claim,
        commit: bytes,
        status: Status | None = None,
        snapshot: bytes | None = None,
        read_mail: int | None = None,
    ) -> None:
        if claim.refusal or not self._holds(claim):
            raise claim.refusal or protocol.taken_over(claim.run_id)
        commit, snapshot = self._seal(commit), snapshot and self._seal(snapshot)
        is_plain = not (status or snapshot or read_mail or self._db.down_since or claim.is_behind)
        self._recent.append(claim.number)
        is_busy = is_plain and len(set(self._recent)) >= _BUSY_RUNS
        if is_plain and not is_busy and self._db.append_plain(claim, commit):
            claim.commits += 1
            self._unsynced[claim.epoch] = claim
            return
        values: Values = {"number": claim.number, "epoch": claim.epoch, "position": claim.commits}
        values |= {"status": status, "snapshot": snapshot, "read_mail": read_mail}
        values |= {"data": commit, "now": time.time()}
        if not (claim.is_behind or is_busy):
            with suppress(JournalAwayError), protocol.in_a_hurry():
                return self._send(claim, values, urgent=True)
        with self._holding:
            claim.commits, claim.is_behind = claim.commits + 1, True
            self._held.append((claim, values))
        self.sync()

    def _send(self, claim: Claim, values: Values, *, urgent: bool = False) -> None:
        """Store a commit of any kind, or find out why it can't be stored."""
        if not self._db.run(schema.APPEND, values, urgent=urgent):
            [(is_taken, is_there)] = self._db.run(schema.APPENDED, values) or [(False, False)]
            if not is_there:  # else only the reply to an earlier try was lost
                raise protocol.taken_over(claim.run_id) if is_taken else self._loss(claim.run_id)
        with self._holding:
            claim.commits = max(claim.commits, values["position"] + 1)
        self._unsynced[claim.epoch] = claim
        if values["status"] in protocol.FINAL:
            self._ended.append(claim)

    def _loss(self, run_id: str) -> JournalError:
        return JournalError(
            f"{self} crashed or failed over, and lost the last commits of run {run_id!r}. What was "
            "synced is intact. Resume the runs that this stopped."
        )

    def _send_held(self) -> None:
        """Send the held commits. The runs' first ones, if they are plain, share a statement."""
        held = drained(self._held)
        firsts = {claim.number: values for claim, values in reversed(held) if self._holds(claim)}
        plain = [
            each
            for each in firsts.values()
            if not (each["status"] or each["snapshot"] or each["read_mail"])
        ]
        taken: set[int] = set()
        if plain:
            names = ("number", "epoch", "position", "data")
            with suppress(JournalError):  # each is then sent by itself, which finds out why
                columns = {name: [each[name] for each in plain] for name in names}
                taken = {run for [run] in self._db.run(schema.APPEND_MANY, columns, patient=False)}
        for claim, values in held:
            if self._holds(claim) and not claim.refusal:
                try:
                    if not (claim.number in taken and values is firsts[claim.number]):
                        self._send(claim, values)
                except JournalError as error:
                    claim.refusal = error
                self._unsynced[claim.epoch] = claim
            with self._holding:
                claim.is_behind = values["position"] + 1 < claim.commits

    def _flush(self) -> None:
        """No caller of `sync` says whose commits it waits for, so all fail if any are lost."""
        self._send_held()
        claims = [claim for key in list(self._unsynced) if (claim := self._unsynced.pop(key, None))]
        claims += drained(self._ended)
        try:
            self._check_on_disk(claims)
        except JournalError:  # the next sync checks them again, so a loss lasts until its release
            self._unsynced |= {claim.epoch: claim for claim in filter(self._holds, claims)}
            raise

    def _check_on_disk(self, unsynced: list[Claim]) -> None:
        with self._holding:  # the flush that follows a held commit checks its run
            claims = [claim for claim in unsynced if not (claim.is_behind or claim.refusal)]
            positions = [claim.commits - 1 for claim in claims]
        values = {
            "me": self._me,
            "numbers": [claim.number for claim in claims],
            "positions": positions,
            "epochs": [claim.epoch for claim in claims],
        }
        [(_, missing)] = self._db.run(schema.SYNC, values)
        lost = [claim for claim in claims if claim.epoch in missing]
        for claim in lost:
            claim.refusal = self._loss(claim.run_id)
            self._notify(claim.run_id)  # a run that waits finds out by reading its inbox
        for claim in (*lost, *filter(self._holds, unsynced)):
            if error := _loss_of(claim):
                raise error

    def _read(self, run_id: str, start: int, limit: int, *, with_snapshot: bool) -> History:
        wanted = {"start": start, "limit": limit, "with_snapshot": with_snapshot}
        rows = self._rows_of_run(schema.READ, run_id, **wanted)
        snapshot = None
        match rows:
            case [(position, data), *commits] if position < 0:
                start, snapshot, rows = -position, data, commits
        for expected, (position, _) in enumerate(rows, start):
            if position != expected:
                raise JournalError(
                    f"The journal {self} is damaged (commit {expected} of run {run_id!r} is "
                    "missing), and was left as it is. Restore it from a backup."
                )
        return self._unsealed(snapshot, (data for _, data in rows))

    def erase(self, run_ids: Collection[str], *, scrub: bool = True) -> None:
        is_erased = False
        while not is_erased:  # one was claimed between the look and the erasing
            found = [self._find(run_id, unowned=True) for run_id in set(run_ids)]
            epochs = {run.number: epoch for run, epoch in found}
            values = {"numbers": [*epochs], "epochs": [*epochs.values()]}
            [(is_erased,)] = self._db.run(schema.ERASE, values)
        self._drop_sessions(run.session for run, _ in found)

    def scrub(self, *, thoroughly: bool = False) -> None:
        """Postgres reuses the space of old rows by itself. To rewrite a table would lock it."""

    # Copies

    @contextmanager
    def export(self) -> Iterator[Callable[[str], Iterable[Any]]]:
        def rows_of(table: str) -> Iterator[Any]:
            unread = " WHERE data IS NOT NULL" * (table == "inbox")
            return db.cursor(binary=True).stream(f"SELECT {COPIED[table]} FROM {table}{unread}")

        self._db.run("SELECT", {})  # which refuses a database that has no journal
        with self._db.pool.connection() as db, db.transaction():
            db.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")
            yield rows_of

    def load(self, rows_of: Callable[[str], Iterable[Any]]) -> None:
        self.identity()
        with self._db.pool.connection() as db, db.transaction():
            for table, columns in COPIED.items():
                rows = rows_of(table)
                if table in ("runs", "commits"):
                    columns, rows = f"{columns}, epoch", ((*row, 1) for row in rows)
                elif table == "inbox":
                    columns, rows = f"{columns}, token", ((*row, row[1]) for row in rows)
                with db.cursor().copy(f"COPY {table} ({columns}) FROM STDIN") as copy:
                    for row in rows:
                        copy.write_row(row)
            db.execute(schema.AFTER_LOADING)

    # The queue

    def enqueue(self, run: RunInfo, first_commit: bytes) -> bool:
        return self._add(run, first_commit, None) is not None

    def park(self, claim: Claim, until: float | None, letters: int) -> bool:
        values = {"number": claim.number, "epoch": claim.epoch, "position": claim.commits}
        for [is_parked] in self._db.run(
            schema.PARK, {**values, "until": until, "letters": letters}
        ):
            return bool(is_parked)
        _, epoch = self._find(claim.run_id)
        raise protocol.taken_over(claim.run_id) if epoch > claim.epoch else self._loss(claim.run_id)

    def due(self, names: Collection[str], now: float, limit: int) -> list[RunInfo]:
        leases = self._db.run("SELECT owner FROM leases WHERE expires > now()", {}, patient=False)
        owners = {owner for [owner] in leases} - {self._me}
        is_due, values = statements.is_due(names, now)
        values["others"] = [o for o in owners if ownership.is_alive(self._process_of(o), math.inf)]
        values["mine"] = [claim.epoch for claim in self._claims.copy().values()]
        query = f"""{self._select(is_due)} AND coalesce(owner, '') <> ALL(%(others)s)
            AND epoch <> ALL(%(mine)s::bigint[]) AND {statements.IS_ITS_TURN}
            {statements.BY_TURN} LIMIT %(limit)s"""
        runs = map(self._info, self._db.run(query, values | {"limit": limit}, patient=False))
        return [run for run in runs if not run.owner]

    def deliver(self, run_id: str, message: bytes, *, sync: bool = True) -> str | None:
        """A message is always synced, since no later `sync` could tell that it was lost."""
        self._unlock(to_write=True)
        values = {"run_id": run_id, "token": secrets.randbits(63), "data": self._seal(message)}
        statement = "SELECT * FROM deliver(%(run_id)s, %(token)s, %(data)s, %(now)s)"
        [(refusal, woken)] = self._db.run(statement, values | {"now": time.time()})
        if refusal == "unknown":
            raise protocol.no_such_run(run_id, self)
        if refusal:
            raise protocol.already_ended(run_id, refusal)
        return str(woken) if woken else None

    def inbox(self, run_id: str) -> list[tuple[int, bytes]]:
        if (claim := self._claims.get(run_id)) and (error := _loss_of(claim)):
            raise error
        return super().inbox(run_id)

    # The outbox of a cluster, which tells Temporal of each run that is due

    def take_unsent(self, names: Collection[str], limit: int, seconds: float, ahead: int) -> Rows:
        """Give the id and the name of up to `limit` due runs that have no owner.

        None is given again, to any process, for `seconds` or until its due time changes. Of a
        name's runs that have yet to begin, only the oldest `ahead` are given.
        """
        values = {"names": [*names], "limit": limit, "seconds": seconds, "ahead": ahead}
        return self._db.run(schema.TAKE_UNSENT, values | {"now": time.time()}, patient=False)

    def acknowledge(self, run_ids: Collection[str], seconds: float) -> None:
        """Have `take_unsent` leave these runs alone for `seconds` from now."""
        self._db.run(schema.ACKNOWLEDGE, {"run_ids": [*run_ids], "seconds": seconds}, patient=False)
