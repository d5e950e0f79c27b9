"""Engines, retrievers and stages of ingestion that are made of other parts and a model."""

import json

import pytest
from pydantic import BaseModel

from treadle import (
    BaseRetriever,
    CitationQueryEngine,
    Document,
    IngestionPipeline,
    InputError,
    KeywordExtractor,
    MarkdownNodeParser,
    MockEmbedding,
    NodeWithScore,
    QueryEngineTool,
    QueryFusionRetriever,
    QuestionsAnsweredExtractor,
    SentenceSplitter,
    Settings,
    SubQuestionQueryEngine,
    SummaryExtractor,
    SummaryIndex,
    TextNode,
    TitleExtractor,
    VectorStoreIndex,
)
from treadle.testing import ScriptedLLM


@pytest.fixture(autouse=True)
def no_real_model():
    with Settings.override(embed_model=MockEmbedding(64)):
        yield


def index_of(*texts):
    return SummaryIndex.from_documents([Document(text=text) for text in texts])


def test_a_citations_number_is_its_place_among_the_sources():
    llm, splitter = (
        ScriptedLLM(["At nine [2]."]),
        SentenceSplitter(chunk_size=4, tokenizer=str.split),
    )
    index = index_of("Gulls nest here. Boats leave at nine.")
    response = CitationQueryEngine.from_args(index, llm, text_splitter=splitter).query("When?")
    assert response.source_nodes[1].text == "Source 2:\nBoats leave at nine.\n"
    assert "Source 2:\nBoats" in llm.requests[0].messages[-1].content
    assert str(response) == "At nine [2]."


@pytest.mark.parametrize(
    ("mode", "answer"),
    [
        ("accumulate", f"Response 1: A\n{'-' * 21}\nResponse 2: B"),
        ("compact_accumulate", "Response 1: AB"),
        ("simple_summarize", "AB"),
    ],
)
def test_a_mode_asks_about_each_hit_or_all_at_once(mode, answer):
    llm = ScriptedLLM(lambda sent: "".join(c for c in "AB" if f"{c}!" in sent[-1].content))
    assert str(index_of("A!", "B!").as_query_engine(llm, response_mode=mode).query("?")) == answer


class Fixed(BaseRetriever):
    def __init__(self, **scores):
        self.scores, self.asked = scores, []

    def _retrieve(self, query):
        self.asked.append(query.query_str)
        return [NodeWithScore(node=TextNode(text=t), score=s) for t, s in self.scores.items()]


@pytest.mark.parametrize(
    ("options", "order"),
    [
        ({}, "cbda"),
        ({"mode": "reciprocal_rerank"}, "bacd"),
        ({"mode": "relative_score", "retriever_weights": [3, 1]}, "acbd"),
        ({"mode": "dist_based_score"}, "bcad"),
    ],
)
def test_hits_are_fused_by_their_content(options, order):
    retrievers = [Fixed(a=0.9, b=0.1), Fixed(c=30, b=20, d=10)]
    fusion = QueryFusionRetriever(retrievers, num_queries=1, similarity_top_k=9, **options)
    assert "".join(hit.text for hit in fusion.retrieve("q")) == order


def test_a_query_is_searched_for_in_the_models_wordings_too():
    llm, retriever = ScriptedLLM(["Here they are:\n1. ferry times\n\n2. 9 am boat\n3. x"]), Fixed()
    QueryFusionRetriever([retriever], llm, num_queries=3).retrieve("boats")
    assert sorted(retriever.asked) == ["9 am boat", "boats", "ferry times"]


def test_a_question_is_divided_among_engines():
    tools = [
        QueryEngineTool.from_defaults(index_of(text).as_query_engine(ScriptedLLM([text])), name)
        for name, text in (("oslo", "Rain."), ("lima", "Sun."))
    ]
    items = [{"sub_question": f"In {name}?", "tool_name": name} for name in ("lima", "oslo")]
    llm = ScriptedLLM([json.dumps({"items": items}), "Lima is drier."])
    response = SubQuestionQueryEngine.from_defaults(tools, llm, verbose=False).query("Drier?")
    assert str(response) == "Lima is drier."
    assert "Sub question: In oslo?\nResponse: Rain." in llm.requests[1].messages[-1].content
    assert [hit.text for hit in response.source_nodes[2:]] == ["Sun.", "Rain."]


def test_markdown_is_cut_at_its_headings_and_not_in_its_code():
    text = "Hi.\n# A\n```\n# code\n```\n### B\nb\n## C\nc\n# D"
    nodes = MarkdownNodeParser().get_nodes_from_documents([Document(text=text)])
    assert [(node.text.split("\n")[0], node.metadata["header_path"]) for node in nodes] == [
        ("Hi.", "/"),
        ("# A", "/"),
        ("### B", "/A/"),
        ("## C", "/A/"),
        ("# D", "/"),
    ]
    assert all(text[node.start_char_idx : node.end_char_idx] == node.text for node in nodes)


def test_what_extractors_note_stays_in_its_document_and_is_searched():
    def saying(word):
        return ScriptedLLM(lambda sent: word + sent[-1].content.split("# ")[1][0])

    stages = [
        MarkdownNodeParser(),
        TitleExtractor(saying("title")),
        SummaryExtractor(saying("sum"), summaries=["prev", "self"]),
        KeywordExtractor(saying("key")),
        QuestionsAnsweredExtractor(saying("ask")),
    ]
    documents = [Document(text="# A\na\n# B\nb"), Document(text="# C\nc")]
    _, second, third = IngestionPipeline(stages).run(documents=documents)
    assert second.metadata == {
        "header_path": "/",
        "document_title": "titleA",
        "prev_section_summary": "sumA",
        "section_summary": "sumB",
        "excerpt_keywords": "keyB",
        "questions_this_excerpt_can_answer": "askB",
    }
    assert "prev_section_summary" not in third.metadata
    index = VectorStoreIndex.from_documents(documents, transformations=stages)
    [hit] = index.as_retriever(vector_store_query_mode="keyword").retrieve("askB")
    assert hit.text == "# B\nb" and index.refresh_ref_docs(documents) == [False, False]


def test_an_engine_with_an_output_class_answers_with_an_object():
    class Ferry(BaseModel):
        pier: int

    index, llm = index_of("Pier 4."), ScriptedLLM(lambda _: '{"pier": 4}')
    for options in {"llm": llm, "output_cls": Ferry}, {"llm": llm.as_structured_llm(Ferry)}:
        response = index.as_query_engine(**options).query("Where?")
        assert (response.response, response.pier, str(response)) == (Ferry(pier=4), 4, '{"pier":4}')
        assert list(response.metadata) == [response.source_nodes[0].node_id]


def test_a_new_empty_index_does_not_replace_a_filled_one(tmp_path):
    (index := index_of("Pier 4.")).storage_context.persist(tmp_path)
    with pytest.raises(InputError, match="new and empty"):
        index_of().storage_context.persist(tmp_path)
    index.delete_ref_doc(*index.ref_doc_info)
    index.storage_context.persist(tmp_path)
    index_of().storage_context.persist(tmp_path)
