import random
from datetime import date
from decimal import Decimal

import openpyxl
import pytest

from treadle import Document, InputError, MockEmbedding, SummaryIndex, Tables, VectorStoreIndex

SALES = """\
Region,Order,Unit Price,Qty,Date,Zip
North,Rope,0.10,3,2024-01-15,02134
 north ,Tent,0.20,1,2024-03-02,10001
Süd,Rope,"1,234.50",2,2023-12-31,02134
SÜD,Lamp,n/a,1,2024-03-20,94110
"""


@pytest.fixture
def synced(tmp_path):
    def sync(text=None, name="t.csv", **options):
        if text is not None:
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        index = SummaryIndex([])
        assert not index.sync(tmp_path, **options).skipped
        return index

    return sync


@pytest.fixture
def sales(synced):
    return Tables(synced(SALES, "Sales.csv"))


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return book


def test_a_schema_is_short_and_its_names_need_no_quotes(sales):
    assert sales.describe() == (
        "Table sales (4 rows):\n"
        "region text: 'North', 'Süd'\n"
        "order_ text: 'Rope', 'Tent', 'Lamp'\n"
        "unit_price number\n"
        "qty number\n"
        "date date '2023-12-31' to '2024-03-20'\n"
        "zip text: '02134', '10001', '94110'"
    )


def test_a_wide_schema_shows_the_columns_and_values_that_the_question_mentions(synced):
    header = [f"field{n}" for n in range(498)] + ["Buyer", "Net weight"]
    rows = [[*["7"] * 498, f"Firm {chr(65 + n)}", "1"] for n in range(20)]
    tables = Tables(synced("\n".join(",".join(row) for row in [header, *rows])))
    schema = tables.describe(question="What net weight did firm Q buy?")
    assert "buyer text, e.g. 'Firm Q'\nnet_weight number\nand 470 more columns" in schema
    assert len(schema) < 700


@pytest.mark.parametrize(
    ("sql", "text"),
    [
        ("SELECT SUM(unit_price) FROM sales WHERE region = ' NORTH'", "0.3"),
        ("SELECT SUM(unit_price * qty) FROM sales", "2469.5"),
        ("SELECT AVG(unit_price) FROM sales WHERE qty <> 2;", "0.15"),
        ("SELECT SUM(qty) / COUNT(*) FROM sales", "1.75"),
        ("SELECT -qty * -2 - -1 + 1 / 4 FROM sales s WHERE s.qty * s.unit_price = 0.3", "7.25"),
        ("SELECT 100 * SUM(CASE WHEN qty > 2 THEN 1 ELSE 0 END) / COUNT(*) FROM sales", "25"),
        ("SELECT COUNT(*) FILTER (WHERE qty = 1) / COUNT(*) AS share FROM sales", "0.5"),
        ("SELECT qty / SUM(qty) OVER () FROM sales ORDER BY qty DESC LIMIT 1", "0.4286"),
        ("SELECT CAST(SUM(qty) AS REAL) / (SELECT COUNT(*) FROM sales) FROM sales", "1.75"),
        ("SELECT SUM(qty) * 9223372036854775807 FROM sales", "64563604257983430649"),
        ("SELECT ROUND(MAX(qty) - 0.325, 2) FROM sales", "2.68"),
        ("SELECT COUNT(*) FROM sales WHERE YEAR(date) = '2024' AND MONTH(date) = 3", "2"),
        ("SELECT COUNT(*) FROM sales WHERE zip > 9999", "2"),
        ("SELECT MEDIAN(qty) FROM sales", "1.5"),
        ("SELECT COUNT(DISTINCT region) FROM sales", "2"),
        ("SELECT COUNT(*) FROM sales WHERE region IN ('süd ', 'x') AND region LIKE '%Ü_'", "2"),
        ("SELECT COUNT(*) FROM sales WHERE LOWER(order_) = 'Rope'", "2"),
        ("SELECT COUNT(*) FROM sales WHERE strftime('%m', date) = 3", "2"),
        ("SELECT COUNT(*) FROM sales WHERE strftime('%Y', date) IN ('2023')", "1"),
        ("SELECT COUNT(*) FROM sales WHERE date BETWEEN '2024-01-01' AND '2024-03-02'", "2"),
        ("```sql\nSELECT zip FROM \"Sales\" WHERE qty = '3' -- one\n```", "02134"),
        ("WITH big AS (SELECT * FROM sales WHERE qty > 1) SELECT MAX(qty) FROM big", "3"),
        ("SELECT COUNT(*) FROM sales WHERE region = 'West'", "0"),
        (
            "SELECT SUM(qty) FROM sales WHERE region = 'West'",
            "No rows match, or their cells are empty.",
        ),
        (
            "SELECT region, SUM(qty * 2) FROM sales WHERE qty > 1 GROUP BY 1 ORDER BY 2 DESC",
            "region: North; SUM(qty * 2): 6\nregion: Süd; SUM(qty * 2): 4",
        ),
    ],
)
def test_a_query_gives_what_its_writer_meant(sales, sql, text):
    assert sales.query(sql).text == text


