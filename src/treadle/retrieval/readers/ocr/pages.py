"""Turns a picture of a page into text, and keeps what OCR found so that it is done only once."""

import json
import re
from contextlib import suppress
from hashlib import sha256
from statistics import median
from uuid import uuid4

from PIL import Image

from treadle.retrieval.readers.boxes import Box, in_reading_order
from treadle.retrieval.readers.ocr.engine import Reading, read_lines
from treadle.retrieval.readers.parts import Part
from treadle.retrieval.readers.pdf.layout import Word
from treadle.retrieval.readers.pdf.lines import lines_and_tables
from treadle.retrieval.readers.pdf.typeset import Type, parts_of
from treadle.support.paths import home

_ENGINE = 1  # goes up when the same picture would be read differently
_HEADING, _PROSE = 1.5, 10  # a line's height over the usual one; its width over its height


def read_page(picture: Image.Image, fewest: int = 1) -> Part:
    """The text in an RGB picture, or none if it seems to have under `fewest` lines."""
    lines, illegible, _ = _remembered(picture, fewest)
    unread = ""
    if illegible > len(lines) / 10 and illegible >= min(fewest, 3):
        unread = (
            "has writing that OCR can't read: a script that it lacks, handwriting or a poor scan"
        )
    if not lines:
        return Part("", unread=unread)
    words = _words(lines)
    usual = median(box.height for box, _ in lines)

    def type_of(word: Word) -> Type:
        return Type(2 if word.box.height > _HEADING * usual else 1, False)

    (part,) = parts_of([lines_and_tables(words, [], None, type_of)[0]])
    return Part(part.text, title=part.title, is_ocr=True, unread=unread)


def placed_words(picture: Image.Image, fewest: int) -> tuple[list[Word], float]:
    """The words that `read_page` finds, and the angle by which their places are turned."""
    lines, _, angle = _remembered(picture, fewest)
    return _words(lines), angle


def _words(lines: list[tuple[Box, str]]) -> list[Word]:
    words: list[Word] = []
    for box, text in in_reading_order([(line[0], line) for line in lines], _are_columns):
        step = box.width / len(text)
        for word in re.finditer(r"\S+", text):
            left, right = (box.left + step * at for at in word.span())
            is_broken = word.end() == len(text) and re.search(r"[^\W\d]{2}-$", text)
            spelled = f"{word[0][:-1]}\x02" if is_broken else word[0]
            before = " " if word.start() else "\n"
            words.append(Word(spelled, len(words), box._replace(left=left, right=right), before))
    return words


def _are_columns(left: list[Box], right: list[Box]) -> bool:
    """Whether both sides are running text, and not the cells of a table or a form."""

    def is_prose(boxes: list[Box]) -> bool:
        full = 0.75 * sorted(box.width for box in boxes)[len(boxes) * 9 // 10]
        long = sum(box.width > max(full, _PROSE * box.height) for box in boxes)
        return long > max(len(boxes) / 2, 2)

    return is_prose(left) and is_prose(right)


def _remembered(picture: Image.Image, fewest: int) -> Reading:
    digest = sha256(f"{_ENGINE} {fewest} {picture.size}".encode())
    digest.update(picture.tobytes())
    file = home() / "ocr" / f"{digest.hexdigest()}.json"
    with suppress(OSError, ValueError):
        lines, *rest = json.loads(file.read_bytes())
        return Reading([(Box(*box), text) for box, text in lines], *rest)
    reading = read_lines(picture, fewest)
    with suppress(OSError):  # with a read-only home, it is only read again
        file.parent.mkdir(0o700, parents=True, exist_ok=True)
        draft = file.with_suffix(f".{uuid4().hex}")
        draft.write_text(json.dumps(reading))
        draft.replace(file)
    return reading
