"""The ASGI app: the routes behind their guard, and errors as replies."""

import logging
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from importlib.metadata import version
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.middleware.cors import CORSMiddleware
from starlette.types import Receive, Scope, Send

from treadle.journal.protocol import RunEndedError, UnknownRunError
from treadle.runs.answers import ConflictError
from treadle.server import guard, sessions
from treadle.server.access import Access
from treadle.server.calls import Call, Json
from treadle.server.contract import Contract
from treadle.server.inspector import routes
from treadle.server.openapi import with_workflows
from treadle.server.protocols import ag_ui, mcp, metrics, openai
from treadle.server.routes import router
from treadle.server.service import RETRY_AFTER, Service
from treadle.support.concurrency import in_thread
from treadle.support.errors import ContextSerdeError, InputError, JournalError, TreadleError

_log = logging.getLogger("treadle")


class App(FastAPI):
    def __init__(
        self,
        contracts: Mapping[str, Contract],
        access: Access,
        service: Callable[[], Awaitable[Service]],
        lifespan: Callable[[Any], AbstractAsyncContextManager[None]],
        max_body_bytes: int,
    ) -> None:
        async def check_site(request: Request) -> None:
            access.check_site(request)

        super().__init__(
            title="treadle",
            version=version("treadle"),
            lifespan=lifespan,
            dependencies=[Depends(check_site)],
            openapi_url=None,  # FastAPI's own route would skip the check
            telemetry={"auto_configure": False},
            exception_handlers={RequestValidationError: _invalid, TreadleError: _refused},
        )
        self.contracts, self.access, self.service = contracts, access, service
        self.max_body_bytes = max_body_bytes
        self.add_api_route("/openapi.json", self._document, include_in_schema=False)
        self.include_router(routes.router)
        for each in (sessions, ag_ui, openai, mcp, metrics):
            self.include_router(each.router)
        self.include_router(router)
        if access.origins:
            self.add_middleware(
                CORSMiddleware,
                allow_origins=access.origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                allow_credentials=True,
                expose_headers=["X-Run-Id", "Retry-After"],
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await super().__call__(guard.with_slashes_escaped(scope), receive, send)

    async def _document(self, call: Call) -> Json:
        await call.who("list")
        root = call.request.scope.get("root_path") or "/"
        return Json({**await in_thread(self.openapi), "servers": [{"url": root}]})

    def openapi(self) -> dict[str, Any]:
        if self.openapi_schema is None:
            self.openapi_schema = with_workflows(super().openapi(), self.contracts)
        return self.openapi_schema


async def _invalid(_: Request, error: RequestValidationError) -> Json:
    """Without the input, which may be large or secret."""
    problems = [{key: each[key] for key in ("loc", "msg", "type")} for each in error.errors()]
    return Json({"detail": problems}, 422)


async def _refused(request: Request, error: TreadleError) -> Json:
    if isinstance(error, ConflictError | RunEndedError):
        return Json({"detail": str(error)}, 409)
    if isinstance(error, UnknownRunError):  # its message names the journal
        return Json({"detail": "The run has been erased."}, 404)
    if isinstance(error, InputError | ContextSerdeError):
        return await _invalid(request, guard.invalid(str(error), "body"))
    if not isinstance(error, JournalError):
        raise error
    _log.warning("%s", error)
    detail = "The journal can't be used just now. The server's log says why."
    return Json({"detail": detail}, 503, RETRY_AFTER)
