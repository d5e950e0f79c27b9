"""A real MCP server: over stdio, or with a transport and a port, on loopback."""

import asyncio
import io
import os
import sys

import PIL.Image
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import BaseModel

server = MCPServer("sample", log_level="CRITICAL")


class Item(BaseModel):
    sku: str
    count: int = 1


@server.tool()
def order(items: list[Item], json: bool = False) -> str:
    """Order some items."""
    return f"{sum(item.count for item in items)} ordered"


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def secret(ctx: Context) -> str:
    request = ctx.request_context.request
    return request.headers["authorization"] if request else os.environ["TOKEN"]


@server.tool()
def refuse() -> str:
    raise ToolError("out of stock")


@server.tool()
def picture():
    return ["A chart", Image(data=b"\x89PNG", format="png")]


@server.tool()
def photo():
    file = io.BytesIO()
    PIL.Image.new("RGB", (8, 8)).save(file, "PNG")
    return Image(data=file.getvalue(), format="png")


@server.resource("notes://hours", description="When the shop is open")
def hours() -> str:
    return "Nine to five."


@server.resource("stock://{sku}")
def stock(sku: str) -> str:
    return f"3 of {sku}"


@server.tool()
async def hang() -> None:
    await asyncio.Event().wait()


@server.tool()
def die() -> None:
    os._exit(1)


for name in "files.read", "files/read", "files_read", "3d", "long" * 20:
    server.add_tool((lambda own: lambda: own)(name), name=name)

if sys.argv[1:]:
    server.run(sys.argv[1], host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
