"""Recorded calls. One that has returned is not made again; one cut off is, with the same key.

`ctx.call`, waits and child runs are all calls. The layers above record their model and tool calls
with `recorded` and `recorded_stream`.
"""

import asyncio
import hashlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, aclosing, contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any, Literal, Protocol, TypeVar
from uuid import UUID, uuid4

from treadle.journal.classes import under_former_names
from treadle.journal.codec import fingerprint
from treadle.support.errors import JournalError, ReplayError
from treadle.workflow.core.identity import Identity
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.core.records import (
    CallAbandoned,
    CallBegan,
    CallDropped,
    CallEnded,
    CallReused,
    CallStreamEnded,
    CallVaried,
    ModelAsked,
)
from treadle.workflow.core.state import UID_LENGTH
from treadle.workflow.core.values import copy
from treadle.workflow.core.work import OPEN, RAISED, RETURNED, Call, LiveValue, Scope
from treadle.workflow.effects.frame import Frame, current, cut_off_error, is_cleaning_up
from treadle.workflow.effects.replay import Replay, warn_changed

T = TypeVar("T")


class Meter(Protocol):
    """Told of each model call made under it. `place` is the same whenever that call is made."""

    def admit(self, place: str) -> None:
        """The call is about to be made. Raise to refuse it."""

    def count(self, place: str, last: Any, *, is_replayed: bool) -> None:
        """The call has ended, and `last` was its last item."""


metering: ContextVar[Meter | None] = ContextVar("treadle_meter", default=None)


