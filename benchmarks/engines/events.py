"""The in-memory work, written once for the two engines that share an API."""

import asyncio
import gc

import psutil


def define(api):
    """`api` has the names Workflow, step, Context and the events."""

    class Tick(api.Event):
        n: int

    class Tock(api.Event):
        n: int

    class Loop(api.Workflow):
        @api.step
        async def begin(self, ev: api.StartEvent) -> Tick:
            return Tick(n=1)

        @api.step
        async def count(self, ev: Tick) -> Tick | api.StopEvent:
            return Tick(n=ev.n + 1) if ev.n < self.steps else api.StopEvent(result=ev.n)

    class Three(api.Workflow):
        @api.step
        async def one(self, ev: api.StartEvent) -> Tick:
            return Tick(n=1)

        @api.step
        async def two(self, ev: Tick) -> Tock:
            return Tock(n=ev.n + 1)

        @api.step
        async def three(self, ev: Tock) -> api.StopEvent:
            return api.StopEvent(result=ev.n + 1)

    class Fan(api.Workflow):
        @api.step
        async def split(self, ev: api.StartEvent) -> list[Tick]:
            return [Tick(n=n) for n in range(ev.width)]

        @api.step
        async def double(self, ev: Tick) -> Tock:
            return Tock(n=2 * ev.n)

        @api.step
        async def join(self, evs: list[Tock]) -> api.StopEvent:
            return api.StopEvent(result=sum(ev.n for ev in evs))

    class Collect(api.Workflow):
        @api.step
        async def split(self, ctx: api.Context, ev: api.StartEvent) -> Tick | None:
            for n in range(self.width):
                ctx.send_event(Tick(n=n))

        @api.step
        async def double(self, ev: Tick) -> Tock:
            return Tock(n=2 * ev.n)

        @api.step
        async def join(self, ctx: api.Context, ev: Tock) -> api.StopEvent | None:
            evs = ctx.collect_events(ev, [Tock] * self.width)
            return None if evs is None else api.StopEvent(result=sum(ev.n for ev in evs))

    class Ask(api.Workflow):
        @api.step
        async def ask(self, ctx: api.Context, ev: api.StartEvent) -> api.StopEvent:
            question = api.InputRequiredEvent(prefix="Ship it?")
            answer = await ctx.wait_for_event(api.HumanResponseEvent, waiter_event=question)
            return api.StopEvent(result=answer.response)

    def loop(steps, folder):
        flow = Loop(timeout=3600)
        flow.steps = steps

        async def work():
            assert await flow.run() == steps

        return work

    def three_steps(runs, folder):
        flow = Three()

        async def work():
            for _ in range(runs):
                assert await flow.run() == 3

        return work

    def fan_out(width, folder):
        flow = Fan(timeout=3600)

        async def work():
            assert await flow.run(width=width) == width * (width - 1)

        return work

    def send_and_collect(width, folder):
        flow = Collect(timeout=3600)
        flow.width = width

        async def work():
            assert await flow.run() == width * (width - 1)

        return work

    async def waiting(runs, folder, **options):
        """The growth of the process's resident memory for each run that waits, in kilobytes."""
        flow = Ask(timeout=3600, **options)

        async def park():
            handler = flow.run()
            async for _ in handler.stream_events():
                return handler

        handlers = [await park()]
        gc.collect()
        before = psutil.Process().memory_info().rss
        handlers += [await park() for _ in range(runs)]
        await asyncio.sleep(0.1)
        gc.collect()
        grown = psutil.Process().memory_info().rss - before
        handlers[-1].ctx.send_event(api.HumanResponseEvent(response="yes"))
        assert await handlers[-1] == "yes"
        return grown / runs / 1000

    return loop, three_steps, fan_out, send_and_collect, waiting
