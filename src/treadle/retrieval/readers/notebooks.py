"""Reads Jupyter notebooks as they are shown: prose, code, and what the code printed."""

import json
import re
from collections.abc import Iterator
from typing import Any

from treadle.retrieval.readers.html import read_html
from treadle.retrieval.readers.parts import Part, opening_title

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_OVERWRITTEN = re.compile(r"^[^\n]*\r(?=[^\n])", re.MULTILINE)  # as progress bars are


def read_notebook(text: str) -> list[Part]:
    """All the cells, with code in fences."""
    book = json.loads(text)
    sheets = book.get("worksheets") or [book]  # format 3 has these
    language = book.get("metadata", {}).get("language_info", {}).get("name", "")
    blocks = (
        block for sheet in sheets for cell in sheet["cells"] for block in _cell(cell, language)
    )
    whole = "\n\n".join(block.strip("\n") for block in blocks if block.strip())
    return [Part(whole, title=opening_title(whole))]


def _cell(cell: dict[str, Any], language: str) -> Iterator[str]:
    source = "".join(cell.get("source") or cell.get("input") or "")
    if cell.get("cell_type") == "code":
        yield _fenced(source, language)
        yield from map(_output, cell.get("outputs", ()))
    elif cell.get("cell_type") == "heading":
        yield f"{'#' * min(cell.get('level', 1), 6)} {source}"
    else:
        yield re.sub(r"\(data:[^)]*\)", "()", source)


def _output(output: dict[str, Any]) -> str:
    if "ename" in output:
        return _fenced(f"{output['ename']}: {output.get('evalue', '')}")
    forms = {name.removeprefix("text/"): form for name, form in output.get("data", output).items()}
    if "html" in forms and (text := read_html("".join(forms["html"]))[0].text):
        return text
    if prose := forms.get("markdown") or forms.get("latex"):
        return "".join(prose)
    if any(name.startswith("image/") for name in forms):  # its text is only its class's name
        return ""
    return _fenced("".join(forms.get("plain") or forms.get("text") or ""))


def _fenced(text: str, language: str = "") -> str:
    text = _OVERWRITTEN.sub("", _COLOUR.sub("", text)).strip("\r\n")
    fence = "`" * max([2, *map(len, re.findall("`+", text))]) + "`"
    return f"{fence}{language}\n{text}\n{fence}" if text.strip() else ""
