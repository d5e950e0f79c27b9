import asyncio
import json
import threading
from base64 import b64encode
from urllib.parse import quote

import httpx2
import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient
from pydantic import BaseModel

from treadle import (
    ChatMessage,
    Context,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    ImageBlock,
    InputError,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowServer,
    step,
)
from treadle.journal import open_journal
from treadle.runs.serving import hosting
from treadle.testing import ScriptedLLM, call

from .shop import Echo, Orders, Priced, Review, calling, ended, run, shop, streamed, views

PNG = b"\x89PNG\r\n\x1a\n and so on"
YES = {"type": "Verdict", "data": {"is_approved": True}}


@pytest.fixture
async def http(tmp_path):
    async with calling(shop(tmp_path / "runs.db")) as client:
        yield client


def places(reply):
    assert reply.status_code == 422, reply.text
    return [".".join(map(str, problem["loc"])) for problem in reply.json()["detail"]]


async def test_a_run_is_accepted_and_later_has_its_result(http):
    reply = await http.post("/workflows/orders/runs", json={"input": {"sku": 4}})
    assert reply.status_code == 202
    done = await ended(http, reply.json()["run_id"])
    assert done["result"] == {"total": 40, "day": "2030-01-02"}
    assert (done["status"], done["workflow"], done["error"]) == ("completed", "orders", None)
    assert (await http.get("/health")).json() == {"status": "ok"}


async def test_an_id_is_for_one_workflow_and_one_input(http):
    first = await run(http, "echo", "e", n=1)
    assert await run(http, "echo", "e", n=1) == first
    for name, given in (("echo", {"n": 2}), ("review", {"n": 1})):
        reply = await http.post(f"/workflows/{name}/runs", json={"input": given, "run_id": "e"})
        assert reply.status_code == 409


async def test_a_wrong_body_names_its_field(http):
    async def post(body):
        return places(await http.post("/workflows/orders/runs", json=body))

    assert await post({"input": {"sku": 0, "day": "soon"}}) == ["body.input.sku", "body.input.day"]
    assert await post({"inptu": {}}) == ["body.inptu"]
    assert await post({"input": [1]}) == ["body.input"]
    assert await post([]) == ["body"]
    for run_id in ("", "..", "a\nb", "x" * 201, 7):
        assert await post({"input": {"sku": 1}, "run_id": run_id}) == ["body.run_id"]
    for text in (b"{", b'{"input": {"n": NaN}}', b"\xff", b'{"input": {"n": "\\ud800"}}'):
        headers = {"content-type": "application/json"}
        assert places(await http.post("/workflows/echo/runs", content=text, headers=headers))
    form = await http.post("/workflows/echo/runs", content=b"{}")
    assert places(form) == ["header.content-type"]
    assert (await http.get("/runs")).json()["runs"] == []


async def test_what_does_not_exist_is_404(http):
    assert "Did you mean 'orders'" in (await http.post("/workflows/order/runs")).text
    for path in ("/runs/none", "/runs/none/events", "/runs/%00", "/runs?parent=none"):
        assert (await http.get(path)).status_code == 404
    for action in ("events", "cancel", "resume", "fork"):
        assert (await http.post(f"/runs/none/{action}", json=YES)).status_code == 404


async def test_bodies_have_limits_however_they_are_sent():
    async def chunks():
        for _ in range(20):
            yield b" " * 1000

    headers = {"content-type": "application/json"}
    async with calling(shop(max_body_bytes=10_000), headers=headers) as http:
        deep = [b'{"input":{"n":%s%s}}' % (b"[" * n, b"]" * n) for n in (48, 49, 4000)]
        for content in (b" " * 10_001, chunks(), *deep[1:]):
            assert (await http.post("/workflows/echo/runs", content=content)).status_code == 413
        reply = await http.post("/workflows/echo/run", content=b"\xef\xbb\xbf" + deep[0])
        assert reply.json()["result"] == json.loads(deep[0])["input"]


