"""How a store passes from one turn of a session to the next, with each change stored only once.

A turn is a run. As it begins, it takes the next place in its session, and stores with that place
the writes of the turn before it, if that one completed. Its store starts as all those writes leave
it.
"""

import json
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

from treadle.journal.protocol import Journal, RunInfo, SessionInfo, UnknownRunError
from treadle.workflow.core.commits import compressed, expanded, records_in, to_bytes
from treadle.workflow.core.diff import DROP, PUT
from treadle.workflow.core.records import SessionJoined, StoreWritten
from treadle.workflow.core.store_values import OWN, StoreValues, Writer
from treadle.workflow.core.work import text_of

_LASTING = {OWN + key for key in ("history", "agent", "summary", "vectors")}
"""The framework's own keys that outlast a turn."""
_KEPT_SESSIONS = 1000
_NOBODY = Writer(0, (), "", None)

_kept: OrderedDict[tuple[str, object], tuple[int, dict[str, Any]]] = OrderedDict()
"""The latest stores of the sessions used last, so that a turn reads only the one before it."""
_keeping = threading.Lock()


def take_turn(journal: Journal, session: SessionInfo, run_id: str) -> SessionJoined | None:
    """Give the run the next place, or the one that it has. None while another turn is open."""
    while True:
        position, earlier = latest(journal, session)
        if earlier and earlier.run_id == run_id:
            return SessionJoined(session.key, position)
        if earlier and earlier.status in ("running", "waiting"):
            return None
        journal.add_turn(session.key, position + 1, run_id, compressed(writes_of(journal, earlier)))


def latest(journal: Journal, session: SessionInfo) -> tuple[int, RunInfo | None]:
    """The last place that was taken, and the run that has it, unless that was erased.

    A session that journal 1 held has no places, and each of its runs stored all of its store.
    """
    if (last := journal.last_turn(session.key)) is None:
        return 0, next(iter(journal.list(session=session.id, status="completed", limit=1)), None)
    try:
        run = journal.info(last[1])
    except UnknownRunError:
        return last[0], None
    return last[0], run if run.session == session.id else None


def writes_of(journal: Journal, run: RunInfo | None) -> bytes:
    """The lasting writes of a turn that completed, without those that a later one replaced."""
    by_key: dict[str, list[Any]] = {}
    commits = journal.tail(run.run_id, 0) if run and run.status == "completed" else []
    for record in records_in(commits):
        for change in json.loads(text_of(record.changes)) if type(record) is StoreWritten else ():
            verb, (key, *below), _ = change
            if verb in (PUT, DROP) and not below:
                by_key[key] = []
            by_key.setdefault(key, []).append(change)
    lasting = (key for key in by_key if key in _LASTING or not key.startswith(OWN))
    return to_bytes([change for key in lasting for change in by_key[key]])


def store_at(
    journal: Journal, place: SessionJoined, unpack: Callable[[str], Any], form: object
) -> dict[str, Any]:
    """The store with which a turn begins. Its values are shared, and must not be changed.

    Callers whose `unpack` gives the same objects share a `form`.
    """
    name = place.key, form
    newest, values = _kept.get(name, (0, {}))
    if newest == place.position:
        return values
    if newest > place.position:
        return after({}, journal.changes(place.key, 0, place.position), unpack)
    values = after(values, journal.changes(place.key, newest, place.position), unpack)
    with _keeping:
        _kept[name] = place.position, values
        _kept.move_to_end(name)
        if len(_kept) > _KEPT_SESSIONS:
            _kept.popitem(last=False)
    return values


def after(
    values: dict[str, Any], writes: Iterable[bytes], unpack: Callable[[str], Any]
) -> dict[str, Any]:
    """A store with these writes made."""
    store = StoreValues()
    store.values = dict(values)
    for changes in writes:
        store.write(unpack(expanded(changes).decode(errors="surrogatepass")), _NOBODY)
    return store.values
