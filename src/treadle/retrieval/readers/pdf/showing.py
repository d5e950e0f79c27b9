"""The picture of a page of a PDF or a scan, with the places of a quote on it.

It runs in a helper process, as reading does. OCR's results are kept, so a scan is not read again.
"""

import json
import math
import re
from base64 import b64encode
from collections import Counter
from contextlib import closing
from io import BytesIO
from itertools import pairwise

import pypdfium2 as pdfium  # type: ignore[import-untyped]
from PIL import Image

from treadle.retrieval.readers.boxes import Box
from treadle.retrieval.readers.ocr import pictures
from treadle.retrieval.readers.ocr.pages import placed_words
from treadle.retrieval.readers.parts import Part
from treadle.retrieval.readers.pdf.reader import scan_of
from treadle.retrieval.readers.pdf.words import TextLayer

Outline = list[tuple[float, float]]
"""Corners, as shares of the picture's width and height."""

_WIDTH, _PIXELS = 1400, 6_000_000
_TOKEN = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\W_\u3040-\u30ff\u3400-\u9fff]+")


def show_page(data: bytes, is_pdf: bool, number: int, quote: str) -> list[Part]:
    """One part, whose text is JSON: the `picture` as a data URL, and the quote's `marks`."""
    words: list[tuple[str, Outline]] = []
    if is_pdf:
        with closing(pdfium.PdfDocument(data)) as document:
            document.init_forms()
            page = document[number - 1]
            paper = (layer := TextLayer(page)).paper
            for word in layer.words([]):
                box = Box(*(a - b for a, b in zip(word.box, paper[:2] * 2, strict=True)))
                words.append((word.text, _outline(box, 0, (paper.width, paper.height))))
            scan = scan_of(page)
            scale = min(_WIDTH / paper.width, math.sqrt(_PIXELS / (paper.width * paper.height)))
            picture: Image.Image = page.render(scale).to_pil().convert("RGB")
    else:
        scan = (picture := pictures.page_of(data, number)), 1
    if scan:
        read, angle = placed_words(*scan)
        words += ((word.text, _outline(word.box, angle, scan[0].size)) for word in read)
    picture.thumbnail((_WIDTH, 16_000))
    picture.save(file := BytesIO(), "JPEG", quality=85)
    url = f"data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}"
    return [Part(json.dumps({"picture": url, "marks": _marks(words, quote)}))]


def _outline(box: Box, angle: float, size: tuple[float, float]) -> Outline:
    """`box` is on the picture as it was turned, by `angle`, to be read."""
    cos, sin = math.cos(angle), math.sin(angle)
    corners = [box[:2], (box.right, box.top), box[2:], (box.left, box.bottom)]
    return [((x * cos - y * sin) / size[0], (x * sin + y * cos) / size[1]) for x, y in corners]


def _marks(words: list[tuple[str, Outline]], quote: str) -> list[Outline]:
    """The words of the stretch of the page that has most of the quote's, if one has half of them.

    The extracted text may join a hyphenated word, or order cells otherwise, so it needn't be exact.
    """
    wanted = _TOKEN.findall(quote.casefold())
    tokens = [
        (t, at) for at, (text, _) in enumerate(words) for t in _TOKEN.findall(text.casefold())
    ]
    lacking, pairs = Counter(wanted), set(pairwise(wanted))
    follows = [
        False,
        *((a, b) in pairs for (a, _), (b, _) in pairwise(tokens)),
    ]
    found = in_order = 0
    best = (0, 0, 0)
    for end, (token, _) in enumerate(tokens):
        found, in_order = found + (lacking[token] > 0), in_order + follows[end]
        lacking[token] -= 1
        if (left := end - len(wanted)) >= 0:
            lacking[tokens[left][0]] += 1
            found, in_order = found - (lacking[tokens[left][0]] > 0), in_order - follows[left + 1]
        best = max(best, (found + in_order, found, -end))
    _, found, end = best
    stretch = tokens[max(1 - end - len(wanted), 0) : 1 - end]
    places = [at for token, at in stretch if token in wanted]
    if not places or 2 * found < len(wanted):
        return []
    return [outline for _, outline in words[places[0] : places[-1] + 1]]
