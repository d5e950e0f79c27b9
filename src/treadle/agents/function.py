"""An agent whose model calls tools natively."""

from typing import Any

from treadle.agents.agent import Agent
from treadle.agents.step_events import UnreadableReply
from treadle.models.messages import ChatRequest, ChatResponse
from treadle.support.errors import InputError
from treadle.workflow.context import Context


class FunctionAgent(Agent):
    """A model that calls tools until it can answer. Run it alone, or in an `AgentWorkflow`.

    `llm` is a model or its name, by default `Settings.llm`. `initial_state` is copied to the
    store's key `"state"`, which `state_prompt` shows to the model on every turn, and whose every
    write `state_schema` validates. With `output_cls`, or `structured_output_fn(messages)` to make
    it in code, the result has a `structured_response`. `initial_tool_choice` names the tool that a
    run's first turn must call, and `allow_parallel_tool_calls=False` keeps only each reply's first
    call. `limits` bound a run's tokens and calls. `streaming=False` leaves `AgentStream` events
    out, and `verbose` prints each turn and result. Other keywords, such as `journal` and `timeout`
    (none by default), are `Workflow`'s.

    In a team, `can_handoff_to` names the agents that this one may pass the request to (None allows
    all). Others see its `description`, and can hand off to it only once each function of the
    context in `requires` is true; the key of one that isn't tells the model what is missing.

    `before_turn(ctx, request)`, sync or async, sees each `ChatRequest` about to be sent. It returns
    None to send it, another request to send instead, or the reply itself, with no model call: text,
    a `ToolSelection`, a list of them, or a `ChatMessage`. Only the reply joins the conversation.
    `after_turn(ctx, message)` sees each reply of the model's, and may return another.
    """

    async def _ask(self, ctx: Context[Any], request: ChatRequest) -> ChatResponse | UnreadableReply:
        if request.callable_tools and not (model := self.llm.metadata).is_function_calling_model:
            raise InputError(
                f"{self.name} has tools, but its model {model.model_name!r} can't call any. "
                "Use a ReActAgent, or a function-calling model."
            )
        return await super()._ask(ctx, request)
