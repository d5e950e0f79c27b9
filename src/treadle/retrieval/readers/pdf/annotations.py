"""Reads what people have added to a PDF's page: filled fields, typed text, comments and strokes."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from treadle.retrieval.readers.boxes import Box
from treadle.retrieval.readers.parts import comment
from treadle.retrieval.readers.pdf.layout import Word
from treadle.retrieval.readers.pdf.words import TextLayer

_TICKS = {True: "☒", False: "☐"}
_UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
_PASSWORD = 1 << 13


@dataclass
class Annotations:
    """Text that stands on the page, lines that strike words out, and comments on places."""

    entries: list[tuple[Box, str]] = field(default_factory=list)
    strokes: list[Box] = field(default_factory=list)
    comments: list[tuple[Box, str]] = field(default_factory=list)

    def among(self, words: list[Word]) -> list[Word]:
        """`words`, with each entry beside its label."""
        words = list(words)
        for number, (box, text) in enumerate(sorted(self.entries, key=lambda e: e[0].left), 1):
            at, label = _place(box, words, is_tick=text in _TICKS.values())
            if label:  # a field is taller than its text
                box = box._replace(top=label.top, bottom=label.bottom)
            words.insert(at, Word(text, -number, box, " " if label else "\n"))
        return words

    def remarks(self, words: list[Word]) -> list[str]:
        """Each comment, after the words that it marks."""
        return [
            (" ".join(word.text for word in words if box.holds(word.box))[:200] + text).strip()
            for box, text in self.comments
        ]


def annotations_of(page: pdfium.PdfPage, layer: TextLayer) -> Annotations:
    """All that a viewer shows on top of the page."""
    found = Annotations()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        each = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(each)
        is_shown = not raw.FPDFAnnot_GetFlags(each) & _UNSEEN
        if is_shown and kind not in (raw.FPDF_ANNOT_LINK, raw.FPDF_ANNOT_POPUP):
            _add(found, each, kind, page.formenv, layer)
        raw.FPDFPage_CloseAnnot(each)
    return found


def _add(found: Annotations, each: Any, kind: int, form: Any, layer: TextLayer) -> None:
    edges = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(each, edges)
    (left, right), (bottom, top) = (
        sorted([edges.left, edges.right]),
        sorted([edges.bottom, edges.top]),
    )
    box = layer.shown((left, bottom, right, top))
    said, author = (
        _string(partial(raw.FPDFAnnot_GetStringValue, each, k)) for k in (b"Contents", b"T")
    )
    if kind == raw.FPDF_ANNOT_WIDGET:
        said = (
            _filled(form, each)
            if form
            else _string(partial(raw.FPDFAnnot_GetStringValue, each, b"V"))
        )
    if kind == raw.FPDF_ANNOT_STRIKEOUT:
        corners, lines = raw.FS_QUADPOINTSF(), []
        for number in range(raw.FPDFAnnot_CountAttachmentPoints(each)):
            raw.FPDFAnnot_GetAttachmentPoints(each, number, corners)
            xs, ys = ([getattr(corners, f"{axis}{n}") for n in "1234"] for axis in "xy")
            lines.append(layer.shown((min(xs), min(ys), max(xs), max(ys))))
        found.strokes += lines or [box]
    if said and kind in (raw.FPDF_ANNOT_WIDGET, raw.FPDF_ANNOT_FREETEXT):
        found.entries.append((box, said))
    elif said:
        found.comments.append((box, comment(said, author)))


def _filled(form: Any, widget: Any) -> str:
    kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
    if kind in (raw.FPDF_FORMFIELD_CHECKBOX, raw.FPDF_FORMFIELD_RADIOBUTTON):
        return _TICKS[bool(raw.FPDFAnnot_IsChecked(form, widget))]
    if kind in (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX):
        options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
        if chosen := [n for n in options if raw.FPDFAnnot_IsOptionSelected(form, widget, n)]:
            return ", ".join(
                _string(partial(raw.FPDFAnnot_GetOptionLabel, form, widget, n)) for n in chosen
            )
    if raw.FPDFAnnot_GetFormFieldFlags(form, widget) & _PASSWORD:
        return ""
    return _string(partial(raw.FPDFAnnot_GetFormFieldValue, form, widget))


def _string(get: Callable[[Any, int], int]) -> str:
    """Text from a function of PDFium's that fills a buffer, or says how large one must be."""
    buffer = ctypes.create_string_buffer(get(None, 0))
    get(ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return " ".join(buffer.raw.decode("utf-16-le", "replace").rstrip("\0").split())


def _place(box: Box, words: list[Word], *, is_tick: bool) -> tuple[int, Box | None]:
    """Where among `words` an entry is read, and the place of its label if that is on its line."""
    line = [(w.box, at) for at, w in enumerate(words) if box.top <= w.box.middle <= box.bottom]
    after = [(place, at) for place, at in line if place.left >= box.left]
    before = [(place, at) for place, at in line if place.left < box.left]
    if is_tick and after and min(after)[0].left - box.right < 2 * box.height:
        return min(after)[::-1]
    if before:
        place, at = max(before)
        return at + 1, place
    above = [(w.box.bottom, at) for at, w in enumerate(words) if w.box.middle < box.top]
    over = [
        e for e in above if words[e[1]].box.left < box.right and box.left < words[e[1]].box.right
    ]
    return max(over or above, default=(0, -1))[1] + 1, None