async def test_too_many_runs_is_429_and_waiting_ones_do_not_count():
    async with calling(shop(max_runs=1)) as http:
        assert (await run(http, "review"))["status"] == "waiting"
        body = {"input": {"seconds": 40}, "run_id": "slow"}
        while (await http.post("/workflows/echo/runs", json=body)).status_code == 429:
            await asyncio.sleep(0.05)  # until the first has parked
        refused = await http.post("/workflows/echo/runs")
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        assert (await http.post("/workflows/echo/runs", json=body)).status_code == 202
        assert (await http.post("/runs/slow/cancel")).json()["status"] == "cancelled"
        assert (await http.post("/workflows/echo/runs")).status_code == 202


@pytest.mark.parametrize("name", ["review", "outer"])
async def test_a_question_is_shown_and_answered(http, name):
    [question] = (await run(http, name, "r"))["questions"]
    assert question["text"] == "Ship it?"
    assert question["schemas"]["Verdict"]["required"] == ["is_approved"]
    wrong = await http.post("/runs/r/events", json={"type": "Verdict", "data": {"is_approved": 9}})
    assert places(wrong) == ["body.data.is_approved"]
    reply = await http.post("/runs/r/events", json={**YES, "question_id": question["id"]})
    assert reply.status_code == 202
    assert (await ended(http, "r"))["result"] == "shipped"
    assert (await http.post("/runs/r/events", json=YES)).status_code == 409
    assert (await http.post("/runs/r/cancel")).status_code == 409


async def test_of_simultaneous_answers_to_a_question_one_is_taken(http):
    [question] = (await run(http, "outer", "r"))["questions"]
    bodies = [
        {"type": "Verdict", "data": {"is_approved": bool(n % 2)}, "question_id": question["id"]}
        for n in range(12)
    ]
    replies = await asyncio.gather(*(http.post("/runs/r/events", json=body) for body in bodies))
    codes = [reply.status_code for reply in replies]
    assert sorted(codes) == [202] + [409] * 11
    assert (await ended(http, "r"))["result"] == ("shipped" if codes.index(202) % 2 else "held")


async def test_a_caller_does_not_wait_for_a_run_that_the_code_cannot_drive(tmp_path):
    journal = open_journal(tmp_path / "runs.db")
    await hosting.accept(journal, Review(), "echo", StartEvent(), "old")
    async with calling(shop(journal)) as http:
        stuck = await run(http, "echo", "old")
    assert stuck["status"] == "running" and "'ask', which is missing" in stuck["problem"]


async def test_runs_beyond_the_concurrency_queue():
    async with calling(shop(concurrency=1)) as http:
        await http.post("/workflows/echo/runs", json={"input": {"seconds": 40}, "run_id": "slow"})
        await http.post("/workflows/echo/runs", json={"run_id": "next"})
        assert (await http.get("/runs/next?wait=0.5")).json()["status"] == "running"
        await http.post("/runs/slow/cancel")
        assert (await ended(http, "next"))["status"] == "completed"


def test_an_override_of_run_is_warned_of(caplog):
    class Greeting(Echo):
        def run(self, name):
            return super().run(text=f"Hello, {name}")

    server = shop()
    assert not caplog.records
    server.add_workflow("greeting", Greeting())
    assert "Greeting overrides run()" in caplog.text


async def test_a_childs_step_can_be_answered_at_the_top():
    class Colour(HumanResponseEvent):
        message: ChatMessage

    class Inner(Workflow):
        @step
        async def ask(self, ev: StartEvent) -> InputRequiredEvent:
            return InputRequiredEvent(prefix="Which?")

        @step
        async def take(self, ev: Colour) -> StopEvent:
            return StopEvent([ev.message.content, ev.message.images[0].path])

    class Top(Workflow):
        @step
        async def delegate(self, ev: StartEvent) -> StopEvent:
            return StopEvent(await Inner().run())

    server = WorkflowServer()
    server.add_workflow("top", Top())
    async with calling(server) as http:
        [question] = (await run(http, "top", "t"))["questions"]
        image = {"path": "none.png", "url": f"data:image/png;base64,{b64encode(PNG).decode()}"}
        data = {"message": {"content": "Red", "blocks": [image]}, "question_id": question["id"]}
        reply = await http.post("/runs/t/events", json={"type": "Colour", "data": data})
        assert reply.status_code == 202, reply.text
        assert (await ended(http, "t"))["result"] == ["Red", None]


