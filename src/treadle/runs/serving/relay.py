"""Publishes the streams of the runs that this process drives, for readers in any process.

A message is the JSON list `[run_id, number]` once that run's events up to that number are
committed, or `[run_id, number, type, data]` for a live event. It goes to those who follow the run
or one above it. A piece of a reply has its `offset`, and the id of the `reply`; a reader that has
missed some publishes its own offset to `asking(run_id)`, and the text from there on is published
again.
"""

import asyncio
import json
import os
from contextlib import ExitStack, suppress
from contextvars import Context as Variables
from functools import partial
from typing import Any

from treadle.agents.events import AgentInput, AgentStream
from treadle.journal.protocol import Journal
from treadle.support.concurrency import on_loop
from treadle.support.errors import ContextSerdeError
from treadle.workflow.core import plain
from treadle.workflow.definition.events import Event, asked_as
from treadle.workflow.effects.stream import REPEATED
from treadle.workflow.runtime.run import Run

LOOK_NOW = b"[null, 0]"
"""Has readers read all that is stored, for a commit that no driver made."""


def shown(event: plain.Fields, question_id: str | None) -> tuple[str, dict[str, Any]]:
    """An event's type and data, as a reader is given them."""
    return event.name, plain.jsonable(event) | ({"question_id": question_id} if question_id else {})


class Relay:
    """Publishes one family's streams. `above` are the ids of its ancestors in other processes."""

    def __init__(self, journal: Journal, above: list[str]) -> None:
        self._journal, self._above = journal, above
        self._children: set[asyncio.Task[None]] = set()

    def add(self, child: Run) -> None:
        """Publish a child's stream too."""

        def begin() -> None:
            task = child.loop.create_task(self.publish(child), context=Variables())
            self._children.add(task)
            task.add_done_callback(self._children.discard)

        on_loop(child.loop, begin)

    async def publish(self, run: Run) -> None:
        """Publish a run's stream, until it ends or leaves."""
        audience, member = [run.run_id, *self._above], run.parent
        while member:
            audience.append(member.run.run_id)
            member = member.run.parent
        reply = _Reply(partial(self._send, audience, run.run_id))
        events = run.stream.follow(None, False, lambda _: (), is_sole=not run.parent)
        with ExitStack() as listening:
            async for number, is_stored, event in events:
                if is_stored:
                    with run.lock:
                        if run.ledger.buffer:  # or a reader would wait for its step's next barrier
                            run.ledger.try_advance()
                    self._send(audience, run.run_id, number)
                elif type(event) is AgentStream:
                    if event.thinking_delta or event.tool_calls:
                        self._send(audience, run.run_id, number, "AgentStream", _aside(event))
                    if not event.delta:
                        continue
                    if not reply.id:
                        hear = partial(reply.hear, asyncio.get_running_loop())
                        listening.enter_context(self._journal.subscribe(asking(run.run_id), hear))
                    reply.add(number, event)
                elif number != REPEATED:
                    with suppress(ContextSerdeError):  # a live event may hold anything
                        live = shown(plain.of(_briefly(event)), asked_as(event))
                        self._send(
                            audience[:1] if asked_as(event) else audience, run.run_id, number, *live
                        )

    def _send(self, audience: list[str], *message: Any) -> None:
        text = json.dumps(message).encode()
        for run_id in audience:
            self._journal.publish(run_id, text)


def asking(run_id: str) -> str:
    """Where readers ask for what they have missed of a run's reply. No run has such an id."""
    return f"\t{run_id}"


class _Reply:
    """The text that an agent is writing."""

    def __init__(self, send: "partial[None]") -> None:
        self._send, self.id, self._number = send, "", 0
        self._last = AgentStream(delta="", response="", current_agent_name="")

    def add(self, number: int, event: AgentStream) -> None:
        if not (offset := len(event.response) - len(event.delta)) or not self.id:
            self.id = os.urandom(4).hex()
        self._number, self._last = number, event
        self._publish(offset)

    def hear(self, loop: asyncio.AbstractEventLoop, offset: bytes) -> None:
        on_loop(loop, loop.call_soon, self._publish, int(offset))

    def _publish(self, offset: int) -> None:
        text, agent = self._last.response, self._last.current_agent_name
        data = {"delta": text[offset:], "offset": offset, "current_agent_name": agent}
        self._send(self._number, "AgentStream", data | {"reply": self.id})


def _aside(event: AgentStream) -> dict[str, Any]:
    """An event's reasoning and calls. A reader that misses this can't ask for it again."""
    calls = [call.model_dump(mode="json", fallback=str) for call in event.tool_calls]
    beside = {"thinking_delta": event.thinking_delta, "tool_calls": calls}
    return {"delta": "", "current_agent_name": event.current_agent_name, **beside}


def _briefly(event: Event) -> Event:
    """The whole prompt would be sent on every turn, and with it the system's to every caller."""
    if isinstance(event, AgentInput):
        return event.model_copy(update={"input": event.input[-1:]})
    return event
