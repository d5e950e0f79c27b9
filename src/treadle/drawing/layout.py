"""Placing a directed graph in rows, top to bottom: Sugiyama's layered method.

Edges that close a loop are turned round, each node goes below those that lead to it, an edge gets a
waypoint in each row that it crosses, rows are sorted to cross little, and each box is then pulled
towards its neighbours. Last, each unbranched chain is made upright where there is room.
"""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import combinations, pairwise
from math import inf
from statistics import fmean
from typing import TypeVar

K = TypeVar("K", bound=Hashable)

_GAP = 26
_SWEEPS = 12


@dataclass(eq=False)
class Box:
    """A node, or a waypoint of no width. `x` is its centre, and the leftmost side is at 0."""

    width: float
    row: int
    x: float = 0.0
    above: list["Box"] = field(default_factory=list)
    below: list["Box"] = field(default_factory=list)


def arrange(
    widths: Mapping[K, float], edges: Iterable[tuple[K, K]]
) -> tuple[dict[K, Box], dict[tuple[K, K], list[Box]]]:
    """Each node's box, and the boxes that each edge passes, top first. The first node is on top."""
    downward = _without_loops(widths, list(edges))
    boxes = {key: Box(widths[key], row) for key, row in _rows(widths, downward.values()).items()}
    routes = {}
    for edge, (upper, lower) in downward.items():
        between = [Box(0, row) for row in range(boxes[upper].row + 1, boxes[lower].row)]
        routes[edge] = [boxes[upper], *between, boxes[lower]]
        for high, low in pairwise(routes[edge]):
            high.below.append(low)
            low.above.append(high)
    every = list(dict.fromkeys([*boxes.values(), *(b for route in routes.values() for b in route)]))
    rows: list[list[Box]] = [[] for _ in range(1 + max(box.row for box in every))]
    for box in every:
        rows[box.row].append(box)
    rows = _untangled(rows)
    _place(rows)
    _straighten(rows)
    left = min(box.x - box.width / 2 for box in every)
    for box in every:
        box.x -= left
    return boxes, routes


def _without_loops(nodes: Iterable[K], edges: list[tuple[K, K]]) -> dict[tuple[K, K], tuple[K, K]]:
    """Each edge's upper and lower end. One that goes back along a depth-first path is turned."""
    following: dict[K, list[K]] = {node: [] for node in nodes}
    for source, target in edges:
        following[source].append(target)
    finished: dict[K, int] = {}
    seen = set()
    for root in following:
        path = [] if root in seen else [(root, iter(following[root]))]
        seen.add(root)
        while path:
            node, rest = path[-1]
            if (unseen := next((other for other in rest if other not in seen), None)) is None:
                finished[node] = len(finished)
                path.pop()
            else:
                seen.add(unseen)
                path.append((unseen, iter(following[unseen])))
    return {(a, b): (a, b) if finished[a] > finished[b] else (b, a) for a, b in edges}


def _rows(nodes: Iterable[K], edges: Iterable[tuple[K, K]]) -> dict[K, int]:
    above: dict[K, list[K]] = {node: [] for node in nodes}
    below: dict[K, list[K]] = {node: [] for node in above}
    for upper, lower in edges:
        above[lower].append(upper)
        below[upper].append(lower)
    rows = dict.fromkeys(above, 0)
    order, first = list(TopologicalSorter(above).static_order()), next(iter(above))
    for node in order:
        rows[node] = max((rows[upper] + 1 for upper in above[node]), default=0)
    for node in reversed(order):  # a side entrance moves down to where it is needed
        if node != first and len(below[node]) >= len(above[node]) and below[node]:
            rows[node] = min(rows[lower] for lower in below[node]) - 1
    return rows


def _untangled(rows: list[list[Box]]) -> list[list[Box]]:
    """Sort each row by where its neighbours are, down and up, and keep the best order met."""
    places = {box: place for row in rows for place, box in enumerate(row)}
    tries = []
    for sweep in range(_SWEEPS):
        for row in reversed(rows) if sweep % 2 else rows:
            near = {box: (box.below if sweep % 2 else box.above) or [box] for box in row}
            pull = {box: fmean(places[other] for other in near[box]) for box in row}
            row.sort(key=pull.__getitem__)
            places |= {box: place for place, box in enumerate(row)}
        links = [[(places[b], places[low]) for b in row for low in b.below] for row in rows]
        crossings = sum(
            (a - c) * (b - d) < 0 for gap in links for (a, b), (c, d) in combinations(gap, 2)
        )
        tries.append((crossings, [row.copy() for row in rows]))
    return min(tries, key=lambda tried: tried[0])[1]


def _place(rows: list[list[Box]]) -> None:
    for sweep in range(4 * _SWEEPS):
        for row in reversed(rows) if sweep % 2 else rows:
            _pack(row, [_wish(box) for box in row])


def _wish(box: Box) -> float:
    """Where a box would have its edges straightest. Those between waypoints count most."""
    near = [*box.above, *box.below] or [box]
    return fmean([other.x for other in near], [1 if box.width or o.width else 4 for o in near])


def _pack(row: list[Box], wishes: list[float]) -> None:
    """Put boxes as near their wishes as they fit, in order: any that would overlap move as one."""
    offsets = [0.0]
    for left, right in pairwise(row):
        offsets.append(offsets[-1] + _apart(left, right))
    groups: list[list[float]] = []
    for wish, offset in zip(wishes, offsets, strict=True):
        groups.append([wish - offset])
        while len(groups) > 1 and fmean(groups[-2]) > fmean(groups[-1]):
            groups[-2:] = [groups[-2] + groups[-1]]
    shifts = [shift for group in groups for shift in [fmean(group)] * len(group)]
    for box, offset, shift in zip(row, offsets, shifts, strict=True):
        box.x = offset + shift


def _apart(left: Box, right: Box) -> float:
    return (left.width + right.width) / 2 + _GAP


def _straighten(rows: list[list[Box]]) -> None:
    on_left = {right: left for row in rows for left, right in pairwise(row)}
    on_right = {left: right for right, left in on_left.items()}
    chains = sorted(_chains(rows), key=lambda chain: chain[0].width > 0)
    for chain in chains * _SWEEPS:  # one chain's move can make room for another
        low = max(
            (on_left[b].x + _apart(on_left[b], b) for b in chain if b in on_left), default=-inf
        )
        high = min(
            (on_right[b].x - _apart(b, on_right[b]) for b in chain if b in on_right), default=inf
        )
        if low <= high:
            wish = fmean(box.x for box in [*chain[0].above, *chain[-1].below] or chain)
            for box in chain:
                box.x = min(max(wish, low), high)


def _chains(rows: list[list[Box]]) -> list[list[Box]]:
    """The runs of nodes, or of waypoints, in which each box leads only to the next."""
    chains: list[list[Box]] = []
    ending_at: dict[Box, list[Box]] = {}
    for box in (box for row in rows for box in row):
        upper = box.above[0] if len(box.above) == 1 else None
        if upper and len(upper.below) == 1 and bool(upper.width) == bool(box.width):
            ending_at[box] = ending_at.pop(upper)
        else:
            chains.append(ending_at.setdefault(box, []))
        ending_at[box].append(box)
    return chains
