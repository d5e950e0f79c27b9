"""What users test their workflows and agents with."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from treadle.journal.codec import dumps
from treadle.models.messages import ChatResponse
from treadle.support.errors import InputError, JournalError
from treadle.testing.crashes import Answer, Crash, MortalJournal, drive
from treadle.testing.scripted import ScriptedLLM, Tape, call, playing
from treadle.workflow.context import Context
from treadle.workflow.definition.events import Event, StartEvent
from treadle.workflow.workflow import Workflow

__all__ = ["ScriptedLLM", "WorkflowTestResult", "WorkflowTestRunner", "call", "check_recovery"]


@dataclass(frozen=True)
class WorkflowTestResult:
    """A finished run: its stream, the count of each event class in it, its result and context."""

    collected: list[Event]
    event_types: dict[type[Event], int]
    result: Any
    ctx: Context[Any]


class WorkflowTestRunner:
    """Runs a workflow to its end and collects its stream."""

    def __init__(self, workflow: Workflow) -> None:
        self._workflow = workflow

    async def run(
        self,
        start_event: StartEvent | None = None,
        ctx: Context[Any] | None = None,
        expose_internal: bool = True,
        exclude_events: Collection[type[Event]] | None = None,
    ) -> WorkflowTestResult:
        """Run once. Events whose exact class is in `exclude_events` are not collected."""
        handler = self._workflow.run(start_event=start_event, ctx=ctx)
        stream = handler.stream_events(expose_internal=expose_internal)
        collected = [event async for event in stream if type(event) not in (exclude_events or ())]
        counts = dict(Counter(map(type, collected)))
        return WorkflowTestResult(collected, counts, await handler, handler.ctx)


async def check_recovery(
    make_workflow: Callable[[], Workflow],
    fields: Mapping[str, Any] | None = None,
    *,
    answer: Answer | None = None,
    observe: Callable[[Any, dict[str, Any]], Any] | None = None,
    timeout: float | None = 30.0,
) -> int:
    """Crash a workflow at each barrier in turn, resume it, and check that it ends as it should.

    `make_workflow`, such as the class, gives a new workflow, agent or team, and `fields` are the
    keywords for its `run`. Each barrier is crashed twice: just before its commit is stored, and
    just after. Raises `AssertionError` unless every resumed run has the result, the store and the
    number of finished recorded calls that a run with no crash has. Gives the number of barriers.

    `answer(question)` returns the event that answers a question, or None to leave it open.
    `observe(result, store)`, called after each run, returns what to compare in place of those two:
    use it to sort what may vary, or to add what the run did outside. `timeout` is for each run.
    """
    if isinstance(make_workflow, Workflow) or not callable(make_workflow):
        raise InputError(
            "check_recovery makes a new workflow for each run, as a restarted process does. Pass "
            "the class, or a function such as `lambda: Orders(timeout=10)`."
        )
    replies: dict[str, list[list[ChatResponse] | Exception]] = {}

    async def outcome(journal: MortalJournal, tape: Tape) -> dict[str, Any]:
        token, ending = playing.set(tape), None
        try:
            async with asyncio.timeout(timeout):
                try:
                    ending = await drive(make_workflow, journal, fields or {}, answer)
                except JournalError:
                    if journal.fatal is None:
                        raise
                if ending is None or journal.fatal:
                    journal.restart()
                    tape.played = tape.committed
                    ending = await drive(make_workflow, journal, fields or {}, answer)
        finally:
            playing.reset(token)
        result, store = ending
        calls = {
            f"the count of finished `{name}`": n for name, n in journal.finished_calls().items()
        }
        if observe:
            return {"what `observe` returns": deepcopy(observe(result, store)), **calls}
        return {"the result": result, **{f'store["{k}"]': v for k, v in store.items()}, **calls}

    def prepare(crash: Crash | None, *, is_first: bool = False) -> tuple[MortalJournal, Tape]:
        tape = Tape(replies, is_recording=is_first)
        return MortalJournal(crash, tape.commit), tape

    expected = await outcome(*prepare(None, is_first=True))
    if varies := list(_differences(await outcome(*prepare(None)), expected)):
        raise AssertionError(
            f"Two runs with no crash end differently: {'; '.join(varies)}. Make the workflow "
            "repeatable in this test, or pass observe= to leave out what varies."
        )
    barrier = 0
    while True:
        barrier += 1
        for is_stored in (False, True):
            journal, tape = prepare(Crash(barrier, is_stored))
            cause = None
            try:
                problems = list(_differences(await outcome(journal, tape), expected))
            except Exception as error:
                if journal.fatal is None:
                    raise
                cause, problems = error, [f"the resumed run raised {error!r}"]
            if journal.fatal is None:
                return barrier - 1
            if problems:
                raise AssertionError(
                    f"After a crash just {'after' if is_stored else 'before'} barrier {barrier} "
                    f"({journal.cause_of_death()}): {'; '.join(problems)}."
                ) from cause


def _differences(actual: dict[str, Any], expected: dict[str, Any]) -> Iterator[str]:
    for name in expected | actual:
        if name in actual and name in expected and _same(actual[name], expected[name]):
            continue
        got, wanted = (
            f"{each[name]!r:.500}" if name in each else "absent" for each in (actual, expected)
        )
        yield f"{name} is {got}, where the first run had {wanted}"


def _same(actual: Any, expected: Any) -> bool:
    """Equal as stored, which covers NaN and arrays, or else by `==`."""
    with suppress(ValueError):  # raised for what can't be stored
        if dumps(actual) == dumps(expected):
            return True
    with suppress(ValueError):  # raised for unequal arrays
        return bool(actual == expected)
    return False
