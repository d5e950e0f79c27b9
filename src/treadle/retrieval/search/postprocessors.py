"""Steps between search and answer that drop, reorder or rewrite hits."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from treadle.retrieval.constructors import Declared
from treadle.retrieval.nodes import NodeWithScore, QueryBundle
from treadle.retrieval.search.retrievers import checked_hits
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError


class BaseNodePostprocessor(Declared, ABC):
    """Changes the hits of a search. A subclass writes `_postprocess_nodes(nodes, query_bundle)`.

    Attributes that the subclass annotates are its constructor's keywords.
    """

    @abstractmethod
    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]: ...

    def postprocess_nodes(
        self,
        nodes: Sequence[NodeWithScore],
        query_bundle: QueryBundle | None = None,
        query_str: str | None = None,
    ) -> list[NodeWithScore]:
        """The hits to go on with. Give the query, if it is needed, in one of the two ways."""
        if query_str is not None:
            if query_bundle is not None:
                raise InputError("Pass query_str or query_bundle, not both.")
            query_bundle = QueryBundle(query_str)
        return checked_hits(self._postprocess_nodes(list(nodes), query_bundle), self)

    async def apostprocess_nodes(
        self,
        nodes: Sequence[NodeWithScore],
        query_bundle: QueryBundle | None = None,
        query_str: str | None = None,
    ) -> list[NodeWithScore]:
        """`postprocess_nodes`, off the event loop."""
        return list(await in_thread(self.postprocess_nodes, nodes, query_bundle, query_str))


class SimilarityPostprocessor(BaseNodePostprocessor):
    """Drops the hits whose plain cosine is under `similarity_cutoff`.

    A hit with no cosine, as from keyword search or your own retriever, is judged by its `score`.
    """

    def __init__(self, similarity_cutoff: float | None = None) -> None:
        self.similarity_cutoff = similarity_cutoff

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if (cutoff := self.similarity_cutoff) is None:
            return nodes
        rated = ((hit, hit.score if hit.similarity is None else hit.similarity) for hit in nodes)
        return [hit for hit, value in rated if value is not None and value >= cutoff]
