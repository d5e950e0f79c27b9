"""Real Qdrant and Chroma collections, in their embedded modes, shared with LlamaIndex."""

import asyncio
import zlib
from datetime import date

import chromadb
import pytest
from llama_index import core as li
from llama_index.core.embeddings import BaseEmbedding
from llama_index.core.node_parser import SentenceSplitter as TheirSplitter
from llama_index.core.tools import RetrieverTool
from llama_index.core.vector_stores import SimpleVectorStore
from llama_index.vector_stores.chroma import ChromaVectorStore
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import AsyncQdrantClient, QdrantClient

from treadle import (
    Document,
    IngestionPipeline,
    InputError,
    MetadataFilter,
    MetadataFilters,
    MockEmbedding,
    SentenceSplitter,
    StorageContext,
    TextNode,
    VectorStoreIndex,
    from_llama_index,
)
from treadle.testing import ScriptedLLM

BOOKS = {
    "tides": ("The moon pulls the sea into tides.", 1990, "sea", 1.5),
    "whales": ("Whales sing across the ocean.", 2005, "sea", 2.5),
    "bread": ("Yeast makes bread dough rise.", 2005, "food", 3.5),
    "cheese": ("Rennet curdles milk for cheese.", 2020, "food", 4.5),
}


class Words(BaseEmbedding):
    """Texts that share words get similar vectors."""

    texts: list[str] = []  # noqa: RUF012 (pydantic copies it)

    def _get_query_embedding(self, query):
        vector = [0.0] * 64
        for word in query.lower().replace(".", " ").split():
            vector[zlib.crc32(word.encode()) % 64] += 1
        return [part / sum(each**2 for each in vector) ** 0.5 for part in vector]

    async def _aget_query_embedding(self, query):
        raise NotImplementedError

    def _get_text_embedding(self, text):
        self.texts.append(text)
        return self._get_query_embedding(text)


@pytest.fixture(params=["qdrant", "chroma"])
def connect(request, tmp_path):
    """Opens the collection afresh, as another process would."""
    clients = []

    def open_():
        for client in clients:
            client.close()
        if request.param == "qdrant":
            clients[:] = [QdrantClient(path=str(tmp_path / "db"))]
            return QdrantVectorStore("books", client=clients[0])
        settings = chromadb.Settings(anonymized_telemetry=False)
        clients[:] = [chromadb.PersistentClient(tmp_path / "db", settings)]
        books = clients[0].get_or_create_collection("books", embedding_function=None)
        return ChromaVectorStore(chroma_collection=books)

    yield open_
    clients[0].close()


@pytest.fixture
def words():
    return Words()


@pytest.fixture
def store(connect, words):
    """A collection that LlamaIndex wrote."""
    documents = [
        li.Document(
            text=text,
            id_=name,
            metadata={"year": year, "topic": topic, "price": price, "on": f"{year}-06-01"},
            excluded_embed_metadata_keys=["year", "topic", "price", "on"],
            excluded_llm_metadata_keys=["price"],
        )
        for name, (text, year, topic, price) in BOOKS.items()
    ]
    li.VectorStoreIndex.from_documents(
        documents,
        li.StorageContext.from_defaults(vector_store=connect()),
        embed_model=words,
        transformations=[TheirSplitter(tokenizer=str.split)],
    )
    words.texts.clear()
    return connect()


@pytest.fixture
def index(store, words):
    return VectorStoreIndex.from_vector_store(from_llama_index(store), from_llama_index(words))


def their_hits(store, words, query, count=20):
    theirs = li.VectorStoreIndex.from_vector_store(store, words)
    return theirs.as_retriever(similarity_top_k=count).retrieve(query)


def found(index, *filters, condition="and"):
    chosen = MetadataFilters(filters=list(filters), condition=condition)
    hits = index.as_retriever(similarity_top_k=20, filters=chosen).retrieve("the sea")
    return " ".join(sorted(hit.node.ref_doc_id for hit in hits))


def where(key, operator, value):
    return MetadataFilter(key=key, operator=operator, value=value)


def test_a_collection_gives_the_hits_that_it_gives_llama_index(index, store, words):
    ours = index.as_retriever(similarity_top_k=3).retrieve("the moon and the sea")
    theirs = their_hits(store, words, "the moon and the sea", 3)
    assert ours[0].node.ref_doc_id == "tides"
    assert [hit.score for hit in ours] == pytest.approx([hit.score for hit in theirs])
    for name in TextNode.model_fields.keys() - {"embedding"}:
        assert [getattr(h.node, name) for h in ours] == [getattr(h.node, name) for h in theirs]
    assert ours[0].node.source_node.node_id == "tides"
    assert words.texts == []


