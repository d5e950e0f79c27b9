"""Served runs: accepted, driven, parked and woken, with the local dispatcher."""

import asyncio
import gc
import logging
import subprocess
import sys
import time
from collections import Counter
from contextlib import asynccontextmanager
from pathlib import Path
from uuid import UUID

import pytest
from pydantic import ValidationError

from treadle import (
    Context,
    Event,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputRequiredEvent,
    JournalError,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.cli.report import run_table
from treadle.journal import open_journal
from treadle.journal.protocol import RunEndedError
from treadle.retry import retry_policy, wait_fixed
from treadle.runs.answers import ConflictError
from treadle.runs.follow import follow
from treadle.runs.serving import hosting
from treadle.runs.serving.dispatcher import LocalDispatcher
from treadle.runs.timeline import Timeline
from treadle.testing import ScriptedLLM, call
from treadle.workflow.effects.mail import child_message, event_message
from treadle.workflow.runtime.run import Run

from .racing import Echo, race, sent, unanswered, until

NUDGE = child_message("")  # it says nothing, and so only makes a served run due


class Paid(Event):
    order: UUID
    amount: int


class Token(Event):
    __live_only__ = True


class Next(Event):
    pass


@pytest.fixture
def journal(tmp_path):
    journal = open_journal(tmp_path / "runs.db")
    with journal.hold():
        yield journal


@pytest.fixture
def brief_waits(monkeypatch):
    monkeypatch.setattr(hosting, "SHORT_WAIT", 0.0)


def doing(body, policy=None, **settings):
    """A workflow of one step, whose result is `await body(ctx)`."""

    class Flow(Workflow):
        @step(retry_policy=policy)
        async def work(self, ctx: Context, ev: StartEvent) -> StopEvent:
            return StopEvent(await body(ctx))

    return Flow(**settings)


async def ask(ctx, timeout=None):
    question = InputRequiredEvent(prefix="Well?")
    return (await ctx.wait_for_event(HumanResponseEvent, question, timeout=timeout)).response


async def driven(journal, flow, **fields):
    """Accept the run "r", if it is new, and drive it once."""
    await hosting.accept(journal, flow, "flow", flow.start_event_class(**fields), "r")
    return await asyncio.wait_for(hosting.drive(journal, flow, "r"), 60)


async def answer(journal, response="yes", run_id="r", caller=None, **data):
    return await sent(journal, run_id, HumanResponseEvent, {"response": response, **data}, caller)


async def ending(journal, run_id="r"):
    await until(lambda: journal.info(run_id).status not in ("running", "waiting"))
    summary = Runs(journal).get(run_id).to_json()
    return summary["error"] or summary["result"]


@asynccontextmanager
async def serving(journal, flow, name="flow", grace=0, **options):
    dispatcher = LocalDispatcher(journal, {name: flow}, **options)
    await dispatcher.start()
    try:
        yield dispatcher
    finally:
        await dispatcher.stop(grace)


async def test_a_run_is_accepted_once_and_not_driven_until_asked(journal):
    flow, start = Echo(), StartEvent(rounds=0, depth=0)
    for _ in range(2):
        assert await hosting.accept(journal, flow, "flow", start, "r") == "r"
    with pytest.raises(ConflictError, match="other input"):
        await hosting.accept(journal, flow, "flow", StartEvent(rounds=1), "r")
    with pytest.raises(ConflictError, match="another workflow"):
        await hosting.accept(journal, flow, "other", start, "r")
    assert [run.run_id for run in journal.due(["flow"], time.time(), 9)] == ["r"]
    assert await hosting.drive(journal, flow, "r") == hosting.Outcome("ended")
    assert (await ending(journal), journal.backlog(["flow"], time.time())) == ([], 0)


@pytest.mark.parametrize("depth", [0, 2])
async def test_a_family_that_waits_leaves_memory_and_wakes_on_its_answer(journal, depth):
    flow = Echo()
    assert await driven(journal, flow, rounds=1, depth=depth) == hosting.Outcome("parked")
    assert {(run.status, run.owner, run.due) for run in journal.list()} == {("waiting", None, None)}
    ids = {run.run_id for run in journal.list()}
    await asyncio.sleep(0.05)
    gc.collect()
    assert not [
        each
        for each in gc.get_objects()
        if type(each) is Run and each.ledger.journal is journal and each.run_id in ids
    ]
    assert await answer(journal, caller="ann@example.com") == "r"
    assert (await hosting.drive(journal, flow, "r")).kind == "ended"
    assert await ending(journal) == ["yes"]
    texts = [entry.text for entry in Timeline(journal, "r").entries]
    assert "ann@example.com sent HumanResponseEvent" in texts


@pytest.mark.parametrize("is_nested", [False, True])
async def test_an_agent_parks_on_its_approvals_and_calls_nothing_twice(journal, is_nested):
    deleted = []

    def delete(path: str) -> str:
        """Delete a file."""
        deleted.append(path)
        return "Deleted."

    llm = ScriptedLLM([[call("delete", path="a"), call("delete", path="b")], "Done."])
    tool = FunctionTool.from_defaults(delete, requires_approval=True)
    agent = inner = FunctionAgent(llm=llm, tools=[tool])

    async def delegate(task: str) -> str:
        """Hand a task on."""
        return str(await inner.run(task))

    if is_nested:
        agent = FunctionAgent(llm=ScriptedLLM([call("delegate", task="x"), "Ok"]), tools=[delegate])
    for _ in "ab":
        assert (await driven(journal, agent, user_msg="Tidy up.")).kind == "parked"
        await answer(journal, question_id=unanswered(journal, "r")[0].id)
    assert (await hosting.drive(journal, agent, "r")).kind == "ended"
    assert (sorted(deleted), len(llm.requests)) == (["a", "b"], 2)
    assert journal.info("r").status == "completed"


async def _gathered(ctx):
    return await asyncio.gather(ask(ctx), Echo().run(rounds=1, depth=0))


async def _grouped(ctx):
    async with asyncio.TaskGroup() as group:
        group.create_task(ask(ctx))


async def _streaming(ctx):
    async for event in Echo().run(rounds=1, depth=0).stream_events():
        ctx.write_event_to_stream(event)


async def _first_of(ctx):
    await asyncio.wait([asyncio.create_task(ask(ctx))])


@pytest.mark.parametrize("body", [_gathered, _grouped, _streaming, _first_of])
async def test_a_step_parks_however_it_awaits_its_waits(journal, body):
    assert (await driven(journal, doing(body))).kind == "parked"


@pytest.mark.parametrize("beside", ["call", "task", "timer"])
async def test_work_beside_a_wait_is_not_cut_off(journal, beside):
    done = []

    async def slow():
        await asyncio.to_thread(time.sleep, 0.2)
        done.append(True)

    async def body(ctx):
        if beside == "timer":
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.2):
                    await ask(ctx)
            return done.append(True)
        task = asyncio.create_task(ctx.call(slow) if beside == "call" else slow())
        return await ask(ctx), await task

    outcome = await driven(journal, doing(body))
    assert (done, outcome.kind) == ([True], "ended" if beside == "timer" else "parked")


