"""`treadle serve`, as a process."""

import signal
import subprocess
import sys

import httpx2
import pytest

from ..cli.conftest import Command
from ..services import until

APP = """
import time
from pathlib import Path
from treadle import Event, FunctionAgent, StartEvent, StopEvent, Workflow, step
from treadle.testing import ScriptedLLM

class Packed(Event):
    pass

class Shipping(Workflow):
    @step
    def pack(self, ev: StartEvent) -> Packed:
        with open("log", "a") as log:
            log.write("pack ")
        while not Path("go").exists():
            time.sleep(0.01)
        return Packed()

    @step
    async def ship(self, ev: Packed) -> StopEvent:
        with open("log", "a") as log:
            log.write("ship")
        return StopEvent("sent")

agent = FunctionAgent(llm=ScriptedLLM(["Hello."]))
"""


@pytest.fixture
def treadle(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    yield (command := Command(tmp_path))
    for process in command.started:
        process.kill()
        process.communicate()


def serve(treadle, *arguments):
    process = treadle.start("serve", "app.py:Shipping", *arguments, "--port", "0")
    line = process.stdout.readline()
    assert line.startswith("Serving Shipping"), process.stderr.read()
    return process, line.split()[-1]


def test_sigterm_lets_a_step_finish_and_a_restart_does_the_rest(treadle, tmp_path):
    process, url = serve(treadle)
    httpx2.post(f"{url}/workflows/Shipping/runs", json={"run_id": "s"}).raise_for_status()
    until((log := tmp_path / "log").exists)
    process.terminate()
    until(lambda: httpx2.get(f"{url}/health").status_code == 503)
    (tmp_path / "go").touch()
    assert (process.wait(), log.read_text()) == (0, "pack ")
    assert "Traceback" not in process.stderr.read()

    process, url = serve(treadle, "app.py:agent")
    assert httpx2.get(f"{url}/runs/s?wait=50", timeout=60).json()["result"] == "sent"
    assert log.read_text() == "pack ship"
    reply = httpx2.post(
        f"{url}/workflows/agent/run", json={"input": {"user_msg": "Hi"}}, timeout=60
    )
    assert reply.json()["result"]["text"] == "Hello."
    taken = treadle("serve", "app.py:Shipping", "--port", url.rpartition(":")[2], code=1)
    assert "Choose another host or port" in taken.stderr


def test_ctrl_c_waits_no_longer_than_the_grace_and_closes_streams(treadle, tmp_path):
    process, url = serve(treadle, "--grace", "0.2")
    httpx2.post(f"{url}/workflows/Shipping/runs", json={"run_id": "s"}).raise_for_status()
    until((tmp_path / "log").exists)
    with httpx2.stream("GET", f"{url}/runs/s/events", timeout=60) as stream:
        process.send_signal(signal.SIGINT)
        assert stream.read() == b""
    assert process.wait() == 130
    assert process.stderr.read().splitlines()[1].startswith("Stopped.")


def test_the_extra_is_asked_for_only_when_a_server_is_made():
    program = (
        "import sys; sys.modules['fastapi'] = sys.modules['uvicorn'] = None\n"
        "from treadle import RemoteHandler, ServedRun, WorkflowClient, WorkflowServer\n"
        "print('imported'); WorkflowServer()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "imported\n" and "'serve' extra" in done.stderr
