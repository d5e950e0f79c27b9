"""Noticing that a loop shuts down: it cancels its tasks, but a waiting run may have none."""

import asyncio
from contextvars import Context
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from treadle.workflow.runtime.run import Run

_keepers: dict[asyncio.AbstractEventLoop, "Keeper"] = {}


class Keeper:
    """One idle task for all of a loop's runs, which are suspended if it is cancelled."""

    __slots__ = ("_runs", "task")

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._runs: dict[Run, None] = {}
        self.task = loop.create_task(asyncio.Event().wait(), context=Context())
        self.task.add_done_callback(self._suspend_all, context=Context())

    @classmethod
    def of(cls, run: "Run") -> "Keeper":
        keeper = _keepers.get(run.loop)
        if keeper is None or keeper.task.cancelling():
            keeper = _keepers[run.loop] = cls(run.loop)
        keeper._runs[run] = None
        return keeper

    @staticmethod
    def runs_on(loop: asyncio.AbstractEventLoop) -> "list[Run]":
        return list(keeper._runs) if (keeper := _keepers.get(loop)) else []

    def let_go(self, run: "Run") -> None:
        del self._runs[run]
        if not self._runs:
            self.task.cancel()

    def _suspend_all(self, task: asyncio.Task[object]) -> None:
        if _keepers.get(task.get_loop()) is self:
            del _keepers[task.get_loop()]
        for run in list(self._runs):
            run.suspend()
