"""What a server or a worker does beside driving runs.

It starts scheduled runs, checks the waiting ones against its code, erases old ones, and keeps the
search up to date. Any number of processes may do each at once.
"""

import asyncio
import json
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from math import inf

from treadle.journal.protocol import Journal, RunInfo, ScheduleInfo
from treadle.runs import checking, control, schedules, search
from treadle.runs.serving import hosting
from treadle.support.concurrency import in_thread
from treadle.support.errors import JournalError, TreadleError
from treadle.workflow.definition.base import WorkflowBase, graph_of
from treadle.workflow.runtime.start import start_event_of

_TICK_SECONDS, _SEARCH_SECONDS, _LONGEST_BETWEEN_PRUNES = 0.5, 5.0, 3600.0
_CHECK_FIRST_SECONDS = 2.0
"""How long a start waits for the check, which then goes on beside the work."""

_log = logging.getLogger("treadle")


class Upkeep:
    """`retention` is the seconds for which an ended run is kept. `checks` is False where this
    process's code is not what drives the runs."""

    def __init__(
        self,
        journal: Journal,
        workflows: Mapping[str, WorkflowBase],
        *,
        checks: bool,
        retention: float | None = None,
    ) -> None:
        self._journal, self._workflows, self._names = journal, workflows, list(workflows)
        self._checks, self._retention, self._pruned = checks, retention, -inf
        self._tasks: list[asyncio.Task[None]] = []
        self._checking: asyncio.Task[bool] | None = None
        self._is_stopping = asyncio.Event()

    async def start(self) -> None:
        self._tasks = [
            asyncio.create_task(self._repeat(self._start_scheduled, _TICK_SECONDS)),
            asyncio.create_task(self._repeat(self._prune, _TICK_SECONDS)),
            asyncio.create_task(self._repeat(self._index, _SEARCH_SECONDS)),
        ]
        if self._checks:
            self._checking = asyncio.create_task(self._logged(self._check()))
            await asyncio.wait([self._checking], timeout=_CHECK_FIRST_SECONDS)

    async def stop(self) -> None:
        """What a thread is doing is finished, so that none touches the journal afterwards."""
        self._is_stopping.set()
        if self._checking:
            self._checking.cancel()
        await asyncio.wait([*self._tasks, *filter(None, [self._checking])], timeout=5)

    async def _repeat(self, chore: Callable[[], bool], seconds: float) -> None:
        """A chore gives True while there is more to do."""
        stopping = asyncio.create_task(self._is_stopping.wait())
        while not self._is_stopping.is_set():
            has_more = await self._logged(in_thread(chore))
            await asyncio.wait([stopping], timeout=0.02 if has_more else seconds)

    async def _logged(self, work: Awaitable[bool]) -> bool:
        try:
            return await work
        except JournalError as error:  # the dispatcher says so, once
            _log.debug("%s", error)
        except Exception:  # noqa: BLE001 - a fault in one round must not end all the later ones
            _log.exception("The journal's upkeep failed.")
        return False

    async def _check(self) -> bool:
        """A run that is due or driven shows its problem by itself."""

        def note(run: RunInfo, problem: str | None) -> None:
            if problem != run.problem:
                self._journal.note_problem(run, problem)

        runs, now = await in_thread(checking.unfinished, self._journal, self._names), time.time()
        parked = [run for run in runs if not run.owner and (run.due is None or run.due > now)]
        stuck = (await checking.check(self._journal, self._workflows, parked, note)).stuck
        for problem in [*stuck.values()][:1]:
            _log.warning("%d waiting runs can't go on under this code. %s", len(stuck), problem)
        return False

    def _start_scheduled(self) -> bool:
        has_more = False
        for schedule in self._journal.schedules(time.time()):
            if schedule.served not in self._workflows:
                continue
            try:
                has_more |= schedules.take_next(
                    self._journal, schedule, partial(self._start, schedule)
                )
            except JournalError:
                raise
            except TreadleError as error:  # its input no longer fits the workflow
                if str(error) != schedule.problem:
                    _log.warning("The schedule %r can't start a run. %s", schedule.name, error)
                    self._journal.advance_schedule(
                        schedule, schedule.next, schedule.last_run, str(error)
                    )
        return has_more

    def _start(self, schedule: ScheduleInfo, run_id: str) -> None:
        workflow, data = self._workflows[schedule.served], json.loads(schedule.data)
        event = start_event_of(graph_of(workflow), None, data["input"])
        how = hosting.Terms((f"schedule:{schedule.name}", *data["tags"]), schedule.priority)
        run, first = hosting.new_run(workflow, schedule.served, event, run_id, terms=how)
        self._journal.enqueue(run, first)

    def _prune(self) -> bool:
        keep, now = self._retention, time.time()
        if keep is not None and abs(now - self._pruned) > min(keep / 10, _LONGEST_BETWEEN_PRUNES):
            control.prune(self._journal, now - keep, failed=True, served=self._names)
            self._pruned = now
        return False

    def _index(self) -> bool:
        return search.catch_up(self._journal)
