"""Runs that a step starts: found again after a crash, asking through their parent, and stopped."""

import asyncio
import contextlib
import json
from functools import partial

import pytest

from treadle import (
    Context,
    FunctionAgent,
    HumanResponseEvent,
    InputRequiredEvent,
    JournalError,
    Memory,
    ReplayError,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowCancelledByUser,
    WorkflowTimeoutError,
    step,
)
from treadle.journal import open_journal
from treadle.retry import retry_policy, wait_none
from treadle.testing import ScriptedLLM, call, check_recovery
from treadle.workflow.runtime import stored

from .stopping import Scripted, ask, park, questions

pytestmark = [pytest.mark.timeout(60), pytest.mark.filterwarnings("error::RuntimeWarning")]


async def delegate(ctx):
    return await Scripted(ask).run()


def echo(question):
    return HumanResponseEvent(response=question.text.lower(), question_id=question.question_id)


async def finish(handler):
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            await handler.send_event(echo(event))
    return await handler


def statuses(db):
    return [run.status for run in reversed(open_journal(db).list())]


async def test_a_resumed_parent_finds_its_children_and_starts_none_twice(db):
    started = []

    async def child(ctx, n):
        started.append(n)
        return await ask(ctx) if n == 2 else n

    async def parent(ctx):
        return [await Scripted(child).run(n=n) for n in range(3)]

    await park(Scripted(parent, db))
    assert await finish(Scripted(parent, db).resume("r")) == [0, 1, "go on?"]
    assert started == [0, 1, 2, 2]
    assert len(open_journal(db).list(parent="r")) == 3
    assert statuses(db) == ["completed"] * 4


async def test_children_with_equal_input_are_runs_of_their_own(db):
    async def parent(ctx):
        return await asyncio.gather(Scripted(ask).run(), Scripted(ask).run())

    first, second = await park(Scripted(parent, db), 2)
    handler = Scripted(parent, db).resume("r")
    await handler.send_event(HumanResponseEvent(response=2, question_id=second.question_id))
    await handler.send_event(HumanResponseEvent(response=1, question_id=first.question_id))
    assert await handler == [1, 2]


async def test_grandchildren_and_their_questions_recover_at_every_barrier():
    async def family(ctx, name="P"):
        if len(name) == 3:
            return await ask(ctx, name)
        runs = [Scripted(family).run(name=name + letter) for letter in "AB"]
        return await asyncio.gather(*runs)

    seen = []
    await check_recovery(
        partial(Scripted, family), answer=echo, observe=lambda result, _: seen.append(result)
    )
    assert all(result == [["paa", "pab"], ["pba", "pbb"]] for result in seen)


async def test_an_answer_sent_before_the_replay_reaches_the_child_is_kept(db):
    await park(Scripted(delegate, db))
    handler = Scripted(delegate, db).resume("r")
    await handler.send_event(HumanResponseEvent(response="early"))
    assert await handler == "early"


async def test_a_child_that_ends_as_an_event_is_passed_to_it_stops_no_parent(db, monkeypatch):
    await park(Scripted(delegate, db))
    journal = open_journal(db)
    deliver = journal.deliver

    def too_late(run_id, *letter, **options):
        stored.cancel(journal, run_id, sync=False)
        return deliver(run_id, *letter, **options)

    monkeypatch.setattr(journal, "deliver", too_late)
    handler = Scripted(delegate, db).resume("r")
    await handler.send_event(HumanResponseEvent(response="late"))
    with pytest.raises(WorkflowCancelledByUser):  # the child's ending
        await handler


async def test_a_parent_whose_child_waits_is_waiting_and_uses_none_of_its_timeout(db):
    handler = Scripted(delegate, db, timeout=0.4).run()
    await questions(handler)
    await asyncio.sleep(0.5)
    assert statuses(db) == ["waiting", "waiting"]
    assert await finish(handler) == "go on?"


