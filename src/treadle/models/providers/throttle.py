"""Slowing a process's runs down to the rate that a service will take, when it answers with 429.

One refusal holds back all of them, until the time that the service names. They then go one after
another in quick succession, up to the next refusal. A steady rate would do worse, since to find it
takes refusals, and each of those costs a pause.
"""

import asyncio
import time
from functools import cache
from math import inf

from treadle.models.llm import has_fallback
from treadle.support.concurrency import line_for
from treadle.workflow.effects.frame import current

DURABLE_PATIENCE, PATIENCE = 3600.0, 60.0
"""For how many seconds a service may refuse all requests, before a run gives up."""

_GAP, _WARY = 0.003, 10.0  # seconds between requests, and for how long after a refusal
_SHORTEST, _LONGEST = 0.05, 20.0  # pauses, where the service names none


class Throttle:
    """What is known of the limit on one model at one service."""

    def __init__(self) -> None:
        self._until = self._served = -inf
        self._refusing_since: float | None = None

    async def wait(self) -> None:
        if time.monotonic() < self._until + _WARY and current.get() and not has_fallback.get():
            async with line_for(self):
                await asyncio.sleep(_GAP)
                while (left := self._until - time.monotonic()) > 0:
                    await asyncio.sleep(left)

    def note_served(self) -> None:
        self._served, self._refusing_since = time.monotonic(), None

    def waits_out(self, sent: float, asked: float | None) -> bool:
        """Note the refusal of a request, which `asked` for a pause. False if it is not to wait.

        The pause counts from when it was `sent`, since the next will take as long to arrive.
        """
        now, frame = time.monotonic(), current.get()
        if frame is None:
            return False
        if self._refusing_since is None or now > self._until + PATIENCE:
            self._refusing_since = now
        refused = now - self._refusing_since
        pause = max(asked or min(refused / 10, _LONGEST), _SHORTEST)
        if frame.ledger.journal:
            goes_on = refused + pause <= DURABLE_PATIENCE
        else:  # only while there is some sign that waiting helps
            goes_on = now + pause - self._served <= PATIENCE
        if goes_on and (sent >= self._until or sent + pause > self._until + pause / 2):
            self._until = max(sent + pause, now)  # else it was on its way as this pause began
        return goes_on


@cache
def throttle_of(address: str, model: str, key: int) -> Throttle:
    """One for all the objects of a model, since a program may make a new one for each run."""
    return Throttle()
