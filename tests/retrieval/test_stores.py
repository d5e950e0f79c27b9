"""The contract of `IndexStore`. A store joins by adding itself to the `open_store` fixture."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from uuid import uuid4

import numpy as np
import pytest

from treadle import InputError, MetadataFilter, MetadataFilters, TextNode
from treadle.retrieval.ranking import unit
from treadle.retrieval.stores.base import Chunk, FileState, SearchRequest
from treadle.retrieval.stores.postgres.store import PostgresStore
from treadle.retrieval.stores.sqlite import SQLiteStore

MODES = ["hybrid", "vector", "keyword"]


@pytest.fixture(scope="module")
def database(postgres):
    url = postgres.new_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(params=["memory", "file", "postgres"])
def open_store(request, tmp_path):
    """Opens one store as often as it is called, as separate processes would."""
    memory, index_id = SQLiteStore(None, "first"), uuid4().hex

    def opened(model="first"):
        if request.param == "postgres":
            return PostgresStore(request.getfixturevalue("database"), index_id, model)
        if request.param == "file":
            return SQLiteStore(tmp_path / "index.db", model)
        return memory if model == "first" else pytest.skip("it can't be opened again")

    return opened


@pytest.fixture
def store(open_store):
    return open_store()


def chunk(id_, text="word", vectors=((1, 0),), document=None, **metadata):
    node = TextNode(id_=id_, text=text, ref_doc_id=document, metadata=metadata)
    return Chunk(node, f"hash of {text}", vectors and unit(np.array(vectors, np.float32)))


def hits(store, text="word", mode="hybrid", count=100, vector=(1, 0), **options):
    vector = None if mode == "keyword" else np.array(vector, np.float32)
    return store.search(SearchRequest(text, vector, count, mode, **options))


def found(*args, **options):
    return [hit.node_id for hit in hits(*args, **options)]


def where(key, operator, value):
    return MetadataFilters(filters=[MetadataFilter(key=key, operator=operator, value=value)])


@pytest.mark.parametrize("mode", MODES)
def test_an_empty_store_finds_nothing(store, mode):
    assert found(store, mode=mode) == found(store, mode=mode, filters=where("a", "==", 1)) == []
    assert (store.nodes(), store.files(), store.documents()) == ([], {}, {})


def test_a_node_comes_back_as_it_went_in(store, open_store):
    node = TextNode(
        text="  A word,\r\n'); DROP TABLE chunks; -- 🐝 ",
        metadata={"z": 1, "a": 1.0, "on": True, "no": None, "big": 2**70, "in": {"k": ["é", 2]}},
        ref_doc_id="d",
        start_char_idx=0,
        end_char_idx=41,
        excluded_embed_metadata_keys=["z"],
        excluded_llm_metadata_keys=["a", "on"],
    )
    store.write([Chunk(node)], {"d": "1"})
    again = open_store()
    for back in [*again.nodes(), hits(again)[0].node, again.get_nodes([node.id_, "x"])[node.id_]]:
        assert back == node
        assert repr(back.metadata) == repr(node.metadata)


def test_other_metadata_comes_back_as_json(store):
    store.write([chunk("a", day=date(2024, 3, 1), pair=(1, 2), n=np.int64(3))], {})
    assert store.nodes()[0].metadata == {"day": "2024-03-01", "pair": [1, 2], "n": 3}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (chunk("b", client=object()), "must fit JSON"),
        (chunk("b", vectors=[(1, 0, 0)]), "2 numbers"),
        (chunk("b", vectors=[(np.nan, 0)]), "NaN"),
        (chunk("b", "half \ud83d"), "half of a character"),
    ],
)
def test_a_refused_write_changes_nothing(store, bad, message):
    store.write([chunk("old", document="d")], {"d": "1"})
    with pytest.raises(InputError, match=message):
        store.write([chunk("a", document="d"), bad], {"d": "2"})
    assert (found(store), store.document_hash("d")) == (["old"], "1")


def test_documents_and_nodes_are_replaced_and_deleted(store):
    store.write([chunk("a", document="d"), chunk("b", document="d")], {"d": "1", "blank": "1"})
    store.write([chunk("c", document="loose"), chunk("e"), chunk("f", "old")], {})
    assert store.documents() == {"d": ["a", "b"], "blank": [], "loose": ["c"]}
    store.write([chunk("g", document="d"), chunk("f", "older"), chunk("f")], {"d": "2"})
    assert [node.id_ for node in store.nodes()] == found(store) == ["c", "e", "g", "f"]
    assert store.document_hash("d") == "2"
    for id_ in ("d", "loose", "blank", "d"):
        store.delete_document(id_)
    assert store.documents() == {}
    store.delete_nodes(["e", "absent"])
    assert [found(store, mode=mode) for mode in MODES] == [["f"]] * 3
    assert (store.document_hash("d"), found(store, "old older", "keyword")) == (None, [])


def test_a_file_takes_its_chunks_with_it_and_a_skipped_one_is_remembered(store, open_store):
    for name in "ab":
        store.write([chunk(name, document=name)], {name: "1"}, FileState(name, "s", "h"))
    store.write([], {}, FileState("a", "s2", "h2", "It is damaged."))
    store.restamp(FileState("b", "s3", "h"))
    assert open_store().files() == {
        "a": FileState("a", "s2", "h2", "It is damaged."),
        "b": FileState("b", "s3", "h"),
    }
    assert found(store) == store.file_documents("b") == ["b"]
    with store.sole_writer():
        store.delete_file("b")
    assert (found(store), store.documents(), list(store.files())) == ([], {}, ["a"])


def test_a_file_that_loses_a_document_is_no_longer_current(store):
    for name in "abcc":
        store.write([chunk(name, document=name)], {name: "1"}, FileState(name, "s", "h"))
    store.delete_document("a")
    store.write([], {"b": "2"})
    assert {name: file.hash for name, file in store.files().items()} == {"a": "", "b": "", "c": "h"}


def test_vectors_are_found_by_hash(store):
    store.write([chunk("a", "text", [(1, 0), (0, 1)])], {})
    assert store.vectors("hash of text").tolist() == [[1, 0], [0, 1]]
    assert store.vectors("other") is None


def test_another_model_is_refused_by_name(store, open_store):
    store.write([chunk("a")], {})
    with pytest.raises(InputError, match=r"first.*second"):
        open_store("second")
    assert len(open_store(None).nodes()) == 1


def test_each_mode_ranks_by_its_own_measure(store):
    near, both = chunk("near", "other", [(0, 1), (1, 0)]), chunk("both", "word x y", [(4, 3)])
    store.write([chunk("far", vectors=[(-1, 0)]), near, both, chunk("bare", vectors=None)], {})
    by_vector = hits(store, mode="vector")
    assert [hit.node_id for hit in by_vector] == ["near", "both", "far"]
    assert [hit.score for hit in by_vector] == pytest.approx([1, 0.8, -1])
    assert found(store, mode="keyword") == ["far", "bare", "both"]
    assert {hit.similarity for hit in hits(store, mode="keyword")} == {None}
    assert [found(store, alpha=alpha)[0] for alpha in (0.01, 0.5, 0.99)] == ["far", "both", "near"]
    assert all(0 <= hit.score <= 1 for hit in hits(store))


def test_hybrid_search_lifts_what_resembles_its_best_hits(store):
    crowd = [chunk(str(n), "other", [(-1, 0), (-1, -1)]) for n in range(60)]
    leaders = [chunk(f"best {n}", "word", [(1, 1)]) for n in range(3)]
    rivals = [chunk("unlike", "other", [(3, -3)]), chunk("like", "other", [(-1, 0), (3, 4)])]
    store.write([*crowd, *leaders, *rivals], {})
    *_, fourth = hits(store, count=4)
    assert (fourth.node_id, fourth.similarity) == ("like", pytest.approx(0.6))


def test_hybrid_search_does_not_drift_to_what_all_its_hits_share(store):
    crowd = [chunk(str(n), "other", [(1, 3, 0)]) for n in range(60)]
    leaders = [chunk(f"best {n}", "word", [(1, 1, 0)]) for n in range(3)]
    rivals = [chunk("general", "other", [(3, 4, 0)]), chunk("particular", "other", [(4, 0, 3)])]
    store.write([*crowd, *rivals, *leaders], {})
    assert found(store, vector=(1, 0, 0))[3:5] == ["particular", "general"]


def test_nul_and_long_ids_are_kept_and_compared_as_they_are(store):
    texts = ["a", "a\0", "a\0\1", "a\1", "a\1\0", "a\1\1", "a\1\2", "a\2", "b" + str(7**4000)]
    for text in texts:
        new = chunk(text, f"word\0{text}", document=text, **{"k\0": text})
        store.write([new], {text: text}, FileState(text, text, text, text))
    assert [node.text for node in store.nodes()] == [f"word\0{text}" for text in texts]
    assert store.documents() == {text: [text] for text in texts}
    assert list(store.files()) == texts
    for at, text in enumerate(texts):
        assert found(store, mode="vector", filters=where("k\0", ">=", text)) == texts[at:]


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("CAFE", "french"),
        ("strasse", "german"),
        ("runs", "english"),
        ("東京", "japanese"),
        ("ภาษา", "thai"),
        ("e-4012", "english"),
        ("' | & ! \\ %s", None),
    ],
)
def test_keywords_are_folded_in_any_script(store, query, expected):
    texts = {
        "french": "Un café.",
        "german": "Die Straße",
        "english": "Running gave E-4012.",
        "japanese": "私は東京に住む",
        "reversed": "京東",
        "thai": "ฉันพูดภาษาไทย",
    }
    store.write([chunk(*each) for each in texts.items()], {})
    assert found(store, query, "keyword") == ([expected] if expected else [])


def test_a_rare_word_counts_for_more_than_a_repeated_common_one(store):
    common = [chunk(str(n), "pump pump pump" if n < 8 else "x y z") for n in range(20)]
    store.write([*common, chunk("rare", "gasket y z")], {})
    assert found(store, "pump gasket", "keyword")[:2] == ["rare", "0"]


def test_a_word_that_the_query_repeats_counts_up_to_three_times(store):
    store.write([chunk(word, word) for word in ("pump", "valve", "hose", "seal", "tank")], {})
    scored = hits(store, "pump, valve or valves? " + "hose " * 50, "keyword")
    expected = {"hose": 1, "valve": 2 / 3, "pump": 1 / 3}
    assert {hit.node_id: hit.score for hit in scored} == pytest.approx(expected)


def test_the_end_of_a_huge_chunk_is_found_by_phrase_and_long_word(store):
    long = str(7**4000)
    text = " ".join(f"w{n:019}" for n in range(55_000)) + f" red fox {long}"
    store.write([chunk("apart", "fox red"), chunk("huge", text)], {})
    assert found(store, "red fox", "keyword") == ["huge", "apart"]
    assert [found(store, word, "keyword") for word in (long, long + "1")] == [["huge"], []]


def test_wide_vectors_come_back_exactly(store):
    vectors = unit(np.random.default_rng(0).standard_normal((3, 3072), np.float32))
    store.write([chunk("a", vectors=vectors[:1].tolist()), Chunk(TextNode(), "h", vectors[1:])], {})
    assert np.array_equal(store.vectors("h"), vectors[1:])
    first, second = hits(store, mode="vector", vector=vectors[2])
    assert (first.score, second.node_id) == (pytest.approx(1, abs=1e-5), "a")


ROWS = {
    "a": {"year": 2019, "by": "Ann", "day": date(2019, 12, 31), "tags": ["x", "y"], "ok": True},
    "b": {"year": 2020.0, "by": "ann", "day": date(2020, 1, 1), "tags": "xy", "ok": 1},
    "c": {"year": "2021", "by": None, "a.b\"') OR 1 --": "%' OR '1"},
    "d": {"year": 2022, "a": {"b": 1}, "x": np.inf, "y": np.nan, "tags": [["x"], {"k": 1}]},
}
RECENT, BY_ANN = where("year", ">", 2019), where("by", "in", ["Ann", "ann"])


@pytest.mark.parametrize(
    ("filters", "expected"),
    [
        (where("year", "==", 2020), "b"),
        (where("year", "==", 2021), ""),
        (where("year", "!=", 2020), "acd"),
        (where("year", ">", 2020), "d"),
        (where("year", ">=", 2020), "bd"),
        (where("year", "<", 2020), "a"),
        (where("year", "<=", 2020), "ab"),
        (where("year", "in", (2019, "2021")), "ac"),
        (where("year", "in", []), ""),
        (where("by", "nin", ["Ann"]), "bcd"),
        (where("by", "==", None), "cd"),
        (where("day", ">=", date(2020, 1, 1)), "b"),
        (where("tags", "contains", "x"), "a"),
        (where("tags", "==", ["x", "y"]), "a"),
        (where("tags", "contains", {}), ""),
        (where("tags", "contains", ["x"]), "d"),
        (where("ok", "==", True), "a"),
        (where("by", "<", "a"), "a"),
        (where("by", "in", [None]), "cd"),
        (where("x", ">", 1e308), "d"),
        (where("y", ">=", 0), ""),
        (where("y", "==", None), "abc"),
        (where("year", "<", np.nan), ""),
        (where("a.b", "==", 1), ""),
        (where("a.b\"') OR 1 --", "==", "%' OR '1"), "c"),
        (MetadataFilters(filters=[], condition="or"), "abcd"),
        (MetadataFilters(filters=[RECENT, BY_ANN]), "b"),
        (MetadataFilters(filters=[RECENT, *BY_ANN.filters], condition="or"), "abd"),
    ],
)
def test_filters(store, filters, expected):
    store.write([chunk(id_, **metadata) for id_, metadata in ROWS.items()], {})
    assert [found(store, mode=mode, filters=filters) for mode in MODES] == [list(expected)] * 3
    assert [node.id_ for node in store.nodes(filters)] == list(expected)
    assert [id_ for id_, metadata in ROWS.items() if filters.matches(metadata)] == list(expected)


@pytest.mark.parametrize("mode", MODES)
def test_filters_apply_before_any_cut(store, mode):
    crowd = [chunk(str(number), "word word") for number in range(1500)]
    others = [chunk("off", "other", [(-1, 0)], ours=1), chunk("on", "word x y z", [(0, 1)], ours=1)]
    store.write([others[0], *crowd, others[1]], {})
    (hit,) = hits(store, mode=mode, count=1, filters=where("ours", "==", 1))
    assert (hit.node_id, hit.score) == ("on", 0 if mode == "vector" else 1)


def test_a_reader_follows_any_series_of_writes(store, open_store):
    reader, draw, held = open_store(), random.Random(0), {}
    for step in range(120):
        document = str(draw.randrange(6))
        held.pop(document, None)
        if draw.random() < 0.3:
            store.delete_document(document)
        else:
            held[document] = [
                chunk(f"{step}.{at}", "word", windows or None, document, n=draw.randrange(3))
                for at in range(draw.randrange(12))
                for windows in [[(draw.gauss(0, 1), 1) for _ in range(draw.randrange(3))]]
            ]
            store.write(held[document], {document: "1"})
        filters, mode = draw.choice([None, where("n", "<", step % 3)]), draw.choice(MODES)
        expected = {
            each.node.id_: None if each.vectors is None else each.vectors[:, 0].max()
            for each in sum(held.values(), [])  # noqa: RUF017
            if not filters or filters.matches(each.node.metadata)
            if mode != "vector" or each.vectors is not None
        }
        seen = {hit.node_id: hit.similarity for hit in hits(reader, mode=mode, filters=filters)}
        assert seen == (dict.fromkeys(expected) if mode == "keyword" else pytest.approx(expected))


def test_searches_see_only_whole_documents_while_a_thread_writes(store):
    def write(version):
        chunks = [chunk(f"{version}.{at}", document="d", version=version) for at in range(20)]
        store.write(chunks, {"d": str(version)})

    write(0)
    with ThreadPoolExecutor(1) as pool:
        writes = [pool.submit(write, version) for version in range(1, 30)]
        for _ in range(30):
            versions = [hit.metadata["version"] for hit in hits(store)]
            assert versions == versions[:1] * 20 != []
    assert [each.result() for each in writes] == [None] * 29


def test_a_copy_is_one_file_that_a_snapshot_never_changes(store, tmp_path):
    store.write([chunk("a", document="d")], {"d": "1"}, FileState("f", "s", "h"))
    file = tmp_path / "odd #?% name" / "copy.db"
    file.parent.mkdir()
    store.copy_to(file)
    before, copy = file.read_bytes(), SQLiteStore(file, "first", snapshot=True)
    assert (found(copy), copy.files()) == (["a"], store.files())
    copy.write([chunk("b")], {})
    copy.delete_file("f")
    assert (found(copy), found(store)) == (["b"], ["a"])
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], before)
