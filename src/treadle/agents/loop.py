"""The workflow that runs one agent or a team, with a step for each model turn and each tool call.

    start -> take_turn -> call_tool (for each call, in parallel) -> gather -> take_turn -> conclude

The conversation is an append-only list in the framework's own store, and events carry only what is
new, so neither a turn's cost nor its share of the journal grows with the conversation. A reply
joins the list together with its tools' results: a run that ends midway leaves no call unanswered.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any, Generic, Literal, Protocol, TypeAlias, TypedDict, TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel, ValidationError

from treadle.agents.conversation import extend, history_of, next_in_session, remember
from treadle.agents.events import AgentOutput
from treadle.agents.hooks import StructuredOutputFn, called
from treadle.agents.limits import Limits, Meter
from treadle.agents.memory.history import Exchange, exchanges, flatten, latest_question
from treadle.agents.memory.memory import (
    Memory,
    checked_messages,
    lend_to_run,
    notes_from_memory,
    room_for_messages,
)
from treadle.agents.memory.recall import with_recalled
from treadle.agents.recalling import Recall, fact_tools, is_in_session
from treadle.agents.step_events import (
    MAX_ITERATIONS,
    AgentAnswered,
    AgentCalled,
    AgentProgress,
    AgentStart,
    AgentTurnDue,
    ToolCallDone,
    ToolCallDue,
    UnreadableReply,
)
from treadle.agents.tool_calls import calls_since, errors_in, make_call, misfit_of
from treadle.agents.tools.base import BaseTool
from treadle.journal import JournalSpec
from treadle.models.messages import ChatMessage, ChatResponse, ToolSelection, ToolSpec
from treadle.models.prompts.parsers import model_class
from treadle.models.prompts.templates import check_format
from treadle.support import tracing
from treadle.support.errors import InputError, WorkflowRuntimeError, did_you_mean
from treadle.support.unwrapped import Part, refuse_unwrapped
from treadle.workflow.context import Context, own_store
from treadle.workflow.core.values import copy
from treadle.workflow.core.work import Log
from treadle.workflow.definition.base import configure
from treadle.workflow.definition.events import StartEvent, StopEvent
from treadle.workflow.definition.step import step
from treadle.workflow.effects.calls import recorded
from treadle.workflow.handler import WorkflowHandler, run_of
from treadle.workflow.runtime.start import start
from treadle.workflow.store.store import peek
from treadle.workflow.store.validation import conformed
from treadle.workflow.workflow import Workflow

if TYPE_CHECKING:
    from typing_extensions import TypeVar as TypeVarWithDefault

    R = TypeVarWithDefault("R", default=AgentOutput, covariant=True)
else:
    R = TypeVar("R", covariant=True)

TurnOutcome: TypeAlias = tuple[ChatResponse, Sequence[ToolSpec]] | UnreadableReply
"""A reply and the tools that it may call, or else a reply that could not be read."""

NOTES = "notes"
"""The key of what a memory's blocks add to the system prompt."""

COUNTS_TOKENS = "counts_tokens"
"""The store key that a run lacks if it was begun by a treadle whose agents counted bytes."""

_BY_WORDS = Recall(by_meaning=False)  # needs no model, so a session has it unasked
_PARALLEL_CALLS = 16
_STATE_PROMPT = "Current state:\n{state}\n\nCurrent message:\n{msg}"


class Member(Protocol):
    """An agent as the loop sees it. The loop keeps the conversation; a member asks its model."""

    name: str
    was: tuple[str, ...]
    tools: list[BaseTool]
    state_prompt: str | None
    output_cls: type[BaseModel] | None
    structured_output_fn: StructuredOutputFn | None
    verbose: bool

    async def _recall(
        self, ctx: Context[Any], progress: AgentProgress, tools: Sequence[ToolSpec], how: Recall
    ) -> str:
        """Find what to show its model of the turns that it has no room for, and of the caller."""

    async def _reply(
        self,
        ctx: Context[Any],
        turn: AgentTurnDue,
        history: Sequence[Exchange],
        question: ChatMessage,
        tools: list[ToolSpec],
    ) -> TurnOutcome:
        """Take a turn, with `question` in place of the user's message and `tools` on offer."""

    async def _structure(
        self, ctx: Context[Any], progress: AgentProgress, output_cls: type[BaseModel]
    ) -> BaseModel:
        """Turn the conversation's answer into an `output_cls`."""


