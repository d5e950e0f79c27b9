"""A team of agents that share one conversation and one store, and hand off to each other."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Annotated, Any, Literal, Self, Unpack

from pydantic import BaseModel, BeforeValidator, Field, create_model

from treadle.agents.agent import Agent, FunctionAgent
from treadle.agents.events import AgentOutput, ToolOutput
from treadle.agents.hooks import StructuredOutputFn, called
from treadle.agents.limits import Limits
from treadle.agents.loop import AgentLoop, R, WorkflowOptions
from treadle.agents.react import ReActAgent
from treadle.agents.recalling import Recall
from treadle.agents.tools.base import BaseTool
from treadle.agents.tools.function import FunctionTool
from treadle.models.llm import LLM
from treadle.models.registry import llm_or_default
from treadle.support.errors import (
    InputError,
    ModelError,
    WorkflowError,
    WorkflowRuntimeError,
    did_you_mean,
)
from treadle.workflow.context import Context

_HANDOFF = "handoff"


class Handoff(FunctionTool):
    """The tool with which an agent passes the request on."""


class AgentWorkflow(AgentLoop[Agent, R]):
    """A team. `root_agent` names the agent that starts; the run ends when one of them answers.

    An agent passes the request on with the tool `handoff(to_agent, reason)`. `finish(ctx, output)`,
    sync or async, turns the final `AgentOutput` into the run's result. The state, `limits` and the
    other keywords are as for `FunctionAgent`, and hold for the whole team. With no `state_prompt`,
    `output_cls` or `structured_output_fn`, each agent's own is used.
    """

    def __init__(
        self,
        agents: Iterable[Agent],
        initial_state: Any = None,
        root_agent: str | None = None,
        *,
        state_schema: type[BaseModel] | None = None,
        state_prompt: str | None = None,
        output_cls: type[BaseModel] | None = None,
        structured_output_fn: StructuredOutputFn | None = None,
        limits: Limits | None = None,
        recall: Recall | None = None,
        finish: Callable[[Context[Any], AgentOutput], Awaitable[R] | R] | None = None,
        verbose: bool = False,
        **options: Unpack[WorkflowOptions],
    ) -> None:
        members = [] if isinstance(agents, Agent) else list(agents)
        names = _checked_names(members)
        if len(members) == 1:
            root_agent = root_agent or names[0]
        if root_agent is None or root_agent not in names:
            raise InputError(
                f"root_agent must name the agent that starts, one of {names}, not {root_agent!r}."
                + did_you_mean(str(root_agent), names)
            )
        super().__init__(
            members,
            root_agent,
            options,
            initial_state=_shared("initial_state", initial_state, members),
            state_schema=_shared("state_schema", state_schema, members),
            state_prompt=state_prompt,
            output_cls=output_cls,
            structured_output_fn=structured_output_fn,
            limits=_shared("limits", limits, members),
            recall=_shared("recall", recall, members),
            verbose=verbose,
            finish=finish,
            handoffs={a.name: tool for a in members if (tool := _handoff_tool(a, members))},
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self.agents)}, root_agent={self.root_agent!r})"

    @classmethod
    def from_tools_or_functions(
        cls,
        tools_or_functions: Iterable[BaseTool | Callable[..., Any]],
        llm: LLM | str | None = None,
        system_prompt: str | None = None,
        initial_state: Any = None,
        **options: Any,
    ) -> Self:
        """A team of one agent with these tools: a `ReActAgent` if the model can't call any.

        Other keywords are the team's.
        """
        llm = llm_or_default(llm)
        kind = FunctionAgent if llm.metadata.is_function_calling_model else ReActAgent
        agent = kind(tools=tools_or_functions, llm=llm, system_prompt=system_prompt)
        return cls([agent], initial_state, **options)


def _shared(name: str, given: Any, agents: list[Agent]) -> Any:
    """A setting of the whole team, which a team of one may take from its agent."""
    if len(agents) == 1:
        return getattr(agents[0], name) if given is None else given
    if own := next((a for a in agents if getattr(a, name) and getattr(a, name) != given), None):
        raise InputError(
            f"{own.name} has its own {name}, but a team shares one. Pass it to AgentWorkflow."
        )
    return given


def _checked_names(agents: list[Agent]) -> list[str]:
    if not agents or not all(isinstance(agent, Agent) for agent in agents):
        raise InputError("AgentWorkflow takes a list of one or more agents.")
    names = [agent.name for agent in agents]
    for agent in agents:
        if names.count(agent.name) > 1:
            raise InputError(f"Two agents are named {agent.name!r}. Give each its own name.")
        for target in agent.can_handoff_to or ():
            if target not in names:
                raise InputError(
                    f"{agent.name} can hand off to {target!r}, but the team has only {names}."
                    + did_you_mean(target, names)
                )
    return names


def _handoff_tool(agent: Agent, members: list[Agent]) -> FunctionTool | None:
    """Make the tool with which `agent` passes the request on; None if it may choose no one."""
    team = {member.name: member for member in members}
    allowed = team if agent.can_handoff_to is None else agent.can_handoff_to
    targets = [other for name, other in team.items() if name in allowed and other is not agent]
    if not targets:
        return None
    if any(tool.metadata.name == _HANDOFF for tool in agent.tools):
        raise InputError(f"{agent.name} has a tool named {_HANDOFF!r}, as teams do. Rename it.")

    async def handoff(ctx: Context[Any], to_agent: str, reason: str) -> str | ToolOutput:
        if missing := await _unmet_requirements(ctx, team[to_agent]):
            refusal = (
                f"{to_agent} can't take over yet. It still needs: {'; '.join(missing)}. "
                "See to that first, then hand off again."
            )
            return ToolOutput(content=refusal, tool_name=_HANDOFF, is_error=True)
        return f"{to_agent} now handles the request. Reason: {reason or 'none given'}"

    # The roster describes the argument, since providers limit the length of a tool's description.
    roster = "\n".join(map(_introduction, targets))
    names: Any = Literal[tuple(target.name for target in targets)]
    renamed = {old: target.name for target in targets for old in target.was if old not in team}
    follow = BeforeValidator(lambda name: renamed.get(str(name), name))
    schema = create_model(
        _HANDOFF,
        to_agent=(
            Annotated[names, follow],
            Field(description=f"The agent that takes over:\n{roster}"),
        ),
        reason=(str, Field(default="", description="Why, and what is left to do.")),
    )
    description = "Pass the request to another agent, when it is better suited to the next step."
    return Handoff.from_defaults(handoff, _HANDOFF, description, fn_schema=schema)


def _introduction(agent: Agent) -> str:
    about = f": {agent.description}" if agent.description else ""
    needs = f" (needs: {'; '.join(agent.requires)})" if agent.requires else ""
    return agent.name + about + needs


async def _unmet_requirements(ctx: Context[Any], agent: Agent) -> list[str]:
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