class RecordedCall:
    """A call that a frame is making. `entry` is its place in the log, found there or added to it.

    It `is_reused` if an earlier attempt left that entry. It `is_doubtful` if it is new, and a
    resumed step's other tasks have yet to show that it doesn't replace a logged call. It `is_held`
    if its run is a rehearsal, which goes no further.
    """

    __slots__ = (
        *("attempt", "entry", "frame", "is_doubtful", "is_held", "is_new", "is_reused", "ledger"),
        *("number", "run"),
    )

    def __init__(
        self, frame: Frame, kind: str, target: str, digest: str | None, number: int | None
    ):
        assert frame.attempt
        self.frame, self.attempt, self.run = frame, frame.attempt, frame.attempt.run
        self.ledger = frame.ledger
        with self.ledger.lock:
            if not frame.is_live():
                raise asyncio.CancelledError
            self.attempt.note_task()
            self.is_doubtful, is_flushed, replay = False, False, frame.replay
            if number is None and replay:
                number, is_flushed = self._fall_back(replay, kind, target, digest)
            if number is None:
                frame.barrier(replayed=is_flushed)
                seconds = self.attempt.seconds()
                self.ledger.record(
                    CallBegan(frame.job_id, frame.scope, kind, target, digest, seconds)
                )
            calls = self.ledger.state.log(frame.job_id, frame.scope).calls
            self.number = len(calls) - 1 if number is None else number
            self.entry: Call = calls[self.number]
            self.is_new, self.is_reused = number is None, self.entry.kept
            if number is not None:
                frame.barrier(replayed=not self.is_reused or bool(replay and replay.has_failed))
                if self.is_reused:
                    self.ledger.record(CallReused(frame.job_id, frame.scope, self.number))
            self.is_held = not self.run.admits(self)

    def _fall_back(
        self, replay: Replay, kind: str, target: str, digest: str | None
    ) -> tuple[int | None, bool]:
        """No logged call is this one. Gives one that stands for it, or None to make it anew, and
        whether the changes in place before it were written the first time. Or else refuses."""
        frame, job, name = self.frame, self.attempt.job, f"{kind} {target}".strip()
        old = replay.next_call(kind, target) if kind in ("model", "wait", "sleep") else None
        if old is not None:
            call = self.ledger.state.log(frame.job_id, frame.scope).calls[old]
            is_relied_on, target = replay.acts_besides(old), call.target
            if kind == "sleep":  # its first deadline stands
                return replay.take_call(kind, target, old), True
            if kind == "model" and is_relied_on:
                warn_changed(job.step, f"request to {target}")
                replay.borrowed = target
                return replay.take_call(kind, target, old), True
            if replay.edited > old or (is_relied_on and call.outcome != OPEN):
                raise self.attempt.diverge(name, "asked something else")
            replay.take_call(kind, target, old)
            replay.streamed = {}
            if self.attempt.order:
                self.attempt.order.skip(call)
            self.ledger.record(CallDropped(frame.job_id, frame.scope, old))
            return None, replay.edited == old
        owed = replay.binding()
        if owed and job.concurrent:
            self.is_doubtful = kind == "child"  # `run` can't wait here for the step's other tasks
            owed = None if self.is_doubtful else replay.binding_call()
        if owed:
            raise self.attempt.diverge(
                owed, f"did `{name}`{' with other arguments' * (owed == name)}"
            )
        if replay.may_have_made(kind, target, digest):
            raise self.attempt.diverge(name, "made it on an object whose numbers or lists differ")
        return None, False

    async def clear_doubt(self) -> bool:
        """Whether the step's other tasks come to all that is owed. If not, the run is stopped."""
        replay, order = self.frame.replay, self.attempt.order
        assert replay
        if order:
            await order.until(lambda: not replay.owed_call(), replay)
        if (owed := replay.binding_call()) and self.frame.is_live():
            self.attempt.diverge(owed, f"started `{self.entry.target}` with other input")
        return not owed

    @classmethod
    def now(cls, frame: Frame, kind: str, target: str, digest: str | None) -> "RecordedCall":
        number = frame.replay.equal_call(kind, target, digest) if frame.replay else None
        pending = cls(frame, kind, target, digest, number)
        if pending.attempt.order and frame.replay and not frame.replay.owed_call():
            pending.attempt.order.announce(frame.replay)
        return pending

    @classmethod
    async def begin(
        cls, frame: Frame, kind: str, target: str, digest: str | None
    ) -> "RecordedCall":
        """Before calling a mismatch one, give the step's other tasks time to make their calls."""
        assert frame.attempt
        while (
            frame.attempt and frame.attempt.run.is_failing() and not frame.scope and frame.is_live()
        ):
            await asyncio.sleep(0.01)  # the run is about to end, and begins nothing new
        if frame.attempt is None:
            raise asyncio.CancelledError
        await frame.wait_to_write()
        replay, order = frame.replay, frame.attempt.order
        if replay and order and not replay.has_equal_call(kind, target, digest):
            await order.until(lambda: not replay.owed_call(), replay)
        pending = cls.now(frame, kind, target, digest)
        if replay and not (pending.is_new or pending.is_reused or frame.attempt.job.concurrent):
            pending._refuse_a_skip(replay)
        if pending.is_held:
            await asyncio.Future()
        if pending.entry.outcome == OPEN and pending.entry.abandoned is not None:
            await asyncio.sleep(pending.patience())
        return pending

    def _refuse_a_skip(self, replay: Replay) -> None:
        """The step has come to where it was cut off. If it has left something out on the way, it
        would otherwise be stopped only as it returns, which for a wait may be days from now."""
        entry = self.entry
        if entry.outcome == OPEN and entry.abandoned is None:
            is_last = entry.kind in ("wait", "sleep")
            if skipped := replay.binding() if is_last else replay.binding_call(self.number):
                raise self.attempt.diverge(skipped, "went on without it")

    def patience(self) -> float:
        """How long to hold back a call that the step gave up on before, for it to do so again."""
        return 2 * (self.entry.abandoned or 0) + 2

    @property
    def key(self) -> str:
        return key_of(self.ledger, self.frame.job_id, self.frame.scope, self.number)

    def end(self, outcome: str, result: Any) -> None:
        """Record the outcome, as it is now: the step may go on to change the result."""
        frame = self.frame
        with self.ledger.lock:
            if not frame.is_live() or isinstance(result, ReplayError | JournalError):
                return
            packed = self.ledger.pack(result, f"The result of {self.entry.target}")
            stored = packed.text or LiveValue(result if outcome == RAISED else copy(result))
            self.ledger.record(CallEnded(frame.job_id, frame.scope, self.number, outcome, stored))
            self.ledger.advance()

    def abandon(self) -> None:
        """The step cancelled the call, and goes on without it."""
        with self.ledger.lock:
            if self.frame.is_live():
                place = (self.frame.job_id, self.frame.scope, self.number)
                self.ledger.record(CallAbandoned(*place, self.attempt.seconds()))
                self.ledger.try_advance()

    async def settle(self, outcome: str, result: Any) -> None:
        self.end(outcome, result)
        await self.run.synced()
        await self.wait_for_order()

    async def wait_for_order(self) -> None:
        if self.attempt.order:
            await self.attempt.order.take(self.entry)

    def outcome(self) -> Any:
        result = self.ledger.unpack.strict(self.entry.result)
        if self.entry.outcome == RAISED:
            raise result
        return copy(result) if isinstance(self.entry.result, LiveValue) else result


