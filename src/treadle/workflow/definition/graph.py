"""A workflow class's graph: its steps, and where each type of event goes. Built once a class."""

import inspect
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import BaseModel

from treadle.support.errors import WorkflowConfigurationError, WorkflowValidationError
from treadle.workflow.core.records import Plan
from treadle.workflow.core.work import form_of
from treadle.workflow.definition.events import (
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StepFailedEvent,
    StopEvent,
)
from treadle.workflow.definition.signature import waited_for
from treadle.workflow.definition.spec import Step, Take, step_of


class StepFunction(NamedTuple):
    function: Callable[..., Any]
    is_method: bool
    is_async: bool


class Graph:
    def __init__(
        self,
        title: str,
        methods: dict[str, Callable[..., Any]],
        functions: dict[str, Callable[..., Any]],
    ) -> None:
        if "run" in methods:
            raise WorkflowValidationError(
                f"The step 'run' of '{title}' hides the method that starts a run. Rename it."
            )
        self.title = title
        self.steps: dict[str, Step] = {}
        self.callables: dict[str, StepFunction] = {}
        for name, function in (methods | functions).items():
            spec = step_of(function)
            assert spec is not None
            self.steps[name] = spec
            is_async = inspect.iscoroutinefunction(function)
            self.callables[name] = StepFunction(function, name in methods, is_async)
        self.consumed = _distinct(kind for s in self.steps.values() for kind in s.accepted)
        self.produced = _distinct(kind for s in self.steps.values() for kind in s.outputs)
        self.events = _distinct([*self.consumed, *self.produced])
        self.classes: dict[str, type] = {kind.__qualname__: kind for kind in self.events}
        self.start: type[StartEvent] = self._only(StartEvent, self.consumed, "takes")
        self.stop: type[StopEvent] = self._only(StopEvent, self.produced, "returns")
        self.outside = [
            kind
            for kind in self.consumed
            if issubclass(kind, HumanResponseEvent) or not self.is_produced(kind)
        ]
        """The event types that steps take from outside the run."""
        self.checked: set[frozenset[str]] = set()
        self.plain: dict[type, str] = {}
        """The names of the types that steps take, and that are no question."""
        self.names: dict[type, str] = {}
        steps = {name: self._plan_step(name, spec) for name, spec in self.steps.items()}
        forms = {k.__name__: form_of(k) for k in self.outside if not issubclass(k, StopEvent)}
        self.plan: Plan = {"steps": steps, "routes": {}, "outside": forms}
        for kind in self.events:
            self.name(kind)

    def _only(self, base: type, among: list[type[Event]], verb: str) -> Any:
        found = [kind for kind in among if issubclass(kind, base)]
        if not self.steps:
            raise WorkflowConfigurationError(
                f"Workflow '{self.title}' has no steps. Mark its methods with @step."
            )
        if not found:
            raise WorkflowConfigurationError(
                f"No step of '{self.title}' {verb} a {base.__name__}. Add it to one step's hints."
            )
        if len(found) > 1:
            raise WorkflowConfigurationError(
                f"Workflow '{self.title}' {verb} {len(found)} types of {base.__name__}: "
                f"{', '.join(kind.__name__ for kind in found)}. Keep one."
            )
        return found[0]

    @cached_property
    def state(self) -> type[BaseModel] | None:
        """The most derived of the models that the steps' `Context[...]` hints name."""
        models = {name: spec.state for name, spec in self.steps.items() if spec.state}
        for model in models.values():
            if all(issubclass(model, other) for other in models.values()):
                return model
        if not models:
            return None
        uses = ", ".join(f"{model.__name__} in '{name}'" for name, model in models.items())
        raise _StateTypeError(
            f"The steps disagree on the state's model: {uses}. Name one model in every "
            "Context[...] hint, or models of which one derives from the rest."
        )

    @cached_property
    def awaited(self) -> list[type[Event]]:
        """The event types that the steps' own code passes to `wait_for_event`."""
        return _distinct(
            kind for each in self.callables.values() for kind in waited_for(each.function)
        )

    def renames(self, stored: Plan) -> dict[str, str]:
        """The present names of a stored plan's steps, where they differ. A rename that the stored
        plan itself declares is undone, so that older code can go on with what newer code began."""
        names = {}
        for old in stored["steps"].keys() - self.steps.keys():
            heirs = [name for name, spec in self.steps.items() if old in spec.was]
            heirs += (name for name in stored["steps"][old].get("was", ()) if name in self.steps)
            if heirs:
                names[old] = heirs[0]
        return names

    def shares_a_step(self, stored: Plan) -> bool:
        return bool(stored["steps"].keys() & self.steps.keys() or self.renames(stored))

    def is_produced(self, kind: type[Event]) -> bool:
        """Whether anything inside a run makes an event that a step takes as `kind`."""
        takers = [spec for spec in self.steps.values() if kind in spec.accepted]
        made: list[type] = [*self.produced, self.start, StepFailedEvent]
        return any(spec.fits(other, (kind,)) for spec in takers for other in made)

    def takers(self, kind: type[Event]) -> list[str]:
        """The steps that an event of this type goes to."""
        if issubclass(kind, StopEvent):
            return []
        return [name for name, s in self.steps.items() if s.takes(kind) and not s.max_recoveries]

    def handler_for(self, step: str) -> str | None:
        """The error handler that covers a step."""
        if self.steps[step].max_recoveries:
            return None
        handlers = {name: spec.catches for name, spec in self.steps.items() if spec.max_recoveries}
        scoped = (name for name, covered in handlers.items() if covered and step in covered)
        general = (name for name, covered in handlers.items() if covered is None)
        return next(scoped, None) or next(general, None)

    def name(self, kind: type[Event]) -> str:
        """What the journal calls an event type. A type that no hint names may extend the plan."""
        if kind in self.names:
            return self.names[kind]
        name = kind.__name__
        while name in self.plan["routes"]:
            name += "'"
        routes = []
        for taker in self.takers(kind):
            spec = self.steps[taker]
            ports = [n for n, wanted in enumerate(spec.inputs.values()) if spec.fits(kind, wanted)]
            routes.append([taker, ports])
        if routes:
            self.plan = {**self.plan, "routes": {**self.plan["routes"], name: routes}}
            if not issubclass(kind, InputRequiredEvent):
                self.plain[kind] = name
        else:
            name = f"{kind.__name__}."  # never a route's name, whichever types come later
        self.names[kind] = name
        return name

    def _plan_step(self, name: str, spec: Step) -> dict[str, Any]:
        plan: dict[str, Any] = {"workers": spec.num_workers}
        if spec.was:
            plan["was"] = list(spec.was)
        if len(spec.inputs) > 1:
            plan["join"] = len(spec.inputs)
        if spec.collects:
            plan["take"] = spec.collects.n if isinstance(spec.collects, Take) else 0
        if spec.fans_out:
            plan["collectors"] = self._collectors(name, frozenset())
        return plan

    def _collectors(self, source: str, open_fans: frozenset[str]) -> list[str]:
        """The steps that collect what the branches of `source`'s fan-out yield."""
        inside = self.level(self.steps[source].fans_out, open_fans | {source})
        return [n for n, s in self.steps.items() if s.collects and any(map(s.takes, inside))]

    def level(self, seeds: Iterable[type[Event]], open_fans: frozenset[str]) -> set[type[Event]]:
        """The event types that follow from `seeds` without entering or leaving a fan-out."""
        found: set[type[Event]] = set()
        unvisited = list(seeds)
        while unvisited:
            if (kind := unvisited.pop()) not in found:
                found.add(kind)
                for name in self.takers(kind):
                    if not self.steps[name].collects:
                        unvisited += self._yields(name, open_fans)
        return found

    def _yields(self, name: str, open_fans: frozenset[str]) -> list[type[Event]]:
        """What a call of a step leads to at its own level: a fan-out, once it is collected."""
        spec = self.steps[name]
        kinds = list(spec.bare)
        if spec.fans_out and name not in open_fans:
            for collector in self._collectors(name, open_fans):
                kinds += self._yields(collector, open_fans | {name})
        if handler := self.handler_for(name):
            kinds += self._yields(handler, open_fans)
        return kinds


class _StateTypeError(WorkflowValidationError, ValueError):
    pass


def _distinct(kinds: Iterable[type[Event]]) -> list[type[Event]]:
    return list(dict.fromkeys(kinds))
