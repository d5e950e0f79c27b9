"""What any process may put in a run's inbox. `inbox` reads it."""

import json
import time
from typing import Any

from treadle.journal import codec
from treadle.workflow import plain
from treadle.workflow.events import Event

NUDGE = b'{"child": null}'
"""A letter that says nothing, and so only makes a served run due."""


def letter(
    event: Event | None,
    step: str | None = None,
    *,
    passed: bool = False,
    is_sole: bool = False,
    caller: str | None = None,
    takes_requirements: bool = False,
) -> bytes:
    """A message for a run's inbox: an event or, for None, the request to cancel.

    `takes_requirements` gives the event the values that the wait it names requires.
    """
    text = None if event is None else codec.dumps(event, type(event).__name__)
    message = {"event": text, "step": step, "sent": time.time(), "passed": passed, "sole": is_sole}
    return json.dumps({**message, "caller": caller, "fill": takes_requirements}).encode()


def letter_by_name(event_type: str, fields: dict[str, Any]) -> bytes:
    """The same, from a process that lacks the event's class. The run's owner validates `fields`."""
    return json.dumps({"type": event_type, "fields": fields, "sent": time.time()}).encode()


def child_letter(run_id: str) -> bytes:
    """Tells a parent that this child has parked or ended while driven elsewhere, or not at all."""
    return json.dumps({"child": run_id}).encode()


def result_letter(job: int, scope: tuple[int, ...], number: int, result: Any) -> bytes:
    """What a call returned after its run had stopped."""
    return json.dumps({"call": [job, scope, number], "result": codec.dumps(result)}).encode()


def question_named(data: bytes) -> object:
    """The `question_id` in a letter, read without the event's class."""
    message = json.loads(data)
    return (message.get("fields") or plain.read(message.get("event")) or {}).get("question_id")
