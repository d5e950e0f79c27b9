"""A program that tests edit, as a deploy would, under its stored runs.

`shop.py start NAME JOURNAL` leaves one run waiting and one in a call, and kills itself.
`shop.py resume NAME JOURNAL` prints what a check predicts for each, and what then becomes of it.
"""

import asyncio
import json
import os
import signal
import sys
from pathlib import Path

from pydantic import BaseModel

from treadle import (
    AgentWorkflow,
    Context,
    Event,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputRequiredEvent,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.testing import ScriptedLLM, call

cut_off = asyncio.Event()


def effect(*words):
    with Path("effects").open("a") as file:
        print(*words, file=file)


def reserve(order):
    effect("reserve", order)


def notify(order):
    effect("notify", order)


async def charge(order, currency="EUR"):
    if sys.argv[1:2] == ["start"]:
        cut_off.set()
        await asyncio.Event().wait()
    effect("charge", order)
    return f"paid for {order}"


class Basket(BaseModel):
    items: int = 0


class Priced(Event):
    order: str


class Verdict(HumanResponseEvent):
    response: str


class Payment(Workflow):
    @step
    async def settle(self, ctx: Context, ev: StartEvent) -> StopEvent:
        question = InputRequiredEvent(prefix="Pay?")
        await ctx.wait_for_event(Verdict, question)  # the approval
        paid = await ctx.call(charge, ev.order)
        return StopEvent(result=paid)


class Shop(Workflow):
    @step
    async def price(self, ctx: Context, ev: StartEvent) -> Priced:
        await ctx.store.set("basket", Basket(items=1))
        return Priced(order=ev.user_msg)

    @step
    async def pay(self, ctx: Context, ev: Priced) -> StopEvent:
        await ctx.call(reserve, ev.order)
        return StopEvent(result=await Payment().run(order=ev.order))


async def refund(ctx: Context, order: str) -> str:
    """Refund an order."""
    await ctx.call(reserve, order)
    return await ctx.call(charge, order)


def clerk_says(messages):
    if messages[-1].content.startswith("paid"):
        return messages[-1].content
    return call("refund", order=messages[0].content)


tool = FunctionTool.from_defaults(refund, requires_approval=True)
clerk = FunctionAgent("Clerk", tools=[tool], llm=ScriptedLLM(clerk_says))
desk = FunctionAgent("Desk", llm=ScriptedLLM(lambda _: call("handoff", to_agent="Clerk")))


def make(name, journal):
    if name == "shop":
        return Shop(journal=journal)
    return AgentWorkflow([desk, clerk], root_agent="Desk", journal=journal)


async def asked(runs, run_id):
    while not runs.get(run_id).questions:
        await asyncio.sleep(0.01)


async def start(flow, runs):
    for run_id in ("waiting", "killed"):
        flow.run(run_id=run_id, user_msg=run_id)
        await asked(runs, run_id)
    runs.answer("killed", "yes")
    await cut_off.wait()
    os.kill(os.getpid(), signal.SIGKILL)


async def resume(flow, runs):
    def stored():
        everything = [run.to_json(timeline=True) for run in runs.list(children=True)]
        return everything, Path("effects").read_text()

    before, report = stored(), await runs.check(flow)
    assert stored() == before and report.checked == 2 and not report.undecided
    runs.answer("waiting", "yes")
    ended = {}
    for run_id in ("waiting", "killed"):
        try:
            ended[run_id] = str(await asyncio.wait_for(flow.resume(run_id), 30))
        except Exception as error:  # noqa: BLE001
            ended[run_id] = repr(error)
    print(json.dumps({"stuck": report.stuck, "ended": ended}))


if __name__ == "__main__":
    _, mode, name, journal = sys.argv
    asyncio.run(globals()[mode](make(name, journal), Runs(journal)))
