"""A diagram as an SVG picture that needs no script, stylesheet or font file."""

import os
from html import escape
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple
from unicodedata import east_asian_width

from treadle.drawing.diagram import (
    COLOURS,
    FAINT_INK,
    INK,
    Diagram,
    Edge,
    Key,
    Node,
    diagram_of,
    fade_others,
    mark_path,
    printable,
)
from treadle.drawing.layout import Box, arrange
from treadle.runs.timeline import Timeline
from treadle.support.errors import InputError
from treadle.workflow.definition.base import graph_of
from treadle.workflow.handler import WorkflowHandler, run_of
from treadle.workflow.workflow import Workflow

_MARGIN, _TOP, _ROW = 24, 84, 78
_NAME_SIZE, _NOTE_SIZE, _TITLE_SIZE = 13, 11, 15
_ARROW = 8
_FONT = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', monospace"

Point = tuple[float, float]


class Placement(NamedTuple):
    """Where a diagram's parts go. The leftmost side is at 0."""

    right: float
    centres: dict[Key, Point]
    sizes: dict[Key, Point]
    routes: dict[tuple[Key, Key], list[Point]]
    """The points that each edge passes, from its source to its target."""


def place(diagram: Diagram) -> Placement:
    sizes = {key: (_width(key, node), _height(key, node)) for key, node in diagram.nodes.items()}
    boxes, routes = arrange({key: width for key, (width, _) in sizes.items()}, diagram.edges)
    heights = {boxes[key]: height for key, (_, height) in sizes.items()}
    ports = _ports(list(routes.values()))
    return Placement(
        max(box.x + box.width / 2 for route in routes.values() for box in route),
        {key: (box.x, _y(box)) for key, box in boxes.items()},
        sizes,
        {
            ends: _points(route, heights, ports)[:: 1 if route[0] is boxes[ends[0]] else -1]
            for ends, route in routes.items()
        },
    )


def svg(diagram: Diagram) -> str:
    """The text of an SVG file."""
    right, centres, sizes, routes = place(diagram)
    width = round(max(right, _length(diagram.title, _TITLE_SIZE)) + 2 * _MARGIN)
    height = round(max(y for _, y in centres.values()) + 2 * _MARGIN)
    edges = sorted(diagram.edges.items(), key=lambda item: not item[1].is_faint)
    shapes = [_edge(edge, routes[ends]) for ends, edge in edges]
    shapes += [_node(key, node, centres[key], sizes[key]) for key, node in diagram.nodes.items()]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
            f'viewBox="0 0 {width} {height}" font-family="{_FONT}" text-anchor="middle">',
            f"<title>{escape(printable(diagram.title))}</title>",
            '<rect width="100%" height="100%" fill="#ffffff"/>',
            _text(diagram.title, (width / 2, 2 * _TITLE_SIZE), _TITLE_SIZE, INK, is_bold=True),
            f'<g transform="translate({(width - right) / 2:.1f})">',
            *shapes,
            "</g>",
            "</svg>\n",
        ]
    )


def draw_all_possible_flows(
    workflow: Workflow | type[Workflow],
    filename: str | os.PathLike[str] = "workflow_all_flows.html",
    notebook: bool = False,
) -> None:
    """Save a picture of the steps and events of a workflow, or of its class, as .html or .svg.

    `notebook` also shows it in the notebook's output.
    """
    if not issubclass(workflow if isinstance(workflow, type) else type(workflow), Workflow):
        raise InputError(f"Only a workflow or its class can be drawn, not {workflow!r:.100}.")
    _save(diagram_of(graph_of(workflow)), Path(filename), notebook)


def draw_most_recent_execution(
    handler: WorkflowHandler[object],
    filename: str | os.PathLike[str] = "workflow_recent_execution.html",
    notebook: bool = False,
) -> None:
    """Like `draw_all_possible_flows`, for one run: the steps that it has not reached are faint.

    A run with a journal also shows its events, counts, retries, waits and failure.
    """
    if not isinstance(handler, WorkflowHandler):
        raise InputError(
            f"A run is drawn from its handler, not from a {type(handler).__name__}. Keep it with "
            "`handler = workflow.run(...)`, then `await handler`."
        )
    run = run_of(handler)
    diagram = diagram_of(run.graph)
    if run.ledger.journal:
        mark_path(diagram, run.run_id, Timeline(run.ledger.journal, run.run_id))
    elif (steps := run.stream.steps()) is not None:
        fade_others(diagram, steps)
    else:
        raise InputError("This run is too long to be drawn from memory. Run it with a journal.")
    _save(diagram, Path(filename), notebook)


