"""A workflow made of a test's own code, and ways to stop a run at its questions."""

import asyncio

import pytest

from treadle import (
    Context,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowRuntimeError,
    step,
)

YES = HumanResponseEvent(response="yes")


class Scripted(Workflow):
    """One step, whose code the test gives. It gets the run's input as keywords."""

    def __init__(self, body, journal=None, **options):
        super().__init__(journal=journal, **options)
        self.body = body

    @step
    async def only(self, ctx: Context, ev: StartEvent) -> StopEvent:
        return StopEvent(await self.body(ctx, **ev.to_dict()))


async def ask(ctx, text="Go on?", **options):
    question = InputRequiredEvent(text=text)
    return (await ctx.wait_for_event(HumanResponseEvent, question, **options)).response


async def questions(handler, count=1):
    found = []
    async for event in handler.stream_events():
        found += [event] if isinstance(event, InputRequiredEvent) else []
        if len(found) == count:
            return found
    raise AssertionError(f"The run ended with {await handler!r}.")


async def interrupt(handler):
    """As Ctrl-C does."""
    waiting = asyncio.ensure_future(handler)
    await asyncio.sleep(0)
    waiting.cancel()
    await asyncio.wait([waiting])
    with pytest.raises(WorkflowRuntimeError, match="interrupted"):
        await handler


async def park(workflow, count=1):
    """Start the run "r", and interrupt it once `count` questions are open."""
    handler = workflow.run(run_id="r")
    asked = await questions(handler, count)
    await interrupt(handler)
    return asked
