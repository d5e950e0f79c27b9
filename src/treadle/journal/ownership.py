"""Who owns a run: a process, which is alive until its lease ends or its machine says otherwise."""

import os
import socket
import time
from pathlib import Path

import psutil

LEASE_SECONDS = 30.0


def this_process() -> str:
    """`pid start-time host`. The start time tells a reused pid from the process that had it."""
    return f"{os.getpid()} {_started(psutil.Process()):.0f} {socket.gethostname()}{_pid_space()}"


def _pid_space() -> str:
    """Containers may share a host's name, and each has pids of its own."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
        return f"/{boot}/{Path('/proc/self/ns/pid').stat().st_ino}"
    except OSError:
        return ""


def _started(process: psutil.Process) -> float:
    return process.create_time() - psutil.boot_time()  # unchanged when the clock is set


def is_alive(owner: str, lease_end: float | None) -> bool:
    if lease_end is None or lease_end < time.time():
        return False
    pid, started, host = owner.split(" ", 2)
    if host not in (name := socket.gethostname(), name + _pid_space()):
        return True
    try:
        process = psutil.Process(int(pid))
        is_same = abs(_started(process) - float(started)) < 2
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
    except psutil.AccessDenied:
        return True


def describe(owner: str) -> str:
    pid, _, host = owner.split(" ", 2)
    return f"process {pid} on {host.partition('/')[0]}"
