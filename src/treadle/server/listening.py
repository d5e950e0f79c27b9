"""The socket, and the uvicorn server that answers on it until a signal and through the grace."""

import asyncio
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from types import FrameType

import uvicorn
from fastapi import FastAPI

from treadle.server.guard import is_loopback
from treadle.support.errors import InputError

_IDLE_SECONDS = 75
"""Longer than clients and proxies keep an idle connection. If ours closed first, a request that
was on its way would be lost."""


def listen(host: str, port: int, *, is_guarded: bool) -> socket.socket:
    try:
        found = socket.getaddrinfo(host or "0.0.0.0", port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        if not (is_loopback(str(address[0])) or is_guarded):
            raise InputError(
                f"Other machines can reach {host or '0.0.0.0'}, so callers need a token. Set "
                "TREADLE_TOKEN to a long random text, or serve on 127.0.0.1."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (")[0]
        raise InputError(
            f"Can't listen on {host}, port {port}: {reason}. Choose another host or port."
        ) from None
    # asyncio leaves this off for a socket made so, and each reply would then take 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Http(uvicorn.Server):
    """Reports the first two signals, where uvicorn would stop at once."""

    def __init__(self, app: FastAPI) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            timeout_graceful_shutdown=3,
            timeout_keep_alive=_IDLE_SECONDS,
        )
        super().__init__(config)
        self._loop = asyncio.get_running_loop()
        self._signals: list[asyncio.Future[int]] = [self._loop.create_future() for _ in range(2)]

    async def answer(
        self,
        listener: socket.socket,
        on_ready: Callable[[], None],
        wind_down: Callable[[], Coroutine[None, None, None]],
    ) -> int | None:
        """Answer until a signal, which is given, or cancellation; and on while `wind_down` runs,
        which a second signal cuts short."""
        first, second = self._signals
        answering = asyncio.create_task(self.serve([listener]))
        try:
            await asyncio.sleep(0)  # it has now taken the signals over
            on_ready()
            await _either(answering, first)
        finally:
            stopping = asyncio.create_task(wind_down())
            await _either(stopping, second)
            stopping.cancel()
            await asyncio.wait([stopping])
            self.should_exit = True
            await answering
        return first.result() if first.done() else None

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        def report() -> None:
            with suppress(StopIteration):
                next(each for each in self._signals if not each.done()).set_result(sig)

        self._loop.call_soon_threadsafe(report)


async def _either(*futures: "asyncio.Future[None] | asyncio.Future[int]") -> None:
    await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
