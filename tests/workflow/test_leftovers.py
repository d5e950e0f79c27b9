"""Tasks and threads that outlive their step's attempt, their call or their run."""

import asyncio
import threading
import time

import pytest

from treadle import (
    Context,
    ContextStateError,
    Event,
    FunctionAgent,
    StartEvent,
    StopEvent,
    Workflow,
    asyncio_run,
    step,
)
from treadle.retry import retry_policy, stop_after_attempt, wait_none
from treadle.testing import ScriptedLLM, call

from .stopping import Scripted, ask, interrupt, park

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("error::RuntimeWarning")]

TWICE = retry_policy(wait=wait_none(), stop=stop_after_attempt(2))


class Done(Event):
    pass


class Retried(Scripted):
    @step(retry_policy=TWICE)
    async def only(self, ctx: Context, ev: StartEvent) -> StopEvent:
        return StopEvent(await self.body(ctx))


class Gate:
    """Holds a thread until it is opened, and tells when that thread has left its block."""

    def __init__(self):
        self.reached, self.opened, self.left = (threading.Event() for _ in range(3))

    def __enter__(self):
        self.reached.set()
        self.opened.wait(30)

    def __exit__(self, *_):
        self.left.set()

    async def is_reached(self):
        assert await asyncio.to_thread(self.reached.wait, 30)

    async def let_through(self):
        self.opened.set()
        assert await asyncio.to_thread(self.left.wait, 30)


@pytest.fixture(params=["retry", "retry with no journal", "resume"])
def twice(request, db):
    """Runs a step that raises ConnectionError the first time."""

    async def run(body):
        if request.param != "resume":
            return await Retried(body, db if request.param == "retry" else None).run()
        with pytest.raises(ConnectionError):
            await Scripted(body, db).run(run_id="r")
        return await Scripted(body, db).resume("r")

    return run


@pytest.mark.parametrize("effect", ["call", "child", "write"])
async def test_a_branch_that_a_failed_attempt_left_has_no_effect(twice, effect):
    made, left, second = [], [], asyncio.Event()

    async def note(*_):
        made.append(effect)

    async def branch(ctx):
        await second.wait()
        match effect:
            case "call":
                await ctx.call(note)
            case "child":
                await Scripted(note).run()
            case "write":
                await ctx.store.append("made", effect)

    async def body(ctx):
        if not left:
            left.append(asyncio.create_task(branch(ctx)))
            raise ConnectionError
        second.set()
        await asyncio.wait(left)
        await branch(ctx)
        return [*made, *await ctx.store.get("made", [])]

    assert await twice(body) == [effect]
    assert isinstance(left[0].exception(), ContextStateError)


@pytest.mark.parametrize("through_a_call", [False, True])
async def test_a_shared_worker_outlives_the_failed_step_that_started_it(twice, through_a_call):
    llm, asked, workers = ScriptedLLM(lambda _: "Hi."), asyncio.Queue(), []

    async def work():
        reply = await asked.get()
        text = await (
            Scripted(lambda _: llm.acomplete("?")).run() if through_a_call else llm.acomplete("?")
        )
        reply.set_result(str(text))

    async def start():
        workers.append(asyncio.create_task(work()))

    async def body(ctx):
        if not workers:
            await (ctx.call_as("start", start) if through_a_call else start())
            raise ConnectionError
        asked.put_nowait(reply := asyncio.Future())
        return await reply

    assert await twice(body) == "Hi."


async def test_a_branch_cleans_up_where_no_attempt_will_follow():
    failed, left, released = asyncio.Event(), [], []

    async def branch(ctx):
        try:
            await failed.wait()
        finally:
            await ctx.call(released.append, "seat")

    async def body(ctx):
        left.append(asyncio.create_task(branch(ctx)))
        raise ConnectionError

    with pytest.raises(ConnectionError):
        await Scripted(body).run()
    failed.set()
    await left[0]
    assert released == ["seat"]


async def test_a_run_starts_nothing_new_while_a_failed_steps_call_ends(db):
    calling, raised, shipped = asyncio.Event(), asyncio.Event(), []

    class Order(Workflow):
        @step
        async def check(self, ctx: Context, ev: StartEvent) -> None:
            async def slow():
                calling.set()
                await asyncio.sleep(0.3)

            self.left = asyncio.create_task(ctx.call_as("slow", slow))
            await calling.wait()
            raised.set()
            raise ValueError("fraud")

        @step
        async def pack(self, ev: StartEvent) -> Done:
            await raised.wait()
            return Done()

        @step
        async def ship(self, ev: Done) -> StopEvent:
            shipped.append(1)
            return StopEvent()

    with pytest.raises(ValueError, match="fraud"):
        await Order(journal=db).run()
    assert shipped == []


@pytest.mark.parametrize("is_sync", [False, True])
async def test_a_call_in_flight_beside_a_branch_that_raises_is_made_once(twice, is_sync):
    made, raised = [], threading.Event()

    def mail(to):
        made.append(to)
        raised.wait(30)
        return to

    async def amail(to):
        return await asyncio.to_thread(mail, to)

    async def send(ctx):
        return [await ctx.call_as(to, mail if is_sync else amail, to) for to in ("Ann", "Bob")]

    async def flaky():
        if not raised.is_set():
            while not made:
                await asyncio.sleep(0.005)
            asyncio.get_running_loop().call_later(0.05, raised.set)
            raise ConnectionError

    async def body(ctx):
        return (await asyncio.gather(send(ctx), flaky()))[0]

    assert await twice(body) == made == ["Ann", "Bob"]


