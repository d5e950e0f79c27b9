"""`Context.to_dict` and `from_dict`: a snapshot of a run and of its unfinished children."""

from copy import deepcopy
from dataclasses import dataclass
from math import inf
from typing import Any

from treadle.journal import codec
from treadle.support.errors import ContextSerdeError
from treadle.workflow.core import snapshot
from treadle.workflow.core.ledger import Unpacker
from treadle.workflow.core.serializers import PICKLED, JsonSerializer, Serializer
from treadle.workflow.core.state import State
from treadle.workflow.core.work import LiveValue, Payload


@dataclass(frozen=True)
class SavedRun:
    """A run's state, and its unfinished children by their ids."""

    state: State
    children: dict[str, "SavedRun"]

    @property
    def is_running(self) -> bool:
        """A cancelled run counts: cancelling after a question is how a run is put aside."""
        return self.state.status in ("running", "cancelled")


def save(top: SavedRun, unpack: Unpacker, serializer: Serializer | None) -> dict[str, Any]:
    def write(payload: Payload, what: str) -> str | None:
        if serializer is None and isinstance(payload, str):
            return payload
        value = unpack.strict(payload)
        try:
            if serializer is None:
                return codec.dumps(value, f"The {what}", limit=inf)
            return serializer.serialize(value)
        except ContextSerdeError:
            if what != "requirements":  # the step gives these again when it comes back to its wait
                raise
            return None

    def dump(run: SavedRun) -> dict[str, Any]:
        # Only a child's ending is needed again, by the step that has yet to be told of it.
        is_ending_needed = run is not top and run.state.status in ("completed", "failed")
        data = snapshot.dump(
            run.state,
            lambda held, what: write(held, what) if what != "ending" or is_ending_needed else None,
        )
        children = {name: dump(child) for name, child in run.children.items()}
        return data | {"is_running": run.is_running, "children": children}

    return deepcopy(dump(top))


def restore(unpack: Unpacker, data: dict[str, Any], serializer: Serializer | None) -> SavedRun:
    def read(text: str) -> LiveValue:
        if serializer is None and not text.startswith(PICKLED):
            return LiveValue(unpack.strict(text))
        return LiveValue((serializer or JsonSerializer()).deserialize(text))

    try:
        state = State(unpack)
        snapshot.load(state, data, read)
        children = {name: restore(unpack, c, serializer) for name, c in data["children"].items()}
    except ContextSerdeError:
        raise
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ContextSerdeError(
            f"This is not data from treadle's Context.to_dict, or it is damaged ({error!r})."
        ) from error
    return SavedRun(state, children)
