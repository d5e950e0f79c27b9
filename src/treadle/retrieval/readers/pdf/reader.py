"""Reads a PDF's lines and tables page by page, and mends the words that its lines break."""

import ctypes
import math
import re
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from statistics import median_low

import pypdfium2 as pdfium  # type: ignore[import-untyped]

from treadle.retrieval.readers.parts import Part, UnreadableFile, check_length
from treadle.retrieval.readers.pdf.figures import find_figure_tables
from treadle.retrieval.readers.pdf.layout import Box, Table, Word, find_tables
from treadle.retrieval.readers.pdf.typeset import TextLine, Type, parts_of
from treadle.retrieval.readers.tables import labelled_text, table_text

_WORD = re.compile(r"[^\s\x00\x02]+\x02?")
_MARGIN_WORDS = 30  # as many as a running header or footer has
_BROKEN_WORD = re.compile(r"\b(\w*)\x02(\w*)")  # PDFium's mark for a hyphen that ends a line
_BOLD = re.compile(rb"bold|black|heavy|demi|-medi(?!um)|cmbx", re.IGNORECASE)  # in a font's name
_PARAGRAPH_GAP = 0.3  # in heights of the text, beyond the usual gap between lines


def read_pdf(data: bytes) -> list[Part]:
    """One part a page. PDFium is not thread-safe, so this runs in a helper process."""
    pages = _pages(data)
    if not any(pages):
        raise UnreadableFile("is scanned or has no text layer; run OCR on it first")
    whole = " ".join(line.text for page in pages for line in page)
    words = set(re.findall(r"\w+", _BROKEN_WORD.sub(" ", whole).lower()))

    def mend(broken: re.Match[str]) -> str:
        left, right = broken[1].lower(), broken[2].lower()
        is_compound = left + right not in words and left in words and right in words
        return broken[0].replace("\x02", "-" if is_compound else "")

    return parts_of(
        [[replace(line, text=_BROKEN_WORD.sub(mend, line.text)) for line in page] for page in pages]
    )


def _pages(data: bytes) -> list[list[TextLine]]:
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
            raise UnreadableFile("is locked with a password; save an unlocked copy") from error
        raise
    pages, length, open_table = [], 0, None
    with closing(document):
        for page in document:
            with closing(page):
                lines, open_table = _page(page, open_table)
            pages.append(lines)
            check_length(length := length + sum(len(line.text) for line in lines))
    return pages


def _page(page: pdfium.PdfPage, before: Table | None) -> tuple[list[TextLine], Table | None]:
    """The page's lines and tables in the order of drawing, and the table it ends with, if any."""
    layer, turns = page.get_textpage(), page.get_rotation() // 90
    codes = (pdfium.raw.FPDFText_GetUnicode(layer.raw, n) for n in range(layer.count_chars()))
    text = "".join(chr(code) if 0 < code < 0x110000 else " " for code in codes)
    paper = _shown(page.get_bbox(), turns)
    words = [word for word in _words(layer, text, turns) if _meet(word.box, paper)]
    paths = page.get_objects([pdfium.raw.FPDF_PAGEOBJ_PATH], max_depth=1)
    shapes = [_shown(path.get_bounds(), turns) for path in paths]

    figures = find_figure_tables(words, shapes, before)
    others = find_tables(_outside(figures, words), shapes, before)
    placed = dict(_lines(layer, text, _outside(figures + others, words)))
    for tables, write in ((figures, labelled_text), (others, table_text)):
        for table in tables:
            written = f"{table.caption}\n{write(table.rows)}".lstrip().replace("\x02 ", "\x02")
            placed[min(word.start for word in table.words)] = TextLine(written)
    lines = [placed[start] for start in sorted(placed)]
    if not figures + others:
        return lines, None
    bottom, last = max(
        ((word.box.bottom, table) for table in figures + others for word in table.words),
        key=lambda pair: pair[0],
    )
    return lines, last if sum(word.box.top > bottom for word in words) <= _MARGIN_WORDS else None