async def test_a_tools_thread_makes_no_call_once_its_run_is_interrupted(db):
    gate, keys = Gate(), []

    def charge(idempotency_key):
        keys.append(idempotency_key)

    def pay(ctx: Context):
        with gate:
            asyncio_run(ctx.call(charge))

    agent = FunctionAgent(llm=ScriptedLLM([call("pay"), "Paid."]), tools=[pay], journal=db)
    handler = agent.run("Pay.", run_id="r")
    await gate.is_reached()
    await interrupt(handler)
    await gate.let_through()
    assert (str(await agent.resume("r")), len(keys)) == ("Paid.", 1)


async def test_a_result_that_comes_just_before_an_interruption_is_kept(db):
    gate, made = Gate(), []

    def mail():
        with gate:
            made.append(1)

    flow = Scripted(lambda ctx: ctx.call_as("mail", mail), db)
    waiting = asyncio.ensure_future(handler := flow.run(run_id="r"))
    await gate.is_reached()
    waiting.cancel()
    gate.opened.set()
    time.sleep(0.2)  # the thread ends while the loop has yet to see the interruption
    await asyncio.gather(waiting, handler, return_exceptions=True)
    await flow.resume("r")
    assert made == [1]


@pytest.mark.parametrize(
    "start",
    [asyncio.to_thread, lambda work: asyncio.get_running_loop().run_in_executor(None, work)],
)
async def test_an_earlier_attempts_thread_overwrites_nothing(start):
    gate = Gate()

    async def body(ctx):
        def work():
            old = ctx.store["n"]
            with gate, pytest.raises(ContextStateError, match="no longer"):
                ctx.store["n"] = old + 1

        if not ctx.retry_info().retry_number:
            ctx.store["n"] = 0
            threads.append(asyncio.ensure_future(start(work)))
            await gate.is_reached()
            raise ConnectionError
        ctx.store["n"] += 100
        await gate.let_through()
        await threads[0]
        return ctx.store["n"]

    threads = []
    assert await Retried(body).run() == 100


async def test_a_thread_that_writes_after_the_run_has_ended_loses_no_update():
    gate = Gate()

    class Race(Workflow):
        @step
        def slow(self, ctx: Context, ev: StartEvent) -> None:
            seen = ctx.store["seen"]
            with gate:
                ctx.store["seen"] = [*seen, "slow"]

        @step
        async def fast(self, ctx: Context, ev: StartEvent) -> StopEvent:
            await gate.is_reached()
            await ctx.store.append("seen", "fast")
            return StopEvent()

    ctx = Context(flow := Race())
    ctx.store["seen"] = []
    await flow.run(ctx=ctx)
    await gate.let_through()
    assert ctx.store["seen"] == ["fast", "slow"]


async def test_a_cancelled_steps_thread_leaves_its_writes_to_the_saved_context():
    gate = Gate()

    class Adding(Workflow):
        @step
        def add(self, ctx: Context, ev: StartEvent) -> StopEvent:
            asyncio_run(ctx.store.append("items", 1))
            with gate:
                asyncio_run(ctx.store.append("items", 2))
            return StopEvent(ctx.store["items"])

    handler = (flow := Adding()).run()
    await gate.is_reached()
    await handler.cancel_run()
    await gate.let_through()
    assert await flow.run(ctx=Context.from_dict(flow, handler.ctx.to_dict())) == [1, 2]


async def test_a_task_that_is_in_line_for_a_block_as_its_step_ends_still_gets_it(db):
    held, tasks = asyncio.Event(), []

    class Edits(Workflow):
        @step
        async def leave(self, ctx: Context, ev: StartEvent) -> Done:
            async def add():
                async with ctx.store.edit_state() as state:
                    state["n"] += 1

            await held.wait()
            tasks.append(asyncio.create_task(add()))
            await asyncio.sleep(0)
            return Done()

        @step
        async def hold(self, ctx: Context, ev: StartEvent) -> None:
            async with ctx.store.edit_state() as state:
                held.set()
                while len(tasks) < 2:
                    await asyncio.sleep(0.005)
                state["n"] = 10

        @step
        async def end(self, ctx: Context, ev: Done) -> StopEvent:
            tasks.append(None)
            await tasks[0]
            return StopEvent(ctx.store["n"])

    assert await Edits(journal=db).run() == 11


@pytest.mark.parametrize("way", ["set", "append", "update", "edit", "edit begun earlier"])
async def test_a_resumed_thread_that_outlives_its_run_repeats_no_write(db, way):
    is_resumed, reached, ended, returned = (threading.Event() for _ in range(4))

    def pause():
        if is_resumed.is_set():
            reached.set()
            ended.wait()

    async def write(store):
        if way == "set":
            store["items"] = []
        elif way == "append":
            await store.append("items", "first")
        elif way == "update":
            await store.update("items", lambda items: [*items, "first"], default=[])
        else:
            async with store.edit_state() as state:
                if way != "edit":
                    await asyncio.to_thread(pause)
                state["items"] = [*state.get("items", []), "first"]

    class Slow(Workflow):
        @step
        def work(self, ctx: Context, ev: StartEvent) -> None:
            try:
                if way != "edit begun earlier":
                    pause()
                asyncio_run(write(ctx.store))
                asyncio_run(ctx.store.append("items", "last"))
                asyncio_run(ask(ctx))
            finally:
                if is_resumed.is_set():
                    returned.set()

        @step
        async def end(self, ev: Done) -> StopEvent:
            return StopEvent()

    await park(Slow(journal=db, disable_validation=True))
    is_resumed.set()
    handler = Slow(journal=db, disable_validation=True).resume("r")
    await asyncio.to_thread(reached.wait)
    await handler.send_event(Done())
    await handler
    ended.set()
    await asyncio.to_thread(returned.wait)
    assert handler.ctx.store["items"] == ["first"] * (way != "set") + ["last"]
