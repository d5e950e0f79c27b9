"""Whether a family of runs only waits, so that it can leave memory and later be replayed.

The journal can't tell: beside its wait, a step may have a timer or a task of its own, which leaving
would cut off. The engine's own waits and timers are known, since it makes them; for all others,
`loop_probe` looks at the loop. In doubt, the family stays.
"""

import time
from collections.abc import Iterator
from contextvars import Context

from treadle.support.errors import RunOwnedError, WorkflowRuntimeError
from treadle.workflow.effects.frame import Attempt, current
from treadle.workflow.effects.time_limit import waits_for_a_person
from treadle.workflow.runtime import loop_probe
from treadle.workflow.runtime.run import Run
from treadle.workflow.runtime.shutdown import ShutdownWatch


def seems_idle(family: list[Run]) -> bool:
    """Every step that has begun has a wait open or a child. This is quick, and not enough."""
    return all(
        run.ledger.is_open
        and (state := run.ledger.state).is_started
        and not (state.due or state.passing or run.ledger.is_held_up)
        and all(attempt.waits or run.children.of(attempt) for attempt in run.attempts.values())
        for run in family
        if run.ledger.claim
    )


def only_waits(family: list[Run]) -> bool:
    """Nothing but an event, a deadline or a retry's time can make any of its steps go on."""
    attempts = [attempt for run in family for attempt in run.attempts.values()]
    if any(attempt.time_limits and not waits_for_a_person(attempt) for attempt in attempts):
        return False
    signals: set[object] = {signal for run in family for _, signal in run.sleepers.values()}
    for member in (family[0], *(child for run in family for child in run.children.live)):
        signals.update(member.awaiters, member.stream.readers)
    ledgers = {run.ledger for run in family}

    def is_a_steps(variables: Context) -> bool:
        frame = variables.get(current)
        if not (frame and frame.ledger in ledgers):
            return False
        # What a finished step left running can act on the run only if it still holds the `ctx`.
        return bool(frame.attempt or (isinstance(frame, Attempt) and frame.lent and frame.lent()))

    tasks = {attempt.task for attempt in attempts if attempt.task}
    return loop_probe.is_at_rest(family[0].loop, tasks, is_a_steps, signals)


def make_way_for(run: Run) -> None:
    """Set aside this loop's earlier drive of the same stored run, if it is unattended and asking.

    That is what a notebook's cell leaves behind: with the cell run again, nothing could stop it.
    """
    for old in ShutdownWatch.runs_on(run.loop):
        is_same = old.run_id == run.run_id and old.ledger.journal is run.ledger.journal
        if not (is_same and isinstance(old, Run) and old.ledger.is_open) or old.parent or old.host:
            continue
        with old.lock:
            family = old.family()
            is_attended = not all(each.done() for each in (*old.awaiters, *old.stream.readers))
            if is_attended or not (
                old.clock.is_paused and seems_idle(family) and only_waits(family)
            ):
                raise RunOwnedError(
                    f"Run {run.run_id!r} is owned by this process, where it is working, or is "
                    "being awaited or streamed. Use the handler that it was started with."
                )
            old.suspend(
                WorkflowRuntimeError(
                    f"Run {run.run_id!r} was taken up by a later run() or resume(). Use the "
                    "handler which that gave."
                )
            )


def deadlines(family: list[Run]) -> Iterator[float]:
    """The times at which something in the family happens by itself."""
    for run in (run for run in family if run.ledger.claim):
        yield from (
            ask.deadline for ask in run.ledger.state.asks.values() if ask.deadline is not None
        )
        if run.ledger.state.delayed:
            unbegun = (job for job in run.ledger.state.jobs.values() if job.id not in run.attempts)
            yield from (job.retry_at for job in unbegun if job.retry_at is not None)
        if (left := run.clock.left()) is not None:
            yield time.time() + left
