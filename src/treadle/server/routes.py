"""The routes. Each finds its run, asks whether the caller may, and leaves the rest to `Service`."""

from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Annotated, Any
from urllib.parse import quote

from fastapi import APIRouter, Header, HTTPException, Query, Request, Response
from pydantic import AwareDatetime
from sse_starlette import EventSourceResponse

from treadle.journal.protocol import RunInfo, Status
from treadle.runs.search import MAX_TAGS, parsed_query
from treadle.runs.stored_run import info_of
from treadle.server import shapes
from treadle.server.calls import MAX_NUMBER, Call, Json, Limit, json_text
from treadle.server.contract import schema_of
from treadle.server.inspector.details import drawing
from treadle.server.openapi import STREAM_DOC, doc
from treadle.server.service import RETRY_AFTER, Service, listed
from treadle.support.concurrency import in_thread

Text = Annotated[str, Query(max_length=1000)]

router = APIRouter(generate_unique_id_function=lambda route: route.name)


@router.get("/health", responses={503: {"model": shapes.Refusal}})
async def health(request: Request) -> dict[str, str]:
    """Whether the server can take runs."""
    service: Service = await request.app.service()
    if service.is_stopping:
        raise HTTPException(503, "The server is stopping.", RETRY_AFTER)
    await in_thread(service.journal.list, limit=1)
    return {"status": "ok"}


@router.get("/workflows", **doc(shapes.Workflows))
async def list_workflows(call: Call) -> Json:
    """The served workflows, with their schemas and graphs."""
    await call.who("list")
    workflows = [
        {
            "name": contract.name,
            "description": contract.description,
            "input": contract.input_schema(schema_of(contract.graph.start)),
            "events": {name: schema_of(kind) for name, kind in contract.events.items()},
            "graph": drawing(contract.graph),
            "chat": contract.chat,
        }
        for contract in call.service.contracts.values()
    ]
    return Json({"workflows": workflows})


@router.post(
    "/workflows/{name}/runs", status_code=202, **doc(shapes.ServedRun, 409, 429, body=shapes.Start)
)
async def start(name: str, call: Call) -> Response:
    """Start a run. It is stored before the reply is sent, which may be its stream."""
    info = await call.start(name, await call.body(shapes.Start))
    return (
        _streamed(call, info, info, _resumed_after(call))
        if _wants_stream(call)
        else Json(listed(info), 202)
    )


@router.post("/workflows/{name}/run", **doc(shapes.Run, 409, 429, body=shapes.Start))
async def run(name: str, call: Call) -> Response:
    """Start a run, and give it once it has ended, waits for a person or has a `problem`."""
    info = await call.start(name, await call.body(shapes.Start))
    if _wants_stream(call):
        return _streamed(call, info, info, _resumed_after(call), or_stuck=True)
    ended = await call.unless_gone(call.service.settled(info.run_id, info, None, or_stuck=True))
    if ended["status"] == "running" and call.service.is_stopping:
        detail = f"The server is stopping. Run {info.run_id!r} goes on when it is back."
        raise HTTPException(503, detail, RETRY_AFTER)
    return Json(ended)


@router.get("/runs", **doc(shapes.Runs))
async def list_runs(
    call: Call,
    status: Status | None = None,
    workflow: str | None = None,
    parent: str | None = None,
    id: Text = "",
    input: Text = "",
    tag: Annotated[list[shapes.Tag], Query(max_length=MAX_TAGS)] = [],  # noqa: B006
    caller: Text = "",
    since: AwareDatetime | None = None,
    until: AwareDatetime | None = None,
    stuck: bool = False,
    session_id: Text = "",
    origin: Text = "",
    q: Annotated[str, Query(max_length=1000, include_in_schema=False)] = "",
    glance: Annotated[bool, Query(include_in_schema=False)] = False,
    cursor: Annotated[str | None, Query(pattern=r"^[0-9]{1,15}$")] = None,
    limit: Limit = 50,
) -> Json:
    """Top-level runs, or the children of `parent`, newest first.

    `id` is any part of an id, and `input` is words of the input, or `FIELD=VALUE`.
    """
    service = call.service
    who = await call.who("list")
    among: dict[str, Any]
    if parent is None:
        names = list(service.contracts) if workflow is None else [service.contract(workflow).name]
        among = {"workflow": names, "caller": who.only or caller or None}
    else:
        above, top, _ = await call.reach(parent.replace("%", "%25"), "read")
        if who.is_confined and service.is_discreet(top):
            return Json({"runs": [], "next": None})
        among = {"parent": above.run_id}
    if caller and not who.sees(caller):
        return Json({"runs": [], "next": None})
    among |= {"id": id, "input": parsed_query(input), "tags": tag, "since": since, "until": until}
    among |= {"session_id": session_id or None, "origin": origin or None}
    after = None if cursor is None else int(cursor)
    among |= {"status": status, "stuck": stuck, "after": after, "limit": limit + 1}
    searches: list[dict[str, Any]] = [{"id": q}, {"input": parsed_query(q)}] if q else [{}]
    stored = [
        run for each in searches for run in await in_thread(service.runs.list, **among | each)
    ]
    by_number = {run.number: run for run in map(info_of, stored)}
    found = [by_number[number] for number in sorted(by_number, reverse=True)[: limit + 1]]
    allowed = [run for run in found[:limit] if parent or await call.may_read(listed(run))]
    runs: list[Any] = list(map(listed, allowed))
    if glance:  # for the inspector
        more = await in_thread(service.details.glances, allowed, is_whole=bool(session_id))
        runs = [vars(run) | each for run, each in zip(runs, more, strict=True)]
    return Json({"runs": runs, "next": str(found[-2].number) if len(found) > limit else None})


