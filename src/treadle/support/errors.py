"""Every error that treadle raises on purpose. A message says what happened, where, and the fix."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class TreadleError(Exception):
    """The base of treadle's errors. The command line prints one without a traceback."""


class InputError(TreadleError, ValueError):
    """An argument, a file or a setting can't be used as given."""


class MissingExtraError(TreadleError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, extra: str) -> None:
        super().__init__(extra)

    def __str__(self) -> str:
        extra = self.args[0]  # the message is not the argument, which a copy passes in again
        return (
            f"This needs treadle's '{extra}' extra. In treadle's folder, run "
            f'`pip install ".[{extra}]"` or `uv sync --extra {extra}`.'
        )


class InstallError(TreadleError):
    """A package could not be installed. The message ends with the installer's own reason."""


class WorkflowError(TreadleError):
    """The base of the engine's errors. None of them ever becomes a tool's result."""


class WorkflowValidationError(WorkflowError):
    """A step's signature or the graph of steps is wrong."""


class WorkflowConfigurationError(WorkflowError):
    """A workflow lacks steps, or has not exactly one start and one stop event type."""


class WorkflowRuntimeError(WorkflowError):
    """A run can't go on: a step broke a rule of the engine, or a limit was passed."""


class WorkflowTimeoutError(WorkflowError):
    """A run took longer than its workflow's `timeout`."""


class WorkflowCancelledByUser(WorkflowError):
    """A run was cancelled."""


class ContextStateError(WorkflowError):
    """A context was used in a way that its present state doesn't allow."""


class ContextSerdeError(WorkflowError, ValueError):
    """A value can't be stored, or stored data can't be read back."""


class StateConflict(WorkflowError):
    """A write would have erased a change that another step made after this step's read."""


class ReplayError(WorkflowError):
    """A resumed run does not match its journal. Nothing was called, and it stays resumable."""


class JournalError(WorkflowError):
    """A journal can't be opened or written, or does not hold the run that was asked for."""


class RunOwnedError(JournalError):
    """Another live process, or another handler in this one, is driving the run."""


class RemoteError(TreadleError):
    """A run on a server failed, or the server is away, or refused with the HTTP `status`."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class ModelError(TreadleError):
    """The base of the errors that a model or its provider causes."""


class ModelAuthError(ModelError):
    """The provider has no key, or refused the one given."""


class RateLimitError(ModelError):
    """The provider still limits the rate of requests after the retries."""


class ContextOverflowError(ModelError):
    """The request is larger than the model's window."""


class RefusalError(ModelError):
    """The model or its provider declined to answer."""


class ReplyCutOffError(ModelError):
    """The reply ended before it was whole."""


class StructuredOutputError(ModelError, ValueError):
    """The model gave no valid object, though it was asked again. `raw` is its last reply."""

    def __init__(self, message: str, raw: str = "") -> None:
        super().__init__(message)
        self.raw = raw


class ModelUnavailableError(ModelError):
    """The model can't be downloaded, loaded or reached."""


def did_you_mean(name: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence to add to a message, with the known name nearest to `name`; empty if none is."""
    from difflib import get_close_matches

    nearest = get_close_matches(name, list(known), n=1, cutoff=likeness)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def faults_of(error: "ValidationError") -> str:
    """The first of pydantic's complaints, on one line, without the values, which may be secret."""
    return "; ".join(
        f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}".removeprefix(": ")
        for fault in error.errors()[:10]
    )
