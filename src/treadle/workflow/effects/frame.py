"""Frames: where an effect is made, which is an attempt at a step or a recorded call inside one.

Each effect comes through its frame, which replays it if the log has it, and else records it.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import Context, ContextVar, copy_context
from typing import Any, Protocol

from treadle.journal.protocol import Status
from treadle.support.concurrency import running_loop
from treadle.support.errors import ContextStateError, ReplayError, StateConflict, WorkflowError
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.core.records import EditOpened, EffectRefused, KeyRead, StepWentConcurrent
from treadle.workflow.core.work import Job, LiveValue, Log, Scope
from treadle.workflow.definition.base import Config
from treadle.workflow.definition.events import Event
from treadle.workflow.definition.graph import Graph
from treadle.workflow.effects.divergence import explanation
from treadle.workflow.effects.reads import ReadHistory
from treadle.workflow.effects.replay import Replay, ResultOrder, warn_changed
from treadle.workflow.effects.stream import Stream

current: ContextVar["Frame | None"] = ContextVar("treadle_frame", default=None)

_MAX_UNCOMMITTED = 1000


class Driver(Protocol):
    """What an effect needs of the run that it is made in, beside the run's ledger."""

    ledger: Ledger
    graph: Graph
    config: Config
    stream: Stream
    loop: asyncio.AbstractEventLoop
    sleepers: dict[str, tuple["Attempt", "asyncio.Future[None]"]]
    """By its id, the attempt that sleeps in each open wait, and what wakes it."""
    expected: dict[tuple[str, str], Sequence[type[Event]]]
    """By step and buffer, what `collect_events` last asked for."""

    def is_failing(self) -> bool: ...
    def has_had_children(self) -> bool: ...
    def update_blocked(self, attempt: "Attempt") -> None: ...
    def announce(self, question: Event, number: int) -> None: ...
    def read_mail(self) -> None: ...
    def end(self, status: Status, ending: LiveValue, job: int = 0) -> None: ...
    def suspend(self, error: BaseException | None = None) -> None: ...
    async def synced(self) -> None: ...

    # A run that only tries code on a stored one takes over here.
    def admits(self, call: Any) -> bool: ...
    def note_replayed(self, frame: "Frame") -> None: ...


class UnwrittenChanges(Protocol):
    """What a frame's code has changed in place in the store's values."""

    def flush(self, *, replayed: bool, final: bool = False) -> None: ...
    async def wait_to_write(self) -> None: ...


def this_task() -> object:
    """The task, or else the thread, that is running."""
    loop = running_loop()
    return (loop and asyncio.current_task(loop)) or threading.get_ident()


def cut_off_error() -> ContextStateError:
    return ContextStateError(
        "The step or call that started this work has timed out, failed or been cancelled, so it "
        "can no longer write, send, make calls or start runs. Give it more time, or await the "
        "work there. Start a task that many runs share in a Resource."
    )


def is_cleaning_up() -> bool:
    """Whether the running task is being cancelled."""
    task = this_task()
    return isinstance(task, asyncio.Task) and task.cancelling() > 0


