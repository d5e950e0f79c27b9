"""`treadle research`: the research pack, run over a folder."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from textwrap import indent
from typing import TYPE_CHECKING, Annotated
from uuid import uuid4

import typer

from treadle.cli.commands.documents import PathArgument, synced_index
from treadle.cli.options import RunIdOption
from treadle.cli.terminal import Draft, JsonFlag, leave, show, show_json, tell
from treadle.support.errors import InputError

if TYPE_CHECKING:
    from treadle.models.messages import ChatMessage
    from treadle.packs.builtin.research import ResearchCitation, ResearchPack, ResearchReport
    from treadle.workflow.definition.events import Event

ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="SPEC",
        help="local:REPO_OR_PATH, gemini:NAME, openai:NAME, anthropic:NAME or ollama:NAME. "
        "Default: TREADLE_MODEL, or a local model.",
    ),
]


def research(
    path: PathArgument,
    question: Annotated[
        str,
        typer.Argument(metavar="QUESTION", help="What to find out, or a request for a summary."),
    ],
    model: ModelOption = None,
    review: Annotated[
        bool, typer.Option("--review", help="Show the notes and ask before writing.")
    ] = False,
    web: Annotated[
        bool,
        typer.Option("--web", help="Also search the web: with Gemini's own search, or --search."),
    ] = False,
    search: Annotated[
        str | None,
        typer.Option(
            metavar="PROVIDER",
            help="tavily, brave or searxng:URL. Implies --web. Default: TREADLE_SEARCH.",
        ),
    ] = None,
    run_id: RunIdOption = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also save the report as Markdown.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Answer a question about a folder's documents, with citations."""
    from treadle.cli.foreground import run_in_foreground
    from treadle.models.registry import resolve_llm
    from treadle.packs.builtin.research import ResearchPack
    from treadle.packs.builtin.research.pack import checked_question
    from treadle.packs.builtin.research.web import web_retriever
    from treadle.retrieval.readers.files import existing
    from treadle.retrieval.search.retrievers import checked_query
    from treadle.support.paths import default_journal

    existing(path)
    question = checked_question(checked_query(question, "question"))
    llm = resolve_llm(model)
    web = web or search is not None
    retriever = web_retriever(llm, search, guided=False) if web else None  # before any indexing
    if output:
        _check_writable(output)
    arguments = sys.argv[1:]
    if run_id is None:
        run_id = uuid4().hex[:12]
        at = arguments.index("--") if "--" in arguments else len(arguments)
        arguments[at:at] = ["--run-id", run_id]
    elif not (run_id.strip() and run_id.isprintable()):
        raise InputError("--run-id must be printable text, such as tides-1.")
    arguments = [re.sub(r"(://[^/:@]*:)[^/]*@", r"\1PASSWORD@", each) for each in arguments]
    how_to_continue = f"To continue: treadle {shlex.join(arguments)}"

    try:
        index, _ = synced_index(path)
        tell(f"Run {run_id}")
        pack = ResearchPack(index, llm, default_journal(), review, web=web, search=retriever)
        report = run_in_foreground(follow(pack, question, run_id))
    except KeyboardInterrupt:
        tell(f"\nInterrupted. {how_to_continue}")
        leave(130)
    except EOFError:
        tell(f"\nThe run is waiting for your review, but the input has ended. {how_to_continue}")
        raise typer.Exit(1) from None

    for sentence in report.omitted:
        tell(f"Left out, since no note supports it: {sentence}")
    if as_json:
        show_json(report.model_dump(mode="json"))
    else:
        show_report(report)
    if output:
        output.write_text(report.markdown(), encoding="utf-8")
        tell(f"Saved the report to {output}")


def show_report(report: "ResearchReport") -> None:
    """Print the answer, with its working and sources, or else the passages that came closest."""
    parts = [report.answer, *([f"Working: {report.working}"] if report.working else [])]
    parts += ["The closest passages:"] if report.closest else []
    show("\n\n".join([*parts, *_quoted([*report.citations, *report.closest])]))


def _check_writable(file: Path) -> None:
    if file.is_dir():
        raise InputError(f"--output needs a file's name, and {file} is a folder.")
    if not file.parent.is_dir():
        raise InputError(f"--output can't be saved: there is no folder {file.parent}.")
    if not os.access(file if file.exists() else file.parent, os.W_OK):
        raise InputError(f"--output can't be saved: you may not write {file}.")


async def follow(
    pack: "ResearchPack",
    question: str,
    run_id: str,
    chat_history: "list[ChatMessage] | None" = None,
) -> "ResearchReport":
    """Start or continue the run, show its progress, and put its questions to the person."""
    from treadle.cli.foreground import ask
    from treadle.packs.builtin.research import Drafting, ReviewRequest
    from treadle.workflow.definition.events import HumanResponseEvent

    handler = pack.start(question, run_id, chat_history=chat_history)
    with closing(Draft()) as draft:
        async for event in handler.stream_events():
            if isinstance(event, Drafting):
                draft.add(event.delta)
            elif isinstance(event, ReviewRequest):
                tell("\n\n".join(["\nNotes:", *_quoted(event.notes), ""]))
                await handler.send_event(HumanResponseEvent(response=await ask(event.prefix)))
            elif line := _progress(event):
                draft.close()
                tell(line)
    report: ResearchReport = await handler
    return report


def _progress(event: "Event") -> str | None:
    from treadle.agents.events import AgentInput, ToolCall
    from treadle.packs.builtin.research import Summarizing

    if isinstance(event, Summarizing):
        return f"WriteAgent: summarizing {event.source} ({event.n} of {event.total})"
    if isinstance(event, AgentInput):
        return f"{event.current_agent_name}: asking the model"
    if isinstance(event, ToolCall):
        if isinstance(notes := event.tool_kwargs.get("passages"), list):
            return f"{event.current_agent_name}: {event.tool_name}({len(notes)} passages)"
        arguments = ", ".join(map(repr, event.tool_kwargs.values()))
        return f"{event.current_agent_name}: {event.tool_name}({arguments:.200})"
    return None


def _quoted(citations: "list[ResearchCitation]") -> Iterator[str]:
    """Each quote under its number and source."""
    for each in citations:
        yield f"[{each.n}] {each.source}\n{indent(each.excerpt, '    ')}".rstrip()
