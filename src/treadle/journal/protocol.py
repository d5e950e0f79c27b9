"""What a journal holds, and the protocols that every journal follows.

A run is a row of facts, a list of commits, at most one snapshot, and an inbox. Commits, snapshots
and messages are opaque to a journal: the engine writes and reads them.

A *served* run is one that a server or a worker is to drive, with the children that it starts. The
journal alone says when: the run's `due` time is set in the same transaction as what causes it, and
stays set while the run is driven, so that a dead owner's runs are still due.
"""

import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Literal, Protocol, TypedDict, Unpack, runtime_checkable

from treadle.support.errors import JournalError, RunOwnedError

FORMAT = 2
MAX_RUN_ID = 200
MAX_PRIORITY = 10
PATIENCE_SECONDS = 15.0
"""How long a run waits for a database that has gone away, before it is suspended."""

Status = Literal["running", "waiting", "completed", "failed", "cancelled"]
FINAL = ("completed", "cancelled")
ENDED = (*FINAL, "failed")
UNFINISHED: tuple[Status, ...] = ("running", "waiting")


@dataclass(frozen=True, slots=True)
class RunInfo:
    """The facts about a run that can be listed without reading its commits."""

    run_id: str
    workflow: str
    input: str
    """A fingerprint of the start event."""
    parent: str | None = None
    status: Status = "running"
    created: float = 0.0
    updated: float = 0.0
    """When the status last changed."""
    owner: str | None = None
    """The live process that drives the run."""
    served: str | None = None
    """The name of the workflow that a server drives it with."""
    due: float | None = None
    """Since when, or from when, a served run needs driving. None once it has ended."""
    letters: int = 0
    """How many messages a served run, and the children driven with it, have ever been sent."""
    problem: str | None = None
    """Why it could not be driven, until it is next claimed."""
    number: int = 0
    """Greater for a later run."""
    caller: str | None = None
    """The name of the caller for whom it runs."""
    session: str | None = None
    """The id of the session of which it is a turn."""
    priority: int = 0
    """Of the served runs that are due, those with the highest are driven first."""
    starts: float | None = None
    """The time before which a served run is not to begin."""
    origin: str | None = None
    """The id of the run that it was forked from."""
    tags: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class ScheduleInfo:
    """A rule for starting runs of a served workflow, and how far it has come."""

    name: str
    served: str
    cron: str
    timezone: str
    missed: str
    overlap: str
    priority: int
    data: bytes
    """The input and the tags of its runs."""
    next: float
    """The first occurrence that has been neither started nor skipped."""
    last_run: str | None = None
    problem: str | None = None


@dataclass(frozen=True, slots=True)
class SessionInfo:
    """A conversation. `key` is random, so it tells this from an erased one with the same id."""

    id: str
    key: str
    workflow: str
    served: str | None = None
    caller: str | None = None
    created: float = 0.0
    number: int = 0


@dataclass(frozen=True, slots=True)
class History:
    """A run's snapshot, if one was asked for and exists, and the commits after it."""

    snapshot: bytes | None
    commits: list[bytes]


@dataclass(slots=True)
class Claim:
    """The right to append to a run, until a later epoch takes it."""

    run_id: str
    number: int
    epoch: int
    commits: int
    on_mail: Callable[[], None] | None = None
    """Called, from any thread, while the run's inbox is not empty."""
    is_behind: bool = False
    """Commits of it are held, to be sent with others' or once the database is back."""
    refusal: JournalError | None = None
    """Why a commit that `append` accepted is not stored. If it was lost, every `sync` fails until
    the claim is released. If the run was taken over, none does, since other runs share them."""