class WorkflowOptions(TypedDict, total=False):
    """The keywords that an agent or a team passes on to `Workflow`."""

    timeout: float | None
    journal: JournalSpec | None
    workflow_name: str | None
    num_concurrent_runs: int | None
    on_conflict: Literal["raise", "overwrite"]
    max_pending_events: int
    disable_validation: bool
    skip_graph_checks: Collection[str] | None


M = TypeVar("M", bound=Member)


class AgentLoop(Workflow[R], Part, Generic[M, R]):
    """The workflow that a team is, and that a lone agent is too, as its own only member.

    `handoffs` holds the tool with which each member may pass the request to another.
    """

    _FIXED = ("state_schema", "agents")

    def __init__(
        self,
        agents: Sequence[M],
        root_agent: str,
        options: WorkflowOptions,
        *,
        initial_state: Any,
        state_schema: type[BaseModel] | None,
        state_prompt: str | None,
        output_cls: type[BaseModel] | None,
        structured_output_fn: StructuredOutputFn | None,
        limits: Limits | None,
        recall: Recall | None,
        verbose: bool,
        finish: Callable[[Context[Any], AgentOutput], object] | None = None,
        handoffs: Mapping[str, BaseTool] | None = None,
    ) -> None:
        _check_keywords(type(self), options)
        if not isinstance(limits, Limits | None):
            raise InputError(f"limits is a Limits, such as Limits(tokens=50_000), not {limits!r}.")
        if not isinstance(recall, Recall | None):
            raise InputError(f"recall is a Recall, such as Recall(summarize=True), not {recall!r}.")
        self.recall, self._fact_tools = recall, fact_tools() if recall and recall.facts else ()
        options = {"timeout": None, **options}
        super().__init__(**options)
        self.agents = {agent.name: agent for agent in agents}
        self.root_agent = root_agent
        self.initial_state, self.state_schema = initial_state, state_schema
        if state_prompt:
            check_format("state_prompt", state_prompt, "msg", "state")
        self.state_prompt = state_prompt
        self.output_cls = None if output_cls is None else model_class(output_cls)
        self.structured_output_fn = structured_output_fn
        self.limits, self.verbose, self._finish = limits, verbose, finish
        if state_schema is not None:
            _check_schema(state_schema, initial_state)
            configure(self, schemas={"state": state_schema})
        configure(self, agent_name=root_agent if len(agents) == 1 else None)
        configure(self, misfit=self._misfit)
        self._handoffs = handoffs or {}
        self._memories: WeakValueDictionary[str, Memory] = WeakValueDictionary()
        """The memories of the journalled runs that have not completed."""

    def run(  # type: ignore[override]
        self,
        user_msg: str | ChatMessage | None = None,
        chat_history: Sequence[ChatMessage] | None = None,
        memory: Memory | None = None,
        ctx: Context[Any] | None = None,
        max_iterations: int = MAX_ITERATIONS,
        *,
        start_event: StartEvent | None = None,
        run_id: str | None = None,
        session_id: str | None = None,
    ) -> WorkflowHandler[R]:
        """Start a run. Await the handler for an `AgentOutput`, or stream its events.

        Reusing `ctx`, `memory` or, with a journal, `session_id` continues a conversation;
        `chat_history` replaces it. With a session, an empty `memory` only gives its settings. A run
        that needs more than `max_iterations` turns fails. With a journal, the same `run_id` and
        input continue an interrupted run.
        """
        _check_memory(memory)
        if memory is not None and chat_history is not None:
            chat_history = checked_messages(chat_history)
        given: dict[str, Any] = {
            "user_msg": user_msg,
            "chat_history": memory.get_all() if memory and chat_history is None else chat_history,
            "max_iterations": None if max_iterations == MAX_ITERATIONS else max_iterations,
            "token_limit": memory and room_for_messages(memory),
            "blocks_go_to": memory.insert_method.value if memory and memory.memory_blocks else None,
            "recall": (memory and memory.recall) or None,
        }
        fields = {name: value for name, value in given.items() if value is not None}
        if session_id is None:
            handler = super().run(ctx, start_event, run_id=run_id, **fields)
        elif ctx is not None or (memory and memory.messages):
            raise InputError(
                "A session keeps the conversation and the store. Pass session_id without ctx, and "
                "without memory that holds messages."
            )
        else:
            fields = fields | {"chat_history": chat_history} if memory else fields
            run_id = next_in_session(self, session_id, run_id, start_event, fields)
            handler = WorkflowHandler(start(self, None, start_event, fields, run_id, session_id))
            if memory and memory.memory_blocks:
                lend_to_run(memory, handler)
            return handler
        if memory is not None and chat_history is not None:
            memory.set(chat_history)  # only now, so that a refused run costs the memory nothing
        return self._with_memory(memory, handler)

    def resume(self, run_id: str, memory: Memory | None = None) -> WorkflowHandler[R]:
        """Go on with a journalled run. Once it completes, `memory` holds its conversation.

        A memory that this object's `run` was given for that run need not be passed again.
        """
        _check_memory(memory)
        return self._with_memory(memory or self._memories.get(run_id), super().resume(run_id))

    @step
    async def start(self, ctx: Context[Any], ev: AgentStart) -> AgentTurnDue:
        """Add the user's message to the conversation."""
        own = own_store(ctx)
        last = own.peek("agent", None)
        name = self._now_called(last) or self.root_agent
        self._charge(ctx, name).reset()
        if "state" not in ctx.store:
            initial = {} if self.initial_state is None else deepcopy(self.initial_state)
            await ctx.store.set("state", initial)
        elif schema := self.state_schema:  # it may come from before the schema, or from elsewhere
            await ctx.store.update("state", partial(conformed, schema))
        if ev.chat_history is not None:
            own.put("history", exchanges(copy(ev.chat_history)))
            if own.peek("summary", None):
                own.put("summary", None)
        first = len(history_of(ctx))
        if ev.user_msg is not None:
            asked = ChatMessage(ev.user_msg) if isinstance(ev.user_msg, str) else ev.user_msg
            if not (asked.content.strip() or asked.images):
                raise InputError("The message to the agent is empty. Pass some text as user_msg.")
            extend(ctx, [copy(asked)])
        question_at = latest_question(history_of(ctx))
        if question_at is None:
            raise InputError("The agent has nothing to answer. Pass user_msg.")
        how = self.recall or (_BY_WORDS if is_in_session(ctx) else Recall(0))
        how = replace(how, passages=ev.recall, by_meaning=True) if ev.recall else how
        limit = ev.token_limit or how.token_limit
        progress = AgentProgress(name, first, question_at, ev.max_iterations, limit)
        recalled = notes = ""
        if ev.blocks_go_to:
            read = partial(notes_from_memory, ctx, history_of(ctx))
            notes = await recorded("tool", "memory", None, read)
        if how.passages or how.summarize or how.facts:
            recalled = await self.agents[name]._recall(ctx, progress, self._specs(name), how)
        if notes and ev.blocks_go_to == "user":
            recalled, notes = f"{notes}\n{recalled}", ""
        if limit and notes != own.peek(NOTES, ""):
            own.put(NOTES, notes)
        own.put("recalled", recalled)
        own.put("returned", [])
        own.put(COUNTS_TOKENS, True)
        return AgentTurnDue(progress=progress)

    @step
    async def take_turn(
        self, ctx: Context[Any], ev: AgentTurnDue
    ) -> list[AgentCalled | ToolCallDue] | AgentTurnDue | AgentAnswered:
        """Get the current agent's reply: its answer, or calls to make."""
        name = self._name(ev.progress.agent)
        meter, history, tools = self._charge(ctx, name), history_of(ctx), self._specs(name)
        if ev.progress.turns >= ev.progress.max_iterations:
            last = ev.correction[0] if ev.correction else history[-1].messages[-1]
            raise WorkflowRuntimeError(
                f"Max iterations of {ev.progress.max_iterations} reached, and {name} has not "
                f"answered. Its last message was {last.content[:200]!r}. "
                "Pass a larger max_iterations to run(), or make the prompt or tools clearer."
            )
        question = self._question(ctx, name, history[ev.progress.question_at].messages[0])
        given = await self.agents[name]._reply(ctx, ev, history, question, tools)
        if isinstance(given, UnreadableReply):
            self._report(name, "wrote what can't be read:", given.reply.content)
            correction = [given.reply, ChatMessage(given.reason)]
            return AgentTurnDue(progress=ev.progress.after_turn(0), correction=correction)

        response, allowed = given
        reply = response.message
        _name_calls(reply, history[-1].end)
        kept = copy(reply)  # a tool or a reader of the stream may change what it is given
        calls = reply.tool_calls
        progress = ev.progress.after_turn(len(calls))
        meter.require("tool_calls", progress.tool_calls)
        ctx.write_event_to_stream(
            AgentOutput(
                response=reply,
                current_agent_name=name,
                tool_calls=list(calls),
                tool_errors=[],
                usage_by_agent=meter.usage,
                truncated=response.truncated,
            )
        )
        if not calls:
            self._report(name, "answers", reply.content)
            extend(ctx, [kept])
            return AgentAnswered(progress=progress, truncated=response.truncated)
        withheld = sorted(self._tools(name).keys() - {tool.name for tool in allowed})
        due = [
            ToolCallDue(agent=name, call=call, withheld=withheld)
            for call in calls
            if not (name in self._handoffs and call.tool_name == self._handoffs[name].metadata.name)
        ]
        return [AgentCalled(progress=progress, reply=kept, withheld=withheld), *due]

    @step(num_workers=_PARALLEL_CALLS)
    async def call_tool(self, ctx: Context[Any], ev: ToolCallDue) -> ToolCallDone:
        """Make one of the calls that a reply asks for."""
        self._charge(ctx, name := self._name(ev.agent))
        return await self._call(ctx, name, ev.call, ev.withheld)

    @step
    async def gather(
        self, ctx: Context[Any], evs: list[AgentCalled | ToolCallDone]
    ) -> AgentTurnDue | AgentAnswered:
        """Add a reply and its calls' results to the conversation, and follow a handoff.

        Handoffs are made here, so that their conditions see what the turn's other calls did.
        """
        [turn] = [ev for ev in evs if isinstance(ev, AgentCalled)]
        done = {ev.result.tool_id: ev for ev in evs if isinstance(ev, ToolCallDone)}
        name = self._name(turn.progress.agent)
        progress = replace(turn.progress, agent=name)
        self._charge(ctx, name)
        outcomes = [done.get(call.tool_id) for call in turn.reply.tool_calls]
        answer = next((each.result for each in outcomes if each and each.return_direct), None)
        results = []
        for call, outcome in zip(turn.reply.tool_calls, outcomes, strict=True):
            if outcome:
                result = outcome.result
            elif answer or progress.agent != name:
                fate = "has its answer" if answer else f"went to {progress.agent}"
                refusal = f"Ignored: the request already {fate}."
                result = ChatMessage(refusal, "tool", tool_id=call.tool_id)
            else:
                result = (await self._call(ctx, name, call, turn.withheld)).result
                if not result.is_error:
                    progress = replace(progress, agent=call.tool_kwargs["to_agent"])
            results.append(result)
        extend(ctx, [turn.reply, *results])
        if answer is None:
            return AgentTurnDue(progress=progress)
        extend(ctx, [ChatMessage(answer.content, "assistant")])
        return AgentAnswered(progress=progress)

    @step
    async def conclude(self, ctx: Context[Any], ev: AgentAnswered) -> StopEvent:
        """Make the run's result from its answer, its calls and its usage."""
        progress, history, own = ev.progress, history_of(ctx), own_store(ctx)
        agent = self.agents[self._name(progress.agent)]
        meter = self._charge(ctx, agent.name)
        structured = None
        if structure := self.structured_output_fn or agent.structured_output_fn:
            structured = await called(structure, copy(flatten(history)))
        elif output_cls := self.output_cls or agent.output_cls:
            instance = await agent._structure(ctx, progress, output_cls)
            structured = instance.model_dump(by_alias=True, round_trip=True)
        calls = list(calls_since(ctx, progress.first))
        output = AgentOutput(
            response=copy(history[-1].messages[-1]),
            structured_response=structured,
            current_agent_name=agent.name,
            tool_calls=[*calls],
            tool_errors=list(errors_in(calls)),
            usage_by_agent=meter.usage,
            truncated=ev.truncated,
        )
        result = await called(self._finish, ctx, output) if self._finish else output
        own.put("agent", agent.name)
        own.put("first", progress.first)
        own.put("returned", [])  # or the next run of a session would store them again
        return StopEvent(result=result)

    def _now_called(self, stored: str | None) -> str | None:
        """The present name of the agent that a stored run knows by this one."""
        if stored in self.agents:
            return stored
        is_alone = len(self.agents) == 1
        return next((a.name for a in self.agents.values() if is_alone or stored in a.was), None)

    def _name(self, stored: str) -> str:
        return self._now_called(stored) or stored

    def _misfit(self, event: object, log: Log | None) -> str | None:
        """What a stored job needs, of agents and tools, that is no longer here."""
        if isinstance(event, ToolCallDue):
            stored = event.agent
        elif isinstance(event, AgentTurnDue | AgentCalled | AgentAnswered):
            stored = event.progress.agent
        else:
            return None
        if (name := self._now_called(stored)) is None:
            return (
                f"work for the agent {stored!r}, which is missing. If it was renamed, make the new "
                f'one with `was="{stored}"`. Otherwise bring it back.'
            )
        # Of a call that has not begun, the model is simply told what is wrong with it.
        if isinstance(event, ToolCallDue) and log and not all(call.kept for call in log.calls):
            return misfit_of(self._tools(name), event.call)
        return None

    def _tools(self, name: str) -> dict[str, BaseTool]:
        handoff = [self._handoffs[name]] if name in self._handoffs else []
        tools = (*self._fact_tools, *self.agents[name].tools, *handoff)
        return {tool.metadata.name: tool for tool in tools}

    def _specs(self, name: str) -> list[ToolSpec]:
        return [tool.spec for tool in self._tools(name).values()]

    def _question(self, ctx: Context[Any], name: str, question: ChatMessage) -> ChatMessage:
        """Add the state and what was recalled to a copy of the user's message, for the model."""
        prompt = self.state_prompt or self.agents[name].state_prompt or _STATE_PROMPT
        if prompt != "{msg}" and (state := peek(ctx.store, "state", None)):
            question = question.model_copy()
            question.content = prompt.format(state=state, msg=question.content)
        return with_recalled(question, own_store(ctx).peek("recalled", ""))

    async def _call(
        self, ctx: Context[Any], name: str, call: ToolSelection, withheld: Collection[str]
    ) -> ToolCallDone:
        tracing.note(call_id=call.tool_id)
        tools = {key: tool for key, tool in self._tools(name).items() if key not in withheld}
        self._report(name, "calls", call.tool_name, call.malformed or call.tool_kwargs)
        done = await make_call(ctx, name, tools, call)
        self._report(name, "is told", done.result.content)
        return done

    def _charge(self, ctx: Context[Any], name: str) -> Meter:
        """Count the rest of this step's model calls, and its trace, as the agent `name`'s."""
        tracing.note(agent=name)
        return Meter(ctx, name, self.limits)

    def _report(self, name: str, verb: str, *what: object) -> None:
        if self.verbose or self.agents[name].verbose:
            print(name, verb, *(f"{each!r:.500}" for each in what))

    def _with_memory(
        self, memory: Memory | None, handler: WorkflowHandler[R]
    ) -> WorkflowHandler[R]:
        """Have the run's conversation added to `memory` when the run completes."""
        if memory is not None:
            self._memories[handler.run_id] = memory
            lend_to_run(memory, handler)
            held = len(memory.messages)
            run_of(handler).when_done(partial(self._remember, memory, held, handler))
        return handler

    def _remember(self, memory: Memory, held: int, handler: WorkflowHandler[R]) -> None:
        """Update the memory. It can't be a step, since resuming a finished run runs no steps."""
        if handler.exception() is None or not run_of(handler).ledger.can_resume():
            self._memories.pop(handler.run_id, None)
        if handler.exception() is None:
            remember(memory, held, handler.ctx)


