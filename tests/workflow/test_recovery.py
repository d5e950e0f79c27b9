"""Stopping a run on SQLite and taking it up again: ids, waits, endings, timeouts and streams."""

import asyncio
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from treadle import (
    Context,
    ContextSerdeError,
    Event,
    HumanResponseEvent,
    InputError,
    InputRequiredEvent,
    JournalError,
    RunOwnedError,
    StartEvent,
    StepFailedEvent,
    StopEvent,
    Workflow,
    WorkflowCancelledByUser,
    WorkflowTimeoutError,
    asyncio_run,
    catch_error,
    step,
)
from treadle.journal import open_journal
from treadle.retry import retry_policy, stop_after_attempt, wait_fixed, wait_none
from treadle.testing import check_recovery

from .stopping import YES, Scripted, ask, interrupt, park, questions

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("error::RuntimeWarning")]


class Item(Event):
    n: int = 0


class Done(Event):
    n: int = 0


async def answer(handler, response="yes"):
    await questions(handler)
    await handler.send_event(HumanResponseEvent(response=response))
    return await handler


# Run ids


async def test_the_same_id_and_input_give_the_stored_result_and_store(db):
    runs = []

    async def body(ctx, sku):
        runs.append(1)
        ctx.store["seen"] = {1, 2}
        return ("shipped", sku)

    assert await Scripted(body, db).run(run_id="r", sku=4) == ("shipped", 4)
    for handler in (Scripted(body, db).run(run_id="r", sku=4), Scripted(body, db).resume("r")):
        assert await handler == ("shipped", 4)
        assert handler.ctx.store["seen"] == {1, 2}
    assert runs == [1]


async def test_the_same_id_with_other_input_is_refused(db):
    await park(Scripted(ask, db))
    with pytest.raises(InputError, match="other input"):
        Scripted(ask, db).run(run_id="r", sku=5)
    assert await answer(Scripted(ask, db).run(run_id="r")) == "yes"


async def test_resuming_what_is_not_there_says_so(db):
    with pytest.raises(JournalError, match="no journal at"):
        Scripted(ask, db).resume("r")
    assert not db.exists()
    await park(Scripted(ask, db))
    with pytest.raises(JournalError, match="no run 'other'"):
        Scripted(ask, db).resume("other")


async def test_a_run_has_one_owner_within_a_process(db):
    handler = Scripted(ask, db).run(run_id="r")
    with pytest.raises(RunOwnedError, match="owned by"):
        Scripted(ask, db).resume("r")
    assert await answer(handler) == "yes"


# Waits


async def test_an_append_before_a_wait_is_made_once_over_many_restarts(db):
    async def body(ctx):
        await ctx.store.append("atomic", 1)
        ctx.store["rewritten"] = [*await ctx.store.get("rewritten", []), 1]
        ctx.store["in_place"] = []
        ctx.store["in_place"].append(1)
        await ask(ctx)
        return [ctx.store[key] for key in ("atomic", "rewritten", "in_place")]

    for _ in range(3):
        await park(Scripted(body, db))
    assert await answer(Scripted(body, db).resume("r")) == [[1], [1], [1]]
    await check_recovery(lambda: Scripted(body, None), answer=lambda _: YES)


async def test_an_open_question_is_repeated_and_an_answered_one_is_not(db):
    async def body(ctx):
        return [await ask(ctx, "First?"), await ask(ctx, "Second?")]

    [first] = await park(Scripted(body, db))
    handler = Scripted(body, db).resume("r")
    [again] = await questions(handler)
    assert (again.text, again.question_id) == ("First?", first.question_id)
    await handler.send_event(HumanResponseEvent(response="one"))
    await questions(handler, 2)
    await interrupt(handler)

    handler = Scripted(body, db).resume("r")
    assert await answer(handler, "two") == ["one", "two"]
    assert [event.get("text") async for event in handler.stream_events()] == ["Second?", None]


async def test_a_question_that_a_step_returned_is_repeated_until_answered(db):
    class Form(Workflow):
        @step
        async def begin(self, ev: StartEvent) -> InputRequiredEvent:
            return InputRequiredEvent(text="Name?")

        @step
        async def end(self, ev: HumanResponseEvent) -> StopEvent:
            return StopEvent(ev.response)

    await park(Form(journal=db))
    assert await answer(Form(journal=db).resume("r"), "Ada") == "Ada"
    await check_recovery(Form, answer=lambda _: YES)


async def test_an_answer_that_names_its_question_answers_only_that_one(db):
    async def body(ctx):
        return await asyncio.gather(ask(ctx, "A?"), ask(ctx, "B?"))

    a, b = await park(Scripted(body, db), 2)
    handler = Scripted(body, db).resume("r")
    await handler.send_event(HumanResponseEvent(response="b", question_id=b.question_id))
    await interrupt(handler)
    handler = Scripted(body, db).resume("r")
    await handler.send_event(HumanResponseEvent(response="late", question_id=b.question_id))
    await handler.send_event(HumanResponseEvent(response="a", question_id=a.question_id))
    assert await handler == ["a", "b"]


