"""The store's values, and who last wrote each part of them."""

from typing import Any, NamedTuple

from treadle.workflow.core.diff import PUT, Change, Path, patch
from treadle.workflow.core.values import MISSING

KEYS = ""
"""Reading this gives the user's keys."""
OWN = "."
"""The prefix of the framework's keys. A path can't name one, because dots split it."""
CALLER, TURN = f"{OWN}caller", f"{OWN}turn"
"""Whom a run is for; and in a session, its place, which is 0 until it has one."""


class Writer(NamedTuple):
    job: int
    scope: tuple[int, ...]
    step: str
    mark: str | None


class StoreValues:
    __slots__ = ("_unseen", "values", "writers")

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.writers: dict[str, dict[Path, Writer]] = {}
        self._unseen: dict[str, dict[int, Any]] = {}

    def peek(self, key: str) -> Any:
        """The value, for use before the next write: that may change it in place."""
        if key == KEYS:
            return [name for name in self.values if not name.startswith(OWN)]
        return self.values.get(key, MISSING)

    def share(self, key: str) -> Any:
        """The value, which will never change."""
        self._unseen.pop(key, None)
        return self.peek(key)

    def write(self, changes: list[Change], writer: Writer) -> None:
        for change in changes:
            verb, path, value = change
            key = path[0]
            if verb == PUT and len(path) == 1:
                self._unseen.pop(key, None)
                self.writers[key] = {(key,): writer}
            else:
                unseen = self._unseen.setdefault(key, {})
                value = patch(self.values.get(key, MISSING), [change], 1, unseen)
                writers = self.writers.setdefault(key, {})
                writers.pop(tuple(path), None)  # keeps the newest last
                writers[tuple(path)] = writer
            if value is MISSING:
                self.values.pop(key, None)
            else:
                self.values[key] = value

    def last_writer(self, path: Path) -> Writer | None:
        for written, writer in reversed(self.writers.get(path[0], {}).items()):
            if written[: len(path)] == path[: len(written)]:
                return writer
        return None
