"""Running a workflow on a journal that dies at a chosen commit, then resuming it, for tests."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from treadle.journal.memory import MemoryJournal
from treadle.journal.protocol import Claim, RunInfo, UnknownRunError
from treadle.support.errors import InputError, JournalError
from treadle.workflow.core import records
from treadle.workflow.core.commits import records_in
from treadle.workflow.core.records import Record
from treadle.workflow.core.work import RETURNED
from treadle.workflow.definition.base import configure
from treadle.workflow.definition.events import Event
from treadle.workflow.handler import WorkflowHandler, run_of
from treadle.workflow.workflow import Workflow

Answer = Callable[[Any], Event | None]

_RUN_ID = "crash-test"
_BARRIERS: dict[type, str] = {
    records.RunBegan: "a run starts",
    records.RunEnded: "a run ends",
    records.StepFinished: "a step ends",
    records.StepRetried: "a step fails",
    records.StepCaught: "a step fails",
    records.WaitOpened: "a wait opens",
    records.EventSent: "an event is sent",
    records.CallEnded: "`{}` ends",
    records.CallBegan: "`{}` begins",
}


@dataclass(frozen=True)
class Crash:
    """A death at the nth commit, counted from 1 over a run and its children."""

    barrier: int
    is_stored: bool


class MortalJournal(MemoryJournal):
    """Refuses every write from its crash until `restart`. `on_commit` follows each stored one."""

    def __init__(self, crash: Crash | None, on_commit: Callable[[], None]) -> None:
        super().__init__()
        self.crash, self._on_commit, self.commits = crash, on_commit, 0
        self._is_down, self._writing = False, threading.RLock()
        self.fatal: tuple[str, int, bytes] | None = None
        """The run, position and content of the commit at which it died."""

    def _write(self, run_id: str, position: int, commit: bytes, store: Callable[[], Any]) -> Any:
        with self._writing:
            self._check_up()
            self.commits += 1
            crash = self.crash if self.crash and self.crash.barrier == self.commits else None
            stored = None
            if crash is None or crash.is_stored:
                stored = store()
                self._on_commit()
            if crash:
                self._is_down, self.fatal = True, (run_id, position, commit)
            self._check_up()
            return stored

    def _check_up(self) -> None:
        if self._is_down:
            raise JournalError("The process was crashed on purpose, by a test.")

    def create(self, run: RunInfo, first_commit: bytes) -> Claim | None:
        self._check_up()
        with suppress(UnknownRunError):
            self.info(run.run_id)
            return None
        store = super().create
        claim: Claim = self._write(run.run_id, 0, first_commit, lambda: store(run, first_commit))
        return claim

    def append(self, claim: Claim, commit: bytes, *args: Any, **kwargs: Any) -> None:
        store = super().append
        self._write(
            claim.run_id, claim.commits, commit, lambda: store(claim, commit, *args, **kwargs)
        )

    def deliver(self, run_id: str, message: bytes, *, sync: bool = True) -> str | None:
        self._check_up()
        return super().deliver(run_id, message, sync=sync)

    def restart(self) -> None:
        with self._writing:
            self._is_down = False
            self.release_all()

    def finished_calls(self) -> Counter[str]:
        """How often each recorded call has returned, in all runs."""
        return Counter(
            name
            for run in self.list()
            for record, name in _named(self.read(run.run_id, whole=True).commits)
            if type(record) is records.CallEnded and record.outcome == RETURNED
            if not name.startswith("wait ")
        )

    def cause_of_death(self) -> str:
        """What the fatal commit records, in words."""
        assert self.fatal
        run_id, position, commit = self.fatal
        earlier = self.read(run_id, whole=True).commits[:position] if position else []
        named = list(_named([*earlier, commit]))[sum(1 for _ in _named(earlier)) :]
        names = {type(record): name for record, name in named}
        said = (words.format(names[kind]) for kind, words in _BARRIERS.items() if kind in names)
        what = next(said, "progress is saved")
        return what + ("" if run_id == _RUN_ID else ", in a child run")


def _named(commits: list[bytes]) -> Iterator[tuple[Record, str]]:
    """Each record, with the name of the call that it begins or ends, if it does."""
    calls: dict[tuple[int, ...], list[str]] = {}
    for record in records_in(commits):
        name = ""
        if type(record) is records.CallBegan:
            name = f"{record.kind} {record.target}"
            calls.setdefault((record.job, *record.scope), []).append(name)
        elif type(record) is records.CallEnded:
            name = calls[record.job, *record.scope][record.number]
        yield record, name


async def drive(
    make: Callable[[], Workflow],
    journal: MortalJournal,
    fields: Mapping[str, Any],
    answer: Answer | None,
) -> tuple[Any, dict[str, Any]]:
    """Start or continue the run with a new workflow object. Gives its result and its store."""
    workflow = make()
    configure(workflow, journal=journal)
    handler = workflow.run(run_id=_RUN_ID, **fields)
    try:
        async for event in handler.stream_events():
            if event.question_id is not None:
                await _reply(handler, event, answer)
        result = await handler
    finally:
        run_of(handler).suspend()
        await run_of(handler).wait()
    store = handler.ctx.store
    return result, {key: store[key] for key in store}


async def _reply(handler: WorkflowHandler, question: Event, answer: Answer | None) -> None:
    if answer is None:
        raise InputError(
            f"The run asked {question!r}. Pass answer=, a function from a question to its answer."
        )
    if (reply := answer(question)) is not None:
        await handler.send_event(reply.model_copy(update={"question_id": question.question_id}))
