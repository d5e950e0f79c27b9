"""What a text says, judged by its words alone."""

import re
import unicodedata
from dataclasses import dataclass
from functools import cached_property

_COMMON = set(
    """a about according after all also an and any are as at be because been before being between
    both but by can could did do does during each for from had has have he her his how however if
    in into is it its many may more most much no not of on only or other s she should so some such
    t text than that the their them then there these they this those to up was were what when where
    which while who whom whose why will with would yes you your""".split()  # noqa: SIM905
)
_NUMBERS = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(n) for n, word in enumerate(_NUMBERS.split())}
_WORD = re.compile(r"\d+(?:[.,]\d+)*|[\u3040-\u9fff]|[^\W\d_\u3040-\u9fff]+")
_STEM = 5  # letters of a word that are compared
_REFUSAL = re.compile(
    r"^\W*not (stated|found)\b|\b(text|notes|documents?|passages?) (do(es)?n.t|do(es)? not) "
    r"(\w+ly )?(say|state|mention|contain|provide|specify|give|hold|answer)",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"""[.!?]["'”’)\]*]*(?:\s+(?=[^\sa-z])|$)|[。！？]""")
_CODE_OR_MARK = re.compile(r"(`[^`]*`)|(?<! ) *\[\^?\d+(?: *[,–-] *\d+)*\]")
_ABBREVIATION = re.compile(r"\b(?:[A-Za-z]|Mrs?|Ms|Dr|St|No|Fig|Prof|Gen|Mt|vs|al)$")
_ITEM_NUMBER = re.compile(r"\W*\d+$")


@dataclass(frozen=True)
class Wording:
    """A text as `cite` compares it, for checks of your own on what a model wrote.

    `Wording(answer).specifics - Wording(source).terms` are the names and numbers that it made up.
    """

    text: str

    @cached_property
    def terms(self) -> frozenset[str]:
        """The stems of the words that carry the meaning."""
        words = _WORD.findall(self.text)
        return frozenset(_stem(word) for word in words if word.casefold() not in _COMMON)

    @cached_property
    def specifics(self) -> frozenset[str]:
        """The terms that no paraphrase would change: numbers, and names past a sentence's start."""
        inner = re.sub(r"(^|[.!?:]\s)\W*[^\W\d]+", " ", self.text)
        names = [word for word in _WORD.findall(inner) if word[0].isupper() and len(word) > 1]
        return Wording(" ".join([*names, *re.findall(r"\d+(?:[.,]\d+)*", self.text)])).terms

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
        """Whether it is a model saying that it has no answer."""
        return bool(_REFUSAL.search(self.text))


def _stem(word: str) -> str:
    word = _DIGITS.get(word.casefold(), word.casefold())
    if word[0].isdigit():
        return word.replace(",", "")
    plain = "".join(c for c in unicodedata.normalize("NFKD", word) if not unicodedata.combining(c))
    return re.sub(r"(?<=...)(ing|ed|es|e|s)$", "", plain)[:_STEM]
