import asyncio
import itertools
import threading
import time
from collections import Counter

import pytest

from treadle import (
    ChatMessage,
    Context,
    Event,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    ReplayError,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowTimeoutError,
    asyncio_run,
    step,
)
from treadle.journal import open_journal
from treadle.runs.questions import open_questions
from treadle.testing import ScriptedLLM, call

from .own_outcomes import check
from .stopping import YES, Scripted, ask, park, questions


async def test_a_call_of_a_random_program_is_made_once_and_gets_its_own_outcome():
    assert sum([await check(seed) for seed in range(100)]) > 250


async def answered(flow):
    handler = flow.resume("r")
    await handler.send_event(YES)
    return await handler


async def test_a_named_call_may_have_other_arguments(db):
    clock = itertools.count()

    async def body(ctx):
        return [await ctx.call_as("stamp", str, next(clock)), await ask(ctx)]

    await park(Scripted(body, db))
    assert await answered(Scripted(body, db)) == ["0", "yes"]


@pytest.mark.filterwarnings("ignore:Step 'only' was resumed")
@pytest.mark.parametrize("names_the_time", [False, True])
async def test_a_reply_that_a_person_was_shown_stands(db, names_the_time):
    clock, llm = itertools.count(), ScriptedLLM(["Refund 5", "Refund 900"])

    async def body(ctx):
        reply = (await llm.acomplete(f"It is {(now := next(clock))}")).text
        await ctx.store.set("draft", [reply, now * names_the_time])
        return reply, await ask(ctx, reply)

    await park(Scripted(body, db))
    if names_the_time:
        with pytest.raises(ReplayError, match="changed its request"):
            await answered(Scripted(body, db))
    else:
        assert await answered(Scripted(body, db)) == ("Refund 5", "yes")
    assert len(llm.requests) == 1


async def test_an_answer_applies_only_to_the_question_that_was_seen(db):
    amounts = iter([80, 8000])

    async def body(ctx):
        return await ask(ctx, f"Refund {next(amounts)}?")

    [first] = await park(Scripted(body, db))
    handler = Scripted(body, db).resume("r")
    await handler.send_event(HumanResponseEvent(response="yes", question_id=first.question_id))
    assert (await questions(handler, 2))[-1].text == "Refund 8000?"
    await handler.send_event(HumanResponseEvent(response="no"))
    assert await handler == "no"


@pytest.mark.parametrize("in_tasks", [False, True])
async def test_a_child_with_another_id_does_not_pay_again(db, in_tasks):
    ids, paid = itertools.count(), Counter()

    async def pay(ctx, **_):
        await ctx.call(paid.update, "x")
        await ask(ctx)

    async def body(ctx):
        async def order():
            await ctx.call(int)
            await Scripted(pay).run(**{"order" if in_tasks else "run_id": f"o-{next(ids)}"})

        await (asyncio.gather(order()) if in_tasks else order())

    await park(Scripted(body, db))
    with pytest.raises(ReplayError):
        await Scripted(body, db).resume("r")
    assert paid.total() == 1


class Sent(Event):
    pass


async def test_resuming_a_failed_run_repeats_none_of_its_writes_and_sends(db):
    failures, heard = [ValueError(), ValueError()], []

    class Paying(Workflow):
        @step
        async def pay(self, ctx: Context, ev: StartEvent) -> Sent | StopEvent:
            await ctx.store.update("balance", lambda n: n - 30, default=100)
            await ctx.store.set("count", await ctx.store.get("count", 0) + 1)
            await ctx.store.set("log", log := await ctx.store.get("log", []))
            log.append("before")
            ctx.send_event(Sent())
            await ctx.call(int)
            log.append("after")
            async with ctx.store.edit_state() as state:
                state["edits"] = state.get("edits", 0) + 1
                if len(failures) == 2:
                    raise failures.pop()
            if failures:
                raise failures.pop()
            return StopEvent()

        @step
        async def hear(self, ev: Sent) -> None:
            heard.append(ev)

    for _ in range(2):
        with pytest.raises(ValueError):
            await Paying(journal=db).run(run_id="r")
    await Paying(journal=db).resume("r")
    state = Runs(db).get("r").to_json()["state"]
    assert state == {"balance": 70, "count": 1, "log": ["before", "after"], "edits": 1}
    assert len(heard) == 1


class Item(Event):
    n: int


def branching(db, count, work, workers=8):
    class Branching(Workflow):
        @step
        async def split(self, ev: StartEvent) -> list[Item]:
            return [Item(n=n) for n in range(count)]

        @step(num_workers=workers)
        async def branch(self, ctx: Context, ev: Item) -> Sent:
            await work(ctx, ev.n)
            return Sent()

        @step
        async def join(self, evs: list[Sent]) -> StopEvent:
            return StopEvent(len(evs))

    return Branching(journal=db)


MAILED = []


def mail(n, wait):
    wait()
    MAILED.append(n)


