"""What both kinds of agent share: their settings, what they send on a turn, and their hooks."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Unpack

from pydantic import BaseModel

from treadle.agents.events import AgentInput, AgentOutput, AgentStream
from treadle.agents.hooks import (
    AfterTurn,
    BeforeTurn,
    Condition,
    StructuredOutputFn,
    as_message,
    called,
)
from treadle.agents.limits import Limits
from treadle.agents.loop import AgentLoop
from treadle.agents.memory.history import tokens
from treadle.agents.roster import WorkflowOptions
from treadle.agents.step_events import UnreadableReply
from treadle.agents.tools.base import BaseTool
from treadle.agents.tools.function import FunctionTool
from treadle.models.llm import LLM
from treadle.models.messages import ChatRequest, ChatResponse, ToolSpec
from treadle.models.registry import resolve_llm
from treadle.models.tool_use import first_call_only
from treadle.settings import Settings
from treadle.support.errors import InputError
from treadle.support.unwrapped import refuse_unwrapped
from treadle.workflow.context import Context, stream_when_read


class Agent(AgentLoop[AgentOutput]):
    """The base of `FunctionAgent` and `ReActAgent`, which differ in how they ask their model."""

    _instruction_tokens = 0

    def __init__(
        self,
        name: str = "Agent",
        description: str = "",
        system_prompt: str | None = None,
        tools: Iterable[BaseTool | Callable[..., Any]] | None = None,
        llm: LLM | str | None = None,
        can_handoff_to: Iterable[str] | None = None,
        *,
        requires: Mapping[str, Condition] | None = None,
        initial_state: Any = None,
        state_schema: type[BaseModel] | None = None,
        state_prompt: str | None = None,
        output_cls: type[BaseModel] | None = None,
        structured_output_fn: StructuredOutputFn | None = None,
        initial_tool_choice: str | None = None,
        allow_parallel_tool_calls: bool = True,
        limits: Limits | None = None,
        before_turn: BeforeTurn | None = None,
        after_turn: AfterTurn | None = None,
        streaming: bool = True,
        verbose: bool = False,
        **options: Unpack[WorkflowOptions],
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"An agent's first argument is its name, not {name!r}.")
        if isinstance(can_handoff_to, str):
            raise InputError(f"can_handoff_to is a list of names: [{can_handoff_to!r}].")
        if not isinstance(system_prompt, str | None):
            raise InputError(f"system_prompt is text, not a {type(system_prompt).__name__}.")
        self.name = name
        self.description = description
        self.system_prompt = system_prompt
        self.tools = _as_tools(name, tools or ())
        self.llm = llm
        self.can_handoff_to = None if can_handoff_to is None else list(can_handoff_to)
        self.requires = _as_conditions(name, requires or {})
        self.initial_tool_choice = initial_tool_choice
        self.allow_parallel_tool_calls = allow_parallel_tool_calls
        self.before_turn = before_turn
        self.after_turn = after_turn
        self.streaming = streaming
        super().__init__(
            [self],
            name,
            options,
            initial_state=initial_state,
            state_schema=state_schema,
            state_prompt=state_prompt,
            output_cls=output_cls,
            structured_output_fn=structured_output_fn,
            limits=limits,
            verbose=verbose,
        )

    @property
    def llm(self) -> LLM:
        """The agent's model: its own, or else `Settings.llm` as it is now."""
        return self._llm or resolve_llm(Settings.llm)

    @llm.setter
    def llm(self, model: LLM | str | None) -> None:
        self._llm = None if model is None else resolve_llm(model)

    def _room(self, tools: Iterable[BaseTool], token_limit: int | None) -> int:
        """The tokens of the model's window that are left for the conversation."""
        model = self.llm.metadata
        room = model.context_window - model.num_output - tokens(self.system_prompt or "")
        room -= self._instruction_tokens + sum([tool.metadata._offer[1] for tool in tools])
        return min(room, token_limit or room)

    async def _reply(
        self, ctx: Context[Any], request: ChatRequest
    ) -> tuple[ChatResponse, Sequence[ToolSpec]] | UnreadableReply:
        """The reply to a turn's request, and the tools that it may call."""
        turn = self.before_turn and await called(self.before_turn, ctx, request)
        if turn is not None and not isinstance(turn, ChatRequest):
            response = ChatResponse(message=as_message(turn, f"{self.name}'s before_turn"))
            self._stream(ctx, response.message.content, [response.message.content])
            return response, request.tools
        sent = turn or request
        given = await self._ask(ctx, sent)
        if isinstance(given, UnreadableReply):
            return given
        if not self.allow_parallel_tool_calls:
            given = first_call_only(given)
        other = self.after_turn and await called(self.after_turn, ctx, given.message)
        if other is None:
            return given, sent.callable_tools
        message = as_message(other, f"{self.name}'s after_turn")
        return given.model_copy(update={"message": message}), request.tools

    async def _ask(self, ctx: Context[Any], request: ChatRequest) -> ChatResponse | UnreadableReply:
        """Send the request as it is."""
        messages = list(request.messages)
        ctx.write_event_to_stream(AgentInput(input=messages, current_agent_name=self.name))
        newest = [""]
        # A turn makes one model call, so the newest message is enough to know it by.
        async for response in self.llm._respond(request, key=messages[-1:]):
            newest[0] = response.message.content
            self._stream(ctx, response.delta, newest)
        return response

    def _stream(self, ctx: Context[Any], delta: str, newest: list[str]) -> None:
        """A reply's events share `newest`, its longest text: a copy each would be quadratic."""
        if delta and self.streaming:
            stream_when_read(ctx, partial(_piece, self.name, delta, newest, len(newest[0])))


def _piece(agent: str, delta: str, newest: list[str], length: int) -> AgentStream:
    return AgentStream(delta=delta, response=newest[0][:length], current_agent_name=agent)


def _as_tools(agent: str, given: Iterable[BaseTool | Callable[..., Any]]) -> list[BaseTool]:
    refuse_unwrapped(given)
    if callable(given):
        raise InputError(f"{agent}'s tools are a list: tools=[...].")
    tools = [t if isinstance(t, BaseTool) else FunctionTool.from_defaults(t) for t in given]
    names = [tool.metadata.name for tool in tools]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise InputError(
            f"{agent} has two tools named {twice!r}. "
            "Rename one with FunctionTool.from_defaults(fn, name=...)."
        )
    return tools


def _as_conditions(agent: str, given: Mapping[str, Condition]) -> dict[str, Condition]:
    if not isinstance(given, Mapping) or not all(
        isinstance(what, str) and callable(is_met) for what, is_met in given.items()
    ):
        raise InputError(
            f"{agent}'s requires maps what it needs, in words, to a function of the context: "
            '{"some notes": lambda ctx: ctx.store.get("state.notes", [])}.'
        )
    return dict(given)
