"""An index in Postgres, as its users hold it. test_stores.py has the contract of its store."""

import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from treadle import (
    Document,
    InputError,
    MetadataFilter,
    MetadataFilters,
    MockEmbedding,
    StorageContext,
    TextNode,
    VectorStoreIndex,
    load_index_from_storage,
)
from treadle.retrieval.ranking import unit
from treadle.retrieval.stores.base import Chunk, SearchRequest
from treadle.retrieval.stores.postgres import store as postgres_store
from treadle.retrieval.stores.sqlite import SQLiteStore

from ..services import free_port, sql

MODEL = MockEmbedding(8)
WORKER = """
import sys
import psycopg
from treadle import Document, MockEmbedding, VectorStoreIndex

url, me = sys.argv[1:]
print(flush=True)
input()
index = VectorStoreIndex.open(url, MockEmbedding(8))
for n in range(10):
    index.insert(Document(text=f"Own {me} {n}.", id_=f"{me}.{n}"))
    index.insert(Document(text=f"Shared {n}.", id_=f"shared {(n + int(me)) % 3}"))
"""


def opened(url, **options):
    return VectorStoreIndex.open(url, MODEL, **options)


def texts(index, query="bees"):
    return sorted(hit.text for hit in index.as_retriever(similarity_top_k=99).retrieve(query))


def loaded(index_id=None, **storage):
    context = StorageContext.from_defaults(**storage)
    return load_index_from_storage(context, index_id, embed_model=MODEL)


@pytest.mark.parametrize("version", range(1, postgres_store.FORMAT + 1))
def test_a_stored_index_opens(postgres_url, tmp_path, version):
    sql(postgres_url, (Path(__file__).parent / f"samples/format-{version}.sql").read_text("utf-8"))
    index = opened(postgres_url)
    coast = MetadataFilters(filters=[MetadataFilter(key="file", value="coast.md")])
    for mode in ("vector", "keyword"):
        retriever = index.as_retriever(filters=coast, vector_store_query_mode=mode)
        assert [hit.text for hit in retriever.retrieve("lighthouse")] == ["The lighthouse is red."]
    (tmp_path / "hive.md").write_text("Bees keep the hive warm.")
    assert index.sync(tmp_path).removed == 1
    assert texts(index) == ["Bees keep the hive warm."]


def test_hits_and_scores_are_those_of_sqlite(postgres_url):
    draw, normal = random.Random(0), np.random.default_rng(0).standard_normal
    words = ["the", "running", "東京", "café", *(f"w{n}" for n in range(200))]

    def text(length):
        return " ".join(draw.choices(words, [1 / n for n in range(1, 205)], k=length))

    def chunk(n):
        metadata = {"team": n % 4, "title": text(2)}
        node = TextNode(id_=str(n), text=text(draw.randrange(30)), metadata=metadata)
        return Chunk(node, "", unit(normal((1 + n % 3, 8), np.float32)))

    stores = [SQLiteStore(None, "m"), postgres_store.PostgresStore(postgres_url, "same", "m")]
    chunks = [chunk(n) for n in range(2500)]
    for store in stores:
        store.write(chunks, {})
    for at in range(36):
        mode = ["hybrid", "keyword", "vector"][at % 3]
        vector = None if mode == "keyword" else unit(normal(8, np.float32))
        ours = MetadataFilters(filters=[MetadataFilter(key="team", value=1)] * (at % 2))
        search = SearchRequest(text(1 + at % 5), vector, 10, mode, draw.uniform(0.2, 0.8), ours)
        expected, found = (store.search(search) for store in stores)
        assert [hit.node for hit in found] == [hit.node for hit in expected] != []
        scores = [[hit.score for hit in hits] for hits in (found, expected)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def test_named_indexes_keep_apart_from_each_other_and_from_other_tables(postgres_url):
    sql(postgres_url, "CREATE TABLE chunks AS SELECT 'mine' AS text")
    for name in ("a", "A", "Größe 2-b"):
        context = StorageContext.from_defaults(database=postgres_url, index_id=name)
        VectorStoreIndex.from_documents([Document(text=name)], context, embed_model=MODEL)
    assert texts(opened(postgres_url)) == []
    assert texts(opened(postgres_url, index_id="a")) == ["a"]
    assert texts(loaded("A", database=postgres_url)) == ["A"]
    with pytest.raises(FileNotFoundError, match=r"'b'.*does not exist"):
        loaded("b", database=postgres_url)
    index = opened(postgres_url, index_id="a")
    with pytest.raises(InputError, match="index_id='c'"):
        index.set_index_id("c")
    sql(postgres_url, "DROP SCHEMA treadle_index_a CASCADE")
    with pytest.raises(InputError, match="was deleted"):
        index.insert(Document(text="Lost."))
    assert sql(postgres_url, "TABLE chunks") == [("mine",)]


@pytest.mark.parametrize("index_id", ["", 'a"b', "é" * 25])
def test_an_id_that_postgres_cannot_keep_is_refused(index_id):
    with pytest.raises(InputError, match="1 to 49 bytes"):
        opened("postgresql://127.0.0.1/db", index_id=index_id)


def test_a_file_takes_no_index_id(tmp_path):
    with pytest.raises(InputError, match="A file holds one"):
        opened(tmp_path / "index.db", index_id="a")


def test_a_synced_folder_is_persisted_with_what_sync_knows(postgres_url, tmp_path):
    notes, index = tmp_path / "notes", opened(postgres_url)
    notes.mkdir()
    for name in ("a.txt", "b.txt", "c.txt", "bad.pdf"):
        Path(notes, name).write_text(f"About {name}")
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(lambda each: each.sync(notes), [index, opened(postgres_url)]))
    assert sorted(report.added for report in reports) == [0, 3]
    Path(notes, "a.txt").write_text("Changed.")
    Path(notes, "b.txt").unlink()
    report = index.sync(notes)
    assert (report.updated, report.removed, report.unchanged, len(report.skipped)) == (1, 1, 1, 1)
    index.storage_context.persist(tmp_path / "storage")
    copy = loaded(persist_dir=tmp_path / "storage")
    assert texts(copy) == texts(index) == ["About c.txt", "Changed."]
    assert (copy.ref_doc_info, copy.sync(notes).unchanged) == (index.ref_doc_info, 2)


