"""`@step` and `@catch_error`. Importing them loads neither pydantic nor asyncio."""

import inspect
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from treadle.support.errors import WorkflowValidationError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from treadle.workflow.definition.events import Event
    from treadle.workflow.definition.resources import Need
    from treadle.workflow.workflow import Workflow

F = TypeVar("F", bound=Callable[..., Any])
EventTypes = tuple[type["Event"], ...]

GRAPH_CHECKS = ("reachability", "dead_end", "terminal_event")


class RetryPolicy(Protocol):
    def next(self, elapsed_time: float, attempts: int, error: Exception, /) -> float | None:
        """The seconds to wait before the next attempt, or None to give up."""


@dataclass(frozen=True)
class All:
    """Collect every event of a fan-out."""


@dataclass(frozen=True)
class Take:
    """Collect the first `n` events of a fan-out, or all if there are fewer."""

    n: int

    def __post_init__(self) -> None:
        if not is_count(self.n):
            raise ValueError(f"Take(n) requires an integer n >= 1, not {self.n!r}.")


@dataclass(frozen=True)
class Collect:
    """Says when a step that takes a list runs: `Annotated[list[Found], Collect(Take(1))]`."""

    cardinality: All | Take = All()


@dataclass(slots=True)
class Step:
    """What the engine knows of one step."""

    name: str
    num_workers: int
    retry_policy: RetryPolicy | None
    accepts_subclasses: bool
    skipped_checks: frozenset[str]
    inputs: dict[str, EventTypes] = field(default_factory=dict)
    """The types that each event parameter takes. More than one parameter makes a join."""
    collects: All | Take | None = None
    bare: EventTypes = ()
    """The types that it returns singly."""
    fans_out: EventTypes = ()
    """The types that it returns in a list."""
    context: str | None = None
    state: "type[BaseModel] | None" = None
    needs: dict[str, "Need"] = field(default_factory=dict)
    max_recoveries: int = 0
    """Above 0 for an error handler."""
    catches: tuple[str, ...] | None = None

    @property
    def accepted(self) -> EventTypes:
        return tuple(kind for kinds in self.inputs.values() for kind in kinds)

    @property
    def outputs(self) -> EventTypes:
        return tuple(dict.fromkeys(self.bare + self.fans_out))

    def fits(self, event_type: type, wanted: EventTypes) -> bool:
        return issubclass(event_type, wanted) if self.accepts_subclasses else event_type in wanted

    def takes(self, event_type: type) -> bool:
        return self.fits(event_type, self.accepted)


def step_of(function: object) -> Step | None:
    found = getattr(function, "__dict__", {}).get("_treadle_step")
    return found if isinstance(found, Step) else None


@overload
def step(func: F, /) -> F: ...
@overload
def step(
    *,
    workflow: "type[Workflow] | None" = None,
    num_workers: int = 4,
    retry_policy: RetryPolicy | None = None,
    accept_event_subclasses: bool = False,
    skip_graph_checks: Collection[str] | None = None,
) -> Callable[[F], F]: ...
def step(
    func: F | None = None,
    /,
    *,
    workflow: "type[Workflow] | None" = None,
    num_workers: int = 4,
    retry_policy: RetryPolicy | None = None,
    accept_event_subclasses: bool = False,
    skip_graph_checks: Collection[str] | None = None,
) -> F | Callable[[F], F]:
    """Make a method, or a free function of the class `workflow`, a step. A sync one gets a thread.

    Its hints say which events it takes and returns. At most `num_workers` calls of it run at once
    in a run. `retry_policy` comes from `treadle.retry`. `skip_graph_checks` may name
    "reachability" and "dead_end".
    """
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
    *, for_steps: Collection[str] | None = None, max_recoveries: int = 1
) -> Callable[[F], F]: ...
def catch_error(
    func: F | None = None, /, *, for_steps: Collection[str] | None = None, max_recoveries: int = 1
) -> F | Callable[[F], F]:
    """Make a method the step that gets a `StepFailedEvent` once another step's retries are spent.

    It covers the steps named in `for_steps`, or else all that no other handler names. A chain of
    events may pass through it `max_recoveries` times; one failure more ends the run.
    """
    from treadle.workflow.definition.events import StepFailedEvent

    if not is_count(max_recoveries):
        raise WorkflowValidationError("@catch_error's max_recoveries must be an integer >= 1.")
    if isinstance(for_steps, str) or not all(isinstance(name, str) for name in for_steps or ()):
        raise WorkflowValidationError("@catch_error's for_steps must be a list of step names.")

    def decorate(function: F) -> F:
        spec = step_of(step(num_workers=1)(function))
        assert spec is not None
        if spec.accepted != (StepFailedEvent,):
            raise WorkflowValidationError(
                f"Error handler '{spec.name}' must take a StepFailedEvent, and no other event."
            )
        spec.max_recoveries = max_recoveries
        spec.catches = None if for_steps is None else tuple(for_steps)
        return function

    return decorate if func is None else decorate(func)


def known_checks(names: Collection[str] | None) -> frozenset[str]:
    names = [names] if isinstance(names, str) else names
    if unknown := sorted(set(names or ()).difference(GRAPH_CHECKS)):
        raise WorkflowValidationError(
            f"No graph check is called {' or '.join(unknown)}. Use {', '.join(GRAPH_CHECKS)}."
        )
    return frozenset(names or ())


def _is_free(function: Callable[..., Any]) -> bool:
    around = function.__qualname__.rpartition(".")[0].rpartition(".")[2]
    return around in ("", "<locals>") and "self" not in inspect.signature(function).parameters


class UnlessDurable(float):
    """A default time limit, which a run with a journal doesn't have."""


def is_count(value: object) -> bool:
    return type(value) is int and value >= 1
