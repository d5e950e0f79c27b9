"""Events on the move: those that steps send and stream, and those that come from outside.

An event first answers the waits that it matches, then goes to the steps that take it. Every
function here is called with the run's lock held.
"""

import json
import logging
import re
import time
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from treadle.journal import codec
from treadle.journal.classes import find_class
from treadle.journal.records import RunEndedError
from treadle.support.concurrency import on_loop
from treadle.support.errors import (
    ContextSerdeError,
    JournalError,
    WorkflowRuntimeError,
    did_you_mean,
)
from treadle.workflow.events import Event, HumanResponseEvent, InputRequiredEvent, StopEvent
from treadle.workflow.frames import Frame
from treadle.workflow.jobs import RETURNED, Ask, Parcel, Payload
from treadle.workflow.scheduler import Output
from treadle.workflow.stream import REPEATED
from treadle.workflow.views import digest_of

if TYPE_CHECKING:
    from treadle.workflow.driver import Run

_QUESTION_ID = re.compile(r"q-[0-9a-f]{8}-\d+(-\d+)*")
_log = logging.getLogger("treadle")

NUDGE = b'{"child": null}'
"""A letter that says nothing, and so only makes a served run due."""


def parcel_of(run: "Run", event: Event) -> Parcel:
    if not isinstance(event, Event):
        raise WorkflowRuntimeError(f"Only an Event can be sent, not a {type(event).__name__}.")
    return run.pack(event, type(event).__name__)


def make_room(run: "Run", events: int) -> None:
    if run.state.pending + events > run.max_pending:
        raise WorkflowRuntimeError(
            f"Run {run.run_id!r} would have over {run.max_pending:,} pending events. Send the work "
            "in batches or child runs, or raise Workflow(max_pending_events=...)."
        )


def check_target(run: "Run", event: Event, step: str) -> None:
    steps = run.graph.steps
    if step not in steps:
        raise WorkflowRuntimeError(f"There is no step {step!r}.{did_you_mean(step, steps)}")
    is_awaited = type(event).__qualname__ in map(_qualname, run.state.waits)
    if not steps[step].takes(type(event)) and not is_awaited:
        raise WorkflowRuntimeError(
            f"Step {step!r} takes no {type(event).__name__}. Send it to a step that does."
        )
    if steps[step].collects:
        raise WorkflowRuntimeError(f"Step {step} collects a fan-out: return the event in a list.")


def emit(run: "Run", parcel: Parcel, step: str | None = None) -> Output:
    """Do what an event from inside the run does besides reaching steps; gives it ready to route."""
    event, state = parcel.value, run.state
    answered = _answer(run, parcel, step, _waits_for(run, event)) if state.waits else ()
    if isinstance(event, InputRequiredEvent):
        ask(run, parcel)
    elif state.asks and isinstance(event, HumanResponseEvent):
        _close_oldest(run, answered)
    name = name_of(run, event)
    if answered:
        return name, parcel, [state.job_of(wait).step for wait in answered]
    if name not in state.plan["routes"] and not isinstance(event, InputRequiredEvent):
        run.record("hold", parcel, True)
        let_go_soon(run, parcel)
    return name, parcel, ()


def let_go_soon(run: "Run", *passing: Payload) -> None:
    """Drop passing events once the steps that are due have had their first turn."""

    def let_go() -> None:
        with run.lock:
            for payload in passing:
                if run.is_open and payload in run.state.passing:
                    run.record("unhold", run.state.passing.index(payload), True)

    on_loop(run.loop, run.loop.call_soon, run.loop.call_soon, let_go)


def name_of(run: "Run", event: Event) -> str:
    graph = run.graph
    name = graph.names.get(type(event)) or graph.name(type(event))
    if graph.plan is not run.state.plan:
        run.record("plan", graph.plan)
    return name


