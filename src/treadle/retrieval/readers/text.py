"""Reads plain text, Markdown, source code and CSV."""

import csv
import io
import logging
import re
from collections import Counter
from itertools import islice

import chardet

from treadle.retrieval.readers.parts import (
    MAX_CHARACTERS,
    MAX_TITLE,
    Part,
    UnreadableFile,
    opening_title,
)
from treadle.retrieval.readers.tables import table_text

logger = logging.getLogger(__name__)

# With Windows-1253 allowed, "Café – 5 €" is taken for Greek. ISO 8859-7 has its letters but for Ά.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "iso8859-7", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("koi8-r", "koi8-u", "cp874", "cp932", "euc_jp", "cp949", "gb18030", "big5"),
]
_FRONT_MATTER = re.compile(r"---\n(.*?\n)---\n", re.DOTALL)
_DECLARED_TITLE = re.compile(r"^title: *[\"']?(.+?)[\"']?$", re.MULTILINE)
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\n')


def encoding_of(data: bytes, name: str) -> str:
    """The encoding of the file `name`. Only Unicode's can be told for certain."""
    plain = data.replace(b"\x1b[", b"  ")  # a log's colour codes would pass for binary data
    found = chardet.detect(plain, include_encodings=_ENCODINGS, max_bytes=len(data))["encoding"]
    if found is None:
        raise UnreadableFile("is binary data, not text")
    if not found.lower().startswith(("ascii", "utf")):
        logger.warning(
            "Read %r as %s, which is a guess. If its letters come out wrong, save it as UTF-8.",
            name,
            found,
        )
    return found


def decode(data: bytes, encoding: str, errors: str) -> str:
    """The text of a file, with Unix line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding, errors).read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise UnreadableFile(f"is not in {encoding} ({error}); name its encoding") from error


def read_code(text: str) -> list[Part]:
    """Code stays as written. Its first line is no title."""
    return [Part(text)]


def read_text(text: str) -> list[Part]:
    """Text and Markdown stay as written, so that a quote can be found in the file."""
    front = _FRONT_MATTER.match(text)
    if front and (declared := _DECLARED_TITLE.search(front[1])):
        return [Part(text, title=declared[1][:MAX_TITLE])]
    return [Part(text, title=opening_title(text[front.end() :] if front else text))]


def read_csv(text: str) -> list[Part]:
    """Values separated by commas, semicolons, tabs or bars."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))  # by default, 128 KiB a cell
    if declared := _DECLARED_DELIMITER.match(text):
        text, delimiter = text[declared.end() :], declared[1]
    else:
        delimiter = max("\t;,|", key=lambda candidate: _fit(text[:100_000], candidate))
    rows = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    return [Part(table_text(rows))]


def _fit(sample: str, delimiter: str) -> tuple[int, int]:
    """How many rows `delimiter` cuts into the same number of cells, and that number."""
    rows = csv.reader(io.StringIO(sample), delimiter=delimiter, skipinitialspace=True)
    widths = Counter(len(row) for row in islice(rows, 100) if len(row) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 0))
