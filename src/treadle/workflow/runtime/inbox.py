"""Events from outside a run: sent in this process, read from its inbox, or passed down to it.

Every function here is called with the run's lock held.
"""

import json
import logging
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from treadle.journal.classes import find_class, former_names
from treadle.journal.protocol import RunEndedError
from treadle.support.errors import ContextSerdeError, JournalError
from treadle.workflow.core.records import (
    AskClosed,
    CallEnded,
    CallerNamed,
    EventHeld,
    EventSent,
    Output,
)
from treadle.workflow.core.work import OPEN, RETURNED, Ask
from treadle.workflow.definition.events import Event, HumanResponseEvent, StopEvent
from treadle.workflow.effects import questions
from treadle.workflow.effects.mail import answer_in, event_message
from treadle.workflow.effects.sending import check_target, make_room, name_of, packed_event

if TYPE_CHECKING:
    from treadle.workflow.runtime.run import Run

_log = logging.getLogger("treadle")


def receive(run: "Run", event: Event, step: str | None) -> None:
    """Take an event that this process sent."""
    run.store.flush_outside()
    if step is not None:
        check_target(run, event, step)
    if isinstance(event, StopEvent):
        return run.end("completed", packed_event(run, event))
    if not deliver(run, event, step):
        run.warn_dropped(event)
    run.ledger.advance()


def read_message(run: "Run", data: bytes) -> None:
    message = json.loads(data)
    if "child" in message:
        for child in list(run.children.live):
            if child.run_id == message["child"]:
                child.refresh()
        return
    if "call" in message:
        job, scope, number = message["call"]
        return _take_result(run, job, scope, number, message["result"])
    answer = answer_in(data)
    is_open = answer is not None and answer.question_id in questions.unanswered(run.ledger.state)
    if answer and not is_open and questions.is_own(run.ledger.state, answer.question_id):
        return None  # its sender is told so
    try:
        if "type" in message:
            required = _required(run, message["fields"].get("question_id"))
            event = _event_class(run, message["type"])(**message["fields"] | required)
        elif message["event"] is None:
            return run.cancel()
        else:
            event = run.ledger.unpack.strict(message["event"])
            if message.get("fill"):
                event = event.model_copy(update=_required(run, event.question_id))
        if caller := message.get("caller"):
            run.ledger.record(CallerNamed(caller, type(event).__name__))
        is_passed, is_sole = message.get("passed", False), message.get("sole", False)
        if deliver(run, event, message.get("step"), message["sent"], is_passed, is_sole):
            if answer and is_open:
                run.ledger.record(answer)
        elif not is_passed:
            run.warn_dropped(event)
    except JournalError:
        raise
    except Exception as error:  # noqa: BLE001 - a validator's; one message must not block the rest
        _log.warning("Run %r dropped an event from its inbox: %r", run.run_id, error)


def _take_result(run: "Run", job: int, scope: list[int], number: int, result: str) -> None:
    """It comes too late for a step that has begun again."""
    if job in run.ledger.state.jobs and job not in run.attempts:
        with suppress(IndexError):
            if run.ledger.state.call_at(job, scope, number).outcome == OPEN:
                run.ledger.record(CallEnded(job, scope, number, RETURNED, result))


