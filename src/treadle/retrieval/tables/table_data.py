"""Turns the rows of a CSV file or a sheet into a typed table in SQLite, and notes its flaws."""

import re
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from math import fsum

from treadle.retrieval.readers.parts import UnreadableFile
from treadle.retrieval.readers.tables.header import HEADER_WITHIN, Header, find_header
from treadle.retrieval.tables.columns import Kind, Spellings, has_digit, is_missing, spellings
from treadle.retrieval.tables.exact_sql import Cell, connect
from treadle.retrieval.tables.sql_text import sql_name, tidy

MAX_COLUMNS, MAX_CELLS = 2000, 20_000_000
_TOTAL = re.compile(r"(grand |sub[- ]?)?totals?:?", re.IGNORECASE)
_FORMULA = re.compile(r"=[^=]*[A-Z]\$?\d")
_UNDER_TOTAL = 3  # rows, such as an average, that go with the total above them
_ALPHANUMERIC = re.compile(r"[^\W_]")
_YEAR = re.compile(r"(19|20)\d\d")
_FIXES = {
    "number": "may have a decimal mark or a thousands separator. Save numbers as 1234.5",
    "date": "may have the day or the month first. Save dates as 2024-12-31",
}


@dataclass(frozen=True)
class Column:
    """A column. One with a `doubt` can't be read, and a `note` goes with any result that reads it.

    `values` are a text column's distinct ones, commonest first, or a date column's first and last.
    """

    name: str
    kind: Kind
    unit: str = ""
    values: tuple[str, ...] = ()
    doubt: str = ""
    note: str = ""


@dataclass(frozen=True)
class TableData:
    """A table of `count` rows. `image` is a serialized database, in which it is named `_rows`."""

    columns: list[Column]
    count: int
    image: bytes
    note: str


def load(rows: Iterable[list[str]], *, point: str | None, is_sheet: bool) -> TableData:
    """The table in `rows`. `point` is the decimal mark to assume where no cell shows it."""
    grid = _Grid(rows, is_sheet)
    spelled = grid.spelled()
    grid.check_one_table(spelled)
    notes = []
    # The header's cells that could be among the numbers or dates under them.
    alike = [
        label
        for label, each in zip(grid.header, spelled, strict=True)
        if each.ways and spellings({label: 1}).kind == each.kind and not _YEAR.fullmatch(label)
    ]
    is_all_alike = 0 < len(alike) == sum(bool(each.ways) for each in spelled)
    if is_all_alike and not all(map(str.isdecimal, alike)):
        notes.append(f"Row {grid.header_number} was read as a record, not as the header.")
        grid.lower_header()
        spelled = grid.spelled()
    elif is_all_alike:
        notes.append(f"Row {grid.header_number} was read as the header, not as a record.")
    if extra := grid.extra_rows(spelled):
        shown = "; ".join(f"row {grid.numbers[at]} ({grid.label(at)!r:.40})" for at in extra[:3])
        notes.append(
            f"Left out as totals, units or notes: {shown}{' and more' * (len(extra) > 3)}."
        )
        grid.drop(set(extra))
        spelled = grid.spelled()
    proven = {each.proven for each in spelled}
    if is_sheet or not proven & {".", ","}:
        proven.add(point)  # a sheet's own numbers have points, whatever its text has
    columns: dict[str, Column] = {}
    values = []
    for at, (label, cells) in enumerate(zip(grid.header, grid.columns, strict=True)):
        if label or any(cells):
            name = sql_name(label or f"column {at + 1}", "column", columns)
            columns[name], stored = _column(name, cells, spelled[at], proven, grid.numbers)
            values.append(map(stored.get, cells))
    with closing(connect()) as db:
        db.execute(f"CREATE TABLE _rows ({', '.join(map(_declared, columns.values()))})")
        db.execute("BEGIN")
        marks = ", ".join("?" * len(columns))
        db.executemany(f"INSERT INTO _rows VALUES ({marks})", zip(*values, strict=True))
        db.execute("COMMIT")
        return TableData(list(columns.values()), len(grid.numbers), db.serialize(), " ".join(notes))


class _Tidied(dict[str, str]):
    """Tidies each distinct cell once, so that equal cells share their memory too."""

    def __missing__(self, cell: str) -> str:
        tidied = tidy(cell)
        self[cell] = tidied = cell if tidied == cell else tidied
        return tidied