class Frame:
    """A frame with no attempt stands for code outside any step, whose effects are not logged."""

    __slots__ = (
        "attempt",
        "drafts",
        "effects",
        "is_cut_off",
        "job_id",
        "ledger",
        "outer",
        "replay",
        "scope",
    )

    def __init__(
        self, ledger: Ledger, outer: "Frame | None" = None, number: int = 0, log: Log | None = None
    ) -> None:
        self.ledger, self.outer = ledger, outer
        self.attempt: Attempt | None = outer.attempt if outer else None
        self.job_id: int = outer.job_id if outer else 0
        self.scope: Scope = (*outer.scope, number) if outer else ()
        self.replay = Replay(log) if log else None
        self.drafts: UnwrittenChanges | None = None
        self.effects = 0
        """Grows with each read, write, send or streamed event."""
        self.is_cut_off = False
        """Its call failed or was cancelled, or its step failed and can be tried again. A task or
        thread of it may go on."""

    def is_live(self) -> bool:
        """False once its step or call has ended, or its run has stopped."""
        if self.attempt is None:
            return False
        return self.outer.is_live() if self.outer else self.ledger.is_open

    def is_stopped(self) -> bool:
        """Its run has stopped or ended before it has."""
        return self.attempt is not None and not self.ledger.is_open

    def was_cut_off(self) -> bool:
        """What a call that returned left running is its own affair, whatever became of its step."""
        is_inside = self.attempt is not None and self.outer is not None and self.outer.was_cut_off()
        return self.is_cut_off or is_inside

    def may_run_again(self) -> bool:
        return self.job_id in self.ledger.state.jobs

    def refusal(self) -> BaseException | None:
        """Why this frame, which is not live, may not write or send as outside code does: it would
        repeat what its log has, or do what a later attempt will do again."""
        if self.was_cut_off():
            return cut_off_error()
        is_behind = self.replay is not None and self.replay.has_marks()
        if self.is_stopped() and (is_behind or (self.may_run_again() and not is_cleaning_up())):
            return asyncio.CancelledError()  # which is the only way to end a thread
        return None

    def will_replay_read(self, key: str) -> bool:
        return bool(self.replay and self.replay.unread.get(key))

    def read(self, key: str) -> Any:
        self.effects += 1
        if self.replay and self.replay.unread.get(key):
            return self.replay.read(key)
        if self.job_id:
            self.ledger.record(KeyRead(self.job_id, self.scope, key))
        return self.ledger.state.store.share(key)

    def will_replay(self, mark: str) -> bool:
        return self.replay is not None and self.replay.has_mark(mark)

    def effect(self, mark: str, digest: int | None, perform: Callable[[], None]) -> None:
        """Make a write or a send, unless the log has it."""
        attempt, replay = self.attempt, self.replay
        if attempt is None:
            perform()
            return self.ledger.advance()
        attempt.note_task()
        self.effects += 1
        if replay is None:
            self._perform(mark, perform)
        elif (refusal := replay.take_refusal(mark)) is not None:
            if refusal:
                raise StateConflict(refusal)
            perform()  # the value was invalid, and this raises the same error again
        elif (mark, digest) in replay.displaced:
            self.effect(mark, *replay.displaced.pop((mark, digest)))
        elif replay.has_mark(mark):
            logged = replay.take_mark(mark, digest)
            if logged != digest and None not in (logged, digest) and not replay.is_quiet:
                if attempt.job.concurrent:
                    # Perhaps this task overtook the one that made the logged effect. If that one
                    # comes after all, this effect is made in its place.
                    replay.displaced[mark, logged] = digest, perform
                elif replay.has_failed and mark.startswith("set "):  # the failure's fix, perhaps
                    self._perform(mark, perform)
                else:
                    self._note_changed(mark)
        else:
            self.check_path(f"did `{mark}`")
            self._perform(mark, perform)
        if replay:
            attempt.run.note_replayed(self)
        self.limit_buffer()

    def _note_changed(self, mark: str) -> None:
        assert self.attempt and self.replay
        if model := self.replay.borrowed:
            raise self.attempt.diverge(mark, f"changed its request to {model}, and then that value")
        warn_changed(self.attempt.job.step, mark)

    def _perform(self, mark: str, perform: Callable[[], None]) -> None:
        """A refusal is logged too, because the step may catch it and take another path."""
        try:
            perform()
        except (StateConflict, ValueError) as error:
            conflict = str(error) if isinstance(error, StateConflict) else ""
            self.ledger.record(EffectRefused(self.job_id, self.scope, mark, conflict))
            raise

    def limit_buffer(self) -> None:
        buffer = self.ledger.buffer
        if buffer and len(buffer) > _MAX_UNCOMMITTED and type(buffer[-1]) is not EditOpened:
            self.ledger.advance()

    def check_path(self, actual: str) -> None:
        """Refuse to go on if a step with one task has skipped something that it did before."""
        attempt = self.attempt
        if (
            attempt
            and self.replay
            and not attempt.job.concurrent
            and (owed := self.replay.binding())
        ):
            raise attempt.diverge(owed, actual)

    async def wait_to_write(self) -> None:
        """Before a barrier: changes made in place queue behind an open block, as any write does."""
        if self.drafts:
            await self.drafts.wait_to_write()

    def barrier(self, *, replayed: bool) -> None:
        """Write the changes made in place. Those before a replayed barrier were written then."""
        if self.drafts:
            self.drafts.flush(replayed=replayed)

    def finish(self) -> None:
        """The step or call has returned."""
        if self.replay and self.attempt:
            self.check_path("returned")
            for mark, _ in self.replay.displaced:
                self._note_changed(mark)
        if self.drafts:
            self.drafts.flush(replayed=False, final=True)

    def abandon(self) -> None:
        """The step or call has raised. Its writes stand, but that error is the one to report."""
        with self.ledger.lock, suppress(WorkflowError, ValueError):
            if self.drafts and self.is_live() and not (self.replay and self.replay.owed()):
                self.drafts.flush(replayed=False, final=True)

    def close(self) -> None:
        self.attempt = self.drafts = None


