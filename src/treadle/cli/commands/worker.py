"""`treadle worker`: one of the processes that drive a cluster's runs."""

import asyncio
import logging
import signal
from typing import Annotated

import typer

from treadle.cli.options import GRACE_SECONDS, TARGET, GraceOption, NoCheckFlag, chosen_journal
from treadle.cli.terminal import leave, tell


def worker(
    targets: Annotated[
        list[str], typer.Argument(metavar=TARGET, help="As given to `treadle serve`.")
    ],
    journal_url: Annotated[
        str, typer.Option("--journal", metavar="URL", help="The cluster's postgresql:// URL.")
    ],
    temporal: Annotated[
        str,
        typer.Option(metavar="HOST:PORT", help="Temporal's address. Add /NAMESPACE for another."),
    ],
    concurrency: Annotated[
        int, typer.Option(metavar="N", min=1, help="Drive at most N runs at once.")
    ] = 20,
    no_check: NoCheckFlag = False,
    grace: GraceOption = GRACE_SECONDS,
) -> None:
    """Drive the runs of a cluster, on Temporal and Postgres."""
    from treadle.cli.target import load_named
    from treadle.cluster.worker import Worker

    workflows = load_named(targets)
    journal = chosen_journal(journal_url)
    ready = f"Working on {', '.join(workflows)}, for {journal} and Temporal at {temporal}."

    async def work() -> int:
        worker, code = Worker(journal, workflows, temporal, concurrency, checks=not no_check), 0

        def stop(number: int, _: object) -> None:
            nonlocal code
            code = 130 if number == signal.SIGINT else 0
            signal.signal(number, signal.SIG_DFL)  # a second one ends the process at once
            worker.stop()
            tell(f"Stopping. Running steps have {grace:g} s to finish.")

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        await worker.run(grace, lambda: tell(ready))
        return code

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    code = asyncio.Runner().run(work())
    tell("Stopped. Unfinished runs go on with other workers.")
    leave(code)
