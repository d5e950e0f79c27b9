"""Reading and steering stored runs, as `treadle runs` does."""

import asyncio
import json
import time
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime
from enum import Enum
from uuid import UUID

import pytest
from pydantic import BaseModel

from treadle import (
    Context,
    Event,
    HumanResponseEvent,
    InputError,
    InputRequiredEvent,
    JournalError,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowCancelledByUser,
    step,
)
from treadle.journal import open_journal
from treadle.retry import retry_policy, stop_after_attempt, wait_none
from treadle.runs import control
from treadle.runs.answers import respond
from treadle.runs.questions import open_questions
from treadle.runs.timeline import Timeline


@pytest.fixture
def journal(tmp_path):
    return open_journal(tmp_path / "runs.db")


async def until_waiting(handler, journal):
    while journal.info(handler.run_id).status != "waiting":
        await asyncio.sleep(0.005)
    return handler


async def leave_waiting(handler, journal):
    await until_waiting(handler, journal)
    task = asyncio.ensure_future(handler)
    await asyncio.sleep(0)
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task


class Verdict(HumanResponseEvent):
    ok: bool
    clerk: UUID


class Asking(Workflow):
    @step
    async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
        question = InputRequiredEvent(prefix=ev.get("about", "Well?"))
        answer = await ctx.wait_for_event(
            Verdict, question, requirements={"clerk": UUID(int=7)}, timeout=ev.get("timeout")
        )
        return StopEvent(result=answer.ok)


class Parent(Workflow):
    @step
    async def delegate(self, ev: StartEvent) -> StopEvent:
        return StopEvent(result=await asyncio.gather(*(Asking().run(about=x) for x in "ab")))


class Part(Event):
    n: int


class Square(Event):
    n: int


class Tally(BaseModel):
    bonus: int = 0


class Squares(Workflow):
    def __init__(self, **options):
        super().__init__(**options)
        self.calls = []

    def square(self, n, idempotency_key):
        self.calls.append((n, idempotency_key))
        return n * n

    @step
    async def split(self, ev: StartEvent) -> list[Part]:
        return [Part(n=n) for n in (1, 2, 3)]

    @step(num_workers=2, retry_policy=retry_policy(wait=wait_none(), stop=stop_after_attempt(2)))
    async def work(self, ctx: Context[Tally], ev: Part) -> Square:
        result = await ctx.call(self.square, ev.n)
        if ev.n == 2 and not ctx.retry_info().retry_number:
            raise OSError("flaky")
        return Square(n=result)

    @step
    async def add(self, ctx: Context[Tally], evs: list[Square]) -> StopEvent:
        return StopEvent(result=sum(ev.n for ev in evs) + await ctx.store.get("bonus"))


async def test_the_timeline_numbers_steps_and_tells_of_calls_and_retries(journal):
    await Squares(journal=journal).run(run_id="r")
    timeline = Timeline(journal, "r")
    assert [(v.number, v.step, v.retries) for v in timeline.visits] == [
        *[(1, "split", 0), (2, "work", 0), (3, "work", 1), (4, "work", 0), (5, "add", 0)]
    ]
    assert [entry.text for entry in timeline.entries if entry.number == 3] == [
        "began call Squares.square",
        "call Squares.square gave 4",
        "raised OSError: flaky; retry 1 in 0 s",
        "returned Square(n=4)",
    ]


async def test_any_stored_state_reads_as_json(journal):
    class Colour(Enum):
        RED = "red"

    @dataclass(frozen=True)
    class Spot:
        x: int

    class Keeper(Workflow):
        @step
        async def keep(self, ctx: Context, ev: StartEvent) -> StopEvent:
            ctx.store["by_spot"] = {Spot(1): {Colour.RED}, (1, 2): date(2020, 1, 2)}
            await ctx.store.update("by_spot", lambda old: {**old, Spot(1): {Colour.RED, 0}})
            return StopEvent(result=[float("nan"), Spot(2)])

    await Keeper(journal=journal).run(run_id="r")
    summary = json.loads(json.dumps(Runs(journal).get("r").to_json(), allow_nan=False))
    assert summary["state"] == {"by_spot": {'{"x": 1}': ["red", 0], "[1, 2]": "2020-01-02"}}
    assert summary["result"] == ["nan", {"x": 2}]


async def test_a_fork_at_any_step_ends_as_the_original_which_is_untouched(journal):
    await Squares(journal=journal).run(run_id="r")
    original = journal.read("r", whole=True)
    points = [(n, True) for n in range(1, 6)] + [(n, False) for n in range(1, 5)]
    for number, before in points:
        flow = Squares(journal=journal)
        copy = control.fork(journal, "r", flow, number, before=before, values={"bonus": 1})
        assert await flow.resume(copy) == 15
        if number in (2, 3, 4):
            assert (number - 1 in dict(flow.calls)) == before
    assert journal.read("r", whole=True) == original