class Attempt(Frame):
    """One try at a job, and the frame of the step's own code."""

    __slots__ = (
        *("run", "job", "started", "task", "first_task", "order", "context", "reads", "calling"),
        *("waits", "woken", "time_limits", "is_blocked", "is_cancelled", "lifted", "on_cancel"),
        *("patches", "lent"),
    )

    def __init__(self, run: Driver, job: Job, now: float) -> None:
        self.run, self.ledger = run, run.ledger
        self.attempt, self.outer, self.job_id, self.scope = self, None, job.id, ()
        self.replay = Replay(job.log) if job.log else None
        self.drafts, self.effects, self.is_cut_off = None, 0, False
        self.reads: dict[str, ReadHistory] = {}
        self.calling = 0
        """How many of its calls and tool calls are in flight."""
        self.job, self.started = job, now
        self.task: asyncio.Task[None] | None = None
        self.first_task: object = None
        self.order = ResultOrder(job) if job.concurrent else None
        self.context: Any = None
        """The step's `ctx`, once it has one."""
        self.lent: Callable[[], object] | None = None
        """A weak reference to that, which outlasts the step."""
        self.waits = 0
        """How many of its waits are open."""
        self.woken: asyncio.Future[None] | None = None
        """The wait that was answered last, which returns once the job has a slot again."""
        self.time_limits = 0
        """How many `within` blocks it is in."""
        self.is_blocked = False
        """It holds its slot only to await child runs that are waiting."""
        self.is_cancelled = False
        self.lifted: str | None = None
        """The id of a child's question that the step wrote to its own stream."""
        self.on_cancel: list[Callable[[], Coroutine[Any, Any, None]]] | None = None
        """What ends the work that it started elsewhere, if the run is cancelled before it ends."""
        self.patches: dict[tuple[Scope, str], tuple[object, bool]] | None = None
        """For each patch that it has asked about: where it first did, and the latest answer."""

    def cancel(self) -> None:
        if self.task and not self.is_cancelled:
            self.is_cancelled = True
            self.task.cancel()

    def seconds(self) -> float:
        return round(time.time() - self.started, 3)

    def note_task(self) -> None:
        if not self.job.concurrent:
            task = this_task()
            if (
                self.first_task is None
            ):  # a sync step's own is the thread that makes its first effect
                self.first_task = task if isinstance(task, int) else self.task
            if task != self.first_task:
                self.ledger.record(StepWentConcurrent(self.job_id))

    def diverge(self, recorded: str, actual: str) -> ReplayError:
        """Stop the run, even if the step catches the error."""
        error = ReplayError(explanation(self.job.step, self.ledger.run_id, recorded, actual))
        self.run.suspend(error)
        return error


def is_in_a_step() -> bool:
    return (frame := current.get()) is not None and frame.attempt is not None


@contextmanager
def unrecorded() -> Iterator[None]:
    """In the block, calls and child runs belong to no step, so none is journalled or replayed."""
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)


def set_timer(
    loop: asyncio.AbstractEventLoop,
    seconds: float,
    action: Callable[[], object],
    variables: Context | None = None,
) -> asyncio.TimerHandle:
    """A timer of the engine's. It belongs to no step, so it doesn't keep a run from parking."""
    variables = variables or copy_context()
    if variables.get(current):
        variables = variables.copy()
        variables.run(current.set, None)
    return loop.call_later(seconds, action, context=variables)


def frame_in(ledger: Ledger, attempt: Attempt | None) -> Frame:
    """The frame for an effect on `ledger` made now. A thread that has none uses `attempt`."""
    frame = current.get() or attempt
    if frame is not None and frame.ledger is ledger and frame.is_live():
        return frame
    if frame is not None and frame.scope:
        frame.effects += 1  # which no journal will have
    return Frame(ledger)


def ended_frame(ledger: Ledger, attempt: Attempt | None) -> Frame | None:
    """Where `frame_in` gives a frame for outside code: the step or call that it has outlived."""
    frame = current.get() or attempt
    return frame if frame is not None and frame.ledger is ledger and not frame.is_live() else None


def refuse_if_cut_off(ledger: Ledger, attempt: Attempt | None) -> None:
    if (frame := ended_frame(ledger, attempt)) and (why := frame.refusal()):
        raise why
