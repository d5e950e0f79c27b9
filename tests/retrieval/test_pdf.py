import pytest

from .reading import load, pdf


def test_a_pdf_gives_pages_with_their_words_and_sentences_whole(tmp_path):
    first = ["Tide tables", "The moon pulls the wa-", "ter up and lets", "it fall."]
    pages = load(tmp_path / "a.pdf", pdf(first, [], ["High tide."]))
    assert [(page.metadata["page"], page.metadata["page_label"], page.text) for page in pages] == [
        (1, "1", "Tide tables\nThe moon pulls the water up and lets it fall."),
        (3, "3", "High tide."),
    ]
    assert pages[1].metadata["title"] == "Tide tables"


def drawn(rows, *, top=700, by_column=False, lefts=(50, 200, 350)):
    cells = [(lefts[x], top - 18 * y, t) for y, row in enumerate(rows) for x, t in enumerate(row)]
    cells = sorted(cells, key=lambda cell: cell[0]) if by_column else cells
    return " ".join(f"BT /F1 12 Tf {x} {y} Td ({text}) Tj ET " for x, y, text in cells if text)


@pytest.mark.parametrize("by_column", [False, True])
def test_a_pdf_table_keeps_its_header_across_pages(tmp_path, by_column):
    rows = [["Item", "Unit price", "Stock"], ["Green tea", "", "14"], ["Soup", "4.00", "3"]]
    first = drawn([["Prices follow."]], top=720) + drawn(rows, by_column=by_column)
    second = drawn([["Cake", "3.10", "7"], ["That is all."]])
    one, two = load(tmp_path / "a.pdf", pdf(first, second))
    assert one.text == (
        "Prices follow.\n\nItem | Unit price | Stock\n"
        "Item: Green tea; Stock: 14\nItem: Soup; Unit price: 4.00; Stock: 3"
    )
    assert two.text.endswith("\nItem: Cake; Unit price: 3.10; Stock: 7\n\nThat is all.")


def test_a_ruled_pdf_table_joins_the_lines_of_a_cell(tmp_path):
    rows = [["Role", "Duty"], ["Vice", "Runs the"], ["chair", "meetings"], ["Clerk", "Minutes"]]
    rules = "".join(f"45 {y} m 400 {y} l S " for y in (713, 695, 659, 641))
    text = load(tmp_path / "a.pdf", pdf(rules + drawn(rows)))[0].text
    assert text.endswith("Role: Vice chair; Duty: Runs the meetings\nRole: Clerk; Duty: Minutes")


@pytest.mark.parametrize("lines", [3, 9])
def test_prose_in_columns_is_no_table(tmp_path, lines):
    row = ["the tide comes in and", "a gull flies over the", "boats lie on the mud"]
    text = load(tmp_path / "a.pdf", pdf(drawn([row] * lines, by_column=True)))[0].text
    assert text == " ".join(line for line in row for _ in range(lines))


def test_a_table_that_opens_a_file_is_not_its_title(tmp_path):
    rows = [["Item", "Unit price", "Stock"], ["Tea", "2.00", "14"], ["Soup", "4.00", "3"]]
    (page,) = load(tmp_path / "prices.pdf", pdf(drawn(rows)))
    assert page.text.startswith("Item | Unit price") and page.metadata["title"] == "prices"


def test_what_was_filled_in_typed_or_remarked_stands_where_it_is_seen(tmp_path):
    page = drawn([["Berth:", "Boat:"], ["Signed"]])
    added = (
        "<< /Subtype /Widget /FT /Tx /T (a) /V (Gull) /Rect [240 695 300 712] >>"
        "<< /Subtype /FreeText /Contents (14) /Rect [90 695 150 712] >>"
        "<< /Subtype /FreeText /F 2 /Contents (Hidden) /Rect [90 600 150 612] >>"
        "<< /Subtype /Highlight /T (Ann) /Contents (By whom?) /Rect [45 678 95 694] >>"
    )
    (document,) = load(tmp_path / "a.pdf", pdf(page, annotations=added))
    assert document.text == "Berth: 14 Boat: Gull\nSigned\n\nSigned [Comment by Ann: By whom?]"


def test_a_struck_out_or_raised_number_stays_apart(tmp_path):
    struck = drawn([["Fee 500300"]]) + " 74 704 m 94 704 l S "
    raised = "BT /F1 12 Tf 50 600 Td (Area 10) Tj /F1 8 Tf 5 Ts (3) Tj ET"
    (document,) = load(tmp_path / "a.pdf", pdf(struck + raised))
    assert document.text.split() == ["Fee", "~~500~~", "300", "Area", "10^3"]
