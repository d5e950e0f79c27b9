"""Getting a run going: anew, from a context, from its journal, or as the child of a step."""

import os
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from pydantic import ValidationError

from treadle.journal import codec
from treadle.journal.classes import known_as, under_former_names
from treadle.journal.protocol import FINAL, MAX_RUN_ID, Journal, RunInfo, in_a_hurry
from treadle.support.concurrency import asyncio_run, running_loop
from treadle.support.errors import (
    InputError,
    JournalError,
    RunOwnedError,
    WorkflowRuntimeError,
    faults_of,
)
from treadle.workflow.context import Context, attach, hand_over, ledger_of
from treadle.workflow.core import records, snapshot, turns
from treadle.workflow.core.diff import PUT
from treadle.workflow.core.export import SavedRun
from treadle.workflow.core.identity import Identity
from treadle.workflow.core.state import UID_LENGTH
from treadle.workflow.core.store_values import CALLER, TURN
from treadle.workflow.core.work import OPEN, text_of
from treadle.workflow.definition.base import WorkflowBase, config_of, graph_of, prepare
from treadle.workflow.definition.caller import Caller, acting, as_data, from_data
from treadle.workflow.definition.events import StartEvent, StopEvent, stamped
from treadle.workflow.definition.graph import Graph
from treadle.workflow.effects import sending
from treadle.workflow.effects.calls import RecordedCall, as_logged, recording_frame
from treadle.workflow.effects.frame import current
from treadle.workflow.effects.stream import REPEATED
from treadle.workflow.runtime import idle, inbox
from treadle.workflow.runtime.code_check import check_fit
from treadle.workflow.runtime.handle import Parent, RunHandle, this_loop
from treadle.workflow.runtime.run import Host, Run
from treadle.workflow.store.edit_lock import EditLock
from treadle.workflow.store.validation import require_fields, with_defaults

Place = Callable[[WorkflowBase, str, Parent, StartEvent], RunHandle | None]

placing: ContextVar[Place | None] = ContextVar("treadle_placing", default=None)
"""Where it is set, it is offered each new child run, and may have that driven elsewhere."""


def start(
    workflow: WorkflowBase,
    ctx: Context[Any] | None,
    given: StartEvent | None,
    fields: dict[str, Any],
    run_id: str | None,
    session: str | None = None,
) -> RunHandle:
    """`Workflow.run`; or the next turn of a `session` that the journal has."""
    prepare(workflow)
    if ctx is not None and not isinstance(ctx, Context):
        raise InputError("run() takes its input by keyword, as in run(topic=...).")
    saved = None if ctx is None else hand_over(ctx)
    if saved and saved.state.status == "cancelled" and (given is not None or fields):
        saved = None
    event = None if saved else start_event_of(graph_of(workflow), given, fields)
    run = _new_run(workflow, run_id, event, session)
    ledger, parent = run.ledger, run.parent
    with run.lock:
        saved = _saved_child(run) or saved
        if parent and parent.call.is_held:
            pass
        elif saved and not saved.is_running:  # a child that ended just before it was saved
            ledger.state, ledger.journal = saved.state, None
            run.conclude(ledger.unpack.strict(ledger.state.ending))
        elif parent is None or parent.call.entry.outcome == OPEN:
            is_plain = parent and not parent.call.is_doubtful and not (ctx or saved or session)
            place = placing.get() if is_plain else None
            if place and parent and event and (away := place(workflow, run.run_id, parent, event)):
                return away
            _begin(workflow, run, ctx, event, saved, session)
        else:
            _recall(run, ctx, parent.run.ledger.unpack.strict(parent.call.entry.result))
        if parent:
            parent.run.ledger.advance()
    if ctx is not None:
        attach(ctx, run)
    return run


