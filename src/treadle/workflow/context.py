"""`Context`: what a step, or the code around a run, does to that run."""

import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from math import inf, isnan
from time import time
from types import FunctionType
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar, cast, overload
from weakref import ref

from treadle.support.errors import ContextStateError, InputError, WorkflowRuntimeError
from treadle.support.unwrapped import about_foreign_event
from treadle.workflow.core import export
from treadle.workflow.core.export import SavedRun
from treadle.workflow.core.identity import Identity
from treadle.workflow.core.ledger import Ledger, Unpacker
from treadle.workflow.core.serializers import Serializer
from treadle.workflow.core.store_values import CALLER, OWN
from treadle.workflow.definition.base import WorkflowBase, config_of, graph_of
from treadle.workflow.definition.caller import Caller, from_data
from treadle.workflow.definition.events import Event
from treadle.workflow.definition.spec import StepContext, UnlessDurable
from treadle.workflow.effects import notes, sending, waits
from treadle.workflow.effects.calls import record_call
from treadle.workflow.effects.frame import Attempt, Frame, current, frame_in, refuse_if_cut_off
from treadle.workflow.effects.stream import Stream
from treadle.workflow.effects.threads import call_in_thread
from treadle.workflow.store.own import OwnStore
from treadle.workflow.store.shared import SharedStore
from treadle.workflow.store.store import Store, move
from treadle.workflow.store.validation import with_defaults

if TYPE_CHECKING:
    from typing_extensions import TypeVar as TypeVarWithDefault

    from treadle.workflow.store.validation import DictState

    S = TypeVarWithDefault("S", default=DictState)
else:
    S = TypeVar("S")

E = TypeVar("E", bound=Event)
T = TypeVar("T")

_LONGEST_SLEEP = timedelta(days=36_525).total_seconds()


@dataclass(frozen=True)
class RetryInfo:
    """Which attempt at a step this is. `retry_number` is 0 for the first."""

    retry_number: int = 0
    elapsed_seconds: float = 0.0
    last_exception: Exception | None = None
    last_failed_at: datetime | None = None


class RunOfContext(Protocol):
    """What a context needs of its run, for all that is not an effect of a step."""

    ledger: Ledger
    store: SharedStore
    stream: Stream

    def receive(self, event: Event, step: str | None) -> None: ...
    def write_to_stream(self, frame: Frame, event: Event) -> None: ...
    def saved(self) -> SavedRun: ...


