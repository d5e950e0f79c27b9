"""Runs on behalf of others: what a server or a worker does with a journal.

A run is stored by `accept`, and driven by `drive` whenever the journal says that it is due. When it
only waits, it *parks*: it leaves memory, and the journal keeps the time at which it is next due.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from treadle.journal import codec
from treadle.journal.family import ancestors
from treadle.journal.protocol import (
    ENDED,
    MAX_PRIORITY,
    Journal,
    JournalAwayError,
    RunEndedError,
    RunInfo,
    UnknownRunError,
    in_a_hurry,
)
from treadle.runs import control
from treadle.runs.answers import ConflictError
from treadle.runs.serving.relay import LOOK_NOW, Relay
from treadle.support.concurrency import in_thread
from treadle.support.errors import (
    InputError,
    JournalError,
    RunOwnedError,
    TreadleError,
)
from treadle.support.inert import inert
from treadle.support.tracebacks import stored_traceback
from treadle.workflow.core.ledger import Unpacker
from treadle.workflow.core.records import SessionJoined
from treadle.workflow.definition.base import WorkflowBase, graph_of, prepare
from treadle.workflow.definition.caller import Caller
from treadle.workflow.definition.events import StartEvent
from treadle.workflow.effects import mail
from treadle.workflow.runtime import idle, start, stored
from treadle.workflow.runtime.run import Host, Run

SHORT_WAIT = 2.0
"""A run whose deadline is nearer than this many seconds stays in memory."""
JOURNAL_RETRY, CODE_RETRY = 2.0, 60.0
"""The seconds until a run is tried again, if its journal failed or if it doesn't fit its code."""
_FIRST_RETRY = 0.1
_FIRST_LOOK, _LOOK, _LAST_LOOK = 0.01, 0.25, 5.0

_log = logging.getLogger("treadle")


class Dispatcher(Protocol):
    """Sees to it that due runs are driven, here or elsewhere."""

    async def start(self) -> None:
        """Begin, with the runs that are due already."""

    async def wake(self, run_id: str) -> None:
        """This run has just become due. It is only a hint: the journal has the fact."""

    async def stop(self, grace: float) -> None:
        """Start no more steps, give those that are running `grace` seconds, and let go."""


@dataclass(frozen=True)
class Outcome:
    kind: Literal["ended", "parked", "stopped", "postponed"]
    until: float | None = None
    """When a parked or postponed run is due again, unless mail comes first."""
    problem: str | None = None
    is_noted: bool = True
    """False if the journal could not be told of the problem, so that the run is still due."""


@dataclass(frozen=True)
class Terms:
    """How a served run is queued: its `tags`, its `priority`, and the time at which it `starts`."""

    tags: tuple[str, ...] = ()
    priority: int = 0
    starts: float | None = None

    def __post_init__(self) -> None:
        if not (type(self.priority) is int and abs(self.priority) <= MAX_PRIORITY):
            raise InputError(
                f"priority is a whole number from -{MAX_PRIORITY} to {MAX_PRIORITY}, and the "
                f"highest goes first; not {self.priority!r:.80}."
            )


@dataclass
class Refusals:
    """The runs that this process's code can't drive, though another process's may.

    Such a run is offered again at once, and then ever more rarely. It is not replayed here again
    for a while, unless it has had mail or has been driven elsewhere.
    """

    _by_run: OrderedDict[str, tuple[int, float, float]] = field(default_factory=OrderedDict)
    """Its count of messages, when it was first refused, and when it was last replayed."""

    def stands(self, run: RunInfo) -> bool:
        letters, _, replayed = self._by_run.get(run.run_id, (None, 0.0, 0.0))
        if letters != run.letters or not run.problem:
            self._by_run.pop(run.run_id, None)
            return False
        return time.monotonic() - replayed < CODE_RETRY

    def note(self, run: RunInfo) -> None:
        now = time.monotonic()
        _, since, _ = self._by_run.pop(run.run_id, (0, now, now))
        self._by_run[run.run_id] = run.letters, since, now
        while now - next(iter(self._by_run.values()))[2] > 10 * CODE_RETRY:
            self._by_run.popitem(last=False)

    def pause(self, run_id: str) -> float:
        since = self._by_run[run_id][1]
        return min(_FIRST_RETRY + (time.monotonic() - since) / 4, CODE_RETRY)


