"""The workflows that the tests of the routes and the client serve."""

import asyncio
import json
from contextlib import asynccontextmanager
from datetime import date
from pathlib import Path

import httpx2
from pydantic import Field

from treadle import (
    Context,
    Event,
    FunctionAgent,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowServer,
    step,
)
from treadle.testing import ScriptedLLM

from .serving import serving


class Order(StartEvent):
    sku: int = Field(ge=1)
    day: date = date(2030, 1, 2)


class Progress(Event):
    done: int


class Priced(Event):
    total: int


class Receipt(StopEvent):
    total: int
    day: date


class Orders(Workflow):
    """Prices an order."""

    @step
    async def price(self, ctx: Context, ev: Order) -> Priced:
        for done in (1, 2, 3):
            ctx.write_event_to_stream(Progress(done=done))
        ctx.store["day"] = ev.day
        return Priced(total=ev.sku * 10)

    @step
    async def bill(self, ctx: Context, ev: Priced) -> Receipt:
        return Receipt(
            total=ev.total + ctx.store["fee"] if "fee" in ctx.store else ev.total,
            day=ctx.store["day"],
        )


class Question(InputRequiredEvent):
    prefix: str


class Verdict(HumanResponseEvent):
    is_approved: bool


class Review(Workflow):
    @step
    async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
        verdict = await ctx.wait_for_event(
            Verdict, Question(prefix="Ship it?"), requirements={"desk": 7}, timeout=None
        )
        return StopEvent("shipped" if verdict.is_approved else "held")


class Outer(Workflow):
    @step
    async def delegate(self, ev: StartEvent) -> StopEvent:
        return StopEvent(await Review().run())


class Echo(Workflow):
    """Gives its input back; after a pause if it has `seconds`, and once the file `needs` exists."""

    @step
    async def echo(self, ev: StartEvent) -> StopEvent:
        if type(ev.get("seconds")) is int:
            await asyncio.sleep(ev.seconds)
        if ev.get("needs") and not Path(ev.needs).exists():
            raise RuntimeError("Out of stock")
        return StopEvent(ev.to_dict())


def shop(journal=None, **options):
    server = WorkflowServer(journal, **{"grace": 0, **options})
    agent = FunctionAgent(llm=ScriptedLLM(lambda messages: f"You said {messages[-1].content}"))
    flows = {"orders": Orders(), "review": Review(), "outer": Outer(), "echo": Echo()}
    for name, flow in {**flows, "agent": agent}.items():
        server.add_workflow(name, flow)
    return server


@asynccontextmanager
async def calling(server, **options):
    async with (
        serving(server) as url,
        httpx2.AsyncClient(base_url=url, timeout=60, **options) as http,
    ):
        yield http


async def run(http, name, run_id=None, **given):
    reply = await http.post(f"/workflows/{name}/run", json={"input": given, "run_id": run_id})
    assert reply.status_code == 200, reply.text
    return reply.json()


def views(run_id):
    """Each path that reads a run."""
    own = [f"/inspector/runs/{run_id}/{view}" for view in ("state", "timeline", "steps", "graph")]
    return [f"/runs/{run_id}", f"/runs/{run_id}/events", *own]


async def ended(http, run_id):
    return (await http.get(f"/runs/{run_id}?wait=50")).json()


async def streamed(http, run_id, **headers):
    async with http.sse(f"/runs/{run_id}/events", headers=headers) as source:
        return [(message.id, json.loads(message.data)) async for message in source]
