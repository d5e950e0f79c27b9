import pytest

from treadle import (
    Document,
    MetadataMode,
    MockEmbedding,
    NodeWithScore,
    Passage,
    SentenceSplitter,
    VectorStoreIndex,
)
from treadle.retrieval.ingest import ingester

from .test_pdf import drawn, load, pdf

PROSE = "The harbour is open to boats of every size from the spring to the autumn."


def chunks(documents, size=30):
    return SentenceSplitter(chunk_size=size, tokenizer=str.split)(documents)


def at(x, y, text, size=12):
    return f"BT /F1 {size} Tf {x} {y} Td ({text}) Tj ET "


def prose(top, lines=4):
    return "".join(at(50, top - 14 * n, PROSE) for n in range(lines))


def test_a_chunk_is_led_by_the_headings_that_it_does_not_show():
    body = f"{PROSE} " * 4
    text = f"\n\n{body}\n\n".join(
        ["# Port\n\n## Fees\n\n### Boats", "```\n# a\n```", "## Tides", ""]
    )
    nodes = chunks([Document(text=text, metadata={"title": "Port"})], 40)
    assert nodes[0].get_content(MetadataMode.EMBED).startswith("# Port\n\n## Fees")
    tides = next(n for n, node in enumerate(nodes) if node.text.startswith("## Tides"))
    assert {node.metadata["headings"] for node in nodes[1:tides]} == {"Fees > Boats"}
    assert nodes[tides].get_content(MetadataMode.EMBED).startswith("Port\n## Tides")
    assert nodes[-1].get_content(MetadataMode.EMBED).startswith("Port\nTides\nThe harbour")


def test_a_heading_on_an_earlier_page_finds_a_chunk(tmp_path):
    first = at(50, 740, "Port guide", 24) + at(50, 700, "Mooring", 16) + prose(670)
    second = at(50, 740, "It costs five pounds.") + prose(726)
    third = at(50, 740, "Fuel", 16) + prose(710)
    pages = load(tmp_path / "a.pdf", pdf(first, second, third))
    assert pages[0].text.startswith("# Port guide\n\n## Mooring\n\nThe harbour")
    nodes = chunks(pages, 200)
    assert [node.metadata.get("headings") for node in nodes] == [None, "Mooring", None]
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(8))
    hits = index.as_retriever(vector_store_query_mode="keyword").retrieve("mooring")
    assert {hit.metadata["page"] for hit in hits} == {1, 2}


def test_a_running_header_is_no_heading(tmp_path):
    pages = [at(50, 760, f"Port guide, page {n}", 16) + prose(700) for n in range(4)]
    assert not any("#" in page.text for page in load(tmp_path / "a.pdf", pdf(*pages)))


def test_each_chunk_of_a_statement_has_its_caption_units_and_years(tmp_path):
    lefts = (50, 280, 310, 400, 430)
    rows = [["Sales", "$", "1,874", "$", "2,936"], ["Costs:"]]
    rows += [[f"Berth {name}", "", "\\(141\\)", "", "1,042"] for name in "ABCDEFGH"]
    page = (
        at(50, 760, "The results of the port were as follows:")
        + at(315, 730, "Year ended March 31,")
        + drawn([["2023", "2022"]], top=714, lefts=(300, 420))
        + at(335, 698, "\\(in millions\\)")
        + drawn(rows, top=680, lefts=lefts)
    )
    nodes = chunks(load(tmp_path / "a.pdf", pdf(page)))
    assert "Sales; 2023: $1,874; 2022: $2,936\nCosts:\n" in "\n".join(node.text for node in nodes)
    caption = "The results of the port were as follows: Year ended March 31, (in millions)"
    assert nodes[-1].metadata["table_caption"] == caption
    row = Passage.all_in(NodeWithScore(node=nodes[-1]))[-1]
    assert row.quote == "Berth H; 2023: (141); 2022: 1,042"
    assert caption in row.topic


def test_a_label_over_several_columns_goes_to_each(tmp_path):
    rows = [["Boat", "Day", "Night", "Day", "Night"], ["Skiff", "10", "12", "20", "24"]]
    page = at(213, 718, "Summer") + at(378, 718, "Winter")
    page += drawn([*rows, ["Yacht", "30", "", "60", "72"]], lefts=(50, 190, 260, 350, 420))
    assert load(tmp_path / "a.pdf", pdf(page))[0].text.splitlines()[-1] == (
        "Boat: Yacht; Summer Day: 30; Winter Day: 60; Winter Night: 72"
    )


def test_a_table_whose_rows_are_drawn_in_pieces_stays_whole(tmp_path):
    left = drawn([["Month", "Boats"], ["May", "71"], ["June", "69"], ["July", "76"]])
    right = drawn([["Crew", "Fees"], ["30", "2"], ["28", "1"], ["47", "0"]], lefts=(300, 400))
    text = load(tmp_path / "a.pdf", pdf(left + right))[0].text
    assert text.endswith("\nMonth: July; Boats: 76; Crew: 47; Fees: 0")


def test_a_wrapped_name_is_joined_and_serves_each_of_its_years(tmp_path):
    rows = [
        ["Name", "Year", "Pay"],
        ["Master of the"],
        ["harbour", "2019", "800"],
        ["", "2018", "750"],
    ]
    assert load(tmp_path / "a.pdf", pdf(drawn(rows)))[0].text.splitlines()[1:] == [
        "Name: Master of the harbour; Year: 2019; Pay: 800",
        "Name: Master of the harbour; Year: 2018; Pay: 750",
    ]


@pytest.mark.parametrize("form", ["Table 2: Fees. More.\n\n{}", "{}\n\nTable 2: Fees. More."])
def test_a_numbered_caption_may_stand_above_or_below(form):
    table = "| boat | fee |\n|---|---|\n" + "| skiff | 10 |\n" * 30
    middle = chunks([Document(text=form.format(table))])[2]
    assert middle.get_content(MetadataMode.EMBED).startswith("Table 2: Fees\n| boat | fee |\n| sk")


def test_html_joins_a_header_of_two_rows_and_parts_a_cells_list(tmp_path):
    page = """<h2></h2><table><tr><th rowspan=2>Boat<th colspan=2>Fee<th rowspan=2>Crew
        <tr><th>Day<th>Night
        <tr><td><span style="display: none">01!</span>Skiff<td>10<td>12<td><ul><li>Ann<li>Bo</ul>"""
    assert load(tmp_path / "a.html", page.encode())[0].text == (
        "Boat | Fee Day | Fee Night | Crew\nBoat: Skiff; Fee Day: 10; Fee Night: 12; Crew: Ann, Bo"
    )


def test_a_file_is_read_again_once_treadle_reads_differently(tmp_path, monkeypatch):
    (tmp_path / "a.md").write_text(PROSE)
    index = VectorStoreIndex([], embed_model=MockEmbedding(8))
    with monkeypatch.context() as earlier:
        earlier.setattr(ingester, "reading_hash", lambda: "")
        index.sync(tmp_path)
    assert index.sync(tmp_path).updated == 1
    assert index.sync(tmp_path).unchanged == 1
