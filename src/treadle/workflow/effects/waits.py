"""`ctx.wait_for_event`, `ctx.sleep` and `ctx.collect_events`: effects by which a step waits."""

import asyncio
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from typing import Any

from treadle.journal.classes import former_names, known_as, name_of
from treadle.journal.codec import fingerprint
from treadle.support.concurrency import wake
from treadle.workflow.core.records import (
    AskClosed,
    EventCollected,
    EventReleased,
    SleepBegan,
    WaitOpened,
)
from treadle.workflow.core.values import copy
from treadle.workflow.core.work import OPEN, RAISED, RETURNED, Ask, LiveValue, form_of
from treadle.workflow.definition.events import Event, HumanResponseEvent, StepState
from treadle.workflow.effects import questions, sending
from treadle.workflow.effects.calls import RecordedCall, as_logged
from treadle.workflow.effects.frame import Attempt, Frame, set_timer

_LONGEST_TIMER = 2.0
"""A timer doesn't count the time that a machine is asleep, so the clock is read this often."""


def _as_logged(frame: Frame, event_type: type[Event], *terms: object) -> tuple[str, str]:
    return as_logged(frame, "wait", lambda: (known_as(event_type), fingerprint([*terms])))


def has_asked(frame: Frame, event_type: type[Event], question: Event) -> bool:
    """Whether the frame's log has a plain wait with this question, which it has yet to come to."""
    logged = _as_logged(frame, event_type, None, {}, question)
    return bool(frame.replay and frame.replay.has_equal_call("wait", *logged))


async def sleep(frame: Frame, seconds: float) -> None:
    pending = await RecordedCall.begin(frame, "sleep", "", fingerprint(seconds))
    if pending.entry.outcome == OPEN:
        ledger = pending.ledger
        with ledger.lock:
            if pending.entry.ask not in ledger.state.asks:
                place = frame.job_id, frame.scope, pending.number
                id_ = questions.question_id(
                    ledger.state, frame.job_id, *frame.scope, pending.number
                )
                ledger.record(SleepBegan(*place, id_, time.time() + seconds))
            wait = ledger.state.asks[pending.entry.ask or ""]
            signal = _free_slot(pending.attempt, wait)
            ledger.advance()
        await _until_over(pending, wait, signal)
    await pending.wait_for_order()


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
    logged = _as_logged(frame, event_type, alias, requirements, question)
    pending = await RecordedCall.begin(frame, "wait", *logged)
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
        await _until_over(pending, wait, signal)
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


async def _until_over(pending: RecordedCall, wait: Ask, signal: "asyncio.Future[None]") -> None:
    run = pending.run
    timer: asyncio.TimerHandle | None

    def look_later(deadline: float) -> asyncio.TimerHandle:
        seconds = min(deadline - time.time(), _LONGEST_TIMER)
        return set_timer(signal.get_loop(), seconds, partial(time_out, deadline))

    def time_out(deadline: float) -> None:
        nonlocal timer
        if time.time() < deadline:
            timer = look_later(deadline)
            return
        with run.ledger.lock:
            run.read_mail()  # an answer sent in time may not have been noticed yet
            if run.ledger.is_open and wait.id in run.ledger.state.asks:
                questions.end_wait(run, wait, RETURNED if wait.is_sleep else RAISED, None)
                run.ledger.try_advance()

    timer = None if wait.deadline is None else look_later(wait.deadline)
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
    held = run.ledger.state.buffers.get(job.step, {}).get(buffer, {})
    for kind in names:  # those collected before a rename are held under the old name
        if was := former_names(kind):
            old = (key for key in held if held[key] and key.rpartition(".")[2] in was)
            names[kind] = next(old, names[kind])
    name = next((names[kind] for kind in kinds if kind in names), None)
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
