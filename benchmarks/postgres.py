"""Steps a second on Postgres for treadle and its peers, and the commits a second that it takes.

    uv run --group bench python benchmarks/postgres.py [--url postgresql://…] [--steps N]

With no URL it starts a Postgres with default settings on loopback. It needs `temporal` on PATH;
that development server keeps its state in a SQLite file, not in the Postgres. Each figure comes
from a process of its own, and is the median of its rounds: one run of many steps each, after a
short one that warms up. Run it on an idle machine.
"""

import argparse
import asyncio
import multiprocessing
import statistics
import sys
import time
import uuid
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow

from treadle import Context, Event, StartEvent, StopEvent, Workflow, step
from treadle.journal import open_journal
from treadle.journal.protocol import RunInfo

CONCURRENT = 50
COMMIT = b"x" * 200  # about the size of a step that writes one small value


class Tick(Event):
    left: int


class Countdown(Workflow):
    def __init__(self, act, url):
        super().__init__(timeout=None, journal=url)
        self.act = act

    @step
    async def begin(self, ev: StartEvent) -> Tick:
        return Tick(left=ev.steps)

    @step
    async def tick(self, ctx: Context, ev: Tick) -> Tick | StopEvent:
        await self.act(ctx, ev.left)
        return Tick(left=ev.left - 1) if ev.left > 1 else StopEvent()


@activity.defn
async def successor(n: int) -> int:
    return n + 1


@workflow.defn(sandboxed=False)
class Activities:
    @workflow.run
    async def run(self, steps: int) -> None:
        for n in range(steps):
            await workflow.execute_activity(successor, n, start_to_close_timeout=timedelta(hours=1))


async def rate(run, steps, runs, rounds):
    """The steps are shared among that many concurrent runs."""
    await asyncio.gather(*(run(10) for _ in range(runs)))
    rates = []
    for _ in range(rounds):
        started = time.perf_counter()
        await asyncio.gather(*(run(steps // runs) for _ in range(runs)))
        rates.append(steps / (time.perf_counter() - started))
    return statistics.median(rates)


async def on_treadle(url, is_synced, *size):
    async def act(ctx, n):
        await (ctx.call(successor, n) if is_synced else ctx.store.set("count", n))

    flow = Countdown(act, url)
    return await rate(lambda steps: flow.run(steps=steps), *size)


async def on_dbos(url, is_synced, *size):
    from dbos import DBOS
    from sqlalchemy import Engine, event

    @event.listens_for(Engine, "do_connect")
    def set_durability(dialect, record, args, options):
        options["options"] = f"-c synchronous_commit={'on' if is_synced else 'off'}"

    DBOS(config={"name": "bench", "system_database_url": url, "log_level": "ERROR"})
    one = DBOS.step(name="one")(lambda n: n + 1)

    @DBOS.workflow()
    def flow(steps):
        for n in range(steps):
            one(n)

    DBOS.launch()
    threads, loop = ThreadPoolExecutor(CONCURRENT), asyncio.get_running_loop()
    try:
        return await rate(lambda steps: loop.run_in_executor(threads, flow, steps), *size)
    finally:
        DBOS.destroy()


async def on_temporal(address, *size):
    from temporalio.client import Client
    from temporalio.worker import Worker

    client = await Client.connect(address)

    def run(steps):
        return client.execute_workflow(Activities.run, steps, id=uuid.uuid4().hex, task_queue="b")

    async with Worker(client, task_queue="b", workflows=[Activities], activities=[successor]):
        return await rate(run, *size)


def measure(side, *args):
    return asyncio.run(side(*args))


def write(url, is_synced, seconds, together):
    """One process's commits a second, with no engine above the journal."""
    journal = open_journal(url)
    claim = journal.create(RunInfo(uuid.uuid4().hex, "bench", ""), COMMIT)
    together.wait()
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        journal.append(claim, COMMIT)
        if is_synced:
            journal.sync().result()
    journal.release(claim)
    return claim.commits / seconds


def apart(processes, function, *args):
    with ProcessPoolExecutor(processes, multiprocessing.get_context("spawn")) as pool:
        return sum(
            each.result() for each in [pool.submit(function, *args) for _ in range(processes)]
        )


def compare(url, address, steps, rounds):
    def row(title, *args, runs=1):
        figure = apart(1, measure, *args, runs, rounds)
        print(f"| {title} | {figure:,.0f} |", flush=True)
        return figure

    print("| one run of many steps | steps a second |\n|---|---:|")
    plain = row("treadle: each step committed, synced at the end", on_treadle, url, False, steps)
    synced = row("treadle with a synced ctx.call in each step", on_treadle, url, True, steps // 4)
    peers = {
        "DBOS": row("DBOS, as it comes: each step synced", on_dbos, url, True, steps // 4),
        "DBOS unsynced": row("DBOS with synchronous_commit off", on_dbos, url, False, steps // 4),
        "Temporal": row("Temporal: an activity a step", on_temporal, address, steps // 40 or 1),
    }
    print("\n| times as fast as | treadle | with a synced call |\n|---|---:|---:|")
    for peer, figure in peers.items():
        print(f"| {peer} | {plain / figure:.1f} | {synced / figure:.1f} |")
    print(f"\n| {CONCURRENT} runs at once | steps a second |\n|---|---:|")
    ours = row("treadle with a synced ctx.call", on_treadle, url, True, steps, runs=CONCURRENT)
    theirs = row("DBOS", on_dbos, url, True, steps, runs=CONCURRENT)
    print(f"\ntreadle has {ours / theirs:.1f}× DBOS's throughput.")


def load(url, seconds):
    print("\n| writer processes | commits a second | each one synced |\n|---:|---:|---:|")
    with multiprocessing.Manager() as manager:
        for count in (1, 2, 4):
            plain, synced = (
                apart(count, write, url, is_synced, seconds, manager.Barrier(count))
                for is_synced in (False, True)
            )
            print(f"| {count} | {plain:,.0f} | {synced:,.0f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--url", help="a scratch database, which is left with the runs in it")
    parser.add_argument("--steps", type=int, default=4000, help="slower sides run fewer")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=3, help="for each count of writers")
    options = parser.parse_args()
    sys.path.append(str(Path(__file__).parent.parent))
    from tests.services import Postgres, Temporal

    with ExitStack() as servers:
        url = options.url or servers.enter_context(Postgres()).new_database()
        with Temporal() as temporal:
            compare(url, temporal.address, options.steps, options.rounds)
        load(url, options.seconds)


if __name__ == "__main__":
    main()
