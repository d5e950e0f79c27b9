"""What a stored run did, in order: its records folded into numbered steps and timed entries."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from treadle.journal.protocol import Journal
from treadle.runs.history import failure_text
from treadle.workflow.core import plain, records, snapshot
from treadle.workflow.core.commits import read_commits
from treadle.workflow.core.diff import CUT, DROP, GROW, Change
from treadle.workflow.core.ledger import new_state
from treadle.workflow.core.records import Record
from treadle.workflow.core.store_values import OWN
from treadle.workflow.core.values import MISSING, at
from treadle.workflow.core.work import RAISED, Payload


@dataclass
class Visit:
    """One call of a step. They are numbered from 1, in the order in which they became due."""

    number: int
    step: str
    due: float
    events: list[Payload]
    """What it was called with."""
    took: list[str]
    """The types of those events."""
    sent: list[str] = field(default_factory=list)
    status: str = "unfinished"
    """Or `waiting`, `finished`, `failed`, or `stopped` by the end of the run."""
    retries: int = 0
    seconds: float | None = None
    """From when it was due until it ended."""
    before: int | None = None
    """How many commits the run had before this call's first effect."""
    after: int | None = None
    """How many it had once this call had ended."""
    cause: int | None = None
    """The number of the call whose event made it due."""
    traceback: str | None = None
    """Of its latest failure."""
    changes: list["Changed"] = field(default_factory=list)


@dataclass(frozen=True)
class Changed:
    """One part of the store before a write, and after it. `MISSING` stands for no such part."""

    verb: Literal["set", "deleted", "added", "removed"]
    """Items are added to a list or a set, which are `new`, or removed from its end, which are
    `old`."""
    path: str
    old: Any
    new: Any


@dataclass(frozen=True)
class Entry:
    time: float
    kind: str
    text: str
    number: int | None
    step: str | None
    seconds: float | None
    record: Record
    call: "Call | None" = None
    """The recorded call that it begins or ends."""
    detail: Any = None
    """The traceback of a failure, or the `Changed` of a write."""

    def to_json(self) -> dict[str, Any]:
        shown = ("time", "kind", "text", "number", "step", "seconds")
        return {name: getattr(self, name) for name in shown}


@dataclass(frozen=True)
class Call:
    kind: str
    target: str
    place: tuple[int, ...]
    """Its job, its scope and its number."""


