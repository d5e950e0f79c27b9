"""Making one tool call for a model, and telling the stream of it."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from pydantic import ValidationError

from treadle.agents.conversation import history_of
from treadle.agents.events import AgentOutput, ToolCall, ToolCallResult, ToolOutput
from treadle.agents.step_events import Returned, ToolCallDone
from treadle.agents.tools.base import BaseTool, InvalidArguments, invoke
from treadle.models.messages import ChatMessage, ToolSelection
from treadle.support.errors import ModelError, WorkflowError, faults_of
from treadle.support.secrets import scrubbed
from treadle.workflow.context import Context, own_store
from treadle.workflow.core.values import copy

logger = logging.getLogger("treadle")

# A mistake in the program, or a failure of the engine or a provider: no model can put these right.
_FATAL = (WorkflowError, ModelError, NameError, AttributeError, TypeError, ImportError, SyntaxError)


async def make_call(
    ctx: Context[Any], agent: str, tools: Mapping[str, BaseTool], call: ToolSelection
) -> ToolCallDone:
    """Make the call. A failure that the model could put right becomes its result."""
    about: dict[str, Any] = {
        "tool_name": call.tool_name,
        "tool_kwargs": call.tool_kwargs,
        "tool_id": call.tool_id,
        "current_agent_name": agent,
    }
    ctx.write_event_to_stream(ToolCall(**about))
    tool = tool_named(tools, call.tool_name)
    output = await _outcome(ctx, tools, tool, call)
    direct = bool(tool and not output.is_error and tool.metadata.return_direct)
    ctx.write_event_to_stream(ToolCallResult(**about, tool_output=output, return_direct=direct))
    result = ChatMessage(output.content, "tool", tool_id=call.tool_id, is_error=output.is_error)
    result.blocks += output.images
    raw = output.raw_output
    if not (output.is_error or (isinstance(raw, str) and raw == output.content)):
        own_store(ctx).push("returned", Returned(len(history_of(ctx)), call.tool_id, raw))
    return ToolCallDone(result=result, return_direct=direct)


def tool_named(tools: Mapping[str, BaseTool], name: str) -> BaseTool | None:
    """The tool that has this name, or had it."""
    return tools.get(name) or next((t for t in tools.values() if name in t.metadata.was), None)


def misfit_of(tools: Mapping[str, BaseTool], call: ToolSelection) -> str | None:
    """Why a call that is under way can't go on with these tools."""
    name = call.tool_name
    if (tool := tool_named(tools, name)) is None:
        return (
            f"a call of the tool {name!r}, which is missing. If it was renamed, give the new one "
            f'as `FunctionTool.from_defaults(fn, was="{name}")`. Otherwise bring it back.'
        )
    try:
        tool.metadata.fn_schema.model_validate(call.tool_kwargs)
    except ValidationError as error:
        new = [fault["loc"][-1] for fault in error.errors() if fault["type"] == "missing"]
        fix = f"Give it a default, as in `{new[0]}: TYPE = VALUE`." if new else "Let it take them."
        return f"a call of {name!r} whose arguments no longer fit ({faults_of(error)}). {fix}"
    return None


def calls_since(ctx: Context[Any], first: int) -> Iterator[ToolCallResult]:
    """The calls of the conversation from position `first` on, with their outputs.

    Some servers number each reply's calls from the start, so an id is known only by its exchange.
    """
    returned: Sequence[Returned] = own_store(ctx).peek("returned", ())
    raw = {(each.at, each.tool_id): each.raw_output for each in returned}
    for at, exchange in enumerate(history_of(ctx)[first:], first):
        reply, *results = copy(exchange.messages)
        for call, result in zip(reply.tool_calls, results, strict=True):
            output = ToolOutput(
                content=result.content,
                tool_name=call.tool_name,
                raw_input=call.tool_kwargs,
                raw_output=raw.get((at, call.tool_id), result.content),
                is_error=result.is_error,
                images=result.images,
            )
            about = call.model_dump(include={"tool_name", "tool_kwargs", "tool_id"})
            yield ToolCallResult(**about, tool_output=output)


def errors_in(calls: Iterable[ToolCallResult]) -> Iterator[str]:
    """What the model was told of each call that failed, and a sub-agent's errors under its name."""
    for call in calls:
        output = call.tool_output
        if output.is_error:
            yield output.content
        elif isinstance(output.raw_output, AgentOutput):
            yield from (f"{call.tool_name}: {error}" for error in output.raw_output.tool_errors)


async def _outcome(
    ctx: Context[Any], tools: Iterable[str], tool: BaseTool | None, call: ToolSelection
) -> ToolOutput:
    name, cause = call.tool_name, None
    if tool is None:
        choice = f"Use one of: {', '.join(tools)}." if tools else "Answer without a tool."
        problem = f"There is no tool {name!r} to call now. {choice}"
    elif call.malformed is not None:
        problem = f"The arguments for {name} must be one JSON object, not {call.malformed[:200]!r}."
    else:
        try:
            return await invoke(tool, call.tool_kwargs, ctx)
        except InvalidArguments as error:
            problem = str(error)
        except _FATAL as error:
            error.add_note(f"Raised by the tool {name!r}.")
            raise
        except Exception as error:  # noqa: BLE001 (logged, shown to the model, and on the result)
            said = scrubbed(repr(error), error)
            logger.warning("The tool %r raised %s; the model is told so.", name, said)
            problem = f"{name} raised {type(error).__name__}: {scrubbed(str(error), error)}"
            cause = error
    return ToolOutput(
        content=problem, tool_name=name, raw_input=call.tool_kwargs, raw_output=cause, is_error=True
    )
