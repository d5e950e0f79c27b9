"""treadle, with its defaults: conflict checks on, and every step committed."""

import asyncio
import statistics
import time

from pydantic import BaseModel

import treadle
from engines import kilobyte
from engines.events import define
from treadle import Context, Event, HumanResponseEvent, StartEvent, StopEvent, Workflow, step

loop, three_steps, fan_out, send_and_collect, waiting = define(treadle)


class Tick(Event):
    n: int


class Repeat(Workflow):
    """Does `act` in each of `steps` steps."""

    def __init__(self, steps, act, folder):
        super().__init__(timeout=3600, journal=folder / "runs.db")
        self.steps, self.act = steps, act

    @step
    async def begin(self, ev: StartEvent) -> Tick:
        return Tick(n=1)

    @step
    async def count(self, ctx: Context, ev: Tick) -> Tick | StopEvent:
        await self.act(ctx, ev.n)
        return Tick(n=ev.n + 1) if ev.n < self.steps else StopEvent(result=ev.n)

    async def work(self):
        assert await self.run() == self.steps


def durable(steps, folder):
    return Repeat(steps, lambda ctx, n: ctx.store.set("count", n), folder).work


def synced_call(steps, folder):
    async def double(n):
        return 2 * n

    return Repeat(steps, lambda ctx, n: ctx.call(double, n), folder).work


def appends(steps, folder):
    return Repeat(steps, lambda ctx, n: ctx.store.append("log", kilobyte()), folder).work


class Finding(BaseModel):
    text: str
    scores: list[float]


class Findings(BaseModel):
    found: dict[str, Finding] = {}


class Gather(Workflow):
    """Has `add` store a finding in each of `steps` steps."""

    def __init__(self, add, steps, folder):
        super().__init__(timeout=3600)
        self.add, self.steps = add, steps

    @step
    async def count(self, ctx: Context[Findings], ev: StartEvent | Tick) -> Tick | StopEvent:
        n = ev.n if isinstance(ev, Tick) else 1
        await self.add(ctx.store, f"k{n}", Finding(text="Found", scores=[0.5]))
        return Tick(n=n + 1) if n < self.steps else StopEvent(result=n)

    async def work(self):
        assert await self.run() == self.steps


async def edits(steps, folder):
    async def add(store, key, finding):
        async with store.edit_state() as state:
            state.found[key] = finding

    return await growth(lambda *size: Gather(add, *size).work, steps, folder)


async def typed_sets(steps, folder):
    def add(store, key, finding):
        return store.set(f"found.{key}", finding)

    return await growth(lambda *size: Gather(add, *size).work, steps, folder)


async def fan_out_growth(width, folder):
    return await growth(fan_out, width, folder)


async def growth(make, count, folder):
    """The time of some work over that of a tenth as much. The rounds alternate in one process, so
    that a change in the machine's speed falls on both."""
    times = {make(count, folder): [], make(count // 10, folder): []}
    for _ in range(16):
        for work, taken in times.items():
            started = time.perf_counter()
            await work()
            taken.append(time.perf_counter() - started)
    wide, narrow = (statistics.median(taken[1:]) for taken in times.values())
    return wide / narrow


async def waiting_durably(runs, folder):
    return await waiting(runs, folder, journal=folder / "runs.db")


async def resume(steps, folder):
    """Milliseconds from `resume` until the last step is back at its wait.

    The cost depends on how long ago the last snapshot was, so this is the worst of several lengths.
    """
    arrived = asyncio.Event()

    async def act(ctx, n):
        await ctx.store.set("count", n)
        if n == flow.steps:
            arrived.set()
            await ctx.wait_for_event(HumanResponseEvent)

    async def until_parked(handler):
        await arrived.wait()
        ended = time.perf_counter()
        arrived.clear()
        stopped = asyncio.ensure_future(handler)
        await asyncio.sleep(0.01)
        stopped.cancel()
        await asyncio.sleep(0.01)
        return ended

    medians = []
    for extra in (0, 85, 170):
        flow = Repeat(steps + extra, act, folder / str(extra))
        await until_parked(flow.run(run_id="long"))
        times = []
        for _ in range(7):
            started = time.perf_counter()
            times.append(await until_parked(flow.resume("long")) - started)
        medians.append(statistics.median(times))
    return max(medians) * 1000
