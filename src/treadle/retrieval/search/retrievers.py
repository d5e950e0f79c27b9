"""Retrievers: a query goes in, and the best chunks come out."""

from enum import StrEnum
from typing import TYPE_CHECKING, Literal

import numpy as np

from treadle.models.embedding_registry import resolve_embed_model
from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.filters import MetadataFilters, checked_filters
from treadle.retrieval.keywords import query_terms
from treadle.retrieval.nodes import NodeWithScore, QueryBundle
from treadle.retrieval.ranking import default_alpha, unit
from treadle.retrieval.stores.base import Search
from treadle.support import tracing
from treadle.support.concurrency import asyncio_run, in_thread
from treadle.support.errors import InputError
from treadle.support.unwrapped import refuse_unwrapped

if TYPE_CHECKING:
    from treadle.retrieval.indexes.vector import VectorStoreIndex

MAX_QUERY = 10_000


def checked_query(text: str, what: str = "query") -> str:
    """`text`, if it can be searched for. `what` is its name in the error."""
    if not text.strip():
        raise InputError(f"The {what} is empty. Say what to look for.")
    if len(text) > MAX_QUERY:
        raise InputError(f"The {what} has {len(text):,} characters; the limit is {MAX_QUERY:,}.")
    return text.encode(errors="replace").decode()


class BaseRetriever:
    """Finds the chunks that bear on a query.

    A subclass writes `_retrieve`, or `async def _aretrieve`, or both. Either serves both
    `retrieve` and `aretrieve`.
    """

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        if type(self)._aretrieve is BaseRetriever._aretrieve:
            raise InputError(f"{type(self).__name__} must define _retrieve or _aretrieve.")
        return asyncio_run(self._aretrieve(query_bundle))

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        hits: list[NodeWithScore] = await in_thread(self._retrieve, query_bundle)
        return hits

    def retrieve(self, query: str | QueryBundle) -> list[NodeWithScore]:
        """The hits for `query`, best first. An empty query is an `InputError`."""
        bundle = as_bundle(query)
        hits = tracing.called("retrieval", self, bundle.query_str, lambda: self._retrieve(bundle))
        return checked_hits(hits, self)

    async def aretrieve(self, query: str | QueryBundle) -> list[NodeWithScore]:
        """`retrieve`, without blocking the event loop."""
        bundle = as_bundle(query)
        hits = await tracing.awaiting(
            "retrieval", self, bundle.query_str, lambda: self._aretrieve(bundle)
        )
        return checked_hits(hits, self)


def as_bundle(query: str | QueryBundle) -> QueryBundle:
    """The query, if it can be searched for."""
    if isinstance(query, QueryBundle):
        return query.model_copy(update={"query_str": checked_query(query.query_str)})
    if not isinstance(query, str):
        raise InputError(f"A query is a string or a QueryBundle, not {type(query).__name__}.")
    return QueryBundle(checked_query(query))


def checked_hits(hits: list[NodeWithScore], source: object) -> list[NodeWithScore]:
    """What a user's retriever or postprocessor returned, if it is a list of hits."""
    for hit in hits if isinstance(hits, list | tuple) else [[hits]]:
        if not isinstance(hit, NodeWithScore):
            refuse_unwrapped(hit)
            raise InputError(
                f"{type(source).__name__} must return a list of NodeWithScore(node=…, score=…), "
                f"not {hits!r:.80}."
            )
    return list(hits)


def reported(query: str, hits: list[NodeWithScore]) -> list[NodeWithScore]:
    """`hits`, once they are printed with their query."""
    print(f"Retrieved {len(hits)} for {query!r:.200}")
    for hit in hits:
        score = "" if hit.score is None else f"{hit.score:.3f} "
        print(f"  {score}{hit.text!r:.90}")
    return hits


class VectorStoreQueryMode(StrEnum):
    """How to search. `DEFAULT` is LlamaIndex's name for `VECTOR`; the last two mean `KEYWORD`."""

    HYBRID = "hybrid"
    VECTOR = "vector"
    KEYWORD = "keyword"
    DEFAULT = "default"
    SPARSE = "sparse"
    TEXT_SEARCH = "text_search"


_MODES: dict[str, Literal["hybrid", "vector", "keyword"]] = {
    VectorStoreQueryMode.HYBRID: "hybrid",
    VectorStoreQueryMode.VECTOR: "vector",
    VectorStoreQueryMode.KEYWORD: "keyword",
    VectorStoreQueryMode.DEFAULT: "vector",
    VectorStoreQueryMode.SPARSE: "keyword",
    VectorStoreQueryMode.TEXT_SEARCH: "keyword",
}


class VectorIndexRetriever(BaseRetriever):
    """Finds the `similarity_top_k` best chunks of a `VectorStoreIndex` that pass `filters`.

    `vector_store_query_mode` is "hybrid", "vector" or "keyword". In hybrid mode `alpha` is the
    weight of meaning against keywords, from 0 to 1; by default it rises from 0.5 to 0.7 with the
    query's length. The retriever sees later changes to the index. `verbose` prints each query and
    its hits.
    """

    def __init__(
        self,
        index: "VectorStoreIndex",
        similarity_top_k: int = 2,
        filters: MetadataFilters | None = None,
        vector_store_query_mode: VectorStoreQueryMode | str = "hybrid",
        alpha: float | None = None,
        embed_model: BaseEmbedding | str | None = None,
        *,
        verbose: bool = False,
    ) -> None:
        if not hasattr(index, "_store"):
            raise InputError(f"This retriever needs a VectorStoreIndex, not {index!r:.80}.")
        if not isinstance(similarity_top_k, int | np.integer) or similarity_top_k < 1:
            raise InputError(
                f"similarity_top_k must be a whole number, at least 1, not {similarity_top_k!r}."
            )
        if vector_store_query_mode not in _MODES:
            raise InputError(
                f"There is no search mode {vector_store_query_mode!r}. "
                "Use 'hybrid', 'vector' or 'keyword'."
            )
        if alpha is not None and not 0 <= alpha <= 1:
            raise InputError(f"alpha must be from 0 (keywords) to 1 (meaning), not {alpha}.")
        self.similarity_top_k = similarity_top_k
        self._index, self._filters, self._verbose = index, checked_filters(filters), verbose
        self._model = None if embed_model is None else resolve_embed_model(embed_model)
        self._alpha = alpha
        self._mode = _MODES[vector_store_query_mode]
        if self._mode == "hybrid" and alpha in (0, 1):
            self._mode = "vector" if alpha else "keyword"

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        query, vector, embedding = query_bundle.query_str, None, None
        if self._mode != "keyword":
            model = self._model or self._index._embed_model
            embedding = query_bundle.embedding or model.get_query_embedding(query)
            vector = unit(np.array(embedding, np.float32))
        count = int(self.similarity_top_k)
        alpha = default_alpha(query_terms(query)) if self._alpha is None else self._alpha
        hits = self._index._store.search(
            Search(query, vector, count, self._mode, alpha, self._filters, embedding)
        )
        return reported(query, hits) if self._verbose else hits
