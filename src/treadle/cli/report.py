"""Stored runs and results, written for a person."""

import json
import re
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from textwrap import indent
from typing import Any

from pydantic import BaseModel

from treadle.cli.options import command
from treadle.cli.terminal import table
from treadle.journal.family import descendants
from treadle.journal.protocol import ENDED, Journal, RunInfo
from treadle.runs import history
from treadle.runs.api import Runs
from treadle.runs.checking import CheckReport
from treadle.runs.questions import Form, Question, open_questions
from treadle.runs.story import Row, Story, failure_text
from treadle.runs.timeline import Visit, and_more
from treadle.workflow.core import plain
from treadle.workflow.definition.events import StopEvent

_VALUE = 500


def run_table(runs: Sequence[RunInfo]) -> str:
    rows = [["RUN", "WORKFLOW", "STATUS", "STARTED", "CHANGED", "TAGS" * any(r.tags for r in runs)]]
    for run in runs:
        times = _moment(run.created), _moment(run.updated)
        rows.append(
            [run.run_id, run.served or run.workflow, _status(run), *times, " ".join(run.tags)]
        )
    return table(rows)


def check_report(report: CheckReport) -> str:
    """Runs that stick for one reason are told of together."""
    by_problem = defaultdict[str, list[str]](list)
    for run_id, problem in report.stuck.items():
        by_problem[problem.replace(f"un {run_id!r}", "un …")].append(run_id)
    parts = [
        f"{_runs(ids)} would stick: {_first(ids)}\n{_wrapped(report.stuck[ids[0]])}"
        for ids in by_problem.values()
    ]
    if slow := report.undecided:
        why = "Their steps spend over 15 s outside recorded calls before they reach their place."
        parts.append(f"{_runs(slow)} could not be checked: {_first(slow)}\n{_wrapped(why)}")
    if report.others:
        counts = ", ".join(f"{count:,} of {name}" for name, count in report.others.items())
        parts.append(f"Not checked, as they belong to other workflows: {counts}.")
    fit = report.checked - len(report.stuck) - len(slow)
    return "\n\n".join([*parts, f"{fit:,} of {report.checked:,} unfinished runs would go on."])


def _runs(ids: Sequence[str]) -> str:
    return f"{len(ids):,} run{'s' * (len(ids) != 1)}"


def _first(ids: list[str]) -> str:
    return ", ".join(ids[:20]) + and_more(ids, 20) + " (--json names all)" * (len(ids) > 20)


def _wrapped(text: str) -> str:
    """A sentence a line, so that the code in one is never broken."""
    return indent(re.sub(r"(?<=\.) (?=[A-Z])", "\n", text), "  ")


def _status(run: RunInfo) -> str:
    if run.owner or run.status in ENDED:
        return run.status
    if run.starts and run.starts > time.time() and not run.problem:
        return f"waiting (starts {_moment(run.starts)})"
    if run.served:
        return f"{run.status} ({'stuck' if run.problem else f'served as {run.served}'})"
    if run.parent:  # it goes on with its parent
        return run.status
    return "running (not driven)" if run.status == "running" else "waiting (until resumed)"


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


def _duration(seconds: float) -> str:
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms"


def result_text(result: Any) -> str:
    """Text, and an object with a `__str__` of its own, as `print` gives it; data as JSON."""
    printer = next(kind for kind in type(result).__mro__ if "__str__" in vars(kind))
    if printer in (object, BaseModel, StopEvent):
        data = plain.of(result)
        data = history.result_of(data) if isinstance(result, StopEvent) else data
        return json.dumps(plain.jsonable(data), indent=2, ensure_ascii=False)
    return str(result)


def needed_fields(question: Question) -> Form:
    """What an answer must give, unless that is only text, or depends on the answer's type."""
    form = next(iter(question.answers.values())) if len(question.answers) == 1 else {}
    needed = {name: kind for name, kind in form.items() if name not in question.requirements}
    return {} if list(needed.values()) == ["str"] else needed


def how_to_answer(journal: Journal, run_id: str, question: Question) -> str:
    needed = needed_fields(question)
    shape = ", ".join(f'"{name}": {kind.upper() or "VALUE"}' for name, kind in needed.items())
    answer = ["--data", f"{{{shape}}}"] if len(needed) > 1 else ["ANSWER"]
    choice = ["--type", "|".join(question.answers)] if len(question.answers) > 1 else []
    return command(journal, "respond", run_id, *answer, *choice, "--question", question.id)


