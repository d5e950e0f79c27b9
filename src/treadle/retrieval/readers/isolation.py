"""Runs parsers in helper processes, so that a file which crashes or hangs one costs only itself.

A helper reads one file at a time and is kept for the next. That also lets threads read PDFs at
once, which PDFium does not allow within a process.
"""

import atexit
import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import warnings
from contextlib import suppress
from pkgutil import resolve_name
from queue import SimpleQueue
from typing import Any

from treadle.retrieval.readers.parts import Part, UnreadableFile, on_ocr_page
from treadle.support.parallel import stop_if_abandoned
from treadle.support.paths import home

SECONDS, SECONDS_PER_MB = 60, 20
MAX_MEMORY_BYTES = 4_000_000_000

_Requests = SimpleQueue[tuple[float, str, tuple[Any, ...]]]
_idle: "list[subprocess.Popen[bytes]]" = []


def parse_apart(file: str, show_progress: bool, reader: str, data: bytes, *how: Any) -> list[Part]:
    """`parse`, in a helper process with limits on its time and memory."""
    return call_apart(file, show_progress, "content:parse", len(data), reader, data, *how)


def call_apart(file: str, show_progress: bool, name: str, size: int, *arguments: Any) -> list[Part]:
    """Call `MODULE:FUNCTION` of this package in a helper, on a file of `size` bytes."""
    from treadle.support.progress import Bar

    helper, seconds = _helper(), SECONDS + SECONDS_PER_MB * size / 10**6
    assert helper.stdin and helper.stdout
    started, bar = time.monotonic(), None
    try:
        pickle.dump((seconds, str(home().absolute()), (name, *arguments)), helper.stdin)
        helper.stdin.flush()
        while isinstance(outcome := pickle.load(helper.stdout), tuple):
            stop_if_abandoned()
            if bar is None:  # on a terminal it is always shown, since OCR can take minutes
                hidden = False if show_progress else None
                bar = Bar(desc=f"OCR of {file!r}", unit="page", leave=False, disable=hidden)
            started, (done, bar.total) = time.monotonic(), outcome
            on_ocr_page.get()(*outcome)
            bar.n = done
            bar.refresh()
    except (EOFError, OSError, pickle.UnpicklingError) as error:
        _end(helper)
        if time.monotonic() - started >= seconds:
            raise UnreadableFile(f"takes over {seconds:.0f} seconds to read") from error
        raise UnreadableFile("is damaged, or needs too much memory: its parser crashed") from error
    except BaseException:
        _end(helper)
        raise
    finally:
        if bar is not None:
            bar.close()
    _idle.append(helper)
    if isinstance(outcome, Exception):
        raise outcome
    return list(outcome)


def _helper() -> "subprocess.Popen[bytes]":
    with suppress(IndexError):
        while (helper := _idle.pop()).poll() is not None:
            _end(helper)
        return helper
    # -P keeps the working directory, which may be the folder being read, off the import path.
    path = os.pathsep.join(entry for entry in sys.path if entry and isinstance(entry, str))
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__, str(MAX_MEMORY_BYTES)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "PYTHONPATH": path, "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C is for the parent to handle
    )


def _end(helper: "subprocess.Popen[bytes]") -> None:
    with suppress(OSError), helper:
        helper.kill()


@atexit.register
def _end_idle() -> None:
    while _idle:
        _end(_idle.pop())


def _serve(memory: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    warnings.simplefilter("ignore")  # about styling that a parser would drop
    if sys.platform == "linux":
        import resource

        with suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(resource.RLIMIT_DATA, (memory, memory))
    replies, nowhere = os.fdopen(os.dup(1), "wb"), os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    requests: _Requests = SimpleQueue()
    threading.Thread(target=_listen, args=[requests], daemon=True).start()

    def start_timer() -> None:
        """This timer needs neither the interpreter's lock nor a living parent."""
        faulthandler.dump_traceback_later(seconds, exit=True, file=nowhere)

    def report(done: int, pages: int) -> None:
        pickle.dump((done, pages), replies)
        replies.flush()
        start_timer()

    on_ocr_page.set(report)
    try:
        while True:
            seconds, os.environ["TREADLE_HOME"], (name, *arguments) = requests.get()
            start_timer()
            try:
                pickle.dump(resolve_name(f"{__package__}.{name}")(*arguments), replies)
            except (UnreadableFile, ImportError) as error:
                pickle.dump(error, replies)
            faulthandler.cancel_dump_traceback_later()
            replies.flush()
    finally:
        os._exit(1)  # Python's own exit would wait for the listener's lock on stdin


def _listen(requests: _Requests) -> None:
    """Pass requests on until the parent ends, and then end too, even in the middle of a file."""
    try:
        while True:
            requests.put(pickle.load(sys.stdin.buffer))
    finally:
        os._exit(0)


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_idle.clear)
if __name__ == "__main__":
    _serve(int(sys.argv[1]))
