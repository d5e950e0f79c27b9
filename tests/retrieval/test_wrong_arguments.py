"""A part of the wrong kind is refused where it is given, with what to give instead."""

from uuid import uuid4

import pytest

from treadle import (
    Document,
    IngestionPipeline,
    InputError,
    ResearchPack,
    RetrieverQueryEngine,
    SentenceSplitter,
    SimilarityPostprocessor,
    SummaryIndex,
    TextNode,
    cite,
    download_llama_pack,
    get_response_synthesizer,
)
from treadle.testing import ScriptedLLM

from .answering import Shelf, hits

LLM = ScriptedLLM(lambda _: "At noon.")
MISTAKES = {
    "MetadataFilters": lambda: SummaryIndex().as_retriever(filters={"year": 2024}),
    "StorageContext.from_defaults": lambda: SummaryIndex(storage_context="storage"),
    "from_args": lambda: RetrieverQueryEngine(Shelf(), LLM),
    "get_response_synthesizer": lambda: SummaryIndex().as_chat_engine(response_synthesizer="tree"),
    "takes a list": lambda: RetrieverQueryEngine(Shelf(), None, SimilarityPostprocessor()),
    "chunk_size is a whole number": lambda: SentenceSplitter(chunk_size="512"),
    "chunk_overlap is a whole number": lambda: SentenceSplitter(chunk_overlap=0.1),
    "must be a list": lambda: SentenceSplitter()(Document(text="Tides.")),
    "Wrap a text": lambda: SentenceSplitter().get_nodes_from_documents(["Tides."]),
    "SimpleDocumentStore": lambda: IngestionPipeline([], docstore="storage"),
    "NodeWithScore": lambda: cite("At noon.", ["High tide is at noon."]),
    "score=": lambda: get_response_synthesizer(LLM).synthesize("When?", [TextNode(text="Noon.")]),
    "VectorStoreIndex": lambda: ResearchPack(SummaryIndex(), LLM),
    "An id is a string": lambda: SummaryIndex().delete_ref_doc(Document(text="Tides.")),
    "document.id_": lambda: SummaryIndex().delete_nodes([TextNode(text="Tides.")]),
    "Name a pack": lambda: download_llama_pack(ResearchPack),
}


@pytest.mark.parametrize("fix", MISTAKES)
def test_the_error_names_the_fix(fix):
    with pytest.raises(InputError, match=fix):
        MISTAKES[fix]()


def test_a_model_that_a_ready_synthesizer_overrides_is_mentioned(caplog):
    ready = get_response_synthesizer(LLM)
    RetrieverQueryEngine.from_args(Shelf(), LLM, ready)
    assert not caplog.messages
    RetrieverQueryEngine.from_args(Shelf(), ScriptedLLM([]), ready)
    assert "llm has no effect" in caplog.text


def test_a_wrong_id_is_not_taken_for_a_damaged_index():
    with pytest.raises(Exception, match="UUID") as refusal:
        SummaryIndex().docstore.get_node(uuid4())
    assert "damaged" not in str(refusal.value)


def test_metadata_of_the_users_own_does_not_stop_a_citation():
    assert cite("Tea costs 5.", hits("| Tea | 5 |", table_header=["Item", "Price"])).citations
