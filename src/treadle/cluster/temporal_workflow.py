"""The Temporal workflow of one run: drive it until it ends or parks, rest, and drive it again.

Temporal replays this code from its histories, so a change of what it does needs a new `NAME`.
"""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

from temporalio import workflow
from temporalio.common import Priority, RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

NAME, DRIVE, WAKE = "treadle-run-1", "drive", "wake"

SILENCE = timedelta(seconds=4)
"""A worker that says nothing for this long is taken to be dead."""

_DRIVES = 10  # before the history starts afresh; each of Temporal's tasks replays all of it
_LONGEST_REST = 24 * 3600.0


@dataclass(frozen=True)
class Rest:
    """How a drive ended. A wake that came since the drive began cuts any rest short."""

    seconds: float | None = None
    """Until the next drive; None if only a wake can bring one."""
    is_over: bool = False


@workflow.defn(name=NAME, sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._wakes = 0

    @workflow.signal(name=WAKE)
    def wake(self) -> None:
        self._wakes += 1

    @workflow.run
    async def run(self, run_id: str, has_begun: bool = False) -> None:
        for drive in range(_DRIVES):
            wakes = self._wakes  # read first, so that an answer sent as the run parks is not lost
            rest = await _drive(run_id, has_begun or drive > 0)
            seconds = _LONGEST_REST if rest.seconds is None else rest.seconds
            if seconds > 0 and not rest.is_over:
                await self._rest(wakes, seconds)
            if rest.seconds is None and self._wakes == wakes:
                return  # a wake starts this anew, so a run cancelled as it rests leaves nothing
        workflow.continue_as_new(args=[run_id, True])

    async def _rest(self, wakes: int, seconds: float) -> None:
        with suppress(TimeoutError):
            await workflow.wait_condition(lambda: self._wakes != wakes, timeout=seconds)


async def _drive(run_id: str, has_begun: bool) -> Rest:
    """Temporal's own retry would put a dead worker's run behind all that have yet to begin."""
    try:
        rest: Rest = await workflow.execute_activity(
            DRIVE,
            run_id,
            result_type=Rest,
            heartbeat_timeout=SILENCE,
            start_to_close_timeout=timedelta(days=365),
            retry_policy=RetryPolicy(maximum_attempts=1),
            priority=Priority(priority_key=1 if has_begun else 3),
        )
    except ActivityError as error:
        if isinstance(error.cause, CancelledError):
            raise
        return Rest(0)
    return rest
