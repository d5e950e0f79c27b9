"""Ordinary changes of code, each deployed under a waiting run and under one killed in a call."""

import asyncio
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

import httpx
import pytest

from treadle import (
    Context,
    Event,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputRequiredEvent,
    ReplayError,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowServer,
    rate_limit,
    step,
)
from treadle.runs.serving import dispatcher
from treadle.testing import ScriptedLLM, call
from treadle.workflow.handler import run_of

from ..server.serving import serving
from ..services import until

SOURCE = Path(__file__).with_name("shop.py").read_text()
RESERVE = "await ctx.call(reserve, ev.order)"
APPROVAL = "await ctx.wait_for_event(Verdict, question)"
CHARGE = "paid = await ctx.call(charge, ev.order)"
IN_DOLLARS = 'paid = await ctx.call(charge, ev.order, "USD")'
NEXT = "\n        "

# The program; the change; the line that `check` gives, if a run would stick; and that line added.
CHANGES = {
    "a renamed step": (
        "shop",
        {"def pay(": "def take_payment("},
        "`@step(was=\"pay\")` on 'take_payment'",
        {"@step\n    async def take_payment": '@step(was="pay")\n    async def take_payment'},
    ),
    "a renamed event": (
        "shop",
        {"Priced": "Quoted"},
        'class Quoted(Event, was="Priced"):',
        {"Quoted(Event)": 'Quoted(Event, was="Priced")'},
    ),
    "a renamed answer": (
        "shop",
        {"Verdict": "Decision"},
        'was="Verdict"',
        {"Decision(HumanResponseEvent)": 'Decision(HumanResponseEvent, was="Verdict")'},
    ),
    "a renamed child": (
        "shop",
        {"Payment": "Checkout"},
        'class Checkout(..., was="Payment"):',
        {"Checkout(Workflow)": 'Checkout(Workflow, was="Payment")'},
    ),
    "a required field of an event": (
        "shop",
        {
            "    order: str\n": "    order: str\n    total: int\n",
            "=ev.user_msg": "=ev.user_msg, total=1",
        },
        "`total: TYPE = VALUE`",
        {"total: int": "total: int = 0"},
    ),
    "a required field of the state": (
        "shop",
        {"items: int = 0": "items: int = 0\n    owner: str", "items=1": 'items=1, owner="a"'},
        "`owner: TYPE = VALUE`",
        {"owner: str": 'owner: str = ""'},
    ),
    "an added call": (
        "shop",
        {RESERVE: f"await ctx.call(notify, ev.order){NEXT}{RESERVE}"},
        'If `call notify` was added, put it under `if ctx.patched("pay-notify"):`',
        {"await ctx.call(notify": 'if ctx.patched("pay-notify"): await ctx.call(notify'},
    ),
    "a new argument of a call": (
        "shop",
        {CHARGE: IN_DOLLARS},
        'under `if ctx.patched("settle-charge"):` and the old under `else:`',
        {IN_DOLLARS: f'if ctx.patched("settle-charge"): {IN_DOLLARS}{NEXT}else: {CHARGE}'},
    ),
    "a step's approval removed": (
        "shop",
        {APPROVAL: "pass"},
        "If `wait Verdict` was removed, keep it under `if not ctx.patched(",
        {"pass  # the approval": f'if not ctx.patched("no-approval"): {APPROVAL}'},
    ),
    "a renamed tool": (
        "team",
        {"def refund": "def repay", "(refund,": "(repay,", '"refund"': '"repay"'},
        'FunctionTool.from_defaults(fn, was="refund")',
        {"(repay,": '(repay, was="refund",'},
    ),
    "a renamed agent": (
        "team",
        {'"Clerk"': '"Cashier"'},
        'was="Clerk"',
        {'FunctionAgent("Cashier",': 'FunctionAgent("Cashier", was="Clerk",'},
    ),
    "a required argument of a tool": (
        "team",
        {"order: str) ->": "order: str, why: str) ->"},
        "`why: TYPE = VALUE`",
        {"why: str": 'why: str = "asked"'},
    ),
    "a tool's approval removed": ("team", {", requires_approval=True": ""}, None, {}),
}


def edited(source, edits):
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    return source


