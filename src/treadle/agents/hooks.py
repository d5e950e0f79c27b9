"""The functions with which a program steers an agent, and what they may return."""

from collections.abc import Awaitable, Callable, Sequence
from inspect import isawaitable
from typing import Any, TypeAlias

from treadle.models.messages import ChatMessage, ChatRequest, MessageRole, ToolSelection
from treadle.support.errors import InputError
from treadle.workflow.context import Context

Reply: TypeAlias = ChatMessage | ToolSelection | list[ToolSelection] | str
Turn: TypeAlias = ChatRequest | Reply | None
BeforeTurn: TypeAlias = Callable[[Context[Any], ChatRequest], Turn | Awaitable[Turn]]
AfterTurn: TypeAlias = Callable[[Context[Any], ChatMessage], Reply | Awaitable[Reply | None] | None]
Condition: TypeAlias = Callable[[Context[Any]], Any]
StructuredOutputFn: TypeAlias = Callable[[list[ChatMessage]], Any]


async def called(hook: Callable[..., Any], *arguments: object) -> Any:
    """Call a sync or async hook, and return its result."""
    result = hook(*arguments)
    return await result if isawaitable(result) else result


def as_message(reply: object, hook: str) -> ChatMessage:
    """The reply that `hook` returned, as an assistant's message."""
    if isinstance(reply, str):
        return ChatMessage(reply, "assistant")
    calls: Sequence[object]
    if isinstance(reply, ChatMessage):
        message, calls = reply, reply.tool_calls
    else:
        message, calls = ChatMessage(), reply if isinstance(reply, list) and reply else [reply]
    for call in calls:
        if not isinstance(call, ToolSelection):
            raise InputError(
                f"{hook} returned {type(reply).__name__}, which is not a reply. "
                "Return text, one or more ToolSelections, a ChatMessage, or None."
            )
    return message.model_copy(update={"role": MessageRole.ASSISTANT, "tool_calls": list(calls)})
