"""The Postgres journal's background work: threads that last while needed, and LISTEN/NOTIFY."""

import json
import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

import psycopg

from treadle.journal.audience import Audience
from treadle.journal.postgres.schema import LIVE
from treadle.support.errors import JournalError
from treadle.support.postgres import Pool

T = TypeVar("T")

_LINGER_SECONDS = 2.0
_TICK_SECONDS = 0.1
_BATCH_SECONDS = 0.02
_PIECE = 7900  # a notification holds under 8,000 bytes
_MAX_UNSENT = 10_000

_log = logging.getLogger("treadle")


def drained(queue: deque[T]) -> list[T]:
    """What is in a queue now. Other threads may add to it meanwhile."""
    return [queue.popleft() for _ in range(len(queue))]


class Chore:
    """A thread that calls `work` when asked. It ends when it has not been asked for a while."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._lock, self._asked = threading.Lock(), threading.Event()
        self._is_running = False

    def ask(self) -> None:
        with self._lock:
            self._asked.set()
            if not self._is_running:
                threading.Thread(target=self._run, name="treadle-journal", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while True:
            self._asked.wait(_LINGER_SECONDS)
            with self._lock:
                if not self._asked.is_set():
                    self._is_running = False
                    return
                self._asked.clear()
            try:
                self._work()
            except Exception:  # noqa: BLE001 - else nothing would sync or listen again
                _log.exception("The journal's background work failed.")


class Listener(Chore):
    """Hears a channel for as long as it `is_needed`, and connects again when it is cut off.

    `tick` is called often while it listens, with True when it may have missed something.
    """

    def __init__(
        self,
        pool: Pool,
        channel: str,
        is_needed: Callable[[], object],
        hear: Callable[[str], None],
        tick: Callable[[bool], None],
    ) -> None:
        super().__init__(self._listen)
        self._pool, self._channel = pool, channel
        self._is_needed, self._hear, self._tick = is_needed, hear, tick
        self._needed = 0.0

    def _goes_on(self) -> bool:
        if self._asked.is_set() or self._is_needed():
            self._asked.clear()
            self._needed = time.monotonic()
        return time.monotonic() - self._needed < _LINGER_SECONDS

    def _listen(self) -> None:
        self._needed = time.monotonic()
        while self._goes_on():
            try:
                with self._pool.connect() as db:
                    db.execute(f"LISTEN {self._channel}")
                    self._tick(True)
                    while self._goes_on():
                        for notice in db.notifies(timeout=_TICK_SECONDS):
                            self._hear(notice.payload)
                        self._tick(False)
            except (psycopg.Error, JournalError) as error:
                _log.debug("Listening to %s failed: %s", self._pool.name, error)
                time.sleep(5 * _TICK_SECONDS)


class Broadcast(Audience):
    """`publish` and `subscribe` across processes.

    Messages go in batches, a transaction each. A batch is cut into pieces that fit a notification,
    and Postgres delivers a transaction's pieces together and in order.
    """

    def __init__(self, pool: Pool, sender: str) -> None:
        super().__init__()
        self._pool, self._sender = pool, sender
        self._unsent: deque[tuple[str, bytes]] = deque(maxlen=_MAX_UNSENT)
        self._pieces: list[str] = []
        self._sending = Chore(self._send)
        self._listening = Listener(pool, LIVE, lambda: self._followers, self._hear, self._tick)

    def publish(self, run_id: str, message: bytes) -> None:
        super().publish(run_id, message)
        self._unsent.append((run_id, message))
        self._sending.ask()

    @contextmanager
    def subscribe(self, run_id: str, receive: Callable[[bytes], None]) -> Iterator[None]:
        with super().subscribe(run_id, receive):
            self._listening.ask()
            yield

    def _send(self) -> None:
        if not self._unsent:
            return
        batch = json.dumps([(run, data.decode("latin-1")) for run, data in drained(self._unsent)])
        pieces = [
            f"{self._sender} {max(len(batch) - start - _PIECE, 0)} {batch[start : start + _PIECE]}"
            for start in range(0, len(batch), _PIECE)
        ]
        with suppress(JournalError), self._pool.connection() as db:
            db.execute(f"SELECT count(pg_notify('{LIVE}', p)) FROM unnest(%s::text[]) p", [pieces])
        time.sleep(_BATCH_SECONDS)

    def _tick(self, is_new: bool) -> None:
        if is_new:
            self._pieces = []

    def _hear(self, payload: str) -> None:
        sender, left, piece = payload.split(" ", 2)
        if sender != self._sender:
            self._pieces.append(piece)
            if left == "0":
                batch, self._pieces = "".join(self._pieces), []
                for run_id, text in json.loads(batch):
                    super().publish(run_id, text.encode("latin-1"))
