"""The Postgres journal, which many machines can share.

An append is one round trip, and does not wait for the disk. While many runs are busy, or the
database is away, appends are held instead, and a thread sends them with the next sync.
A crash of Postgres can lose a
run's last commits. Its owner finds out at the next append or sync and stops, and what is stored is
still a true beginning of the run. A crash can also lose a claim, so epochs come from the clock
rather than from counting: no two claims ever share one.
"""

import logging
import os
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import asdict
from typing import Any
from weakref import WeakValueDictionary

from treadle.journal import ownership, protocol
from treadle.journal.postgres import schema
from treadle.journal.protocol import Claim, History, JournalAwayError, RunInfo, Status
from treadle.support.errors import JournalError, RunOwnedError
from treadle.support.postgres import Pool, has_news, is_outage

_CROWD, _RECENT = 8, 32
"""When this many runs made this many latest commits, they share round trips."""
_SLOW_SECONDS = 0.25
"""A commit that takes longer is finished off the event loop."""

Rows = list[tuple[Any, ...]]
Runs = list[RunInfo]

_RUNS = """
SELECT run_id, workflow, input, parent, status, created, updated, owner, served, due, letters,
    problem, number, epoch, (SELECT expires > now() FROM leases WHERE owner = runs.owner)
FROM runs"""
_READ = """
SELECT piece.position, piece.data FROM runs
LEFT JOIN snapshots ON snapshots.run = number AND %(with_snapshot)s
LEFT JOIN LATERAL (
    SELECT -snapshots.commits, snapshots.data WHERE snapshots.data IS NOT NULL
    UNION ALL SELECT position, data FROM commits
    WHERE run = number AND position >= coalesce(snapshots.commits, %(start)s)
) piece (position, data) ON true
WHERE run_id = %(run_id)s ORDER BY 1"""
_INBOX = """
SELECT id, data FROM runs LEFT JOIN inbox ON run = number AND data IS NOT NULL
WHERE run_id = %(run_id)s ORDER BY id"""
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

_log = logging.getLogger("treadle")
_journals: WeakValueDictionary[str, "PostgresJournal"] = WeakValueDictionary()


def journal_at(url: str) -> "PostgresJournal":
    """This process's one journal object for a URL, so that its runs share connections and syncs."""
    return _journals.get(url) or _journals.setdefault(url, PostgresJournal(url))


def _forget_the_parents_work() -> None:
    for journal in _journals.values():
        journal._start_afresh()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_the_parents_work)


def _epoch_after(seen: int) -> int:
    return max(seen + 1, time.time_ns()) + secrets.randbelow(1_000_000)