async def test_steps_that_fill_asyncios_threads_hold_no_route_up(http):
    release = threading.Event()
    held = asyncio.gather(*(asyncio.to_thread(release.wait) for _ in range(32)))
    try:
        assert (await http.get("/health")).status_code == 200
        assert (await run(http, "echo", "e"))["status"] == "completed"
        assert (await http.get("/inspector/runs/e/timeline")).status_code == 200
    finally:
        release.set()
        await held


async def test_a_burst_of_starts_keeps_to_the_limit():
    async with calling(shop(max_runs=3)) as http:
        body = {"input": {"seconds": 40}}
        posts = (http.post("/workflows/echo/runs", json=body) for _ in range(20))
        codes = [reply.status_code for reply in await asyncio.gather(*posts)]
    assert set(codes) == {202, 429} and codes.count(202) <= 3


async def test_an_answer_may_come_before_its_question(http):
    await http.post("/workflows/review/runs", json={"run_id": "r"})
    answer = {"type": "Verdict", "data": {"is_approved": False, "desk": 7}}
    assert (await http.post("/runs/r/events", json=answer)).status_code == 202
    assert (await ended(http, "r"))["result"] == "held"


async def test_only_events_from_outside_are_taken(http):
    await run(http, "review", "r")
    for name in ("StopEvent", "StartEvent", "Question", "Priced", "os:system", "this.Zen"):
        reply = await http.post("/runs/r/events", json={"type": name})
        assert places(reply) == ["body.type"] and "Verdict" in reply.text


async def test_data_that_looks_like_a_stored_object_stays_data(http):
    given = {"$": "path", "v": "x", "inner": [{"$": "treadle:ImageBlock", "v": {"path": "x"}}]}
    done = await run(http, "echo", **given)
    assert (done["result"], done["result_type"]) == (given, None)


async def test_a_stream_goes_on_after_the_last_event_seen(http):
    await run(http, "orders", "o", sku=1)
    events = await streamed(http, "o")
    assert [(n, e["type"]) for n, e in events] == [
        *[(n, "Progress") for n in "123"],
        ("4", "Receipt"),
    ]
    assert await streamed(http, "o", **{"last-event-id": "2"}) == events[2:]
    assert (await http.get("/runs/o/events", headers={"last-event-id": "4"})).status_code == 204
    assert places(await http.get("/runs/o/events", headers={"last-event-id": "x"}))


async def test_an_agent_asks_for_approval_streams_tokens_and_gives_its_text():
    tool = FunctionTool.from_defaults(lambda: "paid", name="pay", requires_approval=True)
    server = WorkflowServer()
    llm = ScriptedLLM([call("pay"), "It is paid now."])
    server.add_workflow("agent", FunctionAgent(llm=llm, tools=[tool]))
    async with calling(server) as http:
        await run(http, "agent", "a", user_msg="Pay.")
        deltas = []
        async with http.sse("/runs/a/events") as source:
            async for message in source:
                event = json.loads(message.data)
                if event["type"] == "ApprovalRequiredEvent":
                    data = {"response": "yes", "question_id": event["data"]["question_id"]}
                    await http.post(
                        "/runs/a/events", json={"type": "HumanResponseEvent", "data": data}
                    )
                deltas += [event["data"]["delta"]] if event["type"] == "AgentStream" else []
        result = (await ended(http, "a"))["result"]
    assert "".join(deltas) == result["text"] == "It is paid now."
    assert result["tool_calls"][0]["tool_output"]["content"] == "paid"


async def test_an_answer_with_no_id_approves_nothing_once_a_run_has_asked_twice():
    tool = FunctionTool.from_defaults(lambda: "paid", name="pay", requires_approval=True)
    server = WorkflowServer()
    llm = ScriptedLLM([call("pay"), call("pay"), "Done."])
    server.add_workflow("agent", FunctionAgent(llm=llm, tools=[tool]))
    async with calling(server) as http:

        async def answer(**data):
            sent = {"type": "HumanResponseEvent", "data": data}
            return (await http.post("/runs/a/events", json=sent)).status_code

        await run(http, "agent", "a", user_msg="Pay.")
        assert [await answer(ok=True), await answer(approved=True)] == [422, 202]
        while len(llm.requests) < 2 or not (await http.get("/runs/a")).json()["questions"]:
            await asyncio.sleep(0.01)
        assert await answer(response="yes") == 422


