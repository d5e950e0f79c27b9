"""Writes a table as text in which each row names its columns, so any chunk of it stands alone."""

import re
from collections.abc import Iterable
from itertools import chain, islice, zip_longest

from treadle.retrieval.readers.parts import check_length

HEADER_WITHIN = 30  # rows
_NUMBER = re.compile(r"[-+]?[\d.,]+%?")


class Merged(str):
    """A place in a table that a merged cell covers, other than its first, with the cell's text."""


def table_text(
    rows: Iterable[Iterable[str]], *, has_header: bool = True, header_rows: int = 0
) -> str:
    """One line a row: `Team: Blues; Cups: 1`. Titles above the header are kept as they are.

    `header_rows` is how many rows the file itself marks as the header, if it does.
    """
    tidy = filter(any, ([" ".join(cell.split()) for cell in row] for row in rows))
    top = list(islice(tidy, HEADER_WITHIN))
    header_at = find_header(top) if has_header else None
    lines, length = [], 0
    for number, row in enumerate(chain(top, tidy)):
        if header_at is None or number <= header_at:
            line = " | ".join(filter(None, row))
        else:
            line = _labelled(top[header_at], row)
        lines.append(line)
        check_length(length := length + len(line))
    return "\n".join(lines)


def labelled_text(rows: list[list[str]]) -> str:
    """The same for a table whose first row is known to be its header."""
    header, *body = rows
    lines = (_labelled(header, row) if any(row[1:]) else row[0] for row in body)
    return "\n".join([" | ".join(filter(None, header)), *lines])


def _labelled(header: list[str], row: list[str]) -> str:
    cells = zip_longest(header, row, fillvalue="")
    return "; ".join(f"{name}: {cell}" if name else cell for name, cell in cells if cell)


def find_header(rows: list[list[str]]) -> int | None:
    """The first row that is about as wide as the table, unless it is plainly data."""
    widths = list(map(_width, rows))
    usual = sorted(widths)[(len(widths) - 1) * 3 // 4] if widths else 0  # one ragged row aside
    for number, (row, width) in enumerate(zip(rows, widths, strict=True)):
        is_corner_blank = not row[0] and len(row) == usual == width + 1
        if width > max(usual * 2 / 3, 1) or is_corner_blank:
            cells = list(filter(None, row))
            is_form = cells[0].endswith(":") and not cells[-1].endswith(":")
            is_numbers = row[0] and all(map(_NUMBER.fullmatch, cells))
            return None if is_form or is_numbers else number
    return None


def _width(row: list[str]) -> int:
    """The cells with text. A title that was merged across the table may be repeated in each."""
    cells = list(filter(None, row))
    return 1 if len(set(cells)) == 1 else len(cells)
