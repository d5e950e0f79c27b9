"""Stored runs from Python: finding them, acting on them, and replaying them."""

import asyncio
import json
import time
from datetime import datetime, timedelta

import httpx
import pytest

from treadle import (
    AgentTool,
    AgentWorkflow,
    Caller,
    Context,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputError,
    InputRequiredEvent,
    JournalError,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowServer,
    step,
)
from treadle.evaluation.questions import read_questions
from treadle.testing import ScriptedLLM, call

from ..server.serving import serving
from .test_deploys import ask, flow_of, leave_waiting


class Echo(Workflow):
    @step
    async def echo(self, ctx: Context, ev: StartEvent) -> StopEvent:
        return StopEvent(result=await ctx.store.get("word", "plain"))


def ids(runs):
    return [run.run_id for run in runs]


async def test_runs_are_found_by_tag_caller_time_id_and_input(journal):
    flow, runs = Echo(journal=journal), Runs(journal)
    with Caller("ann"):
        await flow.run(run_id="Order-1041", customer={"email": "Ada@example.com"}, total=40)
    middle = datetime.now()
    await flow.run(run_id="order_2041", note="Ada asked: 退款 for 100%", skus=[7, 40])
    runs.tag("order_2041", "vip", "region:eu")
    one, two, both = ["Order-1041"], ["order_2041"], ["order_2041", "Order-1041"]
    for filters, expected in [
        ({"id": "041"}, both),
        ({"id": "ORDER-10"}, one),
        ({"id": "r_"}, two),
        ({"id": "%"}, []),
        ({"tags": ["vip", "region:eu"]}, two),
        ({"tags": "VIP"}, []),
        ({"caller": "ann", "input": "ada"}, one),
        ({"input": "ada"}, both),
        ({"input": "ada@EXAMPLE.com"}, one),
        ({"input": "退款"}, two),
        ({"input": 40}, both),
        ({"input": {"total": 40}}, one),
        ({"input": {"skus": 7}}, two),
        ({"input": {"customer.email": "ada@example.com"}}, one),
        ({"input": "'; --"}, []),
        ({"since": middle}, two),
        ({"until": middle, "input": "ada"}, one),
        ({"since": timedelta(hours=1), "status": "completed"}, both),
        ({"until": timedelta(hours=1)}, []),
        ({"input": "ada", "after": runs.list(input="ada", limit=1)[0]}, one),
    ]:
        assert ids(runs.list(**filters)) == expected, filters
    runs.tag("order_2041", remove="vip")
    assert runs.list(tags="vip") == [] and runs.get("order_2041").tags == ("region:eu",)


async def test_tagging_a_new_run_leaves_no_older_one_out_of_the_search(db):
    runs = Runs(db)
    for number in range(250):
        runs.start(Echo(), {"n": number}, run_id=f"r{number}")
    runs.tag("r249", "last")
    assert ids(runs.list(input={"n": 3})) == ["r3"]


async def test_a_run_is_read_answered_forked_cancelled_and_erased(journal):
    async def body(ctx):
        await ctx.store.set("seen", True)
        return [await ctx.store.get("word", "plain"), await ask(ctx, "Ship?")]

    flow, runs = flow_of(body, journal), Runs(journal)
    await leave_waiting(flow.run(run_id="r", sku=4))
    run = runs.get("r")
    assert (run.status, run.input, run.state) == ("waiting", {"sku": 4}, {"seen": True})
    assert runs.answer("r", "yes").id == run.questions[0].id
    await flow.resume("r")
    assert (runs.get("r").result, runs.get("r").error) == (["plain", "yes"], None)

    fork = runs.fork("r", flow, before=1, values={"word": "changed"}, new_id="f")
    assert (fork.origin, fork.input, fork.state) == ("r", {"sku": 4}, {"word": "changed"})
    assert runs.cancel("f") == ["f"] and runs.erase("r") == ["r"]
    assert ids(runs.list()) == ["f"] and runs.get("f").input == {}
    with pytest.raises(JournalError, match="no run 'r'"):
        runs.get("r")


