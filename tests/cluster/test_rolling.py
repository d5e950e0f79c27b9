"""A deploy that replaces three workers one at a time, under runs that only one version can
drive."""

from collections import Counter

import httpx

from treadle import Runs

from ..services import free_port, until
from .test_cluster import Cluster

OLD = """
import os
from pathlib import Path
from treadle import *

def note(*words):
    with Path(os.environ["NOTES"], "effects").open("a") as file:
        print(*words, file=file)

class Flow(Workflow):
    @step
    async def approve(self, ctx: Context, ev: StartEvent) -> StopEvent:
        # the change
        await ctx.call(note, "asked", ctx.run_id)
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Go?"))
        await ctx.call(note, "paid", ctx.run_id)
        return StopEvent(result="old")
"""
NEW = (
    OLD.replace("@step", '@step(was="approve")')
    .replace("def approve", "def review")
    .replace("# the change", 'if ctx.patched("audit"): await ctx.call(note, "audited", ctx.run_id)')
    .replace('"old"', '"new"')
)


def test_a_rolling_deploy_over_three_workers_leaves_no_run_stuck(tmp_path, postgres_url, temporal):
    for name, source in (("old", OLD), ("new", NEW)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "app.py").write_text(source)
    runs, port = Runs(postgres_url), free_port()
    with Cluster(tmp_path, postgres_url, temporal.address) as cluster:

        def worker(version):
            return cluster.start("worker", f"{tmp_path / version}/app.py:Flow")

        def start(count):
            started = [cluster.run("Flow") for _ in range(count)]
            for run_id in started:
                cluster.parked(run_id)
            return started

        def finish(run_ids):
            for run_id in run_ids:
                cluster.answer(run_id, "yes")
            return {run_id: cluster.result(run_id) for run_id in run_ids}

        def stop(leaving):
            leaving.process.terminate()
            leaving.process.wait()

        trial = worker("new")  # it is rolled back, and leaves a run that old workers can't drive
        cluster.start("serve", f"{tmp_path}/old/app.py:Flow", "--port", port).wait_for("Serving")
        cluster.http = cluster.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}"))
        [ahead] = start(1)
        stop(trial)
        workers = [worker("old") for _ in range(3)]
        cluster.answer(ahead, "yes")
        until(lambda: any("can't go on here" in log.read_text() for log in tmp_path.glob("*.log")))
        waiting, ended = start(12), {}
        for _ in range(3):
            workers.append(worker("new"))
            workers[-1].wait_for("Working on")
            stop(workers.pop(0))
            waiting += start(12)
            ended |= finish(waiting[::2])
            waiting = waiting[1::2]
        ended |= finish(waiting)
        assert cluster.result(ahead) == "new"
    effects = Counter((tmp_path / "effects").read_text().splitlines())
    assert set(effects.values()) == {1} and len(ended) == 48
    assert all(f"paid {run_id}" in effects for run_id in ended)
    assert all(ended[run] == "new" for run in ended if f"audited {run}" in effects)
    assert runs.list(stuck=True) == []