def resume(workflow: WorkflowBase, run_id: str) -> Run:
    """`Workflow.resume`."""
    prepare(workflow)
    if (journal := config_of(workflow).journal) is None:
        raise JournalError(
            f"Run {run_id!r} can't be resumed: this workflow has no journal. "
            'Make it with journal="runs.db".'
        )
    run = Run(workflow, check_run_id(run_id), journal)
    with run.lock:
        run.connect(partial(_take_up, run))
    return run


def first_commit(
    workflow: WorkflowBase, event: StartEvent, caller: Caller | None, *, is_turn: bool = False
) -> bytes:
    """How a run of this event begins, for one that is stored now and driven later."""
    if running_loop() is None:  # a `Run` belongs to one

        async def on_a_loop() -> bytes:
            return first_commit(workflow, event, caller, is_turn=is_turn)

        return asyncio_run(on_a_loop())
    run = Run(workflow, "")
    run.ledger.buffer = []
    _record_start(run, None, event, caller, is_turn)
    return run.ledger.take_commit(0.0)


def hosted(
    journal: Journal, workflow: WorkflowBase, run_id: str, host: Host, kind: type[Run] = Run
) -> Run:
    """Take a stored run up for a server or a worker. One that has failed is not reopened."""
    run = kind(workflow, run_id, journal, host=host)
    with run.lock, in_a_hurry():
        _take_up(run)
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


def has_input(run: RunInfo, event: StartEvent | None) -> bool:
    """Whether a stored run was started with this event."""
    digest = partial(codec.fingerprint, event)
    return run.input == digest() or run.input in under_former_names(digest)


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


def caller_under(parent: Parent | None) -> Caller | None:
    """Whom a run that is started now is for."""
    inherited = parent.run.ledger.state.store.values.get(CALLER) if parent else None
    return acting() or from_data(inherited)


def _new_run(
    workflow: WorkflowBase, run_id: str | None, event: StartEvent | None, session: str | None
) -> Run:
    """Inside a step, the run is a child: a recorded call, in its parent's journal if it has one."""
    this_loop()
    frame, journal = recording_frame(current.get()), config_of(workflow).journal
    if frame is None:
        return Run(workflow, new_run_id(run_id), journal)
    if run_id is not None:
        check_run_id(run_id)
    title, digest = as_logged(
        frame,
        "child",
        lambda: (known_as(type(workflow)), Identity(event, run_id=run_id or session).digest),
    )
    call = RecordedCall.now(frame, "child", title, digest)
    above = call.run
    assert isinstance(above, Run)
    run_id = run_id or f"{title[:100]}-{call.key}{above.ledger.state.branch}"
    journal = above.ledger.journal or journal
    run = type(above)(workflow, run_id, journal, Parent(above, call), above.host)
    if not call.is_reused:  # else its failed child is reopened first, in case of a crash
        with run.lock:
            above.ledger.advance()
    return run


def _saved_child(run: Run) -> SavedRun | None:
    """What `Context.to_dict` saved of this child, if its parent was restored with it."""
    if not (run.parent and (siblings := run.parent.run.children).saved and siblings.absent):
        return None
    saved_id = run.run_id.removesuffix(run.parent.run.ledger.state.branch)
    if saved_id in siblings.saved:
        siblings.absent[run.run_id] = siblings.absent.pop(saved_id)
    return siblings.saved.pop(saved_id, None)


def _recall(run: Run, ctx: Context[Any] | None, outcome: str | StopEvent) -> None:
    """A child that has ended. Its parent's log has its ending or, if it was journalled, its id."""
    if not isinstance(outcome, str):
        run.ledger.journal = None
        _seed(run, ctx)
        return run.conclude(outcome)
    if run.ledger.journal is None:
        raise JournalError(
            f"The result of the child run {outcome!r} is in the journal of the run that this "
            "context was saved from. Give the workflow that journal."
        )
    run.ledger.run_id = outcome
    run.connect(partial(_take_up, run))


