"""What every index does: take in documents, keep them current, and answer from them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.filters import MetadataFilters
from treadle.retrieval.indexes.storage import (
    Chunks,
    Kind,
    Place,
    StorageContext,
    create_store,
    load_store,
    rename_index,
)
from treadle.retrieval.ingest.fingerprints import Recipe, document_hash, model_name
from treadle.retrieval.ingest.ingester import Change, Ingester
from treadle.retrieval.ingest.splitter import SentenceSplitter
from treadle.retrieval.ingest.sync import SyncReport, sync_folder
from treadle.retrieval.ingest.transformations import Transformation, as_chunk, checked_stages
from treadle.retrieval.nodes import Document, TextNode, checked_nodes
from treadle.retrieval.readers.base import BaseReader
from treadle.retrieval.readers.files import existing
from treadle.retrieval.readers.source_file import ReadOptions
from treadle.retrieval.search.retrievers import BaseRetriever
from treadle.retrieval.stores.base import IndexStore
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError
from treadle.support.unwrapped import Part, refuse_unwrapped

if TYPE_CHECKING:
    from treadle.models.llm import LLM
    from treadle.retrieval.engines.chat import BaseChatEngine, ChatOptions
    from treadle.retrieval.engines.query import Index, QueryOptions, RetrieverQueryEngine

T = TypeVar("T")

_NODES_A_WRITE = 1000


@dataclass(frozen=True)
class RefDocInfo:
    """A document in an index: the ids of its chunks, in order, and the first one's metadata."""

    node_ids: list[str]
    metadata: dict[str, Any]


class Queryable(Part):
    """This mixin gives query and chat engines to an index or a graph, from its `as_retriever`."""

    def as_query_engine(
        self: "Index", llm: "LLM | str | None" = None, **options: "Unpack[QueryOptions]"
    ) -> "RetrieverQueryEngine":
        """An engine that answers questions from this index, with `llm` or `Settings.llm`.

        It takes the keywords of `as_retriever` and of `get_response_synthesizer`, or a ready
        `response_synthesizer`; and `node_postprocessors`, which filter or rerank the hits.
        """
        from treadle.retrieval.engines.query import RetrieverQueryEngine, retriever_for

        retriever, own = retriever_for(self, options)
        return RetrieverQueryEngine.from_args(retriever, llm, **own)

    def as_chat_engine(
        self: "Index",
        chat_mode: str = "condense_plus_context",
        llm: "LLM | str | None" = None,
        **options: "Unpack[ChatOptions]",
    ) -> "BaseChatEngine":
        """An engine that holds a conversation over this index. `chat_mode` is a `ChatMode`.

        It takes the keywords of `as_query_engine`, a `memory` or `chat_history` to go on from, and
        the templates `context_prompt` and `condense_prompt`.
        """
        from treadle.retrieval.engines.chat import chat_engine_for

        return chat_engine_for(self, chat_mode, llm, options)


