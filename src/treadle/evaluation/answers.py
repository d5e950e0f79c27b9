"""The rule for a right answer: it states one of the accepted answers, and is short."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

MAX_WORDS = 80
"""A longer answer could be right by listing everything."""

_TOLERANCE = 0.01
_ARTICLES = ("a", "an", "the")
_COUNTING = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {name: str(value) for value, name in enumerate(_COUNTING.split())}
_UNITS = {
    **dict.fromkeys(("%", "percent", "per cent"), 0.01),
    **dict.fromkeys(("thousand", "k"), 1e3),
    **dict.fromkeys(("million", "mn", "m"), 1e6),
    **dict.fromkeys(("billion", "bn", "b"), 1e9),
}
_MARKS = re.compile(r" ?\[\d+(?:, ?\d+)*\]")
_FIGURE = r"[0-9]+(?:,[0-9]{2,3}(?![0-9]))*(?:\.[0-9]+)?"
_AMOUNT = re.compile(rf"(?<![\w.])((?>{_FIGURE}|\.[0-9]+))(?:\s*({'|'.join(_UNITS)})s?)?(?!\w)")
# Chinese and Japanese have no spaces, so each of their characters is a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"({_FIGURE})(?:st|nd|rd|th)?\b|([{_UNSPACED}]|[^\W_{_UNSPACED}]+)(?:['’]s\b)?")


@dataclass(frozen=True)
class _Amount:
    """A number as it is written, and what its unit multiplies it by."""

    figure: str
    unit: float | None

    @property
    def value(self) -> float:
        return float(self.figure.replace(",", ""))

    def is_year(self, first: int, last: int) -> bool:
        return self.unit is None and self.figure.isdigit() and first <= self.value <= last


def without_marks(answer: str) -> str:
    """An answer without its citation marks, such as `[1]`."""
    return _MARKS.sub("", answer)


def words(text: str) -> list[str]:
    """The words and numbers of a text, without case, accents, articles or thousands separators."""
    found = (figure.replace(",", "") or word for figure, word in _WORD.findall(_folded(text)))
    return [word for word in found if word not in _ARTICLES]


def is_right(answer: str, accepted: Iterable[str]) -> bool:
    """Whether `answer` states one of the `accepted` answers. A yes or a no must come first."""
    answer = without_marks(answer)
    if sum(any(map(str.isalnum, word)) for word in answer.split()) > MAX_WORDS:
        return False
    return any(
        words(answer)[:1] == words(gold) if is_yes_or_no(gold) else states(answer, gold)
        for gold in accepted
    )


def is_yes_or_no(gold: str) -> bool:
    """Whether an accepted answer is a bare yes or no."""
    return words(gold) in (["yes"], ["no"])


def is_number(gold: str) -> bool:
    """Whether an accepted answer is one number, perhaps with a currency, a scale or a percent."""
    return _sole_amount(gold) is not None


def states(text: str, gold: str) -> bool:
    """Whether `text` has the number that `gold` is, or else has its words in a row."""
    if amount := _sole_amount(gold):
        return any(_agree(amount, said) for said in _amounts(text))
    wanted, said = words(gold), words(text)
    if not wanted:  # such as the grade "A", or a symbol
        return gold in re.findall(r"\w+|\S", text)
    runs = (said[at : at + len(wanted)] for at in range(len(said)) if said[at] in wanted)
    if any(map(str.isdigit, wanted)) and any(map(str.isalpha, wanted)):  # a date, in any order
        return any(sorted(run) == sorted(wanted) for run in runs)
    return wanted in runs


def _folded(text: str) -> str:
    letters = unicodedata.normalize("NFKD", text).casefold()
    bare = re.sub("[\u0300-\u036f]", "", letters)
    return re.sub(r"\w+", lambda word: _DIGITS.get(word[0], word[0]), bare)


def _amounts(text: str) -> Iterator[_Amount]:
    return (_Amount(figure, _UNITS.get(unit)) for figure, unit in _AMOUNT.findall(_folded(text)))


def _sole_amount(gold: str) -> _Amount | None:
    found = _AMOUNT.fullmatch(_folded(gold).lstrip("+-−($£€¥₹ ").rstrip(")$£€. "))
    return _Amount(found[1], _UNITS.get(found[2])) if found else None


def _agree(gold: _Amount, said: _Amount) -> bool:
    """Signs are not compared, since a fall is as often written in words."""
    if gold.is_year(1500, 2099):
        return said.unit is None and said.value == gold.value
    if said.is_year(1900, 2039):
        return gold.unit is None and said.value == gold.value
    if gold.unit and said.unit:
        factors = [said.unit / gold.unit]
    elif gold.unit:  # the unit was left unsaid, or the number was written out in full
        factors = [1, 1 / gold.unit]
    elif said.unit and said.unit > 1:  # a table may count in thousands or millions
        factors = [said.unit, said.unit / 1e3, said.unit / 1e6]
    else:
        factors = [1, said.unit] if said.unit and gold.value < 1 else [1]
    return any(abs(said.value * by - gold.value) <= _TOLERANCE * gold.value for by in factors)
