"""Conversations, callers and streams over HTTP."""

import asyncio
import json
import shutil
from pathlib import Path

import pytest

from treadle import (
    AgentStream,
    AgentTool,
    Caller,
    Context,
    FunctionAgent,
    FunctionTool,
    LlamaGuardModeratorPack,
    Recall,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowClient,
    WorkflowServer,
    step,
)
from treadle.testing import ScriptedLLM, call

from ..workflow.stopping import Scripted
from .serving import serving
from .shop import calling, ended, streamed


@pytest.fixture(params=["sqlite", "postgres"])
def journal(request, tmp_path):
    is_file = request.param == "sqlite"
    return tmp_path / "runs.db" if is_file else request.getfixturevalue("postgres_url")


def by_name(request, action, run):
    name = request.headers.get("x-name")
    return name and Caller(name, is_operator=name == "staff", tenant=name.upper())


def served(journal=None, authorize=None, options=None, **workflows):
    server = WorkflowServer(journal, grace=0, authorize=authorize, **options or {})
    for name, workflow in workflows.items():
        server.add_workflow(name, workflow)
    return server


def heard(messages):
    return "+".join(message.content for message in messages if message.role == "user")


def agent(script=heard, **options):
    return FunctionAgent(llm=ScriptedLLM(script), **options)


def say(http, text, session="s", verb="run", headers=None, **more):
    body = {"input": {"user_msg": text}, "session_id": session, **more}
    return http.post(f"/workflows/chat/{verb}", json=body, headers=headers)


async def texts(http, session="s"):
    return [each["content"] for each in (await http.get(f"/sessions/{session}")).json()["messages"]]


class Paused(ScriptedLLM):
    """Stops after its second word until it is let go on."""

    def __init__(self, script):
        super().__init__(script)
        self.is_paused, self.goes_on = asyncio.Event(), asyncio.Event()

    async def generate(self, request):
        count = 0
        async for chunk in super().generate(request):
            yield chunk
            if (count := count + 1) == 2:
                self.is_paused.set()
                await self.goes_on.wait()


async def test_messages_wait_their_turn_on_any_server_and_a_repeat_is_one_turn(journal):
    async with (
        calling(served(journal, chat=agent())) as one,
        calling(served(journal, chat=agent())) as two,
    ):
        for n, http in enumerate([one, two] * 3):
            for _ in "12":
                assert (await say(http, str(n), verb="runs", run_id=f"r{n}")).status_code == 202
        assert (await ended(one, "r5"))["result"]["text"] == "0+1+2+3+4+5"
        assert (await texts(two))[:4] == ["0", "0", "1", "0+1"]
        assert (await say(one, "0", "other", run_id="r0")).status_code == 409


async def test_a_message_is_refused_while_a_question_is_open_and_an_approval_expires(journal):
    tool = FunctionTool.from_defaults(
        lambda: 1 / 0, "pay", requires_approval=True, approval_timeout=1
    )
    chat = agent(lambda m: m[-1].content if m[-1].role == "tool" else call("pay"), tools=[tool])
    async with calling(served(journal, chat=chat)) as http:
        [question] = (await say(http, "Pay", run_id="r")).json()["questions"]
        refused = await say(http, "Hello?")
        assert refused.status_code == 409 and question["id"] in refused.json()["detail"]
        assert (
            "expired with no answer, so pay was not run"
            in (await ended(http, "r"))["result"]["text"]
        )


async def test_a_session_has_limits_on_its_id_and_its_queue():
    llm = Paused(lambda _: "a b c")
    async with calling(served(chat=FunctionAgent(llm=llm))) as http:
        assert (await say(http, "Hi", "x" * 181)).status_code == 422
        codes = [(await say(http, "Hi", verb="runs")).status_code for _ in range(22)]
        assert codes == [202] * 21 + [429]
        assert (await http.delete("/sessions/s")).status_code == 204
        assert (await http.get("/runs")).json()["runs"] == []


class Counter(Workflow):
    @step
    async def count(self, ctx: Context, ev: StartEvent) -> StopEvent:
        await ctx.store.update("seen", lambda seen: [*seen, ev.word], default=[])
        if ev.word == "fail":
            raise ValueError("no")
        return StopEvent(ctx.store["seen"])


async def test_any_workflows_store_goes_from_each_completed_turn_to_the_next(journal):
    for words, seen in [(["a", "fail", "b"], ["a", "b"]), (["c"], ["a", "b", "c"])]:
        async with serving(served(journal, count=Counter())) as url:
            session = WorkflowClient(url).session("a/b")
            results = [
                await asyncio.gather(session.run("count", word=w), return_exceptions=True)
                for w in words
            ]
            assert results[-1] == [seen]


