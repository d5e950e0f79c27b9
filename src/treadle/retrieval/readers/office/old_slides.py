"""Reads the `.ppt` files of PowerPoint 97 to 2003.

anydoc gives their text with no slides, places or tables, so this walks the records itself. Their
names and numbers are those of Microsoft's [MS-PPT].
"""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import olefile  # type: ignore[import-untyped]

from treadle.retrieval.readers.boxes import Box, in_reading_order
from treadle.retrieval.readers.ocr.pictures import read_illustrations
from treadle.retrieval.readers.office.model import document_of
from treadle.retrieval.readers.office.symbols import in_font
from treadle.retrieval.readers.parts import (
    LOCKED,
    MAX_TITLE,
    Part,
    UnreadableFile,
    comment,
    power_mark,
)
from treadle.retrieval.readers.tables.cells import Merged
from treadle.retrieval.readers.tables.writing import table_text

_SLIDE_LIST, _SLIDE_ENTRY, _NOTES_ATOM, _COMMENT, _STRING = 0x0FF0, 0x03F3, 0x03F1, 0x2EE0, 0x0FBA
_OUTLINE_TEXT, _TEXT_HEADER, _WIDE_TEXT, _NARROW_TEXT, _STYLES = (
    0x0F9E,
    0x0F9F,
    0x0FA0,
    0x0FA8,
    0x0FA1,
)
_GROUP, _CHILD_ANCHOR, _ANCHOR, _MORE_PROPERTIES = 0xF003, 0xF00F, 0xF010, 0xF122
_TAGS, _IS_TABLE, _TITLES, _ENCRYPTED = 0x138B, 0x039F, (0, 6), 0xF3D1C4DF
# The masks of a run's optional fields, and their sizes. A run of characters ends in its height.
_PARAGRAPH_FIELDS = {0xF: 2, 0x80: 2, 0x10: 2, 0x40: 2, 0x20: 4, 0x800: 2, 0x1000: 2, 0x2000: 2}
_PARAGRAPH_FIELDS |= {0x4000: 2, 0x100: 2, 0x400: 2, 0x8000: 2}
_AFTER_TABS, _HAS_TABS, _HAS_HEIGHT = {0x10000: 2, 0xE0000: 2, 0x200000: 2}, 0x100000, 0x80000
_CHARACTER_FIELDS = {
    0xFFFF: 2,
    0x10000: 2,
    0x200000: 2,
    0x400000: 2,
    0x800000: 2,
    0x20000: 2,
    0x40000: 4,
}


class _Record(NamedTuple):
    kind: int
    instance: int
    body: memoryview
    is_container: bool

    def number(self, at: int = 0) -> int:
        return int.from_bytes(self.body[at : at + 4], "little")

    def children(self) -> list["_Record"]:
        return list(_records(self.body)) if self.is_container else []

    def find(self, *kinds: int) -> Iterator["_Record"]:
        """The outermost records of these kinds inside this one."""
        for child in self.children():
            if child.kind in kinds:
                yield child
            else:
                yield from child.find(*kinds)


@dataclass
class _Text:
    is_title: bool
    text: str = ""


@dataclass
class _Slide:
    record: _Record
    id_: int
    outline: list[_Record] = field(default_factory=list)


def read_ppt(data: bytes) -> list[Part]:
    """One part a slide: its shapes, tables, comments and speaker's notes."""
    container = olefile.OleFileIO(io.BytesIO(data))
    stream = memoryview(container.openstream("PowerPoint Document").read())
    token, last_edit = struct.unpack_from("<II", container.openstream("Current User").read(), 12)
    if token == _ENCRYPTED:
        raise UnreadableFile(LOCKED)
    objects, root = _directory(stream, last_edit)
    lists = {each.instance: _slides(each, objects) for each in objects[root].find(_SLIDE_LIST)}
    notes = {
        atom.number(): each for each in lists.get(2, []) for atom in each.record.find(_NOTES_ATOM)
    }
    parts, title = [], None
    for number, slide in enumerate(lists.get(0, []), 1):
        texts = _slide_texts(slide)
        if number == 1 and texts and texts[0].is_title:
            title = " ".join(texts[0].text.split())[:MAX_TITLE]
        texts += _slide_texts(notes[slide.id_]) if slide.id_ in notes else []
        parts.append(Part("\n\n".join(each.text for each in texts), number, title))
    pictures = (
        [asset.data for asset in document_of(data).assets] if container.exists("Pictures") else []
    )
    whole = Part("".join(part.text for part in parts), title=title)
    return [*parts, *read_illustrations([(whole, pictures)])]


def _records(body: memoryview) -> Iterator[_Record]:
    at = 0
    while at + 8 <= len(body):
        head, kind, length = struct.unpack_from("<HHI", body, at)
        yield _Record(
            kind, head >> 4, body[at + 8 : at + 8 + length], head & 15 == 15 or kind == _TAGS
        )
        at += 8 + length


