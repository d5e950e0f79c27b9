"""A sentence is checked against passages: its names and numbers in code, then its meaning."""

import math
import re
from collections.abc import Sequence
from itertools import islice

from treadle.models.providers.local.cross_encoder import DEFAULT, CrossEncoder
from treadle.models.providers.local.entailment import Inference, infer, rarity
from treadle.retrieval.citations.numbers import Number
from treadle.retrieval.citations.passages import Passage
from treadle.retrieval.citations.sources import Sources, excerpt_of, keys_of
from treadle.retrieval.citations.specifics import Source, Specifics, respelled
from treadle.retrieval.citations.wording import Wording, folded, words_in

YES_OR_NO = re.compile(r"\W*(yes|no)\**(?:[,.;:!]\**(?:\s+|$)|\s+[-–—]\s+|—|$)", re.IGNORECASE)
_LIKELY, _SURE = 0.5, 0.9
_TRIES = 6  # groups of passages that the model reads for a sentence
_LONGEST = 1500  # characters of a sentence that the model can read beside its sources
_BARE = 5  # words of an answer that says little without its question
_COMMON = 20_000  # the rank within which most words of an English text are
# Without it, the model finds that "According to the text, …" says more than the text does.
_PREAMBLE = "According to the provided text: "
_OUTFLOWS = ("There was a loss.", "Money was spent.")
_HAN = re.compile(r"[\u4e00-\u9fff\W\d]+")


def support_for(
    sentence: str, sources: Sources, question: str = "", *, is_alone: bool = False
) -> list[Passage]:
    """The fewest passages that support `sentence`, or none. `is_alone`: it is the whole answer."""
    sentence = " ".join(re.sub(r"\*\*|`", "", sentence).split())
    if not sources.passages:
        return []
    if question and (verdict := YES_OR_NO.match(sentence)):
        is_yes = verdict[1].lower() == "yes"
        return _for_verdict(is_yes, sentence[verdict.end() :], sources, question)
    is_bare = bool(question) and is_alone and len(words_in(sentence)) <= _BARE
    same = _word_for_word(sentence, sources.passages)
    if same and (not is_bare or len(words_in(sentence)) > 2):  # a sentence, and not a mere name
        return same
    if len(sentence) > _LONGEST:
        return []
    claim = respelled(sentence)
    specifics, asked = Specifics(claim, _opening_name(claim)), _asked(question) if is_bare else ""
    for group in islice(sources.candidates(specifics, asked), _TRIES):
        premise = _premise(specifics, sources, group, asked)
        if not _is_english(claim, premise):
            is_on_topic = not is_bare or group[0] in sources.carrying(asked)
            if is_on_topic and _is_quoted(specifics, group, is_bare):
                return group
        elif is_bare and not _is_about(asked, specifics, sources, group):
            continue
        elif (
            _answers(premise, asked, claim)
            if is_bare
            else _follows(premise, specifics, sources, group)
        ) and _signs_agree(specifics, sources, group, asked):
            return group
    return []


def nearest_support(sentence: str, sources: Sources, question: str = "") -> list[Passage]:
    """Passages that have the names and numbers of `sentence`, and don't plainly deny it."""
    claim = respelled(YES_OR_NO.sub("", sentence, 1) if YES_OR_NO.match(sentence) else sentence)
    specifics = Specifics(claim, _opening_name(claim))
    groups = list(islice(sources.candidates(specifics, question), _TRIES))
    if not groups or len(claim) > _LONGEST:
        return []
    keys = keys_of(claim)
    group = max(groups, key=lambda each: len(keys & keys_of(" ".join(p.text for p in each))))
    premise = _premise(specifics, sources, group)
    is_denied = infer(_PREAMBLE + premise, claim).contradiction > _SURE
    return group if not is_denied and _signs_agree(specifics, sources, group, "") else []


def _follows(premise: str, specifics: Specifics, sources: Sources, group: list[Passage]) -> bool:
    """Whether the claim follows. Several passages must do more than hold its parts between them."""
    claim = specifics.sentence
    if infer(_PREAMBLE + premise, claim).entailment < (_LIKELY if len(group) == 1 else _SURE):
        return False
    if len(group) == 1 or any(each.quote.endswith(":") for each in group):
        return True
    # A passage that says nearly the same, of another name or number, is not outvoted by the rest.
    keys = keys_of(claim)
    return not any(
        infer(_PREAMBLE + _premise(specifics, sources, [each]), claim).contradiction > _LIKELY
        for each in group
        if 3 * len(keys & keys_of(each.text)) >= 2 * len(keys)
    )


