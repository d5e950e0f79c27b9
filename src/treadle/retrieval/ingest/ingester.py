"""Takes documents through the transformations and the embedding model into a store.

It is a chain of generators, so only a few batches are held at once. Transformations and writes run
in the caller's thread, in order; batches of chunks, which span documents, are embedded beside them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from treadle.models.embedding_registry import default_embed_model
from treadle.models.embeddings import BaseEmbedding, MockEmbedding
from treadle.retrieval.ingest.fingerprints import (
    Recipe,
    document_hash,
    embedding_mark,
    reading_hash,
    text_hash,
)
from treadle.retrieval.ingest.splitter import SentenceSplitter
from treadle.retrieval.ingest.transformations import Transformation, transformed
from treadle.retrieval.nodes import MetadataMode, TextNode, lead_of
from treadle.retrieval.ranking import Floats, unit
from treadle.retrieval.stores.base import Chunk, FileState, IndexStore
from treadle.retrieval.stores.rows import check_finite
from treadle.retrieval.stores.vector_store import VectorStore, replace_in
from treadle.support.parallel import in_order

_READING, _EMBEDDING = 16, 24  # where their hashes start in a recipe
_ROUGH = MockEmbedding(1)  # counts tokens for an index with no model, and downloads nothing


@dataclass(frozen=True)
class Change:
    """One transaction: `nodes`, in place of those of `file` and `documents` (ids to hashes)."""

    nodes: Sequence[TextNode]
    documents: Mapping[str, str] = field(default_factory=dict)
    file: FileState | None = None


_Embedded = tuple[TextNode, Floats | None]


@dataclass(frozen=True)
class Ingester:
    """Writes to `store`, and embeds only the text for which it has no vectors yet.

    With no `model`, nothing is embedded. With `outside`, the chunks go there, and `store` keeps
    only their ids and metadata. With `accepts_any_recipe`, chunks that other transformations made
    count as current.
    """

    store: IndexStore
    model: BaseEmbedding | None
    transformations: Sequence[Transformation]
    outside: VectorStore | None = None
    accepts_any_recipe: bool = False
    _recipe: Recipe = field(default_factory=Recipe)

    def recipe(self) -> str:
        """Hashes of how documents are cut, how files are read and how chunks are embedded."""
        return self._recipe.of(self.transformations) + reading_hash() + embedding_mark(self.model)

    def is_current(
        self, stored: str | None, content: str, recipe: str, *, is_file: bool = False
    ) -> bool:
        """Whether `stored`, a hash and a recipe with a space between, stands for these."""
        was, _, made_by = (stored or "").rpartition(" ")
        start = (_READING if is_file else _EMBEDDING) if self.accepts_any_recipe else 0
        return was == content and made_by[start:] == recipe[start:]

    def cut(
        self, documents: Sequence[TextNode], recipe: str, file: FileState | None = None
    ) -> Change:
        """The change that puts `documents` in place of their earlier versions."""
        hashes = {each.id_: f"{document_hash(each)} {recipe}" for each in documents}
        nodes = []
        for document in documents:
            whole = document.model_copy(update={"ref_doc_id": None})
            nodes += transformed([whole], self.transformations, self.model or _ROUGH)
        return Change(nodes, hashes, file)

    def apply(self, changes: Iterable[Change]) -> Iterator[tuple[Change | None, int]]:
        """Embed and write `changes`. Yields each once it is stored, or None and a count of chunks.

        If making a change fails, those before it are still stored.
        """
        size, workers = (
            (self.model.embed_batch_size, self.model.num_workers) if self.model else (1, 1)
        )
        ready: list[_Embedded] = []
        with closing(in_order(self._embed, _batches(changes, size), workers)) as batches:
            for batch in batches:
                for item in batch:
                    if isinstance(item, Change):
                        self._write(item, ready)
                        ready = []
                        yield item, 0
                    else:
                        ready.append(item)
                yield None, len(ready)

    def write(self, changes: Iterable[Change]) -> None:
        """`apply`, to its end."""
        for _ in self.apply(changes):
            pass

    def documents(self) -> dict[str, tuple[list[str], dict[str, Any]]]:
        """The ids of each document's chunks, and the first one's metadata."""
        documents = self.store.documents()
        firsts = self.store.get_nodes([ids[0] for ids in documents.values() if ids])
        about = {node.ref_doc_id: node.metadata for node in firsts.values()}
        return {id_: (ids, about.get(id_, {})) for id_, ids in documents.items()}

    def delete_document(self, id_: str) -> None:
        """Remove a document's chunks, if there are any."""
        self.store.delete_document(id_)
        if self.outside is not None:
            self.outside.delete(id_)

    def delete_file(self, name: str) -> None:
        """Remove a file's documents. It is forgotten last, so that a failure is tried again."""
        if self.outside is not None:
            self.store.restamp(FileState(name, "", ""))
            replace_in(self.outside, self.store.file_documents(name), [])
        self.store.delete_file(name)

    def _write(self, change: Change, embedded: list[_Embedded]) -> None:
        if self.outside is not None:
            # Forgotten first and noted last, so that a write which fails halfway is made again.
            if change.file:
                self.delete_file(change.file.name)
            for id_ in change.documents:
                self.store.delete_document(id_)
            nodes = [_with_one_vector(node, vectors) for node, vectors in embedded]
            replace_in(self.outside, list(change.documents), nodes)
            embedded = [(node.model_copy(update={"text": ""}), None) for node in nodes]
        chunks = [
            Chunk(node, self._embedded_hash(node), None if vectors is None else unit(vectors))
            for node, vectors in embedded
        ]
        self.store.write(chunks, change.documents, change.file)

    def _embedded_hash(self, node: TextNode) -> str:
        return text_hash(embedding_mark(self.model) + node.get_content(MetadataMode.EMBED))

    def _embed(self, batch: list[TextNode | Change]) -> list[_Embedded | Change]:
        vectors = iter(self._vectors([item for item in batch if isinstance(item, TextNode)]))
        return [item if isinstance(item, Change) else (item, next(vectors)) for item in batch]

    def _vectors(self, nodes: list[TextNode]) -> Sequence[Floats | None]:
        if self.model is None:
            return [None] * len(nodes)
        known = [
            self.store.vectors(self._embedded_hash(node))
            if node.embedding is None
            else _rows([node.embedding])
            for node in nodes
        ]
        windows = {
            at: _windows(nodes[at], self.model) for at, has in enumerate(known) if has is None
        }
        texts = [text for group in windows.values() for text in group]
        fresh = iter(self.model.get_text_embedding_batch(texts) if texts else ())
        for at, group in windows.items():
            known[at] = _rows([next(fresh) for _ in group])
        return known


