"""Reads a PDF page by page: its typed text, what was filled in, and by OCR what was scanned."""

import math
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from treadle.retrieval.readers.boxes import Box
from treadle.retrieval.readers.parts import (
    LOCKED,
    MAX_OCR_PAGES,
    Part,
    UnreadableFile,
    check_length,
    on_ocr_page,
)
from treadle.retrieval.readers.pdf.annotations import annotations_of
from treadle.retrieval.readers.pdf.layout import Table, Word
from treadle.retrieval.readers.pdf.lines import lines_and_tables
from treadle.retrieval.readers.pdf.typeset import TextLine, parts_of
from treadle.retrieval.readers.pdf.words import TextLayer

if TYPE_CHECKING:
    from PIL.Image import Image

_SCANNED = 0.25  # the share of a typed page that pictures with no text on them must cover
_STAMP, _OUTLINED = 15, 40  # words; shapes on a page with so few words, whose letters are shapes
_THIN, _MOST_STROKES = 2.5, 300  # points; more level lines than that are a drawing
_DPI, _MOST_PIXELS = 200, 16_000_000


@dataclass
class _Page:
    """A page's typed lines. For one that needs OCR, `typed` has the places to leave out of it."""

    lines: list[TextLine] = field(default_factory=list)
    open_table: Table | None = None
    typed: list[Box] | None = None
    unread: str = ""


def read_pdf(data: bytes) -> list[Part]:
    """One part a page. PDFium is not thread-safe, so this runs in a helper process."""
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise UnreadableFile(LOCKED) from error
        raise
    with closing(document):
        if raw.FPDF_GetFormType(document) == raw.FORMTYPE_XFA_FULL:
            raise UnreadableFile(
                "is a form that only Adobe's reader shows (XFA); print it to a PDF"
            )
        document.init_forms()
        pages = list(_pages(document))
        parts = parts_of([page.lines for page in pages])
        scans = [number for number, page in enumerate(pages) if page.typed is not None]
        if len(scans) > MAX_OCR_PAGES:
            raise UnreadableFile(f"has over {MAX_OCR_PAGES:,} pages for OCR; split it into parts")
        for done, number in enumerate(scans):
            on_ocr_page.get()(done, len(scans))
            with closing(document[number]) as page:
                parts[number] = _with_scan(parts[number], page, pages[number].typed or [])
        title = parts[0].title if parts else None
        parts = [
            replace(part, title=title, unread=part.unread or page.unread)
            for part, page in zip(parts, pages, strict=True)
        ]
        return [*parts, *_attached(document)]


def _pages(document: pdfium.PdfDocument) -> Iterator[_Page]:
    read, length = _Page(), 0
    for number in range(len(document)):
        try:
            with closing(document[number]) as page:
                read = _page(page, read.open_table)
        except pdfium.PdfiumError:
            read = _Page(unread="is damaged")
        check_length(length := length + sum(len(line.text) for line in read.lines))
        yield read


def _page(page: pdfium.PdfPage, before: Table | None) -> _Page:
    layer = TextLayer(page)
    if layer.is_garbled:
        return _Page(typed=[])
    shapes, pictures, inner = _drawn(page, layer)
    added = annotations_of(page, layer)
    strokes = [box for box in shapes if box.height < _THIN < box.width / 2]
    words = layer.words(added.strokes + strokes * (len(strokes) < _MOST_STROKES))
    lines, open_table = lines_and_tables(added.among(words), shapes, before, layer.type_of)
    lines += map(TextLine, added.remarks(words))
    is_outlined = len(words) < _STAMP and len(shapes) + inner > _OUTLINED * bool(words)
    if is_outlined or _is_scanned(pictures, words, layer.paper):
        return _Page(lines, open_table, [word.box for word in words])
    return _Page(lines, open_table)


def _drawn(page: pdfium.PdfPage, layer: TextLayer) -> tuple[list[Box], list[Box], int]:
    """The places of the page's own shapes and of its pictures, and a count of grouped shapes."""
    shapes, pictures, grouped = list[Box](), list[Box](), 0
    for index in range(raw.FPDFPage_CountObjects(page)):
        each = raw.FPDFPage_GetObject(page, index)
        if (kind := raw.FPDFPageObj_GetType(each)) == raw.FPDF_PAGEOBJ_TEXT:
            continue
        drawn = pdfium.PdfObject(each, page=page)
        box = layer.shown(drawn.get_bounds())
        if kind == raw.FPDF_PAGEOBJ_PATH:
            shapes.append(box)
        elif kind == raw.FPDF_PAGEOBJ_IMAGE:
            pictures.append(box)
        elif (
            kind == raw.FPDF_PAGEOBJ_FORM
            and box.width * box.height > _SCANNED * layer.paper.width * layer.paper.height
        ):
            kinds = [inner.type for inner in page.get_objects(form=each, level=1)]
            grouped += kinds.count(raw.FPDF_PAGEOBJ_PATH)
            pictures += [box] * (raw.FPDF_PAGEOBJ_IMAGE in kinds)
    return shapes, pictures, grouped


def _is_scanned(pictures: list[Box], words: list[Word], paper: Box) -> bool:
    """Whether much of the page is pictures with no typed text on them, as an earlier OCR leaves."""
    least = _SCANNED * paper.width * paper.height * bool(words)
    if not pictures or sum(box.width * box.height for box in pictures) <= least:
        return False
    covered = sum(any(box.holds(word.box) for box in pictures[:50]) for word in words)
    return covered < 2 * _STAMP


def scan_of(page: pdfium.PdfPage) -> "tuple[Image, int] | None":
    """What OCR is given of a page, if it needs OCR."""
    read = _page(page, None)
    return None if read.typed is None else _untyped(page, read.typed, bool(read.lines))


def _untyped(page: pdfium.PdfPage, typed: list[Box], has_text: bool) -> "tuple[Image, int]":
    """The page's picture with its typed words erased, and the fewest lines that count as a scan."""
    from PIL import ImageDraw

    from treadle.retrieval.readers.ocr.pictures import FEWEST_LINES

    paper = TextLayer(page).paper
    scale = min(_DPI / 72, math.sqrt(_MOST_PIXELS / (paper.width * paper.height)))
    picture = (
        page.render(scale, may_draw_forms=False, draw_annots=not has_text).to_pil().convert("RGB")
    )
    eraser, corner = ImageDraw.Draw(picture), paper[:2] * 2
    for box in typed:
        eraser.rectangle([(a - b) * scale for a, b in zip(box, corner, strict=True)], "white")
    return picture, FEWEST_LINES if len(typed) >= _STAMP else 1


def _with_scan(part: Part, page: pdfium.PdfPage, typed: list[Box]) -> Part:
    from treadle.retrieval.readers.ocr.pages import read_page

    scan = read_page(*_untyped(page, typed, bool(part.text)))
    text = "\n\n".join(filter(None, [part.text, scan.text]))
    return replace(
        part, text=text, title=part.title or scan.title, is_ocr=scan.is_ocr, unread=scan.unread
    )


def _attached(document: pdfium.PdfDocument) -> Iterator[Part]:
    from treadle.retrieval.readers.content import attached

    for index in range(document.count_attachments()):
        each = document.get_attachment(index)
        try:
            data = bytes(each.get_data())
        except pdfium.PdfiumError:
            data = b""
        yield from attached(each.get_name(), data)