async def test_a_task_that_a_finished_step_left_can_still_send(journal):
    tasks = []

    class Later(Workflow):
        @step
        async def begin(self, ctx: Context, ev: StartEvent) -> Next:
            async def send():
                await asyncio.sleep(0.3)
                ctx.send_event(HumanResponseEvent(response="ready"))

            tasks.append(asyncio.create_task(send()))
            return Next()

        @step
        async def wait(self, ctx: Context, ev: Next) -> StopEvent:
            return StopEvent(await ask(ctx))

    assert (await driven(journal, Later())).kind == "ended"
    assert await ending(journal) == "ready"


async def test_a_clients_keepalive_does_not_keep_a_run_from_parking(journal):
    tasks = []

    class Connected(Workflow):
        @step
        async def connect(self, ctx: Context, ev: StartEvent) -> Next:
            tasks.append(asyncio.create_task(asyncio.sleep(600)))
            return Next()

        @step
        async def wait(self, ctx: Context, ev: Next) -> StopEvent:
            return StopEvent(await ask(ctx))

    assert (await driven(journal, Connected())).kind == "parked"
    tasks[0].cancel()


async def test_a_short_wait_stays_in_memory(journal):
    assert (await driven(journal, doing(lambda ctx: ask(ctx, 0.2)))).kind == "ended"
    assert "came in time" in await ending(journal)


