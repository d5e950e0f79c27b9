"""Which of a run's open waits and questions an event answers. The run's lock must be held."""

import re
import time
from collections.abc import Sequence

from treadle.journal.classes import find_class, former_names, name_of
from treadle.support.concurrency import wake
from treadle.workflow.core.records import AskClosed, CallEnded
from treadle.workflow.core.state import State
from treadle.workflow.core.work import RETURNED, Ask, LiveValue, Payload
from treadle.workflow.definition.events import Event
from treadle.workflow.effects.frame import Driver

_QUESTION_ID = re.compile(r"q-[0-9a-f]{8}-\d+(-\d+)*")


def is_question_id(given: object) -> bool:
    return _QUESTION_ID.fullmatch(str(given)) is not None


def question_id(state: State, *place: int) -> str:
    return f"q-{state.uid[:8]}-{'-'.join(map(str, place))}"


def is_own(state: State, ask_id: str) -> bool:
    """Whether this run asked the question, and not one of its relatives."""
    return ask_id.startswith(f"q-{state.uid[:8]}")


def unanswered(state: State) -> set[str]:
    """The open questions, less those whose answer is held for a wait that has yet to open."""
    held = (state.unpack(event) for event in state.early)
    named = (
        each.get("question_id") if isinstance(each, dict) else each.question_id for each in held
    )
    return state.asks.keys() - set(map(str, named))


def named_id(event: Event) -> str | None:
    """The question that an answer names. A `question_id` of another form is the user's own data."""
    return str(event.question_id) if is_question_id(event.question_id) else None


def named_ask(run: Driver, event: Event) -> Ask | None:
    named = run.ledger.state.asks.get(str(event.question_id))
    if named is None and (alias := event.get("waiter_id")) is not None:
        return next((wait for wait in open_waits(run) if wait.alias == alias), None)
    return named


def open_waits(run: Driver) -> list[Ask]:
    return [wait for waits in run.ledger.state.waits.values() for wait in waits.values()]


def waits_for(
    run: Driver, event: Event, named: Ask | None = None, sent: float | None = None
) -> list[Ask]:
    if named:
        return [named] if named.job and matches(run, named, event, sent) else []
    kinds, by_type = type(event).__mro__, run.ledger.state.waits.items()
    groups = (waits for name, waits in by_type if any(_has_name(kind, name) for kind in kinds))
    return [wait for waits in groups for wait in waits.values() if matches(run, wait, event, sent)]


def matches(run: Driver, wait: Ask, event: Event, sent: float | None = None) -> bool:
    if not fits(run, wait, event, sent):
        return False
    return not needs_own_answer(run, wait) or named_id(event) == wait.id


def fits(run: Driver, wait: Ask, event: Event, sent: float | None) -> bool:
    if wait.deadline is not None and (sent or time.time()) > wait.deadline:
        return False
    spec = run.graph.steps[run.ledger.state.job_of(wait).step]
    kinds = type(event).__mro__ if spec.accepts_subclasses else (type(event),)
    if not any(_is_named(run, kind, wait.event_type) for kind in kinds):
        return False
    required = run.ledger.unpack.strict(wait.requirements)
    return required is not None and all(
        getattr(event, name, ...) == value for name, value in required.items()
    )


def _has_name(kind: type, stored: str) -> bool:
    name = qualname(stored)
    return name == kind.__qualname__ or name.rpartition(".")[2] in former_names(kind)


def _is_named(run: Driver, kind: type, stored: str) -> bool:
    """A namesake from another module counts only if the class has moved there."""
    if not _has_name(kind, stored):
        return False
    return name_of(kind) == stored or find_class(stored, run.graph.classes) in (kind, None)


def needs_own_answer(run: Driver, wait: Ask) -> bool:
    question = wait.is_for_a_person and wait.question and run.ledger.unpack.strict(wait.question)
    return getattr(question, "__needs_own_answer__", False)


def answer(run: Driver, packed: LiveValue, step: str | None, waits: list[Ask]) -> list[Ask]:
    answered = [wait for wait in waits if step in (None, run.ledger.state.job_of(wait).step)]
    for wait in answered:
        end_wait(run, wait, RETURNED, packed)
    return answered


def end_wait(run: Driver, wait: Ask, outcome: str, event: Payload | None) -> None:
    run.ledger.record(CallEnded(wait.job, wait.scope, wait.number, outcome, event))
    if wait.id in run.sleepers:
        wake_sleeper(run, wait.id)


def wake_sleeper(run: Driver, ask_id: str) -> None:
    """A step goes on at once while it has other waits open, and else when it has a slot again."""
    attempt, signal = run.sleepers.pop(ask_id)
    attempt.waits -= 1
    if attempt.waits:
        wake(signal)
    else:
        attempt.woken = signal
        run.ledger.state.enqueue(attempt.job, first=True)


def close_oldest(run: Driver, answered: Sequence[Ask]) -> None:
    """An answer that names no question, and ended none, is taken to be for the oldest."""
    if not any(wait.question for wait in answered):
        oldest = next((ask for ask in run.ledger.state.asks.values() if not ask.job), None)
        if oldest:
            run.ledger.record(AskClosed(oldest.id))


def qualname(class_name: str) -> str:
    return class_name.partition(":")[2]
