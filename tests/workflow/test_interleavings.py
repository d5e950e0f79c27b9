"""Answers, cancellations and interruptions that come at an awkward moment."""

import asyncio

import pytest
from pydantic import BaseModel, field_validator

from treadle import (
    Context,
    Event,
    HumanResponseEvent,
    InputError,
    InputRequiredEvent,
    StartEvent,
    StateConflict,
    StopEvent,
    Workflow,
    WorkflowCancelledByUser,
    WorkflowRuntimeError,
    step,
)
from treadle.journal import open_journal
from treadle.runs import control
from treadle.runs.answers import respond

from .stopping import interrupt, questions


class Item(Event):
    n: int = 0


class Ping(Event):
    pass


def flow(body, **options):
    """A workflow whose one step returns what `body(ctx)` gives."""

    class One(Workflow):
        @step
        async def only(self, ctx: Context, ev: StartEvent) -> StopEvent:
            return StopEvent(await body(ctx))

    return One(**options)


def ask(ctx, kind=HumanResponseEvent):
    return ctx.wait_for_event(kind, InputRequiredEvent())


async def test_a_run_with_a_failed_child_is_cancelled_through_its_inbox(db):
    async def fail(ctx):
        raise ValueError("no")

    async def body(ctx):
        with pytest.raises(ValueError, match="no"):
            await flow(fail).run()
        await ask(ctx)

    handler = flow(body, journal=db).run(run_id="r")
    await questions(handler, 1)
    await asyncio.to_thread(control.cancel, open_journal(db), "r")
    with pytest.raises(WorkflowCancelledByUser):
        await handler
    assert {run.status for run in open_journal(db).list()} == {"cancelled"}


async def test_an_answer_whose_validator_breaks_leaves_the_question_open(db, caplog):
    class Choice(HumanResponseEvent):
        choice: str

        @field_validator("choice")
        @classmethod
        def spelled_out(cls, choice):
            return {"y": "yes"}[choice]

    async def body(ctx):
        return (await ask(ctx, Choice)).choice

    handler = flow(body, journal=db).run(run_id="r")
    await questions(handler, 1)
    respond(open_journal(db), "r", "maybe")
    while open_journal(db).inbox("r"):
        await asyncio.sleep(0.01)
    respond(open_journal(db), "r", "y")
    assert await handler == "yes"
    assert "maybe" in caplog.text


async def test_an_answer_that_comes_before_its_wait_goes_to_the_question_it_names():
    answered = asyncio.Event()

    class Two(Workflow):
        @step
        async def split(self, ev: StartEvent) -> list[Item]:
            return [Item(n=1), Item(n=2)]

        @step
        async def confirm(self, ctx: Context, ev: Item) -> StopEvent:
            ctx.write_event_to_stream(InputRequiredEvent())
            await answered.wait()
            await ctx.wait_for_event(HumanResponseEvent)
            return StopEvent(ev.n)

    handler = Two().run()
    _, second = await questions(handler, 2)
    await handler.send_event(HumanResponseEvent(question_id=second.question_id))
    answered.set()
    assert await handler == 2


async def test_every_answer_that_comes_before_its_wait_is_kept():
    async def body(ctx):
        answers = []
        for n in range(3):
            ctx.write_event_to_stream(InputRequiredEvent(n=n))
            await asyncio.sleep(0.01)
            answers.append((await ctx.wait_for_event(HumanResponseEvent, timeout=5)).response)
        return answers

    handler = flow(body).run()
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            await handler.send_event(HumanResponseEvent(response=event.n))
    assert await handler == [0, 1, 2]


async def test_a_conflict_is_still_found_after_a_snapshot(db):
    class Racing(Workflow):
        @step
        async def slow(self, ctx: Context, ev: StartEvent) -> Item | StopEvent:
            await ctx.store.set("d", {"x": 0})
            x = await ctx.store.get("d.x")
            ctx.send_event(Item())
            await ctx.wait_for_event(HumanResponseEvent)
            await ctx.store.set("d.x", x + 1)
            return StopEvent()

        @step
        async def busy(self, ctx: Context, ev: Item) -> Item | InputRequiredEvent:
            if ev.n == 0:
                await ctx.store.update("d.x", lambda x: x + 100)
            return Item(n=ev.n + 1) if ev.n < 300 else InputRequiredEvent()

    handler = Racing(journal=db).run(run_id="r")
    await questions(handler, 1)
    await interrupt(handler)
    handler = Racing(journal=db).resume("r")
    await handler.send_event(HumanResponseEvent())
    with pytest.raises(StateConflict, match="busy"):
        await handler


async def test_a_child_that_was_given_up_on_does_not_finish_in_a_replay(db):
    ready, finished = asyncio.Event(), []

    async def slow(ctx):
        await ready.wait()
        finished.append(True)

    async def body(ctx):
        try:
            await asyncio.wait_for(flow(slow).run(), 0.02)
        except TimeoutError:
            await ctx.store.set("fallback", True)
        await ask(ctx)
        return ctx.store["fallback"]

    handler = flow(body, journal=db).run(run_id="r")
    await questions(handler, 1)
    await interrupt(handler)
    ready.set()
    handler = flow(body, journal=db).resume("r")
    await handler.send_event(HumanResponseEvent())
    assert (await handler, finished) == (True, [])


async def test_an_interrupted_run_can_be_cancelled_through_its_handler(db):
    handler = flow(ask, journal=db).run(run_id="r")
    await interrupt(handler)
    await handler.cancel_run()
    with pytest.raises(WorkflowCancelledByUser):
        await flow(ask, journal=db).resume("r")


async def test_input_that_was_filled_in_place_is_other_input(db):
    class Order(BaseModel):
        items: list[str] = []

    def order(item):
        made = Order()
        made.items.append(item)
        return made

    shop = flow(lambda ctx: asyncio.sleep(0), journal=db)
    await shop.run(run_id="r", order=order("tea"))
    with pytest.raises(InputError, match="other input"):
        shop.run(run_id="r", order=order("car"))


async def test_a_run_does_not_wait_for_a_turn_that_its_ancestor_holds():
    depths = iter([True, False])

    async def outer_body(ctx):
        return await flow(lambda _: outer.run()).run() if next(depths) else "inner"

    outer = flow(outer_body, num_concurrent_runs=1, timeout=5)
    assert await outer.run() == "inner"


async def test_a_question_that_nothing_can_answer_fails_at_once():
    class Mute(Workflow):
        @step
        async def only(self, ev: StartEvent) -> InputRequiredEvent | StopEvent:
            return InputRequiredEvent()

    with pytest.raises(WorkflowRuntimeError, match="can't go on"):
        await Mute().run()


async def test_an_event_that_no_one_wanted_is_not_revived_by_a_resume(db):
    sent = asyncio.Event()

    async def body(ctx):
        ctx.send_event(Ping())
        sent.set()
        await asyncio.sleep(0.05)
        await ctx.wait_for_event(Ping, timeout=0.01)

    handler = flow(body, journal=db).run(run_id="r")
    await sent.wait()
    await interrupt(handler)
    with pytest.raises(TimeoutError):
        await flow(body, journal=db).resume("r")
