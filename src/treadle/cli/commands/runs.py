"""`treadle runs`: look at the runs in a journal, and act on them."""

import re
import time
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from treadle.cli.options import (
    TARGET,
    JournalOption,
    RunArgument,
    WaitFlag,
    chosen_journal,
    command,
    parsed_object,
    parsed_settings,
)
from treadle.cli.terminal import JsonFlag, show, show_json, tell
from treadle.support.errors import InputError, ReplayError

if TYPE_CHECKING:
    from treadle.journal.protocol import Journal
    from treadle.workflow.workflow import Workflow

app = typer.Typer(
    help="List, inspect, answer, resume, cancel, fork and erase runs.", no_args_is_help=True
)

CodeArgument = Annotated[
    str | None,
    typer.Argument(metavar=TARGET, help="The run's workflow: a journal names no code to import."),
]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@app.command("list")
def list_runs(
    status: Annotated[
        Literal["running", "waiting", "completed", "failed", "cancelled"] | None,
        typer.Option(help="Only runs with this status."),
    ] = None,
    children: Annotated[bool, typer.Option("--children", help="Child runs too.")] = False,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List runs, newest first."""
    from treadle.cli.report import run_table
    from treadle.runs.history import facts
    from treadle.support.paths import default_journal

    journal = chosen_journal(journal_path)
    is_unused = journal_path is None and not default_journal().exists()
    runs = [] if is_unused else journal.list(status=status, top=not children)
    if as_json:
        show_json([facts(run) for run in runs])
    elif runs:
        show(run_table(runs))
    else:
        hint = "" if journal_path else " For a workflow with a journal of its own, give --journal."
        tell(f"There are no {f'{status} ' if status else ''}runs in {journal}.{hint}")


@app.command("show")
def show_run(
    run_id: RunArgument,
    last: Annotated[
        int, typer.Option(min=0, metavar="N", help="Lines of the timeline, or 0 for all.")
    ] = 100,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a run's timeline, state and result, and what it waits for."""
    from treadle.cli.report import run_report
    from treadle.journal.family import descendants
    from treadle.runs import history
    from treadle.runs.summary import summary_of
    from treadle.runs.timeline import Timeline

    journal = chosen_journal(journal_path)
    if as_json:
        children = [history.facts(child) for child in descendants(journal, run_id)]
        timeline = Timeline(journal, run_id).to_json()
        show_json({**summary_of(journal, run_id), "children": children, **timeline})
    else:
        show(run_report(journal, run_id, last))


@app.command()
def resume(
    run_id: RunArgument,
    target: CodeArgument = None,
    wait: WaitFlag = False,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Go on with a run that was interrupted, is waiting, or failed."""
    from treadle.cli.attend import attend
    from treadle.runs import history

    target, workflow, journal = _code_for(run_id, target, journal_path)
    root = history.root_of(journal, run_id)
    if root.run_id != run_id:
        raise InputError(f"Run {run_id!r} is a child run. Resume {root.run_id!r}, which drives it.")
    attend(lambda: workflow.resume(run_id), journal, target, wait=wait, as_json=as_json)


def _code_for(
    run_id: str, target: str | None, journal_path: str | None
) -> tuple[str, "Workflow", "Journal"]:
    from treadle.cli.target import load_workflow, pack_target
    from treadle.packs.catalogue import how_to_continue
    from treadle.workflow.definition.base import configure

    if target is None:
        name = chosen_journal(journal_path).info(run_id).workflow
        if how := how_to_continue(name, run_id):
            raise InputError(f"To go on with run {run_id!r}, {how}.")
        if (target := pack_target(name)) is None:
            raise InputError(
                f"Run {run_id!r} is one of {name}. A journal names no code to import, so give "
                f"{TARGET} after the run's id."
            )
    workflow = load_workflow(target)
    journal = chosen_journal(journal_path, workflow)
    configure(workflow, journal=journal)
    return target, workflow, journal


@app.command()
def respond(
    run_id: RunArgument,
    text: Annotated[str | None, typer.Argument(metavar="TEXT", help="The answer.")] = None,
    data: Annotated[str | None, typer.Option(metavar="JSON", help="The answer's fields.")] = None,
    event_type: Annotated[
        str | None, typer.Option("--type", metavar="NAME", help="Its class, if several would do.")
    ] = None,
    question: Annotated[
        str | None, typer.Option(metavar="ID", help="Which question, if several are open.")
    ] = None,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a question of a run, or of one of its children."""
    from treadle.runs import answers, history

    if text is None and data is None and event_type is None:
        raise typer.BadParameter("give the answer as TEXT or with --data.")
    fields = None if data is None else parsed_object(data, "--data")
    journal = chosen_journal(journal_path)
    root = history.root_of(journal, run_id)
    asked = answers.respond(
        journal, run_id, text, fields, event_type=event_type, question_id=question
    )
    if as_json:
        show_json({"run_id": asked.run_id, "question_id": asked.id, "owner": root.owner})
    else:
        show(f"Answered {asked.id}.")
    if root.served and not root.owner:
        tell(f"The run goes on wherever {root.served!r} is served.")
    elif not root.owner:
        from treadle.packs.catalogue import how_to_continue

        how = command(journal, "resume", root.run_id, TARGET)
        how = how_to_continue(root.workflow, root.run_id) or how
        tell(f"No process drives the run. To go on: {how}")


@app.command()
def cancel(
    run_id: RunArgument, journal_path: JournalOption = None, as_json: JsonFlag = False
) -> None:
    """End a run and its children for good."""
    from treadle.runs import control

    journal = chosen_journal(journal_path)
    ended = control.cancel(journal, run_id)
    if as_json:
        show_json({"cancelled": ended})
    else:
        show("\n".join(f"Cancelled {run}." for run in ended) or "The run had just completed.")


@app.command()
def fork(
    run_id: RunArgument,
    target: CodeArgument = None,
    after: Annotated[
        int | None, typer.Option(metavar="N", help="Start after step N, as `show` numbers it.")
    ] = None,
    before: Annotated[
        int | None, typer.Option(metavar="N", help="Start before step N, so that it runs again.")
    ] = None,
    changes: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="Change the state: JSON, or text."),
    ] = None,
    new_id: Annotated[
        str | None, typer.Option("--run-id", metavar="ID", help="Name the new run.")
    ] = None,
    wait: WaitFlag = False,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Start a new run from a step of another."""
    from treadle.cli.attend import attend
    from treadle.runs import control
    from treadle.workflow.handler import WorkflowHandler

    number = after if before is None else before
    if number is None or None not in (after, before):
        raise typer.BadParameter("give either --after N or --before N.")
    values = parsed_settings(changes)
    target, workflow, journal = _code_for(run_id, target, journal_path)

    def begin() -> WorkflowHandler:
        copy = control.fork(
            journal,
            run_id,
            workflow,
            number,
            before=after is None,
            values=values,
            new_id=new_id,
        )
        try:
            return workflow.resume(copy)
        except ReplayError:  # the code doesn't fit, and nothing has run
            journal.erase([copy])
            raise

    attend(begin, journal, target, wait=wait, as_json=as_json)


@app.command()
def prune(
    run_ids: Annotated[
        list[str] | None, typer.Argument(metavar="RUN", help="The runs to erase.")
    ] = None,
    older_than: Annotated[
        str | None,
        typer.Option(metavar="AGE", help="Erase the runs that ended this long ago, such as 30d."),
    ] = None,
    failed: Annotated[
        bool, typer.Option("--failed", help="By age, also failed runs, which could be resumed.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Erase runs and their children from the journal."""
    from treadle.runs import control

    if bool(run_ids) == (older_than is not None):
        raise typer.BadParameter("give either run ids or --older-than AGE.")
    journal = chosen_journal(journal_path)
    if older_than is None:
        runs = control.with_descendants(journal, run_ids or ())
    else:
        runs = control.ended_before(journal, time.time() - _seconds(older_than), failed=failed)
    ids = [run.run_id for run in runs]
    if ids and not dry_run:
        journal.erase(ids)
    if as_json:
        show_json({"erased": ids, "dry_run": dry_run})
    else:
        verb = "Would erase" if dry_run else "Erased"
        show("\n".join(f"{verb} {run_id}." for run_id in ids) or "No run ended that long ago.")


def _seconds(age: str) -> float:
    if not (found := re.fullmatch(r"(\d+(?:\.\d+)?)([smhdw])", age)):
        raise InputError(f"--older-than is a number and s, m, h, d or w, such as 30d, not {age!r}.")
    return float(found[1]) * _UNITS[found[2]]