@pytest.mark.parametrize(
    "wrong", [{"status": "done"}, {"limit": 0}, {"since": "yesterday"}, {"tags": [""]}, {"tags": 3}]
)
def test_a_wrong_filter_is_refused(db, wrong):
    Runs(db).start(Echo())
    with pytest.raises(InputError):
        Runs(db).list(**wrong)


async def test_a_caller_searches_only_its_own_runs_and_cant_jump_the_queue(db):
    def authorize(request, action, run):
        return Caller(name := request.headers["x-name"], is_operator=name == "op")

    server = WorkflowServer(db, authorize=authorize)
    server.add_workflow("echo", Echo())
    async with serving(server) as url, httpx.AsyncClient(base_url=url) as http:

        async def status(name, method, path, **body):
            reply = await http.request(method, path, json=body or None, headers={"x-name": name})
            return reply.status_code

        async def found(name, query):
            reply = await http.get(f"/runs?{query}", headers={"x-name": name})
            return [run["run_id"] for run in reply.json()["runs"]]

        for name in ("ann", "bob"):
            await status(
                name, "POST", "/workflows/echo/run", run_id=name, input={"x": 1}, tags=["t"]
            )
        assert await found("op", "input=x%3D1&tag=t") == ["bob", "ann"]
        assert await found("op", "caller=ann") == await found("ann", "tag=t") == ["ann"]
        assert await found("ann", "caller=bob") == await found("ann", "id=bob") == []
        assert await status("ann", "POST", "/workflows/echo/runs", priority=1) == 403
        assert (
            await status("ann", "GET", "/metrics")
            == await status("ann", "GET", "/schedules")
            == 403
        )
        assert await status("ann", "DELETE", "/callers/bob") == 404
        assert await status("ann", "DELETE", "/callers/ann") == 200
        assert await found("op", "") == ["bob"]
        metrics = (await http.get("/metrics", headers={"x-name": "op"})).text
        assert 'treadle_runs{status="completed",workflow="echo"} 1.0' in metrics


async def test_a_server_erases_ended_runs_after_their_retention(journal, monkeypatch):
    server, runs, real = (
        WorkflowServer(journal, retention=timedelta(days=30)),
        Runs(journal),
        time.time,
    )
    server.add_workflow("Echo", Echo())
    server.add_workflow("Flow", flow_of(ask, None))
    await Echo(journal=journal).run(run_id="a script's")
    async with serving(server) as url, httpx.AsyncClient(base_url=url) as http:
        for days, name, run_id in [(0, "Echo", "old"), (0, "Flow", "open"), (10, "Echo", "new")]:
            monkeypatch.setattr(time, "time", lambda days=days: real() + days * 86400)
            await http.post(f"/workflows/{name}/run", json={"run_id": run_id})
        monkeypatch.setattr(time, "time", lambda: real() + 31 * 86400)
        while len(runs.list()) > 3:
            await asyncio.sleep(0.05)
    assert ids(runs.list()) == ["new", "open", "a script's"]


def team(db, query, verdict, called):
    async def search(ctx: Context, q: str) -> str:
        called.append(q)
        await ctx.store.update("state", lambda state: state | {"notes": q})
        return f"all about {q}"

    def researcher(messages):
        if messages[-1].role != "tool":
            return call("search", q=query)
        return (
            messages[-1].content
            if "no result" in messages[-1].content
            else call("handoff", to_agent="Writer")
        )

    def writer(messages):
        return (
            messages[-1].content
            if messages[-1].content == verdict
            else call("Critic", input="Well?")
        )

    tool = FunctionTool.from_defaults(search, requires_approval=True)
    critic = AgentTool.from_defaults(FunctionAgent("Critic", llm=ScriptedLLM([verdict])))
    needs = {"notes": lambda ctx: ctx.store.get("state.notes", None)}
    agents = [
        FunctionAgent("Researcher", tools=[tool], llm=ScriptedLLM(researcher)),
        FunctionAgent("Writer", tools=[critic], llm=ScriptedLLM(writer), requires=needs),
    ]
    return AgentWorkflow(agents, root_agent="Researcher", journal=db)


