import docx
import pptx
from docx.oxml import parse_xml

from .reading import load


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
