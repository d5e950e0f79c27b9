"""The events that steps return, send and stream, and the questions among them.

An event first answers the waits that it matches, then goes to the steps that take it. Every
function here is called with the run's lock held.
"""

import logging

from treadle.journal.classes import former_names
from treadle.support.concurrency import on_loop
from treadle.support.errors import WorkflowRuntimeError, did_you_mean
from treadle.support.unwrapped import about_foreign_event
from treadle.workflow.core.records import (
    EventHeld,
    EventReleased,
    EventSent,
    EventStreamed,
    Output,
    Planned,
)
from treadle.workflow.core.work import LiveValue, Payload
from treadle.workflow.definition.events import (
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    StopEvent,
    asked_as,
    stamped,
)
from treadle.workflow.effects import questions
from treadle.workflow.effects.frame import Driver, Frame

_log = logging.getLogger("treadle")


def packed_event(run: Driver, event: Event) -> LiveValue:
    if not isinstance(event, Event):
        raise _not_an_event(event)
    return run.ledger.pack(event, type(event).__name__)


def _not_an_event(given: object) -> WorkflowRuntimeError:
    what = f"the class {given.__name__}" if isinstance(given, type) else f"a {type(given).__name__}"
    return WorkflowRuntimeError(
        f"Only an Event can be sent, not {what}. Make one, as in Event(text='Done')."
        + about_foreign_event(given)
    )


def make_room(run: Driver, events: int) -> None:
    if run.ledger.state.pending + events > (most := run.config.max_pending_events):
        raise WorkflowRuntimeError(
            f"Run {run.ledger.run_id!r} would have over {most:,} pending events. Send the work "
            "in batches or child runs, or raise Workflow(max_pending_events=...)."
        )


def check_target(run: Driver, event: Event, step: str) -> None:
    steps = run.graph.steps
    if step not in steps:
        raise WorkflowRuntimeError(f"There is no step {step!r}.{did_you_mean(step, steps)}")
    is_awaited = type(event).__qualname__ in map(questions.qualname, run.ledger.state.waits)
    if not steps[step].takes(type(event)) and not is_awaited:
        raise WorkflowRuntimeError(
            f"Step {step!r} takes no {type(event).__name__}. Send it to a step that does."
        )
    if steps[step].collects:
        raise WorkflowRuntimeError(f"Step {step} collects a fan-out: return the event in a list.")


def emit(run: Driver, packed: LiveValue, step: str | None = None) -> Output:
    """Do what an event from inside the run does besides reaching steps; gives it ready to route."""
    event, state = packed.value, run.ledger.state
    answered = (
        questions.answer(run, packed, step, questions.waits_for(run, event)) if state.waits else ()
    )
    if isinstance(event, InputRequiredEvent):
        ask(run, packed)
    elif state.asks and isinstance(event, HumanResponseEvent):
        questions.close_oldest(run, answered)
    name = name_of(run, event)
    if answered:
        return Output(name, packed, [state.job_of(wait).step for wait in answered])
    if name not in state.plan["routes"] and not isinstance(event, InputRequiredEvent):
        run.ledger.record(EventHeld(packed, True))
        let_go_soon(run, packed)
    return Output(name, packed, ())


def let_go_soon(run: Driver, *passing: Payload) -> None:
    """Drop passing events once the steps that are due have begun."""

    def let_go() -> None:
        with run.ledger.lock:
            for payload in passing:
                if run.ledger.is_open and payload in run.ledger.state.passing:
                    run.ledger.record(EventReleased(run.ledger.state.passing.index(payload), True))

    on_loop(run.loop, run.loop.call_soon, run.loop.call_soon, let_go)


def name_of(run: Driver, event: Event) -> str:
    graph = run.graph
    name = graph.names.get(type(event)) or graph.name(type(event))
    if graph.plan is not run.ledger.state.plan:
        run.ledger.record(Planned(graph.plan))
    return name


def send(run: Driver, frame: Frame, event: Event, step: str | None) -> None:
    """`ctx.send_event` in a step."""
    packed = packed_event(run, event)
    name = name_of(run, event)
    mark, digest = f"send {name}", packed.digest()
    is_replayed = frame.will_replay(mark)
    for old in former_names(type(event)) if frame.replay and not is_replayed else ():
        for logged in filter(frame.will_replay, (f"send {old}", f"send {old}.")):
            mark, digest, is_replayed = logged, None, True
    if step is not None and not is_replayed:
        check_target(run, event, step)
    routes = run.ledger.state.plan["routes"].get(name)
    if routes and all(run.graph.steps[taker].collects for taker, _ in routes):
        _log.warning("A sent %s joins no fan-out, so no step gets it. Return it instead.", name)

    def perform() -> None:
        make_room(run, 1)
        frame.barrier(replayed=False)
        if isinstance(event, StopEvent):
            return run.end("completed", packed, frame.job_id)
        run.ledger.record(
            EventSent(frame.job_id, frame.scope, digest, emit(run, packed, step), step)
        )
        run.ledger.advance()

    if is_replayed:
        frame.barrier(replayed=True)
    frame.effect(mark, digest, perform)


def stream(run: Driver, frame: Frame, event: Event) -> None:
    """`ctx.write_event_to_stream`."""
    if not isinstance(event, Event):
        raise _not_an_event(event)
    if event.__live_only__:
        return run.stream.add(run.ledger.state.streamed, False, event)
    if frame.attempt and (lifted := lifted_id(run, event)):
        frame.attempt.lifted = lifted
        return
    name = type(event).__name__
    frame.effects += 1
    left = frame.replay.streamed if frame.replay else None
    if left and (logged := next(filter(left.get, (*former_names(type(event)), name)), None)):
        left[logged] -= 1
    elif isinstance(event, InputRequiredEvent):
        ask(run, packed_event(run, event), frame)
        run.ledger.advance()
    else:
        run.ledger.record(
            EventStreamed(frame.job_id, frame.scope, packed_event(run, event), None, name)
        )
        run.stream.add(run.ledger.state.streamed, True, event)
        frame.limit_buffer() if frame.job_id else run.ledger.advance()


def ask(run: Driver, question: LiveValue, frame: Frame | None = None) -> str:
    """Open a question, and put it on the stream. Gives its id."""
    state = run.ledger.state
    ask_id = questions.question_id(state, state.streamed + 1)
    place = (frame.job_id, frame.scope) if frame else (0, ())
    run.ledger.record(EventStreamed(*place, question, ask_id, type(question.value).__name__))
    run.announce(stamped(question.value, ask_id), state.streamed)
    return ask_id


def lifted_id(run: Driver, event: Event) -> str | None:
    """The id of a child's question, which is on this run's stream already."""
    ask_id = asked_as(event)
    is_below = ask_id and run.has_had_children() and not questions.is_own(run.ledger.state, ask_id)
    return ask_id if is_below else None
