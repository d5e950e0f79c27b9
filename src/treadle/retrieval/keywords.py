"""Turns chunks and queries into the terms that keyword search compares."""

import re
import unicodedata
from collections import Counter
from itertools import pairwise

# Thai, Lao, Tibetan, Burmese, Khmer, kana, Han and Hangul: no space marks where a word ends.
_UNSPACED = (
    "\u0e01-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U00020000-\U000323af"
)
_UNSPACED_LETTER = re.compile(f"[{_UNSPACED}]")
_WORD = re.compile(f"[{_UNSPACED}]+|[^\\s{_UNSPACED}]+")
# Soft hyphens, joiners, and the vowel points that Hebrew and Arabic writers may leave out.
_OPTIONAL = re.compile("[\u00ad\u200c\u200d\u2060\u0591-\u05bd\u0640\u064b-\u0652]")
_QUOTED = re.compile(r'["“]([^"“”]+)["”]')
_MOST_UNQUOTED = 100  # characters: about a sentence
_MOST_REPEATS = 3  # each costs a search as much as another term
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a about after all also am an and any are as at be been before being between both but by
        can could did do does doing during each for from had has have having he her here him his
        how i if in into is it its many me more most much my no nor not of on or other our s she
        should so some such t than that the their them then there these they this those through to
        too very was we were what when where which while who whom whose why will with would you
        your""",
    )
)


def searchable(text: str) -> str:
    """`text` as it is indexed: folded, with each letter of an unspaced script a term of its own."""
    if text.isascii():
        return text.lower()
    return _UNSPACED_LETTER.sub(r" \g<0> ", _folded(text))


def query_terms(query: str) -> list[str]:
    """What to look for, each as a phrase: words, and pairs of letters in unspaced scripts.

    A term that the query repeats is listed again, since a long query repeats what it is about.
    """
    terms: list[str] = []
    for word in _words(query):
        is_unspaced = len(word) > 1 and _UNSPACED_LETTER.match(word)
        terms += map(" ".join, pairwise(word)) if is_unspaced else [word]
    counts = Counter([term for term in terms if term not in _STOP_WORDS] or terms)
    return [term for term, times in counts.items() for _ in range(min(times, _MOST_REPEATS))]


def query_phrases(query: str) -> list[str]:
    """What an exact match holds: the query's quoted parts, or else all of it, if several terms.

    Amid much other text, quotation marks are only punctuation, as around a title or a coinage.
    """
    parts = _QUOTED.findall(query) if len(_QUOTED.sub("", query)) <= _MOST_UNQUOTED else []
    quoted = [searchable(" ".join(_words(part))) for part in parts]
    whole = searchable(" ".join(_words(query)))
    return list(filter(None, quoted)) or ([whole] if len(whole.split()) > 1 else [])


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", _OPTIONAL.sub("", text)).casefold()


def _words(text: str) -> list[str]:
    kept = (char if unicodedata.category(char)[0] in "LNM" else " " for char in _folded(text))
    return _WORD.findall("".join(kept))