def test_every_filter_works_whether_or_not_the_store_has_it(index):
    index.insert(
        Document(text="Salt.", id_="salt", metadata={"tags": ["a", "b"], "new": True, "year": 1})
    )
    sea, recent = where("topic", "==", "sea"), where("year", ">", 2000)
    for expected, condition in [
        ("tides whales", sea),
        ("bread", where("price", "==", 3.5)),
        ("cheese salt tides", where("year", "!=", 2005)),
        ("cheese", where("year", ">", 2005)),
        ("bread cheese whales", where("year", ">=", 2005)),
        ("tides", where("price", "<", 2.5)),
        ("tides whales", where("price", "<=", 2.5)),
        ("cheese tides", where("year", "in", [1990, 2020])),
        ("", where("year", "in", [])),
        ("bread salt whales", where("year", "nin", [1990, 2020])),
        ("salt", where("new", "==", True)),
        ("salt", where("topic", "==", None)),
        ("salt", where("tags", "contains", "b")),
        ("salt", where("tags", "==", ["a", "b"])),
        ("cheese", where("on", ">", date(2010, 1, 1))),
    ]:
        assert found(index, condition) == expected, condition
    assert found(index, sea, recent) == "whales"
    assert found(index, sea, where("on", "<", "2000-01-01")) == "tides"
    assert found(index, sea, where("year", "==", 2020), condition="or") == "cheese tides whales"
    assert found(index, sea, where("tags", "contains", "a"), condition="or") == "salt tides whales"
    both = MetadataFilters(filters=[sea, recent])
    assert found(index, both, where("price", ">", 4), condition="or") == "cheese whales"
    assert found(index, sea, MetadataFilters()) == "tides whales"
    assert found(index, sea, MetadataFilters(), condition="or") == found(index)
    assert found(index) == "bread cheese salt tides whales"


def test_a_filter_that_the_store_lacks_looks_far_but_not_for_ever(index, monkeypatch):
    index.insert_nodes([TextNode(text=f"the sea {n}", ref_doc_id="many") for n in range(30)])
    index.insert(Document(text="Far off.", id_="far", metadata={"tags": ["a"]}))
    tagged = MetadataFilters(filters=[where("tags", "contains", "a")])
    retriever = index.as_retriever(similarity_top_k=1, filters=tagged)
    assert [hit.text for hit in retriever.retrieve("the sea")] == ["Far off."]
    monkeypatch.setattr("treadle.interop.vector_store.MOST_FILTERED_HERE", 20)
    with pytest.raises(InputError, match="20 nearest chunks"):
        retriever.retrieve("the sea")


def test_documents_are_added_updated_and_deleted_and_nothing_else_is_embedded(
    index, connect, words
):
    index.insert(Document(text="Bees make honey.", id_="bees", metadata={"year": 2024}))
    index.update_ref_doc(Document(text="Sourdough needs time.", id_="bread"))
    index.delete_ref_doc("cheese")
    index.delete_ref_doc("never there")
    assert words.texts == ["Bees make honey.", "Sourdough needs time."]

    hits = their_hits(connect(), words, "bees honey")
    assert sorted(hit.node.ref_doc_id for hit in hits) == ["bees", "bread", "tides", "whales"]
    assert (hits[0].text, hits[0].metadata) == ("Bees make honey.", {"year": 2024})
    assert "Sourdough needs time." in [hit.text for hit in hits]


def test_llama_index_reads_and_deletes_what_a_pipeline_wrote_to_a_new_collection(connect, words):
    text = "Otters hold hands.\n\nOwls turn their heads.\n\nFoxes dig deep dens."
    document = Document(
        text=text, id_="zoo", metadata={"cost": 3}, excluded_llm_metadata_keys=["cost"]
    )
    stages = [SentenceSplitter(chunk_size=6), from_llama_index(words)]
    pipeline = IngestionPipeline(stages, vector_store=from_llama_index(connect()))
    pipeline.run(documents=[document])
    first, second, third = pipeline.run(documents=[document])

    store = connect()
    hits = their_hits(store, words, "owls heads")
    node = hits[0].node
    assert len(hits) == 3
    assert (node.id_, node.ref_doc_id) == (second.id_, "zoo")
    assert text[node.start_char_idx : node.end_char_idx] == "Owls turn their heads."
    assert (node.prev_node.node_id, node.next_node.node_id) == (first.id_, third.id_)
    assert node.get_content("llm") == "Owls turn their heads."
    li.VectorStoreIndex.from_vector_store(store, words).delete_ref_doc("zoo")
    assert their_hits(store, words, "owls") == []


