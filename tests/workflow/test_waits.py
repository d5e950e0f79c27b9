import asyncio

import pytest

from treadle import (
    Context,
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)

from .stopping import questions


class Seat(Event):
    n: int


class Approval(HumanResponseEvent):
    seat: int = 0


async def test_a_returned_question_is_streamed_and_a_step_takes_the_answer():
    class Flow(Workflow):
        @step
        async def ask(self, ev: StartEvent) -> InputRequiredEvent:
            return InputRequiredEvent(prefix="Name?")

        @step
        async def greet(self, ev: HumanResponseEvent) -> StopEvent:
            return StopEvent(f"Hello, {ev.response}")

    handler = Flow().run()
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            assert event.prefix == "Name?"
            handler.ctx.send_event(HumanResponseEvent(response="Ada"))
    assert await handler == "Hello, Ada"


class Seats(Workflow):
    """Each branch waits for an approval, in a step with a single worker."""

    @step
    async def split(self, ev: StartEvent) -> list[Seat]:
        self.begun, self.options = [], ev.get("options", lambda n: {})
        return [Seat(n=n) for n in range(ev.count)]

    @step(num_workers=1)
    async def ask(self, ctx: Context, ev: Seat) -> Event:
        self.begun.append(ev.n)
        answer = await ctx.wait_for_event(
            Approval, InputRequiredEvent(n=ev.n), **self.options(ev.n)
        )
        return Event(n=ev.n, by=answer.by)

    @step
    async def join(self, evs: list[Event]) -> StopEvent:
        return StopEvent({ev.n: ev.by for ev in evs})


async def test_waits_free_their_slots_and_one_event_answers_them_all():
    flow = Seats()
    handler = flow.run(count=3)
    assert [question.n for question in await questions(handler, 3)] == [0, 1, 2]
    await handler.send_event(Approval(by="Ada"))
    assert await handler == dict.fromkeys(range(3), "Ada")
    assert flow.begun == [0, 1, 2]


async def test_a_wait_takes_only_its_type_with_the_required_fields():
    handler = Seats().run(count=2, options=lambda n: {"requirements": {"seat": n}})
    await questions(handler, 2)
    await handler.send_event(HumanResponseEvent(seat=0, by="wrong type"))
    for seat, by in ((7, "no seat"), (1, "Bo"), (0, "Ada")):
        await handler.send_event(Approval(seat=seat, by=by))
    assert await handler == {0: "Ada", 1: "Bo"}


async def test_an_answer_that_names_a_question_answers_only_that():
    handler = Seats().run(count=2)
    for question in reversed(await questions(handler, 2)):
        await handler.send_event(Approval(question_id=question.question_id, by=question.n))
    assert await handler == {0: 0, 1: 1}


async def test_a_wait_raises_when_its_time_is_up():
    with pytest.raises(asyncio.TimeoutError, match="Approval"):
        await Seats().run(count=1, options=lambda n: {"timeout": 0.01})


async def test_an_answer_sent_as_soon_as_the_run_starts_is_not_lost():
    handler = Seats().run(count=1)
    await handler.send_event(Approval(by="Ada"))
    assert await handler == {0: "Ada"}


async def test_a_step_waits_several_times_with_one_waiter_id():
    class Flow(Workflow):
        @step
        async def chat(self, ctx: Context, ev: StartEvent) -> StopEvent:
            question = InputRequiredEvent()
            answers = [await ctx.wait_for_event(Approval, question, "same") for _ in range(3)]
            return StopEvent([answer.seat for answer in answers])

    handler, seats = Flow().run(), iter(range(3))
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            handler.ctx.send_event(Approval(seat=next(seats)))
    assert await handler == [0, 1, 2]


async def test_a_step_can_wait_for_two_events_at_once_and_go_on_after_a_timeout():
    class Flow(Workflow):
        @step
        async def wait(self, ctx: Context, ev: StartEvent) -> StopEvent:
            with pytest.raises(TimeoutError):
                await ctx.wait_for_event(Seat, timeout=0.001)
            both = ctx.wait_for_event(Seat), ctx.wait_for_event(Approval, InputRequiredEvent())
            return StopEvent(await asyncio.gather(*both))

    handler = Flow().run()
    await questions(handler, 1)
    await asyncio.to_thread(handler.ctx.send_event, Approval())
    await handler.send_event(Seat(n=1))
    assert await handler == [Seat(n=1), Approval()]


async def test_a_wait_that_opens_in_the_same_turn_gets_the_event():
    class Flow(Workflow):
        @step
        async def send(self, ctx: Context, ev: StartEvent) -> Seat | None:
            ctx.send_event(Seat(n=1))
            ctx.send_event(Event(ping=True))

        @step
        async def wait(self, ctx: Context, ev: Seat) -> StopEvent:
            return StopEvent((await ctx.wait_for_event(Event, timeout=1)).ping)

    assert await Flow().run() is True


async def test_a_child_runs_question_is_answered_through_its_parent():
    class Parent(Workflow):
        @step
        async def delegate(self, ev: StartEvent) -> StopEvent:
            return StopEvent(await Seats().run(count=1))

    handler = Parent().run()
    await questions(handler, 1)
    await handler.send_event(Approval(by="Ada"))
    assert await handler == {0: "Ada"}


async def test_a_question_that_a_step_passes_up_from_its_child_is_asked_once():
    class Parent(Workflow):
        @step
        async def delegate(self, ctx: Context, ev: StartEvent) -> StopEvent:
            child = Seats().run(count=1)
            async for event in child.stream_events():
                if isinstance(event, InputRequiredEvent):
                    child.ctx.send_event(await ctx.wait_for_event(Approval, event))
            return StopEvent(await child)

    handler, asked = Parent().run(), 0
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            asked += 1
            handler.ctx.send_event(Approval(by="Ada"))
    assert (await handler, asked) == ({0: "Ada"}, 1)
