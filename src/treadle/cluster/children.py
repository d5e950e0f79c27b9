"""Child runs that spread over the workers.

A child of a served workflow is stored as a served run of its own, and its parent gets a
`RemoteChild`. Each time the child parks or ends, its worker sends the parent an inbox message. That
wakes the parent if it has parked, and has the `RemoteChild` look at the journal again.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from treadle.journal import codec
from treadle.journal.family import family
from treadle.journal.protocol import ENDED, Journal, RunEndedError, RunInfo
from treadle.runs import history
from treadle.support.errors import WorkflowRuntimeError
from treadle.workflow.definition.base import WorkflowBase, are_alike
from treadle.workflow.definition.events import StartEvent, stamped
from treadle.workflow.effects import mail
from treadle.workflow.effects.stream import Entry
from treadle.workflow.runtime import start, stored
from treadle.workflow.runtime.handle import Parent, RunHandle


@dataclass(frozen=True)
class Placer:
    """Places child runs, for `start.placing`. `hurry` tells the dispatcher that one is due."""

    journal: Journal
    served: Mapping[str, WorkflowBase]
    hurry: Callable[[], None]

    def __call__(
        self, workflow: WorkflowBase, run_id: str, parent: Parent, event: StartEvent
    ) -> RunHandle | None:
        journal, is_reused = self.journal, parent.call.is_reused
        if is_known := run_id in parent.run.children.absent:  # it stays where it was first put
            name = journal.info(run_id).served
        else:
            name = next((n for n, flow in self.served.items() if are_alike(flow, workflow)), None)
        if name is None:
            return None
        fingerprint, above = codec.fingerprint(event), parent.run.run_id
        info = RunInfo(run_id, workflow.workflow_name, fingerprint, above, served=name)
        caller = start.caller_under(parent)
        info = replace(info, caller=caller.name if caller else None)
        is_new = not is_known and journal.enqueue(info, start.first_commit(workflow, event, caller))
        if not is_new:
            found = journal.info(run_id)
            if (found.parent, found.served) != (above, name) or not start.has_input(found, event):
                return None  # the step chose the id of some other run
            if is_reused:  # its step is being tried again
                stored.reopen(journal, run_id)
        if is_new or is_reused:
            self.hurry()
        return RemoteChild(self, workflow, run_id, parent, is_new=is_new)


class RemoteChild(RunHandle):
    """A child run that some worker drives, as its parent sees it: through the journal alone."""

    parent: Parent

    def __init__(
        self, placer: Placer, workflow: WorkflowBase, run_id: str, parent: Parent, *, is_new: bool
    ) -> None:
        super().__init__(workflow, run_id, placer.journal, parent)
        self._journal, self._hurry = placer.journal, placer.hurry
        self._shown: set[str] = set()
        self._listeners = 0
        parent.run.children.add(self)
        parent.run.children.absent[run_id] = []
        if parent.call.entry.abandoned is not None:  # the step gave up on it before, and may again
            self.loop.call_later(parent.call.patience(), self.refresh)
        elif not is_new:
            self.refresh()
        parent.run.ledger.advance()

    def refresh(self) -> None:
        with self.lock:
            if self.is_done:
                return
            ledger, status = self.ledger, self._journal.info(self.run_id).status
            if status in ENDED:
                ledger.recover(self._journal.read(self.run_id))
                ledger.stored_status = status
                self.conclude(ledger.unpack.strict(ledger.state.ending))
            elif status == "waiting":
                self._show_questions()
            self.stream.wake_readers()

    def _show_questions(self) -> None:
        for member in family(self._journal, self.run_id):
            if member.status in ENDED:
                continue
            for ask in history.progress_of(self._journal, member.run_id).asks.values():
                if ask.question and ask.id not in self._shown:
                    self._shown.add(ask.id)
                    self.announce(stamped(self.ledger.unpack.strict(ask.question), ask.id), 0)

    def cancel(self) -> None:
        with suppress(RunEndedError):
            self._journal.deliver(self.run_id, mail.event_message(None))
        self._hurry()

    def suspend(self, error: BaseException | None = None) -> None:
        """Stop following the child, which goes on."""
        with self.lock:
            if not self.is_done:
                self.error = WorkflowRuntimeError(f"Run {self.run_id!r} goes on elsewhere.")
                self.parent.run.children.live.pop(self, None)
                self.settle()

    async def wait(self) -> None:
        try:
            with self._awaited():
                await super().wait()
        except asyncio.CancelledError:
            if self.is_done and self.ending is None:
                self.parent.call.abandon()
            raise

    async def entries(self, after: int | None, internal: bool) -> AsyncIterator[Entry]:
        """The child's journalled events, which come each time it parks, and when it ends."""
        seen, is_done = after or 0, False
        while not is_done:
            with self.lock:
                is_done, changed = self.is_done, asyncio.get_running_loop().create_future()
                self.stream.readers.append(changed)
            for seen, is_stored, event in self.stored_entries(seen):  # noqa: B020
                yield seen, is_stored, event
            if not is_done:
                with self._awaited():
                    await changed
        if self.ending is not None:
            yield seen + 1, True, self.ending

    @contextmanager
    def _awaited(self) -> Iterator[None]:
        """While its step waits for it, and only then, the parent may park."""
        self._count_listener(1)
        try:
            yield
        finally:
            self._count_listener(-1)

    def _count_listener(self, change: int) -> None:
        above, call = self.parent
        with self.lock:
            self._listeners += change
            is_awaited = self._listeners and not self.is_done
            above.children.note(self, call.attempt, True if is_awaited else None)
            above.ledger.try_advance()
