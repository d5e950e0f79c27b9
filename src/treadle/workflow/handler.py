"""`WorkflowHandler`: the caller's hold on a run."""

from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from treadle.support.errors import WorkflowCancelledByUser, WorkflowRuntimeError
from treadle.workflow.context import Context, context_of
from treadle.workflow.definition.events import Event, StopEvent
from treadle.workflow.runtime.handle import RunHandle

if TYPE_CHECKING:
    from typing_extensions import TypeVar as TypeVarWithDefault

    R = TypeVarWithDefault("R", default=Any, covariant=True)
else:
    R = TypeVar("R", covariant=True)


class WorkflowHandler(Generic[R]):
    """A run that has started. Await it for the result, stream it, send it events or cancel it.

    Get one from `Workflow.run` or `resume`. Cancelling the last task that awaits it, as Ctrl-C
    does, stops the run; a journalled one can then be resumed.
    """

    __slots__ = ("__weakref__", "_ctx", "_run")

    def __init__(self, run: RunHandle, ctx: Context[Any] | None = None) -> None:
        self._run, self._ctx = run, ctx

    def __repr__(self) -> str:
        return f"WorkflowHandler({self._run.graph.title}, run_id={self.run_id!r})"

    @property
    def run_id(self) -> str:
        """The id to resume the run by."""
        return self._run.run_id

    @property
    def ctx(self) -> Context[Any]:
        """The run's context."""
        self._ctx = self._ctx or context_of(self._run)
        return self._ctx

    def is_done(self) -> bool:
        """Whether the run has ended or been stopped."""
        return self._run.is_done

    done = is_done

    def exception(self) -> BaseException | None:
        """What awaiting the run raises; None if it completed, or is not done yet."""
        return self._run.error

    def cancelled(self) -> bool:
        """Whether the run was cancelled."""
        return isinstance(self._run.error, WorkflowCancelledByUser)

    def result(self) -> R:
        """What awaiting the run gives or raises. `WorkflowRuntimeError` if it is not done yet."""
        run = self._run
        if not run.is_done:
            raise WorkflowRuntimeError("The run is not complete. Await it for its result.")
        if run.error is not None:
            raise run.error
        ending: Any = run.ending
        result: R = ending.result if type(ending) is StopEvent else ending
        return result

    def __await__(self) -> Generator[Any, None, R]:
        yield from self._run.wait().__await__()
        if self._run.parent:
            yield from self._run.parent.call.wait_for_order().__await__()
        return self.result()

    async def stream_events(
        self, expose_internal: bool = False, *, after: int | None = None
    ) -> AsyncIterator[Event]:
        """The events written to the stream and the questions, ending with a `StopEvent`.

        Any number of readers may each read from the start. For a resumed run that is the moment of
        resuming, with the open questions repeated. `after=n` starts after the run's first n
        journalled events, so `after=0` gives its whole history. `expose_internal` adds a
        `StepStateChanged` each time that a step starts or stops.
        """
        run = self._run
        async for _, _, event in run.entries(after, expose_internal):
            yield event
        if run.ending is None and run.error is not None:
            raise run.error

    async def send_event(self, event: Event, step: str | None = None) -> None:
        """Send the run an event, such as an answer; with `step`, to that step alone.

        With a journal, the event is on the disk on return. A run that has stopped but can be
        resumed keeps it for then; an event that nothing wants is dropped, with a logged warning.
        """
        await self._run.send(event, step)

    async def cancel_run(self) -> None:
        """End the run and its children for good, and wait for their steps to stop."""
        self._run.cancel()
        await self._run.wait()


def run_of(handler: WorkflowHandler[Any]) -> RunHandle:
    """The run behind a handler, for the layers above."""
    return handler._run
