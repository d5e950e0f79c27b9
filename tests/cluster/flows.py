"""The workflows that the tests' workers serve. They leave notes in the folder that NOTES names."""

import asyncio
import os
import sys
import time
from pathlib import Path

from treadle import (
    AgentStream,
    Context,
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    RunOwnedError,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.retry import retry_policy, stop_after_attempt, wait_none

sys.path.append(str(Path(__file__).parents[1] / "workflow"))

from racing import Echo

echo = Echo()


def note(topic, text=""):
    with Path(os.environ["NOTES"], topic).open("a") as file:
        file.write(f"{os.getpid()} {text}\n")
    return os.getpid()


async def opened(gate):
    while not Path(os.environ["NOTES"], gate).exists():
        await asyncio.sleep(0.02)


class Progress(Event):
    text: str


class Halfway(Event):
    pids: list[int]
    topic: str


class Gated(Workflow):
    """Its first step stays until the test makes the file TOPIC.open."""

    @step
    async def first(self, ctx: Context, ev: StartEvent) -> Halfway:
        before = await ctx.call(note, ev.topic, "before")
        note(f"{ev.topic}.at")
        gate = f"{ev.topic}.open"
        while ev.get("blocks") and not Path(os.environ["NOTES"], gate).exists():
            time.sleep(0.02)  # so that it writes before it can hear that the run has moved
        await opened(gate)
        try:
            pid = await ctx.call(os.getpid)
        except (RunOwnedError, asyncio.CancelledError):  # the second, if it had to reconnect
            note(f"{ev.topic}.refused")
            raise
        return Halfway(pids=[before, pid], topic=ev.topic)

    @step
    async def second(self, ctx: Context, ev: Halfway) -> StopEvent:
        after = await ctx.call(note, ev.topic, "after")
        await opened(f"{ev.topic}.end")
        return StopEvent(result=[*ev.pids, after])


class Chat(Workflow):
    @step
    async def talk(self, ctx: Context, ev: StartEvent) -> StopEvent:
        ctx.write_event_to_stream(Progress(text="thinking"))
        while not Path(os.environ["NOTES"], ev.until).exists():
            token = AgentStream(delta="la", response="la", current_agent_name="chat")
            ctx.write_event_to_stream(token)
            await asyncio.sleep(0.05)
        answer = await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Name?"))
        return StopEvent(result=f"Hello, {answer.response}")


class Job(Workflow):
    """Does what its input says."""

    @step
    async def work(self, ctx: Context, ev: StartEvent) -> StopEvent:
        if topic := ev.get("topic"):
            note(topic, ev.get("n"))
        ctx.write_event_to_stream(Progress(text="working"))
        time.sleep(ev.get("block", 0))
        await asyncio.sleep(ev.get("sleep", 0))
        if (
            ev.get("fail")
            and len(Path(os.environ["NOTES"], topic).read_text().splitlines()) <= ev.fail
        ):
            raise KeyError("no such part")
        if ask := ev.get("ask"):
            try:
                question = InputRequiredEvent(prefix=ask)
                answer = await ctx.wait_for_event(
                    HumanResponseEvent, question, timeout=ev.get("wait")
                )
            except TimeoutError:
                return StopEvent(result="no answer")
            return StopEvent(result=answer.response)
        return StopEvent(result=ev.get("n"))


class Diary(Workflow):
    """Adds to what the turns before it wrote, by way of a child on any worker."""

    @step
    async def write(self, ctx: Context, ev: StartEvent) -> StopEvent:
        await job.run(sleep=ev.get("sleep", 0))
        entry = [ev.text, ctx.caller.tenant]
        return StopEvent(await ctx.store.update("said", lambda old: [*old, entry], default=[]))


class Unserved(Workflow):
    @step
    async def where(self, ev: StartEvent) -> StopEvent:
        return StopEvent(result=os.getpid())


job = Job()


class Family(Workflow):
    @step(retry_policy=retry_policy(wait=wait_none(), stop=stop_after_attempt(2)))
    async def spread(self, ctx: Context, ev: StartEvent) -> StopEvent:
        handlers = [job.run(**fields) for fields in ev.jobs]
        if ev.get("one_by_one"):
            return StopEvent(result=[await handler for handler in handlers])
        if ev.get("relay"):
            seen = []
            async for event in handlers[0].stream_events():
                seen.append(type(event).__name__)
                if isinstance(event, InputRequiredEvent):
                    await handlers[0].send_event(HumanResponseEvent(response="from the parent"))
            return StopEvent(result=[seen, await handlers[0]])
        results = await asyncio.gather(*handlers, return_exceptions=ev.get("catch", False))
        return StopEvent(result=[repr(r) if isinstance(r, Exception) else r for r in results])


gated = Gated()


class Brittle(Workflow):
    """Fails once its child has begun, until the test makes the file TOPIC.mended."""

    @step
    async def spread(self, ev: StartEvent) -> StopEvent:
        child = gated.run(topic=ev.topic)
        await opened(f"{ev.topic}.at")
        Path(os.environ["NOTES"], f"{ev.topic}.mended").read_text()
        return StopEvent(result=await child)


class Tree(Workflow):
    """Its children are new objects of its own class, and no worker serves its leaves."""

    @step
    async def branch(self, ev: StartEvent) -> StopEvent:
        if not ev.depth:
            return StopEvent(result=int(await Unserved().run() == os.getpid()))
        halves = [Tree().run(depth=ev.depth - 1) for _ in range(2)]
        return StopEvent(result=sum(await asyncio.gather(*halves)))
