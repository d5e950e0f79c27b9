"""`TextLayer` gives the words of a PDF's page with their places, as the page shows them."""

import ctypes
import math
import re
from collections.abc import Iterator
from itertools import groupby, pairwise

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from pypdfium2 import raw

from treadle.retrieval.readers.boxes import Box
from treadle.retrieval.readers.office.symbols import in_font
from treadle.retrieval.readers.parts import power_mark
from treadle.retrieval.readers.pdf.layout import Word
from treadle.retrieval.readers.pdf.typeset import Type

_WORD = re.compile(r"([\s\x00]*)([^\s\x00\x02]+\x02?)")  # PDFium marks a line's last hyphen so
_BOLD = re.compile(rb"bold|black|heavy|demi|-medi(?!um)|cmbx", re.IGNORECASE)  # in a font's name
_DIGITS = re.compile(r"\d[-−]?\d")
_NO_LETTER = re.compile(r"[\x01\x03-\x08\x0e-\x1f\x80-\x9f\ue000-\uefff\ufffd]")


class TextLayer:
    """The characters that a page draws."""

    def __init__(self, page: pdfium.PdfPage) -> None:
        self._layer, self._turns = page.get_textpage(), page.get_rotation() // 90
        self._rectangle, count = raw.FS_RECTF(), self._layer.count_chars()
        self.paper = self.shown(page.get_bbox())
        self._text = self._layer.get_text_range().replace("\ufffe", "\x02")
        if len(self._text) != count:  # some were left out, so the places would be wrong
            codes = (raw.FPDFText_GetUnicode(self._layer.raw, n) for n in range(count))
            self._text = "".join(chr(code) if 0 < code < 0x110000 else " " for code in codes)

    @property
    def is_garbled(self) -> bool:
        """Whether its fonts don't say which letters they draw."""
        sample = [word.start(2) for word in _WORD.finditer(self._text[:2000])][::5]
        unknown = sum(raw.FPDFText_HasUnicodeMapError(self._layer.raw, at) == 1 for at in sample)
        is_spaced = len(self._text) < 15 * (self._text.count(" ") + 1)
        odd = len(_NO_LETTER.findall(self._text)) / (len(self._text) or 1)
        return odd > 0.3 or (unknown > 0.9 * len(sample) > 1 and (odd > 0.05 or not is_spaced))

    def shown(self, bounds: tuple[float, float, float, float]) -> Box:
        """PDF bounds as they are shown, on a page that may be turned."""
        left, bottom, right, top = bounds
        box = Box(left, -top, right, -bottom)
        for _ in range(self._turns):
            box = Box(-box.bottom, box.left, -box.top, box.right)
        return box

    def words(self, strokes: list[Box]) -> list[Word]:
        """The words on the paper. Those of `strokes` that run through words strike them out."""
        paper = self.paper
        words = [
            word
            for word in self._words()
            if word.box.left <= paper.right and paper.left <= word.box.right
            if word.box.top <= paper.bottom and paper.top <= word.box.bottom
        ]
        struck: dict[int, list[Box]] = {}
        for stroke in strokes:
            crossed = [word for word in words if _runs_through(stroke, word.box)]
            # A rule, or the line of a graph, is longer than the words that it meets.
            if crossed and stroke.width < sum(w.box.width + w.box.height for w in crossed):
                for word in crossed:
                    struck.setdefault(word.start, []).append(stroke)
        return [self._struck(w, struck[w.start]) if w.start in struck else w for w in words]

    def type_of(self, word: Word) -> Type:
        """A word's size as it is shown, to half a point, and whether it is bold."""
        layer, index = self._layer.raw, word.start
        if index < 0:  # it was filled in
            return Type(0, False)
        matrix, name = raw.FS_MATRIX(), ctypes.create_string_buffer(128)
        raw.FPDFText_GetMatrix(layer, index, matrix)
        raw.FPDFText_GetFontInfo(layer, index, name, len(name), None)
        size = raw.FPDFText_GetFontSize(layer, index) * math.hypot(matrix.c, matrix.d)
        return Type(round(2 * abs(size)) / 2, bool(_BOLD.search(name.value)))

    def _box(self, index: int) -> Box:
        found = self._rectangle
        raw.FPDFText_GetLooseCharBox(self._layer.raw, index, found)
        if self._turns:
            return self.shown((found.left, found.bottom, found.right, found.top))
        return Box(found.left, -found.top, found.right, -found.bottom)

    def _words(self) -> Iterator[Word]:
        for found in _WORD.finditer(self._text):
            (start, end), (before, text) = found.span(2), found.groups()
            first = self._box(start)
            last = self._box(end - 1) if end > start + 1 else first
            whole = _around(first, last)
            if whole.height < 1.8 * first.height and not _DIGITS.search(text):
                yield Word(text if text.isascii() else in_font(text), start, whole, before)
            else:
                yield from self._parted(start, end, before)

    def _parted(self, start: int, end: int, before: str) -> Iterator[Word]:
        """PDFium may put no space between two cells, and nothing before a raised number."""
        boxes, cuts, marked = (
            list(map(self._box, range(start, end))),
            [0],
            list(self._text[start:end]),
        )
        is_tall = _around(boxes[0], boxes[-1]).height >= 1.8 * boxes[0].height
        for at, (a, b) in enumerate(pairwise(boxes), 1):
            gap = max(b.left - a.right, a.left - b.right)
            if (is_tall and b.middle > a.bottom) or (not is_tall and gap > 0.3 * a.height):
                cuts.append(at)
            elif marked[at - 1].isdigit() and not is_tall and a.bottom - b.bottom > 0.25 * a.height:
                marked[at] = power_mark("".join(marked[at:])) + marked[at]
        for first, after in pairwise([*cuts, len(boxes)]):
            box, text = (
                _around(boxes[first], boxes[after - 1]),
                in_font("".join(marked[first:after])),
            )
            yield Word(text, start + first, box, "" if first else before)

    def _struck(self, word: Word, strokes: list[Box]) -> Word:
        def is_struck(at: int) -> bool:
            box = self._box(word.start + at)
            return any(s.left < (box.left + box.right) / 2 < s.right for s in strokes)

        text = word.text.removesuffix("\x02")
        runs = [
            (s, "".join(text[at] for at in run)) for s, run in groupby(range(len(text)), is_struck)
        ]
        written = " ".join(f"~~{run}~~" if struck else run for struck, run in runs)
        return word._replace(text=written + word.text[len(text) :])


def _around(a: Box, b: Box) -> Box:
    return Box(
        a.left if a.left < b.left else b.left,
        a.top if a.top < b.top else b.top,
        a.right if a.right > b.right else b.right,
        a.bottom if a.bottom > b.bottom else b.bottom,
    )


def _runs_through(stroke: Box, word: Box) -> bool:
    return (
        stroke.left < word.right
        and word.left < stroke.right
        and 0.38 * word.height < stroke.middle - word.top < 0.68 * word.height
    )
