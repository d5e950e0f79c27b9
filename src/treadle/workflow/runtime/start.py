"""Getting a run going: anew, from a context, from its journal, or as the child of a step."""

import asyncio
import os
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from math import inf
from typing import Any

from pydantic import ValidationError

from treadle.journal import codec, protocol
from treadle.journal.protocol import FINAL, MAX_RUN_ID, Journal, RunInfo
from treadle.support.errors import (
    ContextStateError,
    InputError,
    JournalError,
    WorkflowRuntimeError,
    faults_of,
)
from treadle.workflow.context import Context
from treadle.workflow.core import snapshot
from treadle.workflow.core.diff import PUT
from treadle.workflow.core.export import SavedRun
from treadle.workflow.core.identity import Identity
from treadle.workflow.core.records import (
    EventSent,
    Output,
    Planned,
    RunBegan,
    RunLoaded,
    RunReopened,
    StoreWritten,
)
from treadle.workflow.core.state import UID_LENGTH
from treadle.workflow.core.work import OPEN, RAISED, RETURNED, text_of
from treadle.workflow.definition.base import WorkflowBase, config_of, graph_of
from treadle.workflow.definition.events import StartEvent, StopEvent
from treadle.workflow.definition.graph import Graph
from treadle.workflow.effects import sending
from treadle.workflow.effects.calls import RecordedCall, recording_frame
from treadle.workflow.effects.frame import current
from treadle.workflow.effects.stream import REPEATED, Stream
from treadle.workflow.handler import WorkflowHandler
from treadle.workflow.runtime import idle, inbox
from treadle.workflow.runtime.code_check import check_fit
from treadle.workflow.runtime.endings import error_of
from treadle.workflow.runtime.run import Host, Run
from treadle.workflow.store.edit_lock import EditLock
from treadle.workflow.store.validation import require_fields, with_defaults

_RETRY_SECONDS = 0.1

placing: ContextVar["Callable[[WorkflowBase, Run, StartEvent], WorkflowHandler | None] | None"] = (
    ContextVar("treadle_placing", default=None)
)
"""Where it is set, it is offered each new child run, and may have that driven elsewhere."""


def start(
    workflow: WorkflowBase,
    ctx: Context[Any] | None,
    given: StartEvent | None,
    fields: dict[str, Any],
    run_id: str | None,
) -> WorkflowHandler:
    if ctx is not None and not isinstance(ctx, Context):
        raise InputError("run() takes its input by keyword, as in run(topic=...).")
    if ctx is not None and ctx._ledger.is_open:
        raise ContextStateError(
            "This context is already running. Await that run first, or give each run a Context of "
            "its own; a step's ctx can't start another run."
        )
    if ctx is not None:
        ctx._ledger.flush_outside()
    restored = ctx._restored if ctx is not None and ctx.is_running else None
    if restored and restored.state.status == "cancelled" and (given is not None or fields):
        restored = None
    event = None if restored else start_event_of(graph_of(workflow), given, fields)
    run, parent = _new_run(workflow, run_id, event)
    with run.lock:
        restored = _adopt(run) or restored
        if restored and not restored.is_running:  # a child that ended just before it was saved
            run.state, run.journal = restored.state, None
            _conclude(run, run.unpack.strict(run.state.ending))
        elif parent is None or parent.call.outcome == OPEN:
            is_plain = parent and not parent.is_doubtful and ctx is None and restored is None
            place = placing.get() if is_plain else None
            if place and event and (away := place(workflow, run, event)):
                return away
            _begin(workflow, run, ctx, event, restored)
        else:
            _recall(workflow, run, ctx, parent.run.unpack.strict(parent.call.result))
        if parent:
            parent.run.advance()
    if ctx is not None:
        ctx._move_to(run)
    return WorkflowHandler(run, ctx)


def resume(workflow: WorkflowBase, run_id: str) -> WorkflowHandler:
    if config_of(workflow).journal is None:
        raise JournalError(
            f"Run {run_id!r} can't be resumed: this workflow has no journal. "
            'Make it with journal="runs.db".'
        )
    run = Run(workflow, check_run_id(run_id), _running_loop())
    run.journal = config_of(workflow).journal
    with run.lock:
        _when_reachable(run, lambda: _take_up(workflow, run))
    return WorkflowHandler(run)