async def test_a_deadline_that_passed_while_the_run_was_down_ends_the_wait(db, monkeypatch):
    async def body(ctx):
        return await ask(ctx, timeout=1000)

    await park(Scripted(body, db))
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 1001)
    handler = Scripted(body, db).resume("r")
    await handler.send_event(YES)
    with pytest.raises(TimeoutError, match="No HumanResponseEvent came in time"):
        await handler


async def test_an_answer_sent_in_time_counts_though_it_is_read_late(db, monkeypatch):
    async def body(ctx):
        return await ask(ctx, timeout=1000)

    handler = Scripted(body, db).run(run_id="r")
    await questions(handler)
    await interrupt(handler)
    await handler.send_event(YES)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 1001)
    assert await Scripted(body, db).resume("r") == "yes"


async def test_a_wait_that_timed_out_times_out_again_in_a_replay():
    async def body(ctx):
        try:
            return await ctx.wait_for_event(Item, timeout=0.01)
        except TimeoutError:
            return await ask(ctx)

    assert await check_recovery(lambda: Scripted(body, None), answer=lambda _: YES) >= 5


async def test_finished_branches_do_not_run_again(db):
    started = []

    class Four(Workflow):
        @step
        async def split(self, ev: StartEvent) -> list[Item]:
            return [Item(n=n) for n in range(4)]

        @step
        async def branch(self, ctx: Context, ev: Item) -> Done:
            started.append(ev.n)
            if ev.n == 3:
                await ask(ctx)
            return Done(n=ev.n)

        @step
        async def total(self, evs: list[Done]) -> StopEvent:
            return StopEvent(sorted(ev.n for ev in evs))

    await park(Four(journal=db))
    assert await answer(Four(journal=db).resume("r")) == [0, 1, 2, 3]
    assert started == [0, 1, 2, 3, 3]


# The store


async def test_stored_values_keep_their_types(db):
    values = [datetime.now(UTC), {1, 2}, b"\x00\xff", Path("a/b"), (1, (2,)), {1: "a"}]

    async def write(ctx):
        ctx.store["values"] = values
        await ask(ctx)

    await park(Scripted(write, db))
    handler = Scripted(write, db).resume("r")
    assert repr(handler.ctx.store["values"]) == repr(values)
    await answer(handler)


async def test_a_live_object_is_refused_at_the_write_with_its_key(db):
    async def body(ctx):
        with Path(__file__).open() as file:
            for value in (file, threading.Lock(), {"deep": [file]}):
                with pytest.raises(ContextSerdeError, match=r"handle.*can't be stored"):
                    await ctx.store.set("handle", value)
        return "handle" in ctx.store

    assert await Scripted(body, db).run() is False


@pytest.mark.parametrize("how", ["append", "set", "in place", "edit_state"])
async def test_a_growing_list_is_journalled_as_its_growth(db, how):
    class Growing(Workflow):
        @step
        async def grow(self, ctx: Context, ev: StartEvent | Item) -> Item | StopEvent:
            n = ev.n if isinstance(ev, Item) else 0
            item = f"{n:04}" * 256
            if how == "append" or n == 0:
                await ctx.store.append("log", item)
            elif how == "set":
                await ctx.store.set("log", [*await ctx.store.get("log"), item])
            elif how == "in place":
                ctx.store["log"].append(item)
            else:
                async with ctx.store.edit_state() as state:
                    state["log"].append(item)
            return Item(n=n + 1) if n < 999 else StopEvent()

    await Growing(journal=db).run(run_id="r")
    assert sum(file.stat().st_size for file in db.parent.iterdir()) < 3_000_000
    stored = Growing(journal=db).resume("r").ctx.store["log"]
    assert stored == [f"{n:04}" * 256 for n in range(1000)]


async def test_a_block_that_was_open_regains_its_lock_before_other_steps_write(db):
    is_open, may_close = asyncio.Event(), asyncio.Event()

    class Counting(Workflow):
        @step
        async def split(self, ctx: Context, ev: StartEvent) -> list[Item]:
            ctx.store["count"] = 0
            return [Item(n=0), Item(n=1)]

        @step
        async def add(self, ctx: Context, ev: Item) -> Done:
            if ev.n == 0:
                await is_open.wait()
                await ctx.store.update("count", lambda n: n + 10)
                return Done()
            await asyncio.sleep(0.01)
            async with ctx.store.edit_state() as state:
                count = state["count"]
                await ctx.call(abs, 1)
                is_open.set()
                await may_close.wait()
                state["count"] = count + 1
            return Done()

        @step
        async def total(self, ctx: Context, evs: list[Done]) -> StopEvent:
            return StopEvent(ctx.store["count"])

    handler = Counting(journal=db).run(run_id="r")
    await is_open.wait()
    await interrupt(handler)
    may_close.set()
    assert await Counting(journal=db).resume("r") == 11


