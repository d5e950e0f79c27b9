"""The driver: it runs the jobs that the scheduler makes due, keeps the timers, and commits.

A run lives on the loop that started it, but its effects may come from any thread, even while that
loop is blocked: they take the lock, apply their records and commit. Only starting and cancelling
tasks is handed to the loop.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from contextvars import Context as Variables
from contextvars import copy_context
from dataclasses import dataclass
from functools import partial
from typing import Any

from treadle.journal.protocol import JournalAwayError, Status, in_a_hurry
from treadle.support import tracing
from treadle.support.concurrency import in_thread, on_loop, wake, when_done
from treadle.support.errors import (
    JournalError,
    ReplayError,
    WorkflowRuntimeError,
)
from treadle.workflow.context import Context
from treadle.workflow.core.export import SavedRun
from treadle.workflow.core.ledger import Ledger, end_undriven
from treadle.workflow.core.records import (
    CallEnded,
    Output,
    RunEnded,
    RunParked,
    StepFailed,
    StepFinished,
)
from treadle.workflow.core.work import Ask, Job, LiveValue, Payload
from treadle.workflow.definition.base import WorkflowBase, config_of, graph_of
from treadle.workflow.definition.events import (
    Event,
    HumanResponseEvent,
    StepState,
    StopEvent,
    WorkflowCancelledEvent,
    WorkflowTimedOutEvent,
)
from treadle.workflow.definition.spec import UnlessDurable
from treadle.workflow.effects import sending
from treadle.workflow.effects.calls import RecordedCall, metering
from treadle.workflow.effects.frame import Attempt, current
from treadle.workflow.effects.stream import Stream
from treadle.workflow.runtime import failures, inbox
from treadle.workflow.runtime.endings import cancel_stored_children, end_span, error_of
from treadle.workflow.runtime.shutdown import ShutdownWatch

_GRACE_SECONDS = 2.0
"""How long a failing run waits for its calls to end, and an ended one for its steps to stop."""
_DRAIN_LOOK = 0.005
_RUNNING, _NOT_RUNNING = StepState.RUNNING, StepState.NOT_RUNNING  # an enum is slow to look in

# A replay makes other spans, so what a listener calls enters neither a log nor a run's usage.
tracing.hidden_from_listeners += [current, metering]


@dataclass(slots=True)
class Host:
    """What a server or a worker tells the family of runs that it drives."""

    take_over: bool
    """Their last owner is known to be dead, though its lease may not have run out."""
    woken: float
    """When the family became due. The time since then was spent in a queue, or down."""
    is_stopping: bool = False


class Run(Ledger):
    __slots__ = (
        *("workflow", "graph", "timeout", "max_pending", "verbose", "loop", "variables", "stream"),
        *("attempts", "sleepers", "expected", "last_step", "blocked", "is_paused", "status"),
        *("spent", "since", "timer", "watch", "mail", "parent", "children", "absent", "adopted"),
        *("ending", "error", "is_done", "awaiters", "on_done", "span", "host", "__weakref__"),
        *("is_set_aside", "failure", "is_held_up", "has_mail", "deferred"),
    )

    def __init__(
        self, workflow: WorkflowBase, run_id: str, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.graph = graph = graph_of(workflow)
        super().__init__(graph.classes, graph.state)
        self.workflow: WorkflowBase | None = workflow
        self.run_id, self.loop, self.variables = run_id, loop, copy_context()
        self.timeout, self.max_pending = (
            config_of(workflow).timeout,
            config_of(workflow).max_pending_events,
        )
        self.overwrites, self.verbose = config_of(workflow).overwrites, config_of(workflow).verbose
        self.stream = Stream(self.lock)
        self.attempts: dict[int, Attempt] = {}
        self.sleepers: dict[str, tuple[Attempt, asyncio.Future[None]]] = {}
        self.expected: dict[tuple[str, str], Sequence[type[Event]]] = {}
        self.last_step = ""
        self.blocked = 0
        """The jobs that hold a slot only to await child runs that are waiting."""
        self.is_paused = False
        self.status: Status = "running"
        """As the journal has it."""
        self.spent, self.since = 0.0, 0.0
        self.timer: asyncio.TimerHandle | None = None
        self.watch: ShutdownWatch | None = None
        self.mail: int | None = None
        self.parent: RecordedCall | None = None
        self.children: dict[Run, None] | None = None
        self.absent: dict[str, list[tuple[Event, bool]]] | None = None
        self.adopted: dict[str, SavedRun] | None = None
        self.ending: StopEvent | None = None
        self.error: BaseException | None = None
        self.is_done = False
        self.is_set_aside = False
        """Cancelled or suspended: its open work stays as it is, whatever its children now do."""
        self.failure: tuple[LiveValue, int] | None = None
        """The ending and its job, while a durable run that has failed lets other work finish."""
        self.has_mail = False
        """It was told of mail while the journal might still list what it has already read."""
        self.is_held_up = False
        """Its journal holds commits back. No step or call begins until they are stored."""
        self.deferred: list[Callable[[], object]] | None = None
        """While it waits for its journal in order to open: what it has been asked to do."""
        self.awaiters: list[asyncio.Future[None]] = []
        self.on_done: list[Callable[[Run], object]] = []
        self.span: tracing.Span | None = None
        self.host: Host | None = None

    def open(self, *, is_gated: bool) -> None:
        """Take events from now on. Steps run once the workflow has room for another run."""
        self.is_open = True
        if self.journal and isinstance(self.timeout, UnlessDurable):
            self.timeout = None
        if tracing.audience and self.workflow:
            agent = config_of(self.workflow).agent_name
            name = config_of(self.workflow).name
            self.span = tracing.start("run", self.workflow, self.run_id, agent=agent, name=name)
            if self.span:
                self.variables.run(self.span.enter)
        if self.claim or is_gated or self.span:
            self.watch = ShutdownWatch.of(self)
        if self.claim:
            self.claim.on_mail = self.read_mail

    def start(self) -> None:
        with self.lock:
            if self.is_open:
                self.since = time.monotonic()
                self.state.start()
                self._arm()
                self.try_advance()

    def family(self) -> "list[Run]":
        """The run and its descendants that are in memory, parents first."""
        runs = [self]
        for run in runs:
            runs += run.children or ()
        return runs

    # Barriers

    def advance(self) -> None:
        state = self.state
        if not self.is_open:
            return
        if not state.jobs and not (self.graph.outside or self.children or self._may_be_answered()):
            return self.end("failed", self.pack(failures.stuck(self), "The error"))
        is_idle = state.busy == self.blocked and not state.delayed and state.is_started
        if (is_idle and self._waits_for_a_person()) != self.is_paused:
            self._toggle_pause()
        if self.buffer is not None:
            self._commit("waiting" if is_idle else "running")
        if state.due:
            if asyncio._get_running_loop() is self.loop:
                self._dispatch()
            else:
                self._wake_due()
                on_loop(self.loop, self._dispatch)
        if self.edits:
            self.edits.call_next(self)

    def _may_be_answered(self) -> bool:
        """A question's answer may be an ordinary event, which a return hint names only for show."""
        return bool(self.state.asks) and len(self.graph.consumed) > 1

    def try_advance(self) -> None:
        """For callers with no one to raise to: the run's handler has the error."""
        with suppress(JournalError):
            self.advance()

    def _commit(self, status: Status) -> None:
        if self.watch and self.watch.task.cancelling():
            return self.suspend()  # what steps do as they are torn down is void
        if self.buffer or self.mail or status != self.status:
            try:
                self.commit(self._spent(), status if status != self.status else None, self.mail)
            except JournalError as error:
                self.suspend(error)
                raise
            self.status, self.mail = status, None
            if self.journal and self.claim and self.claim.is_behind and not self.is_held_up:
                self._hold_up(self.journal.sync())

    def _hold_up(self, synced: Future[None]) -> None:
        self.is_held_up = True
        when_done(synced, self.loop, partial(self._catch_up, synced))

    def _fault_in(self, synced: Future[None]) -> BaseException | None:
        return synced.exception() or (self.claim.refusal if self.claim else None)

    def _catch_up(self, synced: Future[None]) -> None:
        with self.lock:
            assert self.journal and self.claim
            if error := self._fault_in(synced):
                self.suspend(error)
            elif self.claim.is_behind and self.is_open:
                self._hold_up(self.journal.sync())
            else:
                self.is_held_up = False
                if self.has_mail:
                    self.read_mail()
                self.try_advance()

    async def synced(self) -> None:
        """Wait until what is committed is on the disk."""
        if self.journal and self.is_open:
            try:
                synced, loop = self.journal.sync(), asyncio.get_running_loop()
                if not synced.done():
                    signal = loop.create_future()
                    when_done(synced, loop, partial(wake, signal))
                    await signal
                if fault := self._fault_in(synced):
                    raise fault
            except JournalError as error:
                self.suspend(error)
                raise

    def read_mail(self) -> None:
        with self.lock:
            self.has_mail = bool(self.claim and self.claim.is_behind)
            if not (self.is_open and self.journal) or self.has_mail:
                return
            try:
                letters = []
                with suppress(JournalAwayError), in_a_hurry():  # it announces mail again
                    letters = self.journal.inbox(self.run_id)
                for self.mail, letter in letters:
                    if self.is_open:
                        inbox.read_letter(self, letter)
                        self.advance()
            except Exception as error:  # noqa: BLE001 - this may be the journal's thread
                self.suspend(error)

    def look(self) -> None:
        """For a stand-in for a child that is driven elsewhere: that child has parked or ended."""

    # Steps

    def _wake_due(self) -> None:
        """Waits that were answered needn't wait for the run's loop, which may be blocked."""
        for job in self.state.due:
            if (attempt := self.attempts.get(job.id)) and attempt.woken:
                wake(attempt.woken)

    def _dispatch(self) -> None:
        with self.lock:
            if self.is_held_up:
                return
            due, self.state.due = self.state.due, []
            for job in due if self.is_open else ():
                attempt = self.attempts.get(job.id)
                if job.slot is not None:
                    self.stream.mark(job.step, _RUNNING, job.slot)
                if attempt is not None:
                    if attempt.woken:
                        wake(attempt.woken)
                elif self.failure or (self.host and self.host.is_stopping):
                    continue
                elif job.slot is not None:
                    attempt = self.attempts[job.id] = Attempt(self, job, time.time())
                    work = self._execute(attempt)
                    attempt.task = self.loop.create_task(work, context=self.variables.copy())
                elif job.retry_at is not None and job.id in self.state.jobs:
                    self.loop.call_later(job.retry_at - time.time(), self._retry, job)

    def _retry(self, job: Job) -> None:
        with self.lock:
            if self.is_open:
                self.state.end_delay(job)
                self.try_advance()

    async def _execute(self, attempt: Attempt) -> None:
        job, workflow = attempt.state, self.workflow
        if workflow is None:
            return
        spec = self.graph.steps[job.step]
        function, is_method, is_async = self.graph.callables[job.step]
        try:
            kwargs: dict[str, Any] = {}
            if spec.collects:
                kwargs = {name: list(map(self.unpack.strict, job.events)) for name in spec.inputs}
            else:
                for place, name in enumerate(spec.inputs):
                    event = job.events[place]
                    kwargs[name] = (
                        event.value if type(event) is LiveValue else self.unpack.strict(event)
                    )
            if spec.context:
                kwargs[spec.context] = Context._of_step(attempt)
            if spec.needs:
                current.set(None)  # a factory runs once, so its effects belong to no step
                kwargs |= await config_of(workflow).resources.provide(spec.needs, {})
            if self.verbose:
                print(f"Running step {job.step}")
            current.set(attempt)
            args = (workflow,) if is_method else ()
            if self.span:
                call = function if is_async else partial(in_thread, function)
                work = partial(call, *args, **kwargs)
                result = await tracing.awaiting("step", job.step, job.retries + 1, work)
            elif is_async:
                result = await function(*args, **kwargs)
            else:
                result = await in_thread(function, *args, **kwargs)
            if len(self.attempts) > 1 and isinstance(result, StopEvent):
                await asyncio.sleep(0)  # steps that got the same event at least begin
            if self.edits:
                await attempt.wait_to_write()
            with self.lock:
                if self.is_open:
                    self._finish(attempt, result)
        except Exception as error:  # noqa: BLE001 - it is retried, handled or raised to the caller
            self._fail(attempt, error)
        except asyncio.CancelledError as error:
            if attempt.task and attempt.task.cancelling():
                self.suspend()
                raise
            failure = WorkflowRuntimeError(
                f"Step '{job.step}' awaited something that was cancelled."
            )
            failure.__cause__ = error
            self._fail(attempt, failure)
        except BaseException as error:
            if self.host and isinstance(error, SystemExit):  # it would stop every other run too
                failure = WorkflowRuntimeError(f"Step '{job.step}' raised {error!r}.")
                return self._fail(attempt, failure)
            self.suspend()
            raise

    def _finish(self, attempt: Attempt, result: Any) -> None:
        job = attempt.state
        if self.failure and isinstance(result, StopEvent):
            return self._retire(attempt)
        if type(result) in self.graph.plain and self._is_quiet(attempt):
            packed = self.pack(result, type(result).__name__)
            self._retire(attempt)
            self.record(
                StepFinished(job.id, [Output(self.graph.plain[type(result)], packed, ())], False)
            )
            return self.advance()
        fans_out = isinstance(result, list) and bool(self.graph.steps[job.step].fans_out)
        packed_events = []
        for event in result if fans_out else () if result is None else (result,):
            if not isinstance(event, Event):
                raise WorkflowRuntimeError(
                    f"Step '{job.step}' returned a {type(event).__name__}, which is not an event. "
                    "Return an event, None, or a list of events that the hint declares."
                )
            packed_events.append(self.pack(event, type(event).__name__))
        if len(packed_events) > 1 or self.state.pending > self.max_pending:
            sending.make_room(self, len(packed_events) - 1)
        if attempt.drafts or attempt.replay:
            attempt.finish()
        if self.verbose:
            names = ", ".join(
                dict.fromkeys(type(packed.value).__name__ for packed in packed_events)
            )
            print(f"Step {job.step} produced {f'event {names}' if names else 'no event'}")
        self._retire(attempt)
        outputs = []
        for packed in packed_events:
            if isinstance(packed.value, StopEvent):
                return self.end("completed", packed, job.id)
            outputs.append(sending.emit(self, packed))
        self.record(StepFinished(job.id, outputs, fans_out))
        self.advance()

    def _is_quiet(self, attempt: Attempt) -> bool:
        """Whether an event that this step returns can do nothing but go to its steps."""
        state = self.state
        return (
            not (attempt.drafts or attempt.replay or state.asks or self.verbose)
            and state.plan is self.graph.plan
            and state.pending <= self.max_pending
        )

    def _fail(self, attempt: Attempt, error: Exception) -> None:
        with self.lock:
            if not self.is_open:
                return
            if isinstance(error, ReplayError | JournalError):
                return self.suspend(error)
            record = failures.what_follows(attempt, error)
            if (
                type(record) is not RunEnded or not self.journal
            ):  # else a resumed step makes those changes
                attempt.abandon()
            self._retire(attempt)
            for child in list(attempt.children or ()):
                child.suspend()
            with suppress(JournalError):
                if type(record) is RunEnded:
                    assert isinstance(record.ending, LiveValue)
                    self.fail(record.ending, job=record.job)
                else:
                    self.record(record)
                self.advance()

    def _retire(self, attempt: Attempt) -> None:
        job = attempt.state
        self.attempts.pop(job.id, None)
        self.last_step = job.step
        attempt.close()
        attempt.context = attempt.task = attempt.first_task = None
        if job.slot is not None:
            self.stream.mark(job.step, _NOT_RUNNING, job.slot)
        if attempt.is_blocked:
            self.update_blocked(attempt)
        if attempt.waits:  # tasks that it left behind
            for ask, (sleeper, signal) in list(self.sleepers.items()):
                if sleeper is attempt:
                    del self.sleepers[ask]
                    on_loop(signal.get_loop(), signal.cancel)

    # Waits

    def park(self, attempt: Attempt, wait: Ask) -> "asyncio.Future[None]":
        """Free the job's slot while it has a wait open. The future resolves when this one ends."""
        signal = asyncio.get_running_loop().create_future()
        self.sleepers[wait.id] = attempt, signal
        attempt.waits += 1
        if attempt.woken:
            wake(attempt.woken)
        if (job := attempt.state).slot is not None:
            self.stream.mark(job.step, _NOT_RUNNING, job.slot)
        if attempt.waits == 1:
            self.state.release(job)
            self.update_blocked(attempt)
        return signal

    def end_wait(self, wait: Ask, outcome: str, event: Payload | None) -> None:
        self.record(CallEnded(wait.job, wait.scope, wait.number, outcome, event))
        if wait.id in self.sleepers:
            self.unpark(wait.id)

    def unpark(self, ask: str) -> None:
        attempt, signal = self.sleepers.pop(ask)
        attempt.waits -= 1
        if attempt.waits:
            wake(signal)
        else:
            attempt.woken = signal
            self.state.enqueue(attempt.state, first=True)

    def update_blocked(self, attempt: Attempt) -> None:
        children = attempt.children if attempt.attempt and attempt.state.slot is not None else None
        is_blocked = bool(children and all(children.values()))
        self.blocked += is_blocked - attempt.is_blocked
        attempt.is_blocked = is_blocked

    # The timeout, which pauses while the run only waits for a person

    def _spent(self) -> float:
        is_counting = self.since and not self.is_paused
        return self.spent + (time.monotonic() - self.since if is_counting else 0.0)

    def time_left(self) -> float | None:
        """None while the timeout is not running."""
        return None if self.timeout is None or self.is_paused else self.timeout - self._spent()

    def count_time_parked(self, until: float) -> None:
        """Let the timeout run on while the run is out of memory, as it would have in it."""
        if self.time_left() is not None:
            assert self.journal and self.claim
            self.record(RunParked(until))  # with no snapshot, which would hide this commit
            self.journal.append(self.claim, self.take_commit(self._spent()))

    def _waits_for_a_person(self) -> bool:
        return bool(
            self.blocked
            or any(ask.question or ask.is_for_a_person for ask in self.state.asks.values())
            or any(issubclass(kind, HumanResponseEvent) for kind in self.graph.outside)
        )

    def _toggle_pause(self) -> None:
        self.spent, self.since, self.is_paused = self._spent(), time.monotonic(), not self.is_paused
        if not self.is_paused:
            self._arm()
        if self.parent and (siblings := self.parent.attempt.children) and self in siblings:
            siblings[self] = self.is_paused
            self.parent.run.update_blocked(self.parent.attempt)
            self.parent.run.try_advance()

    def _arm(self) -> None:
        if self.timeout is not None:
            on_loop(self.loop, self._check_time)

    def _check_time(self) -> None:
        with self.lock:
            if self.timer:
                self.timer.cancel()
            if self.timeout is None or self.is_paused or not self.is_open:
                return
            left = self.timeout - self._spent()
            if left > 0 or self.timer is None:
                self.timer = self.loop.call_later(left, self._check_time, context=self.variables)
                return
            active = list(dict.fromkeys(attempt.state.step for attempt in self.attempts.values()))
            event = WorkflowTimedOutEvent(timeout=self.timeout, active_steps=active)
            with suppress(JournalError):
                self.fail(self.pack(event, "The timeout"))

    # Endings

    def can_resume(self) -> bool:
        return self.journal is not None and self.status not in ("completed", "cancelled")

    def cancel(self) -> None:
        with self.lock:
            if self.deferred is not None:
                self.deferred.append(self.cancel)
            elif self.is_open:
                self.is_set_aside = True
                for child in list(self.children or ()):
                    child.cancel()
                if self.journal:
                    cancel_stored_children(self.journal, self.run_id)
                self.end("cancelled", self.pack(WorkflowCancelledEvent(), "The event"))
            elif self.journal and self.is_done and self.can_resume():
                cancel_stored_children(self.journal, self.run_id)
                end_undriven(self.journal, self.run_id, sync=False)
                self.status = "cancelled"

    def fail(self, ending: LiveValue, job: int = 0) -> None:
        """A run that can be resumed first lets the calls and threads in flight end, for a while."""
        if not (self.journal and self.attempts) and not self.failure:
            return self.end("failed", ending, job)
        if not self.failure:
            self.failure = ending, job
            on_loop(self.loop, self.loop.call_soon, self._drain, time.monotonic() + _GRACE_SECONDS)
        elif job:
            self.record(StepFailed(job))

    def _drain(self, until: float) -> None:
        with self.lock, suppress(JournalError):
            assert self.failure
            attempts = ((run, each) for run in self.family() for each in run.attempts.values())
            if (
                self.is_open
                and time.monotonic() < until
                and any(
                    not (each.waits or each.children)
                    and (each.calling or not run.graph.callables[each.state.step][2])
                    for run, each in attempts
                )
            ):
                self.loop.call_later(_DRAIN_LOOK, self._drain, until)
            elif self.is_open:
                tasks = [each.task for each in self.attempts.values() if each.task]
                self.end("failed", *self.failure)
                for task in tasks:  # now, or one might run to its end with no one to record that
                    task.cancel()

    def end(self, status: Status, ending: LiveValue, job: int = 0) -> None:
        if not self.is_open or (self.failure and status == "completed"):
            return
        self.record(RunEnded(status, ending, job))
        if self.buffer is not None:
            self._commit(status)
        if self.is_open:
            self.status = status
            self._halt(
                ending.value, error_of(ending.value), self.journal.sync() if self.journal else None
            )

    def suspend(self, error: BaseException | None = None) -> None:
        """Stop driving the run, and leave it as the journal has it."""
        with self.lock:
            if self.deferred is not None:
                self.deferred.append(partial(self.suspend, error))
            elif self.is_open:
                self.is_set_aside = True
                advice = " Resume it to go on." if self.journal else ""
                why = WorkflowRuntimeError(f"Run {self.run_id!r} was interrupted.{advice}")
                is_sending = self.is_held_up and error is None
                synced = self.journal.sync() if self.journal and is_sending else None
                self._halt(None, error or why, synced)

    def _halt(
        self, ending: StopEvent | None, error: BaseException | None, synced: Future[None] | None
    ) -> None:
        self.is_open, self.buffer, self.workflow = False, None, None
        self.ending, self.error = ending, error
        for child in list(self.children or ()):
            if self.status != "completed":
                child.suspend()
            elif child.parent and child.parent.attempt.attempt:  # its step is being stopped
                with suppress(JournalError):
                    child.cancel()
        for _, signal in self.sleepers.values():
            on_loop(signal.get_loop(), signal.cancel)
        self.sleepers.clear()
        if synced is None:
            self._release(None)
        else:
            synced.add_done_callback(self._release)

    def _release(self, synced: Future[None] | None) -> None:
        if synced and (fault := self._fault_in(synced)):
            self.ending, self.error = None, fault
        if self.journal and self.claim:
            self.claim.on_mail = None
            self.journal.release(self.claim)
        if self.loop.is_closed():
            self.settle()
        on_loop(self.loop, self._stop_tasks)

    def _stop_tasks(self) -> None:
        if self.timer:
            self.timer.cancel()
        if self.watch:
            self.watch.let_go(self)
        tasks = {attempt.task for attempt in self.attempts.values() if attempt.task}
        for task in tasks:
            if not (self.failure and task.cancelling()):
                task.cancel()
        if self.status == "cancelled":
            hooks = (hook for attempt in self.attempts.values() for hook in attempt.on_cancel or ())
            tasks.update(self.loop.create_task(hook(), context=Variables()) for hook in hooks)
        self.attempts, self.timer, self.watch = {}, None, None
        if not tasks:
            return self.settle()
        grace = self.loop.call_later(_GRACE_SECONDS, self.settle)

        def stopped(task: asyncio.Task[None]) -> None:
            tasks.discard(task)
            if not tasks:
                grace.cancel()
                self.settle()

        for task in tasks:
            task.add_done_callback(stopped)

    def settle(self) -> None:
        """Tell those who await or stream the run that it is over."""
        with self.lock:
            if self.is_done:
                return
            self.is_done, self.workflow = True, None
            if self.ending is not None:
                self.stream.add(self.state.streamed, True, self.ending)
            self.stream.end()
            if self.span:
                end_span(self.span, self.ending, self.error)
            for callback in self.on_done:
                callback(self)
            self.on_done.clear()
            for awaiter in self.awaiters:
                wake(awaiter)
