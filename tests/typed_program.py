"""A user's program, which strict mypy and strict pyright must pass, and which runs.

Both checkers refuse an ignore comment that isn't needed, so each one marks a mistake that they see.
"""

import asyncio
from typing import Annotated, Any, assert_type

from pydantic import BaseModel

from treadle import (
    LLM,
    AgentOutput,
    AgentStream,
    AgentWorkflow,
    Context,
    DictState,
    Event,
    FunctionAgent,
    HumanResponseEvent,
    InputRequiredEvent,
    PromptTemplate,
    Resource,
    Settings,
    StartEvent,
    StepFailedEvent,
    StopEvent,
    Workflow,
    WorkflowHandler,
    catch_error,
    run_jobs,
    step,
)
from treadle.retry import (
    retry_if_exception,
    retry_if_exception_type,
    retry_policy,
    stop_after_attempt,
    stop_after_delay,
    wait_fixed,
    wait_random,
)
from treadle.testing import ScriptedLLM, WorkflowTestRunner, call, check_recovery


class Cart(BaseModel):
    total: int = 0


class Item(Event):
    name: str


class Priced(Event):
    cents: int


class Approval(HumanResponseEvent):
    approved: bool


class Receipt(StopEvent):
    total: int


def price(name: str, idempotency_key: str) -> int:
    """The price of an item, in cents."""
    return len(name)


async def currency() -> str:
    return "EUR"


policy = retry_policy(
    retry=retry_if_exception_type(OSError) | retry_if_exception(lambda e: "busy" in str(e)),
    wait=wait_fixed(1) + wait_random(),
    stop=stop_after_attempt(3) | stop_after_delay(10),
)


class Checkout(Workflow[Receipt]):
    @step
    async def split(self, ctx: Context[Cart], ev: StartEvent) -> Item | None:
        for name in ev.names:
            ctx.send_event(Item(name=name))
        return None

    @step(num_workers=2, retry_policy=policy)
    async def look_up(
        self, ctx: Context[Cart], ev: Item, unit: Annotated[str, Resource(currency)]
    ) -> Priced:
        cents = assert_type(await ctx.call(price, ev.name), int)
        assert assert_type(await ctx.call(currency), str) == unit
        async with ctx.store.edit_state() as cart:
            assert_type(cart, Cart).total += cents
        return Priced(cents=cents)

    @step
    async def pay(self, ctx: Context[Cart], ev: Priced) -> Receipt | None:
        if (prices := ctx.collect_events(ev, [Priced] * 2)) is None:
            return None
        assert_type(prices, list[Priced])
        answer = await ctx.wait_for_event(Approval, InputRequiredEvent(prefix="Pay?"))
        assert assert_type(answer, Approval).approved
        return Receipt(total=assert_type(await ctx.store.get_state(), Cart).total)

    @catch_error(for_steps=["look_up"])
    async def give_up(self, ev: StepFailedEvent) -> Receipt:
        assert_type(ev.exception, Exception)
        return Receipt(total=0)


class Plain(Workflow):
    @step
    async def count(self, ctx: Context, ev: StartEvent) -> StopEvent:
        async with ctx.store.edit_state() as state:
            assert_type(state, DictState).count = ev.x
        await ctx.store.update("count", lambda count: count + 1)
        ctx.write_event_to_stream(Event(progress=1))
        return StopEvent(result=await ctx.store.get("count"))


async def workflows() -> None:
    flow = Checkout()
    ctx = Context[Cart](flow)
    handler = assert_type(flow.run(ctx, names=["tea", "jam"]), WorkflowHandler[Receipt])
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            await handler.send_event(Approval(approved=True, question_id=event.question_id))
    assert assert_type(await handler, Receipt).total == 6
    saved = Context[Cart].from_dict(flow, ctx.to_dict())
    assert assert_type(await saved.store.get_state(), Cart).total == 6

    assert assert_type(await Plain().run(start_event=StartEvent(x=1)), Any) == 2
    assert (await WorkflowTestRunner(Plain()).run(StartEvent(x=1))).result == 2
    await check_recovery(Plain, {"x": 1})
    assert_type(await run_jobs([currency()]), list[str])
    assert_type(await run_jobs([currency()], return_exceptions=True), list[str | BaseException])


async def agents() -> None:
    prompt = PromptTemplate("Add up {items}.")
    llm = assert_type(Settings.llm, LLM)
    assert assert_type(await llm.astructured_predict(Cart, prompt, items="tea"), Cart).total == 3
    assert_type(llm.structured_predict(Cart, prompt, items="tea"), Cart)

    output = assert_type(await FunctionAgent(output_cls=Cart).run("Add up tea."), AgentOutput)
    assert assert_type(output.get_pydantic_model(Cart), Cart | None) == Cart(total=3)

    with Settings.override(llm=ScriptedLLM([call("currency"), "Euros."])):
        handler = AgentWorkflow([FunctionAgent(tools=[currency])]).run("Which currency?")
        async for event in handler.stream_events():
            if isinstance(event, AgentStream):
                assert_type(event.delta, str)
        assert str(assert_type(await handler, AgentOutput)) == "Euros."


async def mistakes(ctx: Context[Cart]) -> None:
    Item(nme="tea")  # type: ignore[call-arg]
    Receipt(total="six")  # type: ignore[arg-type]
    Checkout(timout=3)  # type: ignore[call-arg]
    Settings.lm = "openai:gpt-5"  # type: ignore[attr-defined]
    Settings.chunk_size = "large"  # type: ignore[assignment]
    await ctx.store.set_state(3)  # type: ignore[arg-type]
    await ctx.wait_for_event(Cart)  # type: ignore[type-var]
    await Checkout().look_up(ctx, Priced(cents=1), "EUR")  # type: ignore[arg-type]


asyncio.run(workflows())
Settings.llm = ScriptedLLM(lambda messages: '{"total": 3}')
asyncio.run(agents())