async def test_an_agent_needs_a_message(http):
    for given in ({}, {"user_msg": " "}):
        reply = await http.post("/workflows/agent/runs", json={"input": given})
        assert places(reply) == ["body.input.user_msg"]
    reply = await http.post("/workflows/agent/runs", json={"input": {"user_mgs": "Hi"}})
    assert places(reply) == ["body.input.user_mgs"]


async def test_an_image_comes_as_bytes_and_never_by_path_or_address(tmp_path):
    (file := tmp_path / "private.png").write_bytes(PNG)
    server, llm = WorkflowServer(), ScriptedLLM(["A picture."])
    server.add_workflow("agent", FunctionAgent(llm=llm))
    async with calling(server) as http:
        replies = []
        for block in ({"path": str(file)}, {"path": f"{file}.none"}, {"url": f"{http.base_url}/x"}):
            for given in (
                {"user_msg": {"blocks": [block]}},
                {"chat_history": [{"blocks": [block]}]},
            ):
                replies.append(await http.post("/workflows/agent/runs", json={"input": given}))
                assert places(replies[-1]) and "can't be a path or an address" in replies[-1].text
        assert replies[0].text == replies[2].text
        block = {"image": b64encode(PNG).decode(), "url": str(http.base_url)}
        parts = {"openai": {"items": []}, "note": "kept"}
        await run(http, "agent", user_msg={"blocks": [block], "additional_kwargs": parts})
    sent = llm.requests[0].messages[-1]
    assert (sent.images[0].image, sent.images[0].url) == (PNG, None)
    assert sent.additional_kwargs == {"note": "kept"}


@pytest.mark.parametrize("run_id", ["a/b", "ada@1", "two words", "x/events", "50%2F?#é", "/"])
async def test_any_printable_id_works(http, run_id):
    await run(http, "review", run_id)
    escaped = quote(run_id, safe="")
    assert (await http.post(f"/runs/{escaped}/cancel")).json()["run_id"] == run_id
    assert (await ended(http, escaped))["status"] == "cancelled"
    assert (await streamed(http, escaped))[-1][1]["type"] == "WorkflowCancelledEvent"


async def test_runs_are_listed_in_pages(http):
    for n in range(3):
        await run(http, "echo", f"e{n}")
    await run(http, "outer", "o")

    async def listed(**query):
        page = (await http.get("/runs", params=query)).json()
        return [each["run_id"] for each in page["runs"]], page["next"]

    first, cursor = await listed(limit=2)
    assert (first, await listed(limit=2, cursor=cursor)) == (["o", "e2"], (["e1", "e0"], None))
    assert await listed(status="waiting") == await listed(workflow="outer") == (["o"], None)
    [child], _ = await listed(parent="o")
    assert (await http.get(f"/runs/{child}")).json()["parent"] == "o"


async def test_a_failed_run_says_why_and_can_be_resumed(http, tmp_path):
    failed = await run(http, "echo", "e", needs=str(tmp_path / "stock"))
    assert (failed["status"], failed["error"]) == ("failed", "RuntimeError: Out of stock")
    assert (await http.post("/runs/e/events", json=YES)).status_code == 409
    (tmp_path / "stock").touch()
    assert (await http.post("/runs/e/resume")).status_code == 202
    assert (await ended(http, "e"))["status"] == "completed"
    assert (await http.post("/runs/e/resume")).status_code == 409
    assert "reopened" in (await http.get("/inspector/runs/e/timeline?everything=1")).text


async def test_a_fork_runs_on_with_other_values(http):
    await run(http, "orders", "o", sku=1)
    how = {"step": 1, "values": {"fee": 5}, "run_id": "f"}
    assert (await http.post("/runs/o/fork", json=how)).status_code == 202
    assert (await ended(http, "f"))["result"]["total"] == 15
    assert (await http.post("/runs/o/fork", json=how)).status_code == 409
    assert places(await http.post("/runs/o/fork", json={"step": 9}))


