import asyncio
import json

import pytest

from treadle import (
    BaseCallbackHandler,
    BaseQueryEngine,
    BaseRetriever,
    CallbackManager,
    ContextSerdeError,
    CustomQueryEngine,
    FunctionAgent,
    InputError,
    LLMMultiSelector,
    ModelUnavailableError,
    QueryEngineTool,
    Response,
    RetrieverQueryEngine,
    RouterQueryEngine,
    Settings,
    StartEvent,
    StopEvent,
    StreamingResponse,
    Workflow,
    cite,
    step,
)
from treadle.testing import ScriptedLLM, call, check_recovery

from .answering import Shelf, hits, sent

TIDE = "The tide turns at noon."


def engine(replies, *texts, **options):
    return RetrieverQueryEngine.from_args(Shelf(*texts or [TIDE]), ScriptedLLM(replies), **options)


def tool(engine, name=None):
    return QueryEngineTool.from_defaults(engine, name, f"All about {name}.")


class Asking(Workflow):
    def __init__(self, engine, **options):
        super().__init__(**options)
        self.engine = engine

    @step
    async def ask(self, ev: StartEvent) -> StopEvent:
        return StopEvent(result=await self.engine.aquery("When?"))


def test_a_response_has_its_text_and_sources():
    response = engine(["At noon."]).query("When does the tide turn?")
    assert (str(response), response.response) == ("At noon.", "At noon.")
    assert [hit.text for hit in response.source_nodes] == [TIDE]
    assert response.get_formatted_sources(8).endswith("): The tide...")


def test_with_no_hits_left_it_says_so_and_asks_no_model():
    class DropAll:
        def postprocess_nodes(self, nodes, query_bundle):
            return []

    for streaming in (False, True):
        response = engine([], node_postprocessors=[DropAll()], streaming=streaming).query("When?")
        assert str(response).startswith("Nothing was found")
        assert (response.source_nodes, response.citations) == ([], [])


def test_no_text_gives_only_sources():
    response = engine([], response_mode="no_text").query("When?")
    assert (str(response), len(response.source_nodes)) == ("", 1)


@pytest.mark.parametrize("question", ["", "  ", None, "x" * 10_001])
def test_a_question_that_cannot_be_asked_is_refused(question):
    with pytest.raises(InputError):
        engine([]).query(question)


def test_a_stream_gives_only_the_last_answer_and_then_keeps_it(capsys):
    streaming = engine(
        ["Draft.", "At high noon."], "A", "B", response_mode="refine", streaming=True
    )
    response = streaming.query("When?")
    assert len(response.source_nodes) == 2
    assert list(response.response_gen) == ["At ", "high ", "noon."]
    response.print_response_stream()
    assert capsys.readouterr().out == str(response) == "At high noon."


async def test_a_stream_that_was_left_does_not_pass_for_the_whole_answer():
    response = await engine(["At high noon."], streaming=True).aquery("When?")
    deltas = response.async_response_gen()
    assert await anext(deltas) == "At "
    await deltas.aclose()
    with pytest.raises(InputError, match="left before the end"):
        await response.aget_response()


def test_prompts_are_read_and_replaced_by_llamaindex_keys():
    llm = ScriptedLLM(["Aye."])
    asking = RetrieverQueryEngine.from_args(Shelf(TIDE), llm)
    qa, refine = asking.get_prompts()
    assert (qa, refine) == tuple(
        f"response_synthesizer:{n}_template" for n in ("text_qa", "refine")
    )
    asking.update_prompts({qa: "Arr: {context_str} {query_str}"})
    with pytest.raises(InputError, match="text_qa_template"):
        asking.update_prompts({qa: "{context_str}", "text_qa_template": "{context_str}"})
    asking.query("When?")
    assert sent(llm) == [f"Arr: {TIDE} When?"]


def test_users_write_engines_of_their_own():
    class Echo(BaseQueryEngine):
        def _query(self, query_bundle):
            return query_bundle.query_str

    class First(CustomQueryEngine):
        retriever: BaseRetriever

        def custom_query(self, query_str):
            found = self.retriever.retrieve(query_str)
            return Response(found[0].text, found)

    assert str(asyncio.run(Echo().aquery("Hello"))) == "Hello"
    assert First(retriever=Shelf(TIDE)).query("When?").citations[0].quote == TIDE


