"""Measures a journal that is kept for long: checks, searches, a provider's limit, and encryption.

uv run python -m benchmarks.production [check | search | limit | encryption] [--postgres]
"""

import asyncio
import base64
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import datetime, timedelta
from pathlib import Path

from tests.runs.provider import Provider
from tests.server.serving import serving
from tests.services import Postgres
from treadle import (
    Caller,
    Context,
    Event,
    FunctionAgent,
    FunctionTool,
    InputRequiredEvent,
    OpenAI,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowClient,
    WorkflowServer,
    step,
)
from treadle.journal import open_journal
from treadle.journal.protocol import RunInfo
from treadle.runs.serving import hosting
from treadle.testing import ScriptedLLM, call
from treadle.workflow.handler import run_of


class Tick(Event):
    n: int


class Loop(Workflow):
    @step
    async def count(self, ctx: Context, ev: StartEvent | Tick) -> Tick | StopEvent:
        return Tick(n=ev.n - 1) if ev.n else StopEvent()


async def check(new_journal):
    """Each run is an agent's, and waits for an approval."""
    tool = FunctionTool.from_defaults(lambda order: "done", "refund", requires_approval=True)
    llm = ScriptedLLM(lambda _: call("refund", order=7))
    agent = FunctionAgent(tools=[tool], llm=llm, journal=(address := new_journal()))
    handler = agent.run("Refund order 7", run_id="0")
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            run_of(handler).suspend()
            break
    journal, made = open_journal(address), 1
    first, *rest = journal.read("0").commits
    for count in (1000, 10_000):
        with journal.hold():
            for number in range(made, count):  # copies, which are quicker to make
                claim = journal.create(RunInfo(str(number), agent.workflow_name, ""), first)
                for commit in rest:
                    journal.append(claim, commit, "waiting")
                journal.release(claim)
        made, began = count, time.perf_counter()
        report = await Runs(address).check(agent)
        assert (report.checked, report.stuck) == (count, {})
        print(f"checking {count:,} waiting runs: {time.perf_counter() - began:.1f} s")


async def search(new_journal):
    """Each filter asks for a run among the oldest."""
    runs, journal, made = Runs(address := new_journal()), open_journal(address), 0
    for count in (1000, 100_000):
        with journal.hold():
            for number in range(made, count):
                event = StartEvent(email=f"user{number}@example.com", note="Where is my order?")
                run_id, terms = os.urandom(6).hex(), hosting.Terms((f"batch{number // 10}", "shop"))
                how = {"caller": Caller(f"user{number}"), "terms": terms}
                journal.enqueue(*hosting.new_run(Loop(), "Loop", event, run_id, **how))
                if number == 100:
                    part, day = run_id[3:10], datetime.now()
            began = time.perf_counter()
            runs.list(tags="shop")
            print(f"{count:,} runs: noting terms, once: {time.perf_counter() - began:.1f} s")
            made = count
            for name, value in [
                *(("id", part), ("input", "user100@example.com"), ("tags", ["shop", "batch10"])),
                *(("caller", "user100"), ("until", day), ("since", timedelta(days=1))),
            ]:
                times = []
                for _ in range(20):
                    began = time.perf_counter()
                    assert runs.list(workflow="Loop", limit=50, **{name: value})
                    times.append(time.perf_counter() - began)
                print(f"  by {name}: {1000 * statistics.median(times):.1f} ms")


async def limit(new_journal):
    """200 served runs, and a provider that takes 5 requests in any second: 39 s at the least."""
    for is_declared in (False, True):
        with Provider(rate=5) as provider:
            llm = OpenAI("test", api_base=provider.url, api_key="key")
            server = WorkflowServer(new_journal())
            server.add_workflow(
                "a", FunctionAgent(llm=llm.with_rate_limit(5) if is_declared else llm)
            )
            async with serving(server) as url:
                client = WorkflowClient(url)
                await client.run("a", user_msg="Hi")  # the first call imports the provider's SDK
                await asyncio.sleep(1.1)
                began = time.perf_counter()
                await asyncio.gather(*(client.run("a", user_msg="Hi") for _ in range(200)))
                took = time.perf_counter() - began
        how = "with_rate_limit(5)" if is_declared else "no declared limit"
        print(f"{how}: {took:.1f} s, {took / 39:.2f}× the least; {provider.refused} refusals")


async def encryption(new_journal):
    key, times = base64.urlsafe_b64encode(os.urandom(32)).decode(), {}
    for given in ("", key) * 5:
        os.environ["TREADLE_JOURNAL_KEY"] = given
        flow = Loop(journal=new_journal())
        await flow.run(n=100)
        began = time.perf_counter()
        await flow.run(n=5000)
        times.setdefault(given, []).append((time.perf_counter() - began) / 5000 * 1e6)
    plain, sealed = map(statistics.median, times.values())
    print(f"a durable step: {plain:.0f} µs, and encrypted {sealed:.0f} µs")
    del os.environ["TREADLE_JOURNAL_KEY"]


if __name__ == "__main__":
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        postgres = "--postgres" in sys.argv and stack.enter_context(Postgres())

        def new_journal():
            return postgres.new_database() if postgres else folder / f"{os.urandom(4).hex()}.db"

        parts = [check, search, limit, encryption]
        for part in [each for each in parts if each.__name__ in sys.argv] or parts:
            asyncio.run(part(new_journal))
