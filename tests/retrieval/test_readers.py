import json
import os
import zipfile
from datetime import datetime
from pathlib import Path

import docx
import openpyxl
import pptx
import pytest
from docx.oxml import parse_xml

from treadle import BaseReader, Document, InputError, SentenceSplitter, SimpleDirectoryReader
from treadle.retrieval.readers import isolation


def pdf(*pages, trailer=""):
    """A PDF with these lines, or this drawing, on each page."""
    kids = " ".join(f"{4 + 2 * n} 0 R" for n in range(len(pages)))
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
    ]
    for lines in pages:
        body = "BT /F1 12 Tf 14 TL 50 700 Td " + " ".join(f"({x}) Tj T*" for x in lines) + " ET"
        body = lines if isinstance(lines, str) else body
        objects += [
            "<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] "
            f"/Resources << /Font << /F1 3 0 R >> >> /Contents {len(objects) + 2} 0 R >>",
            f"<< /Length {len(body)} >>\nstream\n{body}\nendstream",
        ]
    text = "".join(f"{n} 0 obj\n{item}\nendobj\n" for n, item in enumerate(objects, 1))
    return f"%PDF-1.4\n{text}trailer\n<< /Root 1 0 R {trailer} >>\n%%EOF".encode()


def load(path, content=None):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return SimpleDirectoryReader(input_files=[path]).load_data()


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html", "a.csv"])
def test_text_is_the_same_in_any_usual_encoding(tmp_path, name, encoding):
    assert load(tmp_path / name, "Café – 5 €".encode(encoding))[0].text == "Café – 5 €"


def test_only_a_guessed_encoding_is_mentioned(tmp_path, caplog):
    (tmp_path / "ascii.txt").write_text("Tea")
    for encoding in ["utf-8", "utf-8-sig", "utf-16", "cp1252"]:
        (tmp_path / f"{encoding}.txt").write_bytes("Café – 5 €".encode(encoding))
    SimpleDirectoryReader(tmp_path).load_data()
    [warning] = caplog.messages
    assert "'cp1252.txt' as Windows-125" in warning


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_log_with_colour_codes_is_text(tmp_path, encoding):
    text = "\x1b[31mERROR\x1b[0m café\n" * 20
    assert load(tmp_path / "a.log", text.encode(encoding))[0].text == text


def test_an_accent_far_into_a_file_decides_its_encoding(tmp_path):
    text = "Plain words.\n" * 30_000 + "Café – 5 €"
    assert load(tmp_path / "a.txt", text.encode("cp1252"))[0].text == text


@pytest.mark.parametrize(
    ("content", "title"),
    [
        ("# Tides\r\n\r\nThey rise.", "Tides"),
        ("---\ntitle: 'Tides'\n---\nThey rise.", "Tides"),
        ("Tides\n=====\nThey rise.", "Tides"),
        ("They rise.\nThey fall.", "sea"),
    ],
)
def test_the_title_is_the_documents_own_or_else_the_files_name(tmp_path, content, title):
    (document,) = load(tmp_path / "sea.md", content)
    assert document.metadata["title"] == title
    assert document.text == content.replace("\r", "")


@pytest.mark.parametrize(
    "content",
    [
        'Name,City,Due\n"Li, Bo",Köln,"1,5"\n',
        "Name;City;Due\r\nLi, Bo;Köln;1,5\r\n",
        "Name\tCity\tDue\rLi, Bo\tKöln\t1,5",
        "sep=;\nName;City;Due\nLi, Bo;Köln;1,5\n",
        'Name, City, Due\n"Li,\nBo", Köln, "1,5"\n',
        "Debts, March;;\n;;\nExported;today;\nName;City;Due\n\nAnn;Rome;2\nLi, Bo;Köln;1,5\n;;\n",
        "Name;City;Due\nA;stray;cell;or;two;more\nLi, Bo;Köln;1,5\n",
    ],
)
def test_a_csv_row_names_its_columns_however_the_file_was_saved(tmp_path, content):
    assert load(tmp_path / "a.csv", content)[0].text.endswith("Name: Li, Bo; City: Köln; Due: 1,5")


