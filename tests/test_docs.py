"""Runs every example in the README and docs/.

A page's Python blocks run in order as one script, in a folder that holds examples/ and a part of
docs/. A block that starts with `# NAME.py` is saved as that file instead. Then each `treadle` or
`curl` line of its shell blocks runs there; one that ends in `&` runs until the page ends.

A page that names DATABASE_URL or TEMPORAL_ADDRESS gets a real server in that variable. The number
after a `--port` is swapped for a free one, all over the page.
"""

import os
import re
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from .services import free_port, until

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), ROOT / "docs/api/README.md"]
RUN_WITH_AWAIT = """
import ast, asyncio, sys
code = compile(open(sys.argv[1]).read(), sys.argv[1], "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
if (coroutine := eval(code, globals())) is not None:
    asyncio.run(coroutine)
"""


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


def commands(text):
    lines = "".join(blocks(text, "sh")).replace("\\\n", " ").splitlines()
    lines = [line.removeprefix("uv run ") for line in lines]
    return [line for line in lines if line.startswith(("treadle ", "curl "))]


def has_examples(page):
    text = page.read_text("utf-8")
    return blocks(text, "python") or commands(text)


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.mark.parametrize("page", list(filter(has_examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, request):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "docs").mkdir()
    for name in ("durability.md", "files.md"):  # several pages have a model read docs/
        opening = (ROOT / "docs" / name).read_text("utf-8")[:700].rpartition("\n")[0]
        (tmp_path / "docs" / name).write_text(opening, "utf-8")
    text = page.read_text("utf-8")
    for port in set(
        re.findall(r"^(?:uv run )?treadle .*--port (\d+)", text.replace("\\\n", ""), re.M)
    ):
        text = re.sub(rf"\b{port}\b", str(free_port()), text)
    examples = "".join(blocks(text, "python") + commands(text))
    environment = os.environ | {
        "TREADLE_MODEL": "local:HuggingFaceTB/SmolLM2-135M-Instruct",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
    if "DATABASE_URL" in examples:
        environment["DATABASE_URL"] = request.getfixturevalue("postgres_url")
    if "TEMPORAL_ADDRESS" in examples:
        environment["TEMPORAL_ADDRESS"] = request.getfixturevalue("temporal").address
    place = {"cwd": tmp_path, "env": environment, "stdin": subprocess.DEVNULL}

    def run(command):
        shell = isinstance(command, str)
        done = subprocess.run(command, shell=shell, capture_output=True, text=True, **place)
        assert done.returncode == 0, f"{command}\n{done.stdout}\n{done.stderr}"

    def start(command, cleanup):
        process = cleanup.enter_context(subprocess.Popen(f"exec {command}", shell=True, **place))
        cleanup.callback(process.kill)
        if port := re.search(r"--port (\d+)", command):
            until(lambda: process.poll() is not None or is_listening(int(port[1])))
        return process

    script = []
    for block in blocks(text, "python"):
        if named := re.match(r"# (\w+\.py)\n", block):
            (tmp_path / named[1]).write_text(block, "utf-8")
        else:
            script.append(block)
    (tmp_path / "page.py").write_text("\n".join(script), "utf-8")
    run([sys.executable, "-X", "utf8", "-c", RUN_WITH_AWAIT, "page.py"])
    with ExitStack() as cleanup:
        background = []
        for command in commands(text):
            if ampersand := re.search(r"\s&\s*(#.*)?$", command):
                background.append(start(command[: ampersand.start()], cleanup))
            else:
                run(command)
        assert [process.args for process in background if process.poll() is not None] == []


def anchors(page):
    text = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)
    headings = re.findall(r"^#+ (.+)", text.lower(), flags=re.M)
    return [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_and_headings(page):
    text = re.sub(r"```.*?```|`[^`]*`", "", page.read_text("utf-8"), flags=re.S)
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"