async def test_a_replay_asks_the_models_and_answers_all_else_from_the_record(journal):
    called, runs = [], Runs(journal)
    await leave_waiting(team(journal, "tides", "Good.", called).run("Tides?", run_id="r"))
    runs.answer("r", "yes")
    await team(journal, "tides", "Good.", called).resume("r")
    stored = ids(runs.list(children=True))

    same = await runs.replay("r", team(journal, "tides", "Good.", called))
    assert same.is_same, same.diff()
    reworded = (await runs.replay("r", team(journal, "tides", "Poor.", called))).diff()
    assert '- completed: "Good."' in reworded and '+ completed: "Poor."' in reworded
    assert '  Researcher calls search({"q": "tides"})' in reworded
    astray = (await runs.replay("r", team(journal, "moons", "Good.", called))).diff()
    assert '+ Researcher calls search({"q": "moons"}) has no recorded result' in astray
    assert called == ["tides"] and ids(runs.list(children=True)) == stored


async def test_a_replay_sleeps_no_sleep_sends_the_answers_and_stops_at_an_unknown_call(db):
    sent = []

    def version(draft, nap=0, also=None):
        class Mailer(Workflow):
            @step
            async def write(self, ctx: Context, ev: StartEvent) -> InputRequiredEvent:
                await ctx.sleep(nap)
                await ctx.store.set("draft", (await ScriptedLLM([draft]).acomplete("Go")).text)
                return InputRequiredEvent(prefix="Send?")

            @step
            async def send(self, ctx: Context, ev: HumanResponseEvent) -> StopEvent:
                await ctx.call(sent.append, draft := await ctx.store.get("draft"))
                await ctx.call(also) if also else None
                return StopEvent(result=[draft, ev.response])

        return Mailer(journal=db)

    await leave_waiting(version("Dear Ada").run(run_id="r"))
    Runs(db).answer("r", "yes")
    await version("Dear Ada").resume("r")
    report = await Runs(db).replay("r", version("Hi Ada", nap=1000))
    assert report.after[-1] == 'completed: ["Hi Ada", "yes"]'
    report = await Runs(db).replay("r", version("Dear Ada", also=sent.clear))
    assert report.after[-1] == "stopped: the past run has no outcome for `call clear`"
    assert sent == ["Dear Ada"]


async def test_a_replayed_turn_has_its_conversation(db):
    def agent():
        return FunctionAgent(llm=ScriptedLLM(lambda messages: messages[0].content), journal=db)

    for said in ("first", "second"):
        await agent().run(said, session_id="s")
    assert (await Runs(db).replay("s@2", agent())).after[-1] == 'completed: "first"'


def test_the_commands_tag_find_replay_and_make_a_case(treadle):
    source = (
        "from treadle import FunctionAgent\nfrom treadle.testing import ScriptedLLM\n"
        "agent = FunctionAgent(llm=ScriptedLLM(['In {}.']))"
    )
    (treadle.cwd / "old.py").write_text(source.format(1871))
    (treadle.cwd / "new.py").write_text(source.format(1872))
    asked = json.dumps({"user_msg": "When was the lighthouse built?"})
    treadle("run", "old.py:agent", "--input", asked, "--run-id", "r", "--tag", "demo")
    found = treadle(
        "runs", "list", "--tag", "demo", "--input", "lighthouse", "--since", "1h"
    ).stdout
    assert found.splitlines()[1].startswith("r ") and found.endswith("demo\n")
    assert "such as 2027-03-28" in treadle("runs", "list", "--since", "28/3", code=1).stderr
    assert '+ Agent: "In 1872."' in treadle("runs", "replay", "r", "new.py:agent").stdout
    (treadle.cwd / "q.jsonl").write_text(treadle("runs", "case", "r", "--answer", "1871").stdout)
    [case] = read_questions(treadle.cwd / "q.jsonl")
    assert (case.question, case.answers) == ("When was the lighthouse built?", ("1871",))