def _seed(run: Run, ctx: Context[Any] | None) -> None:
    """Give the store what the context holds, and the defaults of the state's model."""
    ledger, model = run.ledger, run.store.model
    if ctx is None and model is None:
        return
    store = (ledger_of(ctx) if ctx else ledger).state.store
    values = {key: store.share(key) for key in store.values if key not in (CALLER, TURN)}
    if model:
        values = with_defaults(model, values)
        require_fields(model, values)
    for key, value in values.items():
        if key not in ledger.state.store.values:
            _put(run, key, value)


def _put(run: Run, key: str, value: Any) -> None:
    changes = run.ledger.pack([[PUT, [key], value]], f'The value for "{key}"')
    run.ledger.record(records.StoreWritten(0, (), None, None, changes))


def _join(run: Run, session: str | None) -> None:
    """Give a turn that has yet to begin its place in its session, and so its store."""
    ledger, run.session = run.ledger, session
    if ledger.state.store.values.get(TURN) != 0 or not (session and ledger.journal):
        return
    found = ledger.journal.sessions(id=session)
    if not (place := found and turns.take_turn(ledger.journal, found[0], run.run_id)):
        raise RunOwnedError(
            f"Session {session!r} is busy with another turn. Resume {run.run_id!r} when that ends."
        )
    ledger.record(place)


def _record_start(
    run: Run, ctx: Context[Any] | None, event: StartEvent, caller: Caller | None, is_turn: bool
) -> None:
    run.ledger.record(records.RunBegan(new_uid()))
    if caller:
        _put(run, CALLER, as_data(caller))
    if is_turn:  # its store comes from its session, once the turns before it have ended
        _put(run, TURN, 0)
    else:
        _seed(run, ctx)
    output = records.Output(sending.name_of(run, event), sending.packed_event(run, event), ())
    run.ledger.record(records.EventSent(0, (), None, output, None))


def _begin(
    workflow: WorkflowBase,
    run: Run,
    ctx: Context[Any] | None,
    event: StartEvent | None,
    saved: SavedRun | None,
    session: str | None,
) -> None:
    ledger, journal, caller = run.ledger, run.ledger.journal, caller_under(run.parent)
    ledger.buffer = [] if journal else None
    if saved:
        state = ledger.state = saved.state
        run.children.saved = saved.children
        run.children.absent = {child_id: [] for child_id in saved.children}
        state.status, state.ending = "running", None
        state.uid = f"{state.uid[:UID_LENGTH]}-{os.urandom(4).hex()}"
        run.stream.begin_after(state.streamed)
        if ledger.buffer is not None:
            ledger.buffer.append(records.RunLoaded(snapshot.dump(state, text_of)))
        _fit_to_code(run)
    else:
        assert event is not None
        _record_start(run, ctx, event, caller, session is not None)
    if journal is None:
        return _open(run)
    parent = run.parent.run.run_id if run.parent and run.parent.run.ledger.journal else None
    name = ledger.state.store.values.get(CALLER, {}).get("name")
    info = RunInfo(run.run_id, workflow.workflow_name, codec.fingerprint(event), parent)
    info = replace(info, caller=name, session=session)
    first = ledger.take_commit(0.0)

    def create() -> None:
        ledger.claim = journal.create(info, first)
        if ledger.claim is None:
            return _take_up(run, info, event)
        journal.sync()
        if session:  # from here on it is like a turn that had to wait
            journal.release(ledger.claim)
            return _take_up(run)
        _open(run)

    run.connect(create)


