"""LlamaIndex's tools, readers and smaller parts, and what happens to those left unwrapped."""

import subprocess
import sys
from datetime import date

import pytest
from llama_index import core as li
from llama_index.core import node_parser, postprocessor, tools, vector_stores
from llama_index.core.llms import ChatMessage, MockLLM
from llama_index.core.readers import StringIterableReader
from llama_index.core.readers.base import BaseReader
from llama_index.core.readers.json import JSONReader
from llama_index.core.tools.tool_spec.base import BaseToolSpec
from llama_index.core.workflow import Context
from pydantic import BaseModel, Field

import treadle
from treadle import (
    Document,
    FunctionAgent,
    InputError,
    MockEmbedding,
    Settings,
    SimpleDirectoryReader,
    VectorStoreIndex,
    from_llama_index,
)
from treadle.testing import ScriptedLLM, call


class Weather(BaseToolSpec):
    spec_functions = ("forecast", "reports")
    unit = "C"

    def forecast(self, city: str, days: int = 1) -> str:
        """The weather to come."""
        return f"{city}: rain for {days}"

    async def reports(self) -> list[li.Document]:
        """Past weather."""
        return [li.Document(text="It snowed.")]


def their_index():
    nodes = [li.schema.TextNode(text="The moon pulls the tides.", metadata={"file": "sea.md"})]
    return li.VectorStoreIndex(nodes, embed_model=li.MockEmbedding(2))


def splitter(size):
    return node_parser.TokenTextSplitter(chunk_size=size, chunk_overlap=0, tokenizer=str.split)


async def results(given, *calls):
    """What a model is told of its calls."""
    llm = ScriptedLLM([list(calls), "Done."])
    await FunctionAgent(tools=given, llm=llm).run("Go.")
    return [message.content for message in llm.requests[1].messages if message.role == "tool"]


async def test_a_tool_keeps_its_schema_and_gets_the_arguments_it_would_have():
    class Guest(BaseModel):
        name: str

    def book(guest: Guest, on: date, nights: int = Field(1, description="How long"), hotel=""):
        """Book a room."""
        return f"{guest} {on!r} {nights!r} {hotel}"

    theirs = tools.FunctionTool.from_defaults(book, "book.room", partial_params={"hotel": "Ritz"})
    tool = from_llama_index(theirs)
    assert (tool.metadata.name, tool.spec.description) == ("book_room", theirs.metadata.description)
    assert tool.spec.parameters["properties"]["nights"]["description"] == "How long"
    given = {"guest": {"name": "A"}, "on": "2030-01-02"}
    told = await results(
        [tool],
        call("book_room", **given),
        call("book_room", **given, nights="2"),
        call("book_room", **given, hotel="Other"),
        call("book_room", on="soon"),
    )
    assert told[0] == theirs(**given).content == "{'name': 'A'} '2030-01-02' 1 Ritz"
    assert told[1] == "{'name': 'A'} '2030-01-02' 2 Ritz"
    assert "hotel: Extra inputs" in told[2]
    assert "guest: Field required" in told[3]


async def test_open_arguments_pass_but_not_those_that_the_program_fixed():
    class Empty(BaseModel):
        pass

    def search(**options):
        return options

    theirs = tools.FunctionTool.from_defaults(search, fn_schema=Empty, partial_params={"user": 1})
    told = await results([from_llama_index(theirs)], call("search", q="x"), call("search", user=2))
    assert told == ["{'user': 1, 'q': 'x'}", "Invalid arguments for search: user can't be set."]


async def test_a_tool_gets_the_context_and_can_end_the_run():
    async def note(ctx: Context, text: str) -> str:
        await ctx.store.set("note", text)
        return "Noted."

    tool = from_llama_index(tools.FunctionTool.from_defaults(note, return_direct=True))
    handler = FunctionAgent(tools=[tool], llm=ScriptedLLM([call("note", text="hi")])).run("Go.")
    assert str(await handler) == "Noted."
    assert await handler.ctx.store.get("note") == "hi"


async def test_a_tool_of_ones_own_class_reports_errors_either_way():
    class Picky(tools.BaseTool):
        metadata = tools.ToolMetadata("Picky.", "picky", fn_schema=None)

        def __call__(self, text):
            if text == "raise":
                raise ValueError("Not that.")
            return tools.ToolOutput("picky", "Nor that.", raw_input={}, is_error=True)

    tool = from_llama_index(Picky())
    assert (await tool.acall("x")).is_error
    told = await results([tool], call("picky", input="raise"), call("picky", input="x"))
    assert told == ["picky raised ValueError: Not that.", "Nor that."]


