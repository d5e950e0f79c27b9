"""A workflow's graph, or one run's path through it, as nodes and edges, and as Mermaid."""

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from treadle.runs.timeline import Timeline
from treadle.workflow.definition.events import InputRequiredEvent, StepFailedEvent, StopEvent
from treadle.workflow.definition.graph import Graph

Key = tuple[Literal["step", "event", "outside"], str]
OUTSIDE: Key = ("outside", "outside")

COLOURS = {
    "step": ("#dbeafe", "#2563eb"),
    "event": ("#f8fafc", "#64748b"),
    "terminal": ("#dcfce7", "#16a34a"),
    "outside": ("#f3e8ff", "#9333ea"),
    "waiting": ("#fef3c7", "#d97706"),
    "failed": ("#fee2e2", "#dc2626"),
    "unvisited": ("#ffffff", "#cbd5e1"),
}
"""The fill and the outline of each look that a node can have."""
INK, FAINT_INK = "#0f172a", "#94a3b8"

# Mermaid reads Markdown in a label, where only an underscore inside a word is plain.
_MARKUP = re.compile(r"[^\w ,×]|(?<![^\W_])_|_(?![^\W_])")


@dataclass
class Node:
    look: str
    notes: list[str] = field(default_factory=list)


@dataclass
class Edge:
    style: Literal["plain", "many", "dashed"] = "plain"
    """`many` is a list, returned or collected; `dashed` joins the outside, or is an error's."""
    is_faint: bool = False


@dataclass
class Diagram:
    """Steps lead to events, and events to steps. The first node is the start event."""

    title: str
    nodes: dict[Key, Node] = field(default_factory=dict)
    edges: dict[tuple[Key, Key], Edge] = field(default_factory=dict)

    def link(self, source: Key, target: Key, edge: Edge) -> None:
        for key in (source, target):
            self.nodes.setdefault(key, Node(key[0]))
        self.edges.setdefault((source, target), edge)


def diagram_of(graph: Graph) -> Diagram:
    """The graph that the steps' hints declare."""

    def event(kind: type) -> Key:
        return "event", kind.__name__

    diagram = Diagram(graph.title, {event(graph.start): Node("terminal")})
    for kind in graph.events:
        for name in graph.takers(kind):
            edge = Edge("many" if graph.steps[name].collects else "plain")
            diagram.link(event(kind), ("step", name), edge)
    for name, spec in graph.steps.items():
        for kind in spec.outputs:
            edge = Edge("many" if kind in spec.fans_out else "plain")
            diagram.link(("step", name), event(kind), edge)
            if issubclass(kind, InputRequiredEvent):
                diagram.link(event(kind), OUTSIDE, Edge("dashed"))
            elif issubclass(kind, StopEvent):
                diagram.nodes[event(kind)].look = "terminal"
        if handler := graph.handler_for(name):
            diagram.link(("step", name), event(StepFailedEvent), Edge("dashed"))
            diagram.link(event(StepFailedEvent), ("step", handler), Edge())
        if len(spec.inputs) > 1:
            diagram.nodes["step", name].notes.append("join")
    for kind in graph.outside:
        diagram.link(OUTSIDE, event(kind), Edge("dashed"))
    return diagram


def mark_path(diagram: Diagram, run_id: str, timeline: Timeline) -> None:
    """Count what a run did, fade what it didn't, and mark where it failed or waits."""
    diagram.title += f", run {run_id}"
    counts = Counter[Key](("event", name) for name in timeline.received)
    taken = {(OUTSIDE, key) for key in counts} & diagram.edges.keys()
    for visit in timeline.visits:
        step: Key = ("step", visit.step)
        counts[step] += 1
        counts.update(("event", name) for name in visit.sent)
        taken |= {(("event", name), step) for name in visit.took}
        taken |= {(step, ("event", name)) for name in visit.sent}
    taken |= {(key, OUTSIDE) for key in counts} & diagram.edges.keys()
    for ends in sorted(taken):  # an event sent with `send_event` need not be in any hint
        diagram.link(*ends, Edge())
    for ends, edge in diagram.edges.items():
        edge.is_faint = ends not in taken
    reached = {key for ends in taken for key in ends}
    for key, node in diagram.nodes.items():
        node.look = node.look if key in reached else "unvisited"
        node.notes += [f"×{counts[key]:,}"] if counts[key] else []
    _mark_steps(diagram, timeline)


def fade_others(diagram: Diagram, steps: set[str]) -> None:
    """Fade the steps that are not among these, and the events that only they touch."""
    for ends, edge in diagram.edges.items():
        edge.is_faint = any(kind == "step" and name not in steps for kind, name in ends)
    reached = {key for ends, edge in diagram.edges.items() if not edge.is_faint for key in ends}
    for key, node in diagram.nodes.items():
        node.look = node.look if key in reached else "unvisited"


def _mark_steps(diagram: Diagram, timeline: Timeline) -> None:
    retries = Counter[str]()
    calls, marks = Counter[Key](), Counter[tuple[Key, str]]()
    for visit in timeline.visits:
        retries[visit.step] += visit.retries
        calls["step", visit.step] += 1
        if visit.status != "finished":
            marks[("step", visit.step), visit.status] += 1
    state = timeline.state
    is_asking = any(not ask.job for ask in state.asks.values()) and state.status == "running"
    if is_asking and OUTSIDE in diagram.nodes:
        marks[OUTSIDE, "waiting"] = 1
    for step, count in (+retries).items():
        diagram.nodes["step", step].notes.append(f"{count:,} {'retries' if count > 1 else 'retry'}")
    for (key, status), count in marks.items():
        node = diagram.nodes[key]
        node.notes.append(f"{count:,} {status}" if calls[key] > 1 else status)
        if status in COLOURS and node.look != "failed":
            node.look = status


def printable(text: str) -> str:
    """Text with the characters that a picture can't hold written as escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def mermaid(diagram: Diagram) -> str:
    """A Mermaid flowchart. No name is used as an id, and punctuation in a label is an entity."""

    def label(text: str) -> str:
        return _MARKUP.sub(lambda found: f"#{ord(found[0])};", printable(text))

    ids = {key: f"n{number}" for number, key in enumerate(diagram.nodes)}
    shapes = {"step": '["{}"]', "event": '(["{}"])', "outside": '[/"{}"/]'}
    arrows = {"plain": "-->", "many": "==>", "dashed": "-.->"}
    lines = []
    for key, node in diagram.nodes.items():
        text = "<br>".join(map(label, filter(None, (key[1], ", ".join(node.notes)))))
        lines.append(f"{ids[key]}{shapes[key[0]].format(text)}:::{node.look}")
    lines += [f"{ids[a]} {arrows[edge.style]} {ids[b]}" for (a, b), edge in diagram.edges.items()]
    for look in dict.fromkeys(node.look for node in diagram.nodes.values()):
        fill, outline = COLOURS[look]
        ink = FAINT_INK if look == "unvisited" else INK
        lines.append(f"classDef {look} fill:{fill},stroke:{outline},color:{ink}")
    if faint := [str(n) for n, edge in enumerate(diagram.edges.values()) if edge.is_faint]:
        lines.append(f"linkStyle {','.join(faint)} stroke:{COLOURS['unvisited'][1]}")
    return "\n    ".join(["flowchart TD", *lines])
