"""`treadle mcp`: a folder's search and research, as tools for a desktop assistant."""

import logging
import threading
from importlib.util import find_spec
from typing import Annotated

from treadle.cli.commands.documents import PathArgument
from treadle.cli.commands.research import ModelOption
from treadle.cli.terminal import leave
from treadle.support.errors import MissingExtraError, TreadleError


def mcp(path: PathArgument, model: ModelOption = None) -> None:
    """Give a desktop assistant `search` and `research` over a folder, by MCP on stdio."""
    if not find_spec("mcp"):
        raise MissingExtraError("mcp")
    from mcp.server.mcpserver import MCPServer
    from mcp.server.mcpserver.exceptions import ToolError
    from pydantic import Field

    from treadle.packs.builtin.research import ResearchPack
    from treadle.packs.builtin.research.served import Library, Research, Search
    from treadle.retrieval.indexes.vector import VectorStoreIndex

    library = Library(index := VectorStoreIndex.for_folder(path))
    searching, researching = Search(library), Research(ResearchPack(index, model), library)
    server = MCPServer("treadle", instructions=f"The user's documents in {index.folder}.")

    @server.tool(description=Search.__doc__, structured_output=False)
    async def search(query: str, k: Annotated[int, Field(ge=1, le=50)] = 5) -> str:
        try:
            return str((await searching.run(query=query, k=k))["text"])
        except TreadleError as error:
            raise ToolError(str(error)) from error

    @server.tool(description=Research.__doc__, structured_output=False)
    async def research(question: str) -> str:
        try:
            return str((await researching.run(question=question)).text)
        except TreadleError as error:
            raise ToolError(str(error)) from error

    logging.getLogger().setLevel(logging.WARNING)
    # An assistant gives a server only seconds to start, so the first sync runs beside it.
    threading.Thread(target=library.sync, daemon=True).start()
    server.run("stdio")
    leave(0)