def deliver(
    run: "Run",
    event: Event,
    step: str | None = None,
    sent: float | None = None,
    passed: bool = False,
    is_sole: bool = False,
) -> bool:
    """Take an event from outside; False if nothing wanted it.

    `passed` means from a parent run, and `is_sole` that no other run of the family could take it.
    """
    if is_sole or not passed:
        event, is_sole = _addressed(run, event, sent)
    state, packed = run.ledger.state, packed_event(run, event)
    named = questions.named_ask(run, event)
    is_for_another = named is None and questions.named_id(event) is not None
    waits = [] if is_for_another else questions.waits_for(run, event, named, sent)
    goes_to_steps = not (is_for_another or (named and named.job)) and bool(
        run.graph.takers(type(event))
    )
    if passed and not any(ask.question and not ask.job for ask in state.asks.values()):
        goes_to_steps = False
    if goes_to_steps:
        make_room(run, 1)
    answered = questions.answer(run, packed, step, waits)
    if goes_to_steps:
        passed_over = [state.job_of(wait).step for wait in answered]
        run.ledger.record(
            EventSent(0, (), None, Output(name_of(run, event), packed, passed_over), step)
        )
    if named and goes_to_steps:
        run.ledger.record(AskClosed(named.id))
    elif answered or (goes_to_steps and _is_answer(run, event)):
        questions.close_oldest(run, answered)
    is_taken = bool(answered or goes_to_steps)
    # A step that waits on its child's question passes the answer on itself.
    is_relayed = any(not questions.is_own(state, wait.id) for wait in answered)
    if named is None and step is None and not is_relayed:
        is_taken |= _pass_down(run, event, is_sole)
    if not (is_taken or is_for_another) and _is_early(run, named, passed):
        make_room(run, 1)
        run.ledger.record(EventHeld(packed, False))
        return True
    return is_taken


def _addressed(run: "Run", event: Event, sent: float | None) -> tuple[Event, bool]:
    """An answer that names no question is for the oldest, if that one needs its own answer.

    Also says whether it can only be for one child that the replay has yet to reach.
    """
    if (
        not isinstance(event, HumanResponseEvent)
        or questions.named_id(event)
        or questions.named_ask(run, event)
    ):
        return event, False
    oldest: dict[str, bool] = {}
    family = run.family()
    for member in family:
        fitting = (
            w for w in questions.open_waits(member) if questions.fits(member, w, event, sent)
        )
        if wait := next(fitting, None):
            oldest[wait.id] = questions.needs_own_answer(member, wait)
    if not any(oldest.values()):
        return event, not oldest and sum(len(member.children.absent) for member in family) == 1
    if len(oldest) > 1:  # the questions of different runs have no order
        _log.warning("Run %r has several open questions. Give an answer a question_id.", run.run_id)
        return event, False
    return event.model_copy(update={"question_id": next(iter(oldest))}), False


def _is_early(run: "Run", named: Ask | None, passed: bool) -> bool:
    """Whether a step has asked and not yet come to its wait, or the run has only just begun."""
    state = run.ledger.state
    asked = {job.question for job in state.jobs.values()} & state.asks.keys()
    if named is not None:
        return named.id in asked or bool(named.job and not named.requirements)
    is_unarmed = any(not wait.requirements for wait in questions.open_waits(run))
    return bool(asked) or (not passed and (is_unarmed or not state.has_waited))


def _pass_down(run: "Run", event: Event, is_sole: bool = False) -> bool:
    is_taken = False
    for child in list(run.children.live):
        is_taken |= child.take_from_parent(event, is_sole)
    for child_id, kept in run.children.absent.items():
        is_taken = True
        if run.ledger.journal is None or child_id in run.children.saved:
            kept.append((event, is_sole))
            continue
        with suppress(RunEndedError):
            # Unsynced: a power cut that loses it also loses the commit that passed it on.
            run.ledger.journal.deliver(
                child_id, event_message(event, passed=True, is_sole=is_sole), sync=False
            )
    return is_taken


def _is_answer(run: "Run", event: Event) -> bool:
    return isinstance(event, (HumanResponseEvent, *run.graph.outside))


def _required(run: "Run", question_id: object) -> dict[str, Any]:
    """What a wait requires of its answer, with the types that JSON lacks."""
    wait = run.ledger.state.asks.get(str(question_id))
    return (run.ledger.unpack.strict(wait.requirements) if wait else None) or {}


def _event_class(run: "Run", name: str) -> type[Event]:
    """Only a type that the run waits for, or that one of its steps takes."""
    waited = (find_class(event_type, run.graph.classes) for event_type in run.ledger.state.waits)
    for kind in (*waited, *run.graph.consumed, HumanResponseEvent):
        if kind and name in (kind.__name__, *former_names(kind)) and issubclass(kind, Event):
            return kind
    raise ContextSerdeError(f"it takes no {name}.")
