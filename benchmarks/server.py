"""`treadle serve` under strain: killed while it works, and holding many runs that wait.

    python benchmarks/server.py kills [--runs 2000] [--kills 3]
    python benchmarks/server.py waiting [--runs 100000] [--driven 3000]

`kills` starts orders over HTTP and kills the server with `kill -9` as they go. Each order charges a
bank, a file that notes every request, and the journal is then checked against that file.

`waiting` starts runs that ask a question, and measures the server's memory and a page of
`GET /runs`. Runs beyond `--driven` are copies of a stored one; `--driven 100000` drives them all.
"""

import argparse
import json
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from pathlib import Path

import psutil

from treadle import (
    Context,
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.journal import open_journal
from treadle.runs import history

CHARGES, CLIENTS, PATIENCE = 3, 16, 600


class Instalment(Event):
    number: int


def charge(bank: str, order: str, idempotency_key: str) -> str:
    """A kill can cut a `write` short, so each note starts a new line."""
    receipt = os.urandom(8).hex()
    with Path(bank).open("a") as file:
        file.write("\n" + json.dumps([order, idempotency_key, receipt]))
    return receipt


class Orders(Workflow):
    @step
    async def place(self, ctx: Context, ev: StartEvent) -> Instalment:
        await ctx.store.set("order", [ev.bank, ev.order])
        return Instalment(number=1)

    @step
    async def pay(self, ctx: Context, ev: Instalment) -> Instalment | StopEvent:
        await ctx.store.append("begun", ev.number)
        ctx.write_event_to_stream(ev)
        receipt = await ctx.call(charge, *await ctx.store.get("order"))
        await ctx.store.append("receipts", receipt)
        return Instalment(number=ev.number + 1) if ev.number < CHARGES else StopEvent()


class Approvals(Workflow):
    @step
    async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
        question = InputRequiredEvent(prefix="Approve it?")
        answer = await ctx.wait_for_event(HumanResponseEvent, question, timeout=7 * 86400)
        return StopEvent(result=answer.response)


orders, approvals = Orders(timeout=None), Approvals(timeout=None)


class Server:
    def __init__(self, folder: Path) -> None:
        self.path = folder / "runs.db"
        self.journal = open_journal(self.path)
        self.start()

    def start(self) -> None:
        targets = [f"{__file__}:orders", f"{__file__}:approvals"]
        command = [Path(sys.executable).with_name("treadle"), "serve", *targets, "--port", "0"]
        environment = {name: value for name, value in os.environ.items() if name != "TREADLE_TOKEN"}
        self.process = subprocess.Popen(
            [*command, "--journal", self.path], stdout=subprocess.PIPE, text=True, env=environment
        )
        self.port = int(self.process.stdout.readline().strip(" /\n").rpartition(":")[2])

    def kill(self) -> None:
        self.port = None
        self.process.kill()
        self.process.communicate()

    def request(self, path: str, body: object = None) -> dict:
        """Repeated until it is answered, as a client that gave its run an id safely can."""

        def attempt() -> dict | None:
            if (port := self.port) is None:
                return None
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body))
            try:
                with closing(HTTPConnection("127.0.0.1", port, timeout=PATIENCE)) as connection:
                    connection.request(method, path, data, {"Content-Type": "application/json"})
                    response = connection.getresponse()
                    reply = json.loads(response.read())
            except (OSError, HTTPException, ValueError):
                return None
            assert response.status in (200, 202, 429), reply
            return None if response.status == 429 else reply

        return until(attempt)

    def count(self, status: str) -> int:
        with closing(sqlite3.connect(self.path, 30)) as db:
            return db.execute("SELECT count(*) FROM runs WHERE status = ?", (status,)).fetchone()[0]

    def megabytes(self) -> float:
        return psutil.Process(self.process.pid).memory_info().rss / 1e6


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (found := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Nothing came of waiting {PATIENCE} s.")
        time.sleep(0.02)
    return found


def kills(server: Server, options: argparse.Namespace) -> bool:
    runs, bank, began = options.runs, server.path.with_name("bank"), time.monotonic()

    def order(number: int) -> None:
        given = {"bank": str(bank), "order": f"o{number}"}
        server.request("/workflows/orders/runs", {"run_id": f"o{number}", "input": given})

    with server.journal.hold(), ThreadPoolExecutor(CLIENTS) as clients:
        placed = clients.map(order, range(runs))
        for kill in range(1, options.kills + 1):
            share = runs * kill // (options.kills + 2)
            until(lambda share=share: server.count("completed") >= share)
            server.kill()
            print(f"Killed with {server.count('running'):,} accepted runs unfinished.")
            server.start()
        list(placed)
        until(lambda: not server.count("running"))
        seconds = time.monotonic() - began
        receipts = defaultdict(lambda: defaultdict(list))
        for line in bank.read_text().splitlines():
            if line.endswith("]"):
                run_id, key, receipt = json.loads(line)
                receipts[run_id][key].append(receipt)
        wrong = [n for n in range(runs) if not is_right(server, f"o{n}", receipts[f"o{n}"])]
    repeated = sum(len(given) - 1 for keys in receipts.values() for given in keys.values())
    print(f"{server.count('completed'):,} of {runs:,} runs finished, in {seconds:.1f} s.")
    print(f"Runs with an effect lost or doubled: {len(wrong)}")
    print(f"Calls cut off by a kill, and made again with the same key: {repeated}")
    return not wrong


def is_right(server: Server, run_id: str, receipts: dict[str, list[str]]) -> bool:
    """A call that was made again after it was journalled would leave a later receipt."""
    state = history.state_of(server.journal, run_id)
    return (
        (state.status, state.streamed, len(receipts)) == ("completed", CHARGES + 1, CHARGES)
        and state.store.values["begun"] == list(range(1, CHARGES + 1))
        and state.store.values["receipts"] == [given[-1] for given in receipts.values()]
    )


def waiting(server: Server, options: argparse.Namespace) -> bool:
    runs, driven = options.runs, min(options.driven, options.runs)
    few = min(1000, driven)

    def drive(first: int, last: int) -> None:
        path = "/workflows/approvals/runs"
        bodies = ({"run_id": f"a{n}", "input": {}} for n in range(first, last))
        with ThreadPoolExecutor(CLIENTS) as clients:
            list(clients.map(lambda body: server.request(path, body), bodies))
        until(lambda: not server.journal.backlog(["approvals"], time.time()))

    def report(count: int) -> None:
        pages = ("/runs?limit=50", "/runs?limit=50&status=waiting", "/runs?limit=50&status=failed")
        times = " ".join(f"{milliseconds(server, page):8.1f}" for page in pages)
        print(f"{count:>12,} {server.megabytes() - empty:9.1f} {times}")

    server.request("/runs")
    empty = server.megabytes()
    print(f"The server takes {empty:.0f} MB with no runs. Pages of runs are timed in ms.")
    print(f"{'waiting runs':>12} {'added MB':>9} {'any':>8} {'waiting':>8} {'failed':>8}")
    drive(0, few)
    report(few)
    if driven > few:
        drive(few, driven)
        report(driven)
    if runs > driven:
        copy_rows(server.path, driven, runs)
        report(runs)
        print(f"{driven:,} runs were driven by the server; the rest are copies of stored rows.")
    added, last = server.megabytes() - empty, f"/runs/a{runs - 1}"
    answer = {"type": "HumanResponseEvent", "data": {"response": "yes"}}
    began = time.monotonic()
    server.request(f"{last}/events", answer)
    until(lambda: server.request(last)["result"] == "yes")
    print(f"The last run finished {(time.monotonic() - began) * 1000:.0f} ms after its answer.")
    return added < 50 and server.count("waiting") == runs - 1


def milliseconds(server: Server, path: str) -> float:
    times = []
    for _ in range(50):
        began = time.perf_counter()
        server.request(path)
        times.append(time.perf_counter() - began)
    return statistics.median(times) * 1000


def copy_rows(path: Path, first: int, last: int) -> None:
    with closing(sqlite3.connect(path, 30)) as db, db:
        model = db.execute("SELECT * FROM runs WHERE number = 1").fetchone()[2:]
        commits = db.execute("SELECT id & 0xFFFFFFFF, crc, data FROM commits WHERE id >> 32 = 1")
        commits, add = commits.fetchall(), f"INSERT INTO runs VALUES (NULL, ?{', ?' * len(model)})"
        for n in range(first, last):
            number = db.execute(add, (f"a{n}", *model)).lastrowid
            rows = [(number << 32 | place, crc, data) for place, crc, data in commits]
            db.executemany("INSERT INTO commits VALUES (?, ?, ?)", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parts = parser.add_subparsers(required=True)
    part = parts.add_parser("kills")
    part.set_defaults(measure=kills)
    part.add_argument("--runs", type=int, default=2000)
    part.add_argument("--kills", type=int, default=3)
    part = parts.add_parser("waiting")
    part.set_defaults(measure=waiting)
    part.add_argument("--runs", type=int, default=100_000)
    part.add_argument("--driven", type=int, default=3000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        try:
            sys.exit(0 if options.measure(server, options) else 1)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
