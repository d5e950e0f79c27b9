"""Writes a document that anydoc has read as text, with Markdown headings and labelled tables."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

import anydoc

from treadle.retrieval.readers.ocr.pictures import read_illustrations
from treadle.retrieval.readers.office.symbols import in_font
from treadle.retrieval.readers.parts import (
    LOCKED,
    Part,
    UnreadableFile,
    numbered,
    opening_title,
    struck_out,
)
from treadle.retrieval.readers.tables.cells import Merged, Prominent, Row
from treadle.retrieval.readers.tables.writing import table_text

_STYLES = {
    "decimal": "1",
    "lower_alpha": "a",
    "upper_alpha": "A",
    "lower_roman": "i",
    "upper_roman": "I",
}
# A description that a program made up, or a file's name, says nothing.
_NO_DESCRIPTION = re.compile(
    r"(?s).*(\.\w{3,4}|automatically generated.*|may be incorrect\.?)|Embedded object.*"
)


def document_of(data: bytes) -> anydoc.Document:
    """The document in a file of any of anydoc's formats."""
    try:
        return anydoc.to_document(data)
    except anydoc.EncryptedError as error:
        raise UnreadableFile(LOCKED) from error
    except anydoc.ResourceLimitError as error:
        raise UnreadableFile(f"is too large or too deeply nested ({error}); split it") from error


def whole_document(data: bytes, margins: Iterable[str] = ()) -> list[Part]:
    """A file's body, its notes and `margins` as one part, and then the text in its pictures."""
    document = document_of(data)
    writer = Writer(document)
    body = writer.text(document.blocks)
    text = "\n\n".join(filter(None, [body, *writer.notes(), *dict.fromkeys(margins)]))
    whole = Part(text, title=opening_title(body))
    return [whole, *read_illustrations([(whole, writer.pictures)])]


class Writer:
    """Writes the blocks of `document`, and collects in `pictures` those that it meets."""

    def __init__(self, document: anydoc.Document) -> None:
        self._document, self._assets = document, document.assets
        self._note_numbers = {note.id: number for number, note in enumerate(document.notes, 1)}
        self.pictures: list[bytes] = []

    def text(self, blocks: Iterable[anydoc.Block], between: str = "\n\n") -> str:
        """The blocks, one after another."""
        return between.join(filter(str.strip, map(self._block, blocks)))

    def notes(self) -> Iterator[str]:
        """Each footnote and endnote, after the mark that refers to it."""
        for note in self._document.notes:
            yield f"[^{self._note_numbers[note.id]}]: {self.text(note.blocks, ' ')}"

    def inline(self, content: Iterable[anydoc.Inline]) -> str:
        """The text of a paragraph."""
        pieces = groupby(self._pieces(content), lambda piece: piece[1])
        runs = (("".join(text for text, _ in run), is_struck) for is_struck, run in pieces)
        text = "".join(struck_out(run) if is_struck else run for run, is_struck in runs)
        return in_font(re.sub(r" +(?= ~~)|(?<=~~ ) +", "", text)).strip()

    def rows(self, table: anydoc.Table) -> list[Row]:
        """The cells of a table, with a merged one in each place that it covers."""
        rows: list[Row] = []
        for slots in table.grid:
            rows.append(row := Row())
            for slot in slots:
                if (cell := slot.cell) is None:
                    row.append(Merged(rows[slot.origin_row or 0][slot.origin_col or 0]))
                    continue
                blocks = cell.blocks
                styles = [each.style for b in blocks for each in b.content or () if each.style]
                is_bold = styles and all(style.bold for style in styles)
                text = self.text(blocks, "\n").replace("\n- ", ", ").removeprefix("- ")
                row.append(Prominent(text) if is_bold else text)
        return rows

    def _block(self, block: anydoc.Block) -> str:
        match block.kind:
            case "heading" if text := " ".join(self.inline(block.content or ()).split()):
                return f"{'#' * min(block.level or 1, 6)} {text}"
            case "list" if block.list:
                return "\n".join(self._items(block.list))
            case "table" if block.table:
                return self._table(block.table)
            case "block_quote":
                return self.text(block.blocks or ())
            case "code_block":
                return f"```\n{block.text}\n```"
            case "math":
                return f"$${block.text}$$"
        return self.inline(block.content or ())

    def _items(self, items: anydoc.List) -> Iterator[str]:
        for number, item in enumerate(items.items, items.start):
            style = _STYLES.get(items.marker)
            mark = item.marker_label or (f"{numbered(number, style)}." if style else "-")
            if text := self.text(item.blocks, "\n"):
                yield f"{mark} {text}"

    def _table(self, table: anydoc.Table) -> str:
        cells = [slot.cell.blocks for row in table.grid for slot in row if slot.cell]
        holds_page = any(block.kind == "table" for blocks in cells for block in blocks)
        if table.kind == "layout" or holds_page or len(cells) == 1:
            return self.text(block for blocks in cells for block in blocks)
        return table_text(self.rows(table), header_rows=table.header_rows * (table.header_rows > 1))

    def _pieces(self, content: Iterable[anydoc.Inline]) -> Iterator[tuple[str, bool]]:
        """Each piece of text, and whether it is struck out."""
        for each in content:
            match each.kind:
                case "text":
                    yield each.text or "", bool(each.style and each.style.strike)
                case "link":
                    yield from self._pieces(each.content or ())
                case "line_break":
                    yield "\n", False
                case "math":
                    yield f"${each.text}$", False
                case "checkbox":
                    yield "☒ " if each.checked else "☐ ", False
                case "note_ref" if each.note_id in self._note_numbers:
                    yield f"[^{self._note_numbers[each.note_id]}]", False
                case "image":
                    if each.source and each.source.asset_id is not None:
                        self.pictures.append(self._assets[each.source.asset_id].data)
                    if each.alt and not _NO_DESCRIPTION.fullmatch(each.alt.strip()):
                        yield f" [Picture: {' '.join(each.alt.split())}] ", False
