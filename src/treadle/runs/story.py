"""A run's timeline for a person: with its data, and one row for a call and its result.

An agent's messages and tool calls are known by the events that it streams, and a model's reply by
its fields, so the journal is all that is needed.
"""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from treadle.journal.protocol import ENDED, Journal, UnknownRunError
from treadle.runs.timeline import Entry, Timeline, Visit
from treadle.workflow.core import plain
from treadle.workflow.core.state import Output, Record
from treadle.workflow.core.store_values import OWN
from treadle.workflow.core.work import RAISED, Payload, Scope

Spent = list[tuple[str, dict[str, int]]]
"""For each reply of a model: its agent, or else its model, and its usage."""


@dataclass(slots=True)
class Row:
    entry: Entry
    kind: str
    """The entry's kind; or `user`, `model`, `tool`, `call`, `child` or `answer`."""
    is_minor: bool = False
    """It tells what another row does, or is an agent's own plumbing."""
    facts: dict[str, Any] = field(default_factory=dict)
    payloads: list[Payload] = field(default_factory=list)
    """What was sent, returned or raised. It is decoded only for the page that shows it."""


class Story(Timeline):
    """A timeline with a `Row` for each entry, and what each unfinished step is doing."""

    def __init__(self, journal: Journal, run_id: str) -> None:
        self.rows: list[Row] = []
        self.inputs: dict[int, list[Payload]] = {}
        """The events that each step, by number, was called with."""
        self.replies: list[Row] = []
        self._begun: dict[tuple[int, Scope, int], Row] = {}
        self._tool_of: dict[int, Row] = {}
        self._asked_by: set[int] = set()
        self._reply_of: dict[int, Row] = {}
        self._uncounted: list[str] = []
        self._spent_below: dict[str, Spent] = {}
        super().__init__(journal, run_id)

    def catch_up(self) -> None:
        """Slots are not journalled: a step's go to the calls that have begun, then the oldest."""
        super().catch_up()
        if self.run.status in ENDED:
            return
        is_driven, taken = self.run.owner and self.run.status == "running", Counter[str]()
        steps = self.state.plan["steps"]
        unfinished = [pair for pair in self._open.items() if pair[1].status == "unfinished"]
        for job, visit in sorted(unfinished, key=lambda pair: pair[1].before is None):
            if (self.state.jobs[job].retry_at or 0) > time.time():
                visit.status = "awaiting retry"
            elif is_driven and taken[visit.step] < steps[visit.step]["workers"]:
                visit.status = "running"
                taken[visit.step] += 1
            else:
                visit.status = "queued" if is_driven or visit.before is None else "waiting"

    @property
    def is_agent(self) -> bool:
        return "AgentStart" in self.state.plan.get(
            "routes", ()
        )  # a typed store comes before the plan

    def took(self, visit: Visit) -> str:
        """What a step was called with, on one line."""
        events = self.inputs.get(visit.number)
        if not events:
            return "nothing"
        more = f" and {len(events) - 1:,} more" if len(events) > 1 else ""
        return plain.brief(plain.read(events[0])) + more

    def tokens(self) -> dict[str, dict[str, int]]:
        """By agent or else by model, with those of the child runs that have ended."""
        while self._uncounted:
            with suppress(UnknownRunError):  # it has been erased
                child = Story(self.journal, child_id := self._uncounted.pop())
                self._spent_below[child_id] = child._spent()
                self._uncounted += child._uncounted
        totals: dict[str, dict[str, int]] = {}
        for who, usage in chain(self._spent(), *self._spent_below.values()):
            total = totals.setdefault(who, {})
            for name, count in {"calls": 1, **usage}.items():
                total[name] = total.get(name, 0) + count
        return totals

    def _spent(self) -> Spent:
        return [(r.facts.get("agent") or r.facts["name"], r.facts["usage"]) for r in self.replies]

    def _take(self, record: Record) -> None:
        kind, *arguments = record
        counted = self.state.counter
        super()._take(record)
        for job in range(counted + 1, self.state.counter + 1):
            if visit := self._open.get(job):
                self.inputs[visit.number] = self.state.jobs[job].events
        rows = [Row(entry, entry.kind) for entry in self.entries[len(self.rows) :]]
        self.rows += rows
        if rows and (tell := getattr(self, f"_tell_{kind}", None)):
            tell(rows[0], *arguments)

    # Each method below adds to the row of one kind of record, which the state has now applied.

    def _tell_send(
        self, row: Row, job: int, _: Scope, __: object, sent: Output, *___: object
    ) -> None:
        row.payloads = [sent[1]]
        if sent[0] == "AgentStart" and (asked := plain.read(sent[1]).get("user_msg")):
            row.kind, row.facts["content"] = "user", _content(asked)

    def _tell_done(self, row: Row, _: int, outputs: list[Output], *__: object) -> None:
        row.payloads, row.is_minor = [output[1] for output in outputs], self.is_agent

    def _tell_retry(self, row: Row, _: int, error: Payload, *__: object) -> None:
        row.payloads = [error]

    def _tell_caught(self, row: Row, _: int, __: str, failure: Payload) -> None:
        row.payloads = [failure]

    def _tell_end(self, row: Row, _: str, ending: Payload, __: int) -> None:
        row.payloads, row.is_minor = [ending], self.is_agent and row.kind == "finished"

    def _tell_write(self, row: Row, *arguments: Any) -> None:
        changes = [change for change in plain.read(arguments[-1]) if change[1][0][:1] != OWN]
        row.facts["keys"] = [change[1][0] for change in changes]
        row.facts["data"] = {".".join(map(str, path)): value for _, path, value in changes}
        row.is_minor = self.is_agent

    def _tell_wait(self, row: Row, job: int, _: Scope, __: int, ask: str, *___: object) -> None:
        row.is_minor = self.state.asks[ask].question is not None
        if job in self._tool_of:
            self._asked_by.add(job)

    def _tell_stream(self, row: Row, job: int, _: Scope, payload: Payload, *__: object) -> None:
        row.payloads, event = [payload], plain.read(payload)
        agent = event.get("current_agent_name")
        if row.kind == "asked" and isinstance(event.get("prefix"), str):
            row.facts["content"] = event["prefix"]
        elif event.name == "AgentOutput" and job in self._reply_of:
            self._reply_of.pop(job).facts["agent"], row.is_minor = agent, True
        elif event.name == "ToolCall" and event.keys() >= {"tool_name", "tool_kwargs"}:
            row.kind, row.payloads, self._tool_of[job] = "tool", [], row
            row.facts = {"name": event["tool_name"], "arguments": event["tool_kwargs"]}
            row.facts |= {"agent": agent, "is_open": True}
        elif event.name == "ToolCallResult" and "tool_output" in event and job in self._tool_of:
            called, row.is_minor = self._tool_of.pop(job), job not in self._asked_by
            if not row.is_minor:  # above the answer, its result would seem to have come without it
                self._settle(called, None)
                row.kind, row.facts["name"], row.payloads = "tool", called.facts["name"], []
            self._settle(called if row.is_minor else row, event["tool_output"])

    def _tell_call(
        self, row: Row, job: int, scope: Scope, kind: str, target: str, *_: object
    ) -> None:
        self._begun[job, tuple(scope), len(self.state.log(job, scope).calls) - 1] = row
        row.kind, row.facts = kind, {"name": target, "is_open": True}
        row.is_minor = kind == "tool" and not scope and job in self._tool_of

    def _tell_abandon(self, _: Row, job: int, scope: Scope, number: int, *__: object) -> None:
        if begun := self._begun.pop((job, tuple(scope), number), None):
            self._settle(begun, None)

    def _tell_result(
        self, row: Row, job: int, scope: Scope, number: int, outcome: str, result: Payload | None
    ) -> None:
        call, value = self.state.log(job, scope).calls[number], plain.read(result)
        row.payloads = [] if result is None else [result]
        if call.kind == "wait":
            row.kind = "answer" if outcome != RAISED else row.kind
            if isinstance(value, dict) and isinstance(value.get("response"), str):
                row.facts["content"] = value["response"]
            return
        begun = self._begun.pop((job, tuple(scope), number), None)
        if begun:
            row.is_minor, begun.payloads = True, row.payloads
        else:  # a retry made the call again, or it began before a fork
            begun, row.kind, row.facts = row, call.kind, {"name": call.target}
        if call.kind == "child":
            unfinished = {"content": "It failed or was cancelled.", "is_error": True}
            self._settle(begun, unfinished if outcome == RAISED else None)
            begun.payloads, begun.facts["child"] = [], value
            self._uncounted.append(value)
        elif outcome == RAISED:
            why = plain.error_text(value) if value else "Timed out."
            self._settle(begun, {"content": why, "is_error": True})
        elif call.kind == "model" and isinstance(value, dict) and "usage" in value:
            self._settle(begun, {"content": _content(value["message"])})
            begun.facts["usage"] = value["usage"]
            begun.facts["calls"] = [made["tool_name"] for made in value["message"]["tool_calls"]]
            self.replies.append(begun)
            self._reply_of[job] = begun
        else:
            is_output = value is None or getattr(value, "name", None) == "ToolOutput"
            self._settle(begun, value if is_output else {"content": plain.brief(value)})

    def _settle(self, row: Row, output: dict[str, Any] | None) -> None:
        if row.facts.get("is_open"):
            row.facts |= {"is_open": False, "seconds": round(self._time - row.entry.time, 3)}
        if output:
            row.facts |= {"content": output["content"], "is_error": output.get("is_error", False)}


def _content(message: Any) -> str:
    if isinstance(message, str):
        return message
    return "\n".join(block.get("text", "[image]") for block in message["blocks"])
