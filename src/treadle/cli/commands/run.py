"""`treadle run`: a workflow from a file or a module, journalled."""

import inspect
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.cli.options import (
    InputOption,
    JournalOption,
    RunIdOption,
    TagsOption,
    TargetArgument,
    WaitFlag,
    check_fit,
    chosen_journal,
    parsed_object,
    runs_in,
)
from treadle.cli.terminal import JsonFlag
from treadle.support.errors import InputError

if TYPE_CHECKING:
    from treadle.workflow.handler import WorkflowHandler
    from treadle.workflow.workflow import Workflow


def run(
    target: TargetArgument,
    given: InputOption = "{}",
    run_id: RunIdOption = None,
    tags: TagsOption = None,
    session: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Take the next turn of an agent's conversation."),
    ] = None,
    wait: WaitFlag = False,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Run a workflow or an agent, durably."""
    from treadle.cli.attend import attend
    from treadle.cli.target import load_workflow
    from treadle.runs.search import checked_tags
    from treadle.workflow.definition.base import configure

    fields, labels = parsed_object(given, "--input"), checked_tags(tags or ())
    workflow = load_workflow(target)
    if session is not None:
        if "session_id" not in inspect.signature(workflow.run).parameters:
            raise InputError(f"--session is for an agent or a team, and {target} is neither.")
        fields["session_id"] = session
    journal = chosen_journal(journal_path, workflow)
    configure(workflow, journal=journal)

    def begin() -> "WorkflowHandler":
        handler = _start(workflow, run_id, fields)
        if labels:
            runs_in(journal).tag(handler.run_id, *labels)
        return handler

    attend(begin, journal, target, wait=wait, as_json=as_json)


def _start(workflow: "Workflow", run_id: str | None, fields: dict[str, Any]) -> "WorkflowHandler":
    from pydantic import ValidationError

    objects = {"ctx", "start_event", "run_id", "memory"}
    if reserved := objects & inspect.signature(workflow.run).parameters.keys() & fields.keys():
        raise InputError(f"--input can't have a field {min(reserved)!r}: run() uses that name.")
    check_fit(workflow.run, "run", [], {"run_id": run_id, **fields}, "--input JSON")
    try:
        return workflow.run(run_id=run_id, **fields)
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f"--input has a wrong {problem['loc'][0]}: {problem['msg']}.") from None
