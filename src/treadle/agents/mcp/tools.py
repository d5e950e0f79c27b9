"""An MCP server's tools as treadle's."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from treadle.agents.events import ToolOutput
from treadle.agents.mcp.client import BasicMCPClient
from treadle.agents.tools.base import NAME, BaseTool, ToolMetadata
from treadle.agents.tools.function import FunctionTool
from treadle.models.messages import ImageBlock, TextBlock
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError, did_you_mean
from treadle.workflow.context import Context

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


class McpToolSpec:
    """The tools of an MCP server: all of them, or those named in `allowed_tools`.

    `requires_approval` is True for every tool, or a list of names. Names are the server's own.
    `approval_timeout` is as for any tool. `include_resources` adds the tools `list_resources` and
    `read_resource`.
    """

    def __init__(
        self,
        client: BasicMCPClient,
        allowed_tools: Iterable[str] | None = None,
        *,
        requires_approval: bool | Iterable[str] = False,
        approval_timeout: float | None = None,
        include_resources: bool = False,
    ) -> None:
        if not isinstance(client, BasicMCPClient):
            raise InputError("McpToolSpec takes a BasicMCPClient(command_or_url).")
        if isinstance(allowed_tools, str) or isinstance(requires_approval, str):
            raise InputError("Give the tools' names as a list, even if there is only one.")
        self.client = client
        self._approval_timeout, self._has_resources = approval_timeout, include_resources
        self._allowed = None if allowed_tools is None else list(allowed_tools)
        self._guards_all = requires_approval is True
        self._guarded = [] if isinstance(requires_approval, bool) else list(requires_approval)

    async def to_tool_list_async(self) -> list[BaseTool]:
        """Ask the server for its tools, ready to give to an agent."""
        offered = {tool.name: tool for tool in (await self.client.list_tools()).tools}
        for name in [*(self._allowed or ()), *self._guarded]:
            if name not in offered:
                hint = did_you_mean(name, offered) or f" It has {list(offered)[:50]}."
                raise InputError(f"The MCP server has no tool {name!r}.{hint}")
        tools: list[BaseTool] = []
        for name, usable in _usable_names(offered).items():
            if self._allowed is None or name in self._allowed:
                metadata = ToolMetadata(
                    offered[name].description or offered[name].title or "",
                    usable,
                    _arguments(offered[name].input_schema),
                    requires_approval=self._guards_all or name in self._guarded,
                    approval_timeout=self._approval_timeout,
                )
                tools.append(_McpTool(self.client, name, metadata))
        for function in (self._list_resources, self._read_resource) * self._has_resources:
            tools.append(
                FunctionTool.from_defaults(
                    function,
                    function.__name__.lstrip("_"),
                    requires_approval=self._guards_all,
                    approval_timeout=self._approval_timeout,
                )
            )
        return tools

    async def _list_resources(self) -> str:
        """List the documents and data that can be read, each with its URI or a pattern of URIs."""
        fixed = (await self.client.list_resources()).resources
        patterns = (await self.client.list_resource_templates()).resource_templates
        found = [(each.uri, each.description or each.name) for each in fixed]
        found += [(each.uri_template, each.description or each.name) for each in patterns]
        return "\n".join(f"{uri} - {about}" for uri, about in found) or "There are none."

    async def _read_resource(self, uri: str) -> list[TextBlock | ImageBlock]:
        """Read a document or data by its URI."""
        contents = (await self.client.read_resource(uri)).contents
        return [*map(_resource, contents)] or [TextBlock(text="It is empty.")]

    def to_tool_list(self) -> list[BaseTool]:
        """`to_tool_list_async`, blocking."""
        return asyncio_run(self.to_tool_list_async())


class _McpTool(BaseTool):
    def __init__(self, client: BasicMCPClient, name: str, metadata: ToolMetadata) -> None:
        super().__init__(metadata)
        self._client, self._name = client, name

    async def execute(self, arguments: BaseModel, ctx: Context[Any] | None) -> ToolOutput:
        given = arguments.model_dump(mode="json")
        result = await self._client.call_tool(self._name, given)
        blocks = [*map(_block, result.content)]
        return ToolOutput(
            content=_text(result, blocks),
            images=[each for each in blocks if isinstance(each, ImageBlock)],
            tool_name=self.metadata.name,
            raw_input=given,
            raw_output=result,
            is_error=result.is_error,
        )


def _usable_names(names: Iterable[str]) -> dict[str, str]:
    """A name for each tool that every provider takes, and that no other of the tools has."""
    plain = {
        name: re.sub(r"^(?![A-Za-z_])", "_", re.sub(r"[^A-Za-z0-9_-]", "_", name)) for name in names
    }
    uses = Counter(plain.values())
    return {
        name: usable
        if NAME.fullmatch(usable) and (usable == name or uses[usable] == 1)
        else f"{usable[:55]}_{zlib.crc32(name.encode()):08x}"
        for name, usable in plain.items()
    }


def _arguments(schema: Mapping[str, Any]) -> type[BaseModel]:
    """A model that shows the server's schema as it is, and leaves checking it to the server."""

    class Arguments(BaseModel):
        model_config = ConfigDict(extra="allow", defer_build=True)

        @classmethod
        def model_json_schema(cls, *args: Any, **kwargs: Any) -> dict[str, Any]:
            return {"type": "object", "properties": {}, **deepcopy(schema)}

    return Arguments


def _text(result: "CallToolResult", blocks: list[TextBlock | ImageBlock]) -> str:
    parts = [block.text if isinstance(block, TextBlock) else "[An image]" for block in blocks]
    has_text = any(block.type == "text" for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts) or ("The call failed." if result.is_error else "Done, with no output.")


def _block(block: "ContentBlock") -> TextBlock | ImageBlock:
    if block.type == "text":
        return TextBlock(text=block.text)
    if block.type == "resource_link":
        return TextBlock(text=f"[Link to {block.name}: {block.uri}]")
    if block.type == "resource":
        return _resource(block.resource)
    return _image_or(block.data, f"[An {block.type} result of type {block.mime_type}, not shown]")


def _resource(held: Any) -> TextBlock | ImageBlock:
    if hasattr(held, "text"):
        return TextBlock(text=held.text)
    return _image_or(held.blob, f"[The file {held.uri}, not shown]")


def _image_or(data: str, note: str) -> TextBlock | ImageBlock:
    with suppress(InputError):  # it is no image that a model takes
        return ImageBlock(image=data)
    return TextBlock(text=note)
