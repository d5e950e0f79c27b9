"""Reading a function's signature as a tool's arguments."""

import inspect
import re
from collections.abc import Callable
from functools import partial
from inspect import isasyncgenfunction, isgeneratorfunction
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from pydantic import BaseModel, ConfigDict, Field, create_model

from treadle.workflow.context import Context

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Signature:
    """A function's parameters: those that the model fills, and the one that takes the context."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._inner = fn.func if isinstance(fn, partial) else fn
        fixed = fn.keywords if isinstance(fn, partial) else {}
        every = inspect.signature(fn).parameters.values()
        self._open = any(p.kind is p.VAR_KEYWORD for p in every)
        self.parameters = {p.name: p for p in every if p.kind not in _VARIADIC}
        self.context = next((p.name for p in every if _takes_context(p)), None)
        self._filled = [p for p in self.parameters.values() if p.name not in (self.context, *fixed)]
        self.hidden = {*fixed, *_named(self._inner)} - {p.name for p in self._filled}
        """The parameters that the program has filled, which `**kwargs` must not let a model set."""
        self.is_generator = isgeneratorfunction(self._inner) or isasyncgenfunction(self._inner)
        self.name: str = getattr(self._inner, "__name__", type(self._inner).__name__)
        self.description = inspect.getdoc(self._inner) or ""

    def model(self, name: str) -> type[BaseModel]:
        """A pydantic model of the arguments that the language model gives."""
        fields: dict[str, Any] = {}
        documented = _documented(self.description) if self._filled else {}
        for parameter in self._filled:
            field = parameter.name
            hint = _described(self._hint(parameter), documented.get(field))
            if field.startswith("_") or hasattr(BaseModel, field):  # names that pydantic keeps
                field, hint = f"argument_{field}", Annotated[hint, Field(alias=field)]
            fields[field] = hint, ... if parameter.default is parameter.empty else parameter.default
        config = ConfigDict(
            extra="allow" if self._open else "forbid",
            coerce_numbers_to_str=True,
            protected_namespaces=(),
        )
        return create_model(name, __config__=config, **fields)

    def bind(self, valid: BaseModel, ctx: object) -> tuple[list[Any], dict[str, Any]]:
        """The positional and keyword arguments of the call."""
        keywords = dict(valid.model_extra or {})
        for field, info in type(valid).model_fields.items():
            name = info.alias if info.alias in self.parameters else field
            # The function's own default is left to Python, since pydantic would pass a copy.
            own = name in self.parameters and info.default is self.parameters[name].default
            if field in valid.model_fields_set or not own:
                keywords[name] = getattr(valid, field)
        if self.context:
            keywords[self.context] = ctx
        leading = [p for p in self.parameters.values() if p.kind is p.POSITIONAL_ONLY]
        return [keywords.pop(p.name, p.default) for p in leading], keywords

    def _hint(self, parameter: inspect.Parameter) -> Any:
        """One hint at a time, so that those of the context and the result need not resolve."""
        if parameter.annotation is parameter.empty:
            return Any
        fn = self._inner if inspect.isroutine(self._inner) else type(self._inner).__call__
        holder = SimpleNamespace(__annotations__={"hint": parameter.annotation})
        names = getattr(inspect.unwrap(fn), "__globals__", {})
        return get_type_hints(holder, names, include_extras=True)["hint"]


def _named(fn: Callable[..., Any]) -> list[str]:
    """The parameters that a keyword can name, a method's `self` among them."""
    every = inspect.signature(getattr(fn, "__func__", fn)).parameters.values()
    return [p.name for p in every if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def _documented(docstring: str) -> dict[str, str]:
    """What a Google, NumPy or Sphinx docstring says of each argument."""
    if "\n" not in docstring:
        return {}
    from docstring_parser import parse

    return {p.arg_name: " ".join((p.description or "").split()) for p in parse(docstring).params}


def _described(hint: Any, documented: str | None) -> Any:
    """The hint with a description: that of its `Field`, else its plain text, else `documented`."""
    base, *notes = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    text = next((note for note in notes if isinstance(note, str)), documented)
    return Annotated[base, Field(description=text), *notes] if text else hint


def _takes_context(parameter: inspect.Parameter) -> bool:
    hint = parameter.annotation
    if hint is parameter.empty or hint is Any:
        return parameter.name == "ctx"
    if isinstance(hint, str):
        return re.match(r"['\"]?(Optional\[)?(\w+\.)*Context\b", hint) is not None
    options = get_args(hint) if get_origin(hint) in (Union, UnionType, Annotated) else (hint,)
    classes = [get_origin(option) or option for option in options]
    return any(isinstance(cls, type) and issubclass(cls, Context) for cls in classes)
