"""Changing a stored run that this process doesn't drive, without the run's code."""

from collections.abc import Collection
from contextlib import suppress

from treadle.journal import codec
from treadle.journal.protocol import Journal, RunEndedError, Status
from treadle.support.errors import RunOwnedError
from treadle.workflow.core.commits import commit_of
from treadle.workflow.core.records import Record, RunEnded, RunReopened
from treadle.workflow.definition.events import WorkflowCancelledEvent
from treadle.workflow.effects import mail


def reopen(journal: Journal, run_id: str) -> bool:
    """Let a failed run go on. False if it has not failed."""
    return journal.info(run_id).status == "failed" and _change(
        journal, run_id, ("failed",), RunReopened(True), "running", sync=False
    )


def cancel(journal: Journal, run_id: str, *, sync: bool) -> bool:
    """End a run. If it has an owner, ask that owner to, and give False."""
    record = RunEnded("cancelled", codec.dumps(WorkflowCancelledEvent()), 0)
    try:
        _change(journal, run_id, ("running", "waiting", "failed"), record, "cancelled", sync=sync)
    except RunOwnedError:
        with suppress(RunEndedError):
            journal.deliver(run_id, mail.event_message(None))
        return False
    return True


def tell_parent(journal: Journal, run_id: str) -> None:
    """Say that a child has parked or ended. Its parent may have parked too, and then wakes."""
    if parent := journal.info(run_id).parent:
        with suppress(RunEndedError):
            journal.deliver(parent, mail.child_message(run_id))


def _change(
    journal: Journal,
    run_id: str,
    statuses: Collection[str],
    record: Record,
    status: Status,
    *,
    sync: bool,
) -> bool:
    """Commit one record, if the run has one of these `statuses` once it is claimed."""
    claim, _ = journal.claim(run_id)
    try:
        if journal.info(run_id).status not in statuses:
            return False
        journal.append(claim, commit_of([record]), status)
        if sync or claim.is_behind:
            journal.sync().result()
            if claim.refusal:
                raise claim.refusal
        return True
    finally:
        journal.release(claim)
