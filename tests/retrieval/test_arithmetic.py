from decimal import Decimal

import pytest

from treadle import InputError, NodeWithScore, TextNode, calculate


def hit(text, file="report.pdf"):
    return NodeWithScore(node=TextNode(text=text, metadata={"file": file}), score=1)


REPORT = [
    hit("Sales were $169,776 in 2023. Fees were $4,500. The loss was (500)."),
    hit("Margins were 45% and 30%. Rates are 0.1 and 0.2. We have 1,200 staff at 7 sites."),
    hit("Debt is $8.8 billion. Cash is $300 million. Each unit costs 2.675."),
]


@pytest.mark.parametrize(
    ("expression", "text"),
    [
        ("169776 + 4500", "174,276"),
        ("$169,776 − $4,500 = 1", "165,276"),
        ("0.1 + 0.2", "0.3"),
        ("4,500 × 7 ÷ 1,200", "26.25"),
        ("4500 x 7", "31,500"),
        ("4500 / 7 * 7", "4,500"),
        ("4500 / 7", "642.86"),
        ("7 / 169776", "0.0000412"),
        ("-500 + 4500", "4,000"),
        ("abs(-500)", "500"),
        ("round(2.675, 2)", "2.68"),
        ("round(2.675,2)", "2.68"),
        ("round(169776, -3)", "170,000"),
        ("(169776 + 4500) / 2", "87,138"),
        ("AVERAGE(169,776, 4,500)", "87,138"),
        ("sum([4500, 7])", "4,507"),
        ("min(4500,7)", "7"),
        ("max(1,200)", "1,200"),
        ("45% - 30%", "15%"),
        ("45 - 30", "15"),
        ("(45% + 30%) / 2", "37.5%"),
        ("1200 * 45%", "540"),
        ("1200 * 0.45", "540"),
        ("1200 * (1 + 30%)", "1,560"),
        ("(4500 - 1200) / 1200 * 100%", "275%"),
        ("8.8 billion - 300 million", "8,500,000,000"),
        ("8800000000 / 1000", "8,800,000"),
    ],
)
def test_an_expression_is_evaluated_exactly(expression, text):
    assert calculate(expression, REPORT).text == text


def test_the_result_shows_its_working_and_the_passages_to_cite():
    result = calculate("169,776+4,500", REPORT)
    assert result.value == Decimal(174276)
    assert result.working == "169,776 + 4,500 = 174,276"
    assert [p.quote for p in result.passages] == [
        "Sales were $169,776 in 2023.",
        "Fees were $4,500.",
    ]


def test_one_passage_with_both_numbers_is_cited_alone_and_a_constant_cites_none():
    sources = [hit("We sold 17. We bought 23. It has 100 rooms."), hit("It rose from 17 to 23.")]
    [passage] = calculate("(23 - 17) / 17 * 100", sources).passages
    assert passage.quote == "It rose from 17 to 23."
    assert calculate("23 - 17", [passage]).value == 6


def test_the_question_supplies_numbers_too():
    assert calculate("4500 * 36", REPORT, question="And for 36 months?").value == 162000


def test_numbers_are_read_with_the_decimal_mark_of_the_sources():
    sources = [hit("Die Miete ist 1.250 Euro, und die Gebühr 12,50 Euro.")]
    assert calculate("1.250 + 12,50", sources).value == Decimal("1262.5")
    assert calculate("1250 + 12.5", sources).value == Decimal("1262.5")


def test_a_comma_that_may_part_two_numbers_is_not_guessed_at():
    with pytest.raises(InputError, match="Can't tell which numbers 1,200"):
        calculate("max(1,200)", [hit("Sizes are 1, 200 and 1,200.")])
    assert calculate("max(1,200)", [hit("Sizes are 1 and 200.")]).value == 200


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("169,777 + 4,500", "No source has the number 169,777"),
        ("4500 + 3", "No source has the number 3"),
        ("4500 / 365", "No source has the number 365"),
        ("8.8 million + 7", "No source has the number 8.8 million"),
        ("4500 + (500)", "Write -500 or 500"),
        ("4500 + 45%", "mixes percentages"),
        ("4500 / (7 - 7)", "divides by zero"),
        ("sales + fees", "'sales' can't be"),
        ("__import__('os')", "can't be"),
        ("7 ** 7", "not an expression"),
        ("4500, 7", "not one expression"),
        ("7 (4500)", "operator is missing"),
        ("sum()", "not one expression"),
        ("1.2.3 + 7", "not a number"),
        ("", "not an expression"),
        ("(" * 400 + "7" + ")" * 400, "not an expression"),
        ("-" * 900 + "7", "nests at most|not an expression"),
        ("*".join(["169776"] * 20), "over 40 digits"),
        ("7+" * 600 + "7", "at most 1,000 characters"),
    ],
    ids=lambda value: value[:24],
)
def test_a_refusal_says_what_to_change(expression, message):
    with pytest.raises(InputError, match=message):
        calculate(expression, REPORT)
