"""Workers on real Temporal and Postgres, whose programs must be on PATH.

    python benchmarks/cluster.py faults [--runs 500] [--concurrency 20] [--steps 10]
    python benchmarks/cluster.py scale [--runs 40] [--concurrency 5] [--steps 40]

`faults` has three workers. It kills one, freezes and thaws another, and restarts Postgres and
Temporal. `scale` times one worker and then four. Each step has a recorded call that waits 0.4 s, as
a request to a bank would. Temporal's development server starts only a few runs a second, so with
short runs `scale` measures that server.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from treadle import Context, Event, StartEvent, StopEvent, Workflow, step
from treadle.journal import open_journal
from treadle.runs.serving import hosting

WAIT = 0.4


class Next(Event):
    n: int
    steps: int


async def bank(run: str, n: int, idempotency_key: str) -> float:
    """Notes the request, and gives its time as the receipt."""
    now = time.time()
    with Path(os.environ["BANK"]).open("a") as file:
        file.write(f"{run} {n} {idempotency_key} {os.getpid()} {now}\n")
    await asyncio.sleep(WAIT)
    return now


class Payments(Workflow):
    @step
    async def begin(self, ctx: Context, ev: StartEvent) -> Next:
        await ctx.store.set("run", ev.run)
        return Next(n=0, steps=ev.steps)

    @step
    async def pay(self, ctx: Context, ev: Next) -> Next | StopEvent:
        receipt = await ctx.call(bank, await ctx.store.get("run"), ev.n)
        await ctx.store.append("paid", (ev.n, receipt))
        if ev.n + 1 < ev.steps:
            return Next(n=ev.n + 1, steps=ev.steps)
        return StopEvent(result=await ctx.store.get("paid"))


payments = Payments(timeout=None)


class Cluster(ExitStack):
    def __init__(self, postgres, temporal, workers, concurrency, steps):
        from tests.cluster.commands import Command

        super().__init__()
        self.steps = steps
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.url, self.bank = postgres.new_database(), folder / "bank"
        self.journal = open_journal(self.url)
        words = ["worker", f"{__file__}:payments", "--concurrency", concurrency]
        words += ["--journal", self.url, "--temporal", temporal.address]
        env = os.environ | {"BANK": str(self.bank)}
        self.workers = [
            self.enter_context(Command(folder / f"{n}.log", *words, env=env))
            for n in range(workers)
        ]
        for worker in self.workers:
            worker.wait_for("Working on")

    async def accept(self, runs):
        for run in map(str, range(runs)):
            start = StartEvent(run=run, steps=self.steps)
            await hosting.accept(self.journal, payments, "payments", start, run)

    def wait_until_done(self, runs):
        while len(self.journal.list(status="completed", limit=int(runs) + 1)) < runs:
            assert not self.journal.list(status="failed"), "a run failed"
            time.sleep(0.25)

    def held_by(self, worker):
        running = self.journal.list(status="running")
        return {run.run_id for run in running if f" {worker.pid} " in (run.owner or "")}

    def requests(self):
        """For each run and step, the key, process and time of each request."""
        found = defaultdict(list)
        for line in self.bank.read_text().splitlines():
            run, n, key, pid, moment = line.split()
            found[run, int(n)].append((key, int(pid), float(moment)))
        return found

    def delays(self, runs, worker, since):
        """For each of the runs that has gone on elsewhere, how long that took."""
        later = defaultdict(list)
        for (run, _), requests in self.requests().items():
            if run in runs:
                later[run] += [t - since for _, pid, t in requests if pid != worker.pid]
        return [min(after) for times in later.values() if (after := [t for t in times if t > 0])]

    async def check(self, runs, thawed=None):
        """Gives how many calls were made again. A worker that froze just before it made a call
        makes it on thawing, with the same key; no other may repeat one that has returned."""
        requests, flow = self.requests(), Payments(journal=self.url)
        for run in map(str, range(runs)):
            paid = await flow.resume(run)
            assert [n for n, _ in paid] == list(range(self.steps)), f"run {run} stored {paid}"
            for n, receipt in paid:
                made = requests[run, n]
                assert len({key for key, _, _ in made}) == 1, f"run {run} changed a key: {made}"
                late = [pid for _, pid, moment in made if moment > receipt]
                assert late in ([], [thawed]), f"run {run} repeated call {n}: {made}"
        return sum(len(made) - 1 for made in requests.values())


def faults(postgres, temporal, runs, concurrency, steps):
    with Cluster(postgres, temporal, 3, concurrency, steps) as cluster:
        killed, frozen, _ = cluster.workers
        start = time.time()
        asyncio.run(cluster.accept(runs))

        def fail(worker, stop):
            while not cluster.held_by(worker):
                time.sleep(0.05)
            held, moment = cluster.held_by(worker), time.time()
            stop()
            return held | cluster.held_by(worker), worker, moment

        cluster.wait_until_done(runs * 0.1)
        death = fail(killed, killed.kill)
        cluster.wait_until_done(runs * 0.3)
        frost = fail(frozen, frozen.freeze)
        while cluster.held_by(frozen):
            time.sleep(0.25)
        frozen.thaw()
        cluster.wait_until_done(runs * 0.6)
        refused = frozen.log.read_text().count("was taken over")
        postgres.restart()
        cluster.wait_until_done(runs * 0.75)
        temporal.restart()
        cluster.wait_until_done(runs)
        print(f"{runs} runs of {steps} calls finished in {time.time() - start:.0f} s.")
        repeated = asyncio.run(cluster.check(runs, frozen.pid))
        print(f"Each effect is stored once; {repeated} cut-off calls were made again, by key.")
        print(
            f"The thawed worker had held {len(frost[0])} runs. It logged a refused write for "
            f"{refused}, and let the rest go when Temporal told it to."
        )
        for name, fault in (("killed", death), ("frozen", frost)):
            delays = cluster.delays(*fault)
            print(
                f"The {name} worker's {len(delays)} runs went on after {median(delays):.1f} s "
                f"(median; at worst {max(delays):.1f} s)."
            )


def scale(postgres, temporal, runs, concurrency, steps):
    seconds = {}
    for workers in (1, 4):
        with Cluster(postgres, temporal, workers, concurrency, steps) as cluster:
            start = time.time()
            asyncio.run(cluster.accept(runs))
            cluster.wait_until_done(runs)
            seconds[workers] = max(run.updated for run in cluster.journal.list()) - start
            asyncio.run(cluster.check(runs))
        print(
            f"{workers} x {concurrency} slots: {runs} runs of {steps} in {seconds[workers]:.1f} s"
        )
    print(f"Four workers are {seconds[1] / seconds[4]:.2f} times as fast as one.")


def main():
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.services import Postgres, Temporal

    parts = {"faults": (faults, 500, 20, 10), "scale": (scale, 40, 5, 40)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int)
    parser.add_argument("--concurrency", type=int, help="runs at once for each worker")
    parser.add_argument("--steps", type=int, help="in a run")
    options = parser.parse_args()
    measure, *defaults = parts[options.part]
    given = options.runs, options.concurrency, options.steps
    with Postgres() as postgres, Temporal() as temporal:
        measure(postgres, temporal, *(a or b for a, b in zip(given, defaults, strict=True)))


if __name__ == "__main__":
    main()
