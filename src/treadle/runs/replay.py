"""Trying changed prompts or models on a past run, with all that it did answered from its record.

The run is forked from its beginning into a journal in memory. Its models are asked afresh, and
every other recorded call gets the outcome that the past run has for it.
"""

import asyncio
import difflib
import json
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from typing import Any

from treadle.agents.events import ToolOutput
from treadle.agents.team import Handoff
from treadle.agents.tools.adapters import AgentTool
from treadle.agents.tools.base import invoked
from treadle.journal import codec
from treadle.journal.family import family
from treadle.journal.memory import MemoryJournal
from treadle.journal.protocol import ENDED, Journal
from treadle.runs import control, history
from treadle.runs.story import Story
from treadle.runs.timeline import Timeline
from treadle.support.concurrency import in_thread
from treadle.support.errors import ReplayError
from treadle.workflow.core import records
from treadle.workflow.core.identity import base_of
from treadle.workflow.core.store_values import OWN
from treadle.workflow.core.work import RETURNED, Payload, text_of
from treadle.workflow.definition.base import WorkflowBase, prepare
from treadle.workflow.effects.calls import RecordedCall
from treadle.workflow.effects.frame import unrecorded
from treadle.workflow.effects.questions import named_id
from treadle.workflow.runtime import idle, start
from treadle.workflow.runtime.run import Host, Run

_NOT_RECORDED = "This is a replay, and the past run made no such call, so there is no result."


@dataclass(frozen=True)
class ReplayReport:
    """What a past run did, in `before`, and what the new code does, in `after`: a line for each
    model's reply, each call and question, and the ending."""

    before: list[str]
    after: list[str]

    @property
    def is_same(self) -> bool:
        """Whether nothing differs."""
        return self.before == self.after

    def diff(self) -> str:
        """The lines of both: `-` marks the past run's, and `+` the new code's."""
        shown: list[str] = []
        matcher = difflib.SequenceMatcher(None, self.before, self.after, autojunk=False)
        for verb, a, b, c, d in matcher.get_opcodes():
            old, new = self.before[a:b], [] if verb == "equal" else self.after[c:d]
            shown += (f"{' ' if verb == 'equal' else '-'} {line}" for line in old)
            shown += (f"+ {line}" for line in new)
        return "\n".join(shown)


@dataclass
class _Past:
    """One call of the past run, and what it wrote to the store."""

    digest: str | None
    ended: records.CallEnded
    writes: list[Payload]
    is_used: bool = False


@dataclass(slots=True)
class _Record(Host):
    calls: dict[tuple[str, str], list[_Past]] = field(default_factory=lambda: defaultdict(list))
    received: list[tuple[float, Payload]] = field(default_factory=list)
    """The events that were sent to steps from outside, with their times."""
    stopped: str | None = None

    def read(self, timeline: Timeline) -> None:
        digests: dict[object, str | None] = {}
        writes: dict[object, list[Payload]] = defaultdict(list)
        has_begun = bool(timeline.run.origin)
        for entry in timeline.entries:
            match record := entry.record:
                case records.EventSent(job=0):
                    self.received += [(entry.time, record.output.event)] * has_begun
                    has_begun = True
                case records.CallBegan() if entry.call:
                    digests[entry.call.place] = base_of(record.digest)
                case records.StoreWritten(scope=[outer, *_]):
                    writes[record.job, outer].append(record.changes)
                case records.CallEnded(scope=[]) if call := entry.call:
                    past = _Past(digests.get(call.place), record, writes[call.place])
                    self.calls[call.kind, call.target].append(past)

    def take(self, kind: str, targets: list[str], digest: str | None) -> _Past | None:
        """An equal call's. A model is told if a tool has none, but code must be given something."""
        made = [past for target in targets for past in self.calls[kind, target]]
        equal = [past for past in made if past.digest == base_of(digest)]
        unused = (p for p in (equal if equal or kind == "tool" else made) if not p.is_used)
        if past := next(unused, None) or next(reversed(equal), None):
            past.is_used = True
        return past