class PostgresJournal:
    def __init__(self, url: str) -> None:
        self._pool = Pool(url, error=JournalError, prepare=schema.set_up)
        # Appends are made on the event loop, so they never queue behind reads and syncs.
        self._writer = Pool(url, error=JournalError, prepare=schema.set_up, size=1)
        self._prepared: object = None
        """The connection that knows the plain append."""
        self._identity: str | None = None
        self._down_since: float | None = None
        self._start_afresh()

    def _start_afresh(self) -> None:
        from treadle.journal.postgres.threads import Broadcast, Chore, Listener

        token = secrets.token_hex(8)
        self._me = f"{token} {ownership.this_process()}"
        self._claims: dict[str, Claim] = {}
        self._claiming = threading.Lock()
        """Held while the database may have a claim that `_claims` does not yet."""
        self._unsynced: dict[str, Claim] = {}
        self._ended: deque[Claim] = deque()
        """Checked by the next sync even if they have been released."""
        self._lost: dict[str, tuple[Claim, JournalError]] = {}
        self._recent: deque[int] = deque(maxlen=_RECENT)
        self._held: list[tuple[Claim, dict[str, Any]]] = []
        """Commits made in a crowd, or while the database was away, which the next sync sends."""
        self._holding = threading.Lock()
        self._mailed: set[str] = set()
        self._next_sync: Future[None] | None = None
        self._renewed = 0.0
        self._syncing = Chore(self._sync)
        self._tending = Listener(
            self._pool, schema.MAIL, lambda: self._claims, self._announce, self._tend
        )
        self._live = Broadcast(self._pool, token)

    def __str__(self) -> str:
        return self._pool.name

    def _ask(
        self,
        statement: str,
        values: dict[str, Any],
        *,
        pool: Pool | None = None,
        create: bool = False,
        patient: bool = True,
    ) -> Rows:
        """Run a statement, again if the connection breaks. If `patient`, wait out a restart."""
        for name, value in values.items():
            if type(value) is str:  # Postgres refuses these, and no run's id has one
                values[name] = _NOT_TEXT.sub("\x1a", value)
        is_hurried, since, is_first_try = protocol.is_hurried(), float("inf"), True
        if (
            is_hurried
            and time.monotonic() - (self._down_since or -since) < protocol.PATIENCE_SECONDS
        ):
            self.sync()  # which finds out when it is back
            raise JournalAwayError(
                f"Can't use {self}. Check that Postgres is running and writable."
            )
        while True:
            try:
                with (pool or self._pool).connection() as db:
                    self._identity = self._identity or schema.identify(db, str(self), create=create)
                    if self._identity is None:
                        raise protocol.MissingJournalError(
                            f"There is no journal in {self} yet. Check the database's name."
                        )
                    cursor = db.execute(statement, values, prepare=True, binary=True)
                    self._down_since = None
                    return [] if cursor.rownumber is None else cursor.fetchall()
            except JournalError as error:
                if not (self._identity and is_outage(error.__cause__)):
                    raise
                self._down_since = self._down_since or time.monotonic()
                since = min(since, self._down_since)
                if time.monotonic() - since > protocol.PATIENCE_SECONDS:
                    raise
                if is_hurried and not is_first_try:
                    raise JournalAwayError(str(error)) from error.__cause__
                if not (patient or is_first_try):
                    raise
            time.sleep(0 if is_first_try else 0.1)
            is_first_try = False

    def identity(self) -> str:
        """A random id that is the same from every machine. This makes the journal if need be."""
        if self._identity is None:
            self._ask("SELECT", {}, create=True)
        return str(self._identity)

    @contextmanager
    def hold(self) -> Iterator[None]:
        self.identity()
        yield

    # Owning runs

    def _add(self, run: RunInfo, first_commit: bytes, me: str | None) -> Claim | None:
        now, epoch = time.time(), _epoch_after(0)
        due = None if run.served is None else now
        values = asdict(run) | {"me": me, "now": now, "due": due, "epoch": epoch}
        pool = self._writer if me else self._pool
        rows = self._ask(schema.ADD, values | {"data": first_commit}, pool=pool, create=True)
        rows = rows or [row for row in self._ask(schema.ADDED, values, pool=pool) if row[1]]
        return Claim(run.run_id, rows[0][0], epoch, commits=1) if rows else None

    def create(self, run: RunInfo, first_commit: bytes) -> Claim | None:
        with self._claiming:
            if claim := self._add(run, first_commit, self._me):
                self._keep(claim)
                self._unsynced[run.run_id] = claim
            return claim

    def enqueue(self, run: RunInfo, first_commit: bytes) -> bool:
        return self._add(run, first_commit, None) is not None

    def claim(self, run_id: str, *, force: bool = False) -> tuple[Claim, History]:
        with self._claiming:
            rows: Rows = []
            while not rows:  # another process claimed it between the two statements
                run, seen = self._find(run_id)
                if run.owner and not force:
                    raise protocol.owned(run_id, run.owner)
                epoch = _epoch_after(seen)
                values = {"me": self._me, "now": time.time(), "number": run.number}
                rows = self._ask(schema.CLAIM, values | {"seen": seen, "epoch": epoch})
            claim = Claim(run_id, run.number, epoch, commits=rows[0][0])
            self._keep(claim)
        try:
            history = self.read(run_id)
            if self.inbox(run_id):
                self._mailed.add(run_id)
        except JournalError:
            self.release(claim)
            raise
        return claim, history

    def _keep(self, claim: Claim) -> None:
        self._forget(claim.run_id)
        self._claims[claim.run_id] = claim
        self._tending.ask()

    def _forget(self, run_id: str) -> None:
        self._claims.pop(run_id, None)
        self._unsynced.pop(run_id, None)
        self._lost.pop(run_id, None)

    def _holds(self, claim: Claim) -> bool:
        return self._claims.get(claim.run_id) is claim

    def release(self, claim: Claim) -> None:
        with self._claiming:
            if not self._holds(claim):
                return
            self._forget(claim.run_id)
        try:
            values = {"number": claim.number, "epoch": claim.epoch}
            with protocol.in_a_hurry():
                self._ask(schema.RELEASE, values, pool=self._writer)
        except JournalError as error:  # the next renewal lets it go, or else the lease ends
            _log.debug("%s", error)

    def park(self, claim: Claim, until: float | None, letters: int) -> bool:
        values = {"number": claim.number, "epoch": claim.epoch, "position": claim.commits}
        if rows := self._ask(schema.PARK, {**values, "until": until, "letters": letters}):
            return bool(rows[0][0])
        is_taken = self._find(claim.run_id)[1] > claim.epoch
        raise protocol.taken_over(claim.run_id) if is_taken else self._loss(claim.run_id)

    def postpone(
        self, run_id: str, until: float, problem: str | None = None, *, seen: RunInfo | None = None
    ) -> bool:
        values = {"run_id": run_id, "until": until, "problem": problem}
        as_seen = {"due": seen and seen.due, "letters": seen and seen.letters}
        return bool(self._ask(schema.POSTPONE, {**values, **as_seen}, patient=False))

    # The outbox of a cluster, which tells Temporal of each run that is due

    def take_unsent(self, names: Collection[str], limit: int, seconds: float, ahead: int) -> Rows:
        """The id and name of due runs with no owner. None is given again, to any process, for
        `seconds` or until its due time changes. Of a name's runs that have yet to begin, only the
        oldest `ahead` are given."""
        values = {"names": [*names], "limit": limit, "seconds": seconds, "ahead": ahead}
        return self._ask(schema.TAKE_UNSENT, values | {"now": time.time()}, patient=False)

    def acknowledge(self, run_ids: Collection[str], seconds: float) -> None:
        """Have `take_unsent` leave these runs alone for `seconds` from now."""
        self._ask(schema.ACKNOWLEDGE, {"run_ids": [*run_ids], "seconds": seconds}, patient=False)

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
            raise protocol.taken_over(claim.run_id)
        is_plain = not (status or snapshot or read_mail or self._down_since or claim.is_behind)
        self._recent.append(claim.number)
        is_crowded = is_plain and len(set(self._recent)) >= _CROWD
        if is_plain and not is_crowded and self._append_quickly(claim, commit):
            claim.commits += 1
            self._unsynced[claim.run_id] = claim
            return
        values = {"number": claim.number, "epoch": claim.epoch, "position": claim.commits}
        change = {"status": status, "snapshot": snapshot, "read_mail": read_mail}
        both = {**values, **change, "data": commit, "now": time.time()}
        if not (claim.is_behind or is_crowded):
            with suppress(JournalAwayError), protocol.in_a_hurry():
                return self._append_surely(claim, both, self._writer)
        with self._holding:
            claim.commits, claim.is_behind = claim.commits + 1, True
            self._held.append((claim, both))
        self.sync()

    def _append_surely(self, claim: Claim, values: dict[str, Any], pool: Pool) -> None:
        if not self._ask(schema.APPEND, values, pool=pool):
            [(is_taken, is_there)] = self._ask(schema.APPENDED, values) or [(False, False)]
            if not is_there:  # else only the reply to an earlier try was lost
                raise protocol.taken_over(claim.run_id) if is_taken else self._loss(claim.run_id)
        with self._holding:
            claim.commits = max(claim.commits, values["position"] + 1)
        self._unsynced[claim.run_id] = claim
        if values["status"] in protocol.FINAL:
            self._ended.append(claim)

    def _append_quickly(self, claim: Claim, commit: bytes) -> bool:
        """A plain commit, straight through libpq: a cursor would cost more than the rest of the
        step. If it fails in any way, the full statement is tried and finds out why."""
        values = [b"%d" % claim.number, b"%d" % claim.epoch, b"%d" % claim.commits, commit]
        with suppress(JournalError), self._writer.connection() as db:
            libpq = db.pgconn
            if db is not self._prepared:
                libpq.prepare(b"append", schema.PLAIN_APPEND)
                self._prepared = db
            libpq.send_query_prepared(b"append", values, param_formats=(0, 0, 0, 1))
            if not (libpq.flush() or has_news(db, _SLOW_SECONDS)):
                self._down_since = time.monotonic()
                return False
            return [result.command_tuples for result in iter(libpq.get_result, None)] == [1]
        return False

    def _loss(self, run_id: str) -> JournalError:
        return JournalError(
            f"{self} crashed or failed over, and lost the last commits of run {run_id!r}. What was "
            "synced is intact. Resume the runs that this stopped."
        )

    def sync(self) -> Future[None]:
        with self._holding:
            if self._next_sync is None:
                self._next_sync = Future()
                self._next_sync.set_running_or_notify_cancel()
                self._syncing.ask()
            return self._next_sync

    def _sync(self) -> None:
        """One flush for all that have asked. None can tell whose commits it waits for, so all
        fail if any run's are lost."""
        with self._holding:
            done, self._next_sync, held, self._held = self._next_sync, None, self._held, []
        self._send(held)
        if done:
            try:
                self._flush()
            except JournalError as error:
                done.set_exception(error)
            else:
                done.set_result(None)

    def _send(self, held: list[tuple[Claim, dict[str, Any]]]) -> None:
        """Each run's first commit, if it is plain, goes in one statement with the others'."""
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
                taken = {run for [run] in self._ask(schema.APPEND_MANY, columns, patient=False)}
        for claim, values in held:
            try:
                if claim.number in taken and values is firsts[claim.number]:
                    self._unsynced[claim.run_id] = claim
                elif self._holds(claim) and not (claim.refusal or claim.run_id in self._lost):
                    self._append_surely(claim, values, self._pool)
            except RunOwnedError as error:
                claim.refusal = error
                self._unsynced.pop(claim.run_id, None)
            except JournalError as error:
                self._lost[claim.run_id] = claim, error
            with self._holding:
                claim.is_behind = values["position"] + 1 < claim.commits

    def _flush(self) -> None:
        claims = [claim for run in list(self._unsynced) if (claim := self._unsynced.pop(run, None))]
        claims += [self._ended.popleft() for _ in range(len(self._ended))]
        with self._holding:  # the flush that follows a held commit checks its run
            claims = [claim for claim in claims if not (claim.is_behind or claim.refusal)]
            positions = [claim.commits - 1 for claim in claims]
        values = {
            "me": self._me,
            "numbers": [claim.number for claim in claims],
            "positions": positions,
            "epochs": [claim.epoch for claim in claims],
        }
        try:
            [(_, missing)] = self._ask(schema.SYNC, values)
        except JournalError:
            self._unsynced |= {claim.run_id: claim for claim in filter(self._holds, claims)}
            raise
        lost = [claim for claim in claims if claim.epoch in missing]
        for claim in filter(self._holds, lost):
            self._lost[claim.run_id] = claim, self._loss(claim.run_id)
            self._announce(claim.run_id)  # a run that waits finds out by reading its mail
        if lost:
            raise self._loss(lost[0].run_id)
        for claim, error in self._lost.copy().values():
            if self._holds(claim):
                raise error

    def _read(self, run_id: str, start: int, *, with_snapshot: bool) -> History:
        values = {"run_id": run_id, "start": start, "with_snapshot": with_snapshot}
        rows = self._about(run_id, _READ, values)
        snapshot = None
        if rows and rows[0][0] < 0:
            start, snapshot = -rows[0][0], rows.pop(0)[1]
        for expected, (position, _) in enumerate(rows, start):
            if position != expected:
                raise JournalError(
                    f"The journal {self} is damaged (commit {expected} of run {run_id!r} is "
                    "missing), and was left as it is. Restore it from a backup."
                )
        return History(snapshot, [data for _, data in rows])

    def read(self, run_id: str, *, whole: bool = False) -> History:
        return self._read(run_id, 0, with_snapshot=not whole)

    def tail(self, run_id: str, start: int) -> list[bytes]:
        return self._read(run_id, start, with_snapshot=False).commits

    def _about(self, run_id: str, query: str, values: dict[str, Any]) -> Rows:
        """The rows of a query that gives none for an unknown run, and one of nulls for nothing."""
        if not (rows := self._ask(query, values)):
            raise protocol.no_such_run(run_id, self)
        return [] if rows[0][0] is None else rows

    # Mail and live events

    def deliver(self, run_id: str, message: bytes, *, sync: bool = True) -> str | None:
        """Always synced: with no claim to check, a later `sync` couldn't tell that it was lost."""
        values = {"run_id": run_id, "token": secrets.randbits(63), "data": message}
        statement = "SELECT * FROM deliver(%(run_id)s, %(token)s, %(data)s, %(now)s)"
        [(refusal, woken)] = self._ask(statement, values | {"now": time.time()})
        if refusal == "unknown":
            raise protocol.no_such_run(run_id, self)
        if refusal:
            raise protocol.already_ended(run_id, refusal)
        return str(woken) if woken else None

    def inbox(self, run_id: str) -> list[tuple[int, bytes]]:
        if (lost := self._lost.get(run_id)) and self._holds(lost[0]):
            raise lost[1]
        return self._about(run_id, _INBOX, {"run_id": run_id})

    def _announce(self, run_id: str) -> None:
        claim = self._claims.get(run_id)
        if claim and (notify := claim.on_mail):
            notify()
        elif claim or self._claiming.locked() or run_id in self._claims:
            self._mailed.add(run_id)  # its owner is not ready yet

    def _tend(self, is_new: bool) -> None:
        """Keep the lease, and look for the mail and the losses that no notification told of."""
        if is_new or time.monotonic() - self._renewed > ownership.LEASE_SECONDS / 3:
            with self._claiming:
                values = {"me": self._me, "epochs": [c.epoch for c in self._claims.values()]}
                self._mailed.update(run for [run] in self._ask(schema.RENEW, values, patient=False))
            self._renewed = time.monotonic()
            self.sync()
        for run_id in [self._mailed.pop() for _ in range(len(self._mailed))]:
            self._announce(run_id)

    def publish(self, run_id: str, message: bytes) -> None:
        self._live.publish(run_id, message)

    def subscribe(
        self, run_id: str, receive: Callable[[bytes], None]
    ) -> AbstractContextManager[object]:
        return self._live.subscribe(run_id, receive)

    # Facts

    def _is_alive(self, holder: str) -> bool:
        """Of one whose lease the database finds good: this machine may know that it has died."""
        return ownership.is_alive(holder.partition(" ")[2], float("inf"))

    def _info(self, row: tuple[Any, ...]) -> RunInfo:
        *facts, epoch, has_lease = row
        holder = facts[7]
        if holder == self._me:
            is_live = (claim := self._claims.get(facts[0])) and claim.epoch == epoch
        else:
            is_live = has_lease and self._is_alive(holder)
        facts[7] = ownership.describe(holder.partition(" ")[2]) if is_live else None
        return RunInfo(*facts)

    def _find(self, run_id: str) -> tuple[RunInfo, int]:
        [row] = self._about(run_id, f"{_RUNS} WHERE run_id = %(run_id)s", {"run_id": run_id})
        return self._info(row), row[-2]

    def info(self, run_id: str) -> RunInfo:
        return self._find(run_id)[0]

    def due(self, names: Collection[str], now: float, limit: int) -> Runs:
        leases = self._ask("SELECT owner FROM leases WHERE expires > now()", {}, patient=False)
        others = [holder for [holder] in leases if holder != self._me and self._is_alive(holder)]
        query = f"""{_RUNS} WHERE {schema.IS_DUE} AND coalesce(owner, '') <> ALL(%(others)s)
            AND epoch <> ALL(%(mine)s::bigint[]) ORDER BY due LIMIT %(limit)s"""
        values = {"names": [*names], "now": now, "limit": limit, "others": others}
        values["mine"] = [claim.epoch for claim in self._claims.copy().values()]
        runs = map(self._info, self._ask(query, values, patient=False))
        return [run for run in runs if not run.owner]

    def backlog(self, names: Collection[str], now: float) -> int:
        query = f"SELECT count(*) FROM runs WHERE {schema.IS_DUE}"
        query += " AND NOT (status = 'waiting' AND owner IS NOT NULL)"
        return int(self._ask(query, {"names": [*names], "now": now}, patient=False)[0][0])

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
    ) -> Runs:
        equal = {
            "parent": parent is not None and "%(parent)s",
            "served": served is not None and "name",
            "status": status is not None and "%(status)s",
        }
        others = {
            "run_id >= %(prefix)s AND run_id < %(after)s": prefix,
            "parent IS NULL": top,
            "number < %(before)s": before is not None,
        }
        tests = [test for test, is_wanted in others.items() if is_wanted]
        order = "number DESC LIMIT %(limit)s"
        lead = next((column for column, value in equal.items() if value), None)
        if lead:  # so that only its index gives the order: else a rare value scans every run
            tests.append(f"{lead} = ANY(ARRAY[{equal.pop(lead)}::text])")
        tests += [f"{column} = {value}" for column, value in equal.items() if value]
        where = " AND ".join(tests) or "true"
        query = f"{_RUNS} WHERE {where} ORDER BY {f'{lead} DESC, ' if lead else ''}{order}"
        if served is not None:  # a page for each name, merged
            query = f"SELECT r.* FROM unnest(%(names)s::text[]) name, LATERAL ({query}) r"
            query += f" ORDER BY {order}"
        values = {"status": status, "parent": parent, "before": before, "limit": limit}
        rest = {"prefix": prefix, "after": prefix + chr(0x10FFFF), "names": [*set(served or ())]}
        return [self._info(row) for row in self._ask(query, {**values, **rest})]

    def erase(self, run_ids: Collection[str]) -> None:
        statement = "SELECT erase(%(numbers)s::bigint[], %(epochs)s::bigint[])"
        while True:  # until none is claimed between the look and the erasing
            epochs = {}
            for run, epoch in map(self._find, set(run_ids)):
                if run.owner:
                    raise protocol.owned(run.run_id, run.owner)
                epochs[run.number] = epoch
            if self._ask(statement, {"numbers": [*epochs], "epochs": [*epochs.values()]})[0][0]:
                return
