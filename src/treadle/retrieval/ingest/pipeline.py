"""Ingestion without an index: documents go through transformations into any vector store."""

import asyncio
import logging
import os
import threading
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from treadle.models.embedding_registry import default_embed_model
from treadle.retrieval.ingest.fingerprints import Recipe, document_hash, text_hash
from treadle.retrieval.ingest.transformations import (
    Transformation,
    checked_stages,
    embedding_model_in,
    transformed,
)
from treadle.retrieval.nodes import Document, TextNode, checked_nodes
from treadle.retrieval.stores.docstore import FILE_NAME, SimpleDocumentStore
from treadle.retrieval.stores.vector_store import VectorStore, checked_store, replace_in
from treadle.support.errors import InputError
from treadle.support.unwrapped import Part

logger = logging.getLogger(__name__)

_LEADING_SPACE = 8  # characters that a splitter may trim before a document's first chunk


class IngestionPipeline(Part):
    """Turns documents into nodes, and writes them to `vector_store` if there is one.

    Each of `transformations` is called once a run, with all the nodes. By default they split and
    embed as `Settings` says. With a `docstore`, a document is passed over unless it or the
    transformations have changed.
    """

    def __init__(
        self,
        transformations: Sequence[Transformation] | None = None,
        *,
        vector_store: VectorStore | None = None,
        docstore: SimpleDocumentStore | None = None,
    ) -> None:
        self.transformations = checked_stages(transformations)
        if transformations is None and not embedding_model_in(self.transformations):
            self.transformations.append(default_embed_model())
        if not isinstance(docstore, SimpleDocumentStore | None):
            raise InputError(
                f"docstore is treadle's SimpleDocumentStore(), not this {type(docstore).__name__}."
            )
        self.vector_store, self.docstore = checked_store(vector_store), docstore
        self._recipe, self._lock = Recipe(), threading.Lock()

    def run(
        self,
        *,
        documents: Iterable[Document] = (),
        nodes: Iterable[TextNode] = (),
        show_progress: bool = False,
        num_workers: int | None = None,
    ) -> list[TextNode]:
        """The nodes made of `documents` and `nodes`, which are left as they are.

        In `vector_store`, a document's nodes take the place of its earlier ones. So do `nodes`
        that were cut beforehand, unless they are only a later batch of their document's.
        `num_workers` is how many batches are embedded at once, in place of the model's own.
        """
        if num_workers is not None and (not isinstance(num_workers, int) or num_workers < 1):
            raise InputError(f"num_workers is a whole number, at least 1, not {num_workers!r}.")
        given = [*checked_nodes(documents, "documents"), *checked_nodes(nodes, "nodes")]
        groups: dict[str, list[TextNode]] = {}
        for source in {source.id_: source for source in given}.values():
            groups.setdefault(source.ref_doc_id or source.id_, []).append(source)
        if self.docstore is None:
            return self._ingest(groups, show_progress, num_workers)
        with self._lock:  # or two runs would both take a document for new
            recipe = self._recipe.of(self.transformations)
            hashes = {id_: self._entry(id_, group, recipe) for id_, group in groups.items()}
            stale = {
                id_: groups[id_]
                for id_, (key, hash_) in hashes.items()
                if self.docstore.get_document_hash(key) != hash_
            }
            for id_ in stale:  # a run that fails may have deleted their chunks
                self.docstore.delete_document(hashes[id_][0])
            made = self._ingest(stale, show_progress, num_workers)
            for id_ in stale:
                self.docstore.set_document_hash(*hashes[id_])
            return made

    def _entry(self, id_: str, group: list[TextNode], recipe: str) -> tuple[str, str]:
        """The key and hash by which the docstore knows a document, or a batch of its chunks."""
        assert self.docstore is not None
        hashes = list(map(document_hash, group))
        whole = f"{hashes[0] if len(hashes) == 1 else text_hash(' '.join(hashes))} {recipe}"
        if _opens_document(group):
            return id_, whole
        # A new first batch removes the later ones, so these count as seen only after the same one.
        return f"{id_} {group[0].start_char_idx}", f"{whole} {self.docstore.get_document_hash(id_)}"

    async def arun(
        self,
        *,
        documents: Iterable[Document] = (),
        nodes: Iterable[TextNode] = (),
        show_progress: bool = False,
        num_workers: int | None = None,
    ) -> list[TextNode]:
        """`run`, off the event loop."""
        return await asyncio.to_thread(
            self.run,
            documents=documents,
            nodes=nodes,
            show_progress=show_progress,
            num_workers=num_workers,
        )

    def persist(self, persist_dir: str | os.PathLike[str] = "./pipeline_storage") -> None:
        """Write the `docstore` to a folder, for `load`."""
        if self.docstore is None:
            raise InputError("There is nothing to persist. Give docstore=SimpleDocumentStore().")
        self.docstore.persist(Path(persist_dir, FILE_NAME))

    def load(self, persist_dir: str | os.PathLike[str] = "./pipeline_storage") -> None:
        """Take up the `docstore` that `persist` wrote."""
        self.docstore = SimpleDocumentStore.from_persist_dir(persist_dir)

    def _ingest(
        self, groups: dict[str, list[TextNode]], show_progress: bool, num_workers: int | None
    ) -> list[TextNode]:
        sources = [source for group in groups.values() for source in group]
        if not sources:
            return []
        model = embedding_model_in(self.transformations)
        stages = self.transformations
        if model and (show_progress or num_workers):
            embed = partial(model, show_progress=show_progress, num_workers=num_workers)
            stages = [embed if stage is model else stage for stage in stages]
        made = transformed(sources, stages, model)
        if self.vector_store is not None:
            if any(node.embedding is None for node in made):
                raise InputError(
                    "A vector store needs embeddings, and some nodes have none. "
                    "End transformations with an embedding model, such as Settings.embed_model."
                )
            if any(node.ref_doc_id is None for node in made):
                logger.warning(
                    "A transformation made nodes with no ref_doc_id. Set it, or they will stay "
                    "in the vector store when their document changes."
                )
            begun = [id_ for id_, group in groups.items() if _opens_document(group)]
            replace_in(self.vector_store, begun, made)
        return made


def _opens_document(group: list[TextNode]) -> bool:
    """Whether these are a whole document, or chunks among which is its first."""
    return any((each.start_char_idx or 0) <= _LEADING_SPACE for each in group)
