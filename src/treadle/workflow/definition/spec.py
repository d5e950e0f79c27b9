"""What the engine knows of one step, and the marks that a step's hints may carry."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from treadle.support.errors import WorkflowValidationError

if TYPE_CHECKING:
    from pydantic import BaseModel

    from treadle.workflow.definition.events import Event
    from treadle.workflow.definition.resources import Need

EventTypes = tuple[type["Event"], ...]

GRAPH_CHECKS = ("reachability", "dead_end", "terminal_event")


class StepContext:
    """The base of `Context`, by which a step's parameter for it is known."""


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
    was: tuple[str, ...] = ()
    """Its former names."""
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


def known_checks(names: Collection[str] | None) -> frozenset[str]:
    names = [names] if isinstance(names, str) else names
    if unknown := sorted(set(names or ()).difference(GRAPH_CHECKS)):
        raise WorkflowValidationError(
            f"No graph check is called {' or '.join(unknown)}. Use {', '.join(GRAPH_CHECKS)}."
        )
    return frozenset(names or ())


class UnlessDurable(float):
    """A default time limit, which a run with a journal doesn't have."""


def is_count(value: object) -> bool:
    return type(value) is int and value >= 1