@pytest.mark.parametrize("above", ["", "Marks,Marks,Marks,Marks\n"])
def test_a_header_may_repeat_a_name(tmp_path, above):
    (table,) = load(tmp_path / "a.csv", f"{above}Name,Mark,Mark,Mark\nAnn,1,2,3\nBo,4,5,6")
    assert table.text.endswith("\nName: Bo; Mark: 4; Mark: 5; Mark: 6")


def test_a_raised_number_does_not_join_the_one_before_it(tmp_path):
    document = docx.Document()
    paragraph = document.add_paragraph()
    for text, is_raised in [("10", 0), ("1", 1), ("2", 1), (" on the 1", 0), ("st", 1)]:
        paragraph.add_run(text).font.superscript = bool(is_raised)
    document.save(tmp_path / "a.docx")
    (page,) = load(tmp_path / "a.html", "10<sup>12</sup> on the 1<sup>st</sup>")
    assert load(tmp_path / "a.docx")[0].text == page.text == "10^12 on the 1st"


def test_a_table_of_numbers_alone_has_no_header(tmp_path):
    assert load(tmp_path / "a.csv", "1,2\n3,4")[0].text == "1 | 2\n3 | 4"


def test_html_gives_what_the_page_shows(tmp_path):
    page = """<title>The  menu</title><style>p {}</style><nav>Home</nav><h1>Drinks</h1>
        <p>Un<b>believ</b>able
        tea &amp; cake<br>daily<script>track()</script><!-- note --></p><p hidden>Secret</p>
        <pre>a\n  b</pre>
        <table><tr><th>Kind<th>Item<th>Price<tr><td rowspan=2>Hot<td>Tea<td>2<tr><td>Soup<td>4
        </table><table><tr><th>Opens<td>9<tr><th>Closes<td>17</table>"""
    (document,) = load(tmp_path / "a.html", page)
    assert document.metadata["title"] == "The menu"
    assert document.text == (
        "# Drinks\n\nUnbelievable tea & cake\ndaily\n\na\n  b\n\nKind | Item | Price\n"
        "Kind: Hot; Item: Tea; Price: 2\nKind: Hot; Item: Soup; Price: 4\n\nOpens | 9\nCloses | 17"
    )


def test_html_with_thousands_of_unclosed_tags_is_read(tmp_path):
    assert load(tmp_path / "a.html", "<span>" * 5000 + "deep")[0].text == "deep"


def test_a_pdf_gives_pages_with_their_words_and_sentences_whole(tmp_path):
    first = ["Tide tables", "The moon pulls the wa-", "ter up and lets", "it fall."]
    pages = load(tmp_path / "a.pdf", pdf(first, [], ["High tide."]))
    assert [(page.metadata["page"], page.metadata["page_label"], page.text) for page in pages] == [
        (1, "1", "Tide tables\nThe moon pulls the water up and lets it fall."),
        (3, "3", "High tide."),
    ]
    assert pages[1].metadata["title"] == "Tide tables"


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


def test_a_workbook_gives_each_sheet_with_values_as_they_are_shown(tmp_path):
    book = openpyxl.Workbook()
    sheet = book.create_sheet("Sales")
    for row in [
        ["Report"],
        [],
        ["Day", "Sum", "Share", "Zip"],
        [datetime(2024, 3, 1), 3, 0.07, 501],
    ]:
        sheet.append(row)
    sheet["C4"].number_format, sheet["D4"].number_format = "0%", "00000"
    book.save(tmp_path / "a.xlsx")
    (document,) = load(tmp_path / "a.xlsx")
    assert (document.metadata["title"], document.metadata["page"]) == ("Sales", None)
    assert document.text.endswith("\nDay: 2024-03-01; Sum: 3; Share: 7%; Zip: 00501")


def test_a_long_whole_number_in_a_workbook_keeps_its_digits(tmp_path):
    book = openpyxl.Workbook()
    book.active.append([1234567890123456])
    book.save(tmp_path / "a.xlsx")
    assert load(tmp_path / "a.xlsx")[0].text.endswith("\n1234567890123456")


