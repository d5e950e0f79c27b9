"""A rehearsal: finding out whether a stored run could go on under this code, without going on.

It is the replay that a resume begins with, on a journal that stores nothing. Only steps that have a
log are run, and each only to the end of its log: a call that would be made, or a wait that would be
waited, never returns. The run reads no mail, and no deadline passes.
"""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, cast

from treadle.journal.protocol import Claim, History, Journal, RunInfo, Status, UnknownRunError
from treadle.support.concurrency import on_loop
from treadle.support.errors import JournalError, ReplayError, TreadleError
from treadle.support.secrets import scrubbed
from treadle.workflow.core.work import OPEN, LiveValue
from treadle.workflow.definition.base import WorkflowBase
from treadle.workflow.effects.calls import RecordedCall
from treadle.workflow.effects.frame import Attempt, Frame
from treadle.workflow.effects.replay import Replay, ResultOrder
from treadle.workflow.runtime import start
from treadle.workflow.runtime.run import Host, Run

PATIENCE_SECONDS = 15.0
"""How long a run's steps get to come to the end of their logs."""


class _ReadOnly:
    """A journal whose runs can be claimed and added to, with no effect, and have no mail."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def __str__(self) -> str:
        return str(self._journal)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in ("read", "tail", "list", "sessions", "last_turn", "changes", "facts", "reserve"):
            return cast(Callable[..., Any], getattr(self._journal, name))
        if name in ("append", "release", "deliver", "publish"):
            return lambda *_, **__: None
        raise asyncio.CancelledError  # the step is past its log

    def info(self, run_id: str) -> RunInfo:
        return replace(self._journal.info(run_id), session=None)  # so that it takes no turn

    def create(self, run: RunInfo, first_commit: bytes) -> Claim | None:
        try:
            self.info(run.run_id)
        except UnknownRunError:
            return Claim(run.run_id, 0, 0, 0)
        return None

    def claim(self, run_id: str, *, force: bool = False) -> tuple[Claim, History]:
        return Claim(run_id, 0, 0, 0), self._journal.read(run_id)

    def inbox(self, run_id: str) -> list[tuple[int, bytes]]:
        return []

    def sync(self) -> Future[None]:
        done: Future[None] = Future()
        done.set_result(None)
        return done


@dataclass(slots=True)
class _Stage(Host):
    """What the runs of one rehearsed family share."""

    unreplayed: set[tuple[object, ...]] = field(default_factory=set)
    """The frames, by run, job and scope, whose logs have more to replay."""
    is_over: asyncio.Event = field(default_factory=asyncio.Event)
    problem: BaseException | None = None


class _Rehearsed(Run):
    host: _Stage

    def open(self) -> None:
        self.config = replace(self.config, run_limit=None, verbose=False)
        super().open()

    def _begin_span(self) -> None:
        """A trace is of what really happens."""

    def start(self) -> None:
        with self.lock:
            for job in list(self.ledger.state.jobs.values()):
                attempt = Attempt(self, job, time.time())
                if self.ledger.is_open and attempt.replay and attempt.replay.owed():
                    attempt.order = attempt.order and ResultOrder(job, PATIENCE_SECONDS / 3)
                    self.host.unreplayed.add(self._place(attempt))
                    self._launch(attempt)

    def _advance(self) -> None:
        if self.store.edit_lock:
            self.store.edit_lock.call_next(self.ledger)

    def _place(self, frame: Frame, *inner: int) -> tuple[object, ...]:
        return self.run_id, frame.job_id, *frame.scope, *inner

    def _clear(self, frame: Frame) -> None:
        self.host.unreplayed.discard(self._place(frame))
        # Not at once: the call that was last in this log may be a child, with logs of its own.
        on_loop(self.loop, self.loop.call_soon, self._end_if_clear)

    def _end_if_clear(self) -> None:
        if not self.host.unreplayed:
            self.host.is_over.set()

    def admits(self, call: RecordedCall) -> bool:
        frame, entry = call.frame, call.entry
        if call.is_doubtful:
            self._doubt = self.loop.create_task(call.clear_doubt())
            return False
        is_open, is_child = entry.outcome == OPEN, entry.kind == "child"
        # Inside a call that was cut off, there may be calls and waits of its own to replay.
        goes_in = is_open and entry.log is not None and Replay(entry.log).owed_call() is not None
        if goes_in:
            self.host.unreplayed.add(self._place(frame, call.number))
        has_more = not call.is_new and frame.replay is not None and frame.replay.owed() is not None
        is_last = is_open and not (is_child or call.attempt.job.concurrent or entry.abandoned)
        if is_last or not has_more:
            self._clear(frame)
        return (goes_in or (is_child and not call.is_new)) if is_open else has_more

    def note_replayed(self, frame: Frame) -> None:
        if frame.replay and not frame.replay.owed():
            self._clear(frame)
            if frame.attempt and not frame.attempt.job.concurrent:
                raise asyncio.CancelledError

    def _finish(self, attempt: Attempt, result: Any) -> None:
        attempt.check_path("returned")
        self._clear(attempt)

    def _step_raised(self, attempt: Attempt, error: Exception) -> None:
        """An error past the end of its logs is the run's own affair, or just the way it stopped."""
        place = self._place(attempt)
        places = {each for each in self.host.unreplayed if each[:2] == place}
        if isinstance(error, ReplayError | JournalError):
            self.suspend(error)
        elif places and not isinstance(error.__cause__, asyncio.CancelledError):
            said = scrubbed(f"{type(error).__name__}: {error}", error)
            self.suspend(
                ReplayError(
                    f"Step '{attempt.job.step}' raises {said:.300}, before it has come to where "
                    f"run {self.run_id!r} stands. Let it cope with what older runs have stored."
                )
            )
        else:
            self.host.unreplayed -= places
            self._clear(attempt)

    def end(self, status: Status, ending: LiveValue, job: int = 0) -> None:
        """It is not for a rehearsal to end a run."""

    def suspend(self, error: BaseException | None = None) -> None:
        if error and self.ledger.is_open:
            self.host.problem = self.host.problem or error
            on_loop(self.loop, self.host.is_over.set)
        super().suspend(error)


async def rehearse(journal: Journal, workflow: WorkflowBase, run_id: str) -> str | None:
    """Why the run would stick, or None. `TimeoutError` if its steps take too long to tell."""
    stage = _Stage(take_over=False, woken=inf)
    try:
        run = start.hosted(cast(Journal, _ReadOnly(journal)), workflow, run_id, stage, _Rehearsed)
    except JournalError as error:
        if not isinstance(error.__cause__, LookupError | TypeError | AttributeError):
            raise
        return str(error)  # a stored class has changed its shape
    except (TreadleError, ValueError) as error:
        return str(error)
    try:
        if stage.unreplayed:
            await asyncio.wait_for(stage.is_over.wait(), PATIENCE_SECONDS)
    finally:
        run.suspend()
        await run.wait()
    if isinstance(stage.problem, JournalError):
        raise stage.problem
    return None if stage.problem is None else str(stage.problem)
