"""Reads values that are separated by commas, semicolons, tabs or bars."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice

from treadle.retrieval.readers.parts import MAX_CHARACTERS, Part
from treadle.retrieval.readers.tables.writing import sheet_text

Rows = Iterator[list[str]]

_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\n')


def read_csv(text: str) -> list[Part]:
    """The file's tables, of which there is usually one."""
    return [Part(sheet_text(csv_rows(text)[0]))]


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
