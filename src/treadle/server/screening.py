"""A first look at a caller's data, which stops at the first bad item of each list or dict.

pydantic would make an error for every one, and millions of those take gigabytes. The look runs none
of the class's own code, and refuses only what the class would refuse.
"""

from functools import cache
from typing import Any

from pydantic import BaseModel
from pydantic_core import SchemaValidator

from treadle.support.pydantic_internals import Blank, core_schema_of
from treadle.workflow.definition.events import Event

_MANY = 1000
_CONTAINERS = ("list", "tuple", "set", "frozenset", "dict")
_OWN_CODE = ("function-before", "function-wrap", "function-plain", "chain", "call")


def screen(kind: type[BaseModel], data: Any) -> None:
    """Raise pydantic's `ValidationError` for large data that doesn't fit."""
    values = [data]
    for value in values:
        if isinstance(value, dict | list):
            if len(values) + len(value) > _MANY:
                _validator(kind).validate_python(data)
                return
            values += value.values() if isinstance(value, dict) else value


@cache
def _validator(kind: type[BaseModel]) -> SchemaValidator:
    kind.model_rebuild()
    return SchemaValidator(_loosened(core_schema_of(kind)))


def _loosened(schema: Any) -> Any:
    if isinstance(schema, list | tuple):
        return type(schema)(map(_loosened, schema))
    if not isinstance(schema, dict):
        return schema
    kind = schema.get("type")
    if not isinstance(kind, str):  # fields, or a union's choices, by name
        return {name: _loosened(part) for name, part in schema.items()}
    ref = {"ref": schema["ref"]} if "ref" in schema else {}
    if kind in _OWN_CODE:
        return {"type": "any", **ref}
    if kind == "function-after":
        return _loosened({"type": "nullable", "schema": schema["schema"], **ref})
    if kind == "default":
        inner, on_error = _loosened(schema["schema"]), schema.get("on_error", "raise")
        return {"type": kind, "schema": inner, "default": None, "on_error": on_error, **ref}
    if kind == "model" and schema.get("custom_init") and schema["cls"].__init__ != Event.__init__:
        return {"type": "any" if schema.get("root_model") else "dict", **ref}
    kept = schema.keys() - {"metadata", "serialization", "post_init", "custom_init"}
    loose = {key: schema[key] if key == "config" else _loosened(schema[key]) for key in kept}
    if kind in ("model", "dataclass"):
        loose["cls"] = Blank
    return loose | {"fail_fast": True} if kind in _CONTAINERS else loose
