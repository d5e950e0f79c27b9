"""Reads the content of a file, or of an attachment, with the built-in reader for its kind."""

from contextvars import ContextVar
from pathlib import PurePath
from pkgutil import resolve_name

from treadle.retrieval.readers import kinds
from treadle.retrieval.readers.parts import Part, UnreadableFile, check_length, damaged, inside

MAX_NESTING = 10
_depth = ContextVar("treadle_attachment_depth", default=0)


def parse(
    reader: str, data: bytes, encoding: str | None = None, errors: str = "replace"
) -> list[Part]:
    """What the built-in `reader` makes of `data`, in this process."""
    from treadle.retrieval.readers.text import decode

    if not data:
        raise UnreadableFile("is empty")
    try:
        reader = true_reader(reader, data)
        read = resolve_name(f"treadle.retrieval.readers.{reader}")
        parts: list[Part] = read(data if reader in kinds.BINARY else decode(data, encoding, errors))
    except (UnreadableFile, ImportError):
        raise
    except Exception as error:  # parsers raise anything at all on a damaged file
        raise damaged(error) from error
    check_length(sum(len(part.text) for part in parts))
    return parts


def parse_inner(name: str, data: bytes) -> list[Part]:
    """The same for a file called `name` that is inside the one being read."""
    if kinds.SECRET_NAME.fullmatch(name):
        raise UnreadableFile("looks like a secret")
    if not (reader := kinds.builtin_reader(name)):
        raise UnreadableFile(f"is of an unsupported kind ({PurePath(name).suffix.lower()})")
    if _depth.get() >= MAX_NESTING:
        raise UnreadableFile(f"is nested more than {MAX_NESTING} levels deep")
    token = _depth.set(_depth.get() + 1)
    try:
        return parse(reader, data)
    finally:
        _depth.reset(token)


def attached(name: str, data: bytes) -> list[Part]:
    """The parts of an attachment, or one that says why it can't be read."""
    try:
        parts = parse_inner(name, data)
        if any(kinds.PRIVATE_KEY.search(part.text) for part in parts):
            raise UnreadableFile("looks like a secret")
    except UnreadableFile as error:
        parts = [Part("", unread=str(error))]
    return [inside(f"attachment {name}", part) for part in parts]


def true_reader(reader: str, data: bytes) -> str:
    """The reader for what an Office file really is. Many a `.doc` is RTF, and `.xls` a web page."""
    if reader not in kinds.OFFICE:
        return reader
    import anydoc

    if kind := anydoc.format_from_bytes(data):
        return kinds.builtin_reader(f"file.{kind}") or reader
    if data.startswith((b"PK", kinds.COMPOUND_FILE)) or reader not in kinds.OFTEN_TEXT:
        return reader
    start = data[:2000].replace(b"\0", b"").lstrip(b"\xef\xbb\xbf\xff\xfe \r\n\t").lower()
    if start.startswith(b"<"):
        return kinds.HTML if b"<html" in start or b"<table" in start else reader
    if b"mime-version:" in start:
        return kinds.MAIL
    return kinds.OFTEN_TEXT[reader] if b"\t" in start or reader != kinds.WORKBOOK else reader
