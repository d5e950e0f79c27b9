"""Reads plain text, Markdown and source code."""

import io
import logging
import re

import chardet

from treadle.retrieval.readers.parts import (
    MAX_TITLE,
    Part,
    UnreadableFile,
    opening_title,
)

logger = logging.getLogger(__name__)

# With Windows-1253 allowed, "Café – 5 €" is taken for Greek. ISO 8859-7 has its letters but for Ά.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1250", "cp1251", "cp1252", "iso8859-7", "cp1254", "cp1255", "cp1256", "cp1257"),
    *("koi8-r", "koi8-u", "cp874", "cp932", "euc_jp", "cp949", "gb18030", "big5"),
]
_FRONT_MATTER = re.compile(r"---\n(.*?\n)---\n", re.DOTALL)
_DECLARED_TITLE = re.compile(r"^title: *[\"']?(.+?)[\"']?$", re.MULTILINE)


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


def decode(data: bytes, encoding: str | None = None, errors: str = "replace") -> str:
    """The text of a file, with Unix line ends."""
    encoding = encoding or encoding_of(data, "")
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
