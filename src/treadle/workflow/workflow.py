"""`Workflow`: the class whose steps make a graph, and whose objects run it.

The engine, and with it pydantic and asyncio, loads when the first workflow is made.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeVar

from treadle.support.errors import InputError, WorkflowValidationError
from treadle.workflow.definition.step import UnlessDurable, is_count, known_checks, step_of

if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Mapping

    from pydantic import BaseModel
    from typing_extensions import TypeVar as TypeVarWithDefault

    from treadle.journal import JournalSpec
    from treadle.workflow.context import Context
    from treadle.workflow.definition.events import Event, StartEvent, StopEvent
    from treadle.workflow.definition.graph import Graph
    from treadle.workflow.handler import WorkflowHandler

    R = TypeVarWithDefault("R", default=Any, covariant=True)
else:
    R = TypeVar("R", covariant=True)


class Workflow(Generic[R]):
    """Subclass this and mark methods with `@step`. One object can have many runs at once.

    `timeout` is in seconds of work: downtime and waiting for a person don't count, and None means
    no limit, which is the default for a durable or served run. `journal`, the path of a SQLite file
    or a `postgresql://` URL, makes runs durable.
    `num_concurrent_runs` has further runs wait their turn, and a run fails rather than hold over
    `max_pending_events`. `on_conflict="overwrite"` lets the last write win where there would be a
    `StateConflict`. `verbose` prints each step. `disable_validation` skips `validate`, and
    `skip_graph_checks` the checks that it names: "reachability", "dead_end" or "terminal_event".

    Derive from `Workflow[int]` to tell type checkers that awaiting a run gives an `int`.
    """

    _step_functions: ClassVar[dict[str, Callable[..., Any]]] = {}
    _built_graph: ClassVar[Graph | None] = None
    _agent_name: str | None = None
    """Set where the workflow is one agent, which is how a trace then shows its runs."""
    _schemas: Mapping[str, type[BaseModel]] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._step_functions, cls._built_graph = {}, None

    def __init__(
        self,
        timeout: float | None = UnlessDurable(45.0),
        disable_validation: bool = False,
        verbose: bool = False,
        *,
        num_concurrent_runs: int | None = None,
        workflow_name: str | None = None,
        skip_graph_checks: Collection[str] | None = None,
        journal: JournalSpec | None = None,
        on_conflict: Literal["raise", "overwrite"] = "raise",
        max_pending_events: int = 1_000_000,
    ) -> None:
        from treadle.journal import open_journal
        from treadle.workflow.definition.resources import Resources
        from treadle.workflow.definition.run_limit import RunLimit

        if on_conflict not in ("raise", "overwrite"):
            raise InputError(f"on_conflict is 'raise' or 'overwrite', not {on_conflict!r}.")
        if timeout is not None and not (isinstance(timeout, int | float) and timeout >= 0):
            raise InputError(f"timeout is a number of seconds or None, not {timeout!r}.")
        if not isinstance(workflow_name, str | None):
            raise InputError(f"workflow_name is a string, not {workflow_name!r}.")
        counts = {
            "num_concurrent_runs": 1 if num_concurrent_runs is None else num_concurrent_runs,
            "max_pending_events": max_pending_events,
        }
        for name, count in counts.items():
            if not is_count(count):
                raise WorkflowValidationError(f"{name} is an integer of at least 1, not {count!r}.")
        self._timeout, self._verbose = None if timeout == float("inf") else timeout, verbose
        self._disable_validation = disable_validation
        self._skipped_checks = known_checks(skip_graph_checks)
        self._workflow_name = workflow_name
        self._journal = None if journal is None else open_journal(journal)
        self._overwrites = on_conflict == "overwrite"
        self._max_pending_events = max_pending_events
        self._gate = RunLimit(num_concurrent_runs) if num_concurrent_runs else None
        self._resources = Resources()
        self._checked_graph: Graph | None = None
        self._graph()

    @classmethod
    def _steps(cls) -> tuple[dict[str, Callable[..., Any]], dict[str, Callable[..., Any]]]:
        """The class's steps, inherited ones too: its methods, and its free functions."""
        members: dict[str, Any] = {}
        functions: dict[str, Callable[..., Any]] = {}
        for base in reversed(cls.__mro__):
            members |= vars(base)
            functions |= vars(base).get("_step_functions", {})
        methods = {name: member for name, member in members.items() if step_of(member)}
        return methods, {name: fn for name, fn in functions.items() if name not in methods}

    @classmethod
    def _graph(cls) -> Graph:
        if cls._built_graph is None:
            from treadle.workflow.definition.graph import Graph

            cls._built_graph = Graph(cls.__name__, *cls._steps())
        return cls._built_graph

    @classmethod
    def add_step(cls, func: Callable[..., Any]) -> None:
        """Add a free function that `@step` has marked, as `@step(workflow=...)` does."""
        if step_of(func) is None:
            raise WorkflowValidationError(f"{func.__name__} is not a step. Decorate it with @step.")
        if func.__name__ in cls._steps()[0] or func.__name__ in cls._step_functions:
            raise WorkflowValidationError(
                f"{cls.__name__} already has a step called {func.__name__!r}. Rename one of them."
            )
        cls._step_functions[func.__name__] = func
        stale: list[type[Workflow]] = [cls]
        for kind in stale:
            kind._built_graph = None
            stale += kind.__subclasses__()

    @property
    def workflow_name(self) -> str:
        """The name that the journal lists its runs under; by default `module.qualname`."""
        return self._workflow_name or f"{type(self).__module__}.{type(self).__qualname__}"

    @property
    def events(self) -> list[type[Event]]:
        """The event classes that its steps take or return."""
        return list(self._graph().events)

    @property
    def start_event_class(self) -> type[StartEvent]:
        """The class of the event that begins a run."""
        return self._graph().start

    @property
    def stop_event_class(self) -> type[StopEvent]:
        """The class of the event that ends a run."""
        return self._graph().stop

    def validate(
        self, *, validate_resource_configs: bool = True, validate_resources: bool = False
    ) -> None:
        """Raise `WorkflowValidationError` if the graph is wrong. The first run does this itself.

        `validate_resources` also builds every resource.
        """
        from treadle.workflow.definition import checks

        graph = self._graph()
        checks.check_graph(graph, self._skipped_checks)
        if validate_resource_configs:
            checks.check_configs(graph)
        if validate_resources:
            checks.check_resources(graph, self._resources)

    def _prepare(self) -> None:
        if not hasattr(self, "_checked_graph"):
            raise WorkflowValidationError(
                f"{type(self).__name__}.__init__ must call super().__init__()."
            )
        if self._checked_graph is not self._graph() and not self._disable_validation:
            Workflow.validate(self)  # a step may have taken the name
            self._checked_graph = self._graph()

    def run(
        self,
        ctx: Context[Any] | None = None,
        start_event: StartEvent | None = None,
        *,
        run_id: str | None = None,
        **fields: Any,
    ) -> WorkflowHandler[R]:
        """Start a run, with a start event made of `fields`. Await the handler for the result.

        With a journal, a `run_id` that it already holds continues that run, or gives its stored
        result; the input must be the same. Inside a step, this starts a child run.
        """
        from treadle.workflow.runtime import start

        self._prepare()
        return start.start(self, ctx, start_event, fields, run_id)

    def resume(self, run_id: str) -> WorkflowHandler[R]:
        """Go on with a run in this workflow's journal. One that failed or timed out is reopened."""
        from treadle.workflow.runtime import start

        self._prepare()
        return start.resume(self, run_id)
