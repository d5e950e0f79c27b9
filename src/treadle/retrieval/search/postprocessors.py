"""Postprocessors and rerankers drop, reorder or rewrite hits between search and answer."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from treadle.retrieval.constructors import Declared
from treadle.retrieval.nodes import MetadataMode, NodeWithScore, QueryBundle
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


class Rerank(BaseNodePostprocessor):
    """Keeps the `top_n` hits with the highest scores. A subclass writes `_scores`."""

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


class SentenceTransformerRerank(Rerank):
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