class RunLog(Protocol):
    """Stores each run's facts and commits, and lets one owner at a time add to them."""

    def hold(self, *, create: bool = True) -> AbstractContextManager[object]:
        """Keep the journal open for the block, as a server does. `create` makes one that is
        missing."""

    def create(self, run: RunInfo, first_commit: bytes) -> Claim | None:
        """Store a new run and claim it; None if the id is taken. A served run is due now."""

    def claim(self, run_id: str, *, force: bool = False) -> tuple[Claim, History]:
        """Take over a run; `RunOwnedError` if it has a live owner, unless `force`.

        Its problem is cleared. A served run that has not ended becomes due, if it was not yet.
        """

    def append(
        self,
        claim: Claim,
        commit: bytes,
        status: Status | None = None,
        snapshot: bytes | None = None,
        read_mail: int | None = None,
    ) -> None:
        """Atomically add a commit, set status and snapshot, and drop messages up to `read_mail`.

        The commit survives a killed process, unless the journal holds it back: then the claim
        `is_behind` until a `sync` has stored it. A claim of an older epoch gets `RunOwnedError`.
        A status in `ENDED` clears `due`; another makes a served run due now if `due` was None.
        """

    def sync(self) -> Future[None]:
        """Resolves once all earlier writes would survive a power cut."""

    def release(self, claim: Claim) -> None:
        """Give a claim up. This never fails."""

    def read(self, run_id: str, *, whole: bool = False) -> History:
        """The snapshot and the tail after it or, with `whole`, every commit."""

    def tail(self, run_id: str, start: int, limit: int = 2**31 - 1) -> list[bytes]:
        """Up to `limit` commits after the first `start`. There may be none."""

    def info(self, run_id: str) -> RunInfo:
        """The facts about one run."""

    def erase(self, run_ids: Collection[str], *, scrub: bool = True) -> None:
        """Remove all trace of these runs; `RunOwnedError`, and no change, if one has an owner.

        A session goes with the last of its runs. Without `scrub`, call that method afterwards.
        """

    def scrub(self) -> None:
        """Remove what lingers of erased rows, where the database leaves that to its user."""

    def encrypt(self) -> int:
        """Put all data under the first key of `TREADLE_JOURNAL_KEY`; gives how many rows
        changed."""


class Filters(TypedDict, total=False):
    """Which runs to list. A run must pass all that are given."""

    status: Status | None
    parent: str | None
    served: Collection[str] | None
    caller: str | None
    session: str | None
    origin: str | None
    top: bool
    """Leave child runs out."""
    stuck: bool
    """Only those that have a problem."""
    prefix: str
    """How the id begins."""
    id_part: str
    """A part of the id, in any case."""
    terms: Collection[str]
    """What `add_terms` was given for the run."""
    since: float | None
    until: float | None
    """It was created in this span of time, which leaves `until` out."""
    before: int | None
    """For the next page: the `number` of the last run of this one."""
    limit: int | None
    oldest_first: bool


class RunIndex(Protocol):
    """Finds runs by their facts, and by the terms that a searcher has noted for them."""

    def list(self, **filters: Unpack[Filters]) -> list[RunInfo]:
        """Runs, newest first."""

    def lacking_terms(self, limit: int) -> Sequence[RunInfo]:
        """The oldest runs that `add_terms` has not been given."""

    def add_terms(self, terms: Mapping[int, Collection[str]]) -> None:
        """Note terms for the runs of these numbers. Only their hashes are stored."""

    def set_tags(self, run: RunInfo, tags: Sequence[str]) -> bool:
        """False, and no change, if its tags are no longer those of `run`."""

    def counts(self) -> Sequence[tuple[str, Status, int]]:
        """How many served runs there are of each name and status."""


class RunQueue(Protocol):
    """Keeps the messages that runs have yet to read, and knows which served runs need driving."""

    def enqueue(self, run: RunInfo, first_commit: bytes) -> bool:
        """Store a new run and leave it unclaimed, due when it `starts`; False if the id is
        taken."""

    def park(self, claim: Claim, until: float | None, letters: int) -> bool:
        """Set `due`, or give False if the run's count of messages is no longer `letters`.

        The claim is kept. One of an older epoch gets `RunOwnedError`.
        """

    def postpone(
        self, run_id: str, until: float, problem: str | None = None, *, seen: RunInfo | None = None
    ) -> bool:
        """Set `due`, and `problem` if one is given. False, and no change, if `due` is None, or if
        `due` or `letters` is no longer as `seen`."""

    def note_problem(self, seen: RunInfo, problem: str | None) -> bool:
        """Set or clear the problem of a run, unless it has gone on since it was `seen`."""

    def due(self, names: Collection[str], now: float, limit: int) -> list[RunInfo]:
        """Runs served under these names that are due and have no live owner.

        They come by priority, and then longest due first. A session's turn is not given while an
        earlier one is running or waiting.
        """

    def backlog(self, names: Collection[str], now: float) -> int:
        """How many runs served under these names are due or at work, and not waiting in memory."""

    def deliver(self, run_id: str, message: bytes, *, sync: bool = True) -> str | None:
        """Put a message in a run's inbox. Any process may; a final run refuses.

        The nearest served run among it and its ancestors, unless that has ended, counts the
        message and becomes due, if it was not yet. Gives that run's id.
        """

    def inbox(self, run_id: str) -> list[tuple[int, bytes]]:
        """The messages that the run has not read, numbered, oldest first."""