def new_run(
    workflow: WorkflowBase,
    name: str,
    event: StartEvent,
    run_id: str | None = None,
    *,
    parent: str | None = None,
    caller: Caller | None = None,
    session: str | None = None,
    terms: Terms = Terms(),
) -> tuple[RunInfo, bytes]:
    """The facts and the first commit of a run that is to be served under `name`."""
    prepare(workflow)
    event = start.start_event_of(graph_of(workflow), event, {})
    run_id, digest = start.new_run_id(run_id), codec.fingerprint(event)
    run = RunInfo(run_id, workflow.workflow_name, digest, parent, served=name, **vars(terms))
    run = replace(run, caller=caller.name if caller else None, session=session)
    if terms.starts and terms.starts > time.time():
        run = replace(run, status="waiting")
    return run, start.first_commit(workflow, event, caller, is_turn=session is not None)


def enqueue(journal: Journal, run: RunInfo, first_commit: bytes) -> None:
    """Store a new run, unsynced. A repeat changes nothing."""
    if not journal.enqueue(run, first_commit):
        earlier = journal.info(run.run_id)
        if (earlier.served, earlier.input, earlier.session) != (run.served, run.input, run.session):
            other = "with other input" if earlier.served == run.served else "for another workflow"
            raise ConflictError(f"Run {run.run_id!r} was started {other}. Choose another run id.")


async def accept(journal: Journal, *what: Any, **how: Any) -> str:
    """Store on disk the run that `new_run` makes of these arguments, and give its id."""
    run, first = new_run(*what, **how)
    await in_thread(enqueue, journal, run, first)
    await asyncio.wrap_future(journal.sync())
    return run.run_id


def retry_stuck(journal: Journal, names: Collection[str]) -> None:
    """A process that starts may bring the code that these runs lacked, so they are due at once."""
    for page in control.pages(journal, served=names, stuck=True):
        for run in (run for run in page if run.due is not None):
            with suppress(RunEndedError, UnknownRunError):
                journal.deliver(run.run_id, mail.child_message(""), sync=False)  # any mail will do


async def reopen(journal: Journal, run_id: str) -> None:
    """Make a served run that has failed due again, with fresh retries and timeout."""
    if not await in_thread(stored.reopen, journal, run_id):
        raise ConflictError(f"Run {run_id!r} has not failed, so there is nothing to try again.")
    await asyncio.wrap_future(journal.sync())


async def cancel(journal: Journal, run_id: str) -> str | None:
    """End a run and its descendants for good. Gives the id of its parent's run, if that is due."""
    await in_thread(control.cancel, journal, run_id)
    journal.publish(run_id, LOOK_NOW)
    due: str | None = await in_thread(_served_above, journal, run_id)
    return due


def _served_above(journal: Journal, run_id: str) -> str | None:
    served = next((run for run in ancestors(journal, journal.info(run_id)) if run.served), None)
    return served.run_id if served and served.status not in ENDED else None


async def drive(
    journal: Journal,
    workflow: WorkflowBase,
    run_id: str,
    *,
    stop: asyncio.Event | None = None,
    take_over: bool = False,
    linger: float = 0.0,
    on_idle: Callable[[bool], None] | None = None,
    is_kept: Callable[[], bool] = bool,
    refusals: Refusals | None = None,
) -> Outcome:
    """Drive a served run, and the children that it starts, until it ends, parks or can't go on.

    Once `stop` is set no step starts, and the run is let go when those running have finished.
    Cancelling lets it go at once. `take_over` fences a live owner out. The run parks after waiting
    for `linger` seconds, unless it `is_kept`, and `on_idle` is told when it starts and stops
    waiting in memory.
    """
    info: RunInfo | None = None
    try:
        prepare(workflow)
        info = await in_thread(journal.info, run_id)
        assert info
        if info.status in ENDED:
            return Outcome("ended")
        if info.starts and info.starts > time.time():  # its mail made it due, and keeps till then
            await in_thread(journal.postpone, run_id, info.starts)
            return Outcome("parked", info.starts)
        if refusals and refusals.stands(info):
            until = time.time() + refusals.pause(run_id)
            await in_thread(journal.postpone, run_id, until, seen=info)
            return Outcome("postponed", until, info.problem)
        is_alone = not (info.session or info.parent)
        relay = Relay(
            journal, [] if is_alone else await in_thread(_prepared, journal, workflow, info)
        )
        host = Host(take_over, info.due or time.time(), relay.add)
        run = start.hosted(journal, workflow, run_id, host)
        relaying = asyncio.create_task(relay.publish(run))  # it ends when the run has settled
        try:
            stop = stop or asyncio.Event()
            outcome = await _watch(run, relaying, stop, linger, on_idle, is_kept)
            await asyncio.wait([relaying])
        except asyncio.CancelledError:
            if isinstance(run.error, RunOwnedError):
                _log.warning("%s", run.error)
            raise
        finally:  # even if this is cancelled, the claim is given up before it returns
            run.suspend()
            await asyncio.shield(relaying)
        if run.error and run.ledger.stored_status == "failed":
            _log_failure(run)
        if outcome or run.ending is not None:
            return outcome or Outcome("ended")
        trouble = run.error
    except Exception as error:  # noqa: BLE001 - one run's trouble is stored, and stops no other
        trouble = error
    pause = JOURNAL_RETRY if isinstance(trouble, JournalError) else CODE_RETRY
    if refusals and info and not isinstance(trouble, JournalError):
        refusals.note(info)
        pause = refusals.pause(run_id)
    postponed: Outcome = await in_thread(_postpone, journal, run_id, trouble, pause)
    return postponed


