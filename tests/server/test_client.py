import asyncio
import subprocess
import sys
from datetime import date

import pytest
from fastapi.responses import HTMLResponse

from treadle import (
    AgentOutput,
    AgentStream,
    ApprovalRequiredEvent,
    ChatMessage,
    Context,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputError,
    InputRequiredEvent,
    RemoteError,
    StartEvent,
    StopEvent,
    ToolCallResult,
    Workflow,
    WorkflowCancelledByUser,
    WorkflowClient,
    WorkflowFailedEvent,
    WorkflowServer,
    step,
)
from treadle.retry import ConstantDelayRetryPolicy
from treadle.testing import ScriptedLLM, call

from .serving import serving
from .shop import Order, Progress, Receipt, Verdict, calling, shop


@pytest.fixture
async def client():
    async with serving(shop()) as url:
        yield WorkflowClient(url, types=[Progress, Receipt])


async def test_events_and_results_keep_their_types(client):
    handler = client.run("orders", Order(sku=2, day=date(2031, 5, 6)), run_id="a/b c")
    assert (handler.run_id, handler.is_done()) == ("a/b c", False)
    receipt = Receipt(total=20, day=date(2031, 5, 6))
    events = [event async for event in handler.stream_events()]
    assert events == [*(Progress(done=n) for n in (1, 2, 3)), receipt]
    assert handler.is_done() and await handler == receipt
    assert await WorkflowClient(client.url).handler("a/b c") == {"total": 20, "day": "2031-05-06"}


async def test_is_done_turns_true_unawaited(client):
    handler = client.run("echo", n=1)
    while not handler.is_done():
        await asyncio.sleep(0.01)
    assert await handler == {"n": 1}


async def test_an_agents_events_and_result_are_treadles_own():
    tool = FunctionTool.from_defaults(lambda: {"paid": 5}, name="pay", requires_approval=True)
    server = WorkflowServer()
    server.add_workflow(
        "agent", FunctionAgent(llm=ScriptedLLM([call("pay"), "Paid."]), tools=[tool])
    )
    async with serving(server) as url:
        handler, kinds = WorkflowClient(url).run("agent", user_msg=ChatMessage("Pay.")), set()
        async for event in handler.stream_events():
            kinds.add(type(event))
            if isinstance(event, ApprovalRequiredEvent):
                answer = HumanResponseEvent(response="yes", question_id=event.question_id)
                await handler.send_event(answer)
        output = await handler
    assert kinds >= {AgentStream, AgentOutput, ToolCallResult, StopEvent}
    assert (str(output), output.tool_calls[0].tool_output.raw_output) == ("Paid.", {"paid": 5})


async def test_failures_refusals_and_cancellations_raise(client, tmp_path):
    handler = client.run("echo", needs=tmp_path / "none")
    with pytest.raises(RemoteError, match="RuntimeError: Out of stock"):
        await handler
    [ending] = [event async for event in handler.stream_events()]
    assert isinstance(ending, WorkflowFailedEvent) and str(ending.exception) == "Out of stock"
    with pytest.raises(RemoteError, match=r"input\.sku: Field required") as refusal:
        await client.run("orders")
    assert refusal.value.status == 422
    await (handler := client.run("review")).cancel_run()
    with pytest.raises(WorkflowCancelledByUser):
        await handler


async def test_mistakes_in_using_the_client_are_named(client):
    with pytest.raises(InputError, match="patience is a number"):
        WorkflowClient(client.url, patience="3")
    with pytest.warns(UserWarning, match="ignores its other keywords"):
        await client.run("echo", StartEvent(n=1), n=2)
    other = WorkflowServer()
    other.app.post("/site/{page:path}")(lambda page: HTMLResponse("<h1>Log in</h1>"))
    async with serving(other) as url:
        with pytest.raises(RemoteError, match="not JSON"):
            await WorkflowClient(f"{url}/site").run("echo")


