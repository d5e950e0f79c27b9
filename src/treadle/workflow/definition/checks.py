"""Refusing a wrong graph before it runs. Each message names the step and the fix."""

from collections.abc import Callable, Iterable, Iterator

from treadle.support.concurrency import asyncio_run
from treadle.support.errors import WorkflowValidationError, did_you_mean
from treadle.workflow.definition.events import (
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    StopEvent,
)
from treadle.workflow.definition.graph import Graph
from treadle.workflow.definition.resources import (
    CircularResourceError,
    ResourceConfig,
    Resources,
    describe,
)


def check_graph(graph: Graph, skipped: frozenset[str]) -> None:
    """Raise for the first kind of problem found. A graph that passed is not checked again."""
    if skipped in graph.checked:
        return
    _ = graph.state  # refuses models that are unrelated
    for problems in (_events(graph, skipped), _handlers(graph), _levels(graph)):
        _refuse(problems)
    _refuse(_paths(graph, skipped))
    graph.checked.add(skipped)


def check_configs(graph: Graph) -> None:
    """Read every `ResourceConfig`, so that a bad file stops a run before it starts."""
    problems = []
    for name, spec in graph.steps.items():
        for parameter, need in spec.needs.items():
            for chain in need.walk():
                if isinstance(source := chain[-1].source, ResourceConfig):
                    try:
                        source._load(chain[-1].hint)
                    except ValueError as error:
                        where = f"step '{name}', parameter '{parameter}' ({describe(chain)})"
                        problems.append(f"In {where}: {error}")
    _refuse(problems)


def check_resources(graph: Graph, resources: Resources) -> None:
    """Build every resource."""
    for name, spec in graph.steps.items():
        for parameter, need in spec.needs.items():
            try:
                asyncio_run(resources.provide({parameter: need}, {}))
            except CircularResourceError:
                raise
            except Exception as error:
                where = f"step '{name}', parameter '{parameter}'"
                raise WorkflowValidationError(f"In {where}: {error}") from error


def _refuse(problems: Iterable[str]) -> None:
    if message := "\n".join(problems):
        raise WorkflowValidationError(message)


def _listing(names: Iterable[str]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def _events(graph: Graph, skipped: frozenset[str]) -> Iterator[str]:
    for name, spec in graph.steps.items():
        if any(issubclass(kind, StopEvent) for kind in spec.accepted):
            yield (
                f"Step '{name}' takes a StopEvent, which ends the run and reaches no step. Give "
                "the step an event of another type."
            )
    for kind in graph.outside:
        if not issubclass(kind, HumanResponseEvent | InputRequiredEvent | StopEvent):
            takers = _listing(name for name, spec in graph.steps.items() if kind in spec.accepted)
            yield (
                f"An event is consumed but never produced: {kind.__name__}, taken by {takers}. "
                "Add it to the return hint of the step that sends it or, if it comes from outside "
                "the run, derive it from HumanResponseEvent."
            )
    for kind in graph.produced if "terminal_event" not in skipped else ():
        leaves = issubclass(kind, HumanResponseEvent | InputRequiredEvent | StopEvent)
        if not leaves and not graph.takers(kind):
            makers = _listing(name for name, spec in graph.steps.items() if kind in spec.outputs)
            yield (
                f"An event is produced but never consumed: {kind.__name__}, returned by {makers}. "
                "Add a step that takes it, or remove it from the return hint."
            )


def _handlers(graph: Graph) -> Iterator[str]:
    handlers = {name: spec.catches for name, spec in graph.steps.items() if spec.max_recoveries}
    general = [name for name, covered in handlers.items() if covered is None]
    if len(general) > 1:
        yield f"The handlers {_listing(general)} each cover every step. Give all but one for_steps."
    claimed: dict[str, str] = {}
    for name, covered in handlers.items():
        for target in covered or ():
            if target not in graph.steps:
                hint = did_you_mean(target, graph.steps)
                yield f"The handler '{name}' lists the unknown step '{target}' in for_steps.{hint}"
            elif target in handlers:
                yield f"The handler '{name}' lists '{target}', but no handler has one. Remove it."
            elif claimed.setdefault(target, name) != name:
                both = _listing((claimed[target], name))
                yield f"Step '{target}' has two error handlers, {both}. Keep one."


def _levels(graph: Graph) -> Iterator[str]:
    sources = {name: spec for name, spec in graph.steps.items() if spec.fans_out}
    fans = [graph.level(spec.fans_out, frozenset({name})) for name, spec in sources.items()]
    top = graph.level(graph.events if not fans else [graph.start, *graph.outside], frozenset())
    for name, spec in graph.steps.items():
        for kind in spec.accepted if spec.collects else ():
            if not any(spec.fits(made, (kind,)) for level in fans for made in level):
                yield (
                    f"Step '{name}' collects list[{kind.__name__}], but no fan-out leads to that "
                    "event. Return a list from the step that fans out or, with ctx.send_event, "
                    "join with ctx.collect_events."
                )
        if len(spec.inputs) > 1 and not any(
            all(any(spec.fits(made, wanted) for made in level) for wanted in spec.inputs.values())
            for level in (top, *fans)
        ):
            yield (
                f"Step '{name}' joins events that never meet: one is inside a fan-out and another "
                "outside it. Collect the fan-out first."
            )


def _closure(seeds: Iterable[str], following: Callable[[str], Iterable[str]]) -> set[str]:
    found: set[str] = set()
    unvisited = list(seeds)
    while unvisited:
        if (name := unvisited.pop()) not in found:
            found.add(name)
            unvisited += following(name)
    return found


def _paths(graph: Graph, skipped: frozenset[str]) -> Iterator[str]:
    def takers(kinds: Iterable[type[Event]]) -> list[str]:
        return [name for kind in kinds for name in graph.takers(kind)]

    def failing(check: str, passing: set[str]) -> str:
        exempt = {name for name, s in graph.steps.items() if check in skipped | s.skipped_checks}
        return ", ".join(sorted(graph.steps.keys() - passing - exempt))

    after = {name: takers(spec.outputs) for name, spec in graph.steps.items()}
    answers = [kind for kind in graph.events if issubclass(kind, HumanResponseEvent)]
    handlers = [name for name, spec in graph.steps.items() if spec.max_recoveries]
    reached = _closure(takers([graph.start, *answers]) + handlers, after.__getitem__)
    if names := failing("reachability", reached):
        yield (
            f"Unreachable steps: {names}. No chain of events leads there from the start event or "
            'an answer. Connect them, or give them skip_graph_checks=["reachability"].'
        )
    exits = [
        name
        for name, spec in graph.steps.items()
        if any(issubclass(kind, StopEvent | InputRequiredEvent) for kind in spec.outputs)
    ]
    ending = _closure(exits, lambda name: (other for other in after if name in after[other]))
    sinks = {name for name, spec in graph.steps.items() if not spec.outputs}
    if names := failing("dead_end", ending | sinks):
        yield (
            f"Dead-end steps: {names}. No chain of events leads from there to a StopEvent or a "
            'question. Connect them, or give them skip_graph_checks=["dead_end"].'
        )
