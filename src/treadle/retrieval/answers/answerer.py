"""`Answerer` has a model read passages, and gives a checked answer to a question."""

import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Literal

from treadle.models.llm import LLM
from treadle.models.messages import ChatMessage
from treadle.models.providers.local.cross_encoder import DEFAULT, CrossEncoder
from treadle.models.providers.local.llm import LocalLLM
from treadle.models.registry import llm_or_default
from treadle.models.window import Window
from treadle.retrieval.answers import prompts
from treadle.retrieval.answers.arithmetic import calculate
from treadle.retrieval.answers.checker import NOTHING, Checker, Finding
from treadle.retrieval.answers.evidence import asking_part
from treadle.retrieval.answers.tasks import Tasks
from treadle.retrieval.citations.claim_check import support_for
from treadle.retrieval.citations.passages import Passage
from treadle.retrieval.citations.sources import Sources
from treadle.retrieval.citations.wording import NOT_STATED, Wording
from treadle.retrieval.indexes.base import BaseIndex
from treadle.retrieval.search.retrievers import MAX_QUERY
from treadle.retrieval.tables.tables import QueryResult, Table, Tables
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError
from treadle.workflow.effects.calls import recorded

Kind = Literal["fact", "yes_or_no", "calculation", "overview"]
OnDraft = Callable[[str], object] | None
SearchMore = Callable[[str], Awaitable[Sequence[Passage]]] | None

_KINDS: dict[str, Kind] = {"yes": "yes_or_no", "calc": "calculation", "over": "overview"}
_SMALL_EVIDENCE, _EVIDENCE = 700, 6000  # tokens of one search
_AROUND_PASSAGES = 400  # tokens of a prompt's tasks and of replies to earlier ones
_CLOSEST = 3
_MOST_JOINED = 2
"""A sentence that joins more passages may join the wrong parts, so the model reads again."""
_REMEMBERED, _LONGEST_MESSAGE = 6, 600  # the newest messages, and characters of each
_MOST_TABLES = 3
_TRIES = 3


