"""A connection to an MCP server that any thread or event loop can use.

The SDK's session must be opened and closed by one task, so it lives in a thread of its own.
"""

import asyncio
import atexit
import math
import sys
import threading
import weakref
from collections.abc import Callable, Coroutine, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack
from dataclasses import dataclass
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Self, TextIO, TypeVar, cast
from urllib.parse import urlsplit

from treadle.support.concurrency import in_thread, on_loop
from treadle.support.errors import InputError, MissingExtraError

if TYPE_CHECKING:
    import httpx2
    from mcp import Client, types
    from mcp.types import CallToolResult, ListToolsResult

T = TypeVar("T")

MAX_PAGES = 1000
MAX_RESULT = 32 * 2**20


@dataclass(frozen=True, repr=False)  # any of these may hold a key
class _Server:
    address: str
    args: list[str]
    env: dict[str, str]
    headers: dict[str, str]
    timeout: float
    auth: "httpx2.Auth | None"

    @property
    def is_remote(self) -> bool:
        return self.address.lower().startswith(("http://", "https://"))

    def __str__(self) -> str:
        host = urlsplit(self.address).netloc.rpartition("@")[2] if self.is_remote else None
        return f"The MCP server {f'at {host}' if host else repr(self.address)}"

    async def connect(self, stack: AsyncExitStack) -> "Client":
        import httpx2
        from mcp import Client, StdioServerParameters, stdio_client
        from mcp.client.sse import sse_client
        from mcp.client.streamable_http import streamable_http_client

        if not self.is_remote:
            command = StdioServerParameters(command=self.address, args=self.args, env=self.env)
            # A notebook's sys.stderr is no file that a process could write to.
            transport = stdio_client(command, cast(TextIO, sys.__stderr__))
        elif urlsplit(self.address).path.rstrip("/").endswith("/sse"):
            transport = sse_client(self.address, self.headers, self.timeout, auth=self.auth)
        else:
            limits = httpx2.Timeout(self.timeout, read=None)  # the session limits each request
            http = httpx2.AsyncClient(headers=self.headers, timeout=limits, auth=self.auth)
            transport = streamable_http_client(
                self.address,
                http_client=await stack.enter_async_context(http),
                max_sse_event_size=MAX_RESULT,
                keep_open_on_network_error=True,
            )
        return await stack.enter_async_context(Client(transport, read_timeout_seconds=self.timeout))


class _Session(threading.Thread):
    """One connection, open from `start` until `stop` or its failure."""

    def __init__(self, server: _Server) -> None:
        super().__init__(name="treadle-mcp", daemon=True)
        self.server, self.loop = server, asyncio.new_event_loop()
        self.client: Future[Client] = Future()
        self.client.set_running_or_notify_cancel()  # so that no one caller can cancel it for all
        self.is_over = False
        self._scope: Any = None
        self._lock = threading.RLock()  # a finalizer may call `stop` while it is held

    def run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self.loop) as runner:
            runner.run(self._hold())

    async def _hold(self) -> None:
        import anyio

        problem = "it was closed"
        try:
            # The SDK's own shutdown survives anyio's cancellation, but not asyncio's.
            with anyio.move_on_after(self.server.timeout) as self._scope:
                async with AsyncExitStack() as stack:
                    if not self.is_over:
                        self.client.set_result(await self.server.connect(stack))
                        self._scope.deadline = math.inf
                        await anyio.sleep_forever()
            if not self.is_over:
                problem = f"no answer came within the timeout of {self.server.timeout:g} s"
        except Exception as error:  # noqa: BLE001 (raised to whoever waits for the connection)
            problem = _explained(error)
        finally:
            self.stop()
            if not self.client.done():
                fix = (
                    "its URL, headers and auth" if self.server.is_remote else "its command and args"
                )
                failure = f"{self.server} can't be reached: {problem}. Check {fix}."
                self.client.set_exception(ConnectionError(failure))

    def submit(self, send: Callable[["Client"], Coroutine[Any, Any, T]]) -> Future[T]:
        """Make a request. One that the session's end overtakes is cancelled, never left open."""
        with self._lock:
            if not self.is_over:
                return asyncio.run_coroutine_threadsafe(send(self.client.result()), self.loop)
        overtaken: Future[T] = Future()
        overtaken.cancel()
        return overtaken

    def stop(self) -> None:
        with self._lock:
            self.is_over = True
        on_loop(self.loop, lambda: self._scope and self._scope.cancel())