class _Replayed(Run):
    host: _Record

    def admits(self, call: RecordedCall) -> bool:
        kind, targets = call.entry.kind, [call.entry.target]
        tool = invoked.get() if kind == "tool" else None
        if kind in ("model", "child") or type(tool) in (Handoff, AgentTool):
            return True
        past = self.host.take(
            kind, [*targets, *(tool.metadata.was if tool else ())], call.entry.digest
        )
        outcome, result = (past.ended.outcome, past.ended.result) if past else (RETURNED, None)
        if tool and not past:
            result = codec.dumps(
                ToolOutput(content=_NOT_RECORDED, tool_name=targets[0], is_error=True)
            )
        elif not past and kind != "sleep":
            self.host.stopped = f"the past run has no outcome for `{call.entry.name}`"
            self.suspend(ReplayError(self.host.stopped))
            return False
        for changes in past.writes if past else ():
            kept = [each for each in json.loads(text_of(changes)) if each[1][0][:1] != OWN]
            with suppress(
                LookupError, TypeError, AttributeError
            ):  # the store has taken another path
                self.ledger.record(records.StoreWritten(0, (), None, None, json.dumps(kept)))
        frame = call.frame
        self.ledger.record(
            records.CallEnded(frame.job_id, frame.scope, call.number, outcome, result)
        )
        return True


async def replay(journal: Journal, run_id: str, workflow: WorkflowBase) -> ReplayReport:
    prepare(workflow)
    scratch, record = MemoryJournal(), _Record(take_over=False, woken=inf)

    def read() -> None:
        for member in family(journal, run_id):
            record.read(Timeline(journal, member.run_id))
        record.received.sort(key=lambda event: event[0])
        control.fork(journal, run_id, workflow, 1, before=True, new_id=run_id, into=scratch)
        if caller := journal.info(run_id).caller:
            for id_, fact in journal.facts(caller):
                scratch.set_fact(caller, id_, fact)

    await in_thread(read)
    with unrecorded():
        run = start.hosted(scratch, workflow, run_id, record, _Replayed)
    try:
        while run.ledger.is_open and not record.stopped:
            await asyncio.sleep(0.01)
            with run.lock:
                if run.ledger.is_open and run.ledger.stored_status == "waiting":
                    _send_next(run, record)
    finally:
        run.suspend()
        await run.wait()
    if isinstance(run.error, ReplayError) and not record.stopped:
        raise run.error
    return ReplayReport(_lines(journal, run_id), _lines(scratch, run_id, record.stopped))


def _send_next(run: Run, record: _Record) -> None:
    if not idle.seems_idle(run.family()):
        return
    if not record.received:
        record.stopped = "it waits for an event that the past run was not sent"
        return
    event = run.ledger.unpack.strict(record.received.pop(0)[1])
    run.receive(event.model_copy(update={"question_id": None}) if named_id(event) else event, None)


def _lines(journal: Journal, run_id: str, stopped: str | None = None) -> list[str]:
    story = Story(journal, run_id)
    lines = _lines_of(story)
    if story.run.status not in ENDED:
        return [*lines, f"stopped: {stopped or 'it has not ended'}"]
    outcome = history.outcome(story.state)
    result = outcome["result"]
    if outcome["result_type"] == "AgentOutput":
        result = result.get("structured_response") or result["text"]
    elif isinstance(result, dict):  # these differ however alike two runs are
        result = {name: value for name, value in result.items() if name not in ("run_id", "usage")}
    ending = _shown(result) if story.run.status == "completed" else outcome["error"] or ""
    return [*lines, f"{story.run.status}: {ending}"]


def _lines_of(story: Story) -> list[str]:
    """Without what happened inside a call, which a replay doesn't make; and step by step, so that
    the order in which parallel ones ended is no difference."""
    lines: list[str] = []
    for row in sorted(story.rows, key=lambda row: row.entry.number or 0):
        facts, name = row.facts, row.facts.get("agent") or row.facts.get("name")
        if "child" in facts:
            lines += (f"  {line}" for line in _lines_of(Story(story.journal, facts["child"])))
        elif row.is_minor or getattr(row.entry.record, "scope", None):
            continue
        elif row.kind == "model" and (facts.get("content") or not story.is_agent):
            said = [_shown(facts.get("content")), *(f"calls {n}" for n in facts.get("calls", ()))]
            lines.append(f"{facts.get('agent') or 'model'}: {', '.join(said)}")
        elif row.kind == "tool" and "arguments" in facts:
            gave = " has no recorded result" * (facts.get("content") == _NOT_RECORDED)
            lines.append(f"{name} calls {facts['name']}({_shown(facts['arguments'])}){gave}")
        elif row.kind in ("tool", "call") and type(record := row.entry.record) is records.CallBegan:
            lines.append(f"{row.kind} {name}, with arguments {base_of(record.digest):.6}")
    return lines


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