async def test_a_fork_has_keys_of_its_own(journal):
    flow = Squares(journal=journal)
    await flow.run(run_id="r")
    await flow.resume(control.fork(journal, "r", flow, 1))
    assert len({key for _, key in flow.calls}) == 6


@pytest.mark.parametrize(
    ("flow", "number", "options", "message"),
    [
        (Squares(), 9, {}, "has steps 1 to 5"),
        (Squares(), 5, {}, "ended the run"),
        (Squares(), 1, {"new_id": "r"}, "already a run"),
        (Squares(), 1, {"values": {"bonus": "much"}}, "bonus can't be 'much'"),
        (Asking(), 1, {}, "has no step of Asking"),
    ],
)
async def test_a_refused_fork_stores_nothing(journal, flow, number, options, message):
    await Squares(journal=journal).run(run_id="r")
    with pytest.raises(InputError, match=message):
        control.fork(journal, "r", flow, number, **options)
    assert len(journal.list()) == 1


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ({"text": "perhaps"}, "Verdict.ok takes bool"),
        ({"data": {}}, '"ok": bool'),
        ({"text": "yes", "event_type": "Verdikt"}, "takes Verdict"),
        ({"text": "yes", "question_id": "q-1"}, "no open question 'q-1'"),
        ({"data": {"ok": True, "clerk": "other"}}, "whose clerk is"),
    ],
)
async def test_an_answer_that_would_be_dropped_is_refused(journal, answer, message):
    await leave_waiting(Asking(journal=journal).run(run_id="r"), journal)
    with pytest.raises(InputError, match=message):
        respond(journal, "r", **answer)
    respond(journal, "r", "yes")
    with pytest.raises(InputError, match="was answered with"):
        respond(journal, "r", "no")
    assert await Asking(journal=journal).resume("r") is True
    with pytest.raises(JournalError, match="is completed"):
        respond(journal, "r", "no")


async def test_an_answer_after_the_deadline_is_refused(journal, monkeypatch):
    await leave_waiting(Asking(journal=journal).run(run_id="r", timeout=60), journal)
    later = time.time() + 61
    monkeypatch.setattr(time, "time", lambda: later)
    with pytest.raises(InputError, match="deadline"):
        respond(journal, "r", "yes")


@pytest.mark.parametrize("asks", [True, False])
async def test_an_answer_reaches_the_step_whose_type_fits(journal, asks):
    class Note(HumanResponseEvent):
        text: str

    class Desk(Workflow):
        @step
        async def open(self, ev: StartEvent) -> InputRequiredEvent | None:
            return InputRequiredEvent() if asks else None

        @step
        async def close(self, ev: Note | Verdict) -> StopEvent:
            return StopEvent(result=ev.text)

    handler = await until_waiting(Desk(journal=journal).run(run_id="r"), journal)
    respond(journal, "r", "hello")
    assert await handler == "hello"


async def test_each_childs_question_is_answered_through_the_parent(journal):
    await leave_waiting(Parent(journal=journal).run(run_id="r"), journal)
    with pytest.raises(InputError, match="has 2 open questions"):
        respond(journal, "r", "yes")
    ids = {question.text: question.id for question in open_questions(journal, "r")}
    respond(journal, "r", "no", question_id=ids["b"])
    respond(journal, "r", "yes")
    assert await Parent(journal=journal).resume("r") == [True, False]


@pytest.mark.parametrize("is_driven", [True, False])
async def test_cancel_ends_a_run_with_its_children(journal, is_driven):
    handler = Parent(journal=journal).run(run_id="r")
    await (until_waiting if is_driven else leave_waiting)(handler, journal)
    assert len(await asyncio.to_thread(control.cancel, journal, "r")) == 3
    assert {run.status for run in journal.list()} == {"cancelled"}
    with pytest.raises(WorkflowCancelledByUser):
        await (handler if is_driven else Parent(journal=journal).resume("r"))
    with pytest.raises(JournalError, match="already cancelled"):
        control.cancel(journal, "r")


async def test_pruning_takes_whole_families_and_by_age_only_ended_ones(journal):
    await leave_waiting(Parent(journal=journal).run(run_id="waits"), journal)
    await Squares(journal=journal).run(run_id="done")
    with pytest.raises(TimeoutError):
        await Asking(journal=journal).run(run_id="failed", timeout=0)

    def old(moment, **options):
        return set(Runs(journal).prune(datetime.fromtimestamp(moment), dry_run=True, **options))

    assert old(time.time() - 3600) == set()
    assert old(time.time() + 1) == {"done"}
    assert old(time.time() + 1, failed=True) == {"done", "failed"}
    _, child, _ = control.with_descendants(journal, ["waits"])
    with pytest.raises(InputError, match="needs it to resume"):
        control.with_descendants(journal, [child.run_id])