def _premise(
    specifics: Specifics, sources: Sources, group: Sequence[Passage], question: str = ""
) -> str:
    """The passages as one text, with the labels that the claim draws on, and its spellings."""
    read = sources.read(group, specifics.sentence)
    labels, texts = read[::2], read[1::2]
    unsaid = keys_of(f"{question} {specifics.sentence}").difference(
        *(keys_of(each.text) for each in texts)
    )
    parts = []
    for label, source in zip(labels, texts, strict=True):
        if drawn := unsaid & keys_of(label.text):
            parts.append(f"{label.text}:")
            unsaid -= drawn
        text = _in_spelling_of(specifics, source)
        parts.append(text if re.search(r"[.!?:]\W*$", text) else f"{text}.")
    return " ".join(parts)


def _in_spelling_of(specifics: Specifics, source: Source) -> str:
    """The source's text with its names and numbers as the claim spells them."""
    text, end = source.text, len(source.text)
    for claimed, stated in sorted(specifics.matches(source), key=lambda pair: -pair[1].start):
        if stated.end <= end:
            is_negative = _loses_sign(specifics, claimed, source, stated)
            text = f"{text[: stated.start]}{'-' * is_negative}{claimed.text}{text[stated.end :]}"
            end = stated.start
    names = {folded(name): name for name in specifics.names}
    return re.sub(r"\w+", lambda word: names.get(folded(word[0]), word[0]), text)


def _loses_sign(specifics: Specifics, claimed: Number, source: Source, stated: Number) -> bool:
    if claimed.values[0] < 0 or stated.values[0] >= 0:
        return False
    if max(stated.values) < 0 or not stated.text[1:-1].isdecimal():
        return True
    # In prose, brackets hold an aside, unless they stand where the claim has its figure.
    ours, theirs = specifics.sentence[: claimed.start], source.text[: stated.start]
    is_prose = source.text.endswith(".") and not theirs.endswith(": ")
    return not is_prose or ours.split()[-1:] == theirs.split()[-1:]


def _signs_agree(
    specifics: Specifics, sources: Sources, group: Sequence[Passage], question: str
) -> bool:
    """Whether a claim that drops a minus sign says it in words, as "fell by 27" does."""
    signed: set[Number] = set()
    dropped: set[Number] = set()
    for source in sources.read(group, specifics.sentence):
        for claimed, stated in specifics.matches(source):
            (dropped if _loses_sign(specifics, claimed, source, stated) else signed).add(claimed)
    claim = f"{question} {specifics.sentence}".strip()
    return dropped <= signed or any(infer(claim, each).entailment > _SURE for each in _OUTFLOWS)


def _asked(question: str) -> str:
    """The sentence that asks, without the story before it."""
    sentences = [each.strip() for each in Wording(respelled(question)).sentences] or [""]
    return next((each for each in reversed(sentences) if "?" in each), sentences[-1])[-_LONGEST:]


def _is_about(question: str, specifics: Specifics, sources: Sources, group: list[Passage]) -> bool:
    """Whether the passage with a bare answer is one that answers the question.

    The entailment model is unsure of questions, and the reranker was trained on them.
    """
    keys = keys_of(specifics.sentence)
    holder = max(group, key=lambda each: len(keys & keys_of(each.text)))
    read = [each for each in group if each is holder or each.quote.endswith(":")]
    score = _relevance(question, _premise(specifics, sources, read, question))
    return score > 0 or all(
        score >= _relevance(question, _premise(specifics, sources, [rival], question))
        for rival in sources.carrying(question)
        if rival not in read
    )


def _relevance(question: str, text: str) -> float:
    return CrossEncoder(DEFAULT).score(question, [text])[0]


