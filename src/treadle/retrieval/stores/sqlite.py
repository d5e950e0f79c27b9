"""An index as one SQLite file: files, documents, chunks, their keywords and their vectors."""

import sqlite3
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import astuple
from pathlib import Path

import numpy as np
from filelock import FileLock

from treadle.retrieval.filters import MetadataFilters
from treadle.retrieval.keywords import query_phrases, query_terms
from treadle.retrieval.nodes import NodeWithScore, TextNode
from treadle.retrieval.ranking import Floats, Mask
from treadle.retrieval.stores.base import Chunk, FileState, SearchRequest
from treadle.retrieval.stores.mirror import FLOAT, Mirror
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
from treadle.retrieval.stores.scoring import as_hits, depth, ranked
from treadle.support.errors import InputError

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"trdx")
TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M*'"
_SCHEMA = f"""
PRAGMA journal_mode = WAL;
BEGIN;
CREATE TABLE model (name TEXT NOT NULL, dimensions INTEGER NOT NULL);
CREATE TABLE files (name TEXT PRIMARY KEY, stamp TEXT NOT NULL, hash TEXT NOT NULL, reason TEXT);
CREATE TABLE documents (
    id TEXT PRIMARY KEY, hash TEXT NOT NULL, file TEXT REFERENCES files ON DELETE CASCADE
);
CREATE TABLE chunks (
    id INTEGER PRIMARY KEY AUTOINCREMENT, node_id TEXT NOT NULL UNIQUE, document TEXT,
    metadata TEXT NOT NULL, other_fields TEXT NOT NULL, text TEXT NOT NULL
);
CREATE TABLE vectors (
    chunk INTEGER PRIMARY KEY REFERENCES chunks ON DELETE CASCADE,
    hash TEXT NOT NULL, data BLOB NOT NULL
);
CREATE VIRTUAL TABLE keywords USING fts5(
    lead, body, tokenize = "{TOKENIZER}"
);
CREATE INDEX documents_by_file ON documents (file);
CREATE INDEX chunks_by_document ON chunks (document);
CREATE INDEX vectors_by_hash ON vectors (hash);
CREATE TRIGGER drop_chunks AFTER DELETE ON documents
    BEGIN DELETE FROM chunks WHERE document = old.id; END;
CREATE TRIGGER drop_keywords AFTER DELETE ON chunks
    BEGIN DELETE FROM keywords WHERE rowid = old.id; END;
PRAGMA application_id = {_APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class _LockedConnection:
    """A connection, and the lock that lets one thread use it at a time."""

    def __init__(self, target: Path | str) -> None:
        self.lock = threading.Lock()
        self.connect(target)

    def connect(self, target: Path | str, copied: sqlite3.Connection | None = None) -> None:
        db = sqlite3.connect(
            target,
            timeout=60,
            isolation_level=None,
            check_same_thread=False,
            uri=isinstance(target, str),
        )
        weakref.finalize(self, db.close)
        if copied:
            copied.backup(db)
        db.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = NORMAL;")
        db.execute("PRAGMA cache_size = -32000")  # kB: room for what BM25 reads on every query
        self.db = db


class SQLiteStore:
    """The `IndexStore` at `path`, or in memory. Safe across threads and processes.

    It refuses the vectors of any model but `model_name`; None checks nothing. A `snapshot` never
    changes its file: the first write moves it to a private copy.
    """

    def __init__(self, path: Path | None, model_name: str | None, snapshot: bool = False) -> None:
        self._path = None if snapshot else path
        self._model_name, self._is_snapshot = model_name, snapshot
        self._name = f"The index {path}" if path else "The index"
        self._mirror: Mirror | None = None
        self._mirrored: tuple[int, int] | None = None
        with self._explained():
            if path and snapshot:
                self._writer = _LockedConnection(f"{path.absolute().as_uri()}?mode=ro&immutable=1")
            else:
                self._writer = _LockedConnection(path or ":memory:")
                self._create()
            # With a connection of their own, searches never wait for a write.
            self._reader = _LockedConnection(self._path) if self._path else self._writer
        with self._reading() as db:
            self._check_format(db)
            self._dimensions(db)

    def sole_writer(self) -> AbstractContextManager[object]:
        return FileLock(f"{self._path}-lock") if self._path else nullcontext()

    def files(self) -> dict[str, FileState]:
        with self._reading() as db:
            rows = db.execute("SELECT name, stamp, hash, reason FROM files")
            return {row[0]: FileState(*row) for row in rows}

    def documents(self) -> dict[str, list[str]]:
        with self._reading() as db:
            rows = db.execute("SELECT id FROM documents ORDER BY rowid")
            found: dict[str, list[str]] = {id_: [] for (id_,) in rows}
            sql = "SELECT document, node_id FROM chunks WHERE document NOT NULL ORDER BY id"
            for document, node_id in db.execute(sql):
                found.setdefault(document, []).append(node_id)
            return found

    def file_documents(self, name: str) -> list[str]:
        with self._reading() as db:
            return [id_ for (id_,) in db.execute("SELECT id FROM documents WHERE file = ?", [name])]

    def document_hash(self, id_: str) -> str | None:
        with self._reading() as db:
            row = db.execute("SELECT hash FROM documents WHERE id = ?", [id_]).fetchone()
            return row[0] if row else None

    def nodes(self, filters: MetadataFilters | None = None) -> list[TextNode]:
        with self._reading() as db:
            nodes = map(node_of, db.execute(f"{NODES} ORDER BY id"))
            return [node for node in nodes if not filters or filters.matches(node.metadata)]

    def get_nodes(self, ids: Sequence[str]) -> dict[str, TextNode]:
        with self._reading() as db:
            rows = (db.execute(f"{NODES} WHERE node_id = ?", [id_]).fetchone() for id_ in ids)
            return {row[0]: node_of(row) for row in rows if row}

    def vectors(self, content_hash: str) -> Floats | None:
        with self._reading() as db:
            row = db.execute("SELECT data FROM vectors WHERE hash = ?", [content_hash]).fetchone()
            return np.frombuffer(row[0], FLOAT).reshape(-1, self._dimensions(db)) if row else None

    def write(
        self, chunks: Sequence[Chunk], documents: Mapping[str, str], file: FileState | None = None
    ) -> None:
        rows = {each.node.id_: (row_of(each.node), keywords_of(each.node), each) for each in chunks}
        with self._writing() as db:
            if file:
                db.execute("DELETE FROM files WHERE name = ?", [file.name])
                db.execute("INSERT INTO files VALUES (?, ?, ?, ?)", astuple(file))
            for id_, content_hash in documents.items():
                _delete_document(db, id_)
                document = [id_, content_hash, file.name if file else None]
                db.execute("INSERT INTO documents VALUES (?, ?, ?)", document)
            _delete_nodes(db, list(rows))
            terms = []
            for row, keywords, chunk in rows.values():
                at = db.execute("INSERT INTO chunks VALUES (NULL, ?, ?, ?, ?, ?)", row).lastrowid
                terms.append([at, *keywords])
                if chunk.vectors is not None:
                    if not self._fits(db, chunk.vectors):
                        model = [self._model_name or "", chunk.vectors.shape[1]]
                        db.execute("INSERT INTO model VALUES (?, ?)", model)
                    data = chunk.vectors.astype(FLOAT).tobytes()
                    db.execute("INSERT INTO vectors VALUES (?, ?, ?)", [at, chunk.hash, data])
            # Together, since other statements between them can make FTS5 flush its buffer.
            db.executemany("INSERT INTO keywords (rowid, lead, body) VALUES (?, ?, ?)", terms)

    def restamp(self, file: FileState) -> None:
        with self._writing() as db:
            db.execute("UPDATE files SET stamp = ? WHERE name = ?", [file.stamp, file.name])

    def delete_file(self, name: str) -> None:
        with self._writing() as db:
            db.execute("DELETE FROM files WHERE name = ?", [name])

    def delete_document(self, id_: str) -> None:
        with self._writing() as db:
            _delete_document(db, id_)

    def delete_nodes(self, ids: Sequence[str]) -> None:
        with self._writing() as db:
            _delete_nodes(db, ids)

    def copy_to(self, file: Path) -> None:
        with self._writer.lock, self._explained(), closing(sqlite3.connect(file)) as copy:
            self._writer.db.backup(copy)
            copy.execute("PRAGMA journal_mode = DELETE")

    def search(self, search: SearchRequest) -> list[NodeWithScore]:
        with self._reading() as db, self._current_mirror(db) as mirror:
            kept = mirror.passing(db, search.filters)
            cosine = np.full(len(kept), np.nan, np.float32)
            if search.vector is not None and self._fits(db, search.vector):
                cosine = mirror.cosines(db, search.vector)
            bm25, exact = (
                _bm25(db, mirror, match, kept, depth(search)) for match in _matches(db, search)
            )
            places, scores = ranked(search, kept, cosine, bm25, exact, mirror.feedback)
            sql = f"{NODES} WHERE id = ?"
            rows = (db.execute(sql, [id_]).fetchone() for id_ in mirror.ids[places].tolist())
            return as_hits(map(node_of, rows), scores, cosine[places])

    @contextmanager
    def _current_mirror(self, db: sqlite3.Connection) -> Iterator[Mirror]:
        """The mirror, caught up. One that Ctrl-C or an error may have left halfway is dropped."""
        self._dimensions(db)  # as the first read, this fixes what the transaction sees
        version = (_pragma(db, "data_version"), db.total_changes)
        mirror, self._mirror = self._mirror, None
        if mirror and version != self._mirrored:
            mirror.catch_up(db)
        if mirror is None or mirror.is_mostly_dead:
            mirror = Mirror()
            mirror.catch_up(db)
        yield mirror
        self._mirror, self._mirrored = mirror, version

    def _dimensions(self, db: sqlite3.Connection) -> int:
        """The size of the stored vectors, or 0 before the first. Another model's are refused."""
        name, size = db.execute("SELECT name, dimensions FROM model").fetchone() or ("", 0)
        check_model(self._name, name, self._model_name)
        return int(size)

    def _fits(self, db: sqlite3.Connection, vectors: Floats) -> bool:
        """Whether there are stored vectors to compare these with. A wrong one is refused."""
        check_vectors(self._name, stored := self._dimensions(db), vectors)
        return bool(stored)

    def _create(self) -> None:
        db, any_table = self._writer.db, "SELECT 1 FROM sqlite_master"
        if not db.execute(any_table).fetchall():
            with self.sole_writer():
                if not db.execute(any_table).fetchall():
                    db.executescript(_SCHEMA)

    def _check_format(self, db: sqlite3.Connection) -> None:
        if _pragma(db, "application_id") != _APPLICATION_ID:
            raise InputError(f"{self._name} was not written by treadle. Move it away.")
        check_format(self._name, _pragma(db, "user_version"), FORMAT)

    @contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        with self._reader.lock, self._explained(), self._reader.db as db:
            db.execute("BEGIN")
            yield db

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._writer.lock, self._explained():
            if self._is_snapshot:
                self._writer.connect("", copied=self._writer.db)
                self._is_snapshot, self._mirrored = False, None
            with self._writer.db as db:
                db.execute("BEGIN IMMEDIATE")
                yield db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with whole_characters():
                yield
        except sqlite3.ProgrammingError:  # the call is wrong, and the file is sound
            raise
        except sqlite3.OperationalError as error:
            raise InputError(
                f"{self._name} can't be used: {error}. Check that its disk is writable and has "
                "room; what was indexed is kept."
            ) from error
        except sqlite3.DatabaseError as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_NOTADB:
                raise InputError(
                    f"{self._name} is damaged, or is not an index. Move it away, or name another."
                ) from error
            raise InputError(
                f"{self._name} is damaged: {error}. Delete it, and it will be built anew."
            ) from error