async def test_a_stream_outlasts_a_restart_of_the_server(tmp_path):
    async with serving(shop(tmp_path / "runs.db")) as url:
        handler = WorkflowClient(url).run("review")
        events = handler.stream_events()
        question = await anext(events)
        assert isinstance(question, InputRequiredEvent)
        coming = asyncio.ensure_future(anext(events))
    with pytest.raises(RemoteError, match="can't be reached"):
        await WorkflowClient(url, patience=0).run("echo")
    async with serving(shop(tmp_path / "runs.db"), int(url.rpartition(":")[2])):
        await handler.send_event(Verdict(is_approved=True, question_id=question.question_id))
        assert [await coming, *[event async for event in events]] == [StopEvent("shipped")]


async def test_a_resumed_step_finds_its_remote_run_and_journals_no_token(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_TOKEN", "open-sesame")
    ids, answered, go_on = [], asyncio.Event(), asyncio.Event()

    class Caller(Workflow):
        @step
        async def call(self, ctx: Context, ev: StartEvent) -> StopEvent:
            first, second = client.run("review"), client.run("echo")
            ids.append((first.run_id, second.run_id))
            await first.send_event(Verdict(is_approved=True, desk=7))
            result = await first
            answered.set()
            await go_on.wait()
            return StopEvent([result, await second])

    async with calling(shop(), headers={"authorization": "Bearer open-sesame"}) as http:
        client = WorkflowClient(str(http.base_url), token="open-sesame")
        flow = Caller(journal=tmp_path / "caller.db")
        waiting = asyncio.ensure_future(flow.run(run_id="c"))
        await answered.wait()
        waiting.cancel()
        await asyncio.wait([waiting])
        go_on.set()
        assert await flow.resume("c") == ["shipped", {}]
        runs = (await http.get("/runs")).json()["runs"]
    assert ids[0] == ids[1] and sorted(run["run_id"] for run in runs) == sorted(ids[0])
    assert not any(b"sesame" in file.read_bytes() for file in tmp_path.glob("caller.db*"))


async def test_a_steps_retry_reopens_its_failed_remote_run(client, tmp_path):
    ids = set()

    class Caller(Workflow):
        @step(retry_policy=ConstantDelayRetryPolicy(maximum_attempts=2, delay=0))
        async def call(self, ev: StartEvent) -> StopEvent:
            handler = client.run("echo", needs=str(tmp_path / "stock"))
            ids.add(handler.run_id)
            try:
                return StopEvent(await handler)
            finally:
                (tmp_path / "stock").touch()

    assert await Caller().run() == {"needs": str(tmp_path / "stock")}
    assert len(ids) == 1


async def test_cancelling_a_caller_cancels_the_remote_runs_that_it_started(client):
    others, started = client.run("review", run_id="taken"), asyncio.Queue()
    await others.accepted()

    class Caller(Workflow):
        @step
        async def call(self, ev: StartEvent) -> StopEvent:
            own = [client.run("review"), client.run("review")]
            with pytest.raises(RemoteError, match="409"):
                await client.run("echo", run_id="taken")
            started.put_nowait([*own, client.run("review")])  # the last is not yet stored
            return StopEvent([await handler for handler in (client.handler("taken"), *own)])

    caller = Caller().run()
    own = await started.get()
    await caller.cancel_run()
    for handler in own:
        with pytest.raises(WorkflowCancelledByUser):
            await client.handler(handler.run_id)
    await others.send_event(Verdict(is_approved=True, desk=7))
    assert await others == "shipped"


def test_the_client_needs_no_extra_and_the_server_names_its_own():
    program = """
import sys
sys.modules.update(fastapi=None, uvicorn=None, starlette=None, sse_starlette=None)
from treadle import WorkflowClient
print(WorkflowClient("http://localhost"), flush=True)
from treadle import WorkflowServer
WorkflowServer()
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "WorkflowClient(" in done.stdout and "'serve' extra" in done.stderr
