"""The threads that do a journal's slow work, and exist only while there is some."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future

from treadle.support.errors import JournalError

LINGER_SECONDS = 2.0

log = logging.getLogger("treadle")


class BackgroundJob:
    """Calls `work` on a thread after each `request`. The thread ends once it is idle a while."""

    def __init__(self, work: Callable[[], None]) -> None:
        self._work = work
        self._lock, self._requested = threading.Lock(), threading.Event()
        self._is_running = False

    def request(self) -> None:
        with self._lock:
            self._requested.set()
            if not self._is_running:
                threading.Thread(target=self._run, name="treadle-journal", daemon=True).start()
                self._is_running = True

    def _run(self) -> None:
        while True:
            self._requested.wait(LINGER_SECONDS)
            with self._lock:
                if not self._requested.is_set():
                    self._is_running = False
                    return
                self._requested.clear()
            try:
                self._work()
            except Exception:  # else nothing would sync or listen again
                log.exception("The journal's background work failed.")


class SyncBatcher:
    """Serves all who ask for a sync at about the same time with one call of `flush`."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush, self._job = flush, BackgroundJob(self._serve)
        self._lock = threading.Lock()
        self._next: Future[None] | None = None

    def request(self) -> Future[None]:
        """The outcome of a flush that has not begun yet, and so covers every earlier write."""
        with self._lock:
            if self._next is None:
                self._job.request()
                self._next = Future()
                self._next.set_running_or_notify_cancel()  # so that no one waiter can cancel it
            return self._next

    def _serve(self) -> None:
        with self._lock:
            done, self._next = self._next, None
        if done:
            try:
                self._flush()
            except JournalError as error:
                done.set_exception(error)
            else:
                done.set_result(None)
