"""A table's rows of cells, and what can be told about a cell, a row or a column from its text."""

import re
from collections import Counter
from itertools import pairwise

Row = list[str]

YEAR = re.compile(r"(19|20)\d\d")
_FIGURE = re.compile(r"(?:[A-Z]{3} |[A-Z]{1,2}\$)?\W{0,4}\d[\d\W]*(?:[eE][-+]\d+| [^\W\d]{1,3})?")
_DATE = re.compile(r"\d+([-/.])\d+\1\d+|\d+:\d\d|\d{4}[-/]\d\d")
_NOTHING = re.compile(r"[-–—.?*\s]*|#?n[/.]?a\.?|nan|null|none", re.IGNORECASE)


class Merged(str):
    """A place in a table that a merged cell covers, other than its first, with the cell's text."""


class Prominent(str):
    """A cell that the file sets off as a header would be, such as with bold type."""


def continues(row: Row, at: int) -> bool:
    """Whether the place `at` belongs to the cell on its left."""
    return 0 < at < len(row) and isinstance(row[at], Merged) and row[at] == row[at - 1]


def own(row: Row) -> Row:
    """The cells with text, each merged one once."""
    return [cell for at, cell in enumerate(row) if cell and not continues(row, at)]


def cell_at(row: Row, at: int) -> str:
    """The cell at a place, which is empty if the row is too short."""
    return row[at] if 0 <= at < len(row) else ""


def width_of(row: Row) -> int:
    """The places with text. A title that was merged across the table may be repeated in each."""
    cells = list(filter(None, row))
    return 1 if len(set(cells)) == 1 else len(cells)


def kind_of(cell: str) -> str:
    """One of "number", "date" and "words", or nothing for a blank or a dash."""
    if _NOTHING.fullmatch(cell):
        return ""
    if _FIGURE.fullmatch(cell):
        return "date" if _DATE.match(cell) else "number"
    return "words"


def kind_of_column(rows: list[Row], at: int) -> str:
    """The commonest kind among a column's cells."""
    kinds = Counter(filter(None, (kind_of(cell_at(row, at)) for row in rows if width_of(row) > 1)))
    return max(kinds, key=kinds.__getitem__, default="")


def has_amount(row: Row) -> bool:
    """Whether a cell is a number other than a year."""
    return any(kind_of(cell) == "number" and not YEAR.fullmatch(cell) for cell in row)


def steps(cells: Row) -> int | None:
    """The step by which whole numbers go up or down, if it is always the same."""
    if not all(cell.isdecimal() and len(cell) < 10 for cell in cells):
        return None
    steps = {int(later) - int(earlier) for earlier, later in pairwise(cells)}
    return steps.pop() or None if len(steps) == 1 else None