class _Grid:
    """The `header`, the cells under it by column, and the `numbers` of their rows in the file."""

    def __init__(self, rows: Iterable[list[str]], is_sheet: bool) -> None:
        filled = ((at, row) for at, row in enumerate(rows, 1) if _ALPHANUMERIC.search("".join(row)))
        top = [(at, list(map(tidy, row))) for at, row in islice(filled, HEADER_WITHIN)]
        if not top:
            raise UnreadableFile("holds no rows")
        header = find_header([row for _, row in top])
        is_list = all(sum(map(bool, row)) == 1 for _, row in top)
        if header is None and is_list and not has_digit("".join(top[0][1])):
            header = Header(0, 1, top[0][1])
        if header and header.end > header.start + 1:
            units = top[header.end - 1][1]
            if all(cell[0] in "([" for cell in units if cell):  # which are no part of a name
                pairs = zip_longest(header.labels, units, fillvalue="")
                names = [label.removesuffix(unit).strip() for label, unit in pairs]
                header = Header(header.start, header.end - 1, names)
        self.header = list(header.labels) if header else []
        self.header_number = top[header.start if header else 0][0]
        self.columns: list[list[str]] = []
        self.numbers = array("L")
        rest = chain(top[header.end if header else 0 :], filled)
        repeated = [row for _, row in top[header.start : header.end]] if header else []
        body = (entry for entry in rest if entry[1] not in repeated)  # as on each printed page
        self._fill(body if is_sheet or not self.header else self._not_ragged(body))
        self.header += [""] * (len(self.columns) - len(self.header))

    def _not_ragged(self, rows: Iterable[tuple[int, list[str]]]) -> Iterator[tuple[int, list[str]]]:
        """A separator in a cell with no quotes puts all later cells in the wrong columns."""
        width, longer, has_fitting = len(self.header), 0, False
        for at, row in rows:
            if len(row) <= width:
                has_fitting = has_fitting or len(row) == width
            elif not longer and "".join(row[width:]).strip():
                longer = at
            if longer and has_fitting:
                raise UnreadableFile(
                    f"has more cells in row {longer} than in its header; put quotes around any "
                    "cell that has the separator in it"
                )
            yield at, row

    def _fill(self, rows: Iterator[tuple[int, list[str]]]) -> None:
        tidied = _Tidied()
        self.columns = [[] for _ in self.header]
        while batch := list(islice(rows, 1000)):
            width = max(len(self.columns), *(len(row) for _, row in batch))
            if width > MAX_COLUMNS or width * (len(self.numbers) + len(batch)) > MAX_CELLS:
                raise UnreadableFile(
                    f"has over {MAX_COLUMNS:,} columns or {MAX_CELLS:,} cells; split it into parts"
                )
            self.columns += [[""] * len(self.numbers) for _ in range(width - len(self.columns))]
            turned = zip_longest(*(row for _, row in batch), fillvalue="")
            for column, cells in zip_longest(self.columns, turned, fillvalue=[""] * len(batch)):
                column.extend(map(tidied.__getitem__, cells))
            self.numbers.extend(at for at, _ in batch)

    def spelled(self) -> list[Spellings]:
        return [spellings(Counter(cells)) for cells in self.columns]

    def lower_header(self) -> None:
        """Make the header the first record."""
        for cells, label in zip(self.columns, self.header, strict=True):
            cells.insert(0, label)
        self.numbers.insert(0, self.header_number)
        self.header = [""] * len(self.header)

    def row(self, at: int) -> list[str]:
        return [cells[at] for cells in self.columns]

    def label(self, at: int) -> str:
        return next(filter(None, self.row(at)))

    def drop(self, rows: set[int]) -> None:
        kept = [at for at in range(len(self.numbers)) if at not in rows]
        self.columns = [[cells[at] for at in kept] for cells in self.columns]
        self.numbers = array("L", (self.numbers[at] for at in kept))

    def check_one_table(self, spelled: list[Spellings]) -> None:
        """Refuse a second header: after an empty row, words in place of all numbers and dates."""
        typed = [cells for cells, each in zip(self.columns, spelled, strict=True) if each.ways]
        for at in range(1, len(self.numbers) - 1 if typed else 0):
            is_titled = at > 1 and self._follows_gap(at - 1)
            if (self._follows_gap(at) or is_titled) and not any(has_digit(c[at]) for c in typed):
                is_wide = sum(map(bool, self.row(at))) > 1
                if is_wide and any(not is_missing(c[at]) and has_digit(c[at + 1]) for c in typed):
                    raise UnreadableFile(
                        f"seems to have a second table from row {self.numbers[at]}; give each "
                        "table a sheet or a file of its own"
                    )

    def _follows_gap(self, at: int) -> bool:
        return self.numbers[at] > self.numbers[at - 1] + 1

    def extra_rows(self, spelled: list[Spellings]) -> list[int]:
        """The rows that are units under the header, totals, or notes under the table."""
        end = len(self.numbers)
        while end > 2 and self._is_note(end - 1):
            end -= 1
        if end > 1 and end < len(self.numbers) and not self._is_set_off(end, spelled):
            end = len(self.numbers)
        named = {
            at
            for cells in self.columns[:3]
            for total in filter(_TOTAL.fullmatch, set(cells))
            for at in range(end)
            if cells[at] == total and self.label(at) == total
        }
        starts = dict(zip(sorted(named), [0, *(at + 1 for at in sorted(named))], strict=False))
        totals = {at for at in named if self._is_total(starts[at], at, spelled)}
        if end > 2 and end - 1 not in named and self._is_total(0, end - 1, spelled):
            totals.add(end - 1)
        last = max(totals, default=0)
        if last and end - last <= _UNDER_TOTAL + 1 and self.label(last)[:3].lower() != "sub":
            end = last + 1
        units = [0] if end > 1 and self._is_units(spelled) else []
        return [*sorted({*units, *totals}), *range(end, len(self.numbers))]

    def _is_units(self, spelled: list[Spellings]) -> bool:
        """Whether the first row has only words over the numbers and dates, and no other text."""
        cells = zip(self.row(0), spelled, strict=True)
        return all(is_missing(cell) or (each.ways and not has_digit(cell)) for cell, each in cells)

    def _is_note(self, at: int) -> bool:
        is_alone = sum(map(bool, self.row(at))) == 1 < sum(map(bool, self.row(0)))
        return is_alone and any(map(str.isalpha, self.label(at)))

    def _is_set_off(self, at: int, spelled: list[Spellings]) -> bool:
        """Whether the lone cell in row `at` is no record with all else left blank."""
        kind = next(each.kind for each, cell in zip(spelled, self.row(at), strict=True) if cell)
        is_under_total = _TOTAL.fullmatch(self.label(at - 1))
        return bool(
            self._follows_gap(at) or kind != "text" or is_under_total or ": " in self.label(at)
        )

    def _is_total(self, start: int, at: int, spelled: list[Spellings]) -> bool:
        """Two signs make a total: its name, adding up the rows from `start`, and unlike cells."""
        sums, is_unlike = 0, False
        for cells, each in zip(self.columns, spelled, strict=True):
            values = next(iter(each.ways.values()), {})
            if each.kind == "number" and (total := values.get(cells[at])):
                parts = [n for cell in cells[start:at] if (n := values.get(cell))]
                miss = abs(fsum(map(float, parts)) / float(total) - 1)
                # A few numbers may add up by chance, and many may be off by their rounding.
                sums += (len(parts) > 1 and miss < 1e-12) + (len(parts) > 3 and miss < 1e-3)
            elif not cells[at] or (each.ways and cells[at] not in values):
                is_unlike = is_unlike or (at > start and all(cells[start:at]))
        label = self.label(at)

        def is_new() -> bool:
            return any(map(str.isalpha, label)) and all(
                c.count(label) < 2 for c in self.columns[:3]
            )

        if _TOTAL.fullmatch(label):
            return bool(sums or is_unlike or (at == len(self.numbers) - 1 and is_new()))
        return bool(sums and is_unlike) or (sums > 1 and is_new())


