import asyncio
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

from treadle import (
    BaseReader,
    Document,
    InputError,
    MetadataFilter,
    MetadataFilters,
    MetadataMode,
    MockEmbedding,
    NodeRelationship,
    QueryBundle,
    SentenceSplitter,
    Settings,
    SimpleDirectoryReader,
    StorageContext,
    SummaryIndex,
    TextNode,
    TransformComponent,
    VectorStoreIndex,
    load_index_from_storage,
)


class Counting(MockEmbedding):
    def __init__(self):
        super().__init__(64)
        self.texts = []

    def _get_text_embedding(self, text):
        self.texts.append(text)
        return super()._get_text_embedding(text)


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def folder(tmp_path, home):
    folder = tmp_path / "docs"
    (folder / "sea").mkdir(parents=True)
    (folder / "sea/Tides.md").write_text("# Tides\n\nThe moon pulls the water.")
    (folder / "bread.txt").write_text("Yeast makes dough rise.")
    (folder / "bees.txt").write_text("Bees dance to share directions.")
    return folder


def counts(report):
    return report.added, report.updated, report.removed, report.unchanged


def search(index, query, k=100):
    return index.as_retriever(similarity_top_k=k).retrieve(query)


def test_a_hit_says_where_it_is_from_and_the_folder_is_only_read(folder):
    before = {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}
    index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    assert counts(index.sync(folder)) == (3, 0, 0, 0)
    assert search(index, "moon", 1)[0].metadata == {
        "file": "sea/Tides.md",
        "page": None,
        "title": "Tides",
        "file_name": "Tides.md",
        "file_path": str(folder / "sea/Tides.md"),
    }
    assert {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]} == before


def test_one_file_can_be_indexed(folder):
    index = VectorStoreIndex.for_folder(folder / "bees.txt", MockEmbedding(64))
    index.sync(folder / "bees.txt")
    assert [hit.metadata["file"] for hit in search(index, "moon")] == ["bees.txt"]


def test_a_second_sync_reads_and_embeds_nothing_but_names_the_skipped(folder, monkeypatch):
    (folder / "photo.png").write_bytes(b"\x89PNG")
    VectorStoreIndex.for_folder(folder, Counting()).sync(folder)
    read = []
    monkeypatch.setattr(Path, "read_bytes", read.append)
    report = VectorStoreIndex.for_folder(folder, model := Counting()).sync(folder)
    assert counts(report) == (0, 0, 0, 3)
    assert [skipped.file for skipped in report.skipped] == ["photo.png"]
    assert read == model.texts == []


def test_sync_follows_edits_renames_and_deletions_and_embeds_only_new_text(folder):
    (folder / "gone.txt").write_text("Obsolete.")
    index = VectorStoreIndex.for_folder(folder, model := Counting())
    index.sync(folder)
    reader = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    assert len(search(reader, "anything")) == 4
    model.texts.clear()

    status = (folder / "bread.txt").stat()
    (folder / "bread.txt").write_text("Steam makes crust crisp")  # the same size and time
    os.utime(folder / "bread.txt", ns=(status.st_atime_ns, status.st_mtime_ns))
    (folder / "bees.txt").rename(folder / "hive.txt")
    (folder / "sea/Tides.md").rename(folder / "moon.md")
    (folder / "gone.txt").unlink()

    assert counts(index.sync(folder)) == (2, 1, 3, 0)
    assert model.texts == ["Steam makes crust crisp"]
    assert {hit.metadata["file"]: hit.text[:5] for hit in search(reader, "yeast obsolete")} == {
        "bread.txt": "Steam",
        "hive.txt": "Bees ",
        "moon.md": "# Tid",
    }
    (folder / "hive.txt").touch()
    assert counts(index.sync(folder)) == (0, 0, 0, 3)


def test_a_file_that_turns_unreadable_leaves_the_index(folder):
    index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    index.sync(folder)
    (folder / "bees.txt").write_bytes(bytes(range(256)))
    assert [skipped.file for skipped in index.sync(folder).skipped] == ["bees.txt"]
    assert "bees.txt" not in [hit.metadata["file"] for hit in search(index, "bees")]


@pytest.mark.skipif(sys.platform != "linux", reason="needs file names that are not UTF-8")
def test_a_file_name_that_is_not_utf8_is_indexed(folder):
    (folder / os.fsdecode(b"caf\xe9.txt")).write_text("Espresso.")
    index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    index.sync(folder)
    assert search(index, "espresso")[0].metadata["file"] == "caf\\xe9.txt"


