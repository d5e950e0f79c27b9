import numpy as np
import pytest

from treadle import (
    Document,
    EvidenceRetriever,
    InputError,
    Settings,
    StorageContext,
    TextNode,
    VectorStoreIndex,
    VectorStoreQueryResult,
)

ARTICLES = {
    "Heron Lake": "Heron Lake is a fishing lake in Alder County. It was dug in 1920.",
    "Alder County (Kansas)": "At the last census 9,984 people lived here. Its seat is Marlow.",
    "Bread": "Yeast makes dough rise. A loaf bakes for forty minutes.",
    "Tides": "The moon pulls the sea into two bulges, so the water rises twice a day.",
    "Passports": "An emergency passport costs 100 pounds, which is not refunded.",
    **{f"Pond {n}": f"Pond {n} is a small lake in a county park, good for carp." for n in range(9)},
}
DOCUMENTS = [Document(text=text, metadata={"title": title}) for title, text in ARTICLES.items()]


@pytest.fixture(scope="module")
def index():
    return VectorStoreIndex.from_documents(DOCUMENTS)


def titles(index, question, **options):
    return [hit.metadata["title"] for hit in EvidenceRetriever(index, **options).retrieve(question)]


def test_a_hit_that_is_clearly_ahead_comes_alone(index):
    assert titles(index, "How long does a loaf bake?") == ["Bread"]


def test_a_larger_budget_gives_more_and_the_smallest_still_gives_one_whole(index):
    (hit,) = EvidenceRetriever(index, tokens=1).retrieve("How long does a loaf bake?")
    assert hit.text == ARTICLES["Bread"]
    assert len(titles(index, "How long does a loaf bake?", tokens=10_000)) == len(ARTICLES)


def test_close_hits_fill_the_budget_and_no_more():
    ponds = VectorStoreIndex([TextNode(text=f"Pond {n} is good for carp. " * 20) for n in range(9)])
    hits = EvidenceRetriever(ponds, tokens=700).retrieve("Which pond is good for carp?")
    sizes = [len(Settings.embed_model.tokenize(hit.text)) for hit in hits]
    assert 700 - max(sizes) < sum(sizes) <= 700


def test_a_question_that_nothing_answers_still_gets_hits(index):
    assert titles(index, "Who composed the opera Turandot?")


def test_a_document_that_the_best_hit_names_comes_next(index):
    found = titles(index, "What is the seat of the district where Heron Lake lies?")
    assert found[:2] == ["Heron Lake", "Alder County (Kansas)"]


def test_a_long_story_is_searched_by_what_it_asks(index):
    story = "We fish for carp in a small lake in the county park. My son lost his papers there."
    assert "Passports" in titles(index, f"{story} How much is an emergency passport?")


def test_copies_of_a_chunk_are_given_once():
    copies = VectorStoreIndex.from_documents([Document(text=ARTICLES["Bread"]) for _ in range(3)])
    assert len(EvidenceRetriever(copies).retrieve("What makes dough rise?")) == 1


def test_an_outside_store_serves_too():
    class Store:
        def __init__(self):
            self.nodes = []

        def add(self, nodes):
            self.nodes += nodes

        def delete(self, ref_doc_id):
            self.nodes = [node for node in self.nodes if node.ref_doc_id != ref_doc_id]

        def query(self, query):
            best = sorted(self.nodes, key=lambda n: -np.dot(n.embedding, query.query_embedding))
            return VectorStoreQueryResult(nodes=best[: query.similarity_top_k])

    context = StorageContext.from_defaults(vector_store=Store())
    outside = VectorStoreIndex.from_documents(DOCUMENTS, storage_context=context)
    assert titles(outside, "Why does the sea rise?")[0] == "Tides"


def test_an_empty_index_gives_nothing():
    assert EvidenceRetriever(VectorStoreIndex([])).retrieve("Anything?") == []


@pytest.mark.parametrize("tokens", [0, 1.5, "700"])
def test_a_bad_budget_is_refused(index, tokens):
    with pytest.raises(InputError, match="tokens must be a whole number"):
        EvidenceRetriever(index, tokens=tokens)
