from decimal import Decimal

import pytest

from treadle.retrieval.citations.numbers import numbers_in


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("1,874", ["1874 1.874"]),
        ("1,5 mg", ["1.5"]),
        ("0,125", ["0.125"]),
        ("1.234,56 or 1,234.56", ["1234.56", "1234.56"]),
        ("1,00,000 and 1\u202f000", ["100000", "1000"]),
        ("(500) and $(27)", ["-500 500", "-27 27"]),
        ("-500, −3 and -$4", ["-500", "-3", "-4"]),
        ("2017-2018, GPT-4, 10 - 20", ["2017", "2018", "4", "10", "20"]),
        ("(12 cats)", ["12"]),
        ("Twelve or twenty-one", ["12", "21"]),
        ("1.2.3", ["1", "2", "3"]),
        ("120 450", ["120450", "120", "450"]),
        (".5 and ٣٤", ["0.5", "34"]),
    ],
)
def test_a_number_has_each_value_that_its_spelling_allows(text, values):
    expected = [tuple(map(Decimal, each.split())) for each in values]
    assert [number.values for number in numbers_in(text)] == expected


def test_a_scale_is_kept_apart_from_the_value():
    found = numbers_in("From $8.8 billion to £3m, over 5 m.")
    assert [(n.text, n.scale) for n in found] == [("$8.8 billion", 10**9), ("£3m", 10**6), ("5", 1)]
