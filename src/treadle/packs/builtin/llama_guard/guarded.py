"""A query engine and an agent behind the guard. An answer is held until all of it is checked."""

import asyncio
from collections.abc import AsyncIterator, Generator
from typing import Any

from treadle import (
    AgentOutput,
    AgentStream,
    BaseQueryEngine,
    ChatMessage,
    Event,
    InputError,
    InputRequiredEvent,
    QueryBundle,
    Response,
    StopEvent,
    StreamingResponse,
    WorkflowCancelledByUser,
    WorkflowHandler,
    asyncio_run,
)

from .judge import Judge
from .served import GuardedWorkflow
from .verdict import Moderation, Verdict, written_out


class GuardedQueryEngine(BaseQueryEngine):
    """Its responses have a `Moderation` as `metadata["moderation"]`, and no sources if blocked."""

    def __init__(self, engine: Any, judge: Judge, refusal: str) -> None:
        self._engine, self._judge, self._refusal = engine, judge, refusal

    async def _aquery(self, query_bundle: QueryBundle) -> Response:
        question, answer = query_bundle.query_str, Response(self._refusal)
        moderation = Moderation(input=await self._judge.check(question))
        if not moderation.blocked:
            given = await self._answer(query_bundle)
            verdict = await self._judge.check(str(given), question)
            moderation = Moderation(input=moderation.input, output=verdict)
            answer = given if verdict.safe else answer
        return answer.model_copy(update={"metadata": answer.metadata | {"moderation": moderation}})

    async def _answer(self, bundle: QueryBundle) -> Response:
        engine = self._engine
        query = bundle if isinstance(engine, BaseQueryEngine) else bundle.query_str
        if hasattr(engine, "aquery"):
            given = await engine.aquery(query)
        else:
            given = await asyncio.to_thread(engine.query, query)
        if isinstance(given, Response | StreamingResponse):
            return await given.aget_response()
        return Response(str(given))


class GuardedOutput(AgentOutput):
    """A guarded run's result. It has no tool calls, since they are not checked."""

    moderation: Moderation


class GuardedAgent:
    """An agent or a team that is given only safe messages, and shows only safe answers."""

    def __init__(self, agent: Any, judge: Judge, refusal: str) -> None:
        self._parts = agent, judge, refusal
        self.workflow = GuardedWorkflow(agent, judge, refusal)
        """What a server runs when it is given this."""

    def run(self, user_msg: str | ChatMessage, **options: Any) -> "GuardedRun":
        """Start a run, to await or stream. The options are those of the agent's own `run`."""
        return GuardedRun(*self._parts, user_msg, options)

    def chat(self, user_msg: str | ChatMessage, **options: Any) -> GuardedOutput:
        """`run`, blocking."""

        async def result() -> GuardedOutput:
            return await self.run(user_msg, **options)

        return asyncio_run(result())


class _Blocked(Exception):
    """Ends a run, with the `Moderation` that says why."""


class GuardedRun:
    """Await it for its `GuardedOutput`. The agent's own stream and context stay out of reach."""

    def __init__(
        self,
        agent: Any,
        judge: Judge,
        refusal: str,
        message: str | ChatMessage,
        options: dict[str, Any],
    ) -> None:
        self._agent, self._judge, self._refusal = agent, judge, refusal
        self._question = message.content if isinstance(message, ChatMessage) else message
        self._handler: WorkflowHandler | None = None
        self._unsafe_reply: Verdict | None = None
        self._events: list[Event] = []
        self._changed = asyncio.Event()
        self._task = asyncio.get_running_loop().create_task(self._run(message, options))
        self._task.add_done_callback(lambda _: self._changed.set())

    def __await__(self) -> Generator[Any, None, GuardedOutput]:
        return self._task.__await__()

    async def stream_events(self) -> AsyncIterator[Event]:
        """Each safe question, the answer or refusal as one `AgentStream`, and a `StopEvent`."""
        sent = 0
        while sent < len(self._events) or not self._task.done():
            if sent < len(self._events):
                yield self._events[sent]
                sent += 1
            else:
                self._changed.clear()
                await self._changed.wait()
        output = await self._task
        text, name = str(output), output.current_agent_name
        yield AgentStream(delta=text, response=text, current_agent_name=name)
        yield StopEvent(result=output)

    async def send_event(self, event: Event) -> None:
        """Answer a question. An unsafe answer ends the run as blocked."""
        if self._handler is None:
            raise InputError("The agent has asked nothing yet. Wait for its InputRequiredEvent.")
        verdict = await self._judge.check(written_out(event))
        if verdict.safe:
            await self._handler.send_event(event)
        else:
            self._unsafe_reply = verdict
            await self._handler.cancel_run()

    async def cancel_run(self) -> None:
        """End the run for good."""
        if self._handler:
            await self._handler.cancel_run()
        else:
            self._task.cancel()

    async def _run(self, message: str | ChatMessage, options: dict[str, Any]) -> GuardedOutput:
        memory = options.get("memory")
        before = None if memory is None else list(memory.get_all())
        self._input = await self._judge.check(message)
        if not self._input.safe:
            return self._refused(Moderation(input=self._input))
        self._handler = handler = self._agent.run(message, **options)
        try:
            return await self._checked(await self._result(handler))
        except _Blocked as blocked:
            if not handler.is_done():
                await handler.cancel_run()
            if memory is not None:
                memory.set(before)
            return self._refused(blocked.args[0])

    async def _result(self, handler: WorkflowHandler) -> Any:
        asking = asyncio.ensure_future(self._pass_on_questions(handler))
        ending = asyncio.ensure_future(handler)  # cancelling this is what stops the agent
        try:
            return (await asyncio.gather(asking, ending))[1]
        except _Blocked:
            await handler.cancel_run()
            raise
        except WorkflowCancelledByUser:
            if self._unsafe_reply:
                raise _Blocked(Moderation(input=self._unsafe_reply)) from None
            raise
        except Exception as error:
            await self._require_safe(str(error))  # which may quote the model
            raise
        finally:
            asking.cancel()

    async def _pass_on_questions(self, handler: WorkflowHandler) -> None:
        async for event in handler.stream_events():
            if isinstance(event, InputRequiredEvent):
                await self._require_safe(written_out(event))
                self._events.append(event)
                self._changed.set()

    async def _checked(self, result: Any) -> GuardedOutput:
        """A result that is not an `AgentOutput` becomes the `structured_response`."""
        fields: dict[str, Any] = {"current_agent_name": "", "structured_response": result}
        if isinstance(result, AgentOutput):
            kept = (*fields, "usage_by_agent", "truncated")
            fields = {name: getattr(result, name) for name in kept}
        text, data = str(result), fields["structured_response"]
        whole = text if data is None or data is text else f"{text}\n{written_out(data)}"
        moderation = await self._require_safe(whole)
        answer = ChatMessage(text, "assistant")
        return GuardedOutput(response=answer, moderation=moderation, **fields)

    async def _require_safe(self, output: str) -> Moderation:
        verdict = await self._judge.check(output, self._question)
        moderation = Moderation(input=self._input, output=verdict)
        if moderation.blocked:
            raise _Blocked(moderation)
        return moderation

    def _refused(self, moderation: Moderation) -> GuardedOutput:
        answer = ChatMessage(self._refusal, "assistant")
        return GuardedOutput(response=answer, current_agent_name="", moderation=moderation)
