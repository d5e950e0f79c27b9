"""A LlamaIndex vector store, adapted onto `VectorStore`."""

import logging
import re
import threading
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

from treadle.interop.keys import hiding_keys
from treadle.interop.records import as_records, from_record
from treadle.interop.values import theirs
from treadle.interop.wrapper import Wrapper, adapts
from treadle.retrieval.filters import FilterCondition, MetadataFilter, MetadataFilters
from treadle.retrieval.nodes import TextNode
from treadle.retrieval.stores.vector_store import VectorStoreQuery, VectorStoreQueryResult
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError
from treadle.support.unwrapped import llama_index_bases, refuse_unwrapped

logger = logging.getLogger("treadle")

MOST_FILTERED_HERE = 10_000
_NOT_MADE = re.compile(
    r"(collection|table|namespace)\b.*(not found|does ?n[o']t exist|not initiali[sz]ed)", re.I
)
_OTHER_SIZE = re.compile(r"dimension|shapes .* not aligned|could not broadcast", re.I)

_Hit = tuple[TextNode, float | None]


@adapts("BasePydanticVectorStore", "VectorStore")
class WrappedVectorStore(Wrapper):
    """A LlamaIndex vector store. If it keeps only vectors, their chunks are kept here."""

    def __init__(self, wrapped: Any) -> None:
        self._is_qdrant = "QdrantVectorStore" in llama_index_bases(wrapped)
        self._chunks: dict[str, TextNode] = {}  # by the store's own ids
        self._added: set[str | None] = set()  # the ids of documents
        self._has_warned = False
        client, async_client = (getattr(wrapped, name, None) for name in ("_client", "_aclient"))
        self._is_async_only = client is None and async_client is not None
        # A store in this process is not made for threads.
        is_embedded = "QdrantLocal" in type(getattr(client, "_client", None)).__name__
        self._lock = threading.RLock() if is_embedded or not wrapped.stores_text else nullcontext()
        super().__init__(wrapped)

    def add(self, nodes: Sequence[TextNode], **kwargs: Any) -> list[str]:
        """Keep `nodes`, in place of any with the same ids."""
        refuse_unwrapped(nodes)
        is_flat = getattr(self.wrapped, "flat_metadata", False)
        records = as_records(nodes, is_flat=is_flat, needs_uuids=self._is_qdrant)
        with self._lock:
            if records and self.wrapped.stores_text and not self._is_qdrant:
                with suppress(NotImplementedError):  # Chroma, for one, would keep the old chunk
                    self._remove("delete_nodes", [record.id_ for record in records])
            ids = self._call_store("add", records, **kwargs)
            self._added.update(node.ref_doc_id for node in nodes)
            if not self.wrapped.stores_text:
                self._chunks.update(zip(ids, map(from_record, records), strict=True))
        return [node.id_ for node in nodes]

    def delete(self, ref_doc_id: str, **kwargs: Any) -> None:
        """Remove a document's chunks, if it has any."""
        name = type(self.wrapped).__name__
        try:
            self._remove("delete", ref_doc_id, **kwargs)
        except NotImplementedError:
            if ref_doc_id in self._added:
                raise InputError(
                    f"{name} can't delete, so the document {ref_doc_id!r} can't be removed or "
                    "replaced. Fill a new store."
                ) from None
            if self.wrapped.stores_text and not self._has_warned:
                self._has_warned = True
                logger.warning("%s can't delete: a document's earlier chunks stay in it.", name)
        else:
            if ref_doc_id in self._added:
                with self._lock:
                    held = self._chunks.items()
                    self._chunks = {
                        id_: each for id_, each in held if each.ref_doc_id != ref_doc_id
                    }

    def query(self, query: VectorStoreQuery, **kwargs: Any) -> VectorStoreQueryResult:
        """The nearest chunks. A filter that the store refuses is applied to its hits instead."""
        try:
            hits = self._hits(query, kwargs)
        except Exception as error:  # each store has its own; any other failure recurs below
            if isinstance(error, InputError) or not isinstance(query.filters, MetadataFilters):
                raise
            hits = self._filtered_here(query, query.filters, kwargs)
        scores = [score for _, score in hits if score is not None]
        return VectorStoreQueryResult(
            [node for node, _ in hits],
            scores if len(scores) == len(hits) else None,
            [node.id_ for node, _ in hits],
        )

    def _filtered_here(
        self, query: VectorStoreQuery, filters: MetadataFilters, kwargs: dict[str, Any]
    ) -> list[_Hit]:
        wanted, count = query.similarity_top_k, 0
        while count < MOST_FILTERED_HERE:
            count = min(max(count, wanted) * 10, MOST_FILTERED_HERE)
            wider = replace(query, similarity_top_k=count, filters=_equalities(filters))
            hits = self._hits(wider, kwargs)
            kept = [hit for hit in hits if filters.matches(hit[0].metadata)]
            if len(kept) >= wanted or len(hits) < count:
                return kept[:wanted]
        raise InputError(
            f"{type(self.wrapped).__name__} can't apply these filters, and fewer than {wanted} of "
            f"its {MOST_FILTERED_HERE:,} nearest chunks pass them. Use operators that it supports."
        )

    def _hits(self, query: VectorStoreQuery, kwargs: dict[str, Any]) -> list[_Hit]:
        with self._lock:
            found = self._call_store("query", theirs(query), **kwargs)
            if found.nodes is not None:
                nodes = [from_record(record) for record in found.nodes]
            elif all(id_ in self._chunks for id_ in found.ids or ()):
                nodes = [self._chunks[id_].model_copy(deep=True) for id_ in found.ids or ()]
            else:
                raise InputError(
                    f"{type(self.wrapped).__name__} keeps vectors without their text, and these "
                    "were not added through this wrapper. Index the documents again, into an "
                    "empty store or a file: VectorStoreIndex.open(path)."
                )
        scores = found.similarities if found.similarities is not None else [None] * len(nodes)
        return list(zip(nodes, scores, strict=True))

    def _remove(self, method: str, which: object, **kwargs: Any) -> None:
        """Many stores make their collection at the first `add`, and fail to delete before it."""
        try:
            self._call_store(method, which, **kwargs)
        except Exception as error:
            if not _NOT_MADE.search(str(error)):
                raise

    def _call_store(self, method: str, given: object, **kwargs: Any) -> Any:
        try:
            with self._lock, hiding_keys(self.wrapped):
                if self._is_async_only:
                    name = "async_add" if method == "add" else f"a{method}"
                    return asyncio_run(getattr(self.wrapped, name)(given, **kwargs))
                return getattr(self.wrapped, method)(given, **kwargs)
        except Exception as error:
            if not _OTHER_SIZE.search(str(error)):
                raise
            raise InputError(
                f"{type(self.wrapped).__name__} holds vectors of another size: {str(error)!r:.200}."
                " Give embed_model= the model that filled it."
            ) from error


def _equalities(filters: MetadataFilters) -> MetadataFilters:
    """The conditions that every hit must meet and any store can apply, such as a tenant's."""
    required = filters.filters if filters.condition is FilterCondition.AND else []
    plain = (each for each in required if isinstance(each, MetadataFilter))
    return MetadataFilters(
        filters=[each for each in plain if each.operator == "==" and type(each.value) in (str, int)]
    )
