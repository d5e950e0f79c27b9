"""`ctx.wait_for_event` and `ctx.collect_events`: effects that give a step more events."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from typing import Any

from treadle.journal.classes import name_of
from treadle.journal.codec import fingerprint
from treadle.support.concurrency import wake
from treadle.workflow.core.records import AskClosed, EventCollected, EventReleased, WaitOpened
from treadle.workflow.core.values import copy
from treadle.workflow.core.work import OPEN, RAISED, RETURNED, Ask, LiveValue, form_of
from treadle.workflow.definition.events import Event, HumanResponseEvent, StepState
from treadle.workflow.effects import questions, sending
from treadle.workflow.effects.calls import RecordedCall
from treadle.workflow.effects.frame import Attempt, Frame, set_timer


async def wait_for_event(
    frame: Frame,
    event_type: type[Event],
    question: Event | None,
    alias: str | None,
    requirements: dict[str, Any],
    timeout: float | None,
) -> Any:
    required = frame.ledger.pack(copy(requirements), "The wait's requirements")
    asked = None if question is None else frame.ledger.pack(question, type(question).__name__)
    digest = fingerprint([alias, requirements, question])
    pending = await RecordedCall.begin(frame, "wait", event_type.__name__, digest)
    run, signal = pending.run, None
    with run.ledger.lock:
        if pending.entry.outcome == OPEN:
            wait = _open(pending, event_type, asked, alias, required, timeout)
            if pending.entry.outcome == OPEN:
                signal = _free_slot(pending.attempt, wait)
            run.ledger.advance()
        elif (
            pending.attempt.job.question in run.ledger.state.asks
        ):  # a retry asked again, needlessly
            run.ledger.record(AskClosed(pending.attempt.job.question))
    if signal is not None:
        await _sleep(pending, wait, signal)
    await pending.wait_for_order()
    if pending.entry.outcome == RAISED:
        raise TimeoutError(
            f"No {event_type.__name__} came in time for '{pending.attempt.job.step}'."
        )
    return run.ledger.unpack.strict(pending.entry.result)


def _open(
    pending: RecordedCall,
    event_type: type[Event],
    question: LiveValue | None,
    alias: str | None,
    required: LiveValue,
    timeout: float | None,
) -> Ask:
    """Find the wait, with its first deadline, or record it; an event that came early ends it."""
    run, frame, attempt, job = pending.run, pending.frame, pending.attempt, pending.attempt.job
    wait = run.ledger.state.asks.get(pending.entry.ask or "")
    if wait is None or wait.requirements is None:
        deadline = None if timeout is None else time.time() + timeout
        if wait is not None:
            ask_id, deadline = wait.id, wait.deadline
        elif lifted := sending.lifted_id(run, question.value) if question else attempt.lifted:
            ask_id, attempt.lifted = lifted, None
        elif question is not None:
            ask_id = sending.ask(run, question)
        elif (
            job.question in run.ledger.state.asks
        ):  # the step wrote its question to the stream itself
            ask_id = job.question
        else:
            place = (frame.job_id, *frame.scope, pending.number)
            ask_id = questions.question_id(run.ledger.state, *place)
        is_human = issubclass(event_type, HumanResponseEvent)
        wanted = (name_of(event_type), required, deadline, alias, form_of(event_type))
        run.ledger.record(
            WaitOpened(frame.job_id, frame.scope, pending.number, ask_id, *wanted, is_human)
        )
        wait = run.ledger.state.asks[ask_id]
    for is_passing, held in ((False, run.ledger.state.early), (True, run.ledger.state.passing)):
        for position, payload in enumerate(held):
            event = run.ledger.unpack.strict(payload)
            if questions.named_id(event) in (None, wait.id) and questions.matches(run, wait, event):
                run.ledger.record(EventReleased(position, is_passing))
                questions.end_wait(run, wait, RETURNED, payload)
                return wait
    return wait


def _free_slot(attempt: Attempt, wait: Ask) -> "asyncio.Future[None]":
    """A job holds no slot while it has a wait open. The future resolves when this one ends."""
    run, job, signal = attempt.run, attempt.job, asyncio.get_running_loop().create_future()
    run.sleepers[wait.id] = attempt, signal
    attempt.waits += 1
    if attempt.woken:
        wake(attempt.woken)
    if job.slot is not None:
        run.stream.mark(job.step, StepState.NOT_RUNNING, job.slot)
    if attempt.waits == 1:
        run.ledger.state.release(job)
        run.update_blocked(attempt)
    return signal


async def _sleep(pending: RecordedCall, wait: Ask, signal: "asyncio.Future[None]") -> None:
    run = pending.run

    def time_out() -> None:
        with run.ledger.lock:
            run.read_mail()  # an answer sent in time may not have been noticed yet
            if run.ledger.is_open and wait.id in run.ledger.state.asks:
                questions.end_wait(run, wait, RAISED, None)
                run.ledger.try_advance()

    timer = None
    if wait.deadline is not None:
        timer = set_timer(signal.get_loop(), wait.deadline - time.time(), time_out)
    try:
        await signal
    except asyncio.CancelledError:
        with run.ledger.lock:
            if wait.id in run.sleepers:
                questions.wake_sleeper(run, wait.id)
                pending.abandon()
        raise
    finally:
        if timer:
            timer.cancel()


def collect_events(
    frame: Frame, event: Event, expected: Sequence[type[Event]], buffer: str
) -> list[Any] | None:
    assert frame.attempt
    run, job = frame.attempt.run, frame.attempt.job
    if frame.replay and frame.replay.collects:
        result = frame.replay.collects.popleft()
        return None if result is None else [run.ledger.unpack.strict(payload) for payload in result]
    kinds = type(event).__mro__ if run.graph.steps[job.step].accepts_subclasses else (type(event),)
    is_uniform = expected.count(expected[0]) == len(expected)  # far quicker than making a set
    names = {kind: kind.__qualname__ for kind in (expected[:1] if is_uniform else set(expected))}
    if len(set(names.values())) < len(names):
        names = {kind: name_of(kind) for kind in names}
    name = next((names[kind] for kind in kinds if kind in names), None)
    held = run.ledger.state.buffers.get(job.step, {}).get(buffer, {})
    taken = None
    if name and sum(map(len, held.values())) + 1 >= len(expected):
        wanted = Counter(map(names.__getitem__, expected))
        if all(len(held.get(kind, ())) + (kind == name) >= n for kind, n in wanted.items()):
            taken = [names[kind] for kind in expected]
    run.expected[job.step, buffer] = expected
    packed = sending.packed_event(run, event) if name else None
    is_input = packed and packed.text and packed.text == getattr(job.events[0], "text", None)
    run.ledger.record(
        EventCollected(job.id, frame.scope, buffer, name, None if is_input else packed, taken)
    )
    result = run.ledger.state.log(job.id, frame.scope).collects[-1]
    return None if result is None else [run.ledger.unpack.strict(payload) for payload in result]
