"""A vector index is searched by meaning and keyword. Its retriever and loader are here too."""

import os
import re
from collections.abc import Sequence
from copy import copy
from enum import StrEnum
from hashlib import sha256
from pathlib import Path
from typing import Literal, Self, cast

import numpy as np

from treadle.models.embedding_registry import default_embed_model, resolve_embed_model
from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.filters import MetadataFilters, checked_filters
from treadle.retrieval.indexes.base import BaseIndex, ingester_of, loaded_index
from treadle.retrieval.indexes.storage import Place, StorageContext, find_index
from treadle.retrieval.indexes.summary import SummaryIndex
from treadle.retrieval.ingest.fingerprints import model_name
from treadle.retrieval.ingest.transformations import Transformation, embedding_model_in
from treadle.retrieval.keywords import query_terms
from treadle.retrieval.nodes import NodeWithScore, QueryBundle
from treadle.retrieval.ranking import default_alpha, unit
from treadle.retrieval.readers.files import existing
from treadle.retrieval.search.retrievers import BaseRetriever, reported
from treadle.retrieval.stores.base import SearchRequest
from treadle.retrieval.stores.vector_store import VectorStore, search_in
from treadle.support.errors import InputError
from treadle.support.paths import home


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


class VectorStoreIndex(BaseIndex):
    """Chunks of text, searched by meaning and by keyword at once.

    It lives in memory, unless `open`, `for_folder` or `storage_context` puts it elsewhere.
    `embed_model` defaults to `Settings.embed_model`, and `transformations`, which turn documents
    into chunks, to `Settings.transformations`. `folder` is the real path given to `for_folder`.
    """

    folder: Path | None = None

    @classmethod
    def open(
        cls,
        database: Place,
        embed_model: BaseEmbedding | str | None = None,
        *,
        transformations: Sequence[Transformation] | None = None,
        index_id: str | None = None,
    ) -> Self:
        """The index in a file or at a `postgresql://` URL, which is made if need be.

        Each change is written at once. `index_id` tells it from others in a Postgres database.
        """
        context = StorageContext.from_defaults(database=database, index_id=index_id)
        return cls(
            storage_context=context, embed_model=embed_model, transformations=transformations
        )

    @classmethod
    def for_folder(
        cls,
        path: Place,
        embed_model: BaseEmbedding | str | None = None,
        *,
        transformations: Sequence[Transformation] | None = None,
    ) -> Self:
        """Open the index kept under `TREADLE_HOME` for a folder or a file. `sync` fills it."""
        folder = existing(path)
        file = _index_file(folder)
        file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        index = cls.open(file, embed_model, transformations=transformations)
        index.folder = folder
        return index

    @classmethod
    def from_vector_store(
        cls,
        vector_store: VectorStore,
        embed_model: BaseEmbedding | str | None = None,
        *,
        transformations: Sequence[Transformation] | None = None,
    ) -> Self:
        """An index of what `vector_store` holds. Give the `embed_model` that made its vectors."""
        context = StorageContext.from_defaults(vector_store=vector_store)
        return cls(
            storage_context=context, embed_model=embed_model, transformations=transformations
        )

    def as_retriever(
        self,
        *,
        similarity_top_k: int = 2,
        filters: MetadataFilters | None = None,
        vector_store_query_mode: VectorStoreQueryMode | str = "hybrid",
        alpha: float | None = None,
        verbose: bool = False,
    ) -> "VectorIndexRetriever":
        """A `VectorIndexRetriever`. An index in a `VectorStore` is searched by vector only."""
        return VectorIndexRetriever(
            self, similarity_top_k, filters, vector_store_query_mode, alpha, verbose=verbose
        )

    def _model_for(
        self, given: BaseEmbedding | str | None, stages: list[Transformation]
    ) -> BaseEmbedding:
        staged = embedding_model_in(stages)
        if given is None:
            return staged or default_embed_model()
        model = resolve_embed_model(given)
        if staged and model_name(staged) != model_name(model):
            raise InputError(
                f"embed_model is {model_name(model)!r}, but transformations has "
                f"{model_name(staged)!r}. An index has one embedding model: give only that."
            )
        return model


class VectorIndexRetriever(BaseRetriever):
    """Finds the `similarity_top_k` best chunks of a `VectorStoreIndex` that pass `filters`.

    `vector_store_query_mode` is "hybrid", "vector" or "keyword". In hybrid mode `alpha` is the
    weight of meaning against keywords, from 0 to 1; by default it rises from 0.5 to 0.7 with the
    query's length. The retriever sees later changes to the index. `verbose` prints each query and
    its hits.
    """

    def __init__(
        self,
        index: VectorStoreIndex,
        similarity_top_k: int = 2,
        filters: MetadataFilters | None = None,
        vector_store_query_mode: VectorStoreQueryMode | str = "hybrid",
        alpha: float | None = None,
        embed_model: BaseEmbedding | str | None = None,
        *,
        verbose: bool = False,
    ) -> None:
        if not isinstance(index, VectorStoreIndex):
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

    def within(self, filters: MetadataFilters) -> Self:
        """A copy that finds only what passes these `filters` as well as its own."""
        narrower = copy(self)
        narrower._filters = MetadataFilters(filters=[*filter(None, [self._filters]), filters])
        return narrower

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        query, vector, embedding = query_bundle.query_str, None, None
        if self._mode != "keyword":
            model = self._model or embed_model_of(self._index)
            embedding = query_bundle.embedding or model.get_query_embedding(query)
            vector = unit(np.array(embedding, np.float32))
        count = int(self.similarity_top_k)
        alpha = default_alpha(query_terms(query)) if self._alpha is None else self._alpha
        request = SearchRequest(query, vector, count, self._mode, alpha, self._filters, embedding)
        store, outside = ingester_of(self._index).store, ingester_of(self._index).outside
        hits = store.search(request) if outside is None else search_in(outside, request)
        return reported(query, hits) if self._verbose else hits


def embed_model_of(index: VectorStoreIndex) -> BaseEmbedding:
    """The model that embeds the index's chunks."""
    return cast(BaseEmbedding, ingester_of(index).model)


def load_index_from_storage(
    storage_context: StorageContext,
    index_id: str | None = None,
    *,
    embed_model: BaseEmbedding | str | None = None,
    transformations: Sequence[Transformation] | None = None,
) -> BaseIndex:
    """Open a persisted index, without reading it all. Changes reach its folder only by `persist`.

    `index_id` chooses among several. `embed_model` must be the one that built it.
    """
    if not isinstance(storage_context, StorageContext):
        raise InputError(
            "Give load_index_from_storage StorageContext.from_defaults(persist_dir=...)."
        )
    index_id, kind = find_index(storage_context, index_id)
    if kind != "summary" and (kind == "outside") != (storage_context.vector_store is not None):
        raise InputError(
            f"The index {index_id!r} keeps its chunks in a vector store. Give that as vector_store."
            if kind == "outside"
            else f"The index {index_id!r} holds its own chunks. Load it without vector_store."
        )
    cls = SummaryIndex if kind == "summary" else VectorStoreIndex
    return loaded_index(cls, storage_context, index_id, transformations, embed_model)


def _index_file(root: Path) -> Path:
    label = re.sub(r"[^A-Za-z0-9]+", "-", root.name).strip("-")[:40] or "folder"
    return home() / "indexes" / f"{label}-{sha256(os.fsencode(root)).hexdigest()[:16]}.sqlite"
