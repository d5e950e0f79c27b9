"""The `treadle` command. A command imports what it needs when it runs, so `--help` is quick."""

import io
import sys

import typer

from treadle.cli.commands import (
    chat,
    documents,
    draw,
    evaluate,
    mcp,
    migrate,
    packs,
    production,
    research,
    run,
    runs,
    serve,
    sessions,
    worker,
)
from treadle.cli.terminal import tell
from treadle.support.errors import TreadleError

app = typer.Typer(
    help="Durable agent workflows over your own documents.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(research.research)
app.command()(chat.chat)
app.command("eval")(evaluate.evaluate)
app.command()(documents.index)
app.command()(documents.search)
app.command()(run.run)
app.add_typer(runs.app, name="runs")
app.add_typer(production.schedules, name="schedules")
app.add_typer(sessions.app, name="sessions")
app.command()(draw.draw)
app.command()(serve.serve)
app.command()(mcp.mcp)
app.command()(worker.worker)
app.add_typer(packs.app, name="packs")
app.command()(migrate.migrate)


def main() -> None:
    """Run a command. Exit 0 on success, 1 on failure, 2 on wrong usage and 130 on Ctrl-C."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a console may lack a document's script
    try:
        app(prog_name="treadle")
    except (TreadleError, OSError) as error:
        tell(f"Error: {error}")
        sys.exit(1)
