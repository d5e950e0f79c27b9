"""The state of a run, and every transition of it. There is no I/O, clock or asyncio here.

A run is a list of *records*. `State.apply` takes one, changes the state in place, and leaves the
jobs that should now start in `due`. The driver applies each record as it happens and commits the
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

A record is a list: its kind, then the arguments of the method of that name below.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from treadle.workflow.core.diff import diff
from treadle.workflow.core.store_values import StoreValues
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
from treadle.workflow.effects.identity import with_changing

UID_LENGTH = 32
_NO_CHANGES = LiveValue([], "[]").digest()

Record = Sequence[Any]
Plan = dict[str, dict[str, Any]]
"""`steps` maps a name to its `workers`, `join`, `take` and `collectors`, where it has them.
`routes` maps an event's name to the steps that take it, each with the parameters that it fits.
`outside` maps the name of each event that steps take from outside to its required fields."""
Output = Sequence[Any]
"""An event's name, its payload, and the steps to pass over because it answered their wait."""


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
    )

    def __init__(self, unpack: Callable[[Payload], Any]) -> None:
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

        self.unpack = unpack
        self.is_started = False
        self.due: list[Job] = []
        """Jobs that were just given a slot, or that wait for the time of a retry."""
        self.busy = 0
        self.delayed = 0
        self._pools: dict[str, _Pool] = {}

    def apply(self, record: Record) -> None:
        TRANSITIONS[record[0]](self, *record[1:])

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

    def _begin(self, uid: str) -> None:
        self.uid, self.status = uid, "running"

    def _plan(self, plan: Plan) -> None:
        self.plan = plan

    def _end(self, status: str, ending: Payload, job: int) -> None:
        """`job` is the one that completed or failed the run, or 0."""
        self.status, self.ending, self.failed_job = status, ending, job
        self.streamed += 1
        self.due.clear()
        if status == "completed":
            for work in (self.jobs, self.fans, self.joins, self.buffers, self.asks, self.waits):
                work.clear()
            self.early, self.passing = [], []
            self.held = self.editor = 0

    def _reopen(self, keeps_effects: bool = False) -> None:
        """The step that failed may take another path; the others replay.

        Journal 1 has this record with no argument: that step then made its effects afresh.
        """
        if keeps_effects and self.failed_job in self.jobs:
            self._failed(self.failed_job)
        elif failed := self.jobs.get(self.failed_job):
            self._forget(failed, keep_model_calls=True)
        for job in self.jobs.values():
            job.retries, job.retry_at, job.started, job.failure, job.failed_at = 0, *[None] * 4
        self.status, self.ending, self.failed_job = "running", None, 0

    def _park(self, until: float) -> None:
        """The run left memory while its timeout was running. Only recovery reads this."""

    def _caller(self, name: str, event_type: str) -> None:
        """Who sent the event from outside that the next records take."""

    def _answer(self, question: str, sent: float, caller: str | None, text: str) -> None:
        """The letter that the records before this one took as a question's answer."""

    # Events and jobs

    def _send(
        self, job: int, scope: Scope, digest: int | None, output: Output, step: str | None
    ) -> None:
        """An event sent by a job or, if that is 0, from outside. It belongs to no fan."""
        if job:
            self.log(job, scope).marks.setdefault(f"send {output[0]}", []).append(digest)
        self._route(output, 0, self.jobs[job].recoveries if job else None, step)

    def _done(self, job: int, outputs: list[Output], fans_out: bool) -> None:
        ended = self._remove(job)
        fan = ended.fan
        if fans_out:
            collectors = self.plan["steps"][ended.step]["collectors"]
            # A loop that nothing collects or joins would otherwise nest without end.
            if collectors or any("join" in step for step in self.plan["steps"].values()):
                self.counter += 1
                fan = self.counter  # the new fan takes the job's place in the outer one
                self.fans[fan] = Fan(ended.fan, ended.recoveries, {name: [] for name in collectors})
        for output in outputs:
            self._route(output, fan, ended.recoveries, None)
        if fan:
            self._leave(fan)

    def _retry(self, job: int, error: Payload, started: float, failed: float, at: float) -> None:
        again = self.jobs[job]
        self._forget(again, keep_model_calls=False)
        again.retries += 1
        again.failure, again.started, again.failed_at, again.retry_at = error, started, failed, at
        self.release(again)
        if self.is_started:
            self._delay(again)

    def _caught(self, job: int, handler: str, failure: Payload) -> None:
        failed = self._remove(job)
        recoveries = dict(failed.recoveries or {})
        recoveries[handler] = recoveries.get(handler, 0) + 1
        self._add(handler, [failure], failed.fan, recoveries)
        if failed.fan:
            self._leave(failed.fan)

    def _route(
        self, output: Output, fan: int, recoveries: dict[str, int] | None, only: str | None
    ) -> None:
        name, event, passed_over = output
        for step, ports in self.plan["routes"].get(name, ()):
            if step in passed_over or (only and step != only):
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

    def _forget(self, job: Job, *, keep_model_calls: bool) -> None:
        """Ready a job for a new attempt: its results and keys stay, its other effects go."""

        def forget(log: Log) -> None:
            log.reads, log.marks, log.streamed = {}, {}, {}
            log.edited, log.has_failed = -1, False

        self._rewind(job, forget, keep_model_calls=keep_model_calls)

    def _failed(self, job: int) -> None:
        """Ready a job to be resumed. What it read of the keys that it wrote is given to it again,
        so that it decides as it did, unless that led to a conflict."""
        failed, writers = self.jobs[job], self.store.writers

        def loosen(log: Log) -> None:
            was_refused = any(isinstance(each, str) for made in log.marks.values() for each in made)
            log.reads = {
                key: reads
                for key, reads in log.reads.items()
                if not was_refused and any(each[0] == job for each in writers.get(key, {}).values())
            }
            log.marks = {
                mark: [each for each in made if not isinstance(each, str)]
                for mark, made in log.marks.items()
            }
            closed = log.marks.get("close edit_state", [])
            if closed[-1:] == [_NO_CHANGES]:  # as a block that raised leaves
                closed.pop()
            log.streamed, log.has_failed = {}, True

        self._rewind(failed, loosen, keep_model_calls=True)

    def _rewind(self, job: Job, reset: Callable[[Log], None], *, keep_model_calls: bool) -> None:
        """`reset` each of a job's logs, and leave its calls for the next attempt to reuse."""

        def rewind(log: Log) -> None:
            reset(log)
            for call in log.calls:
                call.kept, call.abandoned, call.fence = True, None, None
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

    def _read(self, job: int, scope: Scope, key: str) -> None:
        """The record needs no value: its place among the writes says which version was read."""
        value, reads = self.store.share(key), self.log(job, scope).reads
        if (earlier := reads.get(key)) is None:
            reads[key] = Reads(value, value)
        else:
            earlier.steps.append(diff(earlier.last, value) or ())
            earlier.last = value

    def _write(
        self, job: int, scope: Scope, mark: str | None, digest: int | None, changes: Payload
    ) -> None:
        """`mark` is None for changes made in place, which stand or fall with the next barrier."""
        if job and mark:
            self.log(job, scope).marks.setdefault(mark, []).append(digest)
        elif job:
            log = self.log(job, scope)
            log.edited = len(log.calls)
        step = self.jobs[job].step if job else ""
        self.store.write(self.unpack(changes), (job, tuple(scope), step, mark))

    def _refused(self, job: int, scope: Scope, mark: str, conflict: str) -> None:
        self.log(job, scope).marks.setdefault(mark, []).append(conflict)

    def _lock(self, job: int, scope: Scope) -> None:
        self.log(job, scope).marks.setdefault("open edit_state", []).append(None)
        self.editor, self.editor_scope = job, list(scope)

    def _unlock(self) -> None:
        self.editor = 0

    def _stream(
        self, job: int, scope: Scope, event: Payload, question: str | None, name: str
    ) -> None:
        """`job` is 0 unless the job wrote this event itself, as an effect."""
        self.streamed += 1
        if job:
            streamed = self.log(job, scope).streamed
            streamed[name] = streamed.get(name, 0) + 1
        if question:
            self.asks[question] = Ask(question, event)
            if job:
                self.jobs[job].question = question

    def _collect(
        self,
        job: int,
        scope: Scope,
        buffer: str,
        name: str | None,
        event: Payload | None,
        taken: list[str] | None,
    ) -> None:
        """Add `event` to a buffer as `name`, then take one event out for each name in `taken`."""
        held = self.buffers.setdefault(self.jobs[job].step, {}).setdefault(buffer, {})
        if name:
            held.setdefault(name, []).append(event or self.jobs[job].events[0])
            self.held += 1
        result = None
        if taken is not None:
            queues = {kind: deque(held[kind]) for kind in set(taken)}
            result = [queues[kind].popleft() for kind in taken]
            held.update({kind: list(rest) for kind, rest in queues.items()})
            self.held -= len(result)
        self.log(job, scope).collects.append(result)

    def _concurrent(self, job: int) -> None:
        self.jobs[job].concurrent = True

    def _call(
        self, job: int, scope: Scope, kind: str, target: str, digest: str | None, seconds: float
    ) -> None:
        self.log(job, scope).calls.append(Call(kind, target, digest))
        self.jobs[job].span = max(self.jobs[job].span, seconds)

    def _reuse(self, job: int, scope: Scope, number: int) -> None:
        """This attempt has come to a call that an earlier one left."""
        call, caller = self.log(job, scope).calls[number], self.jobs[job]
        caller.results += 1
        call.kept, call.order = False, caller.results

    def _varies(self, job: int, scope: Scope, number: int, places: list[str]) -> None:
        """The call changed these traits of its own, so they don't tell it from another."""
        call = self.log(job, scope).calls[number]
        call.digest = with_changing(call.digest or "", places)

    def _drop(self, job: int, scope: Scope, number: int) -> None:
        """The step now asks something else, in the call that is recorded next."""
        log = self.log(job, scope)
        self._close(log.calls[number].ask)
        log.calls[number].kept, log.streamed = True, {}
        if log.edited == number:
            log.edited = len(log.calls)

    def _fence(self, job: int, scope: Scope, number: int) -> None:
        log = self.log(job, scope)
        log.calls[number].fence = log.counts()

    def _abandon(self, job: int, scope: Scope, number: int, seconds: float) -> None:
        call = self.log(job, scope).calls[number]
        self._close(call.ask)
        call.abandoned = seconds

    def _result(
        self, job: int, scope: Scope, number: int, outcome: str, result: Payload | None
    ) -> None:
        call, caller = self.log(job, scope).calls[number], self.jobs[job]
        self._close(call.ask)
        caller.results += 1
        call.outcome, call.result, call.order = outcome, result, caller.results
        if call.log:
            self._close_waits(call.log)
        if outcome == RETURNED:
            call.log = None

    # Questions and waits

    def _wait(self, job: int, scope: Scope, number: int, ask: str, *wanted: Any) -> None:
        """`wanted` is the rest of an `Ask`, from its event type on."""
        question = self.asks[ask].question if ask in self.asks else None
        wait = Ask(ask, question, job, tuple(scope), number, *wanted)
        self.asks[ask] = self.waits.setdefault(wait.event_type, {})[ask] = wait
        self.log(job, scope).calls[number].ask = ask
        self.jobs[job].question = None
        self.has_waited = True

    def _close(self, ask: str | None) -> None:
        if ask and (closed := self.asks.pop(ask, None)) and closed.job:
            del self.waits[closed.event_type][ask]
            if not self.waits[closed.event_type]:
                del self.waits[closed.event_type]

    def _close_waits(self, log: Log) -> None:
        for call in log.calls:
            self._close(call.ask)
            if call.log:
                self._close_waits(call.log)

    def _hold(self, event: Payload, is_passing: bool) -> None:
        (self.passing if is_passing else self.early).append(event)

    def _unhold(self, position: int, is_passing: bool) -> None:
        del (self.passing if is_passing else self.early)[position]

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


TRANSITIONS: dict[str, Callable[..., None]] = {
    kind: getattr(State, f"_{kind}")
    for kind in (
        *("begin", "plan", "end", "reopen", "send", "done", "retry", "caught"),
        *("read", "write", "lock", "unlock", "stream", "collect", "concurrent", "call", "reuse"),
        *("fence", "refused", "abandon", "result", "wait", "close", "hold", "unhold"),
        *("park", "caller", "failed", "varies", "drop", "answer"),
    )
}
