"""Crossing between sync and async code, and between threads."""

import asyncio
import inspect
import os
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from contextvars import copy_context
from functools import cache, partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

from treadle.support.errors import InputError

T = TypeVar("T")

MAX_THREADS = 512
_PATIENCE = 1.0  # seconds that a call waits for a loop to start it, before it tries another


class Thread(threading.Thread):
    """A `threading.Thread` that sees the context variables of its creator."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.run = partial(copy_context().run, self.run)  # type: ignore[method-assign]


class _LoopThread(threading.Thread):
    """A long-lived loop, so that a client bound to it still works on the next sync call.

    All threads share the first, and pass over it only while it is stuck in a blocking call.
    """

    def __init__(self) -> None:
        super().__init__(name="treadle-loop", daemon=True)
        self.loop = asyncio.new_event_loop()
        self.blocked = False
        self.stalled = False

    def run(self) -> None:
        while True:
            with suppress(SystemExit, KeyboardInterrupt):  # the task that raised it holds it too
                self.loop.run_forever()

    def note_stall(self) -> None:
        self.stalled = True
        self.loop.call_soon_threadsafe(setattr, self, "stalled", False)


_threads: list[_LoopThread] = []
_lock = threading.Lock()


def _free_thread() -> _LoopThread:
    with _lock:
        for thread in _threads:
            if not (thread.blocked or thread.stalled):
                return thread
        _threads.append(_LoopThread())
        _threads[-1].start()
        return _threads[-1]


@contextmanager
def blocking() -> Iterator[None]:
    """Keep `asyncio_run` off this thread's loop while the thread waits."""
    caller = threading.current_thread()
    if not isinstance(caller, _LoopThread):
        yield
        return
    caller.blocked = True
    try:
        yield
    finally:
        caller.blocked = False


class _Handover(Generic[T]):
    """An awaitable offered to a loop, which can be taken back until the loop starts it."""

    def __init__(self, work: Awaitable[T], loop: asyncio.AbstractEventLoop) -> None:
        self.ended: Future[asyncio.Task[T]] = Future()
        self._work, self._loop = work, loop
        self._task: asyncio.Task[T] | None = None
        loop.call_soon_threadsafe(self._start)

    def _start(self) -> None:
        if self.ended.set_running_or_notify_cancel():
            work = self._work
            self._task = self._loop.create_task(work if inspect.iscoroutine(work) else _await(work))
            self._task.add_done_callback(self.ended.set_result)

    def cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task and self._task.cancel())


async def _await(work: Awaitable[T]) -> T:
    return await work


def asyncio_run(coro: Awaitable[T]) -> T:
    """Run a coroutine and block for its result, whether or not a loop is running in this thread.

    The coroutine sees the caller's context variables. Ctrl-C cancels it.
    """
    if not inspect.isawaitable(coro):
        raise InputError(
            f"asyncio_run takes a coroutine, not a {type(coro).__name__}. "
            "Call the async function: asyncio_run(main())."
        )
    with blocking():
        while True:
            thread = _free_thread()
            handover = _Handover(coro, thread.loop)
            try:
                # The loop may be stuck until this very thread ends, in `join` or the like.
                if wait([handover.ended], _PATIENCE).done or not handover.ended.cancel():
                    return handover.ended.result().result()
            finally:
                if not handover.ended.done():
                    handover.cancel()
            thread.note_stall()


running_loop = asyncio._get_running_loop
"""The running loop or None, which `get_running_loop` would take a slow exception to say."""


def on_loop(loop: asyncio.AbstractEventLoop, action: Callable[..., object], *args: Any) -> None:
    """Call `action` on `loop`: now if this thread is running it, and never if it has closed."""
    if running_loop() is loop:
        action(*args)
    else:
        with suppress(RuntimeError):
            loop.call_soon_threadsafe(action, *args)


def wake(signal: "asyncio.Future[None]") -> None:
    """Resolve a future from any thread, unless it is already done."""
    on_loop(signal.get_loop(), _resolve, signal)


def _resolve(signal: "asyncio.Future[None]") -> None:
    if not signal.done():
        signal.set_result(None)


_waiting: dict[tuple[Future[None], asyncio.AbstractEventLoop], list[Callable[[], object]]] = {}
_waiting_lock = threading.Lock()


def when_done(
    future: Future[None], loop: asyncio.AbstractEventLoop, action: Callable[[], object]
) -> None:
    """Call `action` on `loop` once `future` is done. The loop is woken once for all such calls."""
    with _waiting_lock:
        actions = _waiting.setdefault((future, loop), [])
        actions.append(action)
        if len(actions) > 1:
            return

    def hand_over(_: object) -> None:
        with _waiting_lock:
            del _waiting[future, loop]
        on_loop(loop, lambda: [loop.call_soon(each) for each in actions])

    future.add_done_callback(hand_over)


_lines: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()


def line_for(key: object) -> asyncio.Lock:
    """The running loop's first-come lock for `key`. Loops share none, as one may block on
    another."""
    return _lines.setdefault((key, asyncio.get_running_loop()), asyncio.Lock())


@cache
def _workers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS, "treadle")  # asyncio's own has too few for num_workers


async def in_thread(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a sync function off the loop, with this task's context variables.

    A coroutine that it returns, as a lambda or a decorator may, is awaited.
    """
    context = copy_context()

    def call() -> Any:
        try:
            return context.run(function, *args, **kwargs)
        except StopIteration as error:  # a future can't carry this one
            raise RuntimeError("A function raised StopIteration.") from error

    result = await asyncio.get_running_loop().run_in_executor(_workers(), call)
    return await result if inspect.isawaitable(result) else result


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_threads.clear)
    os.register_at_fork(after_in_child=_workers.cache_clear)


def iterate(stream: AsyncIterator[T]) -> Iterator[T]:
    """Yield a stream's items as they come. Closing the iterator cancels the stream."""
    items: SimpleQueue[tuple[T] | None] = SimpleQueue()

    async def pump() -> None:  # one task from start to end, as HTTP clients require
        async for item in stream:
            items.put((item,))

    async def start() -> asyncio.Task[None]:
        task = asyncio.create_task(pump())
        task.add_done_callback(lambda _: items.put(None))
        return task

    def take() -> tuple[T] | None:
        if running_loop() is task.get_loop() and items.empty():
            raise InputError(
                "This stream was begun outside asyncio_run, and reading on inside it would block "
                "the stream itself. Read it in one place, or use the method's async form."
            )
        with blocking():
            return items.get()

    task = asyncio_run(start())
    try:
        while taken := take():
            yield taken[0]
        task.result()
    finally:
        task.get_loop().call_soon_threadsafe(task.cancel)
