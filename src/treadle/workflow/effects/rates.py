"""Rate limits, which all the runs and processes of a journal share."""

import asyncio
import inspect
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, wraps
from math import inf
from typing import Any, TypeVar, cast

from treadle.journal.protocol import Journal
from treadle.support.concurrency import in_thread, line_for
from treadle.support.errors import InputError
from treadle.workflow.core.identity import TRANSPARENT
from treadle.workflow.effects.frame import current

F = TypeVar("F", bound=Callable[..., Any])

_MARGIN = 0.06
"""The share of `per`, up to a second, that is added to it. A service times calls as they arrive,
and some take longer to arrive than others."""


@dataclass(frozen=True)
class Rate:
    """No `per` seconds have more than `calls` calls under this `name`."""

    calls: int
    per: float
    name: str | None

    def __post_init__(self) -> None:
        if not (type(self.calls) is int and self.calls > 0):
            raise InputError(
                f"A rate limit is a whole number of calls, not {self.calls!r:.80}: 5, or 1 with "
                "per=2 for one every two seconds."
            )
        if not (isinstance(self.per, int | float) and 0 < self.per < inf):
            raise InputError(f"per is a number of seconds above 0, not {self.per!r:.80}.")
        if not isinstance(self.name, str | None):
            raise InputError(f"A rate limit's name is text, not {self.name!r:.80}.")

    def _book(self, journal: Journal) -> float:
        """Take a place, and give the seconds until it comes."""
        per = self.per + min(self.per * _MARGIN, 1.0)
        return journal.reserve(self.name or "", self.calls, per) - time.time()

    async def wait(self) -> None:
        """Only the first in line has a place booked, so a crash wastes one, and no more."""
        journal = _journal()
        async with line_for((journal, self.name)):
            await asyncio.sleep(await in_thread(self._book, journal))

    def block(self) -> None:
        time.sleep(max(0.0, self._book(_journal())))


def _journal() -> Journal:
    frame = current.get()
    return (frame and frame.ledger.journal) or _of_this_process()


@cache
def _of_this_process() -> Journal:
    from treadle.journal.memory import MemoryJournal

    return MemoryJournal()


def rate_limit(calls: int, per: float = 1.0, *, name: str | None = None) -> Callable[[F], F]:
    """A decorator: at most `calls` calls of the function begin in any `per` seconds.

    Further calls wait their turn. The limit is shared by all the runs and processes of a journal,
    and without one by this process. Functions and models with the same `name` share one limit.
    """
    given = Rate(calls, per, name)

    def decorate(function: F) -> F:
        rate = replace(given, name=name or getattr(function, "__qualname__", "function"))

        async def awaiting(*args: Any, **kwargs: Any) -> Any:
            await rate.wait()
            return await function(*args, **kwargs)

        def blocking(*args: Any, **kwargs: Any) -> Any:
            rate.block()
            return function(*args, **kwargs)

        limited = awaiting if inspect.iscoroutinefunction(function) else blocking
        TRANSPARENT.add(limited.__code__)
        return cast(F, wraps(function)(limited))

    return decorate