def _save(diagram: Diagram, path: Path, notebook: bool) -> None:
    picture = svg(diagram)
    before = {".svg": "", ".html": '<!doctype html>\n<meta charset="utf-8">\n'}
    if path.suffix.lower() not in before:
        raise InputError(f"filename must end in .html or .svg, and {path} doesn't.")
    path.write_text(before[path.suffix.lower()] + picture, encoding="utf-8")
    if notebook:
        import_module("IPython.display").display_svg(picture, raw=True)


def _length(text: str, size: int) -> float:
    """Measure text. The font is monospace, so that this needs no font file."""
    return size * sum(1.0 if east_asian_width(c) in "WF" else 0.61 for c in printable(text))


def _width(key: Key, node: Node) -> float:
    return 30 + max(_length(key[1], _NAME_SIZE), _length(", ".join(node.notes), _NOTE_SIZE))


def _height(key: Key, node: Node) -> float:
    return (34 if key[0] == "step" else 26) + 12 * bool(node.notes)


def _y(box: Box) -> float:
    return _TOP + box.row * _ROW


def _ports(routes: list[list[Box]]) -> dict[tuple[int, Box], float]:
    """Where each route meets its two nodes: spread along their sides, so that no two cross."""
    sides: dict[tuple[Box, int], list[tuple[float, int]]] = {}
    for number, route in enumerate(routes):
        for end, near in ((route[0], route[1]), (route[-1], route[-2])):
            sides.setdefault((end, near.row), []).append((near.x, number))
    ports = {}
    for (box, _), meeting in sides.items():
        spacing = min(18, (box.width - 24) / len(meeting))
        for place, (_, number) in enumerate(sorted(meeting)):
            ports[id(routes[number]), box] = box.x + spacing * (place - (len(meeting) - 1) / 2)
    return ports


def _points(
    route: list[Box], heights: dict[Box, float], ports: dict[tuple[int, Box], float]
) -> list[Point]:
    """An edge goes straight down through a row, and bends only between rows, where no node is."""
    top, *between, bottom = route
    half = max(heights.values()) / 2
    return [
        (ports[id(route), top], _y(top) + heights[top] / 2),
        *((box.x, _y(box) + side) for box in between for side in (-half, half)),
        (ports[id(route), bottom], _y(bottom) - heights[bottom] / 2),
    ]


def _edge(edge: Edge, points: list[Point]) -> str:
    colour = COLOURS["unvisited" if edge.is_faint else "event"][1]
    x, tip = points[-1]
    base = tip - _ARROW if tip > points[0][1] else tip + _ARROW
    path = f"M{points[0][0]:.1f} {points[0][1]:.1f}"
    for (x0, y0), (x1, y1) in pairwise([*points[:-1], (x, base)]):
        middle = (y0 + y1) / 2
        path += f"C{x0:.1f} {middle:.1f} {x1:.1f} {middle:.1f} {x1:.1f} {y1:.1f}"
    thickness, wing = (4, 6.5) if edge.style == "many" else (1.4, 4.5)
    dashes = ' stroke-dasharray="5 4"' if edge.style == "dashed" else ""
    return (
        f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{thickness}"{dashes}/>'
        f'<path d="M{x:.1f} {tip:.1f}L{x - wing:.1f} {base:.1f}h{2 * wing}z" fill="{colour}"/>'
    )


def _node(key: Key, node: Node, centre: Point, size: Point) -> str:
    fill, outline = COLOURS[node.look]
    ink = FAINT_INK if node.look == "unvisited" else INK
    (x, y), (width, height) = centre, size
    shape = (
        f'<rect x="{x - width / 2:.1f}" y="{y - height / 2:.1f}" width="{width:.1f}" '
        f'height="{height}" rx="{4 if key[0] == "step" else 13}" fill="{fill}" stroke="{outline}" '
        f'stroke-width="{2.5 if node.look in ("failed", "waiting") else 1.2}"/>'
    )
    baseline = y + 4.5 - 6.5 * bool(node.notes)
    shape += _text(key[1], (x, baseline), _NAME_SIZE, ink, is_bold=key[0] == "step")
    if node.notes:
        shape += _text(", ".join(node.notes), (x, baseline + 14), _NOTE_SIZE, ink)
    return shape


def _text(text: str, at: Point, size: int, ink: str, *, is_bold: bool = False) -> str:
    weight = ' font-weight="bold"' if is_bold else ""
    return (
        f'<text x="{at[0]:.1f}" y="{at[1]:.1f}" font-size="{size}" fill="{ink}"{weight}>'
        f"{escape(printable(text))}</text>"
    )
