"""The store as one object: a `DictState`, or the user's model, which validates every write."""

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import suppress
from dataclasses import dataclass
from operator import is_
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError

from treadle.support.errors import InputError, did_you_mean
from treadle.support.pydantic_internals import fields_of, has_validator_for, validator_of
from treadle.workflow.core.diff import GROW, Change, diff, patch
from treadle.workflow.core.store_values import OWN, StoreValues
from treadle.workflow.core.values import ATOMS, MISSING, entries, is_frozen, part, shallow_copy


@dataclass(init=False, repr=False, eq=False)
class DictState(MutableMapping[str, Any]):
    """Untyped state, with item and attribute access: `state["count"]` or `state.count`."""

    _data: MutableMapping[str, Any]

    def __init__(self, /, **values: Any) -> None:
        object.__setattr__(self, "_data", values)

    def __getitem__(self, key: str) -> Any:
        return self._data[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._data[key] = value

    def __delitem__(self, key: str) -> None:
        del self._data[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._data)

    def __len__(self) -> int:
        return len(self._data)

    def __bool__(self) -> bool:
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_data" or name not in self._data:
            raise AttributeError(f"The state has no {name!r}.")
        return self._data[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self._data[name] = value

    __delattr__ = __delitem__

    def __repr__(self) -> str:
        return f"DictState({self.to_dict()})"

    def to_dict(self) -> dict[str, Any]:
        """The keys and values, as a plain dict."""
        return dict(self._data)


def with_defaults(model: type[BaseModel], values: dict[str, Any]) -> dict[str, Any]:
    """`values`, and the model's default for each field that they lack."""
    defaults = model.model_construct(**{k: v for k, v in values.items() if k[:1] != OWN}).__dict__
    return defaults | values


def require_fields(model: type[BaseModel], values: dict[str, Any]) -> None:
    if lacking := [name for name in fields_of(model) if name not in values]:
        raise InputError(
            f"The state's {model.__name__}.{lacking[0]} has no value. Give the field a default, or "
            "set it on a Context before the run."
        )


def validated(model: type[BaseModel], store: StoreValues, changes: list[Change]) -> list[Change]:
    """The changes as the model would have them, with values coerced; or pydantic's error."""
    own = [change for change in changes if change[1][0].startswith(OWN)]
    if len(own) == len(changes):
        return changes
    before = {key: value for key, value in store.values.items() if not key.startswith(OWN)}
    changes = [change for change in changes if not change[1][0].startswith(OWN)]
    if parts := _touched_parts(model, before, changes):
        with suppress(ValidationError):  # raised again below, with the item's true position
            valid = _validated(model, before | parts, changes)
            if all(verb == GROW or path[1:] or path[0] not in parts for verb, path, _ in valid):
                return own + valid
    return own + _validated(model, before, changes)


def _validated(
    model: type[BaseModel], before: dict[str, Any], changes: list[Change]
) -> list[Change]:
    after = patch(before, changes)
    after = with_defaults(model, after) if len(after) < len(before) else after
    state = model.model_construct(**after)
    for key, value in after.items():
        if value is not before.get(key, MISSING):
            _assign(state, key, _revalidated(before.get(key, MISSING), value))
    return diff(before, {**before, **(entries(state) or {})})


def _touched_parts(
    model: type[BaseModel], before: dict[str, Any], changes: list[Change]
) -> dict[str, Any]:
    """The dicts and lists that no validator or constraint sees whole, less what is left alone."""
    keys = {path[0] for _, path, _ in changes}
    if has_validator_for(model, keys):
        return {}
    parts: dict[str, Any] = {}
    for key in keys:
        field, value = fields_of(model).get(key), before.get(key)
        if field is None or field.metadata:
            continue
        if (get_origin(field.annotation) or field.annotation) is not type(value):
            continue
        made = [(verb, path[1:]) for verb, path, _ in changes if path[0] == key]
        if type(value) is list and all(verb == GROW and not path for verb, path in made):
            parts[key] = []
        elif type(value) is dict and all(path for _, path in made):
            parts[key] = {path[0]: value[path[0]] for _, path in made if path[0] in value}
    return parts


def validated_keys(
    schemas: Mapping[str, type[BaseModel]], store: StoreValues, changes: list[Change]
) -> list[Change]:
    """Like `validated`, where only some keys have a model."""
    result = [change for change in changes if change[1][0] not in schemas]
    for key, model in schemas.items():
        if made := [change for change in changes if change[1][0] == key]:
            before = store.peek(key)
            after = conformed(model, _revalidated(before, patch(before, made, 1)))
            result += diff(before, after, (key,))
    return result


def conformed(model: type[BaseModel], value: Any) -> Any:
    """An instance of `model` as it is; a dict of its fields, coerced and with its defaults."""
    if isinstance(value, model):
        return value
    fields = {} if value is MISSING else value
    if not isinstance(fields, dict):
        raise InputError(
            f"The state must be a {model.__name__}, or a dict of its fields, not {value!r:.100}."
        )
    known = fields_of(model)
    for key in fields if model.model_config.get("extra") != "allow" else ():
        if key not in known:
            hint = did_you_mean(str(key), known)
            raise InputError(f"The state's {model.__name__} has no field {key!r}.{hint}")
    valid = dict(model.model_validate(fields, by_name=True))
    return {key: valid[key] for key in fields} | valid


def _assign(state: BaseModel, key: str, value: Any) -> None:
    validator_of(state).validate_assignment(state, key, value)


def _revalidated(before: Any, after: Any) -> Any:
    """Validate the changed fields of models inside `after`, which pydantic would trust."""
    if type(after) in ATOMS or type(before) is not type(after) or is_frozen(after):
        return after
    parts: dict[Any, Any] = entries(after) or {}
    if type(after) is list and not all(map(is_, before, after)):
        parts = dict(enumerate(after))
    result = after
    for key, item in parts.items():
        if item is not (old := part(before, key)):
            checked = _revalidated(old, item)
            if isinstance(after, BaseModel) or (
                checked is not item and isinstance(after, dict | list)
            ):
                result = shallow_copy(after) if result is after else result
                if isinstance(result, BaseModel):
                    _assign(result, key, checked)
                else:
                    result[key] = checked
    return result
