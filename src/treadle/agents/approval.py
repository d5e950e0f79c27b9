"""Asking a person whether one call of a tool may be made."""

from collections.abc import Mapping
from typing import Any

from treadle.support.errors import ContextStateError
from treadle.workflow.context import Context
from treadle.workflow.events import HumanResponseEvent, InputRequiredEvent
from treadle.workflow.frames import current

_YES = ("yes", "y", "approve", "approved", "true")


class ApprovalRequiredEvent(InputRequiredEvent):
    """Asks whether a tool may be called with these arguments; `prefix` says so in words.

    `tool_kwargs` has them as the tool will get them, converted and with defaults, in JSON's types.
    Answer with `HumanResponseEvent(response="yes", question_id=event.question_id)`.
    """

    __needs_own_answer__ = True

    prefix: str
    tool_name: str
    tool_kwargs: dict[str, Any]


async def refusal(name: str, arguments: Mapping[str, Any]) -> str | None:
    """Ask, for as long as it takes. Gives what to tell the model, or None for a clear yes."""
    frame = current.get()
    if frame is None or frame.attempt is None:
        raise ContextStateError(
            f"The tool {name!r} requires approval, and outside a run there is no one to ask. "
            "Give it to an agent, or call it in a step."
        )
    # The model wrote the names as well as the values, and neither may pass for the question's text.
    listed = ", ".join(
        f"{key if key.isidentifier() else repr(key)}={value!r}" for key, value in arguments.items()
    )
    question = ApprovalRequiredEvent(
        prefix=f"Allow {name}({listed})? [yes/no] ", tool_name=name, tool_kwargs=dict(arguments)
    )
    ctx = Context.get_step_context()
    answer = await ctx.wait_for_event(HumanResponseEvent, question, timeout=None)
    said = str(answer.get("response", "")).strip()
    if said.rstrip(".!").lower() in _YES:
        return None
    return (
        f"This call was not approved, so {name} was not run. The reviewer said: {said!r}. "
        "Only a plain yes approves. If they meant one, make the call again to ask them again."
    )
