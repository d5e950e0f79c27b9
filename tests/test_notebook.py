"""What a notebook does to a run: it leaves handlers behind, and defines classes again."""

import asyncio

import pytest

from treadle import (
    Context,
    HumanResponseEvent,
    InputRequiredEvent,
    RunOwnedError,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowRuntimeError,
    step,
)


def define(journal, calls, label="first"):
    def prepare():
        calls.append(label)

    class Ask(Workflow):
        @step
        async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
            if ev.get("depth"):
                return StopEvent(await self.run(depth=ev.depth - 1))
            await ctx.call_as("prepare", prepare)
            answer = await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Go?"))
            return StopEvent((label, answer.response))

    return Ask(journal=journal)


async def question_of(handler):
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            return event


@pytest.mark.parametrize("depth", [0, 1])
async def test_a_cell_that_left_its_run_asking_is_run_again_with_new_code(tmp_path, depth):
    calls = []
    old = define(tmp_path / "runs.db", calls).run(run_id="r", depth=depth)
    asked = await question_of(old)
    new = define(tmp_path / "runs.db", calls, "second").run(run_id="r", depth=depth)
    assert (await question_of(new)).question_id == asked.question_id
    await new.send_event(HumanResponseEvent(response="yes", question_id=asked.question_id))
    assert await new == ("second", "yes")
    assert calls == ["first"]
    with pytest.raises(WorkflowRuntimeError, match="taken up by a later run"):
        await old


async def drain(handler):
    async for _ in handler.stream_events():
        pass


async def result_of(handler):
    await handler


@pytest.mark.parametrize("attend", [drain, result_of])
async def test_a_run_that_someone_attends_to_is_not_taken_up(tmp_path, attend):
    flow = define(tmp_path / "runs.db", [])
    handler = flow.run(run_id="r")
    attending = asyncio.create_task(attend(handler))
    await question_of(handler)
    await asyncio.sleep(0)
    with pytest.raises(RunOwnedError, match="owned by this process"):
        flow.resume("r")
    await handler.send_event(HumanResponseEvent(response="yes"))
    await attending
    assert await handler == ("first", "yes")


async def test_a_run_with_work_beside_its_question_is_not_taken_up(tmp_path):
    go = asyncio.Event()

    class Busy(Workflow):
        @step
        async def both(self, ctx: Context, ev: StartEvent) -> StopEvent:
            asking = ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Go?"))
            await asyncio.gather(asking, go.wait())
            return StopEvent()

    flow = Busy(journal=tmp_path / "runs.db")
    handler = flow.run(run_id="r")
    await question_of(handler)
    with pytest.raises(RunOwnedError, match="owned by this process"):
        flow.resume("r")
    await handler.cancel_run()