@pytest.mark.parametrize("when", ["live", "replayed", "before the replay"])
async def test_cancelling_the_parent_cancels_the_child(db, when):
    if when != "live":
        await park(Scripted(delegate, db))
    handler = Scripted(delegate, db).run(run_id="r")
    if when != "before the replay":
        await questions(handler)
    await handler.cancel_run()
    with pytest.raises(WorkflowCancelledByUser):
        await handler
    assert statuses(db) == ["cancelled", "cancelled"]


async def test_a_childs_failure_that_the_parent_handles_recovers_at_every_barrier():
    attempts = []

    async def fail(ctx):
        attempts.append(await ctx.call(abs, 1))
        await ctx.store.append("tries", 1)
        raise ValueError(f"after {len(ctx.store['tries'])} tries")

    async def parent(ctx):
        try:
            await Scripted(fail).run()
        except ValueError as error:
            return str(error), await ask(ctx)

    assert await check_recovery(partial(Scripted, parent), answer=echo) >= 8


async def test_a_retry_reopens_a_failed_child_and_keeps_a_finished_one(db):
    charges, tries = [], []

    async def child(ctx, name):
        await ctx.call(charges.append, name)
        tries.append(name)
        if tries == ["sound", "flaky"]:
            raise ConnectionError
        return name

    class Parent(Workflow):
        @step(retry_policy=retry_policy(wait=wait_none()))
        async def both(self, ev: StartEvent) -> StopEvent:
            return StopEvent([await Scripted(child).run(name=name) for name in ("sound", "flaky")])

    assert await Parent(journal=db).run() == ["sound", "flaky"]
    assert (charges, tries) == (["sound", "flaky"], ["sound", "flaky", "flaky"])


async def test_a_parent_that_timed_out_goes_on_with_its_child(db):
    charges, is_up = [], asyncio.Event()

    async def child(ctx):
        await ctx.call(charges.append, "visa")
        return await is_up.wait()

    async def parent(ctx):
        return await Scripted(child).run()

    with pytest.raises(WorkflowTimeoutError):
        await Scripted(parent, db, timeout=0.5).run(run_id="r")
    is_up.set()
    assert await Scripted(parent, db).resume("r") is True
    assert charges == ["visa"]


async def test_a_child_that_the_parent_cancelled_recovers_at_every_barrier():
    async def parent(ctx):
        child = Scripted(lambda ctx: asyncio.sleep(100)).run()
        await child.cancel_run()
        with pytest.raises(WorkflowCancelledByUser):
            await child
        return await ask(ctx)

    assert await check_recovery(partial(Scripted, parent), answer=echo) >= 6


async def test_a_finished_childs_store_and_stream_can_be_read_in_a_replay():
    async def child(ctx):
        ctx.store["found"] = 3
        ctx.write_event_to_stream(StartEvent(note="looking"))

    async def parent(ctx):
        handler = Scripted(child).run()
        async for event in handler.stream_events():
            if "note" in event:
                await ctx.store.append("notes", event.note)
        await handler
        await ask(ctx)
        return handler.ctx.store["found"]

    assert await check_recovery(partial(Scripted, parent), answer=echo) >= 7


async def test_a_context_shared_by_two_children_recovers_at_every_barrier():
    async def visit(ctx):
        return await ctx.store.update("visits", lambda n: n + 1, default=0)

    async def parent(ctx):
        child = Scripted(visit)
        shared = Context(child)
        return [await child.run(ctx=shared), await child.run(ctx=shared)]

    assert await check_recovery(partial(Scripted, parent)) >= 8


async def test_an_agent_that_a_tool_runs_recovers_at_every_barrier():
    async def confirm(ctx: Context) -> str:
        """Ask the user."""
        return await ask(ctx)

    def make():
        inner = FunctionAgent(tools=[confirm], llm=ScriptedLLM([call("confirm"), "Confirmed."]))

        async def consult(topic: str) -> str:
            """Ask the other agent."""
            return str(await inner.run(topic))

        return FunctionAgent(tools=[consult], llm=ScriptedLLM([call("consult", topic="t"), "Yes."]))

    assert await check_recovery(make, {"user_msg": "May I?"}, answer=echo) >= 25


