"""The inspector's routes. Only the page's own scripts call them, so they are not public.

The page and its assets hold nothing of any run, and need no token.
"""

from importlib.resources import files
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response
from pydantic import BaseModel

from treadle.journal.protocol import RunInfo
from treadle.runs import answers
from treadle.server import shapes
from treadle.server.calls import MAX_NUMBER, Call, Json, Limit
from treadle.server.guard import invalid
from treadle.server.inspector.markdown import rendered
from treadle.server.inspector.sources import Cited, Library, source_of
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError

_STATIC = files(__package__) / "static"
_ASSETS = {asset.name: asset for asset in _STATIC.iterdir() if asset.is_file()}
_ASSETS |= {f"chat/{asset.name}": asset for asset in (_STATIC / "chat").iterdir()}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}

Step = Annotated[int | None, Query(ge=1, le=MAX_NUMBER)]
Position = Annotated[int | None, Query(ge=0, le=MAX_NUMBER)]

router = APIRouter(include_in_schema=False)


@router.get("/")
def page() -> Response:
    return asset("index.html")


@router.get("/inspector/chat/{name}")
def chat_asset(name: str) -> Response:
    return asset(f"chat/{name}")


@router.get("/inspector/{name}")
def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404, f"The inspector has no file {name!r}.")
    kind = _TYPES.get(name.rpartition(".")[2])
    return Response(_ASSETS[name].read_bytes(), media_type=kind, headers=_HEADERS)


async def _inspected(call: Call, run_id: str) -> RunInfo:
    """What a run's steps did holds its prompts, and any text that a guard or a hook withheld."""
    run, _, who = await call.reach(run_id, "read")
    if who.is_confined:
        raise HTTPException(403, "Only an operator may look inside a run.")
    return run


@router.get("/inspector/runs/{run_id:path}/timeline")
async def timeline(
    run_id: str, call: Call, start: Position = None, limit: Limit = 100, everything: bool = False
) -> Json:
    run = await _inspected(call, run_id)
    return Json(
        await in_thread(call.service.details.timeline, run.run_id, start, limit, everything)
    )


@router.get("/inspector/runs/{run_id:path}/steps")
async def steps(
    run_id: str, call: Call, start: Position = None, limit: Limit = 100, only: str | None = None
) -> Json:
    run = await _inspected(call, run_id)
    return Json(await in_thread(call.service.details.steps, run.run_id, start, limit, only))


@router.get("/inspector/runs/{run_id:path}/state")
async def state(run_id: str, call: Call, step: Step = None) -> Json:
    run = await _inspected(call, run_id)
    try:
        return Json(await in_thread(call.service.details.state, run.run_id, step))
    except InputError as error:
        raise invalid(str(error), "query", "step") from None


@router.get("/inspector/runs/{run_id:path}/request")
async def request(
    run_id: str, call: Call, place: Annotated[str, Query(pattern=r"^\d{1,15}(-\d{1,15}){1,100}$")]
) -> Json:
    run, numbers = await _inspected(call, run_id), [*map(int, place.split("-"))]
    return Json({"request": await in_thread(call.service.details.request, run.run_id, numbers)})


@router.post("/inspector/runs/{run_id:path}/doubt")
async def doubt(run_id: str, call: Call) -> Json:
    run, how = await _inspected(call, run_id), await call.body(shapes.Fork)
    fork = run.run_id, how.step, how.before, [*how.values]
    return Json({"text": await in_thread(call.service.details.doubt, *fork)})


class _Text(BaseModel):
    text: str


@router.post("/inspector/markdown")
async def markdown(call: Call) -> Json:
    await call.who("list")
    return Json(await in_thread(rendered, (await call.body(_Text)).text))


async def _library(call: Call, name: str) -> Library:
    """Whoever may ask about the documents may see them."""
    await call.new_id(name, None)
    if (library := call.service.contract(name).library) is None:
        raise HTTPException(404, f"{name!r} has no documents.")
    return library


@router.get("/inspector/documents/{name}")
async def documents(name: str, call: Call) -> Json:
    return Json((await _library(call, name)).status())


@router.post("/inspector/documents/{name}/source")
async def source(name: str, call: Call) -> Json:
    library = await _library(call, name)
    return Json(await in_thread(source_of, library.index, await call.body(Cited)))


@router.get("/inspector/runs/{run_id:path}/answer")
async def answer(run_id: str, call: Call, question_id: str) -> Json:
    run, *_ = await call.reach(run_id, "read")
    said = await in_thread(answers.outcome, call.service.journal, run.run_id, question_id)
    return Json({"text": said})


@router.get("/inspector/runs/{run_id:path}/graph")
async def graph(run_id: str, call: Call) -> Json:
    run = await _inspected(call, run_id)
    contract = call.service.contracts.get(run.served or "")
    return Json(
        await in_thread(call.service.details.graph, run.run_id, contract and contract.graph)
    )
