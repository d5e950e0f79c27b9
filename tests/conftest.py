import gc
import os
import signal
import ssl
from functools import cache
from pathlib import Path

import pytest

from .gemini_server import gemini  # noqa: F401 (a fixture)
from .search_server import web  # noqa: F401 (a fixture)
from .services import postgres, postgres_url, temporal  # noqa: F401 (fixtures)

# Started in the background, tests inherit an ignored SIGINT, and so would the programs they stop.
signal.signal(signal.SIGINT, signal.default_int_handler)

gc.set_threshold(50_000)  # a worker soon holds millions of objects, of all the SDKs
ssl.create_default_context = cache(ssl.create_default_context)  # 40 ms for each HTTP client
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), str(Path(__file__).with_name("startup"))])
)

if "PYTEST_XDIST_WORKER" in os.environ:  # each core has a worker; more threads would only spin
    os.environ |= {"OMP_THREAD_LIMIT": "1", "OPENBLAS_NUM_THREADS": "1"}


@pytest.fixture(autouse=True)
def _own_home(tmp_path_factory, monkeypatch):
    """No test touches the user's indexes and runs, or picks up their choice of model."""
    monkeypatch.setenv("TREADLE_HOME", str(tmp_path_factory.mktemp("home")))
    monkeypatch.delenv("TREADLE_MODEL", raising=False)
    monkeypatch.delenv("TREADLE_SEARCH", raising=False)
