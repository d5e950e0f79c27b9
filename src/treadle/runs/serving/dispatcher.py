"""Driving a journal's due runs in this process, a bounded number at a time."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice

from treadle.journal.protocol import Journal, RunInfo
from treadle.runs.serving import hosting
from treadle.support.concurrency import in_thread
from treadle.support.errors import JournalError
from treadle.workflow.definition.base import config_of
from treadle.workflow.workflow import Workflow

KEPT_WAITING = 1000
"""How many waiting runs stay in memory, where they behave as in a script."""
_POLL_SECONDS = 0.2
"""How soon a deadline, or mail from another process, is noticed."""

_log = logging.getLogger("treadle")


class LocalDispatcher:
    """At most `limit` runs work at once. One that waits takes no place, even while in memory."""

    def __init__(
        self, journal: Journal, workflows: Mapping[str, Workflow], *, limit: int = 100
    ) -> None:
        self._journal, self._workflows, self._limit = journal, workflows, limit
        self._driven: dict[str, asyncio.Task[None]] = {}
        self._idle: dict[str, None] = {}
        """The runs that wait in memory, the longest waiting first."""
        self._held_back: dict[str, float] = {}
        """Runs whose postponement a failing journal could not note. Each keeps its place."""
        self._stack, self._refusals = ExitStack(), hosting.Refusals()
        self._looking: asyncio.Task[None] | None = None
        self._stop, self._changed = asyncio.Event(), asyncio.Event()
        self.problem: str | None = None
        """Why the journal can't be read, while it can't."""

    async def start(self) -> None:
        self._stop, self._changed = asyncio.Event(), asyncio.Event()
        await in_thread(self._open)
        self._looking = asyncio.create_task(self._look())

    def _open(self) -> None:
        self._stack.enter_context(self._journal.hold())
        hosting.retry_stuck(self._journal, list(self._workflows))

    async def wake(self, run_id: str) -> None:
        self._changed.set()

    async def stop(self, grace: float) -> None:
        self._stop.set()
        self._changed.set()
        try:
            if self._looking:
                await self._looking
            if self._driven:
                await asyncio.wait(self._driven.values(), timeout=grace)
        finally:
            for task in self._driven.values():
                task.cancel()
            await asyncio.gather(*self._driven.values(), return_exceptions=True)
            self._driven.clear()  # a task that was cancelled before it began is still there
            self._stack.close()

    async def _look(self) -> None:
        while not self._stop.is_set():
            self._changed.clear()
            try:
                await self._fill()
                self.problem = None
            except JournalError as error:
                if self.problem != str(error):
                    _log.warning("No run can be started for now. %s", error)
                self.problem = str(error)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._changed.wait()

    async def _fill(self) -> None:
        now, room = time.time(), self._limit - len(self._driven) + len(self._idle)
        self._held_back = {run: until for run, until in self._held_back.items() if until > now}
        room -= len(self._held_back)
        names = [name for name, places in self._places().items() if places]
        if room <= 0 or not names:
            return
        passed_over = {*self._driven, *self._held_back}
        wanted = room + len(self._held_back)
        due: list[RunInfo] = await in_thread(self._journal.due, names, now, wanted)
        places = self._places()
        for run in [run for run in due if run.run_id not in passed_over][:room]:
            if not places[run.served or ""]:
                self._changed.set()  # other workflows' runs may be behind this one
            elif not self._stop.is_set():
                places[run.served or ""] -= 1
                self._driven[run.run_id] = asyncio.create_task(self._drive(run))

    def _places(self) -> dict[str, int]:
        """A run that `num_concurrent_runs` holds up stays in the journal, and takes no place."""
        limits = {name: config_of(flow).run_limit for name, flow in self._workflows.items()}
        return {name: limit.free if limit else self._limit for name, limit in limits.items()}

    async def _drive(self, run: RunInfo) -> None:
        run_id, workflow = run.run_id, self._workflows[run.served or ""]
        on_idle = partial(self._note_idle, run_id)

        def is_kept() -> bool:
            """Not if it would hold a place of `num_concurrent_runs` for as long as it waits."""
            oldest = islice(self._idle, max(0, len(self._idle) - KEPT_WAITING))
            return not config_of(workflow).run_limit and KEPT_WAITING > 0 and run_id not in oldest

        try:
            outcome = await hosting.drive(
                self._journal,
                workflow,
                run_id,
                stop=self._stop,
                on_idle=on_idle,
                is_kept=is_kept,
                refusals=self._refusals,
            )
            if outcome.kind == "postponed" and not outcome.is_noted:
                self._held_back[run_id] = time.time() + hosting.JOURNAL_RETRY
        finally:
            del self._driven[run_id]
            self._note_idle(run_id, False)

    def _note_idle(self, run_id: str, is_idle: bool) -> None:
        if is_idle:
            self._idle[run_id] = None
        else:
            self._idle.pop(run_id, None)
        self._changed.set()
