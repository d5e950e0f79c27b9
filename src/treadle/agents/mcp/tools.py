"""An MCP server's tools as treadle's."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict

from treadle.agents.events import ToolOutput
from treadle.agents.mcp.client import BasicMCPClient
from treadle.agents.tools.base import NAME, BaseTool, ToolMetadata
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError, did_you_mean
from treadle.workflow.context import Context

if TYPE_CHECKING:
    from mcp.types import CallToolResult, ContentBlock


class McpToolSpec:
    """The tools of an MCP server: all of them, or those named in `allowed_tools`.

    `requires_approval` is True for every tool, or a list of names. Names are the server's own.
    """

    def __init__(
        self,
        client: BasicMCPClient,
        allowed_tools: Iterable[str] | None = None,
        *,
        requires_approval: bool | Iterable[str] = False,
    ) -> None:
        if not isinstance(client, BasicMCPClient):
            raise InputError("McpToolSpec takes a BasicMCPClient(command_or_url).")
        if isinstance(allowed_tools, str) or isinstance(requires_approval, str):
            raise InputError("Give the tools' names as a list, even if there is only one.")
        self.client = client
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
                )
                tools.append(_McpTool(self.client, name, metadata))
        return tools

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
        return ToolOutput(
            content=_text(result),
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


def _text(result: "CallToolResult") -> str:
    parts = [_block_text(block) for block in result.content]
    has_text = any(block.type == "text" for block in result.content)
    if result.structured_content is not None and not has_text:
        parts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(parts) or ("The call failed." if result.is_error else "Done, with no output.")


def _block_text(block: "ContentBlock") -> str:
    if block.type == "text":
        return block.text
    if block.type == "resource_link":
        return f"[Link to {block.name}: {block.uri}]"
    if block.type == "resource":
        return getattr(block.resource, "text", f"[The file {block.resource.uri}, not shown]")
    return f"[An {block.type} result of type {block.mime_type}, not shown]"
