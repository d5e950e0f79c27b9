"""Finds the few chunks that a model should read to answer a question."""

from functools import cache
from typing import TYPE_CHECKING

from treadle.retrieval.nodes import MetadataMode, NodeWithScore, QueryBundle
from treadle.retrieval.rerank import SentenceTransformerRerank
from treadle.retrieval.retrievers import BaseRetriever, VectorIndexRetriever

if TYPE_CHECKING:
    from treadle.retrieval.index import VectorStoreIndex

_HITS = 15


class EvidenceRetriever(BaseRetriever):
    """Finds the best few chunks for a question, whole and best first, within about `tokens`."""

    def __init__(self, index: "VectorStoreIndex", *, tokens: int = 700) -> None:
        self._search = VectorIndexRetriever(index, _HITS)
        self._index, self.tokens = index, tokens

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        hits = _reranker().postprocess_nodes(self._search.retrieve(query_bundle), query_bundle)
        kept: list[NodeWithScore] = []
        left = self.tokens
        for hit in hits:
            left -= len(self._index._embed_model.tokenize(hit.get_content(MetadataMode.EMBED)))
            if kept and left < 0:
                break
            kept.append(hit)
        return kept


@cache
def _reranker() -> SentenceTransformerRerank:
    return SentenceTransformerRerank(top_n=_HITS)
