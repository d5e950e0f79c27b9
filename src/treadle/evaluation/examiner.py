"""Puts a question to one index, times the answer, and finds the cause of a failure."""

from functools import cached_property
from time import perf_counter

from treadle.evaluation.answers import is_right
from treadle.evaluation.evidence import Excerpts
from treadle.evaluation.questions import KnownQuestion
from treadle.evaluation.results import Cause, QuestionResult
from treadle.models.llm import LLM
from treadle.models.messages import ChatMessage
from treadle.models.providers.local.llm import LocalLLM
from treadle.packs.builtin.research import ResearchPack
from treadle.retrieval.answers.evidence import EvidenceRetriever
from treadle.retrieval.citations.cite import cite
from treadle.retrieval.indexes.vector import VectorStoreIndex
from treadle.retrieval.nodes import NodeWithScore, TextNode
from treadle.support.concurrency import in_thread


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
