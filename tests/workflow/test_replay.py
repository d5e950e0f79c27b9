"""How an unfinished step's effects are matched when it runs again, with the same or other code."""

import asyncio
import itertools
from functools import partial

import pytest
from pydantic import BaseModel

from treadle import (
    Context,
    ContextSerdeError,
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    ReplayError,
    StartEvent,
    StateConflict,
    StopEvent,
    Workflow,
    step,
)
from treadle.retry import retry_policy, wait_none
from treadle.testing import ScriptedLLM, check_recovery

from .stopping import YES, park

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("error::RuntimeWarning")]


class Item(Event):
    n: int = 0


class Done(Event):
    n: int = 0


class Scripted(Workflow):
    """One step: the test's code, and then a wait."""

    def __init__(self, body, journal=None):
        super().__init__(journal=journal)
        self.body = body

    @step
    async def only(self, ctx: Context, ev: StartEvent) -> StopEvent:
        result = await self.body(ctx)
        await ask(ctx)
        return StopEvent(result)


class Shop:
    def __init__(self):
        self.made = []

    async def buy(self, item, pauses=0):
        self.made.append(item)
        for _ in range(pauses):
            await asyncio.sleep(0.002)
        return f"bought {item}"

    async def refund(self, item):
        self.made.append(f"refund {item}")


@pytest.fixture
def shop():
    return Shop()


async def ask(ctx):
    await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent())


async def finish(workflow):
    handler = workflow.resume("r")
    await handler.send_event(YES)
    return await handler


async def restarted(db, body, changed=None):
    await park(Scripted(body, db))
    return await finish(Scripted(changed or body, db))


async def recovers(body):
    return await check_recovery(partial(Scripted, body), answer=lambda _: YES)


# Replay


async def test_a_read_gives_what_it_gave_though_the_value_has_changed(db):
    async def body(ctx):
        return await ctx.store.get("price", 1), "late" in ctx.store, list(ctx.store)

    await park(Scripted(body, db))
    handler = Scripted(body, db).resume("r")
    handler.ctx.store["price"] = handler.ctx.store["late"] = 2
    await handler.send_event(YES)
    assert await handler == (1, False, [])


async def test_a_conflict_is_still_seen_across_a_restart(db):
    class Racing(Workflow):
        @step
        async def slow(self, ctx: Context, ev: StartEvent) -> Item | StopEvent:
            count = await ctx.store.get("count", 0)
            ctx.send_event(Item())
            await ask(ctx)
            await ctx.store.set("count", count + 1)
            return StopEvent()

        @step
        async def fast(self, ctx: Context, ev: Item) -> StopEvent | None:
            await ctx.store.set("count", 1)

    await park(Racing(journal=db))
    with pytest.raises(StateConflict, match=r"slow.*count.*fast"):
        await finish(Racing(journal=db))


async def test_a_conflict_that_the_step_caught_is_raised_again_in_a_replay(shop):
    class Racing(Workflow):
        @step
        async def slow(self, ctx: Context, ev: StartEvent) -> Item | StopEvent:
            count = await ctx.store.get("count", 0)
            ctx.send_event(Item())
            await ctx.call(shop.buy, "tea", 1)
            try:
                await ctx.store.set("count", count + 1)
            except StateConflict:
                await ctx.call(shop.refund, "tea")
            return StopEvent()

        @step
        async def fast(self, ctx: Context, ev: Item) -> StopEvent | None:
            await ctx.store.set("count", 5)

    assert await check_recovery(Racing) >= 7


async def test_a_stored_value_that_a_call_changes_in_place_keeps_the_change():
    async def body(ctx):
        ctx.store["basket"] = []
        await ctx.call(list.append, ctx.store["basket"], "tea")
        return ctx.store["basket"]

    assert await recovers(body) >= 5


async def test_a_call_gives_its_result_as_it_was_returned(db):
    async def body(ctx):
        items = await ctx.call(list, "ab")
        items.append("c")
        return items

    assert await restarted(db, body) == ["a", "b", "c"]


class Declined(Exception):
    def __init__(self, code, details):
        super().__init__(f"declined with {code}")
        self.code, self.details = code, details