def deploy(folder, source, *words):
    (folder / "shop.py").write_text(source)
    command = [sys.executable, "-B", "-W", "error::RuntimeWarning", "shop.py", *map(str, words)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == (-9 if words[0] == "start" else 0), done.stderr
    return done.stdout and json.loads(done.stdout)


@pytest.mark.parametrize("change", CHANGES)
def test_a_check_predicts_the_outcome_and_its_line_lets_both_runs_finish(change, tmp_path, request):
    name, edits, line, mended = CHANGES[change]
    is_on_postgres = change in ("a renamed step", "an added call", "a renamed tool")
    journal = request.getfixturevalue("postgres_url") if is_on_postgres else tmp_path / "runs.db"
    paid = {"waiting": "paid for waiting", "killed": "paid for killed"}
    deploy(tmp_path, SOURCE, "start", name, journal)
    Runs(journal).backup(tmp_path / "copy.db")
    effects = (tmp_path / "effects").read_text()

    plain = deploy(tmp_path, source := edited(SOURCE, edits), "resume", name, tmp_path / "copy.db")
    assert {run for run in paid if plain["ended"][run] != paid[run]} == set(plain["stuck"])
    assert bool(plain["stuck"]) == bool(line)
    assert all(line in problem for problem in plain["stuck"].values()), plain["stuck"]

    (tmp_path / "effects").write_text(effects)
    assert deploy(tmp_path, edited(source, mended), "resume", name, journal) == {
        "stuck": {},
        "ended": paid,
    }
    made = Counter((tmp_path / "effects").read_text().splitlines())
    assert made == {f"{effect} {run}": 1 for effect in ("reserve", "charge") for run in paid}


def test_the_command_names_the_runs_that_would_stick_and_exits_with_1(treadle, db):
    deploy(treadle.cwd, SOURCE, "start", "shop", db)
    fine = treadle("runs", "check", "shop.py:Shop", "--journal", db)
    assert fine.stdout == "2 of 2 unfinished runs would go on.\n"
    assert "a step's code outside recorded calls does run" in fine.stderr
    (treadle.cwd / "shop.py").write_text(edited(SOURCE, CHANGES["an added call"][1]))
    stuck = treadle("runs", "check", "shop.py:Shop", "--journal", db, code=1).stdout
    assert stuck.startswith("2 runs would stick: ") and "at shop.py line" in stuck
    other = treadle("runs", "check", "shop.py:Payment", "--journal", db).stdout
    assert "Not checked, as they belong to other workflows: 2 of __main__.Shop." in other


def flow_of(body, journal, **options):
    """A workflow of one step. Those made by one test are versions of each other."""

    class Flow(Workflow):
        @step(**options)
        async def work(self, ctx: Context, ev: StartEvent) -> StopEvent:
            return StopEvent(result=await body(ctx))

    return Flow(journal=journal)


async def ask(ctx, text="Go?"):
    return (await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix=text))).response


async def leave_waiting(handler):
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            break
    run_of(handler).suspend()
    await run_of(handler).wait()


async def test_a_check_runs_no_code_that_the_run_has_not_come_to(db):
    reached = []

    async def body(ctx):
        reached.append("before")
        try:
            await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(), timeout=0.5)
        except TimeoutError:
            reached.append("timed out")
        reached.append("after")

    for run_id in ("answered", "expired"):
        await leave_waiting(flow_of(body, db).run(run_id=run_id))
    Runs(db).answer("answered", "yes")
    await asyncio.sleep(0.6)
    reached.clear()
    assert (await Runs(db).check(flow_of(body, db))).stuck == {}
    assert reached == ["before", "before"]


async def test_a_check_names_a_step_that_now_raises_before_its_place(db):
    async def newer(ctx):
        await ctx.store.get("region")
        return await ask(ctx)

    await leave_waiting(flow_of(ask, db).run(run_id="r"))
    assert "Step 'work' raises" in (await Runs(db).check(flow_of(newer, db))).stuck["r"]


@pytest.mark.parametrize(
    "effect", [lambda ctx: ctx.call(str, 1), lambda ctx: ctx.store.set("a", 1)]
)
async def test_a_run_does_not_wait_on_as_if_well_once_an_effect_before_its_wait_is_gone(db, effect):
    async def older(ctx):
        await effect(ctx)
        return await ask(ctx)

    await leave_waiting(flow_of(older, db).run(run_id="r"))
    assert "if not ctx.patched(" in (await Runs(db).check(flow_of(ask, db))).stuck["r"]
    with pytest.raises(ReplayError, match="went on without it"):
        await flow_of(ask, db).resume("r")


async def test_a_check_follows_a_step_with_several_tasks(db):
    def body(word):
        return lambda ctx: asyncio.gather(ask(ctx), ctx.call(str.upper, word))

    handler = flow_of(body("a"), db).run(run_id="r")
    await asyncio.sleep(0.3)
    await leave_waiting(handler)
    assert (await Runs(db).check(flow_of(body("a"), db))).stuck == {}
    assert "other arguments" in (await Runs(db).check(flow_of(body("b"), db))).stuck["r"]


async def test_a_patch_is_false_for_the_rounds_that_a_loop_has_passed_and_then_true(db):
    def body(is_new):
        async def rounds(ctx):
            seen = []
            for number in range(3):
                if is_new and ctx.patched("log"):
                    await ctx.call(str, number)
                    seen.append(number)
                await ask(ctx, f"Round {number}?")
                if is_new and ctx.patched("log"):  # it agrees with the one above
                    assert seen[-1] == number
            return seen

        return rounds

    await leave_waiting(flow_of(body(False), db).run(run_id="r"))
    for _ in range(2):
        Runs(db).answer("r", "yes")
        await leave_waiting(flow_of(body(True), db).resume("r"))
    Runs(db).answer("r", "yes")
    assert await flow_of(body(True), db).resume("r") == [1, 2]


