"""Finds a table's header, which may have several rows, and the label that it gives each column.

Few files say which rows are the header, so that is told from the cells: words stand over figures,
and a label stands over those that it spans. In doubt a value gets no label, and not a wrong one.
"""

import re
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest

from treadle.retrieval.readers.tables.cells import (
    YEAR,
    Merged,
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

HEADER_WITHIN = 30  # rows
_MOST_STACKED = 5  # rows of a header
_NUMBER = re.compile(r"[-+]?[\d.,]+%?")


@dataclass(frozen=True)
class Header:
    """The rows `start:end` of a table, and the label that they give each column."""

    start: int
    end: int
    labels: Row


def find_header(rows: list[Row], marked: int = 0) -> Header | None:
    """The header among a table's first rows with text, of which the file `marked` so many."""
    if 0 < marked < len(rows) and width_of(rows[marked - 1]) + any(rows[marked - 1][1:]) > 1:
        start = next(at for at, row in enumerate(rows) if not _is_title(row) or at == marked - 1)
        end = marked
    elif (widest := _first_wide(rows)) is not None:
        start, end = widest, widest + 1
        while start and end - start < _MOST_STACKED and _heads(rows[start - 1], rows[start]):
            start -= 1
    else:
        return None
    while end < len(rows) - 1 and end - start < _MOST_STACKED:
        if not _goes_on(rows[end - 1], rows[end], rows[end + 1 :]):
            break
        end += 1
    if end == start + 1:
        return Header(start, end, rows[start])
    levels = [rows[end - 1]]
    for row in reversed(rows[start : end - 1]):
        levels.insert(0, _spread(row, levels[0]))
    labels: Row = []
    for at, column in enumerate(zip_longest(*levels, fillvalue="")):
        label = " ".join(dict.fromkeys(filter(None, column)))
        labels.append(Merged(label) if at and label == labels[-1] else label)
    return Header(start, end, labels)


def lacks_header(rows: list[Row], header: Header) -> bool:
    """Whether the first of `rows` is a record like the others, or a field of a form."""
    first, *body = rows
    if header.end > header.start + 1 or all(isinstance(cell, Prominent) for cell in own(first)):
        return False
    columns = [at for at, cell in enumerate(first) if cell and not continues(first, at)]
    if all(cell_at(row, columns[0]).endswith(":") for row in rows):
        return True
    if len(columns) == 2 and all(len(own(row)) <= 2 for row in body):
        values = [kind for row in body if (kind := kind_of(cell_at(row, columns[1])))]
        is_mixed = len(values) > 1 and max(Counter(values).values()) <= len(values) * 2 / 3
        is_value = kind_of(first[columns[1]]) != "words" and not YEAR.fullmatch(first[columns[1]])
        if (is_mixed or is_value) and kind_of_column(body, columns[0]) == "words":
            return True
    kinds = {at: kind_of_column(body, at) for at in columns}
    figures = [at for at in columns if kinds[at] in ("number", "date")]
    is_alike = all(kind_of(first[at]) == kinds[at] for at in figures)
    names = [first[at] for at in figures]
    is_scale = len(names) > 2 and steps(names) is not None
    is_years = all(map(YEAR.fullmatch, names))
    return bool(first[0]) and is_alike and not is_years and not is_scale


def _first_wide(rows: list[Row]) -> int | None:
    """The first row that is about as wide as the table, unless it is plainly data."""
    widths = list(map(width_of, rows))
    usual = sorted(widths)[(len(widths) - 1) * 3 // 4] if widths else 0  # one ragged row aside
    for number, (row, width) in enumerate(zip(rows, widths, strict=True)):
        is_corner_blank = not row[0] and len(row) == usual == width + 1
        is_group = number + 1 < len(rows) and _heads(row, rows[number + 1])
        is_spanning = not row[0] and is_group and len(own(row)) > 1
        if width > max(usual * 2 / 3, 1) or is_corner_blank or is_spanning:
            cells = own(row)
            is_form = cells[0].endswith(":") and not cells[-1].endswith(":")
            is_numbers = row[0] and all(map(_NUMBER.fullmatch, cells))
            return None if is_form or is_numbers else number
    return None


def _is_title(row: Row) -> bool:
    return bool(row[0]) and width_of(row) == 1


def _spread(upper: Row, lower: Row) -> Row:
    """`upper`, with each label also in the empty places to its right that it plainly heads."""
    if any(continues(upper, at) for at in range(len(upper))):
        return upper
    spread = [*upper, *[""] * (len(lower) - len(upper))]
    starts = [at for at, label in enumerate(upper) if label and cell_at(lower, at)]
    spans = {}
    for start in starts:
        end = start + 1
        while cell_at(lower, end) and not spread[end]:
            end += 1
        if end > start + 1:
            spans[start] = end
    widths = [end - start for start, end in spans.items()]
    is_periodic = len(spans) > 1 and len({lower[start] for start in spans}) == 1
    most = max(widths[:-1] or widths, default=0)  # nothing shows where the last one ends
    first, shift = min(spans, default=0), 0
    while is_periodic and shift < min(first, most - 1) and not upper[first - shift - 1]:
        if lower[first - shift - 1] != lower[first - shift - 1 + widths[0]]:
            break
        shift += 1  # the labels stand over the middle of their columns
    for start, end in spans.items():
        for at in range(start - shift, min(start - shift + most, end)):
            spread[at] = Merged(upper[start]) if at > start - shift else upper[start]
    return spread


def _heads(upper: Row, lower: Row) -> bool:
    """Whether `upper` has labels for groups of the labels in `lower`, and nothing else."""
    if _is_title(upper) or has_amount(upper) or any(cell.endswith(":") for cell in upper):
        return False
    spread = _spread(upper, lower)
    spanning = {spread[at] for at in range(len(spread)) if continues(spread, at)}
    single = [at for at, label in enumerate(spread) if label and label not in spanning]
    is_free = all(cell_at(lower, at) in ("", spread[at]) for at in single)
    is_merged = any(isinstance(cell, Merged) for cell in upper)
    is_repeated = len(set(own(lower))) < len(own(lower))
    is_beside_stub = not upper[0] and len(spanning) > 1
    is_plain = is_merged or is_repeated or is_beside_stub or (single and len(own(lower)) > 1)
    return bool(spanning and is_free and is_plain and _divides(spread, lower))


def _divides(upper: Row, lower: Row) -> bool:
    """Whether a label in `upper` spans several cells of `lower`."""
    under = {(upper[at], cell_at(lower, at)) for at in range(len(upper)) if upper[at]}
    return max(Counter(label for label, cell in under if cell).values(), default=0) > 1


def _goes_on(upper: Row, lower: Row, body: list[Row]) -> bool:
    """Whether `lower` is one more row of the header: narrower labels, or units."""
    is_held = any(
        isinstance(cell, Merged) and cell and not continues(lower, at)
        for at, cell in enumerate(lower)
    )
    if is_held and _divides(upper, lower):
        return True
    if has_amount(lower) or (_is_title(lower) and not is_held):
        return False
    new = [at for at, cell in enumerate(lower) if cell and cell != cell_at(upper, at)]
    over_figures = [
        at
        for at in new
        if (kind := kind_of_column(body, at)) in ("number", "date")
        and (kind_of(lower[at]) not in ("", kind) or YEAR.fullmatch(lower[at]))
    ]
    is_units = all(
        (at in over_figures and not YEAR.fullmatch(lower[at])) or lower[at][0] in "([" for at in new
    )
    if new and is_units:
        return True
    if _heads(upper, lower):  # under a blank corner, a record of words looks much the same
        is_repeated = len(set(own(lower))) < len(own(lower))
        return bool(over_figures or is_repeated or lower[0] in ("", upper[0]))
    is_merged = any(continues(upper, at) for at in over_figures)
    return is_merged and len(over_figures) > 1 and _divides(upper, lower)
