"""Sleeps, runs that start later, and schedules."""

import asyncio
import os
import time
from contextlib import ExitStack, asynccontextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

import httpx
import pytest

from treadle import (
    Context,
    HumanResponseEvent,
    InputError,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowClient,
    WorkflowServer,
    step,
)
from treadle.retry import retry_policy, wait_fixed
from treadle.runs.serving import upkeep

from ..cluster.commands import Command
from ..server.serving import serving
from ..services import until
from .test_deploys import ask, flow_of, leave_waiting

CLOCKED = Path(__file__).with_name("clocked.py")


@pytest.fixture
def clock(monkeypatch, tmp_path):
    """Sets the clock of this process, and of those that run `clocked.py`."""
    real = time.time

    def move_to(moment):
        ahead = datetime.fromisoformat(moment).timestamp() - real()
        (tmp_path / "next").write_text(str(ahead))
        (tmp_path / "next").replace(tmp_path / "clock")
        monkeypatch.setattr(time, "time", lambda: real() + ahead)

    monkeypatch.setattr(upkeep, "_TICK_SECONDS", 0.02)
    return move_to


@pytest.mark.parametrize("place", ["sqlite", "postgres", "cluster"])
def test_a_sleep_and_a_schedule_fire_once_across_kills_and_summer_time(
    place, tmp_path, clock, request
):
    journal = tmp_path / "runs.db" if place == "sqlite" else request.getfixturevalue("postgres_url")
    words = ["serve", "--port", 0]
    if place == "cluster":
        words = ["worker", "--temporal", request.getfixturevalue("temporal").address]
    words += [f"{CLOCKED}:Reminder", f"{CLOCKED}:Nightly", "--journal", journal]
    runs, env, stack = Runs(journal), os.environ | {"NOTES": str(tmp_path)}, ExitStack()
    request.addfinalizer(stack.close)

    def server(name):
        return stack.enter_context(Command(tmp_path / f"{name}.log", *words, env=env))

    def completed():
        return len(runs.list(status="completed"))

    clock("2027-03-26T12:00+01:00")
    runs.schedule("nightly", "Nightly", "30 2 * * *", timezone="Europe/Paris")
    servers = [server("a"), server("b")]
    start = ["runs", "start", f"{CLOCKED}:Reminder", "--run-id", "r", "--journal", journal]
    assert Command(tmp_path / "start.log", *start, env=env).process.wait() == 0
    until(lambda: runs.get("r").status == "waiting")
    # On the 28th there is no 02:30 in Paris.
    for night, moment in enumerate(
        ["27T02:30:01+01:00", "28T03:00:01+02:00", "29T02:30:01+02:00"], 1
    ):
        servers.pop(0).kill()
        clock(f"2027-03-{moment}")
        servers.append(server(night))
        until(lambda night=night: completed() == night)
    clock("2027-03-29T12:59+02:00")
    time.sleep(3)
    assert runs.get("r").status != "completed"
    clock("2027-03-29T13:02+02:00")
    until(lambda: completed() == 4)
    assert runs.get("r").result == 3
    nights = ["20270327T013000Z", "20270328T010000Z", "20270329T003000Z"]
    assert (tmp_path / "notes").read_text().split() == [
        *(f"nightly-{n}" for n in nights),
        "reminded",
    ]


async def test_a_sleep_holds_no_worker_and_counts_against_no_timeout():
    class Naps(Workflow):
        @step
        async def fan(self, ev: StartEvent) -> list[HumanResponseEvent]:
            return [HumanResponseEvent() for _ in range(20)]

        @step(num_workers=1)
        async def nap(self, ctx: Context, ev: HumanResponseEvent) -> StopEvent:
            await ctx.store.update("asleep", lambda n: n + 1, default=0)
            await ctx.sleep(1.5)
            return StopEvent(result=await ctx.store.get("asleep"))

    assert await Naps(timeout=1).run() == 20


async def test_the_time_and_a_finished_sleep_are_the_same_after_a_resume_and_a_retry(db):
    seen = []

    async def body(ctx):
        seen.append(ctx.now())
        await ctx.sleep(1000 if len(seen) == 2 else 0.01)
        await ask(ctx)
        if len(seen) == 2:
            raise ConnectionError
        return ctx.now()

    flow = flow_of(body, db, retry_policy=retry_policy(wait=wait_fixed(0)))
    await leave_waiting(flow.run(run_id="r"))
    [question] = Runs(db).get("r").questions
    Runs(db).answer("r", "yes", question_id=question.id)
    assert await flow.resume("r") > seen[0] and seen == [seen[0]] * 3 and seen[0].tzinfo is UTC


@pytest.mark.parametrize("wrong", ["3d", float("nan"), float("inf"), datetime.now()], ids=type)
async def test_a_sleep_takes_a_span(wrong):
    with pytest.raises(InputError, match="seconds or a timedelta"):
        await flow_of(lambda ctx: ctx.sleep(wrong), None).run()


@asynccontextmanager
async def served(journal, body, **options):
    server = WorkflowServer(journal, **options)
    server.add_workflow("Flow", flow_of(body, None))
    async with serving(server) as url:
        yield url


async def soon(condition):
    return await asyncio.to_thread(until, condition, 30)