def test_citations_are_exact_spans_and_invention_gets_none():
    source = "Boats wait outside.  The harbour opens\nat 06:30 in Whitby. Fees are low."
    answer = "The harbour opens at 06:30 [7]. It was built by Brunel in 1851."
    response = Response(answer, hits(source, file_name="port.pdf", page_label="3"))
    [citation] = response.citations
    assert (citation.file, citation.page) == ("port.pdf", 3)
    assert citation.quote == "The harbour opens\nat 06:30 in Whitby."
    assert response.cited.text == "The harbour opens at 06:30. [1] It was built by Brunel in 1851."
    assert response.cited.unsupported == ["It was built by Brunel in 1851."]
    checked = cite(answer, response.source_nodes, drop_unsupported=True)
    assert checked.text == "The harbour opens at 06:30. [1]"


def test_a_wide_row_and_a_long_answer_are_cited():
    """A pattern that backtracks would take hours over these."""
    row = "; ".join(f"Week {n}: {n + 5000}" for n in range(1000)) + "."
    answer = f"Week 7 had 5007.{' ' * 200_000}\n{'A. ' * 50_000}"
    assert [each.quote for each in cite(answer, hits(row)).citations] == [row]


def test_citations_work_in_a_script_with_no_spaces():
    [citation] = cite("港口六点开放。", hits("船在外面等。港口每天六点开放。")).citations
    assert citation.quote == "港口每天六点开放。"


@pytest.mark.parametrize("streaming", [False, True])
def test_a_query_is_a_span_around_its_search_and_model_call(streaming):
    seen = []

    class Log(BaseCallbackHandler):
        def on_event_start(self, event_type, *args, **keywords):
            seen.append(f"+{event_type}")

        def on_event_end(self, event_type, payload=None, *args, **keywords):
            seen.append(f"-{event_type}")
            self.last = payload

    with Settings.override(callback_manager=CallbackManager([log := Log()])):
        assert str(engine(["At noon."], streaming=streaming).query("When?")) == "At noon."
    assert seen == ["+query", "+retrieve", "-retrieve", "+llm", "-llm", "-query"]
    assert log.last["response"].response == "At noon."


def test_a_router_asks_only_the_chosen_engine_and_corrects_a_wrong_choice():
    llm = ScriptedLLM(['{"source": "ships"}', '{"source": "tides"}'])
    tools = [tool(engine([]), "bread"), tool(engine(["At noon."], streaming=True), "tides")]
    response = RouterQueryEngine.from_defaults(tools, llm).query("When?")
    assert (str(response), response.metadata["selected"]) == ("At noon.", ["tides"])
    assert response.metadata["selector_result"].ind == 1
    assert llm.requests[0].schema["properties"]["source"]["enum"] == ["bread", "tides"]


def test_tools_of_one_name_are_numbered_and_long_descriptions_cut():
    tools = [
        QueryEngineTool.from_defaults(engine([name]), description=f"{name} " * 2000)
        for name in ("bread", "tides")
    ]
    llm = ScriptedLLM(['{"source": "2"}'], context_window=900)
    assert str(RouterQueryEngine.from_defaults(tools, llm).query("When?")) == "tides"
    assert "- 2: tides" in sent(llm)[0]
    assert len(Settings.tokenizer(sent(llm)[0])) < 900 - 256


def test_a_router_of_one_engine_asks_no_model_and_one_of_none_is_refused():
    assert (
        str(RouterQueryEngine.from_defaults([tool(engine(["A"]))], ScriptedLLM([])).query("?"))
        == "A"
    )
    for tools in [], [engine([])]:
        with pytest.raises(InputError, match="QueryEngineTool"):
            RouterQueryEngine.from_defaults(tools)


def routing(messages):
    text = messages[-1].content
    if "Sources:" in text:
        return json.dumps({"sources": ["tides", "bread"]})
    return " ".join(word for word in ("noon", "yeast") if word in text) or "nothing"


