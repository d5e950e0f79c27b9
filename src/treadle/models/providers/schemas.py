"""What providers need to know of a JSON schema, and change in one."""

from collections.abc import Iterator, Mapping
from typing import Any

from treadle.models.messages import ToolSpec
from treadle.models.tool_use import options_of
from treadle.support.json_values import as_json_text

Json = dict[str, Any]

_UNIONS = ("oneOf", "anyOf", "allOf")


def without_union(tool: ToolSpec) -> ToolSpec:
    """Services refuse a union at the root of a tool's schema, so its description tells of that."""
    unions = {name: tool.parameters[name] for name in _UNIONS if name in tool.parameters}
    if not unions:
        return tool
    flat = {name: part for name, part in tool.parameters.items() if name not in unions}
    found: dict[str, list[Json]] = {}
    for option in options_of(tool.parameters, tool.parameters):
        for name, schema in option.get("properties", {}).items():
            if schema not in found.setdefault(name, []):
                found[name].append(schema)
    merged = {name: {"anyOf": each} if each[1:] else each[0] for name, each in found.items()}
    told = f"{tool.description}\nIts arguments must also match: {as_json_text(unions)}"
    return ToolSpec(tool.name, told, flat | {"type": "object", "properties": merged})


def subschemas(schema: Mapping[str, Any]) -> Iterator[Json]:
    """A JSON schema and every schema inside it."""
    if not isinstance(schema, dict):
        return
    yield schema
    for name, held in list(schema.items()):
        if name in ("properties", "$defs"):
            held = list(held.values())
        elif name not in ("items", "prefixItems", "anyOf", "oneOf", "allOf"):
            continue
        for inner in held if isinstance(held, list) else [held]:
            yield from subschemas(inner)


def is_open(schema: Json) -> bool:
    """Whether a schema allows any value, or any keys: no provider can hold a reply to that."""
    if schema.get("type") == "object":
        return bool(schema.get("additionalProperties", "properties" not in schema))
    return not schema.keys() & {"type", "$ref", "anyOf", "oneOf", "allOf", "enum", "const"}
