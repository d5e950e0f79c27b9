"""Reads the content of a file, or of an attachment, with the built-in reader for its kind."""

from pkgutil import resolve_name

from treadle.retrieval.readers import kinds
from treadle.retrieval.readers.parts import Part, UnreadableFile, check_length, damaged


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


def true_reader(reader: str, data: bytes) -> str:
    """The reader for what an Office file really is. Many a `.doc` is RTF, and `.xls` a web page."""
    if reader not in kinds.OFFICE:
        return reader
    import anydoc

    if kind := anydoc.format_from_bytes(data):
        return kinds.builtin_reader(f"file.{kind}") or reader
    return reader