def _directory(stream: memoryview, edit_at: int) -> tuple[dict[int, _Record], int]:
    """The latest version of each stored object, by its id, and the id of the document's."""
    objects: dict[int, _Record] = {}
    root = next(_records(stream[edit_at:])).number(16)
    while edit_at:
        edit = next(_records(stream[edit_at:]))
        entries = iter(next(_records(stream[edit.number(12) :])).body.cast("I"))
        for head in entries:
            for id_ in range(head & 0xFFFFF, (head & 0xFFFFF) + (head >> 20)):
                objects.setdefault(id_, next(_records(stream[next(entries) :])))
        edit_at = edit.number(8) if edit.number(8) < edit_at else 0
    return objects, root


def _slides(listing: _Record, objects: dict[int, _Record]) -> list[_Slide]:
    slides: list[_Slide] = []
    for each in listing.children():
        if each.kind == _SLIDE_ENTRY:
            slides.append(_Slide(objects[each.number()], each.number(12)))
        elif slides:
            slides[-1].outline.append(each)
    return slides


def _slide_texts(slide: _Slide) -> list[_Text]:
    outline = _texts(slide.outline)
    texts = [text for group in slide.record.find(_GROUP) for text in _group(group, outline)]
    if not next(slide.record.find(_GROUP), None):
        outline += _texts(list(slide.record.find(_TEXT_HEADER, _WIDE_TEXT, _NARROW_TEXT)))
    texts += [text for text in outline if not any(text is shown for shown in texts)]
    for remark in slide.record.find(_COMMENT):
        said = {
            each.instance: str(each.body, "utf-16-le", "replace") for each in remark.find(_STRING)
        }
        texts.append(_Text(False, comment(said.get(1, ""), said.get(0, "")).strip()))
    # A lone asterisk stands for the slide's number or the date.
    return sorted((t for t in texts if t.text.strip("* \n")), key=lambda text: not text.is_title)


def _group(group: _Record, outline: list[_Text]) -> list[_Text]:
    own, *shapes = group.children()
    placed = []
    for shape in shapes:
        if shape.kind == _GROUP:
            texts = _group(shape, outline)
        else:
            texts = _texts(list(shape.find(_TEXT_HEADER, _WIDE_TEXT, _NARROW_TEXT, _STYLES)))
            texts += [t for each in shape.find(_OUTLINE_TEXT) for t in outline[each.number() :][:1]]
        if texts:
            placed.append((_place(shape), texts))
    codes = (
        code
        for each in own.find(_MORE_PROPERTIES)
        for code in each.body[: 6 * each.instance].cast("H")[::3]
    )
    if _IS_TABLE in codes and placed:
        return [_Text(False, _table([(box, texts[0].text) for box, texts in placed]))]
    return [text for texts in in_reading_order(placed) for text in texts]


def _place(shape: _Record) -> Box:
    for anchor in shape.find(_ANCHOR, _CHILD_ANCHOR):
        a, b, right, bottom = anchor.body[:16].cast("h" if len(anchor.body) == 8 else "i")
        return Box(b, a, right, bottom) if anchor.kind == _ANCHOR else Box(a, b, right, bottom)
    return Box(0, 0, 0, 0)


def _table(cells: list[tuple[Box, str]]) -> str:
    lefts, tops = (sorted({box[axis] for box, _ in cells}) for axis in (0, 1))
    rows = [[""] * len(lefts) for _ in tops]
    for box, text in cells:
        for row, top in zip(rows, tops, strict=True):
            for at, left in enumerate(lefts) if box.top <= top < box.bottom - 1 else ():
                if box.left <= left < box.right - 1:
                    row[at] = text if (left, top) == box[:2] else Merged(text)
    return table_text(rows)


def _texts(records: list[_Record]) -> list[_Text]:
    texts: list[_Text] = []
    for each in records:
        if each.kind == _TEXT_HEADER:
            texts.append(_Text(each.number() in _TITLES))
        elif texts and each.kind in (_WIDE_TEXT, _NARROW_TEXT):
            text = str(each.body, "utf-16-le" if each.kind == _WIDE_TEXT else "latin-1", "replace")
            texts[-1].text = in_font(text).replace("\r", "\n").replace("\v", "\n")
        elif texts and each.kind == _STYLES:
            text = texts[-1].text
            for at in reversed(list(_raised(each, len(text)))):
                text = text[:at] + power_mark(text[at:]) + text[at:]
            texts[-1].text = text
    return texts


def _raised(styles: _Record, length: int) -> Iterator[int]:
    """Where each stretch of raised characters starts."""

    def size(fields: dict[int, int]) -> int:
        return sum(size for bits, size in fields.items() if mask & bits)

    at = covered = 0
    while covered <= length and at < len(styles.body):
        covered, mask = covered + styles.number(at), styles.number(at + 6)
        at += 10 + size(_PARAGRAPH_FIELDS)
        at += (2 + 4 * (styles.number(at) & 0xFFFF) if mask & _HAS_TABS else 0) + size(_AFTER_TABS)
    covered, was_raised = 0, False
    while covered < length and at < len(styles.body):
        count, mask = styles.number(at), styles.number(at + 4)
        at += 8 + size(_CHARACTER_FIELDS)
        is_raised = bool(mask & _HAS_HEIGHT) and 0 < styles.number(at) & 0xFFFF <= 100
        if is_raised and not was_raised:
            yield covered
        at, covered, was_raised = at + 2 * bool(mask & _HAS_HEIGHT), covered + count, is_raised