def both():
    llm = ScriptedLLM(routing, context_window=700)
    tides = Shelf(*(f"{n}. " + f"{TIDE} " * 12 for n in range(3)))
    engines = {
        "tides": RetrieverQueryEngine.from_args(tides, llm, response_mode="tree_summarize"),
        "bread": RetrieverQueryEngine.from_args(Shelf("Use yeast."), llm, streaming=True),
    }
    tools = [tool(each, name) for name, each in engines.items()]
    return RouterQueryEngine(LLMMultiSelector.from_defaults(), tools, llm)


def test_several_engines_answers_and_sources_are_joined():
    response = both().query("Tell me all.")
    assert (str(response), len(response.source_nodes)) == ("noon yeast", 4)


async def test_a_routed_query_survives_a_crash_at_any_point():
    assert await check_recovery(lambda: Asking(both())) > 10


async def test_an_agents_tool_gives_the_model_the_text_and_the_user_the_sources(tmp_path):
    def agent(inner, replies):
        tools = [tool(engine(inner, streaming=True), "tides")]
        return FunctionAgent(tools=tools, llm=ScriptedLLM(replies), journal=tmp_path / "runs.db")

    script = [call("tides", input="When?"), "Noon."]
    await agent(["It turns at noon."], script).run("When?", run_id="a")
    [made] = (await agent([], []).run("When?", run_id="a")).tool_calls
    assert made.tool_output.content == "It turns at noon."
    assert made.tool_output.raw_output.citations[0].quote == TIDE


async def test_a_resumed_query_keeps_the_sources_that_it_began_with(tmp_path):
    def down(_):
        raise ModelUnavailableError("Down.")

    journal = tmp_path / "runs.db"
    with pytest.raises(ModelUnavailableError):
        await Asking(engine(down), journal=journal).run(run_id="a")
    response = await Asking(engine(["Noon."], "Changed."), journal=journal).resume("a")
    assert (str(response), response.source_nodes[0].text) == ("Noon.", TIDE)


async def test_a_run_can_return_a_stream_but_a_journal_refuses_one(tmp_path):
    response = await Asking(engine(["At noon."], streaming=True)).run()
    assert [delta async for delta in response.async_response_gen()] == ["At ", "noon."]
    with pytest.raises(ContextSerdeError, match="StreamingResponse"):
        await Asking(engine(["At noon."], streaming=True), journal=tmp_path / "runs.db").run()


async def test_the_blocking_form_is_recorded_too():
    class Blocking(Workflow):
        @step
        def ask(self, ev: StartEvent) -> StopEvent:
            asking = engine(routing, "At noon.", "Use yeast.", response_mode="refine")
            return StopEvent(result=asking.query("When?"))

    assert await check_recovery(Blocking) >= 6


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_prints_the_choice_and_each_call_as_plain_text(capsys, verbose):
    tools = [tool(engine(["Noon."], "Tide\x1b[2J", verbose=verbose), name) for name in "ab"]
    llm = ScriptedLLM(['{"source": "b"}'])
    RouterQueryEngine.from_defaults(tools, llm, verbose=verbose).query("When?")
    printed = "Asking 'b'\nFilling text_qa_template with 'Tide\\x1b[2J'\n"
    assert capsys.readouterr().out == printed * verbose


def test_a_selector_chooses_among_plain_descriptions():
    selector = LLMMultiSelector.from_defaults(llm=ScriptedLLM(['{"sources": ["3", "1"]}']))
    result = selector.select(["Tides", "Bread", "Moons"], query="Why does the sea move?")
    assert (result.inds, result.selections[1].reason) == ([0, 2], "Moons")
    with pytest.raises(InputError, match="one or more"):
        selector.select([], "Why?")


def test_an_engine_of_your_own_streams_from_a_plain_generator():
    class Spelling(CustomQueryEngine):
        def custom_query(self, query_str):
            return StreamingResponse(response_gen=iter(["a", "", "b"]), source_nodes=hits(TIDE))

    response = Spelling().query("Spell it")
    assert (list(response.response_gen), str(response)) == (["a", "", "b"], "ab")
    assert response.get_response().source_nodes == hits(TIDE)


def test_an_engine_answers_from_hits_that_it_is_given():
    response = engine(["Use yeast."]).synthesize("How?", hits("Yeast rises."))
    assert (str(response), response.source_nodes) == ("Use yeast.", hits("Yeast rises."))