def run_report(journal: Journal, run_id: str, last: int) -> str:
    """All about one run, with the `last` entries of its timeline; all of them for 0."""
    run, summary = journal.info(run_id), Runs(journal).get(run_id).to_json()
    timeline = Story(journal, run_id)
    facts = [["Run", run_id], ["Workflow", run.workflow], ["Status", _status(run)]]
    more = {"Owner": run.owner, "Parent": run.parent, "Fork of": run.origin, "Caller": run.caller}
    facts += [[name, text] for name, text in (more | {"Tags": " ".join(run.tags)}).items() if text]
    result = summary["result"]
    if summary["result_type"] == "AgentOutput" and "text" in result:
        result = result.get("structured_response") or result["text"]
    children = descendants(journal, run_id)
    questions = open_questions(journal, run_id)
    sections = {
        "Timeline": _timeline(timeline, last),
        "Handled failures": _handled(timeline, last),
        "Unfinished steps": _unfinished(timeline, last),
        "State": table([[key, _value(value)] for key, value in summary["state"].items()]),
        "Children": _some([[c.run_id, c.workflow, _status(c)] for c in children], last),
        "Result": _value(result) if run.status == "completed" else "",
        "Error": failure_text(timeline) or summary["error"],
        "Problem": run.problem,
        "Waits for": "\n".join(line for q in questions for line in _waiting(journal, run_id, q)),
    }
    parts = [f"{title}\n{indent(text, '  ')}" for title, text in sections.items() if text]
    return "\n\n".join([table([*facts, ["Started", _moment(run.created)]]), *parts])


def _value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _VALUE else f"{text[:_VALUE]}... (--json gives all of it)"


def _some(rows: list[list[str]], last: int) -> str:
    hidden = max(len(rows) - last, 0) if last else 0
    note = f"({hidden:,} earlier lines: --last 0 shows all)\n" if hidden else ""
    return note + table(rows[hidden:])


def _timeline(story: Story, last: int) -> str:
    """An agent's is its messages and tool calls, as in the inspector."""
    rows = [row for row in story.rows if not (story.is_agent and row.is_minor)]
    lines = []
    for row in rows:
        entry = row.entry
        text, seconds = entry.text, entry.seconds
        if story.is_agent:
            text, seconds = _said(row) or text, row.facts.get("seconds", seconds)
        lines.append(
            [
                f"{max(entry.time - story.run.created, 0):9.3f}s",
                f"#{entry.number} {entry.step}" if entry.step else "",
                text + ("" if seconds is None else f" [{_duration(seconds)}]"),
            ]
        )
    return _some(lines, last)


def _handled(story: Story, last: int) -> str:
    """The steps that raised and were handed to a handler, which a long timeline hides."""
    ends = {entry.number: entry.text for entry in story.entries if entry.kind == "failed"}
    failed = [v for v in story.visits if v.status == "failed" and v.after is not None]
    return _some(
        [[f"#{v.number}", v.step, f"{story.took(v)} {ends[v.number]}"] for v in failed], last
    )


def _unfinished(story: Story, last: int) -> str:
    """A step's queue is one line, so that it doesn't hide the calls that have begun."""
    rows, queues = [], defaultdict[str, list[Visit]](list)
    for visit in story.visits:
        if visit.status == "queued":
            queues[visit.step].append(visit)
        elif visit.after is None and visit.status != "stopped":
            took = "" if story.is_agent else story.took(visit)
            rows.append([f"#{visit.number}", visit.step, visit.status, took])
    for step, (first, *rest) in queues.items():
        rows.append(
            [f"#{first.number}", step, "queued", f"with {len(rest):,} more" if rest else ""]
        )
    return _some(rows, last)


def _said(row: Row) -> str | None:
    facts = row.facts
    content = plain.brief(facts["content"]) if facts.get("content") else None
    if row.kind == "model":
        calls = [f"calls {name}" for name in facts.get("calls", ())]
        said = [f"says {content}", *calls] if content else calls or ["is asked"]
        return f"{facts.get('agent') or facts['name']} {', '.join(said)}"
    if row.kind == "tool":
        call = (
            call_text(facts["name"], facts["arguments"]) if "arguments" in facts else facts["name"]
        )
        return f"{call:.{_VALUE}}" + (f" gave {content}" if content else "")
    if row.kind == "call" and content:
        return (
            f"call {facts['name']} {'raised' if facts['is_error'] else 'gave'} {facts['content']}"
        )
    verb = {"user": "received", "asked": "asked", "answer": "was answered"}.get(row.kind)
    return verb and content and f"{verb} {content}"


def call_text(tool: str, arguments: dict[str, Any]) -> str:
    return f"{tool}({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"


def _waiting(journal: Journal, run_id: str, question: Question) -> Iterator[str]:
    yield f"{question.id}  {question.text}"
    for name, form in question.answers.items():
        fields = [
            f"{field}: {kind}" for field, kind in form.items() if field not in question.requirements
        ]
        fields += [f"{field}={value!r}" for field, value in question.requirements.items()]
        fields = fields or (["response: str"] if name == "HumanResponseEvent" else [])
        yield f"  takes {name}({', '.join(fields)})"
    if question.run_id != run_id:
        yield f"  asked by the child run {question.run_id}"
    left = None if question.deadline is None else question.deadline - time.time()
    if question.deadline is not None and left is not None:
        when = f"in {_duration(left)}" if left > 0 else "passed"
        yield f"  deadline {_moment(question.deadline)} ({when})"
    if question.is_answered:
        yield "  answered; the run reads the answer when it is resumed"
    elif question.answers and (left is None or left > 0):
        yield f"  {how_to_answer(journal, run_id, question)}"