@router.get("/schedules", **doc(shapes.Schedules))
async def list_schedules(call: Call) -> Json:
    """The schedules that start runs here."""
    if (await call.who("list")).is_confined:
        raise HTTPException(403, "Only an operator may list the schedules.")
    found = await in_thread(call.service.runs.schedules)
    served = [each for each in found if each.workflow in call.service.contracts]
    return Json(shapes.Schedules(schedules=served).model_dump(mode="json"))


@router.get("/runs/{run_id:path}/events", response_class=EventSourceResponse, **STREAM_DOC)
async def stream_events(
    run_id: str,
    call: Call,
    last_event_id: Annotated[int, Header(ge=0, le=MAX_NUMBER)] = 0,
    children: bool = True,
) -> Response:
    """The run's events, as server-sent events, up to its ending."""
    info, top, _ = await call.reach(run_id, "read")
    if await in_thread(call.service.has_streamed_all, info, last_event_id):
        return Response(status_code=204)
    return _streamed(call, info, top, last_event_id, children=children)


def _wants_stream(call: Call) -> bool:
    return "text/event-stream" in call.request.headers.get("accept", "")


def _resumed_after(call: Call) -> int:
    seen = call.request.headers.get("last-event-id", "")
    return int(seen) if seen.isdecimal() and len(seen) < 16 else 0


def _streamed(call: Call, run: RunInfo, top: RunInfo, after: int, **how: bool) -> Response:
    async def messages() -> AsyncIterator[dict[str, Any]]:
        async with aclosing(call.service.follow(run, top, after, **how)) as events:
            async for number, name, data, is_stored, child in events:
                message: dict[str, Any] = {"type": name, "data": data}
                if child:
                    source = data.get("current_agent_name") or child.served or child.workflow
                    message["child"] = {
                        "run_id": child.run_id,
                        "name": source,
                        "id": number if is_stored else None,
                    }
                yield {
                    "data": json_text(message),
                    "id": str(number) if is_stored and not child else None,
                }

    headers = {"X-Run-Id": quote(run.run_id, safe="")}
    return EventSourceResponse(messages(), headers=headers, sep="\n")


@router.post(
    "/runs/{run_id:path}/events", status_code=202, **doc(shapes.ServedRun, 409, body=shapes.Send)
)
async def send_event(run_id: str, call: Call) -> Json:
    """Deliver an event, such as an answer. It is stored before the reply is sent."""
    info, top, who = await call.reach(run_id, "send")
    await call.service.send(info, top, await call.body(shapes.Send), who.name)
    return Json(listed(info), 202)


@router.post("/runs/{run_id:path}/cancel", **doc(shapes.Run, 409))
async def cancel(run_id: str, call: Call) -> Json:
    """End a run and its children for good."""
    info, top, _ = await call.reach(run_id, "cancel")
    return Json(await call.service.cancel(info, top))


@router.post("/runs/{run_id:path}/resume", status_code=202, **doc(shapes.ServedRun, 409, 429))
async def resume(run_id: str, call: Call) -> Json:
    """Try a failed run again, from where it failed."""
    info, *_ = await call.reach(run_id, "resume")
    return Json(listed(await call.service.resume(info)), 202)


@router.post(
    "/runs/{run_id:path}/fork",
    status_code=202,
    **doc(shapes.ServedRun, 409, 429, body=shapes.Fork),
)
async def fork(run_id: str, call: Call) -> Json:
    """Start a copy of a run from one of its steps."""
    info, top, who = await call.reach(run_id, "fork")
    how = await call.body(shapes.Fork)
    if who.is_confined and (how.values or call.service.is_discreet(top)):  # steps trust their store
        raise HTTPException(403, "Only an operator may make this fork.")
    new_id, _ = await call.new_id(top.served or "", how.run_id)
    return Json(listed(await call.service.fork(info, new_id, how)), 202)


@router.get("/runs/{run_id:path}", **doc(shapes.Run))  # last: it matches the paths above too
async def get_run(run_id: str, call: Call, wait: Annotated[float, Query(ge=0, le=60)] = 0) -> Json:
    """A run's status, result, error and open questions; after up to `wait` seconds for its end."""
    info, top, _ = await call.reach(run_id, "read")
    if wait:
        return Json(await call.unless_gone(call.service.settled(info.run_id, top, wait)))
    return Json(await call.service.describe(info.run_id, top))
