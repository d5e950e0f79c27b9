from itertools import combinations, pairwise
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import (
    Event,
    InputError,
    StartEvent,
    StopEvent,
    Workflow,
    draw_all_possible_flows,
    draw_most_recent_execution,
    step,
)
from treadle.drawing.diagram import FAINT_INK, Diagram, Edge, diagram_of, mark_path, mermaid
from treadle.drawing.layout import arrange
from treadle.drawing.svg import svg
from treadle.journal import open_journal
from treadle.runs.timeline import Timeline
from treadle.workflow.definition.base import graph_of


class Part(Event):
    pass


class Done(Event):
    pass


class Fan(Workflow):
    @step
    async def split(self, ev: StartEvent) -> list[Part]:
        return [Part(), Part(), Part()]

    @step
    async def work(self, ev: Part) -> Done:
        return Done()

    @step
    async def end(self, evs: list[Done]) -> StopEvent:
        raise ValueError("no")


def texts(picture):
    return [node.text for node in ElementTree.fromstring(picture).findall(".//{*}text")]


def test_the_graph_has_an_arrow_for_each_hint():
    diagram = diagram_of(graph_of(Fan))
    assert {(a[1], b[1], edge.style) for (a, b), edge in diagram.edges.items()} == {
        *[("StartEvent", "split", "plain"), ("split", "Part", "many"), ("Part", "work", "plain")],
        *[("work", "Done", "plain"), ("Done", "end", "many"), ("end", "StopEvent", "plain")],
    }


async def test_a_runs_path_has_counts_and_marks_the_failed_step(tmp_path):
    with pytest.raises(ValueError, match="no"):
        await Fan(journal=tmp_path / "runs.db").run(run_id="r")
    diagram = diagram_of(graph_of(Fan))
    mark_path(diagram, "r", Timeline(open_journal(tmp_path / "runs.db"), "r"))
    text = mermaid(diagram)
    assert '["work<br>×3"]:::step' in text
    assert '["end<br>×1, failed"]:::failed' in text
    assert '(["StopEvent"]):::unvisited' in text
    assert "×1, failed" in texts(svg(diagram))


def test_names_stay_text():
    name = '_a_b"]<b>&\x00'
    diagram = Diagram("</title>")
    diagram.link(("event", name), ("step", "end"), Edge())
    assert 'n0(["#95;a_b#34;#93;#60;b#62;#38;#92;x00"])' in mermaid(diagram)
    assert texts(svg(diagram)) == ["</title>", '_a_b"]<b>&\\x00', "end"]


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.sets(st.tuples(st.integers(0, 9), st.integers(0, 9)).filter(lambda e: e[0] != e[1])))
def test_in_any_graph_no_boxes_overlap_and_edges_go_row_by_row(edges):
    boxes, routes = arrange({node: 40 + 9 * node for node in range(10)}, edges)
    for (source, target), route in routes.items():
        assert {route[0], route[-1]} == {boxes[source], boxes[target]}
        assert all(low.row == high.row + 1 for high, low in pairwise(route))
    every = {*boxes.values(), *(box for route in routes.values() for box in route)}
    for one, other in combinations(every, 2):
        assert one.row != other.row or abs(one.x - other.x) > (one.width + other.width) / 2


def test_a_class_or_an_object_is_drawn_from_code(tmp_path):
    draw_all_possible_flows(Fan, filename=tmp_path / "fan.html")
    draw_all_possible_flows(Fan(), tmp_path / "fan.svg")
    picture = (tmp_path / "fan.svg").read_text()
    assert {"split", "Part"} < set(ElementTree.fromstring(picture).itertext())
    assert (tmp_path / "fan.html").read_text().endswith(picture)
    with pytest.raises(InputError, match=r"\.html or \.svg"):
        draw_all_possible_flows(Fan, tmp_path / "fan.png")
    with pytest.raises(InputError, match="Only a workflow"):
        draw_all_possible_flows("Fan")


class Fork(Workflow):
    @step
    async def choose(self, ev: StartEvent) -> Part | Done:
        return Part()

    @step
    async def left(self, ev: Part) -> StopEvent:
        return StopEvent()

    @step
    async def right(self, ev: Done) -> StopEvent:
        return StopEvent()


@pytest.mark.parametrize(("journal", "faint"), [(None, {"right"}), ("runs.db", {"right", "Done"})])
async def test_a_run_is_drawn_from_its_handler(tmp_path, journal, faint):
    handler = Fork(journal=journal and tmp_path / journal).run()
    await handler
    draw_most_recent_execution(handler, tmp_path / "run.svg")
    labels = ElementTree.parse(tmp_path / "run.svg").findall(".//{*}text")
    assert {label.text for label in labels if label.get("fill") == FAINT_INK} == faint
    with pytest.raises(InputError, match="from its handler"):
        draw_most_recent_execution(Fork())
