"""Acting on a stored run from any process: cancel it, fork it or erase it."""

import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Unpack

from pydantic import ValidationError

from treadle.journal import codec
from treadle.journal.family import family
from treadle.journal.protocol import (
    ENDED,
    FINAL,
    Filters,
    History,
    Journal,
    RunEndedError,
    RunInfo,
    owned,
)
from treadle.runs import history
from treadle.runs.timeline import Timeline
from treadle.support.errors import InputError, RunOwnedError, did_you_mean
from treadle.workflow.core import snapshot
from treadle.workflow.core.commits import commit_of, read_commits
from treadle.workflow.core.ledger import Ledger, Unpacker
from treadle.workflow.core.records import Plan, RunForked, RunLoaded
from treadle.workflow.core.state import State
from treadle.workflow.core.store_values import OWN
from treadle.workflow.core.values import MISSING, part
from treadle.workflow.core.work import text_of
from treadle.workflow.definition.base import WorkflowBase, config_of, graph_of
from treadle.workflow.definition.graph import Graph
from treadle.workflow.runtime import stored
from treadle.workflow.runtime.start import new_run_id, new_uid
from treadle.workflow.store.shared import SharedStore
from treadle.workflow.store.store import Store, peek

CANCEL_SECONDS = 10.0
"""How long `cancel` waits for a run's owner to act."""
_PAGE = 200


def cancel(journal: Journal, run_id: str) -> list[str]:
    """End a run and its descendants for good, driven or not. Gives the ids of those it ended."""
    runs = [run.run_id for run in family(journal, run_id) if run.status not in FINAL]
    if not runs:
        raise RunEndedError(f"Run {run_id!r} is already {journal.info(run_id).status}.")
    for member in runs:
        _cancel_one(journal, member)
    stored.tell_parent(journal, run_id)
    return [member for member in runs if journal.info(member).status == "cancelled"]


def _cancel_one(journal: Journal, run_id: str) -> None:
    """Ask the run's owner to end it. With no owner, or once the owner is gone, end it here."""
    deadline = None
    while (run := journal.info(run_id)).status not in FINAL:
        if deadline is None or run.owner is None:
            if stored.cancel(journal, run_id, sync=True):
                return
            deadline = deadline or time.monotonic() + CANCEL_SECONDS
        if time.monotonic() > deadline:
            raise RunOwnedError(
                f"Run {run_id!r} is owned by {run.owner}, which has not reacted in "
                f"{CANCEL_SECONDS:g} s. The request is stored, and takes effect when it is read."
            )
        time.sleep(0.02)


def check_same_workflow(graph: Graph, run: RunInfo, plan: Plan) -> None:
    """Refuse code that shares no step with a run. Changed code is welcome."""
    if not graph.shares_a_step(plan):
        raise InputError(
            f"Run {run.run_id!r} is one of {run.workflow}, and has no step of {graph.title}. "
            "Name the workflow that it was started with."
        )


def fork(
    journal: Journal,
    run_id: str,
    workflow: WorkflowBase,
    number: int,
    *,
    before: bool = False,
    values: Mapping[str, Any] | None = None,
    new_id: str | None = None,
    served: str | None = None,
    into: Journal | None = None,
) -> str:
    """Store a copy of a run as it was after, or before, the step of that number; gives its id.

    `values` are set in the copy's store, by path. Resume the copy to run it, unless it is to be
    `served` under a name. It is stored in the same journal, or `into` another.
    """
    run, timeline, graph = journal.info(run_id), Timeline(journal, run_id), graph_of(workflow)
    check_same_workflow(graph, run, timeline.state.plan)
    commits = timeline.commits[: cut(timeline, run_id, number, before)]
    ledger = Ledger(Unpacker(graph.classes), run_id, journal)
    store = Store[Any](SharedStore(ledger, graph.state, config_of(workflow)), None)
    ledger.recover(History(None, commits))
    state = ledger.state
    if state.status != "running":
        raise InputError(f"Step {number} ended the run, so nothing follows it. Fork before it.")
    state.uid = new_uid()  # so that its calls have keys of their own
    elapsed = time.time() - next(read_commits(commits[-1:])).time / 1000
    for wait in state.asks.values():
        wait.deadline = None if wait.deadline is None else wait.deadline + elapsed
    _read_afresh(state, {path.partition(".")[0] for path in values or ()})
    changes = []
    for path, value in (values or {}).items():
        try:
            changes.append(codec.dumps([path, peek(store, path, None), value], f'"{path}"'))
            store[path] = value
        except ValidationError as error:
            raise InputError(
                f"{path} can't be {value!r:.100}: {error.errors()[0]['msg']}."
            ) from None
    new_id = new_run_id(new_id)
    forked = RunForked(run_id, number, before, f"[{','.join(changes)}]")
    first = commit_of([RunLoaded(snapshot.dump(state, text_of)), forked])
    copy = RunInfo(new_id, run.workflow, state.uid, served=served, caller=run.caller)
    copy, journal = replace(copy, origin=run_id, tags=run.tags), into or journal
    if not journal.enqueue(copy, first):
        raise InputError(f"There is already a run {new_id!r}. Choose another id for the fork.")
    journal.sync().result()
    return new_id


