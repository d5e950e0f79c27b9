"""What a stored run is waiting for, read without its code."""

from dataclasses import dataclass
from typing import Any

from treadle.agents.tools.approval import ApprovalRequiredEvent
from treadle.journal.family import family
from treadle.journal.protocol import FINAL, Journal
from treadle.runs.history import progress_of
from treadle.workflow.core import plain
from treadle.workflow.core.work import Ask
from treadle.workflow.effects import mail
from treadle.workflow.effects.questions import unanswered

UNASKED = "input"
"""The id of what a run waits for that has asked nothing, where a step takes an event."""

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


def open_questions(journal: Journal, run_id: str) -> list[Question]:
    """What a run and its descendants wait for, oldest first within each."""
    runs = (run.run_id for run in family(journal, run_id) if run.status not in FINAL)
    return [question for run in runs for question in _questions(journal, run)]


def _questions(journal: Journal, run_id: str) -> list[Question]:
    # The inbox first: an answer that is read in between then has closed its question.
    unread = [mail.answer_in(message) for _, message in journal.inbox(run_id)]
    state = progress_of(journal, run_id)
    answered = state.asks.keys() - unanswered(state) | {each.question_id for each in unread if each}
    asks = [ask for ask in state.asks.values() if not ask.is_sleep]
    if state.status == "running" and state.plan["outside"] and not (asks or state.jobs):
        asks = [Ask(UNASKED, is_for_a_person=True)]  # it asked nothing, but a step takes an answer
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
