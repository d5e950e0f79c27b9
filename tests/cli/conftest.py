import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


class Command:
    """The installed `treadle`, run in a folder that holds `docs/`."""

    def __init__(self, cwd):
        self.cwd, self.started = cwd, []
        self.program = [Path(sys.executable).with_name("treadle")]
        self.env = {**os.environ, "TREADLE_HOME": str(cwd / "home")}

    def start(self, *arguments, **env):
        process = subprocess.Popen(
            [*self.program, *arguments],
            cwd=self.cwd,
            env=self.env | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )
        self.started.append(process)
        return process

    @staticmethod
    def read_until(process, text):
        """What a started command writes to stderr, up to `text`."""
        seen = ""
        while not seen.endswith(text):
            character = process.stderr.read(1)
            assert character, seen
            seen += character
        return seen

    def __call__(self, *arguments, stdin="", code=0, **env):
        process = self.start(*arguments, **env)
        stdout, stderr = process.communicate(stdin)
        assert process.returncode == code, stderr
        assert "Traceback" not in stderr
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)


@pytest.fixture
def treadle(tmp_path):
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/coast.md").write_text(
        "# Coast\n\nThe Skerry lighthouse was built in 1871. It is painted red."
    )
    (tmp_path / "docs/bread.txt").write_text("Yeast makes dough rise.")
    command = Command(tmp_path)
    yield command
    for process in command.started:
        with process:
            process.kill()


class StandIn:
    """Sets what the pack in stand_in.py replies, and tells what it was asked."""

    def __init__(self, cwd):
        self.cwd = cwd
        self.replies({})

    def replies(self, by_question):
        (self.cwd / "replies.json").write_text(json.dumps(by_question))

    @property
    def asked(self):
        log = self.cwd / "asked.jsonl"
        return list(map(json.loads, log.read_text().splitlines())) if log.exists() else []


@pytest.fixture
def pack(treadle):
    treadle.program = [sys.executable, Path(__file__).with_name("stand_in.py")]
    treadle.env |= {"TREADLE_MODEL": "openai:never-called", "OPENAI_API_KEY": "none"}
    return StandIn(treadle.cwd)