def _take_up(run: Run, again: RunInfo | None = None, event: StartEvent | None = None) -> None:
    """Go on with a stored run, or give its result. It may be being started `again`, with
    `event`."""
    ledger, journal, host = run.ledger, run.ledger.journal, run.host
    assert journal is not None
    info = journal.info(run.run_id)
    if again and not (has_input(info, event) and again.caller in (None, info.caller)):
        raise InputError(
            f"Run {run.run_id!r} was started with other input, or for another caller. Give the "
            "same input to continue it, or choose another run id."
        )
    ledger.buffer = None
    if info.status in FINAL:
        history = journal.read(run.run_id)
    else:
        if info.owner and not (host or run.parent):
            idle.make_way_for(run)
        ledger.claim, history = journal.claim(run.run_id, force=bool(host and host.take_over))
    try:
        run.clock.reset(ledger.recover(history, host.woken if host else inf))
        state = ledger.state
        # With open jobs, the error names their steps.
        if not run.graph.shares_a_step(state.plan) and (again or not state.jobs):
            raise InputError(
                f"Run {run.run_id!r} is one of {info.workflow}, which shares no step with "
                f"{run.graph.title}. Use that workflow, or another run id."
            )
        # A child's failure stands until its parent's step is tried again.
        failure_stands = not run.parent.call.is_reused if run.parent else host
        if state.status in FINAL or (state.status == "failed" and failure_stands):
            run.stream.begin_after(state.streamed - 1)
            return run.conclude(ledger.unpack.strict(state.ending))
        ledger.buffer, ledger.stored_status = [], journal.info(run.run_id).status
        run.stream.begin_after(state.streamed)
        if state.status == "failed":
            ledger.record(records.RunReopened(True))
            run.clock.reset(0.0)
        _join(run, info.session)
        _fit_to_code(run)
        children = journal.list(parent=run.run_id)
        run.children.absent = {c.run_id: [] for c in children if c.status not in FINAL}
        _open(run, is_resumed=True)
    finally:
        if ledger.claim and not ledger.is_open and run.ending is None:
            journal.release(ledger.claim)


def _fit_to_code(run: Run) -> None:
    """Refuse a run whose open work the code no longer has; else go on under the code's plan."""
    state, graph = run.ledger.state, run.graph
    if names := graph.renames(state.plan):
        run.ledger.record(records.StepsRenamed(names))
    check_fit(run)
    if state.plan == graph.plan:
        state.plan = graph.plan
    else:
        run.ledger.record(records.Planned(graph.plan))
    _seed(run, None)
    if state.editor:
        run.store.edit_lock = EditLock()


def _open(run: Run, *, is_resumed: bool = False) -> None:
    ledger, call = run.ledger, run.parent.call if run.parent else None
    run.open()
    if run.parent and call:
        siblings = run.parent.run.children
        siblings.add(run)
        siblings.note(run, call.attempt, is_waiting=False)
        run.on_done.append(run.tell_parent)
        if run.host and run.host.on_child:
            run.host.on_child(run)
        for event, is_sole in siblings.absent.pop(run.run_id, ()):
            inbox.deliver(run, event, passed=True, is_sole=is_sole)
    if is_resumed:
        run.read_mail()
        for ask in ledger.state.asks.values() if ledger.is_open else ():
            if ask.question:
                run.announce(stamped(ledger.unpack.strict(ask.question), ask.id), REPEATED)
        sending.let_go_soon(run, *ledger.state.passing)
    if call and call.entry.abandoned is not None:
        run.loop.call_later(call.patience(), run.start)
    elif call and call.is_doubtful:
        cleared = run.loop.create_task(call.clear_doubt())
        cleared.add_done_callback(lambda _: None if cleared.cancelled() else _let_in(run))
    else:
        _let_in(run)


def _let_in(run: Run) -> None:
    """Start the run's steps once `num_concurrent_runs` has a place for it."""
    limit, above = run.config.run_limit, run.parent
    while limit and above:  # a run that waited for a place which its ancestor holds would hang
        if above.run.ledger.is_open and above.run.config.run_limit is limit:
            limit = None
        above = above.run.parent
    if limit is None:
        return run.start()
    run.ledger.try_advance()
    if run.ledger.is_open:
        run.on_done.append(partial(limit.leave, run.start))
        limit.enter(run.start, run.loop)