def _answers(premise: str, question: str, answer: str) -> bool:
    """Whether the premise gives a bare answer to this question, and not to some other."""
    answer, question = answer.rstrip("."), question.rstrip("? ")
    alone = infer(_PREAMBLE + premise, f"{answer}.")
    if alone.contradiction > _LIKELY or not (alone.entailment > _LIKELY or _holds(premise, answer)):
        return False
    together = infer(premise, f"{question}? {answer}.")
    if max(together.entailment, together.contradiction) > _LIKELY:
        return together.entailment > _LIKELY
    stated = infer(premise, f"{answer} is {question[:1].lower()}{question[1:]}.")
    return stated.entailment > _LIKELY


def _for_verdict(is_yes: bool, reason: str, sources: Sources, question: str) -> list[Passage]:
    """The support for a yes or no: its reason's, unless that points the other way."""
    # Without its first word, a question of this kind is near enough a statement.
    statement = _asked(question).partition(" ")[2].rstrip("? ") + "."
    specifics = Specifics(statement)
    if any(map(str.isalnum, reason)):
        group = support_for(reason[0].upper() + reason[1:], sources)
        found = infer(reason, statement) if group else Inference(0, 0)
        return [] if (found.contradiction if is_yes else found.entailment) > _SURE else group
    for group in islice(sources.candidates(specifics), 2):
        premise = _premise(specifics, sources, group)
        found = infer(premise, statement)
        if _is_english(statement, premise) and max(found.entailment, found.contradiction) > _LIKELY:
            # The model also calls a premise that is about something else a contradiction.
            denied = infer(premise, f"It is not true that {statement}").entailment > _SURE
            is_no = denied and _relevance(question, premise) > 0
            is_right = (
                found.entailment > _LIKELY if is_yes else is_no and found.entailment < _LIKELY
            )
            return group if is_right else []
    return []


def is_name(word: str) -> bool:
    """Whether a word with a capital has it as a name: English mostly writes it so."""
    return not word.istitle() or rarity(word.lower()) >= 2 * rarity(word)


def _opening_name(claim: str) -> str:
    """The first word, if it is a name."""
    first = re.match(r"\W*([^\W\d_]{2,})(?![\w,-])", claim)
    return first[1] if first and first[1].istitle() and is_name(first[1]) else ""


def _is_english(claim: str, premise: str) -> bool:
    """Whether the model can read both. In other languages it misses what a word changes."""
    stated, claimed = (
        [word for word in words_in(text) if not word[0].isdigit() and not word[0].isupper()]
        for text in (premise, claim)
    )
    shared = set(stated)
    return _are_known(stated) and _are_known([word for word in claimed if word not in shared])


def _are_known(words: list[str]) -> bool:
    """Whether most are common English, or else nearly all are in the model's vocabulary."""
    ranks = [rarity(word) if word.isascii() else math.inf for word in words]
    common, known = (sum(rank < limit for rank in ranks) for limit in (_COMMON, math.inf))
    return 3 * common >= 2 * len(words) or 4 * known >= 3 * len(words)


def _word_for_word(sentence: str, passages: Sequence[Passage]) -> list[Passage]:
    """A passage that is the sentence and no more. One under a lead-in may be denied by that."""
    wanted = _bare(sentence)
    for before, passage in zip([None, *passages], passages, strict=False):
        if _bare(passage.quote) == wanted and not (before and before.quote.endswith(":")):
            return [passage]
    return []


def _bare(text: str) -> str:
    return " ".join(text.replace("**", "").replace("`", "").casefold().split()).rstrip(".!。！")


def _holds(text: str, part: str) -> bool:
    whole, wanted = (" ".join(map(folded, words_in(each))) for each in (text, part))
    return f" {wanted} " in f" {whole} "


def _is_quoted(specifics: Specifics, group: Sequence[Passage], is_bare: bool) -> bool:
    """Whether a passage in another language has the claim as a clause, or as a name or figure."""
    claim, text = specifics.sentence, " ".join(excerpt_of(each, "") for each in group)
    if _bare(claim) == _bare(text):
        return True
    words = words_in(claim)
    if is_bare and len(words) <= len(specifics.names) + 2 * len(specifics.numbers):
        is_held = _holds(text, claim)
    elif _HAN.fullmatch(claim):  # the model does know how Chinese denies a thing
        rest = iter(words_in(text))
        is_held = all(word in rest for word in words)
    else:
        is_held = _bare(claim) in map(_bare, re.split(r"[,;:] |[，；：、]", text))
    return is_held and infer(text, claim).entailment > _LIKELY
