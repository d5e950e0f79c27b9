"""The child runs that a run's steps have started, and whether those steps only wait for them."""

from collections.abc import Collection
from typing import Generic, TypeVar

from treadle.workflow.core.export import SavedRun
from treadle.workflow.definition.events import Event
from treadle.workflow.effects.frame import Attempt

Child = TypeVar("Child")


class Children(Generic[Child]):
    """One run's children. Each belongs to the attempt that started it."""

    __slots__ = ("_is_waiting", "absent", "blocked", "has_had_any", "live", "saved")

    def __init__(self) -> None:
        self.live: dict[Child, None] = {}
        """Those that have a handle in this process."""
        self.absent: dict[str, list[tuple[Event, bool]]] = {}
        """By id, those that are driven elsewhere or that the replay has yet to reach, each with the
        events kept for it, and whether no other run could take that event."""
        self.saved: dict[str, SavedRun] = {}
        """The absent ones that came with a context from `from_dict`."""
        self.blocked = 0
        """How many jobs hold a slot only to await children that are waiting."""
        self.has_had_any = False
        self._is_waiting: dict[Attempt, dict[Child, bool]] = {}

    def add(self, child: Child) -> None:
        self.live[child], self.has_had_any = None, True

    def remove(self, child: Child, attempt: Attempt) -> None:
        self.live.pop(child, None)
        self.note(child, attempt, None)

    def of(self, attempt: Attempt) -> Collection[Child]:
        return self._is_waiting.get(attempt, ())

    def note(self, child: Child, attempt: Attempt, is_waiting: bool | None) -> None:
        """Say whether a child waits for an event or, with None, that it holds up no step."""
        children = self._is_waiting.setdefault(attempt, {})
        if is_waiting is not None:
            children[child] = is_waiting
        else:
            children.pop(child, None)
        if not children:
            del self._is_waiting[attempt]
        self.update_blocked(attempt)

    def update_blocked(self, attempt: Attempt) -> None:
        has_slot = attempt.attempt and attempt.job.slot is not None
        children = self._is_waiting.get(attempt) if has_slot else None
        is_blocked = bool(children and all(children.values()))
        self.blocked += is_blocked - attempt.is_blocked
        attempt.is_blocked = is_blocked
