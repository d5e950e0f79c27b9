"""Reads the rows of CSV files and of a workbook's sheets, for an index's text and for queries."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime, time
from itertools import islice
from typing import Any

from treadle.retrieval.readers.parts import MAX_CHARACTERS, Part
from treadle.retrieval.readers.tables import table_text

Rows = Iterator[list[str]]

_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\n')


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


def sheet_parts(workbook: io.BytesIO) -> list[Part]:
    """One part for each sheet with text, under the sheet's name."""
    parts = []
    for name, rows in sheet_rows(workbook):
        if text := table_text(rows):
            title = None if re.fullmatch(r"Sheet ?\d*", name) else name
            parts.append(Part(f"# {name}\n{text}", title=title))
    return parts


def sheet_rows(workbook: io.BytesIO) -> Iterator[tuple[str, Rows]]:
    """Each sheet's name and rows. A formula gives its last computed value."""
    import openpyxl

    with closing(openpyxl.load_workbook(workbook, read_only=True, data_only=True)) as book:
        sheet: Any
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs write a wrong size, which would hide rows
            yield sheet.title, (list(map(_cell_text, row)) for row in sheet.iter_rows())


def _cell_text(cell: Any) -> str:
    value = cell.value
    if isinstance(value, datetime) and value.time() == time():
        return value.date().isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if re.fullmatch("0{2,}", cell.number_format):  # a code with leading zeros
            return f"{value:0{len(cell.number_format)}.0f}"
        is_percent = "%" in re.sub(r'"[^"]*"|\\.', "", cell.number_format)
        if is_percent:
            return f"{value * 100:.15g}%"
        return f"{value:.15g}" if isinstance(value, float) else str(value)
    return "" if value is None else str(value)
