"""Whether a family of runs only waits, so that it can leave memory and later be replayed.

The journal can't tell: beside its wait, a step may have a timer or a task of its own, which leaving
would cut off. So this looks at what the steps' tasks await, and in doubt keeps the family.
"""

import asyncio
import gc
import sys
import time
from collections.abc import Iterator
from contextvars import Context
from typing import Any

from treadle.support.errors import RunOwnedError, WorkflowRuntimeError
from treadle.workflow.effects import time_limit
from treadle.workflow.effects.frame import current
from treadle.workflow.runtime.run import Run
from treadle.workflow.runtime.shutdown import ShutdownWatch

_JOINS = ("asyncio.tasks:_wait", "asyncio.taskgroups:__aexit__", "asyncio.taskgroups:_aexit")
"""The coroutines that only wait for other tasks."""


def seems_idle(family: list[Run]) -> bool:
    """Every step that has begun has a wait open or a child. This is quick, and not enough."""
    return all(
        run.is_open
        and run.state.is_started
        and not (run.state.due or run.state.passing or run.is_held_up)
        and all(attempt.waits or attempt.children for attempt in run.attempts.values())
        for run in family
        if run.claim
    )


def only_waits(family: list[Run]) -> bool:
    """Nothing but an event, a deadline or a retry's time can make any of its steps go on."""
    signals: set[object] = set()
    for run in family:
        signals.update((signal for _, signal in run.sleepers.values()), run.awaiters)
        signals.update(run.stream.readers)
    loop, members = family[0].loop, set(family)
    tasks = {attempt.task for run in family for attempt in run.attempts.values() if attempt.task}
    if not tasks:
        return True
    if not hasattr(loop, "_scheduled"):  # uvloop hides its timers
        return False
    tasks.update(task for task in asyncio.all_tasks(loop) if _is_in(members, _context_of(task)))
    # A timer that is due has left the first list for the second, and has yet to fire.
    handles = [*loop._scheduled, *getattr(loop, "_ready", ())]
    timers = (timer for timer in handles if not timer.cancelled())
    return all(_awaits(task, signals, tasks) for task in tasks) and not any(
        _is_in(members, timer._context) and not _outlasts_parking(timer) for timer in timers
    )


def make_way_for(run: Run) -> None:
    """Set aside this loop's earlier drive of the same stored run, if it is unattended and asking.

    That is what a notebook's cell leaves behind: with the cell run again, nothing could stop it.
    """
    for old in ShutdownWatch.runs_on(run.loop):
        is_same = old.run_id == run.run_id and old.journal is run.journal
        if not (is_same and old.is_open) or old.parent or old.host:
            continue
        with old.lock:
            family = old.family()
            is_attended = not all(each.done() for each in (*old.awaiters, *old.stream.readers))
            if is_attended or not (old.is_paused and seems_idle(family) and only_waits(family)):
                raise RunOwnedError(
                    f"Run {run.run_id!r} is owned by this process, where it is working, or is "
                    "being awaited or streamed. Use the handler that it was started with."
                )
            old.suspend(
                WorkflowRuntimeError(
                    f"Run {run.run_id!r} was taken up by a later run() or resume(). Use the "
                    "handler which that gave."
                )
            )


def _context_of(task: asyncio.Task[Any]) -> Context:
    """`Task.get_context`, which Python 3.11 lacks."""
    if sys.version_info >= (3, 12):
        return task.get_context()
    return next((each for each in gc.get_referents(task) if type(each) is Context), Context())


def _is_in(members: set[Run], context: Context) -> bool:
    frame = context.get(current)
    return bool(frame and frame.attempt and frame.ledger in members)


def _outlasts_parking(timer: Any) -> bool:
    """The engine's timers are set again from the journal; a tool's limit only if it is paused."""
    module = str(getattr(timer._callback, "__module__", ""))
    if module == time_limit.__name__:
        return time_limit.waits_for_a_person(timer._context[current].attempt)
    return module.startswith("treadle.workflow.")


def _awaits(task: Any, signals: set[object], tasks: set[asyncio.Task[None]]) -> bool:
    """Whether the task is held up by one of the engine's signals, or by others of the tasks."""
    awaited = getattr(task, "_fut_waiter", None)
    if awaited is None or awaited.done():
        return False
    if awaited in signals:
        return True
    if all(part in tasks or part.done() for part in getattr(awaited, "_children", [awaited])):
        return True
    inner = task.get_coro()
    while hasattr(getattr(inner, "cr_await", None), "cr_frame"):
        inner = inner.cr_await
    frame = getattr(inner, "cr_frame", None)
    if not (frame and f"{frame.f_globals['__name__']}:{frame.f_code.co_name}" in _JOINS):
        return False
    return all(part in tasks or part.done() for part in frame.f_locals.get("fs", ()))


def deadlines(family: list[Run]) -> Iterator[float]:
    """The times at which something in the family happens by itself."""
    for run in (run for run in family if run.claim):
        yield from (ask.deadline for ask in run.state.asks.values() if ask.deadline is not None)
        if run.state.delayed:
            unbegun = (job for job in run.state.jobs.values() if job.id not in run.attempts)
            yield from (job.retry_at for job in unbegun if job.retry_at is not None)
        if (left := run.time_left()) is not None:
            yield time.time() + left