def test_every_chunk_of_a_long_table_names_its_columns(folder):
    (folder / "stock.csv").write_text("Item,Count\n" + "".join(f"bolt,{n}\n" for n in range(300)))
    index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    index.sync(folder)
    hits = [hit for hit in search(index, "bolt") if hit.metadata["file"] == "stock.csv"]
    rows = {line for hit in hits for line in hit.text.splitlines()}
    assert len(hits) > 3
    assert rows == {"Item | Count", *(f"Item: bolt; Count: {n}" for n in range(300))}


def test_every_chunk_is_embedded_under_its_title_and_fits_the_window():
    document = Document(text="The sea is wide. " * 300, metadata={"title": "A long voyage"})
    index = VectorStoreIndex.from_documents([document], embed_model=(model := Counting()))
    assert len(search(index, QueryBundle("voyage", embedding=[0.0] * 64))) == len(model.texts) > 1
    for text in model.texts:
        assert text.startswith("A long voyage\nThe sea")
        assert len(model.tokenize(text)) <= model.max_tokens


async def test_inserting_replaces_a_document_and_searches_run_side_by_side():
    with Settings.override(embed_model=MockEmbedding(8)):
        index = VectorStoreIndex()
    retriever = index.as_retriever()
    assert retriever.retrieve("x") == []
    index.insert(Document(text="Old.", doc_id="d"))
    index.insert(Document(text="New.", doc_id="d"))
    for hits in await asyncio.gather(*(retriever.aretrieve("old") for _ in range(8))):
        assert [(hit.text, hit.node.ref_doc_id) for hit in hits] == [("New.", "d")]


def test_another_embedding_model_of_the_same_size_is_refused(folder):
    VectorStoreIndex.for_folder(folder, MockEmbedding(384)).sync(folder)
    with pytest.raises(InputError, match=r"mock-384.*all-MiniLM-L6-v2"):
        VectorStoreIndex.for_folder(folder)


SYNC = """
import os, signal, sys
from treadle import MockEmbedding, VectorStoreIndex

class Mortal(MockEmbedding):
    def _get_text_embedding(self, text):
        if sys.argv[2] in text:
            os.kill(os.getpid(), signal.SIGKILL)
        return super()._get_text_embedding(text)

print(VectorStoreIndex.for_folder(sys.argv[1], Mortal(64)).sync(sys.argv[1]).added)
"""


def test_a_killed_sync_leaves_whole_files_and_the_next_does_the_rest(folder):
    (folder / "long.txt").write_text("".join(f"Some words, {n}. " for n in range(2000)) + "Fatal.")
    killed = subprocess.run([sys.executable, "-c", SYNC, folder, "Fatal"])
    assert killed.returncode == -signal.SIGKILL
    index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    assert {hit.metadata["file"] for hit in search(index, "words")} == {"bees.txt", "bread.txt"}
    assert counts(index.sync(folder)) == (2, 0, 0, 2)
    assert "Fatal" in search(index, "fatal", 1)[0].text


def test_several_processes_can_sync_at_once(folder):
    for number in range(60):
        (folder / f"{number}.txt").write_text(f"Note {number}.")
    command = [sys.executable, "-c", SYNC, folder, "never"]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert sum(int(process.communicate()[0]) for process in processes) == 63
    assert len(search(VectorStoreIndex.for_folder(folder, MockEmbedding(64)), "note")) == 63


def test_a_file_skipped_for_its_content_is_named_again_but_not_read_until_it_changes(
    folder, monkeypatch
):
    (folder / "blob.txt").write_bytes(bytes(range(256)))
    index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    (skipped,) = index.sync(folder).skipped
    with monkeypatch.context() as patch:
        patch.setattr(Path, "read_bytes", None)
        report = index.sync(folder)
    assert (counts(report), report.skipped) == ((0, 0, 0, 3), [skipped])
    (folder / "blob.txt").write_text("Mended.")
    assert counts(index.sync(folder)) == (1, 0, 0, 3)
    (folder / "blob.txt").write_bytes(b"")
    assert counts(index.sync(folder)) == (0, 0, 1, 3)
    (folder / "blob.txt").unlink()
    assert counts(index.sync(folder)) == (0, 0, 0, 3)


