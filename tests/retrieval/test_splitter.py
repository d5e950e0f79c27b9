import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import Document, InputError, MetadataMode, NodeParser, SentenceSplitter, TextNode


def by_words(size, overlap=0):
    return SentenceSplitter(chunk_size=size, chunk_overlap=overlap, tokenizer=str.split)


@settings(deadline=None, database=None)
@given(st.lists(st.sampled_from(["word", " ", ". ", "\n", "\n\n", "# ", "é", "😀", "|", "\r\n"])))
def test_chunks_are_exact_spans_that_fit_and_lose_nothing(pieces):
    document = Document(text="".join(pieces) * 9)
    nodes = by_words(6).get_nodes_from_documents([document])
    for node in nodes:
        assert node.text == document.text[node.start_char_idx : node.end_char_idx]
        assert node.ref_doc_id == document.doc_id
        assert 0 < len(node.text.split()) <= 6
    assert "".join("".join(node.text for node in nodes).split()) == "".join(document.text.split())


def test_a_paragraph_that_fits_is_not_cut_and_a_heading_stays_with_it():
    text = "One two. Three.\n\n# Next\n\nFour five. Six seven."
    assert by_words(7).split_text(text) == ["One two. Three.", "# Next\n\nFour five. Six seven."]


def test_wrapped_lines_are_cut_at_sentences():
    assert by_words(5).split_text("One two. Three four\nfive six.") == [
        "One two.",
        "Three four\nfive six.",
    ]


def test_chunks_overlap_on_request():
    assert by_words(3, 1).split_text("a b c d e") == ["a b c", "c d e"]


def test_a_chunk_inside_a_markdown_table_carries_the_header():
    text = (
        "| item | price |\n|---|--:|\n"
        + "| tea | 2 |\n" * 9
        + "\nAll prices are in euros, with tax."
    )
    first, *inside, last = by_words(11)([Document(text=text)])
    assert inside
    for node in inside:
        assert node.get_content(MetadataMode.EMBED).startswith("| item | price |\n| tea")
    assert "table_header" not in first.metadata | last.metadata


def test_an_overlap_as_large_as_the_chunk_is_refused():
    with pytest.raises(InputError, match="chunk_overlap"):
        by_words(5, 5)


@pytest.mark.parametrize("unit", ["潮汐涨落", '{"a":[1,2]},', "word ", "x" + " " * 3000])
def test_the_work_on_text_without_boundaries_grows_with_its_length(unit):
    def work(length):
        seen, text = [], unit * (length // len(unit))
        splitter = SentenceSplitter(chunk_size=40, tokenizer=lambda t: seen.append(len(t)) or t)
        assert "".join(splitter.split_text(text)).replace(" ", "") == text.replace(" ", "")
        return sum(seen)

    assert work(48_000) < 5 * work(12_000) + 100


def test_code_is_cut_between_definitions_and_then_methods():
    first = "# Adds.\ndef add(a, b):\n    c = a + b\n\n    return c"
    one, two = (f"def {name}(self):\n        x = 1\n\n        return x + 1 + 2" for name in "fg")
    code = f"import os, re, sys\n\n{first}\n\n\nclass A:\n    {one}\n\n    {two}\n"
    nodes = by_words(14)([Document(text=code, metadata={"file_name": "a.py"})])
    assert [n.text for n in nodes] == ["import os, re, sys", first, f"class A:\n    {one}", two]


def test_llamaindex_arguments_are_honoured():
    splitter = SentenceSplitter.from_defaults(
        chunk_size=5,
        tokenizer=str.split,
        paragraph_separator="<p>",
        include_metadata=False,
        id_func=lambda number, document: f"{document.doc_id}-{number}",
    )
    nodes = splitter([Document(text="a b <p> c. D e f", id_="d", metadata={"k": 1})])
    assert [(n.id_, n.text, n.metadata) for n in nodes] == [
        ("d-0", "a b <p>", {}),
        ("d-1", "c. D e f", {}),
    ]


class ByText(NodeParser):
    def split_text(self, text):
        return text.split()


class ByNodes(NodeParser):
    def _parse_nodes(self, nodes, show_progress=False, **kwargs):
        return [TextNode(text=word) for node in nodes for word in node.text.split()]


@pytest.mark.parametrize("parser", [ByText(), ByNodes()])
async def test_a_users_parser_gives_chunks_with_offsets_and_metadata(parser):
    document = Document(text="ab b ab", metadata={"k": 1}, excluded_llm_metadata_keys=["k"])
    nodes = await parser.aget_nodes_from_documents([document])
    assert [node.start_char_idx for node in nodes] == [0, 3, 5]
    for node in nodes:
        assert (node.ref_doc_id, node.metadata) == (document.doc_id, {"k": 1})
        assert node.excluded_llm_metadata_keys == ["k"]


@pytest.mark.parametrize("fence", ["```", "~~~"])
def test_a_block_of_code_is_not_cut_at_its_comment(fence):
    block = f"{fence}sh\ntar cf a.tar data\n\n# check the copy\ntar tf a.tar\n{fence}"
    text = "# Backups\n\n" + "Copy the archive every night. " * 9 + f"\n\n{block}\n\nThen rest."
    nodes = SentenceSplitter(chunk_size=55, tokenizer=str.split)([Document(text=text)])
    assert any(block in node.text for node in nodes)
    assert all("check" not in node.metadata.get("headings", "") for node in nodes)
