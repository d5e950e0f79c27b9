"""A sentence's specifics are its names and numbers, which a source must have in some spelling."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise

from treadle.retrieval.citations.numbers import Number, numbers_in
from treadle.retrieval.citations.wording import codes_in, folded, names_in, without_codes, words_in

_YEAR = "January February March April May June July August September October November December"
_MONTHS = _YEAR.split()
_SHORT_MONTH = re.compile(rf"\b({'|'.join(m[:3] for m in _MONTHS)}|Sept)\b\.?(?= \d)")
_ISO_DATE = re.compile(r"\b(\d{4})-(0[1-9]|1[0-2])-([0-3]\d)\b")
_FISCAL = re.compile(r"\bFY ?['’]?(\d\d)?(\d\d)\b")
_QUARTER = re.compile(r"\bQ([1-4])\b")
_QUARTERS = ("first", "second", "third", "fourth")
_SCALES = {
    10**3: re.compile(r"thousands\b|(?<!\d )\bthousand\b|(?<![\d,.])['’$£€]000|\b000s", re.I),
    10**6: re.compile(r"millions\b|(?<!\d )\bmillion\b|[$£€] ?m[mn]?\b", re.I),
    10**9: re.compile(r"billions\b|(?<!\d )\bbillion\b|[$£€] ?bn?\b", re.I),
}
_UNIT = re.compile(r" ?(mc|[kmcnµμKMGT]?)(g|[lL]|m|Wh?|B|V|A|Hz|J|Pa)\b")
_CURRENCY = re.compile("[$£€¥₹]")
_SHORTEST_ACRONYM, _LONGEST_ACRONYM = 2, 6


def respelled(text: str) -> str:
    """The text with its dates, fiscal years and quarters written out."""
    text = _SHORT_MONTH.sub(lambda f: next(m for m in _MONTHS if m.startswith(f[1])), text)
    text = _ISO_DATE.sub(lambda f: f"{_MONTHS[int(f[2]) - 1]} {int(f[3])}, {f[1]}", text)
    text = _FISCAL.sub(lambda f: f"fiscal {f[1] or 20}{f[2]}", text)
    return _QUARTER.sub(lambda f: f"the {_QUARTERS[int(f[1]) - 1]} quarter", text)


def scales_in(text: str) -> frozenset[int]:
    """The scales that a text gives its figures, as by "in millions"."""
    return frozenset(scale for scale, spelling in _SCALES.items() if spelling.search(text))


@dataclass(frozen=True)
class Source:
    """A text that names and numbers are looked for in. `scales` are those stated around it."""

    text: str
    scales: frozenset[int] = frozenset()

    @cached_property
    def numbers(self) -> list[Number]:
        """Its numbers."""
        return numbers_in(self.text)

    @cached_property
    def names(self) -> frozenset[str]:
        """Each word, each two run together (as `GPT 4` may be), and the initials of long names."""
        words = words_in(self.text)
        parts = [part for word in words for part in re.findall(r"\D{2,}", word)]
        joined = [first + second for first, second in pairwise(words)]
        return frozenset(map(folded, [*words, *parts, *joined, *_acronyms(words)]))


class Specifics:
    """The names and numbers of a `respelled` sentence. `opening` is its first word, if a name."""

    def __init__(self, sentence: str, opening: str = "") -> None:
        self.sentence = sentence
        self.names = [*filter(None, [opening]), *names_in(sentence), *codes_in(sentence)]
        # "One" is as often a pronoun.
        self.numbers = [n for n in numbers_in(without_codes(sentence)) if n.text.lower() != "one"]

    def lacking(self, *sources: Source) -> list[str]:
        """Those that no source has. A number without a sign matches a negative one."""
        known = frozenset().union(*(source.names for source in sources))
        abbreviated = {
            word
            for run in _capitalised(words_in(self.sentence))
            for start in range(len(run) - 1)
            if any(_initials(run[start:]) in words_in(source.text) for source in sources)
            for word in run[start:]
        }
        names = [
            name
            for name in self.names
            if name not in abbreviated
            and known.isdisjoint({(word := folded(name)), word + "s", word.removesuffix("s")})
        ]
        found = [claimed for source in sources for claimed, _ in self.matches(source)]
        numbers = [
            number.text
            for number in self.numbers
            if not any(each.start <= number.start < each.end for each in found)
            and not re.search(r"\d \d", number.text)  # its parts are listed
        ]
        return list(dict.fromkeys(names + numbers))

    def matches(self, source: Source) -> Iterator[tuple[Number, Number]]:
        """Each number of the sentence, with each of the source's that it may be."""
        for claimed in self.numbers:
            for at, stated in enumerate(source.numbers):
                # In "5 to 10 million", the scale is that of both.
                near = [n.scale for n in source.numbers[at : at + 2] if n.start - stated.end < 6]
                scales = {stated.scale} if stated.scale > 1 else {*near, *source.scales}
                if self._is_same(claimed, stated, scales, source.text):
                    yield claimed, stated

    def _is_same(self, claimed: Number, stated: Number, scales: set[int], text: str) -> bool:
        value, other = claimed.values[0], stated.values[0]
        if max(claimed.values) < 0 < other:
            return False
        after = [n.scale for n in self.numbers if 0 <= n.start - claimed.end < 6]
        own = {claimed.scale} if claimed.scale > 1 else {1, *after}
        if {abs(value) * scale for scale in own}.isdisjoint(abs(other) * scale for scale in scales):
            return False
        signs = {sign for n in (claimed, stated) for sign in _CURRENCY.findall(n.text)}
        ours, theirs = _UNIT.match(self.sentence, claimed.end), _UNIT.match(text, stated.end)
        units = {folded(unit[0].strip()) for unit in (ours, theirs) if unit}
        return len(signs) < 2 and len(units) < 2


def _capitalised(words: list[str]) -> list[list[str]]:
    runs = groupby(words, key=lambda word: word[0].isupper())
    return [list(run) for is_capital, run in runs if is_capital]


def _initials(words: list[str]) -> str:
    return "".join(word[0] for word in words)


def _acronyms(words: list[str]) -> Iterator[str]:
    long = [word for word in words if len(word) > 3 or word[0].isupper()]  # without "of" and "and"
    for run in _capitalised(long):
        for start in range(len(run)):
            for end in range(
                start + _SHORTEST_ACRONYM, min(start + _LONGEST_ACRONYM, len(run)) + 1
            ):
                yield _initials(run[start:end])
