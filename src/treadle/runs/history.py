"""Where a stored run stands, read without its code: its facts, state and ending."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from treadle.agents.events import AgentOutput
from treadle.agents.step_events import AgentStart
from treadle.journal.family import ancestors
from treadle.journal.protocol import FINAL, History, Journal, RunInfo, UnknownRunError
from treadle.models import requests
from treadle.workflow.core import plain, snapshot
from treadle.workflow.core.commits import records_in
from treadle.workflow.core.diff import Change
from treadle.workflow.core.ledger import Ledger, new_state
from treadle.workflow.core.records import EventSent, ModelAsked
from treadle.workflow.core.state import State
from treadle.workflow.core.store_values import OWN, StoreValues, Writer
from treadle.workflow.core.work import text_of
from treadle.workflow.definition.events import StopEvent


def state_of(journal: Journal, run_id: str, commits: list[bytes] | None = None) -> State:
    """The run's state now, or after just these commits, with plain data in its store."""
    ledger = Ledger(plain.PlainUnpacker(), run_id, journal)
    ledger.recover(journal.read(run_id) if commits is None else History(None, commits))
    return ledger.state


class _Unwritten(StoreValues):
    __slots__ = ()

    def write(self, changes: list[Change], writer: Writer) -> None:
        pass


def progress_of(journal: Journal, run_id: str) -> State:
    """The run's state now, but for its store, which in a long session is most of it."""
    ledger, state = Ledger(plain.PlainUnpacker(), run_id, journal), State(plain.read)
    state.store = _Unwritten()
    ledger.recover(journal.read(run_id), state=state)
    return ledger.state


def is_an_agents(state: State) -> bool:
    return AgentStart.__name__ in state.plan.get("routes", ())


def store_of(state: State) -> Any:
    """The user's part of a run's store, as JSON data."""
    values = state.store.values
    return plain.jsonable({key: value for key, value in values.items() if not key.startswith(OWN)})


def root_of(journal: Journal, run_id: str) -> RunInfo:
    """The run that drives this one: itself, or its furthest ancestor that is not final."""
    run = journal.info(run_id)
    return [run, *takewhile(lambda above: above.status not in FINAL, ancestors(journal, run))][-1]


def facts(run: RunInfo) -> dict[str, Any]:
    """What a list of runs says of one, as JSON data."""
    names = ("run_id", "workflow", "status", "owner", "parent", "created", "updated")
    more = ("served", "due", "problem", "caller", "session", "priority", "starts", "origin")
    return {name: getattr(run, name) for name in (*names, *more)} | {"tags": list(run.tags)}


def input_of(journal: Journal, run: RunInfo, *, with_defaults: bool = True) -> dict[str, Any]:
    """The fields of a run's start event, as JSON data. A fork has its original's, while that
    lasts."""
    while True:
        for record in records_in(journal.tail(run.run_id, 0, 1)):
            if type(record) is EventSent:
                text = text_of(record.output.event)
                unset = () if with_defaults else json.loads(text).get("u", ())
                fields = plain.jsonable(plain.read(text))
                return {name: value for name, value in fields.items() if name not in unset}
        if (original := original_of(journal, run)) is None:
            return {}
        run = original


def original_of(journal: Journal, fork: RunInfo) -> RunInfo | None:
    """The run that this was forked from, unless that was erased. Its id may be another's by now."""
    with suppress(UnknownRunError):
        if fork.origin and (found := journal.info(fork.origin)).number < fork.number:
            return found
    return None


def outcome(state: State) -> dict[str, Any]:
    """A run's `result`, `result_type` and `error`, as JSON data. An agent's result has `text`."""
    ending = plain.read(state.ending)
    result: Any = None
    if state.status == "completed":
        result = ending["result"] if plain.is_a(ending, StopEvent) else ending
    name = getattr(result, "name", None)
    if plain.is_a(result, AgentOutput):
        texts = [block["text"] for block in result["response"]["blocks"] if "text" in block]
        result = {"text": "\n".join(texts), **result}
    elif name and result is ending:
        result = result_of(ending)
    error = failure_text(ending) if state.status == "failed" else None
    return {"result": plain.jsonable(result), "result_type": name, "error": error}


def result_of(ending: plain.Fields) -> Any:
    """What awaiting a run gave: a plain `StopEvent`'s result, or a subclass's fields."""
    if plain.is_a(ending, StopEvent):
        return ending["result"]
    return {key: value for key, value in ending.items() if (key, value) != ("result", None)}


def failure_text(ending: plain.Fields) -> str:
    """Why a run failed, from the event that ended it."""
    if "exception" in ending:
        return plain.error_text(ending["exception"])
    steps = ", ".join(ending["active_steps"]) or "no step"
    return f"Timed out after {ending['timeout']:g} s, in {steps}."


def request_of(journal: Journal, run_id: str, place: Sequence[int]) -> dict[str, Any] | None:
    """What the model call at this place was last sent. None if an older treadle made it."""
    all_records = [*records_in(journal.read(run_id, whole=True).commits)]
    asked = (
        position
        for position, each in enumerate(all_records)
        if type(each) is ModelAsked and [each.job, *each.scope, each.number] == [*place]
    )
    if (last := max(asked, default=None)) is None:
        return None
    state, parts = new_state(plain.PlainUnpacker(), journal), list[Any]()
    for record in all_records[: last + 1]:
        snapshot.apply_stored(state, record)
        if type(record) is ModelAsked:
            parts = requests.parts_of(record.request, parts)
    return requests.whole(parts, state.store.values)