class Context(StepContext, Generic[S]):
    """A run's store, events and recorded calls. `Context[MyModel]` in a hint types the store.

    Make one yourself to fill the store before a run, or to keep it from one run to the next.
    """

    _run: RunOfContext | None = None
    _attempt: Attempt | None = None
    _saved: SavedRun | None = None
    _store: Store[Any] | None = None

    def __init__(self, workflow: WorkflowBase) -> None:
        if not isinstance(workflow, WorkflowBase):
            raise InputError(
                f"A Context is made for a workflow or an agent, not {workflow!r:.100}."
            )
        graph = graph_of(workflow)
        self._ledger = Ledger(Unpacker(graph.classes))
        self._shared = SharedStore(self._ledger, graph.state, config_of(workflow))
        if graph.state:
            self._ledger.state.store.values = with_defaults(graph.state, {})

    @staticmethod
    def get_step_context() -> "Context[Any]":
        """The `ctx` of the step that is running."""
        frame = current.get()
        if frame is None or frame.attempt is None:
            raise WorkflowRuntimeError("get_step_context() works only inside a running step.")
        return context_of(cast(RunOfContext, frame.attempt.run), frame.attempt)

    def _running(self, method: str) -> RunOfContext:
        if self._run is None:
            raise ContextStateError(
                f"{method} needs a run. Pass this context to run(ctx=...) first."
            )
        return self._run

    def _step(self, method: str) -> Frame:
        frame = frame_in(self._ledger, self._attempt)
        if frame.attempt is None:
            raise ContextStateError(f"{method} works only inside a step that is running.")
        return frame

    @property
    def store(self) -> Store[S]:
        """The state that the run's steps share."""
        store = self._store = self._store or Store(self._shared, self._attempt)
        return store

    @property
    def run_id(self) -> str:
        """The id of the run that this context was last given to."""
        return self._running("run_id").ledger.run_id

    @property
    def caller(self) -> Caller | None:
        """Whom the run is for, as `authorize` or a `with Caller(...)` block said. No input sets
        it."""
        return from_data(self._ledger.state.store.values.get(CALLER))

    @property
    def is_running(self) -> bool:
        """Whether a run is using this context, or `from_dict` gave it open work to go on with."""
        return self._ledger.is_open or (self._saved is not None and self._saved.is_running)

    def send_event(self, message: Event, step: str | None = None) -> None:
        """Send an event to every step that takes it or, with `step`, to that step alone."""
        run, ledger = self._running("send_event"), self._ledger
        with ledger.lock:
            frame = frame_in(ledger, self._attempt)
            if frame.attempt:
                return sending.send(frame.attempt.run, frame, message, step)
            refuse_if_cut_off(ledger, self._attempt)
            if self._attempt is None or ledger.is_open:
                run.receive(message, step)

    def write_event_to_stream(self, ev: Event | None) -> None:
        """Show an event to those who read the run's stream. No step gets it."""
        run, ledger = self._running("write_event_to_stream"), self._ledger
        with ledger.lock:
            if ev is not None and ledger.is_open:
                run.write_to_stream(frame_in(ledger, self._attempt), ev)

    def collect_events(
        self, ev: Event, expected: Sequence[type[E]], buffer_id: str | None = None
    ) -> list[E] | None:
        """None until the step has been given an event of each listed type; then those, in order.

        Events of other types are ignored. Each `buffer_id` collects apart from the others.
        """
        if not (isinstance(expected, Sequence) and all(map(_is_event_class, expected[:1]))):
            raise InputError(
                f"collect_events takes a list of classes, like [Found] * 3, not {expected!r:.100}."
            )
        with self._ledger.lock:
            frame = self._step("collect_events")
            return waits.collect_events(frame, ev, expected, buffer_id or "") if expected else []

    async def wait_for_event(
        self,
        event_type: type[E],
        waiter_event: Event | None = None,
        waiter_id: str | None = None,
        requirements: dict[str, Any] | None = None,
        timeout: float | None = UnlessDurable(2000),
    ) -> E:
        """Stream `waiter_event`, then give the next `event_type` whose fields equal `requirements`.

        Raises `TimeoutError` after `timeout` seconds; None waits for ever, as a durable run does by
        default. The wait and its deadline outlast a restart. An answer that has this `waiter_id` as
        an extra, or the question's `question_id`, ends this wait alone.
        """
        if not _is_event_class(event_type):
            hint = about_foreign_event(event_type)
            raise InputError(
                f"wait_for_event takes an Event class first, not {event_type!r}.{hint}"
            )
        if not isinstance(waiter_event, Event | None):
            raise InputError(
                "waiter_event is an event, such as InputRequiredEvent(prefix='Go on?'), "
                f"not {waiter_event!r:.100}."
            )
        if not isinstance(requirements, dict | None):
            raise InputError(f"requirements is a dict of fields, not {requirements!r:.100}.")
        if timeout is not None and not (isinstance(timeout, int | float) and not isnan(timeout)):
            raise InputError(f"timeout is a number of seconds or None, not {timeout!r}.")
        frame = self._free_to_wait("wait_for_event")
        if timeout == inf or (isinstance(timeout, UnlessDurable) and frame.ledger.journal):
            timeout = None
        event: E = await waits.wait_for_event(
            frame, event_type, waiter_event, waiter_id, requirements or {}, timeout
        )
        return event

    def _free_to_wait(self, method: str) -> Frame:
        frame = self._step(method)
        if self._shared.edit_lock and self._shared.edit_lock.is_mine():
            raise ContextStateError(
                f"{method} was called inside an edit_state block, which would hold up every "
                "other writer. Wait first, then open the block."
            )
        return frame

    async def sleep(self, seconds: float | timedelta) -> None:
        """Wait, for up to 100 years. The deadline is stored, so a restart doesn't move it.

        A sleeping step holds no worker, and its sleep counts against no timeout.
        """
        span = seconds.total_seconds() if isinstance(seconds, timedelta) else seconds
        if not (isinstance(span, int | float) and span <= _LONGEST_SLEEP):
            raise InputError(
                f"sleep takes seconds or a timedelta, up to 100 years, not {seconds!r:.100}. To "
                "sleep until a time, pass `moment - ctx.now()`."
            )
        await waits.sleep(self._free_to_wait("sleep"), float(max(span, 0)))

    def now(self) -> datetime:
        """The time, in UTC. A step that is resumed or retried gets the times that it got before."""
        with self._ledger.lock:
            return datetime.fromtimestamp(notes.now(self._step("now")), UTC)

    def patched(self, name: str) -> bool:
        """False where this step had passed this point before the line was added; otherwise true.

        Write a change as `if ctx.patched("name"): NEW else: OLD`, so that stored runs go on.
        """
        if not (isinstance(name, str) and name):
            raise InputError(f'Name the change, as in ctx.patched("notify"), not {name!r:.100}.')
        with self._ledger.lock:
            return notes.patched(self._step("patched"), name)

    @overload
    async def call(self, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any) -> T: ...
    @overload
    async def call(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    async def call(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `fn` and record its result, so that no resume or retry calls it again.

        A sync function runs in a thread. A call that is cut off mid-flight is made again: if `fn`
        has a parameter `idempotency_key`, it gets the same key both times.
        """
        return await self._call(None, fn, args, kwargs)

    @overload
    async def call_as(
        self, name: str, fn: Callable[..., Awaitable[T]], /, *args: Any, **kwargs: Any
    ) -> T: ...
    @overload
    async def call_as(self, name: str, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> T: ...
    async def call_as(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`call`, known by `name` alone within its step, for arguments that may rightly vary."""
        if not isinstance(name, str):
            raise InputError('Give the name first, as in ctx.call_as("refund", fn, a, b).')
        return await self._call(name, fn, args, kwargs)

    def _call(
        self,
        name: str | None,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Awaitable[Any]:
        if not callable(fn):
            raise InputError("Pass ctx.call the function, then its arguments: ctx.call(fn, a, b).")
        while isinstance(fn, partial):
            args, kwargs = (*fn.args, *args), fn.keywords | kwargs
            fn = fn.func
        uses_key = _wants_key(fn, args, kwargs)

        def invoke(key: str) -> Awaitable[Any]:
            given = kwargs | {"idempotency_key": key} if uses_key else kwargs
            if inspect.iscoroutinefunction(fn):
                return fn(*args, **given)  # type: ignore[no-any-return]
            return call_in_thread(partial(fn, *args, **given))

        frame, target = current.get() or self._attempt, name or _name_of(fn)
        identity = Identity(name) if name else Identity([args, kwargs], is_keyed=uses_key, fn=fn)
        return record_call(frame, "call", target, identity, invoke, uses_key=uses_key)

    def retry_info(self) -> RetryInfo:
        """Which attempt at the step this is, and how the last one failed."""
        attempt = self._step("retry_info").attempt
        assert attempt is not None
        job = attempt.job
        if not (job.retries and job.started and job.failed_at):
            return RetryInfo()
        failed_at = datetime.fromtimestamp(job.failed_at, UTC)
        return RetryInfo(
            job.retries, time() - job.started, attempt.ledger.unpack.strict(job.failure), failed_at
        )

    def to_dict(self, serializer: Serializer | None = None) -> dict[str, Any]:
        """The store and the open work, child runs included, as JSON data for `from_dict`.

        It can be taken at any time, even after `cancel_run`. For values that JSON can't hold, pass
        a `PickleSerializer` here and to `from_dict`.
        """
        with self._ledger.lock:
            self._shared.flush_outside()
            top = self._saved or (
                self._run.saved() if self._run else SavedRun(self._ledger.state, {})
            )
            return export.save(top, self._ledger.unpack, serializer)

    @classmethod
    def from_dict(
        cls, workflow: WorkflowBase, data: dict[str, Any], serializer: Serializer | None = None
    ) -> "Context[S]":
        """The context that `to_dict` saved. `run(ctx=...)` continues its open steps and waits."""
        ctx = cls(workflow)
        defaults = ctx._ledger.state.store.values
        ctx._saved = export.restore(ctx._ledger.unpack, data, serializer)
        ctx._ledger.state = ctx._saved.state
        ctx._ledger.state.store.values = defaults | ctx._ledger.state.store.values
        return ctx


# For the runtime and the layers above: what they do with a context, and users don't.


def context_of(run: RunOfContext, attempt: Attempt | None = None) -> Context[Any]:
    """A context for code outside the run's steps, or else the one that `attempt` has."""
    ctx: Context[Any] | None = attempt.context if attempt else None
    if ctx is None:
        ctx = object.__new__(Context)
        ctx._run, ctx._ledger, ctx._shared = run, run.ledger, run.store
        if attempt:
            ctx._attempt, attempt.context, attempt.lent = attempt, ctx, ref(ctx)
    return ctx


def hand_over(ctx: Context[Any]) -> SavedRun | None:
    """Prepare a context for a new run. Gives the open work that `from_dict` left in it."""
    if ctx._ledger.is_open:
        raise ContextStateError(
            "This context is already running. Await that run first, or give each run a Context of "
            "its own; a step's ctx can't start another run."
        )
    ctx._shared.flush_outside()
    return ctx._saved if ctx.is_running else None


def attach(ctx: Context[Any], run: RunOfContext) -> None:
    """Make the context that a run was started with that run's."""
    ctx._run, ctx._ledger, ctx._shared, ctx._saved = run, run.ledger, run.store, None
    move(ctx.store, run.store)


def ledger_of(ctx: Context[Any]) -> Ledger:
    return ctx._ledger


def own_store(ctx: Context[Any]) -> OwnStore:
    """Where the framework keeps its own state for a run."""
    return OwnStore(ctx._shared, ctx._attempt, OWN)


def stream_when_read(ctx: Context[Any], make: "partial[Any]") -> None:
    """Stream a live-only event that is made when it is read, and so takes no room until then."""
    run, ledger = ctx._running("stream_when_read"), ctx._ledger
    with ledger.lock:
        if ledger.is_open:
            run.stream.add(ledger.state.streamed, False, make)


def _is_event_class(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Event)


def _name_of(fn: Callable[..., Any]) -> str:
    """What the journal knows a function by. Many classes have a `create` or a `send`."""
    name: str = getattr(fn, "__name__", type(fn).__name__)
    if not inspect.ismethod(fn):
        return name
    owner = fn.__self__ if isinstance(fn.__self__, type) else type(fn.__self__)
    return f"{owner.__name__}.{name}"


def _wants_key(fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if (
        type(fn) is FunctionType
        and vars(fn).keys().isdisjoint(("__wrapped__", "__signature__"))
        and "idempotency_key" not in fn.__code__.co_varnames
    ):
        return False  # without a signature, which takes as long as the rest of the call
    try:
        names = list(inspect.signature(fn).parameters.values())
    except ValueError:  # some builtins have no signature
        return False
    for place, parameter in enumerate(names):
        if parameter.name == "idempotency_key":
            is_positional = parameter.kind is not parameter.KEYWORD_ONLY and place < len(args)
            return not is_positional and parameter.name not in kwargs
    return False