def _name_calls(reply: ChatMessage, place: int) -> None:
    """Give each unnamed call an id from its `place` in the conversation, as a replay will too."""
    calls: dict[str, ToolSelection] = {}
    for call in reply.tool_calls:
        if call.tool_id and call.tool_id not in calls:
            calls[call.tool_id] = call
        else:
            tool_id = f"call_{place}_{len(calls)}"
            calls[tool_id] = call.model_copy(update={"tool_id": tool_id})
    reply.tool_calls = list(calls.values())


def _check_memory(memory: object) -> None:
    if not isinstance(memory, Memory | None):
        refuse_unwrapped(memory)
        raise InputError(f"memory is a Memory, not a {type(memory).__name__}.")


def _check_keywords(cls: type, options: Mapping[str, Any]) -> None:
    """Refuse a keyword that `Workflow` doesn't take, naming the nearest that `cls` does."""
    inherited = signature(Workflow).parameters
    for name in options:
        if name not in inherited:
            hint = did_you_mean(name, [*signature(cls).parameters, *inherited])
            raise InputError(f"{cls.__name__} takes no argument {name!r}.{hint}")


def _check_schema(schema: type[BaseModel], initial_state: Any) -> None:
    """Check `initial_state` only if there is one, since a context may bring the state instead."""
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise InputError(f"state_schema is a subclass of pydantic.BaseModel, not {schema!r}.")
    try:
        if initial_state is not None:
            conformed(schema, initial_state)
    except ValidationError as error:
        raise InputError(f"initial_state does not fit state_schema: {error}") from None