def first_commit(workflow: WorkflowBase, event: StartEvent) -> bytes:
    """How a run of this event begins, for one that is stored now and driven later."""
    run = Run(workflow, "", _running_loop())
    run.buffer = []
    _record_start(run, None, event)
    return run.take_commit(0.0)


def hosted(journal: Journal, workflow: WorkflowBase, run_id: str, host: Host) -> Run:
    """Take a stored run up for a server or a worker. One that has failed is not reopened."""
    run = Run(workflow, run_id, _running_loop())
    run.journal, run.host = journal, host
    with run.lock, protocol.in_a_hurry():
        _take_up(workflow, run)
    return run


def start_event_of(graph: Graph, given: StartEvent | None, fields: dict[str, Any]) -> StartEvent:
    if given is None:
        try:
            return graph.start(**fields)
        except ValidationError as error:
            raise WorkflowRuntimeError(
                f"The run's input ({', '.join(fields) or 'none'}) doesn't fit "
                f"{graph.start.__name__}. {faults_of(error)}."
            ) from None
    if not isinstance(given, StartEvent) or not graph.takers(type(given)):
        raise InputError(
            f"start_event must be a StartEvent that a step takes: here a {graph.start.__name__}, "
            f"not a {type(given).__name__}."
        )
    if fields:
        warnings.warn("run() ignores its other keywords when given a start_event.", stacklevel=4)
    return given


def check_run_id(run_id: str) -> str:
    if not (isinstance(run_id, str) and 0 < len(run_id) <= MAX_RUN_ID and run_id.isprintable()):
        raise InputError(
            f"A run id is 1 to {MAX_RUN_ID} printable characters, and {run_id!r:.220} is not."
        )
    return run_id


def new_run_id(given: str | None) -> str:
    return os.urandom(6).hex() if given is None else check_run_id(given)


