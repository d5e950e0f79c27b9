"""All that treadle knows of how pydantic lays a model out.

The engine copies and stores models on every step. pydantic's public forms of these would validate
again, or take several times as long.
"""

from collections.abc import Callable, Collection
from operator import attrgetter
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic_core import SchemaValidator

Model = TypeVar("Model", bound=BaseModel)
Parts = dict[str, Any]

fields_of: Callable[[Any], dict[str, FieldInfo]] = attrgetter("__pydantic_fields__")
extras_of: Callable[[BaseModel], Parts | None] = attrgetter("__pydantic_extra__")
fields_set_of: Callable[[BaseModel], set[str]] = attrgetter("__pydantic_fields_set__")
private_of: Callable[[BaseModel], Parts | None] = attrgetter("__pydantic_private__")
private_names_of: Callable[[Any], Collection[str]] = attrgetter("__private_attributes__")
validator_of: Callable[[Any], SchemaValidator] = attrgetter("__pydantic_validator__")
core_schema_of: Callable[[type[BaseModel]], Any] = attrgetter("__pydantic_core_schema__")

MODEL_MARK = "__pydantic_generic_metadata__"
"""An attribute of every model's class. Looking for it is quicker than `isinstance`."""

_assign = object.__setattr__


class Blank:
    """What pydantic can fill in as a model, without the validator that a model's class brings."""

    __slots__ = (
        "__dict__",
        "__pydantic_extra__",
        "__pydantic_fields_set__",
        "__pydantic_private__",
    )


def set_private(model: BaseModel, private: Parts | None) -> None:
    _assign(model, "__pydantic_private__", private)


def copy_with(model: BaseModel, fields: Parts) -> Any:
    """What `copy.copy` makes of a model, in a quarter of the time, with these fields."""
    other, extras = object.__new__(type(model)), model.__pydantic_extra__
    _assign(other, "__dict__", fields)
    _assign(other, "__pydantic_extra__", None if extras is None else extras.copy())
    _assign(other, "__pydantic_fields_set__", model.__pydantic_fields_set__.copy())
    _assign(other, "__pydantic_private__", model.__pydantic_private__)
    return other


def assemble(cls: type[Model], fields: Parts, fields_set: set[str], extras: Parts | None) -> Model:
    """A model of exactly these parts. No validator runs, but `model_post_init` does."""
    model = cls.__new__(cls)
    _assign(model, "__dict__", fields)
    _assign(model, "__pydantic_fields_set__", fields_set)
    if not cls.__pydantic_root_model__:
        _assign(model, "__pydantic_extra__", extras)
        _assign(model, "__pydantic_private__", None)
    if cls.__pydantic_post_init__:
        model.model_post_init(None)
    return model


def has_validator_for(cls: type[BaseModel], names: Collection[str]) -> bool:
    """Whether one of the model's own validators sees any of these fields."""
    hooks = cls.__pydantic_decorators__
    named = {name for hook in hooks.field_validators.values() for name in hook.info.fields}
    return bool(
        hooks.model_validators or hooks.root_validators or hooks.validators or named & {*names, "*"}
    )
