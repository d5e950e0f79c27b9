"""Query engines, retrievers and agents as tools."""

import asyncio

import pytest
from pydantic import BaseModel

from treadle import (
    AgentTool,
    AgentWorkflow,
    Document,
    FunctionAgent,
    InputError,
    MockEmbedding,
    QueryEngineTool,
    RetrieverTool,
    ToolMetadata,
    VectorStoreIndex,
)
from treadle.testing import ScriptedLLM, call


class Blocking:
    def query(self, text):
        return f"About {text}"


class Awaited:
    async def aquery(self, text):
        return f"About {text}"


def retriever(*texts):
    documents = [Document(text=text, metadata={"file_name": "notes.md"}) for text in texts]
    index = VectorStoreIndex.from_documents(documents, embed_model=MockEmbedding(64))
    return index.as_retriever(similarity_top_k=2)


@pytest.mark.parametrize("engine", [Blocking(), Awaited()])
async def test_a_query_engine_answers_the_model(engine):
    tool = QueryEngineTool(query_engine=engine, metadata=ToolMetadata(name="kb", description="KB"))
    llm = ScriptedLLM([[call("kb", input="tides"), call("kb", input=" "), call("kb", q="x")], "OK"])
    await FunctionAgent(llm=llm, tools=[tool]).run("Tides?")
    good, empty, misnamed = (message.content for message in llm.requests[1].messages[-3:])
    assert good == str(QueryEngineTool.from_defaults(engine)("tides")) == "About tides"
    assert "empty" in empty
    assert "input: Field required" in misnamed
    assert llm.requests[0].tools[0].parameters["properties"] == {"input": {"type": "string"}}


def test_a_retriever_gives_its_hits_with_their_metadata():
    class Best:
        def postprocess_nodes(self, nodes, query_bundle):
            return nodes[:1]

    source = retriever("Yeast makes dough rise.", "The moon pulls the sea.")
    output = RetrieverTool.from_defaults(source, node_postprocessors=[Best()])("moon")
    assert output.content == "file_name: notes.md\n\nThe moon pulls the sea."
    assert [hit.text for hit in output.raw_output] == ["The moon pulls the sea."]
    assert RetrieverTool.from_defaults(retriever())("moon").content == "Nothing was found."


def test_the_wrong_thing_is_refused_with_the_fix():
    with pytest.raises(InputError, match="as_query_engine"):
        QueryEngineTool.from_defaults(retriever())
    with pytest.raises(InputError, match="as_retriever"):
        RetrieverTool.from_defaults(Blocking())
    with pytest.raises(InputError, match="AgentTool"):
        FunctionAgent(tools=[FunctionAgent()])


async def test_an_agent_or_a_team_is_a_tool_with_a_conversation_of_its_own():
    poet = FunctionAgent("Sea poet", "Writes verse.", llm=ScriptedLLM(["Waves", "Foam"]))
    team = AgentTool.from_defaults(AgentWorkflow([poet]), "team")
    llm = ScriptedLLM([call("Sea_poet", input="One"), call("team", input="Two"), "Done"])
    await FunctionAgent(llm=llm, tools=[AgentTool.from_defaults(poet), team]).run("Poems")
    assert llm.requests[0].tools[0].description == "Writes verse."
    assert [m.content for m in llm.requests[2].messages if m.role == "tool"] == ["Waves", "Foam"]
    assert [[m.content for m in r.messages] for r in poet.llm.requests] == [["One"], ["Two"]]


async def test_a_child_agent_that_times_out_is_stopped(tmp_path):
    stopped = asyncio.Event()

    async def hang():
        try:
            await asyncio.Event().wait()
        finally:
            stopped.set()

    child = FunctionAgent("Slow", llm=ScriptedLLM([call("hang")]), tools=[hang])
    llm = ScriptedLLM([call("Slow", input="Go"), "Gave up"])
    tools = [AgentTool.from_defaults(child, timeout=1)]
    result = await FunctionAgent(llm=llm, tools=tools, journal=tmp_path / "runs.db").run("Go")
    assert "timed out" in result.tool_errors[0]
    await stopped.wait()


async def test_the_model_reads_a_sub_agents_structured_answer():
    class Tally(BaseModel):
        count: int

    counter = FunctionAgent("Counter", llm=ScriptedLLM(["Two.", '{"count": 2}']), output_cls=Tally)
    llm = ScriptedLLM([call("Counter", input="Tides a day?"), "Two."])
    await FunctionAgent(llm=llm, tools=[AgentTool.from_defaults(counter)]).run("Count")
    assert llm.requests[1].messages[-1].content == '{"count":2}'


async def test_a_sub_agent_can_be_given_more_turns():
    def think() -> str:
        return "Hm."

    inner = FunctionAgent(llm=ScriptedLLM([call("think")] * 25 + ["Deep."]), tools=[think])
    tool = AgentTool.from_defaults(inner, "thinker", return_direct=True, max_iterations=30)
    outer = FunctionAgent(llm=ScriptedLLM([call("thinker", input="Why?")]), tools=[tool])
    assert str(await outer.run("Why?")) == "Deep."


async def test_a_sub_agents_tool_errors_are_among_its_parents(tmp_path):
    def look():
        raise OSError("disk")

    inner = FunctionAgent("Clerk", llm=ScriptedLLM([call("look"), "All is well."]), tools=[look])
    llm = ScriptedLLM([call("Clerk", input="Check"), "Fine."])
    outer = FunctionAgent(llm=llm, tools=[AgentTool.from_defaults(inner)], journal=tmp_path / "db")
    assert (await outer.run("Check")).tool_errors == ["Clerk: look raised OSError: disk"]
