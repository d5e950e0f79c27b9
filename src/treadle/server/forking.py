"""Which values a caller may set in a fork's store.

In Python a path follows any attribute. A caller's may follow stored data alone: it could otherwise
reach a class and change the server, or give a stored image an address to be fetched.
"""

from typing import Any

from treadle.journal.protocol import Journal
from treadle.runs import control, history
from treadle.runs.timeline import Timeline
from treadle.server import shapes
from treadle.server.guard import MAX_NESTING, invalid
from treadle.workflow.core import plain

_SEALED = ("ChatMessage", "ImageBlock")


def check_values(journal: Journal, run_id: str, how: shapes.Fork) -> None:
    if not how.values:
        return
    timeline = Timeline(journal, run_id)
    kept = timeline.commits[: control.cut(timeline, run_id, how.step, how.before)]
    store = history.state_of(journal, run_id, kept).store.values
    for path in how.values:
        parts = path.split(".")
        if len(parts) > MAX_NESTING or not _is_data(store, parts):
            raise invalid("This is no path into the store's data.", "body", "values", path)
        if any(".".join(parts[:n]) in how.values for n in range(1, len(parts))):
            raise invalid("This is inside another of the values.", "body", "values", path)


def _is_data(holder: Any, parts: list[str]) -> bool:
    for part in parts:
        if not part or part.startswith("__"):
            return False
        if isinstance(holder, plain.Fields):
            if holder.name in _SEALED or part not in holder:
                return False
            holder = holder[part]
        elif isinstance(holder, dict):
            holder = holder.get(part, {})
        elif isinstance(holder, list) and part in map(str, range(len(holder))):
            holder = holder[int(part)]
        else:
            return False
    return True
