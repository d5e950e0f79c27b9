"""LlamaIndex's evaluators, for scoring a retriever or an engine of your own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from math import log2
from typing import Any, Literal, Protocol, Self

from pydantic import BaseModel

from treadle.evaluation.answers import is_right
from treadle.models.llm import LLM
from treadle.models.prompts.templates import PromptTemplate
from treadle.models.registry import llm_or_none
from treadle.retrieval.citations.cite import cite
from treadle.retrieval.engines.query import Search
from treadle.retrieval.engines.responses import Answer
from treadle.retrieval.nodes import NodeWithScore, TextNode
from treadle.retrieval.search.postprocessors import BaseNodePostprocessor
from treadle.retrieval.search.retrievers import BaseRetriever
from treadle.settings import Settings
from treadle.support.concurrency import asyncio_run, in_thread
from treadle.support.errors import InputError
from treadle.support.jobs import run_jobs

_SHORT_REFERENCE = 8  # words; a right answer seldom repeats a longer one word for word
# From the relevant hits' ranks, how many chunks were retrieved, and how many were expected.
_METRICS: dict[str, Callable[[Sequence[int], int, int], float]] = {
    "hit_rate": lambda ranks, got, wanted: float(bool(ranks)),
    "mrr": lambda ranks, got, wanted: 1 / ranks[0] if ranks else 0.0,
    "precision": lambda ranks, got, wanted: len(ranks) / got if got else 0.0,
    "recall": lambda ranks, got, wanted: len(ranks) / wanted,
    "ap": lambda ranks, got, wanted: sum(n / rank for n, rank in enumerate(ranks, 1)) / wanted,
    "ndcg": lambda ranks, got, wanted: _gain(ranks) / _gain(range(1, wanted + 1)),
}
_GRADING = PromptTemplate(
    "Grade the answer to this question from 1 to 5. Give 5 if it is right and complete, 4 if it is "
    "right, 2 or 3 if it is on the subject but has mistakes, and 1 if it is wrong or no answer. "
    "Go by the reference, if there is one. Give your reason in one sentence, then the score.\n\n"
    "Question: {query}\nReference: {reference}\nAnswer: {response}"
)


class EvaluationResult(BaseModel):
    """An evaluator's verdict on a `response`: whether it is `passing`, its `score`, and why."""

    query: str | None = None
    contexts: Sequence[str] | None = None
    response: str | None = None
    passing: bool | None = None
    feedback: str | None = None
    score: float | None = None
    invalid_result: bool = False
    invalid_reason: str | None = None


class RetrievalEvalResult(BaseModel):
    """What was retrieved for a query, and each metric's value."""

    query: str
    expected_ids: list[str]
    expected_texts: list[str] | None
    retrieved_ids: list[str]
    retrieved_texts: list[str]
    metric_vals_dict: dict[str, float]

    def __str__(self) -> str:
        return f"Query: {self.query}\nMetrics: {self.metric_vals_dict}\n"


class _Dataset(Protocol):
    @property
    def queries(self) -> Mapping[str, str]: ...
    @property
    def relevant_docs(self) -> Mapping[str, list[str]]: ...


class _Grade(BaseModel):
    reason: str
    score: Literal[1, 2, 3, 4, 5]


class RetrieverEvaluator:
    """Measures how high a retriever ranks the chunks that are known to bear on a query.

    `metrics` are any of "hit_rate", "mrr", "precision", "recall", "ap" and "ndcg". Hits pass
    through the `node_postprocessors` first.
    """

    def __init__(
        self,
        metrics: Sequence[str],
        retriever: BaseRetriever,
        node_postprocessors: Iterable[BaseNodePostprocessor] | None = None,
    ) -> None:
        if not all(isinstance(name, str) and name in _METRICS for name in metrics):
            raise InputError(f"Give a list of metrics from {list(_METRICS)}, not {metrics!r:.100}.")
        self.metrics, self.retriever = list(metrics), retriever
        self._search = Search(retriever, node_postprocessors)

    @classmethod
    def from_metric_names(
        cls,
        metric_names: Sequence[str],
        *,
        retriever: BaseRetriever,
        node_postprocessors: Iterable[BaseNodePostprocessor] | None = None,
    ) -> Self:
        """The same as calling the class."""
        return cls(metric_names, retriever, node_postprocessors)

    async def aevaluate(
        self, query: str, expected_ids: list[str], expected_texts: list[str] | None = None
    ) -> RetrievalEvalResult:
        """Retrieve for `query`. The result has `retrieved_ids`, and `metric_vals_dict` by name."""
        if isinstance(expected_ids, str) or not expected_ids:
            raise InputError(f"expected_ids is a list of one id or more, not {expected_ids!r:.60}.")
        hits = await self._search.hits(query)
        ids = [hit.node_id for hit in hits]
        got, wanted = dict.fromkeys(ids), set(expected_ids)  # an id counts once, at its best rank
        ranks = [rank for rank, id_ in enumerate(got, 1) if id_ in wanted]
        return RetrievalEvalResult(
            query=query,
            expected_ids=expected_ids,
            expected_texts=expected_texts,
            retrieved_ids=ids,
            retrieved_texts=[hit.text for hit in hits],
            metric_vals_dict={m: _METRICS[m](ranks, len(got), len(wanted)) for m in self.metrics},
        )

    def evaluate(
        self, query: str, expected_ids: list[str], expected_texts: list[str] | None = None
    ) -> RetrievalEvalResult:
        """`aevaluate`, blocking."""
        return asyncio_run(self.aevaluate(query, expected_ids, expected_texts))

    async def aevaluate_dataset(
        self, dataset: _Dataset, workers: int = 2, show_progress: bool = False
    ) -> list[RetrievalEvalResult]:
        """A result for each of `dataset.queries`, whose keys are those of its `relevant_docs`."""
        if missing := [key for key in dataset.queries if not dataset.relevant_docs.get(key)]:
            raise InputError(f"Query {missing[0]!r} has no relevant_docs. Add them, or remove it.")
        queries, expected = dataset.queries, dataset.relevant_docs
        jobs = [self.aevaluate(query, expected[key]) for key, query in queries.items()]
        return await run_jobs(jobs, show_progress, workers)


