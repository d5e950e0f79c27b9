"""`treadle chat`: questions about a folder, each understood in the light of those before."""

import re
import shlex
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated
from uuid import uuid4

import typer

from treadle.cli.commands.documents import PathArgument, synced_index
from treadle.cli.commands.research import ModelOption, follow, show_report
from treadle.cli.options import chosen_journal
from treadle.cli.terminal import leave, show, tell
from treadle.support.errors import InputError, TreadleError

if TYPE_CHECKING:
    from pathlib import Path

    from treadle.models.messages import ChatMessage
    from treadle.packs.builtin.research import ResearchPack, ResearchReport

_REMEMBERED = 3  # exchanges; each question is kept as restated, so it carries the earlier ones
_ANSWER_LENGTH = 600  # characters of each answer that are remembered


class Session:
    """A conversation: the research runs in the default journal whose ids bear its name."""

    def __init__(self, name: str, folder: "Path") -> None:
        from treadle.evaluation.run import stored_runs
        from treadle.packs.builtin.research import ResearchReport
        from treadle.runs import history

        if not re.fullmatch(r"[\w-]{1,64}", name):
            raise InputError("--session takes up to 64 letters, digits, - and _, such as tax-2024.")
        self._journal = journal = chosen_journal(None)
        self._prefix = f"chat.{name}.{sha256(bytes(folder)).hexdigest()[:8]}."
        self.reports: deque[ResearchReport] = deque(maxlen=_REMEMBERED)
        self.last_run: str | None = None
        for last in stored_runs(journal, f"chat.{name}.", limit=1):
            if not last.run_id.startswith(self._prefix):
                raise InputError(
                    f"Session {name!r} is about another folder. Name that folder, or choose "
                    "another --session."
                )
            self.last_run = last.run_id
            runs = journal.list(
                prefix=self._prefix, status="completed", top=True, limit=_REMEMBERED
            )
            for run in reversed(runs):
                stored = history.outcome(history.state_of(journal, run.run_id))["result"]
                self.reports.append(ResearchReport.model_validate(stored))

    def ask(self, pack: "ResearchPack", question: str) -> "ResearchReport":
        """Answer the next question, in a run of its own."""
        from treadle.cli.foreground import run_in_foreground

        self.last_run = self._prefix + uuid4().hex[:8]
        report = run_in_foreground(follow(pack, question, self.last_run, self._history()))
        self.reports.append(report)
        return report

    def drop_unfinished(self) -> bool:
        """Cancel the last run if it was cut off, and say whether it was."""
        from treadle.evaluation.run import stored_runs
        from treadle.runs import control

        for run in stored_runs(self._journal, self.last_run, limit=1) if self.last_run else ():
            if run.status == "running" and run.owner is None:
                return bool(control.cancel(self._journal, run.run_id))
        return False

    def _history(self) -> "list[ChatMessage]":
        from treadle.evaluation.answers import without_marks
        from treadle.models.messages import ChatMessage

        return [
            ChatMessage(text, role=role)
            for report in self.reports
            for role, text in (
                ("user", report.searched_for or report.question),
                ("assistant", without_marks(report.answer)[:_ANSWER_LENGTH]),
            )
        ]


def chat(
    path: PathArgument,
    model: ModelOption = None,
    name: Annotated[
        str | None,
        typer.Option(
            "--session", metavar="NAME", help="Name the conversation, or resume the one so named."
        ),
    ] = None,
) -> None:
    """Ask question after question about a folder's documents."""
    from treadle.models.registry import resolve_llm
    from treadle.packs.builtin.research import ResearchPack
    from treadle.retrieval.readers.files import existing
    from treadle.support.paths import default_journal

    folder, llm = existing(path), resolve_llm(model)
    name = uuid4().hex[:8] if name is None else name
    session = Session(name, folder)
    pack = ResearchPack(synced_index(path)[0], llm, default_journal())
    for report in session.reports:
        tell(f"> {report.question}\n{report.answer}\n")
    if session.drop_unfinished():
        tell("The last question was cut off before its answer. Ask it again if you want it.")

    again = ["treadle", "chat", path, *(("--model", model) if model else ()), "--session", name]
    how_to_resume = f"To resume: {shlex.join(again)}"
    try:
        answered = [_answer(session, pack, question) for question in _questions()]
    except KeyboardInterrupt:
        tell(f"\n{how_to_resume}" if session.reports else "")
        leave(130)
    if session.reports:
        tell(how_to_resume)
    if not (all(answered) or sys.stdin.isatty()):
        raise typer.Exit(1)


def _answer(session: Session, pack: "ResearchPack", question: str) -> bool:
    """Show the answer, or why there is none. At a terminal, Ctrl-C ends only this question."""
    try:
        show_report(session.ask(pack, question))
    except Exception as error:  # noqa: BLE001 - it ends one question, not the chat
        kind = "" if isinstance(error, TreadleError) else f"{type(error).__name__}: "
        tell(f"Error: {kind}{error}\n")
        return False
    except KeyboardInterrupt:
        session.drop_unfinished()
        if not sys.stdin.isatty():
            raise
        tell("\nStopped. That question is dropped.\n")
        return False
    show("")
    return True


def _questions() -> Iterator[str]:
    """Each line of the input that is not blank."""
    is_typed = sys.stdin.isatty()
    if is_typed:
        with suppress(ImportError):  # Windows's console edits lines itself
            import readline  # noqa: F401 (gives `input` its editing keys)
        tell("Ask about the documents. Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if is_typed and sys.stdout.isatty() else "")
        except EOFError:
            return tell("", end="\n" * is_typed)
        if question := line.strip().encode(errors="replace").decode():
            if not is_typed:
                tell(f"> {question:.200}")
            yield question
