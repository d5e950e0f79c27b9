"""Inbox messages: what any process may send to a stored run. `runtime.inbox` reads them."""

import json
import time
from collections.abc import Sequence
from typing import Any

from treadle.journal import codec
from treadle.workflow.core import plain
from treadle.workflow.core.records import QuestionAnswered
from treadle.workflow.definition.events import Event
from treadle.workflow.effects.questions import is_question_id


def event_message(
    event: Event | None,
    step: str | None = None,
    *,
    passed: bool = False,
    is_sole: bool = False,
    caller: str | None = None,
    takes_requirements: bool = False,
    answers: str | None = None,
) -> bytes:
    """A message for a run's inbox: an event or, for None, the request to cancel.

    `takes_requirements` gives the event the values that the wait it names requires. `answers`
    is the only question that an event with no `question_id` may be taken for.
    """
    text = None if event is None else codec.dumps(event, type(event).__name__)
    message = {"event": text, "step": step, "sent": time.time(), "passed": passed, "sole": is_sole}
    rest = {"caller": caller, "fill": takes_requirements, "answers": answers}
    return json.dumps(message | rest).encode()


def named_event_message(event_type: str, fields: dict[str, Any]) -> bytes:
    """The same, from a process that lacks the event's class. The run's owner validates `fields`."""
    return json.dumps({"type": event_type, "fields": fields, "sent": time.time()}).encode()


def child_message(run_id: str) -> bytes:
    """Tells a parent that this child has parked or ended while driven elsewhere, or not at all."""
    return json.dumps({"child": run_id}).encode()


def result_message(job: int, scope: Sequence[int], number: int, result: Any) -> bytes:
    """What a call returned after its run had stopped."""
    return json.dumps({"call": [job, scope, number], "result": codec.dumps(result)}).encode()


def answer_in(data: bytes) -> QuestionAnswered | None:
    """None unless the message answers a question. It is read without the event's class."""
    message = json.loads(data)
    fields = dict(message.get("fields") or plain.read(message.get("event")) or {})
    named = message.get("answers") or fields.pop("question_id", None)
    if not is_question_id(named):
        return None
    text = plain.brief(fields["response"] if fields.keys() == {"response"} else fields)
    return QuestionAnswered(str(named), message["sent"], message.get("caller"), text)
