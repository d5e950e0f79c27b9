"""`treadle.testing`: the runner, and the crash check passing sound workflows and failing others."""

import itertools
import subprocess
import sys

import pytest

from treadle import (
    AgentWorkflow,
    Context,
    Event,
    FunctionAgent,
    HumanResponseEvent,
    InputError,
    InputRequiredEvent,
    StartEvent,
    StepStateChanged,
    StopEvent,
    Workflow,
    step,
)
from treadle.testing import ScriptedLLM, WorkflowTestRunner, call, check_recovery


class Progress(Event):
    pass


class Greeter(Workflow):
    @step
    async def greet(self, ctx: Context, ev: StartEvent) -> StopEvent:
        ctx.write_event_to_stream(Progress())
        ctx.write_event_to_stream(Progress())
        await ctx.store.update("visits", lambda n: n + 1, default=0)
        return StopEvent(f"Hello, {ev.get('name', 'you')}")


def one_step(body):
    class OneStep(Workflow):
        @step
        async def only(self, ctx: Context, ev: StartEvent) -> StopEvent:
            return StopEvent(await body(ctx))

    return OneStep


async def double(n):
    return 2 * n


async def test_the_runner_collects_the_stream_and_counts_it_by_class():
    ran = await WorkflowTestRunner(Greeter()).run(StartEvent(name="Ada"))
    assert ran.result == "Hello, Ada"
    assert ran.event_types == {Progress: 2, StepStateChanged: 2, StopEvent: 1}
    assert len(ran.collected) == 5


async def test_the_runner_leaves_out_events_and_reuses_a_context():
    runner = WorkflowTestRunner(Greeter())
    first = await runner.run()
    ran = await runner.run(ctx=first.ctx, expose_internal=False, exclude_events=[Progress])
    assert ran.collected == [StopEvent("Hello, you")]
    assert await ran.ctx.store.get("visits") == 2


async def test_each_barrier_is_crashed_before_and_after_with_a_new_object():
    made = []

    def make():
        made.append(Greeter())
        return made[-1]

    assert await check_recovery(make, {"name": "Ada"}) == 2  # the start, and the step's end
    assert len(made) == 2 + 2 * 2 * 2 + 1


async def test_the_workflows_own_journal_is_left_alone(tmp_path):
    await check_recovery(lambda: Greeter(journal=tmp_path / "runs.db"))
    assert not list(tmp_path.iterdir())


async def test_state_kept_on_the_object_is_caught():
    class Forgetful(Workflow):
        total = 0

        @step
        async def add(self, ev: StartEvent) -> Progress:
            self.total += 5
            return Progress()

        @step
        async def report(self, ctx: Context, ev: Progress) -> StopEvent:
            ctx.store["total"] = self.total
            return StopEvent(self.total)

    with pytest.raises(AssertionError) as caught:
        await check_recovery(Forgetful)
    assert str(caught.value) == (
        "After a crash just after barrier 2 (a step ends): the result is 0, where the first run "
        'had 5; store["total"] is 0, where the first run had 5.'
    )


async def test_an_argument_that_varies_is_caught():
    clock = itertools.count()

    async def body(ctx):
        await ctx.call(double, next(clock))

    with pytest.raises(AssertionError, match=r"barrier 2 \(`call double` begins\).*ReplayError"):
        await check_recovery(one_step(body))


async def test_a_call_that_is_made_once_more_is_caught():
    class Cached(Workflow):
        is_warm = False

        @step
        async def first(self, ctx: Context, ev: StartEvent) -> Progress:
            await ctx.call(double, 1)
            self.is_warm = True
            return Progress()

        @step
        async def second(self, ctx: Context, ev: Progress) -> StopEvent:
            if not self.is_warm:
                await ctx.call(double, 1)
            return StopEvent()

    with pytest.raises(AssertionError, match="finished `call double` is 2, where the first run"):
        await check_recovery(Cached)


@pytest.mark.parametrize("honours_key", [True, False])
async def test_observe_shows_whether_an_outside_effect_is_doubled(honours_key):
    charges = {}

    async def charge(amount, idempotency_key):
        charges[idempotency_key if honours_key else len(charges)] = amount

    def observe(result, store):
        return sum(charges.pop(key) for key in list(charges))

    check = check_recovery(one_step(lambda ctx: ctx.call(charge, 30)), observe=observe)
    if honours_key:
        assert await check == 4
    else:
        with pytest.raises(AssertionError, match=r"before barrier 3 \(`call charge` ends\).* 60"):
            await check


async def test_a_workflow_that_varies_with_no_crash_is_told_apart():
    clock = itertools.count()
    with pytest.raises(AssertionError, match="Two runs with no crash end differently"):
        await check_recovery(one_step(lambda ctx: double(next(clock))))


async def test_nan_equals_itself():
    assert await check_recovery(one_step(lambda ctx: double(float("nan")))) == 2


async def test_a_failure_with_no_crash_is_raised_as_it_is():
    with pytest.raises(TypeError, match="NoneType"):
        await check_recovery(one_step(lambda ctx: double(None)))


async def ask(ctx):
    question = InputRequiredEvent(prefix="Name?")
    return (await ctx.wait_for_event(HumanResponseEvent, question)).response


async def test_questions_are_answered():
    seen = set()
    await check_recovery(
        one_step(ask),
        answer=lambda question: HumanResponseEvent(response=question.prefix.upper()),
        observe=lambda result, store: seen.add(result),
    )
    assert seen == {"NAME?"}


async def test_a_question_with_no_one_to_answer_it_is_an_error():
    with pytest.raises(InputError, match="Pass answer="):
        await check_recovery(one_step(ask))
    with pytest.raises(TimeoutError):
        await check_recovery(one_step(ask), answer=lambda question: None, timeout=0.05)


async def test_an_object_in_place_of_a_factory_is_refused():
    with pytest.raises(InputError, match="Pass the class"):
        await check_recovery(Greeter())


async def note(ctx: Context, text: str) -> str:
    """Keep a note."""
    async with ctx.store.edit_state() as state:
        state["state"][text] = state["state"].get(text, 0) + 1
    return "kept"


async def confirm(ctx: Context) -> str:
    """Ask the user."""
    return await ask(ctx)


async def test_an_agent_keeps_its_place_in_its_script():
    def make():
        script = [[call("note", text="a"), call("note", text="b")], call("confirm"), "Done."]
        return FunctionAgent(tools=[note, confirm], llm=ScriptedLLM(script))

    barriers = await check_recovery(
        make, {"user_msg": "Take notes."}, answer=lambda _: HumanResponseEvent(response="yes")
    )
    assert barriers > 15


async def test_a_team_recovers_across_a_handoff():
    def make():
        handoff = call("handoff", to_agent="Writer", reason="Notes are ready.")
        reader = FunctionAgent("Reader", "Reads.", llm=ScriptedLLM([handoff]))
        llm = ScriptedLLM([call("note", text="a"), "Written."])
        writer = FunctionAgent("Writer", "Writes.", tools=[note], llm=llm)
        return AgentWorkflow([reader, writer], root_agent="Reader")

    assert await check_recovery(make, {"user_msg": "Report."}) > 15


async def test_equal_requests_keep_their_own_replies():
    llm = ScriptedLLM(["one", "two", "three"])

    async def body(ctx):
        return [(await llm.acomplete("Next?")).text for _ in range(3)]

    assert await check_recovery(one_step(body)) == 8


def test_importing_it_loads_nothing_heavy():
    code = "import sys, treadle.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"numpy", "psycopg", "rich", "treadle.agents", "treadle.retrieval"} & set(loaded)
