"""The index for questions about the whole: it gives every chunk."""

from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.filters import MetadataFilters, checked_filters
from treadle.retrieval.indexes.base import BaseIndex
from treadle.retrieval.ingest.transformations import Transformation
from treadle.retrieval.nodes import NodeWithScore, QueryBundle
from treadle.retrieval.search.retrievers import BaseRetriever, reported
from treadle.retrieval.stores.base import IndexStore


class SummaryIndex(BaseIndex):
    """Chunks of text, all of which answer every query, in the order that they were added.

    It embeds nothing, so `embed_model` is not used.
    """

    def as_retriever(
        self,
        *,
        similarity_top_k: int = 2,
        filters: MetadataFilters | None = None,
        verbose: bool = False,
    ) -> BaseRetriever:
        """A retriever of every chunk that passes `filters`, whatever `similarity_top_k` is."""
        return SummaryIndexRetriever(self._ingester.store, filters, verbose)

    def _model_for(self, given: BaseEmbedding | str | None, stages: list[Transformation]) -> None:
        return None


class SummaryIndexRetriever(BaseRetriever):
    """Every chunk of an index, with no score."""

    def __init__(self, store: IndexStore, filters: MetadataFilters | None, verbose: bool) -> None:
        self._store, self._filters, self._verbose = store, checked_filters(filters), verbose

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        hits = [NodeWithScore(node=node) for node in self._store.nodes(self._filters)]
        return reported(query_bundle.query_str, hits) if self._verbose else hits
