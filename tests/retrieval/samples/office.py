"""Makes the samples in `office/`: one text, one deck and one workbook, each in every format.

    python tests/retrieval/samples/office.py

LibreOffice writes the formats other than Microsoft's current ones.
"""

import subprocess
from datetime import date
from pathlib import Path

import docx
import openpyxl
import pptx
from docx.oxml import parse_xml
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from pptx.util import Cm

FOLDER = Path(__file__).with_suffix("")
FARES = "Route,Adult,,Child,,,Single,Return,Single,Return,Coast,10,18,5,9,Hills,12,22,6,11"


def run(text, style=""):
    return f'<w:r><w:rPr>{style}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def fill(table):
    for at, text in enumerate(FARES.split(",")):
        table.cell(*divmod(at, 5)).text = text
    for first, last in [((0, 1), (0, 2)), ((0, 3), (0, 4)), ((0, 0), (1, 0))]:
        table.cell(*first).merge(table.cell(*last))


def text():
    document = docx.Document()
    space = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    symbol = '<w:r><w:sym w:font="Symbol" w:char="F06D"/></w:r>'
    deleted = '<w:del w:id="1" w:author="A"><w:r><w:delText>800</w:delText></w:r></w:del>'
    for runs in [
        run("Rent is ") + deleted + run("900"),
        run("Fee ") + run("500", "<w:strike/>") + run("300"),
        run("Count 10") + run("12", '<w:vertAlign w:val="superscript"/>'),
        run("Give 50 ")
        + symbol
        + run("g and 5 ")
        + run("m", '<w:rFonts w:ascii="Symbol"/>')
        + run("l"),
        run("Shown") + run("hidden", "<w:vanish/>"),
    ]:
        document.element.body.insert(-1, parse_xml(f"<w:p {space}>{runs}</w:p>"))
    document.add_comment(document.add_paragraph("Deposit").runs, "Too high", "Ann")
    for item in ("First", "Second"):
        document.add_paragraph(item, style="List Number")
    fill(document.add_table(4, 5))
    document.sections[0].footer.paragraphs[0].text = "Draft 7"
    document.save(FOLDER / "text.docx")


def deck():
    slides = pptx.Presentation()
    first, _, third = (slides.slides.add_slide(slides.slide_layouts[5]) for _ in range(3))
    first.shapes.title.text = "Rules"
    for words, x, y in [
        ("Allowed", 1, 5),
        ("Forbidden", 14, 5),
        ("Bicycles", 1, 7),
        ("Fires", 14, 7),
    ]:
        first.shapes.add_textbox(Cm(x), Cm(y), Cm(8), Cm(1.5)).text = words
    area = first.shapes.add_textbox(Cm(1), Cm(16), Cm(22), Cm(1)).text_frame.paragraphs[0]
    area.add_run().text, (raised := area.add_run()).text = "Area 10", "3"
    raised.font._element.set("baseline", "30000")
    first.notes_slide.notes_text_frame.text = "Speak slowly"
    fill(third.shapes.add_table(4, 5, Cm(1), Cm(4), Cm(20), Cm(6)).table)
    figures = CategoryChartData()
    figures.categories = ["May", "June", "July"]
    figures.add_series("Boats", [3, None, 7])
    figures.add_series("Vans", [1, 2, 4])
    third.shapes.add_chart(XL_CHART_TYPE.LINE, Cm(1), Cm(12), Cm(20), Cm(6), figures)
    slides.save(FOLDER / "deck.pptx")


def workbook():
    book = openpyxl.Workbook()
    sheet = book.active
    sheet.title = "Costs"
    sheet.append(["Item", "Price", "Share", "Day", "Hours", "Twice"])
    for row in (2, 3):
        sheet.append([f"Tea {row}", 12.345, 0.075, date(2024, 3, 1), 37.5 / 24, f"=B{row}*2"])
        for column, pattern in zip(
            "BCDE", ["[$£-809]0.00", "0%", "dd/mm/yy", "[h]:mm"], strict=True
        ):
            sheet[f"{column}{row}"].number_format = pattern
    sheet.row_dimensions[3].hidden = True  # as by a filter
    sheet["A2"].comment = openpyxl.comments.Comment("Green only", "Ann")
    fares, cells = book.create_sheet("Fares"), FARES.split(",")
    for at in range(0, len(cells), 5):
        fares.append([int(cell) if cell.isdigit() else cell or None for cell in cells[at : at + 5]])
    for merged in ("A1:A2", "B1:C1", "D1:E1"):
        fares.merge_cells(merged)
    book.save(FOLDER / "book.xlsx")


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    text(), deck(), workbook()
    for name, kinds in {
        "text.docx": "doc rtf odt",
        "deck.pptx": "ppt odp",
        "book.xlsx": "xls ods",
    }.items():
        for kind in kinds.split():
            subprocess.run(
                ["soffice", "--headless", "--convert-to", kind, name], cwd=FOLDER, check=True
            )
