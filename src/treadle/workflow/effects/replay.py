"""Matching what a step does when it runs again to what its log says that it did before.

An effect is matched within its enclosing call, by kind, target and occurrence, with equal values
first. Where the step had several tasks, their results also come back in the order they first did.
"""

import asyncio
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from math import inf
from typing import Any

from treadle.support.concurrency import wake
from treadle.workflow.core.diff import patch
from treadle.workflow.core.identity import (
    NAME,
    PILE,
    base_of,
    changing_in,
    differences,
    is_keyed,
)
from treadle.workflow.core.work import OPEN, Call, Job, Log, Payload, Reads

_MAX_PATIENCE = 60.0


def warn_changed(step: str, effect: str) -> None:
    warnings.warn(
        f"Step '{step}' was resumed, and its `{effect}` carried another value than the first time. "
        "The first value stands. Get values that vary, such as times and random ids, through "
        "`ctx.call`.",
        RuntimeWarning,
        stacklevel=2,
    )


def _values(reads: Reads, count: int) -> Iterator[Any]:
    value = reads.first
    yield value
    for number in range(count - 1):
        value = patch(value, reads.steps[number])
        yield value


class Replay:
    """The part of one log that the running step has not yet come to."""

    def __init__(self, log: Log) -> None:
        self._counts = log.counts()
        self.unread, _, self.streamed = log.counts()
        self.is_quiet = False
        """A model's stream comes back in other pieces, so effects made for them may differ."""
        self._reads = {key: _values(log.reads[key], count) for key, count in self.unread.items()}
        self._marks = {mark: deque(digests) for mark, digests in log.marks.items()}
        self.displaced: dict[tuple[str, int | None], tuple[int | None, Callable[[], None]]] = {}
        self.collects: deque[list[Payload] | None] = deque(log.collects)
        self._calls: dict[tuple[str, str], dict[int, Call]] = {}
        self._equal: dict[tuple[str, str, str | None], deque[int]] = {}
        self._changing: set[str] = set()
        for number, call in enumerate(log.calls):
            self._calls.setdefault((call.kind, call.target), {})[number] = call
            alike = (call.kind, call.target, base_of(call.digest))
            self._equal.setdefault(alike, deque()).append(number)
            self._changing |= changing_in(call.digest)
        self._owed = {number: call for number, call in enumerate(log.calls) if not call.kept}
        self.edited, self.has_failed = log.edited, log.has_failed
        self.noted = {name: deque(values) for name, values in log.noted.items()}
        self.borrowed: str | None = None
        """A model whose old reply was given to a changed request, as effects rest on it."""

    def read(self, key: str) -> Any:
        self.unread[key] -= 1
        return next(self._reads[key])

    def skip_to(self, stream_end: list[dict[str, int]] | None) -> None:
        """Pass over the reads, marks and streamed events before `stream_end`, or else all."""
        reads, marks, streamed = (
            {name: total - min(total, passed.get(name, 0)) for name, total in totals.items()}
            for totals, passed in zip(self._counts, stream_end or self._counts, strict=True)
        )
        for key, left in reads.items():
            while self.unread[key] > left:
                self.read(key)
        for mark, left in marks.items():
            while len(self._marks[mark]) > left:
                self._marks[mark].popleft()
        self.streamed = {name: min(left, self.streamed[name]) for name, left in streamed.items()}

    def has_mark(self, mark: str) -> bool:
        return bool(self._marks.get(mark))

    def has_marks(self) -> bool:
        return any(self._marks.values())

    def take_refusal(self, mark: str) -> str | None:
        left = self._marks.get(mark)
        return str(left.popleft()) if left and isinstance(left[0], str) else None

    def take_mark(self, mark: str, digest: int | None) -> Any:
        """Use up an occurrence of a write or send, an equal one if any; gives its digest."""
        digests = self._marks[mark]
        if digest in digests:
            digests.remove(digest)
            return digest
        return digests.popleft()

    def _alike(self, kind: str, target: str, digest: str | None) -> Iterator[tuple[int, set[str]]]:
        """The calls with equal arguments, and the kinds of trait in which each differs."""
        for number in self._equal.get((kind, target, base_of(digest)), ()):
            yield (
                number,
                differences(self._calls[kind, target][number].digest, digest, self._changing),
            )

    def _find(self, kind: str, target: str, digest: str | None) -> int | None:
        unfinished = None
        for number, kinds in self._alike(kind, target, digest):
            if not kinds:
                return number
            # One that was cut off has no outcome to misplace, and never told what it changes.
            call = self._calls[kind, target][number]
            is_bare = kind == "call" and not (call.log or is_keyed(call.digest))
            if unfinished is None and call.outcome == OPEN and (is_bare or kinds == {PILE}):
                unfinished = number
        return unfinished

    def logged_call(self, kind: str, target: str, digest: str | None) -> Call | None:
        number = self._find(kind, target, digest)
        return None if number is None else self._calls[kind, target][number]

    def has_equal_call(self, kind: str, target: str, digest: str | None) -> bool:
        return self._find(kind, target, digest) is not None

    def equal_call(self, kind: str, target: str, digest: str | None) -> int | None:
        """Use up the first logged call that is this one; gives its number."""
        number = self._find(kind, target, digest)
        return None if number is None else self.take_call(kind, target, number)

    def may_have_made(self, kind: str, target: str, digest: str | None) -> bool:
        """Whether a logged call differs from this one only in what may be a counter or a record."""
        return any(NAME not in kinds for _, kinds in self._alike(kind, target, digest))

    def next_call(self, kind: str, target: str) -> int | None:
        """The next call that is owed, whatever was asked in it; or else one to another model."""
        left = self._calls.get((kind, target), {})
        owed = (number for number, call in left.items() if not call.kept)
        others = (number for number, call in self._owed.items() if call.kind == kind == "model")
        return next(chain(owed, others), None)

    def is_behind(self) -> bool:
        """Whether the step got further before than it has come now. A call that raised, and so
        ended a failed attempt, doesn't count."""
        left = (call for calls in self._calls.values() for call in calls.values())
        return bool(self.owed() or self.collects) or any(call.outcome != OPEN for call in left)

    def take_call(self, kind: str, target: str, number: int) -> int:
        call = self._calls[kind, target].pop(number)
        self._equal[kind, target, base_of(call.digest)].remove(number)
        self._owed.pop(number, None)
        return number

    def owed_call(self) -> str | None:
        """A call that was made before and not yet this time."""
        return next((call.name for call in self._owed.values()), None)

    def owed(self) -> str | None:
        return self.owed_call() or self._owed_mark()

    def binding_call(self, before: float = inf) -> str | None:
        """A call that is owed and can't be left out. A model's can, unless writes went with it."""
        for number, call in self._owed.items():
            if number < before and (call.kind != "model" or number <= self.edited):
                return call.name
        return None

    def binding(self) -> str | None:
        return self.binding_call() or self._owed_mark()

    def acts_besides(self, number: int) -> bool:
        """Whether anything is owed beside this call and others to models."""
        others = (call for other, call in self._owed.items() if other != number)
        return bool(self._owed_mark()) or any(call.kind != "model" for call in others)

    def _owed_mark(self) -> str | None:
        left = (mark for mark, digests in self._marks.items() if digests)
        return None if self.has_failed else next(left, None)