def _meet(a: Box, b: Box) -> bool:
    return a.left <= b.right and b.left <= a.right and a.top <= b.bottom and b.top <= a.bottom


def _outside(tables: list[Table], words: list[Word]) -> list[Word]:
    held = {word.start for table in tables for word in table.words}
    return [word for word in words if word.start not in held]


def _lines(
    layer: pdfium.PdfTextPage, text: str, words: list[Word]
) -> Iterator[tuple[int, TextLine]]:
    """Each line, and where it starts in `text`. One that ends in a broken word takes the next."""
    lines = [words[:1]] if words else []
    written = [word.text for word in words[:1]]
    for a, b in pairwise(words):
        between = text[a.start + len(a.text) : b.start]
        is_beside = a.box.top < b.box.middle < a.box.bottom and a.box.left < b.box.left
        if is_beside and b.text == "-" and b.box.left - a.box.right < 1 and "\n" in between:
            written[-1] += "\x02"  # a hyphen that was drawn apart from its word
        elif written[-1][-1] == "\x02" or (not between and len(a.text) == 1):
            written[-1] += b.text
        elif is_beside or (between and "\n" not in between):
            written[-1] += f" {b.text}"
        else:
            lines.append([])
            written.append(b.text)
        lines[-1].append(b)
    gaps = [b[0].box.top - a[-1].box.bottom for a, b in pairwise(lines)]
    usual = median_low(sorted(gaps)[: len(gaps) * 2 // 3 + 1] or [0])
    for line, string, gap in zip(lines, written, [math.inf, *gaps], strict=False):
        height = line[0].box.height
        is_apart = gap > max(usual, 0) + _PARAGRAPH_GAP * height or gap < -2 * height
        types = [_type(layer, line[at].start) for at in {0, len(line) // 2, len(line) - 1}]
        size, is_bold = median_low(size for size, _ in types), all(bold for _, bold in types)
        if string.strip("\x02"):
            yield line[0].start, TextLine(string, Type(size, is_bold, string.isupper()), is_apart)


def _type(layer: pdfium.PdfTextPage, index: int) -> tuple[float, bool]:
    """A character's size as it is shown, to half a point, and whether it is bold."""
    matrix, name = pdfium.raw.FS_MATRIX(), ctypes.create_string_buffer(128)
    pdfium.raw.FPDFText_GetMatrix(layer.raw, index, matrix)
    pdfium.raw.FPDFText_GetFontInfo(layer.raw, index, name, len(name), None)
    size = pdfium.raw.FPDFText_GetFontSize(layer.raw, index) * math.hypot(matrix.c, matrix.d)
    return round(2 * abs(size)) / 2, bool(_BOLD.search(name.value))


def _words(layer: pdfium.PdfTextPage, text: str, turns: int) -> Iterator[Word]:
    def box(*indices: int) -> Box:
        boxes = (layer.get_charbox(index, loose=True) for index in indices)
        left, bottom, right, top = zip(*boxes, strict=True)
        return _shown((min(left), min(bottom), max(right), max(top)), turns)

    for word in _WORD.finditer(text):
        start, end = word.span()
        whole = box(start, end - 1)
        if whole.height < 1.8 * box(start).height:
            yield Word(word[0], start, whole)
            continue
        # PDFium may put no space between a cell and the one below it.
        letters = pairwise(map(box, range(start, end)))
        cuts = [at for at, (a, b) in enumerate(letters, start + 1) if b.middle > a.bottom]
        for first, after in pairwise([start, *cuts, end]):
            yield Word(text[first:after], first, box(first, after - 1))


def _shown(bounds: tuple[float, float, float, float], turns: int) -> Box:
    """PDF bounds, on a page that is shown after `turns` quarter turns clockwise."""
    left, bottom, right, top = bounds
    box = Box(left, -top, right, -bottom)
    for _ in range(turns):
        box = Box(-box.bottom, box.left, -box.top, box.right)
    return box
