"""The workflow that runs one agent or a team: a step for each model turn and each tool call.

    start -> take_turn -> call_tool (for each call, in parallel) -> gather -> take_turn -> conclude

The conversation is an append-only list in the framework's own store, and events carry only what is
new, so neither a turn's cost nor its share of the journal grows with the conversation. A reply
joins the list together with its tools' results: a run that ends midway leaves no call unanswered.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from treadle.agents.conversation import extend, history_of
from treadle.agents.events import AgentOutput
from treadle.agents.handoff import HANDOFF
from treadle.agents.hooks import called
from treadle.agents.limits import Meter
from treadle.agents.memory.history import exchanges, fit, flatten, latest_question, size
from treadle.agents.memory.memory import recall
from treadle.agents.memory.recall import with_recalled
from treadle.agents.output import structured_response
from treadle.agents.roster import R, Roster
from treadle.agents.step_events import (
    AgentAnswered,
    AgentCalled,
    AgentProgress,
    AgentStart,
    AgentTurnDue,
    ToolCallDone,
    ToolCallDue,
    UnreadableReply,
)
from treadle.agents.tool_calls import calls_since, errors_in, make_call
from treadle.models.messages import ChatMessage, ChatRequest, ToolSelection
from treadle.support import tracing
from treadle.support.errors import InputError, WorkflowRuntimeError
from treadle.workflow.context import Context, own_store
from treadle.workflow.core.values import copy
from treadle.workflow.definition.events import StopEvent
from treadle.workflow.definition.step import step

_PARALLEL_CALLS = 16


class AgentLoop(Roster[R]):
    """The steps that agents and teams share: they differ only in who takes part."""

    @step
    async def start(self, ctx: Context[Any], ev: AgentStart) -> AgentTurnDue:
        """Add the user's message to the conversation."""
        own = own_store(ctx)
        last = own.peek("agent", None)
        name = last if last in self.agents else self.root_agent
        self._charge(ctx, name).reset()
        await self._seed_state(ctx)
        if ev.chat_history is not None:
            own.put("history", exchanges(copy(ev.chat_history)))
        first = len(history_of(ctx))
        if ev.user_msg is not None:
            asked = ChatMessage(ev.user_msg) if isinstance(ev.user_msg, str) else ev.user_msg
            if not (asked.content.strip() or asked.images):
                raise InputError("The message to the agent is empty. Pass some text as user_msg.")
            extend(ctx, [copy(asked)])
        history, recalled = history_of(ctx), ""
        question_at = latest_question(history)
        if question_at is None:
            raise InputError("The agent has nothing to answer. Pass user_msg.")
        if ev.recall:
            room = self.agents[name]._room(self._tools(name).values(), ev.token_limit)
            recalled = await recall(ctx, history, question_at, ev.recall, room)
        own.put("recalled", recalled)
        own.put("returned", [])
        progress = AgentProgress(name, first, question_at, ev.max_iterations, ev.token_limit)
        return AgentTurnDue(progress=progress)

    @step
    async def take_turn(
        self, ctx: Context[Any], ev: AgentTurnDue
    ) -> list[AgentCalled | ToolCallDue] | AgentTurnDue | AgentAnswered:
        """Get the current agent's reply: its answer, or calls to make."""
        name = ev.progress.agent
        meter, request = self._charge(ctx, name), self._request(ctx, ev)
        given = await self.agents[name]._reply(ctx, request)
        if isinstance(given, UnreadableReply):
            self._tell(name, "wrote what can't be read:", given.reply.content)
            correction = [given.reply, ChatMessage(given.reason)]
            return AgentTurnDue(progress=ev.progress.after_turn(0), correction=correction)

        response, allowed = given
        reply = response.message
        _name_calls(ctx, reply)
        kept = copy(reply)  # a tool or a reader of the stream may change what it is given
        calls = reply.tool_calls
        progress = ev.progress.after_turn(len(calls))
        if self.limits:
            self.limits._require("tool_calls", progress.tool_calls, name)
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
            self._tell(name, "answers", reply.content)
            extend(ctx, [kept])
            return AgentAnswered(progress=progress, truncated=response.truncated)
        withheld = sorted(self._tools(name).keys() - {tool.name for tool in allowed})
        due = [
            ToolCallDue(agent=name, call=call, withheld=withheld)
            for call in calls
            if not self._is_handoff(name, call)
        ]
        return [AgentCalled(progress=progress, reply=kept, withheld=withheld), *due]

    @step(num_workers=_PARALLEL_CALLS)
    async def call_tool(self, ctx: Context[Any], ev: ToolCallDue) -> ToolCallDone:
        """Make one call."""
        self._charge(ctx, ev.agent)
        return await self._call(ctx, ev.agent, ev.call, ev.withheld)

    @step
    async def gather(
        self, ctx: Context[Any], evs: list[AgentCalled | ToolCallDone]
    ) -> AgentTurnDue | AgentAnswered:
        """Add a reply and its calls' results to the conversation, and follow a handoff.

        Handoffs are made here, so that their conditions see what the turn's other calls did.
        """
        [turn] = [ev for ev in evs if isinstance(ev, AgentCalled)]
        done = {ev.result.tool_id: ev for ev in evs if isinstance(ev, ToolCallDone)}
        progress, name = turn.progress, turn.progress.agent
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
        """Sum the run up as its result."""
        progress, history, own = ev.progress, history_of(ctx), own_store(ctx)
        agent, meter = self.agents[progress.agent], self._charge(ctx, progress.agent)
        structured = None
        if structure := self.structured_output_fn or agent.structured_output_fn:
            structured = await called(structure, copy(flatten(history)))
        elif output_cls := self.output_cls or agent.output_cls:
            structured = await structured_response(agent, output_cls, history, progress)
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

    def _request(self, ctx: Context[Any], ev: AgentTurnDue) -> ChatRequest:
        """A turn's request, with as much of the conversation as the model's window has room for."""
        progress, history, correction = ev.progress, history_of(ctx), ev.correction or ()
        agent, tools = self.agents[progress.agent], self._tools(progress.agent).values()
        if progress.turns >= progress.max_iterations:
            last = correction[0] if correction else history[-1].messages[-1]
            raise WorkflowRuntimeError(
                f"Max iterations of {progress.max_iterations} reached, and {agent.name} has not "
                f"answered. Its last message was {last.content[:200]!r}. "
                "Pass a larger max_iterations to run(), or make the prompt or tools clearer."
            )
        question = self._with_state(ctx, agent.name, history[progress.question_at].messages[0])
        question = with_recalled(question, own_store(ctx).peek("recalled", ""))
        if limit := progress.token_limit:  # a long question or state must leave room for results
            limit = max(limit, size(question) + limit // 2)
        room = agent._room(tools, limit) - sum(map(size, correction))
        system = [ChatMessage(agent.system_prompt, "system")] if agent.system_prompt else []
        messages = [*system, *fit(history, progress.question_at, question, room), *correction]
        choice = agent.initial_tool_choice if progress.turns == 0 else None
        return ChatRequest(messages, [tool.spec for tool in tools], choice or "auto")

    async def _call(
        self, ctx: Context[Any], name: str, call: ToolSelection, withheld: Collection[str]
    ) -> ToolCallDone:
        tracing.note(call_id=call.tool_id)
        tools = {key: tool for key, tool in self._tools(name).items() if key not in withheld}
        self._tell(name, "calls", call.tool_name, call.malformed or call.tool_kwargs)
        done = await make_call(ctx, name, tools, call)
        self._tell(name, "is told", done.result.content)
        return done

    def _charge(self, ctx: Context[Any], name: str) -> Meter:
        """Put what this step does from now on to the account of the agent `name`."""
        tracing.note(agent=name)
        return Meter(ctx, name, self.limits)

    def _is_handoff(self, name: str, call: ToolSelection) -> bool:
        return call.tool_name == HANDOFF and self._handoffs[name] is not None

    def _tell(self, name: str, verb: str, *what: object) -> None:
        if self.verbose or self.agents[name].verbose:
            print(name, verb, *(f"{each!r:.500}" for each in what))


def _name_calls(ctx: Context[Any], reply: ChatMessage) -> None:
    """Calls that no provider named get ids from their place, which a replay gives them again."""
    calls: dict[str, ToolSelection] = {}
    for call in reply.tool_calls:
        if call.tool_id and call.tool_id not in calls:
            calls[call.tool_id] = call
        else:
            tool_id = f"call_{history_of(ctx)[-1].end}_{len(calls)}"
            calls[tool_id] = call.model_copy(update={"tool_id": tool_id})
    reply.tool_calls = list(calls.values())
