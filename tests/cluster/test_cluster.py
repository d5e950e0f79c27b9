"""A server and two workers as processes, on real Temporal and Postgres. The tests share them."""

import asyncio
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import httpx
import pytest
from temporalio.client import Client

from treadle import Caller, StartEvent, VectorStoreIndex
from treadle.cluster.dispatcher import TemporalDispatcher
from treadle.journal import open_journal
from treadle.runs.serving import hosting
from treadle.workflow.runtime import sessions

from ..services import free_port, until
from ..workflow.racing import Echo, race
from .commands import Command
from .flows import Diary

FLOWS = Path(__file__).with_name("flows.py")
EXAMPLE = Path(__file__).parents[2] / "examples" / "ingest_cluster.py"
NAMES = ("Gated", "Chat", "job", "Family", "Brittle", "Tree", "echo", "Diary")
TARGETS = [f"{FLOWS}:{name}" for name in NAMES]
TARGETS += [f"{EXAMPLE}:{name}" for name in ("ingest", "ingest_file")]
SLOTS = 2


class Cluster(ExitStack):
    def __init__(self, folder, url, temporal):
        super().__init__()
        self.folder, self.url, self.temporal, self.started = folder, url, temporal, 0
        self.env = os.environ | {"NOTES": str(folder), "DATABASE_URL": url}

    def start(self, *words, url=None):
        self.started += 1
        shared = ["--journal", url or self.url, "--temporal", self.temporal]
        log = self.folder / f"{self.started}.log"
        return self.enter_context(Command(log, *words, *shared, env=self.env))

    def worker(self):
        return self.start("worker", *TARGETS, "--concurrency", SLOTS)

    def post(self, path, **body):
        reply = self.http.post(path, json=body)
        assert reply.is_success, reply.text
        return reply.json()

    def run(self, name, **fields):
        return self.post(f"/workflows/{name}/runs", input=fields)["run_id"]

    def get(self, run_id):
        return self.http.get(f"/runs/{run_id}").json()

    def ended(self, run_id):
        until(lambda: self.get(run_id)["status"] not in ("running", "waiting"))
        return self.get(run_id)

    def result(self, run_id):
        run = self.ended(run_id)
        assert run["status"] == "completed", run
        return run["result"]

    def children(self, run_id):
        return open_journal(self.url).list(parent=run_id)[::-1]

    def parked(self, run_id):
        """Its questions, once no worker holds it."""
        info = open_journal(self.url).info
        until(lambda: (run := info(run_id)).status == "waiting" and not run.owner)
        return self.get(run_id)["questions"]

    def answer(self, run_id, response, **more):
        data = {"response": response, **more}
        self.post(f"/runs/{run_id}/events", type="HumanResponseEvent", data=data)

    def events(self, run_id):
        with self.http.stream("GET", f"/runs/{run_id}/events") as reply:
            for line in reply.iter_lines():
                if line.startswith("data:"):
                    yield json.loads(line.removeprefix("data:"))

    def touch(self, *names):
        for name in names:
            (self.folder / name).touch()

    def notes(self, topic):
        file = self.folder / topic
        return [line.split() for line in file.read_text().splitlines()] if file.exists() else []

    def holder(self, topic):
        """The worker that is in the first step of that `Gated` run."""
        [[pid]] = until(lambda: self.notes(f"{topic}.at"))
        return next(worker for worker in self.workers if worker.pid == int(pid))

    def replace(self, worker):
        self.workers[self.workers.index(worker)] = self.worker()


@pytest.fixture(scope="module")
def shared(tmp_path_factory, postgres, temporal):
    folder, port = tmp_path_factory.mktemp("cluster"), free_port()
    with Cluster(folder, postgres.new_database(), temporal.address) as cluster:
        cluster.workers = [cluster.worker(), cluster.worker()]
        cluster.start("serve", *TARGETS, "--port", port).wait_for("Serving")
        client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120)
        cluster.http = cluster.enter_context(client)
        yield cluster


