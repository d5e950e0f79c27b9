"""What a step has read of one key, in any of its calls, tasks or threads, and has missed since.

A write is merged against the last read in its own frame. That is not enough where it may come from
another read: an earlier one, one in another frame, or one that a sibling task has overtaken.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from treadle.workflow.core.diff import Path


@dataclass(slots=True)
class Written:
    """A link in the chain of a key's writes. The run holds the last, and each reader its place."""

    path: Path = ()
    job: int = 0
    task: object = None
    """The task or thread that wrote, unless it was the step's own."""
    is_addition: bool = False
    next: "Written | None" = None


@dataclass(slots=True)
class Miss:
    """A write to what had been read."""

    is_addition: bool
    is_hidden: bool
    """The step has since been given the new value, so a merge would not see the change."""
    excused: set[object] = field(default_factory=set)


def overlap(one: Sequence[object], other: Sequence[object]) -> bool:
    return one[: len(other)] == other[: len(one)]


class ReadHistory:
    __slots__ = ("_job", "_misses", "_place", "_readers", "_rewritten")

    def __init__(self, job: int, place: Written) -> None:
        self._job, self._place = job, place
        self._readers: dict[Path, set[object]] = {}
        self._misses: dict[tuple[Path, object], Miss] = {}
        """By path, and by the task that a sibling overtook, or None if another step wrote."""
        self._rewritten: set[Path] = set()
        """What the step has replaced since it last read it. Earlier reads of that are spent."""

    def read(self, path: Path, task: object, *, has_parts: bool) -> None:
        self._catch_up()
        self._readers.setdefault(path, set()).add(task)
        if self._rewritten and has_parts:
            self._rewritten = {other for other in self._rewritten if not overlap(path, other)}
        elif self._rewritten:
            self._rewritten -= {path[:size] for size in range(1, len(path) + 1)}

    def renew(self, path: Path) -> None:
        """The step's copy of this part has been brought up to date."""
        self._catch_up()
        for (missed, _), miss in self._misses.items():
            miss.is_hidden |= overlap(path, missed)

    def replaced(self, path: Path, task: object) -> None:
        self._catch_up()
        self._rewritten.add(path)
        if task is not None:
            self._readers.get(path, set()).discard(task)
        for missed, loser in list(self._misses):
            if missed[: len(path)] == path and loser in (None, task):
                del self._misses[missed, loser]

    def refused(self, task: object) -> None:
        """A task that was told of a conflict may read again, and start afresh."""
        self._catch_up()
        for miss in self._misses.values():
            miss.excused.add(task)

    def against(self, path: Path, task: object) -> list[tuple[Miss, bool]]:
        """The misses that bear on this task's write, and whether each is a sibling's doing."""
        self._catch_up()
        return [
            (miss, loser is not None)
            for (missed, loser), miss in self._misses.items()
            if loser in (None, task) and task not in miss.excused and overlap(path, missed)
        ]

    def add(self, written: Written) -> None:
        for path, tasks in self._readers.items():
            if not overlap(path, written.path):
                continue
            path = max(path, written.path, key=len)
            if written.job == self._job:
                losers = tasks - {None, written.task}
            elif any(path[:size] in self._rewritten for size in range(1, len(path) + 1)):
                continue
            else:
                losers = {None}
            for loser in losers:
                miss = self._misses.setdefault((path, loser), Miss(True, False))
                miss.is_addition &= written.is_addition
                miss.is_hidden &= not miss.excused
                miss.excused.clear()

    def _catch_up(self) -> None:
        while written := self._place.next:
            self._place = written
            if written.job != self._job or written.task is not None:
                self.add(written)
