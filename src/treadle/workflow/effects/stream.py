"""A run's stream: its recent events, which any number of readers follow at their own pace.

Each journalled event has a number, counted from 1 over the whole life of the run. An event that is
live only, such as a token, carries the number of the last journalled one.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from treadle.support.concurrency import wake
from treadle.support.errors import WorkflowRuntimeError
from treadle.workflow.definition.events import Event, StepState, StepStateChanged

KEPT_EVENTS = 100_000
_MARK = 4
"""The items that one change of a step's state takes."""

_MOST_MARKS = _MARK * (KEPT_EVENTS + KEPT_EVENTS // 100)

REPEATED = -1
"""The number of a question that is shown again on resuming. A reader by number has had it."""

Entry = tuple[int, bool, Event]
"""A number, whether the event is journalled, and the event."""


class Stream:
    __slots__ = (
        *("_lock", "_first", "_lost", "_entries", "_dropped"),
        *("_marks", "_marks_dropped", "readers", "is_over"),
    )

    def __init__(self, lock: AbstractContextManager[object]) -> None:
        self._lock, self._first = lock, 0
        self._lost = 0
        """The number of the last event that is not in memory."""
        self._entries: list[tuple[int, bool, Any]] = []
        self._marks: list[Any] = []
        """Changes of step state, apart, so that they push no event out. Each is a position, a step,
        its state and its slot, laid flat: an object for each would keep the garbage collector busy.
        """
        self._dropped = self._marks_dropped = 0
        self.readers: list[asyncio.Future[None]] = []
        self.is_over = False

    def begin_after(self, number: int) -> None:
        """Before anything is added: the run had this many events when it was taken up."""
        self._first = self._lost = number

    def add(self, number: int, is_journalled: bool, event: "Event | partial[Any]") -> None:
        """A `partial` is called for each reader, as it comes to that place."""
        self._entries.append((number, is_journalled, event))
        if len(self._entries) > KEPT_EVENTS + KEPT_EVENTS // 100:
            self._drop(len(self._entries) - KEPT_EVENTS)
        if self.readers:
            self.wake_readers()

    def _drop(self, count: int) -> None:
        self._lost = max(self._lost, self._entries[count - 1][0])
        self._entries, self._dropped = self._entries[count:], self._dropped + count

    def mark(self, step: str, state: StepState, slot: int) -> None:
        marks = self._marks
        marks += self._dropped + len(self._entries), step, state, slot
        if len(marks) > _MOST_MARKS:
            extra = len(self._marks) - _MARK * KEPT_EVENTS
            self._marks, self._marks_dropped = self._marks[extra:], self._marks_dropped + extra
        if self.readers:
            self.wake_readers()

    def steps(self) -> set[str] | None:
        """The steps that have started, or None if the first are no longer known."""
        with self._lock:
            return None if self._marks_dropped else set(self._marks[1::_MARK])

    def end(self) -> None:
        self.is_over = True
        self.wake_readers()

    def wake_readers(self) -> None:
        readers, self.readers = self.readers, []
        for reader in readers:
            wake(reader)

    async def follow(
        self,
        after: int | None,
        internal: bool,
        stored: Callable[[int], Iterable[Entry]] | None,
        *,
        is_sole: bool = False,
    ) -> AsyncIterator[Entry]:
        """The events after the number `after`, or all since this process took the run up.

        `stored(n)` reads those after `n` from the journal, for a reader that is too far behind.
        What the stream's sole reader has read is not kept.
        """
        seen = self._first if after is None else after
        floor = -1 if after is None else after
        position = mark = 0
        while True:
            missed: Iterable[Entry] = ()
            entry: tuple[int, bool, Any] | None = None
            signal = None
            with self._lock:
                position, mark = max(position, self._dropped), max(mark, self._marks_dropped)
                offset = mark - self._marks_dropped
                marks = self._marks[offset : offset + _MARK] if internal else ()
                if seen < self._lost:
                    missed, seen = self._catch_up(seen, stored), self._lost
                elif marks and marks[0] <= position:
                    entry, mark = (seen, False, _changed(*marks[1:])), mark + _MARK
                elif position < self._dropped + len(self._entries):
                    entry, position = self._entries[position - self._dropped], position + 1
                elif self.is_over:
                    return
                else:
                    if is_sole and self._entries:
                        self._drop(len(self._entries))
                    signal = asyncio.get_running_loop().create_future()
                    self.readers.append(signal)
            for old in missed:
                yield old
            if signal is not None:
                await signal
            elif entry is not None and entry[0] + (not entry[1]) > floor:
                seen = max(seen, entry[0])
                yield (entry[0], entry[1], entry[2]()) if type(entry[2]) is partial else entry

    def _catch_up(self, seen: int, stored: Callable[[int], Iterable[Entry]] | None) -> list[Entry]:
        if stored is None:
            raise WorkflowRuntimeError(
                f"This reader is too far behind: a run without a journal keeps only its last "
                f"{KEPT_EVENTS:,} stream events. Read the stream as the run goes, or use a journal."
            )
        return [entry for entry in stored(seen) if entry[0] <= self._lost]


def _changed(step: str, state: StepState, slot: int) -> StepStateChanged:
    return StepStateChanged(name=step, step_state=state, worker_id=str(slot))