def _column(
    name: str, cells: list[str], spelled: Spellings, proven: set[str | None], numbers: "array[int]"
) -> tuple[Column, dict[str, Cell]]:
    """The column, and what to store for each of its cells."""
    counts, kind = Counter(cells), spelled.kind
    del counts[""]

    def place(cell: str) -> str:
        return f"{cell!r:.40} in row {numbers[cells.index(cell)]}"

    if formula := next(filter(_FORMULA.match, counts), None):
        fix = "is a formula with no saved value. Open the file in a spreadsheet and save it."
        return Column(name, kind, doubt=f"{place(formula)} {fix}"), {}
    if kind == "text":
        commonest = sorted(counts, key=counts.__getitem__, reverse=True)
        column = Column(name, kind, values=tuple(commonest))
        return column, {cell: cell for cell in counts}
    agreed = [way for way in spelled.ways if way in proven]
    values, *others = (spelled.ways[way] for way in (agreed if len(agreed) == 1 else spelled.ways))
    unclear = [cell for other in others for cell in values if values[cell] != other.get(cell)]
    strays = [cell for cell in counts if cell not in values and not is_missing(cell)]
    doubt = note = ""
    if unclear:
        doubt = f"{place(unclear[0])} {_FIXES[kind]}."
    elif unread := list(filter(has_digit, strays)):
        doubt = f"{place(unread[0])} can't be read as a {kind} like the others. Correct that cell."
    elif len(spelled.units) > 1:
        doubt = f"it mixes {' and '.join(spelled.units[:3])}. Put the unit in a column of its own."
    elif strays:
        count = sum(counts[cell] for cell in strays)
        more = f" and {count - 1:,} more" * (count > 1)
        note = f"Left out of {name} as no {kind}: {place(strays[0])}{more}."
    days = sorted(map(str, values.values())) if kind == "date" and not doubt else []
    unit = spelled.units[0] if len(spelled.units) == 1 else ""
    return Column(name, kind, unit, (*days[:1], *days[-1:]), doubt, note), values


def _declared(column: Column) -> str:
    if column.kind != "text":
        return f"{column.name} {'NUMERIC' if column.kind == 'number' else 'TEXT'}"
    text = "".join(column.values)
    if text.isdecimal():
        return f"{column.name} TEXT COLLATE digits"
    return f"{column.name} TEXT COLLATE {'NOCASE' if text.isascii() else 'folded'}"