def new_uid() -> str:
    return os.urandom(UID_LENGTH // 2).hex()


def _running_loop() -> asyncio.AbstractEventLoop:
    if loop := asyncio._get_running_loop():
        return loop
    raise WorkflowRuntimeError(
        "A run needs a running event loop. Call run() inside an async function, await it there, "
        "and start that function with asyncio.run."
    )


def _new_run(
    workflow: WorkflowBase, run_id: str | None, event: StartEvent | None
) -> tuple[Run, RecordedCall | None]:
    loop, frame, parent = _running_loop(), recording_frame(current.get()), None
    if run_id is not None:
        check_run_id(run_id)
    if frame is not None:
        title = graph_of(workflow).title
        parent = RecordedCall.now(frame, "child", title, Identity(event, run_id=run_id).digest)
        run_id = run_id or f"{title[:100]}-{parent.key}{parent.run.state.branch}"
    run = Run(workflow, run_id or new_run_id(None), loop)
    run.journal = config_of(workflow).journal
    if parent:
        run.parent, run.lock = parent, parent.run.lock  # one lock a family, so none can deadlock
        run.stream, run.host = Stream(run.lock), parent.run.host
        run.journal = parent.run.journal or run.journal
        if not parent.is_reused:  # else its failed child is reopened first, in case of a crash
            with run.lock:
                parent.run.advance()
    return run, parent


def _adopt(run: Run) -> SavedRun | None:
    """What `Context.to_dict` saved of this child, if its parent was restored with it."""
    if not (run.parent and (above := run.parent.run).adopted and above.absent):
        return None
    saved_id = run.run_id.removesuffix(above.state.branch)
    if saved_id in above.adopted:
        above.absent[run.run_id] = above.absent.pop(saved_id)
    return above.adopted.pop(saved_id, None)


def _recall(
    workflow: WorkflowBase, run: Run, ctx: Context[Any] | None, outcome: str | StopEvent
) -> None:
    """A child that has ended. Its parent's log has its ending or, if it was journalled, its id."""
    if not isinstance(outcome, str):
        run.journal = None
        _seed(run, ctx)
        return _conclude(run, outcome)
    if run.journal is None:
        raise JournalError(
            f"The result of the child run {outcome!r} is in the journal of the run that this "
            "context was saved from. Give the workflow that journal."
        )
    run.run_id = outcome
    _when_reachable(run, lambda: _take_up(workflow, run))


def _seed(run: Run, ctx: Context[Any] | None) -> None:
    """Give the store what the context holds, and the defaults of the state's model."""
    if ctx is None and run.model is None:
        return
    store = (ctx._ledger if ctx else run).state.store
    values = {key: store.share(key) for key in store.values}
    if run.model:
        values = with_defaults(run.model, values)
        require_fields(run.model, values)
    for key, value in values.items():
        if key not in run.state.store.values:
            changes = run.pack([[PUT, [key], value]], f'The value for "{key}"')
            run.record(StoreWritten(0, (), None, None, changes))


def _record_start(run: Run, ctx: Context[Any] | None, event: StartEvent) -> None:
    run.record(RunBegan(new_uid()))
    _seed(run, ctx)
    output = Output(sending.name_of(run, event), sending.packed_event(run, event), ())
    run.record(EventSent(0, (), None, output, None))


def _begin(
    workflow: WorkflowBase,
    run: Run,
    ctx: Context[Any] | None,
    event: StartEvent | None,
    restored: SavedRun | None,
) -> None:
    run.buffer = [] if run.journal else None
    if restored:
        run.state, run.adopted = restored.state, restored.children
        run.absent = {child_id: [] for child_id in restored.children}
        run.state.status, run.state.ending = "running", None
        run.state.uid = f"{run.state.uid[:UID_LENGTH]}-{os.urandom(4).hex()}"
        run.stream.begin_after(run.state.streamed)
        if run.buffer is not None:
            run.buffer.append(RunLoaded(snapshot.dump(run.state, text_of)))
        _fit_to_code(run)
    else:
        assert event is not None
        _record_start(run, ctx, event)
    if run.journal is None:
        return _open(workflow, run)
    parent = run.parent.run.run_id if run.parent and run.parent.run.journal else None
    info = RunInfo(run.run_id, workflow.workflow_name, codec.fingerprint(event), parent)
    journal, first = run.journal, run.take_commit(0.0)

    def create() -> None:
        run.claim = journal.create(info, first)
        if run.claim is None:
            return _take_up(workflow, run, info)
        journal.sync()
        _open(workflow, run)

    _when_reachable(run, create)


def _when_reachable(run: Run, open_run: Callable[[], None]) -> None:
    """Open the run now or, if its journal is away, once that is back. The loop stays free."""
    deadline = time.monotonic() + protocol.PATIENCE_SECONDS
    deferred: list[Callable[[], object]] = []

    def attempt() -> None:
        run.deferred = None
        try:
            with protocol.in_a_hurry():
                open_run()
        except protocol.JournalAwayError:
            if time.monotonic() > deadline:
                raise
            run.deferred = deferred
            run.loop.call_later(_RETRY_SECONDS, again)

    def again() -> None:
        with run.lock:
            try:
                if run.parent and not run.parent.frame.is_live():
                    raise WorkflowRuntimeError(f"Run {run.run_id!r} has lost its parent.")
                attempt()
            except Exception as error:  # noqa: BLE001 - the handler raises it
                run.deferred, run.error = None, error
                run.settle()
            for action in deferred if run.deferred is None else ():
                with suppress(JournalError):
                    action()

    attempt()


def _take_up(workflow: WorkflowBase, run: Run, again: RunInfo | None = None) -> None:
    """Go on with a stored run, or give its result. `again` is how it is being started again."""
    journal, host = run.journal, run.host
    assert journal is not None
    info = journal.info(run.run_id)
    if again and again.input != info.input:
        raise InputError(
            f"Run {run.run_id!r} was started with other input. Give the same input to continue it, "
            "or choose another run id."
        )
    run.buffer = None
    if info.status in FINAL:
        history = journal.read(run.run_id)
    else:
        if info.owner and not (host or run.parent):
            idle.make_way_for(run)
        run.claim, history = journal.claim(run.run_id, force=bool(host and host.take_over))
    try:
        run.spent = run.recover(history, host.woken if host else inf)
        state = run.state
        is_stranger = not state.plan["steps"].keys() & run.graph.steps.keys()
        if is_stranger and (again or not state.jobs):  # with open jobs, the error names their steps
            raise InputError(
                f"Run {run.run_id!r} is one of {info.workflow}, which shares no step with "
                f"{run.graph.title}. Use that workflow, or another run id."
            )
        # A child's failure stands until its parent's step is tried again.
        is_over = state.status == "failed" and (not run.parent.is_reused if run.parent else host)
        if is_over or state.status in FINAL:
            run.stream.begin_after(state.streamed - 1)
            return _conclude(run, run.unpack.strict(state.ending))
        run.buffer, run.status = [], journal.info(run.run_id).status
        run.stream.begin_after(state.streamed)
        if state.status == "failed":
            run.record(RunReopened(True))
            run.spent = 0.0
        _fit_to_code(run)
        children = journal.list(parent=run.run_id)
        run.absent = {c.run_id: [] for c in children if c.status not in FINAL} or None
        _open(workflow, run, is_resumed=True)
    finally:
        if run.claim and not run.is_open and run.ending is None:
            journal.release(run.claim)


def _fit_to_code(run: Run) -> None:
    """Refuse a run whose open work the code no longer has; else go on under the code's plan."""
    state, graph = run.state, run.graph
    check_fit(run)
    if state.plan == graph.plan:
        state.plan = graph.plan
    else:
        run.record(Planned(graph.plan))
    _seed(run, None)
    if state.editor:
        run.edits = EditLock()


def _open(workflow: WorkflowBase, run: Run, *, is_resumed: bool = False) -> None:
    run.schemas = config_of(workflow).schemas
    run.open(is_gated=config_of(workflow).run_limit is not None)
    if parent := run.parent:
        parent.run.children = parent.run.children or {}
        parent.run.children[run] = None
        parent.attempt.children = parent.attempt.children or {}
        parent.attempt.children[run] = False
        parent.run.update_blocked(parent.attempt)
        run.on_done.append(_tell_parent)
        for event, is_sole in (parent.run.absent or {}).pop(run.run_id, ()):
            inbox.deliver(run, event, passed=True, is_sole=is_sole)
    if is_resumed:
        run.read_mail()
        for ask in run.state.asks.values() if run.is_open else ():
            if ask.question:
                question = sending.stamped(run.unpack.strict(ask.question), ask.id)
                sending.announce(run, question, REPEATED)
        sending.let_go_soon(run, *run.state.passing)
    if parent and parent.call.abandoned is not None:
        run.loop.call_later(parent.patience(), run.start)
    elif parent and parent.is_doubtful:
        cleared = run.loop.create_task(parent.clear_doubt())
        cleared.add_done_callback(lambda _: None if cleared.cancelled() else _let_in(workflow, run))
    else:
        _let_in(workflow, run)


def _let_in(workflow: WorkflowBase, run: Run) -> None:
    if not run.is_open:
        return
    if (limit := config_of(workflow).run_limit) and not _is_recursive(workflow, run):
        run.try_advance()
        if not run.is_done:
            run.on_done.append(lambda done: limit.leave(done.start))
            limit.enter(run.start, run.loop)
    else:
        run.start()


def _is_recursive(workflow: WorkflowBase, run: Run) -> bool:
    """A run that waited for a turn which its own ancestor holds would wait for ever."""
    parent = run.parent
    return bool(parent and (parent.run.workflow is workflow or _is_recursive(workflow, parent.run)))


def _conclude(run: Run, ending: StopEvent) -> None:
    if run.journal and run.claim:
        run.journal.release(run.claim)
    run.ending, run.error = ending, error_of(ending)
    run.state.streamed = run.state.streamed or 1
    if run.parent and run.parent.run.absent:
        run.parent.run.absent.pop(run.run_id, None)
    if run.parent and run.parent.call.outcome == OPEN:
        run.on_done.append(_tell_parent)
    run.settle()


def _tell_parent(child: Run) -> None:
    parent = child.parent
    assert parent is not None
    if parent.run.is_set_aside:  # the child stays in the family, for `Context.to_dict`
        return
    (parent.run.children or {}).pop(child, None)
    (parent.attempt.children or {}).pop(child, None)
    parent.run.update_blocked(parent.attempt)
    with suppress(JournalError):  # the parent's handler has it
        if child.ending is not None:
            outcome = RETURNED if child.error is None else RAISED
            is_stored = parent.run.journal and child.journal
            parent.end(outcome, child.run_id if is_stored else child.ending)
        parent.run.advance()
