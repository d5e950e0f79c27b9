"""Conditions on a chunk's metadata, which narrow a search before its best hits are chosen."""

import operator
from collections.abc import Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import to_jsonable_python

from treadle.support.errors import InputError
from treadle.support.unwrapped import refuse_unwrapped


class FilterOperator(StrEnum):
    """How a `MetadataFilter` compares. `IN` and `NIN` take a list; `CONTAINS` looks in one."""

    EQ = "=="
    NE = "!="
    GT = ">"
    GTE = ">="
    LT = "<"
    LTE = "<="
    IN = "in"
    NIN = "nin"
    CONTAINS = "contains"


class FilterCondition(StrEnum):
    """Whether all of a `MetadataFilters` must hold, or any."""

    AND = "and"
    OR = "or"


_ORDERINGS = {
    FilterOperator.GT: operator.gt,
    FilterOperator.GTE: operator.ge,
    FilterOperator.LT: operator.lt,
    FilterOperator.LTE: operator.le,
}


class MetadataFilter(BaseModel):
    """Keeps the chunks for which `metadata[key] OPERATOR value` holds.

    Values are compared as JSON: a date is its ISO text, `"1"` is not `1`, and a missing key is
    None. Only numbers have an order among numbers, and text among text.
    """

    model_config = ConfigDict(extra="forbid", frozen=True)

    key: str
    value: Any
    operator: FilterOperator = FilterOperator.EQ

    if TYPE_CHECKING:

        def __init__(
            self, *, key: str, value: object, operator: FilterOperator | str = ...
        ) -> None: ...

    @field_validator("value")
    @classmethod
    def _as_stored(cls, value: Any) -> Any:
        return as_json(value)

    @model_validator(mode="after")
    def _check_value(self) -> Self:
        takes_list = self.operator in (FilterOperator.IN, FilterOperator.NIN)
        if takes_list and not isinstance(self.value, list):
            raise ValueError(f"'{self.operator}' takes a list, such as value=[{self.value!r}].")
        if self.operator in _ORDERINGS and _kind(self.value) not in (float, str):
            raise ValueError(f"'{self.operator}' takes a number, text or date, not {self.value!r}.")
        return self

    def matches(self, metadata: Mapping[str, Any]) -> bool:
        """Whether a chunk with this metadata is kept."""
        return accepts(self, as_json(metadata.get(self.key)))


class MetadataFilters(BaseModel):
    """Filters, and groups of them, joined by `condition`. An empty group keeps every chunk."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    filters: "list[MetadataFilter | MetadataFilters]" = Field(default_factory=list)
    condition: FilterCondition = FilterCondition.AND

    if TYPE_CHECKING:

        def __init__(
            self,
            *,
            filters: "Sequence[MetadataFilter | MetadataFilters]" = ...,
            condition: FilterCondition | str = ...,
        ) -> None: ...

    def matches(self, metadata: Mapping[str, Any]) -> bool:
        """Whether a chunk with this metadata is kept."""
        join = any if self.filters and self.condition is FilterCondition.OR else all
        return join(each.matches(metadata) for each in self.filters)


def accepts(test: MetadataFilter, found: Any) -> bool:
    """Whether a filter keeps a chunk whose value for its key, as JSON, is `found`."""
    if compare := _ORDERINGS.get(test.operator):
        return _kind(found) is _kind(test.value) and bool(compare(found, test.value))
    match test.operator:
        case FilterOperator.CONTAINS:
            return isinstance(found, list) and _is_among(test.value, found)
        case FilterOperator.EQ | FilterOperator.NE:
            return _is_among(found, [test.value]) == (test.operator is FilterOperator.EQ)
        case _:
            return _is_among(found, test.value) == (test.operator is FilterOperator.IN)


def checked_filters(filters: MetadataFilters | None) -> MetadataFilters | None:
    """`filters`, if they are None or a `MetadataFilters`."""
    refuse_unwrapped(filters)
    if not isinstance(filters, MetadataFilters | None):
        raise InputError(
            "filters must be MetadataFilters(filters=[MetadataFilter(key=…, value=…)]), "
            f"not a {type(filters).__name__}."
        )
    return filters


def as_json(value: Any) -> Any:
    """`value` as an index gives it back: a date as ISO text, a tuple as a list, and so on."""
    return to_jsonable_python(value, fallback=_from_numpy)


def _from_numpy(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise ValueError(f"JSON can't hold a {type(value).__name__}. Use text, a number or a list.")
    return value.tolist()


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)


def _is_among(value: Any, items: list[Any]) -> bool:
    """`in`, except that true is not 1."""
    return value in items and any(item == value and _kind(item) is _kind(value) for item in items)
