"""The inspector's views of a run, as JSON data: its timeline, steps, state and graph.

Each is a page of bounded size. The runs looked at last stay folded in memory, so a look at a live
run replays only the commits that are new.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar

from treadle.drawing.diagram import Diagram, Edge, Node, diagram_of, mark_path
from treadle.drawing.svg import place
from treadle.journal.protocol import Journal
from treadle.runs import history
from treadle.runs.story import Row, Story
from treadle.runs.timeline import Visit
from treadle.support.errors import InputError
from treadle.workflow.core import plain
from treadle.workflow.core.store_values import OWN
from treadle.workflow.definition.graph import Graph

T = TypeVar("T")

KEPT_RUNS = 8
MAX_TEXT, MAX_ITEMS, MAX_DEPTH = 20_000, 200, 40
"""How much of a value is shown: the characters of a text, and the items and depth of a nest."""


@dataclass
class _Kept:
    """Each run has its own lock, so that a first look at a long one holds up no other."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    story: Story | None = None


class Details:
    """Views of one journal's runs. Its methods block, and may be called from any thread.

    A page begins at `start`, counted from 0; with none, it is the last page.
    """

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._kept: dict[tuple[str, float], _Kept] = {}
        self._lock = threading.Lock()

    def timeline(
        self, run_id: str, start: int | None, limit: int, everything: bool
    ) -> dict[str, Any]:
        """A page of what the run did: the main rows, or `everything`."""
        with self._story(run_id) as story:
            rows = [(n, row) for n, row in enumerate(story.rows) if everything or not row.is_minor]
            start, page = _page(rows, start, limit)
            return {
                "start": start,
                "total": len(rows),
                "rows": [_row(story, number, row) for number, row in page],
                "steps": len(story.visits),
                "tokens": story.tokens(),
            }

    def steps(self, run_id: str, start: int | None, limit: int, only: str | None) -> dict[str, Any]:
        """A page of the calls of the run's steps: all, or `only` those with that status."""
        with self._story(run_id) as story:
            visits = [visit for visit in story.visits if only in (None, visit.status)]
            start, page = _page(visits, start, limit)
            return {
                "start": start,
                "total": len(visits),
                "rows": [_step(visit) | {"took": story.took(visit)} for visit in page],
                "statuses": Counter(visit.status for visit in story.visits),
            }

    def state(self, run_id: str, step: int | None) -> dict[str, Any]:
        """The store as a step, by default the newest, left it; and that step's events."""
        with self._story(run_id) as story:
            total = len(story.visits)
            number = total if step is None else step
            if not 1 <= number <= total:
                raise InputError(f"Run {run_id!r} has steps 1 to {total}, not {number}.")
            visit, state = story.visits[number - 1], story.state
            if visit.after is not None and visit.after < len(story.commits):
                state = history.state_of(self._journal, run_id, story.commits[: visit.after])
            rows = [row for row in story.rows if row.entry.number == number]
            sending = (row for row in rows if row.kind in ("sent", "finished", "failed"))
            sent = [payload for row in sending for payload in row.payloads]
            store = {k: v for k, v in state.store.values.items() if not k.startswith(OWN)}
            return {
                "total": total,
                "step": _step(visit),
                "state": _shown(store),
                "wrote": list({key: None for row in rows for key in row.facts.get("keys", ())}),
                "took": _values(visit.events),
                "sent": _values(sent),
            }

    def graph(self, run_id: str, graph: Graph | None) -> dict[str, Any]:
        """The run's path through `graph`; with none, through what the journal says of its steps."""
        with self._story(run_id) as story:
            diagram = diagram_of(graph) if graph else _recorded_diagram(story)
            mark_path(diagram, run_id, story)
            for step in {visit.step for visit in story.visits if visit.status == "running"}:
                diagram.nodes["step", step].look = "running"
        return _laid_out(diagram)

    @contextmanager
    def _story(self, run_id: str) -> Iterator[Story]:
        key = run_id, self._journal.info(run_id).created  # an erased run's id may be used again
        with self._lock:
            self._kept[key] = kept = self._kept.pop(key, None) or _Kept()
            if len(self._kept) > KEPT_RUNS:
                del self._kept[next(iter(self._kept))]
        with kept.lock:
            story, kept.story = kept.story, None  # one that fails to catch up is half changed
            if story:
                story.catch_up()
            kept.story = story or Story(self._journal, run_id)
            yield kept.story


def drawing(graph: Graph) -> dict[str, Any]:
    """A workflow's nodes and edges, with where to draw each."""
    return _laid_out(diagram_of(graph))


def _laid_out(diagram: Diagram) -> dict[str, Any]:
    placed = place(diagram)
    nodes = [
        {"kind": key[0], "name": key[1], **vars(node), "at": placed.centres[key]}
        | {"size": placed.sizes[key]}
        for key, node in diagram.nodes.items()
    ]
    edges = [
        {"source": ends[0][1], "target": ends[1][1], **vars(edge), "points": placed.routes[ends]}
        for ends, edge in diagram.edges.items()
    ]
    return {"nodes": nodes, "edges": edges}


def _recorded_diagram(story: Story) -> Diagram:
    first = story.received[:1] or story.state.plan["routes"]
    diagram = Diagram(story.run.workflow, {("event", next(iter(first))): Node("terminal")})
    for event, takers in story.state.plan["routes"].items():
        for step, _ in takers:
            diagram.link(("event", event), ("step", step), Edge())
    return diagram


def _page(items: Sequence[T], start: int | None, limit: int) -> tuple[int, Sequence[T]]:
    last = max(0, len(items) - limit)
    start = last if start is None or start >= len(items) else max(0, start)
    return start, items[start : start + limit]


def _step(visit: Visit) -> dict[str, Any]:
    names = ("number", "step", "status", "due", "seconds", "retries")
    return {name: getattr(visit, name) for name in names}


def _row(story: Story, number: int, row: Row) -> dict[str, Any]:
    shown = {"id": number, **row.entry.to_json(), "kind": row.kind, "values": _values(row.payloads)}
    shown |= _shown(row.facts)
    if shown.get("is_open") and row.entry.number:
        status = story.visits[row.entry.number - 1].status
        shown["status"] = status if status in ("running", "waiting") else "stopped"
    return shown


def _values(payloads: Sequence[Any]) -> list[Any]:
    return [_shown(plain.read(payload)) for payload in payloads[:MAX_ITEMS]]


def _shown(value: Any, depth: int = 0) -> Any:
    """A value cut to what a page can show. An object's class is under the key `$type`."""
    if isinstance(value, str) and len(value) > MAX_TEXT:
        return f"{value[:MAX_TEXT]}… and {len(value) - MAX_TEXT:,} more characters"
    if not isinstance(value, dict | list | tuple):
        return value
    if depth == MAX_DEPTH:
        return "… nested deeper"
    more = [f"… and {len(value) - MAX_ITEMS:,} more"] if len(value) > MAX_ITEMS else []
    if not isinstance(value, dict):
        return [*(_shown(item, depth + 1) for item in value[:MAX_ITEMS]), *more]
    fields = {"$type": value.name} if isinstance(value, plain.Fields) else {}
    for key, item in islice(value.items(), MAX_ITEMS):
        fields[key if isinstance(key, str) else repr(key)] = _shown(item, depth + 1)
    return fields | {"…": more[0]} if more else fields
