"""A run as its handler and its parent see it, whether it is driven here or elsewhere."""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from enum import Enum, auto
from typing import NamedTuple

from treadle.journal.protocol import Journal
from treadle.support.concurrency import in_thread, running_loop, wake
from treadle.support.errors import JournalError, WorkflowRuntimeError
from treadle.workflow.core.commits import StoredStream
from treadle.workflow.core.export import SavedRun
from treadle.workflow.core.ledger import Ledger, Unpacker
from treadle.workflow.core.work import OPEN, RAISED, RETURNED
from treadle.workflow.definition.base import WorkflowBase, config_of, graph_of
from treadle.workflow.definition.events import Event, StopEvent, WorkflowCancelledEvent, stamped
from treadle.workflow.effects import mail
from treadle.workflow.effects.calls import RecordedCall
from treadle.workflow.effects.frame import Frame
from treadle.workflow.effects.stream import REPEATED, Entry, Stream
from treadle.workflow.runtime.children import Children
from treadle.workflow.runtime.endings import error_of
from treadle.workflow.store.shared import SharedStore

_log = logging.getLogger("treadle")


class Phase(Enum):
    """A run's life in this process, in order. Its ledger is open from `OPEN` to `CANCELLING`."""

    NEW = auto()
    CONNECTING = auto()
    """It waits for its journal's database, and so does all that it is asked to do."""
    OPEN = auto()
    FAILING = auto()
    """It begins nothing new, and lets the calls in flight end so that they are journalled."""
    CANCELLING = auto()
    STOPPING = auto()
    """It has ended or been suspended, and waits for the disk and for its tasks to stop."""
    DONE = auto()


class Parent(NamedTuple):
    """The run that started a child, and the call that stands for the child in its log."""

    run: "RunHandle"
    call: RecordedCall


