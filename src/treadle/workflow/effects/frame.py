"""Where an effect is made: in an attempt at a step, or in a recorded call inside one.

Each effect comes through its frame, which replays it if the log has it, and else records it.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from treadle.support.errors import ContextStateError, ReplayError, StateConflict, WorkflowError
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.core.records import EditOpened, EffectRefused, KeyRead, StepWentConcurrent
from treadle.workflow.core.work import Job, Log, Scope
from treadle.workflow.effects.reads import ReadHistory
from treadle.workflow.effects.replay import Replay, ResultOrder, warn_changed

if TYPE_CHECKING:
    from treadle.workflow.context import Context
    from treadle.workflow.effects.calls import RecordedCall
    from treadle.workflow.runtime.run import Run
    from treadle.workflow.store.draft import Drafts

current: ContextVar["Frame | None"] = ContextVar("treadle_frame", default=None)

_MAX_UNCOMMITTED = 1000


def this_task() -> object:
    """The task, or else the thread, that is running."""
    loop = asyncio._get_running_loop()
    return (loop and asyncio.current_task(loop)) or threading.get_ident()


class Frame:
    """A frame with no attempt stands for code outside any step, whose effects are not logged."""

    __slots__ = (
        *(
            "attempt",
            "effects",
            "job",
            "ledger",
            "outer",
            "replay",
            "scope",
            "drafts",
            "is_cut_off",
        ),
        "pending",
    )

    def __init__(
        self, ledger: Ledger, outer: "Frame | None" = None, number: int = 0, log: Log | None = None
    ) -> None:
        self.ledger, self.outer = ledger, outer
        self.attempt: Attempt | None = outer.attempt if outer else None
        self.job: int = outer.job if outer else 0
        self.scope: Scope = (*outer.scope, number) if outer else ()
        self.replay = Replay(log) if log else None
        self.drafts: Drafts | None = None
        self.effects = 0
        """Grows with each read, write, send or streamed event."""
        self.is_cut_off = False
        """Its call failed or was cancelled, though a thread of it may go on."""
        self.pending: RecordedCall | None = None
        """The call that it is the frame of."""

    def is_live(self) -> bool:
        """False once its step or call has ended, or its run has stopped."""
        if self.attempt is None:
            return False
        return self.outer.is_live() if self.outer else self.ledger.is_open

    def will_replay_read(self, key: str) -> bool:
        return bool(self.replay and self.replay.unread.get(key))

    def read(self, key: str) -> Any:
        self.effects += 1
        if self.replay and self.replay.unread.get(key):
            return self.replay.read(key)
        if self.job:
            self.ledger.record(KeyRead(self.job, self.scope, key))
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
                if attempt.state.concurrent:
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
        self.limit_buffer()

    def _note_changed(self, mark: str) -> None:
        assert self.attempt and self.replay
        if model := self.replay.borrowed:
            raise self.attempt.diverge(mark, f"changed its request to {model}, and then that value")
        warn_changed(self.attempt.state.step, mark)

    def _perform(self, mark: str, perform: Callable[[], None]) -> None:
        """A refusal is logged too, because the step may catch it and take another path."""
        try:
            perform()
        except (StateConflict, ValueError) as error:
            conflict = str(error) if isinstance(error, StateConflict) else ""
            self.ledger.record(EffectRefused(self.job, self.scope, mark, conflict))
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
            and not attempt.state.concurrent
            and (owed := self.replay.binding())
        ):
            raise attempt.diverge(owed, actual)

    async def wait_to_write(self) -> None:
        """Before a barrier: changes made in place queue behind an open block, as any write does."""
        edits = self.ledger.edits
        if edits and self.drafts and edits.blocks(self) and self.drafts.is_changed():
            await edits.when_free(self, bool)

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
        if self.drafts and self.drafts.by_key:
            self.drafts.flush(replayed=False, final=True)

    def abandon(self) -> None:
        """The step or call has raised. Its writes stand, but that error is the one to report."""
        with self.ledger.lock, suppress(WorkflowError, ValueError):
            if self.drafts and self.is_live() and not (self.replay and self.replay.owed()):
                self.drafts.flush(replayed=False, final=True)

    def close(self) -> None:
        self.attempt = self.drafts = self.pending = None


class Attempt(Frame):
    """One try at a job, and the frame of the step's own code."""

    __slots__ = (
        *("run", "state", "started", "task", "first_task", "order", "context"),
        *(
            "waits",
            "woken",
            "children",
            "is_blocked",
            "lifted",
            "on_cancel",
            "reads",
            "calling",
        ),
    )

    def __init__(self, run: "Run", job: Job, now: float) -> None:
        self.ledger = self.run = run
        self.attempt, self.outer, self.job, self.scope = self, None, job.id, ()
        self.replay = Replay(job.log) if job.log else None
        self.drafts, self.effects, self.is_cut_off, self.pending = None, 0, False, None
        self.reads: dict[str, ReadHistory] = {}
        self.calling = 0
        """How many of its calls and tool calls are in flight."""
        self.state, self.started = job, now
        self.task: asyncio.Task[None] | None = None
        self.first_task: object = None
        self.order = ResultOrder(job) if job.concurrent else None
        self.context: Context[Any] | None = None
        self.waits = 0
        self.woken: asyncio.Future[None] | None = None
        """The wait that was answered last, which returns once the job has a slot again."""
        self.children: dict[Run, bool] | None = None
        """The child runs that it started, and whether each is waiting for an event."""
        self.is_blocked = False
        self.lifted: str | None = None
        """The id of a child's question that the step wrote to its own stream."""
        self.on_cancel: list[Callable[[], Coroutine[Any, Any, None]]] | None = None
        """What ends the work that it started elsewhere, if the run is cancelled before it ends."""

    def seconds(self) -> float:
        return round(time.time() - self.started, 3)

    def note_task(self) -> None:
        if not self.state.concurrent:
            task = this_task()
            if (
                self.first_task is None
            ):  # a sync step's own is the thread that makes its first effect
                self.first_task = task if isinstance(task, int) else self.task
            if task != self.first_task:
                self.run.record(StepWentConcurrent(self.job))

    def diverge(self, recorded: str, actual: str) -> ReplayError:
        """Stop the run, even if the step catches the error."""
        error = ReplayError(
            f"Step '{self.state.step}' took another path when it was resumed: the journal has "
            f"`{recorded}`, but the step {actual}. Nothing was called, and run {self.run.run_id!r} "
            "can still be resumed. Restore the step's code, and get whatever varies (times, random "
            "values, outside data) through `ctx.call`. If a call's arguments may rightly vary, "
            "make it with `ctx.call_as(name, ...)`. A fork would make this step's calls again."
        )
        self.run.suspend(error)
        return error


def frame_in(ledger: Ledger, attempt: Attempt | None) -> Frame:
    """The frame for an effect on `ledger` made now. A thread that has none uses `attempt`."""
    frame = current.get() or attempt
    if frame is not None and frame.ledger is ledger and frame.is_live():
        return frame
    if frame is not None and frame.scope:
        frame.effects += 1  # which no journal will have
    return Frame(ledger)


def refuse_if_cut_off(ledger: Ledger) -> None:
    """What such a call read is out of date, and its step has gone on without it."""
    frame = current.get()
    while frame is not None and frame.ledger is ledger:
        if frame.is_cut_off:
            raise ContextStateError(
                "This call has timed out, failed or been cancelled, so it can no longer write to "
                "the store or send events. Give it more time, or have it return its result."
            )
        frame = frame.outer