async def test_far_deadlines_and_retries_are_kept_by_the_journal(journal):
    async def fail(ctx):
        raise ValueError

    flows = (
        doing(lambda ctx: ask(ctx, 500)),
        doing(fail, retry_policy(wait=wait_fixed(500)), timeout=45),
    )
    for flow, seconds in zip(flows, (500, 45), strict=True):  # the run's timeout comes first
        began = time.time()
        outcome = await driven(journal, flow)
        assert began + seconds - 1 < outcome.until == journal.info("r").due < time.time() + seconds
        journal.erase(["r"])


async def test_a_parked_run_wakes_at_its_deadline_and_for_its_retry(journal, brief_waits):
    tries = []

    async def body(ctx):
        tries.append(time.time())
        if len(tries) == 1:
            raise ValueError
        with pytest.raises(TimeoutError):
            await ask(ctx, 0.4)
        return "late"

    flow = doing(body, retry_policy(wait=wait_fixed(0.4)))
    await hosting.accept(journal, flow, "flow", StartEvent(), "r")
    async with serving(journal, flow):
        assert await ending(journal) == "late"
    assert tries[1] - tries[0] >= 0.39


async def test_the_timeout_runs_on_while_a_run_is_parked_unless_for_a_person(journal, brief_waits):
    flow = doing(lambda ctx: ctx.wait_for_event(Paid, timeout=None), timeout=1)
    await driven(journal, flow)
    async with serving(journal, flow):
        assert "Timed out after 1 s" in await ending(journal)
    journal.erase(["r"])
    flow = doing(ask, timeout=1)
    assert await driven(journal, flow) == hosting.Outcome("parked")
    await asyncio.sleep(1.1)
    await answer(journal)
    await driven(journal, flow)
    assert await ending(journal) == "yes"


async def test_time_parked_counts_until_the_run_was_woken_and_downtime_does_not(journal):
    flow = doing(lambda ctx: ctx.wait_for_event(Paid, timeout=None), timeout=100)
    first = (await driven(journal, flow)).until
    await asyncio.sleep(0.3)
    journal.deliver("r", NUDGE)
    woken = journal.info("r").due
    await asyncio.sleep(0.5)
    resumed = time.time()
    second = (await hosting.drive(journal, flow, "r")).until
    assert resumed - woken - 0.02 < second - first < time.time() - woken + 0.02  # not the 0.3 s


async def test_a_parked_family_is_not_listed_as_stranded(journal):
    await driven(journal, Echo(), rounds=1, depth=1)
    _, child, parent = run_table(journal.list()).splitlines()
    assert "waiting (served as flow)" in parent and "waiting  " in child


async def test_an_answer_from_another_process_wakes_a_parked_child(journal):
    await driven(journal, Echo(), rounds=1, depth=1)
    async with serving(journal, Echo()):
        treadle = Path(sys.executable).with_name("treadle")
        command = [treadle, "runs", "respond", "r", "hello", "--journal", str(journal)]
        await asyncio.to_thread(subprocess.run, command, check=True)
        assert await ending(journal) == ["hello"]


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
async def test_answers_sent_as_their_runs_park_are_never_lost(journal, request, kind):
    if kind == "postgres":
        journal = open_journal(request.getfixturevalue("postgres_url"))
    async with serving(journal, Echo(), "echo") as dispatcher:
        await race(journal, dispatcher.wake, seed=7, runs=6)


