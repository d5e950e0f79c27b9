"""`Sources` holds the passages behind an answer, and picks those that bear on a claim."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from treadle.retrieval.citations.numbers import numbers_in
from treadle.retrieval.citations.passages import Passage
from treadle.retrieval.citations.specifics import Source, Specifics, respelled, scales_in
from treadle.retrieval.citations.wording import folded, words_in

_KEY = 5  # letters by which words are looked up, so that "opens" finds "opened"
_POOL, _LEADS, _LARGEST_GROUP = 30, 3, 4
_RIVAL = 0.6  # of the best passage's score, which another needs to be tried
_LONGEST = 150  # words of a passage that are read
_FIGURE = re.compile(r"[^:]*: \W*\d[\W\d]*")  # a table's cell that holds only a number


class Sources:
    """Passages, in the order of their hits. Nothing here asks a model."""

    def __init__(self, passages: Iterable[Passage]) -> None:
        self.passages = list(dict.fromkeys(passages))
        self._places = {passage: at for at, passage in enumerate(self.passages)}

    def lacking(self, sentence: str) -> list[str]:
        """The names and numbers of `sentence` that no passage has, nor its file's name or topic."""
        sentence = respelled(sentence)
        return Specifics(sentence).lacking(*self.read(self.passages, ""))

    def carrying(self, sentence: str) -> list[Passage]:
        """The few passages that have most of what `sentence` says. They may not support it."""
        specifics = Specifics(respelled(sentence))
        ranked = self._ranked(specifics.sentence, "")
        return self._in_order(self._covered(ranked[:1], ranked, specifics, "")[-1])

    def candidates(self, specifics: Specifics, question: str = "") -> Iterator[list[Passage]]:
        """Groups that have all the names and numbers of a claim, the smallest first."""
        ranked = self._ranked(specifics.sentence, question)
        whole = (passage for passage in ranked if not self._lacking(specifics, [passage]))
        scores = self._scores(specifics.sentence, question)
        leads = [*dict.fromkeys([*ranked[:1], *whole, *ranked[1:2]])]
        leads = [lead for lead in leads if scores[lead] >= _RIVAL * scores[ranked[0]]][:_LEADS]
        groups, said = [[lead] for lead in leads], f"{question} {specifics.sentence}"
        for lead in leads[:2]:
            introduced = [lead, *self._introduction(lead)]
            groups += self._covered([lead], ranked, specifics, question)
            groups += self._covered(introduced, ranked, specifics, question)
        for group in sorted(dict.fromkeys(tuple(self._in_order(g)) for g in groups), key=len):
            if not self._lacking(specifics, group) and not self._is_misread(group, said, ranked):
                yield list(group)

    def read(self, passages: Iterable[Passage], claim: str) -> list[Source]:
        """Each passage's labels and text, as far as they bear on `claim`."""
        return [
            Source(text, self._scales[passage.file, passage.page] | scales_in(passage.topic))
            for passage in passages
            for text in (label_of(passage), excerpt_of(passage, claim))
        ]

    def _lacking(self, specifics: Specifics, group: Sequence[Passage]) -> list[str]:
        return specifics.lacking(*self.read(group, specifics.sentence))

    def _is_misread(self, group: Sequence[Passage], said: str, ranked: list[Passage]) -> bool:
        """Whether a figure comes from one row, where the claim or question names another.

        The model can't tell: it takes net income for revenue.
        """
        keys = keys_of(said)
        giving = [p for p in group if any(value <= keys for value in _figures(p).values())]
        for row in giving:
            own = _row_name(row)
            for other in ranked:
                is_rival = other not in giving and (other.file, other.page) == (row.file, row.page)
                if is_rival and own & keys < _row_name(other) <= keys:
                    return True
        return bool(giving) and any(_figures(each) for each in group if each not in giving)

    def _covered(
        self, group: list[Passage], ranked: list[Passage], specifics: Specifics, question: str
    ) -> list[list[Passage]]:
        """`group`, and what it grows into as the passage that adds most is added each time."""
        groups = [group]
        wanted = self._weights(specifics.sentence, question)
        while group and len(group) < _LARGEST_GROUP:
            had = frozenset().union(*(self._keys[passage] for passage in group))
            vital = keys_of(" ".join(self._lacking(specifics, group))) - had
            gains = {
                passage: (len(new & vital), sum(wanted[key] for key in sorted(new)))
                for passage in ranked
                if (new := self._keys[passage].intersection(wanted) - had)
            }
            if not gains:
                break
            best = max(gains, key=gains.__getitem__)
            if not gains[best][0] and gains[best][1] < sum(wanted.values()) / 10:
                break
            groups.append(group := [*group, best])
        return groups

    def _introduction(self, passage: Passage) -> list[Passage]:
        """The lead-in of a list's item, or else the passage before, where a pronoun may point."""
        at = self._places[passage]
        before = [p for p in self.passages[max(0, at - _POOL) : at] if p.file == passage.file]
        if not passage.quote.endswith(".") or not passage.quote[0].isalnum():
            for each in reversed(before):
                if each.quote.endswith(":"):
                    return [each]
        return [] if _is_row(passage) else before[-1:]

    def _ranked(self, claim: str, question: str) -> list[Passage]:
        scores = self._scores(claim, question)
        return sorted(scores, key=lambda p: (-scores[p], len(p.quote), self._places[p]))[:_POOL]

    def _scores(self, claim: str, question: str) -> dict[Passage, float]:
        scores: dict[Passage, float] = defaultdict(float)
        for key, weight in self._weights(claim, question).items():
            for passage, share in self._holders[key]:
                scores[passage] += weight * share
        return scores

    def _weights(self, claim: str, question: str) -> dict[str, float]:
        """The keys that a passage has. Rare ones count for more, and the question's for half."""
        shares = dict.fromkeys(keys_of(respelled(question)), 0.5) | dict.fromkeys(keys_of(claim), 1)
        return {
            key: shares[key] * math.log(1 + len(self.passages) / len(self._holders[key]))
            for key in sorted(shares)
            if key in self._holders
        }

    def _in_order(self, passages: Iterable[Passage]) -> list[Passage]:
        return sorted(passages, key=self._places.__getitem__)

    @cached_property
    def _keys(self) -> dict[Passage, frozenset[str]]:
        return {passage: keys_of(respelled(passage.text)) for passage in self.passages}

    @cached_property
    def _holders(self) -> dict[str, list[tuple[Passage, float]]]:
        """The passages that have each key. One that has it only in a label counts for half."""
        holders = defaultdict(list)
        labels: dict[tuple[str, str], frozenset[str]] = {}
        for passage, keys in self._keys.items():
            if (place := (passage.file, passage.topic)) not in labels:
                labels[place] = keys_of(label_of(passage))
            for key in keys | labels[place]:
                holders[key].append((passage, 1 if key in keys else 0.5))
        return dict(holders)

    @cached_property
    def _scales(self) -> dict[tuple[str, int | None], frozenset[int]]:
        pages = defaultdict(list)
        for passage in self.passages:
            pages[passage.file, passage.page].append(passage.text)
        return {page: scales_in("\n".join(texts)) for page, texts in pages.items()}


