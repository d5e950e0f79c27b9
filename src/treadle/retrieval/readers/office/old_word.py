"""Reads the `.doc` files of Word 97 to 2003, with their tracked changes accepted.

anydoc takes deleted, hidden and raised text for ordinary text, and reads only the body and notes.
The names here are those of Microsoft's [MS-DOC].
"""

import io
import re
import struct
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

import olefile  # type: ignore[import-untyped]

from treadle.retrieval.readers.office.model import whole_document
from treadle.retrieval.readers.office.symbols import in_font, is_symbolic
from treadle.retrieval.readers.parts import LOCKED, Part, UnreadableFile, comment

_STORY_LENGTHS, _FORMAT_PAGES, _FONTS, _PIECES = 0x4C, 0xFA, 0x112, 0x1A2  # in the FIB
_DELETED, _HIDDEN, _STRUCK, _TWICE_STRUCK = 0x0800, 0x083C, 0x0837, 0x2A53
_POSITION, _FONT, _SYMBOL = 0x2A48, 0x4A4F, 0x6A09
_INSTRUCTION = re.compile(r"\x13[^\x13\x14\x15]*[\x14\x15]|[\x00-\x06\x08\x15\x1f]")
_PAGE = 512


def read_doc(data: bytes) -> list[Part]:
    """The body, then the notes, text boxes, comments, headers and footers."""
    file = io.BytesIO(data)
    container = olefile.OleFileIO(file, write_mode=True)
    stream = bytearray(container.openstream("WordDocument").read())
    version, flags = struct.unpack_from("<H6xH", stream, 2)
    if flags & 0x100:
        raise UnreadableFile(LOCKED)
    if version < 0xC1:
        raise UnreadableFile("is from Word 95 or earlier; save it as .docx")
    table = "1Table" if flags & 0x200 else "0Table"
    if not container.exists(table) or not any(stream[_PIECES + 4 : _PIECES + 8]):
        return whole_document(data)  # a simple program wrote it, in one piece
    text = _Text(stream, container.openstream(table).read())
    stand_ins = text.mend()
    container.write_stream("WordDocument", bytes(stream))
    _, _, margins, _, comments, _, boxes, margin_boxes = text.stories()
    extra = [*boxes, *(comment(each).strip() for each in comments), *margins, *margin_boxes]
    whole, *pictures = whole_document(file.getvalue(), (x for x in extra if not x.isdigit()))
    mended = re.sub(r"(?<=\ue000.)\ue000", "", whole.text.translate(stand_ins))
    mended = re.sub(r"\ue000", "^", mended)
    title = whole.title and whole.title.translate(stand_ins).replace("\ue000", "")
    return [replace(whole, text=mended, title=title), *pictures]