@pytest.fixture
def cluster(shared):
    for worker in shared.workers:
        worker.wait_for("Working on")
    yield shared
    for log in sorted(shared.folder.glob("*.log")):
        print(log.name, log.read_text(), sep="\n")
        assert "src/treadle/" not in log.read_text()  # a step's traceback has only its own frames


def treadle(*words):
    command = [Path(sys.executable).with_name("treadle"), *words]
    return subprocess.run(command, capture_output=True, text=True)


def test_a_workers_run_streams_through_the_server_and_only_its_id_enters_temporal(cluster):
    run_id, seen = cluster.run("Chat", until="heard"), []
    for event in cluster.events(run_id):
        seen.append(event["type"])
        if event["type"] == "AgentStream":
            cluster.touch("heard")
        elif event["type"] == "InputRequiredEvent":
            cluster.parked(run_id)
            cluster.answer(run_id, "Loom")
    assert set(seen) == {"Progress", "AgentStream", "InputRequiredEvent", "StopEvent"}
    assert cluster.result(run_id) == "Hello, Loom"

    async def payloads():
        client = await Client.connect(cluster.temporal)
        listed = client.list_workflows(f"WorkflowId STARTS_WITH '{run_id}'").map_histories()
        return b"".join([e.SerializeToString() async for h in listed for e in h.events])

    stored = until(lambda: asyncio.run(payloads()))
    assert run_id.encode() in stored and b"Loom" not in stored and b"heard" not in stored


def test_a_parked_run_wakes_for_an_answer_from_the_command_line_or_at_its_deadline(cluster):
    hurried = cluster.run("job", ask="Now?", wait=3)
    patient = [cluster.run("job", ask="Later?") for _ in range(2 * SLOTS + 1)]
    assert all(map(cluster.parked, patient))
    assert treadle("runs", "respond", patient[0], "yes", "--journal", cluster.url).returncode == 0
    assert cluster.result(patient[0]) == "yes"
    assert cluster.result(hurried) == "no answer"


async def test_an_answer_sent_as_its_run_parks_is_never_lost(cluster):
    journal = open_journal(cluster.url)
    dispatcher = TemporalDispatcher(journal, ["echo"], cluster.temporal)
    await dispatcher.start()
    await race(journal, dispatcher.wake, runs=6, rounds=4, spread=0.06)
    await dispatcher.stop(0)


async def test_workers_leave_the_runs_of_other_names_and_other_journals(cluster, postgres_url):
    journals = {"job": open_journal(postgres_url), "other": open_journal(cluster.url)}
    dispatchers = []
    for name, journal in journals.items():
        dispatcher = TemporalDispatcher(journal, [name], cluster.temporal)
        await dispatcher.start()
        await hosting.accept(journal, Echo(), name, StartEvent(rounds=0, depth=0), f"{name}-1")
        await dispatcher.wake(f"{name}-1")
        dispatchers.append(dispatcher)
    cluster.post("/workflows/job/runs", input={"n": 5}, run_id="job-1")
    assert await asyncio.to_thread(cluster.result, "job-1") == 5
    await asyncio.gather(*(dispatcher.stop(0) for dispatcher in dispatchers))
    assert [len(j.read(f"{name}-1").commits) for name, j in journals.items()] == [1, 1]


def test_a_step_that_blocks_the_loop_is_not_taken_for_dead(cluster):
    assert cluster.result(cluster.run("job", topic="blocks", n=1, block=6)) == 1
    assert len(cluster.notes("blocks")) == 1


def test_children_spread_and_none_starts_twice_though_parents_outnumber_the_slots(cluster):
    jobs = [{"topic": "spread", "n": n, "sleep": 0.2} for n in range(15)]
    parents = [
        cluster.run("Family", jobs=jobs[n : n + 3], one_by_one=bool(n % 2)) for n in range(0, 15, 3)
    ]
    assert [n for parent in parents for n in cluster.result(parent)] == list(range(15))
    pids, numbers = zip(*cluster.notes("spread"), strict=True)
    assert sorted(map(int, numbers)) == list(range(15))
    assert len(set(pids)) == 2
    assert {child.served for parent in parents for child in cluster.children(parent)} == {"job"}


