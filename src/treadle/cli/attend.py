"""Attending a run in the terminal: its events, its questions, and how it ended."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout, suppress

import typer

from treadle.agents.events import AgentInput, AgentOutput, AgentStream, ToolCall, ToolCallResult
from treadle.cli.foreground import ask, run_in_foreground
from treadle.cli.options import command, parsed_object
from treadle.cli.report import call_text, how_to_answer, needed_fields, result_text
from treadle.cli.terminal import leave, show, show_json, tell
from treadle.journal.protocol import Journal
from treadle.runs import answers
from treadle.runs.api import Runs
from treadle.runs.questions import Question, open_questions
from treadle.support.errors import (
    InputError,
    TreadleError,
    WorkflowCancelledByUser,
    WorkflowTimeoutError,
)
from treadle.support.tracebacks import users_traceback
from treadle.workflow.definition.events import (
    Event,
    InputRequiredEvent,
    StopEvent,
    WorkflowFailedEvent,
)
from treadle.workflow.handler import WorkflowHandler, run_of

_POLL_SECONDS = 0.1
_LINE = 300


def attend(
    begin: Callable[[], WorkflowHandler],
    journal: Journal,
    target: str,
    *,
    wait: bool,
    as_json: bool,
) -> None:
    """Drive the run that `begin` starts, and print its result. Exits with 1 if there is none."""
    attendance = _Attendance(journal, wait)
    try:
        with redirect_stdout(sys.stderr):  # what steps print is not the result
            handler = run_in_foreground(attendance.follow(begin))
    except KeyboardInterrupt:
        if attendance.run_id:
            resume = command(journal, "resume", attendance.run_id, target)
            tell(f"\nInterrupted. To continue: {resume}")
        leave(130)
    run_id, error = handler.run_id, handler.exception()
    resume = command(journal, "resume", run_id, target)
    if as_json:
        show_json(Runs(journal).get(run_id).to_json())
    if error is None:
        if not as_json and handler.result() is not None:
            show(result_text(handler.result()))
        return
    if attendance.has_left:
        tell(f"Run {run_id} is waiting, and there is no one here to ask.")
        for question in open_questions(journal, run_id):
            tell(f"To answer: {how_to_answer(journal, run_id, question)}")
        tell(f"Then: {resume}")
    elif handler.cancelled():
        tell(f"Run {run_id} was cancelled.")
    else:
        where = f" in step '{attendance.failed_step}'" if attendance.failed_step else ""
        tell(f"Error: run {run_id} failed{where}.\n{users_traceback(error)}")
        tell(f"To try again from there: {resume}")
    if isinstance(error, WorkflowCancelledByUser | WorkflowTimeoutError):
        leave(1)
    raise typer.Exit(1)


def _event_text(event: Event) -> str:
    if isinstance(event, ToolCall):
        return f"{event.current_agent_name} calls {call_text(event.tool_name, event.tool_kwargs)}"
    if isinstance(event, ToolCallResult):
        return f"{event.tool_name} gave {event.tool_output.content!r}"
    return repr(event)


class _Attendance:
    def __init__(self, journal: Journal, waits: bool) -> None:
        self.journal, self.waits = journal, waits
        self.run_id = self.failed_step = ""
        self.has_left = False
        self._was_asked = False
        self._mentioned: set[str] = set()
        self._line: asyncio.Task[str] | None = None

    async def follow(self, begin: Callable[[], WorkflowHandler]) -> WorkflowHandler:
        handler = begin()
        self.run_id = handler.run_id
        tell(f"Run {self.run_id}")
        asking = asyncio.create_task(self._ask_until_alone())
        asking.add_done_callback(lambda _: run_of(handler).suspend())
        try:
            await self._print_events(handler)
        except TreadleError as error:
            if error is not handler.exception():
                raise
        finally:
            asking.cancel()
        with suppress(asyncio.CancelledError):
            await asking
        return handler

    async def _print_events(self, handler: WorkflowHandler) -> None:
        is_mid_line = False
        async for event in handler.stream_events():
            if isinstance(event, AgentStream):
                tell(event.delta, end="")
                is_mid_line |= bool(event.delta)
                continue
            if is_mid_line:
                tell("")
                is_mid_line = False
            if isinstance(event, WorkflowFailedEvent):
                self.failed_step = event.step_name
            elif isinstance(event, InputRequiredEvent):
                self._was_asked = True
            elif not isinstance(event, StopEvent | AgentInput | AgentOutput):
                text = _event_text(event)
                tell(text if len(text) <= _LINE else f"{text[:_LINE]}...")

    async def _ask_until_alone(self) -> None:
        """Returns only when the run can do nothing without an answer, and stdin has ended."""
        try:
            while True:
                await asyncio.sleep(_POLL_SECONDS)
                if self._was_asked or self._is_idle():
                    await self._put_next_question()
        except EOFError:
            tell("")
        finally:
            if self._line:
                self._line.cancel()
        if self.waits:
            tell(f"Waiting for {command(self.journal, 'respond', self.run_id)}")
            await asyncio.Event().wait()
        # Idle is checked again, since the run may have read an answer in between.
        while not (self._is_idle() and self._needs_a_person() and self._is_idle()):
            await asyncio.sleep(_POLL_SECONDS)
        self.has_left = True

    def _needs_a_person(self) -> bool:
        questions = self._questions()
        is_answered = any(question.is_answered for question in questions)
        return not is_answered and any(question.is_for_a_person for question in questions)

    def _is_idle(self) -> bool:
        return self.journal.info(self.run_id).status == "waiting"

    def _questions(self) -> list[Question]:
        """Those of the run and of the children that it still drives."""
        questions = open_questions(self.journal, self.run_id)
        return [
            question
            for question in questions
            if self.journal.info(question.run_id).owner
            and (question.deadline is None or question.deadline > time.time())
        ]

    def _mention(self, waits: list[Question]) -> None:
        """Say once what the run waits for that is not a person's answer."""
        for wait in waits:
            if wait.id not in self._mentioned:
                self._mentioned.add(wait.id)
                tell(f"{wait.text} To send it: {how_to_answer(self.journal, self.run_id, wait)}")

    async def _put_next_question(self) -> None:
        questions = self._questions()
        unanswered = [question for question in questions if not question.is_answered]
        question = next((q for q in unanswered if q.is_for_a_person and q.answers), None)
        if question is None:
            self._was_asked = bool(questions)
            return self._mention(unanswered) if self._is_idle() else None
        needed = needed_fields(question)
        hint = f" ({', '.join(f'{n}: {kind}' for n, kind in needed.items())})" if needed else ""
        as_data = len(needed) > 1 or len(question.answers) > 1
        tell(f"{question.text.rstrip()}{hint}{' as JSON' if len(needed) > 1 else ''} ", end="")
        self._line = self._line or asyncio.create_task(ask(""))
        while not (await asyncio.wait([self._line], timeout=3 * _POLL_SECONDS))[0]:
            if not any(q.id == question.id and not q.is_answered for q in self._questions()):
                return tell("(no longer open)")
        line, self._line = self._line.result(), None
        if not os.isatty(0):
            tell(line)
        try:
            data = parsed_object(line, "That") if (as_data or needed) and line[:1] == "{" else None
            text = line if data is None else None
            answers.respond(self.journal, self.run_id, text, data, question_id=question.id)
        except InputError as error:
            tell(str(error))