def test_sums_of_many_decimals_are_exact_at_any_size(synced):
    draw = random.Random(1).randrange
    rows = [
        (Decimal(draw(10**14)) / 100, Decimal(draw(10**14)) / 10**8, 2**62) for _ in range(3000)
    ]
    tables = Tables(synced("a,b,c\n" + "\n".join(f"{a},{b},{c}" for a, b, c in rows)))
    result = tables.query("SELECT SUM(a), SUM(b), SUM(c) FROM t")
    assert result.rows == [tuple(map(sum, zip(*rows, strict=True)))]
    assert (result.columns[0], result.tables[0].file, result.is_empty) == ("SUM(a)", "t.csv", False)


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("SELECT COUNT(*) FROM sales WHERE \"regio\" = 'x'", "no such column: regio.*: region"),
        ("SELECT * FROM orders", "these tables: sales"),
        ("SELECT SUM(1 / (qty - 1)) FROM sales", "divides by zero"),
        ("SELECT COUNT(*) FROM sales WHERE region > 5", "'North' is not a number"),
        ("SELECT 42", "these tables: sales"),
        ("SELECT SUM(region) FROM sales", "'North' is not a number"),
        ("SELECT MAX(CAST(region AS REAL)) FROM sales", "'North' is not a number"),
        ("SELECT MAX(date) - MIN(date) FROM sales", "julianday"),
        ("SELECT COUNT(*) FROM sales WHERE date > '03/01/2024'", "like '2024-12-31'"),
        ("SELECT COUNT(*) FROM sales WHERE qty > '1,000'", "like 1234.5"),
        ("SELECT COUNT(* FROM sales", r"closing \)"),
        ("SELECT 1 FROM sales WHERE zip = 'x", "not closed"),
        ("SELECT " + "(" * 50 + "1" + ")" * 50 + " FROM sales", "nests at most"),
        ("DELETE FROM sales", "only be read"),
        ("ATTACH '{out}' AS other", "only be read"),
        ("VACUUM INTO '{out}'", "only be read"),
        ("PRAGMA query_only = OFF", "only be read"),
        ("SELECT 1 FROM sales; DROP TABLE sales", "only be read"),
        ("WITH a AS (SELECT 1) DELETE FROM sales", "syntax error"),
        ("SELECT load_extension('{out}') FROM sales", "no function load_extension"),
        ("SELECT zeroblob(1000000000) FROM sales", "no function zeroblob"),
        ("SELECT file FROM sales, pragma_database_list", "plain SELECT|no table"),
        (
            "WITH n(i) AS (SELECT qty FROM sales UNION ALL SELECT i FROM n) SELECT * FROM n",
            "plain SELECT",
        ),
        ("SELECT a.qty FROM sales a, sales b, sales c, sales d, sales e", "over 1,000 rows"),
        ("SELECT group_concat(printf('%400000s', zip)) FROM sales", "too big"),
        (
            "SELECT printf('%900000s', a.zip) AS x "
            "FROM sales a, sales b, sales c, sales d, sales e ORDER BY x",
            "too much memory",
        ),
    ],
    ids=lambda value: value[:40],
)
def test_a_refused_query_says_why_and_changes_nothing(sales, tmp_path, sql, message):
    with pytest.raises(InputError, match=message):
        sales.query(sql.format(out=tmp_path / "out.db"))
    assert [path.read_text("utf-8") for path in tmp_path.iterdir()] == [SALES]


