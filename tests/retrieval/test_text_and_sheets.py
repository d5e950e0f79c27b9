import json
from datetime import datetime

import openpyxl
import pytest

from treadle import InputError, SentenceSplitter, SimpleDirectoryReader

from .reading import load


@pytest.mark.parametrize("encoding", ["cp1252", "utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.html", "a.csv"])
def test_text_is_the_same_in_any_usual_encoding(tmp_path, name, encoding):
    text = "The café on the quay sells tea at £4 – or 5 €."
    assert load(tmp_path / name, text.encode(encoding))[0].text == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_log_with_colour_codes_is_text(tmp_path, encoding):
    text = "\x1b[31mERROR\x1b[0m café\n" * 20
    assert load(tmp_path / "a.log", text.encode(encoding))[0].text == text


def test_an_accent_far_into_a_file_decides_its_encoding(tmp_path):
    text = "Plain words.\n" * 30_000 + "Café – 5 €"
    assert load(tmp_path / "a.txt", text.encode("cp1252"))[0].text == text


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


def test_a_csv_cell_can_hold_a_whole_article(tmp_path):
    article = "Tides rise. " * 20_000 + "The end."
    (document,) = load(tmp_path / "a.csv", f"Title,Body\nSea,{article}\n")
    assert document.text.endswith(f"Title: Sea; Body: {article}")


def test_a_file_that_is_cut_inside_a_letter_keeps_the_others(tmp_path):
    assert load(tmp_path / "a.txt", "Köln, Zürich, é".encode()[:-1])[0].text == "Köln, Zürich, �"


@pytest.mark.parametrize(
    ("markup", "text"),
    [
        ("Price <del>500</del>300", "Price ~~500~~ 300"),
        ("<style>.old{text-decoration:line-through}</style><b class=old>5</b>3", "~~5~~ 3"),
        ("<ol start=7 type=i><li><p>Rent<li value=9>Fees</ol>", "vii. Rent\n\nix. Fees"),
        ('<html xmlns="http://www.w3.org/1999/xhtml"><title/><body>Open</body></html>', "Open"),
        (
            "Berth <input value=14><input type=hidden value=x><input type=checkbox checked>",
            "Berth 14 ☒",
        ),
    ],
)
def test_html_keeps_what_a_mark_a_number_or_a_field_says(tmp_path, markup, text):
    assert load(tmp_path / "a.html", markup)[0].text == text


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (37.5 / 24, "[h]:mm", "37:30"),
        (12.25, '0.0 "kg"', "12.25 kg"),
        (-900, '#,##0 "€";(#,##0 "€")', "-€900"),
        (2_500_000, '0.0,," million"', "2.5 million"),
        (12345678, "000-00-0000", "012-34-5678"),
        ("=SUM(1,2)*4", "General", "12"),
    ],
)
def test_a_cell_keeps_its_unit(tmp_path, value, number_format, text):
    book = openpyxl.Workbook()
    book.active["A1"], book.active["A1"].number_format = value, number_format
    book.save(tmp_path / "a.xlsx")
    assert load(tmp_path / "a.xlsx")[0].text == f"# Sheet\n{text}"


def test_a_formula_that_cant_be_worked_out_is_named(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Rate", "=LOOKITUP(2)"])
    book.save(tmp_path / "a.xlsx")
    reader = SimpleDirectoryReader(tmp_path)
    assert "=LOOKITUP(2)" in reader.load_data()[0].text
    assert "B1" in reader.skipped[0].reason and reader.skipped[0].is_partial


@pytest.mark.parametrize(
    ("rows", "line"),
    [
        ("Route,Adult,,Child,\n,Single,Return,Single,Return\nCoast,10,18,5,9", "Child Return: 9"),
        ("Item,Price\nRope,12\n\nDepot,Staff\nHarbour,9", "Depot: Harbour; Staff: 9"),
        ("Item,Price,,Depot,Staff\nRope,12,,Harbour,9\nTent,14,,Hill,4", "\nDepot: Hill; Staff: 4"),
        ("Item,Mass\n,(kg)\nRope,12\nTent,14", "Item: Tent; Mass (kg): 14"),
    ],
)
def test_each_value_on_a_sheet_has_its_own_labels(tmp_path, rows, line):
    assert load(tmp_path / "a.csv", rows)[0].text.endswith(line)


@pytest.mark.parametrize(
    "content", ["Item\tPrice\nRope\t12", "<table><tr><td>Item<td>Price<tr><td>Rope<td>12"]
)
def test_an_export_that_only_calls_itself_a_workbook_is_read(tmp_path, content):
    assert load(tmp_path / "a.xls", content)[0].text.endswith("Item: Rope; Price: 12")


def test_a_notebook_gives_its_prose_code_and_output(tmp_path):
    table = "<table><tr><th>Day<th>Rain<tr><td>Monday<td>4</table>"
    outputs = [{"text": ["10%\r100%\n"]}, {"data": {"text/html": table, "text/plain": "frame"}}]
    cells = [
        {"cell_type": "markdown", "source": ["# Rain"]},
        {"cell_type": "code", "source": "# total\nshow()", "outputs": outputs},
    ]
    (book,) = load(tmp_path / "a.ipynb", json.dumps({"cells": cells}))
    assert book.text == (
        "# Rain\n\n```\n# total\nshow()\n```\n\n```\n100%\n```\n\nDay | Rain\nDay: Monday; Rain: 4"
    )
