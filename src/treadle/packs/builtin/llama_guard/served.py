"""A guarded agent as a workflow, which a server can run. The agent is a child that no caller
sees."""

from typing import Any

from pydantic import ConfigDict

from treadle import (
    AgentStream,
    ChatMessage,
    Context,
    HumanResponseEvent,
    InputRequiredEvent,
    StartEvent,
    StopEvent,
    Workflow,
    WorkflowHandler,
    step,
)

from .judge import Judge
from .verdict import written_out

_REMEMBERED = 40  # messages


class GuardedMessage(StartEvent):
    """A message, and the conversation before it unless a session has that."""

    model_config = ConfigDict(extra="forbid")

    user_msg: str | ChatMessage
    chat_history: list[ChatMessage] | None = None


class GuardedWorkflow(Workflow):
    """Answers a message. Nothing is shown before the guard has passed it."""

    is_discreet = True

    def __init__(self, agent: Workflow, judge: Judge, refusal: str) -> None:
        super().__init__(timeout=None, workflow_name="GuardedAgent")
        self._agent, self._judge, self._refusal = agent, judge, refusal

    @step
    async def guard(self, ctx: Context[Any], ev: GuardedMessage) -> StopEvent:
        asked = ChatMessage(ev.user_msg) if isinstance(ev.user_msg, str) else ev.user_msg
        given = [*(ev.chat_history or ()), asked]
        earlier = ev.chat_history or (await ctx.store.get("messages", []))[-_REMEMBERED:]
        answer = None
        if all([(await self._judge.check(message)).safe for message in given]):
            handler = self._agent.run(user_msg=asked, chat_history=list(earlier) or None)
            if (answer := await self._checked(ctx, handler, asked.content)) is None:
                await handler.cancel_run()
        if answer is not None:  # what was blocked joins no conversation
            said = [asked, ChatMessage(answer, "assistant")]
            await ctx.store.update("messages", lambda old: old + said, default=[])
        text = self._refusal if answer is None else answer
        ctx.write_event_to_stream(AgentStream(delta=text, response=text, current_agent_name=""))
        return StopEvent({"text": text, "blocked": answer is None})

    async def _checked(self, ctx: Context[Any], handler: WorkflowHandler, asked: str) -> str | None:
        """The agent's answer, after its questions were put as this run's own. None if blocked."""
        try:
            async for event in handler.stream_events():
                if isinstance(event, InputRequiredEvent):
                    if not (await self._judge.check(written_out(event), asked)).safe:
                        return None
                    own = type(event)(**event.model_dump(exclude={"question_id"}))
                    reply = await ctx.wait_for_event(HumanResponseEvent, own, timeout=None)
                    fields = reply.model_dump(exclude={"question_id"})
                    if not (await self._judge.check(written_out(fields))).safe:
                        return None
                    await handler.send_event(
                        HumanResponseEvent(**fields, question_id=event.question_id)
                    )
            answer = str(await handler)
        except Exception as error:
            if (await self._judge.check(str(error), asked)).safe:  # it may quote the model
                raise
            return None
        return answer if (await self._judge.check(answer, asked)).safe else None
