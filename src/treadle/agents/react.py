"""An agent whose model asks for tools in plain text."""

from collections.abc import Mapping
from typing import Any

from treadle.agents import react_text
from treadle.agents.agent import Agent
from treadle.agents.step_events import UnreadableReply
from treadle.models.messages import ChatRequest, ChatResponse
from treadle.models.prompts.templates import (
    BasePromptTemplate,
    PromptTemplate,
    as_template,
    check_format,
)
from treadle.models.tool_use import decoded
from treadle.support.errors import InputError
from treadle.workflow.context import Context

_PROMPT = "react_header"


class ReActAgent(Agent):
    """An agent for any text model. It takes `FunctionAgent`'s arguments.

    The model writes `Thought:`, then `Answer:`, or `Action:` and `Action Input:`, which are met by
    `Observation:`. Hooks, memory and other agents see ordinary tool calls and results.
    """

    _instructions = react_text.HEADER

    def get_prompts(self) -> dict[str, BasePromptTemplate]:
        """Its one prompt, `"react_header"`, which lists the tools and gives the form of a reply."""
        return {_PROMPT: PromptTemplate(self._instructions)}

    def update_prompts(self, prompts_dict: Mapping[str, BasePromptTemplate]) -> None:
        """Replace `"react_header"`, with a text that holds `{tool_desc}` and maybe `{tool_names}`.

        Write a literal brace twice. The system prompt goes ahead of it.
        """
        for name, prompt in prompts_dict.items():
            if name != _PROMPT:
                raise InputError(f"A ReActAgent's one prompt is {_PROMPT!r}, not {name!r}.")
            header = as_template(prompt).format()
            check_format(_PROMPT, header, "tool_desc", "tool_names")
            self._instructions = header

    async def _ask(self, ctx: Context[Any], request: ChatRequest) -> ChatResponse | UnreadableReply:
        response = await super()._ask(ctx, react_text.as_text(request, self._instructions))
        assert isinstance(response, ChatResponse)
        if request.schema is not None or response.message.tool_calls:
            return response
        message = react_text.read(response.message.content)
        if isinstance(message, str):
            return UnreadableReply(response.message, message)
        message.tool_calls = [decoded(call, request.tools) for call in message.tool_calls]
        message.additional_kwargs = response.message.additional_kwargs
        return response.model_copy(update={"message": message})
