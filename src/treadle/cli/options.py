"""The arguments that commands share, and how their values are read."""

import inspect
import json
import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.support.errors import InputError, did_you_mean

if TYPE_CHECKING:
    from treadle.journal.protocol import Journal
    from treadle.runs.api import Runs
    from treadle.workflow.workflow import Workflow

TARGET = "FILE_OR_MODULE:NAME"

TargetArgument = Annotated[
    str, typer.Argument(metavar=TARGET, help="A workflow or agent, its class, or a factory.")
]
RunArgument = Annotated[str, typer.Argument(metavar="RUN", help="The run's id.")]
JournalOption = Annotated[
    str | None,
    typer.Option(
        "--journal",
        metavar="FILE_OR_URL",
        help="A file or a postgresql:// URL. "
        "Default: the workflow's own, if one is named, or else runs.db in TREADLE_HOME.",
    ),
]
RunIdOption = Annotated[
    str | None, typer.Option(metavar="ID", help="Name the run, or continue the one so named.")
]
WaitFlag = Annotated[
    bool, typer.Option("--wait", help="When stdin has ended, stay for `treadle runs respond`.")
]
GRACE_SECONDS = 20.0
GraceOption = Annotated[
    float,
    typer.Option(metavar="SECONDS", min=0, help="Time for running steps to finish, on a stop."),
]


NoCheckFlag = Annotated[
    bool, typer.Option("--no-check", help="Don't replay the waiting runs to check them, at start.")
]
InputOption = Annotated[
    str, typer.Option("--input", metavar="JSON", help="The keywords of run(), as an object.")
]
TagsOption = Annotated[
    list[str] | None, typer.Option("--tag", metavar="TAG", help="Tag the run. Repeatable.")
]
PriorityOption = Annotated[
    int, typer.Option(metavar="N", help="From -10 to 10. When runs queue, the highest goes first.")
]

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def parsed_span(text: str, what: str) -> timedelta:
    if not (found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", text.strip().lower())):
        raise InputError(f"{what} is a number and s, m, h, d or w, such as 30d, not {text!r}.")
    return timedelta(seconds=min(float(found[1]) * _UNITS[found[2]], 1e10))


def parsed_moment(text: str | None, what: str) -> datetime | timedelta | None:
    """A date and time, or a span of time from now."""
    if text is None:
        return None
    with suppress(InputError):
        return parsed_span(text, what)
    try:
        return datetime.fromisoformat(text.strip())
    except ValueError:
        raise InputError(
            f"{what} is a time such as 2027-03-28 or 2027-03-28T09:00+01:00, or a span such as "
            f"3d or 90m; not {text!r}."
        ) from None


def chosen_journal(path: str | None, workflow: "Workflow | None" = None) -> "Journal":
    """The journal to use. No file is made until a run is stored in it."""
    from treadle.journal import open_journal
    from treadle.support.paths import default_journal
    from treadle.workflow.definition.base import config_of

    own = config_of(workflow).journal if workflow else None
    return open_journal(own or default_journal() if path is None else path)


def runs_in(journal: "Journal") -> "Runs":
    from treadle.runs.api import Runs

    return Runs(journal)


def command(journal: "Journal", *words: str) -> str:
    """A `treadle runs` command on this journal, quoted for a shell."""
    is_default = journal is chosen_journal(None)
    return shlex.join(
        ["treadle", "runs", *words, *(() if is_default else ("--journal", str(journal)))]
    )


def _parsed(text: str, what: str) -> Any:
    """The JSON value that the person gave as `what`."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"{what} is not JSON ({error}). Write keys and text in double quotes, and put single "
            "quotes round the whole for the shell."
        ) from None


def parsed_object(text: str, what: str) -> dict[str, Any]:
    if not isinstance(value := _parsed(text, what), dict):
        raise InputError(f'{what} must be a JSON object, such as {{"name": "value"}}.')
    return value


def parsed_settings(given: list[str] | None) -> dict[str, Any]:
    """Each `--set KEY=VALUE`. A value is JSON or else text, but broken JSON is refused."""
    values = {}
    for each in given or ():
        key, equals, value = each.partition("=")
        if not equals:
            raise InputError(f"--set takes KEY=VALUE, such as count=3, not {each!r}.")
        try:
            values[key] = _parsed(value, f"The value for {key}")
        except InputError:
            if value.lstrip().startswith(("{", "[", '"')):
                raise
            values[key] = value
    return values


def check_fit(
    function: Callable[..., Any], name: str, values: Sequence[Any], named: dict[str, Any], how: str
) -> None:
    """Refuse arguments that `function` doesn't take, and say `how` they are given."""
    signature = inspect.signature(function)
    takes = [parameter for parameter in signature.parameters if parameter != "self"]
    values = [None, *values] if "self" in signature.parameters else values  # an unbound method
    try:
        signature.bind_partial(*values, **named)  # a misspelled name before a missing one
        signature.bind(*values, **named)
    except TypeError as error:
        hint = "".join(did_you_mean(key, takes) for key in named if key not in takes)
        raise InputError(f"{name}({', '.join(takes)}): {error}.{hint} Give it as {how}.") from None
