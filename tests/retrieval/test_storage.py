import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from treadle import (
    Document,
    InputError,
    MockEmbedding,
    SentenceSplitter,
    Settings,
    SimpleDocumentStore,
    StorageContext,
    SummaryIndex,
    TextNode,
    VectorStoreIndex,
    load_index_from_storage,
)

DOCUMENTS = [Document(text="The moon pulls the sea.", id_="sea"), Document(text="Bees.", id_="bee")]


@pytest.fixture(autouse=True)
def in_a_folder_with_a_mock_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Settings.override(embed_model=MockEmbedding(16)):
        yield


def load(folder="storage", **keywords):
    return load_index_from_storage(StorageContext.from_defaults(persist_dir=folder), **keywords)


def texts(index):
    return sorted(hit.text for hit in index.as_retriever(similarity_top_k=99).retrieve("moon"))


@pytest.mark.parametrize("kind", [VectorStoreIndex, SummaryIndex])
def test_changes_to_a_loaded_index_reach_its_folder_only_by_persist(kind):
    built = kind.from_documents(DOCUMENTS)
    built.storage_context.persist()
    index, bystander = load(), load()
    retriever = index.as_retriever(similarity_top_k=9)
    assert (type(index), texts(index)) == (kind, texts(built))

    index.insert(Document(text="New."))
    index.delete_ref_doc("sea")
    assert {hit.text for hit in retriever.retrieve("moon")} == {"Bees.", "New."}
    assert texts(load()) == texts(built)
    for _ in range(2):
        index.storage_context.persist()
        assert texts(load()) == ["Bees.", "New."]
    assert texts(bystander) == texts(built)
    assert len(list(Path("storage").iterdir())) == 1


def test_an_unchanged_index_is_persisted_onto_the_folder_it_came_from():
    VectorStoreIndex.from_documents(DOCUMENTS).storage_context.persist("a b#?%/c")
    load("a b#?%/c").storage_context.persist("a b#?%/c")
    assert len(texts(load("a b#?%/c"))) == 2


def test_a_loaded_index_keeps_its_cuts_unless_given_another_splitter():
    small = [SentenceSplitter(chunk_size=3)]
    VectorStoreIndex.from_documents(DOCUMENTS, transformations=small).storage_context.persist()
    assert load().refresh_ref_docs(DOCUMENTS) == [False, False]
    assert load(transformations=small).refresh_ref_docs(DOCUMENTS) == [False, False]
    with Settings.override(chunk_size=100):
        assert load().refresh_ref_docs(DOCUMENTS) == [True, True]


def test_several_indexes_share_a_folder_by_id():
    context = StorageContext.from_defaults()
    VectorStoreIndex.from_documents(DOCUMENTS[1:], context).set_index_id("bees")
    summary = SummaryIndex.from_documents(DOCUMENTS, storage_context=context)
    context.persist()
    with pytest.raises(InputError, match=r"index_id.*'bees', 'summary'"):
        load()
    assert (texts(load(index_id="bees")), len(texts(load(index_id="summary")))) == (["Bees."], 2)
    for wrong in ("bees", "../up"):
        with pytest.raises(InputError, match="id"):
            summary.set_index_id(wrong)


def test_another_model_of_the_same_size_is_refused():
    VectorStoreIndex.from_documents(DOCUMENTS).storage_context.persist()
    other = MockEmbedding(16)
    other.model_name = "other"
    with pytest.raises(InputError, match=r"mock-16.*other"):
        load(embed_model=other)


def test_missing_and_foreign_storage_is_explained_and_other_files_are_kept(tmp_path):
    with pytest.raises(FileNotFoundError, match="no persisted index"):
        load()
    (tmp_path / "storage").mkdir()
    (theirs := tmp_path / "storage/index_store.json").write_text("{}")
    with pytest.raises(InputError, match="LlamaIndex's JSON"):
        load()
    context = VectorStoreIndex.from_documents(DOCUMENTS).storage_context
    context.persist()
    with pytest.raises(InputError, match="can't be written"):
        context.persist(theirs)
    assert (len(texts(load())), theirs.read_text()) == (2, "{}")


def test_a_persist_that_is_killed_leaves_the_earlier_index_and_the_next_tidies_up():
    VectorStoreIndex.from_documents(DOCUMENTS).storage_context.persist()
    script = """
import os, signal
from treadle import Document, MockEmbedding, VectorStoreIndex
os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
index = VectorStoreIndex.from_documents([Document(text="x")], embed_model=MockEmbedding(16))
index.storage_context.persist()
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    index = load()
    assert len(texts(index)) == len(list(Path("storage").iterdir())) == 2
    index.storage_context.persist()
    assert [path.suffix for path in Path("storage").iterdir()] == [".treadle"]


def test_a_persist_leaves_the_draft_of_one_that_is_under_way(monkeypatch):
    slow, quick = (VectorStoreIndex.from_documents(DOCUMENTS[:count]) for count in (2, 1))

    def overtaken(_):
        monkeypatch.setattr(os, "fsync", lambda _: None)
        quick.storage_context.persist()

    monkeypatch.setattr(os, "fsync", overtaken)
    slow.storage_context.persist()
    assert len(texts(load())) == 2


def test_an_index_in_a_named_file_takes_each_change_at_once(tmp_path):
    (neighbour := tmp_path / "uv.lock").write_text("mine")
    reader = VectorStoreIndex.open("uv.db")
    VectorStoreIndex.from_documents(DOCUMENTS, StorageContext.from_defaults(database="uv.db"))
    assert len(texts(reader)) == 2
    loaded = load_index_from_storage(StorageContext.from_defaults(database="uv.db"))
    loaded.delete_ref_doc("sea")
    loaded.storage_context.persist()
    assert texts(reader) == texts(load()) == ["Bees."]
    assert neighbour.read_text() == "mine"


@pytest.mark.parametrize("place", ["mysql://me:secret@localhost/db", ".", "no/such.db"])
def test_a_place_that_cannot_hold_an_index_is_refused(place):
    with pytest.raises(InputError, match="Name a file") as caught:
        VectorStoreIndex.open(place)
    assert "secret" not in str(caught.value)


def test_a_contexts_docstore_has_each_chunk_of_its_indexes_once(caplog):
    nodes, context = SentenceSplitter()(DOCUMENTS), StorageContext.from_defaults()
    context.docstore.add_documents(nodes)
    assert context.docstore.get_node(nodes[1].id_).text == "Bees."
    indexes = [kind(nodes, storage_context=context) for kind in (SummaryIndex, VectorStoreIndex)]
    assert [len(each.docstore.docs) for each in (context, *indexes)] == [2, 2, 2]
    context.persist()
    assert not caplog.text

    context.docstore.add_documents([TextNode(text="In no index.")])
    context.persist()
    assert "1 of the docstore's nodes are in no index" in caplog.text
    loaded = StorageContext.from_defaults(persist_dir="storage")
    assert list(loaded.docstore.docs) == [node.id_ for node in nodes]


def test_llamaindexs_document_store_is_named_as_such():
    Path("docstore.json").write_text('{"docstore/metadata": {}}')
    with pytest.raises(FileNotFoundError, match=r"LlamaIndex's.*new SimpleDocumentStore"):
        SimpleDocumentStore.from_persist_dir(".")
    with pytest.raises(InputError, match=r"LlamaIndex wrote it.*new SimpleDocumentStore"):
        SimpleDocumentStore.from_persist_path("docstore.json")
