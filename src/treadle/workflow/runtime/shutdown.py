"""Noticing that a loop shuts down: it cancels its tasks, but a waiting run may have none."""

import asyncio
from contextvars import Context

from treadle.workflow.runtime.handle import RunHandle

_watches: dict[asyncio.AbstractEventLoop, "ShutdownWatch"] = {}


class ShutdownWatch:
    """One idle task for all of a loop's runs, which are suspended if it is cancelled."""

    __slots__ = ("_runs", "task")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._runs: dict[RunHandle, None] = {}
        self.task = loop.create_task(asyncio.Event().wait(), context=Context())
        self.task.add_done_callback(self._suspend_all, context=Context())

    @classmethod
    def of(cls, run: RunHandle) -> "ShutdownWatch":
        watch = _watches.get(run.loop)
        if watch is None or watch.task.cancelling():
            watch = _watches[run.loop] = cls(run.loop)
        watch._runs[run] = None
        return watch

    @staticmethod
    def runs_on(loop: asyncio.AbstractEventLoop) -> list[RunHandle]:
        return list(watch._runs) if (watch := _watches.get(loop)) else []

    def let_go(self, run: RunHandle) -> None:
        del self._runs[run]
        if not self._runs:
            self.task.cancel()

    def _suspend_all(self, task: asyncio.Task[object]) -> None:
        if _watches.get(task.get_loop()) is self:
            del _watches[task.get_loop()]
        for run in list(self._runs):
            run.suspend()