async def test_a_forks_values_reach_stored_data_alone():
    class Draft(BaseModel):
        notes: dict = {"tags": ["a"]}
        message: ChatMessage = ChatMessage(blocks=[ImageBlock(image=PNG)])

    class Drafting(Workflow):
        @step
        async def keep(self, ctx: Context, ev: StartEvent) -> Priced:
            ctx.store["draft"] = Draft()
            return Priced(total=0)

        @step
        async def give(self, ctx: Context, ev: Priced) -> StopEvent:
            return StopEvent(ctx.store["draft"].notes)

    server = WorkflowServer()
    server.add_workflow("drafting", Drafting())
    async with calling(server) as http:
        await run(http, "drafting", "d")
        inside = ("__class__.x", "model_config.extra", "message.blocks.0.url", "notes.tags.1")
        for path in ("", ".history", "a." * 999 + "a", *(f"draft.{rest}" for rest in inside)):
            reply = await http.post("/runs/d/fork", json={"step": 1, "values": {path: "x"}})
            assert places(reply) == [f"body.values.{path}"]
        values = {"draft.notes.tags.0": "b", "draft.notes.by.desk": 7}
        await http.post("/runs/d/fork", json={"step": 1, "values": values, "run_id": "f"})
        assert (await ended(http, "f"))["result"] == {"tags": ["b"], "by": {"desk": 7}}


async def test_other_runs_in_the_journal_are_out_of_reach(tmp_path):
    path = tmp_path / "runs.db"
    await Orders(journal=path).run(run_id="script", sku=1)
    other = WorkflowServer(path)
    other.add_workflow("private", Echo())
    async with calling(other) as http:
        await run(http, "private", "other")
    async with calling(shop(path)) as http:
        assert (await http.get("/runs")).json()["runs"] == []
        for run_id, name, given in (("script", "orders", {"sku": 1}), ("other", "echo", {})):
            for path in views(run_id):
                assert (await http.get(path)).status_code == 404
            reply = await http.post(
                f"/workflows/{name}/run", json={"input": given, "run_id": run_id}
            )
            assert reply.status_code == 409 and "private" not in reply.text


async def test_a_workflows_own_journal_is_used(tmp_path):
    server = WorkflowServer()
    server.add_workflow("orders", flow := Orders(journal=tmp_path / "own.db"))
    async with calling(server) as http:
        await run(http, "orders", "o", sku=2)
    assert (await flow.resume("o")).total == 20
    torn = WorkflowServer()
    torn.add_workflow("orders", flow)
    torn.add_workflow("echo", Echo(journal=tmp_path / "other.db"))
    with pytest.raises(InputError, match="different journals"):
        await torn.serve(port=0)


async def test_the_schemas_are_the_workflows_own(http):
    listed = {each["name"]: each for each in (await http.get("/workflows")).json()["workflows"]}
    assert listed["orders"]["input"]["required"] == ["sku"]
    assert (listed["orders"]["description"], listed["orders"]["events"]) == ("Prices an order.", {})
    assert list(listed["review"]["events"]) == ["Verdict"]
    assert list(listed["agent"]["input"]["properties"])[:2] == ["user_msg", "chat_history"]
    document = (await http.get("/openapi.json")).json()
    body = document["paths"]["/workflows/orders/runs"]["post"]["requestBody"]["content"]
    assert body["application/json"]["schema"]["properties"]["input"]["$ref"].endswith("/Order")
    assert document["components"]["schemas"]["Order"]["properties"]["sku"]["minimum"] == 1
    assert "schemas/Verdict" in json.dumps(document["paths"]["/runs/{run_id}/events"])


async def test_the_app_works_under_a_prefix_with_no_lifespan():
    app, server = FastAPI(), shop()
    app.mount("/my flows", server.app)
    transport = httpx2.ASGITransport(app)
    async with httpx2.AsyncClient(transport=transport, base_url="http://own/my flows") as http:
        assert (await run(http, "orders", "a/events", sku=3))["result"]["total"] == 30
        assert (await http.get("/runs/a%2Fevents")).json()["run_id"] == "a/events"
        assert (await http.get("/openapi.json")).json()["servers"] == [{"url": "/my flows"}]
    async with server.lifespan():  # which stops what the first request started
        pass


def test_the_lifespan_takes_up_unfinished_runs(tmp_path):
    def client():
        server = shop(tmp_path / "runs.db")
        app = FastAPI(lifespan=server.lifespan)
        app.mount("/flows", server.app)
        return TestClient(app)

    with client() as http:
        http.post("/flows/workflows/echo/runs", json={"input": {"seconds": 1}, "run_id": "e"})
    with client() as http:
        assert http.get("/flows/runs/e?wait=50").json()["status"] == "completed"