def test_processes_fill_an_index_that_does_not_exist_yet(postgres_url):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", WORKER, postgres_url]
    workers = [subprocess.Popen([*command, str(n)], **pipes) for n in range(3)]
    for worker in workers:
        worker.stdout.readline()
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda worker: worker.communicate("\n"), workers))
    assert [worker.returncode for worker in workers] == [0] * 3
    index = opened(postgres_url)
    assert len(index.ref_doc_info) == len(texts(index)) == 33


def test_a_write_and_a_search_wait_out_a_restart(postgres, postgres_url):
    index = opened(postgres_url)
    index.insert(Document(text="Before."))
    postgres.stop()
    with ThreadPoolExecutor(2) as pool:
        write, search = (
            pool.submit(index.insert, Document(text="During.")),
            pool.submit(texts, index),
        )
        postgres.start()
    assert (write.result(), search.result()[0]) == (None, "Before.")
    assert texts(index) == ["Before.", "During."]


def test_a_frozen_writer_gives_way_and_writes_again(postgres_url, monkeypatch):
    index, other = opened(postgres_url), opened(postgres_url)
    admit, frozen = postgres_store.PostgresStore._admit, []

    def freeze_once(*args):
        if not frozen:
            frozen.append(True)
            monkeypatch.undo()
            other.insert(Document(text="First."))
        admit(*args)

    monkeypatch.setattr(postgres_store, "_IDLE", "300ms")
    monkeypatch.setattr(postgres_store.PostgresStore, "_admit", freeze_once)
    index.insert(Document(text="Second."))
    assert [node.text for node in index.docstore.docs.values()] == ["First.", "Second."]


def test_a_user_who_may_only_read_can_search(postgres, postgres_url):
    opened(postgres_url).insert(Document(text="Bees."))
    sql(
        postgres_url,
        f"CREATE ROLE searcher LOGIN PASSWORD '{postgres.password}';"
        "GRANT USAGE ON SCHEMA treadle_index_vector TO searcher;"
        "GRANT SELECT ON ALL TABLES IN SCHEMA treadle_index_vector TO searcher",
    )
    index = opened(postgres_url.replace("treadle:", "searcher:"))
    assert texts(index) == ["Bees."]
    with pytest.raises(InputError, match="permission denied"):
        index.insert(Document(text="Wasps."))


def test_each_refusal_gives_its_fix_and_no_password(postgres, postgres_url):
    def refusal(url, model=MODEL):
        with pytest.raises(InputError) as caught:
            VectorStoreIndex.open(url, model)
        assert postgres.password not in f"{caught.value} {caught.value.__cause__}"
        return str(caught.value)

    sql(postgres_url, f"CREATE ROLE indexer LOGIN PASSWORD '{postgres.password}'")
    assert "CREATE EXTENSION vector" in refusal(postgres_url.replace("treadle:", "indexer:"))
    assert "is running" in refusal(postgres_url.replace(str(postgres.port), str(free_port())))
    assert "createdb" in refusal(f"{postgres_url}_absent")
    assert "a string that starts" in refusal(Path(postgres_url))
    opened(postgres_url).insert(Document(text="Bees."))
    assert "embedding model" in refusal(postgres_url, MockEmbedding(4))
    sql(postgres_url, "UPDATE treadle_index_vector.treadle_index SET format = 2")
    assert "has format 2" in refusal(postgres_url)
