"""Reads the sheets of an `.xlsx` file, and works out the formulas that have no saved value."""

import io
import re
from collections.abc import Iterator
from contextlib import closing
from html import unescape
from typing import Any

import openpyxl
from openpyxl.styles.numbers import is_date_format, is_timedelta_format
from openpyxl.utils.cell import coordinate_to_tuple
from openpyxl.utils.datetime import from_excel

from treadle.retrieval.readers.office.package import Package, find, paragraphs_of, value_of
from treadle.retrieval.readers.sheets.number_formats import shown
from treadle.retrieval.readers.sheets.sheet import Sheet, styled

_UNSAVED = re.compile(
    rb"<(?:\w+:)?c ([^>]*)>\s*<(?:\w+:)?f\b[^>]*?(?:/>|>([^<]*)</(?:\w+:)?f>)\s*"
    rb"(?:<(?:\w+:)?v ?/>|<(?:\w+:)?v></|</)"
)
_MERGED = re.compile(rb'<(?:\w+:)?mergeCell ref="([A-Z]+\d+):([A-Z]+\d+)"')
_STRICT = {
    b"spreadsheetml/": b"spreadsheetml/2006/",
    b"officeDocument/": b"officeDocument/2006/",
}


def xlsx_sheets(package: Package) -> Iterator[Sheet]:
    """Each sheet, with its merged cells, comments and text boxes."""
    main = package.main()
    if b"purl.oclc.org" in package.read(main):  # Strict OOXML differs only in its namespaces
        for name in package.names(".xml", ".rels"):
            for strict, usual in _STRICT.items():
                old, new = b"purl.oclc.org/ooxml/" + strict, b"schemas.openxmlformats.org/" + usual
                package.write(name, package.read(name).replace(old, new))
    data, links = package.saved(), package.links(main)
    parts = {
        value_of(each, "name"): links.get(value_of(each, "id"), "")
        for each in find(package.xml(main), "sheet")
    }
    formulas = _Formulas(data)
    workbook = openpyxl.load_workbook(io.BytesIO(data), True, data_only=True, keep_links=False)
    with closing(workbook) as book:
        each: Any
        for each in book.worksheets:
            each.reset_dimensions()  # some programs write a wrong size, which would hide rows
            part, cells = parts[each.title], _Cells()
            sheet = Sheet(each.title, [list(map(cells.text, row)) for row in each.iter_rows()])
            markup = package.read(part)
            sheet.merged = [(*_place(a), *_place(b)) for a, b in _MERGED.findall(markup)]
            if unsaved := _unsaved(markup):
                formulas.fill(sheet, each, unsaved)
            _add_remarks(sheet, package, part)
            yield sheet


class _Cells:
    """Writes cells as text, and looks each style up once."""

    def __init__(self) -> None:
        self._styles: dict[int, tuple[str, bool, bool]] = {}

    def text(self, cell: Any) -> str:
        if cell.value is None:
            return ""
        style = cell._style_id
        if style not in self._styles:
            self._styles[style] = cell.number_format, cell.font.b, cell.font.strike
        number_format, is_bold, is_struck = self._styles[style]
        return styled(shown(cell.value, number_format), is_bold, is_struck)


class _Formulas:
    """Works out formulas, as a spreadsheet program does when it opens a script's file."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._book: Any = None

    def fill(self, sheet: Sheet, cells: Any, unsaved: dict[tuple[int, int], str]) -> None:
        import formualizer

        if self._book is None:
            self._book = formualizer.load_workbook_bytes(self._data)
            self._book.evaluate_all()
        for number, row in enumerate(cells.iter_rows()):
            for column, cell in enumerate(row):
                if (number, column) not in unsaved:
                    continue
                value, pattern = (
                    self._book.get_value(sheet.name, number + 1, column + 1),
                    cell.number_format,
                )
                if isinstance(value, dict):  # an error, as for a function that it lacks
                    value = f"={unsaved[number, column]}"
                    sheet.unread = (
                        f"has formulas on the sheet {sheet.name!r} that can't be worked out, such "
                        f"as in {cell.coordinate}; save it from a spreadsheet program"
                    )
                elif isinstance(value, float) and is_date_format(pattern):
                    value = from_excel(value, cells.parent.epoch, is_timedelta_format(pattern))
                sheet.rows[number][column] = shown(value, pattern)


def _unsaved(markup: bytes) -> dict[tuple[int, int], str]:
    """The formulas with no saved value, by place. Empty text is a value."""
    if not re.search(rb"<(?:\w+:)?f[ >]", markup):
        return {}
    return {
        _place(place[1]): unescape(formula.decode())
        for attributes, formula in _UNSAVED.findall(markup)
        if b't="str"' not in attributes and (place := re.search(rb'\br="(\w+)"', attributes))
    }


def _place(reference: bytes) -> tuple[int, int]:
    row, column = coordinate_to_tuple(reference.decode())
    return row - 1, column - 1


def _add_remarks(sheet: Sheet, package: Package, part: str) -> None:
    for name in package.linked(part, "comments"):
        for each in find(package.xml(name), "comment"):
            text = "".join(piece.text or "" for piece in find(each, "t"))
            sheet.comments[_place(value_of(each, "ref").encode())] = text
    for name in package.linked(part, "threadedComment"):  # for these, the above are only notices
        threads: dict[tuple[int, int], list[str]] = {}
        for each in find(package.xml(name), "threadedComment"):
            replies = threads.setdefault(_place(value_of(each, "ref").encode()), [])
            replies += [piece.text or "" for piece in find(each, "text")]
        sheet.comments |= {place: " / ".join(replies) for place, replies in threads.items()}
    for drawing in package.linked(part, "drawing"):
        for name in [drawing, *package.linked(drawing, "chart", "diagramData")]:
            sheet.notes += dict.fromkeys(paragraphs_of(package.xml(name)))
