"""`Checker` gives each sentence that a model wrote its sources, or leaves it out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cached_property

from treadle.retrieval.answers import prompts
from treadle.retrieval.answers.arithmetic import Calculation, calculate
from treadle.retrieval.answers.evidence import asking_part
from treadle.retrieval.answers.tasks import Tasks
from treadle.retrieval.citations.cite import CitedAnswer, Claims
from treadle.retrieval.citations.claim_check import is_name, nearest_support, support_for
from treadle.retrieval.citations.passages import Passage
from treadle.retrieval.citations.sources import Sources
from treadle.retrieval.citations.wording import Wording, folded
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError

_ARITHMETIC = re.compile(r"<<([^<>]*\d[^<>]*)>>")
_TYPO = 0.88  # how alike two spellings of one word are


@dataclass(frozen=True)
class Finding(CitedAnswer):
    """A checked answer. Its `text` is empty if nothing was found.

    `working` has the arithmetic or the query behind it. A queried table is cited with no quote.
    """

    working: str | None = None

    @classmethod
    def of(cls, sentence: str, passages: list[Passage], working: str | None = None) -> "Finding":
        """One sentence that rests on all of `passages`."""
        marks = "".join(f"[{n}]" for n, _ in enumerate(passages, 1))
        return cls(f"{Wording(sentence).unmarked} {marks}", passages, [], working)


NOTHING = Finding("", [], [])


class Checker:
    """Checks what a model wrote about `question` against the `passages` that it read."""

    def __init__(self, tasks: Tasks, passages: Sequence[Passage], question: str) -> None:
        self._tasks, self._sources, self._question = tasks, Sources(passages), question

    @cached_property
    def absent(self) -> list[str]:
        """The names and numbers that are asked about and in no passage, allowing for a typo."""
        asked = asking_part(self._question)
        known = Wording(prompts.laid_out(self._sources.passages)).terms
        return [
            term
            for term in self._sources.lacking(asked.capitalize() if asked.isupper() else asked)
            if not term.isalpha()
            or (is_name(term) and not get_close_matches(folded(term), known, 1, _TYPO))
        ]

    def is_off_subject(self, text: str) -> bool:
        """Whether `text` speaks of something that is asked about and in no passage."""
        return not set(self.absent).isdisjoint(self._sources.lacking(f"So {text}"))

    async def checked(self, text: str) -> Finding:
        """The sentences of `text` that are supported, with any `<<arithmetic>>` worked out."""
        worked: dict[str, Calculation] = {}

        def work_out(found: re.Match[str]) -> str:
            try:
                result = calculate(found[1], self._sources.passages, question=self._question)
            except InputError:
                return found[0]
            worked[result.text] = result
            return result.text

        claims = Claims(_ARITHMETIC.sub(work_out, text))
        support: dict[str, list[Passage]] = {}
        for sentence in claims.sentences:
            results = [result for value, result in worked.items() if _has(sentence, value)]
            if _ARITHMETIC.search(sentence) or sentence.strip() == self._question.strip():
                support[sentence] = []
            elif results:
                is_sound = self.adds_nothing(sentence, " ".join(each.text for each in results))
                support[sentence] = [p for each in results for p in each.passages if is_sound]
            else:
                support[sentence] = await self.support(sentence, sentence == claims.text)
        cited = claims.cited(support, drop_unsupported=True)
        working = [result.working for value, result in worked.items() if _has(cited.text, value)]
        text = cited.text if cited.passages else ""
        return Finding(text, cited.passages, cited.unsupported, "\n".join(working) or None)

    async def support(self, sentence: str, is_alone: bool = False) -> list[Passage]:
        """The passages that support a sentence, which must have all its names and numbers.

        The entailment model is asked first. It misses a third of true paraphrases, and reads only
        English, so where it is unsure the answering model decides, shown only those passages.
        """
        sources, question = self._sources, self._question
        if found := await in_thread(support_for, sentence, sources, question, is_alone=is_alone):
            return list(found)
        if not (nearest := await in_thread(nearest_support, sentence, sources, question)):
            return []
        is_supported = await self._tasks.word(prompts.judging(nearest, sentence)) == "yes"
        return list(nearest) if is_supported else []

    def adds_nothing(self, sentence: str, result: str = "") -> bool:
        """Whether its names and numbers are all in the passages, the question or a `result`."""
        stated = (Passage(file="", page=None, topic="", quote=t) for t in (result, self._question))
        return not Sources([*self._sources.passages, *stated]).lacking(sentence)

    def quoted(self, words: str) -> list[Passage]:
        """The passages that a model meant to copy, in their order."""
        return self._sources.carrying(words) if words.strip() else []


def _has(text: str, value: str) -> bool:
    return bool(re.search(rf"(?<![\d.,]){re.escape(value)}(?![.,]?\d)", text))