def _log_failure(run: Run) -> None:
    """Its event is named, and not shown: a log is not encrypted, and nothing is erased from it."""
    assert run.error
    state, where = run.ledger.state, ""
    if job := state.jobs.get(state.failed_job):
        kinds = dict.fromkeys(type(run.ledger.unpack(event)).__name__ for event in job.events)
        where = f" in step '{job.step}', on {', '.join(kinds)}"
    _log.error("Run %r failed%s.\n%s", run.run_id, where, inert(stored_traceback(run.error)))


def _prepared(journal: Journal, workflow: WorkflowBase, run: RunInfo) -> list[str]:
    """Read off the loop what a turn needs of its session. Gives the ids of the run's ancestors."""
    for session in journal.sessions(id=run.session) if run.session else ():
        if last := journal.last_turn(session.key):
            place = SessionJoined(session.key, last[0])
            Unpacker(graph_of(workflow).classes).inherited(journal, place)
    return [above.run_id for above in ancestors(journal, run)]


async def _watch(
    run: Run,
    relaying: asyncio.Task[None],
    stop: asyncio.Event,
    linger: float,
    on_idle: Callable[[bool], None] | None,
    is_kept: Callable[[], bool],
) -> Outcome | None:
    """Look at the family now and then, which costs its steps nothing. None if it halts itself."""
    assert run.host
    stopping = asyncio.create_task(stop.wait())
    pause, idle_since, is_idle = _FIRST_LOOK, time.monotonic(), False
    try:
        while run.ledger.is_open:
            signals = [relaying] if run.host.is_stopping else [relaying, stopping]
            await asyncio.wait(signals, timeout=pause, return_when=asyncio.FIRST_COMPLETED)
            run.host.is_stopping = stop.is_set()
            with run.lock:
                family = run.family()
                if not run.ledger.is_open:
                    break
                if stop.is_set():
                    if idle.only_waits(family):
                        run.suspend()
                        return Outcome("stopped")
                    pause = _FIRST_LOOK * 5
                    continue
                was_idle, is_idle = is_idle, idle.seems_idle(family)
                if not is_idle:
                    idle_since = time.monotonic()
                elif time.monotonic() - idle_since >= linger:
                    with suppress(JournalAwayError), in_a_hurry():
                        if not is_kept() and (outcome := _park(run)):
                            return outcome
            if on_idle and is_idle != was_idle:
                on_idle(is_idle)
            pause = min(pause * 2, _LAST_LOOK if is_idle and was_idle else _LOOK)
    finally:
        stopping.cancel()
    return None


def _park(root: Run) -> Outcome | None:
    """Mail that came before the count is read now; mail that comes after it makes parking fail,
    or else makes the run due again."""
    journal, claim = root.ledger.journal, root.ledger.claim
    assert journal and claim
    family = root.family()
    first = min(idle.deadlines(family), default=None)
    if (first is not None and first < time.time() + SHORT_WAIT) or not idle.only_waits(family):
        return None
    count = journal.info(root.run_id).letters
    if count and any(run.ledger.claim and journal.inbox(run.run_id) for run in family):
        for run in family:
            run.read_mail()
        return None
    for run in family:
        if run.ledger.claim:
            run.ledger.advance()
            if first is not None:
                run.count_time_parked(first)
    if not journal.park(claim, first, count):
        return None
    root.suspend()
    return Outcome("parked", first)


def _postpone(journal: Journal, run_id: str, error: BaseException, pause: float) -> Outcome:
    problem = str(error) if isinstance(error, TreadleError) else repr(error)
    until = time.time() + pause
    _log.warning("Run %r can't go on here for now. %s", run_id, problem)
    try:
        if not journal.info(run_id).owner:
            journal.postpone(run_id, until, problem)
    except JournalError:
        return Outcome("postponed", until, problem, is_noted=False)
    return Outcome("postponed", until, problem)
