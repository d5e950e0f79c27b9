"""What an agent's run writes to its stream, and the results of a tool and of a run."""

from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from treadle.models.messages import ChatMessage, ImageBlock, ToolSelection, Usage
from treadle.workflow.definition.events import Event

M = TypeVar("M", bound=BaseModel)


class AgentInput(Event):
    """The messages about to be sent to the model. Streamed live, and never journalled."""

    __live_only__ = True

    input: list[ChatMessage]
    current_agent_name: str


class AgentStream(Event):
    """The model's newest text, and its `response` so far. Streamed live, and never journalled.

    `thinking_delta` is its newest reasoning, and `tool_calls` are its calls as far as they are
    written. An event that brings only those has an empty `delta`.
    """

    __live_only__ = True

    delta: str
    response: str
    current_agent_name: str
    thinking_delta: str | None = None
    tool_calls: list[ToolSelection] = Field(default_factory=list)


class ToolOutput(BaseModel):
    """A tool's result: `content` is what the model reads, `raw_output` what the tool returned.

    A model that sees is also shown the `images`.
    """

    model_config = ConfigDict(extra="forbid")

    __incidental__ = ("images",)

    content: str
    tool_name: str
    raw_input: dict[str, Any] = Field(default_factory=dict)
    raw_output: Any = None
    is_error: bool = False
    images: list[ImageBlock] = Field(default_factory=list)

    def __str__(self) -> str:
        return self.content


class ToolCall(Event):
    """A tool is about to be called."""

    tool_name: str
    tool_kwargs: dict[str, Any]
    tool_id: str
    current_agent_name: str = ""


class ToolCallResult(Event):
    """A tool call has ended. If it failed, `tool_output.is_error` is true."""

    tool_name: str
    tool_kwargs: dict[str, Any]
    tool_id: str
    tool_output: ToolOutput
    return_direct: bool = False
    current_agent_name: str = ""


class AgentOutput(Event):
    """One turn's reply on the stream, and a run's result; `str()` is its text.

    `usage` and `usage_by_agent` are the run's so far. `truncated` says that the reply stopped at
    the token limit. On the result, `tool_calls` has every call of the run with its `tool_output`,
    and `tool_errors` what the model was told about each one that failed, a sub-agent's too. With an
    `output_cls`, the result's `structured_response` holds the fields of one.
    """

    response: ChatMessage
    current_agent_name: str
    structured_response: Any = None
    tool_calls: list[ToolSelection | ToolCallResult] = Field(default_factory=list)
    tool_errors: list[str] = Field(default_factory=list)
    usage_by_agent: dict[str, Usage] = Field(default_factory=dict)
    truncated: bool = False

    @property
    def usage(self) -> Usage:
        """The tokens that all the agents have spent, in their tools and hooks too."""
        return sum(self.usage_by_agent.values(), Usage())

    def get_pydantic_model(self, model: type[M]) -> M | None:
        """`structured_response` as an instance of `model`; None if there is no such response."""
        data = self.structured_response
        return None if data is None else model.model_validate(data)

    def __str__(self) -> str:
        return self.response.content
