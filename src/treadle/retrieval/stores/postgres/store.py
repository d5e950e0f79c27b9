"""An index as a schema of a Postgres database, which processes on many machines can share.

Each writer locks the index's one `treadle_index` row, so they can't deadlock; they cut and
embed before that. Readers see a snapshot and never wait. Any call can be made twice, so one that
loses its connection is made again.
"""

import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import asdict
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from treadle.retrieval.filters import MetadataFilters, as_json
from treadle.retrieval.nodes import NodeWithScore, TextNode
from treadle.retrieval.ranking import Floats
from treadle.retrieval.stores.base import Chunk, FileState, SearchRequest
from treadle.retrieval.stores.docstore import NotPersisted
from treadle.retrieval.stores.postgres.search import Query, searched
from treadle.retrieval.stores.postgres.values import (
    as_jsonb,
    as_terms,
    as_vector,
    condition,
    escaped,
    unescaped,
)
from treadle.retrieval.stores.rows import (
    NODES,
    check_format,
    check_model,
    check_vectors,
    keywords_of,
    node_of,
    row_of,
    whole_characters,
)
from treadle.retrieval.stores.sqlite import SQLiteStore
from treadle.support.errors import InputError
from treadle.support.postgres import Pool, is_outage

if TYPE_CHECKING:
    from treadle.support.postgres import Connection

T = TypeVar("T")

FORMAT = 1
_PATIENCE = 60  # seconds for which a call waits for Postgres to come back
_IDLE = "20s"  # after which Postgres drops a frozen writer, which holds up the others
_START_WRITING = f"""
SET TRANSACTION ISOLATION LEVEL READ COMMITTED;
SET LOCAL idle_in_transaction_session_timeout = '{_IDLE}'
"""
_LOCKS = int.from_bytes(b"trdx")
_BATCH = 500
# Ids have hash indexes, which take any length. A chunk with no vectors has one row with no data.
_SCHEMA = f"""
CREATE TABLE treadle_index (format integer NOT NULL, model text, dimensions integer NOT NULL);
INSERT INTO treadle_index VALUES ({FORMAT}, NULL, 0);
CREATE TABLE files (name text NOT NULL, stamp text NOT NULL, hash text NOT NULL, reason text);
CREATE TABLE documents (id text NOT NULL, hash text NOT NULL, file text, at bigserial PRIMARY KEY);
CREATE TABLE chunks (
    id bigint PRIMARY KEY, filterable jsonb NOT NULL, node_id text NOT NULL, document text,
    metadata text NOT NULL, other_fields text NOT NULL, text text NOT NULL
);
CREATE TABLE keywords (
    chunk bigint PRIMARY KEY, length integer NOT NULL, terms text COLLATE "C" NOT NULL
) WITH (toast_tuple_target = 8160);
CREATE TABLE vectors (
    chunk bigint, part integer, hash text, data vector, PRIMARY KEY (chunk, part)
) WITH (toast_tuple_target = 8160);
CREATE INDEX ON files USING hash (name);
CREATE INDEX ON documents USING hash (id);
CREATE INDEX ON documents USING hash (file);
CREATE INDEX ON chunks USING hash (node_id);
CREATE INDEX ON chunks USING hash (document);
CREATE INDEX ON keywords USING gin (string_to_array(trim(terms), '  '))
    WITH (gin_pending_list_limit = 1024);
CREATE INDEX ON vectors USING hash (hash);
"""
_SETTINGS = """
SELECT set_config('search_path', concat_ws(', ', quote_ident(%(schema)s), (
    SELECT extnamespace::regnamespace FROM pg_extension WHERE extname = 'vector'
)), true), set_config('jit', 'off', true)
"""
_INSERT = """
WITH last AS (SELECT coalesce(max(id), 0) AS id FROM chunks), new_chunks AS (
    INSERT INTO chunks
    SELECT last.id + at, filterable::jsonb, node_id, document, metadata, other_fields, text
    FROM last, unnest(
        %(filterable)b::text[], %(node_id)b::text[], %(document)b::text[], %(metadata)b::text[],
        %(other_fields)b::text[], %(text)b::text[]
    ) WITH ORDINALITY new (filterable, node_id, document, metadata, other_fields, text, at)
), new_keywords AS (
    INSERT INTO keywords SELECT last.id + at, length, terms
    FROM last, unnest(%(length)s::int[], %(terms)b::text[]) WITH ORDINALITY new (length, terms, at)
)
INSERT INTO vectors SELECT last.id + at, part, hash, data::vector
FROM last, unnest(%(at)s::int[], %(part)s::int[], %(hash)b::text[], %(data)b::text[])
    new (at, part, hash, data)
"""
_FILES = "SELECT name, stamp, hash, reason FROM files"


