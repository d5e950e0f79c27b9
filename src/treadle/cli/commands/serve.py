"""`treadle serve`: workflows over HTTP."""

import asyncio
import logging
from functools import partial
from typing import Annotated

import typer

from treadle.cli.commands.research import ModelOption
from treadle.cli.options import (
    GRACE_SECONDS,
    TARGET,
    GraceOption,
    JournalOption,
    NoCheckFlag,
    chosen_journal,
    parsed_span,
)
from treadle.cli.terminal import leave, show, tell

_AT_ONCE = 100


def serve(
    targets: Annotated[
        list[str],
        typer.Argument(
            metavar=f"{TARGET} | FOLDER",
            help="Each is served as its NAME, and a folder as `research` and `search`.",
        ),
    ],
    host: Annotated[
        str, typer.Option("--host", metavar="HOST", help="Beyond loopback, set TREADLE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option("--port", metavar="PORT", min=0, max=65535, help="0 is any free port.")
    ] = 8000,
    journal_path: JournalOption = None,
    temporal: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Temporal's address: leave the runs to `treadle worker`."
        ),
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A name that browsers know the server by. Repeatable."),
    ] = None,
    allow_origin: Annotated[
        list[str] | None,
        typer.Option(metavar="URL", help="Another site whose pages may call it. Repeatable."),
    ] = None,
    allow_system_messages: Annotated[
        bool, typer.Option("--allow-system-messages", help="Let callers send system messages.")
    ] = False,
    model: ModelOption = None,
    concurrency: Annotated[
        int | None,
        typer.Option(
            metavar="N", min=1, help=f"Drive at most N runs at once. Default: {_AT_ONCE}."
        ),
    ] = None,
    max_runs: Annotated[
        int, typer.Option(metavar="N", min=1, help="Refuse starts while N are running or queued.")
    ] = 10_000,
    retention: Annotated[
        str | None, typer.Option(metavar="AGE", help="Erase runs that ended this long ago: 30d.")
    ] = None,
    no_check: NoCheckFlag = False,
    grace: GraceOption = GRACE_SECONDS,
) -> None:
    """Serve workflows, agents or a folder's research over HTTP, with an inspector."""
    from treadle.cli.target import load_named
    from treadle.server.server import WorkflowServer, own_journal, serve_with

    if concurrency and temporal:
        raise typer.BadParameter("with --temporal, give --concurrency to `treadle worker`.")
    workflows, dispatch = load_named(targets, model), None
    own = own_journal(workflows) if journal_path is None else None
    journal = own or chosen_journal(journal_path)
    server = WorkflowServer(
        journal,
        allowed_hosts=allow_host or (),
        allowed_origins=allow_origin or (),
        allow_system_messages=allow_system_messages,
        concurrency=concurrency or _AT_ONCE,
        max_runs=max_runs,
        grace=grace,
        retention=None if retention is None else parsed_span(retention, "--retention"),
        check_runs=not (no_check or temporal),  # a cluster's workers have the code that counts
    )
    for name, workflow in workflows.items():
        server.add_workflow(name, workflow)
    if temporal is not None:
        from treadle.cluster.dispatcher import TemporalDispatcher

        dispatch = partial(TemporalDispatcher, address=temporal)

    def announce(url: str) -> None:
        show(f"Serving {', '.join(workflows)} at {url}")
        tell(f"Runs are kept in {journal}.")

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    code = 0
    try:
        asyncio.Runner().run(serve_with(server, host, port, announce, dispatch))
    except KeyboardInterrupt:
        code = 130
    tell("Stopped. Unfinished runs go on when the server is started again.")
    leave(code)