def key_of(ledger: Ledger, job: int, scope: Scope, number: int) -> str:
    """A call's idempotency key: the same whenever that call is made, and for no other."""
    place = (ledger.state.uid[:UID_LENGTH], job, scope, number)
    return str(UUID(bytes=hashlib.sha256(repr(place).encode()).digest()[:16], version=4))


def as_logged(frame: Frame, kind: str, describe: Callable[[], tuple[str, str]]) -> tuple[str, str]:
    """A call's target and digest, with the names that its classes had when it was logged."""
    present = describe()
    if frame.replay and not frame.replay.has_equal_call(kind, *present):
        for former in under_former_names(describe):
            if frame.replay.has_equal_call(kind, *former):
                return former
    return present


def recording_frame(frame: Frame | None, *, is_harmless: bool = False) -> Frame | None:
    """None where a call is made without a record. A step that was stopped may make none. What a
    failed attempt left running may make only those that it `is_harmless` for the next to repeat."""
    if frame is None or (frame.is_live() and not frame.is_cut_off):
        return frame
    will_be_replayed = frame.may_run_again() and (frame.ledger.is_open or frame.ledger.can_resume())
    if will_be_replayed and frame.was_cut_off() and not is_harmless:
        raise cut_off_error()
    is_stopped = frame.attempt is not None and frame.attempt.is_stopped()
    if is_stopped and (frame.ledger.can_resume() or not is_cleaning_up()):
        raise asyncio.CancelledError
    return None


async def record_call(
    frame: Frame | None,
    kind: str,
    target: str,
    request: object,
    call: Callable[[str], Awaitable[T]],
    *,
    uses_key: bool,
) -> T:
    """Await `call(key)`, unless the log has its outcome. Its own effects go in its own frame."""
    frame = recording_frame(frame, is_harmless=kind == "model")
    if frame is None:
        return await call(str(uuid4()))
    digest = request.digest if isinstance(request, Identity) else _digest(frame, kind, request)
    if frame.replay and digest:
        again = request.again if isinstance(request, Identity) else partial(fingerprint, request)
        _, digest = as_logged(frame, kind, lambda: (target, again()))
    pending = await RecordedCall.begin(frame, kind, target, digest)
    if pending.entry.outcome != OPEN:
        await pending.wait_for_order()
        return pending.outcome()  # type: ignore[no-any-return]
    inner = Frame(frame.ledger, frame, pending.number, pending.entry.log)
    token = current.set(inner)

    def note_changes() -> None:
        if isinstance(request, Identity) and (places := request.changed(pending.entry.digest)):
            with frame.ledger.lock:
                if frame.is_live():
                    frame.ledger.record(
                        CallVaried(frame.job_id, frame.scope, pending.number, places)
                    )

    pending.attempt.calling += 1
    try:
        with frame.ledger.lock:
            frame.ledger.advance()
        # The key depends on records that must not be lost to a power cut.
        if uses_key or pending.ledger.is_held_up:
            await pending.run.synced()
        try:
            result = await call(pending.key if uses_key else "")
        finally:
            note_changes()
        await inner.wait_to_write()
        with frame.ledger.lock:
            if inner.is_live():
                inner.finish()
                if frame.drafts and not pending.attempt.job.concurrent:
                    frame.barrier(replayed=False)  # it may have changed a value that it was given
    except Exception as error:
        inner.abandon()
        inner.is_cut_off = True
        await pending.settle(RAISED, error)
        raise
    except asyncio.CancelledError:
        inner.is_cut_off = True
        pending.abandon()
        raise
    finally:
        pending.attempt.calling -= 1
        inner.close()
        current.reset(token)
    await pending.settle(RETURNED, result)
    return result


