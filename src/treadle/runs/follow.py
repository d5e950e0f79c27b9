"""A run's stream, read from any process: stored events from the journal, live ones as published.

A published message is `[number]` once the events up to that number are committed, or
`[number, type, data]` for a live event. A reader that hears nothing asks the journal now and then.
"""

import asyncio
import json
from collections import deque
from collections.abc import AsyncGenerator
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple

from treadle.journal.protocol import Journal
from treadle.runs.questions import open_questions
from treadle.support.concurrency import in_thread, on_loop
from treadle.support.errors import ContextSerdeError
from treadle.workflow.core import plain
from treadle.workflow.core.commits import StoredStream
from treadle.workflow.core.work import Payload
from treadle.workflow.definition.events import asked_as
from treadle.workflow.effects.questions import is_question_id
from treadle.workflow.effects.stream import REPEATED
from treadle.workflow.runtime.run import Run

_POLL_SECONDS = 0.5
LOOK_NOW = b"[%d]" % 2**62
"""Has readers read all that is stored, for a commit that no driver made."""
_MAX_UNREAD = 10_000
"""A reader that is further behind misses live events. It never misses a stored one."""


class Streamed(NamedTuple):
    number: int
    """A live event has that of the last stored one."""
    type: str
    data: dict[str, Any]
    is_stored: bool


def _shown(event: plain.Fields, question_id: str | None) -> tuple[str, dict[str, Any]]:
    return event.name, plain.jsonable(event) | ({"question_id": question_id} if question_id else {})


async def relay(journal: Journal, run: Run) -> None:
    """Publish the stream of a run that this process drives, until it ends or leaves."""
    async for number, is_stored, event in run.stream.follow(
        None, False, lambda _: (), is_sole=True
    ):
        if is_stored:
            with run.lock:
                if (
                    run.ledger.buffer
                ):  # else a reader would not see it until its step's next barrier
                    run.ledger.try_advance()
            journal.publish(run.run_id, b"[%d]" % number)
        elif number != REPEATED:
            with suppress(ContextSerdeError):  # a live event may hold anything
                shown = _shown(plain.of(event), asked_as(event))
                journal.publish(run.run_id, json.dumps([number, *shown]).encode())


class _Reader(StoredStream):
    """The stored events of a run, read as they are committed."""

    def __init__(self, journal: Journal, run_id: str, after: int) -> None:
        super().__init__()
        self._journal, self._run_id, self._after = journal, run_id, after
        self._commits = 0
        self.unread: deque[Streamed] = deque()

    def catch_up(self) -> None:
        commits, known = self._journal.tail(self._run_id, self._commits), self.number
        self._commits += len(commits)
        for _, record in self.read(commits):
            self._add(record.event, record.question_id)
        if self.ending and self.number > known:
            self._add(self.ending, None)

    def _add(self, event: Payload, question_id: str | None) -> None:
        if self.number > self._after:
            self.unread.append(Streamed(self.number, *_shown(plain.read(event), question_id), True))

    def asked_below(self) -> list[Streamed]:
        """The open questions of the run's descendants, which its own records don't hold."""
        children = self._journal.list(parent=self._run_id)
        return [
            Streamed(self.number, *_shown(question.event, question.id), False)
            for child in reversed(children)
            if child.status in ("running", "waiting")
            for question in open_questions(self._journal, child.run_id)
            if question.event is not None and not question.is_answered
        ]


async def follow(journal: Journal, run_id: str, after: int = 0) -> AsyncGenerator[Streamed, None]:
    """A run's events after its first `after` stored ones, to its end, wherever it is driven."""
    reader, asked = _Reader(journal, run_id, after), set()
    heard: asyncio.Queue[bytes] = asyncio.Queue(_MAX_UNREAD)
    message: list[Any] | None = None
    looked = None

    def hear(message: bytes) -> None:
        with suppress(asyncio.QueueFull):
            heard.put_nowait(message)

    with journal.subscribe(run_id, partial(on_loop, asyncio.get_running_loop(), hear)):
        while True:
            if message is None or message[0] > reader.number:
                await in_thread(reader.catch_up)
            # Live events that are still in the queue come before the later stored ones.
            upto = message[0] if message else inf if heard.empty() else 0
            while reader.unread and reader.unread[0].number <= upto:
                after = reader.unread[0].number
                yield reader.unread.popleft()
            if reader.ending and not reader.unread:
                return
            live = []
            if message and len(message) > 1 and message[0] >= after:
                live = [Streamed(message[0], message[1], message[2], False)]
            elif message is None and not reader.unread:
                run = await in_thread(journal.info, run_id)
                if looked != (looked := (run.updated, run.due, run.letters)):
                    live = await in_thread(reader.asked_below)
            for event in live:
                question = event.data.get("question_id")
                if not is_question_id(question):
                    yield event
                elif question not in asked:
                    asked.add(question)
                    yield event
            try:
                async with asyncio.timeout(_POLL_SECONDS):
                    message = json.loads(await heard.get())
            except TimeoutError:
                message = None