async def test_a_call_that_raised_raises_the_same_again(db):
    made = []

    def charge():
        made.append(1)
        raise Declined(402, {"retry_after": 3})

    async def body(ctx):
        try:
            await ctx.call(charge)
        except Declined as error:
            return str(error), error.code, error.details

    assert await restarted(db, body) == ("declined with 402", 402, {"retry_after": 3})
    assert made == [1]


async def test_a_finished_calls_inner_effects_are_skipped_with_it(shop):
    async def order(ctx, item):
        await ctx.store.append("orders", await ctx.call(shop.buy, item))
        ctx.write_event_to_stream(Item())

    async def body(ctx):
        await ctx.call(order, ctx, "tea")
        await ctx.store.append("orders", await ctx.call(shop.buy, "tea"))
        return ctx.store["orders"]

    assert await recovers(body) >= 9


async def test_typed_state_recovers_at_every_barrier(shop):
    class Basket(BaseModel):
        items: list[str] = []
        total: int = 0

    class Typed(Workflow):
        @step
        async def fill(self, ctx: Context[Basket], ev: StartEvent) -> StopEvent:
            for item in ("tea", "jam"):
                async with ctx.store.edit_state() as basket:
                    basket.items.append(await ctx.call(shop.buy, item))
                basket = await ctx.store.get_state()
                basket.total += len(await ctx.call(shop.buy, item))
                await ctx.store.set_state(basket)
            return StopEvent(await ctx.store.get_state())

    assert await check_recovery(Typed) >= 10


async def test_deleting_clearing_and_undone_blocks_recover_at_every_barrier(shop):
    async def body(ctx):
        await ctx.store.set("user.name", "Ada")
        await ctx.call(shop.buy, 1)
        del ctx.store["user.name"]
        seen = [dict(ctx.store["user"])]
        await ctx.call(shop.buy, 2)
        await ctx.store.clear()
        with pytest.raises(KeyError):
            async with ctx.store.edit_state() as state:
                state["undone"] = await ctx.call(shop.buy, 3)
                raise KeyError
        await ctx.store.set("kept", await ctx.call(shop.buy, 4))
        return seen, list(ctx.store)

    assert await recovers(body) >= 10


async def test_an_unstorable_result_is_refused_by_the_calls_name(db):
    async def body(ctx):
        await ctx.call(object)

    with pytest.raises(ContextSerdeError, match="result of object can't be stored"):
        await Scripted(body, db).run()


# Matching


async def test_calls_under_gather_are_matched_by_arguments_in_any_order(db, shop):
    async def body(ctx, items="abc"):
        bought = await asyncio.gather(*(ctx.call(shop.buy, item) for item in items))
        return dict(zip(items, bought, strict=True))

    result = await restarted(db, body, partial(body, items="cab"))
    assert result == {item: f"bought {item}" for item in "abc"}
    assert shop.made == ["a", "b", "c"]


async def test_results_come_back_in_the_order_that_they_first_did(db, shop):
    async def body(ctx):
        calls = [ctx.call(shop.buy, item, pauses) for item, pauses in (("a", 20), ("b", 0))]
        ctx.store["first"] = order = [await call for call in asyncio.as_completed(calls)]
        return order

    assert await restarted(db, body) == ["bought b", "bought a"]


async def test_chains_of_calls_under_gather_recover_at_every_barrier(shop):
    async def chain(ctx, item, pauses):
        receipt = await ctx.call(shop.buy, item, pauses)
        await ctx.store.update("count", lambda n: n + 1, default=0)
        return await ctx.call(shop.buy, receipt)

    assert await recovers(lambda ctx: asyncio.gather(chain(ctx, "a", 3), chain(ctx, "b", 0))) >= 12


async def test_tasks_that_reach_their_calls_in_a_new_order_recover_at_every_barrier(shop):
    lives = itertools.count()

    async def body(ctx):
        first = next(lives) % 2

        async def fetch_and_buy(n):
            await asyncio.sleep(0 if n == first else 0.005)
            return await ctx.call(shop.buy, n)

        return await asyncio.gather(fetch_and_buy(0), fetch_and_buy(1))

    assert await recovers(body) >= 7


