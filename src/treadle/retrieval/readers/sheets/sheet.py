"""`Sheet` holds one sheet of a workbook, whatever format it came from."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from treadle.retrieval.readers.parts import comment, struck_out
from treadle.retrieval.readers.tables.cells import Merged, Prominent, Row, cell_at


@dataclass
class Sheet:
    """A sheet's rows, and what lies over them. Rows and columns count from 0.

    `merged` has the top, left, bottom and right of each merged cell, and `notes` the text of boxes
    and charts' titles. `unread` is as for a `Part`.
    """

    name: str
    rows: list[Row]
    merged: list[tuple[int, int, int, int]] = field(default_factory=list)
    comments: dict[tuple[int, int], str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    unread: str = ""

    @property
    def is_empty(self) -> bool:
        """Whether there is nothing to read."""
        has_cells = any("".join(row).strip() for row in self.rows)
        return not (has_cells or self.comments or self.notes)

    def filled(self) -> list[Row]:
        """The rows, with a merged cell's text in each place that it covers."""
        rows, widest = self.rows, max(map(len, self.rows), default=0)
        for top, left, bottom, right in self.merged:
            if top < len(rows) and (text := cell_at(rows[top], left)):
                stop = min(right + 1, widest)
                for row in rows[top : bottom + 1]:
                    row += [""] * (left - len(row))
                    row[left:stop] = [Merged(text)] * (stop - left)
                rows[top][left] = text
        return rows

    def remarks(self) -> Iterator[str]:
        """The notes, and then each comment after its row's first cell and its own."""
        yield from self.notes
        for (number, column), text in sorted(self.comments.items()):
            row = self.rows[number] if number < len(self.rows) else []
            about = " ".join(dict.fromkeys(filter(None, [cell_at(row, 0), cell_at(row, column)])))
            yield f"{about[:200]}{comment(text)}".strip()


def styled(text: str, is_bold: object, is_struck: object) -> str:
    """A cell's text, marked as its font marks it."""
    if is_struck:
        return struck_out(text).strip()
    return Prominent(text) if is_bold else text
