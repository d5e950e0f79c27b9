"""Offering tools to a model for one reply, and mending the calls and results that pass."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

from treadle.models.messages import ChatMessage, ChatRequest, ChatResponse, ToolSelection, ToolSpec
from treadle.support.errors import InputError, ModelError
from treadle.support.unwrapped import refuse_unwrapped

AS_RESULT = {"is_tool_result": True}
"""The `additional_kwargs` of a user's message that holds a tool's images."""

_UNSEEN = "\n[An image, not shown, since this model takes none]"
_BLIND = re.compile(r"not (a )?(support|multi)|only text|text.only|no (images|vision)", re.I)
_IMAGES = re.compile(r"image|\bvision|multi-?modal", re.IGNORECASE)


class Tool(Protocol):
    """A `BaseTool`, which belongs to the layer above."""

    @property
    def spec(self) -> ToolSpec: ...

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any: ...


@dataclass(frozen=True)
class ToolsResponse:
    """What `predict_and_call` gives. `sources` has the `ToolOutput` of each call."""

    response: str
    sources: list[Any]

    @property
    def source_nodes(self) -> list[Any]:
        """The passages behind the answers of those tools that are query engines."""
        return [hit for out in self.sources for hit in getattr(out.raw_output, "source_nodes", ())]

    def __str__(self) -> str:
        return self.response


def specs(tools: Sequence[Tool]) -> list[ToolSpec]:
    for tool in tools:
        if not hasattr(tool, "spec"):
            refuse_unwrapped(tool)
            raise InputError(
                f"A {type(tool).__name__} is not a tool. Make one with FunctionTool.from_defaults."
            )
    return [tool.spec for tool in tools]


def conversation(
    history: Sequence[ChatMessage] | None, latest: str | ChatMessage | None
) -> list[ChatMessage]:
    if latest is None:
        return list(history or ())
    return [*(history or ()), ChatMessage(latest) if isinstance(latest, str) else latest]


def first_call_only(response: ChatResponse) -> ChatResponse:
    message = response.message.model_copy(update={"tool_calls": response.message.tool_calls[:1]})
    return response.model_copy(update={"message": message})


async def make_calls(
    tools: Sequence[Tool], calls: Sequence[ToolSelection], verbose: bool
) -> ToolsResponse:
    """Make the calls in order, once all of them are known to name a tool and its arguments."""
    named, outputs = {tool.spec.name: tool for tool in tools}, []
    for call in calls:
        if call.tool_name not in named or call.malformed is not None:
            raise ModelError(
                f"The model's call of {call.tool_name!r} names no tool on offer, or its arguments "
                "can't be read. Try again, or use an agent, which tells the model of its mistakes."
            )
    for call in calls:
        outputs.append(await named[call.tool_name].acall(**call.tool_kwargs))
        if verbose:
            print(f"{call.tool_name} {call.tool_kwargs!r:.500} gives {outputs[-1].content!r:.500}")
    return ToolsResponse("\n\n".join(map(str, outputs)), outputs)


def decoded(call: ToolSelection, tools: Sequence[ToolSpec]) -> ToolSelection:
    """The call, with each object or list that the model wrote as JSON text read."""
    root = next((tool.parameters for tool in tools if tool.name == call.tool_name), {})
    given = _decoded(call.tool_kwargs, [root], root)
    return (
        call if given == call.tool_kwargs else ToolSelection(**vars(call) | {"tool_kwargs": given})
    )


def _decoded(value: Any, schemas: Sequence[Any], root: Mapping[str, Any]) -> Any:
    if not isinstance(value, dict | list) and not (
        isinstance(value, str) and value.lstrip()[:1] in ("{", "[")
    ):
        return value
    options = [each for schema in schemas for each in options_of(schema, root)]
    if isinstance(value, str):
        kinds = [str(each.get("type", "string")) for each in options]
        if not re.search("object|array", "".join(kinds)) or any("string" in k for k in kinds):
            return value
        with suppress(ValueError, RecursionError):
            return _decoded(json.loads(value), options, root)
        return value
    if isinstance(value, list):
        return [_decoded(item, [each.get("items") for each in options], root) for item in value]
    listed = [each.get("properties") or {} for each in options]
    return {k: _decoded(v, [each.get(k) for each in listed], root) for k, v in value.items()}


def options_of(schema: Any, root: Mapping[str, Any], depth: int = 0) -> Iterator[Mapping[str, Any]]:
    """What a schema allows, with references and unions opened."""
    if not isinstance(schema, Mapping) or depth > 5:  # a reference may lead to itself
        return
    inner = [each for key in ("anyOf", "oneOf", "allOf") for each in schema.get(key, ())]
    if "$ref" in schema:
        *_, section, name = f"/{schema['$ref']}".split("/")
        inner.append(root.get(section, {}).get(name))
    if not inner or "properties" in schema:
        yield schema
    for each in inner:
        yield from options_of(each, root, depth + 1)


def without_result_images(request: ChatRequest) -> ChatRequest | None:
    """The request with a note for each image that a tool gave. None if it has no such image."""

    def has_one(message: ChatMessage) -> bool:
        is_result = message.tool_id or message.additional_kwargs == AS_RESULT
        return bool(is_result and message.images)

    def noted(message: ChatMessage) -> ChatMessage:
        text = message.content + _UNSEEN * len(message.images)
        return ChatMessage(text, message.role, tool_id=message.tool_id, is_error=message.is_error)

    if not any(len(each.blocks) > 1 and has_one(each) for each in request.messages):
        return None
    return replace(request, messages=[noted(m) if has_one(m) else m for m in request.messages])


def is_about_images(error: Exception) -> bool:
    """Whether a request was refused outright, in words that name images."""
    return type(error) in (InputError, ModelError) and bool(_IMAGES.search(str(error)))


def says_it_is_blind(error: Exception) -> bool:
    """Whether a refusal is of all images, and not of one that is too large or damaged."""
    return bool(_BLIND.search(str(error))) and not re.search("format|type|size", str(error))
