"""What a run's end means beyond the run: to its caller, its trace and its stored children."""

from contextlib import suppress

from treadle.journal.protocol import FINAL, Journal, RunEndedError
from treadle.support import tracing
from treadle.support.errors import (
    RunOwnedError,
    WorkflowCancelledByUser,
    WorkflowRuntimeError,
    WorkflowTimeoutError,
)
from treadle.workflow.core.ledger import end_undriven
from treadle.workflow.definition.events import (
    StopEvent,
    WorkflowCancelledEvent,
    WorkflowFailedEvent,
    WorkflowTimedOutEvent,
)
from treadle.workflow.effects.mail import letter


def error_of(ending: StopEvent) -> Exception | None:
    """What awaiting a run that ended with this event raises."""
    if isinstance(ending, WorkflowFailedEvent):
        return ending.exception
    if isinstance(ending, WorkflowCancelledEvent):
        return WorkflowCancelledByUser("The run was cancelled.")
    if isinstance(ending, WorkflowTimedOutEvent):
        return WorkflowTimeoutError(
            f"The run timed out after {ending.timeout} seconds of work. Steps still running: "
            f"{', '.join(ending.active_steps) or 'none'}. For more time, pass a larger timeout, or "
            "None, to the workflow."
        )
    return None


def end_span(span: tracing.Span, ending: StopEvent | None, error: BaseException | None) -> None:
    if ending is None:
        was_interrupted = type(error) is WorkflowRuntimeError
        span.end("suspended", None if was_interrupted else error)
    elif isinstance(ending, WorkflowCancelledEvent):
        span.end("cancelled")
    elif error is not None:
        span.end("failed", error)
    else:
        span.result = ending
        span.end("completed")


def cancel_stored_children(journal: Journal, run_id: str) -> None:
    """Those that were suspended, or that a replay has not come to yet."""
    for child in journal.list(parent=run_id):
        if child.status not in FINAL:
            cancel_stored_children(journal, child.run_id)
            try:
                end_undriven(journal, child.run_id, sync=False)  # the parent's end is synced
            except RunOwnedError:
                with suppress(RunEndedError):
                    journal.deliver(child.run_id, letter(None))
