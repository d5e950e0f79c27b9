"""`treadle draw`: a workflow's graph, or one run's path."""

from pathlib import Path
from typing import Annotated

import typer

from treadle.cli.options import JournalOption, TargetArgument, chosen_journal
from treadle.cli.terminal import show, tell
from treadle.support.errors import InputError


def draw(
    target: TargetArgument,
    run_id: Annotated[str | None, typer.Option(metavar="ID", help="Draw this run's path.")] = None,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="A picture (.svg), or Mermaid (.mmd, or fenced in .md)."),
    ] = None,
    journal_path: JournalOption = None,
) -> None:
    """Draw a workflow's graph, or one run's path, as Mermaid or SVG."""
    from treadle.cli.target import load_graph
    from treadle.drawing.diagram import diagram_of, mark_path, mermaid
    from treadle.drawing.svg import svg
    from treadle.runs.control import check_same_workflow
    from treadle.runs.timeline import Timeline

    if output and output.suffix.lower() not in (".svg", ".mmd", ".md"):
        raise InputError(f"--output must end in .svg, .mmd or .md, and {output} doesn't.")
    graph, workflow = load_graph(target)
    diagram = diagram_of(graph)
    if run_id is not None:
        journal = chosen_journal(journal_path, workflow)
        timeline = Timeline(journal, run_id)
        check_same_workflow(graph, journal.info(run_id), timeline.state.plan)
        mark_path(diagram, run_id, timeline)
    if output is None:
        return show(mermaid(diagram))
    suffix = output.suffix.lower()
    text = svg(diagram) if suffix == ".svg" else f"{mermaid(diagram)}\n"
    output.write_text(f"```mermaid\n{text}```\n" if suffix == ".md" else text, encoding="utf-8")
    tell(f"Saved {output}")
