"""The OpenAPI document: what the routes refuse, and each served workflow's own schemas."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from treadle.server import shapes
from treadle.server.contract import AnySchema, Contract, schema_of

_REFUSALS = {
    401: "The token is missing or wrong",
    403: "The caller, or the site that it calls from, is refused",
    404: "No such workflow or run",
    409: "The run has ended, or its id is taken",
    413: "The body is too large or too deeply nested",
    429: "Too many runs; see Retry-After",
    503: "The journal is away",
}


def doc(
    reply: type[BaseModel] | None, *refusals: int, body: type[BaseModel] | None = None
) -> dict[str, Any]:
    """A route's part of the OpenAPI document. A route reads its own `body`, so it is named here."""
    codes = sorted({401, 403, 404, 503, *refusals, *([413] if body else [])})
    content = body and {"application/json": {"schema": schema_of(body)}}
    return {
        "response_model": reply,
        "responses": {n: {"model": shapes.Refusal, "description": _REFUSALS[n]} for n in codes},
        "openapi_extra": body and {"requestBody": {"required": True, "content": content}},
    }


STREAM_DOC = doc(None)
STREAM_DOC["responses"] |= {
    200: {
        "description": "Each message's data is {type, data}",
        "content": {"text/event-stream": {}},
    },
    204: {"description": "The run has ended, and no event is left"},
}


def with_workflows(document: dict[str, Any], contracts: Mapping[str, Contract]) -> dict[str, Any]:
    """Give each workflow start routes of its own, and say which events a run takes."""
    events = dict.fromkeys(kind for each in contracts.values() for kind in each.events.values())
    kinds = dict.fromkeys([*(each.graph.start for each in contracts.values()), *events])
    refs, found = models_json_schema(
        [(kind, "validation") for kind in kinds],
        ref_template="#/components/schemas/{model}",
        schema_generator=AnySchema,
    )
    # The server's own shapes take a prefix, since a user's event may be called Question or Run.
    document = dict(_prefixed(document))
    paths, schemas = document["paths"], document["components"]["schemas"]
    document["components"]["schemas"] = schemas = {f"treadle.{k}": v for k, v in schemas.items()}
    schemas |= found.get("$defs", {})
    for name, contract in contracts.items():
        ref = refs[contract.graph.start, "validation"]
        key = ref["$ref"].rpartition("/")[2]
        schemas[key] = contract.input_schema(schemas[key])
        for verb in ("runs", "run"):
            operation = deepcopy(paths[f"/workflows/{{name}}/{verb}"]["post"])
            del operation["parameters"]
            operation |= {"operationId": f"{operation['operationId']}_{name}", "tags": [name]}
            _body(operation)["properties"]["input"] = ref
            if schemas[key].get("required") or contract.is_agent:
                _body(operation)["required"] = ["input"]
            paths[f"/workflows/{name}/{verb}"] = {"post": operation}
    send = _body(paths["/runs/{run_id}/events"]["post"])
    if events:  # the last choice is for what a run waits for in a tool or a child
        own = [{"type": {"const": k.__name__}, "data": refs[k, "validation"]} for k in events]
        other = {"type": {"not": {"enum": [kind.__name__ for kind in events]}}}
        send["anyOf"] = [{"properties": fields} for fields in (*own, other)]
    return document


def _body(operation: dict[str, Any]) -> Any:
    return operation["requestBody"]["content"]["application/json"]["schema"]


def _prefixed(part: Any) -> Any:
    if isinstance(part, dict):
        return {
            key: item.replace("/schemas/", "/schemas/treadle.")
            if key == "$ref"
            else _prefixed(item)
            for key, item in part.items()
        }
    return [_prefixed(item) for item in part] if isinstance(part, list) else part
