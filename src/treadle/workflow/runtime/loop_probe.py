"""Finding the tasks and timers that users' code has on an event loop.

asyncio has no public way to list timers, or to ask what a task awaits, so this is the one module
that reads its private state. Whatever it can't see or doesn't know counts as being at work.
"""

import asyncio
import gc
import sys
from collections.abc import Callable
from contextvars import Context
from typing import Any

_JOINS = ("asyncio.tasks:_wait", "asyncio.taskgroups:__aexit__", "asyncio.taskgroups:_aexit")
"""The coroutines that only wait for other tasks."""


def is_at_rest(
    loop: Any,
    tasks: set[asyncio.Task[None]],
    is_ours: Callable[[Context], bool],
    signals: set[object],
) -> bool:
    """Whether `tasks`, and all others whose context `is_ours`, await only `signals` or each other,
    and no timer has such a context."""
    if not hasattr(loop, "_scheduled"):  # uvloop hides its timers
        return False
    tasks = tasks | {task for task in asyncio.all_tasks(loop) if is_ours(_context_of(task))}
    # A timer that is due has left the first list for the second, and has yet to fire.
    timers = [*loop._scheduled, *getattr(loop, "_ready", ())]
    return all(_awaits(task, signals, tasks) for task in tasks) and not any(
        is_ours(timer._context) for timer in timers if not timer.cancelled()
    )


def _context_of(task: asyncio.Task[Any]) -> Context:
    """`Task.get_context`, which Python 3.11 lacks."""
    if sys.version_info >= (3, 12):
        return task.get_context()
    return next((each for each in gc.get_referents(task) if type(each) is Context), Context())


def _awaits(task: Any, signals: set[object], tasks: set[asyncio.Task[None]]) -> bool:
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
