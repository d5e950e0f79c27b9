"""What treadle's classes and functions take and give, read from their signatures and source."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from types import UnionType
from typing import Any, Self, TypeVar, Union, Unpack, get_args, get_origin, is_typeddict

from pydantic import AliasChoices, BaseModel

import treadle
from treadle.retrieval.constructors import Declared, declared
from treadle.retrieval.engines.chat import ChatOptions
from treadle.retrieval.engines.query import QueryOptions
from treadle.support.errors import MissingExtraError
from treadle.support.unwrapped import Part, is_ours
from treadle.workflow.definition.events import Event

_WRAPPERS = ("Awaitable", "Annotated", "Final")  # a value is taken for what awaiting it gives
_COLLECTIONS = ("list", "Sequence", "Iterable", "Iterator", "AsyncIterator", "AsyncGenerator")
WITH_FIELDS = (BaseModel, Declared)
_TAKE_ANY_FIELD = ("Event", "StartEvent", "StopEvent", "InputRequiredEvent", "HumanResponseEvent")


@dataclass(frozen=True)
class Instance:
    """An object of one of these classes, or of a subclass."""

    classes: tuple[type, ...]
    is_of_the_program: bool = False
    """Whether it is known to be of a subclass that the program defines."""


@dataclass(frozen=True)
class Items:
    """A list or a stream of `item`s."""

    item: "Value"


@dataclass(frozen=True)
class Method:
    function: Callable[..., Any]
    owner: type | None = None


Value = Instance | Items | Method | type | None
"""What is known of an expression. None is nothing, or that it is not treadle's."""


def value_of(thing: object) -> Value:
    """One of treadle's public objects."""
    if isinstance(thing, type):
        return thing if is_ours(thing) else None
    if inspect.isfunction(thing):
        return Method(thing)
    return Instance((type(thing),)) if is_ours(type(thing)) else None


class _Names(dict[str, Any]):
    """Adds the names that a module imports only for type checkers."""

    def __missing__(self, name: str) -> Any:
        known = {"ChatOptions": ChatOptions, "QueryOptions": QueryOptions}
        return known[name] if name not in vars(treadle)["__all__"] else getattr(treadle, name)


def _resolved(hint: Any, module: str) -> Any:
    hint = getattr(hint, "__forward_arg__", hint)
    with suppress(NameError, TypeError, AttributeError, SyntaxError, MissingExtraError):
        return eval(hint, vars(sys.modules[module]), _Names()) if isinstance(hint, str) else hint
    return None


def _hinted(hint: Any, module: str, owner: type | None) -> Value:
    hint = _resolved(hint, module)
    origin, parts = get_origin(hint), get_args(hint)
    if hint is Self:
        return Instance((owner,)) if owner else None
    if origin in (Union, UnionType):
        values = [_hinted(part, module, owner) for part in parts if part is not type(None)]
        return either(values)
    if getattr(origin, "__name__", "") in _WRAPPERS:
        return _hinted(parts[0], module, owner)
    if getattr(origin, "__name__", "") in _COLLECTIONS:
        return Items(_hinted(parts[0], module, owner))
    kind = origin or hint
    is_class = isinstance(kind, type) and not getattr(kind, "_is_protocol", False)
    return Instance((kind,)) if is_class and is_ours(kind) else None


def either(values: list[Value]) -> Value:
    if values and all(isinstance(each, Instance) for each in values):
        found = (kind for each in values if isinstance(each, Instance) for kind in each.classes)
        return Instance(tuple(dict.fromkeys(found)))
    return values[0] if len(set(values)) == 1 else None


@cache
def _own_attributes(kind: type) -> Mapping[str, Any]:
    """The attributes that a class of treadle's declares or assigns to, each with any type hint."""
    found: dict[str, Any] = dict(inspect.get_annotations(kind))
    with suppress(OSError, TypeError):
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kind)))):
            match node:
                case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store(), attr=name):
                    found.setdefault(
                        name, vars(kind).get("__init__", Part).__annotations__.get(name)
                    )
    return found


