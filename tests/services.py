"""Real Postgres and Temporal servers on loopback, for tests and benchmarks.

Their programs are found on PATH. Where they are absent the tests that need them are skipped, or
fail if TREADLE_REQUIRE_SERVICES is set.
"""

import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import psycopg
import pytest


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def program(name):
    """The path of a program that a test needs."""
    if not shutil.which(name) and not os.environ.get("TREADLE_REQUIRE_SERVICES"):
        pytest.skip(f"{name} is not installed")
    return name


def until(condition, seconds=120):
    """Poll until `condition()` is true, and return what it gave."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)
    return result


class Service:
    """A server with a folder and a port of its own. `with` starts it, then removes all of it."""

    user = None
    stop_signal = signal.SIGINT

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="treadle-service-"))
        self.port, self.process = free_port(), None

    @classmethod
    def lacking(cls):
        """What must be installed before it can start, if anything."""
        return next((program for program in cls.programs if not shutil.which(program)), None)

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _launch(self, command):
        with (self.folder / "log").open("a") as log:
            words = list(map(str, command))
            return subprocess.Popen(words, cwd=self.folder, stdout=log, stderr=log, user=self.user)

    def start(self):
        """Start on the same port and data as before, and wait until it answers."""
        self.process = self._launch(self.command())
        until(lambda: self.process.poll() is not None or self.is_ready())
        assert self.process.poll() is None, (self.folder / "log").read_text()

    def stop(self):
        """Shut down in good order."""
        self.process.send_signal(self.stop_signal)
        self.process.wait(120)

    def kill(self):
        """Crash: what the server has not written out is lost."""
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGSTOP)  # so that it starts no more children
            children = psutil.Process(self.process.pid).children(recursive=True)
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            self.process.kill()
            self.process.wait()
            until(lambda: not any(map(_is_alive, children)))

    def restart(self, *, crash=False):
        self.kill() if crash else self.stop()
        self.start()


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


class Postgres(Service):
    """Keywords are server settings. The user `treadle` has a password, to show that none leaks."""

    programs, package = ("initdb", "postgres", "pg_config"), "postgresql pgvector from conda-forge"
    password = "s3cret-pw"

    def __init__(self, **settings):
        super().__init__()
        # With mmap, a killed server leaves nothing behind in /dev/shm.
        self.settings = {"dynamic_shared_memory_type": "mmap"} | settings
        self._numbers = itertools.count()
        if os.geteuid() == 0:  # Postgres refuses to run as root
            self.user = "nobody"
            shutil.chown(self.folder, self.user)

    @classmethod
    def lacking(cls):
        if program := super().lacking():
            return program
        facts = subprocess.check_output(["pg_config", "--sharedir", "--version"], text=True)
        shared, version = facts.splitlines()
        is_recent = int(re.search(r"\d+", version)[0]) >= 16  # for initdb's -c
        if not (is_recent and Path(shared, "extension/vector.control").exists()):
            return "Postgres 16 or later with pgvector"

    def __exit__(self, *_):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGQUIT)  # at once, but it frees its shared memory
            self.process.wait(120)
        super().__exit__()

    def command(self):
        if not (self.folder / "data").exists():
            (self.folder / "password").write_text(self.password)
            (self.folder / "password").chmod(0o644)
            words = "initdb data -U treadle --pwfile password -A scram-sha-256 -E UTF8 --locale C"
            quick = ["--no-sync", "-c", "scram_iterations=1"]
            assert self._launch(words.split() + quick).wait() == 0, (
                self.folder / "log"
            ).read_text()
        settings = [f"--{name}={value}" for name, value in self.settings.items()]
        return ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", self.port, "-k", "", *settings]

    def url(self, database="postgres"):
        return f"postgresql://treadle:{self.password}@127.0.0.1:{self.port}/{database}"

    def is_ready(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url()):
            return True

    def new_database(self):
        """The URL of a fresh, empty database."""
        name = f"db{next(self._numbers)}"
        sql(self.url(), f"CREATE DATABASE {name}")
        return self.url(name)

    def drop_database(self, url):
        sql(self.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


class PgBouncer(Service):
    """A pooler in front of the database at `url`, whose `mode` is "session" or "transaction"."""

    programs, package = ("pgbouncer",), "pgbouncer from Debian"

    def __init__(self, url, mode):
        super().__init__()
        self._target, self._mode = psycopg.conninfo.conninfo_to_dict(url), mode
        self.url = f"postgresql://treadle@127.0.0.1:{self.port}/pooled"
        if os.geteuid() == 0:
            self.user = "nobody"
            shutil.chown(self.folder, self.user)

    def command(self):
        target = " ".join(f"{name}={value}" for name, value in self._target.items())
        (self.folder / "pool.ini").write_text(
            f"[databases]\npooled = {target}\n[pgbouncer]\nlisten_addr = 127.0.0.1\n"
            f"listen_port = {self.port}\nunix_socket_dir =\nauth_type = any\n"
            f"pool_mode = {self._mode}\n"
        )
        return ["pgbouncer", "pool.ini"]

    def is_ready(self):
        with suppress(psycopg.OperationalError), psycopg.connect(self.url):
            return True


def sql(url, statement, *values):
    """Run one statement on a connection of its own, and return its rows."""
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(statement, values or None)
        return cursor.fetchall() if cursor.description else []


class Temporal(Service):
    """Temporal's development server, with its state in a file so that it survives a restart."""

    programs, package = ("temporal",), "temporalio-cli from conda-forge"

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    def command(self):
        words = "temporal server start-dev --ip 127.0.0.1 --headless --db-filename temporal.db"
        return [*words.split(), "--port", self.port, "--log-level", "error"]

    def is_ready(self):
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", self.port)):
                return False
        ask = f"temporal workflow count --address {self.address}"
        return subprocess.run(ask.split(), capture_output=True).returncode == 0


def required(kind):
    """`kind`, if its programs are installed."""
    if missing := kind.lacking():
        reason = f"{missing} is not on PATH: install {kind.package}"
        (pytest.fail if os.environ.get("TREADLE_REQUIRE_SERVICES") else pytest.skip)(reason)
    return kind


@pytest.fixture(scope="session")
def postgres():
    """Without fsync, which matters only if the machine itself stops."""
    with required(Postgres)(fsync="off") as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    url = postgres.new_database()
    yield url
    postgres.drop_database(url)


@pytest.fixture(scope="session")
def temporal():
    with required(Temporal)() as server:
        yield server