class _AnswerEvaluator(ABC):
    """The forms in which an answer can be given for judging."""

    @abstractmethod
    async def _judge(
        self, query: str, response: str, sources: list[NodeWithScore] | None, reference: str | None
    ) -> tuple[bool, float, str]:
        """Whether the response passes, its score, and the feedback."""

    async def _result(
        self,
        query: str | None,
        response: str | None,
        sources: list[NodeWithScore] | None,
        reference: str | None,
    ) -> EvaluationResult:
        if not isinstance(response, str):
            raise InputError("Give the answer: text to evaluate, a Response to evaluate_response.")
        passing, score, feedback = await self._judge(query or "", response, sources, reference)
        return EvaluationResult(
            query=query,
            contexts=None if sources is None else [hit.text for hit in sources],
            response=response,
            passing=passing,
            score=score,
            feedback=feedback,
        )

    async def aevaluate(
        self,
        query: str | None = None,
        response: str | None = None,
        contexts: Sequence[str] | None = None,
        reference: str | None = None,
        **kwargs: Any,
    ) -> EvaluationResult:
        """Judge an answer's text. Other keywords are ignored, so that evaluators can share them."""
        if isinstance(contexts, str):
            raise InputError("contexts takes a list of texts. Write [text].")
        hits = [NodeWithScore(node=TextNode(text=text)) for text in contexts or ()]
        return await self._result(query, response, None if contexts is None else hits, reference)

    def evaluate(
        self,
        query: str | None = None,
        response: str | None = None,
        contexts: Sequence[str] | None = None,
        reference: str | None = None,
        **kwargs: Any,
    ) -> EvaluationResult:
        """`aevaluate`, blocking."""
        return asyncio_run(self.aevaluate(query, response, contexts, reference, **kwargs))

    async def aevaluate_response(
        self,
        query: str | None = None,
        response: Answer | None = None,
        reference: str | None = None,
        **kwargs: Any,
    ) -> EvaluationResult:
        """Judge what an engine gave, with its own sources and, by default, its own query."""
        if not isinstance(response, Answer):
            raise InputError("Give response= what an engine returned. For text, use evaluate.")
        whole = await response.aget_response()
        query = query or whole.query_str or None
        return await self._result(query, whole.response, whole.source_nodes, reference)

    def evaluate_response(
        self,
        query: str | None = None,
        response: Answer | None = None,
        reference: str | None = None,
        **kwargs: Any,
    ) -> EvaluationResult:
        """`aevaluate_response`, blocking."""
        return asyncio_run(self.aevaluate_response(query, response, reference, **kwargs))


class FaithfulnessEvaluator(_AnswerEvaluator):
    """Passes an answer, with a score of 1, if `cite` finds each of its sentences in the contexts.

    `feedback` is "YES", or "NO" and the sentences without support. `llm` is never asked, so the
    verdict is the one that citations rest on. With `raise_error`, a failure raises `ValueError`.
    """

    def __init__(self, llm: LLM | str | None = None, raise_error: bool = False) -> None:
        self._raise_error = raise_error

    async def _judge(
        self, query: str, response: str, sources: list[NodeWithScore] | None, reference: str | None
    ) -> tuple[bool, float, str]:
        if sources is None:
            raise InputError("Give the texts that the answer should rest on, as contexts=[...].")
        cited = await in_thread(cite, response, sources, query)
        if cited.passages and not cited.unsupported:
            return True, 1.0, "YES"
        feedback = f"NO. The contexts don't support: {' '.join(cited.unsupported) or response}"
        if self._raise_error:
            raise ValueError(feedback)
        return False, 0.0, feedback


class CorrectnessEvaluator(_AnswerEvaluator):
    """Scores an answer from 1 to 5 against a `reference`. It passes at `score_threshold`.

    With no `llm`, a reference of up to eight words is judged by the rule of `treadle eval`, which
    gives 5 or 1. Otherwise `llm`, or `Settings.llm`, grades the answer.
    """

    def __init__(self, llm: LLM | str | None = None, *, score_threshold: float = 4.0) -> None:
        self._llm = llm_or_none(llm)
        self._threshold = score_threshold

    async def _judge(
        self, query: str, response: str, sources: list[NodeWithScore] | None, reference: str | None
    ) -> tuple[bool, float, str]:
        if self._llm is None and reference and len(reference.split()) <= _SHORT_REFERENCE:
            if is_right(response, [reference]):
                grade = _Grade(score=5, reason=f"The answer states {reference!r}.")
            else:
                grade = _Grade(score=1, reason=f"The answer doesn't plainly state {reference!r}.")
        else:
            grade = await (self._llm or Settings.llm).astructured_predict(
                _Grade, _GRADING, query=query, reference=reference or "none", response=response
            )
        return grade.score >= self._threshold, grade.score, grade.reason


def _gain(ranks: Sequence[int]) -> float:
    return sum(1 / log2(rank + 1) for rank in ranks)