def test_each_bad_file_is_named_with_its_reason_and_the_rest_is_read(tmp_path, caplog):
    lock = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'1' * 64}> /U <{'2' * 64}> >>"
    bad = {
        "scan.pdf": (pdf([]), "OCR"),
        "locked.pdf": (pdf(["Secret"], trailer=lock), "password"),
        "torn.pdf": (b"%PDF-1.4 and no more", "damaged"),
        "torn.docx": (b"PK\x03\x04", "damaged"),
        "locked.xlsx": (b"\xd0\xcf\x11\xe0" + bytes(99), "password"),
        "old.doc": (b"\xd0\xcf\x11\xe0", "save it as .docx"),
        "photo.png": (b"\x89PNG", "unsupported"),
        "program.txt": (bytes(range(256)) * 9, "binary"),
        "empty.md": (b"", "empty"),
        "blank.md": (b" \n", "no text"),
        "huge.txt": (b"", "200 MB"),
        "wide.csv": (b"h" * 50_000 + b",b\n" + b"x,y\n" * 2500, "100,000,000 characters"),
        "bomb.pptx": (b"", "unpacks to over 500 MB"),
    }
    for name, (content, _) in bad.items():
        (tmp_path / name).write_bytes(content)
    os.truncate(tmp_path / "huge.txt", 200_000_001)
    with zipfile.ZipFile(tmp_path / "bomb.pptx", "w") as bomb:
        bomb.writestr("slide.xml", "x")
        bomb.filelist[0].file_size = 500_000_001
    (tmp_path / "good.txt").write_text("Fine.")

    reader = SimpleDirectoryReader(tmp_path)
    assert [document.text for document in reader.load_data()] == ["Fine."]
    reasons = {skipped.file: skipped.reason for skipped in reader.skipped}
    assert reasons.keys() == bad.keys()
    for name, (_, reason) in bad.items():
        assert reason in reasons[name]
        assert name in caplog.text


def test_clutter_loops_pipes_and_links_out_of_the_folder_are_passed_over(tmp_path):
    folder = tmp_path / "docs"
    for name in ["out.txt", "docs/sub/a.TXT", "docs/.git/b.txt", "docs/.c.txt", "docs/~$d.docx"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("Text.")
    links = {"sub/up": "..", "self.txt": "self.txt", "out.txt": "../out.txt", "parent": ".."}
    for name, target in links.items():
        (folder / name).symlink_to(target)
    os.mkfifo(folder / "pipe.txt")
    reader = SimpleDirectoryReader(folder, recursive=True)
    assert [document.metadata["file"] for document in reader.load_data()] == ["sub/a.TXT"]
    assert reader.skipped == []


def test_the_reader_chooses_files_and_adds_ids_and_metadata(tmp_path):
    (tmp_path / "old").mkdir()
    for name in ["a.md", "b.txt", "draft.md", "old/c.md"]:
        (tmp_path / name).write_text("Text.")
    (document,) = SimpleDirectoryReader(
        tmp_path,
        recursive=True,
        exclude=["draft*", "old"],
        required_exts=[".md"],
        filename_as_id=True,
        file_metadata=lambda path: {"kind": path[-2:]},
    ).load_data()
    assert document.doc_id == document.metadata["file_path"] == str(tmp_path / "a.md")
    assert document.metadata["kind"] == "md"
    assert len(SimpleDirectoryReader(tmp_path).load_data()) == 3


@pytest.mark.parametrize("pattern", ["old/**/*.md", "old/**", "**/old", "./old/", Path("old")])
def test_an_excluded_pattern_reaches_any_depth(tmp_path, pattern):
    (tmp_path / "old/x/y").mkdir(parents=True)
    for name in ["a.md", "old/b.md", "old/x/c.md", "old/x/y/d.md"]:
        (tmp_path / name).write_text("Text.")
    reader = SimpleDirectoryReader(tmp_path, recursive=True, exclude=[pattern, ""])
    assert reader.input_files == [tmp_path / "a.md"]


def test_a_folder_is_not_excluded_by_the_folders_that_it_is_in(tmp_path):
    (tmp_path / "old/docs").mkdir(parents=True)
    (tmp_path / "old/docs/a.md").write_text("Text.")
    assert SimpleDirectoryReader(tmp_path / "old/docs", exclude=["old/**"]).input_files


def test_a_missing_or_empty_folder_is_an_error(tmp_path):
    with pytest.raises(InputError, match="one or more input_files"):
        SimpleDirectoryReader(input_files=tmp_path.glob("*.md"))
    with pytest.raises(InputError, match="no file or folder"):
        SimpleDirectoryReader(tmp_path / "nowhere")
    with pytest.raises(InputError, match="No files"):
        SimpleDirectoryReader(tmp_path)


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Zarząd spółki zatwierdził budżet na przyszły rok."),
        ("cp1250", "Příští schůze se koná ve čtvrtek v zasedací místnosti."),
        ("cp1251", "Совет утвердил бюджет на следующий год – без поправок."),
        ("cp1251", "Рада затвердила бюджет на наступний рік, і її рішення є остаточним."),
        ("cp1251", "Савет је усвојио буџет за следећу годину."),
        ("cp1255", "המועצה אישרה את התקציב – 500 ₪ לשנה הבאה."),
        ("cp874", "คณะกรรมการอนุมัติงบประมาณ – สำหรับปีหน้า"),
        ("cp1252", "Le café ouvre à 9 heures, et l’entrée coûte 5 €."),
        ("koi8-r", "Совет утвердил бюджет на следующий год."),
        ("cp1253", "Το συμβούλιο ενέκρινε τον προϋπολογισμό του επόμενου έτους."),
        ("cp1255", "המועצה אישרה את התקציב לשנה הבאה."),
        ("cp874", "คณะกรรมการอนุมัติงบประมาณสำหรับปีหน้า"),
        ("euc_jp", "理事会は来年度の予算を承認しました。"),
    ],
)
def test_a_sentence_in_a_national_code_page_is_read(tmp_path, encoding, text):
    assert load(tmp_path / "a.txt", text.encode(encoding))[0].text == text


