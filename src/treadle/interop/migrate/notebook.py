"""A notebook's code cells as Python, and their place in its JSON, which is otherwise untouched."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from treadle.interop.migrate.program import lines_of
from treadle.support.errors import InputError

_DECODER = json.JSONDecoder()
_BETWEEN_VALUES = re.compile(r"[\s,:]*")

_CELL_MAGIC = re.compile(r"\s*%%(\w+)(.*)")
_SHARES_THE_KERNEL = ("capture", "prun", "time", "timeit")
# IPython's own lines: `!ls`, `%cd`, `files = !ls`, `name?`, and `pip install x` with no `%`.
_MAGIC = re.compile(
    r"""[ \t]*(?:[\w., \t]+=[ \t]*(?=[%!]))?
    (?: (?P<prefix>%time[ \t]+(?=\w))
      | (?P<line>(?: [%!?] | [\w.*]+\?\??[ \t]*(?=\r?$)
                   | (?:pip|conda|cd|ls|mkdir)[ \t]+(?!(?:and|or|if|in|is|not)\b)[A-Za-z] )
                 (?:\\\r?\n|[^\r\n])*) )""",
    re.VERBOSE | re.MULTILINE,
)
_TOKEN = re.compile(
    r"""\#[^\n]* | \\\r?\n | [][(){}\n]
    | (?P<triple>'{3}|"{3}) (?:\\.|[^\\])*? (?P=triple)
    | (?P<quote>['"]) (?:\\.|[^\\\n])*? (?P=quote)""",
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Cell:
    """A cell that holds Python, or a whole Python file."""

    number: int | None  # from 1, counting every kind of cell
    source: str
    python: str  # the source with IPython's syntax blanked out, so that offsets agree
    is_script: bool  # a program apart from the kernel's, such as a `%%writefile app.py`
    span: tuple[int, int]  # of the source's JSON


def cells(text: str) -> list[Cell]:
    """The Python cells of a notebook's JSON."""
    try:
        notebook = json.loads(text)
        kernel = notebook.get("metadata", {}).get("kernelspec", {})
        if not kernel.get("language", "python").lower().startswith("python"):
            return []
        spans = _values(text, _members(text, text.index("{"))["cells"][0])
        found = []
        for number, (cell, (start, _)) in enumerate(zip(notebook["cells"], spans, strict=True), 1):
            if cell["cell_type"] == "code" and (read := _python(source := "".join(cell["source"]))):
                found.append(Cell(number, source, *read, _members(text, start)["source"]))
    except json.JSONDecodeError as error:
        raise InputError(f"it is not valid JSON, at line {error.lineno}") from None
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError("it is not a notebook in format 4; open and save it in Jupyter") from None
    return found


def encoded(source: str, old: str) -> str:
    """The JSON of a cell's new source, laid out and escaped as its `old` JSON is."""

    def dumped(text: str) -> str:
        return json.dumps(text, ensure_ascii=old.isascii())

    if old.startswith('"'):
        return dumped(source)
    spans = list(_values(old, 0))
    tokens = {json.loads(old[start:end]): old[start:end] for start, end in spans}
    opening, closing = old[: spans[0][0]], old[spans[-1][1] :]
    separator = old[spans[0][1] : spans[1][0]] if len(spans) > 1 else "," + (opening[1:] or " ")
    is_by_line = all(len(lines_of(item)) <= 1 for item in tokens)
    items = lines_of(source) if is_by_line else [source]
    return opening + separator.join(tokens.get(item) or dumped(item) for item in items) + closing


def _values(text: str, start: int) -> Iterator[tuple[int, int]]:
    """The spans of the items of the array, or the keys and values of the object, at `start`."""
    end = start + 1
    while (gap := _BETWEEN_VALUES.match(text, end)) and text[gap.end()] not in "]}":
        _, end = _DECODER.raw_decode(text, gap.end())
        yield gap.end(), end


def _members(text: str, start: int) -> dict[str, tuple[int, int]]:
    spans = _values(text, start)
    return {json.loads(text[slice(*key)]): next(spans) for key in spans}


def _python(source: str) -> tuple[str, bool] | None:
    """A cell as Python and whether it is a script, or None if it is in another language."""
    magic = _CELL_MAGIC.match(source)
    if magic is None:
        return _without_magics(source), False
    name, arguments = magic.groups()
    is_script = name in ("python", "python3") or (
        name in ("writefile", "file") and arguments.strip(" \r'\"").endswith(".py")
    )
    if not is_script and name not in _SHARES_THE_KERNEL:
        return None
    return _blank(magic[0]) + _without_magics(source[magic.end() :]), is_script


def _without_magics(source: str) -> str:
    pieces, start = [], 0
    while start < len(source):
        magic = _MAGIC.match(source, start)
        if magic and magic.lastgroup:
            stand_in = "0;" if magic["prefix"] else "0"
            pieces += [
                source[start : magic.start(magic.lastgroup)],
                stand_in + _blank(magic[magic.lastgroup])[len(stand_in) :],
            ]
            start = magic.end()
        end = _end_of_statement(source, start)
        pieces.append(source[start:end])
        start = end
    return "".join(pieces)


def _end_of_statement(source: str, start: int) -> int:
    """Inside a string or brackets, a line that starts with `%` or `!` is Python's."""
    depth = 0
    for token in _TOKEN.finditer(source, start):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        if token[0] == "\n" and depth <= 0:
            return token.end()
    return len(source)


def _blank(text: str) -> str:
    return re.sub(r"[^\r\n]", " ", text)