def test_another_version_of_treadle_tries_a_skipped_file_again(folder, monkeypatch):
    (folder / "a.json").write_text("[[[1]]]")
    index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    with monkeypatch.context() as older:
        older.setattr("treadle.retrieval.ingest.sync.reading_hash", lambda: "older")
        older.setattr("treadle.retrieval.readers.records.MAX_DEPTH", 1)
        assert [skipped.file for skipped in index.sync(folder).skipped] == ["a.json"]
    assert counts(index.sync(folder)) == (1, 0, 0, 3)


def test_sync_reads_a_file_again_when_its_encoding_is_named(folder):
    (folder / "note.txt").write_bytes("Її є".encode("cp1251"))
    index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    assert "utf-8" in index.sync(folder, encoding="utf-8", errors="strict").skipped[0].reason
    assert index.sync(folder, encoding="koi8-r").added == 1
    assert index.sync(folder, encoding="cp1251").updated == 4
    assert counts(index.sync(folder, encoding="cp1251")) == (0, 0, 0, 4)
    assert search(index, "її", 1)[0].text == "Її є"


def test_sync_follows_a_users_reader_and_tries_its_failures_again(folder):
    class Signed(BaseReader):
        is_down = False

        def __init__(self, name):
            self.name = name

        def load_data(self, file, extra_info=None):
            if self.is_down:
                raise ConnectionError
            return [Document(text=f"{file.read_text()} {self.name}")]

    def sync(name):
        return counts(index.sync(folder, file_extractor={".md": Signed(name)}))

    index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
    index.sync(folder)
    assert [sync("draft"), sync("draft")] == [(0, 1, 0, 2), (0, 0, 0, 3)]
    Signed.is_down = True
    assert sync("final") == (0, 0, 1, 2)
    Signed.is_down = False
    assert sync("final") == (1, 0, 0, 2)
    assert search(index, "moon", 1)[0].text.endswith("final")


def test_a_chunk_names_its_document():
    document = Document(text="Tides.", id_="sea", metadata={"year": 2020})
    (hit,) = search(SummaryIndex.from_documents([document]), "tides")
    source = hit.node.relationships[NodeRelationship.SOURCE]
    assert (source, source.node_id, source.metadata) == (
        hit.node.source_node,
        "sea",
        {"year": 2020},
    )
    assert (document.source_node, document.relationships) == (None, {})
    with pytest.raises(TypeError):  # rather than be lost
        document.relationships[NodeRelationship.SOURCE] = source


def test_an_embedding_can_be_set_to_a_numpy_array():
    node, document = TextNode(text="Node."), Document(text="Document.")
    node.embedding, document.embedding = np.eye(2)
    index = VectorStoreIndex([node], embed_model=MockEmbedding(2), transformations=[])
    index.insert(document)
    assert search(index, QueryBundle("x", embedding=[0, 1]))[0].text == "Document."


def test_a_changed_splitter_cuts_the_files_again(folder):
    VectorStoreIndex.for_folder(folder, MockEmbedding(64)).sync(folder)
    for expected in [(0, 3, 0, 0), (0, 0, 0, 3)]:
        with Settings.override(chunk_size=3):
            index = VectorStoreIndex.for_folder(folder, MockEmbedding(64))
        assert counts(index.sync(folder)) == expected
    assert max(len(node.text.split()) for node in index.docstore.docs.values()) <= 3


def test_changed_code_or_arguments_count_but_what_a_transformation_notes_does_not(tmp_path):
    class Tag(TransformComponent):
        def __init__(self, tag):
            self.tag, self.calls = tag, 0

        def __call__(self, nodes, **kwargs):
            self.calls += 1
            for node in nodes:
                node.text += self.tag
            return nodes

    document = Document(text="Tides", id_="d")

    def refresh(stage):
        index = VectorStoreIndex.open(tmp_path / "i.db", Counting(), transformations=[stage])
        return index.refresh_ref_docs([document]), search(index, "tides")[0].text

    tag = Tag("!")
    assert [refresh(tag), refresh(tag)] == [([True], "Tides!"), ([False], "Tides!")]
    assert refresh(Tag("?")) == ([True], "Tides?")
    assert refresh(lambda nodes: [TextNode(text=n.text.upper()) for n in nodes])[1] == "TIDES"
    assert refresh(lambda nodes: [TextNode(text=n.text.lower()) for n in nodes])[1] == "tides"
    assert document.text == "Tides"