@pytest.mark.parametrize("is_recorded", [False, True])
async def test_blocks_under_gather_recover_at_every_barrier(shop, is_recorded):
    lives = itertools.count()

    async def body(ctx):
        first = next(lives) % 3 if is_recorded else 0  # calls may overtake each other

        async def add(n):
            await asyncio.sleep(0 if n == first else 0.005)
            async with ctx.store.edit_state() as state:
                count = state.get("count", 0)
                await ctx.call(shop.buy, n)
                state["count"] = count + 1

        await asyncio.gather(
            *(ctx.call_as(f"add {n}", add, n) if is_recorded else add(n) for n in range(3))
        )

    assert await recovers(body) >= 9


async def test_a_call_that_was_given_up_on_does_not_hold_up_a_replay(shop):
    async def body(ctx):
        try:
            return await asyncio.wait_for(ctx.call(asyncio.sleep, 100), 0.01)
        except TimeoutError:
            return await ctx.call(shop.buy, "fallback")

    assert await recovers(body) >= 7


async def test_the_loser_of_a_race_loses_again(db, shop):
    is_fast = asyncio.Event()

    async def slow():
        await is_fast.wait()
        return "slow"

    async def body(ctx):
        tasks = [asyncio.create_task(c) for c in (ctx.call(slow), ctx.call(shop.buy, "a", 2))]
        [winner], [loser] = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        is_fast.set()
        return winner.result()

    assert await restarted(db, body) == "bought a"


async def test_a_call_that_timed_out_times_out_again_though_it_would_now_be_quick(db, shop):
    is_fast = asyncio.Event()

    async def body(ctx):
        try:
            async with asyncio.timeout(0.05):
                return await ctx.call(is_fast.wait)
        except TimeoutError:
            is_fast.set()
            return await ctx.call(shop.buy, "fallback")

    assert await restarted(db, body) == "bought fallback"


# What was journalled stands


async def test_a_write_with_another_value_keeps_the_first_and_warns(db):
    clock = itertools.count()

    async def body(ctx):
        ctx.store["at"] = next(clock)
        return ctx.store["at"]

    with pytest.warns(RuntimeWarning, match=r"`set at` carried another value.*ctx\.call"):
        assert await restarted(db, body) == 0


async def test_a_send_with_another_value_is_not_sent_again(db):
    clock = itertools.count()

    class Sending(Workflow):
        @step
        async def send(self, ctx: Context, ev: StartEvent) -> Item | StopEvent:
            ctx.send_event(Item(n=next(clock)))
            await ask(ctx)
            await asyncio.sleep(0.01)
            return StopEvent(ctx.store["got"])

        @step
        async def take(self, ctx: Context, ev: Item) -> None:
            await ctx.store.append("got", ev.n)

    await park(Sending(journal=db))
    with pytest.warns(RuntimeWarning, match="send .*Item"):
        assert await finish(Sending(journal=db)) == [0]


async def test_a_model_request_with_another_value_keeps_the_first_reply(db):
    llm, clock = ScriptedLLM(["first"]), itertools.count()

    async def body(ctx):
        return (await llm.acomplete(f"It is {next(clock)}.")).text

    with pytest.warns(RuntimeWarning, match="request to ScriptedLLM"):
        assert await restarted(db, body) == "first"


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        (lambda ctx, shop: ctx.call(shop.refund, "tea"), "`call Shop.buy`.*`call Shop.refund`"),
        (lambda ctx, shop: ctx.call(shop.buy, "jam"), "`call Shop.buy` with other arguments"),
        (lambda ctx, shop: ctx.store.set("new", 1), "`call Shop.buy`.*`set new`"),
        (lambda ctx, shop: asyncio.sleep(0), "`call Shop.buy`"),
    ],
)
async def test_another_path_is_refused_and_the_run_stays_resumable(db, shop, changed, message):
    def body(ctx):
        return ctx.call(shop.buy, "tea")

    with pytest.raises(ReplayError, match=message):
        await restarted(db, body, lambda ctx: changed(ctx, shop))
    assert await Scripted(body, db).resume("r") == "bought tea"
    assert shop.made == ["tea"]


