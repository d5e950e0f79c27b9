"""Which of a run's open waits and questions an event answers. The run's lock must be held."""

import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from treadle.journal.classes import find_class, name_of
from treadle.workflow.core.records import AskClosed
from treadle.workflow.core.work import RETURNED, Ask, LiveValue
from treadle.workflow.definition.events import Event

if TYPE_CHECKING:
    from treadle.workflow.runtime.run import Run

_QUESTION_ID = re.compile(r"q-[0-9a-f]{8}-\d+(-\d+)*")


def is_question_id(given: object) -> bool:
    return _QUESTION_ID.fullmatch(str(given)) is not None


def named_id(event: Event) -> str | None:
    """The question that an answer names. A `question_id` of another form is the user's own data."""
    return str(event.question_id) if is_question_id(event.question_id) else None


def named_ask(run: "Run", event: Event) -> Ask | None:
    named = run.state.asks.get(str(event.question_id))
    if named is None and (alias := event.get("waiter_id")) is not None:
        return next((wait for wait in open_waits(run) if wait.alias == alias), None)
    return named


def open_waits(run: "Run") -> list[Ask]:
    return [wait for waits in run.state.waits.values() for wait in waits.values()]


def waits_for(
    run: "Run", event: Event, named: Ask | None = None, sent: float | None = None
) -> list[Ask]:
    if named:
        return [named] if named.job and matches(run, named, event, sent) else []
    names = {kind.__qualname__ for kind in type(event).__mro__}
    groups = (waits for name, waits in run.state.waits.items() if qualname(name) in names)
    return [wait for waits in groups for wait in waits.values() if matches(run, wait, event, sent)]


def matches(run: "Run", wait: Ask, event: Event, sent: float | None = None) -> bool:
    if not fits(run, wait, event, sent):
        return False
    return not needs_own_answer(run, wait) or named_id(event) == wait.id


def fits(run: "Run", wait: Ask, event: Event, sent: float | None) -> bool:
    if wait.deadline is not None and (sent or time.time()) > wait.deadline:
        return False
    spec = run.graph.steps[run.state.job_of(wait).step]
    kinds = type(event).__mro__ if spec.accepts_subclasses else (type(event),)
    if not any(_is_named(run, kind, wait.event_type) for kind in kinds):
        return False
    required = run.unpack.strict(wait.requirements)
    return required is not None and all(
        getattr(event, name, ...) == value for name, value in required.items()
    )


def _is_named(run: "Run", kind: type, stored: str) -> bool:
    """A namesake from another module counts only if the class has moved there."""
    if kind.__qualname__ != qualname(stored):
        return False
    return name_of(kind) == stored or find_class(stored, run.graph.classes) in (kind, None)


def needs_own_answer(run: "Run", wait: Ask) -> bool:
    question = wait.is_for_a_person and wait.question and run.unpack.strict(wait.question)
    return getattr(question, "__needs_own_answer__", False)


def answer(run: "Run", packed: LiveValue, step: str | None, waits: list[Ask]) -> list[Ask]:
    answered = [wait for wait in waits if step in (None, run.state.job_of(wait).step)]
    for wait in answered:
        run.end_wait(wait, RETURNED, packed)
    return answered


def close_oldest(run: "Run", answered: Sequence[Ask]) -> None:
    """An answer that names no question, and ended none, is taken to be for the oldest."""
    if not any(wait.question for wait in answered):
        oldest = next((ask for ask in run.state.asks.values() if not ask.job), None)
        if oldest:
            run.record(AskClosed(oldest.id))


def qualname(class_name: str) -> str:
    return class_name.partition(":")[2]
