"""Answering a stored run's question, from the command line or over HTTP.

One answer counts: the first that reaches the journal. A sender posts its message, and then looks
whether another came before it. The run takes messages in the same order, records the one that
answered, and drops the rest.
"""

import time
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from treadle.agents.tools.approval import decision
from treadle.journal.classes import former_names
from treadle.journal.family import family
from treadle.journal.protocol import FINAL, Journal, RunEndedError, already_ended
from treadle.runs import history
from treadle.runs.questions import Form, Question, open_questions
from treadle.support.errors import InputError, did_you_mean
from treadle.workflow.core.commits import records_in
from treadle.workflow.core.records import EventStreamed, QuestionAnswered
from treadle.workflow.definition.events import Event, HumanResponseEvent
from treadle.workflow.effects import mail
from treadle.workflow.effects.questions import unanswered

_SIMPLE_TYPES = {kind.__name__: kind for kind in (str, int, float, bool, list, dict)}


class ConflictError(InputError):
    """The request is well formed, but at odds with what the journal already holds."""


def respond(
    journal: Journal,
    run_id: str,
    text: str | None = None,
    data: Mapping[str, Any] | None = None,
    *,
    event_type: str | None = None,
    question_id: str | None = None,
) -> Question:
    """Answer an open question of a run or its descendants without its code, and give the question.

    `text` fills the one field that the answer still needs, or else `response`. An answer that the
    run would drop is refused.
    """
    if (status := journal.info(run_id).status) in FINAL:
        raise already_ended(run_id, status)
    questions = open_questions(journal, run_id)
    if question_id is None:
        question_id = _only(questions, run_id).id
        _unnamed_approval(journal, run_id, [q for q in questions if q.id == question_id])
    elif all(q.id != question_id for q in questions) and not outcome(journal, run_id, question_id):
        raise InputError(
            f"Run {run_id!r} has no open question {question_id!r}.{_choices(questions)}"
        )
    question = named_question(journal, run_id, questions, question_id)
    given = {**question.requirements, **(data or {})}
    event_type = event_type or _answer_type(question, text, given)
    _check_type(question, event_type)
    fields = _filled(event_type, question.answers[event_type], text, given)
    fields = _checked(question, fields)
    _post(journal, question, mail.named_event_message(event_type, fields))
    journal.sync().result()
    return question


def send(
    journal: Journal,
    run_id: str,
    kind: type[Event],
    data: Mapping[str, Any],
    questions: Sequence[Question],
    asked: Question | None = None,
    *,
    caller: str | None = None,
) -> str | None:
    """Store an event for a run on disk, and give the id of the run that is due because of it.

    An answer to `asked`, one of the run's open `questions`, goes to the run that asked it. Data
    that doesn't fit `kind` raises pydantic's `ValidationError`.
    """
    if asked is None and issubclass(kind, HumanResponseEvent):
        asked = _unnamed_approval(journal, run_id, questions)
        asked = asked and named_question(journal, run_id, questions, asked.id)
    if asked:
        names = (kind.__name__, *former_names(kind))
        _check_type(asked, next((name for name in names if name in asked.answers), names[0]))
        data = _checked(asked, data)
    sole = None if asked else _sole_question(run_id, kind, questions)
    only = sole.id if sole else None
    message = mail.event_message(
        kind.model_validate(data), caller=caller, takes_requirements=True, answers=only
    )
    if question := asked or sole:
        woken = _post(journal, question, message)
    else:
        woken = journal.deliver(run_id, message, sync=False)
    journal.sync().result()
    return woken


def named_question(
    journal: Journal, run_id: str, questions: Sequence[Question], question_id: str
) -> Question:
    """The question with this id; `ConflictError` unless it can still be answered."""
    asked = next((question for question in questions if question.id == question_id), None)
    if asked is None or asked.is_answered:
        raise _closed(journal, run_id, question_id)
    if asked.deadline is not None and asked.deadline < time.time():
        raise ConflictError(
            f"Run {run_id!r} has no open question {question_id!r}. Its deadline has passed, and "
            "the run goes on when it is resumed."
        )
    return asked


def _check_type(question: Question, event_type: str) -> None:
    if event_type not in (takes := question.answers):
        hint = did_you_mean(event_type, takes)
        raise InputError(f"{question.id} takes {' or '.join(takes)}, not {event_type}.{hint}")


