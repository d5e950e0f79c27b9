"""`num_concurrent_runs`: runs past the limit wait their turn, before their timeouts begin."""

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.workflow.runtime.run import Run


class RunLimit:
    def __init__(self, limit: int) -> None:
        self.free = limit
        self._line: dict[Run, None] = {}
        self._lock = threading.Lock()

    def enter(self, run: "Run") -> None:
        if run.is_done:
            return
        run.on_done.append(self._leave)
        with self._lock:
            if not self.free:
                self._line[run] = None
                return
            self.free -= 1
        run.start()

    def _leave(self, run: "Run") -> None:
        with self._lock:
            if run in self._line:
                del self._line[run]
                return
            while self._line:
                following = next(iter(self._line))
                del self._line[following]
                if not following.loop.is_closed():
                    following.loop.call_soon_threadsafe(following.start)
                    return
            self.free += 1
