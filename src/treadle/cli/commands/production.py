"""The commands for a journal that is kept for long: trying new code on its runs, its schedules, and
looking after its data."""

import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from treadle.cli.commands.runs import app as runs
from treadle.cli.options import (
    TARGET,
    InputOption,
    JournalOption,
    PriorityOption,
    RunArgument,
    TagsOption,
    TargetArgument,
    chosen_journal,
    parsed_object,
    runs_in,
)
from treadle.cli.terminal import JsonFlag, leave, show, show_json, table, tell

if TYPE_CHECKING:
    from treadle.runs.schedules import Schedule

schedules = typer.Typer(help="Start runs at set times, on a server.", no_args_is_help=True)

NameArgument = Annotated[str, typer.Argument(metavar="SCHEDULE", help="The schedule's name.")]


@runs.command()
def check(
    targets: Annotated[
        list[str],
        typer.Argument(metavar=TARGET, help="As for `treadle serve`, or a WorkflowServer."),
    ],
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the unfinished runs that would stick under new code. Exits with 1 if there are any.

    Each run is replayed as far as it had come. Nothing is stored and no recorded call is made, but
    a step's code outside recorded calls does run.
    """
    from treadle.cli.foreground import run_in_foreground
    from treadle.cli.report import check_report
    from treadle.cli.target import load_served

    workflows, own = load_served(targets)
    journal = own if own and journal_path is None else chosen_journal(journal_path)
    tell(
        f"Replaying the unfinished runs in {journal}. Nothing is stored and no recorded call is "
        "made, but a step's code outside recorded calls does run."
    )
    with redirect_stdout(sys.stderr):
        report = run_in_foreground(runs_in(journal).check(workflows))
    show_json(asdict(report)) if as_json else show(check_report(report))
    leave(1 if report.stuck else 0)  # a sync step that never came to its place may still be running


@runs.command()
def replay(
    run_id: RunArgument,
    target: TargetArgument,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run changed prompts or models on a past run, and show what differs.

    Models are asked. Tools and other recorded calls are answered from the run's record, and never
    called. Nothing is stored, but a step's code outside recorded calls does run.
    """
    from treadle.cli.foreground import run_in_foreground
    from treadle.cli.target import load_workflow

    workflow = load_workflow(target)
    stored = runs_in(chosen_journal(journal_path, workflow))
    with redirect_stdout(sys.stderr):
        report = run_in_foreground(stored.replay(run_id, workflow))
    if as_json:
        return show_json({"is_same": report.is_same, **asdict(report)})
    show(report.diff())
    tell("Nothing differs." if report.is_same else f"- is run {run_id}, and + is {target}.")


@runs.command()
def case(
    run_ids: Annotated[list[str], typer.Argument(metavar="RUN", help="Completed runs.")],
    answers: Annotated[
        list[str] | None,
        typer.Option("--answer", metavar="TEXT", help="What a right answer states. Repeatable."),
    ] = None,
    journal_path: JournalOption = None,
) -> None:
    """Print past runs as lines for the file of questions of `treadle eval`."""
    from treadle.evaluation.questions import case_of

    stored = runs_in(chosen_journal(journal_path))
    for line in [case_of(stored.get(run_id), answers or ()) for run_id in run_ids]:
        print(json.dumps(line))
    if not answers:
        tell("A right answer must state all of `answers`. Cut it to what counts, or give --answer.")


@runs.command()
def backup(
    to: Annotated[
        str, typer.Argument(metavar="FILE_OR_URL", help="A new file, or an empty database.")
    ],
    journal_path: JournalOption = None,
) -> None:
    """Copy a journal whole, even while it is in use."""
    journal = chosen_journal(journal_path)
    runs_in(journal).backup(to)
    show(f"Copied {journal} to {chosen_journal(to)}.")


@runs.command()
def encrypt(journal_path: JournalOption = None) -> None:
    """Encrypt a journal in place, or change its key, to the first in TREADLE_JOURNAL_KEY."""
    journal = chosen_journal(journal_path)
    count = runs_in(journal).encrypt()
    show(f"Encrypted {count:,} rows. {journal} needs the first key now, and no other.")


@schedules.command()
def add(
    name: NameArgument,
    target: TargetArgument,
    cron: Annotated[str, typer.Argument(metavar="CRON", help="Such as '30 2 * * *', in quotes.")],
    timezone: Annotated[str, typer.Option(metavar="ZONE", help="Such as Europe/Paris.")] = "UTC",
    given: InputOption = "{}",
    missed: Annotated[
        Literal["once", "skip", "all"], typer.Option(help="What to start after downtime.")
    ] = "once",
    overlap: Annotated[
        Literal["skip", "wait", "allow"], typer.Option(help="While the last run is unfinished.")
    ] = "skip",
    priority: PriorityOption = 0,
    tags: TagsOption = None,
    journal_path: JournalOption = None,
) -> None:
    """Add or change a schedule, for the server that serves NAME."""
    from treadle.cli.target import load_workflow
    from treadle.workflow.definition.base import graph_of
    from treadle.workflow.runtime.start import start_event_of

    fields, workflow = parsed_object(given, "--input"), load_workflow(target)
    start_event_of(graph_of(workflow), None, fields)
    made = runs_in(chosen_journal(journal_path, workflow)).schedule(
        name,
        target.rpartition(":")[2],
        cron,
        timezone=timezone,
        input=fields,
        missed=missed,
        overlap=overlap,
        priority=priority,
        tags=tags or (),
    )
    show(f"{name} next starts at {_next(made)}, wherever {made.workflow!r} is served.")


@schedules.command("list")
def list_schedules(journal_path: JournalOption = None, as_json: JsonFlag = False) -> None:
    """List the schedules."""
    journal = chosen_journal(journal_path)
    found = runs_in(journal).schedules()
    if as_json:
        return show_json([asdict(each) | {"next": each.next.isoformat()} for each in found])
    if not found:
        return tell(f"There are no schedules in {journal}.")
    rows = [[s.name, s.workflow, s.cron, s.timezone, _next(s), s.last_run or ""] for s in found]
    show(table([["SCHEDULE", "WORKFLOW", "CRON", "ZONE", "NEXT", "LAST RUN"], *rows]))
    for each in (each for each in found if each.problem):
        tell(f"{each.name} can't start a run. {each.problem}")


@schedules.command()
def remove(name: NameArgument, journal_path: JournalOption = None) -> None:
    """Remove a schedule. The runs that it has started go on."""
    runs_in(chosen_journal(journal_path)).unschedule(name)
    show(f"Removed {name}.")


def _next(schedule: "Schedule") -> str:
    return f"{schedule.next:%Y-%m-%d %H:%M:%S %Z}"
