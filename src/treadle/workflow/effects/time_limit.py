"""A time limit on part of a step, whose clock stops while the step waits for a person or sleeps."""

import asyncio
from collections.abc import Awaitable
from functools import partial
from typing import TypeVar

from treadle.workflow.effects.frame import Attempt, current, set_timer

T = TypeVar("T")

_TICKS = 50  # the clock is read this often, so a wait is measured to within 2% of the limit
_SHORTEST_TICK = 0.02


async def within(seconds: float, work: Awaitable[T], overdue: str) -> T:
    """Await `work`, or cancel it after `seconds` and raise `TimeoutError(overdue)`."""
    loop, frame = asyncio.get_running_loop(), current.get()
    attempt = frame.attempt if frame else None
    interval = max(seconds / _TICKS, _SHORTEST_TICK)
    timer: asyncio.TimerHandle

    def tick(left: float, since: float) -> None:
        nonlocal timer
        now = loop.time()
        if not (attempt and waits_for_a_person(attempt)):
            left -= now - since
        if left <= 0:
            limit.reschedule(now)
        else:
            timer = set_timer(loop, interval, partial(tick, left, now))

    timer = set_timer(loop, interval, partial(tick, seconds, loop.time()))
    if attempt:
        attempt.time_limits += 1
    try:
        async with asyncio.timeout(None) as limit:
            return await work
    except TimeoutError:
        if limit.expired():
            raise TimeoutError(overdue) from None
        raise
    finally:
        timer.cancel()
        if attempt:
            attempt.time_limits -= 1


def waits_for_a_person(attempt: Attempt) -> bool:
    """By a wait of its own, or through its child runs."""
    with attempt.ledger.lock:
        if not attempt.waits:
            return attempt.is_blocked
        asks = (ask for ask in attempt.ledger.state.asks.values() if ask.job == attempt.job_id)
        return any(ask.stops_the_clock for ask in asks)
