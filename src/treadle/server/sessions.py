"""The routes of conversations, and of what is remembered about their callers."""

from typing import Annotated
from urllib.parse import unquote

from fastapi import APIRouter, HTTPException, Query, Response

from treadle.agents.memory import facts
from treadle.runs import conversations
from treadle.server import shapes
from treadle.server.access import Action
from treadle.server.calls import Call, Json, Limit
from treadle.server.guard import invalid
from treadle.server.openapi import doc
from treadle.support.concurrency import in_thread

router = APIRouter(generate_unique_id_function=lambda route: route.name)


@router.get("/sessions", **doc(shapes.Sessions))
async def list_sessions(
    call: Call,
    workflow: str | None = None,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")] = None,
    limit: Limit = 50,
    glance: Annotated[bool, Query(include_in_schema=False)] = False,
) -> Json:
    """The caller's sessions, newest first."""
    who, service, shown = await call.who("list"), call.service, []
    if not (who.only or service.knows_all_sessions):  # the oldest kind have no caller
        await in_thread(conversations.find_all, service.journal)
        service.knows_all_sessions = True
    before = None if cursor is None else int(cursor)
    found = await in_thread(
        service.journal.sessions, caller=who.only, before=before, limit=limit + 1
    )
    for each in found[:limit]:
        session, about = await in_thread(service.find_session, each.id)
        if session and workflow in (None, session.served) and await call.may_read(about):
            shown.append(conversations.facts(session))
            if glance:  # for the inspector
                shown[-1]["title"] = await in_thread(service.details.title, session.id)
    return Json({"sessions": shown, "next": str(found[-2].number) if len(found) > limit else None})


@router.get("/sessions/{session_id:path}", **doc(shapes.Session))
async def get_session(session_id: str, call: Call) -> Json:
    """A session's messages."""
    session = await call.reach_session(unquote(session_id), "read")
    return Json(await in_thread(conversations.described, call.service.journal, session))


@router.delete("/sessions/{session_id:path}", status_code=204, **doc(None))
async def erase_session(session_id: str, call: Call) -> Response:
    """Erase a session and its runs. A turn that is open is cancelled first."""
    session = await call.reach_session(unquote(session_id), "erase")
    await in_thread(conversations.erase, call.service.journal, session)
    return Response(status_code=204)


@router.get("/memories", **doc(shapes.Memories))
async def list_memories(call: Call, caller: str | None = None) -> Json:
    """The facts that are kept about the caller or, for an operator, about any `caller`."""
    name = await _whose(call, "list", caller)
    return Json({"memories": await in_thread(facts.facts_of, call.service.journal, name)})


@router.delete("/memories", status_code=204, **doc(None))
async def erase_memories(call: Call, id: str | None = None, caller: str | None = None) -> Response:
    """Erase the fact with this `id`, or all of them."""
    name = await _whose(call, "erase", caller)
    if not await in_thread(facts.forget, call.service.journal, name, id) and id:
        raise HTTPException(404, f"There is no memory {id!r:.50}. Check its id.")
    return Response(status_code=204)


@router.delete("/callers/{name:path}", **doc(shapes.Erased))
async def erase_caller(name: str, call: Call) -> Json:
    """Erase all of a caller's runs, forks, sessions and memories. Open runs are cancelled first."""
    caller = await _whose(call, "erase", unquote(name))
    return Json({"erased": await in_thread(call.service.runs.erase_caller, caller)})


async def _whose(call: Call, action: Action, named: str | None) -> str:
    who = await call.who(action)
    if who.caller and named not in (None, who.name) and not who.caller.is_operator:
        raise HTTPException(404, "There is no such caller, for you.")
    if not (name := named or who.name):
        raise invalid("This server knows no callers, so name one.", "query", "caller")
    return name
