"""Runs in real processes that are killed, interrupted, frozen, raced or short of disk."""

import signal
import subprocess
import sys
import textwrap
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from treadle.journal import open_journal
from treadle.workflow.effects.mail import named_event_message

pytestmark = pytest.mark.timeout(120)

PRELUDE = """
import asyncio, os, signal, sys, time
from pathlib import Path
from treadle import Context, Event, HumanResponseEvent, InputRequiredEvent, StartEvent, StopEvent
from treadle import TreadleError, Workflow, step

class Item(Event):
    pass

def note(text):
    with open("notes", "a") as file:
        print(text, file=file)
    return text

def die_once(name="died"):
    if not Path(name).exists():
        Path(name).touch()
        os.kill(os.getpid(), signal.SIGKILL)

def say(text):
    print(text, flush=True)
"""

MAIN = """
async def main():
    try:
        handler = Flow(journal="runs.db").run(run_id="r")
        async for event in handler.stream_events():
            if isinstance(event, InputRequiredEvent):
                say("asked")
        say(await handler)
    except (TreadleError, TimeoutError) as error:
        say(f"{type(error).__name__}: {error}")

asyncio.run(main())
"""

ASKING = """
    class Flow(Workflow):
        @step
        async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
            await ctx.store.append("log", "before")
            answer = await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent())
            await ctx.call(note, answer.response)
            return StopEvent(ctx.store["log"])
"""


class Program:
    """A script that defines `Flow`, and the processes that run it in one folder."""

    def __init__(self, folder, cleanup):
        self.folder, self.cleanup = folder, cleanup
        self.journal = open_journal(folder / "runs.db")

    def write(self, *parts):
        (self.folder / "flow.py").write_text(PRELUDE + "".join(map(textwrap.dedent, parts)) + MAIN)

    def start(self, *args):
        command = [sys.executable, "-W", "error::RuntimeWarning", "flow.py", *args]
        process = subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, text=True)
        self.cleanup.enter_context(process)
        self.cleanup.callback(process.kill)
        return process

    def until_asked(self, *args):
        process = self.start(*args)
        assert process.stdout.readline() == "asked\n"
        return process

    def run(self, *args):
        return last_line(self.start(*args))

    def run_to_its_death(self):
        assert self.start().wait() == -signal.SIGKILL

    def answer(self, response="yes"):
        self.journal.deliver("r", named_event_message("HumanResponseEvent", {"response": response}))

    @property
    def notes(self):
        return (self.folder / "notes").read_text().splitlines()


def last_line(process):
    output = process.stdout.read()
    assert process.wait() == 0
    return output.splitlines()[-1]


@pytest.fixture
def program(tmp_path):
    with ExitStack() as cleanup:
        yield Program(tmp_path, cleanup)


def test_a_write_and_a_send_before_a_kill_happen_once(program):
    program.write("""
        class Flow(Workflow):
            @step
            async def add(self, ctx: Context, ev: StartEvent) -> Item | StopEvent:
                await ctx.store.set("count", await ctx.store.get("count", 0) + 1)
                ctx.send_event(Item())
                die_once()
                await asyncio.sleep(0.05)
                return StopEvent((ctx.store["count"], ctx.store["handled"]))

            @step
            async def handle(self, ctx: Context, ev: Item) -> StopEvent | None:
                await ctx.store.append("handled", "item")
    """)
    program.run_to_its_death()
    assert program.run() == "(1, ['item'])"


def test_a_call_cut_off_by_a_kill_is_made_again_with_its_key(program):
    program.write("""
        def charge(idempotency_key):
            note(idempotency_key)
            die_once()

        class Flow(Workflow):
            @step
            async def pay(self, ctx: Context, ev: StartEvent) -> StopEvent:
                await ctx.call(note, "reserved")
                await ctx.call(charge)
                return StopEvent("paid")
    """)
    program.run_to_its_death()
    assert program.run() == "paid"
    reserved, key, again = program.notes
    assert (reserved, again) == ("reserved", key)


def test_no_finished_model_call_of_a_step_or_its_agent_is_repeated(program):
    program.write("""
        from treadle import FunctionAgent
        from treadle.testing import ScriptedLLM, call

        def reply(messages):
            said = note(messages[-1].content)
            return {"Plan.": "Look.", "Look.": call("look"), "seen": "Found."}[said]

        def look() -> str:
            "Look around."
            die_once()
            return "seen"

        llm = ScriptedLLM(reply)

        class Flow(Workflow):
            @step
            async def both(self, ev: StartEvent) -> StopEvent:
                plan = llm.complete("Plan.").text
                output = await FunctionAgent(tools=[look], llm=llm).run(plan)
                die_once("died again")
                return StopEvent(str(output))
    """)
    program.run_to_its_death()
    program.run_to_its_death()
    assert program.run() == "Found."
    assert program.notes == ["Plan.", "Look.", "seen"]