@pytest.mark.parametrize("depth", [0, 1])
@pytest.mark.parametrize("moment", ["info", "inbox", "park", "release"])
@pytest.mark.parametrize("is_before", [True, False])
async def test_an_answer_at_each_point_of_parking_is_read_or_leaves_the_run_due(
    journal, monkeypatch, depth, moment, is_before
):
    flow, method, sent = Echo(), getattr(journal, moment), []
    await hosting.accept(journal, flow, "flow", StartEvent(rounds=1, depth=depth), "r")
    journal.deliver("r", NUDGE)

    def post():
        if not sent and journal.list()[-1].status == "waiting":
            sent.append(True)
            event = HumanResponseEvent(response="now")
            journal.deliver(journal.list()[0].run_id, event_message(event))

    def raced(*args):
        is_before and post()
        result = method(*args)
        post()
        return result

    monkeypatch.setattr(journal, moment, raced)
    while journal.due(["flow"], time.time(), 1):
        await hosting.drive(journal, flow, "r")
    assert Runs(journal).get("r").to_json()["result"] == ["now"]


async def test_only_events_that_the_run_takes_are_sent(journal):
    order = UUID(int=7)

    async def body(ctx):
        return (await ctx.wait_for_event(Paid, requirements={"order": order})).amount

    flow = doing(body)
    await driven(journal, flow)
    [wait] = unanswered(journal, "r")

    def send(**data):
        return sent(journal, "r", Paid, data)

    with pytest.raises(ValidationError, match="amount"):
        await send(order=str(order), amount="much")
    with pytest.raises(ConflictError, match="no open question"):
        await send(question_id="q-00000000-1", amount=1)
    await send(question_id=wait.id, amount=5)
    with pytest.raises(ConflictError):
        await send(question_id=wait.id, amount=6)
    await driven(journal, flow)
    assert await ending(journal) == 5
    with pytest.raises(RunEndedError):
        await send(order=str(order), amount=1)


async def test_cancelling_ends_a_parked_family_and_a_child_wakes_its_parent(journal):
    flow = Echo()
    await driven(journal, flow, rounds=1, depth=1)
    assert await hosting.cancel(journal, "r") is None
    assert {(run.status, run.due) for run in journal.list()} == {("cancelled", None)}
    journal.erase([run.run_id for run in journal.list()])
    await driven(journal, flow, rounds=1, depth=1)
    assert await hosting.cancel(journal, journal.list()[0].run_id) == "r"
    async with serving(journal, flow):
        assert "cancelled" in await ending(journal)


async def test_a_failed_run_stays_failed_until_it_is_reopened(journal):
    outcomes = [ValueError("No."), "fine"]

    async def body(ctx):
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    flow = doing(body)
    for _ in range(2):
        assert (await driven(journal, flow)).kind == "ended"
    assert await ending(journal) == "ValueError: No."
    await hosting.reopen(journal, "r")
    async with serving(journal, flow):
        assert await ending(journal) == "fine"
    with pytest.raises(ConflictError):
        await hosting.reopen(journal, "r")


async def test_a_bounded_number_of_runs_work_at_once_and_waiting_takes_no_place(journal):
    working = Counter()

    async def body(ctx):
        working["now"] += 1
        working["most"] = max(working["most"], working["now"])
        await asyncio.sleep(0.05)
        working["now"] -= 1
        async with asyncio.timeout(500):  # which keeps it in memory
            return await ask(ctx)

    flow = doing(body)
    runs = [await hosting.accept(journal, flow, "flow", StartEvent()) for _ in range(7)]
    async with serving(journal, flow, limit=3):
        await until(lambda: len(journal.list(status="waiting")) == 7)
        assert working["most"] == 3
        for run in runs:
            await answer(journal, run_id=run)
        assert [await ending(journal, run) for run in runs] == ["yes"] * 7


async def test_runs_that_wait_for_their_workflows_turn_hold_no_other_workflow_up(journal):
    go = asyncio.Event()
    flows = {"slow": doing(lambda ctx: go.wait(), num_concurrent_runs=1), "echo": Echo()}
    runs = [await hosting.accept(journal, flows["slow"], "slow", StartEvent()) for _ in range(4)]
    await hosting.accept(journal, Echo(), "echo", StartEvent(rounds=0, depth=0), "r")
    dispatcher = LocalDispatcher(journal, flows, limit=3)
    await dispatcher.start()
    assert await ending(journal) == []
    go.set()
    assert [await ending(journal, run) for run in runs] == [True] * 4
    await dispatcher.stop(0)


