"""Reads the rows of CSV files and of a workbook's sheets, for an index's text and for queries."""

import csv
import io
import re
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from functools import lru_cache
from itertools import chain, groupby, islice, pairwise, repeat, starmap, zip_longest
from typing import Any

from treadle.retrieval.readers.parts import MAX_CHARACTERS, MAX_UNPACKED_BYTES, Part, UnreadableFile
from treadle.retrieval.readers.tables import table_text

Rows = Iterator[list[str]]

_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\n')
_DIGIT = re.compile(r"\d")
_NO_VALUE = re.compile(rb"</(?:\w+:)?f>\s*(?:<(?:\w+:)?v ?/>|<(?:\w+:)?v></|</)")


def read_csv(text: str) -> list[Part]:
    """Values separated by commas, semicolons, tabs or bars."""
    return [Part(table_text(csv_rows(text)[0]))]


def csv_rows(text: str) -> tuple[Rows, str]:
    """The rows of a CSV file, and what separates their cells."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))  # by default, 128 KiB a cell
    if declared := _DECLARED_DELIMITER.match(text):
        text, delimiter = text[declared.end() :], declared[1]
    else:
        delimiter = max("\t;,|", key=lambda candidate: _fit(text[:100_000], candidate))
    return csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True), delimiter


def _fit(sample: str, delimiter: str) -> tuple[int, int]:
    """How many rows `delimiter` cuts into the same number of cells, and that number."""
    rows = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    widths = Counter(len(row) for row in islice(rows, 100) if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))


def read_workbook(data: bytes) -> list[Part]:
    """One part for each sheet with text, under the sheet's name."""
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise UnreadableFile("is locked with a password, or in an old format; save a plain copy")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UnreadableFile(f"unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB")
    parts = []
    for name, rows in sheet_rows(io.BytesIO(data)):
        if text := "\n\n".join(filter(None, map(table_text, _tables(rows)))):
            title = None if re.fullmatch(r"Sheet ?\d*", name) else name
            parts.append(Part(f"# {name}\n{text}", title=title))
    return parts


def _tables(rows: Rows) -> Iterator[Rows]:
    """The rows of each table. One starts after an empty row, with words over numbers."""
    number, after_gap = 0, False
    above: list[str] = []  # the last row of more than one cell

    def table_of(pair: tuple[list[str], list[str]]) -> int:
        nonlocal number, after_gap, above
        row, below = pair
        if (width := sum(map(bool, row))) > 1:
            if after_gap and not _DIGIT.search("".join(row)):
                columns = zip(above, row, below, strict=False)
                number += any(_DIGIT.search(a) and b and _DIGIT.search(c) for a, b, c in columns)
            above, after_gap = row, False
        after_gap = after_gap or not width
        return number

    for _, pairs in groupby(pairwise(chain(rows, [[]])), table_of):
        yield (row for row, _ in pairs)


def sheet_rows(workbook: io.BytesIO) -> Iterator[tuple[str, Rows]]:
    """Each sheet's name and rows. A formula gives its last computed value, or else itself."""
    has_formulas = _may_lack_values(workbook)
    formulas = _sheets(workbook, data_only=False) if has_formulas else repeat(None)
    for sheet, written in zip(_sheets(workbook, data_only=True), formulas, strict=False):
        rows = zip(sheet.iter_rows(), written.values if written else repeat(()), strict=False)
        yield sheet.title, (list(starmap(_cell_text, zip_longest(*row))) for row in rows)


def _sheets(workbook: io.BytesIO, *, data_only: bool) -> Iterator[Any]:
    import openpyxl

    with closing(openpyxl.load_workbook(workbook, read_only=True, data_only=data_only)) as book:
        sheet: Any
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs write a wrong size, which would hide rows
            yield sheet


def _may_lack_values(workbook: io.BytesIO) -> bool:
    """Whether to read the formulas too, which takes as long again."""
    with zipfile.ZipFile(workbook) as archive:
        names = [name for name in archive.namelist() if "worksheets/" in name]
        return any(_NO_VALUE.search(archive.read(name)) for name in names)


def _cell_text(cell: Any, formula: object) -> str:
    value = cell.value
    if value is None:
        return formula if isinstance(formula, str) and cell.data_type == "n" else ""
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if re.fullmatch("0{2,}", cell.number_format):  # a code with leading zeros
            return f"{value:0{len(cell.number_format)}.0f}"
        is_percent = "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)
        if is_percent:
            return f"{value * 100:.15g}%"
        digits = f"{value:.15g}" if isinstance(value, float) else str(value)
        return "-" * (value < 0) + _currency(cell.number_format) + digits.removeprefix("-")
    return str(value)


@lru_cache(maxsize=1000)
def _currency(number_format: str) -> str:
    """The sign or code that a format shows. `[$€-407]` has one, and `[$-409]` only a language."""
    shown = re.sub(r"\[\$([^]-]*)[^]]*\]|\[[^]]*\]|_.", r'"\1"', number_format[:300])
    found = re.search(r'([A-Z]{0,2}[$¢-¥\u20a0-\u20c0])|" ?([A-Z]{3}) ?"', shown)
    return (found[1] or f"{found[2]} ") if found else ""