def test_a_wait_whose_deadline_passes_while_the_process_is_dead_times_out(program):
    program.write("""
        class Flow(Workflow):
            @step
            async def ask(self, ctx: Context, ev: StartEvent) -> StopEvent:
                asyncio.get_running_loop().call_soon(die_once)
                await ctx.wait_for_event(HumanResponseEvent, timeout=0.3)
                return StopEvent("answered")
    """)
    program.run_to_its_death()
    time.sleep(0.3)
    program.answer("too late")
    assert program.run().startswith("TimeoutError: No HumanResponseEvent came in time")


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_a_waiting_run_outlasts_its_process_and_takes_an_answer_from_another(program, stop):
    program.write(ASKING)
    first = program.until_asked()
    first.send_signal(stop)
    assert first.wait() == -stop
    info = program.journal.info("r")
    assert (info.status, info.owner) == ("waiting", None)
    second = program.until_asked()
    program.answer()
    assert last_line(second) == "['before']"
    assert program.notes == ["yes"]


def test_ctrl_c_in_a_busy_step_suspends_the_run(program):
    program.write("""
        class Flow(Workflow):
            @step
            async def work(self, ctx: Context, ev: StartEvent) -> StopEvent:
                await ctx.call(note, "once")
                if sys.argv[1:]:
                    say("asked")
                    await asyncio.sleep(100)
                return StopEvent("done")
    """)
    first = program.until_asked("slowly")
    first.send_signal(signal.SIGINT)
    assert first.wait() == -signal.SIGINT
    assert program.run() == "done"
    assert program.notes == ["once"]


@pytest.mark.parametrize("is_new", [True, False])
def test_of_processes_that_take_up_one_run_at_once_one_drives_it(program, is_new):
    program.write(ASKING, 'say("ready")\nwhile not Path("go").exists():\n    time.sleep(0.001)\n')
    go = program.folder / "go"
    if not is_new:
        go.touch()
        first = program.start()
        assert [first.stdout.readline() for _ in range(2)] == ["ready\n", "asked\n"]
        first.kill()
        first.wait()
        go.unlink()
    racers = [program.start() for _ in range(3)]
    assert [racer.stdout.readline() for racer in racers] == ["ready\n"] * 3
    go.touch()
    said = {racer: racer.stdout.readline() for racer in racers}
    [winner] = [racer for racer in racers if said[racer] == "asked\n"]
    told = f"RunOwnedError: Run 'r' is owned by process {winner.pid} "
    assert sum(line.startswith(told) for line in said.values()) == 2
    program.answer()
    assert last_line(winner) == "['before']"
    assert program.notes == ["yes"]


SHORT_LEASE = """
    from treadle.journal import ownership
    ownership.LEASE_SECONDS = 1.5
"""


def test_a_frozen_owner_is_replaced_and_does_nothing_when_it_thaws(program):
    program.write(
        SHORT_LEASE,
        """
        class Flow(Workflow):
            @step
            async def pay(self, ctx: Context, ev: StartEvent) -> StopEvent:
                if sys.argv[1:]:
                    say("asked")
                    os.kill(os.getpid(), signal.SIGSTOP)
                return StopEvent(await ctx.call(note, "paid"))
        """,
    )
    frozen = program.until_asked("freeze")
    while program.journal.info("r").owner:
        time.sleep(0.05)
    assert program.run() == "paid"
    frozen.send_signal(signal.SIGCONT)
    assert last_line(frozen).startswith("RunOwnedError: Run 'r' was taken over")
    assert program.notes == ["paid"]


def test_the_lease_is_renewed_while_a_sync_call_blocks_the_loop(program):
    program.write(
        SHORT_LEASE,
        """
        class Flow(Workflow):
            @step
            async def block(self, ev: StartEvent) -> StopEvent:
                say("asked")
                time.sleep(100)
        """,
    )
    owner = program.until_asked()
    time.sleep(2)
    assert program.run().startswith(f"RunOwnedError: Run 'r' is owned by process {owner.pid} ")


@pytest.mark.parametrize("limit", [1_000, 300_000])
def test_a_full_disk_is_a_clear_error_and_the_run_resumes_once_there_is_room(program, limit):
    program.write("""
        import resource

        if sys.argv[1:]:
            signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[1]),) * 2)

        class Flow(Workflow):
            @step
            async def grow(self, ctx: Context, ev: StartEvent | Item) -> Item | StopEvent:
                n = await ctx.store.update("n", lambda n: n + 1, default=0)
                await ctx.store.append("log", (n, "x" * 10_000))
                if n < 100:
                    return Item()
                return StopEvent([n for n, _ in ctx.store["log"]] == list(range(1, 101)))
    """)
    error = program.run(str(limit))
    assert error.startswith("JournalError") and "the disk has room" in error
    if limit > 1_000:
        assert len(program.journal.read("r").commits) > 3
    assert program.run() == "True"


def test_a_short_soak_loses_and_doubles_nothing():
    soak = Path(__file__).parents[2] / "benchmarks" / "soak.py"
    output = subprocess.check_output([sys.executable, soak, "--kills", "5"], text=True)
    assert {"kills: 5", "lost: 0", "doubled: 0"} <= set(output.splitlines())
