"""Who takes part in a run of an agent or a team, what they share, and how a run is started."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from functools import partial
from inspect import signature
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar
from weakref import WeakValueDictionary

from pydantic import BaseModel, ValidationError

from treadle.agents.conversation import next_in_session, remember
from treadle.agents.events import AgentOutput
from treadle.agents.handoff import HANDOFF, handoff_tool
from treadle.agents.hooks import StructuredOutputFn
from treadle.agents.limits import Limits
from treadle.agents.memory.memory import Memory, checked_messages, lend
from treadle.agents.step_events import MAX_ITERATIONS
from treadle.agents.tools.base import BaseTool
from treadle.journal import JournalSpec
from treadle.models.messages import ChatMessage
from treadle.models.prompts.parsers import model_class
from treadle.models.prompts.templates import check_format
from treadle.support.errors import InputError, did_you_mean
from treadle.workflow.context import Context
from treadle.workflow.definition.events import StartEvent
from treadle.workflow.handler import WorkflowHandler
from treadle.workflow.store.validation import conformed
from treadle.workflow.workflow import Workflow

if TYPE_CHECKING:
    from typing_extensions import TypeVar as TypeVarWithDefault

    from treadle.agents.agent import Agent

    R = TypeVarWithDefault("R", default=AgentOutput, covariant=True)
else:
    R = TypeVar("R", covariant=True)

_STATE_PROMPT = "Current state:\n{state}\n\nCurrent message:\n{msg}"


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


class Roster(Workflow[R]):
    """An agent or a team, apart from its steps."""

    def __init__(
        self,
        agents: "Sequence[Agent]",
        root_agent: str,
        options: WorkflowOptions,
        *,
        initial_state: Any,
        state_schema: type[BaseModel] | None,
        state_prompt: str | None,
        output_cls: type[BaseModel] | None,
        structured_output_fn: StructuredOutputFn | None,
        limits: Limits | None,
        verbose: bool,
        finish: Callable[[Context[Any], AgentOutput], object] | None = None,
    ) -> None:
        _check_keywords(type(self), options)
        if not isinstance(limits, Limits | None):
            raise InputError(f"limits is a Limits, such as Limits(tokens=50_000), not {limits!r}.")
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
            self._schemas = {"state": state_schema}
        self._agent_name = root_agent if len(agents) == 1 else None
        self._handoffs = {agent.name: handoff_tool(agent, self.agents) for agent in agents}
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
        `chat_history` replaces it. A run that needs more than `max_iterations` turns fails. With a
        journal, the same `run_id` and input continue an interrupted run.
        """
        _check_memory(memory)
        if memory is not None and chat_history is not None:
            chat_history = checked_messages(chat_history)
        given: dict[str, Any] = {
            "user_msg": user_msg,
            "chat_history": memory.messages if memory and chat_history is None else chat_history,
            "max_iterations": None if max_iterations == MAX_ITERATIONS else max_iterations,
            "token_limit": memory and memory.token_limit,
            "recall": (memory and memory.recall) or None,
        }
        fields = {name: value for name, value in given.items() if value is not None}
        if session_id is not None:
            if any(other is not None for other in (memory, ctx, run_id)):
                raise InputError(
                    "A session keeps the conversation and the store, and names its runs. "
                    "Pass session_id without memory, ctx and run_id."
                )
            run_id, ctx = next_in_session(self, session_id, start_event, fields)
        handler = super().run(ctx, start_event, run_id=run_id, **fields)
        if memory is not None and chat_history is not None:
            memory.set(chat_history)  # only now, so that a refused run costs the memory nothing
        return self._keeping(memory, handler)

    def resume(self, run_id: str, memory: Memory | None = None) -> WorkflowHandler[R]:
        """Go on with a journalled run. Once it completes, `memory` holds its conversation.

        A memory that this object's `run` was given for that run need not be passed again.
        """
        _check_memory(memory)
        return self._keeping(memory or self._memories.get(run_id), super().resume(run_id))

    def _keeping(self, memory: Memory | None, handler: WorkflowHandler[R]) -> WorkflowHandler[R]:
        if memory is not None:
            self._memories[handler.run_id] = memory
            lend(memory, handler)
            handler._when_done(partial(self._remember, memory, len(memory.messages)))
        return handler

    def _remember(self, memory: Memory, held: int, handler: WorkflowHandler[R]) -> None:
        """Not done in a step, which a run that has already finished would not run again."""
        if handler.exception() is None or not handler._run.can_resume():
            self._memories.pop(handler.run_id, None)
        if handler.exception() is None:
            remember(memory, held, handler.ctx)

    def _tools(self, name: str) -> dict[str, BaseTool]:
        tools = {tool.metadata.name: tool for tool in self.agents[name].tools}
        if handoff := self._handoffs[name]:
            tools[HANDOFF] = handoff
        return tools

    async def _seed_state(self, ctx: Context[Any]) -> None:
        if "state" not in ctx.store:
            initial = {} if self.initial_state is None else deepcopy(self.initial_state)
            await ctx.store.set("state", initial)
        elif schema := self.state_schema:  # it may come from before the schema, or from elsewhere
            await ctx.store.update("state", partial(conformed, schema))

    def _with_state(self, ctx: Context[Any], name: str, question: ChatMessage) -> ChatMessage:
        """The question as it is sent now; the conversation keeps it as it was asked."""
        prompt = self.state_prompt or self.agents[name].state_prompt or _STATE_PROMPT
        if prompt == "{msg}" or not (state := ctx.store._peek("state", None)):
            return question
        shown = question.model_copy()
        shown.content = prompt.format(state=state, msg=question.content)
        return shown


def _check_memory(memory: object) -> None:
    if not isinstance(memory, Memory | None):
        raise InputError(f"memory is a Memory, not a {type(memory).__name__}.")


def _check_keywords(cls: type, options: Mapping[str, Any]) -> None:
    """Refuse a keyword that `Workflow` doesn't take, naming the nearest that `cls` does."""
    inherited = signature(Workflow).parameters
    for name in options:
        if name not in inherited:
            hint = did_you_mean(name, [*signature(cls).parameters, *inherited])
            raise InputError(f"{cls.__name__} takes no argument {name!r}.{hint}")


def _check_schema(schema: type[BaseModel], initial_state: Any) -> None:
    """With no `initial_state`, a field that has no default may still come with a context."""
    if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
        raise InputError(f"state_schema is a subclass of pydantic.BaseModel, not {schema!r}.")
    try:
        if initial_state is not None:
            conformed(schema, initial_state)
    except ValidationError as error:
        raise InputError(f"initial_state does not fit state_schema: {error}") from None
