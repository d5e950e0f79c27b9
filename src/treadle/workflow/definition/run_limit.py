"""`num_concurrent_runs`: runs past the limit wait in line, before their timeouts begin."""

import asyncio
import threading
from collections.abc import Callable

Start = Callable[[], None]


class RunLimit:
    """One workflow object's places for runs. A run is known by the function that starts it."""

    def __init__(self, limit: int) -> None:
        self.free = limit
        self._line: dict[Start, asyncio.AbstractEventLoop] = {}
        self._lock = threading.Lock()

    def enter(self, start: Start, loop: asyncio.AbstractEventLoop) -> None:
        """Call `start` now or, on `loop`, once there is a place. `leave` must follow."""
        with self._lock:
            if not self.free:
                self._line[start] = loop
                return
            self.free -= 1
        start()

    def leave(self, start: Start) -> None:
        with self._lock:
            if self._line.pop(start, None):
                return
            while self._line:
                following = next(iter(self._line))
                if not (loop := self._line.pop(following)).is_closed():
                    loop.call_soon_threadsafe(following)
                    return
            self.free += 1
