"""Tells apart the tables on one sheet, which have empty rows or columns between them."""

from collections.abc import Iterator
from itertools import groupby, pairwise

from treadle.retrieval.readers.tables.cells import (
    YEAR,
    Prominent,
    Row,
    cell_at,
    continues,
    has_amount,
    kind_of,
    kind_of_column,
    own,
    steps,
    width_of,
)
from treadle.retrieval.readers.tables.header import HEADER_WITHIN


def side_by_side(rows: list[Row]) -> Iterator[list[Row]]:
    """The tables between empty columns. Figures after one go on with the table on their left."""
    wide = [row for row in rows if width_of(row) > 1]
    used = sorted({at for row in wide for at, cell in enumerate(row) if cell})
    runs = [[at for _, at in run] for _, run in groupby(enumerate(used), lambda e: e[1] - e[0])]
    cuts = [0]
    for left, right in pairwise(runs):
        if len(left) > 1 and len(right) > 1:
            here, there = (
                [any(row[run[0] : run[-1] + 1]) for row in wide] for run in (left, right)
            )
            top = [row for row in wide[:HEADER_WITHIN] if cell_at(row, right[0])]
            has_labels = kind_of_column(top[1:], right[0]) == "words"
            is_twin = bool(top) and top[0][right[0]] == cell_at(top[0], runs[0][0])
            is_longer = there.count(True) > here.count(True)
            if has_labels or is_twin or is_longer:
                cuts.append(right[0])
    for start, end in pairwise([*cuts, None]):
        part = [row[start:end] for row in rows] if len(cuts) > 1 else rows
        yield [[] if start and continues(r, start) else p for r, p in zip(rows, part, strict=True)]


def one_below_another(rows: list[Row]) -> Iterator[tuple[list[Row], bool]]:
    """The tables between empty rows, each with its titles, and whether it may have a header."""
    table: list[Row] = []
    above: list[Row] = []  # the first rows of `table` that have several cells
    titles: list[Row] = []
    has_header = True
    for is_filled, run in groupby(rows, any):
        block = list(run)
        wide = [row for row in block[:HEADER_WITHIN] if width_of(row) > 1] if is_filled else []
        if not wide:
            titles += block
            continue
        if above and (is_headed := _starts_table(above, wide)) is not None:
            last = max((at for at, row in enumerate(titles) if any(row)), default=0)
            yield table + titles[:last], has_header
            table, above, titles, has_header = [], [], titles[last:], is_headed
        table += titles + block
        above, titles = (above + wide)[:HEADER_WITHIN], []
    yield table + titles, has_header


def _starts_table(above: list[Row], block: list[Row]) -> bool | None:
    """None if `block` goes on with the table `above`; or else whether it may have a header."""
    first, *body = block
    known = {at for row in above for at, cell in enumerate(row) if cell}
    columns = [at for at, cell in enumerate(first) if cell]
    figures = [cell for cell in own(first) if kind_of(cell) == "number"]
    is_years = all(map(YEAR.fullmatch, figures)) and steps(figures) is not None
    is_labels = not figures or is_years
    if len(set(columns) - known) > len(columns) / 4:
        return True
    if len(above) == 1:
        return True if own(above[0])[0].endswith(":") or has_amount(above[0]) else None
    for at in columns if is_labels else ():
        kind, old, new = kind_of(first[at]), kind_of_column(above[1:], at), kind_of_column(body, at)
        is_unlike = kind and (old not in ("", "words", kind) or new not in ("", "words", kind))
        if body and (is_unlike or (is_years and not YEAR.fullmatch(cell_at(above[-1], at)))):
            return True
    is_pairs = all(len(own(row)) == 2 and cell_at(row, columns[0] + 1) for row in block)
    if is_pairs and len(known) > 2:
        return False
    if not body or any(kind_of(cell) in ("number", "date") for cell in first):
        return None
    if all(isinstance(cell, Prominent) for cell in own(first)) or first == above[0]:
        return True
    is_familiar = any(cell_at(row, at) == first[at] for row in above for at in columns)
    is_plain_now = all(isinstance(cell, Prominent) for cell in own(above[0]))
    return None if is_familiar or is_plain_now else False
