import json
import signal
from pathlib import Path

import pytest

ORDERS = f"{Path(__file__).parents[2] / 'examples/orders.py'}:Orders"
ORDER = ("run", ORDERS, "--input", '{"item": "loom", "price": 120}', "--run-id", "o1")

FLOWS = """
import asyncio, pathlib, pydantic, threading
from treadle import *

class Echo(Workflow):
    @step
    async def echo(self, ctx: Context, ev: StartEvent) -> StopEvent:
        print("noise")
        ctx.write_event_to_stream(Event(note="halfway"))
        return StopEvent(result=ev.get("value"))

own = Echo(journal="own.db")

def agent():
    from treadle.testing import ScriptedLLM, call
    def add(a: int, b: int) -> int:
        "Add."
        return a + b
    return FunctionAgent(tools=[add], llm=ScriptedLLM([call("add", a=1, b=2), "It is 3."]))

class Tally(pydantic.BaseModel):
    count: int = 0

def counting():
    from treadle.testing import ScriptedLLM
    return FunctionAgent(llm=ScriptedLLM(["Hello."]), state_schema=Tally)

def needy(llm): ...

class Fragile(Workflow):
    @step
    def read(self, ev: StartEvent) -> StopEvent:
        return StopEvent(result=pathlib.Path("needed.txt").read_text())

class Stuck(Workflow):
    @step
    def block(self, ctx: Context, ev: StartEvent) -> StopEvent:
        if not pathlib.Path("go").exists():
            print("blocked", flush=True)
            threading.Event().wait()
        return StopEvent(result="free")

class Timer(Workflow):
    @step
    async def pause(self, ctx: Context, ev: StartEvent) -> StopEvent:
        try:
            await ctx.wait_for_event(Event, timeout=0.4)
        except TimeoutError:
            return StopEvent(result="nothing came")
"""


@pytest.fixture(autouse=True)
def flows(tmp_path):
    (tmp_path / "flows.py").write_text(FLOWS)


def test_the_example_asks_at_the_terminal_and_charges_once(treadle):
    first = treadle(*ORDER, stdin="yes\n")
    assert first.stderr.startswith("Run o1\nBuy a loom for 120? ")
    assert first.stdout.startswith("Shipped a loom for 120 (receipt-")
    again = treadle(*ORDER)
    assert again.stdout == first.stdout
    assert "Charging" in first.stderr
    assert "Charging" not in again.stderr


def test_with_no_one_to_ask_the_run_waits_and_is_answered_later(treadle):
    left = treadle(*ORDER, "--journal", "j.db", "--json", code=1)
    [question] = json.loads(left.stdout)["questions"]
    assert f"treadle runs respond o1 ANSWER --question {question['id']} --journal" in left.stderr
    assert "waiting (until resumed)" in treadle("runs", "list", "--journal", "j.db").stdout
    assert "Buy a loom for 120?" in treadle("runs", "show", "o1", "--journal", "j.db").stdout
    assert "runs resume o1" in treadle("runs", "respond", "o1", "no", "--journal", "j.db").stderr
    assert treadle("runs", "resume", "o1", ORDERS, "--journal", "j.db").stdout == "Declined.\n"


def test_an_answer_from_another_process_ends_the_prompt(treadle):
    process = treadle.start(*ORDER)
    treadle.read_until(process, "120? ")
    assert "is owned by" in treadle("runs", "resume", "o1", ORDERS, code=1).stderr
    assert "is owned by" in treadle("runs", "prune", "o1", code=1).stderr
    treadle("runs", "respond", "o1", "yes")
    assert process.wait() == 0
    assert process.stdout.read().startswith("Shipped")


def test_cancelling_a_driven_run_ends_its_command(treadle):
    process = treadle.start("run", "flows.py:Stuck", "--run-id", "s")
    treadle.read_until(process, "blocked")
    assert json.loads(treadle("runs", "cancel", "s", "--json").stdout) == {"cancelled": ["s"]}
    assert process.wait() == 1
    assert "Run s was cancelled." in process.stderr.read()


def test_ctrl_c_leaves_a_blocked_thread_and_says_how_to_resume(treadle, tmp_path):
    process = treadle.start("run", "flows.py:Stuck", "--run-id", "s")
    treadle.read_until(process, "blocked")
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130
    assert "To continue: treadle runs resume s flows.py:Stuck\n" in process.stderr.read()
    (tmp_path / "go").touch()
    assert treadle("runs", "resume", "s", "flows.py:Stuck").stdout == "free\n"


