"""The numbers in a text, each with the values that its spelling can stand for."""

import re
from dataclasses import dataclass
from decimal import Decimal

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELLED = {word: n for n, word in enumerate(_SMALL.split())}
_SPELLED |= {word: 10 * n for n, word in enumerate(_TENS.split(), 2)}
_POWERS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_SHORT_POWERS = {"k": 3, "m": 6, "mm": 6, "mn": 6, "b": 9, "bn": 9, "tn": 12}
_CURRENCY = "[$£€¥₹]"
_NUMBER = re.compile(
    rf"""
    (?P<open>\((?={_CURRENCY}?\ ?\d))?
    (?P<minus>(?<![\w%)/.-])(?<!\d\ )[-–](?={_CURRENCY}?\.?\d)|−\ ?)?
    (?:(?P<currency>{_CURRENCY})\ ?(?P<inner>[-−(])?)?
    (?:
        (?P<digits>
            \d{{1,3}}(?:[\u00a0\u2009\u202f'’]\d{{3}}(?!\d))+(?:[.,]\d+)?
            | (?<![\d.,])\d{{1,3}}(?:\ \d{{3}}(?!\d))+(?:[.,]\d+)?
            | \d+(?:[.,]\d+)*
            | (?<![\w.)])\.\d+
        )
        | \b(?P<words>
            (?:{_TENS.replace(" ", "|")})[-\ ](?:{"|".join(_SMALL.split()[1:10])})
            | {"|".join(_SPELLED)}
        )\b
    )
    (?(open)(?P<close>\ ?%?\))?|(?(inner)\)?))
    (?:
        (?P<powers>(?:[\s-](?:{"|".join(_POWERS)})\b)+)
        | (?(currency)\ ?(?P<short>{"|".join(_SHORT_POWERS)})\b|\ ?(?P<bn>bn)\b)
    )?
    """,
    re.VERBOSE | re.IGNORECASE,
)
_GROUPED = r"[1-9]\d{{0,2}}(?:(?:{0}\d\d)*{0}\d{{3}})+"  # in threes, or in India's twos and a three
_MOST_DIGITS = 100


@dataclass(frozen=True)
class Number:
    """A number as written: `text`, which starts at `start`.

    `values` are what its digits and sign can mean, the likeliest first: `1,874` is 1874 or 1.874,
    and `(500)` is -500 or 500. `scale` is what a word after it multiplies them by, so that
    `$8.8 billion` has the value 8.8 and the scale 1000000000.
    """

    text: str
    values: tuple[Decimal, ...]
    scale: int = 1
    start: int = 0

    @property
    def end(self) -> int:
        """Where the text after it starts."""
        return self.start + len(self.text)


def numbers_in(text: str) -> list[Number]:
    """The numbers in `text`, in digits of any script or in English words, in order.

    Digits that are no one number, as in `1.2.3` or `4,5,6`, are given a part at a time. Groups
    with plain spaces between them, as in `120 450`, are given both whole and a part at a time.
    """
    numbers = []
    for found in _NUMBER.finditer(text):
        digits = found["digits"] or ""
        if found["words"]:
            words = re.split("[- ]", found["words"].casefold())
            values = [Decimal(sum(_SPELLED.get(word, 0) for word in words))]
        else:
            values = _readings(digits) if len(digits) <= _MOST_DIGITS else []
        if values:
            numbers.append(_number(found, values))
        if not values or " " in digits:
            for part in re.finditer(r"\S+" if values else r"\d+", digits):
                at = found.start("digits") + part.start()
                numbers.append(Number(part[0], tuple(_readings(part[0])), start=at))
    return numbers


def _number(found: re.Match[str], values: list[Decimal]) -> Number:
    negated = [value.copy_negate() for value in values]
    if found["minus"] or found["inner"] in ("-", "−"):
        values = negated
    elif found["close"] or found["inner"]:
        values = [*negated, *values]  # accounts bracket a loss, and prose an aside
    power = sum(
        _POWERS.get(word, 0) for word in re.findall(r"\w+", (found["powers"] or "").lower())
    )
    power += _SHORT_POWERS.get((found["short"] or found["bn"] or "").lower(), 0)
    start = found.start() + bool(found["open"] and not found["close"])
    return Number(found.string[start : found.end()], tuple(values), 10**power, start)


def _readings(digits: str) -> list[Decimal]:
    """The value with a decimal point and with a decimal comma, where the grouping allows each."""
    digits = re.sub(r"[^\d.,]", "", digits)
    values = []
    for group, point in (",", "."), (".", ","):
        whole, _, fraction = digits.partition(point)
        is_whole = group not in whole or re.fullmatch(_GROUPED.format(re.escape(group)), whole)
        if is_whole and (not fraction or fraction.isdecimal()):
            values.append(Decimal(f"{whole.replace(group, '')}.{fraction}"))
    return list(dict.fromkeys(values))
