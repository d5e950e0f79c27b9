"""The inspector's views of a run, as JSON data: its timeline, steps, state and graph.

Each is a page of bounded size. The runs looked at last stay folded in memory, so a look at a live
run replays only the commits that are new.
"""

import json
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

from treadle.drawing.diagram import Diagram, Edge, Node, diagram_of, mark_path
from treadle.drawing.svg import place
from treadle.journal.family import ancestors
from treadle.journal.protocol import Journal, RunInfo, UnknownRunError
from treadle.runs import control, history
from treadle.runs.story import Row, Story
from treadle.runs.timeline import Changed, Visit
from treadle.server.inspector.values import clipped, shown
from treadle.support.errors import InputError
from treadle.workflow.core import plain
from treadle.workflow.core.records import RunForked
from treadle.workflow.core.store_values import OWN
from treadle.workflow.core.values import MISSING
from treadle.workflow.definition.graph import Graph

T = TypeVar("T")

KEPT_RUNS = 8
_MOST_EVENTS = 200  # of one step or row, and as many of its changes
_IN_A_ROW = 2000  # parts of each of those that are shown
_GLANCE = 200  # characters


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
                "failure": story.failure(),
                "origin": _origin(story),
                "is_suspended": self._is_suspended(story.run),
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
                "now": time.time(),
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
                "state": [[key, shown(value)] for key, value in store.items()],
                "changes": _changes(visit.changes),
                "traceback": visit.traceback,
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

    def request(self, run_id: str, place: Sequence[int]) -> dict[str, Any] | None:
        """What a model call was sent, whole."""
        return history.request_of(self._journal, run_id, place)

    def doubt(self, run_id: str, step: int, before: bool, paths: Sequence[str]) -> str | None:
        """Why a fork with values at these paths may not do what is meant."""
        with self._story(run_id) as story:
            return control.doubt_about(story, step, before, paths)

    def glances(self, runs: Sequence[RunInfo], *, is_whole: bool = False) -> list[dict[str, Any]]:
        """For each listed run: the start of its `input`, or all that was said; and whether it is
        suspended."""
        found = []
        for run in runs:
            given, is_suspended = {}, False
            with suppress(UnknownRunError):
                given = history.input_of(self._journal, run, with_defaults=False)
                is_suspended = self._is_suspended(run)
            text = _said(given) or ", ".join(f"{k}={_json(v):.{_GLANCE}}" for k, v in given.items())
            found.append(
                {"input": text if is_whole else text[:_GLANCE], "is_suspended": is_suspended}
            )
        return found

    def title(self, session: str) -> str:
        """How a conversation began."""
        first = self._journal.list(session=session, oldest_first=True, limit=1)
        return "".join(each["input"] for each in self.glances(first))

    def _is_suspended(self, run: RunInfo) -> bool:
        """An unfinished child goes on only once the failed run above it is resumed."""
        is_open = run.status in ("running", "waiting")
        return is_open and any(up.status == "failed" for up in ancestors(self._journal, run))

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
    entry, facts = row.entry, dict(row.facts)
    data = [shown(facts["arguments"])] if facts.get("arguments") else []
    found = {"id": number, **entry.to_json(), "kind": row.kind}
    found |= {"values": data + _values(row.payloads)}
    if (arguments := facts.pop("arguments", None)) is not None:
        found["call"] = clipped(", ".join(f"{k}={_json(v)}" for k, v in arguments.items()))
    found |= {
        name: clipped(fact) if isinstance(fact, str) else fact for name, fact in facts.items()
    }
    if row.kind == "wrote":
        found["changes"] = _changes(entry.detail)
    elif entry.detail:
        found["traceback"] = entry.detail
    if row.kind == "model" and entry.call:
        found["place"] = "-".join(map(str, entry.call.place))
    if found.get("is_open") and entry.number:
        status = story.visits[entry.number - 1].status
        found["status"] = status if status in ("running", "waiting") else "stopped"
    return found


def _json(value: Any) -> str:
    return json.dumps(plain.jsonable(value), ensure_ascii=False)


def _values(payloads: Sequence[Any]) -> list[Any]:
    return [shown(plain.read(payload), _IN_A_ROW) for payload in payloads[:_MOST_EVENTS]]


def _changes(made: Sequence[Changed]) -> dict[str, Any]:
    def side(value: Any) -> list[Any]:
        return [] if value is MISSING else [shown(value, _IN_A_ROW)]

    rows = [
        {"verb": each.verb, "path": each.path, "old": side(each.old), "new": side(each.new)}
        for each in made[:_MOST_EVENTS]
    ]
    return {"rows": rows, "total": len(made)}


def _origin(story: Story) -> dict[str, Any] | None:
    """The run and the step that a fork began from, and the values that were set in it."""
    for entry in story.entries[:2]:
        if type(record := entry.record) is RunForked:
            made = [Changed("set", *change) for change in plain.read(record.changes)]
            is_there = history.original_of(story.journal, story.run) is not None
            where = {"run_id": record.origin, "step": record.step, "before": record.before}
            return where | {"is_there": is_there, "changes": _changes(made)}
    return None


def _said(given: dict[str, Any]) -> str | None:
    said = given.get("user_msg") or given.get("question")
    if isinstance(said, dict) and "blocks" in said:
        with suppress(TypeError, AttributeError):  # it only looks like a message
            return "\n".join(block.get("text", "[image]") for block in said["blocks"])
    return said if isinstance(said, str) else None