def keys_of(text: str) -> frozenset[str]:
    """What passages are looked up by: the starts of words, and the digits of numbers."""
    words = (folded(word)[:_KEY].removesuffix("s") for word in words_in(text) if word[0].isalpha())
    digits = (
        f"{abs(number.values[0]):f}".replace(".", "").strip("0") for number in numbers_in(text)
    )
    return frozenset([*words, *digits])


def label_of(passage: Passage) -> str:
    """The words of a passage's file's name, and its topic."""
    name = re.sub(r"[-_/\\]+", " ", re.sub(r"\.\w{1,5}$", "", passage.file))
    is_id = re.fullmatch(r"[\da-f ]{32,}", name)
    return respelled(", ".join(filter(None, ("" if is_id else name, passage.topic))))


def excerpt_of(passage: Passage, claim: str) -> str:
    """A passage's text, less a row's figures that `claim` doesn't give, and cut to what is near it.

    Without the other figures, a number can't borrow the label of a neighbouring column.
    """
    text = respelled(passage.text)
    if not claim:
        return text
    wanted, figures = keys_of(claim), _figures(passage)
    others = {cell for cell, value in figures.items() if not value <= wanted}
    if len(others) < len(figures):
        first, *cells = text.split("; ")
        text = "; ".join([first, *(cell for cell in cells if cell not in others)])
    words = text.split()
    if len(words) <= _LONGEST:
        return text
    parts = [" ".join(words[at : at + _LONGEST]) for at in range(0, len(words), _LONGEST // 2)]
    return max(parts, key=lambda part: len(wanted & keys_of(part)))


def _figures(passage: Passage) -> dict[str, frozenset[str]]:
    """The cells of a row that hold only a number, each with that number's keys."""
    cells = respelled(passage.text).split("; ") if _is_row(passage) else []
    return {cell: keys_of(cell.partition(": ")[2]) for cell in cells if _FIGURE.fullmatch(cell)}


def _is_row(passage: Passage) -> bool:
    return bool(passage.columns) or ("; " in passage.quote and ": " in passage.quote)


def _row_name(passage: Passage) -> frozenset[str]:
    """The keys of what a row of figures is about, which is its first cell."""
    first = passage.text.partition("; ")[0].rpartition(": ")[2]
    return keys_of(respelled(first) if _figures(passage) else "")