def test_a_wait_that_asks_no_one_is_sat_out(treadle):
    assert treadle("run", "flows.py:Timer").stdout == "nothing came\n"


def test_only_the_result_is_on_stdout_and_it_cannot_steer_the_terminal(treadle):
    done = treadle("run", "flows:Echo", "--input", '{"value": "\\u001b[2J[red]"}')
    assert done.stdout == "\\x1b[2J[red]\n"
    assert "noise" in done.stderr
    assert "halfway" in done.stderr


def test_a_workflow_keeps_its_own_journal(treadle, tmp_path):
    done = treadle("run", "flows.py:own", "--input", '{"value": {"a": [1]}}')
    assert json.loads(done.stdout) == {"a": [1]}
    assert treadle("runs", "list", "--json").stdout == "[]\n"
    assert (tmp_path / "own.db").exists()
    assert not (tmp_path / "home").exists()


def test_an_agent_from_a_factory(treadle):
    done = treadle("run", "flows.py:agent", "--input", '{"user_msg": "1 + 2?"}')
    assert done.stdout == "It is 3.\n"
    assert "calls add(a=1, b=2)" in done.stderr
    run_id = done.stderr.split()[1]
    shown = treadle("runs", "show", run_id).stdout
    assert "add(a=1, b=2) gave '3'" in shown and "AgentProgress" not in shown
    stored = json.loads(treadle("runs", "show", run_id, "--json").stdout)
    assert (stored["result_type"], stored["result"]["text"]) == ("AgentOutput", "It is 3.")


def test_a_fork_of_an_agent_keeps_to_its_state_schema(treadle):
    treadle("run", "flows.py:counting", "--input", '{"user_msg": "Hi"}', "--run-id", "c")
    fork = ("runs", "fork", "c", "flows.py:counting", "--after", "1", "--set")
    assert "can't be 'many'" in treadle(*fork, "state.count=many", code=1).stderr
    assert "is not JSON" in treadle(*fork, "state={count:2}", code=1).stderr


def test_a_failed_step_shows_the_users_line_and_can_be_resumed(treadle, tmp_path):
    process = treadle.start("run", "flows.py:Fragile", "--run-id", "f")
    _, stderr = process.communicate()
    assert process.returncode == 1
    assert "failed in step 'read'" in stderr
    assert 'Path("needed.txt").read_text()' in stderr
    assert stderr.count('  File "') == 1
    (tmp_path / "needed.txt").write_text("found")
    assert treadle("runs", "resume", "f", "flows.py:Fragile").stdout == "found\n"


def test_fork_show_draw_and_prune(treadle, tmp_path):
    treadle(*ORDER, stdin="yes\n")
    fork = ("runs", "fork", "o1", ORDERS, "--before", "2", "--run-id", "o2")
    assert "loom for 99" in treadle(*fork, "--set", "order.price=99").stdout
    shown = json.loads(treadle("runs", "show", "o2", "--json").stdout)
    assert [step["step"] for step in shown["steps"]] == ["pay", "ship"]
    assert shown["state"] == {"order": {"item": "loom", "price": 99}}
    treadle("draw", ORDERS, "--run-id", "o1", "--output", "o1.svg")
    assert "Orders, run o1" in (tmp_path / "o1.svg").read_text()
    assert treadle("runs", "prune", "--older-than", "0s").stdout == "Erased o2.\nErased o1.\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run flows.py", "is not FILE_OR_MODULE:NAME"),
        ("run nope.py:Echo", "There is no file nope.py"),
        ("run nope:Echo", "There is no module 'nope'"),
        ("run flows.py:Eco", "Did you mean 'Echo'?"),
        ("run flows.py:needy", "needs arguments (llm)"),
        ("run flows.py:pathlib", "Name a workflow"),
        ("run broken.py:Echo", "broken.py, line 2: ModuleNotFoundError"),
        ("run flows.py:Echo --input {a:1}", "--input is not JSON"),
        ('run flows.py:agent --input {"message":1}', "unexpected keyword argument 'message'"),
        ("runs show x", "There is no journal"),
        ("runs list --journal none.db", "There is no journal"),
        ("runs prune --older-than soon", "such as 30d"),
        ("draw flows.py:Echo --output graph.png", "must end in .svg"),
    ],
)
def test_bad_input_gets_one_message_and_makes_no_journal(treadle, tmp_path, arguments, message):
    (tmp_path / "broken.py").write_text("import json\nimport not_installed\n")
    [line] = treadle(*arguments.split(), code=1).stderr.splitlines()
    assert message in line
    assert not list(tmp_path.rglob("*.db"))
