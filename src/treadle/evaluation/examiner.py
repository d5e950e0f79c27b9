"""`Examiner` puts a question to one index, times the answer, and finds the cause of a failure."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import PureWindowsPath
from time import perf_counter

from treadle.evaluation.answers import is_number, is_right, is_yes_or_no, states, words
from treadle.evaluation.questions import KnownQuestion
from treadle.evaluation.results import Cause, QuestionResult
from treadle.models.llm import LLM
from treadle.models.messages import ChatMessage
from treadle.models.providers.local.llm import LocalLLM
from treadle.packs.builtin.research import ResearchPack
from treadle.retrieval.answers.evidence import EvidenceRetriever
from treadle.retrieval.citations.cite import cite
from treadle.retrieval.citations.passages import Citation, origin
from treadle.retrieval.indexes.vector import VectorStoreIndex
from treadle.retrieval.nodes import NodeWithScore, TextNode
from treadle.support.concurrency import in_thread

_ENOUGH = 0.7  # of a passage's word pairs: two readers never extract quite the same text
_LOOK_UPS = ("text", "table")


class Excerpts:
    """Chunks, each with its file and page: those that were retrieved, or all of an index."""

    def __init__(self, chunks: Sequence[Citation]) -> None:
        self.chunks = chunks

    @classmethod
    def of(cls, hits: Iterable[NodeWithScore]) -> "Excerpts":
        """The excerpts that these hits are."""
        placed = enumerate(((*origin(hit), hit.text) for hit in hits), 1)
        return cls([Citation(n=n, file=f, page=page, quote=text) for n, (f, page, text) in placed])

    def share_of(self, question: KnownQuestion) -> float | None:
        """How much is here of the question's evidence, or else of its pages, or else its files."""
        if question.evidence:
            found = [self._has_passage(passage) for passage in question.evidence]
        elif question.pages:
            pages = {chunk.page for chunk in self._in_files(question.files)}
            found = [page in pages for page in question.pages]
        else:
            found = [bool(self._in_files([file])) for file in question.files]
        return sum(found) / len(found) if found else None

    def has_answer(self, question: KnownQuestion) -> bool | None:
        """Whether an accepted answer is written here. None if it may have to be worked out."""
        written = [
            gold
            for gold in question.answers
            if not is_yes_or_no(gold) and (question.kind in _LOOK_UPS or not is_number(gold))
        ]
        chunks = self._in_files(question.files)
        found = (states(chunk.quote, gold) for chunk in chunks for gold in written)
        return any(found) if written else None

    def _in_files(self, files: Sequence[str]) -> Sequence[Citation]:
        if not files:
            return self.chunks
        names = {chunk.file for chunk in self.chunks}
        named = {name for name in names if any(_same_file(name, file) for file in files)}
        return [chunk for chunk in self.chunks if chunk.file in named]

    def _has_passage(self, passage: str) -> bool:
        wanted = words(passage)
        pairs = set(pairwise(wanted))
        if not pairs:
            return any(states(chunk.quote, passage) for chunk in self.chunks)
        return len(pairs & self._pairs) >= _ENOUGH * len(pairs)

    @cached_property
    def _pairs(self) -> set[tuple[str, str]]:
        return {pair for chunk in self.chunks for pair in pairwise(words(chunk.quote))}


def _same_file(one: str, other: str) -> bool:
    """Either path may leave out the folders at its start."""
    ends = (reversed(PureWindowsPath(path.casefold()).parts) for path in (one, other))
    return all(mine == theirs for mine, theirs in zip(*ends, strict=False))


class Examiner:
    """Scores the research pack on an index or, with no `llm`, its retrieval alone."""

    def __init__(self, index: VectorStoreIndex, llm: LLM | None) -> None:
        self._index, self._llm = index, llm
        self._retriever = EvidenceRetriever(index)
        self._pack = None if llm is None else ResearchPack(index, llm)
        self._is_warm = False

    async def result(self, question: KnownQuestion) -> QuestionResult:
        """Ask the question, and judge what comes back."""
        if not self._is_warm:
            await self._warm_up()
        result = QuestionResult.model_validate(question, from_attributes=True)
        began = perf_counter()
        if self._pack is None:
            read = Excerpts.of(await self._retriever.aretrieve(question.question))
        else:
            report = await self._pack.arun(question.question)
            read = Excerpts(report.evidence)
            result.status, result.answer = report.status, report.answer
            result.omitted, result.working = report.omitted, report.working
            result.tokens = report.usage
        result.seconds = round(perf_counter() - began, 3)
        result.sources = list(dict.fromkeys(chunk.source for chunk in read.chunks))
        await in_thread(self._judge, question, result, read)
        return result

    async def _warm_up(self) -> None:
        """Load the index and the local models, so that no question's time includes that."""
        await self._retriever.aretrieve("Is it ready?")
        if self._llm is not None:
            source = NodeWithScore(node=TextNode(text="The work has been done."))
            await in_thread(cite, "The work is finished.", [source])
        if isinstance(self._llm, LocalLLM):
            await self._llm.achat([ChatMessage("Hello")], max_tokens=1)
        self._is_warm = True

    def _judge(self, question: KnownQuestion, result: QuestionResult, read: Excerpts) -> None:
        if question.unanswerable:
            if result.status is not None:
                result.right = result.status == "not_found"
                result.cause = None if result.right else "model"
            return
        result.retrieved = read.share_of(question)
        result.answer_retrieved = read.has_answer(question)
        if result.status is not None and question.answers:
            result.right = result.status == "answered" and is_right(result.answer, question.answers)
        if result.right is False or (result.right is None and result.retrieved not in (None, 1)):
            result.cause = self._cause(question, result)

    def _cause(self, question: KnownQuestion, result: QuestionResult) -> Cause:
        if any(is_right(sentence, question.answers) for sentence in result.omitted):
            return "check"
        if result.retrieved not in (None, 1):
            return "retrieval" if self._extracted.share_of(question) == 1 else "reading"
        # A file or a page can be retrieved without the part of it that answers.
        if not question.evidence and result.answer_retrieved is False:
            return "retrieval" if self._extracted.has_answer(question) else "reading"
        return "model"

    @cached_property
    def _extracted(self) -> Excerpts:
        return Excerpts.of(NodeWithScore(node=node) for node in self._index.docstore.docs.values())