async def test_a_step_that_catches_the_replay_error_still_calls_nothing(db, shop):
    async def changed(ctx):
        try:
            await ctx.call(shop.buy, "jam")
        except ReplayError:
            await ctx.call(shop.refund, "jam")

    with pytest.raises(ReplayError):
        await restarted(db, lambda ctx: ctx.call(shop.buy, "tea"), changed)
    assert shop.made == ["tea"]


# Calls


async def test_each_call_has_a_key_of_its_own_and_a_given_key_is_kept(db):
    def key_of(idempotency_key):
        return idempotency_key

    class Keys(Workflow):
        @step
        async def only(self, ctx: Context, ev: StartEvent) -> StopEvent:
            assert await ctx.call(key_of, idempotency_key="mine") == "mine"
            return StopEvent([await ctx.call(key_of), await ctx.call(key_of)])

    assert len({*await Keys(journal=db).run(), *await Keys(journal=db).run()}) == 4


async def test_a_replayed_model_stream_is_one_delta(db):
    llm, deltas = ScriptedLLM(["one two three"]), []

    async def body(ctx):
        deltas.append([part.delta async for part in await llm.astream_complete("Count.")])

    await restarted(db, body)
    assert deltas == [["one ", "two ", "three"], ["one two three"]]


async def test_events_written_for_each_delta_do_not_stand_in_for_later_ones(db):
    llm = ScriptedLLM(["one two three"])

    async def body(ctx):
        async for part in await llm.astream_complete("Count."):
            ctx.write_event_to_stream(Event(delta=part.delta))
        await ask(ctx)
        ctx.write_event_to_stream(Event(delta="later"))

    await park(Scripted(body, db))
    handler = Scripted(body, db).resume("r")
    await handler.send_event(YES)
    deltas = []
    async for event in handler.stream_events(after=0):
        deltas.append(event.get("delta"))
        if deltas.count(None) == 2:
            break
    await handler.cancel_run()
    assert deltas == ["one ", "two ", "three", None, "later", None]


async def test_writes_made_for_each_delta_recover_at_every_barrier(shop):
    llm = ScriptedLLM(["one two three"])

    async def body(ctx):
        async for part in await llm.astream_complete("Count."):
            await ctx.store.set("so_far", part.text)
        return await ctx.call(shop.buy, ctx.store["so_far"])

    assert await recovers(body) >= 7


async def test_a_retry_asks_the_model_afresh(db):
    llm = ScriptedLLM(["not a number", "7"])

    class Parsing(Workflow):
        @step(retry_policy=retry_policy(wait=wait_none()))
        async def parse(self, ev: StartEvent) -> StopEvent:
            return StopEvent(int((await llm.acomplete("A number?")).text))

    assert await Parsing(journal=db).run() == 7


# Changed workflows


class Before(Workflow):
    @step
    async def begin(self, ev: StartEvent) -> Item:
        return Item(n=1)

    @step
    async def review(self, ctx: Context, ev: Item) -> StopEvent:
        await ask(ctx)
        return StopEvent("old")


async def test_a_workflow_with_new_and_renamed_steps_resumes(db):
    class After(Workflow):
        @step
        async def renamed(self, ev: StartEvent) -> Item:
            raise AssertionError("a finished step ran again")

        @step
        async def review(self, ctx: Context, ev: Item) -> Done:
            await ask(ctx)
            return Done(n=ev.n)

        @step
        async def added(self, ev: Done) -> StopEvent:
            return StopEvent(f"new {ev.n}")

    await park(Before(journal=db))
    assert await finish(After(journal=db)) == "new 1"


async def test_a_missing_step_or_event_is_named_and_the_run_is_unchanged(db):
    class NoStep(Workflow):
        @step
        async def begin(self, ev: StartEvent) -> StopEvent: ...

    class NoEvent(Workflow):
        @step
        async def review(self, ev: StartEvent) -> StopEvent: ...

    await park(Before(journal=db))
    with pytest.raises(ReplayError, match="step 'review', which is missing"):
        NoStep(journal=db).resume("r")
    with pytest.raises(ReplayError, match="Item for the step 'review'"):
        NoEvent(journal=db).resume("r")
    assert await finish(Before(journal=db)) == "old"