@pytest.mark.parametrize("outlives_the_run", [False, True])
async def test_a_failure_keeps_the_calls_that_were_in_flight(db, outlives_the_run):
    may_end, failures = threading.Event(), [ValueError()]
    MAILED.clear()

    def wait():
        may_end.wait(60 if outlives_the_run else 0.3)

    async def work(ctx, n):
        if n == 3 and failures:
            await asyncio.sleep(0.1)
            raise failures.pop()
        await ctx.call_as("mail", mail, n, wait)

    with pytest.raises(ValueError):
        await branching(db, 4, work).run(run_id="r")
    may_end.set()
    assert await branching(db, 4, work).resume("r") == 4
    assert sorted(MAILED) == [0, 1, 2, 3]


async def test_a_result_that_comes_after_a_timeout_is_journalled(db):
    may_end = threading.Event()
    MAILED.clear()

    async def body(ctx):
        await ctx.call_as("mail", mail, 1, may_end.wait)

    with pytest.raises(WorkflowTimeoutError):
        await Scripted(body, db, timeout=0.1).run(run_id="r")
    may_end.set()
    while not open_journal(db).inbox("r"):
        await asyncio.sleep(0.01)
    await Scripted(body, db).resume("r")
    assert MAILED == [1]


async def test_steps_that_return_beside_failures_run_once(db):
    ended, failing = [], {40, 41}

    async def work(ctx, n):
        await asyncio.sleep(0)
        if n in failing:
            failing.remove(n)
            raise ValueError
        ended.append(n)

    with pytest.raises(ValueError):
        await branching(db, 100, work).run(run_id="r")
    assert await branching(db, 100, work).resume("r") == 100
    assert sorted(ended) == list(range(100))


async def test_a_durable_run_has_no_time_limits_but_the_users(db, monkeypatch):
    async def body(ctx):
        now = time.monotonic
        monkeypatch.setattr(time, "monotonic", lambda: now() + 100)
        await asyncio.sleep(0.01)
        monkeypatch.undo()
        await ask(ctx)

    await park(Scripted(body, db))
    assert [question.deadline for question in open_questions(open_journal(db), "r")] == [None]


async def test_events_of_one_name_from_two_modules_are_told_apart():
    billed, shipped = (type("Done", (Event,), {"__module__": name}) for name in ("bill", "ship"))

    async def body(ctx):
        assert ctx.collect_events(billed(), [billed, shipped]) is None
        assert ctx.collect_events(billed(), [billed, shipped]) is None
        assert [*map(type, ctx.collect_events(shipped(), [billed, shipped]))] == [billed, shipped]
        waiting = asyncio.create_task(ctx.wait_for_event(shipped))
        await asyncio.sleep(0)
        ctx.send_event(billed())
        ctx.send_event(shipped())
        return type(await waiting)

    assert await Scripted(body).run() is shipped


async def test_a_sync_step_that_calls_as_its_run_fails_is_let_go(db):
    has_failed, is_let_go = threading.Event(), threading.Event()

    class Both(Workflow):
        @step
        async def fail(self, ev: StartEvent) -> StopEvent:
            await asyncio.sleep(0.05)
            asyncio.get_running_loop().call_soon(has_failed.set)
            raise ValueError

        @step
        def call(self, ctx: Context, ev: StartEvent) -> None:
            has_failed.wait()
            try:
                asyncio_run(ctx.call(int))
            finally:
                is_let_go.set()

    with pytest.raises(ValueError):
        await Both(journal=db).run()
    assert await asyncio.to_thread(is_let_go.wait, 30)


@pytest.mark.parametrize("method", ["achat", "acomplete", "astream_chat", "astream_complete"])
async def test_a_call_that_is_given_a_models_reply_is_recognised(db, method):
    llm, sent = ScriptedLLM(["Several words long."]), []

    def send(reply):
        sent.append(reply)

    async def body(ctx):
        reply = await getattr(llm, method)([ChatMessage("Hi")] if "chat" in method else "Hi")
        if "stream" in method:
            reply = [each async for each in reply][-1]
        else:
            await ctx.store.set("reply", reply)
        await ctx.call(send, reply)
        return await ask(ctx)

    await park(Scripted(body, db))
    assert (await answered(Scripted(body, db)), len(sent)) == ("yes", 1)


async def test_a_call_is_recognised_by_values_that_the_journal_keeps_only_in_part(db):
    sent = []

    def send(value):
        sent.append(value)

    def fetch():
        error = ConnectionError("No reply.")
        error.socket = threading.Lock()
        raise error

    async def body(ctx):
        tool = FunctionTool.from_defaults(lambda: [threading.Lock()], name="rows")
        agent = FunctionAgent(llm=ScriptedLLM([call("rows"), "Done."]), tools=[tool])
        await ctx.call(send, await agent.run("Go."))
        try:
            await ctx.call(fetch)
        except ConnectionError as error:
            await ctx.call(send, error)
        return await ask(ctx)

    await park(Scripted(body, db))
    assert (await answered(Scripted(body, db)), len(sent)) == ("yes", 2)
