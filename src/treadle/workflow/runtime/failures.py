"""What follows when a step raises, and what to say when a run has nothing left to do."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any

from treadle.support.errors import ContextSerdeError, WorkflowRuntimeError
from treadle.workflow.core.records import StepCaught, StepRetried
from treadle.workflow.core.work import LiveValue
from treadle.workflow.definition.events import Event, StepFailedEvent, WorkflowFailedEvent
from treadle.workflow.effects.frame import Attempt, Driver


def what_follows(attempt: Attempt, error: Exception) -> StepRetried | StepCaught | LiveValue:
    """The record of a retry or of a call of the step's error handler, or else the run's ending."""
    run, job, now = attempt.run, attempt.job, time.time()
    started = job.started or attempt.started
    facts: dict[str, Any] = {
        "step_name": job.step,
        "attempts": job.retries + 1,
        "elapsed_seconds": now - started,
    }
    policy, handler = run.graph.steps[job.step].retry_policy, run.graph.handler_for(job.step)
    if isinstance(error, ContextSerdeError):  # a retry would repeat a call whose result was refused
        policy = None
    try:
        delay = policy.next(now - started, job.retries + 1, error) if policy else None
        if delay is not None:
            return StepRetried(
                job.id, run.ledger.pack(error, "The error"), started, now, now + delay
            )
        if (
            handler
            and (job.recoveries or {}).get(handler, 0) < run.graph.steps[handler].max_recoveries
        ):
            cause = run.ledger.unpack.strict(job.events[0]) if job.events else Event()
            failed_at = datetime.fromtimestamp(now, UTC)
            failure = StepFailedEvent(
                input_event=cause, exception=error, failed_at=failed_at, **facts
            )
            return StepCaught(job.id, handler, run.ledger.pack(failure, "The failed step's input"))
    except Exception as other:  # noqa: BLE001 - a broken policy fails the run, with both errors
        other.__context__, error = error, other
    return run.ledger.pack(WorkflowFailedEvent(exception=error, **facts), "The error")


def stuck(run: Driver, last_step: str) -> WorkflowFailedEvent:
    lacks = list(_lacks(run))
    detail = " ".join(f"Step '{step}' still lacks {what}." for step, what in lacks) or (
        f"No step returned a {run.graph.stop.__name__}"
        + (f"; the last to finish was '{last_step}'." if last_step else ".")
    )
    error = WorkflowRuntimeError(
        f"The run can't go on: no step is running or waiting, and no event is pending. {detail} "
        "Make sure that every path sends the events that later steps need."
    )
    step = lacks[0][0] if lacks else last_step
    return WorkflowFailedEvent(step_name=step, exception=error, attempts=0, elapsed_seconds=0.0)


def _lacks(run: Driver) -> Iterator[tuple[str, str]]:
    for step, ports in run.ledger.state.joins.get(0, {}).items():
        if any(ports):
            inputs = zip(run.graph.steps[step].inputs.items(), ports, strict=True)
            empty = (
                f"{kinds[0].__name__} for {name!r}" for (name, kinds), got in inputs if not got
            )
            yield step, ", ".join(empty)
    for step, buffers in run.ledger.state.buffers.items():
        for buffer, held in buffers.items():
            have = Counter({name: len(events) for name, events in held.items()})
            wanted = Counter(kind.__qualname__ for kind in run.expected.get((step, buffer), ()))
            if have.total():
                what = _counted((wanted - have).items()) or "events"
                yield step, f"{what} (it has collected {_counted((+have).items())})"


def _counted(counts: Iterable[tuple[str, int]]) -> str:
    return ", ".join(f"{count} {name.rpartition('.')[2]}" for name, count in counts)
