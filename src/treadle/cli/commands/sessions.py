"""`treadle sessions`: the conversations in a journal."""

from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from treadle.cli.options import JournalOption, chosen_journal
from treadle.cli.terminal import JsonFlag, show, show_json, tell
from treadle.support.errors import InputError

if TYPE_CHECKING:
    from treadle.journal.protocol import Journal, SessionInfo

app = typer.Typer(help="List, read and erase conversations.", no_args_is_help=True)

SessionArgument = Annotated[str, typer.Argument(metavar="SESSION", help="The session's id.")]


@app.command("list")
def list_sessions(
    caller: Annotated[str | None, typer.Option(metavar="NAME", help="Only this caller's.")] = None,
    journal_path: JournalOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List sessions, newest first."""
    from treadle.runs.conversations import facts, find_all

    find_all(journal := chosen_journal(journal_path))
    found = [facts(session) for session in journal.sessions(caller=caller)]
    if as_json:
        return show_json(found)
    for each in found:
        began = f"{datetime.fromtimestamp(each['created']):%Y-%m-%d %H:%M}"
        show("  ".join(filter(None, [each["session_id"], each["workflow"], began, each["caller"]])))
    if not found:
        tell(f"There are no sessions in {journal}.")


@app.command("show")
def show_session(
    session_id: SessionArgument, journal_path: JournalOption = None, as_json: JsonFlag = False
) -> None:
    """Show a session's messages."""
    from treadle.runs.conversations import described

    journal = chosen_journal(journal_path)
    session = described(journal, _found(journal, session_id))
    if as_json:
        return show_json(session)
    for message in session["messages"]:
        calls = (f"{c['tool_name']}({c['tool_kwargs']})" for c in message.get("tool_calls", ()))
        show(f"{message['role']}: {' '.join(filter(None, [message['content'], *calls]))}")
    for run_id in session["open_runs"]:
        tell(f"Run {run_id!r} is still open.")


@app.command()
def erase(session_id: SessionArgument, journal_path: JournalOption = None) -> None:
    """Erase a session and its runs."""
    from treadle.runs import conversations

    journal = chosen_journal(journal_path)
    runs = conversations.erase(journal, _found(journal, session_id))
    show(f"Erased {session_id}, and its {len(runs):,} run{'s' * (len(runs) != 1)}.")


def _found(journal: "Journal", session_id: str) -> "SessionInfo":
    from treadle.workflow.runtime.sessions import find_session

    if (session := find_session(journal, session_id)) is None:
        raise InputError(
            f"There is no session {session_id!r} in {journal}. Check the id and the journal."
        )
    return session