async def test_effects_from_a_thread_are_committed_while_the_loop_is_blocked(db):
    made = []

    def note(text):
        made.append(text)
        return text

    async def body(ctx):
        def work():
            ctx.store["from"] = asyncio_run(ctx.call(note, "thread"))
            ctx.write_event_to_stream(Item())
            asyncio_run(ctx.call(note, "second"))

        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
        assert b"second" in b"".join(open_journal(db).read("r").commits)
        return await ask(ctx), ctx.store["from"]

    await park(Scripted(body, db))
    assert await answer(Scripted(body, db).resume("r")) == ("yes", "thread")
    assert made == ["thread", "second"]


async def test_a_sync_step_recovers_at_every_barrier():
    class Sync(Workflow):
        @step
        def send(self, ctx: Context, ev: StartEvent) -> Item | None:
            for n in range(3):
                ctx.store["sent"] = asyncio_run(ctx.call(abs, -n))
                ctx.send_event(Item(n=n))

        @step(num_workers=1)
        def total(self, ctx: Context, ev: Item) -> StopEvent | None:
            items = ctx.collect_events(ev, [Item] * 3)
            return items and StopEvent(sum(item.n for item in items))

    assert await check_recovery(Sync) >= 12


# Retries, failures and other endings


async def test_a_retry_keeps_returned_calls_keys_and_answers_and_makes_the_rest_afresh(db):
    charges, attempts = [], []

    def charge(card):
        charges.append(card)

    def ship(idempotency_key):
        attempts.append(idempotency_key)
        if len(attempts) < 3:
            raise ConnectionError

    class Order(Workflow):
        @step(retry_policy=retry_policy(wait=wait_none(), stop=stop_after_attempt(3)))
        async def place(self, ctx: Context, ev: StartEvent) -> StopEvent:
            await ctx.store.append("tries", await ask(ctx))
            await ctx.call(charge, "visa")
            await ctx.call(ship)
            return StopEvent(ctx.store["tries"])

    handler = Order(journal=db).run()
    assert await answer(handler) == ["yes"] * 3
    assert (charges, len(attempts), len(set(attempts))) == (["visa"], 3, 1)
    assert len([event async for event in handler.stream_events()]) == 2


async def test_the_time_of_a_retry_and_its_count_are_stored(db, monkeypatch):
    class Flaky(Workflow):
        @step(retry_policy=retry_policy(wait=wait_fixed(1000)))
        async def only(self, ctx: Context, ev: StartEvent) -> StopEvent:
            info = ctx.retry_info()
            if not info.retry_number:
                ctx.write_event_to_stream(Item())
                raise KeyError("first")
            return StopEvent((info.retry_number, repr(info.last_exception)))

    handler = Flaky(journal=db).run(run_id="r")
    await anext(handler.stream_events())
    await interrupt(handler)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 1001)
    assert await Flaky(journal=db).resume("r") == (1, "KeyError('first')")


async def test_an_error_handler_recovers_at_every_barrier():
    class Guarded(Workflow):
        @step(retry_policy=retry_policy(wait=wait_none(), stop=stop_after_attempt(2)))
        async def risky(self, ctx: Context, ev: StartEvent) -> StopEvent:
            await ctx.store.append("tries", await ctx.call(abs, -1))
            raise ValueError("no")

        @catch_error
        async def rescue(self, ev: StepFailedEvent) -> StopEvent:
            return StopEvent((ev.step_name, ev.attempts, repr(ev.exception)))

    assert await check_recovery(Guarded) >= 6


@pytest.mark.parametrize("again", [lambda w: w.resume("r"), lambda w: w.run(run_id="r")])
async def test_a_failed_run_reopens_with_its_calls_and_fresh_retries(db, again):
    charges, tries = [], []

    class Order(Workflow):
        @step(retry_policy=retry_policy(wait=wait_none(), stop=stop_after_attempt(2)))
        async def place(self, ctx: Context, ev: StartEvent) -> StopEvent:
            await ctx.call(charges.append, "visa")
            tries.append(ctx.retry_info().retry_number)
            if len(tries) < 4:
                raise ConnectionError("down")
            return StopEvent("placed")

    with pytest.raises(ConnectionError):
        await Order(journal=db).run(run_id="r")
    assert await again(Order(journal=db)) == "placed"
    assert (charges, tries) == (["visa"], [0, 1, 0, 1])