async def test_a_patch_is_true_in_a_new_run_and_can_then_be_removed(db):
    async def patched(ctx):
        return [ctx.patched("upper") and await ctx.call(str.upper, "a"), await ask(ctx)]

    async def plain(ctx):
        return [await ctx.call(str.upper, "a"), await ask(ctx)]

    await leave_waiting(flow_of(patched, db).run(run_id="r"))
    Runs(db).answer("r", "yes")
    assert await flow_of(plain, db).resume("r") == ["A", "yes"]


async def test_a_renamed_event_is_the_same_in_sends_streams_buffers_and_calls(db):
    made = []

    def version(part):
        class Flow(Workflow):
            @step
            async def split(self, ctx: Context, ev: StartEvent) -> part | None:
                ctx.send_event(part(n=1))
                ctx.write_event_to_stream(part(n=1))
                await ctx.call(made.append, part(n=1))
                await ask(ctx)
                return part(n=2)

            @step
            async def join(self, ctx: Context, ev: part) -> StopEvent | None:
                if both := ctx.collect_events(ev, [part] * 2):
                    return StopEvent(result=[(type(each).__name__, each.n) for each in both])

        return Flow(journal=db)

    class Piece(Event):
        n: int

    class Slice(Event, was="Piece"):
        n: int

    await leave_waiting(version(Piece).run(run_id="r"))
    Runs(db).answer("r", "yes")
    handler = version(Slice).resume("r")
    assert await handler == [("Slice", 1), ("Slice", 2)] and len(made) == 1
    assert sum([isinstance(event, Slice) async for event in handler.stream_events(after=0)]) == 1


async def test_older_code_takes_back_a_run_whose_step_newer_code_renamed(db):
    class Flow(Workflow):
        @step(was="work")
        async def toil(self, ctx: Context, ev: StartEvent) -> StopEvent:
            return StopEvent(result=await ask(ctx))

    await leave_waiting(Flow(journal=db).run(run_id="r"))
    Runs(db).answer("r", "yes")
    assert await flow_of(ask, db).resume("r") == "yes"


def refunder(db, fn, **options):
    llm = ScriptedLLM(lambda m: m[-1].content if m[-1].role == "tool" else call("refund", order=7))
    return FunctionAgent(
        tools=[FunctionTool.from_defaults(fn, "refund", **options)], llm=llm, journal=db
    )


async def test_a_refusal_stands_though_the_tool_no_longer_needs_approval(db):
    await leave_waiting(
        refunder(db, lambda order: "done", requires_approval=True).run("Go", run_id="r")
    )
    Runs(db).answer("r", "no")
    assert "not approved" in str(await refunder(db, lambda order: "done").resume("r"))


async def test_an_approval_is_asked_again_if_a_default_that_it_showed_has_changed(db):
    def agent(default):
        return refunder(db, lambda order, amount=default: f"{amount}", requires_approval=True)

    await leave_waiting(agent(10).run("Go", run_id="r"))
    Runs(db).answer("r", "yes")
    await leave_waiting(agent(1000).resume("r"))
    assert "amount=1000" in Runs(db).get("r").questions[0].text


async def test_a_rate_limit_or_another_model_can_come_under_a_waiting_run(db):
    class Other(ScriptedLLM):
        pass

    def body(llm, decorate):
        async def work(ctx):
            draft = await llm.acomplete("Write.")
            return [await ctx.call(decorate(edited), draft.text, {}), await ask(ctx)]

        return work

    await leave_waiting(flow_of(body(ScriptedLLM(["one"]), lambda fn: fn), db).run(run_id="r"))
    Runs(db).answer("r", "yes")
    with pytest.warns(RuntimeWarning):
        assert await flow_of(body(Other([]), rate_limit(5)), db).resume("r") == ["one", "yes"]


async def test_a_server_shows_a_parked_runs_problem_as_it_starts(journal, monkeypatch):
    async def newer(ctx):
        await ctx.call(str, 1)
        return await ask(ctx)

    def server(body):
        made = WorkflowServer(journal)
        made.add_workflow("flow", flow_of(body, None))
        return serving(made)

    monkeypatch.setattr(dispatcher, "KEPT_WAITING", 0)
    runs = Runs(journal)
    async with server(ask) as url, httpx.AsyncClient(base_url=url) as http:
        await http.post("/workflows/flow/run", json={"run_id": "r"})
        await asyncio.to_thread(until, lambda: runs.get("r").to_json()["owner"] is None)
    async with server(newer) as url, httpx.AsyncClient(base_url=url) as http:
        [listed] = (await http.get("/runs?stuck=true")).json()["runs"]
        assert listed["status"] == "waiting" and "ctx.patched" in listed["problem"]
        assert 'treadle_runs_stuck{workflow="flow"} 1.0' in (await http.get("/metrics")).text
    with pytest.raises(ReplayError):
        await flow_of(newer, journal).resume("r")
    async with server(ask) as url, httpx.AsyncClient(base_url=url) as http:
        assert runs.list(stuck=True) == []
        runs.answer("r", "yes")
        assert (await http.get("/runs/r?wait=30")).json()["result"] == "yes"
