"""`Wording` splits a text into its sentences, words and names."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

from treadle.retrieval.citations.numbers import numbers_in

NOT_STATED = "Not stated"  # what a model is told to reply when it has no answer
_REFUSALS = ("The text does not mention it.", "I do not know the answer.")
_UNSPACED = r"\u0e00-\u0eff\u3040-\u9fff"  # Thai, Lao, Japanese and Chinese: a term a letter
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0970-\u0dff])"  # with India's vowel signs
_WORD = re.compile(rf"[{_UNSPACED}]|{_LETTER}+(?:(?<=\d)[.,]\d{_LETTER}*)*")
# A name with a number in it, such as GPT-4o or A320, or a version, such as 1.2.3.
_CODE = re.compile(
    r"\b(?:[A-Z][A-Za-z]*[-‑]?|[a-z]+)\d[A-Za-z\d]*(?:\.\d+)*|\b\d+(?:\.\d\d?){2,}\b"
)
_POSSESSIVE = re.compile(r"(?<=\w)['’][sS]\b")
_DOTTED = re.compile(r"\b(?:[A-Z]\.){2,}")
_OPENING = re.compile(r"""(?:^|[!?]|[.:]\s)[\W_]*$""")
_ACCENT = re.compile(r"[\u0300-\u036f]")
_SENTENCE_END = re.compile(r"""[.!?]["'”’)\]*]*(?:\s+(?=[^\sa-z])|$)|[。！？]""")
_CODE_OR_MARK = re.compile(r"(`[^`]*`)|(?<! ) *\[\^?\d+(?: *[,–-] *\d+)*\]")
_ABBREVIATION = re.compile(r"\b(?:[A-Za-z]|Mrs?|Ms|Dr|St|No|Fig|Prof|Gen|Mt|vs|al)$")
_ITEM_NUMBER = re.compile(r"\W*\d+$")


@dataclass(frozen=True)
class Wording:
    """A text's sentences and terms, for checks of your own on what a model wrote.

    `Wording(answer).specifics - Wording(source).terms` are the names and numbers that it made up.
    """

    text: str

    @cached_property
    def terms(self) -> frozenset[str]:
        """Its words, whole, without case or accents, and its numbers, each in one spelling."""
        words = [word for word in words_in(self.text) if not word[0].isdigit()]
        return frozenset(map(folded, words + codes_in(self.text))) | _values(self.text)

    @cached_property
    def specifics(self) -> frozenset[str]:
        """The terms that no paraphrase would change: numbers, and names past a sentence's start."""
        names = names_in(self.text) + codes_in(self.text)
        return frozenset(map(folded, names)) | _values(without_codes(self.text))

    @property
    def sentences(self) -> list[str]:
        """Its sentences, each with the space after it, so that they add up to the text."""
        text, start, pieces = self.text, 0, []
        for end in _SENTENCE_END.finditer(text):
            at = end.start()
            if text[at] != "." or not (
                _ABBREVIATION.search(text, max(start, at - 5), at)
                or _ITEM_NUMBER.match(text, start, at)
            ):
                pieces.append(text[start : end.end()])
                start = end.end()
        return [*pieces, text[start:]] if text[start:] else pieces

    @property
    def unmarked(self) -> str:
        """The text without citation marks such as `[1]`, except inside backticks."""
        return _CODE_OR_MARK.sub(lambda found: found[1] or "", self.text)

    @property
    def is_refusal(self) -> bool:
        """Whether it is a model saying that it has no answer, as the entailment model judges."""
        from treadle.models.providers.local.entailment import infer

        if words_in(self.text.lower())[:2] == NOT_STATED.lower().split():
            return True
        return any(infer(self.text, each).entailment > 0.75 for each in _REFUSALS)


def words_in(text: str) -> list[str]:
    """The words and numbers of a text, in order, without possessives or the dots of `U.S.`."""
    return _WORD.findall(_plain(text))


def names_in(text: str) -> list[str]:
    """The words that have a capital for another reason than that they open a sentence."""
    text = without_codes(_plain(text))
    return [
        word
        for found in _WORD.finditer(text)
        if (word := found[0]) != "I" and not word[0].isdigit() and word != word.lower()
        if word[1:] != word[1:].lower()
        or not _OPENING.search(text, max(0, found.start() - 8), found.start())
    ]


def codes_in(text: str) -> list[str]:
    """The names that hold a number, such as `GPT-4o`."""
    return _CODE.findall(text)


def without_codes(text: str) -> str:
    """The text with a placeholder of the same length for each of `codes_in`."""
    return _CODE.sub(lambda found: "x" * len(found[0]), text)


def folded(word: str) -> str:
    """A word without case, accents or hyphens."""
    if not word.isascii():
        word = _ACCENT.sub("", unicodedata.normalize("NFKD", word)).replace("‐", "")
    return word.casefold().replace("-", "")


def _plain(text: str) -> str:
    text = _POSSESSIVE.sub("", unicodedata.normalize("NFC", text))
    return _DOTTED.sub(lambda found: found[0].replace(".", "") + " ", text)


def _values(text: str) -> frozenset[str]:
    return frozenset(f"{(n.values[0] * n.scale).normalize():f}" for n in numbers_in(text))
