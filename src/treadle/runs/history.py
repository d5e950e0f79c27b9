"""Where a stored run stands, read without its code: its state, ending and open questions."""

from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from treadle.agents.events import AgentOutput
from treadle.agents.tools.approval import ApprovalRequiredEvent
from treadle.journal.family import ancestors, family
from treadle.journal.protocol import FINAL, History, Journal, RunInfo
from treadle.support.errors import InputError
from treadle.workflow.core import plain
from treadle.workflow.core.commits import records_in
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.core.records import EventStreamed
from treadle.workflow.core.state import State
from treadle.workflow.core.store_values import OWN
from treadle.workflow.core.work import Ask
from treadle.workflow.definition.events import StopEvent
from treadle.workflow.effects import mail
from treadle.workflow.effects.questions import unanswered

Form = dict[str, str]
"""The fields that an event must be given, each with the name of its type."""


@dataclass(frozen=True)
class Question:
    """An open question, or a wait that asked none."""

    id: str
    run_id: str
    step: str | None
    """The step that waits. A step that returned its question has finished."""
    event: plain.Fields | None
    answers: dict[str, Form]
    """The event types that would answer it."""
    requirements: dict[str, Any]
    deadline: float | None
    is_for_a_person: bool
    is_answered: bool
    """An answer is stored, which the run has yet to act on."""
    classes: tuple[str, ...] = ()
    """The stored name of the class that a step waits for."""

    @property
    def text(self) -> str:
        if self.event is None:
            who = f"Step '{self.step}'" if self.step else "The run"
            return f"{who} waits for {' or '.join(self.answers)}."
        prefix = self.event.get("prefix")
        return prefix if isinstance(prefix, str) else repr(self.event)

    @property
    def is_approval(self) -> bool:
        return plain.is_a(self.event, ApprovalRequiredEvent)

    def to_json(self) -> dict[str, Any]:
        event = None if self.event is None else {"type": self.event.name, "data": self.event}
        data: dict[str, Any] = plain.jsonable({**vars(self), "text": self.text, "event": event})
        del data["classes"]
        return data


def state_of(journal: Journal, run_id: str, commits: list[bytes] | None = None) -> State:
    """The run's state now, or after just these commits, with plain data in its store."""
    ledger = Ledger(plain.PlainUnpacker(), run_id, journal)
    ledger.recover(journal.read(run_id) if commits is None else History(None, commits))
    return ledger.state


def root_of(journal: Journal, run_id: str) -> RunInfo:
    """The run that drives this one: itself, or its furthest ancestor that is not final."""
    run = journal.info(run_id)
    return [run, *takewhile(lambda above: above.status not in FINAL, ancestors(journal, run))][-1]


def open_questions(journal: Journal, run_id: str) -> list[Question]:
    """What a run and its descendants wait for, oldest first within each."""
    runs = (run.run_id for run in family(journal, run_id) if run.status not in FINAL)
    return [question for run in runs for question in _questions(journal, run)]


def choices(questions: list[Question]) -> str:
    """The end of an error that asks for a question's id."""
    listing = "".join(f"\n  {question.id}  {question.text:.100}" for question in questions[:20])
    return f"Name one of these:{listing}"


def unnamed_approval(journal: Journal, run_id: str, questions: list[Question]) -> Question | None:
    """The approval that an answer with no id is for. After an earlier question, such an answer
    may be a repeat, and must not approve what no one has seen."""
    if not (approvals := [question for question in questions if question.is_approval]):
        return None
    asked = {question.id for question in questions} | {
        record.question_id
        for run in family(journal, run_id)
        for record in records_in(journal.read(run.run_id, whole=True).commits)
        if type(record) is EventStreamed and record.question_id
    }
    if len(asked) > 1:
        raise InputError(
            f"Run {run_id!r} has asked more than once, so an answer needs its question's id. "
            f"{choices(questions)}"
        )
    return approvals[0]


def _questions(journal: Journal, run_id: str) -> list[Question]:
    # The inbox first: an answer that is read in between then has closed its question.
    unread = [mail.answer_in(letter) for _, letter in journal.inbox(run_id)]
    state = state_of(journal, run_id)
    answered = state.asks.keys() - unanswered(state) | {each.question_id for each in unread if each}
    asks = list(state.asks.values())
    if state.status == "running" and state.plan["outside"] and not (asks or state.jobs):
        asks = [Ask("input", is_for_a_person=True)]  # it asked nothing, but a step takes an answer
    return [
        Question(
            id=ask.id,
            run_id=run_id,
            step=state.job_of(ask).step if ask.job else None,
            event=plain.read(ask.question),
            answers=(
                {plain.short_name(ask.event_type): ask.form or {}}
                if ask.job
                else state.plan["outside"]
            ),
            requirements=plain.read(ask.requirements) or {},
            deadline=ask.deadline,
            is_for_a_person=bool(ask.question or ask.is_for_a_person),
            is_answered=ask.id in answered,
            classes=(ask.event_type,) if ask.job else (),
        )
        for ask in asks
    ]


def facts(run: RunInfo) -> dict[str, Any]:
    """What a list of runs says of one, as JSON data."""
    names = ("run_id", "workflow", "status", "owner", "parent", "created", "updated")
    return {name: getattr(run, name) for name in (*names, "served", "due", "problem")}


def summary(journal: Journal, run_id: str) -> dict[str, Any]:
    """A run's facts, its `result` or `error`, its `questions` and its `state`, as JSON data."""
    run, state = journal.info(run_id), state_of(journal, run_id)
    store = {key: value for key, value in state.store.values.items() if not key.startswith(OWN)}
    return {
        **facts(run),
        **outcome(state),
        "questions": [question.to_json() for question in open_questions(journal, run_id)],
        "state": plain.jsonable(store),
    }


def outcome(state: State) -> dict[str, Any]:
    """A run's `result`, `result_type` and `error`, as JSON data. An agent's result has `text`."""
    ending = plain.read(state.ending)
    result: Any = None
    if state.status == "completed":
        result = ending["result"] if plain.is_a(ending, StopEvent) else ending
    name = getattr(result, "name", None)
    if plain.is_a(result, AgentOutput):
        texts = [block["text"] for block in result["response"]["blocks"] if "text" in block]
        result = {"text": "\n".join(texts), **result}
    elif name and result is ending:
        result = result_of(ending)
    error = failure_text(ending) if state.status == "failed" else None
    return {"result": plain.jsonable(result), "result_type": name, "error": error}


def result_of(ending: plain.Fields) -> Any:
    """What awaiting a run gave: a plain `StopEvent`'s result, or a subclass's fields."""
    if plain.is_a(ending, StopEvent):
        return ending["result"]
    return {key: value for key, value in ending.items() if (key, value) != ("result", None)}


def failure_text(ending: plain.Fields) -> str:
    """Why a run failed, from the event that ended it."""
    if "exception" in ending:
        return plain.error_text(ending["exception"])
    steps = ", ".join(ending["active_steps"]) or "no step"
    return f"Timed out after {ending['timeout']:g} s, in {steps}."