async def test_a_spec_gives_its_tools_and_keeps_its_methods():
    spec = from_llama_index(Weather())
    asks = call("forecast", city="Oslo"), call("reports")
    for given in (
        spec,
        spec.to_tool_list(),
        await spec.to_tool_list_async(),
        from_llama_index(Weather().to_tool_list()),
    ):
        assert await results(given, *asks) == ["Oslo: rain for 1", "It snowed."]
    assert await results([spec.forecast], asks[0]) == ["Oslo: rain for 1"]
    assert [tool.metadata.name for tool in spec.to_tool_list(["reports"])] == ["reports"]
    assert (spec.unit, spec.forecast("Rome", days=2)) == ("C", "Rome: rain for 2")
    assert isinstance((await spec.reports())[0], Document)


@pytest.mark.parametrize("streaming", [False, True])
async def test_a_query_engine_answers_with_sources_alone_or_as_a_tool(streaming):
    theirs = their_index().as_query_engine(MockLLM(max_tokens=2), streaming=streaming)
    tool = from_llama_index(tools.QueryEngineTool.from_defaults(theirs))
    for answer in (
        await from_llama_index(theirs).aquery("Tides?"),
        await tool.query_engine.aquery("Tides?"),
        (await tool.acall("Tides?")).raw_output,
    ):
        assert isinstance(answer, treadle.Response)
        assert str(answer).split() == ["text", "text"]
        assert answer.source_nodes[0].metadata == {"file": "sea.md"}


def test_a_retriever_and_a_postprocessor_serve_an_engine():
    retriever = from_llama_index(their_index().as_retriever())
    engine = treadle.RetrieverQueryEngine.from_args(retriever, ScriptedLLM(["The moon."]))
    assert engine.query("Tides?").source_nodes[0].text == "The moon pulls the tides."

    documents = [Document(text="Tides.", metadata={"window": "All about tides."})]
    index = VectorStoreIndex.from_documents(documents, embed_model=MockEmbedding(8))
    widen = from_llama_index(postprocessor.MetadataReplacementPostProcessor("window"))
    (hit,) = index.as_query_engine(ScriptedLLM([]), node_postprocessors=[widen]).retrieve("tides")
    assert (hit.text, hit.similarity) == ("All about tides.", pytest.approx(1))


def test_a_node_parser_cuts_documents_and_a_change_of_it_is_noticed(tmp_path):
    documents = [Document(text="one two three four five six", id_="d")]
    chunks = from_llama_index(splitter(5)).get_nodes_from_documents(documents)
    assert [(type(each), each.ref_doc_id, each.start_char_idx) for each in chunks] == [
        (treadle.TextNode, "d", 0),
        (treadle.TextNode, "d", 14),
    ]

    def refreshed(size):
        stages = [from_llama_index(splitter(size))]
        index = VectorStoreIndex.open(tmp_path / "i.db", MockEmbedding(8), transformations=stages)
        return index.refresh_ref_docs(documents)

    assert [refreshed(5), refreshed(5), refreshed(6)] == [[True], [False], [True]]
    with Settings.override(node_parser=(parser := from_llama_index(splitter(5))), chunk_size=9):
        assert (Settings.node_parser.wrapped.chunk_size, parser.chunk_size) == (9, 5)


async def test_a_reader_gives_treadles_documents_in_every_way():
    class Lazy(BaseReader):
        def lazy_load_data(self, texts):
            yield from (li.Document(text=text) for text in texts)

    class Waiting(Lazy):
        async def aload_data(self, texts):
            return self.load_data(texts)

    for reader in from_llama_index([StringIterableReader(), Lazy(), Waiting()]):
        for documents in (
            reader.load_data(texts=["a", "b"]),
            reader.lazy_load_data(["a", "b"]),
            await reader.aload_data(["a", "b"]),
        ):
            assert [(type(d), d.text) for d in documents] == [(Document, "a"), (Document, "b")]
    texts = iter("ab")
    assert next(iter(from_llama_index(Lazy()).lazy_load_data(texts))).text == "a"
    assert list(texts) == ["b"]


def test_a_reader_reads_a_folders_files_with_the_same_ids_each_time(tmp_path):
    (folder := tmp_path / "data").mkdir()
    (folder / "a.conf").write_text('{"colour": "red"}')

    def readers():
        return {".conf": from_llama_index(JSONReader())}

    (one,), (again,) = (
        SimpleDirectoryReader(folder, file_extractor=readers()).load_data() for _ in range(2)
    )
    assert (one.text, one.metadata["file"], one.id_) == ('"colour": "red"', "a.conf", again.id_)
    index = VectorStoreIndex(embed_model=MockEmbedding(8))
    assert index.sync(folder, file_extractor=readers()).added == 1
    assert index.sync(folder, file_extractor=readers()).unchanged == 1


