"""What is particular to an index in a SQLite file: its format, and sharing it with a writer."""

import shutil
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from treadle import (
    InputError,
    MetadataFilter,
    MetadataFilters,
    MockEmbedding,
    TextNode,
    VectorStoreIndex,
)
from treadle.retrieval.stores.base import Chunk, SearchRequest
from treadle.retrieval.stores.sqlite import SQLiteStore


@pytest.fixture
def sample(tmp_path, monkeypatch):
    """The committed sample, put where the index of the empty folder `tmp_path/docs` is kept."""
    monkeypatch.setenv("TREADLE_HOME", str(tmp_path / "home"))
    (tmp_path / "docs").mkdir()
    opened(tmp_path)
    (file,) = tmp_path.rglob("*.sqlite")
    return shutil.copy(Path(__file__).parent / "samples/format-1.sqlite", file)


def opened(tmp_path):
    return VectorStoreIndex.for_folder(tmp_path / "docs", MockEmbedding(8))


def test_an_index_of_format_1_opens(sample, tmp_path):
    index = opened(tmp_path)
    coast = MetadataFilters(filters=[MetadataFilter(key="file", value="coast.md")])
    for mode in ("vector", "keyword"):
        retriever = index.as_retriever(filters=coast, vector_store_query_mode=mode)
        (hit,) = retriever.retrieve("lighthouse")
        assert (hit.text, hit.node.end_char_idx) == ("# Coast\n\nThe lighthouse is red.", 31)
    (tmp_path / "docs/new.txt").write_text("A new note.")
    assert index.sync(tmp_path / "docs").removed == 2


def test_a_newer_or_damaged_index_is_refused(sample, tmp_path):
    with closing(sqlite3.connect(sample)) as db:
        db.execute("PRAGMA user_version = 2")
    with pytest.raises(InputError, match="format 2"):
        opened(tmp_path)
    for content in (sample.read_bytes()[:5000], b"Not a database. " * 99):
        sample.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            opened(tmp_path)
        assert sample.read_bytes() == content


def test_a_search_does_not_wait_for_a_write(tmp_path):
    store = SQLiteStore(tmp_path / "index.db", None)
    store.write([Chunk(TextNode(text="word"))], {})
    with ThreadPoolExecutor(2) as pool, closing(sqlite3.connect(tmp_path / "index.db")) as other:
        other.execute("DELETE FROM chunks")  # left open, so the next write queues behind it
        waiting = pool.submit(store.write, [Chunk(TextNode(text="word"))], {})
        for _ in range(20):
            assert (
                len(pool.submit(store.search, SearchRequest("word", None, 5, "keyword")).result(20))
                == 1
            )
        assert not waiting.done()
    waiting.result()


def test_a_small_write_does_not_make_a_search_load_the_vectors_again(tmp_path):
    writer, reader = (SQLiteStore(tmp_path / "index.db", "model") for _ in range(2))
    vectors = np.full((1, 1024), 1 / 32, np.float32)
    writer.write([Chunk(TextNode(id_=str(n)), "", vectors) for n in range(1000)], {})
    search = SearchRequest("word", vectors[0], 1)
    reader.search(search)
    writer.write([Chunk(TextNode(id_="7", text="word"), "", vectors)], {})
    read = []
    reader._reader.db.row_factory = lambda _, row: read.append(row) or row
    assert reader.search(search)[0].node_id == "7"
    assert 0 < len(read) < 20
