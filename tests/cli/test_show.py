"""`treadle runs show`, of an agent and of a large fan-out."""

import re

import pytest

FLOWS = """
import os
from treadle import *
from treadle.testing import ScriptedLLM, call

def pay(amount):
    return "receipt"

async def refund(ctx: Context, amount: int) -> str:
    "Refund."
    await ctx.call(pay, amount)
    return "Refunded."

agent = FunctionAgent(
    tools=[FunctionTool.from_defaults(refund, requires_approval=True)],
    llm=ScriptedLLM([call("refund", amount=40), "All done."]),
)

class Part(Event):
    n: int

class Done(Event):
    pass

def work(n):
    if n == 1:
        raise ValueError("Torn.")
    if n == 60:
        os._exit(9)

class Batch(Workflow):
    @step
    async def split(self, ev: StartEvent) -> list[Part]:
        return [Part(n=n) for n in range(300)]

    @step(num_workers=1)
    async def one(self, ctx: Context, ev: Part) -> Done:
        await ctx.call(work, ev.n)
        return Done()

    @catch_error(for_steps=["one"])
    async def skip(self, ev: StepFailedEvent) -> Done:
        return Done()

    @step
    async def end(self, evs: list[Done]) -> StopEvent:
        return StopEvent()
"""


@pytest.fixture(autouse=True)
def flows(tmp_path):
    (tmp_path / "flows.py").write_text(FLOWS)


def test_an_approved_tools_result_comes_after_the_approval(treadle):
    treadle("run", "flows.py:agent", "--input", '{"user_msg": "Hi"}', "--run-id", "r", stdin="y\n")
    shown = treadle("runs", "show", "r").stdout
    order = ["refund(amount=40)", "asked", "answered 'y'", "pay gave 'receipt'", "gave 'Refunded.'"]
    assert sorted(order, key=shown.index) == order
    assert shown.endswith('Result\n  "All done."\n')


def test_a_long_queue_hides_neither_failures_nor_the_steps_that_have_begun(treadle):
    treadle("run", "flows.py:Batch", "--run-id", "r", code=9)
    shown = re.sub(" +", " ", treadle("runs", "show", "r").stdout)
    assert shown.partition("Handled failures\n")[2].splitlines() == [
        " #3 one Part(n=1) raised ValueError: Torn.; handed to 'skip'",
        "",
        "Unfinished steps",
        " #62 one waiting Part(n=60)",
        " #63 one queued with 238 more",
    ]
