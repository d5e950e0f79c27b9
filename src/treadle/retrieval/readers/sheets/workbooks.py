"""Reads the sheets of a workbook, in Excel's formats or OpenDocument's."""

import io
import re
from collections.abc import Iterator
from typing import Any

from treadle.retrieval.readers.kinds import COMPOUND_FILE
from treadle.retrieval.readers.parts import LOCKED, Part, UnreadableFile
from treadle.retrieval.readers.sheets.sheet import Sheet, styled
from treadle.retrieval.readers.tables.writing import sheet_text


def read_workbook(data: bytes) -> list[Part]:
    """One part for each sheet with text, under the sheet's name."""
    parts = []
    for sheet in sheets_of(data):
        if not sheet.is_empty:
            title = None if re.fullmatch(r"Sheet ?\d*", sheet.name) else sheet.name
            text = "\n\n".join(filter(None, [sheet_text(sheet.filled()), *sheet.remarks()]))
            parts.append(Part(f"# {sheet.name}\n{text}", title=title, unread=sheet.unread))
    return parts


def sheets_of(data: bytes) -> Iterator[Sheet]:
    """Each sheet in turn."""
    from treadle.retrieval.readers.office.package import Package

    if data.startswith(COMPOUND_FILE):
        return _old_sheets(data)
    package = Package(data)
    if "content.xml" in package:
        from treadle.retrieval.readers.sheets.ods import ods_sheets

        return ods_sheets(package)
    if "xl/workbook.bin" in package:
        return _binary_sheets(data)
    from treadle.retrieval.readers.sheets.xlsx import xlsx_sheets

    return xlsx_sheets(package)


def _old_sheets(data: bytes) -> Iterator[Sheet]:
    import xlrd  # type: ignore[import-untyped]
    from openpyxl.styles.numbers import is_timedelta_format
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    from treadle.retrieval.readers.sheets.number_formats import shown

    try:
        book = xlrd.open_workbook(
            file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO()
        )
    except xlrd.XLRDError as error:
        if "encrypted" in str(error) or "EncryptedPackage".encode("utf-16-le") in data:
            raise UnreadableFile(LOCKED) from error
        raise

    def text(cell: Any) -> str:
        style, value = book.xf_list[cell.xf_index], cell.value
        pattern = getattr(book.format_map.get(style.format_key), "format_str", None) or ""
        if cell.ctype == xlrd.XL_CELL_DATE:
            epoch = MAC_EPOCH if book.datemode else WINDOWS_EPOCH
            value = from_excel(value, epoch, is_timedelta_format(pattern))
        elif cell.ctype == xlrd.XL_CELL_BOOLEAN:
            value = bool(value)
        elif cell.ctype == xlrd.XL_CELL_ERROR:
            value = xlrd.error_text_from_code.get(value)
        font = book.font_list[style.font_index]
        return styled(shown(value, pattern), font.weight >= 700, font.struck_out)

    for each in book.sheets():
        sheet = Sheet(each.name, [list(map(text, row)) for row in each.get_rows()])
        sheet.merged = [
            (top, left, end - 1, stop - 1) for top, end, left, stop in each.merged_cells
        ]
        sheet.comments = {place: note.text for place, note in each.cell_note_map.items()}
        yield sheet


def _binary_sheets(data: bytes) -> Iterator[Sheet]:
    from treadle.retrieval.readers.office.model import Writer, document_of

    document, name = document_of(data), "Sheet"
    writer = Writer(document)
    for block in document.blocks:
        if block.table:
            yield Sheet(name, writer.rows(block.table))
        else:
            name = writer.inline(block.content or [])
