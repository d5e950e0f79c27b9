"""LISTEN and NOTIFY, by which the processes that share a Postgres journal hear each other."""

import json
import time
from base64 import b64decode, b64encode
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from treadle.journal.background import LINGER_SECONDS, BackgroundJob, log
from treadle.journal.live import Subscribers
from treadle.journal.postgres.schema import LIVE_CHANNEL
from treadle.support.errors import JournalError
from treadle.support.postgres import Pool

T = TypeVar("T")
_Cipher = Callable[[bytes], bytes]

_TICK_SECONDS = 0.1
_BATCH_SECONDS = 0.02
_PIECE = 7900  # a notification holds under 8,000 bytes
_MAX_UNSENT = 10_000
_NOTIFY = f"SELECT count(pg_notify('{LIVE_CHANNEL}', piece)) FROM unnest(%s::text[]) piece"


def drained(queue: deque[T]) -> list[T]:
    """Take what is in a queue now. Other threads may add to it meanwhile."""
    return [queue.popleft() for _ in range(len(queue))]


class Listener(BackgroundJob):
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
        if self._requested.is_set() or self._is_needed():
            self._requested.clear()
            self._needed = time.monotonic()
        return time.monotonic() - self._needed < LINGER_SECONDS

    def _listen(self) -> None:
        import psycopg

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
                log.debug("Listening to %s failed: %s", self._pool.name, error)
                time.sleep(5 * _TICK_SECONDS)


class Broadcast(Subscribers):
    """Passes live events to the subscribers in every process.

    Messages go in batches, a transaction each. A batch is cut into pieces that fit a notification,
    and Postgres delivers a transaction's pieces together and in order.
    """

    def __init__(self, pool: Pool, sender: str, seal: _Cipher, unseal: _Cipher) -> None:
        super().__init__()
        self._seal, self._unseal = seal, unseal
        self._pool, self._sender = pool, sender
        self._unsent: deque[tuple[str, bytes]] = deque(maxlen=_MAX_UNSENT)
        self._pieces: list[str] = []
        self._sending = BackgroundJob(self._send)
        self._listening = Listener(
            pool, LIVE_CHANNEL, lambda: self._receivers, self._hear, self._tick
        )

    def publish(self, run_id: str, message: bytes) -> None:
        super().publish(run_id, message)
        self._unsent.append((run_id, message))
        self._sending.request()

    @contextmanager
    def subscribe(self, run_id: str, receive: Callable[[bytes], None]) -> Iterator[None]:
        with super().subscribe(run_id, receive):
            self._listening.request()
            yield

    def _send(self) -> None:
        if not self._unsent:
            return
        batch = json.dumps([(run, data.decode("latin-1")) for run, data in drained(self._unsent)])
        with suppress(JournalError), self._pool.connection() as db:
            text = b64encode(self._seal(batch.encode())).decode()
            pieces = [
                f"{self._sender} {max(len(text) - at - _PIECE, 0)} {text[at : at + _PIECE]}"
                for at in range(0, len(text), _PIECE)
            ]
            db.execute(_NOTIFY, [pieces])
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
                for run_id, text in json.loads(self._unseal(b64decode(batch))):
                    super().publish(run_id, text.encode("latin-1"))
