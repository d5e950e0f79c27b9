"""The state of a run, and every transition of it. There is no I/O, clock or asyncio here.

A run is a list of *records*. `State.apply` takes one, changes the state in place, and leaves the
jobs that should now start in `due`. A run applies each record as it happens and commits the
same records to the journal. Recovery applies them again, so it can't disagree with the live run.

A *job* is one call of a step. An event makes a job for each step that takes it, as the *plan* says;
the plan is itself a record, so a journal can be read without the workflow's code, or with changed
code. Events, results and questions are opaque payloads here.

An unfinished job has a *log* of its effects. When the job runs again after a crash, it is given
what the log holds instead of acting twice (see `replay`). A finished job leaves nothing behind, and
neither do the effects inside a finished call, so the state is only as large as the open work.

A step that returns a list opens a *fan*. Jobs that descend from its events belong to it; when the
last has ended, the fan closes and its collectors run, one level out.

Worker slots and queues are not recorded. After recovery, `start` queues every unfinished job.

Each kind of record has the method below that bears its stored name.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

from treadle.workflow.core import records
from treadle.workflow.core.diff import diff
from treadle.workflow.core.identity import with_changing
from treadle.workflow.core.records import Output, Plan, Record
from treadle.workflow.core.store_values import TURN, StoreValues, Writer
from treadle.workflow.core.work import (
    OPEN,
    RAISED,
    RETURNED,
    Ask,
    Call,
    Fan,
    Job,
    LiveValue,
    Log,
    Payload,
    Reads,
    Scope,
)

UID_LENGTH = 32
_NO_CHANGES = LiveValue([], "[]").digest()


class _Pool:
    """One step's worker slots."""

    __slots__ = ("free", "queue", "size")

    def __init__(self) -> None:
        self.size = 0
        self.free: list[int] = []
        self.queue: deque[Job] | None = None


