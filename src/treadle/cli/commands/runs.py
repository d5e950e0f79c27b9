"""`treadle runs`: look at the runs in a journal, and act on them."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from treadle.cli.options import (
    TARGET,
    InputOption,
    JournalOption,
    PriorityOption,
    RunArgument,
    RunIdOption,
    TagsOption,
    TargetArgument,
    WaitFlag,
    chosen_journal,
    command,
    parsed_moment,
    parsed_object,
    parsed_settings,
    parsed_span,
    runs_in,
)
from treadle.cli.terminal import JsonFlag, show, show_json, tell
from treadle.support.errors import InputError, ReplayError

if TYPE_CHECKING:
    from treadle.journal.protocol import Journal
    from treadle.workflow.workflow import Workflow

app = typer.Typer(
    help="Find, inspect, answer, resume, fork, check and erase runs.", no_args_is_help=True
)

CodeArgument = Annotated[
    str | None,
    typer.Argument(metavar=TARGET, help="The run's workflow: a journal names no code to import."),
]


@app.command("list")
def list_runs(
    status: Annotated[
        Literal["running", "waiting", "completed", "failed", "cancelled"] | None,
        typer.Option(help="Only runs with this status."),
    ] = None,
    part: Annotated[str, typer.Option("--id", metavar="PART", help="A part of the id.")] = "",
    given: Annotated[
        str, typer.Option("--input", metavar="TEXT", help="Words in the input, or FIELD=VALUE.")
    ] = "",
    tags: Annotated[
        list[str] | None, typer.Option("--tag", metavar="TAG", help="With this tag. Repeatable.")
    ] = None,
    caller: Annotated[str | None, typer.Option(metavar="NAME", help="This caller's.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="TIME", help="Started since: 2027-03-28, or 2d ago.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Started before.")] = None,
    stuck: Annotated[bool, typer.Option("--stuck", help="Those that have a problem.")] = False,
    limit: Annotated[int | None, typer.Option(metavar="N", min=1, help="The newest N.")] = None,
    children: Annotated[bool, typer.Option("--children", help="Child runs too.")] = False,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List runs, newest first."""
    from treadle.cli.report import run_table
    from treadle.runs.history import facts
    from treadle.runs.search import parsed_query
    from treadle.runs.stored_run import info_of
    from treadle.support.paths import default_journal

    journal = chosen_journal(journal_path)
    is_unused = journal_path is None and not default_journal().exists()
    filters: dict[str, Any] = {"id": part, "input": parsed_query(given), "tags": tags or ()}
    filters |= {"since": parsed_moment(since, "--since"), "until": parsed_moment(until, "--until")}
    filters |= {"caller": caller, "stuck": stuck}
    how: dict[str, Any] = {"status": status, "children": children, "limit": limit}
    runs = [] if is_unused else [*map(info_of, runs_in(journal).list(**filters, **how))]
    if as_json:
        show_json([facts(run) for run in runs])
    elif runs:
        show(run_table(runs))
    else:
        hint = "" if journal_path else " For a workflow with a journal of its own, give --journal."
        kind = "such " if any(filters.values()) else f"{status} " if status else ""
        tell(f"There are no {kind}runs in {journal}.{hint}")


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

    journal = chosen_journal(journal_path)
    if as_json:
        show_json(runs_in(journal).get(run_id).to_json(timeline=True))
    else:
        show(run_report(journal, run_id, last))


@app.command()
def start(
    target: TargetArgument,
    given: InputOption = "{}",
    at: Annotated[
        str | None, typer.Option(metavar="TIME", help="When: 2027-03-28T09:00, or in 2h.")
    ] = None,
    priority: PriorityOption = 0,
    tags: TagsOption = None,
    run_id: RunIdOption = None,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Store a run for the server that serves NAME, to begin now or later."""
    from treadle.cli.target import load_workflow

    fields, when = parsed_object(given, "--input"), parsed_moment(at, "--at")
    workflow, name = load_workflow(target), target.rpartition(":")[2]
    how: dict[str, Any] = {"start_at": when, "priority": priority, "tags": tags or ()}
    runs = runs_in(chosen_journal(journal_path, workflow))
    run = runs.start(workflow, fields, name=name, run_id=run_id, **how)
    show_json(run.to_json()) if as_json else show(run.run_id)
    tell(f"The run is driven wherever {name!r} is served.")


@app.command()
def tag(
    run_id: RunArgument,
    tags: Annotated[list[str], typer.Argument(metavar="TAG", help="The tags to add.")],
    remove: Annotated[bool, typer.Option("--remove", help="Take them off instead.")] = False,
    journal_path: JournalOption = None,
) -> None:
    """Tag a run, to find it by."""
    runs = runs_in(chosen_journal(journal_path))
    runs.tag(run_id, remove=tags) if remove else runs.tag(run_id, *tags)
    show(" ".join(runs.get(run_id).tags))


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
    from treadle.runs import history

    if text is None and data is None and event_type is None:
        raise typer.BadParameter("give the answer as TEXT or with --data.")
    fields = None if data is None else parsed_object(data, "--data")
    journal = chosen_journal(journal_path)
    root = history.root_of(journal, run_id)
    asked = runs_in(journal).answer(
        run_id, text, fields, event_type=event_type, question_id=question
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
    ended = runs_in(chosen_journal(journal_path)).cancel(run_id)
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
    from treadle.workflow.handler import WorkflowHandler

    if (after is None) == (before is None):
        raise typer.BadParameter("give either --after N or --before N.")
    values = parsed_settings(changes)
    target, workflow, journal = _code_for(run_id, target, journal_path)

    def begin() -> WorkflowHandler:
        how: dict[str, Any] = {"after": after, "before": before, "values": values}
        copy = runs_in(journal).fork(run_id, workflow, new_id=new_id, served=False, **how).run_id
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
    caller: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Erase this caller's runs, sessions and memories."),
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

    if [bool(run_ids), older_than is not None, caller is not None].count(True) != 1:
        raise typer.BadParameter("give either run ids, --older-than AGE or --caller NAME.")
    journal = chosen_journal(journal_path)
    runs, nothing = runs_in(journal), "No run ended that long ago."
    if older_than is not None:
        ids = runs.prune(parsed_span(older_than, "--older-than"), failed=failed, dry_run=dry_run)
    elif caller is not None:
        theirs = runs.list(caller=caller, children=True, limit=None) if dry_run else []
        ids = [run.run_id for run in theirs] if dry_run else runs.erase_caller(caller)
        nothing = f"{caller} has no runs." + " Any sessions and memories are erased." * (
            not dry_run
        )
    else:
        ids = [run.run_id for run in control.with_descendants(journal, run_ids or ())]
        ids = ids if dry_run else runs.erase(*run_ids or ())
    if as_json:
        show_json({"erased": ids, "dry_run": dry_run})
    else:
        verb = "Would erase" if dry_run else "Erased"
        show("\n".join(f"{verb} {run_id}." for run_id in ids) or nothing)