def _batches(changes: Iterable[Change], size: int) -> Iterator[list[TextNode | Change]]:
    """The nodes of `changes`, `size` at a time, with each change after its last node."""
    batch: list[TextNode | Change] = []
    count = 0
    try:
        for change in changes:
            for node in change.nodes:
                if count >= size:
                    yield batch
                    batch, count = [], 0
                batch.append(node)
                count += 1
            batch.append(change)
            count += not change.nodes
            if count >= size:
                yield batch
                batch, count = [], 0
    except Exception:
        yield batch
        raise
    yield batch


def _windows(node: TextNode, model: BaseEmbedding) -> list[str]:
    """The node's text in pieces that the model reads whole, each led as the node is."""
    whole = node.get_content(MetadataMode.EMBED)
    if len(model.tokenize(whole)) <= model.max_tokens:
        return [whole]
    with default_embed_model.override(model):
        return [lead_of(node) + part.text for part in SentenceSplitter()([node])] or [""]


def _with_one_vector(node: TextNode, vectors: Floats | None) -> TextNode:
    if node.embedding is not None or vectors is None:
        return node
    mean = vectors.mean(axis=0)  # shorter than its parts, which a dot product would hold against it
    vector = unit(mean) * np.linalg.norm(vectors, axis=1).mean() if len(vectors) > 1 else mean
    return node.model_copy(update={"embedding": vector.tolist()})


def _rows(vectors: list[list[float]]) -> Floats:
    rows = np.array(vectors, np.float32)
    check_finite(rows)
    return rows