def _digest(frame: Frame, kind: str, request: object) -> str | None:
    """A retry repeats model calls, so without a journal their long requests need no digest."""
    return None if kind == "model" and frame.ledger.journal is None else fingerprint(request)


def logged_call(kind: str, targets: Iterable[str], request: object) -> Call | None:
    """The call to one of these that the step made before, and has yet to come to this time."""
    if not ((frame := current.get()) and frame.replay):
        return None
    digest = fingerprint(request)
    return next(filter(None, (frame.replay.logged_call(kind, t, digest) for t in targets)), None)


async def recorded(
    kind: Literal["model", "tool"], target: str, request: object, call: Callable[[], Awaitable[T]]
) -> T:
    """Await `call()`; inside a step, a call that has returned once is not made again."""
    return await record_call(current.get(), kind, target, request, lambda _: call(), uses_key=False)


async def recorded_stream(
    target: str,
    request: object,
    stream: Callable[[], AsyncIterator[T]],
    whole: Callable[[T], T],
    describe: Callable[[Ledger], list[Any]],
) -> AsyncGenerator[T, None]:
    """Yield a model's stream and record its last item. A replay yields `whole(last)` alone.

    `describe` gives the request as a journal is to keep it.
    """
    frame = recording_frame(current.get(), is_harmless=True)
    if frame is None:
        async with _closing(stream()) as items:
            async for item in items:
                yield item
        return
    pending = await RecordedCall.begin(frame, "model", target, _digest(frame, "model", request))
    replay, call, last, effects = frame.replay, pending.entry, None, 0
    meter, place = metering.get(), f"{pending.ledger.state.uid[:8]} {frame.job_id} {pending.number}"
    place += "".join(f" {number}" for number in frame.scope) if frame.scope else ""
    if call.outcome != OPEN:
        await pending.wait_for_order()
        with (
            _in_other_pieces(replay, call.stream_end)
            if replay and call.stream_end
            else nullcontext()
        ):
            if (last := pending.outcome()) is not None:
                if meter:
                    meter.count(place, last, is_replayed=True)
                yield whole(last)
        return
    with frame.ledger.lock:
        if frame.ledger.buffer is not None:
            sent = describe(frame.ledger)
            frame.ledger.record(ModelAsked(frame.job_id, frame.scope, pending.number, sent))
        frame.ledger.advance()
    if pending.ledger.is_held_up:
        await pending.run.synced()

    async def end(outcome: str, result: Any) -> None:
        with frame.ledger.lock:
            if effects and frame.is_live():
                frame.ledger.record(CallStreamEnded(frame.job_id, frame.scope, pending.number))
        await pending.settle(outcome, result)
        if meter and last is not None:
            meter.count(place, last, is_replayed=False)

    # In a step with one task, all that the log has after a call that was cut off was made for it.
    was_cut_off = replay and not (pending.attempt.job.concurrent or replay.owed_call())
    try:
        if meter:
            meter.admit(place)
        with _in_other_pieces(replay, None) if replay and was_cut_off else nullcontext():
            async with _closing(stream()) as items:
                async for last in items:
                    effects -= frame.effects
                    yield last
                    effects += frame.effects
    except Exception as error:
        await end(RAISED, error)
        raise
    except asyncio.CancelledError:
        pending.abandon()
        raise
    await end(RETURNED, last)


def _closing(items: Any) -> AbstractAsyncContextManager[Any]:
    return aclosing(items) if hasattr(items, "aclose") else nullcontext(items)


@contextmanager
def _in_other_pieces(replay: Replay, stream_end: list[dict[str, int]] | None) -> Iterator[None]:
    """The reader makes effects for each delta, and now gets other deltas: the first ones stand."""
    replay.is_quiet = True
    try:
        yield
    except Exception:
        replay.skip_to(stream_end)
        raise
    else:
        replay.skip_to(stream_end)
    finally:
        replay.is_quiet = False