def test_an_endless_query_is_stopped(synced):
    tables = Tables(synced(SALES), timeout=0.3)
    with pytest.raises(InputError, match=r"over 0\.3 seconds"):
        tables.query("SELECT COUNT(*) FROM " + ", ".join(f"t t{n}" for n in range(25)))


@pytest.mark.parametrize(
    "text",
    [
        'item,cost\na,"1,234.50"\nb,-500\nc,\nd,N/A',
        "item;cost\na;1.234,50\nb;-500\nc;-",
        "item\tcost\na\t1 234,50 €\nb\t−500,00 €",
        'item,cost\na,"$1,234.50"\nb,($500)',
        "item,cost\na,CHF 1'234.50\nb,CHF 500-",
        "item,cost\na,1234.5%\nb,-5E+02%",
        "item;cost;rate\na;1.234;0,5\nb;-499,5;1",
        "Costs\nAs of May\n\nitem,cost\n\na,1234.5\n,\nb,-500\n\nSource: us",
        "item,cost\na,1234.5\nitem,cost\nb,-500",
        "item,cost\na,1234.5\nb,-500\nTotal,734.50",
        "item,kind,cost\na,x,1234.5\nb,y,-500\nSumme,,734.50",
        "item,cost\na,1000\nb,234.5\nSubtotal,1234.5\nc,-400\nd,-100\nSubtotal,-500\nTotal,734.5",
        ",cost,cost,note\na,1234.5,1,x\nb,-500,2,y",
        "item,cost\n,(EUR)\na,１２３４.５\nb,-500\n---,---",
        "item,cost\na,1234.5\nb,-500\nTotal,734.5\nAverage,367.25",
        "item,cost\na,1000\nb,234.5\nc,-400\nd,-100\nAll of 2024,734.5",
        "cost\n1234.5\n-500",
        "item,cost\né,1234.5\nb,-500".encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_sum(synced, text):
    assert Tables(synced(text)).query("SELECT SUM(cost) FROM t").rows == [(Decimal("734.5"),)]


@pytest.mark.parametrize(
    "text", ["item,n\na,1\nb,2\nc,3", "firm,n\nShell,1\nTotal,4\nBP,1", "item,n\na,2\nb,4\nc,"]
)
def test_a_record_that_looks_a_little_like_a_total_is_kept(synced, text):
    assert Tables(synced(text)).query("SELECT SUM(n), COUNT(*) FROM t").rows == [(6, 3)]


def test_a_first_row_that_is_a_record_is_not_lost_to_the_header(synced):
    tables = Tables(synced("a,1.5\nb,2\nc,4"))
    assert tables.query("SELECT SUM(column_2) FROM t").text.startswith("7.5\n")
    tables = Tables(synced("a,15\nb,2\nc,4"))
    assert "Row 1 was read as the header" in tables.query("SELECT SUM(c_15) FROM t").text
    assert Tables(synced("a,2024\nb,2\nc,4")).query("SELECT SUM(c_2024) FROM t").text == "6"


def test_what_is_left_out_is_said_with_the_result(synced):
    tables = Tables(synced("item,cost\na,10\nb,pending\nc,5\nTotal,15"))
    assert tables.query("SELECT SUM(cost) FROM t").text == (
        "15\nLeft out as totals, units or notes: row 5 ('Total').\n"
        "Left out of cost as no number: 'pending' in row 3."
    )


@pytest.mark.parametrize(
    "days",
    [
        ("01/02/2024", "13/02/2024"),
        ("2/1/24", "2/13/24"),
        ("01.02.2024", "13.02.2024"),
        ("1 Feb 2024", "February 13th, 2024"),
        ("01-Feb-24", "2024/2/13"),
        ("2024-02-01T00:00:00Z", "13/02/2024 12:00 AM"),
    ],
)
def test_dates_are_given_in_one_spelling(synced, days):
    tables = Tables(synced("n;day\n1;{}\n2;{}".format(*days)))
    assert tables.query("SELECT day FROM t").rows == [("2024-02-01",), ("2024-02-13",)]


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("01/02/2024", "03/04/2024"), "'01/02/2024' in row 2 may have the day or the month first"),
        (("1.234", "5.678"), "'1.234' in row 2 may have a decimal mark"),
        (("12", "about 30"), "'about 30' in row 3 can't be read as a number"),
        (("12.5", "007"), "'007' in row 3 can't be read as a number"),
        (("£900", "¥900"), "mixes £ and ¥"),
    ],
)
def test_an_unclear_column_stops_only_the_queries_that_read_it(synced, cells, message):
    tables = Tables(synced("n;x\n1;{}\n2;{}".format(*cells)))
    assert tables.query("SELECT SUM(n) FROM t").rows == [(3,)]
    with pytest.raises(InputError, match=message):
        tables.query("SELECT MAX(x) FROM t")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\nx,1\ny,1,234\nz,2", "more cells in row 3"),
        ('a,b\nx,1\n"y,2\nz,3', "quote in row 3"),
        ("a,b\nx,1\ny,2\n\nDepot,Staff\nz,9", "second table from row 5"),
    ],
)
def test_rows_that_are_not_one_table_are_refused(synced, text, message):
    with pytest.raises(InputError, match=message):
        Tables(synced(text)).query("SELECT SUM(b) FROM t")


