"""`VectorStore` is the protocol for a vector database that the user already has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from treadle.retrieval.filters import MetadataFilters
from treadle.retrieval.nodes import NodeWithScore, TextNode
from treadle.retrieval.stores.base import SearchRequest
from treadle.support.errors import InputError
from treadle.support.unwrapped import refuse_unwrapped

_MOST_ADDED = 2048


@dataclass
class VectorStoreQuery:
    """Asks for the `similarity_top_k` chunks nearest `query_embedding` that pass `filters`."""

    query_embedding: list[float] | None = None
    similarity_top_k: int = 1
    query_str: str | None = None
    filters: MetadataFilters | None = None


@dataclass
class VectorStoreQueryResult:
    """The `nodes` found, best first, with their `similarities`, where higher is nearer."""

    nodes: Sequence[TextNode] | None = None
    similarities: Sequence[float] | None = None
    ids: Sequence[str] | None = None


@runtime_checkable
class VectorStore(Protocol):
    """A vector database: any object with these three methods. It keeps the chunks' text too."""

    def add(self, nodes: list[TextNode], /) -> object:
        """Keep `nodes`, each of which has its `embedding`."""

    def delete(self, ref_doc_id: str, /) -> object:
        """Remove a document's chunks. It is also called for a document that has none."""

    def query(self, query: VectorStoreQuery, /) -> VectorStoreQueryResult:
        """The nearest chunks."""


def checked_store(store: VectorStore | None) -> VectorStore | None:
    """`store`, if it is None or a `VectorStore`."""
    refuse_unwrapped(store)
    if store is not None and (isinstance(store, type) or not isinstance(store, VectorStore)):
        raise InputError(
            f"vector_store must be an object with add, delete and query, not {store!r:.80}. "
            "To keep an index in a file, use VectorStoreIndex.open(path)."
        )
    return store


def replace_in(store: VectorStore, documents: Sequence[str], nodes: list[TextNode]) -> None:
    """Put `nodes` in place of the chunks of `documents`, in batches that databases accept."""
    for id_ in documents:
        store.delete(id_)
    for start in range(0, len(nodes), _MOST_ADDED):
        store.add(nodes[start : start + _MOST_ADDED])


def search_in(store: VectorStore, search: SearchRequest) -> list[NodeWithScore]:
    """The hits of a search by vector. The store applies the filters itself."""
    if search.embedding is None:
        raise InputError(
            "An index in a vector store has no keyword search. Search it by vector, or keep "
            "it in a file with VectorStoreIndex.open(path)."
        )
    found = store.query(
        VectorStoreQuery(search.embedding, search.count, search.text, search.filters)
    )
    nodes = found.nodes or ()
    scores = [None] * len(nodes) if found.similarities is None else found.similarities
    if len(nodes) != len(scores) or (found.ids and not nodes):
        raise InputError(
            f"{type(store).__name__}.query must return its `nodes`, with one of "
            "`similarities` each. treadle keeps no copy of their text."
        )
    return [
        NodeWithScore(node=node, score=score, similarity=score)
        for node, score in zip(nodes, scores, strict=True)
    ]
