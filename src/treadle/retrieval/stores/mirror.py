"""What a search scans, kept in memory: the vectors, and the metadata keys that filters name.

A chunk never changes and its id is never used again. So to catch up with the file is to append
the chunks past the last id, and to mark those that are gone.
"""

import json
import sqlite3
from array import array
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.retrieval.filters import FilterCondition, MetadataFilter, MetadataFilters, accepts
from treadle.retrieval.ranking import Floats, Mask, moved

FLOAT = np.dtype("<f4")
_REMEMBERED = 32  # keys, and filters on each


class Mirror:
    """Arrays with a place for each of `ids`. Use it inside a transaction, one thread at a time."""

    def __init__(self) -> None:
        self.ids: NDArray[np.int64] = np.empty(0, np.int64)
        self._alive: Mask = np.empty(0, np.bool_)
        self._data = bytearray()  # grows in place, where an array would be held twice
        self._embedded = array("q")  # the places that have vectors
        self._starts = array("q")  # the first row of each of those
        self._vectors_read = 0
        self._column_of = lru_cache(_REMEMBERED)(lambda key: _Column())

    @property
    def is_mostly_dead(self) -> bool:
        """Whether a fresh mirror would be much smaller."""
        return bool(np.count_nonzero(self._alive) < len(self.ids) * 0.75 - 100)

    def catch_up(self, db: sqlite3.Connection) -> None:
        """Take in the chunks that were added and removed since the last call."""
        new = _ids(db, "WHERE id > ?", self._id_before(len(self.ids)))
        self.ids = np.concatenate([self.ids, new])
        self._alive = np.concatenate([self._alive, np.ones(len(new), np.bool_)])
        if db.execute("SELECT count(*) FROM chunks").fetchone()[0] != self._alive.sum():
            self._alive = np.isin(self.ids, _ids(db, "INDEXED BY chunks_by_document"))

    def cosines(self, db: sqlite3.Connection, vector: Floats) -> Floats:
        """Each chunk's cosine with `vector`: that of its best window, or NaN if it has none."""
        self._read_vectors(db, len(vector))
        cosines = np.full(len(self.ids), np.nan, np.float32)
        # Not BLAS, whose threads spin after each call and starve the rest of the search.
        rows = np.einsum(
            "ij,j->i", np.frombuffer(self._data, FLOAT).reshape(-1, len(vector)), vector
        )
        if len(rows) > len(self._starts):
            rows = np.maximum.reduceat(rows, np.array(self._starts))
        cosines[np.array(self._embedded)] = rows
        return cosines

    def feedback(
        self, vector: Floats, leaders: NDArray[np.intp], places: NDArray[np.intp]
    ) -> Floats:
        """The likeness of the chunks at `places` to `vector`, once it is moved by `leaders`."""
        nearer = moved(vector, *self._windows(leaders, len(vector)))
        windows, starts = self._windows(places, len(vector))
        likeness: Floats = np.maximum.reduceat(np.einsum("ij,j->i", windows, nearer), starts)
        return likeness

    def _windows(self, places: NDArray[np.intp], width: int) -> tuple[Floats, NDArray[np.intp]]:
        """A copy of the vectors of these chunks, which all have some, and each one's first row."""
        rows = np.frombuffer(self._data, FLOAT).reshape(-1, width)
        bounds = np.append(self._starts, len(rows))
        at = np.searchsorted(self._embedded, places)
        sizes = bounds[at + 1] - bounds[at]
        starts = np.cumsum(sizes) - sizes
        return rows[np.repeat(bounds[at] - starts, sizes) + np.arange(sizes.sum())], starts

    def passing(
        self, db: sqlite3.Connection, test: MetadataFilter | MetadataFilters | None
    ) -> Mask:
        """Which chunks are in the index and pass `test`."""
        if isinstance(test, MetadataFilter):
            return self._alive & self._column(db, test.key).passing(test)
        if test is None or not test.filters:
            return self._alive
        join = np.logical_or if test.condition is FilterCondition.OR else np.logical_and
        mask: Mask = join.reduce([self.passing(db, each) for each in test.filters])
        return mask

    def _read_vectors(self, db: sqlite3.Connection, width: int) -> None:
        found = array("q")
        sql = "SELECT chunk, data FROM vectors WHERE chunk > ? ORDER BY chunk"
        for id_, blob in db.execute(sql, [self._id_before(self._vectors_read)]):
            found.append(id_)
            self._starts.append(len(self._data) // (width * FLOAT.itemsize))
            self._data += blob
        self._embedded.extend(np.searchsorted(self.ids, found).tolist())
        self._vectors_read = len(self.ids)

    def _column(self, db: sqlite3.Connection, key: str) -> "_Column":
        column = self._column_of(key)
        if (known := len(column.codes)) < len(self.ids):
            sql = "SELECT id, metadata FROM chunks WHERE id > ?"
            rows = db.execute(sql, [self._id_before(known)])
            codes = {id_: column.code(json.loads(text).get(key)) for id_, text in rows}
            new = [codes.get(id_, 0) for id_ in self.ids[known:].tolist()]
            column.codes = np.concatenate([column.codes, np.array(new, np.int32)])
        return column

    def _id_before(self, place: int) -> int:
        return int(self.ids[place - 1]) if place else 0


class _Column:
    """One key's distinct values and each chunk's code for one, so a filter tests a value once."""

    def __init__(self) -> None:
        self.codes: NDArray[np.int32] = np.empty(0, np.int32)
        self._values: list[Any] = [None]
        self._code_of = {repr(None): 0}
        self._verdicts_of = lru_cache(_REMEMBERED)(lambda test: bytearray())

    def code(self, value: Any) -> int:
        code = self._code_of.setdefault(repr(value), len(self._values))
        if code == len(self._values):
            self._values.append(value)
        return code

    def passing(self, test: MetadataFilter) -> Mask:
        verdicts = self._verdicts_of(repr(test))
        verdicts.extend([accepts(test, value) for value in self._values[len(verdicts) :]])
        return np.frombuffer(bytes(verdicts), np.bool_)[self.codes]


def _ids(db: sqlite3.Connection, clause: str, *values: int) -> NDArray[np.int64]:
    """Chunks' ids in order, fetched as one text, which is several times as quick as row by row."""
    (text,) = db.execute(f"SELECT group_concat(id) FROM chunks {clause}", values).fetchone()
    return np.sort(np.fromstring(text or "", np.int64, sep=","))
