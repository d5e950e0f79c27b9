"""`StorageContext` says where indexes are kept: in memory, a database, or a folder."""

import logging
import os
import re
import sqlite3
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from itertools import count
from pathlib import Path
from typing import Literal, Self, cast

from treadle.retrieval.nodes import TextNode, checked_nodes
from treadle.retrieval.stores.atomic import replacing
from treadle.retrieval.stores.base import IndexStore
from treadle.retrieval.stores.docstore import NotPersisted
from treadle.retrieval.stores.postgres.store import PostgresStore
from treadle.retrieval.stores.sqlite import SQLiteStore
from treadle.retrieval.stores.vector_store import VectorStore, checked_store
from treadle.support.errors import InputError
from treadle.support.postgres import is_postgres_url
from treadle.support.unwrapped import Part

Kind = Literal["vector", "summary", "outside"]
Place = str | os.PathLike[str]

logger = logging.getLogger(__name__)

_ID = r"\w[\w -]{0,79}"
_PERSISTED = re.compile(rf"({_ID})\.(vector|summary|outside)\.treadle")


class Chunks:
    """A `docstore`: the chunks of one store, or of a context. Changing one changes no index."""

    def __init__(self, context: "StorageContext", store: IndexStore | None = None) -> None:
        self._context, self._store, self._added = context, store, context._added

    def _stores(self) -> list[IndexStore]:
        """The stores that hold their chunks' text, whether or not they have been loaded."""
        if self._store is not None:
            return [self._store]
        opened = self._context._open
        unloaded: list[IndexStore] = [
            SQLiteStore(path, None, snapshot=True)
            for name, (kind, path) in self._context._persisted.items()
            if name not in opened and kind != "outside"
        ]
        return unloaded + [store for kind, store in opened.values() if kind != "outside"]

    @property
    def docs(self) -> dict[str, TextNode]:
        """Every chunk, in order."""
        return self._added | {node.id_: node for store in self._stores() for node in store.nodes()}

    def get_nodes(self, node_ids: Sequence[str]) -> list[TextNode]:
        """The chunks with these ids, in their order."""
        found = {id_: self._added[id_] for id_ in node_ids if id_ in self._added}
        for store in self._stores():
            found |= store.get_nodes(node_ids)
        if missing := [id_ for id_ in node_ids if id_ not in found]:
            raise InputError(f"There is no chunk {missing[0]!r}. `docs` lists them.")
        return [found[id_] for id_ in node_ids]

    def get_node(self, node_id: str) -> TextNode:
        """The chunk with this id."""
        return self.get_nodes([node_id])[0]

    get_document = get_node

    def add_documents(self, docs: Iterable[TextNode]) -> None:
        """Hold nodes in memory, for look-up by id. Only those in an index are searched or saved."""
        self._added.update((node.id_, node) for node in checked_nodes(docs, "What is added"))


class StorageContext(Part):
    """Where indexes are kept. Make one with `from_defaults`, or take `index.storage_context`."""

    def __init__(self) -> None:
        self.vector_store: VectorStore | None = None
        self._database: Path | str | None = None  # a file, or a Postgres URL
        self._database_id = "vector"
        self._persisted: dict[str, tuple[Kind, Path]] = {}
        self._open: dict[str, tuple[Kind, IndexStore]] = {}
        self._added: dict[str, TextNode] = {}
        self._written: set[Path] = set()

    @classmethod
    def from_defaults(
        cls,
        *,
        persist_dir: Place | None = None,
        vector_store: VectorStore | None = None,
        database: Place | None = None,
        index_id: str | None = None,
    ) -> Self:
        """Storage in memory, unless you say otherwise.

        `persist_dir` is a folder that `persist` wrote, for `load_index_from_storage`.
        `vector_store` takes the chunks of a `VectorStoreIndex`. `database` is a file, made if need
        be, that holds one `VectorStoreIndex` and takes each change at once. Or it is a
        `postgresql://` URL, and `index_id` tells the index from others in that database.
        """
        context = cls()
        context.vector_store = checked_store(vector_store)
        if database is not None:
            if persist_dir is not None or vector_store is not None:
                raise InputError("Give database alone, without persist_dir or vector_store.")
            context._database = _checked_database(database)
        if index_id is not None:
            if not isinstance(context._database, str):
                raise InputError(
                    "Here index_id names an index in a postgresql:// database. A file holds one "
                    "index; for a persist_dir, give index_id to load_index_from_storage."
                )
            context._database_id = index_id
        if persist_dir is not None:
            context._persisted = _persisted_in(Path(persist_dir).expanduser().absolute())
        return context

    @property
    def docstore(self) -> Chunks:
        """The chunks of all its indexes: `docs`, `get_node(id)` and `get_nodes(ids)`.

        `add_documents(nodes)` holds more in memory. Only those in an index are persisted.
        """
        return Chunks(self)

    def persist(self, persist_dir: Place = "./storage") -> None:
        """Write each index to a file in a folder, all at once, in place of its earlier self."""
        folder = Path(persist_dir).expanduser()
        if not self._open:
            raise InputError("There is no index to persist. Build or load one with this context.")
        for index_id, (kind, store) in self._open.items():
            path = folder / f"{index_id}.{kind}.treadle"
            if path.is_file() and not _is_sqlite(path):
                raise InputError(
                    f"{path} is not a persisted index. Move it, or name another folder."
                )
            is_new = index_id not in self._persisted and path not in self._written
            if is_new and kind != "outside" and _would_empty(store, path):
                raise InputError(
                    f"{folder} holds an index, which this new and empty one would replace. Load "
                    "that with load_index_from_storage, or delete the folder to start again."
                )
            with replacing(path) as draft:
                store.copy_to(draft)
            self._written.add(path)
        loose = set(self._added)
        for _, store in self._open.values():
            loose -= store.get_nodes(list(loose)).keys()
        if loose:
            logger.warning(
                "%d of the docstore's nodes are in no index, so they were not persisted. "
                "To keep them, make SummaryIndex(nodes, storage_context=...).",
                len(loose),
            )


