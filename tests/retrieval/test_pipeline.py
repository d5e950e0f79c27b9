import threading

import numpy as np
import pytest

from treadle import (
    Document,
    IngestionPipeline,
    InputError,
    MetadataFilter,
    MetadataFilters,
    MockEmbedding,
    SentenceSplitter,
    Settings,
    SimpleDocumentStore,
    StorageContext,
    TransformComponent,
    VectorStoreIndex,
    VectorStoreQueryResult,
    load_index_from_storage,
)

MODEL = MockEmbedding(64)


class ListStore:
    def __init__(self):
        self.nodes, self.is_down = [], False

    def add(self, nodes, **kwargs):
        if self.is_down:
            raise ConnectionError
        self.nodes += nodes

    def delete(self, ref_doc_id, **kwargs):
        self.nodes = [node for node in self.nodes if node.ref_doc_id != ref_doc_id]

    def query(self, query, **kwargs):
        def nearness(node):
            return np.dot(node.embedding, query.query_embedding)

        kept = [n for n in self.nodes if not query.filters or query.filters.matches(n.metadata)]
        best = sorted(kept, key=nearness, reverse=True)[: query.similarity_top_k]
        return VectorStoreQueryResult(nodes=best, similarities=list(map(nearness, best)))

    def texts(self):
        return sorted(node.text for node in self.nodes)


class Shout(TransformComponent):
    def __call__(self, nodes, **kwargs):
        for node in nodes:
            node.set_content(node.text.upper())
        return nodes


def documents(**texts):
    return [Document(text=text, id_=id_, metadata={"id": id_}) for id_, text in texts.items()]


def pipeline(store, *stages):
    stages = [*stages, SentenceSplitter(), MODEL]
    return IngestionPipeline(stages, vector_store=store, docstore=SimpleDocumentStore())


async def test_a_pipeline_passes_over_the_unchanged_and_replaces_the_changed(tmp_path):
    first = pipeline(store := ListStore(), Shout())
    given = documents(a="moon", b="bees")
    assert [node.text for node in await first.arun(documents=given)] == ["MOON", "BEES"]
    assert first.run(documents=given) == []
    first.persist(tmp_path)
    first.persist(tmp_path)

    second = pipeline(store, Shout())
    second.load(tmp_path)
    (node,) = second.run(documents=documents(a="moon", b="wasps"), show_progress=True)
    assert (node.embedding, store.texts()) == (MODEL.get_text_embedding("wasps"), ["MOON", "WASPS"])
    del second.transformations[0]
    second.run(documents=given)
    assert store.texts() == ["bees", "moon"]


def test_a_pipelines_nodes_make_an_index():
    with Settings.override(embed_model=MODEL):
        nodes = IngestionPipeline().run(documents=documents(a="moon", b="bees"))
        index = VectorStoreIndex(nodes)
    assert all(node.embedding for node in nodes)
    assert index.as_retriever().retrieve("bees")[0].node.ref_doc_id == "b"


@pytest.mark.parametrize("by_index", [False, True])
def test_a_write_that_failed_is_made_again(by_index):
    store = ListStore()
    index, flow = VectorStoreIndex.from_vector_store(store, MODEL), pipeline(store)
    write = index.refresh_ref_docs if by_index else lambda given: flow.run(documents=given)
    write(documents(a="moon"))
    store.is_down = True
    with pytest.raises(ConnectionError):
        write(documents(a="sun"))
    store.is_down = False
    write(documents(a="moon"))
    assert store.texts() == ["moon"]


def test_a_vector_store_is_searched_by_vector_with_the_filters():
    context = StorageContext.from_defaults(vector_store=(store := ListStore()))
    VectorStoreIndex.from_documents(documents(a="moon", b="bees"), context, embed_model=MODEL)
    index = VectorStoreIndex.from_vector_store(store, embed_model=MODEL)
    assert [(hit.text, hit.score) for hit in index.as_retriever().retrieve("bees")] == [
        ("bees", 1),
        ("moon", 0),
    ]
    only_a = MetadataFilters(filters=[MetadataFilter(key="id", value="a")])
    assert [hit.text for hit in index.as_retriever(filters=only_a).retrieve("bees")] == ["moon"]
    with pytest.raises(InputError, match="no keyword search"):
        index.as_retriever(vector_store_query_mode="keyword").retrieve("bees")
    index.update_ref_doc(documents(a="sun")[0])
    index.delete_ref_doc("b")
    assert store.texts() == ["sun"]


def test_a_folder_is_synced_to_a_vector_store_across_a_persist(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    for name in "abc":
        (notes / f"{name}.txt").write_text(f"Note {name}.")
    index = VectorStoreIndex.from_vector_store(store := ListStore(), MODEL)
    index.sync(notes)
    index.storage_context.persist(tmp_path)
    with pytest.raises(InputError, match="Give that as vector_store"):
        load_index_from_storage(StorageContext.from_defaults(persist_dir=tmp_path))

    (notes / "a.txt").write_text("Edited.")
    (notes / "b.txt").unlink()
    context = StorageContext.from_defaults(persist_dir=tmp_path, vector_store=store)
    report = load_index_from_storage(context, embed_model=MODEL).sync(notes)
    assert (report.updated, report.removed, report.unchanged) == (1, 1, 1)
    assert store.texts() == ["Edited.", "Note c."]


def test_wrong_parts_are_explained_and_nothing_is_lost(tmp_path):
    pipeline(store := ListStore()).run(documents=documents(a="moon"))
    with pytest.raises(InputError, match="embedding model"):
        IngestionPipeline([Shout()], vector_store=store).run(documents=documents(a="sun"))
    with pytest.raises(InputError, match="add, delete and query"):
        IngestionPipeline([], vector_store="index.db")
    (theirs := tmp_path / "docstore.json").write_text('{"docstore/data": {}}')
    for use in (SimpleDocumentStore.from_persist_path, SimpleDocumentStore().persist):
        with pytest.raises(InputError, match="not a document store"):
            use(theirs)
    assert (store.texts(), theirs.read_text()) == (["moon"], '{"docstore/data": {}}')


async def test_num_workers_is_how_many_batches_are_embedded_at_once():
    together = threading.Barrier(3, timeout=30)

    class Meeting(MockEmbedding):
        def _get_text_embeddings(self, texts):
            together.wait()
            return super()._get_text_embeddings(texts)

    model = Meeting(2)
    model.embed_batch_size = 1
    pipeline, documents = IngestionPipeline([model]), [Document(text=text) for text in "abc"]
    nodes = await pipeline.arun(documents=documents, num_workers=3)
    assert [(node.text, len(node.embedding)) for node in nodes] == [("a", 2), ("b", 2), ("c", 2)]
    with pytest.raises(InputError, match="num_workers"):
        pipeline.run(documents=documents, num_workers=0)


@pytest.mark.parametrize("docstore", [lambda: None, SimpleDocumentStore])
@pytest.mark.parametrize("batch", [2, 100])
def test_chunks_that_were_cut_beforehand_replace_their_documents_earlier_ones(docstore, batch):
    store, split = ListStore(), SentenceSplitter(chunk_size=3, tokenizer=str.split)
    pipeline = IngestionPipeline([MODEL], vector_store=store, docstore=docstore())
    for text in ["Tides rise daily. Boats float high. Gulls fly low."] * 2 + [
        "Tides fall daily. Boats float high. Gulls fly low."
    ]:
        nodes = split([Document(text=text, id_="sea")])
        for start in range(0, len(nodes), batch):
            pipeline.run(nodes=nodes[start : start + batch])
        assert " ".join(node.text for node in store.nodes) == text
