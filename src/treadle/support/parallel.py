"""Spreads work over the cores with threads, which need no `__main__` guard and suit a notebook."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_abandoned: ContextVar[threading.Event | None] = ContextVar("treadle_abandoned", default=None)


def in_order(
    work: Callable[[T], R], items: Iterable[T], workers: int | None = None
) -> Generator[R, None, None]:
    """`map(work, items)` on `workers` threads, by default one a core, only a few items ahead.

    `items` is read in the caller's thread. If it raises, the results before that come first.
    """
    workers = workers or _cores()
    if workers == 1:
        yield from map(work, items)
        return
    pending: deque[Future[R]] = deque()
    source, failure = iter(items), None
    pool, abandoned = ThreadPoolExecutor(workers, "treadle-ingest"), threading.Event()
    try:
        while True:
            try:
                item = next(source)
            except StopIteration:
                break
            except Exception as error:  # noqa: BLE001 - raised after the results before it
                failure = error
                break
            context = copy_context()
            context.run(_abandoned.set, abandoned)
            pending.append(pool.submit(context.run, work, item))
            while pending and (len(pending) > workers or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        abandoned.set()
        pool.shutdown(cancel_futures=True)
    if failure:
        raise failure


def stop_if_abandoned() -> None:
    """Long work calls this now and then, so that Ctrl-C need not wait for its end."""
    if (abandoned := _abandoned.get()) and abandoned.is_set():
        raise CancelledError


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
