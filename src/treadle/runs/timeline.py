"""What a stored run did, in order: its records folded into numbered steps and timed entries."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from treadle.journal.protocol import Journal
from treadle.runs.history import failure_text
from treadle.workflow.core import plain
from treadle.workflow.core.ledger import read_commits, replay_record
from treadle.workflow.core.state import Output, Record, State
from treadle.workflow.core.store_values import OWN
from treadle.workflow.core.work import RAISED, Payload, Scope


@dataclass
class Visit:
    """One call of a step. They are numbered from 1, in the order in which they became due."""

    number: int
    step: str
    due: float
    took: list[str]
    """The types of the events that it was called with."""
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


@dataclass(frozen=True)
class Entry:
    time: float
    kind: str
    text: str
    number: int | None
    step: str | None
    seconds: float | None


class Timeline:
    """A run's `visits` and `entries`, and the `commits` that they were read from."""

    def __init__(self, journal: Journal, run_id: str) -> None:
        self.journal, self.run_id = journal, run_id
        self.commits: list[bytes] = []
        self.visits: list[Visit] = []
        self.entries: list[Entry] = []
        self.received: list[str] = []
        """The types of the events that were sent to its steps from outside."""
        self.state = State(plain.read)
        self._open: dict[int, Visit] = {}
        self._calls: dict[tuple[int, Scope, int], float] = {}
        self._time, self._position = 0.0, 0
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
        kind, *arguments = record
        state, counted = self.state, self.state.counter
        if kind in _EFFECTS and (visit := self._open.get(arguments[0])) and visit.before is None:
            visit.before = self._position
        if kind in _NOTES:
            _NOTES[kind](self, *arguments)
        replay_record(state, record)
        for number in range(counted + 1, state.counter + 1):
            if job := state.jobs.get(number):
                took = [plain.read(event).name for event in job.events]
                self._open[number] = Visit(len(self.visits) + 1, job.step, self._time, took)
                self.visits.append(self._open[number])

    def _add(self, kind: str, job: int, text: str, seconds: float | None = None) -> None:
        visit = self._open.get(job)
        number, step = (visit.number, visit.step) if visit else (None, None)
        self.entries.append(Entry(self._time, kind, text, number, step, seconds))

    def _close(self, job: int, status: str, text: str, sent: list[str]) -> None:
        visit = self._open[job]
        visit.status, visit.after = status, self._position + 1
        visit.seconds = round(self._time - visit.due, 3)
        visit.sent += sent
        self._add(status, job, text, visit.seconds)
        del self._open[job]

    # Each method below notes one kind of record, before the state has applied it.

    def _state(self, _: object) -> None:
        self._add("began", 0, "began from a saved state")

    def _caller(self, name: str, event_type: str) -> None:
        self._add("caller", 0, f"{name} sent {event_type}")

    def _reopen(self, *_: object) -> None:
        self._add("reopened", 0, "reopened")

    def _send(self, job: int, _: Scope, __: object, output: Output, ___: object) -> None:
        event = plain.read(output[1])
        (self._open[job].sent if job else self.received).append(event.name)
        verb = "sent" if job else "received"
        self._add(verb, job, f"{verb} {plain.brief(event)}")

    def _done(self, job: int, outputs: list[Output], _: bool) -> None:
        events = [plain.read(output[1]) for output in outputs]
        what = plain.brief(events[0]) if events else "nothing"
        more = f" and {len(events) - 1:,} more" if len(events) > 1 else ""
        self._close(job, "finished", f"returned {what}{more}", [event.name for event in events])

    def _retry(self, job: int, error: Payload, _: float, failed: float, at: float) -> None:
        self._open[job].retries += 1
        why = plain.error_text(plain.read(error))
        self._add(
            "retry", job, f"raised {why}; retry {self._open[job].retries} in {at - failed:.3g} s"
        )

    def _caught(self, job: int, handler: str, failure: Payload) -> None:
        event = plain.read(failure)
        why = plain.error_text(event["exception"])
        self._close(job, "failed", f"raised {why}; handed to '{handler}'", [event.name])

    def _end(self, status: str, ending: Payload, job: int) -> None:
        event = plain.read(ending)
        for visit in self._open.values():
            visit.before = self._position if visit.before is None else visit.before
        if status == "failed":
            return self._add(status, job, f"failed: {failure_text(event)}")
        if job:
            self._close(job, "finished", f"returned {plain.brief(event)}", [event.name])
        for visit in self._open.values():
            visit.status = "stopped"
        self._open.clear()
        self._add(status, 0, status)

    def _write(self, job: int, _: Scope, __: object, ___: object, changes: Payload) -> None:
        paths = (".".join(map(str, change[1])) for change in plain.read(changes))
        if keys := [path for path in dict.fromkeys(paths) if not path.startswith(OWN)]:
            more = f" and {len(keys) - 5:,} more" if len(keys) > 5 else ""
            self._add("wrote", job, f"wrote {', '.join(keys[:5])}{more}")

    def _stream(
        self, job: int, _: Scope, event: Payload, question: str | None, *__: object
    ) -> None:
        verb = "asked" if question else "streamed"
        about = f"{question}: " if question else ""
        self._add(verb, job, f"{verb} {about}{plain.brief(plain.read(event))}")

    def _call(self, job: int, scope: Scope, kind: str, target: str, *_: object) -> None:
        number = len(self.state.log(job, scope).calls)
        self._calls[job, tuple(scope), number] = self._time
        if kind != "wait":
            self._add("call", job, f"began {kind} {target}")

    def _wait(self, job: int, _: Scope, __: int, ask: str, event_type: str, *___: object) -> None:
        self._add("wait", job, f"waits for {plain.short_name(event_type)} ({ask})")

    def _abandon(self, job: int, scope: Scope, number: int, _: float) -> None:
        call = self.state.log(job, scope).calls[number]
        self._add("result", job, f"gave up on {call.kind} {call.target}")

    def _result(
        self, job: int, scope: Scope, number: int, outcome: str, result: Payload | None
    ) -> None:
        call, value = self.state.log(job, scope).calls[number], plain.read(result)
        if call.kind == "child":  # however it ended, its result is its id
            text = f"{'did not complete' if outcome == RAISED else 'completed'}, as run {value}"
        elif outcome == RAISED:
            text = "timed out" if value is None else f"raised {plain.error_text(value)}"
        else:
            text = f"gave {plain.brief(value)}"
        began = self._calls.get((job, tuple(scope), number))
        seconds = None if began is None else round(self._time - began, 3)
        self._add("result", job, f"{call.kind} {call.target} {text}", seconds)

    def to_json(self) -> dict[str, Any]:
        shown = ("number", "step", "status", "due", "seconds", "retries", "took", "sent")
        return {
            "steps": [{name: getattr(visit, name) for name in shown} for visit in self.visits],
            "timeline": [vars(entry) for entry in self.entries],
        }


_EFFECTS = frozenset(
    {"send", "done", "retry", "caught", "read", "write", "lock", "stream", "collect", "concurrent"}
    | {"call", "reuse", "fence", "refused", "abandon", "result", "wait"}
)
"""The records whose first argument is a job."""

_NOTES: dict[str, Callable[..., None]] = {
    kind: getattr(Timeline, f"_{kind}")
    for kind in (
        *("state", "reopen", "send", "done", "retry", "caught", "end"),
        *("write", "stream", "call", "wait", "abandon", "result", "caller"),
    )
}
