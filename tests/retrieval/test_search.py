import pytest

from treadle import (
    BaseNodePostprocessor,
    BaseRetriever,
    Document,
    FilterOperator,
    InputError,
    MetadataFilter,
    MetadataFilters,
    MockEmbedding,
    NodeWithScore,
    QueryBundle,
    SentenceSplitter,
    SimilarityPostprocessor,
    SummaryIndex,
    TextNode,
    VectorIndexRetriever,
    VectorStoreIndex,
    VectorStoreQueryMode,
)


def search(index, query, k=100, **options):
    return VectorIndexRetriever(index, similarity_top_k=k, **options).retrieve(query)


def index_of(*texts):
    documents = [Document(text=text) for text in texts]
    return VectorStoreIndex.from_documents(documents, embed_model=MockEmbedding(64))


@pytest.mark.parametrize("transformations", [None, [SentenceSplitter(chunk_size=5000)]])
def test_the_end_of_a_long_file_is_found_by_meaning_alone(transformations):
    filler = "The committee met again and approved the minutes of its last meeting.\n\n" * 240
    answer = "Physicians cure bacterial infections with penicillin. " * 30
    texts = [filler + answer, "Cats sleep all day.", "Hospitals have large car parks."]
    index = VectorStoreIndex.from_documents(
        [Document(text=text) for text in texts], transformations=transformations
    )
    (hit,) = search(index, "antibiotic medicine", 1, vector_store_query_mode="vector")
    assert "penicillin" in hit.text


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("良心", "他们赋有理性和良心并应以兄弟关系相对待"),
        ("猫", "我的猫喜欢睡觉"),
        ("東京の天気は?", "明日の東京は晴れです"),
        ("เสรีภาพ", "มนุษย์ทั้งหลายมีเสรีภาพเสมอกัน"),
        ("iPhone 价格", "新款iPhone的价格"),
        ("ｶﾀｶﾅ", "これはカタカナです"),
        ("서울", "나는 서울에서 산다"),
        ("गौरव", "सभी मनुष्यों को गौरव प्राप्त है"),
        ("كتب", "كَتَبَ الولد"),
        ("STRASSE cafe", "Das Café an der Straße"),
        ("financing", "We ﬁnanced it"),
    ],
)
def test_keywords_match_in_any_script(query, text):
    index = index_of("心情很好,良好的开始", "Nothing here", "गौ रव", text)
    assert search(index, query, 1, vector_store_query_mode="keyword")[0].text == text


@pytest.mark.parametrize("query", ["to be or not to be", 'who asked "not to be"'])
@pytest.mark.parametrize("mode", ["hybrid", "keyword"])
def test_an_exact_phrase_comes_first(query, mode):
    line = "He paced the long hall, wondering aloud whether to be or not to be, and then went out."
    index = index_of("be to not or be to", "who asked", line)
    assert search(index, query, 1, vector_store_query_mode=mode)[0].text == line


@pytest.mark.parametrize("mode", ["hybrid", "keyword"])
def test_a_long_query_is_not_taken_over_by_what_it_quotes(mode):
    answer = "A landlord must return the deposit within ten days of the end of a tenancy."
    index = index_of("Fair wear is a clothing brand.", answer, "Cats sleep.", "Dough rises.")
    story = "My tenancy came to an end ten days ago, and my landlord will not return the deposit. "
    short = 'Must a landlord return a deposit despite "fair wear"?'
    found = [search(index, q, 1, vector_store_query_mode=mode)[0] for q in (short, story + short)]
    assert [hit.text for hit in found] == ["Fair wear is a clothing brand.", answer]


@pytest.mark.parametrize("query", ['C++ "AND" (foo', "title:*", "foo\0 NEAR(", 'foo" "" \udce9'])
@pytest.mark.parametrize("mode", ["hybrid", "keyword"])
def test_search_syntax_is_just_text(query, mode):
    index = index_of("Other words", "The title foo, and C++")
    assert search(index, query, vector_store_query_mode=mode)[0].text.endswith("C++")


@pytest.mark.parametrize(("query", "message"), [(" \n", "empty"), ("x" * 10_001, "limit")])
def test_an_empty_or_endless_query_is_refused(query, message):
    with pytest.raises(InputError, match=message):
        search(index_of("Text"), query)


def test_a_hit_carries_its_plain_cosine():
    nodes = [TextNode(text="a", embedding=[3, 4]), TextNode(text="b", embedding=[-1, 0])]
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(2))
    hits = search(index, QueryBundle("?", embedding=[2, 0]))
    assert [hit.similarity for hit in hits] == pytest.approx([0.6, -1])


@pytest.mark.parametrize(
    "options",
    [{"vector_store_query_mode": mode} for mode in ("keyword", "sparse", "text_search")]
    + [{"alpha": 0}],
)
def test_keyword_search_embeds_nothing_and_gives_only_matches(options, monkeypatch):
    index = index_of("Red boats", "Blue cars")
    monkeypatch.setattr(MockEmbedding, "_get_query_embedding", None)
    assert [hit.text for hit in search(index, "boat", **options)] == ["Red boats"]
    assert search(index, "?!", **options) == []