async def test_a_step_that_exits_fails_only_its_own_run(journal):
    async def body(ctx):
        sys.exit(3)

    await driven(journal, doing(body))
    assert "raised SystemExit(3)" in await ending(journal)


async def test_a_timer_that_is_due_but_has_not_fired_keeps_a_run_in_memory(journal):
    async def body(ctx):
        loop, started = asyncio.get_running_loop(), time.monotonic()

        def tick():  # always due, so never among the loop's future timers
            if time.monotonic() < started + 0.2:
                loop.call_soon(tick)
            else:
                ctx.send_event(HumanResponseEvent(response="timed"))

        tick()
        return await ask(ctx)

    assert (await driven(journal, doing(body))).kind == "ended"


async def test_a_tools_time_limit_holds_while_it_waits_for_an_event(journal):
    async def collect(ctx: Context) -> str:
        """Wait for the payment."""
        return str(await ctx.wait_for_event(Paid, timeout=None))

    llm = ScriptedLLM([call("collect"), "It never came."])
    agent = FunctionAgent(llm=llm, tools=[FunctionTool.from_defaults(collect, timeout=0.3)])
    assert (await driven(journal, agent, user_msg="Collect it.")).kind == "ended"
    assert len(llm.requests) == 2


@pytest.mark.parametrize("grace", [60, 0])
async def test_stopping_lets_running_steps_finish_in_time_and_starts_no_more(journal, grace):
    seen, go = [], asyncio.Event()

    class Two(Workflow):
        @step
        async def first(self, ev: StartEvent) -> Next:
            seen.append("began")
            await go.wait()
            await asyncio.sleep(0.1)
            seen.append("first")
            return Next()

        @step
        async def second(self, ev: Next) -> StopEvent:
            seen.append("second")
            return StopEvent("done")

    flow = doing(lambda ctx: Two().run())
    await hosting.accept(journal, flow, "flow", StartEvent(), "r")
    async with serving(journal, flow, grace=grace):
        await until(lambda: seen)
        grace and go.set()
    assert seen == (["began", "first"] if grace else ["began"])
    assert not any(run.owner or run.problem for run in journal.list())
    go.set()
    async with serving(journal, flow):
        assert await ending(journal) == "done"
    assert seen == ["began", *([] if grace else ["began"]), "first", "second"]


async def test_a_run_that_no_longer_fits_its_code_says_why_and_goes_on_after_a_fix(journal):
    tries = []

    def version(amount):
        async def body(ctx):
            tries.append(amount)
            return await ctx.call(abs, amount), await ask(ctx)

        return doing(body)

    await driven(journal, version(1))
    await answer(journal)
    async with serving(journal, version(2)):
        await until(lambda: journal.info("r").problem)
        await asyncio.sleep(0.5)
    assert "took another path" in Runs(journal).get("r").to_json()["problem"]
    async with serving(journal, version(1)):
        await until(lambda: journal.info("r").status == "completed", 30)
    assert (await ending(journal), tries) == ([1, "yes"], [1, 2, 1])
    assert journal.info("r").problem is None


async def test_a_journal_that_fails_is_tried_again_without_spinning(journal, monkeypatch, caplog):
    tries = []

    def full(*_, **__):
        tries.append(time.time())
        raise JournalError("The disk is full.")

    flow = Echo()
    await hosting.accept(journal, flow, "flow", StartEvent(rounds=0, depth=0), "r")
    monkeypatch.setattr(hosting, "JOURNAL_RETRY", 0.3)
    async with serving(journal, flow) as dispatcher:
        with monkeypatch.context() as broken, caplog.at_level(logging.WARNING):
            broken.setattr(journal, "append", full)
            broken.setattr(journal, "postpone", full)
            await until(lambda: len(tries) >= 4)
            assert tries[2] - tries[1] >= 0.29 and "The disk is full." in caplog.text
            broken.setattr(journal, "due", full)
            assert await until(lambda: dispatcher.problem) == "The disk is full."
        assert await ending(journal) == []
        await until(lambda: dispatcher.problem is None)


