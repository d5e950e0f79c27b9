"""`Workflow`: the class whose steps make a graph, and whose objects run it.

The engine, and with it pydantic and asyncio, loads when the first workflow is made.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Generic, Literal, TypeVar

from treadle.support.errors import InputError, WorkflowValidationError
from treadle.workflow.definition.base import (
    Config,
    WorkflowBase,
    config_of,
    configure,
    graph_of,
)
from treadle.workflow.definition.spec import UnlessDurable, is_count, known_checks

if TYPE_CHECKING:
    from collections.abc import Collection

    from typing_extensions import TypeVar as TypeVarWithDefault

    from treadle.journal import JournalSpec
    from treadle.workflow.context import Context
    from treadle.workflow.definition.events import Event, StartEvent, StopEvent
    from treadle.workflow.handler import WorkflowHandler

    R = TypeVarWithDefault("R", default=Any, covariant=True)
else:
    R = TypeVar("R", covariant=True)


class Workflow(WorkflowBase, Generic[R]):
    """Subclass this and mark methods with `@step`. One object can have many runs at once.

    `timeout` is in seconds of work: downtime and waiting for a person don't count, and None means
    no limit, which is the default for a durable or served run. `journal`, the path of a SQLite file
    or a `postgresql://` URL, makes runs durable.
    `num_concurrent_runs` has further runs wait their turn, and a run fails rather than hold over
    `max_pending_events`. `on_conflict="overwrite"` lets the last write win where there would be a
    `StateConflict`. `verbose` prints each step. `disable_validation` skips `validate`, and
    `skip_graph_checks` the checks that it names: "reachability", "dead_end" or "terminal_event".

    Derive from `Workflow[int]` to tell type checkers that awaiting a run gives an `int`.
    `class New(Workflow, was="Old")` declares a rename, which stored runs follow.
    """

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
        limit = None if timeout == float("inf") else timeout
        config = Config(
            name=workflow_name,
            timeout=limit,
            durable_timeout=None if isinstance(limit, UnlessDurable) else limit,
            verbose=verbose,
            validates=not disable_validation,
            skipped_checks=known_checks(skip_graph_checks),
            overwrites=on_conflict == "overwrite",
            max_pending_events=max_pending_events,
            journal=None if journal is None else open_journal(journal),
            run_limit=RunLimit(num_concurrent_runs) if num_concurrent_runs else None,
            resources=Resources(),
        )
        configure(self, config)
        graph_of(self)  # so that a class without a start or a stop is refused here

    @property
    def events(self) -> list[type[Event]]:
        """The event classes that its steps take or return."""
        return list(graph_of(self).events)

    @property
    def start_event_class(self) -> type[StartEvent]:
        """The class of the event that begins a run."""
        return graph_of(self).start

    @property
    def stop_event_class(self) -> type[StopEvent]:
        """The class of the event that ends a run."""
        return graph_of(self).stop

    def validate(
        self, *, validate_resource_configs: bool = True, validate_resources: bool = False
    ) -> None:
        """Raise `WorkflowValidationError` if the graph is wrong. The first run does this itself.

        `validate_resources` also builds every resource.
        """
        from treadle.workflow.definition import checks

        graph, config = graph_of(self), config_of(self)
        checks.check_graph(graph, config.skipped_checks)
        if validate_resource_configs:
            checks.check_configs(graph)
        if validate_resources:
            checks.check_resources(graph, config.resources)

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
        from treadle.workflow.handler import WorkflowHandler
        from treadle.workflow.runtime.start import start

        return WorkflowHandler(start(self, ctx, start_event, fields, run_id), ctx)

    def resume(self, run_id: str) -> WorkflowHandler[R]:
        """Go on with a run in this workflow's journal. One that failed or timed out is reopened."""
        from treadle.workflow.handler import WorkflowHandler
        from treadle.workflow.runtime.start import resume

        return WorkflowHandler(resume(self, run_id))
