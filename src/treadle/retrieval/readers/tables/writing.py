"""Writes a table as text in which each row names its columns, so any chunk of it stands alone."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain, zip_longest

from treadle.retrieval.readers.parts import check_length
from treadle.retrieval.readers.tables.cells import (
    Merged,
    Prominent,
    Row,
    cell_at,
    continues,
    own,
)
from treadle.retrieval.readers.tables.header import HEADER_WITHIN, find_header, lacks_header
from treadle.retrieval.readers.tables.regions import one_below_another, side_by_side

_LONGEST_SECTION = 80  # characters
_SIGN = re.compile(r"[($¢-¥\u20a0-\u20c0]+|[)%]+")
_TOTAL = re.compile(r"\b(sub)?total", re.IGNORECASE)


def table_text(
    rows: Iterable[Iterable[str]], *, has_header: bool = True, header_rows: int = 0
) -> str:
    """One line a row: `Team: Blues; Cups: 1`. Titles above the header are kept as they are.

    `header_rows` is how many rows the file itself marks as the header, if it does.
    """
    return _written(_tidy(rows), has_header, header_rows)


def sheet_text(rows: Iterable[Iterable[str]]) -> str:
    """The same for a grid that may hold several tables, with empty rows or columns between."""
    texts = (
        _written(table, has_header)
        for strip in side_by_side(_tidy(rows))
        for band, has_header in one_below_another(strip)
        for table in side_by_side(band)
    )
    return "\n\n".join(filter(None, texts))


def labelled_text(rows: list[Row]) -> str:
    """The same for a table whose first row is known to be its header."""
    header, *body = rows
    lines = (_labelled(header, row) if any(row[1:]) else row[0] for row in body)
    return "\n".join([" | ".join(filter(None, header)), *lines])


def _tidy(rows: Iterable[Iterable[str]]) -> list[Row]:
    tidy, length = [], 0
    for row in rows:
        tidy.append(cells := [type(cell)(" ".join(cell.split())) for cell in row])
        check_length(length := length + len(cells) + sum(map(len, cells)))
    return tidy


def _written(rows: list[Row], has_header: bool, marked: int = 0) -> str:
    filled = [at for at, row in enumerate(rows) if any(row)]
    top = [rows[at] for at in filled[:HEADER_WITHIN]]
    header = find_header(top, sum(at < marked for at in filled)) if has_header else None
    if header is None or (not marked and lacks_header(top[header.start :], header)):
        used = sorted({at for row in rows for at, cell in enumerate(row) if cell})
        lines: Iterable[str] = (_unlabelled(rows[at], used) for at in filled)
    else:
        body = rows[filled[header.end - 1] + 1 :]
        titles = (" | ".join(own(row)) for row in [*top[: header.start], header.labels])
        lines = chain(titles, _records(header.labels, body, top[header.start : header.end]))
    kept, length = [], 0
    for line in filter(None, lines):
        kept.append(line)
        check_length(length := length + len(line))
    return "\n".join(kept)


def _unlabelled(row: Row, used: list[int]) -> str:
    """Empty cells keep their place, so that a reader can still count columns."""
    if len(texts := own(row)) == 1:
        return texts[0]
    cells = [cell_at(row, at) for at in used if not continues(row, at)]
    while not cells[-1]:
        cells.pop()
    return " | ".join(cells).strip()


def _labelled(labels: Row, row: Row) -> str:
    fields: list[list[str]] = []  # each a label and a value
    for at, (label, cell) in enumerate(zip_longest(labels, row, fillvalue="")):
        if not cell:
            continue
        if continues(row, at):
            if label and not fields[-1][0].endswith(label):
                fields[-1][0] = f"{fields[-1][0]} / {label}".removeprefix(" / ")
        elif fields and isinstance(label, Merged) and fields[-1][0] == label:
            is_one_amount = _SIGN.fullmatch(fields[-1][1]) or cell[0] in ")%"
            fields[-1][1] += cell if is_one_amount else f" / {cell}"
        else:
            fields.append([label, cell])
    return "; ".join(
        f"{label.removesuffix(':')}: {cell}" if label else cell for label, cell in fields
    )


def _records(labels: Row, body: list[Row], header: list[Row]) -> Iterator[str]:
    """A line for each row. One that heads a section also leads each of the section's rows."""
    first = next((at for at, label in enumerate(header[-1]) if label), 0)
    width = sum(map(bool, labels))

    def lone(row: Row) -> str:
        cells = list(filter(None, row))
        is_placed = (
            any(row[: first + 1 if labels[0] or not first else first]) or len(cells) >= width
        )
        is_new = cells and not isinstance(cells[0], Merged)
        return cells[0] if is_placed and is_new and len(own(row)) == 1 else ""

    alone = list(map(lone, body))
    opens_with_one = next((title for title, row in zip(alone, body, strict=True) if any(row)), "")
    openers = Counter(
        own(below)[0] for title, below in zip(alone, body[1:], strict=False) if title and any(below)
    )
    is_in_sections = opens_with_one and max(openers.values(), default=0) > 1
    section, has_rows = "", False
    for title, row in zip(alone, body, strict=True):
        if title:
            is_set_off = isinstance(title, Prominent) or title.endswith(":")
            is_sure = is_in_sections or row.count(title) >= width or (opens_with_one and is_set_off)
            is_short = len(title) <= _LONGEST_SECTION and not title.endswith(".")
            section, has_rows = title.removesuffix(":") if is_sure and is_short else "", False
            yield title
        elif not any(row):
            section = "" if has_rows else section
        elif row not in header:  # which is repeated on each printed page
            if section and _TOTAL.search(own(row)[0]):
                section = ""
            has_rows = True
            yield f"{section}; " * bool(section) + _labelled(labels, row)