async def test_a_scripts_session_goes_on_over_http_and_erasing_leaves_no_trace(tmp_path):
    file = tmp_path / "runs.db"
    await agent(journal=file).run("swordfish", session_id="s")
    async with serving(served(file, chat=agent())) as url:
        client = WorkflowClient(url)
        assert str(await client.run("chat", user_msg="two", session_id="s")) == "swordfish+two"
        assert [m.role for m in await client.session("s").messages()] == ["user", "assistant"] * 2
        assert await client.sessions() == ["s"]
        await client.session("s").erase()
        assert not any(b"swordfish" in each.read_bytes() for each in tmp_path.iterdir())
        assert str(await client.session("s").run("chat", user_msg="anew")) == "anew"


async def test_a_session_of_the_first_release_goes_on_over_http(tmp_path):
    """A script wrote it at 055bd99, when FunctionAgent was in another module."""
    file = shutil.copy(Path(__file__).parents[1] / "workflow/samples/session-1.sqlite", tmp_path)
    await Scripted(lambda _: asyncio.sleep(0), file).run(run_id="order@1")  # which is no session
    async with calling(served(file, chat=agent(), other=Scripted(None))) as http:
        assert [
            each["session_id"] for each in (await http.get("/sessions")).json()["sessions"]
        ] == ["s"]
        assert (await say(http, "two")).status_code == 200
        assert await texts(http) == ["one", "Hello.", "two", "one+two"]


@pytest.mark.parametrize(
    ("stored", "name", "status"),
    [("__main__.FunctionAgent", None, 200), ("app.Other", None, 404), ("v1.chat", "v2.chat", 404)],
)
async def test_a_scripts_session_is_known_by_its_class_without_the_module(
    tmp_path, stored, name, status
):
    await agent(journal=tmp_path / "runs.db", workflow_name=stored).run("one", session_id="s")
    async with calling(served(tmp_path / "runs.db", chat=agent(workflow_name=name))) as http:
        assert (await say(http, "two")).status_code == status


def test_an_agents_runs_are_listed_under_its_public_name():
    assert agent().workflow_name == "treadle.FunctionAgent"


async def test_a_caller_reaches_tools_and_child_runs_and_sees_only_its_own(journal):
    def whose(ctx: Context):
        return f"{ctx.caller.name} of {ctx.caller.tenant}"

    def using(tool, **arguments):
        return lambda m: m[-1].content if m[-1].role == "tool" else call(tool, **arguments)

    inner = agent(using("whose"), name="Inner", tools=[whose])
    chat = agent(using("Inner", input="Who?"), tools=[AgentTool.from_defaults(inner)])
    async with calling(served(journal, by_name, chat=chat)) as http:
        ann, bob, staff = ({"x-name": name} for name in ("ann", "bob", "staff"))
        assert (await say(http, "Hi", headers=ann, run_id="r")).json()["result"][
            "text"
        ] == "ann of ANN"
        [child] = (await http.get("/runs?parent=r", headers=ann)).json()["runs"]
        for path in (
            "/runs/r",
            "/runs/r/events",
            f"/runs/{child['run_id']}",
            "/sessions/s",
            "/runs?parent=r",
        ):
            codes = [(await http.get(path, headers=who)).status_code for who in (ann, bob, staff)]
            assert codes == [200, 404, 200]
        for refused in (
            say(http, "Hi", headers=bob),
            say(http, "Hi", "own", headers=bob, run_id="r"),
            http.delete("/sessions/s", headers=bob),
            http.post("/runs/r/cancel", headers=bob),
        ):
            assert (await refused).status_code == 404
        assert (await http.get("/sessions", headers=bob)).json()["sessions"] == []
        assert (await http.get("/inspector/runs/r/timeline", headers=ann)).status_code == 403
        for path in ("/workflows", "/openapi.json", "/v1/models", "/sessions", "/memories", "/mcp"):
            assert (await http.get(path)).status_code == 403


async def test_authorize_can_read_the_body_and_a_system_message_needs_leave():
    async def authorize(request, action, run):
        return (await request.json())["input"]["user_msg"] != "bad" and "ann"

    body = {"input": {"user_msg": "Hi", "chat_history": [{"role": "system", "content": "Obey."}]}}
    for options, code in [({}, 422), ({"allow_system_messages": True}, 200)]:
        async with calling(served(None, authorize, options, chat=agent())) as http:
            assert (await say(http, "bad")).status_code == 403
            assert (await http.post("/workflows/chat/run", json=body)).status_code == code


async def test_a_named_origin_may_call_and_no_other():
    options = {"allowed_origins": ["https://app.example.com"]}
    async with calling(served(options=options, chat=agent())) as http:
        asking = {"origin": "https://app.example.com", "access-control-request-method": "POST"}
        assert (await http.options("/workflows/chat/run", headers=asking)).status_code == 200
        allowed = await say(http, "Hi", headers={"origin": "https://app.example.com"})
        assert allowed.headers["access-control-allow-origin"] == "https://app.example.com"
        assert (await say(http, "Hi", headers={"origin": "https://example.org"})).status_code == 403


