"""Rate limits, a provider's 429, and fallbacks."""

import asyncio
import subprocess
import sys
import time

import pytest

from treadle import (
    FunctionAgent,
    InputError,
    ModelUnavailableError,
    OpenAI,
    RateLimitError,
    RefusalError,
    WorkflowClient,
    WorkflowServer,
    rate_limit,
)
from treadle.testing import ScriptedLLM

from ..server.serving import serving
from .provider import Provider
from .test_deploys import flow_of

PROGRAM = """
import asyncio, sys, time
from treadle import Context, StartEvent, StopEvent, Workflow, rate_limit, step

@rate_limit(4, per=0.5)
def fetch():
    return time.time()

@rate_limit(4, per=0.5, name="fetch")
async def fetch_too():
    return time.time()

class Flow(Workflow):
    @step
    async def work(self, ctx: Context, ev: StartEvent) -> StopEvent:
        return StopEvent(result=await ctx.call(fetch if ev.n % 2 else fetch_too))

async def main():
    print(*await asyncio.gather(*(Flow(journal=sys.argv[1]).run(n=n) for n in range(8))))

asyncio.run(main())
"""


def model(provider, **options):
    return OpenAI("test", api_base=provider.url, api_key="key", **options)


def test_a_limit_is_shared_by_the_processes_of_a_journal(journal):
    command = [sys.executable, "-c", PROGRAM, journal]
    programs = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    times = sorted(float(each) for program in programs for each in program.communicate()[0].split())
    assert len(times) == 24 and times[-1] - times[0] > 2.4  # alone, each would need half a second


async def test_a_limit_lets_a_burst_through_and_holds_without_a_journal():
    llm = ScriptedLLM(lambda _: str(time.monotonic())).with_rate_limit(3, per=600, name="burst")
    await asyncio.gather(*(llm.acomplete("Hi") for _ in range(3)))
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(llm.acomplete("Hi"), 0.3)


async def test_a_limited_function_keeps_its_idempotency_key(db):
    @rate_limit(5)
    def charge(amount, idempotency_key):
        return idempotency_key

    assert len(await flow_of(lambda ctx: ctx.call(charge, 4), db).run()) == 36


@pytest.mark.parametrize("wrong", [(0,), (0.5,), ("5/s",), (5, 0), (len,)], ids=repr)
def test_a_wrong_limit_is_refused(wrong):
    with pytest.raises(InputError, match=r"whole number of calls|number of seconds"):
        rate_limit(*wrong)


@pytest.mark.parametrize("retry_after", ["1", None])
async def test_a_providers_429_slows_served_runs_and_fails_none(retry_after):
    with Provider(rate=5, retry_after=retry_after) as provider:
        server = WorkflowServer()
        server.add_workflow("agent", FunctionAgent(llm=model(provider, max_retries=0)))
        async with serving(server) as url:
            client = WorkflowClient(url)
            said = await asyncio.gather(*(client.run("agent", user_msg="Hi") for _ in range(25)))
    assert list(map(str, said)) == ["Hello."] * 25
    assert provider.refused and len(provider.served) == 25


async def test_an_account_with_no_credit_fails_a_run_at_once(db):
    with Provider(rate=0, code="insufficient_quota") as provider, pytest.raises(RateLimitError):
        await FunctionAgent(llm=model(provider), journal=db).run("Hi")
    assert provider.refused == 1


async def test_a_model_with_a_fallback_does_not_wait_and_the_reply_is_recorded(db):
    backup = ScriptedLLM(["From the backup."])
    with Provider(rate=0, retry_after="100") as provider:
        agent = FunctionAgent(llm=model(provider).with_fallbacks(backup), journal=db)
        for _ in range(2):
            assert str(await agent.run("Hi", run_id="r")) == "From the backup."
    assert provider.refused == len(backup.requests) == 1


async def test_fallbacks_are_tried_in_order_but_not_for_a_refusal():
    def failing(error):
        def reply(_):
            raise error

        return ScriptedLLM(reply)

    down, last = failing(ModelUnavailableError("down")), ScriptedLLM(lambda _: "last")
    assert down.with_fallbacks(down.with_fallbacks(last)).complete("Hi").text == "last"
    with pytest.raises(ModelUnavailableError):
        down.complete("Hi")
    with pytest.raises(RefusalError):
        failing(RefusalError("no")).with_fallbacks(last).complete("Hi")
