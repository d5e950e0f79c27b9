"""`LLMRerank` has a language model rate search hits, and keeps the best."""

from typing import Annotated

from pydantic import Field, create_model

from treadle.models.llm import LLM
from treadle.models.registry import default_llm, llm_or_none
from treadle.models.window import Window
from treadle.retrieval.engines import templates
from treadle.retrieval.engines.templates import Prompted, Template
from treadle.retrieval.engines.writer import CONCURRENT_CALLS, form_about
from treadle.retrieval.search.postprocessors import Rerank
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError
from treadle.support.jobs import run_jobs

_Rating = Annotated[int, Field(ge=0, le=10)]


class LLMRerank(Rerank, Prompted):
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
        self._llm, self._batch_size = llm_or_none(llm), choice_batch_size
        name = "choice_select_prompt"
        self._templates = {name: templates.checked(name, choice_select_prompt, templates.RATE)}

    def _scores(self, query: str, texts: list[str]) -> list[float]:
        size = self._batch_size
        jobs = (self._rated(query, texts[at : at + size]) for at in range(0, len(texts), size))
        batches = asyncio_run(run_jobs(jobs, workers=CONCURRENT_CALLS))
        return [float(rating) for ratings in batches for rating in ratings]

    async def _rated(self, query: str, texts: list[str]) -> list[int]:
        one_each = Annotated[list[_Rating], Field(min_length=len(texts), max_length=len(texts))]
        form = create_model("Ratings", ratings=(one_each, ...))
        prompt = templates.filled(self, "choice_select_prompt", query_str=query)
        numbered = {str(number): text for number, text in enumerate(texts, 1)}
        reply = await form_about(Window.of(self._llm or default_llm()), form, *prompt, numbered)
        ratings: list[int] = reply.model_dump()["ratings"]
        return ratings