def test_a_named_encoding_is_used_and_checked(tmp_path):
    (tmp_path / "a.txt").write_bytes("Її є".encode("cp1251"))
    assert SimpleDirectoryReader(tmp_path, encoding="cp1251").load_data()[0].text == "Її є"
    strict = SimpleDirectoryReader(tmp_path, encoding="utf-8", errors="strict", raise_on_error=True)
    with pytest.raises(InputError, match=r"a\.txt.* is not in utf-8"):
        strict.load_data()
    with pytest.raises(InputError, match="klingon"):
        SimpleDirectoryReader(tmp_path, encoding="klingon")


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


def test_a_parser_that_overruns_loses_only_its_file(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(isolation, "SECONDS", 0.001)
        patch.setattr(isolation, "SECONDS_PER_MB", 0)
        (tmp_path / "a.html").write_text("<p>Slow" * 200_000)
        (tmp_path / "b.txt").write_text("Fine.")
        reader = SimpleDirectoryReader(tmp_path)
        assert [document.text for document in reader.load_data()] == ["Fine."]
        assert "seconds to read" in reader.skipped[0].reason
    assert load(tmp_path / "a.html", "<p>Quick")[0].text == "Quick"


async def test_files_read_at_once_keep_their_order_and_ids(tmp_path):
    for number in range(6):
        (tmp_path / f"{number}.pdf").write_bytes(pdf([f"Page {number}"]))
    reader = SimpleDirectoryReader(tmp_path, num_files_limit=5)
    documents = await reader.aload_data(num_workers=2)
    assert [document.text for document in documents] == [f"Page {n}" for n in range(5)]
    assert documents == reader.load_data()


def test_lazy_loading_reads_a_file_only_when_it_is_reached(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text("Old.")
    files = SimpleDirectoryReader(tmp_path).iter_data()
    next(files)
    (tmp_path / "b").write_text("New.")
    assert next(files)[0].text == "New."


@pytest.mark.parametrize(
    "content",
    [
        '[{"id": 1.50, "to": {"url": "http://a/#b,]"}}, {"tags": ["x", "y"], "ok": null}]',
        '{"id": 1.50, "to": {"url": "http://a/#b,]"}}\r\n\r\n{"tags": ["x", "y"], "ok": null}',
        '// Orders\n[{"id": 1.50, "to": {"url": "http://a/#b,]"},}, /* "2 */\n'
        '{"tags": ["x", "y",], "ok": null}, // last\n]',
    ],
)
def test_json_gives_a_line_a_record_with_the_keys(tmp_path, content):
    text = load(tmp_path / "a.json", content)[0].text
    assert text == "id: 1.50; to.url: http://a/#b,]\ntags: x, y; ok: null"


def test_records_stay_whole_in_chunks(tmp_path):
    orders = [{"id": n, "note": "Paid. Sent on time."} for n in range(90)]
    documents = load(tmp_path / "a.json", json.dumps({"orders": orders}))
    nodes = SentenceSplitter(chunk_size=20, tokenizer=str.split)(documents)
    lines = [line for node in nodes for line in node.text.splitlines()]
    assert lines == [f"orders[{n}]: id: {n}; note: Paid. Sent on time." for n in range(90)]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        ('{"a": 1}\n{"a": }', "line 2, column 7"),
        ("[" * 101 + "]" * 101, "100 levels"),
        ("[" * 999_999 + "]" * 999_999, "100 levels"),
    ],
    ids=["torn", "deep", "bottomless"],
)
def test_bad_json_is_refused_with_its_cause(tmp_path, content, reason):
    (tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(InputError, match=reason):
        SimpleDirectoryReader(tmp_path, raise_on_error=True).load_data()


def test_half_an_emoji_in_json_is_replaced(tmp_path):
    assert load(tmp_path / "a.json", r'{"a": "cut \ud83d"}')[0].text == "a: cut �"


def test_secrets_are_read_only_when_named(tmp_path):
    for name in [".env", "prod.env", "id_rsa", "secrets.yaml", ".notes.md", "secrets.py"]:
        (tmp_path / name).write_text("a = 1")
    (tmp_path / "link.txt").symlink_to(".env")
    (tmp_path / "deploy").write_text("-----BEGIN RSA PRIVATE KEY-----\n" + "A" * 64)
    reader = SimpleDirectoryReader(tmp_path, exclude_hidden=False)
    assert [d.metadata["file"] for d in reader.load_data()] == [".notes.md", "secrets.py"]
    assert ["secret" in skipped.reason for skipped in reader.skipped] == [True] * 6
    assert load(tmp_path / "secrets.yaml")[0].text == "a = 1"


class Shouter(BaseReader):
    def load_data(self, file, extra_info=None):
        return [Document(text=file.read_text("ascii").upper(), extra_info={"loud": True})]


def test_a_users_reader_takes_a_suffix_and_its_failure_skips_one_file(tmp_path):
    (tmp_path / "a.TXT").write_text("hey")
    (tmp_path / "b.txt").write_bytes(b"\xff")
    reader = SimpleDirectoryReader(tmp_path, file_extractor={".txt": Shouter()})
    (document,) = reader.load_data()
    assert document.text == "HEY"
    assert (document.metadata["file"], document.metadata["loud"]) == ("a.TXT", True)
    assert "UnicodeDecodeError" in reader.skipped[0].reason


def test_a_package_adds_a_reader_by_entry_point(tmp_path, monkeypatch):
    (tmp_path / "loud-1.dist-info").mkdir()
    (tmp_path / "loud-1.dist-info/METADATA").write_text("Name: loud\nVersion: 1\n")
    (tmp_path / "loud-1.dist-info/entry_points.txt").write_text(
        f"[treadle.readers]\n.loud = {__name__}:Shouter\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert load(tmp_path / "a.loud", "hey")[0].text == "HEY"


def test_a_csv_cell_can_hold_a_whole_article(tmp_path):
    article = "Tides rise. " * 20_000 + "The end."
    (document,) = load(tmp_path / "a.csv", f"Title,Body\nSea,{article}\n")
    assert document.text.endswith(f"Title: Sea; Body: {article}")


def test_a_table_that_opens_a_file_is_not_its_title(tmp_path):
    rows = [["Item", "Unit price", "Stock"], ["Tea", "2.00", "14"], ["Soup", "4.00", "3"]]
    (page,) = load(tmp_path / "prices.pdf", pdf(drawn(rows)))
    assert page.text.startswith("Item | Unit price") and page.metadata["title"] == "prices"
