"""The framework's own part of a run's store, apart from the user's keys."""

from collections.abc import Mapping
from typing import Any

from treadle.workflow.core.diff import GROW, PUT
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.core.records import StoreWritten
from treadle.workflow.core.store_values import OWN
from treadle.workflow.effects.frame import current, frame_in, refuse_if_cut_off
from treadle.workflow.store.store import Store, peek


class OwnStore(Store[Any]):
    """A store whose `peek`, `put` and `push` copy nothing, so their values must never change."""

    __slots__ = ()

    peek = peek

    def put(self, key: str, value: Any) -> None:
        """Store the value itself."""
        self._change(f"set {key}", PUT, key, value)

    def push(self, key: str, item: Any) -> None:
        """Add the item itself to a list."""
        self._change(f"append {key}", GROW, key, [item])

    def _change(self, mark: str, verb: str, key: str, value: Any) -> None:
        ledger = self._ledger
        with ledger.lock:
            frame = frame_in(ledger, self._attempt)
            if frame.attempt is None:
                refuse_if_cut_off(ledger, self._attempt)
            packed = ledger.pack([[verb, [OWN + key], value]], f'The value for "{key}"')
            record = StoreWritten(frame.job_id, frame.scope, mark, packed.digest(), packed)
            frame.effect(mark, record.digest, lambda: ledger.record(record))


class Tallies:
    """Dicts of counts that are no effect of any step, so a replay neither skips nor repeats a
    write. Hold `lock` from a read to the write that depends on it."""

    __slots__ = ("_ledger", "lock")

    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self.lock = ledger, ledger.lock

    def read(self, key: str) -> dict[str, Any]:
        tally: dict[str, Any] = self._ledger.state.store.values.get(OWN + key, {})
        return tally

    def write(self, values: Mapping[tuple[str, ...], Any]) -> None:
        """Set whole tallies or their entries, by path, unless the run has stopped."""
        ledger, frame = self._ledger, current.get()
        if ledger.is_open:
            changes = [[PUT, [OWN + key, *rest], value] for (key, *rest), value in values.items()]
            ledger.record(StoreWritten(0, (), None, None, ledger.pack(changes, "The usage")))
            if frame is None or frame.ledger is not ledger:
                ledger.advance()  # before a child commits the end of the step that was counted