def send(run: "Run", frame: Frame, event: Event, step: str | None) -> None:
    """`ctx.send_event` in a step."""
    parcel = parcel_of(run, event)
    name = name_of(run, event)
    mark, digest = f"send {name}", digest_of(parcel)
    is_replayed = frame.will_replay(mark)
    if step is not None and not is_replayed:
        check_target(run, event, step)
    routes = run.state.plan["routes"].get(name)
    if routes and all(run.graph.steps[taker].collects for taker, _ in routes):
        _log.warning("A sent %s joins no fan-out, so no step gets it. Return it instead.", name)

    def perform() -> None:
        make_room(run, 1)
        frame.barrier(replayed=False)
        if isinstance(event, StopEvent):
            return run.complete(parcel, frame.job)
        run.record("send", frame.job, frame.scope, digest, emit(run, parcel, step), step)
        run.advance()

    if is_replayed:
        frame.barrier(replayed=True)
    frame.effect(mark, digest, perform)


def stream(run: "Run", frame: Frame, event: Event) -> None:
    """`ctx.write_event_to_stream`."""
    if event.__live_only__:
        return run.stream.add(run.state.streamed, False, event)
    if frame.attempt and (lifted := lifted_id(run, event)):
        frame.attempt.lifted = lifted
        return
    name = type(event).__name__
    frame.effects += 1
    if frame.replay and frame.replay.streamed.get(name):
        frame.replay.streamed[name] -= 1
    elif isinstance(event, InputRequiredEvent):
        ask(run, parcel_of(run, event), frame)
        run.advance()
    else:
        run.record("stream", frame.job, frame.scope, parcel_of(run, event), None, name)
        run.stream.add(run.state.streamed, True, event)
        frame.limit_buffer() if frame.job else run.advance()


def ask(run: "Run", question: Parcel, frame: Frame | None = None) -> str:
    """Open a question, and put it on the stream. Gives its id."""
    state = run.state
    ask_id = f"q-{state.uid[:8]}-{state.streamed + 1}"
    place = (frame.job, frame.scope) if frame else (0, ())
    run.record("stream", *place, question, ask_id, type(question.value).__name__)
    announce(run, stamped(question.value, ask_id), state.streamed)
    return ask_id


def lifted_id(run: "Run", event: Event) -> str | None:
    """The id of a child's question, which is on this run's stream already."""
    ask_id: str | None = getattr(event, "_question_id", None)
    is_below = (
        ask_id and run.children is not None and not ask_id.startswith(f"q-{run.state.uid[:8]}")
    )
    return ask_id if is_below else None


def stamped(question: Event, ask_id: str | None) -> Event:
    if ask_id:
        question = question.model_copy()
        object.__setattr__(question, "_question_id", ask_id)
    return question


def announce(run: "Run", question: Event, number: int) -> None:
    """Show a question on the run's stream, and on those of the runs that it is a child of."""
    run.stream.add(number, number != REPEATED, question)
    while run.parent:
        run = run.parent.run
        run.stream.add(run.state.streamed, False, question)


def send_from_outside(run: "Run", event: Event, step: str | None) -> None:
    if not run.is_open:
        if run.journal and run.can_resume():
            run.journal.deliver(run.run_id, letter(event, step))
        else:
            warn_dropped(run, event)
        return
    run.flush_outside()
    if step is not None:
        check_target(run, event, step)
    if isinstance(event, StopEvent):
        return run.complete(parcel_of(run, event), 0)
    if not deliver(run, event, step):
        warn_dropped(run, event)
    run.advance()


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
    state, parcel = run.state, parcel_of(run, event)
    named = _named_ask(run, event)
    is_for_another = named is None and named_id(event) is not None
    waits = [] if is_for_another else _waits_for(run, event, named, sent)
    goes_to_steps = not (is_for_another or (named and named.job)) and bool(
        run.graph.takers(type(event))
    )
    if passed and not any(ask.question and not ask.job for ask in state.asks.values()):
        goes_to_steps = False
    if goes_to_steps:
        make_room(run, 1)
    answered = _answer(run, parcel, step, waits)
    if goes_to_steps:
        passed_over = [state.job_of(wait).step for wait in answered]
        run.record("send", 0, (), None, (name_of(run, event), parcel, passed_over), step)
    if named and goes_to_steps:
        run.record("close", named.id)
    elif answered or (goes_to_steps and _is_answer(run, event)):
        _close_oldest(run, answered)
    is_taken = bool(answered or goes_to_steps)
    # A step that waits on its child's question passes the answer on itself.
    is_relayed = any(wait.id.split("-")[1] != state.uid[:8] for wait in answered)
    if named is None and step is None and not is_relayed:
        is_taken |= _pass_down(run, event, is_sole)
    if not (is_taken or is_for_another) and _is_early(run, named, passed):
        make_room(run, 1)
        run.record("hold", parcel, False)
        return True
    return is_taken


