"""Running many awaitables, a few at a time, with their results in the order given."""

import asyncio
import inspect
import sys
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from operator import length_hint
from typing import Any, Literal, TypeVar, overload

from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError

T = TypeVar("T")


@overload
async def run_jobs(
    jobs: Iterable[Awaitable[T]],
    show_progress: bool = False,
    workers: int = 4,
    desc: str | None = None,
    *,
    return_exceptions: Literal[False] = False,
) -> list[T]: ...


@overload
async def run_jobs(
    jobs: Iterable[Awaitable[T]],
    show_progress: bool = False,
    workers: int = 4,
    desc: str | None = None,
    *,
    return_exceptions: bool,
) -> list[T | BaseException]: ...


async def run_jobs(
    jobs: Iterable[Awaitable[T]],
    show_progress: bool = False,
    workers: int = 4,
    desc: str | None = None,
    *,
    return_exceptions: bool = False,
) -> list[Any]:
    """Await the jobs, `workers` at a time. One is taken from a generator only when it can start.

    If a job fails, the others are cancelled and awaited, and its error is raised. With
    `return_exceptions`, they all run, and the error takes the place of the result.
    """
    with _progress(show_progress, jobs, desc) as advance:
        return await _gather(jobs, ("workers", workers), advance, keep_errors=return_exceptions)


async def batch_gather(
    tasks: Iterable[Awaitable[T]], batch_size: int = 10, verbose: bool = False
) -> list[T]:
    """Await the tasks, one whole batch after another. `verbose` shows a progress bar."""
    with _progress(verbose, tasks, None) as advance:
        return await _gather(tasks, ("batch_size", batch_size), advance, in_batches=True)


def run_async_tasks(
    tasks: Iterable[Awaitable[T]],
    show_progress: bool = False,
    progress_bar_desc: str = "Running async tasks",
) -> list[T]:
    """Run all the tasks at once, and block for their results."""
    return asyncio_run(run_jobs(tasks, show_progress, sys.maxsize, progress_bar_desc))


async def _gather(
    jobs: Iterable[Awaitable[T]],
    named_limit: tuple[str, int],
    advance: Callable[[], object],
    *,
    in_batches: bool = False,
    keep_errors: bool = False,
) -> list[T]:
    name, limit = named_limit
    results: list[Any] = []
    running: dict[int, asyncio.Future[T]] = {}
    ended: asyncio.Queue[int] = asyncio.Queue()
    waiting = iter(jobs)

    def end(place: int, _: object) -> None:
        ended.put_nowait(place)

    try:
        if not isinstance(limit, int) or limit < 1:
            raise InputError(f"{name} must be a whole number of at least 1, not {limit!r}.")
        while True:
            for job in islice(waiting, 0 if in_batches and running else limit - len(running)):
                running[len(results)] = task = _start(job)
                task.add_done_callback(partial(end, len(results)))
                results.append(None)
            if not running:
                return results
            place = await ended.get()
            task = running.pop(place)
            results[place] = _outcome(task) if keep_errors else task.result()
            advance()
    finally:
        # What a generator has yet to make doesn't exist, and may have no end.
        await _stop([*running.values(), *(waiting if isinstance(jobs, Collection) else ())])


def _start(job: Awaitable[T]) -> "asyncio.Future[T]":
    if not inspect.isawaitable(job):
        raise InputError(
            f"A job must be awaitable, and this is a {type(job).__name__}. "
            "Call the async function, without await: [fetch(url) for url in urls]."
        )
    return asyncio.ensure_future(job)


def _outcome(task: "asyncio.Future[T]") -> T | BaseException:
    if task.cancelled():
        return asyncio.CancelledError()
    error = task.exception()
    return task.result() if error is None else error


async def _stop(jobs: list[Awaitable[Any]]) -> None:
    for job in jobs:
        if inspect.iscoroutine(job):
            job.close()
    tasks = [job for job in jobs if asyncio.isfuture(job)]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@contextmanager
def _progress(
    shown: bool, jobs: Iterable[object], desc: str | None
) -> Iterator[Callable[[], object]]:
    if not shown:
        yield lambda: None
        return
    from treadle.support.progress import Bar

    with Bar(total=length_hint(jobs) or None, desc=desc) as bar:
        yield bar.update
