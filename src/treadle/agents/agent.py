"""An agent: its settings, what it sends to its model on a turn, and its hooks."""

import json
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar, Unpack

from pydantic import BaseModel

from treadle.agents.conversation import history_of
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
from treadle.agents.loop import COUNTS_TOKENS, NOTES, AgentLoop, TurnOutcome, WorkflowOptions
from treadle.agents.memory.history import BY_BYTES, Exchange, fit
from treadle.agents.react_text import as_text
from treadle.agents.recalling import Recall, recalled
from treadle.agents.step_events import AgentProgress, AgentTurnDue, UnreadableReply
from treadle.agents.tools.base import BaseTool
from treadle.agents.tools.function import FunctionTool
from treadle.journal.classes import Was, names_in
from treadle.models.budget import Budget
from treadle.models.llm import LLM, stream_reply, structured
from treadle.models.messages import ChatMessage, ChatRequest, ChatResponse, ToolSelection, ToolSpec
from treadle.models.registry import llm_or_default, llm_or_none
from treadle.models.tool_use import first_call_only
from treadle.models.window import Window
from treadle.support.errors import ContextOverflowError, InputError
from treadle.support.unwrapped import refuse_unwrapped
from treadle.workflow.context import Context, own_store, stream_when_read

T = TypeVar("T")


