"""The views of a run that the inspector draws."""

import asyncio
import threading
from contextlib import suppress

from pydantic import BaseModel

from treadle import (
    Context,
    Event,
    FunctionAgent,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowServer,
    step,
)
from treadle.journal import open_journal
from treadle.retry import retry_policy, wait_fixed
from treadle.testing import ScriptedLLM

from .shop import Echo, calling, run, shop


def serve(flow):
    server = WorkflowServer(grace=0)
    server.add_workflow("flow", flow)
    return calling(server)


async def view(http, name, run_id="r"):
    reply = await http.get(f"/inspector/runs/{run_id}/{name}")
    assert reply.status_code == 200, reply.text
    return reply.json()


async def test_a_run_whose_child_failed_is_shown_and_forked(tmp_path):
    class Parent(Workflow):
        @step
        async def delegate(self, ev: StartEvent) -> StopEvent:
            with suppress(RuntimeError):
                await Echo().run(run_id="child", needs=str(tmp_path / "none"))
            return StopEvent()

    async with serve(Parent()) as http:
        await run(http, "flow", "r")
        [row] = [row for row in (await view(http, "timeline"))["rows"] if row["kind"] == "child"]
        assert (row["child"], row["is_error"]) == ("child", True)
        [failure] = (await view(http, "state?step=1", "child"))["sent"]
        assert "Out of stock" in str(failure)
        fork = await http.post("/runs/r/fork", json={"step": 1, "before": True})
        assert fork.status_code == 202


async def test_a_runs_tokens_include_its_descendants():
    agent = FunctionAgent(name="Sage", llm=ScriptedLLM(lambda _: "Two words"))

    class Nest(Workflow):
        @step
        async def descend(self, ev: StartEvent) -> StopEvent:
            await agent.run(user_msg="Speak.", run_id=f"agent-{ev.depth}")
            return StopEvent(await self.run(depth=ev.depth - 1) if ev.depth else None)

    async with serve(Nest()) as http:
        await run(http, "flow", "r", depth=2)
        one = (await view(http, "timeline", "agent-0"))["tokens"]["Sage"]
        assert one["calls"] == 1 and one["completion_tokens"]
        for _ in range(2):
            tokens = (await view(http, "timeline"))["tokens"]
            assert tokens == {"Sage": {name: 3 * count for name, count in one.items()}}


async def test_only_a_step_that_has_a_worker_is_running():
    has_begun = asyncio.Event()

    class Part(Event):
        number: int

    class Flow(Workflow):
        @step
        async def split(self, ev: StartEvent) -> list[Part]:
            return [Part(number=number) for number in range(3)]

        @step(num_workers=1, retry_policy=retry_policy(wait=wait_fixed(600)))
        async def work(self, ev: Part) -> StopEvent:
            if ev.number == 0:
                raise ValueError("Not now.")
            has_begun.set()
            await asyncio.Event().wait()

    async with serve(Flow(timeout=None)) as http:
        await http.post("/workflows/flow/runs", json={"run_id": "r"})
        await has_begun.wait()
        statuses = [row["status"] for row in (await view(http, "steps"))["rows"]]
        assert statuses == ["finished", "awaiting retry", "running", "queued"]
        nodes = (await view(http, "graph"))["nodes"]
        assert [node["name"] for node in nodes if node["look"] == "running"] == ["work"]
        [work] = [node for node in nodes if node["name"] == "work"]
        assert work["notes"] == ["×3", "1 retry", "1 awaiting retry", "1 running", "1 queued"]
        queued = await view(http, "steps?only=queued")
        assert [row["took"] for row in queued["rows"]] == ["Part(number=2)"]
        assert queued["statuses"] == dict.fromkeys(statuses, 1)


async def test_a_slow_look_at_one_run_holds_up_no_other(tmp_path, monkeypatch):
    journal = open_journal(tmp_path / "runs.db")
    tail, is_reading, release = journal.tail, threading.Event(), threading.Event()

    def slowly(run_id, start):
        if run_id == "long":
            is_reading.set()
            release.wait()
        return tail(run_id, start)

    async with calling(shop(journal)) as http:
        for run_id in ("long", "short"):
            await run(http, "echo", run_id)
        monkeypatch.setattr(journal, "tail", slowly)
        slow = asyncio.create_task(view(http, "steps", "long"))
        try:
            await asyncio.to_thread(is_reading.wait)
            assert (await view(http, "steps", "short"))["total"] == 1
        finally:
            release.set()
        assert (await slow)["total"] == 1


async def test_a_run_with_typed_state_is_shown():
    class Cart(BaseModel):
        items: list[str] = []

    class Shop(Workflow):
        @step
        async def add(self, ctx: Context[Cart], ev: StartEvent) -> StopEvent:
            await ctx.store.append("items", "tea")
            return StopEvent()

    async with serve(Shop()) as http:
        await run(http, "flow", "r")
        assert (await view(http, "timeline"))["steps"] == 1
        [(key, value)] = (await view(http, "state"))["state"]
        assert (key, value["entries"]) == ("items", [["0", "tea"]])
