"""`@step` and `@catch_error`. Importing them loads neither pydantic nor asyncio."""

import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, overload

from treadle.support.errors import WorkflowValidationError
from treadle.workflow.definition.base import WorkflowBase
from treadle.workflow.definition.spec import RetryPolicy, Step, is_count, known_checks, step_of

F = TypeVar("F", bound=Callable[..., Any])


@overload
def step(func: F, /) -> F: ...
@overload
def step(
    *,
    workflow: type[WorkflowBase] | None = None,
    num_workers: int = 4,
    retry_policy: RetryPolicy | None = None,
    accept_event_subclasses: bool = False,
    skip_graph_checks: Collection[str] | None = None,
    was: str | Collection[str] = (),
) -> Callable[[F], F]: ...
def step(
    func: F | None = None,
    /,
    *,
    workflow: type[WorkflowBase] | None = None,
    num_workers: int = 4,
    retry_policy: RetryPolicy | None = None,
    accept_event_subclasses: bool = False,
    skip_graph_checks: Collection[str] | None = None,
    was: str | Collection[str] = (),
) -> F | Callable[[F], F]:
    """Make a method, or a free function of the class `workflow`, a step. A sync one gets a thread.

    Its hints say which events it takes and returns. At most `num_workers` calls of it run at once
    in a run. `retry_policy` comes from `treadle.retry`. `skip_graph_checks` may name
    "reachability" and "dead_end". `was` is the name that it had, which stored runs follow.
    """
    from treadle.journal.classes import names_in
    from treadle.workflow.definition.signature import read_signature

    def decorate(function: F) -> F:
        if not is_count(num_workers):
            raise WorkflowValidationError(
                f"Step '{function.__name__}': num_workers is an integer >= 1, not {num_workers!r}."
            )
        if retry_policy is not None and not hasattr(retry_policy, "next"):
            raise WorkflowValidationError("Make a retry_policy with treadle.retry.retry_policy().")
        skipped = known_checks(skip_graph_checks)
        spec = Step(function.__name__, num_workers, retry_policy, accept_event_subclasses, skipped)
        spec.was = names_in(was)
        read_signature(function, spec)
        function.__dict__["_treadle_step"] = spec
        if workflow is not None:
            workflow.add_step(function)
        elif _is_free(function):
            raise WorkflowValidationError(
                f"Step '{spec.name}' is in no class. Name its workflow: @step(workflow=MyFlow)."
            )
        return function

    return decorate if func is None else decorate(func)


@overload
def catch_error(func: F, /) -> F: ...
@overload
def catch_error(
    *,
    for_steps: Collection[str] | None = None,
    max_recoveries: int = 1,
    was: str | Collection[str] = (),
) -> Callable[[F], F]: ...
def catch_error(
    func: F | None = None,
    /,
    *,
    for_steps: Collection[str] | None = None,
    max_recoveries: int = 1,
    was: str | Collection[str] = (),
) -> F | Callable[[F], F]:
    """Make a method the step that gets a `StepFailedEvent` once another step's retries are spent.

    It covers the steps named in `for_steps`, or else all that no other handler names. A chain of
    events may pass through it `max_recoveries` times; one failure more ends the run. `was` is as
    for `step`.
    """
    from treadle.workflow.definition.events import StepFailedEvent

    if not is_count(max_recoveries):
        raise WorkflowValidationError("@catch_error's max_recoveries must be an integer >= 1.")
    if isinstance(for_steps, str) or not all(isinstance(name, str) for name in for_steps or ()):
        raise WorkflowValidationError("@catch_error's for_steps must be a list of step names.")

    def decorate(function: F) -> F:
        spec = step_of(step(num_workers=1, was=was)(function))
        assert spec is not None
        if spec.accepted != (StepFailedEvent,):
            raise WorkflowValidationError(
                f"Error handler '{spec.name}' must take a StepFailedEvent, and no other event."
            )
        spec.max_recoveries = max_recoveries
        spec.catches = None if for_steps is None else tuple(for_steps)
        return function

    return decorate if func is None else decorate(func)


def _is_free(function: Callable[..., Any]) -> bool:
    around = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
    return around in ("", "<locals>") and "self" not in inspect.signature(function).parameters