class Timeline:
    """A run's `visits` and `entries`, and the `commits` that they were read from."""

    def __init__(self, journal: Journal, run_id: str) -> None:
        self.journal, self.run_id = journal, run_id
        self.commits: list[bytes] = []
        self.visits: list[Visit] = []
        self.entries: list[Entry] = []
        self.received: list[str] = []
        """The types of the events that were sent to its steps from outside."""
        self.state = new_state(plain.PlainUnpacker(), journal)
        self._open: dict[int, Visit] = {}
        self._calls: dict[tuple[int, ...], float] = {}
        self._time, self._position = 0.0, 0
        self._record: Record = ()
        self.catch_up()

    def catch_up(self) -> None:
        """Take in the commits that were made since the last look."""
        self.run = self.journal.info(self.run_id)
        known = len(self.commits)
        self.commits += self.journal.tail(self.run_id, known)
        for position, commit in enumerate(read_commits(self.commits[known:]), known):
            self._time, self._position = commit.time / 1000, position
            for record in commit.records:
                self._take(record)
        waiting = {wait.job for wait in self.state.asks.values()}
        is_idle = self.run.status == "waiting"  # as when a step awaits a waiting child
        for job, visit in self._open.items():
            if job == self.state.failed_job:
                visit.status = "failed"
            elif job in waiting or (is_idle and visit.before is not None):
                visit.status = "waiting"
            else:
                visit.status = "unfinished"

    def _take(self, record: Record) -> None:
        state, counted, self._record = self.state, self.state.counter, record
        visit = self._open.get(getattr(record, "job", 0))
        if visit and visit.before is None:
            visit.before = self._position
        self._note(record)
        cause = visit.number if visit else None
        snapshot.apply_stored(state, record)
        for number in range(counted + 1, state.counter + 1):
            if job := state.jobs.get(number):
                took = [plain.read(event).name for event in job.events]
                visit = Visit(len(self.visits) + 1, job.step, self._time, job.events, took)
                visit.cause = cause
                self._open[number] = visit
                self.visits.append(visit)

    def _add(
        self,
        kind: str,
        text: str,
        seconds: float | None = None,
        call: Call | None = None,
        detail: Any = None,
    ) -> None:
        visit = self._open.get(getattr(self._record, "job", 0))
        if visit and kind in ("retry", "failed"):
            detail = visit.traceback
        number, step = (visit.number, visit.step) if visit else (None, None)
        self.entries.append(
            Entry(self._time, kind, text, number, step, seconds, self._record, call, detail)
        )

    def _close(self, job: int, status: str, text: str, sent: list[str]) -> None:
        visit = self._open[job]
        visit.status, visit.after = status, self._position + 1
        visit.seconds = round(self._time - visit.due, 3)
        visit.sent += sent
        self._add(status, text, visit.seconds)
        del self._open[job]

    def _note(self, record: Record) -> None:
        """Make the entries for a record that the state has yet to apply."""
        match record:
            case records.RunLoaded():
                self._add("began", "began from a saved state")
            case records.RunForked():
                side = "before" if record.before else "after"
                said = [f"forked from {record.origin}, {side} its step {record.step}"]
                for path, old, new in plain.read(record.changes):
                    said.append(f"{path} was {plain.brief(old)}, and is {plain.brief(new)}")
                self._add("forked", "; ".join(said))
            case records.StepsRenamed():
                names = (f"'{old}' is now '{new}'" for old, new in record.names.items())
                self._add("renamed", ", ".join(names))
            case records.SleepBegan():
                until = datetime.fromtimestamp(record.deadline, UTC)
                self._add("sleep", f"sleeps until {until:%Y-%m-%d %H:%M:%S} UTC")
            case records.CallerNamed():
                self._add("caller", f"{record.name} sent {record.event_type}")
            case records.RunReopened():
                self._add("reopened", "reopened")
            case records.RunEnded():
                self._note_end(record)
            case records.EventSent(job=job):
                event = plain.read(record.output.event)
                (self._open[job].sent if job else self.received).append(event.name)
                verb = "sent" if job else "received"
                self._add(verb, f"{verb} {plain.brief(event)}")
            case records.StepFinished(job=job):
                events = [plain.read(output.event) for output in record.outputs]
                what = (plain.brief(events[0]) if events else "nothing") + and_more(events, 1)
                self._close(job, "finished", f"returned {what}", [event.name for event in events])
            case records.StepRetried(job=job):
                self._open[job].retries += 1
                why, delay = plain.read(record.error), record.retry_at - record.failed_at
                again = f"retry {self._open[job].retries} in {delay:.3g} s"
                self._add("retry", f"raised {plain.error_text(why)}; {again}")
            case records.StepCaught(job=job, handler=handler):
                event = plain.read(record.failure)
                why = plain.error_text(event["exception"])
                self._close(job, "failed", f"raised {why}; handed to '{handler}'", [event.name])
            case records.StepRaised():
                self._open[record.job].traceback = record.traceback
            case records.StoreWritten():
                users = (each for each in plain.read(record.changes) if each[1][0][:1] != OWN)
                made = [self._changed(change) for change in users]
                if keys := [*dict.fromkeys(change.path for change in made)]:
                    self._add(
                        "wrote", f"wrote {', '.join(keys[:5])}{and_more(keys, 5)}", detail=made
                    )
                if record.job in self._open:
                    self._open[record.job].changes += made
            case records.EventStreamed(question_id=asked):
                verb, about = ("asked", f"{asked}: ") if asked else ("streamed", "")
                self._add(verb, f"{verb} {about}{plain.brief(plain.read(record.event))}")
            case records.WaitOpened():
                self._add("wait", f"waits for {plain.short_name(record.event_type)} ({record.id})")
            case records.CallBegan(job=job, scope=scope, kind=kind, target=target):
                call = Call(kind, target, (job, *scope, len(self.state.log(job, scope).calls)))
                self._calls[call.place] = self._time
                if kind not in ("wait", "sleep"):
                    self._add("call", f"began {kind} {target}", call=call)
            case records.CallEnded() | records.CallAbandoned():
                self._note_outcome(record)

    def _changed(self, change: Change) -> Changed:
        verb, path, value = change
        old = at(self.state.store.values, path)
        name = path[0] + "".join(
            f".{key}" if isinstance(key, str) else f"[{key!r}]" for key in path[1:]
        )
        if verb == GROW:
            return Changed("added", name, MISSING, value)
        if verb == CUT:
            return Changed("removed", name, old[value:], MISSING)
        return (
            Changed("deleted", name, old, MISSING)
            if verb == DROP
            else Changed("set", name, old, value)
        )

    def failure(self) -> dict[str, Any] | None:
        """Where a failed run failed: its step's `number` and name, its `event` and the
        `traceback`."""
        if self.state.status != "failed" or not (visit := self._open.get(self.state.failed_job)):
            return None
        event = plain.brief(plain.read(visit.events[0])) if visit.events else "nothing"
        about = {"number": visit.number, "step": visit.step, "traceback": visit.traceback}
        return about | {"event": event + and_more(visit.events, 1)}

    def _note_end(self, record: records.RunEnded) -> None:
        event = plain.read(record.ending)
        for visit in self._open.values():
            visit.before = self._position if visit.before is None else visit.before
        if record.status == "failed":
            return self._add("failed", f"failed: {failure_text(event)}")
        if record.job:
            self._close(record.job, "finished", f"returned {plain.brief(event)}", [event.name])
        for visit in self._open.values():
            visit.status = "stopped"
        self._open.clear()
        self._add(record.status, record.status)

    def _note_outcome(self, record: records.CallEnded | records.CallAbandoned) -> None:
        logged = self.state.call_at(record.job, record.scope, record.number)
        call = Call(logged.kind, logged.target, (record.job, *record.scope, record.number))
        if isinstance(record, records.CallAbandoned):
            return self._add("result", f"gave up on {call.kind} {call.target}", call=call)
        if call.kind == "sleep":
            return self._add("woke", "woke")
        value, has_raised = plain.read(record.result), record.outcome == RAISED
        if call.kind == "child":  # however it ended, its result is its id
            text = f"{'did not complete' if has_raised else 'completed'}, as run {value}"
        elif has_raised:
            text = "timed out" if value is None else f"raised {plain.error_text(value)}"
        else:
            text = f"gave {plain.brief(value)}"
        began = self._calls.get(call.place)
        seconds = None if began is None else round(self._time - began, 3)
        self._add("result", f"{call.kind} {call.target} {text}", seconds, call)

    def to_json(self) -> dict[str, Any]:
        shown = ("number", "step", "status", "due", "seconds", "retries", "took", "sent")
        return {
            "steps": [{name: getattr(visit, name) for name in shown} for visit in self.visits],
            "timeline": [entry.to_json() for entry in self.entries],
        }


def and_more(items: list[Any], shown: int) -> str:
    return f" and {len(items) - shown:,} more" if len(items) > shown else ""