def test_any_id_and_any_metadata_come_back_and_an_id_is_held_once(index, store, words):
    about = {"tags": ["é", 2], "author": {"name": "A"}, "page": None, "text": "[1]", "ok": False}
    index.insert_nodes([TextNode(text="Old bees.", id_="faq-1")])
    index.insert_nodes([TextNode(text="New bees.", id_="faq-1", metadata=about)])
    hits = index.as_retriever(similarity_top_k=20).retrieve("new bees")
    assert len(hits) == 5
    assert hits[0].node.model_copy(update={"embedding": None}) == TextNode(
        text="New bees.", id_="faq-1", metadata=about
    )
    assert "treadle" not in their_hits(store, words, "new bees")[0].get_content("llm")


def test_a_folder_is_kept_in_step(index, tmp_path):
    (folder := tmp_path / "notes").mkdir()
    (folder / "a.md").write_text("Bees make honey.")
    (folder / "b.md").write_text("Ants dig.")
    assert index.sync(folder).added == 2
    (folder / "b.md").unlink()
    assert index.sync(folder).removed == 1
    hits = index.as_retriever(similarity_top_k=20).retrieve("bees honey")
    assert (len(hits), hits[0].metadata["file"]) == (5, "a.md")


async def test_engines_answer_from_it_with_only_a_sync_client(index, store, words):
    llm = ScriptedLLM(lambda messages: "The moon pulls the sea.")
    answer = await index.as_query_engine(llm, similarity_top_k=1).aquery("moon tides")
    assert answer.citations[0].quote == BOOKS["tides"][0]
    prompt = str(llm.requests[0].messages[-1])
    assert "year: 1990" in prompt
    assert "price" not in prompt
    reply = await index.as_chat_engine("context", llm).achat("yeast dough")
    assert reply.source_nodes[0].node.ref_doc_id == "bread"

    retriever = li.VectorStoreIndex.from_vector_store(store, words).as_retriever()
    tool = from_llama_index(RetrieverTool.from_defaults(retriever))
    assert "Whales sing" in (await tool.acall("whales sing")).content


async def test_it_is_searched_while_it_is_written(index):
    retriever = index.as_retriever()
    writes = [asyncio.to_thread(index.insert, Document(text=f"note {n}")) for n in range(12)]
    await asyncio.gather(*writes, *(retriever.aretrieve("note") for _ in range(24)))
    assert len(found(index).split()) == 16


def test_the_wrong_embedding_model_is_named_as_the_cause(store):
    index = VectorStoreIndex.from_vector_store(from_llama_index(store), MockEmbedding(8))
    with pytest.raises(InputError, match=r"another size.*embed_model="):
        index.as_retriever().retrieve("tides")


def test_the_stores_own_attributes_go_on_working(store):
    wrapped = from_llama_index(store)
    assert wrapped.client is store.client
    assert wrapped.wrapped is store
    food = MetadataFilters(filters=[where("topic", "==", "food")])
    nodes = wrapped.get_nodes(None, filters=food)
    assert {(type(node), node.ref_doc_id) for node in nodes} == {
        (TextNode, "bread"),
        (TextNode, "cheese"),
    }


def filled(store):
    context = StorageContext.from_defaults(vector_store=from_llama_index(store))
    documents = [Document(text=text, id_=name) for name, (text, *_) in BOOKS.items()]
    return VectorStoreIndex.from_documents(documents, context, embed_model=MockEmbedding(64))


@pytest.mark.parametrize(
    "make",
    [SimpleVectorStore, lambda: QdrantVectorStore("books", aclient=AsyncQdrantClient(":memory:"))],
    ids=["keeps no text", "async client only"],
)
def test_other_kinds_of_store_work_too(make):
    index = filled(make())
    index.delete_ref_doc("tides")
    index.insert(Document(text="Whales dive deep.", id_="whales"))
    assert found(index) == "bread cheese whales"
    assert index.as_retriever().retrieve("whales")[0].text == "Whales dive deep."


def test_vectors_whose_text_is_elsewhere_are_refused():
    filled(store := SimpleVectorStore())
    index = VectorStoreIndex.from_vector_store(from_llama_index(store), MockEmbedding(64))
    with pytest.raises(InputError, match="without their text"):
        index.as_retriever().retrieve("tides")


def test_a_store_that_cannot_delete_is_filled_but_does_not_pretend():
    class AddOnly(SimpleVectorStore):
        def delete(self, ref_doc_id, **kwargs):
            raise NotImplementedError

    index = filled(AddOnly())
    assert found(index) == "bread cheese tides whales"
    with pytest.raises(InputError, match="can't delete"):
        index.delete_ref_doc("tides")