class PostgresStore:
    """The index `index_id` of the database at `url`, which is made if need be and `may_create`.

    It refuses the vectors of any model but `model_name`; None checks nothing.
    """

    def __init__(
        self, url: str, index_id: str, model_name: str | None, may_create: bool = True
    ) -> None:
        if not re.fullmatch(r"\w[\w -]*", index_id) or len(index_id.encode()) > 49:
            raise InputError(
                "An index id in Postgres is letters, digits, spaces, - or _, in 1 to 49 bytes, "
                f"not {index_id!r}."
            )
        self._pool = Pool(url, error=InputError, prepare=_plan_each_time)
        self._schema, self._model_name = f"treadle_index_{index_id}", model_name
        self._name = f"The index {index_id!r} in {self._pool.name}"
        with self._pool.connection() as db:  # not retried, so that a wrong address is told at once
            if not self._exists(db):
                if not may_create:
                    raise NotPersisted(
                        f"{self._name} does not exist. Check its index_id, or make it with "
                        "VectorStoreIndex.open."
                    )
                self._create(db)
        self._read(self._dimensions)

    def sole_writer(self) -> AbstractContextManager[object]:
        import psycopg

        def locked() -> "Connection":
            try:
                db = self._pool.connect()
                db.execute("SELECT pg_advisory_lock(%s, hashtext(%s))", [_LOCKS, self._schema])
            except psycopg.Error as error:
                raise self._pool.explain(error) from error
            return db

        return closing(_retried(locked))

    def files(self) -> dict[str, FileState]:
        return {row[0]: FileState(*row) for row in self._rows(_FILES)}

    def documents(self) -> dict[str, list[str]]:
        def read(query: Query) -> dict[str, list[str]]:
            rows = query("SELECT id FROM documents ORDER BY at")
            found: dict[str, list[str]] = {id_: [] for (id_,) in rows}
            sql = "SELECT document, node_id FROM chunks WHERE document IS NOT NULL ORDER BY id"
            for document, node_id in query(sql):
                found.setdefault(document, []).append(node_id)
            return found

        return self._read(read)

    def file_documents(self, name: str) -> list[str]:
        sql = "SELECT id FROM documents WHERE file = %(name)s ORDER BY at"
        return [id_ for (id_,) in self._rows(sql, name=name)]

    def document_hash(self, id_: str) -> str | None:
        rows = self._rows("SELECT hash FROM documents WHERE id = %(id)s", id=id_)
        return rows[0][0] if rows else None

    def nodes(self, filters: MetadataFilters | None = None) -> list[TextNode]:
        values: dict[str, Any] = {}
        sql = f"{NODES} WHERE {condition(filters, values)} ORDER BY id"
        return list(map(node_of, self._rows(sql, **values)))

    def get_nodes(self, ids: Sequence[str]) -> dict[str, TextNode]:
        rows = self._rows(f"{NODES} WHERE node_id = ANY(%(ids)s)", ids=list(ids))
        return {row[0]: node_of(row) for row in rows}

    def vectors(self, content_hash: str) -> Floats | None:
        rows = self._rows(
            "SELECT data::real[] FROM vectors "
            "WHERE chunk = (SELECT chunk FROM vectors WHERE hash = %(hash)s LIMIT 1) ORDER BY part",
            hash=content_hash,
        )
        return np.array([data for (data,) in rows], np.float32) if rows else None

    def write(
        self, chunks: Sequence[Chunk], documents: Mapping[str, str], file: FileState | None = None
    ) -> None:
        new = list({chunk.node.id_: chunk for chunk in chunks}.values())
        with whole_characters():
            batches = [_columns(new[at : at + _BATCH]) for at in range(0, len(new), _BATCH)]

        def change(query: Query) -> None:
            self._admit(query, [chunk.vectors for chunk in new if chunk.vectors is not None])
            if file:
                _delete_file(query, file.name)
                sql = "INSERT INTO files VALUES (%(name)s, %(stamp)s, %(hash)s, %(reason)s)"
                query(sql, **asdict(file))
            if documents:
                _delete_documents(query, list(documents))
                query(
                    "INSERT INTO documents (id, hash, file) "
                    "SELECT *, %(file)s FROM unnest(%(ids)s::text[], %(hashes)s::text[])",
                    ids=list(documents),
                    hashes=list(documents.values()),
                    file=file.name if file else None,
                )
            for columns in batches:
                _delete_chunks(query, "node_id", columns["node_id"])
                query(_INSERT, **columns)

        self._write(change)

    def restamp(self, file: FileState) -> None:
        sql = "UPDATE files SET stamp = %(stamp)s WHERE name = %(name)s"
        self._write(lambda query: query(sql, stamp=file.stamp, name=file.name))

    def delete_file(self, name: str) -> None:
        self._write(lambda query: _delete_file(query, name))

    def delete_document(self, id_: str) -> None:
        self._write(lambda query: _delete_documents(query, [id_]))

    def delete_nodes(self, ids: Sequence[str]) -> None:
        self._write(lambda query: _delete_chunks(query, "node_id", list(ids)))

    def copy_to(self, file: Path) -> None:
        def copy(query: Query) -> None:
            ((model,),) = query("SELECT model FROM treadle_index")
            with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
                draft = SQLiteStore(Path(folder, "index"), model)
                _copy(query, draft)
                draft.copy_to(file)

        self._read(copy)

    def search(self, search: SearchRequest) -> list[NodeWithScore]:
        def read(query: Query) -> list[NodeWithScore]:
            dimensions = self._dimensions(query)
            if search.vector is not None:
                check_vectors(self._name, dimensions, search.vector)
            return searched(query, search)

        return self._read(read)

    def _dimensions(self, query: Query) -> int:
        """The size of the stored vectors, or 0 before the first. Another model's are refused."""
        ((model, size),) = query("SELECT model, dimensions FROM treadle_index")
        check_model(self._name, model, self._model_name)
        return int(size)

    def _admit(self, query: Query, vectors: list[Floats]) -> None:
        """Check new vectors. The index's first ones fix its model."""
        size = stored = self._dimensions(query)
        for each in vectors:
            check_vectors(self._name, size, each)
            size = each.shape[1]
        if size != stored:
            sql = "UPDATE treadle_index SET model = %(model)s, dimensions = %(size)s"
            query(sql, model=self._model_name, size=size)

    def _exists(self, db: "Connection") -> bool:
        return bool(_query(db, "SELECT 1 FROM pg_namespace WHERE nspname = %(s)s", s=self._schema))

    def _create(self, db: "Connection") -> None:
        import psycopg

        with db.transaction():
            db.execute(_START_WRITING)
            db.execute("SELECT pg_advisory_xact_lock(%s::bigint)", [_LOCKS])
            if self._exists(db):
                return
            try:
                db.execute("CREATE EXTENSION IF NOT EXISTS vector")
            except (psycopg.ProgrammingError, psycopg.NotSupportedError) as error:
                raise InputError(
                    f"{self._name} needs the pgvector extension: {error.diag.message_primary}. "
                    "Install pgvector on the server, and have a superuser run "
                    "`CREATE EXTENSION vector` in that database."
                ) from error
            db.execute(f'CREATE SCHEMA "{self._schema}"')
            db.execute(_SETTINGS, {"schema": self._schema})
            db.execute(_SCHEMA)

    def _rows(self, sql: str, **values: Any) -> list[tuple[Any, ...]]:
        return self._read(lambda query: query(sql, **values))

    def _read(self, work: Callable[[Query], T]) -> T:
        return self._transact(work, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY")

    def _write(self, work: Callable[[Query], T]) -> T:
        return self._transact(work, _START_WRITING, "FOR UPDATE")

    def _transact(self, work: Callable[[Query], T], start: str, lock: str = "") -> T:
        import psycopg

        def attempt() -> T:
            with whole_characters(), self._pool.connection() as db, db.transaction():
                db.execute(start)
                db.execute(_SETTINGS, {"schema": self._schema})
                try:
                    ((found,),) = _query(db, f"SELECT format FROM treadle_index {lock}")
                except psycopg.errors.UndefinedTable as error:
                    raise InputError(
                        f"{self._name} was deleted, or this user may not use its schema "
                        f'"{self._schema}". Open it again, or grant USAGE on that.'
                    ) from error
                check_format(self._name, found, FORMAT)
                return work(partial(_query, db))

        return _retried(attempt)


def _plan_each_time(db: "Connection") -> None:
    db.prepare_threshold = None  # a plan made while the index was small would be slow later


def _retried(attempt: Callable[[], T]) -> T:
    """What `attempt` gives, once it keeps its connection to the end."""
    deadline = None
    while True:
        try:
            return attempt()
        except InputError as error:
            was_frozen = getattr(error.__cause__, "sqlstate", None) == "25P03"
            deadline = deadline or time.monotonic() + _PATIENCE
            if not (was_frozen or is_outage(error.__cause__)) or time.monotonic() > deadline:
                raise
        time.sleep(0.25)


def _query(db: "Connection", sql: str, /, **values: Any) -> list[tuple[Any, ...]]:
    cursor = db.execute(sql, {name: escaped(each) for name, each in values.items()}, binary=True)
    return [tuple(map(unescaped, row)) for row in cursor.fetchall()] if cursor.description else []


def _columns(chunks: Sequence[Chunk]) -> dict[str, list[Any]]:
    """The parameters of `_INSERT`."""
    texts = iter(as_terms([text for chunk in chunks for text in keywords_of(chunk.node)]))
    rows: list[list[Any]] = []
    windows: list[list[Any]] = []
    for at, (chunk, lead, body) in enumerate(zip(chunks, texts, texts, strict=True), 1):
        row, length = row_of(chunk.node), (lead.count(" ") + body.count(" ")) // 2
        rows.append([*row, as_jsonb(as_json(chunk.node.metadata)), length, f"{lead} | {body}"])
        if chunk.vectors is None:
            windows.append([at, 0, None, None])
        else:
            parts = enumerate(map(as_vector, chunk.vectors))
            windows += ([at, part, chunk.hash, data] for part, data in parts)
    names = "node_id document metadata other_fields text filterable length terms at part hash data"
    columns = [*zip(*rows, strict=True), *zip(*windows, strict=True)]
    return dict(zip(names.split(), map(list, columns), strict=True))


def _delete_chunks(query: Query, column: str, ids: list[str]) -> None:
    sql = f"DELETE FROM chunks WHERE {column} = ANY(%(ids)s) RETURNING id"
    gone = [id_ for (id_,) in query(sql, ids=ids)]
    for table in ("keywords", "vectors") if gone else ():
        query(f"DELETE FROM {table} WHERE chunk = ANY(%(gone)s)", gone=gone)


def _delete_documents(query: Query, ids: list[str]) -> None:
    rows = query("DELETE FROM documents WHERE id = ANY(%(ids)s) RETURNING file", ids=ids)
    if names := [name for (name,) in rows if name is not None]:  # so that a sync restores them
        query("UPDATE files SET stamp = '', hash = '' WHERE name = ANY(%(names)s)", names=names)
    _delete_chunks(query, "document", ids)


def _delete_file(query: Query, name: str) -> None:
    query("DELETE FROM files WHERE name = %(name)s", name=name)
    if rows := query("DELETE FROM documents WHERE file = %(name)s RETURNING id", name=name):
        _delete_chunks(query, "document", [id_ for (id_,) in rows])


def _copy(query: Query, copy: SQLiteStore) -> None:
    files = {row[0]: FileState(*row) for row in query(_FILES)}
    documents = query("SELECT file, id, hash FROM documents ORDER BY at")
    for name, rows in groupby(documents, lambda row: row[0]):  # a file's are written together
        copy.write([], {id_: content for _, id_, content in rows}, files.pop(name, None))
    for file in files.values():
        copy.write([], {}, file)
    ids = [id_ for (id_,) in query("SELECT id FROM chunks ORDER BY id")]
    for at in range(0, len(ids), _BATCH):
        batch = ids[at : at + _BATCH]
        nodes = query(f"{NODES} WHERE id = ANY(%(ids)s) ORDER BY id", ids=batch)
        vectors = query(
            "SELECT min(hash), array_agg(data::real[] ORDER BY part) FILTER (WHERE data NOTNULL) "
            "FROM vectors WHERE chunk = ANY(%(ids)s) GROUP BY chunk ORDER BY chunk",
            ids=batch,
        )
        chunks = [
            Chunk(node_of(row), content or "", data and np.array(data, np.float32))
            for row, (content, data) in zip(nodes, vectors, strict=True)
        ]
        copy.write(chunks, {})