@pytest.mark.parametrize(
    "options",
    [{"vector_store_query_mode": mode} for mode in ("vector", VectorStoreQueryMode.DEFAULT)]
    + [{"alpha": 1}],
)
def test_vector_search_ignores_the_words(options):
    nodes = [TextNode(text="red boat", embedding=[0, 1]), TextNode(text="car", embedding=[1, 0])]
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(2))
    hits = search(index, QueryBundle("red boat", embedding=[1, 0]), **options)
    assert [(hit.text, hit.score) for hit in hits] == [("car", 1), ("red boat", 0)]


@pytest.mark.parametrize(
    ("query", "alpha", "first"),
    [
        ("What is a gasket?", None, "gasket"),
        ("gasket 12 34 56 78 90 E4012 для водяного насоса старой модели", None, "gasket"),
        ("Water drips under my old kitchen tap, perhaps from a gasket", None, "leaks"),
        ("Water drips under my old kitchen tap, perhaps from a gasket", 0.5, "gasket"),
    ],
)
def test_meaning_weighs_more_in_a_wordy_query_unless_alpha_is_given(query, alpha, first):
    vectors = {"leaks": [1, 0], "gasket": [1, 4], "other": [0, 1]}
    nodes = [TextNode(text=text, embedding=vector) for text, vector in vectors.items()]
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(2))
    assert search(index, QueryBundle(query, embedding=[1, 0]), alpha=alpha)[0].text == first


def test_a_filter_narrows_the_search():
    nodes = [TextNode(text=f"report {year}", metadata={"year": year}) for year in range(2000, 2020)]
    index = VectorStoreIndex(nodes, embed_model=MockEmbedding(64))
    late = MetadataFilter(key="year", value=2018, operator=FilterOperator.GTE)
    hits = index.as_retriever(filters=MetadataFilters(filters=[late])).retrieve("report 2001")
    assert {hit.metadata["year"] for hit in hits} == {2018, 2019}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"similarity_top_k": 0}, "at least 1"),
        ({"similarity_top_k": "3"}, "whole number"),
        ({"vector_store_query_mode": "mmr"}, "'hybrid', 'vector' or 'keyword'"),
        ({"alpha": 50}, "from 0"),
        ({"filters": {"year": 2020}}, "MetadataFilters"),
    ],
)
def test_a_wrong_option_is_refused_at_once(options, message):
    with pytest.raises(InputError, match=message):
        VectorIndexRetriever(index=index_of(), **options)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"value": "ab", "operator": "in"}, "takes a list"),
        ({"value": None, "operator": ">"}, "takes a number"),
        ({"value": object()}, "can't hold"),
        ({"value": 1, "operator": "=>"}, "'>='"),
        ({"value": 1, "op": ">"}, "Extra inputs"),
    ],
)
def test_a_filter_that_could_never_match_is_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        MetadataFilter(key="k", **fields)


class Echo(BaseRetriever):
    def __init__(self):
        super().__init__()

    def _retrieve(self, query_bundle):
        return [NodeWithScore(node=TextNode(text=query_bundle.query_str))]


class AsyncEcho(BaseRetriever):
    async def _aretrieve(self, query_bundle):
        return await Echo().aretrieve(query_bundle)


@pytest.mark.parametrize("retriever", [Echo(), AsyncEcho()])
async def test_a_retriever_of_either_kind_serves_both_calls(retriever):
    assert retriever.retrieve("a")[0].text == (await retriever.aretrieve("a"))[0].text == "a"


async def test_a_retriever_that_is_written_wrongly_is_named():
    class Bare(BaseRetriever):
        def _retrieve(self, query_bundle):
            return [TextNode(text="no score")]

    with pytest.raises(InputError, match="Bare must return a list of NodeWithScore"):
        Bare().retrieve("a")
    with pytest.raises(InputError, match="must define _retrieve"):
        await BaseRetriever().aretrieve("a")


def test_a_cutoff_compares_the_cosine_or_else_the_score():
    figures = [(1, 0.2), (0.1, 0.5), (0.9, None), (0.1, None), (None, None)]
    hits = [NodeWithScore(node=TextNode(), score=s, similarity=c) for s, c in figures]
    assert SimilarityPostprocessor(similarity_cutoff=0.5).postprocess_nodes(hits) == hits[1:3]
    assert SimilarityPostprocessor().postprocess_nodes(hits) == hits


async def test_a_postprocessor_takes_its_fields_and_sees_the_query():
    class Mentions(BaseNodePostprocessor):
        limit: int = 5

        def _postprocess_nodes(self, nodes, query_bundle):
            return [hit for hit in nodes if query_bundle.query_str in hit.text][: self.limit]

    hits = [NodeWithScore(node=TextNode(text=text)) for text in ("a", "b", "bb")]
    assert await Mentions(limit=1).apostprocess_nodes(hits, query_str="b") == hits[1:2]
    with pytest.raises(TypeError, match="limt"):
        Mentions(limt=1)


@pytest.mark.parametrize("kind", [VectorStoreIndex, SummaryIndex])
def test_a_verbose_retriever_prints_its_hits_as_plain_text(kind, capsys):
    index = kind([TextNode(text="Bees\x1b[2J")], embed_model=MockEmbedding(2))
    index.as_retriever().retrieve("bees")
    assert capsys.readouterr().out == ""
    index.as_retriever(verbose=True).retrieve("bees")
    heading, hit = capsys.readouterr().out.splitlines()
    assert (heading, hit.split()[-1]) == ("Retrieved 1 for 'bees'", r"'Bees\x1b[2J'")
