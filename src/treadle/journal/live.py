"""Live events within one process."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Subscribers:
    """Passes each message that is published for a run to the functions subscribed to that run."""

    def __init__(self) -> None:
        self._receivers: dict[str, list[Callable[[bytes], None]]] = {}
        self._lock = threading.Lock()

    def publish(self, run_id: str, message: bytes) -> None:
        for receive in tuple(self._receivers.get(run_id, ())):
            receive(message)

    @contextmanager
    def subscribe(self, run_id: str, receive: Callable[[bytes], None]) -> Iterator[None]:
        with self._lock:
            self._receivers.setdefault(run_id, []).append(receive)
        try:
            yield
        finally:
            with self._lock:
                self._receivers[run_id].remove(receive)
                if not self._receivers[run_id]:
                    del self._receivers[run_id]