def create_store(
    context: StorageContext, kind: Kind, model_name: str | None
) -> tuple[str, IndexStore]:
    """A new index's id and store."""
    if context._database and kind != "vector":
        raise InputError("A database holds a VectorStoreIndex. Persist a SummaryIndex instead.")
    if isinstance(context._database, str):
        store = PostgresStore(context._database, context._database_id, model_name)
        context._open[context._database_id] = kind, store
        return context._database_id, store
    taken = () if context._database else context._open.keys() | context._persisted.keys()
    names = (kind if number == 1 else f"{kind}-{number}" for number in count(1))
    index_id = next(name for name in names if name not in taken)
    context._open[index_id] = kind, SQLiteStore(context._database, model_name)
    return index_id, context._open[index_id][1]


def find_index(context: StorageContext, index_id: str | None) -> tuple[str, Kind]:
    """The id and kind of the index to load."""
    if isinstance(context._database, str):
        return context._database_id if index_id is None else index_id, "vector"
    kinds = {name: kind for name, (kind, _) in (context._persisted | context._open).items()}
    if not kinds and context._database and context._database.exists():
        kinds = {"vector": "vector"}
    if not kinds:
        raise NotPersisted(
            "This storage holds no index. Give StorageContext.from_defaults the persist_dir "
            "that one was persisted to."
        )
    if index_id is None and len(kinds) == 1:
        (index_id,) = kinds
    if index_id is None or index_id not in kinds:
        raise InputError(f"Give index_id as one of this storage's indexes: {sorted(kinds)}.")
    return index_id, kinds[index_id]


def load_store(context: StorageContext, index_id: str, model_name: str | None) -> IndexStore:
    """The store of an index that exists, which is opened on first use."""
    if index_id not in context._open:
        if isinstance(context._database, str):
            store = PostgresStore(context._database, index_id, model_name, may_create=False)
            context._open[index_id] = "vector", store
        elif context._database:
            return create_store(context, "vector", model_name)[1]
        else:
            kind, path = context._persisted[index_id]
            context._open[index_id] = kind, SQLiteStore(path, model_name, snapshot=True)
    return context._open[index_id][1]


def rename_index(context: StorageContext, old: str, new: str) -> None:
    """Give an open index another id."""
    if not re.fullmatch(_ID, new):
        raise InputError(f"An index id is 1 to 80 letters, digits, spaces, - or _, not {new!r}.")
    if new != old and isinstance(context._database, str):
        raise InputError(
            f"An index in Postgres is named when it is made. Give index_id={new!r} to "
            "VectorStoreIndex.open or StorageContext.from_defaults."
        )
    if new != old and new in context._open:
        raise InputError(f"This storage already has an index {new!r}. Choose another id.")
    context._open[new] = context._open.pop(old)


def _checked_database(database: Place) -> Path | str:
    if is_postgres_url(database):
        return os.fspath(database)
    if url := re.match(r"(\w[\w+]+)://|(postgres(?:ql)?):/", os.fspath(database).strip()):
        raise InputError(
            f"An index can't be kept at that {url[1] or url[2]} URL. Name a file, or give a "
            "string that starts with postgresql://."
        )
    path = Path(database).expanduser().absolute()
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"An index can't be kept at {path}. Name a file in a folder that exists.")
    return path


def _persisted_in(folder: Path) -> dict[str, tuple[Kind, Path]]:
    paths = sorted(folder.glob("*.treadle"), key=os.path.getmtime)  # the newest of an id wins
    found = {
        name[1]: (cast(Kind, name[2]), path)
        for path in paths
        if (name := _PERSISTED.fullmatch(path.name))
    }
    if found:
        return found
    if (folder / "index_store.json").exists():
        raise InputError(
            f"{folder} holds LlamaIndex's JSON storage, which treadle doesn't read. Build the "
            "index again with VectorStoreIndex.from_documents, and persist it to this folder or "
            "another; LlamaIndex's files are kept. If your program builds only when the folder is "
            "missing, rename the folder."
        )
    raise NotPersisted(
        f"There is no persisted index in {folder}. Check the path, or write one there with "
        "index.storage_context.persist(persist_dir=...)."
    )


def _would_empty(store: IndexStore, path: Path) -> bool:
    if not path.is_file() or store.documents() or store.nodes(None):
        return False
    with suppress(sqlite3.Error), closing(sqlite3.connect(path)) as db:
        return bool(db.execute("SELECT 1 FROM chunks LIMIT 1").fetchone())
    return False


def _is_sqlite(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(15) == b"SQLite format 3"