@atexit.register
def _end_sessions() -> None:
    sessions = [thread for thread in threading.enumerate() if isinstance(thread, _Session)]
    for session in sessions:
        session.stop()
    for session in sessions:
        session.join()


def _explained(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if response := getattr(error, "response", None):  # this error's own text has the whole URL
        return f"HTTP status {response.status_code}"
    return str(error).rstrip(".") or type(error).__name__


class BasicMCPClient:
    """A client of one MCP server: a command to start, with `args` and `env`, or an HTTP URL.

    It connects on first use, and again after the connection is lost. A request may take `timeout`
    seconds. A server that it started is stopped by `close`, at the end of a `with` or `async with`
    block, when the client and its tools are no longer referred to, or when Python exits.

    For OAuth, `auth` is one of the SDK's, such as `mcp.client.oauth.BrowserAuth("My app")`.
    """

    def __init__(
        self,
        command_or_url: str,
        args: Sequence[str] | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float = 30,
        *,
        headers: Mapping[str, str] | None = None,
        auth: "httpx2.Auth | None" = None,
    ) -> None:
        if find_spec("mcp") is None:
            raise MissingExtraError("mcp")
        if isinstance(args, str):
            raise InputError('args is a list of words, such as ["server.py", "--quiet"].')
        if not (isinstance(timeout, int | float) and timeout > 0):
            raise InputError(f"timeout is a number of seconds above 0, not {timeout!r}.")
        words = [str(word) for word in args or ()]
        address = str(command_or_url)
        server = _Server(address, words, dict(env or {}), dict(headers or {}), timeout, auth)
        if (args or env) if server.is_remote else (headers or auth):
            raise InputError(
                "args and env are for a command, and headers and auth for an http(s) URL."
            )
        self._server, self._lock = server, threading.Lock()
        self._session: _Session | None = None

    async def list_tools(self) -> "ListToolsResult":
        """All the server's tools, as the SDK describes them."""
        return cast("ListToolsResult", await self._listed("tools"))

    async def list_resources(self) -> "types.ListResourcesResult":
        """All the server's resources."""
        return cast("types.ListResourcesResult", await self._listed("resources"))

    async def list_resource_templates(self) -> "types.ListResourceTemplatesResult":
        """All the patterns of the addresses of further resources."""
        return cast("types.ListResourceTemplatesResult", await self._listed("resource_templates"))

    async def read_resource(self, resource_uri: object) -> "types.ReadResourceResult":
        """Read a resource by its address, and give the SDK's result."""
        return await self._request(lambda client: client.read_resource(str(resource_uri)))

    async def _listed(self, kind: str) -> object:
        async def every_page(client: "Client") -> object:
            items, cursor = [], None
            for _ in range(MAX_PAGES):
                page = await getattr(client, f"list_{kind}")(cursor=cursor)
                items += getattr(page, kind)
                if not (cursor := page.next_cursor):
                    return page.model_copy(update={kind: items})
            raise ConnectionError(f"{self._server} lists over {MAX_PAGES:,} pages of {kind}.")

        return await self._request(every_page)

    async def call_tool(
        self, tool_name: str, arguments: Mapping[str, Any] | None = None
    ) -> "CallToolResult":
        """Call a tool by the server's name for it, and give the SDK's result."""
        return await self._request(lambda c: c.call_tool(tool_name, dict(arguments or {})))

    def close(self) -> None:
        """End the connection, and wait for a server that it started to exit."""
        if session := self._session:
            session.stop()
            session.join()

    async def aclose(self) -> None:
        """`close`, off the event loop."""
        await in_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _request(
        self, send: Callable[["Client"], Coroutine[Any, Any, T]], *, again: bool = True
    ) -> T:
        with self._lock:
            if self._session is None or self._session.is_over:
                self._session = _Session(self._server)
                self._session.start()
                weakref.finalize(self, self._session.stop)
            session = self._session
        await asyncio.wrap_future(session.client)
        from mcp.shared import exceptions

        try:
            return await asyncio.wrap_future(session.submit(send))
        except exceptions.RequestTimeoutError:
            late = f"{self._server} did not answer within the client's timeout"
            raise TimeoutError(f"{late} of {self._server.timeout:g} s.") from None
        except exceptions.SessionNotFoundError:
            session.stop()
            if again:  # the server was restarted and refused the request, so it is safe to repeat
                return await self._request(send, again=False)
        except exceptions.ConnectionClosedError:
            session.stop()
        except asyncio.CancelledError:
            if not session.is_over or ((task := asyncio.current_task()) and task.cancelling()):
                raise
        raise ConnectionError(f"{self._server} hung up. The next call will connect again.")