class _Text:
    """The characters of a document, which lie in pieces in `stream`, and their formats."""

    def __init__(self, stream: bytearray, table: bytes) -> None:
        self._stream, self._table = stream, table
        pieces = self._in_table(_PIECES)
        while pieces[:1] == b"\x01":
            pieces = pieces[3 + int.from_bytes(pieces[1:3], "little") :]
        count = (len(pieces) - 9) // 12
        starts = struct.unpack_from(f"<{count + 1}I", pieces, 5)
        self._pieces: list[tuple[int, int, int]] = []  # start, end, and bytes to a character
        for number, (first, after) in enumerate(pairwise(starts)):
            (place,) = struct.unpack_from("<I", pieces, 11 + 4 * count + 8 * number)
            start, size = ((place ^ 1 << 30) // 2, 1) if place & 1 << 30 else (place, 2)
            self._pieces.append((start, start + size * (after - first), size))

    def stories(self) -> Iterator[list[str]]:
        """The paragraphs of the body, footnotes, margins, macros, comments, endnotes and boxes."""
        whole = self._whole()
        ends = accumulate(struct.unpack_from("<8I", self._stream, _STORY_LENGTHS), initial=0)
        for start, end in pairwise(ends):
            paragraphs = re.split(r"[\r\x07]", _INSTRUCTION.sub("", whole[start:end]))
            yield [" ".join(in_font(each).split()) for each in paragraphs if each.strip()]

    def mend(self) -> dict[int, str]:
        """Overwrite each character that shows as something else with one that the text lacks.

        Gives what those stand for. A raised digit is led by U+E000.
        """
        unused = sorted(set(map(chr, range(0xC0, 0x100))) - set(self._whole()))
        stand_ins: dict[str, str] = {}
        fonts = list(self._fonts())
        for start, end, formats in self._runs():
            is_gone = any(formats.get(code, b"\0") in b"\x01\x81" for code in (_DELETED, _HIDDEN))
            number = int.from_bytes(
                (formats.get(_SYMBOL) or formats.get(_FONT, b"\xff\xff"))[:2], "little"
            )
            font = fonts[number] if number < len(fonts) else ""
            if not (
                is_gone
                or is_symbolic(font)
                or _SYMBOL in formats
                or formats.get(_POSITION) == b"\x01"
            ):
                continue
            for first, after, size in self._pieces:
                for at in range(max(start, first), min(end, after), size):
                    shown = stored = chr(int.from_bytes(self._stream[at : at + size], "little"))
                    if stored < " ":
                        continue
                    if _SYMBOL in formats:
                        shown = chr(int.from_bytes(formats[_SYMBOL][2:], "little"))
                    shown = "" if is_gone else in_font(shown, font)
                    if formats.get(_POSITION) == b"\x01" and re.fullmatch(r"[-+−\d]", shown):
                        shown = f"\ue000{shown}"
                    if shown != stored and (shown in stand_ins or unused or not shown):
                        if shown and shown not in stand_ins:
                            stand_ins[shown] = unused.pop()
                        written = ord(stand_ins[shown]) if shown else 0x1F  # an optional hyphen
                        self._stream[at : at + size] = written.to_bytes(size, "little")
        return {ord(stand_in): shown for shown, stand_in in stand_ins.items()}

    def _whole(self) -> str:
        return "".join(
            self._stream[start:end].decode("cp1252", "replace")
            if size == 1
            else "".join(map(chr, memoryview(self._stream[start:end]).cast("H")))
            for start, end, size in self._pieces
        )

    def _runs(self) -> Iterator[tuple[int, int, dict[int, bytes]]]:
        """Each stretch of the stream that has formats of its own, with those by their codes."""
        index, stream = self._in_table(_FORMAT_PAGES), self._stream
        pages = (len(index) - 4) // 8
        for number in struct.unpack_from(f"<{pages}I", index, 4 + 4 * pages):
            page = (number & 0x3FFFFF) * _PAGE
            count = stream[page + _PAGE - 1]
            edges = pairwise(struct.unpack_from(f"<{count + 1}I", stream, page))
            for run, (start, end) in enumerate(edges):
                if offset := 2 * stream[page + 4 + 4 * count + run]:
                    yield start, end, self._formats(page + offset + 1, stream[page + offset])

    def _formats(self, at: int, length: int) -> dict[int, bytes]:
        formats, end, stream = {}, at + length, self._stream
        while at + 2 < end:
            (code,) = struct.unpack_from("<H", stream, at)
            size = (1, 1, 2, 4, 2, 2, stream[at + 2] + 1, 3)[code >> 13]
            formats[code] = bytes(stream[at + 2 : at + 2 + size])
            if code == _TWICE_STRUCK and formats[code] == b"\x01":
                struct.pack_into("<H", stream, at, _STRUCK)
            at += 2 + size
        return formats

    def _fonts(self) -> Iterator[str]:
        names, at = self._in_table(_FONTS), 4
        while at < len(names):
            entry = names[at + 1 : at + 1 + names[at]]
            yield entry[39:].decode("utf-16-le", "replace").partition("\0")[0]
            at += 1 + names[at]

    def _in_table(self, pointer: int) -> bytes:
        start, length = struct.unpack_from("<II", self._stream, pointer)
        return self._table[start : start + length]
