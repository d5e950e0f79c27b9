"""Spread children halt while a run above them has failed, as a script's children do.

Cancelling them would be final, and the failed run may be resumed. So their next turn is put off,
and the first turn of a reopened run brings it forward again.
"""

import time

from treadle.journal.protocol import ENDED, Journal, RunInfo
from treadle.runs import history

HOLD_SECONDS = 24 * 3600.0


def failed_above(journal: Journal, run: RunInfo) -> str | None:
    """Only a served run counts: no turn would begin when another is reopened."""
    while run.parent:
        run = journal.info(run.parent)
        if run.served and run.status == "failed":
            return run.run_id
    return None


def hold(journal: Journal, run: RunInfo) -> bool:
    """Put the run off, if it is an orphan."""
    if run.status in ENDED or not (failed := failed_above(journal, run)):
        return False
    why = f"Run {failed!r}, which it works for, has failed. It goes on when that is resumed."
    journal.postpone(run.run_id, time.time() + HOLD_SECONDS, why)
    return failed_above(journal, run) is not None  # a `release` in between has missed it


def release(journal: Journal, run_id: str) -> None:
    """Make the run's held descendants due."""
    for member in history.family(journal, run_id)[1:]:
        if member.problem:
            journal.postpone(member.run_id, time.time(), seen=member)
