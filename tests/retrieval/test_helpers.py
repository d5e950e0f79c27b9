"""The processes that parse PDF, Office and HTML files: their memory, and how long they live."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from treadle import SimpleDirectoryReader
from treadle.retrieval.readers import isolation

PROGRAM = """
import pathlib, sys
sys.path.append(pathlib.Path("lib"))
from treadle import SimpleDirectoryReader

for documents in SimpleDirectoryReader(sys.argv[1]).iter_data():
    print(documents[0].text, flush=True)
    sys.stdin.readline()
"""


def started(folder, *program):
    """A program that has read the folder's first file and waits for a line, and its helper."""
    (folder / "a.html").write_text("<p>Read.")
    command = [sys.executable, *program, folder]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0)
    assert process.stdout.readline().strip() == b"Read."
    (helper,) = psutil.Process(process.pid).children()
    return process, helper


def has_ended(helper):
    with suppress(psutil.NoSuchProcess):
        return helper.status() == psutil.STATUS_ZOMBIE
    return True


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_script_needs_no_main_guard_and_its_helper_ends_with_it(tmp_path):
    (tmp_path / "script.py").write_text(PROGRAM)
    (tmp_path / "docs").mkdir()
    process, helper = started(tmp_path / "docs", tmp_path / "script.py")
    assert (process.communicate()[0], process.returncode) == (b"", 0)
    assert has_ended(helper)


def test_a_progress_bar_leaves_the_start_method_to_the_program(tmp_path):
    (tmp_path / "a.txt").write_text("Read.")
    program = (
        "import multiprocessing, sys, treadle\n"
        "treadle.SimpleDirectoryReader(sys.argv[1]).load_data(show_progress=True)\n"
        "print(multiprocessing.get_start_method(allow_none=True))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]).strip() == b"None"


def test_a_helper_in_the_middle_of_a_file_ends_when_its_program_is_killed(tmp_path):
    (tmp_path / "b.html").write_text("<div>" * 500_000)  # takes minutes to parse
    process, helper = started(tmp_path, "-c", PROGRAM)
    with process:
        idle = helper.cpu_times().user
        process.stdin.write(b"\n")
        wait_until(lambda: helper.cpu_times().user > idle + 0.2)
        process.kill()
    wait_until(lambda: has_ended(helper))


@pytest.mark.skipif(sys.platform != "linux", reason="memory is limited on Linux only")
def test_a_parser_that_runs_out_of_memory_loses_only_its_file(tmp_path, monkeypatch):
    (tmp_path / "a.html").write_text("<p>Many" * 1_000_000)
    (tmp_path / "b.html").write_text("<p>Fine.")
    monkeypatch.setattr(isolation, "MAX_MEMORY_BYTES", 100_000_000)
    monkeypatch.setattr(isolation, "_idle", [])
    reader = SimpleDirectoryReader(tmp_path)
    documents = reader.load_data()
    isolation._end_idle()
    assert [document.text for document in documents] == ["Fine."]
    assert "too much memory" in reader.skipped[0].reason