def test_hits_lead_to_their_sheets_which_can_be_joined(tmp_path):
    workbook(
        tmp_path / "Shop.xlsx",
        Prices=[["Item", "Price"], ["Rope", 1.125], ["Tent", 140]],
        Sheet2=[["Item", "Sold", "On"], ["rope", 8, date(2024, 2, 1)]],
    )
    (tmp_path / "notes.txt").write_text("Nothing here is a table.")
    index = VectorStoreIndex([], embed_model=MockEmbedding(8))
    index.sync(tmp_path)
    tables = Tables(index)
    find = index.as_retriever(vector_store_query_mode="sparse").retrieve
    assert tables.among(find("nothing")) == []
    assert [table.name for table in tables.among(find("sold"))] == ["shop_2"]
    result = tables.query("SELECT price * sold, on_ FROM shop_prices JOIN shop_2 USING (item)")
    assert result.rows == [(9, "2024-02-01")]
    assert [t.source for t in result.tables] == ["Shop.xlsx, sheet Prices", "Shop.xlsx, sheet 2"]


def test_a_sheet_shows_its_currencies_its_unsaved_formulas_and_its_second_table(synced, tmp_path):
    book = workbook(
        path := tmp_path / "t.xlsx",
        Quotes=[["Firm", "Quote", "Twice"], ["North", 900, "=B2*2"], ["South", -5, 1]],
        Stock=[["Item", "Price"], ["Rope", 12], [], ["Depot", "Staff"], ["Harbour", 9]],
    )
    book["Quotes"]["B2"].number_format = "[$£-809]#,##0"
    book["Quotes"]["B3"].number_format = '"¥"#,##0'
    book["Stock"]["B2"].number_format = "[$-409]#,##0"
    book.save(path)
    index = synced()
    text = "\n".join(node.text for node in index.docstore.docs.values())
    for row in ("Quote: £900; Twice: 1800", "Quote: -¥5", "Price: 12", "Depot: Harbour; Staff: 9"):
        assert row in text
    assert Tables(index).query("SELECT SUM(twice) FROM t_quotes").rows == [(1801,)]