class BaseIndex(Queryable, ABC):
    """What `VectorStoreIndex` and `SummaryIndex` share. Use it in type hints; don't subclass it.

    Calling either class indexes `nodes` as they are, and `from_documents` cuts documents first. An
    index can be read while it is written.
    """

    _FIXED = ("index_id", "storage_context")
    _ingester: Ingester
    index_id: str
    """Its name among the indexes of its `storage_context`."""
    storage_context: StorageContext
    """Where it is kept. `storage_context.persist(folder)` saves it."""

    def __init__(
        self,
        nodes: Iterable[TextNode] = (),
        *,
        storage_context: StorageContext | None = None,
        show_progress: bool = False,
        transformations: Sequence[Transformation] | None = None,
        embed_model: BaseEmbedding | str | None = None,
    ) -> None:
        refuse_unwrapped(storage_context)
        if not isinstance(storage_context, StorageContext | None):
            raise InputError(
                "storage_context is made by treadle's StorageContext.from_defaults(...), and this "
                f"{type(storage_context).__name__} was not."
            )
        self._attach(storage_context or StorageContext(), None, transformations, embed_model)
        self.insert_nodes(nodes, show_progress=show_progress)

    @classmethod
    def from_documents(
        cls,
        documents: Iterable[Document],
        storage_context: StorageContext | None = None,
        show_progress: bool = False,
        *,
        transformations: Sequence[Transformation] | None = None,
        embed_model: BaseEmbedding | str | None = None,
    ) -> Self:
        """An index of `documents`, which may be a generator: few of them are held at once."""
        index = cls(
            storage_context=storage_context,
            transformations=transformations,
            embed_model=embed_model,
        )
        index.refresh_ref_docs(documents, show_progress=show_progress)
        return index

    def __repr__(self) -> str:
        model = self._ingester.model
        embedded = f", embed_model={model_name(model)!r}" if model else ""
        return f"{type(self).__name__}(index_id={self.index_id!r}{embedded})"

    @abstractmethod
    def _model_for(
        self, given: BaseEmbedding | str | None, stages: list[Transformation]
    ) -> BaseEmbedding | None:
        """The model that embeds this index's chunks."""

    def _attach(
        self,
        context: StorageContext,
        stored_id: str | None,
        transformations: Sequence[Transformation] | None,
        embed_model: BaseEmbedding | str | None,
    ) -> None:
        """Become a new index in `context`, or the one that it holds as `stored_id`."""
        stages = checked_stages(transformations)
        model = self._model_for(embed_model, stages)
        outside = context.vector_store if model else None
        kind: Kind = "summary" if not model else "vector" if outside is None else "outside"
        name = model_name(model) if model else None
        if stored_id is None:
            self.index_id, store = create_store(context, kind, name)
        else:
            self.index_id, store = stored_id, load_store(context, stored_id, name)
        # A program that loads an index seldom repeats its splitter, and doesn't mean to undo it.
        recipe = Recipe().of
        is_unsaid = transformations is None and recipe(stages) == recipe([SentenceSplitter()])
        # Ingestion embeds last anyway, in windows, and only what is new.
        stages = [stage for stage in stages if not isinstance(stage, BaseEmbedding)]
        self.storage_context = context
        self._ingester = Ingester(store, model, stages, outside, bool(stored_id) and is_unsaid)

    def set_index_id(self, index_id: str) -> None:
        """Name the index, to tell it from others that are persisted to one folder."""
        rename_index(self.storage_context, self.index_id, index_id)
        self.index_id = index_id

    def insert(self, document: Document) -> None:
        """Add a document, in place of any with the same id."""
        documents = list(checked_nodes([document], "What is inserted"))
        self._ingester.write([self._ingester.cut(documents, self._ingester.recipe())])

    async def ainsert(self, document: Document) -> None:
        """`insert`, without blocking the event loop."""
        await in_thread(self.insert, document)

    def update_ref_doc(self, document: Document) -> None:
        """The same as `insert`. A search sees the old version or the new, never neither."""
        self.insert(document)

    def insert_nodes(self, nodes: Iterable[TextNode], *, show_progress: bool = False) -> None:
        """Add chunks as they are, in place of any with the same ids."""
        chunks = map(as_chunk, checked_nodes(_shown(nodes, "chunk", show_progress), "nodes"))
        groups = iter(lambda: list(islice(chunks, _NODES_A_WRITE)), [])
        self._ingester.write(map(Change, groups))

    async def ainsert_nodes(self, nodes: Iterable[TextNode]) -> None:
        """`insert_nodes`, without blocking the event loop."""
        await in_thread(self.insert_nodes, nodes)

    def refresh_ref_docs(
        self, documents: Iterable[Document], *, show_progress: bool = False
    ) -> list[bool]:
        """Add or replace the documents that are new or changed, by id; say which those were.

        One counts as changed if the transformations have. No document is removed; `sync` does that.
        """
        ingester, recipe = self._ingester, self._ingester.recipe()
        refreshed: list[bool] = []
        unwritten: dict[str, str] = {}

        def changes() -> Iterator[Change]:
            for document in checked_nodes(_shown(documents, "doc", show_progress), "documents"):
                stored = unwritten.get(document.id_) or ingester.store.document_hash(document.id_)
                refreshed.append(not ingester.is_current(stored, document_hash(document), recipe))
                if refreshed[-1]:
                    change = ingester.cut([document], recipe)
                    unwritten.update(change.documents)
                    yield change

        for written, _ in ingester.apply(changes()):
            for id_, version in written.documents.items() if written else ():
                if unwritten.get(id_) == version:
                    del unwritten[id_]
        return refreshed

    def delete_ref_doc(self, ref_doc_id: str, delete_from_docstore: bool = True) -> None:
        """Remove a document and its chunks, if it is there. No copy is kept in either case."""
        self._ingester.delete_document(_checked_id(ref_doc_id))

    def sync(
        self,
        path: Place,
        show_progress: bool = False,
        *,
        encoding: str | None = None,
        errors: str = "replace",
        file_extractor: Mapping[str, BaseReader] | None = None,
        on_progress: Callable[[int, int, str], object] | None = None,
    ) -> SyncReport:
        """Add, replace and remove files so that the index matches a folder, or one file.

        The report counts the files `added`, `updated`, `removed` and `unchanged`, and lists those
        `skipped`, each with its `file` and `reason`. The folder is only read. The keywords are
        as for `SimpleDirectoryReader`; a file is read again when its own have changed.
        `on_progress` is called, from any thread, with how many files are done, how many need
        reading, and which is being read.
        """
        reading = ReadOptions(encoding, errors, file_extractor)
        return sync_folder(self._ingester, existing(path), reading, show_progress, on_progress)

    def delete_nodes(self, node_ids: Sequence[str]) -> None:
        """Remove the chunks with these ids."""
        if isinstance(node_ids, str):  # each of its letters could be another chunk's id
            raise InputError(f"node_ids takes a list. Write delete_nodes([{node_ids!r}]).")
        self._own_store().delete_nodes(list(map(_checked_id, node_ids)))

    @property
    def ref_doc_info(self) -> dict[str, RefDocInfo]:
        """The `node_ids` and `metadata` of each document, by its id."""
        return {id_: RefDocInfo(*info) for id_, info in self._ingester.documents().items()}

    @property
    def docstore(self) -> Chunks:
        """The chunks: `get_node(id)`, `get_nodes(ids)`, and all of them as `docs`."""
        return Chunks(self.storage_context, self._own_store())

    def _own_store(self) -> IndexStore:
        if self._ingester.outside is not None:
            raise InputError("This index's chunks are in its vector store. Ask that for them.")
        return self._ingester.store

    @abstractmethod
    def as_retriever(
        self,
        *,
        similarity_top_k: int = 2,
        filters: MetadataFilters | None = None,
        verbose: bool = False,
    ) -> BaseRetriever:
        """A retriever over this index. It sees later changes. `verbose` prints its hits."""


def ingester_of(index: BaseIndex) -> Ingester:
    """The index's stores and its embedding model, for treadle's own use."""
    return index._ingester


def loaded_index(
    kind: type[BaseIndex],
    context: StorageContext,
    index_id: str,
    transformations: Sequence[Transformation] | None,
    embed_model: BaseEmbedding | str | None,
) -> BaseIndex:
    """The index that `context` holds as `index_id`. Calling its class would make a new one."""
    index = object.__new__(kind)
    index._attach(context, index_id, transformations, embed_model)
    return index


def _checked_id(id_: str) -> str:
    if not isinstance(id_, str):
        raise InputError(f"An id is a string, such as document.id_, not {id_!r:.60}.")
    return id_


def _shown(items: Iterable[T], unit: str, show_progress: bool) -> Iterable[T]:
    if not show_progress or isinstance(items, TextNode | str):
        return items
    from treadle.support.progress import Bar

    return Bar(items, desc="Indexing", unit=unit)
