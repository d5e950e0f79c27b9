"""What a run's end means beyond the run: to its caller and to its trace."""

from treadle.support import tracing
from treadle.support.errors import (
    WorkflowCancelledByUser,
    WorkflowRuntimeError,
    WorkflowTimeoutError,
)
from treadle.workflow.definition.events import (
    StopEvent,
    WorkflowCancelledEvent,
    WorkflowFailedEvent,
    WorkflowTimedOutEvent,
)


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