class ResultOrder:
    """Has the tasks of one resumed step get their results in the logged order, and new ones last.

    A task that never comes is waited for a little longer than the step took the first time.
    """

    def __init__(self, job: Job, longest: float = _MAX_PATIENCE) -> None:
        self._orders = dict.fromkeys(sorted(self._logged(job.log)))
        self._patience = min(2 * job.span + 2, longest)
        self._sleepers: dict[object, list[asyncio.Future[None]]] = {}

    def _logged(self, log: Log | None) -> Iterator[int]:
        for call in log.calls if log else ():
            if call.outcome == OPEN:
                yield from self._logged(call.log)
            elif not call.kept:
                yield call.order

    async def until(self, is_ready: Callable[[], bool], key: object) -> None:
        """Sleep until `is_ready`, which is tried whenever `key` is announced."""
        while self._patience and not is_ready():
            signal = asyncio.get_running_loop().create_future()
            self._sleepers.setdefault(key, []).append(signal)
            before = len(self._orders)
            done, _ = await asyncio.wait([signal], timeout=self._patience)
            if not done and len(self._orders) == before:
                self._patience = 0
                for other in list(self._sleepers):
                    self.announce(other)

    def skip(self, call: Call) -> None:
        """This logged result will not be asked for."""
        self._orders.pop(call.order, None)
        self.announce(next(iter(self._orders), None))

    def announce(self, key: object) -> None:
        for signal in self._sleepers.pop(key, ()):
            wake(signal)

    async def take(self, call: Call) -> None:
        """Wait until it is this call's turn to return."""
        mine = call.order if call.order in self._orders else None
        await self.until(lambda: next(iter(self._orders), None) == mine, mine)
        if mine is not None:
            del self._orders[mine]
            self.announce(next(iter(self._orders), None))