class State:
    __slots__ = (
        *("uid", "plan", "status", "ending", "failed_job", "counter", "jobs", "fans", "joins"),
        *("buffers", "asks", "waits", "has_waited", "early", "held", "store", "editor", "streamed"),
        *("passing", "editor_scope", "unpack", "is_started", "due", "busy", "delayed", "_pools"),
        "inherit",
    )

    def __init__(
        self,
        unpack: Callable[[Payload], Any],
        inherit: Callable[[records.SessionJoined], dict[str, Any]] = lambda _: {},
    ) -> None:
        self.uid = ""
        """Random. A run from `Context.from_dict` has that of its original, and then a `branch`."""
        self.plan: Plan = {}
        self.status = "new"
        self.ending: Payload | None = None
        self.failed_job = 0
        self.counter = 0
        self.jobs: dict[int, Job] = {}
        self.fans: dict[int, Fan] = {}
        self.joins: dict[int, dict[str, list[list[Payload]]]] = {}
        """By fan and step, the events that have come for each parameter."""
        self.buffers: dict[str, dict[str, dict[str, list[Payload]]]] = {}
        """By step, buffer and type, the events that `collect_events` holds."""
        self.asks: dict[str, Ask] = {}
        self.waits: dict[str, dict[str, Ask]] = {}
        """The asks that a job waits on, by event type."""
        self.has_waited = False
        self.early: list[Payload] = []
        """Answers that came before their wait was open."""
        self.passing: list[Payload] = []
        """Events that no step takes, kept for a wait that opens in the same turn of the loop."""
        self.held = 0
        """How many events the fans, joins and buffers hold."""
        self.store = StoreValues()
        self.editor = 0
        """The job whose `edit_state` block is open."""
        self.editor_scope: list[int] = []
        self.streamed = 0

        self.unpack, self.inherit = unpack, inherit
        self.is_started = False
        self.due: list[Job] = []
        """Jobs that were just given a slot, or that wait for the time of a retry."""
        self.busy = 0
        self.delayed = 0
        self._pools: dict[str, _Pool] = {}

    def apply(self, record: Record) -> None:
        TRANSITIONS[type(record)](self, record)

    @property
    def pending(self) -> int:
        return len(self.jobs) + self.held + len(self.early)

    @property
    def branch(self) -> str:
        """What the ids of the run's children end with, to keep them apart from its original's."""
        return self.uid[UID_LENGTH:]

    def job_of(self, wait: Ask) -> Job:
        return self.jobs[wait.job]

    # The run

    def _begin(self, record: records.RunBegan) -> None:
        self.uid, self.status = record.uid, "running"

    def _plan(self, record: records.Planned) -> None:
        self.plan = record.plan

    def _rename(self, record: records.StepsRenamed) -> None:
        def renamed(by_step: Any) -> Any:
            return by_step and {record.names.get(s, s): held for s, held in by_step.items()}

        for job in self.jobs.values():
            job.step, job.recoveries = record.names.get(job.step, job.step), renamed(job.recoveries)
        for fan in self.fans.values():
            fan.collected, fan.recoveries = renamed(fan.collected), renamed(fan.recoveries)
        self.joins = {fan: renamed(steps) for fan, steps in self.joins.items()}
        self.buffers = renamed(self.buffers)

    def _end(self, record: records.RunEnded) -> None:
        self.status, self.ending, self.failed_job = record.status, record.ending, record.job
        self.streamed += 1
        self.due.clear()
        if record.status == "completed":
            for work in (self.jobs, self.fans, self.joins, self.buffers, self.asks, self.waits):
                work.clear()
            self.early, self.passing = [], []
            self.held = self.editor = 0

    def _reopen(self, record: records.RunReopened) -> None:
        """The step that failed may take another path; the others replay."""
        if record.keeps_effects and self.failed_job in self.jobs:
            self._failed(records.StepFailed(self.failed_job))
        elif failed := self.jobs.get(self.failed_job):
            self._forget(failed, keep_model_calls=True)
        for job in self.jobs.values():
            job.retries, job.retry_at, job.started, job.failure, job.failed_at = 0, *[None] * 4
        self.status, self.ending, self.failed_job = "running", None, 0

    def _join(self, record: records.SessionJoined) -> None:
        self.store.values |= self.inherit(record) | {TURN: record.position}

    def _note(self, record: Record) -> None:
        """Some records are only for those who read the journal."""

    _park = _fork = _raised = _request = _caller = _answer = _note

    # Events and jobs

    def _send(self, sent: records.EventSent) -> None:
        """A sent event belongs to no fan."""
        if sent.job:
            self._mark(sent.job, sent.scope, f"send {sent.output.name}", sent.digest)
        self._route(sent.output, 0, self.jobs[sent.job].recoveries if sent.job else None, sent.step)

    def _done(self, record: records.StepFinished) -> None:
        ended = self._remove(record.job)
        fan = ended.fan
        if record.fans_out:
            collectors = self.plan["steps"][ended.step]["collectors"]
            # A loop that nothing collects or joins would otherwise nest without end.
            if collectors or any("join" in step for step in self.plan["steps"].values()):
                self.counter += 1
                fan = self.counter  # the new fan takes the job's place in the outer one
                self.fans[fan] = Fan(ended.fan, ended.recoveries, {name: [] for name in collectors})
        for output in record.outputs:
            self._route(output, fan, ended.recoveries, None)
        if fan:
            self._leave(fan)

    def _retry(self, record: records.StepRetried) -> None:
        job = self.jobs[record.job]
        self._forget(job, keep_model_calls=False)
        job.retries += 1
        job.failure, job.started = record.error, record.started
        job.failed_at, job.retry_at = record.failed_at, record.retry_at
        self.release(job)
        if self.is_started:
            self._delay(job)

    def _caught(self, record: records.StepCaught) -> None:
        failed = self._remove(record.job)
        recoveries = dict(failed.recoveries or {})
        recoveries[record.handler] = recoveries.get(record.handler, 0) + 1
        self._add(record.handler, [record.failure], failed.fan, recoveries)
        if failed.fan:
            self._leave(failed.fan)

    def _route(
        self, output: Output, fan: int, recoveries: dict[str, int] | None, only: str | None
    ) -> None:
        event = output.event
        for step, ports in self.plan["routes"].get(output.name, ()):
            if step in output.passed_over or (only and step != only):
                continue
            spec = self.plan["steps"][step]
            if "take" in spec:
                self._gather(step, spec["take"], event, fan)
            elif "join" in spec:
                waiting = self.joins.setdefault(fan, {}).setdefault(step, [])
                waiting += [[] for _ in range(spec["join"] - len(waiting))]
                min((waiting[port] for port in ports), key=len).append(event)
                self.held += 1
                if all(waiting):
                    self.held -= len(waiting)
                    self._add(step, [events.pop(0) for events in waiting], fan, recoveries)
            else:
                self._add(step, [event], fan, recoveries)

    def _gather(self, step: str, take: int, event: Payload, fan: int) -> None:
        if fan and (events := self.fans[fan].collected.get(step)) is not None:
            events.append(event)
            self.held += 1
            if len(events) == take:
                self._hand_over(self.fans[fan], step)

    def _hand_over(self, fan: Fan, collector: str) -> None:
        events = fan.collected.pop(collector)
        self.held -= len(events)
        self._add(collector, events, fan.parent, fan.recoveries)

    def _leave(self, number: int) -> None:
        """One job or inner fan has ended. Close the fans that are now empty, innermost first."""
        while number:
            fan = self.fans[number]
            fan.open -= 1
            if fan.open:
                return
            del self.fans[number]
            unjoined = self.joins.pop(number, {}).values()
            self.held -= sum(len(events) for ports in unjoined for events in ports)
            for collector in list(fan.collected):
                self._hand_over(fan, collector)
            number = fan.parent

    def _add(
        self, step: str, events: list[Payload], fan: int, recoveries: dict[str, int] | None
    ) -> None:
        self.counter += 1
        job = self.jobs[self.counter] = Job(self.counter, step, events, fan, recoveries)
        if fan:
            self.fans[fan].open += 1
        if self.is_started:
            self.enqueue(job)

    def _remove(self, number: int) -> Job:
        job = self.jobs.pop(number)
        if job.log and job.log.calls:
            self._close_waits(job.log)
        if not self.jobs:  # no one is left to conflict with them
            self.store.writers.clear()
        if self.editor == number:
            self.editor = 0
        self.release(job)
        return job

    def restart(self, job: Job) -> None:
        """Have a job of a fork read the store afresh. Its calls stand, if it makes them again."""
        self._forget(job, keep_model_calls=True)

    def _forget(self, job: Job, *, keep_model_calls: bool) -> None:
        """Prepare a job for a new attempt: its results and keys stay, its other effects go."""

        def forget(log: Log) -> None:
            log.reads, log.marks, log.streamed = {}, {}, {}
            log.edited, log.has_failed = -1, False

        self._rewind(job, forget, keep_model_calls=keep_model_calls)

    def _failed(self, record: records.StepFailed) -> None:
        """Prepare a job to be resumed. What it read of the keys that it wrote is given to it again,
        so that it decides as it did, unless that led to a conflict."""
        job, writers = self.jobs[record.job], self.store.writers

        def loosen(log: Log) -> None:
            was_refused = any(isinstance(each, str) for made in log.marks.values() for each in made)
            log.reads = {
                key: reads
                for key, reads in log.reads.items()
                if not was_refused
                and any(each.job == job.id for each in writers.get(key, {}).values())
            }
            log.marks = {
                mark: [each for each in made if not isinstance(each, str)]
                for mark, made in log.marks.items()
            }
            closed = log.marks.get("close edit_state", [])
            if closed[-1:] == [_NO_CHANGES]:  # as a block that raised leaves
                closed.pop()
            log.streamed, log.has_failed = {}, True

        self._rewind(job, loosen, keep_model_calls=True)

    def _rewind(self, job: Job, reset: Callable[[Log], None], *, keep_model_calls: bool) -> None:
        """`reset` each of a job's logs, and leave its calls for the next attempt to reuse."""

        def rewind(log: Log) -> None:
            reset(log)
            for call in log.calls:
                call.kept, call.abandoned, call.stream_end = True, None, None
                if call.outcome == RAISED or (call.kind == "model" and not keep_model_calls):
                    call.outcome, call.result = OPEN, None
                if call.log:
                    rewind(call.log)

        if job.log:
            self._close_waits(job.log)
            rewind(job.log)
        if self.editor == job.id:
            self.editor = 0

    # A job's effects

    def log(self, job: int, scope: Scope) -> Log:
        holder: Job | Call = self.jobs[job]
        log = holder.log = holder.log or Log()
        for number in scope:
            holder = log.calls[number]
            log = holder.log = holder.log or Log()
        return log

    def _mark(self, job: int, scope: Scope, mark: str, digest: int | str | None) -> None:
        self.log(job, scope).marks.setdefault(mark, []).append(digest)

    def _value(self, record: records.ValueNoted) -> None:
        self.log(record.job, record.scope).noted.setdefault(record.name, []).append(record.value)

    def _read(self, record: records.KeyRead) -> None:
        value, reads = self.store.share(record.key), self.log(record.job, record.scope).reads
        if (earlier := reads.get(record.key)) is None:
            reads[record.key] = Reads(value, value)
        else:
            earlier.steps.append(diff(earlier.last, value) or ())
            earlier.last = value

    def _write(self, record: records.StoreWritten) -> None:
        job, scope, mark = record.job, record.scope, record.mark
        if job and mark:
            self._mark(job, scope, mark, record.digest)
        elif job:
            log = self.log(job, scope)
            log.edited = len(log.calls)
        step = self.jobs[job].step if job else ""
        self.store.write(self.unpack(record.changes), Writer(job, tuple(scope), step, mark))

    def _refused(self, record: records.EffectRefused) -> None:
        self._mark(record.job, record.scope, record.mark, record.conflict)

    def _lock(self, record: records.EditOpened) -> None:
        self._mark(record.job, record.scope, "open edit_state", None)
        self.editor, self.editor_scope = record.job, list(record.scope)

    def _unlock(self, record: records.EditClosed) -> None:
        self.editor = 0

    def _stream(self, record: records.EventStreamed) -> None:
        self.streamed += 1
        if record.job:
            streamed = self.log(record.job, record.scope).streamed
            streamed[record.name] = streamed.get(record.name, 0) + 1
        if record.question_id:
            self.asks[record.question_id] = Ask(record.question_id, record.event)
            if record.job:
                self.jobs[record.job].question = record.question_id

    def _collect(self, record: records.EventCollected) -> None:
        job, result = self.jobs[record.job], None
        held = self.buffers.setdefault(job.step, {}).setdefault(record.buffer, {})
        if record.name:
            held.setdefault(record.name, []).append(record.event or job.events[0])
            self.held += 1
        if record.taken is not None:
            queues = {kind: deque(held[kind]) for kind in set(record.taken)}
            result = [queues[kind].popleft() for kind in record.taken]
            held.update({kind: list(rest) for kind, rest in queues.items()})
            self.held -= len(result)
        self.log(job.id, record.scope).collects.append(result)

    def _concurrent(self, record: records.StepWentConcurrent) -> None:
        self.jobs[record.job].concurrent = True

    # Recorded calls

    def call_at(self, job: int, scope: Scope, number: int) -> Call:
        return self.log(job, scope).calls[number]

    def _call(self, record: records.CallBegan) -> None:
        job = self.jobs[record.job]
        self.log(job.id, record.scope).calls.append(Call(record.kind, record.target, record.digest))
        job.span = max(job.span, record.seconds)

    def _result(self, record: records.CallEnded) -> None:
        call, job = self.call_at(record.job, record.scope, record.number), self.jobs[record.job]
        self._close_ask(call.ask)
        job.results += 1
        call.outcome, call.result, call.order = record.outcome, record.result, job.results
        if call.log:
            self._close_waits(call.log)
        if record.outcome == RETURNED:
            call.log = None

    def _abandon(self, record: records.CallAbandoned) -> None:
        call = self.call_at(record.job, record.scope, record.number)
        self._close_ask(call.ask)
        call.abandoned = record.seconds

    def _reuse(self, record: records.CallReused) -> None:
        call, job = self.call_at(record.job, record.scope, record.number), self.jobs[record.job]
        job.results += 1
        call.kept, call.order = False, job.results

    def _varies(self, record: records.CallVaried) -> None:
        call = self.call_at(record.job, record.scope, record.number)
        call.digest = with_changing(call.digest or "", record.places)

    def _drop(self, record: records.CallDropped) -> None:
        log = self.log(record.job, record.scope)
        self._close_ask(log.calls[record.number].ask)
        log.calls[record.number].kept, log.streamed = True, {}
        if log.edited == record.number:
            log.edited = len(log.calls)

    def _fence(self, record: records.CallStreamEnded) -> None:
        log = self.log(record.job, record.scope)
        log.calls[record.number].stream_end = log.counts()

    # Questions and waits

    def _wait(self, record: records.WaitOpened) -> None:
        question = self.asks[record.id].question if record.id in self.asks else None
        wait = Ask(question=question, **record._asdict())
        self.asks[wait.id] = self.waits.setdefault(wait.event_type, {})[wait.id] = wait
        self.call_at(wait.job, wait.scope, wait.number).ask = wait.id
        self.jobs[wait.job].question = None
        self.has_waited = True

    def _sleep(self, record: records.SleepBegan) -> None:
        self.asks[record.id] = Ask(**record._asdict())
        self.call_at(record.job, record.scope, record.number).ask = record.id

    def _close(self, record: records.AskClosed) -> None:
        self._close_ask(record.id)

    def _close_ask(self, ask_id: str | None) -> None:
        if ask_id and (closed := self.asks.pop(ask_id, None)) and closed.event_type:
            del self.waits[closed.event_type][ask_id]
            if not self.waits[closed.event_type]:
                del self.waits[closed.event_type]

    def _close_waits(self, log: Log) -> None:
        for call in log.calls:
            self._close_ask(call.ask)
            if call.log:
                self._close_waits(call.log)

    def _hold(self, record: records.EventHeld) -> None:
        (self.passing if record.is_passing else self.early).append(record.event)

    def _unhold(self, record: records.EventReleased) -> None:
        del (self.passing if record.is_passing else self.early)[record.position]

    # Worker slots

    def start(self) -> None:
        """Queue every unfinished job, first the one that must regain its lock on the store."""
        self.is_started = True
        for job in sorted(self.jobs.values(), key=lambda job: job.id != self.editor):
            if job.retry_at is None:
                self.enqueue(job)
            else:
                self._delay(job)

    def _delay(self, job: Job) -> None:
        self.delayed += 1
        self.due.append(job)

    def end_delay(self, job: Job) -> None:
        self.delayed -= 1
        self.enqueue(job)

    def enqueue(self, job: Job, *, first: bool = False) -> None:
        pool = self._pools.get(job.step) or self._pools.setdefault(job.step, _Pool())
        if pool.free:
            job.slot = pool.free.pop()
        elif pool.size < self.plan["steps"][job.step]["workers"]:
            job.slot = pool.size
            pool.size += 1
        else:
            queue = pool.queue = pool.queue or deque()
            (queue.appendleft if first else queue.append)(job)
            return
        self.busy += 1
        self.due.append(job)

    def release(self, job: Job) -> None:
        """Pass the job's slot on or, if it is in line for one, take it out of the line."""
        pool = self._pools.get(job.step)
        if pool is None:
            return
        if job.slot is None:
            if pool.queue:
                pool.queue = deque(other for other in pool.queue if other is not job)
        elif pool.queue:
            following = pool.queue.popleft()
            following.slot = job.slot
            self.due.append(following)
        else:
            pool.free.append(job.slot)
            self.busy -= 1
        job.slot = None


TRANSITIONS: dict[type, Callable[[State, Any], None]] = {
    kind: getattr(State, f"_{name}")
    for name, kind in records.KINDS.items()
    if kind is not records.RunLoaded  # which `snapshot.apply_stored` takes
}
