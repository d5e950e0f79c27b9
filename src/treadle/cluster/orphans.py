"""Spread children halt while a run above them has failed, as a script's children do.

Cancelling them would be final, and the failed run may be resumed. So their next drive is put off,
and the first drive of a reopened run brings it forward again.
"""

import time

from treadle.journal.family import ancestors, descendants
from treadle.journal.protocol import ENDED, Journal, RunInfo

HOLD_SECONDS = 24 * 3600.0


def failed_above(journal: Journal, run: RunInfo) -> str | None:
    """Only a served run counts: no drive would begin when another is reopened."""
    failed = (
        above for above in ancestors(journal, run) if above.served and above.status == "failed"
    )
    return next((above.run_id for above in failed), None)


def hold(journal: Journal, run: RunInfo) -> bool:
    """Put the run off, if it is an orphan."""
    if run.status in ENDED or not (failed := failed_above(journal, run)):
        return False
    why = f"Run {failed!r}, which it works for, has failed. It goes on when that is resumed."
    journal.postpone(run.run_id, time.time() + HOLD_SECONDS, why)
    return failed_above(journal, run) is not None  # a `release` in between has missed it


def release(journal: Journal, run_id: str) -> None:
    """Make the run's held descendants due."""
    for member in descendants(journal, run_id):
        if member.problem:
            journal.postpone(member.run_id, time.time(), seen=member)
