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

from treadle.agents.events import AgentOutput, ToolCall, ToolCallResult, ToolOutput
from treadle.agents.step_events import AgentStart
from treadle.journal.protocol import ENDED, Journal, UnknownRunError
from treadle.runs.history import is_an_agents
from treadle.runs.timeline import Call, Entry, Timeline, Visit, and_more
from treadle.workflow.core import plain, records
from treadle.workflow.core.work import RAISED, Payload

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
        self.replies: list[Row] = []
        self._begun: dict[Call, Row] = {}
        self._tool_of: dict[int, Row] = {}
        self._questions: set[str] = set()
        self._asked_by: set[int] = set()
        self._reply_of: dict[int, Row] = {}
        self._uncounted: list[str] = []
        self._spent_below: dict[str, Spent] = {}
        super().__init__(journal, run_id)

    def catch_up(self) -> None:
        """Slots are not journalled: a step's go to the calls that have begun, then the oldest."""
        super().catch_up()
        for entry in self.entries[len(self.rows) :]:
            self.rows.append(Row(entry, entry.kind))
            self._describe(self.rows[-1])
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
        return is_an_agents(self.state)

    def took(self, visit: Visit) -> str:
        """What a step was called with, on one line."""
        events = visit.events
        return plain.brief(plain.read(events[0])) + and_more(events, 1) if events else "nothing"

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

    def _describe(self, row: Row) -> None:
        """Give a new row the data of its entry's record."""
        call = row.entry.call
        match record := row.entry.record:
            case records.EventSent(output=sent):
                row.payloads = [sent.event]
                is_start = sent.name == AgentStart.__name__
                if is_start and (asked := plain.read(sent.event).get("user_msg")):
                    row.kind, row.facts["content"] = "user", _content(asked)
            case records.StepFinished():
                row.payloads, row.is_minor = [each.event for each in record.outputs], self.is_agent
            case records.StepRetried(error=payload) | records.StepCaught(failure=payload):
                row.payloads = [payload]
            case records.RunEnded() if row.kind != "completed" or not record.job:
                row.payloads = [record.ending]
                row.is_minor = self.is_agent and row.kind == "finished"
            case records.StoreWritten():
                row.is_minor = self.is_agent
            case records.WaitOpened():
                row.is_minor = record.id in self._questions
                if record.job in self._tool_of:
                    self._asked_by.add(record.job)
            case records.EventStreamed():
                self._describe_event(row, record)
            case records.CallBegan() if call:
                self._begun[call] = row
                row.kind, row.facts = call.kind, {"name": call.target, "is_open": True}
                if call.kind == "model" and self.is_agent and row.entry.number:
                    took = plain.read(self.visits[row.entry.number - 1].events[0])
                    row.facts["agent"] = took.get("agent") or took.get("progress", {}).get("agent")
                is_the_tools = not record.scope and record.job in self._tool_of
                row.is_minor = call.kind == "tool" and is_the_tools
            case records.CallAbandoned() if call in self._begun:
                self._settle(self._begun.pop(call), None)
            case records.CallEnded() if call:
                self._describe_result(row, call, record)

    def _describe_event(self, row: Row, record: records.EventStreamed) -> None:
        row.payloads, event, job = [record.event], plain.read(record.event), record.job
        agent = event.get("current_agent_name")
        if record.question_id:
            self._questions.add(record.question_id)
        if row.kind == "asked" and isinstance(event.get("prefix"), str):
            row.facts["content"] = event["prefix"]
        elif plain.is_a(event, AgentOutput) and job in self._reply_of:
            self._reply_of.pop(job).facts["agent"], row.is_minor = agent, True
        elif plain.is_a(event, ToolCall):
            row.kind, row.payloads, self._tool_of[job] = "tool", [], row
            row.facts = {"name": event["tool_name"], "arguments": event["tool_kwargs"]}
            row.facts |= {"agent": agent, "is_open": True}
        elif plain.is_a(event, ToolCallResult) and job in self._tool_of:
            called, row.is_minor = self._tool_of.pop(job), job not in self._asked_by
            if not row.is_minor:  # above the answer, its result would seem to have come without it
                self._settle(called, None)
                row.kind, row.facts["name"], row.payloads = "tool", called.facts["name"], []
            self._settle(called if row.is_minor else row, event["tool_output"])

    def _describe_result(self, row: Row, call: Call, record: records.CallEnded) -> None:
        value, has_raised = plain.read(record.result), record.outcome == RAISED
        row.payloads = [] if record.result is None else [record.result]
        if call.kind == "wait":
            row.kind = row.kind if has_raised else "answer"
            if isinstance(value, dict) and isinstance(value.get("response"), str):
                row.facts["content"] = value["response"]
            return
        begun = self._begun.pop(call, None)
        if begun:
            row.is_minor, begun.payloads = True, row.payloads
        else:  # a retry made the call again, or it began before a fork
            begun, row.kind, row.facts = row, call.kind, {"name": call.target}
        if call.kind == "child":
            unfinished = {"content": "It failed or was cancelled.", "is_error": True}
            self._settle(begun, unfinished if has_raised else None)
            begun.payloads, begun.facts["child"] = [], value
            self._uncounted.append(value)
        elif has_raised:
            why = plain.error_text(value) if value else "Timed out."
            self._settle(begun, {"content": why, "is_error": True})
        elif call.kind == "model" and isinstance(value, dict) and "usage" in value:
            self._settle(begun, {"content": _content(value["message"])})
            begun.facts["usage"] = value["usage"]
            begun.facts["calls"] = [made["tool_name"] for made in value["message"]["tool_calls"]]
            self.replies.append(begun)
            self._reply_of[record.job] = begun
        else:
            is_output = value is None or plain.is_a(value, ToolOutput)
            self._settle(begun, value if is_output else {"content": plain.brief(value)})

    def _settle(self, row: Row, output: dict[str, Any] | None) -> None:
        """End the call that `row` began, at the time of the newest row."""
        if row.facts.get("is_open"):
            seconds = round(self.rows[-1].entry.time - row.entry.time, 3)
            row.facts |= {"is_open": False, "seconds": seconds}
        if output:
            row.facts |= {"content": output["content"], "is_error": output.get("is_error", False)}


def failure_text(timeline: Timeline) -> str | None:
    """Which step failed a run, on what event, and the traceback."""
    if not ((failure := timeline.failure()) and failure["traceback"]):
        return None
    return "In step #{number} '{step}', on {event}:\n{traceback}".format(**failure)


def _content(message: Any) -> str:
    if isinstance(message, str):
        return message
    return "\n".join(block.get("text", "[image]") for block in message["blocks"])
