"""A workflow as the engine sees it: the steps of its class, and the `Config` of its object.

Users subclass `Workflow` and name its methods, so the engine's own API is these functions.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from treadle.journal.classes import former_names, module_of
from treadle.support.errors import WorkflowValidationError
from treadle.workflow.definition.spec import step_of

if TYPE_CHECKING:
    from collections.abc import Callable, Mapping

    from pydantic import BaseModel

    from treadle.journal.classes import Was
    from treadle.journal.protocol import Journal
    from treadle.workflow.core.work import Log
    from treadle.workflow.definition.graph import Graph
    from treadle.workflow.definition.resources import Resources
    from treadle.workflow.definition.run_limit import RunLimit


@dataclass(frozen=True, slots=True)
class Config:
    """How a workflow object's runs behave. Two are equal if their runs would behave alike."""

    name: str | None
    timeout: float | None
    durable_timeout: float | None
    """The timeout of a run with a journal, which has none unless the user chose one."""
    verbose: bool
    validates: bool
    skipped_checks: frozenset[str]
    overwrites: bool
    max_pending_events: int
    journal: Journal | None = field(compare=False)
    run_limit: RunLimit | None = field(compare=False)
    resources: Resources = field(compare=False)
    schemas: Mapping[str, type[BaseModel]] | None = None
    """The models that validate single keys of a store that has no model as a whole."""
    agent_name: str | None = None
    """Set where the workflow is one agent, which is how a trace then shows its runs."""
    misfit: Callable[[Any, Log | None], str | None] | None = field(default=None, compare=False)
    """Given an event of a stored job and the job's log, says what it needs that the object
    lacks."""


class WorkflowBase:
    """The part of `Workflow` that holds its steps and settings."""

    __is_workflow__ = True
    is_discreet: ClassVar[bool] = False
    """Set this where a server is to show callers only the run's own stream, questions and result,
    and neither its child runs nor what its steps did."""
    _step_functions: ClassVar[dict[str, Callable[..., Any]]] = {}
    _built_graph: ClassVar[Graph | None] = None
    _checked_graph: Graph | None = None
    _treadle_config: Config | None = None

    def __init_subclass__(cls, *, was: Was = (), **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if was:
            from treadle.journal.classes import note_rename

            note_rename(cls, was)
        cls._step_functions, cls._built_graph = {}, None

    @classmethod
    def add_step(cls, func: Callable[..., Any]) -> None:
        """Add a free function that `@step` has marked, as `@step(workflow=...)` does."""
        if step_of(func) is None:
            raise WorkflowValidationError(f"{func.__name__} is not a step. Decorate it with @step.")
        if func.__name__ in _steps(cls)[0] or func.__name__ in cls._step_functions:
            raise WorkflowValidationError(
                f"{cls.__name__} already has a step called {func.__name__!r}. Rename one of them."
            )
        cls._step_functions[func.__name__] = func
        stale: list[type[WorkflowBase]] = [cls]
        for kind in stale:
            kind._built_graph = None
            stale += kind.__subclasses__()

    @property
    def workflow_name(self) -> str:
        """The name that the journal lists its runs under; by default `module.qualname`."""
        return config_of(self).name or f"{module_of(type(self))}.{type(self).__qualname__}"


def _steps(cls: type) -> tuple[dict[str, Callable[..., Any]], dict[str, Callable[..., Any]]]:
    """A class's steps, inherited ones too: its methods, and its free functions."""
    members: dict[str, Any] = {}
    functions: dict[str, Callable[..., Any]] = {}
    for base in reversed(cls.__mro__):
        members |= vars(base)
        functions |= vars(base).get("_step_functions", {})
    methods = {name: member for name, member in members.items() if step_of(member)}
    return methods, {name: fn for name, fn in functions.items() if name not in methods}


def graph_of(workflow: WorkflowBase | type[WorkflowBase]) -> Graph:
    if workflow._built_graph is not None:
        return workflow._built_graph
    from treadle.workflow.definition.graph import Graph

    cls = workflow if isinstance(workflow, type) else type(workflow)
    graph = cls._built_graph = Graph(cls.__name__, *_steps(cls))
    return graph


def config_of(workflow: WorkflowBase) -> Config:
    if workflow._treadle_config is None:
        raise WorkflowValidationError(
            f"{type(workflow).__name__}.__init__ must call super().__init__()."
        )
    return workflow._treadle_config


def configure(workflow: WorkflowBase, config: Config | None = None, **changes: Any) -> None:
    """Give a workflow its config, or change it. A run keeps the one that it began with."""
    workflow._treadle_config = config or replace(config_of(workflow), **changes)


def prepare(workflow: WorkflowBase) -> None:
    """Check a workflow before a run, unless it has passed with these steps or asks not to be."""
    config, graph = config_of(workflow), graph_of(workflow)
    if config.validates and workflow._checked_graph is not graph:
        from treadle.workflow.definition import checks

        checks.check_graph(graph, config.skipped_checks)
        checks.check_configs(graph)
        workflow._checked_graph = graph


def goes_by(workflow: WorkflowBase, stored: str) -> bool:
    """Whether a name in a journal is this workflow's. Its module doesn't count: a class may have
    moved, and a script is `__main__` when it runs, but not when it is imported."""
    kind = type(workflow)
    names = (config_of(workflow).name or kind.__name__, *former_names(kind))
    return stored in names or stored.rpartition(".")[2] in names


def are_alike(one: WorkflowBase, other: WorkflowBase) -> bool:
    """Whether two workflows are of one class and have the same settings, as `Child()` makes."""
    ours, theirs = ({**vars(each), "_checked_graph": None} for each in (one, other))
    return (
        type(one) is type(other)
        and ours.keys() == theirs.keys()
        and all(_is_same(value, theirs[name]) for name, value in ours.items())
    )


def _is_same(one: object, other: object) -> bool:
    is_plain = type(one) is type(other) and isinstance(one, str | int | float | frozenset | Config)
    return one is other or (is_plain and one == other)