def _addressed(run: "Run", event: Event, sent: float | None) -> tuple[Event, bool]:
    """An answer that names no question is for the oldest, if that one needs its own answer.

    Also says whether it can only be for one child that the replay has yet to reach.
    """
    if not isinstance(event, HumanResponseEvent) or named_id(event) or _named_ask(run, event):
        return event, False
    oldest: dict[str, bool] = {}
    family = [run]
    for member in family:
        family += member.children or ()
        if wait := next((w for w in _waits(member) if _fits(member, w, event, sent)), None):
            oldest[wait.id] = _needs_own_answer(member, wait)
    if not any(oldest.values()):
        return event, not oldest and sum(len(member.absent or ()) for member in family) == 1
    if len(oldest) > 1:  # the questions of different runs have no order
        _log.warning("Run %r has several open questions. Give an answer a question_id.", run.run_id)
        return event, False
    return event.model_copy(update={"question_id": next(iter(oldest))}), False


def _needs_own_answer(run: "Run", wait: Ask) -> bool:
    question = wait.is_for_a_person and wait.question and run.unpack.strict(wait.question)
    return getattr(question, "__needs_own_answer__", False)


def named_id(event: Event) -> str | None:
    """The question that an answer names. A `question_id` of another form is the user's own data."""
    return str(event.question_id) if is_question_id(event.question_id) else None


def is_question_id(given: object) -> bool:
    return _QUESTION_ID.fullmatch(str(given)) is not None


def _is_early(run: "Run", named: Ask | None, passed: bool) -> bool:
    """Whether a step has asked and not yet come to its wait, or the run has only just begun."""
    state = run.state
    asked = {job.question for job in state.jobs.values()} & state.asks.keys()
    if named is not None:
        return named.id in asked or bool(named.job and not named.requirements)
    is_unarmed = any(not wait.requirements for wait in _waits(run))
    return bool(asked) or (not passed and (is_unarmed or not state.has_waited))


def _pass_down(run: "Run", event: Event, is_sole: bool = False) -> bool:
    is_taken = False
    for child in list(run.children or ()):
        if child.is_open and deliver(child, event, passed=True, is_sole=is_sole):
            child.advance()
            is_taken = True
    for child_id, mail in (run.absent or {}).items():  # children that the replay has yet to reach
        is_taken = True
        if run.journal is None or child_id in (run.adopted or ()):
            mail.append((event, is_sole))
            continue
        with suppress(RunEndedError):
            # Unsynced: a power cut that loses it also loses the commit that passed it on.
            run.journal.deliver(child_id, letter(event, passed=True, is_sole=is_sole), sync=False)
    return is_taken


def _qualname(class_name: str) -> str:
    return class_name.partition(":")[2]


def _waits(run: "Run") -> list[Ask]:
    return [wait for waits in run.state.waits.values() for wait in waits.values()]


def _named_ask(run: "Run", event: Event) -> Ask | None:
    named = run.state.asks.get(str(event.question_id))
    if named is None and (alias := event.get("waiter_id")) is not None:
        return next((wait for wait in _waits(run) if wait.alias == alias), None)
    return named


def _waits_for(
    run: "Run", event: Event, named: Ask | None = None, sent: float | None = None
) -> list[Ask]:
    if named:
        return [named] if named.job and matches(run, named, event, sent) else []
    names = {kind.__qualname__ for kind in type(event).__mro__}
    groups = (waits for name, waits in run.state.waits.items() if _qualname(name) in names)
    return [wait for waits in groups for wait in waits.values() if matches(run, wait, event, sent)]


def matches(run: "Run", wait: Ask, event: Event, sent: float | None = None) -> bool:
    if not _fits(run, wait, event, sent):
        return False
    return not _needs_own_answer(run, wait) or named_id(event) == wait.id


