"""A reply that is still being written is read here as a partial object."""

from contextlib import suppress
from functools import lru_cache
from types import NoneType, UnionType
from typing import Annotated, Any, Generic, Union, get_args, get_origin

from pydantic import BaseModel, PydanticUserError, RootModel, TypeAdapter
from pydantic_core import from_json

from treadle.models.prompts.parsers import M, json_values

_GROWTH = 1.02  # each reading is of a text this much longer, so they add up to a linear cost
_cached_adapter = lru_cache(256)(TypeAdapter)


class PartialReader(Generic[M]):
    """Reads one reply again and again as it grows."""

    def __init__(self, output_cls: type[M]) -> None:
        self._output_cls = output_cls
        self._length = 0
        self._data: Any = {}

    def read(self, reply: str) -> M | None:
        """The unvalidated object in the reply so far; None if there is nothing new to show."""
        if self._length <= len(reply) < self._length * _GROWTH:  # a shorter one began again
            return None
        self._length = len(reply)
        text = max(json_values(reply), key=len, default="")
        try:
            data = from_json(text, allow_partial="trailing-strings")
        except ValueError:
            return None
        if data == self._data:
            return None
        self._data = data
        return _model(self._output_cls, data)


def _model(cls: type[M], data: Any) -> M | None:
    """A field that is not yet written, or not yet valid, has its default or else None."""
    if issubclass(cls, RootModel):
        return cls.model_construct(_value(cls.model_fields["root"].annotation, data))
    if not isinstance(data, dict):
        return None
    values = {}
    for name, field in cls.model_fields.items():
        key = field.validation_alias if isinstance(field.validation_alias, str) else name
        value = _value(field.annotation, data[key]) if key in data else None
        if value is not None or field.is_required():
            values[name] = value
    return cls.model_construct(**values)


def _value(hint: Any, data: Any) -> Any:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is Annotated:
        return _value(parts[0], data)
    if origin in (Union, UnionType):
        hints = [part for part in parts if part is not NoneType]
        if len(hints) == 1:
            return _value(hints[0], data)
        hint = Union[tuple(hints)]  # noqa: UP007 (only a whole value shows which of them it is)
    if origin is list and parts and isinstance(data, list):
        items = [_value(parts[0], item) for item in data]
        return items[:-1] if items and items[-1] is None else items
    if origin is dict and parts and isinstance(data, dict):
        return {_value(parts[0], key): _value(parts[1], item) for key, item in data.items()}
    if isinstance(hint, type) and issubclass(hint, BaseModel):
        return _model(hint, data)
    with suppress(ValueError, PydanticUserError):
        return _adapter(hint).validate_python(data)
    return None


def _adapter(hint: Any) -> TypeAdapter[Any]:
    try:
        return _cached_adapter(hint)
    except TypeError:  # `Annotated` may hold something unhashable
        return TypeAdapter(hint)
