"""The stream of spans, as a callback handler hears it."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import pytest

from treadle import (
    BaseCallbackHandler,
    CallbackManager,
    CBEventType,
    ChatMessage,
    Context,
    Document,
    EventPayload,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputError,
    MockEmbedding,
    Settings,
    StartEvent,
    StopEvent,
    VectorStoreIndex,
    Workflow,
    WorkflowCancelledByUser,
    WorkflowTimeoutError,
    step,
)
from treadle.testing import ScriptedLLM, call


class Recorder(BaseCallbackHandler):
    def __init__(self, *ignored):
        super().__init__(*ignored)
        self.events, self.traces = {}, []

    def on_event_start(self, event_type, payload=None, event_id="", parent_id="", **kwargs):
        above = [] if parent_id == "root" else [self.events[parent_id].path]
        path = "/".join([*above, payload[EventPayload.NAME]])
        self.events[event_id] = SimpleNamespace(type=event_type, path=path, ends=[])

    def on_event_end(self, event_type, payload=None, event_id="", **kwargs):
        self.events[event_id].ends.append(payload)

    def end_trace(self, trace_id=None, trace_map=None):
        self.traces.append((trace_id, trace_map))

    def paths(self):
        return [event.path for event in self.events.values()]

    def outcomes(self):
        return [(e.path, *(end[EventPayload.OUTCOME] for end in e.ends)) for e in self.of()]

    def of(self, kind=None):
        return [event for event in self.events.values() if kind in (None, event.type)]


def listening(*handlers):
    return Settings.override(callback_manager=CallbackManager(handlers))


@pytest.fixture
def heard():
    Settings.callback_manager = CallbackManager([recorder := Recorder()])
    yield recorder
    Settings.callback_manager = None


class Flow(Workflow):
    def __init__(self, body, **options):
        super().__init__(workflow_name=body.__name__, **options)
        self.body = body

    @step
    async def work(self, ctx: Context, ev: StartEvent) -> StopEvent:
        return StopEvent(result=await self.body(ctx))


def echo():
    return ScriptedLLM(lambda messages: messages[-1].content)


async def test_an_agent_its_tool_and_the_search_in_it_make_one_tree(heard):
    index = VectorStoreIndex.from_documents([Document(text="Tides")], embed_model=MockEmbedding(8))

    def search(q: str) -> str:
        """Search."""
        return index.as_retriever().retrieve(q)[0].node.text

    llm = ScriptedLLM([call("search", q="tides"), "Done."])
    await FunctionAgent(name="Finder", tools=[search], llm=llm).run("Look.")

    ingested, asked = heard.of(CBEventType.EMBEDDING)
    assert ingested.ends[0][EventPayload.CHUNKS] == ["Tides"]
    assert asked.path == "Finder/call_tool/search/VectorIndexRetriever/mock-8"
    [found] = heard.of(CBEventType.RETRIEVE)[0].ends
    assert (found["query_str"], found["nodes"][0].node.text) == ("tides", "Tides")
    [used] = heard.of(CBEventType.FUNCTION_CALL)[0].ends
    assert used[EventPayload.FUNCTION_CALL] == {"q": "tides"}
    assert used[EventPayload.FUNCTION_OUTPUT] == "Tides"
    [answered] = heard.of(CBEventType.LLM)[1].ends
    assert answered[EventPayload.MESSAGES][-1].content == "Tides"
    assert answered[EventPayload.RESPONSE].message.content == "Done."
    assert {outcome for _, outcome in heard.outcomes()} == {"completed"}
    root, children = heard.traces[1]
    assert children["root"] == [root]
    assert sum(map(len, children.values())) == len(heard.events) - 1


async def test_spans_nest_across_tasks_threads_sync_calls_and_child_runs(heard):
    async def child(ctx):
        await asyncio.to_thread(lambda: list(echo().stream_complete("a b")))

    async def first():
        await asyncio.sleep(0)
        await Flow(child).run()

    def second():
        echo().complete("a")

    async def parent(ctx):
        await asyncio.gather(*(FunctionTool.from_defaults(fn).acall() for fn in (first, second)))

    await Flow(parent).run()
    assert sorted(event.path for event in heard.of(CBEventType.LLM)) == [
        "parent/work/first/child/work/scripted",
        "parent/work/second/scripted",
    ]


async def test_a_sync_step_is_the_parent_of_its_calls(heard):
    class Blocking(Workflow):
        @step
        def ask(self, ev: StartEvent) -> StopEvent:
            return StopEvent(result=echo().complete("a").text)

    assert await Blocking().run() == "a"
    assert heard.paths() == ["Blocking", "Blocking/ask", "Blocking/ask/scripted"]


async def test_a_stream_is_the_parent_of_its_own_work_and_not_of_its_readers(heard):
    llm = ScriptedLLM(lambda messages: MockEmbedding(1).get_text_embedding("x") and "a b")
    async for _ in await llm.astream_complete("Go."):
        MockEmbedding(2).get_text_embedding("x")
    assert heard.paths() == ["scripted", "scripted/mock-1", "mock-2", "mock-2"]


async def test_a_stream_closed_early_ends_its_span_and_an_unread_one_has_none(heard):
    await echo().astream_chat([ChatMessage("unread")])
    stream = await echo().astream_chat([ChatMessage("a b c")])
    await asyncio.create_task(anext(stream))
    await stream.aclose()
    assert heard.outcomes() == [("scripted", "closed")]
    assert heard.of()[0].ends[0][EventPayload.RESPONSE].message.content == "a "


def test_a_stream_that_is_dropped_ends_its_span(heard):
    async def main():
        async for _ in await echo().astream_complete("a b c"):
            break
        await asyncio.sleep(0.01)

    asyncio.run(main())
    assert heard.outcomes() == [("scripted", "closed")]


async def test_an_error_ends_every_span_that_it_passes(heard):
    async def flow(ctx):
        await ScriptedLLM(lambda messages: 1 / 0).acomplete("a")

    with pytest.raises(ZeroDivisionError) as raised:
        await Flow(flow).run()
    assert [outcome for _, outcome in heard.outcomes()] == ["failed"] * 3
    assert all(event.ends[0][EventPayload.EXCEPTION] is raised.value for event in heard.of())


@pytest.mark.parametrize(
    ("timeout", "error", "outcome"),
    [(None, WorkflowCancelledByUser, "cancelled"), (0.2, WorkflowTimeoutError, "failed")],
)
async def test_stopping_a_run_ends_the_spans_under_way(heard, timeout, error, outcome):
    asked = asyncio.Event()

    async def never(messages):
        asked.set()
        await asyncio.Event().wait()

    async def flow(ctx):
        await ScriptedLLM(never).acomplete("a")

    handler = Flow(flow, timeout=timeout).run()
    await asked.wait()
    if timeout is None:
        await handler.cancel_run()
    with pytest.raises(error):
        await handler
    assert heard.outcomes() == [
        ("flow", outcome),
        ("flow/work", "cancelled"),
        ("flow/work/scripted", "cancelled"),
    ]


def test_a_suspended_run_ends_its_span_and_its_replayed_calls_make_none(heard, tmp_path):
    async def flow(ctx):
        await echo().acomplete("a")
        await FunctionTool.from_defaults(lambda: 1, name="one").acall()
        called.set()
        await ctx.wait_for_event(HumanResponseEvent)

    async def drive(answers):
        called.clear()
        handler = Flow(flow, journal=tmp_path / "runs.db").run(run_id="r")
        while not called.is_set():
            await asyncio.sleep(0.001)
        if answers:
            handler.ctx.send_event(HumanResponseEvent(response="yes"))
            await handler

    called = asyncio.Event()
    asyncio.run(drive(answers=False))
    asyncio.run(drive(answers=True))
    assert heard.outcomes() == [
        ("flow", "suspended"),
        ("flow/work", "cancelled"),
        ("flow/work/scripted", "completed"),
        ("flow/work/one", "completed"),
        ("flow", "completed"),
        ("flow/work", "completed"),
    ]


def test_an_idle_run_in_memory_ends_its_span_when_its_loop_shuts_down(heard):
    class Idle(Workflow):
        @step
        async def begin(self, ev: StartEvent) -> None: ...

        @step
        async def finish(self, ev: HumanResponseEvent) -> StopEvent:
            return StopEvent()

    async def main():
        Idle().run()
        await asyncio.sleep(0.01)

    asyncio.run(main())
    assert heard.outcomes() == [("Idle", "suspended"), ("Idle/begin", "completed")]


async def test_an_override_hears_its_own_task_alone():
    async def ask(dimensions):
        with listening(recorder := Recorder()):
            await asyncio.sleep(0)
            await MockEmbedding(dimensions).aget_query_embedding("a")
        MockEmbedding(9).get_query_embedding("unheard")
        return recorder.paths()

    assert await asyncio.gather(ask(1), ask(2)) == [["mock-1"], ["mock-2"]]


async def test_a_handler_that_joins_inside_a_step_gets_a_trace_of_its_own(heard):
    async def flow(ctx):
        with listening(heard, inner):
            await echo().acomplete("a")

    inner = Recorder()
    await Flow(flow).run()
    assert (heard.paths()[-1], inner.paths()) == ("flow/work/scripted", ["scripted"])
    assert len(inner.traces) == len(heard.traces) == 1


def test_a_handler_hears_no_ignored_type():
    with listening(recorder := Recorder([CBEventType.LLM], [CBEventType.LLM])):
        echo().complete("a")
        MockEmbedding(1).get_text_embedding_batch(["a"])
    assert recorder.outcomes() == [("mock-1", "completed")]


@pytest.mark.parametrize("method", ["start_trace", "on_event_start", "on_event_end", "end_trace"])
async def test_a_failing_handler_is_logged_and_harms_neither_run_nor_neighbour(method, caplog):
    async def flow(ctx):
        return (await echo().acomplete("a")).text

    broken = type("Broken", (BaseCallbackHandler,), {method: lambda *args, **kwargs: 1 / 0})
    with listening(broken(), recorder := Recorder()):
        assert await Flow(flow).run() == "a"
    assert [outcome for _, outcome in recorder.outcomes()] == ["completed"] * 3
    assert caplog.text.count("The handler Broken failed") == 1
    assert "ZeroDivisionError" in caplog.text


def test_a_handler_may_call_a_model_without_hearing_itself():
    class Judge(BaseCallbackHandler):
        def on_event_end(self, event_type, payload=None, event_id="", **kwargs):
            verdicts.append(echo().complete("good").text)

    verdicts = []
    with listening(Judge()):
        echo().complete("a")
    assert verdicts == ["good"]


async def test_a_model_that_a_handler_calls_is_no_part_of_the_run(tmp_path):
    class Judge(BaseCallbackHandler):
        def on_event_end(self, event_type, payload=None, event_id="", **kwargs):
            verdicts.append(echo().complete("good").text)

    async def child(ctx):
        return (await echo().acomplete("a")).text

    async def flow(ctx):
        return await Flow(child).run()

    verdicts = []
    with listening(Judge()):
        assert await Flow(flow, journal=tmp_path / "runs.db").run() == "a"
    assert verdicts == ["good"] * 5


async def test_a_model_that_a_handler_calls_is_not_in_an_agents_usage():
    class Judge(BaseCallbackHandler):
        def on_event_end(self, event_type, payload=None, event_id="", **kwargs):
            echo().complete("good")

    unheard = await FunctionAgent(llm=echo()).run("a")
    with listening(Judge()):
        judged = await FunctionAgent(llm=echo()).run("a")
    assert judged.usage_by_agent == unheard.usage_by_agent


def test_handlers_are_added_once_and_removed():
    manager, recorder = CallbackManager(), Recorder()
    with Settings.override(callback_manager=manager):
        manager.add_handler(recorder)
        manager.add_handler(recorder)
        echo().complete("a")
        manager.remove_handler(recorder)
        echo().complete("b")
    assert recorder.outcomes() == [("scripted", "completed")]


def test_what_is_no_handler_or_manager_is_refused():
    with pytest.raises(InputError, match="a list of handlers"):
        CallbackManager(Recorder())
    with pytest.raises(InputError, match="an instance"):
        CallbackManager([Recorder])
    with pytest.raises(InputError, match="CallbackManager"):
        Settings.callback_manager = [Recorder()]


def test_a_run_that_no_one_hears_loads_no_listener():
    program = """
import asyncio, sys
from treadle import StartEvent, StopEvent, Workflow, step
class Flow(Workflow):
    @step
    async def work(self, ev: StartEvent) -> StopEvent:
        return StopEvent()
async def main():
    await Flow().run()
asyncio.run(main())
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert {"treadle.support.tracing.callbacks", "opentelemetry"}.isdisjoint(loaded)
