"""One request as a route sees it: its body, its caller and the run that it is about."""

import asyncio
import json
import os
from collections.abc import Awaitable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar
from urllib.parse import unquote

from fastapi import Depends, HTTPException, Query, Request, Response
from fastapi.security import HTTPBearer
from pydantic import BaseModel

from treadle.journal.protocol import RunInfo
from treadle.server import guard, shapes
from treadle.server.access import Access, Action
from treadle.server.contract import checked
from treadle.server.service import Service, listed
from treadle.support.concurrency import in_thread

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

MAX_NUMBER = 2**53


def json_text(value: Any) -> str:
    """ASCII, so that even half a surrogate pair in a run's data can be sent."""
    return json.dumps(value, separators=(",", ":"), default=vars)


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json_text(content).encode()


@dataclass
class _Call:
    """A request that has passed the token check."""

    request: Request
    access: Access
    service: Service

    async def body(self, kind: type[M]) -> M:
        raw = await guard.read_body(self.request, self.request.app.max_body_bytes)
        return checked(kind, await in_thread(guard.parsed, raw), "body")

    async def reach(self, escaped_id: str, action: Action) -> tuple[RunInfo, RunInfo, str | None]:
        """A run, its top-level run, and the caller's name. One who is refused can't tell whether
        the run exists."""
        run_id = unquote(escaped_id)
        found = await in_thread(self.service.find, run_id)
        about = listed(found[1]) if found else shapes.ServedRun(run_id=run_id, workflow="")
        caller = await self.access.caller(self.request, action, about)
        if found is None:
            raise HTTPException(404, f"There is no run {run_id!r:.220} here. GET /runs lists them.")
        return found[0], found[1], caller

    async def new_id(self, workflow: str, chosen: str | None) -> str:
        run_id = chosen or os.urandom(8).hex()
        about = shapes.ServedRun(run_id=run_id, workflow=workflow)
        await self.access.caller(self.request, "start", about)
        return run_id

    async def start(self, name: str) -> RunInfo:
        contract, body = self.service.contract(name), await self.body(shapes.Start)
        run_id = await self.new_id(name, body.run_id)
        found = await in_thread(self.service.find, run_id) if body.run_id else None
        if found:
            await self.access.caller(self.request, "read", listed(found[1]))
        async with nullcontext() if found else self.service.room():
            return await self.service.start(contract, run_id, body.input)

    async def unless_gone(self, work: Awaitable[T]) -> T:
        """Stop waiting for a caller who has hung up."""

        async def hung_up() -> None:
            while (await self.request.receive())["type"] != "http.disconnect":
                pass

        task, gone = asyncio.ensure_future(work), asyncio.ensure_future(hung_up())
        try:
            await asyncio.wait([task, gone], return_when=asyncio.FIRST_COMPLETED)
            if not task.done():
                raise HTTPException(400, "The caller hung up.")
            return task.result()
        finally:
            task.cancel()
            gone.cancel()


async def _call(
    request: Request, _: Annotated[Any, Depends(HTTPBearer(auto_error=False))]
) -> _Call:
    request.app.access.check_token(request)
    return _Call(request, request.app.access, await request.app.service())


Call = Annotated[_Call, Depends(_call)]
Limit = Annotated[int, Query(ge=1, le=500)]
