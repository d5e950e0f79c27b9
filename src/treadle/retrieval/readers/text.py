"""Reads plain text, Markdown and source code."""

import io
import re

import chardet

from treadle.retrieval.readers.parts import MAX_TITLE, Part, UnreadableFile, opening_title

_FRONT_MATTER = re.compile(r"---\n(.*?\n)---\n", re.DOTALL)
_DECLARED_TITLE = re.compile(r"^title: *[\"']?(.+?)[\"']?$", re.MULTILINE)


def decode(data: bytes, encoding: str | None = None, errors: str = "replace") -> str:
    """The text of a file, with Unix line ends."""
    encoding = (
        encoding
        or chardet.detect(
            data,
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            prefer_superset=True,
            max_bytes=len(data) or 1,
        )["encoding"]
    )
    if encoding is None:
        raise UnreadableFile("is binary data, not text")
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