def _fits(run: "Run", wait: Ask, event: Event, sent: float | None) -> bool:
    if wait.deadline is not None and (sent or time.time()) > wait.deadline:
        return False
    spec = run.graph.steps[run.state.job_of(wait).step]
    kinds = type(event).__mro__ if spec.accepts_subclasses else (type(event),)
    if not any(kind.__qualname__ == _qualname(wait.event_type) for kind in kinds):
        return False
    required = run.unpack.strict(wait.requirements)
    return required is not None and all(
        getattr(event, name, ...) == value for name, value in required.items()
    )


def _answer(run: "Run", parcel: Parcel, step: str | None, waits: list[Ask]) -> list[Ask]:
    answered = [wait for wait in waits if step in (None, run.state.job_of(wait).step)]
    for wait in answered:
        run.end_wait(wait, RETURNED, parcel)
    return answered


def _is_answer(run: "Run", event: Event) -> bool:
    return isinstance(event, (HumanResponseEvent, *run.graph.outside))


def _close_oldest(run: "Run", answered: "list[Ask] | tuple[()]") -> None:
    """An answer that names no question, and ended none, is taken to be for the oldest."""
    if not any(wait.question for wait in answered):
        oldest = next((ask for ask in run.state.asks.values() if not ask.job), None)
        if oldest:
            run.record("close", oldest.id)


def letter(
    event: Event | None,
    step: str | None = None,
    *,
    passed: bool = False,
    is_sole: bool = False,
    caller: str | None = None,
    takes_requirements: bool = False,
) -> bytes:
    """A message for a run's inbox: an event or, for None, the request to cancel.

    `takes_requirements` gives the event the values that the wait it names requires.
    """
    text = None if event is None else codec.dumps(event, type(event).__name__)
    message = {"event": text, "step": step, "sent": time.time(), "passed": passed, "sole": is_sole}
    return json.dumps({**message, "caller": caller, "fill": takes_requirements}).encode()


def letter_by_name(event_type: str, fields: dict[str, Any]) -> bytes:
    """The same, from a process that lacks the event's class. The run's owner validates `fields`."""
    return json.dumps({"type": event_type, "fields": fields, "sent": time.time()}).encode()


def child_letter(run_id: str) -> bytes:
    """Tells a parent that this child has parked or ended while driven elsewhere, or not at all."""
    return json.dumps({"child": run_id}).encode()


def read_letter(run: "Run", data: bytes) -> None:
    message = json.loads(data)
    if "child" in message:
        for child in list(run.children or ()):
            if child.run_id == message["child"]:
                child.look()
        return
    try:
        if "type" in message:
            required = _required(run, message["fields"].get("question_id"))
            event = _event_class(run, message["type"])(**message["fields"] | required)
        elif message["event"] is None:
            return run.cancel()
        else:
            event = run.unpack.strict(message["event"])
            if message.get("fill"):
                event = event.model_copy(update=_required(run, event.question_id))
        if caller := message.get("caller"):
            run.record("caller", caller, type(event).__name__)
        is_passed, is_sole = message.get("passed", False), message.get("sole", False)
        if (
            not deliver(run, event, message.get("step"), message["sent"], is_passed, is_sole)
            and not is_passed
        ):
            warn_dropped(run, event)
    except JournalError:
        raise
    except Exception as error:  # noqa: BLE001 - a validator's; one letter must not block the rest
        _log.warning("Run %r dropped an event from its inbox: %r", run.run_id, error)


def _required(run: "Run", question_id: object) -> dict[str, Any]:
    """What a wait requires of its answer, with the types that JSON lacks."""
    wait = run.state.asks.get(str(question_id))
    return (run.unpack.strict(wait.requirements) if wait else None) or {}


def warn_dropped(run: "Run", event: Event) -> None:
    _log.warning(
        "Run %r dropped a %s: nothing in it waits for it.", run.run_id, type(event).__name__
    )


def _event_class(run: "Run", name: str) -> type[Event]:
    """Only a type that the run waits for, or that one of its steps takes."""
    waited = (find_class(event_type, run.graph.classes) for event_type in run.state.waits)
    for kind in (*waited, *run.graph.consumed, HumanResponseEvent):
        if kind and kind.__name__ == name and issubclass(kind, Event):
            return kind
    raise ContextSerdeError(f"it takes no {name}.")