@pytest.mark.parametrize("kind", [VectorStoreIndex, SummaryIndex])
@pytest.mark.parametrize("filename_as_id", [False, True])
def test_refreshing_a_reread_folder_embeds_only_what_changed(folder, kind, filename_as_id):
    def read():
        return SimpleDirectoryReader(folder, filename_as_id=filename_as_id).load_data()

    index = kind.from_documents(read(), embed_model=(model := Counting()))
    model.texts.clear()
    assert (index.refresh_ref_docs(read()), model.texts) == ([False, False], [])
    (folder / "bread.txt").write_text("Steam.")
    assert index.refresh_ref_docs(read()) == [False, True]
    assert {hit.text[:5] for hit in search(index, "yeast")} == {"Bees ", "Steam"}


@pytest.mark.parametrize("filename_as_id", [False, True])
def test_a_first_sync_takes_over_what_a_reader_loaded(folder, filename_as_id):
    reader = SimpleDirectoryReader(folder, recursive=True, filename_as_id=filename_as_id)
    documents = [*reader.load_data(), Document(text="Mine.")]
    index = VectorStoreIndex.from_documents(documents, embed_model=(model := Counting()))
    model.texts.clear()
    (folder / "bread.txt").write_text("Steam.")
    (folder / "bees.txt").unlink()
    assert (counts(index.sync(folder)), model.texts) == ((0, 1, 1, 1), ["Steam."])
    assert sorted(hit.text[:5] for hit in search(index, "x")) == ["# Tid", "Mine.", "Steam"]


def test_documents_are_listed_updated_and_deleted_by_id():
    index = VectorStoreIndex(
        [TextNode(text="Loose.", ref_doc_id="n", id_="1")], embed_model=MockEmbedding(8)
    )
    index.insert(Document(text="Old.", doc_id="d", extra_info={"year": 1999}))
    index.update_ref_doc(Document(text="Old.", doc_id="d", metadata={"year": 2000}))
    info = index.ref_doc_info
    assert (info["n"].node_ids, info["d"].metadata) == (["1"], {"year": 2000})
    assert [node.text for node in index.docstore.get_nodes(info["d"].node_ids)] == ["Old."]
    versions = [Document(text=text, doc_id="d", metadata={"year": 2000}) for text in ("B", "Old.")]
    assert index.refresh_ref_docs(versions) == [True, True]
    with pytest.raises(InputError, match="takes a list"):
        index.delete_nodes("12")
    index.delete_nodes(index.ref_doc_info["d"].node_ids)
    assert [hit.text for hit in search(index, "old")] == ["Loose."]
    index.insert(versions[1])
    index.delete_ref_doc("n", delete_from_docstore=True)
    index.delete_ref_doc("never there")
    assert [hit.text for hit in search(index, "loose")] == ["Old."]


def test_a_summary_index_gives_every_chunk_in_order_and_embeds_nothing():
    documents = [Document(text=f"Part {n}.", metadata={"odd": n % 2}) for n in range(40)]
    with Settings.override(embed_model="local:/no/such/model"):
        index = SummaryIndex.from_documents(documents)
        assert [hit.text for hit in index.as_retriever().retrieve("x")] == [
            document.text for document in documents
        ]
    odd = MetadataFilters(filters=[MetadataFilter(key="odd", value=1)])
    assert len(index.as_retriever(filters=odd).retrieve("x")) == 20


@pytest.mark.parametrize("workers", [1, 3])
def test_a_generator_is_searchable_as_it_runs_and_what_came_before_its_failure_is_kept(workers):
    model = MockEmbedding(8)
    model.num_workers = workers
    index = VectorStoreIndex(embed_model=model)

    def documents():
        for number in range(203):
            assert number - len(index.ref_doc_info) <= 16 * (workers + 1)
            yield Document(text=f"Note {number}.")
        assert search(index, "note")
        raise ConnectionError

    with pytest.raises(ConnectionError):
        index.refresh_ref_docs(documents())
    assert [node.text for node in index.docstore.docs.values()] == [
        f"Note {number}." for number in range(203)
    ]