class Agent(AgentLoop["Agent", AgentOutput]):
    """The base of `FunctionAgent` and `ReActAgent`, which differ in how they ask their model."""

    _instructions = ""
    """What this kind of agent adds to the system prompt."""
    _preamble: tuple[object, int] = None, 0
    """What the last request held besides the conversation, and the tokens of that."""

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
        recall: Recall | None = None,
        before_turn: BeforeTurn | None = None,
        after_turn: AfterTurn | None = None,
        streaming: bool = True,
        verbose: bool = False,
        was: Was = (),
        **options: Unpack[WorkflowOptions],
    ) -> None:
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"An agent's first argument is its name, not {name!r}.")
        if isinstance(can_handoff_to, str):
            raise InputError(f"can_handoff_to is a list of names: [{can_handoff_to!r}].")
        if not isinstance(system_prompt, str | None):
            raise InputError(f"system_prompt is text, not a {type(system_prompt).__name__}.")
        self.name = name
        self.was = names_in(was)
        self.description = description
        self.system_prompt = system_prompt
        self.tools = tools or ()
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
            recall=recall,
            verbose=verbose,
        )

    def __repr__(self) -> str:
        tools = [tool.metadata.name for tool in self.tools]
        return f"{type(self).__name__}({self.name!r}, tools={tools}, llm={self._llm!r})"

    @property
    def tools(self) -> list[BaseTool]:
        """Its tools. A function that is put among them becomes one."""
        if not all(isinstance(tool, BaseTool) for tool in self._given_tools):
            self._given_tools[:] = _as_tools(self.name, self._given_tools)
        return self._given_tools

    @tools.setter
    def tools(self, tools: Iterable[BaseTool | Callable[..., Any]]) -> None:
        self._given_tools = _as_tools(self.name, tools)

    @property
    def llm(self) -> LLM:
        """The agent's model: its own, or else `Settings.llm` as it is now."""
        return llm_or_default(self._llm)

    @llm.setter
    def llm(self, model: LLM | str | None) -> None:
        self._llm = llm_or_none(model)

    async def _recall(
        self, ctx: Context[Any], progress: AgentProgress, tools: Sequence[ToolSpec], how: Recall
    ) -> str:
        budget = Window.of(self.llm)
        room = self._room(budget, tools, progress.token_limit)
        return await recalled(ctx, how, self.llm, progress.question_at, room, budget)

    async def _reply(
        self,
        ctx: Context[Any],
        turn: AgentTurnDue,
        history: Sequence[Exchange],
        question: ChatMessage,
        tools: list[ToolSpec],
    ) -> TurnOutcome:
        progress, correction = turn.progress, turn.correction or ()

        async def ask(budget: Budget) -> TurnOutcome:
            if limit := progress.token_limit:  # a long question must leave room for results
                limit = max(limit, budget.cost([question]) + limit // 2)
            notes = own_store(ctx).peek(NOTES, "") if limit else ""
            room = self._room(budget, tools, None) - (budget.count(notes) if notes else 0)
            room = min(room, limit or room) - budget.cost(correction)
            fitted = fit(history, progress.question_at, question, room, budget)
            choice = self.initial_tool_choice if progress.turns == 0 else None
            request = ChatRequest(
                [*self._system(notes), *fitted, *correction], tools, choice or "auto"
            )
            return await self._ask_with_hooks(ctx, request)

        given = await self._with_budget(ctx, ask)
        if not own_store(ctx).peek(COUNTS_TOKENS, False):
            own_store(ctx).put(COUNTS_TOKENS, True)
        return given

    async def _structure(
        self, ctx: Context[Any], progress: AgentProgress, output_cls: type[BaseModel]
    ) -> BaseModel:
        history, at = history_of(ctx), progress.question_at
        with suppress(ValueError):  # the answer may be the object already
            return output_cls.model_validate_json(history[-1].messages[-1].content)

        async def ask(budget: Budget) -> BaseModel:
            schema = json.dumps(output_cls.model_json_schema())
            room = self._room(budget, (), progress.token_limit) - budget.as_message(schema)
            fitted = fit(history, at, history[at].messages[0], room, budget)
            # As text, since some providers refuse earlier calls in a request that offers no tools.
            request = as_text(ChatRequest([*self._system(), *fitted]))
            return (await structured(self.llm, output_cls, request.messages)).output

        return await self._with_budget(ctx, ask)

    async def _with_budget(self, ctx: Context[Any], ask: Callable[[Budget], Awaitable[T]]) -> T:
        """Ask within the model's window, or in bytes if the run was stored when agents used those.

        Such a run's journal may hold the reply to its interrupted request, which must not change.
        """
        if not own_store(ctx).peek(COUNTS_TOKENS, False):
            with suppress(ContextOverflowError):
                return await ask(replace(BY_BYTES, context_window=self.llm.metadata.context_window))
        return await ask(Window.of(self.llm))

    def _room(self, budget: Budget, tools: Sequence[ToolSpec], token_limit: int | None) -> int:
        """Count the tokens that are left for the conversation."""
        preamble = budget.tokenizer, self.system_prompt, self._instructions, list(tools)
        counted, tokens = self._preamble
        if counted != preamble:
            texts = [
                self.system_prompt or "",
                *filter(None, [self._instructions, *map(repr, tools)]),
            ]
            tokens = sum(map(budget.as_message, texts))
            self._preamble = preamble, tokens
        model = self.llm.metadata  # an agent's replies keep the model's own limit
        beside_reply = model.context_window - model.num_output - budget.per_request
        room = min(budget.prompt_limit, beside_reply) - tokens
        return min(room, token_limit or room)

    def _system(self, notes: str = "") -> list[ChatMessage]:
        text = "\n\n".join(filter(None, [self.system_prompt, notes]))
        return [ChatMessage(text, "system")] if text else []

    async def _ask_with_hooks(self, ctx: Context[Any], request: ChatRequest) -> TurnOutcome:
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
        if not self.after_turn:
            return given, sent.callable_tools
        other = await called(self.after_turn, ctx, given.message)
        message = given.message if other is None else as_message(other, f"{self.name}'s after_turn")
        self._stream(ctx, message.content, [message.content])
        if other is None:
            return given, sent.callable_tools
        return given.model_copy(update={"message": message}), request.tools

    async def _ask(self, ctx: Context[Any], request: ChatRequest) -> ChatResponse | UnreadableReply:
        """Send the request as it is."""
        messages = list(request.messages)
        ctx.write_event_to_stream(AgentInput(input=messages, current_agent_name=self.name))
        newest = [""]
        # A turn makes one model call, so the newest message is enough to know it by.
        async for response in stream_reply(self.llm, request, key=messages[-1:]):
            if len(response.message.content) != len(newest[0]) + len(response.delta):
                newest = [""]  # what it had written was withdrawn
            newest[0] = response.message.content
            if not self.after_turn:  # which may yet withhold it
                calls = response.message.tool_calls
                self._stream(ctx, response.delta, newest, response.thinking_delta, calls)
        return response

    def _stream(
        self,
        ctx: Context[Any],
        delta: str,
        newest: list[str],
        thinking: str = "",
        calls: Sequence[ToolSelection] = (),
    ) -> None:
        """Stream a piece of a reply. Its events share `newest`, as copies would be quadratic."""
        if (delta or thinking or calls) and self.streaming:
            event = partial(
                _stream_event, self.name, delta, newest, len(newest[0]), thinking, calls
            )
            stream_when_read(ctx, event)


class FunctionAgent(Agent):
    """A model that calls tools until it can answer. Run it alone, or in an `AgentWorkflow`.

    `llm` is a model or its name, by default `Settings.llm`. `initial_state` is copied to the
    store's key `"state"`, which `state_prompt` shows to the model on every turn, and whose every
    write `state_schema` validates. With `output_cls`, or `structured_output_fn(messages)` to make
    it in code, the result has a `structured_response`. `initial_tool_choice` names the tool that a
    run's first turn must call, and `allow_parallel_tool_calls=False` keeps only each reply's first
    call. `limits` bound a run's tokens and calls, and `recall` says what a long conversation keeps.
    `streaming=False` leaves `AgentStream` events
    out, and `verbose` prints each turn and result. Other keywords, such as `journal` and `timeout`
    (none by default), are `Workflow`'s.

    In a team, `can_handoff_to` names the agents that this one may pass the request to (None allows
    all). Others see its `description`, and can hand off to it only once each function of the
    context in `requires` is true; the key of one that isn't tells the model what is missing.
    `was` is a name that the agent had, or a list of them, which a team's stored runs follow.

    `before_turn(ctx, request)`, sync or async, sees each `ChatRequest` about to be sent. It returns
    None to send it, another request to send instead, or the reply itself, with no model call: text,
    a `ToolSelection`, a list of them, or a `ChatMessage`. Only the reply joins the conversation.
    `after_turn(ctx, message)` sees each reply of the model's, and may return another. So with it,
    a reply is streamed whole, once it has passed.
    """

    async def _ask(self, ctx: Context[Any], request: ChatRequest) -> ChatResponse | UnreadableReply:
        if request.callable_tools and not (model := self.llm.metadata).is_function_calling_model:
            raise InputError(
                f"{self.name} has tools, but its model {model.model_name!r} can't call any. "
                "Use a ReActAgent, or a function-calling model."
            )
        return await super()._ask(ctx, request)


def _stream_event(
    agent: str,
    delta: str,
    newest: list[str],
    length: int,
    thinking: str,
    calls: Sequence[ToolSelection],
) -> AgentStream:
    return AgentStream(
        delta=delta,
        response=newest[0][:length],
        current_agent_name=agent,
        thinking_delta=thinking or None,
        tool_calls=[call.model_copy(deep=True) for call in calls],
    )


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