def test_documents_and_filters_are_copied():
    fields = {"text": "Hi", "id_": "d", "embedding": [1.0], "excluded_llm_metadata_keys": ["a"]}
    theirs = li.Document(metadata={"a": [1]}, **fields)
    (ours,) = from_llama_index([theirs])
    theirs.metadata["a"].append(2)
    assert ours == Document(metadata={"a": [1]}, **fields)

    def filters(kind, operator):
        one = kind.MetadataFilter(key="a", value="b", operator=operator)
        return kind.MetadataFilters(filters=[one], condition="or")

    assert from_llama_index(filters(vector_stores, ">")) == filters(treadle, ">")
    with pytest.raises(InputError, match="operators"):
        from_llama_index(filters(vector_stores, "text_match"))


def test_treadles_own_objects_pass_and_others_are_refused():
    wrapped = from_llama_index(MockLLM())
    for own in wrapped, ScriptedLLM([]), MockEmbedding(2), Document(), treadle.SentenceSplitter():
        assert from_llama_index(own) is own
    assert from_llama_index([len, wrapped]) == [len, wrapped]
    for other, message in [
        (MockLLM, r"not a class. Give MockLLM\(...\)"),
        (None, "not a NoneType"),
        (["text"], "not a str"),
        (li.PromptTemplate("{a}"), "not a PromptTemplate. Use treadle's"),
    ]:
        with pytest.raises(InputError, match=message):
            from_llama_index(other)


def index():
    return VectorStoreIndex(embed_model=MockEmbedding(2))


def tool():
    return Weather().to_tool_list()[0]


@pytest.mark.parametrize(
    "use",
    [
        lambda: setattr(Settings, "llm", MockLLM()),
        lambda: setattr(Settings, "embed_model", li.MockEmbedding(2)),
        lambda: setattr(Settings, "transformations", [splitter(5)]),
        lambda: Settings.override(node_parser=splitter(5)).__enter__(),
        lambda: FunctionAgent(llm=MockLLM()),
        lambda: FunctionAgent(tools=[tool()]),
        lambda: FunctionAgent(tools=iter([tool()])),
        lambda: FunctionAgent(tools=Weather()),
        lambda: treadle.AgentWorkflow.from_tools_or_functions([tool()], ScriptedLLM([])),
        lambda: ScriptedLLM([]).chat_with_tools([tool()], "Hi"),
        lambda: ScriptedLLM([]).chat([ChatMessage("Hi")]),
        lambda: treadle.Memory.from_defaults(chat_history=[ChatMessage("Hi")]),
        lambda: index().as_query_engine(MockLLM()),
        lambda: index().as_chat_engine(llm=MockLLM()),
        lambda: index().as_query_engine(node_postprocessors=[postprocessor.LongContextReorder()]),
        lambda: index().as_retriever(filters=vector_stores.MetadataFilters(filters=[])),
        lambda: index().insert(li.Document(text="Hi")),
        lambda: index().insert_nodes([li.schema.TextNode(text="Hi")]),
        lambda: VectorStoreIndex(embed_model=li.MockEmbedding(2)),
        lambda: VectorStoreIndex(transformations=[splitter(5)]),
        lambda: VectorStoreIndex.from_vector_store(vector_stores.SimpleVectorStore()),
        lambda: treadle.IngestionPipeline([], vector_store=vector_stores.SimpleVectorStore()),
        lambda: treadle.IngestionPipeline([]).run(documents=[li.Document(text="Hi")]),
        lambda: treadle.SentenceSplitter()([li.Document(text="Hi")]),
        lambda: SimpleDirectoryReader(".", file_extractor={".json": JSONReader()}),
        lambda: treadle.RetrieverQueryEngine(their_index().as_retriever()),
        lambda: treadle.RetrieverTool.from_defaults(their_index().as_retriever()),
        lambda: treadle.QueryEngineTool.from_defaults(their_index().as_query_engine(MockLLM())),
        lambda: treadle.RouterQueryEngine.from_defaults([tool()]),
    ],
)
def test_an_unwrapped_object_is_refused_at_once_with_the_fix(use):
    with pytest.raises(InputError, match=r"LlamaIndex object.*from_llama_index"):
        use()


def test_treadle_works_without_llama_index():
    program = """
import sys, treadle
model = treadle.MockEmbedding(2)
assert treadle.from_llama_index(model) is model
assert "llama_index" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