def test_an_equal_workflow_object_spreads_and_an_unserved_one_stays_with_its_parent(cluster):
    run_id = cluster.run("Tree", depth=2)
    assert cluster.result(run_id) == 4
    half, _ = cluster.children(run_id)
    quarter, _ = cluster.children(half.run_id)
    [leaf] = cluster.children(quarter.run_id)
    assert [run.served for run in (half, quarter, leaf)] == ["Tree", "Tree", None]


def test_a_childs_failure_is_raised_in_its_parent_and_a_retry_reopens_only_that_child(cluster):
    caught = cluster.run("Family", jobs=[{"topic": "caught", "fail": 9}, {"n": 2}], catch=True)
    jobs = [{"topic": "sound", "n": 1}, {"topic": "flaky", "n": 2, "fail": 1}]
    retried = cluster.run("Family", jobs=jobs)
    failed = cluster.run("Family", jobs=[{"topic": "broken", "fail": 9}])
    assert cluster.result(caught) == ["KeyError('no such part')", 2]
    assert cluster.result(retried) == [1, 2]
    assert "no such part" in cluster.ended(failed)["error"]
    tries = [len(cluster.notes(topic)) for topic in ("caught", "sound", "flaky", "broken")]
    assert tries == [1, 1, 2, 2]


def test_a_failed_parents_child_halts_until_the_parent_is_resumed(cluster):
    run_id = cluster.run("Brittle", topic="orphan")
    assert cluster.ended(run_id)["status"] == "failed"
    [child] = cluster.children(run_id)
    time.sleep(3)  # its worker looks each second, and then lets the running step finish
    cluster.touch("orphan.open", "orphan.end")
    assert run_id in until(lambda: cluster.get(child.run_id)["problem"])
    assert [text for _, text in cluster.notes("orphan")] == ["before"]
    cluster.touch("orphan.mended")
    cluster.post(f"/runs/{run_id}/resume")
    assert cluster.result(run_id) == cluster.result(child.run_id)
    assert [text for _, text in cluster.notes("orphan")] == ["before", "after"]


def test_childrens_questions_are_the_parents(cluster):
    relayed = cluster.run("Family", jobs=[{"ask": "Who?"}], relay=True)
    unnamed = cluster.run("Family", jobs=[{"ask": "Only?"}])
    run_id = cluster.run("Family", jobs=[{"ask": "a"}, {"ask": "b"}])
    for event in cluster.events(run_id):
        if event["type"] == "InputRequiredEvent":
            data = event["data"]
            cluster.answer(run_id, data["prefix"].upper(), question_id=data["question_id"])
    assert cluster.result(run_id) == ["A", "B"]
    until(lambda: cluster.parked(unnamed))
    cluster.answer(unnamed, "yes")
    assert cluster.result(unnamed) == ["yes"]
    streamed = ["Progress", "InputRequiredEvent", "StopEvent"]
    assert cluster.result(relayed) == [streamed, "from the parent"]


def test_cancelling_a_parent_cancels_its_children_and_a_cancelled_child_tells_its_parent(cluster):
    doomed = cluster.run("Family", jobs=[{"topic": "doomed", "sleep": 600}, {"ask": "Sure?"}])
    bereft = cluster.run("Family", jobs=[{"ask": "Sure?"}], catch=True)
    until(lambda: cluster.notes("doomed") and cluster.parked(doomed))
    cluster.post(f"/runs/{doomed}/cancel")
    until(lambda: [child.status for child in cluster.children(doomed)] == ["cancelled"] * 2)
    [child] = until(lambda: cluster.children(bereft))
    cluster.parked(child.run_id)
    cluster.parked(bereft)
    assert treadle("runs", "cancel", child.run_id, "--journal", cluster.url).returncode == 0
    assert cluster.result(bereft) == ["WorkflowCancelledByUser('The run was cancelled.')"]