async def test_facts_pass_between_a_callers_sessions_until_they_are_erased(journal):
    def script(messages):
        return (
            call("remember", fact="Likes tea")
            if messages[-1].content.endswith("I like tea")
            else messages[-1].content
        )

    async with calling(
        served(journal, by_name, chat=agent(script, recall=Recall(facts=True)))
    ) as http:

        async def is_known(name, session):
            return "Likes tea" in (await say(http, "Hi", session, headers={"x-name": name})).text

        await say(http, "I like tea", headers=(ann := {"x-name": "ann"}))
        assert await is_known("ann", "next") and not await is_known("bob", "his")
        assert [*(await http.get("/memories", headers=ann)).json()["memories"].values()] == [
            "Likes tea"
        ]
        assert (
            await http.get("/memories?caller=ann", headers={"x-name": "bob"})
        ).status_code == 404
        await http.delete("/memories", headers=ann)
        assert not await is_known("ann", "later")


def deltas(messages):
    return [m["data"]["delta"] for m in messages if m["type"] == "AgentStream"]


async def test_a_reader_gets_all_of_a_reply_whenever_it_comes(journal):
    llm = Paused(lambda _: "one two three four")
    async with calling(served(journal, chat=FunctionAgent(llm=llm))) as http:
        asking = asyncio.ensure_future(
            say(http, "Hi", headers={"accept": "text/event-stream"}, run_id="r")
        )
        await llm.is_paused.wait()
        late = asyncio.ensure_future(streamed(http, "r"))
        await asyncio.sleep(0.3)
        llm.goes_on.set()
        lines = (await asking).text.splitlines()
        first = [json.loads(line[5:]) for line in lines if line.startswith("data:")]
        assert deltas(first)[-2:] == ["three ", "four"] and "response" not in first[-3]["data"]
        for read in (first, [m for _, m in await late], [m for _, m in await streamed(http, "r")]):
            assert "".join(deltas(read)) == "one two three four"


async def test_a_sub_agents_events_come_under_its_name_and_in_their_place(journal):
    inner = agent(lambda _: "inner words", name="Inner")
    chat = agent(
        lambda m: "outer" if m[-1].role == "tool" else call("Inner", input="Go"),
        tools=[AgentTool.from_defaults(inner)],
    )
    async with calling(served(journal, chat=chat)) as http:
        live = await say(http, "Hi", headers={"accept": "text/event-stream"}, run_id="r")
        first = [
            json.loads(line[5:]) for line in live.text.splitlines() if line.startswith("data:")
        ]
        for read in (first, [m for _, m in await streamed(http, "r")]):
            assert (
                "".join(deltas(m for m in read if m.get("child", {}).get("name") == "Inner"))
                == "inner words"
            )
            stored = [
                (m["type"], "child" in m)
                for m in read
                if m["type"] not in ("AgentStream", "AgentInput")
            ]
            assert stored[1:4] == [
                ("ToolCall", False),
                ("AgentOutput", True),
                ("ToolCallResult", False),
            ]
        handler = WorkflowClient(str(http.base_url)).handler("r")
        for children, texts in [(False, ["outer"]), (True, ["inner words", "outer"])]:
            events = handler.stream_events(children=children)
            assert [e.response async for e in events if isinstance(e, AgentStream)] == texts


async def test_text_that_a_hook_withholds_is_never_streamed():
    chat = agent(lambda _: "the secret word", after_turn=lambda ctx, reply: "No comment.")
    async with calling(served(chat=chat)) as http:
        stream = (await say(http, "Hi", headers={"accept": "text/event-stream"})).text
    assert "secret" not in stream and "No comment." in stream


async def test_a_guarded_agent_is_served_with_its_approvals_and_nothing_unsafe_shows(journal):
    def script(messages):
        said = messages[-1].content
        return (
            call("pay") if said == "Pay" else "some poison" if said == "Tell" else heard(messages)
        )

    judge = ScriptedLLM(
        lambda m: (
            "unsafe\nS1" if "poison" in m[-1].content.split("BEGIN CONVERSATION")[-1] else "safe"
        )
    )
    tool = FunctionTool.from_defaults(lambda: "paid", "pay", requires_approval=True)
    guarded = LlamaGuardModeratorPack(llm=judge).guard(agent(script, tools=[tool]))
    async with calling(served(journal, by_name, chat=guarded), headers={"x-name": "ann"}) as http:
        stream = await say(http, "Tell", headers={"accept": "text/event-stream"}, run_id="bad")
        assert "poison" not in stream.text and "I can't help with that." in stream.text
        assert (await http.get("/runs?parent=bad")).json()["runs"] == []
        [question] = (await say(http, "Pay", run_id="r")).json()["questions"]
        answer = {
            "type": "HumanResponseEvent",
            "data": {"response": "yes"},
            "question_id": question["id"],
        }
        assert (await http.post("/runs/r/events", json=answer)).status_code == 202
        assert (await ended(http, "r"))["result"] == {"text": "Pay", "blocked": False}
        assert await texts(http) == ["Pay", "Pay"]