def test_batches_span_documents_and_are_embedded_side_by_side(capsys):
    class Paired(MockEmbedding):
        num_workers, both = 2, threading.Barrier(2, timeout=20)

        def _get_text_embeddings(self, texts):
            self.both.wait()
            assert len(texts) == 16
            return super()._get_text_embeddings(texts)

    documents = [Document(text=f"Note {number}.") for number in range(64)]
    index = VectorStoreIndex.from_documents(
        documents, show_progress=True, transformations=[SentenceSplitter(), Paired(8)]
    )
    assert len(search(index, "note")) == 64
    assert "64/64" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("documents", "keywords", "message"),
    [
        (["text"], {}, r"Document\(text="),
        (Document(text="a"), {}, "must be a list"),
        ([Document(text="a", metadata={"f": object()})], {}, "must fit JSON"),
        ([], {"transformations": [SentenceSplitter]}, "list such as"),
        ([Document(text="a")], {"transformations": [lambda nodes: None]}, "<lambda> returns"),
        ([], {"transformations": [MockEmbedding(4)]}, "mock-8.*mock-4"),
    ],
)
def test_wrong_input_is_explained(documents, keywords, message):
    with pytest.raises(InputError, match=message):
        VectorStoreIndex.from_documents(documents, embed_model=MockEmbedding(8), **keywords)


def test_an_llm_is_shown_the_users_metadata_and_the_file_once(folder):
    (document,) = SimpleDirectoryReader(
        input_files=[folder / "bees.txt"], file_metadata=lambda _: {"team": "Hive", "cost": 3}
    ).load_data()
    document.excluded_llm_metadata_keys = ["cost"]
    (hit,) = search(VectorStoreIndex.from_documents([document], embed_model=Counting()), "bees")
    assert hit.get_content(MetadataMode.LLM) == f"file: bees.txt\nteam: Hive\n\n{document.text}"
    assert "cost: 3" in hit.get_content(MetadataMode.ALL)
    assert str(hit) == f"Node ID: {hit.node_id}\nText: {hit.text}\nScore: {hit.get_score():.3f}\n"


async def test_a_transformations_declared_fields_are_its_arguments(tmp_path):
    class Tag(TransformComponent):
        tag: str

        def __call__(self, nodes):
            return [node.model_copy(update={"text": node.text + self.tag}) for node in nodes]

    def opened(tag):
        stages = [Tag(tag=tag)]
        return VectorStoreIndex.open(tmp_path / "a.db", MockEmbedding(4), transformations=stages)

    document = Document(text="Tides", id_="d")
    await opened("!").ainsert(document)
    assert [opened(tag).refresh_ref_docs([document]) for tag in "!?"] == [[False], [True]]
    await opened("?").ainsert_nodes([TextNode(text="Bees")])
    assert [node.text for node in opened("?").docstore.docs.values()] == ["Tides?", "Bees"]
    with pytest.raises(TypeError, match="'tag'"):
        Tag(tags="!")


def test_syncing_another_folder_that_is_empty_removes_nothing(folder, tmp_path_factory):
    index = VectorStoreIndex([], embed_model=MockEmbedding(64))
    index.sync(folder)
    with pytest.raises(InputError, match="nothing was removed"):
        index.sync(tmp_path_factory.mktemp("unmounted"))
    assert counts(index.sync(folder)) == (0, 0, 0, 3)


def test_a_changed_instruction_embeds_everything_again(folder, tmp_path_factory):
    class Instructed(MockEmbedding):
        def _get_text_embedding(self, text):
            embedded.append(text)
            return super()._get_text_embedding(text)

    file, times = tmp_path_factory.mktemp("index") / "a.db", []
    for instruction in ("passage: ", "passage: ", "document: "):
        model, embedded = Instructed(64), []
        model.text_instruction = instruction
        VectorStoreIndex.open(file, model).sync(folder)
        times.append(len(embedded))
    assert times[0] == times[2] > times[1] == 0


def test_a_loaded_index_reads_again_the_files_whose_reader_has_changed(
    folder, tmp_path_factory, monkeypatch
):
    (folder / "a.csv").write_text("Item;Price\nRope;12")
    storage = tmp_path_factory.mktemp("storage")
    with monkeypatch.context() as older:
        older.setattr("treadle.retrieval.ingest.ingester.reading_hash", lambda: "")
        older.setattr("treadle.retrieval.readers.sheets.separated.sheet_text", lambda _: "Rope")
        index = VectorStoreIndex([], embed_model=MockEmbedding(64))
        index.sync(folder)
        index.storage_context.persist(storage)
    context = StorageContext.from_defaults(persist_dir=storage)
    index = load_index_from_storage(context, embed_model=MockEmbedding(64))
    assert counts(index.sync(folder)) == (0, 1, 0, 3)
