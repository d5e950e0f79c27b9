"""Putting search hits in a better order, with a model that reads each beside the query."""

from abc import abstractmethod
from typing import Annotated

from pydantic import Field, create_model

from treadle.models.llm import LLM
from treadle.models.prompts.templates import BasePromptTemplate
from treadle.models.registry import default_llm
from treadle.models.window import Window
from treadle.retrieval.engines import templates
from treadle.retrieval.engines.synthesis import chosen
from treadle.retrieval.engines.templates import Prompted, Template
from treadle.retrieval.engines.writer import CONCURRENT_CALLS, form_about
from treadle.retrieval.nodes import MetadataMode, NodeWithScore, QueryBundle
from treadle.retrieval.search.postprocessors import BaseNodePostprocessor
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError
from treadle.support.jobs import run_jobs

_Rating = Annotated[int, Field(ge=0, le=10)]


class _Rerank(BaseNodePostprocessor):
    def __init__(self, top_n: int) -> None:
        if top_n < 1:
            raise InputError(f"top_n must be at least 1, not {top_n}.")
        self.top_n = top_n

    @abstractmethod
    def _scores(self, query: str, texts: list[str]) -> list[float]: ...

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        query = query_bundle.query_str if query_bundle else None
        if not query:
            raise InputError("Reranking needs the query: pass query_str or query_bundle.")
        scores = self._scores(query, [hit.get_content(MetadataMode.EMBED) for hit in nodes])
        ranked = sorted(zip(scores, nodes, strict=True), key=lambda pair: -pair[0])
        return [hit.model_copy(update={"score": score}) for score, hit in ranked[: self.top_n]]


class SentenceTransformerRerank(_Rerank):
    """Keeps the `top_n` hits that a cross-encoder finds best. It runs on this machine.

    `model` is a hub repo or a folder with a BERT cross-encoder, downloaded on first use. Each hit's
    `score` becomes a logit: above 0, the hit likely answers.
    """

    def __init__(self, model: str = "cross-encoder/ms-marco-MiniLM-L6-v2", top_n: int = 2) -> None:
        from treadle.models.providers.local.cross_encoder import CrossEncoder

        super().__init__(top_n)
        self._encoder = CrossEncoder(model)

    def _scores(self, query: str, texts: list[str]) -> list[float]:
        return self._encoder.score(query, texts)


class LLMRerank(_Rerank, Prompted):
    """Keeps the `top_n` hits that `llm` rates highest. Each `score` becomes its rating, 0 to 10.

    `llm` defaults to `Settings.llm`. It reads `choice_batch_size` hits in a call, cut to fit its
    window. `choice_select_prompt` takes `context_str` and `query_str`.
    """

    def __init__(
        self,
        llm: LLM | str | None = None,
        choice_select_prompt: Template | None = None,
        choice_batch_size: int = 10,
        *,
        top_n: int = 10,
    ) -> None:
        super().__init__(top_n)
        if choice_batch_size < 1:
            raise InputError(f"choice_batch_size must be at least 1, not {choice_batch_size}.")
        self._llm, self._batch_size = chosen(llm), choice_batch_size
        name = "choice_select_prompt"
        self._prompts = {name: templates.checked(name, choice_select_prompt, templates.RATE)}

    def _templates(self) -> dict[str, BasePromptTemplate]:
        return self._prompts

    def _scores(self, query: str, texts: list[str]) -> list[float]:
        size = self._batch_size
        jobs = (self._rated(query, texts[at : at + size]) for at in range(0, len(texts), size))
        batches = asyncio_run(run_jobs(jobs, workers=CONCURRENT_CALLS))
        return [float(rating) for ratings in batches for rating in ratings]

    async def _rated(self, query: str, texts: list[str]) -> list[int]:
        one_each = Annotated[list[_Rating], Field(min_length=len(texts), max_length=len(texts))]
        form = create_model("Ratings", ratings=(one_each, ...))
        prompt = self._filled("choice_select_prompt", query_str=query)
        numbered = {str(number): text for number, text in enumerate(texts, 1)}
        reply = await form_about(Window.of(self._llm or default_llm()), form, *prompt, numbered)
        ratings: list[int] = reply.model_dump()["ratings"]
        return ratings
