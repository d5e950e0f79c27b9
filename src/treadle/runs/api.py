"""`Runs`: the runs in a journal, for a program. The command line and the server call it too."""

import builtins
import os
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from datetime import datetime, timedelta
from typing import Any, get_args

from treadle.journal import JournalSpec, backup, open_journal
from treadle.journal.protocol import MissingJournalError, Status
from treadle.runs import answers, checking, control, schedules, search
from treadle.runs.checking import CheckReport
from treadle.runs.questions import Question
from treadle.runs.replay import ReplayReport, replay
from treadle.runs.schedules import Missed, Overlap, Schedule
from treadle.runs.serving import hosting
from treadle.runs.stored_run import StoredRun, info_of
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError, did_you_mean
from treadle.support.paths import default_journal
from treadle.workflow.definition.base import graph_of
from treadle.workflow.definition.caller import acting
from treadle.workflow.runtime.start import start_event_of
from treadle.workflow.workflow import Workflow

Moment = datetime | timedelta
List = builtins.list  # `Runs.list` hides the type


class Runs:
    """The runs in `journal`: a SQLite file, a `postgresql://` URL, or by default the command
    line's.

    It works beside any servers and scripts that use the journal. Its methods block, but for `check`
    and `replay`. A `datetime` with no time zone is local time.
    """

    def __init__(self, journal: JournalSpec | None = None) -> None:
        self._journal = open_journal(default_journal() if journal is None else journal)

    def __repr__(self) -> str:
        return f"Runs({str(self._journal)!r})"

    def list(
        self,
        *,
        status: Status | None = None,
        workflow: str | Collection[str] | None = None,
        tags: str | Collection[str] = (),
        caller: str | None = None,
        session_id: str | None = None,
        origin: str | None = None,
        id: str = "",
        input: str | Mapping[str, Any] | None = None,
        since: Moment | None = None,
        until: Moment | None = None,
        stuck: bool = False,
        children: bool = False,
        parent: str | None = None,
        after: StoredRun | int | None = None,
        limit: int | None = 100,
    ) -> List[StoredRun]:
        """The runs that pass all the filters, newest first. For the next page, give the last as
        `after`.

        `workflow` is a served name, `origin` the run whose forks are wanted, and `id` any part of a
        run's id. `input` is words that its input has, or a dict of its fields' values. `since` and
        `until` bound when it was started, and a `timedelta` means that long ago. `stuck` keeps
        those with a problem; `children` adds child runs.
        """
        if status not in (None, *get_args(Status)):
            raise InputError(f"status is one of {', '.join(get_args(Status))}, not {status!r}.")
        if not (limit is None or (type(limit) is int and limit > 0)):
            raise InputError(f"limit is a number above 0, or None for all; not {limit!r}.")
        with self._journal.hold(create=False):
            found = search.find(
                self._journal,
                search.checked_tags(tags),
                input if isinstance(input, Mapping | None) else str(input),
                status=status,
                served=[workflow] if isinstance(workflow, str) else workflow,
                caller=caller,
                session=session_id,
                origin=origin,
                id_part=id,
                since=_time("since", since, -1),
                until=_time("until", until, -1),
                stuck=stuck,
                top=not (children or parent),
                parent=parent,
                before=info_of(after).number if isinstance(after, StoredRun) else after,
                limit=limit,
            )
        return [StoredRun(self._journal, run) for run in found]

    def get(self, run_id: str) -> StoredRun:
        """One run. An unknown id raises `JournalError`."""
        return StoredRun(self._journal, self._journal.info(run_id))

    def start(
        self,
        workflow: Workflow,
        input: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        run_id: str | None = None,
        start_at: Moment | None = None,
        priority: int = 0,
        tags: str | Collection[str] = (),
    ) -> StoredRun:
        """Store a run for whichever server serves the workflow as `name`, by default its class's.

        It begins at `start_at`, or a `timedelta` from now. When runs queue, the highest `priority`
        goes first, from -10 to 10. The same `run_id` and input again start nothing.
        """
        name = _served_as(workflow, name)
        terms = hosting.Terms(search.checked_tags(tags), priority, _time("start_at", start_at, 1))
        event = start_event_of(graph_of(workflow), None, dict(input or {}))
        run, first = hosting.new_run(workflow, name, event, run_id, caller=acting(), terms=terms)
        with self._journal.hold():
            hosting.enqueue(self._journal, run, first)
            self._journal.sync().result()
            return self.get(run.run_id)

    def answer(
        self,
        run_id: str,
        text: str | None = None,
        data: Mapping[str, Any] | None = None,
        *,
        question_id: str | None = None,
        event_type: str | None = None,
    ) -> Question:
        """Answer an open question of a run or of its children, and give the question.

        `text` fills the answer's one required field, or else `response`; `data` gives fields. Name
        the question if several are open, and the event's type if several would do.
        """
        how = {"event_type": event_type, "question_id": question_id}
        return answers.respond(self._journal, run_id, text, data, **how)

    def tag(self, run_id: str, *tags: str, remove: str | Collection[str] = ()) -> None:
        """Add tags to a run, and take those in `remove` off it."""
        with self._journal.hold(create=False):
            search.retag(
                self._journal, run_id, search.checked_tags(tags), search.checked_tags(remove)
            )

    def cancel(self, run_id: str) -> List[str]:
        """End a run and its children for good, and give the ids of those that it ended."""
        return control.cancel(self._journal, run_id)

    def fork(
        self,
        run_id: str,
        workflow: Workflow,
        *,
        after: int | None = None,
        before: int | None = None,
        values: Mapping[str, Any] | None = None,
        new_id: str | None = None,
        served: bool = True,
    ) -> StoredRun:
        """Store a copy of a run as it was `after` or `before` the step of that number.

        `values` are set in its store, by path. The copy of a served run is served too, unless
        `served` is False. Go on with any other by `workflow.resume`.
        """
        number = after if before is None else before
        if number is None or None not in (after, before):
            raise InputError("Give either after= or before=, with the number of a step.")
        name = self._journal.info(run_id).served if served else None
        how: dict[str, Any] = {"values": values, "new_id": new_id, "served": name}
        return self.get(
            control.fork(self._journal, run_id, workflow, number, before=after is None, **how)
        )

    def erase(self, *run_ids: str) -> List[str]:
        """Erase runs with their children, cancelling any that are open. Gives all the ids."""
        return control.erase(self._journal, run_ids)

    def erase_caller(self, caller: str) -> List[str]:
        """Erase a caller's runs, forks, sessions and memories. Gives the ids of the runs."""
        if not (isinstance(caller, str) and caller):
            raise InputError(f"Give the caller's name, not {caller!r}.")
        with self._journal.hold(create=False):
            return control.erase_caller(self._journal, caller)

    def prune(
        self, older_than: Moment, *, failed: bool = False, dry_run: bool = False
    ) -> List[str]:
        """Erase the runs that ended that long ago, and give their ids. Failed ones, which could be
        resumed, go only with `failed`. A `dry_run` erases nothing."""
        moment = _time("older_than", older_than, -1) or 0.0
        with self._journal.hold(create=False):
            return control.prune(self._journal, moment, failed=failed, dry_run=dry_run)

    def schedule(
        self,
        name: str,
        workflow: Workflow | str,
        cron: str,
        *,
        timezone: str = "UTC",
        input: Mapping[str, Any] | None = None,
        missed: Missed = "once",
        overlap: Overlap = "skip",
        priority: int = 0,
        tags: str | Collection[str] = (),
    ) -> Schedule:
        """Add or change a schedule. Servers start a run at each of its times, until it is removed.

        `workflow` is its served name; or the workflow, if that is served under its class's name.
        After downtime, `missed` starts the latest occurrence ("once"), none ("skip") or "all".
        While the last run is unfinished, `overlap` has an occurrence "skip", "wait" or start
        ("allow").
        """
        if not isinstance(workflow, str):
            start_event_of(graph_of(workflow), None, dict(input or {}))
            workflow = _served_as(workflow, None)
        terms = hosting.Terms(search.checked_tags(tags), priority)
        made = schedules.new_schedule(
            name, workflow, cron, timezone, (missed, overlap), priority, input or {}, terms.tags
        )
        with self._journal.hold():
            self._journal.set_schedule(made)
            self._journal.sync().result()
            return next(each for each in self.schedules() if each.name == name)

    def schedules(self) -> List[Schedule]:
        """The schedules, by name."""
        with suppress(MissingJournalError):
            return [*map(schedules.described, self._journal.schedules())]
        return []

    def unschedule(self, name: str) -> None:
        """Remove a schedule. The runs that it has started go on."""
        if not self._journal.drop_schedule(name):
            hint = did_you_mean(name, (each.name for each in self.schedules()))
            raise InputError(f"There is no schedule {name!r} in {self._journal}.{hint}")
        self._journal.sync().result()

    async def check(self, workflows: Workflow | Mapping[str, Workflow]) -> CheckReport:
        """Find the unfinished runs that would stick under this workflow, or these by served name.

        Each is replayed as far as it had come. Nothing is stored and no recorded call is made, but
        a step's code outside recorded calls does run.
        """
        named = (
            workflows if isinstance(workflows, Mapping) else {type(workflows).__name__: workflows}
        )
        with self._journal.hold(create=False):
            runs = await in_thread(checking.unfinished, self._journal)
            return await checking.check(self._journal, named, runs)

    async def replay(self, run_id: str, workflow: Workflow) -> ReplayReport:
        """Run a past run's input through changed prompts or models, and say what differs.

        Models are asked. Tools, `ctx.call` and waits are answered from the run's record, and never
        called. Nothing is stored, but a step's code outside recorded calls does run.
        """
        return await replay(self._journal, run_id, workflow)

    def backup(self, to: str | os.PathLike[str]) -> None:
        """Copy the journal, as it is at one moment, to a new file or an empty Postgres database."""
        backup.copy(self._journal, open_journal(to))

    def encrypt(self) -> int:
        """Put all stored data under the first key in `TREADLE_JOURNAL_KEY`, and give how many rows
        changed. Servers may go on meanwhile. If it is cut off, call it again."""
        return self._journal.encrypt()


def _served_as(workflow: Workflow, name: str | None) -> str:
    if not isinstance(workflow, Workflow):
        raise InputError(f"Give a workflow or agent object, not {workflow!r:.80}.")
    if name is None and type(workflow).__module__.startswith("treadle."):
        raise InputError("Give the name that this agent is served under.")
    return name or type(workflow).__name__


def _time(what: str, moment: Moment | None, direction: int) -> float | None:
    if isinstance(moment, timedelta):
        return time.time() + direction * moment.total_seconds()
    if not isinstance(moment, datetime | None):
        raise InputError(f"{what} is a datetime or a timedelta, not {moment!r:.80}.")
    return None if moment is None else moment.timestamp()
