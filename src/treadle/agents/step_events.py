"""The events that pass between the steps of an agent's run."""

from dataclasses import dataclass, replace
from typing import Any

from pydantic import ConfigDict, Field

from treadle.models.messages import ChatMessage, ToolSelection
from treadle.workflow.definition.events import Event, StartEvent

MAX_ITERATIONS = 20


class AgentStart(StartEvent):
    """The input of an agent's run."""

    model_config = ConfigDict(extra="forbid")

    user_msg: str | ChatMessage | None = None
    chat_history: list[ChatMessage] | None = None
    max_iterations: int = Field(default=MAX_ITERATIONS, ge=1)
    token_limit: int | None = None
    recall: int = 0
    blocks_go_to: str | None = None


@dataclass(frozen=True)
class AgentProgress:
    """Where a run stands. `first` and `question_at` are positions in the conversation."""

    agent: str
    first: int
    question_at: int
    max_iterations: int
    token_limit: int | None
    turns: int = 0
    tool_calls: int = 0

    def after_turn(self, calls: int) -> "AgentProgress":
        return replace(self, turns=self.turns + 1, tool_calls=self.tool_calls + calls)


@dataclass(frozen=True)
class UnreadableReply:
    """A reply that is neither an answer nor a call, and what its model is told of that."""

    reply: ChatMessage
    reason: str


class AgentTurnDue(Event):
    """The current agent's model is to be asked.

    `correction` is its last reply, which could not be read, and why. It joins no conversation.
    """

    progress: AgentProgress
    correction: list[ChatMessage] | None = None


class AgentCalled(Event):
    """A reply that asks for calls, on its way to meet their results."""

    progress: AgentProgress
    reply: ChatMessage
    withheld: list[str]


class ToolCallDue(Event):
    """A call is to be made, or refused if its tool was `withheld` from the turn."""

    agent: str
    call: ToolSelection
    withheld: list[str]


class ToolCallDone(Event):
    """A call's result, as the model will read it."""

    result: ChatMessage
    return_direct: bool


@dataclass(frozen=True)
class Returned:
    """What a tool returned, where that is more than its text. `at` is its exchange's position."""

    at: int
    tool_id: str
    raw_output: Any  # a journal omits a field of this name that it can't store


class AgentAnswered(Event):
    """The conversation's newest message is the answer."""

    progress: AgentProgress
    truncated: bool = False