@cache
def _load_every_class() -> None:
    for name in vars(treadle)["__all__"]:
        with suppress(MissingExtraError):
            getattr(treadle, name)


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in filter(is_ours, subclasses):
        yield from _with_subclasses(subclass)


def _takes_any_attribute(kind: type) -> bool:
    if issubclass(kind, Event):
        return kind.__name__ in _TAKE_ANY_FIELD
    definer = next((each for each in kind.__mro__ if "__getattr__" in vars(each)), Part)
    return definer not in (Part, BaseModel, treadle.TextNode)


def attribute(owner: Instance | type, name: str, *, is_exact: bool) -> tuple[bool, Value]:
    """Whether it may have the attribute, and what that is."""
    classes = (owner,) if isinstance(owner, type) else owner.classes
    if not is_exact:  # as a hint names only a base
        _load_every_class()
        classes = tuple(each for kind in classes for each in _with_subclasses(kind))
    for kind in classes:
        for base in kind.__mro__:
            if name in vars(base):
                return True, _member(vars(base)[name], base, kind)
            if is_ours(base) and name in (own := _own_attributes(base)):
                return True, _hinted(own[name], base.__module__, kind)
    is_open = isinstance(owner, Instance) and any(map(_takes_any_attribute, owner.classes))
    is_open |= name == "question_id"  # which an event is given as it is asked
    return is_open or (isinstance(owner, type) and hasattr(owner, name)), None


def _member(member: Any, base: type, kind: type) -> Value:
    if isinstance(member, property) and member.fget:
        return result_of(Method(member.fget, kind))
    if hint := get_args(getattr(member, "__orig_class__", None)):  # one of the settings
        return _hinted(hint[0], base.__module__, kind)
    function = getattr(member, "__func__", member)
    if inspect.isfunction(function) and is_ours(function):
        return Method(function, kind)
    return Instance((kind,)) if isinstance(member, kind) else None


def result_of(called: Value) -> Value:
    if isinstance(called, type):
        return Instance((called,))
    if not isinstance(called, Method):
        return None
    hint = called.function.__annotations__.get("return")
    if isinstance(hint, TypeVar) and called.function.__name__ == "from_defaults" and called.owner:
        return Instance((called.owner,))
    return _hinted(hint, called.function.__module__, called.owner)


def awaited(value: Value) -> Value:
    """What a coroutine gives is known from the start. What a handler gives is not."""
    is_handler = isinstance(value, Instance) and hasattr(value.classes[0], "__await__")
    return None if is_handler else value


def keywords_of(called: Value) -> set[str] | None:
    """The keywords that it takes. None if it takes any, or that is not known."""
    if isinstance(called, Method):
        names, takes_more = _parameters(called.function)
        is_alias = called.function.__qualname__ == "FromDefaults.from_defaults"
        return keywords_of(called.owner) if is_alias else None if takes_more else names
    if not isinstance(called, type) or issubclass(called, Event | BaseException):
        return None
    names = set()
    for base in called.__mro__:
        if base is BaseModel:
            return names | _fields(called)
        if base is Declared:
            return names | declared(called)
        if "__init__" in vars(base) and base is not object:
            own, takes_more = _parameters(vars(base)["__init__"])
            names |= own
            if not takes_more:
                return names
            if not is_ours(base) or base is treadle.CustomLLM:
                return None
    return None


def _parameters(function: Callable[..., Any]) -> tuple[set[str], bool]:
    """The names of its keywords, and whether it takes others."""
    names, takes_more = set(), False
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is not parameter.VAR_KEYWORD:
            names.add(name)
            continue
        hint = _resolved(parameter.annotation, getattr(function, "__module__", "builtins"))
        if get_origin(hint) is Unpack and is_typeddict(options := get_args(hint)[0]):
            names |= options.__annotations__.keys()
        else:
            takes_more = True
    return names, takes_more


def _fields(model: Any) -> set[str]:
    aliases = [field.validation_alias for field in model.model_fields.values()]
    choices = (name for each in aliases if isinstance(each, AliasChoices) for name in each.choices)
    return {*model.model_fields, *map(str, choices)}