class SessionLog(Protocol):
    """Keeps each session's turns in order, and what is known about each caller."""

    def add_session(self, session: SessionInfo, adopting: Collection[str] = ()) -> None:
        """Store a session, unless its id is taken, and make those runs its turns."""

    def sessions(
        self,
        *,
        id: str | None = None,
        caller: str | None = None,
        before: int | None = None,
        limit: int | None = None,
    ) -> list[SessionInfo]:
        """Sessions, newest first."""

    def add_turn(self, key: str, position: int, run_id: str, changes: bytes) -> None:
        """Give a place in a session to a run, unless another has it. `changes` are those that the
        turn before it made."""

    def last_turn(self, key: str) -> tuple[int, str] | None:
        """The last place that was given, and to which run."""

    def changes(self, key: str, after: int, upto: int) -> list[bytes]:
        """What was stored with these places."""

    def set_fact(self, caller: str, id: str, text: bytes | None) -> None:
        """Keep a fact about a caller or, with None, remove all trace of it."""

    def facts(self, caller: str) -> list[tuple[str, bytes]]:
        """A caller's facts with their ids, oldest first."""

    def erase_caller(self, caller: str) -> None:
        """Remove a caller's facts, and those of their sessions that have no run. Then `scrub`."""


class Timetable(Protocol):
    """Keeps schedules, and the calls that count against each rate limit."""

    def set_schedule(self, schedule: ScheduleInfo) -> None:
        """Add or replace a schedule. One whose times are unchanged keeps its `next`."""

    def drop_schedule(self, name: str) -> bool:
        """False if there is none of that name."""

    def schedules(self, due_by: float | None = None) -> Sequence[ScheduleInfo]:
        """By name; with `due_by`, those whose `next` is no later."""

    def advance_schedule(
        self, seen: ScheduleInfo, next: float, last_run: str | None, problem: str | None = None
    ) -> bool:
        """False, and no change, if another process has advanced it since it was `seen`."""

    def reserve(self, limit: str, calls: int, per: float) -> float:
        """Book the first time for a call at which no `per` seconds have more than `calls`."""


class LiveEvents(Protocol):
    """Carries what a run streams to those who are following it, and stores none of it."""

    def publish(self, run_id: str, message: bytes) -> None:
        """Pass a line of JSON to the run's subscribers, in order, and never wait or fail.

        The message may be lost: a journal need not even reach other processes.
        """

    def subscribe(
        self, run_id: str, receive: Callable[[bytes], None]
    ) -> AbstractContextManager[object]:
        """For the block, have `receive` called, from any thread, with what is published."""


@runtime_checkable
class Journal(RunLog, RunIndex, RunQueue, SessionLog, Timetable, LiveEvents, Protocol):
    """A journal is all of them in one database, so that one transaction can change log and queue.

    Every method may be called from any thread, and raises `JournalError` when it fails.
    """


class MissingJournalError(JournalError):
    """No run has been stored at the journal's address yet."""


class JournalKeyError(JournalError):
    """The journal is encrypted with a key that this process lacks."""


class UnknownRunError(JournalError):
    """The journal has no run of that id."""


class RunEndedError(JournalError):
    """The run is over, so it can't be sent an event or cancelled."""


class JournalAwayError(JournalError):
    """The database is down or read-only, perhaps not for long, and the caller is `in_a_hurry`."""


_hurried = threading.local()


@contextmanager
def in_a_hurry() -> Iterator[None]:
    """In the block, a journal doesn't wait out an outage, which would stall an event loop."""
    was, _hurried.now = is_hurried(), True
    try:
        yield
    finally:
        _hurried.now = was


def is_hurried() -> bool:
    return getattr(_hurried, "now", False)


def too_new(what: str, version: int, known: int = FORMAT) -> str:
    return f"{what} has format {version}, newer than this treadle's {known}. Upgrade treadle."


def no_such_run(run_id: str, where: object) -> JournalError:
    return UnknownRunError(f"There is no run {run_id!r} in {where}. Check the id and the journal.")


def already_ended(run_id: str, status: str) -> JournalError:
    return RunEndedError(f"Run {run_id!r} is {status}, so it takes no more events.")


def owned(run_id: str, owner: str) -> RunOwnedError:
    return RunOwnedError(
        f"Run {run_id!r} is owned by {owner}, which is driving it now. "
        "Wait for it to finish, or stop it and resume."
    )


def taken_over(run_id: str) -> RunOwnedError:
    return RunOwnedError(
        f"Run {run_id!r} was taken over by another owner while this process was stalled. "
        "It goes on there, and nothing more is written from here."
    )