class RunHandle:
    """The seam between a run and those who hold it. `Run` drives one here; a cluster's
    `RemoteChild` follows one that another worker drives."""

    __slots__ = (
        *("graph", "config", "loop", "lock", "ledger", "store", "stream", "parent", "children"),
        *("phase", "ending", "error", "awaiters", "on_done", "__weakref__"),
    )

    def __init__(
        self, workflow: WorkflowBase, run_id: str, journal: Journal | None, parent: Parent | None
    ) -> None:
        self.graph, self.config, self.parent = graph_of(workflow), config_of(workflow), parent
        self.loop = this_loop()
        lock = parent.run.lock if parent else None  # one lock a family, so that none can deadlock
        self.ledger: Ledger = Ledger(Unpacker(self.graph.classes), run_id, journal, lock)
        self.lock: threading.RLock = self.ledger.lock
        self.store = SharedStore(self.ledger, self.graph.state, self.config)
        self.stream = Stream(self.lock)
        self.children: Children[RunHandle] = Children()
        self.phase = _NEW
        self.ending: StopEvent | None = None
        self.error: BaseException | None = None
        self.awaiters: list[asyncio.Future[None]] = []
        self.on_done: list[Callable[[], object]] = []

    @property
    def run_id(self) -> str:
        return self.ledger.run_id

    @property
    def is_done(self) -> bool:
        return self.phase is _DONE

    @property
    def is_set_aside(self) -> bool:
        """Cancelled or suspended: its open work stays as it is, whatever its children now do."""
        if self.phase in (Phase.STOPPING, Phase.DONE):
            return isinstance(self.ending, WorkflowCancelledEvent | None)
        return self.phase is Phase.CANCELLING

    # What differs with where the run is driven

    def cancel(self) -> None:
        """End the run and its children for good."""
        raise NotImplementedError

    def suspend(self, error: BaseException | None = None) -> None:
        """Let go of the run in this process, and leave it as the journal has it."""
        raise NotImplementedError

    def refresh(self) -> None:
        """The parent's inbox says that this run has parked or ended elsewhere."""

    def take_from_parent(self, event: Event, is_sole: bool) -> bool:
        """Offer the run an event that was sent to its parent; False if nothing here wanted it."""
        return False

    def write_to_stream(self, frame: Frame, event: Event) -> None:
        """Only a run that is driven here takes events for its stream."""

    def saved(self) -> SavedRun:
        """The run and its unfinished children, less those that are driven elsewhere."""
        state, children = self.ledger.state, self.children
        here = (child for child in children.live if child.ledger.state.uid)
        live = {child.run_id.removesuffix(state.branch): child.saved() for child in here}
        return SavedRun(state, children.saved | live)

    # Events

    def receive(self, event: Event, step: str | None) -> None:
        """Take an event from outside. A run that is not driven here gets it in its inbox."""
        if self.ledger.journal and self.ledger.can_resume():
            self.ledger.journal.deliver(self.run_id, mail.event_message(event, step))
        else:
            self.warn_dropped(event)

    async def send(self, event: Event, step: str | None) -> None:
        """`receive`, and wait until the event is on the disk."""
        if self.ledger.can_resume():
            await in_thread(RunHandle.receive, self, event, step)
        else:
            self.warn_dropped(event)

    def warn_dropped(self, event: Event) -> None:
        name = type(event).__name__
        _log.warning("Run %r dropped a %s: nothing in it waits for it.", self.run_id, name)

    def announce(self, question: Event, number: int) -> None:
        """Show a question on the run's stream, and on those of the runs that it is a child of."""
        run = self
        run.stream.add(number, number != REPEATED, question)
        while run.parent:
            run = run.parent.run
            run.stream.add(run.ledger.state.streamed, False, question)

    def entries(self, after: int | None, internal: bool) -> AsyncIterator[Entry]:
        """The run's stream, as `WorkflowHandler.stream_events` describes it."""
        stored = self.stored_entries if self.ledger.journal else None
        if after is None and self.parent and stored:
            after = 0  # a step that replays must see all that it saw the first time
        return self.stream.follow(after, internal, stored)

    def stored_entries(self, after: int) -> Iterator[Entry]:
        journal, unpack = self.ledger.journal, self.ledger.unpack
        assert journal is not None
        for number, record in StoredStream().read(journal.read(self.run_id, whole=True).commits):
            if number > after:
                yield number, True, stamped(unpack.strict(record.event), record.question_id)

    # The end

    async def wait(self) -> None:
        """Wait until the run is done. If the last to wait is cancelled, the run is suspended."""
        with self.lock:
            if self.phase is _DONE:
                return
            signal = asyncio.get_running_loop().create_future()
            self.awaiters.append(signal)
        try:
            await signal
        except asyncio.CancelledError:
            if all(awaiter.done() for awaiter in self.awaiters):
                if self.parent and self.ledger.is_open:
                    self.parent.call.abandon()
                self.suspend()
            raise

    def when_done(self, callback: Callable[[], object]) -> None:
        """Call back before anyone who awaits the run wakes; at once if it is done."""
        with self.lock:
            if self.is_done:
                callback()
            else:
                self.on_done.append(callback)

    def conclude(self, ending: StopEvent) -> None:
        """Give the outcome of a run that ended earlier, or elsewhere."""
        ledger = self.ledger
        if ledger.journal and ledger.claim:
            ledger.journal.release(ledger.claim)
        self.ending, self.error = ending, error_of(ending)
        ledger.state.streamed = ledger.state.streamed or 1
        if self.parent:
            self.parent.run.children.absent.pop(self.run_id, None)
            if self.parent.call.entry.outcome == OPEN:
                self.on_done.append(self.tell_parent)
        self.settle()

    def settle(self) -> None:
        """Tell those who await or stream the run that it is over."""
        with self.lock:
            if self.phase is _DONE:
                return
            self.phase = _DONE
            if self.ending is not None:
                self.stream.add(self.ledger.state.streamed, True, self.ending)
            self.stream.end()
            for callback in self.on_done:
                try:
                    callback()
                except Exception as error:  # noqa: BLE001 (raised to whoever awaits the run)
                    self.error = self.error or error
            self.on_done.clear()
            for awaiter in self.awaiters:
                wake(awaiter)

    def tell_parent(self) -> None:
        """Record how this child ended: as its id if the journal has it, and else as its ending."""
        assert self.parent is not None
        above, call = self.parent
        if above.is_set_aside:  # the child stays in the family, for `Context.to_dict`
            return
        above.children.remove(self, call.attempt)
        with suppress(JournalError):  # the parent's handler has it
            if self.ending is not None:
                is_stored = above.ledger.journal and self.ledger.journal
                outcome = RETURNED if self.error is None else RAISED
                call.end(outcome, self.run_id if is_stored else self.ending)
            above.ledger.advance()


_NEW, _DONE = Phase.NEW, Phase.DONE  # an enum is slow to look in


def this_loop() -> asyncio.AbstractEventLoop:
    if loop := running_loop():
        return loop
    raise WorkflowRuntimeError(
        "A run needs a running event loop. Call run() inside an async function, await it there, "
        "and start that function with asyncio.run."
    )