def _read_afresh(state: State, keys: set[str]) -> None:
    """A step that is under way would be given the values that it read before. So one that has read
    a changed key begins again, as after a retry, unless it would then write or send twice."""
    for job in state.jobs.values():
        logs = [job.log] if job.log else []
        for log in logs:
            logs += (call.log for call in log.calls if call.log)
        if not (read := keys & {key for log in logs for key in log.reads}):
            continue
        if any(log.marks for log in logs):
            raise InputError(
                f"At that point, the step '{job.step}' has read \"{min(read)}\" and acted on it, "
                "so the change would not reach it. Fork before that step."
            )
        state.restart(job)


def doubt_about(timeline: Timeline, number: int, before: bool, paths: Iterable[str]) -> str | None:
    """Why values at these paths, in a fork from this step, may not do what a person means."""
    kept = cut(timeline, timeline.run_id, number, before)
    state = history.state_of(timeline.journal, timeline.run_id, timeline.commits[:kept])
    for path in paths:
        holder, names = state.store.values, path.split(".")
        for depth, name in enumerate(names):
            key = int(name) if isinstance(holder, list) and name.isdecimal() else name
            if part(holder, key) is MISSING:
                known = [str(each) for each in holder] if isinstance(holder, dict) else []
                hint = did_you_mean(name, (each for each in known if not each.startswith(OWN)))
                return f"At that point, the state has no {'.'.join(names[: depth + 1])!r}.{hint}"
            holder = part(holder, key)
    visit = timeline.visits[number - 1]
    while paths and visit.cause and (len(state.jobs) > 1 or state.fans or state.held):
        others = (v for v in timeline.visits if v.cause == visit.cause and v is not visit)
        source = timeline.visits[visit.cause - 1]
        if done := sum(other.after is not None and other.after <= kept for other in others):
            return (
                f"This step is inside the fan-out of step {source.number}, '{source.step}'. "
                f"{done:,} of its other branches had already run, with the old values. For the "
                f"change to reach them all, fork after step {source.number}."
            )
        visit = source
    return None


def cut(timeline: Timeline, run_id: str, number: int, before: bool) -> int:
    """How many commits the fork keeps. A crash could leave the same, so they can be resumed."""
    if not 1 <= number <= len(timeline.visits):
        raise InputError(f"Run {run_id!r} has steps 1 to {len(timeline.visits)}, not {number}.")
    visit = timeline.visits[number - 1]
    if before:
        return len(timeline.commits) if visit.before is None else visit.before
    if visit.after is None:
        raise InputError(f"Step {number}, '{visit.step}', has not finished. Fork before it.")
    return visit.after


def with_descendants(journal: Journal, run_ids: Collection[str]) -> list[RunInfo]:
    """All that erasing these runs takes away. Refuses one that is driven, or a parent's child."""
    runs = {run.run_id: run for top in run_ids for run in family(journal, top)}
    for run in runs.values():
        if run.owner:
            raise owned(run.run_id, run.owner)
        if run.parent and run.parent not in runs and journal.info(run.parent).status not in FINAL:
            raise InputError(
                f"Run {run.run_id!r} is a child of {run.parent!r}, which needs it to resume. "
                "Erase or cancel that run instead."
            )
    return list(runs.values())


def erase(journal: Journal, run_ids: Collection[str], *, scrub: bool = True) -> list[str]:
    """Cancel these runs if they are open, and erase them with their descendants. Gives all ids."""
    for run in map(journal.info, run_ids):
        if run.status in ("running", "waiting"):
            with suppress(RunEndedError):
                cancel(journal, run.run_id)
    deadline = time.monotonic() + CANCEL_SECONDS
    while True:
        try:
            ids = [run.run_id for run in with_descendants(journal, run_ids)]
            journal.erase(ids, scrub=scrub)
            return ids
        except RunOwnedError:  # an owner lets go a moment after its run has ended
            if time.monotonic() > deadline:
                raise
            time.sleep(0.02)


def erase_caller(journal: Journal, caller: str) -> list[str]:
    """Erase a caller's runs, forks, sessions and memories. Gives the ids of the runs."""
    erased: list[str] = []
    for top in (True, False):  # one of their runs may be the child of somebody else's
        while runs := journal.list(caller=caller, top=top, limit=_PAGE):
            erased += erase(journal, [run.run_id for run in runs], scrub=False)
    journal.erase_caller(caller)
    return erased


def pages(journal: Journal, **filters: Unpack[Filters]) -> Iterator[list[RunInfo]]:
    """All the runs that pass the filters, newest first, a few at a time."""
    filters["limit"] = _PAGE
    while page := journal.list(**filters):
        yield page
        filters["before"] = page[-1].number


def prune(
    journal: Journal,
    moment: float,
    *,
    failed: bool,
    served: Collection[str] | None = None,
    dry_run: bool = False,
) -> list[str]:
    """Erase the runs that had ended by then, with their descendants, and give all the ids. A failed
    run can be resumed, so it goes only with `failed`."""
    erased: list[str] = []
    for page in pages(journal, top=True, served=served, until=moment):
        ended = (top for top in page if top.status in (ENDED if failed else FINAL))
        families = (family(journal, top.run_id) for top in ended if top.updated < moment)
        old = (runs for runs in families if all(r.updated < moment and not r.owner for r in runs))
        ids = [run.run_id for runs in old for run in runs]
        if ids and not dry_run:
            journal.erase(ids, scrub=False)
        erased += ids
    if erased and not dry_run:
        journal.scrub()
    return erased
