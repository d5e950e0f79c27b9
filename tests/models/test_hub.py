import os
import socket
import subprocess
import sys

import pytest

from treadle import ModelUnavailableError
from treadle.models.providers.local.hub import fetch

FETCH = """
from treadle.models.providers.local.hub import fetch
print(fetch("Xenova/all-MiniLM-L6-v2", ["tokenizer.json"]))
"""


@pytest.fixture
def no_hub():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def fetched(cache, **env):
    env = {**os.environ, "HF_HUB_CACHE": str(cache), **env}
    return subprocess.run([sys.executable, "-c", FETCH], env=env, capture_output=True, text=True)


def test_the_size_is_said_once_and_then_no_network_is_needed(tmp_path, no_hub):
    first, second = fetched(tmp_path), fetched(tmp_path, HF_ENDPOINT=no_hub)
    assert "Downloading Xenova/all-MiniLM-L6-v2 (1 MB)" in first.stderr
    assert (second.returncode, second.stdout, second.stderr) == (0, first.stdout, "")


def test_no_network_on_first_use_is_explained(tmp_path, no_hub):
    last = fetched(tmp_path, HF_ENDPOINT=no_hub).stderr.splitlines()[-1]
    assert "ModelUnavailableError" in last and "Connect to the network" in last


def test_a_name_that_is_no_repo_is_refused():
    with pytest.raises(ModelUnavailableError, match="OWNER/NAME"):
        fetch("a b/c/d", ["config.json"])