async def test_taking_over_fences_the_old_owner_out(journal):
    began, go = [], asyncio.Event()

    async def body(ctx):
        began.append(mine := len(began))
        await (go.wait() if mine == 0 else asyncio.sleep(0))
        return mine

    flow = doing(body)
    old = asyncio.create_task(driven(journal, flow))
    await until(lambda: began)
    assert (await hosting.drive(journal, flow, "r")).kind == "postponed"
    assert (await hosting.drive(journal, flow, "r", take_over=True)).kind == "ended"
    go.set()
    assert "taken over" in (await old).problem
    assert (await ending(journal), journal.info("r").problem) == (1, None)


async def test_tokens_that_have_been_passed_on_are_not_kept(journal):
    async def body(ctx):
        for _ in range(100):
            ctx.write_event_to_stream(Token(text="to"))
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        return sum(type(each) is Token and each.text == "to" for each in gc.get_objects())

    gc.collect()
    await driven(journal, doing(body))
    assert await ending(journal) <= 1


async def test_a_stream_is_followed_in_order_across_parks_and_from_any_number(journal, monkeypatch):
    monkeypatch.setattr("treadle.runs.serving.dispatcher.KEPT_WAITING", 0)
    seen = []

    async def body(ctx):
        ctx.write_event_to_stream(Next(n=1))
        await until(lambda: seen)  # it is shown before the step's next barrier
        if len(seen) == 1:
            ctx.write_event_to_stream(Token(text="to"))
        ctx.write_event_to_stream(Next(n=2))
        return await Echo().run(rounds=1, depth=0)

    flow = doing(body)
    await hosting.accept(journal, flow, "flow", StartEvent(), "r")
    async with serving(journal, flow), asyncio.timeout(60):
        async for event in follow(journal, "r"):
            seen.append(event)
            if event.type == "InputRequiredEvent":
                await until(lambda: journal.info("r").due is None)
                late = follow(journal, "r", after=2)
                assert await anext(late) == event
                await late.aclose()
                await answer(journal, question_id=event.data["question_id"])
    assert [(event.number, event.type, event.is_stored) for event in seen] == [
        (1, "Next", True),
        (1, "Token", False),
        (2, "Next", True),
        (2, "InputRequiredEvent", False),
        (3, "StopEvent", True),
    ]
    assert seen[-1].data == {"result": ["yes"]}
    assert [event async for event in follow(journal, "r", 1)] == [seen[2], seen[4]]
    assert [event async for event in follow(journal, "r", 3)] == []


@pytest.mark.parametrize(("kept", "starts"), [(1000, 1), (0, 2)])
async def test_a_waiting_run_stays_in_memory_while_there_is_room(
    journal, monkeypatch, kept, starts
):
    monkeypatch.setattr("treadle.runs.serving.dispatcher.KEPT_WAITING", kept)
    begun = []

    async def body(ctx):
        begun.append(1)
        return await ask(ctx)

    flow = doing(body)
    await hosting.accept(journal, flow, "flow", StartEvent(), "r")
    async with serving(journal, flow):
        await until(lambda: journal.info("r").status == "waiting")
        await (asyncio.sleep(0.5) if kept else until(lambda: journal.info("r").due is None))
        await answer(journal)
        assert await ending(journal) == "yes"
    assert len(begun) == starts


async def test_a_step_that_races_a_wait_against_a_thread_is_not_parked(journal):
    async def body(ctx):
        slow = asyncio.get_running_loop().run_in_executor(None, time.sleep, 0.3)
        racing = [asyncio.create_task(ask(ctx)), slow]
        return slow in (await asyncio.wait(racing, return_when=asyncio.FIRST_COMPLETED))[0]

    assert await driven(journal, doing(body)) == hosting.Outcome("ended")
