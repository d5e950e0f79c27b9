"""These helpers offer tools to a model for one reply, with no agent."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from treadle.models.messages import ChatMessage, ChatResponse, ToolSelection, ToolSpec
from treadle.support.errors import InputError, ModelError
from treadle.support.unwrapped import refuse_unwrapped


class Tool(Protocol):
    """A `BaseTool`, which belongs to the layer above."""

    @property
    def spec(self) -> ToolSpec: ...

    async def acall(self, /, *args: Any, **kwargs: Any) -> Any: ...


@dataclass(frozen=True)
class ToolsResponse:
    """What `predict_and_call` gives. `sources` has the `ToolOutput` of each call."""

    response: str
    sources: list[Any]

    @property
    def source_nodes(self) -> list[Any]:
        """The passages behind the answers of those tools that are query engines."""
        return [hit for out in self.sources for hit in getattr(out.raw_output, "source_nodes", ())]

    def __str__(self) -> str:
        return self.response


def specs(tools: Sequence[Tool]) -> list[ToolSpec]:
    for tool in tools:
        if not hasattr(tool, "spec"):
            refuse_unwrapped(tool)
            raise InputError(
                f"A {type(tool).__name__} is not a tool. Make one with FunctionTool.from_defaults."
            )
    return [tool.spec for tool in tools]


def conversation(
    history: Sequence[ChatMessage] | None, latest: str | ChatMessage | None
) -> list[ChatMessage]:
    if latest is None:
        return list(history or ())
    return [*(history or ()), ChatMessage(latest) if isinstance(latest, str) else latest]


def first_call_only(response: ChatResponse) -> ChatResponse:
    message = response.message.model_copy(update={"tool_calls": response.message.tool_calls[:1]})
    return response.model_copy(update={"message": message})


async def make_calls(
    tools: Sequence[Tool], calls: Sequence[ToolSelection], verbose: bool
) -> ToolsResponse:
    """Make the calls in order, once all of them are known to name a tool and its arguments."""
    named, outputs = {tool.spec.name: tool for tool in tools}, []
    for call in calls:
        if call.tool_name not in named or call.malformed is not None:
            raise ModelError(
                f"The model's call of {call.tool_name!r} names no tool on offer, or its arguments "
                "can't be read. Try again, or use an agent, which tells the model of its mistakes."
            )
    for call in calls:
        outputs.append(await named[call.tool_name].acall(**call.tool_kwargs))
        if verbose:
            print(f"{call.tool_name} {call.tool_kwargs!r:.500} gives {outputs[-1].content!r:.500}")
    return ToolsResponse("\n\n".join(map(str, outputs)), outputs)
