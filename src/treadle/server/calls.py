"""One request as a route sees it: its body, its caller and the run that it is about."""

import asyncio
import json
import os
from collections.abc import Awaitable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, cast
from urllib.parse import unquote

from fastapi import Depends, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from pydantic import BaseModel
from starlette.types import Message, Receive

from treadle.journal.protocol import RunInfo, SessionInfo
from treadle.runs.serving.hosting import Terms
from treadle.server import guard, shapes
from treadle.server.access import Access, Action, Identity
from treadle.server.contract import checked
from treadle.server.service import Service, listed
from treadle.support.concurrency import in_thread

T = TypeVar("T")
M = TypeVar("M", bound=BaseModel)

MAX_NUMBER = 2**53
_SMALL = 20_000  # bytes that are quicker to parse than to hand to a thread


def json_text(value: Any) -> str:
    """ASCII, so that even half a surrogate pair in a run's data can be sent."""
    return json.dumps(value, separators=(",", ":"), default=vars)


class Json(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return json_text(content).encode()


@dataclass
class Calling:
    """A request that has passed the token check."""

    request: Request
    access: Access
    service: Service
    _raw: bytes | None = None

    async def raw(self) -> bytes:
        if self._raw is None:
            self._raw = await guard.read_body(self.request, self.request.app.max_body_bytes)
        return self._raw

    async def json(self) -> Any:
        """The body. Only a caller who is let in is told what is wrong with it."""
        raw = await self.raw()
        try:
            return guard.parsed(raw) if len(raw) < _SMALL else await in_thread(guard.parsed, raw)
        except RequestValidationError:
            await self.who("list")
            raise

    async def body(self, kind: type[M]) -> M:
        return checked(kind, await self.json(), "body")

    def replayed(self) -> Receive:
        """What the request received, from its start, for one more reader of its body."""
        is_read = False

        async def receive() -> Message:
            nonlocal is_read
            if is_read:
                return await self.request.receive()
            is_read = True
            return {"type": "http.request", "body": await self.raw()}

        return receive

    async def who(self, action: Action, run: shapes.ServedRun | None = None) -> Identity:
        """The caller, if `authorize` lets it do this."""
        return await self.access.identify(Request(self.request.scope, self.replayed()), action, run)

    async def may_read(self, run: shapes.ServedRun) -> bool:
        try:
            return (await self.who("read", run)).sees(run.caller)
        except HTTPException as refusal:
            if refusal.status_code >= 500:
                raise
            return False

    async def reach(self, escaped_id: str, action: Action) -> tuple[RunInfo, RunInfo, Identity]:
        """A run, its top-level run, and the caller. One who is refused can't tell whether the run
        exists."""
        run_id = unquote(escaped_id)
        found = await in_thread(self.service.find, run_id)
        about = listed(found[1]) if found else shapes.ServedRun(run_id=run_id, workflow="")
        who = await self.who(action, about)
        if found is None or not who.sees(found[1].caller):
            raise _no_run(run_id)
        if who.is_confined and found[0].parent and self.service.is_discreet(found[1]):
            raise _no_run(run_id)
        return found[0], found[1], who

    async def reach_session(self, id_: str, action: Action) -> SessionInfo:
        """A session that is served here. `authorize` is asked as for its latest run."""
        session, about = await in_thread(self.service.find_session, id_)
        who = await self.who(action, about)
        if session is None or not who.sees(session.caller):
            raise _no_session(id_)
        return cast(SessionInfo, session)

    async def new_id(
        self, workflow: str, chosen: str | None, session: str | None = None
    ) -> tuple[str, Identity]:
        """The id of a run to be started, and its caller."""
        run_id = chosen or (f"{session}@t" if session else "") + os.urandom(8).hex()
        about = shapes.ServedRun(run_id=run_id, workflow=workflow, session_id=session)
        return run_id, await self.who("start", about)

    async def start(self, name: str, body: shapes.Start) -> RunInfo:
        """Start a run, or give the one that this same request started."""
        service, given, session = self.service, body.input, body.session_id
        if name in service.contracts and service.contracts[name].is_agent and "session_id" in given:
            given = dict(given)  # as `run` takes it
            session = checked(
                shapes.Start, {"session_id": given.pop("session_id")}, "body"
            ).session_id
        run_id, who = await self.new_id(name, body.run_id, session)
        contract = service.contract(name)
        found = await in_thread(service.find, run_id) if body.run_id else None
        if found:
            await self.reach(run_id.replace("%", "%25"), "read")
        if session:
            known, about = await in_thread(service.find_session, session)
            if known and not (await self.who("read", about)).sees(known.caller):
                raise _no_session(session)
        event = await in_thread(contract.start_event, given)
        if session and body.start_at:
            raise guard.invalid("A session's turn can't start later.", "body", "start_at")
        if body.priority > 0 and who.is_confined:
            raise HTTPException(403, "Only an operator may put a run ahead of others.")
        starts = body.start_at.timestamp() if body.start_at else None
        terms = Terms(tuple(dict.fromkeys(body.tags)), body.priority, starts)
        async with nullcontext() if found else service.room():
            if session and not found:
                opened = await in_thread(service.open_session, contract, session, who.name)
                if not (opened and who.sees(opened.caller)):
                    raise _no_session(session)
                await in_thread(service.check_room_in, opened, contract)
            run = await service.start(contract, run_id, event, who.caller, session, terms)
        if not who.sees(run.caller):  # another caller chose the same id at the same moment
            raise _no_run(run_id)
        return run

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


def _no_run(run_id: str) -> HTTPException:
    return HTTPException(404, f"There is no run {run_id!r:.220} here. Check its id.")


def _no_session(id_: str) -> HTTPException:
    return HTTPException(404, f"You have no session {id_!r:.220} here. Check its id.")


async def _call(
    request: Request, _: Annotated[Any, Depends(HTTPBearer(auto_error=False))]
) -> Calling:
    request.app.access.check_token(request)
    return Calling(request, request.app.access, await request.app.service())


Call = Annotated[Calling, Depends(_call)]
Limit = Annotated[int, Query(ge=1, le=500)]