def _matches(db: sqlite3.Connection, search: SearchRequest) -> tuple[str, str]:
    """FTS5's queries for any of the search's terms, and for all of its phrases."""
    if search.mode == "vector":
        return "", ""
    terms = " OR ".join(f'"{term}"' for term in query_terms(search.text))
    phrases = query_phrases(search.text)
    for words in map(str.split, phrases):
        # A long phrase costs as much to look for as all its terms, and is seldom there.
        sql, start = "SELECT 1 FROM keywords WHERE keywords MATCH ? LIMIT 1", " ".join(words[:6])
        if len(words) > 12 and not db.execute(sql, [f'"{start}"']).fetchone():
            return terms, ""
    return terms, " AND ".join(f'body: "{phrase}"' for phrase in phrases)


def _bm25(db: sqlite3.Connection, mirror: Mirror, match: str, kept: Mask, count: int) -> Floats:
    """A score for each chunk: above 0 for the best matches among the `kept`, and else 0."""
    scores = np.zeros(len(kept), np.float32)
    if not (match and len(ids := mirror.ids[kept])):
        return scores
    flags = np.zeros(ids[-1] - ids[0] + 1, np.uint8)
    flags[ids - ids[0]] = 1
    rows = db.execute(
        "SELECT rowid, -bm25(keywords) AS score FROM keywords WHERE keywords MATCH ?1 "
        "AND rowid BETWEEN ?2 AND ?3 AND substr(?4, rowid - ?2 + 1, 1) = x'01' "
        "ORDER BY score DESC, rowid LIMIT ?5",
        [match, int(ids[0]), int(ids[-1]), flags.data, min(count, len(ids))],
    ).fetchall()
    if rows:
        found, values = zip(*rows, strict=True)
        scores[np.searchsorted(mirror.ids, found)] = values
    return scores


def _delete_document(db: sqlite3.Connection, id_: str) -> None:
    db.execute(  # so that the next sync restores it
        "UPDATE files SET stamp = '', hash = '' "
        "WHERE name = (SELECT file FROM documents WHERE id = ?)",
        [id_],
    )
    db.execute("DELETE FROM chunks WHERE document = ?", [id_])
    db.execute("DELETE FROM documents WHERE id = ?", [id_])


def _delete_nodes(db: sqlite3.Connection, ids: Sequence[str]) -> None:
    db.executemany("DELETE FROM chunks WHERE node_id = ?", [[id_] for id_ in ids])


def _pragma(db: sqlite3.Connection, name: str) -> int:
    return int(db.execute(f"PRAGMA {name}").fetchone()[0])
