"""A reranker reorders search hits with a model that reads each beside the query."""

from abc import abstractmethod

from treadle.retrieval.nodes import MetadataMode, NodeWithScore, QueryBundle
from treadle.retrieval.search.postprocessors import BaseNodePostprocessor
from treadle.support.errors import InputError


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
