"""Asking a person whether one call of a tool may be made."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain, combinations, islice, product
from typing import Any

from pydantic import ValidationError

from treadle.journal.classes import MAX_VARIANTS
from treadle.support.errors import ContextStateError, InputError, faults_of
from treadle.workflow.context import Context
from treadle.workflow.definition.events import HumanResponseEvent, InputRequiredEvent
from treadle.workflow.effects.calls import logged_call
from treadle.workflow.effects.frame import current, is_in_a_step
from treadle.workflow.effects.waits import has_asked

Shown = Callable[[Mapping[str, Any]], dict[str, Any]]
"""Validates a call's arguments, and gives them as a person is to see them."""

_YES = ("yes", "y", "approve", "approved", "true")
_NO = ("no", "n", "false")


class ApprovalRequiredEvent(InputRequiredEvent):
    """Asks whether a tool may be called with these arguments; `prefix` says so in words.

    `tool_kwargs` has them as the tool will get them, converted and with defaults, in JSON's types.
    Answer with `HumanResponseEvent(response="yes", question_id=event.question_id)`, and add
    `tool_kwargs` to change some of the arguments.
    """

    __needs_own_answer__ = True

    prefix: str
    tool_name: str
    tool_kwargs: dict[str, Any]


def decision(answer: Mapping[str, Any]) -> tuple[bool, dict[str, Any]]:
    """Whether an answer's fields approve, and the arguments that they edit. It is never a guess."""
    said, approved = answer.get("response"), answer.get("approved")
    edits = answer.get("tool_kwargs")
    verdicts = {approved} if isinstance(approved, bool) else set()
    if said is not None and (words := str(said).strip().rstrip(".!").lower()):
        if words in _YES or words in _NO or not verdicts:
            verdicts.add(words in _YES)
    elif said is not None and not verdicts:
        verdicts.add(False)
    if len(verdicts) != 1 or not isinstance(approved, bool | None):
        raise InputError('An approval takes response="yes" or "no", or approved=true or false.')
    if not isinstance(edits, dict | None):
        raise InputError("tool_kwargs is an object with the arguments to change.")
    return verdicts.pop(), edits or {}


def needs_review(
    names: Sequence[str], arguments: Mapping[str, Any], shown: Shown, is_required: bool
) -> bool:
    """A call that is under way keeps to the rule under which it began: a question that was asked
    is still answered, and a call that was made is not asked about afterwards."""
    if not ((frame := current.get()) and frame.replay):
        return is_required
    if _as_asked(names, arguments, shown(arguments), ""):
        return True
    made = logged_call("tool", names, arguments)
    has_begun = made and not made.kept and frame.replay.binding_call() == made.name
    return is_required and not has_begun


def _question(name: str, asked: dict[str, Any], problem: str) -> ApprovalRequiredEvent:
    # The model wrote the names as well as the values, and neither may pass for the question's text.
    listed = ", ".join(
        f"{key if key.isidentifier() else repr(key)}={value!r}" for key, value in asked.items()
    )
    prefix = f"{problem}Allow {name}({listed})? [yes/no] "
    return ApprovalRequiredEvent(prefix=prefix, tool_name=name, tool_kwargs=asked)


def _as_asked(
    names: Sequence[str], given: Mapping[str, Any], asked: dict[str, Any], problem: str
) -> ApprovalRequiredEvent | None:
    """The question in the step's log, if the tool has since only been renamed or gained
    parameters that have defaults."""
    if not ((frame := current.get()) and frame.replay):
        return None
    defaults = [key for key in reversed(asked) if key not in given]
    sets = chain.from_iterable(combinations(defaults, n) for n in range(len(defaults) + 1))
    for added, name in product(islice(sets, MAX_VARIANTS), names):
        question = _question(name, {k: v for k, v in asked.items() if k not in added}, problem)
        if has_asked(frame, HumanResponseEvent, question):
            return question
    return None


async def reviewed(
    names: Sequence[str], arguments: Mapping[str, Any], shown: Shown, seconds: float | None
) -> Mapping[str, Any] | str:
    """Ask, and wait up to `seconds`. Gives the approved arguments, or else what to tell the model.

    After an unclear answer or an unfit edit, it asks again. `names` has the tool's own first.
    """
    name = names[0]
    if not is_in_a_step():
        raise ContextStateError(
            f"The tool {name!r} requires approval, and outside a run there is no one to ask. "
            "Give it to an agent, or call it in a step."
        )
    ctx, asked, problem = Context.get_step_context(), shown(arguments), ""
    while True:
        question = _as_asked(names, arguments, asked, problem) or _question(name, asked, problem)
        try:
            answer = await ctx.wait_for_event(HumanResponseEvent, question, timeout=seconds)
        except TimeoutError:
            return f"The request for approval expired with no answer, so {name} was not run."
        try:
            is_approved, edits = decision(answer.model_dump())
            if is_approved:
                shown(approved := {**arguments, **edits})
                return (
                    approved if any(asked.get(k, ...) != v for k, v in edits.items()) else arguments
                )
        except ValidationError as error:
            problem = f"Those arguments don't fit: {faults_of(error)}. "
        except InputError as error:
            problem = f"{error} "
        else:
            said = str(answer.get("response") or "no").strip()
            return (
                f"This call was not approved, so {name} was not run. The reviewer said: {said!r}. "
                "Only a plain yes approves. If they meant one, make the call again to ask them "
                "again."
            )
