"""An agent's answer as an instance of its `output_cls`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from treadle.agents.memory.history import Exchange, fit, tokens
from treadle.agents.react_text import as_text
from treadle.agents.step_events import AgentProgress
from treadle.models.messages import ChatMessage, ChatRequest
from treadle.models.structured.output import structured

if TYPE_CHECKING:
    from treadle.agents.agent import Agent


async def structured_response(
    agent: "Agent",
    output_cls: type[BaseModel],
    history: Sequence[Exchange],
    progress: AgentProgress,
) -> Any:
    """The object's fields. Unless the answer is the object already, the model is asked for it."""
    try:
        output = output_cls.model_validate_json(history[-1].messages[-1].content)
    except ValueError:
        schema = json.dumps(output_cls.model_json_schema())
        room = agent._room((), progress.token_limit) - tokens(schema)
        at = progress.question_at
        system = [ChatMessage(agent.system_prompt, "system")] if agent.system_prompt else []
        # As text, since some providers refuse earlier calls in a request that offers no tools.
        request = as_text(ChatRequest([*system, *fit(history, at, history[at].messages[0], room)]))
        output = (await structured(agent.llm, output_cls, request.messages)).output
    return output.model_dump(by_alias=True, round_trip=True)
