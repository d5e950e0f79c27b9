"""The tool with which an agent passes the conversation to another."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field, create_model

from treadle.agents.hooks import called
from treadle.agents.tools.base import ToolOutput
from treadle.agents.tools.function import FunctionTool
from treadle.support.errors import InputError, ModelError, WorkflowError, WorkflowRuntimeError
from treadle.workflow.context import Context

if TYPE_CHECKING:
    from treadle.agents.agent import Agent

HANDOFF = "handoff"


def handoff_tool(agent: "Agent", team: Mapping[str, "Agent"]) -> FunctionTool | None:
    """The tool for handing off to the others that `agent` may choose; None if there are none."""
    allowed = team if agent.can_handoff_to is None else agent.can_handoff_to
    targets = [other for name, other in team.items() if name in allowed and other is not agent]
    if not targets:
        return None
    if any(tool.metadata.name == HANDOFF for tool in agent.tools):
        raise InputError(f"{agent.name} has a tool named {HANDOFF!r}, as teams do. Rename it.")

    async def handoff(ctx: Context[Any], to_agent: str, reason: str) -> str | ToolOutput:
        if missing := await _missing(ctx, team[to_agent]):
            refusal = (
                f"{to_agent} can't take over yet. It still needs: {'; '.join(missing)}. "
                "See to that first, then hand off again."
            )
            return ToolOutput(content=refusal, tool_name=HANDOFF, is_error=True)
        return f"{to_agent} now handles the request. Reason: {reason or 'none given'}"

    # The roster describes the argument, since providers limit the length of a tool's description.
    roster = "\n".join(map(_introduction, targets))
    names: Any = Literal[tuple(target.name for target in targets)]
    schema = create_model(
        HANDOFF,
        to_agent=(names, Field(description=f"The agent that takes over:\n{roster}")),
        reason=(str, Field(default="", description="Why, and what is left to do.")),
    )
    description = "Pass the request to another agent, when it is better suited to the next step."
    return FunctionTool.from_defaults(handoff, HANDOFF, description, fn_schema=schema)


def _introduction(agent: "Agent") -> str:
    about = f": {agent.description}" if agent.description else ""
    needs = f" (needs: {'; '.join(agent.requires)})" if agent.requires else ""
    return agent.name + about + needs


async def _missing(ctx: Context[Any], agent: "Agent") -> list[str]:
    missing = []
    for what, is_met in agent.requires.items():
        try:
            if not await called(is_met, ctx):
                missing.append(what)
        except (WorkflowError, ModelError):
            raise
        except Exception as error:  # the program's fault, which must not become a tool's result
            raise WorkflowRuntimeError(
                f"{agent.name}'s condition {what!r} raised {error!r}. Make it return a false "
                "value while it is not met, as by giving `store.get` a default."
            ) from error
    return missing
