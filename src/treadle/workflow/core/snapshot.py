"""A run's state as JSON data and back: for a journal's snapshots, and for `Context.to_dict`."""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from treadle.journal.protocol import too_new
from treadle.support.errors import ContextSerdeError
from treadle.workflow.core.diff import diff, patch
from treadle.workflow.core.records import Record, RunLoaded
from treadle.workflow.core.state import State
from treadle.workflow.core.store_values import Writer
from treadle.workflow.core.work import Ask, Call, Fan, Job, LiveValue, Log, Payload, Reads

FORMAT = 1
"""That of a snapshot and a saved context, which a journal's own may be ahead of."""

_PLAIN = (
    "uid",
    "plan",
    "status",
    "failed_job",
    "counter",
    "has_waited",
    "held",
    "editor",
    "editor_scope",
    "streamed",
)
_PAYLOADS = frozenset({"events", "failure", "result", "question", "requirements", "collected"})
_FIELDS: dict[type, list[str]] = {
    kind: [field.name for field in fields(kind)] for kind in (Job, Call, Fan, Ask)
}
_FIELDS[Job].remove("slot")


def _each(convert: Callable[[Any], Any], held: Any) -> Any:
    """Convert the payloads in nested lists and dicts."""
    if isinstance(held, list):
        return [_each(convert, item) for item in held]
    if isinstance(held, dict):
        return {key: _each(convert, item) for key, item in held.items()}
    return None if held is None else convert(held)


def _holds_payloads(kind: type, name: str) -> bool:
    return name in _PAYLOADS and (kind, name) != (Job, "question")


def dump(state: State, write: Callable[[Payload, str], str | None]) -> dict[str, Any]:
    """`write` gives a payload's text. Its second argument says what that is, for an error."""
    store = state.store

    def texts(held: Any, what: str = "event") -> Any:
        return _each(lambda payload: write(payload, what), held)

    def record(item: Job | Call | Fan | Ask) -> list[Any]:
        row = []
        for name in _FIELDS[type(item)]:
            value = getattr(item, name)
            if _holds_payloads(type(item), name):
                value = texts(value, name)
            row.append(log(value) if isinstance(value, Log) else value)
        return row

    def log(effects: Log) -> list[Any]:
        reads = {  # as changes from the present value, which many open steps may have read
            key: write(LiveValue([diff(store.peek(key), read.first), *read.steps]), f"key {key!r}")
            for key, read in effects.reads.items()
        }
        marks = {mark: digests.copy() for mark, digests in effects.marks.items()}
        calls = [record(call) for call in effects.calls]
        row = [reads, marks, effects.streamed, texts(effects.collects), calls]
        noted = {name: values.copy() for name, values in effects.noted.items()}
        return [*row, effects.edited, effects.has_failed, noted]

    open_writers = [
        [path, tuple(writer)]
        for writers in store.writers.values()
        if any(writer.job in state.jobs for writer in writers.values())
        for path, writer in writers.items()
    ]
    return {
        "format": FORMAT,
        **{name: getattr(state, name) for name in _PLAIN},
        "store": {
            key: write(LiveValue(value), f"key {key!r}") for key, value in store.values.items()
        },
        "writers": write(LiveValue(open_writers), "a key"),
        "jobs": [record(job) for job in state.jobs.values()],
        "fans": [[number, record(fan)] for number, fan in state.fans.items()],
        "joins": [[fan, texts(steps)] for fan, steps in state.joins.items()],
        "buffers": texts(state.buffers),
        "asks": [record(ask) for ask in state.asks.values()],
        "early": texts([state.early, state.passing]),
        "ending": texts(state.ending, "ending"),
    }


def apply_stored(state: State, record: Record) -> None:
    """Apply a record that was read from a journal, where it may hold a whole state."""
    if type(record) is RunLoaded:
        load(state, record.snapshot, str)
    else:
        state.apply(record)


def load(state: State, data: dict[str, Any], read: Callable[[str], Payload]) -> None:
    """Fill a new state from `dump`'s data. `read` gives the payload for a text."""
    if data["format"] > FORMAT:
        raise ContextSerdeError(too_new("This snapshot", data["format"], FORMAT))
    store = state.store

    def value(text: str) -> Any:
        return state.unpack(read(text))

    def record(kind: type, row: list[Any]) -> Any:
        item = kind(*row)
        for name in _FIELDS[kind]:
            if _holds_payloads(kind, name):
                setattr(item, name, _each(read, getattr(item, name)))
        if getattr(item, "log", None):
            item.log = log(*item.log)
        return item

    def log(
        reads: dict[str, str], marks: Any, streamed: Any, collects: Any, calls: Any, *more: Any
    ) -> Log:
        marks = {mark: list(digests) for mark, digests in marks.items()}
        made = [record(Call, call) for call in calls]
        effects = Log({}, marks, dict(streamed), _each(read, collects), made, *more)
        effects.noted = {name: list(values) for name, values in effects.noted.items()}
        for key, text in reads.items():
            to_first, *steps = value(text)
            first = patch(store.share(key), to_first)
            last = patch(first, [change for step in steps for change in step])
            effects.reads[key] = Reads(first, last, steps)
        return effects

    for name in _PLAIN:
        setattr(state, name, data[name])
    store.values = {key: value(text) for key, text in data["store"].items()}
    for path, writer in value(data["writers"]):
        store.writers.setdefault(path[0], {})[path] = Writer(*writer)
    state.jobs = {row[0]: record(Job, row) for row in data["jobs"]}
    state.fans = {number: record(Fan, row) for number, row in data["fans"]}
    state.joins = {fan: _each(read, steps) for fan, steps in data["joins"]}
    state.buffers = _each(read, data["buffers"])
    for row in data["asks"]:
        ask = state.asks[row[0]] = record(Ask, row)
        if ask.event_type:
            state.waits.setdefault(ask.event_type, {})[ask.id] = ask
    state.early, state.passing = _each(read, data["early"])
    state.ending = _each(read, data["ending"])
