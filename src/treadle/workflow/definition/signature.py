"""What a step takes and returns, read from its type hints, and what its code waits for."""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterable, Iterator
from functools import reduce
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel

from treadle.support.errors import WorkflowValidationError
from treadle.support.unwrapped import about_foreign_event
from treadle.workflow.definition.events import Event
from treadle.workflow.definition.hints import local_names
from treadle.workflow.definition.resources import need_in
from treadle.workflow.definition.spec import All, Collect, EventTypes, Step, StepContext, Take

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def _members(hint: Any) -> list[Any]:
    """The alternatives in a hint, with unions and aliases opened and annotations dropped."""
    if get_origin(hint) is Annotated:
        return _members(get_args(hint)[0])
    if get_origin(hint) in (Union, UnionType):
        return [member for part in get_args(hint) for member in _members(part)]
    return _members(hint.__value__) if type(hint).__name__ == "TypeAliasType" else [hint]


def _events(hints: list[Any]) -> EventTypes:
    classes = (hint for hint in hints if isinstance(hint, type) and not get_origin(hint))
    return tuple(hint for hint in classes if issubclass(hint, Event))


def _listed(hints: list[Any]) -> EventTypes:
    lists = [get_args(hint) for hint in hints if get_origin(hint) is list]
    return _events([member for items in lists for item in items for member in _members(item)])


def _is_context(hint: Any) -> bool:
    kind = get_origin(hint) or hint
    return isinstance(kind, type) and issubclass(kind, StepContext)


def read_signature(function: Callable[..., Any], spec: Step) -> None:
    """Fill in `spec`, or raise `WorkflowValidationError`."""

    def wrong(problem: str) -> WorkflowValidationError:
        return WorkflowValidationError(f"Step '{spec.name}': {problem}")

    names = local_names(function)
    try:
        hints = get_type_hints(function, localns=names, include_extras=True)
    except NameError as error:
        raise wrong(
            f"a hint can't be read: {error}. Define or import it above the step."
        ) from error
    unfilled = []
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        hint = hints.get(name)
        members = [member for member in _members(hint) if member is not NoneType]
        marks = [m for m in getattr(hint, "__metadata__", ()) if isinstance(m, Collect)]
        if marks and not _listed(members):
            raise wrong(f"Collect is for a list of events, and {name!r} is none. Write list[...].")
        if need := need_in(hint):
            spec.needs[name] = need
        elif len(members) == 1 and _is_context(members[0]):
            spec.context = name
            state = next(iter(get_args(members[0])), None)
            spec.state = state if isinstance(state, type) and issubclass(state, BaseModel) else None
        elif _events(members):
            spec.inputs[name] = _events(members)
        elif _listed(members):
            spec.inputs[name] = _listed(members)
            spec.collects = marks[0].cardinality if marks else All()
            if not isinstance(spec.collects, All | Take):
                raise wrong(f"the Collect on {name!r} must hold All() or Take(n).")
        elif parameter.default is parameter.empty and parameter.kind not in _VARIADIC:
            unfilled += [name] if position else []
    if not spec.inputs:
        theirs = "".join(about_foreign_event(hints[name]) for name in hints if name != "return")
        raise wrong(f"it takes no event. Annotate a parameter with an Event class.{theirs}")
    if unfilled:
        raise wrong(f"annotate {unfilled[0]!r} as an event, a Context or a Resource, or remove it.")
    if spec.collects and len(spec.inputs) > 1:
        raise wrong("a step that collects a list can take no other event. Split it in two.")
    if inspect.isasyncgenfunction(function) or inspect.isgeneratorfunction(function):
        raise wrong("a step can't yield. Return a list of events, or use ctx.send_event.")
    if "return" not in hints:
        raise wrong("it has no return hint. Name the events that it returns or sends, or None.")
    returned = _members(hints["return"])
    spec.bare, spec.fans_out = _events(returned), _listed(returned)


def waited_for(step: Callable[..., Any]) -> Iterator[type[Event]]:
    """The classes that a step's own source passes to `wait_for_event`.

    A wait that is elsewhere, as in a tool or a child run, is known once it is open.
    """
    step = inspect.unwrap(step)
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(step)))
        names = {**step.__globals__, **local_names(step), **inspect.getclosurevars(step).nonlocals}
    except (OSError, SyntaxError, ValueError):
        return
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") == "wait_for_event":
            by_keyword = (each.value for each in call.keywords if each.arg == "event_type")
            given: Iterable[ast.expr] = call.args[:1] or by_keyword
            for first, *rest in (ast.unparse(node).split(".") for node in given):
                kind = reduce(lambda at, name: getattr(at, name, None), rest, names.get(first))
                if isinstance(kind, type) and issubclass(kind, Event):
                    yield kind
