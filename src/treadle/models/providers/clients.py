"""One SDK client for each event loop, since a client's connections belong to the loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Generic, TypeVar

C = TypeVar("C")


class LoopClients(Generic[C]):
    """Keeps each loop's client open until that loop shuts down."""

    def __init__(self, connect: Callable[[], AbstractAsyncContextManager[C]]) -> None:
        self._connect = connect
        self._open: dict[asyncio.AbstractEventLoop, tuple[C, AsyncGenerator[C, None]]] = {}

    async def get(self) -> C:
        """The running loop's client."""
        loop = asyncio.get_running_loop()
        if loop not in self._open:
            lifetime = self._lifetime(loop)
            self._open[loop] = await anext(lifetime), lifetime
        return self._open[loop][0]

    async def _lifetime(self, loop: asyncio.AbstractEventLoop) -> AsyncGenerator[C, None]:
        # Closing its async generators is the one thing that a loop does for us as it shuts down.
        async with self._connect() as client:
            try:
                yield client
            finally:
                self._open.pop(loop, None)
