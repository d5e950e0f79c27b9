"""The indexes that users hold, and the loading of a persisted one."""

import os
import re
from collections.abc import Sequence
from hashlib import sha256
from pathlib import Path
from typing import Self, cast

from treadle.models.embedding_registry import default_embed_model, resolve_embed_model
from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.filters import MetadataFilters
from treadle.retrieval.indexes.base import BaseIndex
from treadle.retrieval.indexes.storage import Place, StorageContext
from treadle.retrieval.indexes.summary import SummaryIndex
from treadle.retrieval.ingest.fingerprints import model_name
from treadle.retrieval.ingest.transformations import Transformation, embedding_model_in
from treadle.retrieval.readers.files import existing
from treadle.retrieval.search.retrievers import VectorIndexRetriever, VectorStoreQueryMode
from treadle.retrieval.stores.base import Searchable
from treadle.retrieval.stores.vector_store import OutsideSearch, VectorStore
from treadle.support.errors import InputError
from treadle.support.paths import home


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
    ) -> VectorIndexRetriever:
        """A `VectorIndexRetriever`. An index in a `VectorStore` is searched by vector only."""
        return VectorIndexRetriever(
            self,
            similarity_top_k,
            filters=filters,
            vector_store_query_mode=vector_store_query_mode,
            alpha=alpha,
            verbose=verbose,
        )

    @property
    def _store(self) -> Searchable:
        outside = self._ingester.outside
        return self._ingester.store if outside is None else OutsideSearch(outside)

    @property
    def _embed_model(self) -> BaseEmbedding:
        return cast(BaseEmbedding, self._ingester.model)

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
    index_id, kind = storage_context._find(index_id)
    if kind != "summary" and (kind == "outside") != (storage_context.vector_store is not None):
        raise InputError(
            f"The index {index_id!r} keeps its chunks in a vector store. Give that as vector_store."
            if kind == "outside"
            else f"The index {index_id!r} holds its own chunks. Load it without vector_store."
        )
    index: BaseIndex = object.__new__(SummaryIndex if kind == "summary" else VectorStoreIndex)
    index._attach(storage_context, index_id, transformations, embed_model)
    return index


def _index_file(root: Path) -> Path:
    label = re.sub(r"[^A-Za-z0-9]+", "-", root.name).strip("-")[:40] or "folder"
    return home() / "indexes" / f"{label}-{sha256(os.fsencode(root)).hexdigest()[:16]}.sqlite"
