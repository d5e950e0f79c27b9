"""Failures of the user's code, told without the frames of treadle and Python."""

import re
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from treadle.support.errors import InputError, TreadleError
from treadle.support.secrets import SECRET, scrubbed

_TREADLE = Path(__file__).parents[1]
_PYTHON = Path(sysconfig.get_path("stdlib"))
_LITERAL = re.compile(r"""\b(\w+)(["']?\s*[=:]\s*)f?(?:"[^"\n]+"|'[^'\n]+')""")
_CAUSES, _LONGEST = 100, 20_000


@contextmanager
def users_code(doing: str) -> Iterator[None]:
    """Run the user's code, with its prints sent to stderr and its failure told in one line."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Exception, SystemExit) as error:
        frames = _users_frames(traceback.extract_tb(error.__traceback__))
        where = f" at {frames[-1].filename}, line {frames[-1].lineno}" if frames else ""
        what = "" if isinstance(error, TreadleError) else f"{type(error).__name__}: "
        raise InputError(f"{doing} failed{where}: {what}{error}") from error


def stored_traceback(error: BaseException) -> str:
    """`users_traceback` for a journal or a log: of bounded size, with no key in any of its causes'
    messages or on a line of source. It has no variable's value."""
    text, seen = users_traceback(error), [error]
    for each in seen:
        text = scrubbed(text, each)
        related = (each.__cause__, each.__context__, *getattr(each, "exceptions", ()))
        seen += (e for e in related if isinstance(e, BaseException) and e not in seen[:_CAUSES])
        del seen[_CAUSES:]
    text = _LITERAL.sub(lambda m: f"{m[1]}{m[2]}'***'" if SECRET.search(m[1]) else m[0], text)
    return (
        text if len(text) <= _LONGEST else f"{text[: _LONGEST // 2]}\n…\n{text[-_LONGEST // 2 :]}"
    )


def users_traceback(error: BaseException) -> str:
    """The traceback without the frames of treadle and Python; only the message if none is left."""
    report = traceback.TracebackException.from_exception(error)
    if isinstance(error, TreadleError) and not _users_frames(report.stack):
        return "\n".join([str(error), *getattr(error, "__notes__", ())])
    parts = [report]
    for part in parts:
        part.stack = traceback.StackSummary.from_list(_users_frames(part.stack))
        parts += filter(None, (part.__cause__, part.__context__, *(part.exceptions or ())))
    return "".join(report.format()).rstrip()


def _users_frames(frames: traceback.StackSummary) -> list[traceback.FrameSummary]:
    def is_users(file: Path) -> bool:
        is_pythons = file.is_relative_to(_PYTHON) and "site-packages" not in file.parts
        return not (is_pythons or file.is_relative_to(_TREADLE) or file.name.startswith("<frozen"))

    return [frame for frame in frames if is_users(Path(frame.filename))]