def test_a_day_in_a_query_takes_in_all_of_its_times(synced):
    tables = Tables(synced("n,at\n1,2024-01-31 10:00\n2,2024-02-01 09:00"))
    for where in ("= '2024-01-31'", "= '2024-01'", "BETWEEN '2024-01-01' AND '2024-01-31'"):
        assert tables.query(f"SELECT n FROM t WHERE at {where}").rows == [(1,)]


def test_every_word_of_sql_can_name_a_column(synced):
    words = [*"KEY FILTER OVER RANK WINDOW ROW IF MATCH CURRENT END".lower().split(), "2024", "额"]
    tables = Tables(synced(",".join(words) + "\n" + ",".join("3" * len(words))))
    names = [line.split()[0] for line in tables.describe().splitlines()[1:]]
    assert tables.query(f"SELECT {' + '.join(f'{n} / 2' for n in names)} FROM t").rows == [(18,)]


def test_typographic_spellings_of_a_name_are_the_same_name(synced):
    tables = Tables(synced("name,n\nO’Neil,1\nＯ'neil\u200b,2\nNeil,4"))
    for name in ("O''Neil", "O’Neil"):
        assert tables.query(f"SELECT SUM(n) FROM t WHERE name = '{name}'").rows == [(3,)]


def test_the_encoding_named_at_the_sync_is_used(synced):
    index = synced("city,n\nÅre,2".encode("cp850"), encoding="cp850")
    assert Tables(index).query("SELECT n FROM t WHERE city = 'åre'").rows == [(2,)]


def test_a_changed_or_missing_file_is_refused_until_the_next_sync(synced, tmp_path):
    tables = Tables(index := synced("a,n\nx,1"))
    assert tables.query("SELECT n FROM t").text == "1"
    (tmp_path / "t.csv").write_text("a,n\nx,2")
    with pytest.raises(InputError, match="changed since it was synced"):
        tables.query("SELECT n FROM t")
    index.sync(tmp_path)
    assert tables.query("SELECT n FROM t").text == "2"
    (tmp_path / "t.csv").unlink()
    with pytest.raises(InputError, match="no longer where"):
        tables.query("SELECT n FROM t")


def test_metadata_opens_no_file_that_was_not_synced(tmp_path):
    for name in ("t.csv", "u.csv"):
        (tmp_path / name).write_text("a,n\nx,1")
    index = VectorStoreIndex.open(tmp_path / "index.sqlite", MockEmbedding(8))
    index.insert(
        Document(text="n", metadata={"file": "u.csv", "file_path": str(tmp_path / "u.csv")})
    )
    assert Tables(index).among(index.as_retriever().retrieve("n")) == []
    index.sync(tmp_path / "t.csv")
    [node] = [n for n in index.docstore.docs.values() if n.metadata["file"] == "t.csv"]
    node.metadata["file_path"] = str(tmp_path / "u.csv")
    index.insert_nodes([node])
    with pytest.raises(InputError, match="changed since"):
        Tables(index).query("SELECT n FROM t")


def test_a_limit_that_cuts_through_a_tie_says_so(sales):
    ranked = "SELECT {0}, COUNT(*) AS n FROM sales GROUP BY {0} ORDER BY n DESC LIMIT {1}"
    assert "There is a tie" in sales.query(ranked.format("region", 1)).text
    assert not sales.query(ranked.format("region", 2)).notes
    assert not sales.query(ranked.format("order_", 1)).notes
