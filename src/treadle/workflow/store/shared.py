"""What all the steps of a run share of its store, beside the values in its ledger."""

from pydantic import BaseModel

from treadle.workflow.core.ledger import Ledger
from treadle.workflow.definition.base import Config
from treadle.workflow.effects.frame import UnwrittenChanges
from treadle.workflow.effects.reads import Written
from treadle.workflow.store.edit_lock import EditLock


class SharedStore:
    """A store's rules, its lock, and its latest writes. `model` types the whole store."""

    __slots__ = ("edit_lock", "last_writes", "ledger", "model", "outside", "overwrites", "schemas")

    def __init__(self, ledger: Ledger, model: type[BaseModel] | None, config: Config) -> None:
        self.ledger, self.model = ledger, model
        self.schemas, self.overwrites = config.schemas, config.overwrites
        self.last_writes: dict[str, Written] = {}
        """The last write to each key that a step has read."""
        self.edit_lock: EditLock | None = None
        self.outside: UnwrittenChanges | None = None
        """The drafts of code outside the steps."""

    def flush_outside(self) -> None:
        """Write the changes that code outside the steps made in place to values that it read."""
        if self.outside:
            self.outside.flush(replayed=False, final=True)
