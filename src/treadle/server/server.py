"""`WorkflowServer`: workflows behind HTTP, from start to stop."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import os
import re
import signal
from collections.abc import AsyncIterator, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Protocol

from treadle.journal import JournalSpec, open_journal
from treadle.journal.memory import MemoryJournal
from treadle.journal.protocol import Journal
from treadle.runs.serving.dispatcher import LocalDispatcher
from treadle.runs.serving.hosting import Dispatcher
from treadle.runs.serving.upkeep import Upkeep
from treadle.support.errors import InputError, MissingExtraError
from treadle.workflow.definition.base import config_of, prepare
from treadle.workflow.workflow import Workflow

if TYPE_CHECKING:  # these need the extra, which is asked for only when a server is made
    from fastapi import FastAPI

    from treadle.server.access import Authorize
    from treadle.server.contract import Contract
    from treadle.server.service import Service

Dispatch = Callable[[Journal, Mapping[str, Workflow]], Dispatcher]

_NEEDED = ("fastapi", "sse_starlette", "uvicorn", "ag_ui", "mcp", "openai", "prometheus_client")

_log = logging.getLogger("treadle")


class HoldsWorkflow(Protocol):
    """What is served by its `workflow`, such as a guarded agent."""

    @property
    def workflow(self) -> Workflow: ...


class WorkflowServer:
    """Serves workflows and agents over HTTP. Call `serve`, or mount `app` in your own.

    Runs are kept in `journal`, a SQLite file or a `postgresql://` URL; without one, in the
    workflows' own, or else in memory. At most `concurrency` runs work at once, and the rest queue;
    one that only waits doesn't count. A start is refused while `max_runs` are working or queued,
    and so is a body over `max_body_bytes`. Running steps get `grace` seconds to finish when the
    server stops.

    `authorize(request, action, run)` gives a `Caller` or a name, or None to refuse; without it,
    callers need `TREADLE_TOKEN`, if that is set. `allowed_hosts` are the names, besides localhost,
    that browsers know the server by, and `allowed_origins` the other sites whose pages may call
    it. A caller's input may hold a system message only with `allow_system_messages`.

    A run is erased once it has been ended for `retention`; by default, never. As it starts, the
    server replays the waiting runs to find those that its code can't go on with, unless
    `check_runs` is False.
    """

    def __init__(
        self,
        journal: JournalSpec | None = None,
        *,
        authorize: Authorize | None = None,
        allowed_hosts: Collection[str] = (),
        allowed_origins: Collection[str] = (),
        allow_system_messages: bool = False,
        concurrency: int = 100,
        max_runs: int = 10_000,
        max_body_bytes: int = 16 * 2**20,
        grace: float = 20.0,
        retention: timedelta | None = None,
        check_runs: bool = True,
    ) -> None:
        if not all(map(find_spec, _NEEDED)):
            raise MissingExtraError("serve")
        from treadle.server.access import Access
        from treadle.server.app import App

        counts = {
            "concurrency": concurrency,
            "max_runs": max_runs,
            "max_body_bytes": max_body_bytes,
        }
        for name, count in counts.items():
            if not (type(count) is int and count >= 1):
                raise InputError(f"{name} is an integer of at least 1, not {count!r}.")
        if not (isinstance(grace, int | float) and grace >= 0):
            raise InputError(f"grace is a number of seconds, not {grace!r}.")
        if not (
            retention is None or (isinstance(retention, timedelta) and retention > timedelta())
        ):
            raise InputError(f"retention is a span such as timedelta(days=30), not {retention!r}.")
        self._retention = retention.total_seconds() if retention else None
        self._checks = check_runs
        self._journal = None if journal is None else open_journal(journal)
        self._access = Access(
            authorize, os.environ.get("TREADLE_TOKEN"), allowed_hosts, allowed_origins
        )
        self._allows_system = allow_system_messages
        self._max_runs, self._grace = max_runs, grace
        self._contracts: dict[str, Contract] = {}
        self._dispatch: Dispatch = partial(LocalDispatcher, limit=concurrency)
        self._starting: asyncio.Task[Service] | None = None
        self._context = contextvars.copy_context()
        self.url: str | None = None
        """Where `serve` listens, once it does."""
        self.app: FastAPI = App(
            self._contracts, self._access, self._service, self.lifespan, max_body_bytes
        )
        """The ASGI app. Mounted in another, it starts with its first request, or `lifespan`."""

    def add_workflow(self, name: str, workflow: Workflow | HoldsWorkflow) -> None:
        """Serve a workflow or an agent as `/workflows/{name}`. Call this before the server starts.

        A caller's input becomes the start event, so an override of `run` is not called. Stored runs
        belong to `name`: keep it from one deployment to the next.
        """
        from treadle.server.contract import Contract

        if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,99}", name)):
            raise InputError(f"A workflow's name is letters, digits, _, - and ., not {name!r}.")
        if not isinstance(workflow, Workflow):
            workflow = getattr(workflow, "workflow", workflow)  # a pack's, or a guarded agent's
        if not isinstance(workflow, Workflow):
            raise InputError(
                f"add_workflow takes a workflow or agent object, not {workflow!r:.80}."
            )
        if name in self._contracts:
            raise InputError(f"Two workflows are named {name!r}. Give one another name.")
        if self._starting:
            raise InputError(f"The server has started. Add {name!r} before it does.")
        prepare(workflow)
        if not type(workflow).run.__module__.startswith("treadle."):
            _log.warning(
                "%s overrides run(), which a server doesn't call: a caller's input becomes the "
                "start event. Move that code to the first step.",
                type(workflow).__name__,
            )
        self._contracts[name] = Contract(name, workflow, self._allows_system)
        self.app.openapi_schema = None

    async def _service(self, context: contextvars.Context | None = None) -> Service:
        """Start, unless that is done. Runs must not inherit the context of some request."""
        loop, task = asyncio.get_running_loop(), self._starting
        if task is None or task.get_loop().is_closed():
            context = context or self._context.copy()
            task = self._starting = loop.create_task(self._start(), context=context)
        try:
            return task.result() if task.done() else await asyncio.shield(task)
        except Exception:
            self._starting = None
            raise

    async def _start(self) -> Service:
        from treadle.server.service import Service

        workflows = workflows_of(self)
        journal = self._journal = self._journal or own_journal(workflows) or MemoryJournal()
        dispatcher = self._dispatch(journal, workflows)
        await dispatcher.start()
        upkeep = Upkeep(journal, workflows, checks=self._checks, retention=self._retention)
        await upkeep.start()
        return Service(journal, self._contracts, dispatcher, upkeep, self._max_runs)

    @asynccontextmanager
    async def lifespan(self, app: object = None) -> AsyncIterator[None]:
        """Drive runs for the block, unfinished ones first, and then give running steps their grace.

        For a mounted `app`: write `FastAPI(lifespan=server.lifespan)`, or put
        `async with server.lifespan():` in your own lifespan.
        """
        service = await self._service(contextvars.copy_context())
        try:
            yield
        finally:
            try:
                await service.stop(self._grace)
            finally:
                self._starting = None

    async def serve(self, host: str = "127.0.0.1", port: int = 8000) -> None:
        """Serve until SIGTERM, Ctrl-C or cancellation. Port 0 is any free one: see `url`.

        A `host` that other machines can reach needs `TREADLE_TOKEN` or `authorize`.
        """
        await serve_with(self, host, port)


async def serve_with(
    server: WorkflowServer,
    host: str,
    port: int,
    on_ready: Callable[[str], object] = str,
    dispatch: Dispatch | None = None,
) -> None:
    """Like `server.serve`. `on_ready` gets the URL, and `dispatch` has runs driven elsewhere."""
    from treadle.server.listening import Http, listen

    def announce() -> None:
        shown = f"[{host}]" if ":" in host else host
        server.url = f"http://{shown}:{listener.getsockname()[1]}"
        on_ready(server.url)

    server._dispatch = dispatch or server._dispatch
    with listen(host, port, is_guarded=server._access.is_guarded) as listener:
        async with server.lifespan():
            stop = partial((await server._service()).stop, server._grace)
            try:
                first = await Http(server.app).answer(listener, announce, stop)
            finally:
                server.url = None
    if first == signal.SIGINT:
        raise KeyboardInterrupt


def workflows_of(server: WorkflowServer) -> dict[str, Workflow]:
    return {name: contract.workflow for name, contract in server._contracts.items()}


def given_journal(server: WorkflowServer) -> Journal | None:
    return server._journal


def own_journal(workflows: Mapping[str, Workflow]) -> Journal | None:
    """The journal that the workflows were made with, if any was."""
    own = {str(each): each for flow in workflows.values() if (each := config_of(flow).journal)}
    if len(own) > 1:
        raise InputError(
            f"The workflows have different journals ({', '.join(own)}), and a server has one. "
            "Name it with --journal, or in WorkflowServer(journal=...)."
        )
    return next(iter(own.values()), None)
