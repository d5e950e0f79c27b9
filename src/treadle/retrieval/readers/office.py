"""Reads Word and PowerPoint files."""

import io
import re
import zipfile
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from treadle.retrieval.readers.parts import (
    MAX_TITLE,
    MAX_UNPACKED_BYTES,
    Part,
    UnreadableFile,
    opening_title,
    power_mark,
)
from treadle.retrieval.readers.tables import table_text

_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"  # how both encrypted and pre-2007 files begin
_W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_FALLBACK = "{http://schemas.openxmlformats.org/markup-compatibility/2006}Fallback"


def _package(data: bytes) -> io.BytesIO:
    if data.startswith(_COMPOUND_FILE):
        raise UnreadableFile("is locked with a password, or in an old format; save a plain copy")
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise UnreadableFile(f"unpacks to over {MAX_UNPACKED_BYTES // 10**6} MB")
    return io.BytesIO(data)


def read_word(data: bytes) -> list[Part]:
    """The body with its tracked changes accepted, then the notes, headers and footers."""
    import docx
    from docx.oxml.parser import parse_xml

    document = docx.Document(_package(data))
    levels = {
        style.style_id: int(level[1] or 1)
        for style in document.styles
        if (level := re.fullmatch(r"Title|Heading ([1-6])", style.name or ""))
    }
    body = "\n\n".join(_word_blocks(document.element.body, levels))
    margins = {
        block: None
        for link in document.part.rels.values()
        if link.reltype.endswith(("/footnotes", "/endnotes", "/header", "/footer"))
        for block in _word_blocks(parse_xml(link.target_part.blob), {})
    }
    return [Part("\n\n".join([body, *margins]), title=opening_title(body))]


def _word_find(parent: Any, *names: str) -> Iterator[Any]:
    """The outermost elements with these names, through content controls and tracked insertions."""
    for child in parent:
        if child.tag in [_W + name for name in names]:
            yield child
        elif child.tag not in (_W + "del", _W + "moveFrom", _FALLBACK):
            yield from _word_find(child, *names)


def _word_blocks(parent: Any, levels: dict[str, int]) -> Iterator[str]:
    for block in _word_find(parent, "p", "tbl"):
        if block.tag == _W + "tbl":
            yield table_text(_word_rows(block))
            continue
        if text := "".join(_word_runs(block)).strip():
            yield f"{'#' * levels[block.style]} {text}" if block.style in levels else text
        yield from _word_blocks(block, levels)  # text boxes


def _word_runs(paragraph: Any) -> Iterator[str]:
    runs = _word_find(paragraph, "r")
    for is_raised, group in groupby(runs, lambda run: run.rPr is not None and run.rPr.superscript):
        text = "".join(run.text for run in group)
        yield power_mark(text) + text if is_raised else text


def _word_rows(table: Any) -> Iterator[list[str]]:
    above: dict[int, str] = {}
    for row in _word_find(table, "tr"):
        cells = [""] * row.grid_before
        for cell in _word_find(row, "tc"):
            if cell.vMerge != "continue":
                above[len(cells)] = " ".join(_word_blocks(cell, {}))
            cells += [above.get(len(cells), ""), *[""] * (cell.grid_span - 1)]
        yield cells


def read_slides(data: bytes) -> list[Part]:
    """One part a slide: its shapes, tables, charts and speaker's notes."""
    import pptx

    slides = list(pptx.Presentation(_package(data)).slides)
    first = slides[0].shapes.title if slides else None
    title = " ".join(first.text.split())[:MAX_TITLE] if first is not None else None
    parts = []
    for number, slide in enumerate(slides, 1):
        blocks = list(_shape_texts(slide.shapes))
        if slide.has_notes_slide and slide.notes_slide.notes_text_frame is not None:
            blocks.append(slide.notes_slide.notes_text_frame.text)
        text = "\n\n".join(filter(str.strip, blocks)).replace("\v", "\n")
        parts.append(Part(text, number, title))
    return parts


def _shape_texts(shapes: Any) -> Iterator[str]:
    for shape in shapes:
        if hasattr(shape, "shapes"):
            yield from _shape_texts(shape.shapes)
        elif shape.has_text_frame:
            yield shape.text_frame.text
        elif getattr(shape, "has_table", False):
            yield table_text([cell.text for cell in row.cells] for row in shape.table.rows)
        elif getattr(shape, "has_chart", False) and shape.chart.has_title:
            yield shape.chart.chart_title.text_frame.text