class Answerer:
    """Has a model read passages, works out figures in code, and checks what the model wrote.

    `ResearchEngine` and `ResearchPack` are built on it. With an `index`, its CSV files and sheets
    are queried whole. A `guided` model gets one small task at a time and writes a sentence, which a
    small model does dependably. By default, a `LocalLLM` is guided and no other is.
    """

    def __init__(
        self,
        llm: LLM | str | None = None,
        index: BaseIndex | None = None,
        *,
        guided: bool | None = None,
    ) -> None:
        self.llm = llm_or_default(llm)
        self.guided = isinstance(self.llm, LocalLLM) if guided is None else guided
        self._tasks = Tasks(self.llm, self.guided)
        self._tables = None if index is None else Tables(index)

    @property
    def tokens(self) -> int:
        """How much evidence a search should bring, so that a second one fits beside it."""
        room = self.llm.metadata.context_window - self.llm.metadata.num_output
        return max(1, min(_SMALL_EVIDENCE if self.guided else _EVIDENCE, room // 3))

    async def restated(self, question: str, chat_history: Sequence[ChatMessage]) -> str:
        """A follow-up, such as "and in 2022?", in words that are clear without the conversation."""
        said = [
            f"{message.role.value}: {message.content[:_LONGEST_MESSAGE]}"
            for message in chat_history
            if message.role in ("user", "assistant") and message.content and not message.tool_calls
        ]
        if not said:
            return question
        messages = prompts.restating("\n".join(said[-_REMEMBERED:]), question)
        return (await self._tasks.text(messages, 40 + len(question) // 2))[:MAX_QUERY] or question

    async def kind(self, question: str) -> Kind:
        """What a question calls for: a "fact", "yes_or_no", a "calculation" or an "overview"."""

        async def sorted_as(messages: list[ChatMessage]) -> Kind:
            reply = (await self._tasks.text(messages, 2)).casefold()
            return next((kind for cue, kind in _KINDS.items() if cue in reply[:12]), "fact")

        kind = await sorted_as(prompts.sorting(question))
        if kind == "overview":  # the worst reply to a plain question, so it is confirmed
            return await sorted_as(prompts.sorting(question, is_wary=True))
        return kind

    async def has_answer(self, question: str, passages: Sequence[Passage]) -> bool:
        """Whether to answer from these passages, or from a table that they lead to.

        A small model often misses an answer that takes a step of reasoning. So passages that have
        all of the question's names, and that the reranker rates as an answer, are tried anyway.
        It also misses one in a long text, so it is then shown the closest sentences alone.
        """
        if self._tables and self._tables.among(passages):
            return True
        if not (passages and self.guided) or Checker(self._tasks, passages, question).absent:
            return await self._finds(question, passages)
        blocks = prompts.laid_out(passages).split("\n\n")
        if max(await _relevance(question, blocks)) > 0 or await self._finds(question, passages):
            return True
        return bool((await self._picked(question, passages) or NOTHING).text)

    async def missing(self, question: str, passages: Sequence[Passage]) -> str:
        """A search for what the passages lack."""
        messages = self._reading(passages, question, prompts.MISSING)
        _, query = await self._tasks.fields(messages, 28, "query", whole=False)
        return query.strip()[:MAX_QUERY] or asking_part(question)

    async def answer(
        self,
        question: str,
        passages: Sequence[Passage],
        kind: Kind = "fact",
        *,
        guidance: str = "",
        on_draft: OnDraft = None,
        search: SearchMore = None,
    ) -> Finding:
        """The checked answer, from passages that `has_answer` or the caller found to hold it.

        `guidance` says how to write it. `on_draft` is given pieces of it before they are checked.
        `search` gives more passages for a draft that has names or numbers which these lack.
        """

        async def read(passages: Sequence[Passage], kind: Kind) -> Finding:
            if self.guided and kind == "yes_or_no":
                return await self._verdict(question, passages)
            is_sum = self.guided and kind == "calculation"
            if is_sum and (found := await self._calculated(question, passages)):
                return found
            return await self._written(question, passages, guidance, on_draft, search)

        if not (self._tables and (tables := self._tables.among(passages))):
            return await read(passages, kind) if passages else NOTHING
        prose = [each for each in passages if each.file not in {table.file for table in tables}]
        is_in_prose = prose[:1] == [passages[0]] and await self._finds(question, prose)
        if is_in_prose and (found := await read(prose, kind)).text:
            return found
        if description := await _described_tables(self._tables, tables, question):
            if by_query := await _queried(self._tasks, self._tables, description, question):
                return by_query
            if kind == "calculation":  # a total of the few rows that were found would be wrong
                passages = prose
        return await read(passages, kind) if await self._finds(question, passages) else NOTHING

    async def check(self, text: str, passages: Sequence[Passage], question: str = "") -> Finding:
        """The sentences of `text` that the passages support, each with its citations."""
        return await Checker(self._tasks, passages, question).checked(text)

    async def closest(self, question: str, passages: Sequence[Passage]) -> list[Passage]:
        """The few passages that come nearest to an answer, for a person to judge."""
        scores = await _relevance(question, [f"{each.topic}\n{each.text}" for each in passages])
        ranked = sorted(zip(scores, passages, strict=True), key=lambda pair: -pair[0])
        return [passage for _, passage in ranked[:_CLOSEST]]

    async def _picked(self, question: str, passages: Sequence[Passage]) -> Finding | None:
        """The few words that answer, from the closest passages and those beside the best.

        None if the model finds no such words, and empty if they fail the check.
        """
        closest = await self.closest(question, passages)
        best = passages.index(closest[0])
        few = [each for n, each in enumerate(passages) if each in closest or abs(n - best) <= 1]
        words = _first_claim(await self._tasks.text(prompts.picking(few, question), 30))
        if not words or words.startswith(NOT_STATED):
            return None
        sentence = f"{words[0].upper()}{words[1:].rstrip('.')}."
        support = await in_thread(support_for, sentence, Sources(few), question, is_alone=True)
        return Finding.of(sentence, support) if support else NOTHING

    async def _finds(self, question: str, passages: Sequence[Passage]) -> bool:
        if not passages:
            return False
        absent = Checker(self._tasks, passages, question).absent
        warning = f"The passages don't mention {', '.join(absent)}. " if absent else ""
        messages = self._reading(passages, question, warning + prompts.HAS_ANSWER)
        return not (await self._tasks.word(messages)).startswith(("un", "no"))

    async def _written(
        self,
        question: str,
        passages: Sequence[Passage],
        guidance: str,
        on_draft: OnDraft,
        search: SearchMore,
    ) -> Finding:
        """The model's answer. If a small model's fails, it reads less, and at last only quotes."""
        task = prompts.SENTENCE if self.guided else prompts.REPORT
        messages = self._reading(passages, question, f"{task}\n{guidance}".strip())
        draft = await self._tasks.text(messages, 200 if guidance else 70, on_draft)
        if draft.strip('"* ').startswith(NOT_STATED):
            return NOTHING
        checker = Checker(self._tasks, passages, question)
        draft = _first_claim(draft) if self.guided and not guidance else draft
        found = await checker.checked(draft)
        if self.guided and not guidance and len(found.passages) > _MOST_JOINED:
            second = await self._picked(question, passages) or NOTHING
            if not Wording(Wording(second.text).unmarked).terms <= Wording(draft).terms:
                return second
        if found.text or not self.guided or checker.is_off_subject(draft):
            return found
        is_refusal = await in_thread(lambda: Wording(draft).is_refusal)
        is_from_memory = not (is_refusal or checker.adds_nothing(draft))
        more = await search(draft[:MAX_QUERY]) if search and is_from_memory else []
        if more and (confirmed := await self.check(draft, more, question)).text:
            return confirmed
        if (picked := await self._picked(question, passages)) and picked.text:
            return replace(picked, unsupported=found.unsupported)
        if picked is None or is_refusal or is_from_memory:
            return NOTHING if is_refusal else found
        messages = prompts.followed(messages, draft, prompts.QUOTE)
        _, words = await self._tasks.fields(messages, 70, "quote", whole=False)
        if not (quoted := checker.quoted(words)):
            return found
        return replace(Finding.of(_in_quotes(quoted), quoted), unsupported=found.unsupported)

    async def _verdict(self, question: str, passages: Sequence[Passage]) -> Finding:
        """Yes or no, and the words that decide. Asked for it first, a small model says yes."""
        messages = self._reading(passages, question, prompts.DECIDING)
        reply, words = await self._tasks.fields(messages, 70, "quote", whole=False)
        if not (quoted := Checker(self._tasks, passages, question).quoted(words)):
            return NOTHING
        task = prompts.VERDICT.format(question=asking_part(question))
        said = await self._tasks.text(prompts.followed(messages, reply, task), 2)
        verdict = re.search(r"\w+", said)
        return Finding.of(f"{verdict[0]}. {_in_quotes(quoted)}", quoted) if verdict else NOTHING

    async def _calculated(self, question: str, passages: Sequence[Passage]) -> Finding | None:
        """The result of the model's arithmetic. None if it has none: the figure may be stated."""
        messages = self._reading(passages, question, prompts.ARITHMETIC)
        for _ in range(2):
            reply, expression = await self._tasks.fields(messages, 160, "figures", "expression")
            try:
                result = calculate(expression, passages, question=question)
            except InputError as error:
                messages = prompts.followed(messages, reply, f"{error} Reply again.")
                continue
            if not result.passages or re.fullmatch(r"\S+ = \S+", result.working):
                return None
            task = prompts.WORDED.format(result=result.text)
            sentence = _first_claim(
                await self._tasks.text(prompts.followed(messages, reply, task), 60)
            )
            checker = Checker(self._tasks, passages, question)
            if checker.is_off_subject(sentence):
                return Finding("", [], [sentence])
            figure = result.text.strip("-%")
            is_sound = figure in sentence and checker.adds_nothing(sentence, result.text)
            return Finding.of(
                sentence if is_sound else result.text, result.passages, result.working
            )
        return None

    def _reading(self, passages: Sequence[Passage], question: str, task: str) -> list[ChatMessage]:
        """A task on as many of the passages as the model's window holds."""
        room = self.llm.metadata.context_window - self.llm.metadata.num_output - _AROUND_PASSAGES
        messages = prompts.reading(passages, question, task)
        if sum(len(message.content.encode()) for message in messages) > room:  # a token or more
            window = Window.of(self.llm)
            if (excess := window.cost(messages) - room) > 0:
                sizes = accumulate(window.count(each.text) for each in reversed(passages))
                dropped = 1 + sum(size < excess for size in sizes)
                return prompts.reading(passages[:-dropped] or passages[:1], question, task)
        return messages


async def _relevance(question: str, texts: list[str]) -> list[float]:
    return list(await in_thread(CrossEncoder(DEFAULT).score, question, texts)) if texts else []


def _first_claim(text: str) -> str:
    """The first sentence. After it, a small model mostly repeats itself or writes from memory."""
    sentences = Wording(" ".join(text.split())).sentences
    count = 2 if sentences and len(sentences[0].split()) == 1 else 1  # after a yes or no
    return "".join(sentences[:count]).strip()


def _in_quotes(passages: Sequence[Passage]) -> str:
    return " ".join(f'"{passage.text}"' for passage in passages)


async def _described_tables(tables: Tables, chosen: Sequence[Table], question: str) -> str:
    """The columns of the first few tables. It is empty if none of them is for querying."""

    async def describe() -> str:
        texts = [await in_thread(_described, tables, t, question) for t in chosen[:_MOST_TABLES]]
        return "\n\n".join(filter(None, texts))

    return await recorded("tool", "describe_tables", question, describe)


async def _queried(tasks: Tasks, tables: Tables, description: str, question: str) -> Finding | None:
    """The answer that a query gives. None if the columns don't hold it, or no row matches.

    If no query will run, nothing is found: a total read off a few rows would be wrong.
    """
    messages, problem = prompts.querying(description, question), ""
    for _ in range(_TRIES):
        reply, sql = await tasks.fields(messages, 200, "sql")
        if not sql.strip():
            return NOTHING if problem else None
        try:
            result: QueryResult = await in_thread(tables.query, sql)
        except InputError as error:
            problem = f"{sql}\n{error}"
            messages = prompts.followed(messages, reply, f"{error} Write the query again.")
            continue
        if result.is_empty:
            return None
        text = replace(result, notes=[]).text
        if len(result.rows) == 1:
            sentence = await tasks.text(prompts.wording(question, text), 60)
            text = sentence if _says_only(sentence, result, question) else text
        files = dict.fromkeys(table.file for table in result.tables)
        cited = [Passage(file=file, page=None, topic="", quote="") for file in files]
        return Finding.of(text, cited, "\n".join([result.sql, *result.notes]))
    return Finding("", [], [], problem)


def _described(tables: Tables, table: Table, question: str) -> str:
    """The description. It is empty for a sheet that is not a single table, such as a form."""
    try:
        return tables.describe([table], question)
    except InputError:
        return ""


def _says_only(sentence: str, result: QueryResult, question: str) -> bool:
    """Whether a sentence has the result's names and numbers, and no others but the question's."""
    cells = replace(result, columns=[""] * len(result.columns), notes=[]).text
    values = Wording(f"So {cells.replace(': ', ' ')}").specifics
    known = Wording(f"{question} {result.text}").terms
    return values <= Wording(sentence).terms and Wording(sentence).specifics <= known