async def test_queued_runs_go_by_priority_and_a_later_one_waits_for_its_time(journal, clock):
    order, runs = [], Runs(journal)

    async def body(ctx):
        order.append(ctx.run_id)

    clock("2027-01-01T08:00Z")
    for run_id, priority in [("low", -3), ("plain", 0), ("urgent", 10), ("plain too", 0)]:
        runs.start(flow_of(body, None), run_id=run_id, priority=priority)
    async with served(journal, body, concurrency=1) as url:
        nine = datetime(2027, 1, 1, 9, tzinfo=UTC)
        later = WorkflowClient(url).start("Flow", run_id="later", start_at=nine, tags=["x"])
        await later.accepted()
        await soon(lambda: len(order) == 4)
        await asyncio.sleep(0.5)
        assert order == ["urgent", "plain", "plain too", "low"]
        assert (runs.get("later").status, runs.get("later").tags) == ("waiting", ("x",))
        clock("2027-01-01T09:00:01Z")
        await later
        for wrong in ({"priority": 11}, {"start_at": "2027-01-01T09:00"}, {"tags": ["a\nb"]}):
            reply = await httpx.AsyncClient().post(f"{url}/workflows/Flow/runs", json=wrong)
            assert reply.status_code == 422


async def test_an_event_does_not_start_a_run_before_its_time(journal, clock):
    class Early(Workflow):
        @step
        async def work(self, ctx: Context, ev: StartEvent) -> StopEvent:
            return StopEvent(result=(await ctx.wait_for_event(HumanResponseEvent)).response)

    clock("2027-01-01T08:00Z")
    server, runs = WorkflowServer(journal), Runs(journal)
    server.add_workflow("Early", Early())
    runs.start(Early(), run_id="r", start_at=timedelta(hours=1))
    async with serving(server) as url:
        handler = WorkflowClient(url).handler("r")
        await handler.send_event(HumanResponseEvent(response="kept"))
        await asyncio.sleep(0.6)
        assert runs.get("r").status == "waiting"
        clock("2027-01-01T09:01Z")
        assert await handler == "kept"


def started(runs):
    return [run.run_id[-7:-3] for run in reversed(runs.list(tags="schedule:job"))]


@pytest.mark.parametrize(
    ("missed", "expected"), [("once", ["0300"]), ("skip", []), ("all", ["0100", "0200", "0300"])]
)
async def test_missed_occurrences_follow_their_rule(db, clock, missed, expected):
    clock("2027-01-01T00:30Z")
    runs = Runs(db)
    runs.schedule("job", "Flow", "@hourly", missed=missed)
    clock("2027-01-01T03:30Z")
    runs.schedule("job", "Flow", "0 * * * *", missed=missed)  # as a program does at each start
    async with served(db, lambda ctx: asyncio.sleep(0.1)):
        await soon(lambda: runs.schedules()[0].next.hour == 4)
    assert started(runs) == expected


@pytest.mark.parametrize(
    ("overlap", "during", "after"),
    [("skip", [], []), ("wait", [], ["0200"]), ("allow", ["0200"], ["0200"])],
)
async def test_overlapping_occurrences_follow_their_rule(db, clock, overlap, during, after):
    clock("2027-01-01T00:30Z")
    runs = Runs(db)
    runs.schedule("job", "Flow", "0 * * * *", overlap=overlap)
    clock("2027-01-01T01:00:01Z")
    async with served(db, ask):
        [first] = await soon(lambda: [run for run in runs.list() if run.questions])
        clock("2027-01-01T02:00:01Z")
        await asyncio.sleep(0.5)
        assert started(runs) == ["0100", *during]
        runs.answer(first.run_id, "yes")
        await soon(lambda: runs.schedules()[0].next.hour == 3)
    assert started(runs) == ["0100", *after]


async def test_the_hour_that_comes_twice_in_autumn_starts_one_run(db, clock):
    clock("2027-10-31T01:00+02:00")
    runs = Runs(db)
    runs.schedule("job", "Flow", "30 2 * * *", timezone="europe/paris")
    async with served(db, lambda ctx: asyncio.sleep(0)):
        for moment in ("02:30:01+02:00", "02:10+01:00", "02:30:01+01:00", "04:00+01:00"):
            clock(f"2027-10-31T{moment}")
            await asyncio.sleep(0.3)
    assert started(runs) == ["0030"]


async def test_a_schedule_whose_input_no_longer_fits_says_so(db, clock):
    class Order(StartEvent):
        sku: int

    class Orders(Workflow):
        @step
        async def work(self, ev: Order) -> StopEvent:
            return StopEvent(result=ev.sku)

    runs, server = Runs(db), WorkflowServer(db)
    server.add_workflow("Orders", Orders())
    runs.schedule("job", "Orders", "* * * * * *")
    async with serving(server) as url:
        assert "sku" in await soon(lambda: runs.schedules()[0].problem)
        [listed] = (await httpx.AsyncClient().get(f"{url}/schedules")).json()["schedules"]
        assert "sku" in listed["problem"]
        runs.schedule("job", Orders(), "* * * * * *", input={"sku": 4})
        assert (await soon(lambda: runs.list(status="completed")))[0].result == 4
        runs.unschedule("job")
        assert runs.schedules() == []


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"cron": "61 * * * *"}, "Bad minute"),
        ({"cron": "nightly"}, "'30 2 \\* \\* \\*'"),
        ({"cron": "0 0 30 2 *"}, "day-of-month"),
        ({"timezone": "Europe/Pariss"}, "Did you mean 'Europe/Paris'"),
        ({"missed": "twice"}, "'once' or 'skip' or 'all'"),
        ({"name": "a/b"}, "letters, digits"),
        ({"priority": 99}, "-10 to 10"),
    ],
)
def test_a_wrong_schedule_is_refused(db, wrong, said):
    with pytest.raises(InputError, match=said):
        Runs(db).schedule(**{"name": "job", "workflow": "Flow", "cron": "0 0 * * *"} | wrong)