def _checked(question: Question, data: Mapping[str, Any]) -> dict[str, Any]:
    """An answer's fields, with the question's id and the values that its wait requires."""
    for name, required in question.requirements.items():
        if data.get(name, required) != required:
            raise InputError(f"{question.id} takes only an answer whose {name} is {required!r}.")
    if question.is_approval:
        decision(data)
    return {**data, **question.requirements, "question_id": question.id}


def _only(questions: Sequence[Question], run_id: str) -> Question:
    if not questions:
        raise InputError(f"Run {run_id!r} has no open question.")
    first, *rest = [question for question in questions if not question.is_answered] or questions[:1]
    if rest:
        raise InputError(f"Run {run_id!r} has {len(rest) + 1} open questions.{_choices(questions)}")
    return first


def _choices(questions: Sequence[Question]) -> str:
    """The end of an error that asks for a question's id."""
    listing = "".join(f"\n  {question.id}  {question.text:.100}" for question in questions[:20])
    return listing and f" Name one of these:{listing}"


def _unnamed_approval(
    journal: Journal, run_id: str, questions: Sequence[Question]
) -> Question | None:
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
            f"Run {run_id!r} has asked more than once, so an answer needs its question's id."
            f"{_choices(questions)}"
        )
    return approvals[0]


def _sole_question(
    run_id: str, kind: type[Event], questions: Sequence[Question]
) -> Question | None:
    """The question that an event is sure to answer, though it names none."""
    if len(questions) != 1 or (only := questions[0]).run_id != run_id or only.requirements:
        return None
    return (
        only if only.event and only.answers.keys() & {kind.__name__, *former_names(kind)} else None
    )


def _answer_type(question: Question, text: str | None, given: dict[str, Any]) -> str:
    """The only type that the question takes, or the only one that fits."""
    if not (forms := question.answers):
        raise InputError(f"No step waits for an answer to {question.id}, or takes one.")
    fitting = [n for n, form in forms.items() if len(form.keys() - given) <= (text is not None)]
    if len(forms) > 1 and len(fitting) != 1:
        raise InputError(f"{question.id} takes {' or '.join(forms)}. Name the answer's type.")
    return next(iter(fitting or forms))


def _filled(name: str, form: Form, text: str | None, given: dict[str, Any]) -> dict[str, Any]:
    needed = [field for field in form if field not in given]
    if text is not None:
        given = {**given, needed[0] if len(needed) == 1 else "response": text}
    if any(field not in given for field in form):
        shape = ", ".join(f'"{field}": {form[field] or "..."}' for field in needed)
        raise InputError(f"{name} needs these fields, as JSON: {{{shape}}}")
    for field, kind in form.items():
        try:
            TypeAdapter(_SIMPLE_TYPES.get(kind, Any)).validate_python(given[field])
        except ValidationError:
            raise InputError(f"{name}.{field} takes {kind}, not {given[field]!r:.100}.") from None
    return given


def _post(journal: Journal, question: Question, message: bytes) -> str | None:
    """Store an answer, unsynced. Gives the id of the served run that is due because of it."""
    mine = mail.answer_in(message)
    try:
        woken = journal.deliver(question.run_id, message, sync=False)
    except RunEndedError:
        raise _closed(journal, question.run_id, question.id) from None
    if mine and _first(journal, question.run_id, question.id) != mine:
        raise _closed(journal, question.run_id, question.id)
    return woken


def _closed(journal: Journal, run_id: str, question_id: str) -> ConflictError:
    """The refusal of an answer to a question of this run or its descendants."""
    said = outcome(journal, run_id, question_id)
    return ConflictError(f"Run {run_id!r} has no open question {question_id!r}. {said}".rstrip())


def outcome(journal: Journal, run_id: str, question_id: str) -> str:
    """Who answered, and how; empty unless an inbox message did."""
    for run in family(journal, run_id):
        if answer := _first(journal, run.run_id, question_id):
            by = f" by {answer.caller}" if answer.caller else ""
            return f"It was answered{by} with {answer.text}."
    return ""


def _first(journal: Journal, run_id: str, question_id: str) -> QuestionAnswered | None:
    # The inbox first: a message that is read in between is then in the commits.
    unread = [mail.answer_in(message) for _, message in journal.inbox(run_id)]
    if question_id in unanswered(history.progress_of(journal, run_id)):
        return next((each for each in unread if each and each.question_id == question_id), None)
    for is_whole in (False, True):
        for record in records_in(journal.read(run_id, whole=is_whole).commits):
            if type(record) is QuestionAnswered and record.question_id == question_id:
                return record
    return None
