"""A retriever that merges the hits of several retrievers, for several wordings of a query."""

import re
from collections.abc import Sequence
from enum import StrEnum
from statistics import fmean, pstdev

from treadle.models.llm import LLM
from treadle.models.prompts.templates import as_template
from treadle.models.registry import llm_or_default, llm_or_none
from treadle.retrieval.engines import templates
from treadle.retrieval.engines.query import Search
from treadle.retrieval.engines.synthesis import mode_named
from treadle.retrieval.engines.templates import Template
from treadle.retrieval.engines.writer import CONCURRENT_CALLS
from treadle.retrieval.nodes import NodeWithScore, QueryBundle
from treadle.retrieval.search.retrievers import MAX_QUERY, BaseRetriever
from treadle.support.errors import InputError
from treadle.support.jobs import run_jobs

_RANK_OFFSET = 60  # as Cormack, Clarke and Büttcher chose for reciprocal rank fusion
_LIST_MARK = re.compile(r"^\s*(\d+[.)]|[-*•])\s+")


class FUSION_MODES(StrEnum):
    """How a `QueryFusionRetriever` scores a chunk.

    `SIMPLE` takes its best score. The others add up a share from each list of hits: by its rank, or
    by its score as scaled to that list's range or to its spread.
    """

    SIMPLE = "simple"
    RECIPROCAL_RANK = "reciprocal_rerank"
    RELATIVE_SCORE = "relative_score"
    DIST_BASED_SCORE = "dist_based_score"


class QueryFusionRetriever(BaseRetriever):
    """Asks each of `retrievers` each of `num_queries` wordings, and keeps the best of all the hits.

    The first wording is the query. `llm` writes the rest, by a `query_gen_prompt` that takes
    `num_queries` and `query`; `verbose` prints them. `mode` is one of `FUSION_MODES`, and
    `retriever_weights` weigh the shares that it adds up. `use_async` has no effect.
    """

    def __init__(
        self,
        retrievers: Sequence[BaseRetriever],
        llm: LLM | str | None = None,
        query_gen_prompt: Template | None = None,
        mode: str = FUSION_MODES.SIMPLE,
        similarity_top_k: int = 2,
        num_queries: int = 4,
        use_async: bool = True,
        verbose: bool = False,
        *,
        retriever_weights: Sequence[float] | None = None,
    ) -> None:
        if not (isinstance(retrievers, Sequence) and retrievers):
            raise InputError("retrievers is a list, such as [index.as_retriever()].")
        weights = [1.0] * len(retrievers) if retriever_weights is None else retriever_weights
        if len(weights) != len(retrievers) or min(weights) < 0 or not sum(weights):
            raise InputError("retriever_weights has a weight of 0 or more for each retriever.")
        if min(similarity_top_k, num_queries) < 1:
            raise InputError("similarity_top_k and num_queries must be at least 1.")
        self.similarity_top_k, self.num_queries = similarity_top_k, num_queries
        self.query_gen_prompt = query_gen_prompt or templates.REWORD
        self._searches = [*map(Search, retrievers)]
        self._weights = [weight / sum(weights) for weight in weights]
        self._llm, self._verbose = llm_or_none(llm), verbose
        self._mode = mode_named(FUSION_MODES, mode, "mode")

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        queries = [query_bundle, *await self._reworded(query_bundle.query_str)]
        jobs = (search.hits(query) for query in queries for search in self._searches)
        found = await run_jobs(jobs, workers=CONCURRENT_CALLS)
        by_rank = self._mode == FUSION_MODES.RECIPROCAL_RANK  # those are summed, the rest averaged
        scale = len(self._searches) if by_rank else 1 / len(queries)
        scores: dict[tuple[str, str], float] = {}
        first: dict[tuple[str, str], NodeWithScore] = {}
        for hits, weight in zip(found, self._weights * len(queries), strict=True):
            for hit, share in zip(hits, self._shares(hits), strict=True):
                key = hit.text, str(sorted(hit.metadata.items()))  # two indexes give two ids
                first.setdefault(key, hit)
                if self._mode == FUSION_MODES.SIMPLE:
                    scores[key] = max(scores.get(key, share), share)
                else:
                    scores[key] = scores.get(key, 0) + share * weight * scale
        best = sorted(scores, key=lambda key: -scores[key])[: self.similarity_top_k]
        return [first[key].model_copy(update={"score": scores[key]}) for key in best]

    async def _reworded(self, query: str) -> list[QueryBundle]:
        if not (count := self.num_queries - 1):
            return []
        prompt = as_template(self.query_gen_prompt)
        reply = await llm_or_default(self._llm).apredict(prompt, num_queries=count, query=query)
        lines = (_LIST_MARK.sub("", line).strip(' `"') for line in reply.splitlines())
        wordings = [line[:MAX_QUERY] for line in lines if line.strip() and line[-1] != ":"][:count]
        if self._verbose:
            print(f"Also searching for {wordings!r}")
        return [*map(QueryBundle, wordings)]

    def _shares(self, hits: Sequence[NodeWithScore]) -> list[float]:
        scores = [hit.get_score() for hit in hits]
        if self._mode == FUSION_MODES.RECIPROCAL_RANK:
            return [1 / (_RANK_OFFSET + rank) for rank in range(len(hits))]
        if self._mode == FUSION_MODES.SIMPLE or not scores:
            return scores
        low, high = min(scores), max(scores)
        if self._mode == FUSION_MODES.DIST_BASED_SCORE:
            low, high = (fmean(scores) + side * 3 * pstdev(scores) for side in (-1, 1))
        return [(score - low) / (high - low) if high > low else 1.0 for score in scores]