async def test_a_memory_that_a_step_gives_its_agent_is_filled_again_in_a_replay():
    async def chat(ctx):
        agent, memory = FunctionAgent(llm=ScriptedLLM(["One.", "Two."])), Memory()
        for question in ("First?", "Second?"):
            await agent.run(question, memory=memory)
        return [message.content for message in memory.messages]

    assert await check_recovery(partial(Scripted, chat)) >= 14


def restore(workflow, saved):
    return workflow.run(ctx=Context.from_dict(workflow, json.loads(json.dumps(saved))))


@pytest.mark.parametrize("is_cancelled_first", [False, True])
@pytest.mark.parametrize("journals", ["--", "aa", "-a", "a-", "ab"])
async def test_to_dict_holds_waiting_descendants(tmp_path, journals, is_cancelled_first):
    paid = []

    async def pay(ctx):
        await ctx.call(paid.append, "once")
        return await ask(ctx)

    async def middle(ctx):
        return await Scripted(pay).run()

    async def top(ctx):
        return await Scripted(middle).run()

    first, second = (Scripted(top, None if n == "-" else tmp_path / n) for n in journals)
    handler = first.run()
    [question] = await questions(handler)
    if is_cancelled_first:
        await handler.cancel_run()
    saved = handler.ctx.to_dict()
    await handler.cancel_run()

    again = restore(second, saved)
    await asyncio.sleep(0.05)
    await again.cancel_run()
    for data, word in ((saved, "yes"), (saved, "no"), (again.ctx.to_dict(), "later")):
        handler = restore(second, data)
        await handler.send_event(
            HumanResponseEvent(response=word, question_id=question.question_id)
        )
        assert await handler == word
    assert paid == ["once"]


async def test_to_dict_after_cancelling_holds_a_child_that_returned_its_question():
    class Asking(Workflow):
        @step
        async def ask(self, ev: StartEvent) -> InputRequiredEvent:
            return InputRequiredEvent()

        @step
        async def hear(self, ev: HumanResponseEvent) -> StopEvent:
            return StopEvent(ev.response)

    async def top(ctx):
        return await Asking().run()

    handler = Scripted(top).run()
    await questions(handler)
    await handler.cancel_run()
    handler = restore(Scripted(top), handler.ctx.to_dict())
    await handler.send_event(HumanResponseEvent(response="restored"))
    assert await handler == "restored"


async def test_to_dict_at_any_moment_repeats_no_call_of_a_child(db):
    calls = []

    async def note():
        calls.append("call")

    async def child(ctx):
        await ctx.call(note)
        return "child"

    async def top(ctx):
        return await Scripted(child).run() + await Scripted(lambda _: asyncio.sleep(0, "!")).run()

    for journal in (None, db):
        handler, moments = Scripted(top, journal).run(), []
        while handler.ctx.is_running:
            if calls and (saved := handler.ctx.to_dict()) not in moments:
                moments.append(saved)
            await asyncio.sleep(0)
        assert len(moments) > 1
        for saved in moments:
            assert await restore(Scripted(top, db), saved) == "child!"
        assert calls == ["call"]
        calls.clear()


async def test_a_saved_run_names_the_journal_that_it_needs_for_a_finished_child(db):
    async def top(ctx):
        await Scripted(lambda _: asyncio.sleep(0)).run()
        return await ask(ctx)

    handler = Scripted(top, db).run()
    await questions(handler)
    await handler.cancel_run()
    with pytest.raises(JournalError, match="Give the workflow that journal"):
        await restore(Scripted(top), handler.ctx.to_dict())


async def test_a_step_whose_run_was_suspended_starts_no_child_outside_the_journal(db):
    started = []

    async def child(ctx):
        started.append("child")

    async def parent(ctx):
        with contextlib.suppress(ReplayError):
            await ctx.call(str, arguments.pop())
        await (ask(ctx) if arguments else Scripted(child).run())

    arguments = ["other", "first"]
    await park(Scripted(parent, db))
    with pytest.raises(ReplayError):
        await Scripted(parent, db).resume("r")
    assert started == []
