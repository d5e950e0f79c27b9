"""`Run`: drives one run in this process. It runs the jobs that are due, commits, and ends the run.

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

from treadle.journal import protocol
from treadle.journal.family import descendants
from treadle.journal.protocol import Journal, JournalAwayError, Status, in_a_hurry
from treadle.support import tracing
from treadle.support.concurrency import in_thread, on_loop, running_loop, wake, when_done
from treadle.support.errors import JournalError, ReplayError, WorkflowRuntimeError
from treadle.support.tracebacks import stored_traceback
from treadle.workflow.context import context_of
from treadle.workflow.core.records import (
    Output,
    RunEnded,
    RunParked,
    StepCaught,
    StepFailed,
    StepFinished,
    StepRaised,
    StepRetried,
)
from treadle.workflow.core.work import Job, LiveValue
from treadle.workflow.definition.base import WorkflowBase
from treadle.workflow.definition.events import (
    Event,
    HumanResponseEvent,
    StepState,
    StopEvent,
    WorkflowCancelledEvent,
    WorkflowTimedOutEvent,
)
from treadle.workflow.effects import sending
from treadle.workflow.effects.calls import RecordedCall, metering
from treadle.workflow.effects.frame import Attempt, Frame, current, set_timer
from treadle.workflow.runtime import failures, inbox, stored
from treadle.workflow.runtime.clock import Clock
from treadle.workflow.runtime.endings import end_span, error_of
from treadle.workflow.runtime.handle import Parent, Phase, RunHandle
from treadle.workflow.runtime.shutdown import ShutdownWatch

_GRACE_SECONDS = 2.0
"""How long a failing run waits for its calls to end, and an ended one for its steps to stop."""
_DRAIN_SECONDS, _RECONNECT_SECONDS = 0.005, 0.1
# An enum is slow to look in.
_RUNNING, _NOT_RUNNING = StepState.RUNNING, StepState.NOT_RUNNING
_OPEN, _FAILING, _STOPPING = Phase.OPEN, Phase.FAILING, Phase.STOPPING

# A replay makes other spans, so what a listener calls enters neither a log nor a run's usage.
tracing.hidden_from_listeners += [current, metering]


@dataclass(slots=True)
class Host:
    """What a server or a worker tells the family of runs that it drives."""

    take_over: bool
    """Their last owner is known to be dead, though its lease may not have run out."""
    woken: float
    """When the family became due. The time since then was spent in a queue, or down."""
    on_child: "Callable[[Run], None] | None" = None
    """Told of each child run as it opens."""
    is_stopping: bool = False


class Run(RunHandle):
    """It owns the tasks of its steps. Its ledger, its clock and its children own the rest."""

    __slots__ = (
        *("workflow", "host", "clock", "attempts", "sleepers", "expected", "last_step", "session"),
        *("_variables", "_watch", "_is_traced", "_has_mail", "_deferred"),
    )

    def __init__(
        self,
        workflow: WorkflowBase,
        run_id: str,
        journal: Journal | None = None,
        parent: Parent | None = None,
        host: Host | None = None,
    ) -> None:
        super().__init__(workflow, run_id, journal, parent)
        self.workflow: WorkflowBase | None = workflow
        self.host, self.clock, self._variables = host, Clock(), copy_context()
        self.attempts: dict[int, Attempt] = {}
        self.sleepers: dict[str, tuple[Attempt, asyncio.Future[None]]] = {}
        self.expected: dict[tuple[str, str], Sequence[type[Event]]] = {}
        self.last_step = ""
        self._watch: ShutdownWatch | None = None
        self._is_traced = False
        self.session: str | None = None
        self._has_mail = False
        """It was told of mail while the journal might still list what it has already read."""
        self._deferred: list[Callable[[], object]] = []
        """What it was asked to do while it was connecting."""

    def family(self) -> "list[Run]":
        """The run and its descendants that are driven here, parents first."""
        runs = [self]
        for run in runs:
            runs += [child for child in run.children.live if isinstance(child, Run)]
        return runs

    # Opening

    def connect(self, open_run: Callable[[], None]) -> None:
        """Open the run now or, if its journal is away, once that is back. The loop stays free."""
        deadline = time.monotonic() + protocol.PATIENCE_SECONDS

        def attempt() -> None:
            self.phase = Phase.NEW
            try:
                with in_a_hurry():
                    open_run()
            except JournalAwayError:
                if time.monotonic() > deadline:
                    raise
                self.phase = Phase.CONNECTING
                self.loop.call_later(_RECONNECT_SECONDS, again)

        def again() -> None:
            with self.lock:
                try:
                    if self.parent and not self.parent.call.frame.is_live():
                        raise WorkflowRuntimeError(f"Run {self.run_id!r} has lost its parent.")
                    attempt()
                except Exception as error:  # noqa: BLE001 - the handler raises it
                    self.error = error
                    self.settle()
                while self._deferred and self.phase is not Phase.CONNECTING:
                    with suppress(JournalError):
                        self._deferred.pop(0)()

        attempt()

    def open(self) -> None:
        """Take events from now on. Steps run from `start`, once the workflow has room."""
        ledger, config = self.ledger, self.config
        self.phase = _OPEN
        ledger.open(self._advance)
        self.clock.limit = config.durable_timeout if ledger.journal else config.timeout
        if tracing.audience:
            self._begin_span()
        if ledger.claim or config.run_limit or self._is_traced:
            self._watch = ShutdownWatch.of(self)
        if ledger.claim:
            ledger.claim.on_mail = self.read_mail

    def _begin_span(self) -> None:
        notes = {"agent": self.config.agent_name, "name": self.config.name, "session": self.session}
        if span := tracing.start("run", self.workflow, self.run_id, **notes):
            self._variables.run(span.enter)
            self.on_done.insert(0, lambda: end_span(span, self.ending, self.error))
            self._is_traced = True

    def start(self) -> None:
        with self.lock:
            if self.ledger.is_open:
                self.clock.start()
                self.ledger.state.start()
                self._watch_time()
                self.ledger.try_advance()

    # Barriers

    def _advance(self) -> None:
        ledger, children = self.ledger, self.children
        state = ledger.state
        if not state.jobs and not (self.graph.outside or children.live or self._may_be_answered()):
            ending = failures.stuck(self, self.last_step)
            return self.end("failed", ledger.pack(ending, "The error"))
        is_idle = state.busy == children.blocked and not state.delayed and state.is_started
        if (is_idle and self._waits_for_a_person()) != self.clock.is_paused:
            self._toggle_pause()
        if ledger.buffer is not None:
            self._commit("waiting" if is_idle else "running")
        if state.due:
            if running_loop() is self.loop:
                self._dispatch()
            else:
                self._wake_due()
                on_loop(self.loop, self._dispatch)
        if self.store.edit_lock:
            self.store.edit_lock.call_next(ledger)

    def _may_be_answered(self) -> bool:
        """A question's answer may be an ordinary event, which a return hint names only for show."""
        return bool(self.ledger.state.asks) and len(self.graph.consumed) > 1

    def _commit(self, status: Status) -> None:
        ledger = self.ledger
        if self._watch and self._watch.task.cancelling():
            return self.suspend()  # what steps do as they are torn down is void
        if ledger.buffer or ledger.read_mail or status != ledger.stored_status:
            try:
                ledger.commit(self.clock.spent(), status)
            except JournalError as error:
                self.suspend(error)
                raise
            if ledger.claim and ledger.claim.is_behind and not ledger.is_held_up:
                self._hold_up()

    def _hold_up(self) -> None:
        assert self.ledger.journal
        self.ledger.is_held_up, synced = True, self.ledger.journal.sync()
        when_done(synced, self.loop, partial(self._catch_up, synced))

    def _fault_in(self, synced: Future[None]) -> BaseException | None:
        return synced.exception() or (self.ledger.claim.refusal if self.ledger.claim else None)

    def _catch_up(self, synced: Future[None]) -> None:
        with self.lock:
            ledger = self.ledger
            if error := self._fault_in(synced):
                self.suspend(error)
            elif ledger.claim and ledger.claim.is_behind and ledger.is_open:
                self._hold_up()
            else:
                ledger.is_held_up = False
                if self._has_mail:
                    self.read_mail()
                ledger.try_advance()

    async def synced(self) -> None:
        """Wait until what is committed is on the disk."""
        if self.ledger.journal and self.ledger.is_open:
            try:
                synced, loop = self.ledger.journal.sync(), asyncio.get_running_loop()
                if not synced.done():
                    signal = loop.create_future()
                    when_done(synced, loop, partial(wake, signal))
                    await signal
                if fault := self._fault_in(synced):
                    raise fault
            except JournalError as error:
                self.suspend(error)
                raise

    # Events from outside

    def receive(self, event: Event, step: str | None) -> None:
        if self.phase is Phase.CONNECTING:
            self._deferred.append(partial(self.receive, event, step))
        elif self.ledger.is_open:
            inbox.receive(self, event, step)
        else:
            super().receive(event, step)

    async def send(self, event: Event, step: str | None) -> None:
        if self.phase is Phase.CONNECTING:
            opened = asyncio.get_running_loop().create_future()
            self._deferred.append(partial(wake, opened))
            await opened
        if not self.ledger.is_open:
            return await super().send(event, step)
        with self.lock:
            self.receive(event, step)
        await self.synced()

    def take_from_parent(self, event: Event, is_sole: bool) -> bool:
        is_taken = self.ledger.is_open and inbox.deliver(self, event, passed=True, is_sole=is_sole)
        if is_taken:
            self.ledger.advance()
        return is_taken

    def read_mail(self) -> None:
        with self.lock:
            ledger = self.ledger
            self._has_mail = bool(ledger.claim and ledger.claim.is_behind)
            if not (ledger.is_open and ledger.journal) or self._has_mail:
                return
            try:
                messages = []
                with suppress(JournalAwayError), in_a_hurry():  # it announces mail again
                    messages = ledger.journal.inbox(self.run_id)
                for ledger.read_mail, message in messages:
                    if ledger.is_open:
                        inbox.read_message(self, message)
                        ledger.advance()
            except Exception as error:  # noqa: BLE001 - this may be the journal's thread
                self.suspend(error)

    def write_to_stream(self, frame: Frame, event: Event) -> None:
        sending.stream(self, frame, event)

    # Steps

    def _wake_due(self) -> None:
        """Waits that were answered needn't wait for the run's loop, which may be blocked."""
        for job in self.ledger.state.due:
            if (attempt := self.attempts.get(job.id)) and attempt.woken:
                wake(attempt.woken)

    def _dispatch(self) -> None:
        with self.lock:
            ledger = self.ledger
            if ledger.is_held_up:
                return
            due, ledger.state.due = ledger.state.due, []
            for job in due if ledger.is_open else ():
                attempt = self.attempts.get(job.id)
                if job.slot is not None:
                    self.stream.mark(job.step, _RUNNING, job.slot)
                if attempt is not None:
                    if attempt.woken:
                        wake(attempt.woken)
                elif self.phase is _FAILING or (self.host and self.host.is_stopping):
                    continue
                elif job.slot is not None:
                    self._launch(Attempt(self, job, time.time()))
                elif job.retry_at is not None and job.id in ledger.state.jobs:
                    set_timer(self.loop, job.retry_at - time.time(), partial(self._retry, job))

    def _launch(self, attempt: Attempt) -> None:
        self.attempts[attempt.job_id] = attempt
        attempt.task = self.loop.create_task(self._execute(attempt), context=self._variables.copy())

    def _retry(self, job: Job) -> None:
        with self.lock:
            if self.ledger.is_open:
                self.ledger.state.end_delay(job)
                self.ledger.try_advance()

    async def _execute(self, attempt: Attempt) -> None:
        job, workflow, ledger = attempt.job, self.workflow, self.ledger
        if workflow is None:
            return
        spec = self.graph.steps[job.step]
        function, is_method, is_async = self.graph.callables[job.step]
        try:
            kwargs: dict[str, Any] = {}
            if spec.collects:
                kwargs = {name: list(map(ledger.unpack.strict, job.events)) for name in spec.inputs}
            else:
                for place, name in enumerate(spec.inputs):
                    event = job.events[place]
                    kwargs[name] = (
                        event.value if type(event) is LiveValue else ledger.unpack.strict(event)
                    )
            if spec.context:
                kwargs[spec.context] = context_of(self, attempt)
            if spec.needs:
                current.set(None)  # a factory runs once, so its effects belong to no step
                kwargs |= await self.config.resources.provide(spec.needs, {})
            if self.config.verbose:
                print(f"Running step {job.step}")
            current.set(attempt)
            args = (workflow,) if is_method else ()
            if self._is_traced:
                call = function if is_async else partial(in_thread, function)
                work = partial(call, *args, **kwargs)
                result = await tracing.awaiting("step", job.step, job.retries + 1, work)
            elif is_async:
                result = await function(*args, **kwargs)
            else:
                result = await in_thread(function, *args, **kwargs)
            if len(self.attempts) > 1 and isinstance(result, StopEvent):
                await asyncio.sleep(0)  # steps that got the same event at least begin
            if self.store.edit_lock:
                await attempt.wait_to_write()
            with self.lock:
                if ledger.is_open:
                    self._finish(attempt, result)
        except Exception as error:  # noqa: BLE001 - it is retried, handled or raised to the caller
            self._step_raised(attempt, error)
        except asyncio.CancelledError as error:
            if attempt.task and attempt.task.cancelling():
                self.suspend()
                raise
            failure = WorkflowRuntimeError(
                f"Step '{job.step}' awaited something that was cancelled."
            )
            failure.__cause__ = error
            self._step_raised(attempt, failure)
        except BaseException as error:
            if self.host and isinstance(error, SystemExit):  # it would stop every other run too
                failure = WorkflowRuntimeError(f"Step '{job.step}' raised {error!r}.")
                return self._step_raised(attempt, failure)
            self.suspend()
            raise

    def _finish(self, attempt: Attempt, result: Any) -> None:
        job, ledger = attempt.job, self.ledger
        if self.phase is _FAILING and isinstance(result, StopEvent):
            return self._retire(attempt)
        if type(result) in self.graph.plain and self._is_quiet(
            attempt
        ):  # most steps, so kept short
            packed = ledger.pack(result, type(result).__name__)
            self._retire(attempt)
            output = Output(self.graph.plain[type(result)], packed, ())
            ledger.record(StepFinished(job.id, [output], False))
            return self._advance()
        fans_out = isinstance(result, list) and bool(self.graph.steps[job.step].fans_out)
        events = []
        for event in result if fans_out else () if result is None else (result,):
            if not isinstance(event, Event):
                raise WorkflowRuntimeError(
                    f"Step '{job.step}' returned a {type(event).__name__}, which is not an event. "
                    "Return an event, None, or a list of events that the hint declares."
                )
            events.append(ledger.pack(event, type(event).__name__))
        if len(events) > 1 or ledger.state.pending > self.config.max_pending_events:
            sending.make_room(self, len(events) - 1)
        if attempt.drafts or attempt.replay:
            attempt.finish()
        if self.config.verbose:
            names = ", ".join(dict.fromkeys(type(packed.value).__name__ for packed in events))
            print(f"Step {job.step} produced {f'event {names}' if names else 'no event'}")
        self._retire(attempt)
        outputs = []
        for packed in events:
            if isinstance(packed.value, StopEvent):
                return self.end("completed", packed, job.id)
            outputs.append(sending.emit(self, packed))
        ledger.record(StepFinished(job.id, outputs, fans_out))
        ledger.advance()

    def _is_quiet(self, attempt: Attempt) -> bool:
        """Whether an event that this step returns can do nothing but go to its steps."""
        state, config = self.ledger.state, self.config
        return (
            not (attempt.drafts or attempt.replay or state.asks or config.verbose)
            and state.plan is self.graph.plan
            and state.pending <= config.max_pending_events
        )

    def _step_raised(self, attempt: Attempt, error: Exception) -> None:
        with self.lock:
            ledger = self.ledger
            if not ledger.is_open:
                return
            if isinstance(error, ReplayError | JournalError):
                return self.suspend(error)
            if ledger.journal:
                ledger.record(StepRaised(attempt.job.id, stored_traceback(error)))
            following = failures.what_follows(attempt, error)
            is_resumable = isinstance(following, LiveValue) and ledger.journal is not None
            if not is_resumable:
                attempt.abandon()  # else a resumed step makes those changes
            attempt.is_cut_off = is_resumable or isinstance(following, StepRetried)
            for child in list(self.children.of(attempt)):
                child.suspend()
            # `gather` leaves its other branches running. The next attempt would make their calls
            # again, so the attempt stays open for their results while the run drains or waits.
            if not isinstance(following, LiveValue):
                return self._hand_on(attempt, following, time.monotonic() + _GRACE_SECONDS)
            if not (is_resumable and self._is_calling(attempt)):
                self._retire(attempt)
            with suppress(JournalError):
                self._fail(following, attempt.job.id)
                ledger.advance()

    def _hand_on(self, attempt: Attempt, following: StepRetried | StepCaught, until: float) -> None:
        with self.lock:
            if not self.ledger.is_open:
                return
            if attempt.is_cut_off and self._is_calling(attempt) and time.monotonic() < until:
                set_timer(
                    self.loop, _DRAIN_SECONDS, partial(self._hand_on, attempt, following, until)
                )
                return
            self._retire(attempt)
            self.ledger.record(following)
            self.ledger.try_advance()

    def _is_calling(self, attempt: Attempt) -> bool:
        return attempt.calling > 0 and not self._is_waiting(attempt)

    def _is_waiting(self, attempt: Attempt) -> bool:
        """For an event, a time or a child run, none of which is worth draining."""
        return bool(attempt.waits or self.children.of(attempt))

    def _retire(self, attempt: Attempt) -> None:
        job = attempt.job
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

    def has_had_children(self) -> bool:
        return self.children.has_had_any

    def admits(self, call: RecordedCall) -> bool:
        return True

    def note_replayed(self, frame: Frame) -> None:
        pass

    def update_blocked(self, attempt: Attempt) -> None:
        self.children.update_blocked(attempt)

    # The timeout

    def count_time_parked(self, until: float) -> None:
        """Let the timeout run on while the run is out of memory, as it would have in it."""
        if self.clock.left() is not None:
            ledger = self.ledger
            assert ledger.journal and ledger.claim
            ledger.record(RunParked(until))  # with no snapshot, which would hide this commit
            ledger.journal.append(ledger.claim, ledger.take_commit(self.clock.spent()))

    def _waits_for_a_person(self) -> bool:
        return bool(
            self.children.blocked
            or any(ask.stops_the_clock for ask in self.ledger.state.asks.values())
            or any(issubclass(kind, HumanResponseEvent) for kind in self.graph.outside)
        )

    def _toggle_pause(self) -> None:
        self.clock.toggle_pause()
        if not self.clock.is_paused:
            self._watch_time()
        if self.parent:
            above, call = self.parent
            if self in above.children.of(call.attempt):
                above.children.note(self, call.attempt, self.clock.is_paused)
                above.ledger.try_advance()

    def _watch_time(self) -> None:
        if self.clock.limit is not None:
            on_loop(self.loop, self._check_time)

    def _check_time(self) -> None:
        with self.lock:
            ledger, clock = self.ledger, self.clock
            if ledger.is_open and clock.has_run_out(self.loop, self._check_time, self._variables):
                active = list(dict.fromkeys(attempt.job.step for attempt in self.attempts.values()))
                event = WorkflowTimedOutEvent(timeout=clock.limit or 0, active_steps=active)
                with suppress(JournalError):
                    self._fail(ledger.pack(event, "The timeout"))

    # Endings

    def cancel(self) -> None:
        with self.lock:
            ledger = self.ledger
            if self.phase is Phase.CONNECTING:
                self._deferred.append(self.cancel)
            elif ledger.is_open:
                self.phase = Phase.CANCELLING
                for child in list(self.children.live):
                    child.cancel()
                self._cancel_stored_children()
                self.end("cancelled", ledger.pack(WorkflowCancelledEvent(), "The event"))
            elif ledger.journal and self.is_done and ledger.can_resume():
                self._cancel_stored_children()
                if stored.cancel(ledger.journal, self.run_id, sync=False):
                    ledger.stored_status = "cancelled"

    def _cancel_stored_children(self) -> None:
        """Those that were suspended, or that a replay has not come to. Our own end is synced."""
        if journal := self.ledger.journal:
            for run in reversed(descendants(journal, self.run_id, unfinished=True)):
                stored.cancel(journal, run.run_id, sync=False)

    def is_failing(self) -> bool:
        return self.phase is _FAILING

    def _fail(self, ending: LiveValue, job: int = 0) -> None:
        """A run that can be resumed first lets the calls and threads in flight end, for a while."""
        if self.phase is _FAILING:
            if job:
                self.ledger.record(StepFailed(job))
        elif self.ledger.journal and self.attempts and self.ledger.is_open:
            self.phase = _FAILING
            drain = partial(self._drain, ending, job, time.monotonic() + _GRACE_SECONDS)
            on_loop(self.loop, self.loop.call_soon, drain)
        else:
            self.end("failed", ending, job)

    def _drain(self, ending: LiveValue, job: int, until: float) -> None:
        with self.lock, suppress(JournalError):
            if not self.ledger.is_open:
                return
            if time.monotonic() < until and any(run._has_work_in_flight() for run in self.family()):
                self.loop.call_later(_DRAIN_SECONDS, self._drain, ending, job, until)
                return
            attempts = list(self.attempts.values())
            self.end("failed", ending, job)
            for attempt in attempts:  # now, or one might run to its end with no one to record that
                attempt.cancel()

    def _has_work_in_flight(self) -> bool:
        return any(
            not self._is_waiting(attempt)
            and (attempt.calling or not self.graph.callables[attempt.job.step].is_async)
            for attempt in self.attempts.values()
        )

    def end(self, status: Status, ending: LiveValue, job: int = 0) -> None:
        ledger = self.ledger
        if not ledger.is_open or (self.phase is _FAILING and status == "completed"):
            return
        ledger.record(RunEnded(status, ending, job))
        if ledger.buffer is not None:
            self._commit(status)
        if ledger.is_open:
            ledger.stored_status = status
            synced = ledger.journal.sync() if ledger.journal else None
            self._halt(ending.value, error_of(ending.value), synced)

    def suspend(self, error: BaseException | None = None) -> None:
        with self.lock:
            journal = self.ledger.journal
            if self.phase is Phase.CONNECTING:
                self._deferred.append(partial(self.suspend, error))
            elif self.ledger.is_open:
                advice = " Resume it to go on." if journal else ""
                why = WorkflowRuntimeError(f"Run {self.run_id!r} was interrupted.{advice}")
                is_sending = self.ledger.is_held_up and error is None
                self._halt(None, error or why, journal.sync() if journal and is_sending else None)

    def _halt(
        self, ending: StopEvent | None, error: BaseException | None, synced: Future[None] | None
    ) -> None:
        self.ledger.close()
        self.phase, self.workflow, self.ending, self.error = _STOPPING, None, ending, error
        for child in list(self.children.live):
            if self.ledger.stored_status != "completed":
                child.suspend()
            elif child.parent and child.parent.call.attempt.attempt:  # its step is being stopped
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
        if self.ledger.journal and (claim := self.ledger.claim):
            claim.on_mail = None
            self.ledger.journal.release(claim)
        if self.loop.is_closed():
            self.settle()
        on_loop(self.loop, self._stop_tasks)

    def _stop_tasks(self) -> None:
        self.clock.stop()
        if self._watch:
            self._watch.let_go(self)
        attempts, self.attempts, self._watch = self.attempts.values(), {}, None
        tasks = {attempt.task for attempt in attempts if attempt.task}
        for attempt in attempts:
            attempt.cancel()
        if self.ledger.stored_status == "cancelled":
            hooks = (hook for attempt in attempts for hook in attempt.on_cancel or ())
            tasks.update(self.loop.create_task(hook(), context=Variables()) for hook in hooks)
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