async def test_a_sessions_turns_go_in_order_on_any_worker_and_know_their_caller(cluster):
    journal, ann = open_journal(cluster.url), Caller("ann", tenant="acme")
    sessions.open_session(journal, "days", "Diary", "Diary", "ann")
    events = [StartEvent(text=n, sleep=0.3 if n == 0 else 0) for n in range(4)]
    runs = [
        await hosting.accept(journal, Diary(), "Diary", event, caller=ann, session="days")
        for event in events
    ]
    assert cluster.result(runs[-1]) == [[n, "acme"] for n in range(4)]
    assert [child.caller for child in cluster.children(runs[0])] == ["ann"]


def test_a_killed_workers_run_goes_on_elsewhere(cluster):
    run_id = cluster.run("Gated", topic="killed")
    victim = cluster.holder("killed")
    victim.kill()
    cluster.replace(victim)
    cluster.touch("killed.open", "killed.end")
    before, *later = cluster.result(run_id)
    assert before == victim.pid and victim.pid not in later
    assert [text for _, text in cluster.notes("killed")] == ["before", "after"]


def test_a_thawed_workers_writes_are_refused(cluster):
    run_id = cluster.run("Gated", topic="frozen", blocks=True)
    victim = cluster.holder("frozen")
    victim.freeze()
    cluster.touch("frozen.open")
    until(lambda: len(cluster.notes("frozen")) == 2)
    victim.thaw()
    assert until(lambda: cluster.notes("frozen.refused")) == [[str(victim.pid)]]
    cluster.touch("frozen.end")
    before, *later = cluster.result(run_id)
    assert before == victim.pid and victim.pid not in later
    assert [text for _, text in cluster.notes("frozen")] == ["before", "after"]


def test_sigterm_lets_the_running_step_finish_and_the_next_runs_elsewhere(cluster):
    run_id = cluster.run("Gated", topic="stopped")
    leaver = cluster.holder("stopped")
    leaver.process.terminate()
    leaver.wait_for("Stopping")
    cluster.touch("stopped.open", "stopped.end")
    assert leaver.process.wait(60) == 0
    cluster.replace(leaver)
    before, finished, after = cluster.result(run_id)
    assert before == finished == leaver.pid != after


def test_the_example_indexes_a_folder_on_the_workers_and_as_a_script(cluster, postgres_url):
    folder = cluster.folder / "papers"
    folder.mkdir()
    (folder / "tides.txt").write_text("The moon pulls the sea up twice a day.")
    (folder / "looms.md").write_text("A pedal lifts the threads of the warp.")
    (folder / "torn.pdf").write_text("%PDF-1.7 and no more")
    run_id = cluster.run("ingest", folder=str(folder))
    env = os.environ | {"DATABASE_URL": postgres_url}
    script = subprocess.run([sys.executable, EXAMPLE, folder], env=env, capture_output=True)
    result = cluster.result(run_id)
    assert (result["indexed"], list(result["failed"])) == (2, [str(folder / "torn.pdf")])
    assert script.stdout.decode().strip() == str(result), script.stderr
    assert [child.served for child in cluster.children(run_id)] == ["ingest_file"] * 3
    for url in (cluster.url, postgres_url):
        index = VectorStoreIndex.open(url, index_id="documents")
        assert "moon" in index.as_retriever().retrieve("What causes tides?")[0].text


def test_a_worker_says_what_is_wrong_with_its_addresses(cluster, tmp_path):
    def complaint(journal, temporal):
        done = treadle("worker", f"{FLOWS}:job", "--journal", journal, "--temporal", temporal)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        return done.stderr

    assert "--journal postgresql://" in complaint(tmp_path / "runs.db", cluster.temporal)
    assert "Temporal can't be reached" in complaint(cluster.url, f"127.0.0.1:{free_port()}")
    assert "HOST:PORT" in complaint(cluster.url, "127.0.0.1")
    assert "nowhere" in complaint(cluster.url, f"{cluster.temporal}/nowhere")
