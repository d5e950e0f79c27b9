"""The lock that an `edit_state` block holds on the store, and the line of writers behind it."""

import asyncio
from collections import Counter, deque
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol, TypeVar

from treadle.support.concurrency import wake
from treadle.workflow.core.diff import Change
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.effects.frame import Frame

T = TypeVar("T")


class Block(Protocol):
    """An open `edit_state` block."""

    def refuse_overlap(self, changes: list[Change], writer: str) -> None: ...


editing: ContextVar[Block | None] = ContextVar("treadle_editing", default=None)
"""The block that this task is inside."""


@dataclass(slots=True, eq=False)
class _Place:
    frame: Frame
    signal: asyncio.Future[None]


class EditLock:
    """Made for a run's first block, or when a run resumes with one that was open."""

    __slots__ = ("_frames", "_line", "holder")

    def __init__(self) -> None:
        self.holder: Block | None = None
        self._line: deque[_Place] = deque()
        self._frames: Counter[Frame] = Counter()

    def is_mine(self) -> bool:
        return self.holder is not None and self.holder is editing.get()

    def blocks(self, frame: Frame) -> bool:
        if self.holder is not None:
            return not self.is_mine()
        state = frame.ledger.state
        if not (state.editor and frame.ledger.is_open):
            return False
        # A block was open at a crash. Only its own step may act, to replay its way back there.
        is_on_its_way = list(frame.scope) == state.editor_scope or (
            frame.replay and frame.replay.owed()
        )
        return not (frame.job_id == state.editor and is_on_its_way)

    async def when_free(self, frame: Frame, work: Callable[[], T]) -> T:
        """Do `work` as soon as no other block is open; this doesn't yield if none is.

        The tasks of one frame never overtake each other, so a replay opens their blocks in the
        order that it first did.
        """
        ledger, place = frame.ledger, None
        try:
            while True:
                with ledger.lock:
                    is_behind = not place and frame in self._frames and not self.is_mine()
                    if not (is_behind or self.blocks(frame)):
                        return work()
                    signal = asyncio.get_running_loop().create_future()
                    if place:
                        place.signal = signal
                    else:
                        self._line.append(place := _Place(frame, signal))
                        self._frames[frame] += 1
                await signal
        finally:
            with ledger.lock:
                if place:
                    self._line.remove(place)
                    self._frames[frame] -= 1
                    if not self._frames[frame]:
                        del self._frames[frame]
                self.call_next(ledger)

    def call_next(self, ledger: Ledger) -> None:
        with ledger.lock:
            for place in self._line if self.holder is None else ():
                if not place.signal.done() and not self.blocks(place.frame):
                    return wake(place.signal)
