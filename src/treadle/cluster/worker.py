"""A worker: it drives the runs that Temporal hands it.

Steps run on the caller's loop. Temporal's side has a loop of its own in another thread, so that
heartbeats go on while a step blocks.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from datetime import timedelta
from functools import partial

from temporalio import activity
from temporalio.worker import PollerBehaviorSimpleMaximum
from temporalio.worker import Worker as Poller

from treadle.cluster import children, orphans, temporal_workflow
from treadle.cluster.dispatcher import TemporalDispatcher
from treadle.cluster.temporal_workflow import Rest
from treadle.journal.protocol import Journal, RunInfo, UnknownRunError
from treadle.runs.serving import hosting
from treadle.runs.serving.upkeep import Upkeep
from treadle.support.concurrency import in_thread, on_loop
from treadle.support.errors import JournalError
from treadle.workflow.runtime import start, stored
from treadle.workflow.workflow import Workflow

_BEAT = timedelta(seconds=1)
_SLOT_SECONDS = 5.0
"""How long a run waits for a slot here before it is offered to the other workers again."""
_LINGER_SECONDS = 0.05
"""How long a waiting parent stays in memory, for each child that it has. A wake replays all its
children, so one that parked at once would take quadratic time."""

_log = logging.getLogger("treadle")


class Worker:
    """Drives at most `limit` runs of these workflows at once, on the loop that makes it."""

    def __init__(
        self,
        journal: Journal,
        workflows: Mapping[str, Workflow],
        address: str,
        limit: int,
        *,
        checks: bool = True,
    ) -> None:
        self._upkeep, self._refusals = Upkeep(journal, workflows, checks=checks), hosting.Refusals()
        self._dispatcher = TemporalDispatcher(journal, workflows, address)
        self._journal, self._workflows, self._limit = journal, workflows, limit
        self._steps = asyncio.get_running_loop()
        self._busy: set[object] = set()
        self._freed = asyncio.Event()
        self._stopping = asyncio.Event()
        self._stopped: Future[None] = Future()
        """The same for Temporal's thread, which must hear it even while a step blocks."""

    def stop(self) -> None:
        """Take no more runs, and start no more steps. Any thread or signal handler may call it."""
        self._steps.call_soon_threadsafe(self._stopping.set)
        with suppress(InvalidStateError):
            self._stopped.set_result(None)

    async def run(self, grace: float, on_ready: Callable[[], None]) -> None:
        """Work until `stop`, and then for up to `grace` seconds while steps finish."""
        await self._upkeep.start()
        try:
            await in_thread(asyncio.run, self._poll(grace, on_ready))
        finally:
            await self._upkeep.stop()

    async def _poll(self, grace: float, on_ready: Callable[[], None]) -> None:
        self._hurry = partial(on_loop, asyncio.get_running_loop(), self._dispatcher.hurry)
        await self._dispatcher.start()
        await in_thread(hosting.retry_stuck, self._journal, list(self._workflows))
        pollers = [self._poller(name, grace) for name in self._workflows]
        tasks = [asyncio.create_task(poller.run()) for poller in pollers]
        on_ready()
        await asyncio.wait(
            [*tasks, asyncio.wrap_future(self._stopped)], return_when="FIRST_COMPLETED"
        )
        self.stop()
        ends = [asyncio.create_task(poller.shutdown()) for poller in pollers]
        await asyncio.wait(ends, timeout=grace + temporal_workflow.SILENCE.total_seconds())
        await self._dispatcher.stop(0)
        for task in tasks:
            if task.done():
                task.result()

    def _poller(self, name: str, grace: float) -> Poller:
        @activity.defn(name=temporal_workflow.DRIVE)
        async def drive(run_id: str) -> Rest:
            work = asyncio.run_coroutine_threadsafe(
                self._drive_in_a_slot(name, run_id), self._steps
            )
            driving = asyncio.wrap_future(work)
            try:
                while not (await asyncio.wait([driving], timeout=_BEAT.total_seconds()))[0]:
                    activity.heartbeat()
            except asyncio.CancelledError:  # the grace is over, or Temporal has moved the run
                _log.warning("Run %r was cut off here, and goes on elsewhere.", run_id)
                driving.cancel()
                return Rest(0)
            return driving.result()

        return Poller(
            self._dispatcher.client,
            task_queue=self._dispatcher.queue(name),
            workflows=[temporal_workflow.RunWorkflow],
            activities=[drive],
            max_concurrent_activities=self._limit,
            max_cached_workflows=0,  # else Temporal first waits for the worker that had it last
            disable_eager_activity_execution=True,  # it would jump the queue
            # Each poll that a frozen worker left open swallows a task, at the cost of a timeout.
            workflow_task_poller_behavior=PollerBehaviorSimpleMaximum(4),
            activity_task_poller_behavior=PollerBehaviorSimpleMaximum(2),
            max_heartbeat_throttle_interval=_BEAT,
            graceful_shutdown_timeout=timedelta(seconds=grace),
        )

    async def _drive_in_a_slot(self, name: str, run_id: str) -> Rest:
        """Each name has its own queue, so together they can bring more runs than the limit."""
        try:
            async with asyncio.timeout(_SLOT_SECONDS):
                while len(self._busy) >= self._limit:
                    self._freed.clear()
                    await self._freed.wait()
        except TimeoutError:
            return Rest(0)
        on_idle = partial(self._note_idle, object())
        on_idle(False)
        try:
            return Rest(0) if self._stopping.is_set() else await self._drive(name, run_id, on_idle)
        except UnknownRunError:
            return Rest(is_over=True)
        except JournalError:  # the dispatcher has said so
            return Rest(1)
        except Exception:  # noqa: BLE001 - it may quote a run's data, which is not for Temporal
            _log.exception("Run %r could not be driven.", run_id)
            return Rest(30)
        finally:
            on_idle(True)

    def _note_idle(self, slot: object, is_idle: bool) -> None:
        """A run that waits but can't park gives up its slot, which its children may need."""
        if is_idle:
            self._busy.discard(slot)
            self._freed.set()
        else:
            self._busy.add(slot)

    async def _drive(self, name: str, run_id: str, on_idle: Callable[[bool], None]) -> Rest:
        start.placing.set(children.Placer(self._journal, self._workflows, self._hurry))
        journal, workflow = self._journal, self._workflows[name]
        run = await in_thread(journal.info, run_id)  # raises if it was erased
        if run.parent and await in_thread(orphans.hold, journal, run):
            return Rest(orphans.HOLD_SECONDS)
        below = len(await in_thread(journal.list, parent=run_id))
        if below and run.status == "running":  # it did not park, so it may have been reopened
            await in_thread(orphans.release, journal, run_id)
            self._hurry()
        stop = asyncio.Event()
        watching = asyncio.create_task(self._until_unwanted(run))
        watching.add_done_callback(lambda _: stop.set())
        try:
            outcome = await hosting.drive(
                journal,
                workflow,
                run_id,
                stop=stop,
                take_over=True,
                linger=below * _LINGER_SECONDS,
                on_idle=on_idle,
                refusals=self._refusals,
            )
        finally:
            watching.cancel()
        if outcome.kind in ("ended", "parked"):
            await asyncio.wrap_future(journal.sync())  # before Temporal lets the run go
            await in_thread(stored.tell_parent, journal, run_id)
            self._hurry()
        if outcome.kind == "stopped":
            return Rest(0)
        seconds = None if outcome.until is None else max(outcome.until - time.time(), 0)
        return Rest(seconds, is_over=outcome.kind == "ended")

    async def _until_unwanted(self, run: RunInfo) -> None:
        """Until this worker stops, or a run above this one fails."""
        pause = _BEAT.total_seconds() if run.parent else None
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(pause):
                    await self._stopping.wait()
                return
            with suppress(JournalError):
                if await in_thread(orphans.failed_above, self._journal, run):
                    return
