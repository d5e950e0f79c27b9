import zipfile
from pathlib import Path

import docx
import pptx
import pytest
from docx.oxml import parse_xml

from treadle import MockEmbedding, Tables, VectorStoreIndex

from .reading import load

SAMPLES = Path(__file__).parent / "samples/office"
FARE = "Route: Coast; Adult Single: 10; Adult Return: 18; Child Single: 5; Child Return: 9"


@pytest.mark.parametrize("kind", ["docx", "doc", "rtf", "odt"])
def test_a_text_reads_as_it_is_seen_in_every_format(kind):
    (document,) = load(SAMPLES / f"text.{kind}")
    assert document.text.startswith(
        "Rent is 900\n\nFee ~~500~~ 300\n\nCount 10^12\n\nGive 50 μg and 5 μl\n\nShown\n\nDeposit"
    )
    for seen in ("Too high]", "1. First\n2. Second", FARE, "Draft 7"):
        assert seen in document.text


@pytest.mark.parametrize("kind", ["pptx", "ppt", "odp"])
def test_slides_read_in_order_in_every_format(kind):
    first, third = (each for each in load(SAMPLES / f"deck.{kind}") if "ocr" not in each.metadata)
    assert (
        first.text
        == "Rules\n\nAllowed\n\nBicycles\n\nForbidden\n\nFires\n\nArea 10^3\n\nSpeak slowly"
    )
    assert (third.metadata["page"], third.metadata["title"]) == (3, "Rules")
    assert FARE in third.text
    assert kind == "ppt" or "July; Boats: 7; Vans: 4" in third.text


@pytest.mark.parametrize("kind", ["xlsx", "xls", "ods"])
def test_a_workbook_reads_and_sums_the_same_in_every_format(kind):
    costs, fares = load(SAMPLES / f"book.{kind}")
    assert "Price: £12.345; Share: 7.5%; Day: 2024-03-01; Hours: 37:30; Twice: " in costs.text
    assert costs.text.endswith("24.69\n\nTea 2 [Comment: Green only]")
    assert FARE in fares.text
    index = VectorStoreIndex([], embed_model=MockEmbedding(8))
    index.sync(SAMPLES / f"book.{kind}")
    assert Tables(index).query("SELECT SUM(child_return) FROM book_fares").rows == [(20,)]


def rewritten(source, target, change):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            new.writestr(name, change(old.read(name)))
    return [document.text for document in load(target)]


@pytest.mark.parametrize("name", ["text.docx", "deck.pptx", "book.xlsx"])
def test_strict_ooxml_and_a_dangling_link_change_nothing(tmp_path, name):
    def strict(part):
        for kind in (
            b"wordprocessingml",
            b"presentationml",
            b"drawingml",
            b"spreadsheetml",
            b"officeDocument",
        ):
            part = part.replace(
                b"schemas.openxmlformats.org/%s/2006/" % kind, b"purl.oclc.org/ooxml/%s/" % kind
            )
        link = b'<Relationship Id="gone" Type="a/image" Target="NULL"/></Relationships>'
        return part.replace(b"</Relationships>", link)

    assert rewritten(SAMPLES / name, tmp_path / name, strict) == [
        d.text for d in load(SAMPLES / name)
    ]


def test_a_file_is_read_as_what_it_is_and_not_what_it_is_called(tmp_path):
    assert FARE in load(tmp_path / "a.doc", (SAMPLES / "text.rtf").read_bytes())[0].text


def test_a_book_gives_its_chapters_in_the_order_of_reading(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.epub", "w") as book:
        book.writestr(
            "META-INF/container.xml", '<container><rootfile full-path="b/c.opf"/></container>'
        )
        book.writestr(
            "b/c.opf",
            '<package><title>Tides</title><item id="x" href="one%202.html"/>'
            '<item id="y" href="a.html"/><itemref idref="x"/><itemref idref="y"/></package>',
        )
        book.writestr("b/a.html", "<p>Ebb")
        book.writestr("b/one 2.html", "<p>Flood")
    found = [(each.metadata["title"], each.text) for each in load(tmp_path / "a.epub")]
    assert found == [("Tides", "Flood"), ("Tides", "Ebb")]


def test_a_raised_number_does_not_join_the_one_before_it(tmp_path):
    document = docx.Document()
    paragraph = document.add_paragraph()
    for text, is_raised in [("10", 0), ("1", 1), ("2", 1), (" on the 1", 0), ("st", 1)]:
        paragraph.add_run(text).font.superscript = bool(is_raised)
    document.save(tmp_path / "a.docx")
    (page,) = load(tmp_path / "a.html", "10<sup>12</sup> on the 1<sup>st</sup>")
    assert load(tmp_path / "a.docx")[0].text == page.text == "10^12 on the 1st"


def test_word_gives_headings_tables_accepted_changes_and_footers(tmp_path):
    document = docx.Document()
    document.add_heading("Lease")
    space = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
    document.add_paragraph("Rent is ")._p.extend(
        [
            parse_xml(f"<w:del {space}><w:r><w:delText>800</w:delText></w:r></w:del>"),
            parse_xml(f"<w:ins {space}><w:r><w:t>900</w:t></w:r></w:ins>"),
        ]
    )
    table = document.add_table(3, 2)
    for cell, text in zip(table._cells, ["Floor", "Room", "1", "Hall", "", "Den"], strict=True):
        cell.text = text
    table.cell(1, 0).merge(table.cell(2, 0))
    document.sections[0].footer.paragraphs[0].text = "Draft 7"
    document.save(tmp_path / "a.docx")
    assert load(tmp_path / "a.docx")[0].text == (
        "# Lease\n\nRent is 900\n\nFloor | Room\nFloor: 1; Room: Hall\nFloor: 1; Room: Den\n\n"
        "Draft 7"
    )


def test_slides_give_grouped_shapes_and_notes_with_their_page(tmp_path):
    deck = pptx.Presentation()
    deck.slides.add_slide(deck.slide_layouts[0]).shapes.title.text = "Plan"
    slide = deck.slides.add_slide(deck.slide_layouts[6])
    slide.shapes.add_group_shape().shapes.add_textbox(0, 0, 9, 9).text = "Grow"
    slide.notes_slide.notes_text_frame.text = "Slowly"
    deck.save(tmp_path / "a.pptx")
    found = [(d.metadata["page"], d.metadata["title"], d.text) for d in load(tmp_path / "a.pptx")]
    assert found == [(1, "Plan", "Plan"), (2, "Plan", "Grow\n\nSlowly")]
