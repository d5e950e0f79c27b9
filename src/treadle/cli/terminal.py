"""All that the commands print. Text from files and models can't steer the terminal."""

import json
import os
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from treadle.support.inert import inert

if TYPE_CHECKING:
    from rich.live import Live

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


def show(text: str) -> None:
    """Print a result, on stdout."""
    print(inert(text), flush=True)


def show_json(value: object) -> None:
    """Print a result as JSON, on stdout."""
    print(json.dumps(value, indent=2), flush=True)


def tell(text: str, end: str = "\n") -> None:
    """Print progress, a warning or an error, on stderr."""
    print(inert(text), end=end, file=sys.stderr, flush=True)


class Draft:
    """Text on stderr that is shown as it is written. At a terminal, `close` takes it away."""

    def __init__(self) -> None:
        self._text = ""
        self._live: Live | None = None

    def add(self, delta: str) -> None:
        is_first, self._text = not self._text, self._text + delta
        if not sys.stderr.isatty():
            return tell("Draft: " * is_first + delta, end="")
        from rich.console import Console
        from rich.live import Live
        from rich.text import Text

        if not self._live:
            self._live = Live(console=Console(stderr=True), transient=True, auto_refresh=False)
            self._live.start()
        self._live.update(Text(inert(self._text), style="dim"), refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()
        elif self._text:
            tell("")
        self._text, self._live = "", None


def leave(code: int) -> NoReturn:
    """Exit now. A plain exit would wait for threads, such as a sync step's, that may never end."""
    sys.stdout.flush()
    os._exit(code)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Rows in aligned columns, one a line."""
    cells = [[cell.replace("\n", "\\n") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
