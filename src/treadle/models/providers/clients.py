"""One SDK client for each event loop, since a client's connections belong to the loop."""

import asyncio
import weakref
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Generic, TypeVar

C = TypeVar("C")


class LoopClients(Generic[C]):
    """Keeps each loop's client open until that loop shuts down, or this object is dropped.

    A client must not refer to this object's owner.
    """

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[C]]) -> None:
        self._connect = connect
        self._open: dict[asyncio.AbstractEventLoop, tuple[C, AsyncGenerator[C, None]]] = {}
        # This keeps the clients from the garbage collector. It would close their sockets behind the
        # loop's back, which would then stop reading the next sockets to get the same numbers.
        weakref.finalize(self, self._open.clear).atexit = False

    async def get(self) -> C:
        """The running loop's client."""
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            lifetime = _lifetime(self._connect(), partial(self._open.pop, loop, None))
            self._open[loop] = await anext(lifetime), lifetime
        return self._open[loop][0]


async def _lifetime(
    connection: AbstractAsyncContextManager[C], forget: Callable[[], object]
) -> AsyncGenerator[C, None]:
    # A loop closes an async generator when that is dropped, and as it shuts down.
    async with connection as client:
        try:
            yield client
        finally:
            forget()
