"""Child runs that spread over the workers.

A child of a served workflow is stored as a served run of its own, and its parent gets a stand-in
that drives nothing. Each time the child parks or ends, its worker sends the parent a letter. That
wakes the parent if it has parked, and has the stand-in look at the journal again.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from treadle.journal import codec
from treadle.journal.protocol import ENDED, Journal, RunEndedError, RunInfo
from treadle.runs import history
from treadle.support.errors import WorkflowRuntimeError
from treadle.workflow.core.ledger import reopen_undriven
from treadle.workflow.definition.base import WorkflowBase, are_alike
from treadle.workflow.definition.events import Event, StartEvent
from treadle.workflow.effects import mail, sending
from treadle.workflow.effects.stream import Stream
from treadle.workflow.handler import WorkflowHandler
from treadle.workflow.runtime import start
from treadle.workflow.runtime.run import Run


@dataclass(frozen=True)
class Placer:
    """For `launch.placing`. `hurry` tells the dispatcher that a run has become due."""

    served: Mapping[str, WorkflowBase]
    hurry: Callable[[], None]

    def __call__(
        self, workflow: WorkflowBase, run: Run, event: StartEvent
    ) -> WorkflowHandler | None:
        parent, journal = run.parent, run.journal
        assert parent and journal
        if is_known := run.run_id in (parent.run.absent or ()):  # it stays where it was first put
            name = journal.info(run.run_id).served
        else:
            name = next((n for n, flow in self.served.items() if are_alike(flow, workflow)), None)
        if name is None:
            return None
        fingerprint, above = codec.fingerprint(event), parent.run.run_id
        child = RunInfo(run.run_id, workflow.workflow_name, fingerprint, above, served=name)
        is_new = not is_known and journal.enqueue(child, start.first_commit(workflow, event))
        if not is_new:
            stored = journal.info(run.run_id)
            if (stored.input, stored.parent, stored.served) != (fingerprint, above, name):
                return None  # the step chose the id of some other run
            if parent.is_reused:  # its step is being tried again
                reopen_undriven(journal, run.run_id)
        if is_new or parent.is_reused:
            self.hurry()
        return _Handler(_StandIn(workflow, run, self.hurry, is_new=is_new))


def tell_parent(journal: Journal, run_id: str) -> None:
    """Say that this run has parked or ended."""
    if parent := journal.info(run_id).parent:
        with suppress(RunEndedError):
            journal.deliver(parent, mail.child_letter(run_id))


class _StandIn(Run):
    """Never open, so what is sent to it goes to the child's inbox."""

    def __init__(
        self, workflow: WorkflowBase, run: Run, hurry: Callable[[], None], *, is_new: bool
    ):
        super().__init__(workflow, run.run_id, run.loop)
        assert run.parent and run.journal
        self.parent, self.journal, self.lock = run.parent, run.journal, run.lock
        self._call, self._journal, self._hurry = run.parent, run.journal, hurry
        self._shown: set[str] = set()
        self._listeners = 0
        self.stream = Stream(self.lock)
        above = self._call.run
        above.children, above.absent = above.children or {}, above.absent or {}
        above.children[self], above.absent[self.run_id] = None, []
        if self._call.call.abandoned is not None:  # the step gave up on it before, and may again
            self.loop.call_later(self._call.patience(), self.look)
        elif not is_new:
            self.look()
        above.advance()

    def look(self) -> None:
        with self.lock:
            if self.is_done:
                return
            status = self._journal.info(self.run_id).status
            if status in ENDED:
                self.recover(self._journal.read(self.run_id))
                self.status = status
                start._conclude(self, self.unpack.strict(self.state.ending))
            elif status == "waiting":
                self._show_questions()
            self.stream._wake()

    def _show_questions(self) -> None:
        for member in history.family(self._journal, self.run_id):
            if member.status in ENDED:
                continue
            for ask in history.state_of(self._journal, member.run_id).asks.values():
                if ask.question and ask.id not in self._shown:
                    self._shown.add(ask.id)
                    question = sending.stamped(self.unpack.strict(ask.question), ask.id)
                    sending.announce(self, question, 0)

    @contextmanager
    def awaited(self) -> Iterator[None]:
        """While its step waits for it, and only then, the parent may park."""
        self._count_listener(1)
        try:
            yield
        finally:
            self._count_listener(-1)

    def _count_listener(self, change: int) -> None:
        above, attempt = self._call.run, self._call.attempt
        with self.lock:
            self._listeners += change
            attempt.children = attempt.children or {}
            if self._listeners and not self.is_done:
                attempt.children[self] = True
            else:
                attempt.children.pop(self, None)
            above.update_blocked(attempt)
            above.try_advance()

    def cancel(self) -> None:
        with suppress(RunEndedError):
            self._journal.deliver(self.run_id, mail.letter(None))
        self._hurry()

    def suspend(self, error: BaseException | None = None) -> None:
        """Stop following the child, which goes on."""
        with self.lock:
            if not self.is_done:
                self.error = WorkflowRuntimeError(f"Run {self.run_id!r} goes on elsewhere.")
                (self._call.run.children or {}).pop(self, None)
                self.settle()


class _Handler(WorkflowHandler):
    __slots__ = ()
    _run: _StandIn

    async def _wait(self) -> None:
        run = self._run
        try:
            with run.awaited():
                await super()._wait()
        except asyncio.CancelledError:
            if run.parent and run.is_done and run.ending is None:
                run.parent.abandon()
            raise

    async def stream_events(
        self, expose_internal: bool = False, *, after: int | None = None
    ) -> AsyncIterator[Event]:
        """The child's journalled events, which come each time it parks, and when it ends."""
        run, seen = self._run, after or 0
        while True:
            with run.lock:
                is_done, changed = run.is_done, asyncio.get_running_loop().create_future()
                run.stream.readers.append(changed)
            for seen, _, event in self._stored(seen):  # noqa: B007, B020
                yield event
            if is_done:
                break
            with run.awaited():
                await changed
        if run.ending is None:
            assert run.error
            raise run.error
        yield run.ending