async def test_a_run_that_timed_out_reopens_with_a_fresh_timeout(db):
    charges, is_up = [], asyncio.Event()

    async def body(ctx):
        await ctx.store.append("log", await ctx.call(charges.append, "visa"))
        await is_up.wait()
        return ctx.store["log"]

    with pytest.raises(WorkflowTimeoutError):
        await Scripted(body, db, timeout=0.5).run(run_id="r")
    asyncio.get_running_loop().call_later(0.02, is_up.set)
    assert await Scripted(body, db, timeout=0.5).resume("r") == [None]
    assert charges == ["visa"]


async def test_a_cancelled_run_is_final(db):
    handler = Scripted(ask, db).run(run_id="r")
    await questions(handler)
    await handler.cancel_run()
    with pytest.raises(WorkflowCancelledByUser):
        await Scripted(ask, db).resume("r")


async def test_the_timeout_counts_work_across_restarts_but_not_waiting_or_downtime(db, monkeypatch):
    skipped = [0]
    wall, monotonic = time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: wall() + skipped[0])
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + skipped[0])

    async def work(seconds):
        skipped[0] += seconds
        await asyncio.sleep(0.01)

    async def body(ctx):
        for text in "abc":
            await ctx.call(work, 400)
            await ask(ctx, text, timeout=None)

    await park(Scripted(body, db, timeout=1000))
    await work(5000)
    handler = Scripted(body, db, timeout=1000).resume("r")
    await work(0)  # the step comes back to its wait
    await work(5000)
    await handler.send_event(YES)
    await questions(handler, 2)
    await interrupt(handler)
    with pytest.raises(WorkflowTimeoutError):
        await answer(Scripted(body, db, timeout=1000).resume("r"))


def test_a_loop_that_shuts_down_suspends_its_runs_and_ignores_their_cleanup(db):
    async def body(ctx):
        try:
            return await ask(ctx), await ctx.store.get("left", False)
        except asyncio.CancelledError:
            ctx.store["left"] = True
            raise

    async def leave():
        await questions(Scripted(body, db).run(run_id="r"))

    async def finish():
        return await answer(Scripted(body, db).resume("r"))

    asyncio.run(leave())
    assert asyncio.run(finish()) == ("yes", False)


# Streams and snapshots


async def test_a_stream_can_be_read_again_from_any_number(db):
    async def body(ctx):
        for n in (1, 2):
            ctx.write_event_to_stream(Item(n=n))
        await ask(ctx)
        ctx.write_event_to_stream(Item(n=4))
        return "end"

    await park(Scripted(body, db))
    live = Scripted(body, db).resume("r")
    await answer(live)
    whole = [Item(n=1), Item(n=2), InputRequiredEvent(text="Go on?"), Item(n=4), StopEvent("end")]
    for handler in (live, Scripted(body, db).resume("r")):
        for after in range(6):
            assert [event async for event in handler.stream_events(after=after)] == whole[after:]


async def test_numbers_hold_across_a_failure_that_was_resumed(db):
    async def body(ctx):
        ctx.write_event_to_stream(Item(n=1))
        raise KeyError

    async def mended(ctx):
        ctx.write_event_to_stream(Item(n=3))

    with pytest.raises(KeyError):
        await Scripted(body, db).run(run_id="r")
    handler = Scripted(mended, db).resume("r")
    await handler
    assert [ev async for ev in handler.stream_events(after=0)] == [
        Item(n=1),
        Item(n=3),
        StopEvent(),
    ]
    assert [ev async for ev in handler.stream_events(after=2)] == [Item(n=3), StopEvent()]


async def test_a_snapshot_taken_inside_a_step_holds_its_effects(db):
    made = []

    async def note(n):
        made.append(n)
        return n

    async def body(ctx):
        for n in range(200):
            await ctx.store.set("sum", await ctx.store.get("sum", 0) + await ctx.call(note, n))
        await ask(ctx)
        return ctx.store["sum"]

    await park(Scripted(body, db))
    assert open_journal(db).read("r").snapshot
    assert await answer(Scripted(body, db).resume("r")) == sum(range(200))
    assert made == list(range(200))


async def test_a_context_from_to_dict_goes_on_durably(db):
    async def body(ctx):
        await ctx.store.append("log", await ask(ctx, "First?"))
        await ctx.store.append("log", await ask(ctx, "Second?"))
        return ctx.store["log"]

    handler = Scripted(body, None).run()
    await questions(handler)
    saved = handler.ctx.to_dict()
    await handler.cancel_run()
    workflow = Scripted(body, db)
    handler = workflow.run(ctx=Context.from_dict(workflow, saved), run_id="r")
    await handler.send_event(HumanResponseEvent(response="one"))
    assert (await questions(handler))[0].text == "Second?"
    await interrupt(handler)
    assert await answer(Scripted(body, db).resume("r"), "two") == ["one", "two"]
