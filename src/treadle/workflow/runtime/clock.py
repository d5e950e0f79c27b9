"""A run's timeout, which counts only the time that the run is at work."""

import asyncio
import time
from collections.abc import Callable
from contextvars import Context

from treadle.workflow.effects.frame import set_timer


class Clock:
    """It stands still until `start`, and while the run only waits for a person."""

    __slots__ = ("_since", "_spent", "_timer", "is_paused", "limit")

    def __init__(self) -> None:
        self.limit: float | None = None
        self.is_paused = False
        self._spent = self._since = 0.0
        self._timer: asyncio.TimerHandle | None = None

    def reset(self, spent: float) -> None:
        self._spent = spent

    def start(self) -> None:
        self._since = time.monotonic()

    def toggle_pause(self) -> None:
        self._spent, self._since = self.spent(), time.monotonic()
        self.is_paused = not self.is_paused

    def spent(self) -> float:
        is_counting = self._since and not self.is_paused
        return self._spent + (time.monotonic() - self._since if is_counting else 0.0)

    def left(self) -> float | None:
        """None while the timeout is not running."""
        return None if self.limit is None or self.is_paused else self.limit - self.spent()

    def has_run_out(
        self, loop: asyncio.AbstractEventLoop, ask_again: Callable[[], None], variables: Context
    ) -> bool:
        """If not, `ask_again` is called when it may have. Even a limit of 0 lets steps begin."""
        self.stop()
        if (left := self.left()) is None:
            return False
        if left <= 0 and self._timer:
            return True
        self._timer = set_timer(loop, left, ask_again, variables)
        return False

    def stop(self) -> None:
        if self._timer:
            self._timer.cancel()
