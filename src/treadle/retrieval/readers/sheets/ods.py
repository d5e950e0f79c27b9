"""Reads the sheets of an OpenDocument spreadsheet, which stores each value and how it is shown."""

import re
from collections.abc import Iterator
from datetime import datetime

from treadle.retrieval.readers.office.package import Element, Package, find, name_of, value_of
from treadle.retrieval.readers.parts import check_length
from treadle.retrieval.readers.sheets.number_formats import shown
from treadle.retrieval.readers.sheets.sheet import Sheet, styled

_DIGITS = re.compile(r"\d(?:[\d.,'\s]*\d)?(?:E[-+]\d+)?")


def ods_sheets(package: Package) -> Iterator[Sheet]:
    """Each sheet, with its merged cells, comments and text boxes."""
    content = package.xml("content.xml")
    fonts = {
        value_of(font.getparent(), "name"): (
            value_of(font, "font-weight") == "bold",
            value_of(font, "text-line-through-style") not in ("", "none"),
        )
        for font in find(content, "text-properties")
    }
    for table in find(content, "table"):
        sheet, number, size = Sheet(value_of(table, "name"), []), 0, 0
        for row in find(table, "table-row"):
            cells, times = _cells(row, number, sheet, fonts), _count(row, "rows-repeated")
            if cells:  # empty rows and cells are repeated to the edge of the sheet
                check_length(size := size + number - len(sheet.rows) + times * len(cells))
                sheet.rows += [[] for _ in range(number - len(sheet.rows))]
                sheet.rows += [list(cells) for _ in range(times)]
            number += times
        sheet.notes += filter(None, map(_text, find(table, "text-box", "custom-shape")))
        yield sheet


def _cells(
    row: Element, number: int, sheet: Sheet, fonts: dict[str, tuple[bool, bool]]
) -> list[str]:
    cells: list[str] = []
    column = 0
    for cell in row:
        times = _count(cell, "columns-repeated")
        for remark in find(cell, "annotation"):
            sheet.comments[number, column] = _text(remark)
        if name_of(cell) == "table-cell" and (text := _value(cell)):
            check_length(column + times * len(text))
            cells += [""] * (column - len(cells))
            cells += [
                styled(text, *fonts.get(value_of(cell, "style-name"), (False, False)))
            ] * times
            down, across = _count(cell, "rows-spanned"), _count(cell, "columns-spanned")
            if down * across > 1:
                sheet.merged.append((number, column, number + down - 1, column + across - 1))
        column += times
    return cells


def _value(cell: Element) -> str:
    """The value in full, between what the shown text has before and after its digits."""
    text, kind = _text(cell), value_of(cell, "value-type")
    if kind == "date":
        return shown(datetime.fromisoformat(value_of(cell, "date-value")))
    if not text:  # a program wrote it, and left the showing to the spreadsheet
        return value_of(cell, "value") or value_of(cell, f"{kind}-value")
    if kind not in ("float", "percentage", "currency") or not _DIGITS.search(text):
        return text
    value = float(value_of(cell, "value"))
    if re.match(r"0\d", text):  # a code, such as a postal one
        return text
    around = _DIGITS.split(text.replace('"', ""))
    before, after = around if len(around) == 2 else ("", "")
    return shown(value, f'"{before}"#%' if kind == "percentage" else f'"{before}"#"{after}"')


def _text(holder: Element) -> str:
    for gap in find(holder, "s", "tab", "line-break"):
        gap.text = " "
    return "\n".join("".join(each.itertext()) for each in holder if name_of(each) == "p")


def _count(element: Element, what: str) -> int:
    return int(value_of(element, f"number-{what}") or 1)
