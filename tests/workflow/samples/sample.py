"""The workflow of the stored samples. Run this file to write those of the present format.

A sample stands for what users already have on disk, so once its format is released it is never
written again: a new format gets new files beside it.
"""

import asyncio
import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path

from treadle import (
    Context,
    Event,
    FunctionAgent,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.journal import protocol
from treadle.testing import ScriptedLLM
from treadle.workflow.core.snapshot import FORMAT

VALUES = [datetime(2026, 1, 2, tzinfo=UTC), Decimal("9.50"), {1: (b"a",)}, {3}]
TICKS = 300  # enough commits for a snapshot
charged = []


class Tick(Event):
    n: int


class Line(Event):
    sku: str


class Paid(Event):
    receipt: str


async def charge(sku):
    charged.append(sku)
    return f"receipt for {sku}"


class Approval(Workflow):
    @step
    async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
        question = InputRequiredEvent(sku=ev.sku)
        answer = await ctx.wait_for_event(HumanResponseEvent, question, timeout=None)
        return StopEvent(answer.response)


class Order(Workflow):
    """Stops with one branch of a fan-out done, and the other waiting on a child's question."""

    @step
    async def begin(self, ctx: Context, ev: StartEvent) -> Tick:
        ctx.store["values"] = VALUES
        ctx.write_event_to_stream(Tick(n=0))
        return Tick(n=1)

    @step
    async def tick(self, ev: Tick) -> Tick | list[Line]:
        return Tick(n=ev.n + 1) if ev.n < TICKS else [Line(sku="tea"), Line(sku="gold")]

    @step(num_workers=1)
    async def pay(self, ctx: Context, ev: Line) -> Paid:
        await ctx.store.set("count", await ctx.store.get("count", 0) + 1)
        receipt = await ctx.call(charge, ev.sku)
        if ev.sku == "gold":
            receipt += f", {await Approval().run(sku=ev.sku)}"
        return Paid(receipt=receipt)

    @step
    async def close(self, ctx: Context, evs: list[Paid]) -> StopEvent:
        return StopEvent([ev.receipt for ev in evs])


async def run_until_asked(journal):
    handler = Order(journal=journal).run(run_id="order")
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            return handler.ctx.to_dict()


async def talk(journal):
    agent = FunctionAgent(llm=ScriptedLLM(lambda _: "Heard."), journal=journal)
    for text in ("One", "Two"):
        await agent.run(text, session_id="s")


if __name__ == "__main__":
    here = Path(__file__).parent
    for name, write in ("journal", run_until_asked), ("session", talk):
        if (path := here / f"{name}-{protocol.FORMAT}.sqlite").exists():
            continue  # samples of a released format are kept as they are
        saved = asyncio.run(write(path))
        if saved and not (context := here / f"context-{FORMAT}.json").exists():
            context.write_text(json.dumps(saved, indent=1) + "\n")
        with closing(sqlite3.connect(path, isolation_level=None)) as db:
            db.execute("DELETE FROM leases")  # it names this machine
            db.execute("VACUUM")
