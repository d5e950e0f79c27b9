"""An object on the wrong side of `from_llama_index`, or a setting that nothing reads, is named."""

import pytest
from llama_index import core as theirs
from llama_index.core.extractors import KeywordExtractor
from llama_index.core.llms import MockLLM
from llama_index.core.node_parser import TokenTextSplitter
from llama_index.core.retrievers import QueryFusionRetriever
from llama_index.core.workflow import Event

from treadle import (
    AgentWorkflow,
    Document,
    FunctionAgent,
    InputError,
    MockEmbedding,
    OpenAI,
    StopEvent,
    VectorStoreIndex,
    Workflow,
    WorkflowError,
    from_llama_index,
    step,
)
from treadle.testing import ScriptedLLM, call


@pytest.fixture
def index():
    return VectorStoreIndex.from_documents([Document(text="Tea.")], embed_model=MockEmbedding(8))


@pytest.mark.parametrize(
    "misuse",
    [
        lambda index: QueryFusionRetriever(
            [index.as_retriever()], MockLLM(), num_queries=1, use_async=False
        ).retrieve("tea"),
        lambda index: theirs.retrievers.VectorIndexRetriever(index),
        lambda index: setattr(theirs.Settings, "llm", ScriptedLLM([])),
        lambda index: theirs.VectorStoreIndex([], embed_model=MockEmbedding(8)),
        lambda index: TokenTextSplitter(tokenizer=str.split)([Document(text="Tea.")]),
    ],
    ids=["retriever", "index", "settings", "embedding", "document"],
)
def test_a_treadle_object_that_is_given_to_llamaindex_says_so(index, misuse):
    with pytest.raises((InputError, AttributeError), match="was given to LlamaIndex's"):
        misuse(index)


def test_a_model_in_a_field_of_llamaindexs_is_explained_above_pydantics_error(monkeypatch):
    monkeypatch.setattr("sys.unraisablehook", (printed := []).append)
    with pytest.raises(ValueError, match="instance of LLM"):
        KeywordExtractor(llm=ScriptedLLM([]))
    assert "given to LlamaIndex's KeywordExtractor" in str(printed[0].exc_value)


def test_a_llamaindex_object_that_treadle_has_a_class_for_says_what_to_import(index):
    with pytest.raises(InputError, match="Import QueryBundle from treadle"):
        index.as_retriever().retrieve(theirs.QueryBundle("tea"))


def test_setting_an_attribute_that_nothing_reads_is_an_error(index):
    llm, retriever = OpenAI("a", api_key="k"), index.as_retriever()
    for owner, name in [
        (llm, "model"),
        (llm, "top_p"),
        (index.as_query_engine(llm=llm), "streaming"),
        (FunctionAgent(llm=llm), "max_iterations"),
        (from_llama_index(MockLLM()), "tempreture"),
    ]:
        with pytest.raises(AttributeError, match=f"{name}.*no effect"):
            setattr(owner, name, 1)
    with pytest.raises(AttributeError, match="Did you mean 'similarity_top_k'"):
        retriever._similarity_top_k = 5


async def test_tools_that_are_added_to_an_agent_are_used():
    def pour() -> str:
        return "poured"

    agent = FunctionAgent(llm=ScriptedLLM([call("pour"), "Done."]))
    agent.tools.append(pour)
    assert (await agent.run("Tea?")).tool_calls[0].tool_output.content == "poured"


def test_parts_print_as_what_they_are(index):
    def pour(cups: int) -> None: ...

    agent = FunctionAgent("Host", tools=[pour], llm=OpenAI("gpt-5.5", api_key="secret"))
    assert repr(agent) == "FunctionAgent('Host', tools=['pour'], llm=OpenAI('gpt-5.5'))"
    assert repr(agent.tools) == "[<FunctionTool pour(cups)>]"
    assert repr(AgentWorkflow([agent])) == "AgentWorkflow(['Host'], root_agent='Host')"
    assert repr(index).startswith(f"VectorStoreIndex(index_id={index.index_id!r}, embed_model=")


def test_a_step_that_takes_an_event_of_llamaindexs_is_told_so():
    class Theirs(Event): ...

    with pytest.raises(WorkflowError, match="Theirs is LlamaIndex's kind of event"):

        class Flow(Workflow):
            @step
            async def take(self, ev: Theirs) -> StopEvent: ...

        Flow()
