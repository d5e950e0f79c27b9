"""An agent that asks for tools in plain text, so that any text model can use them.

    python examples/react_agent.py [MODEL]

With no MODEL, such as local:HuggingFaceTB/SmolLM3-3B, a script plays the model.
"""

import asyncio
import sys

from treadle import ReActAgent
from treadle.testing import ScriptedLLM

SCRIPT = [
    'Thought: I need the product.\nAction: multiply\nAction Input: {"a": 1234, "b": 5678}',
    lambda messages: f"Thought: I have it.\nAnswer: It is {messages[-1].content.split()[-1]}.",
]


def multiply(a: int, b: int) -> int:
    """Multiply two whole numbers."""
    return a * b


async def main(model=None):
    agent = ReActAgent(tools=[multiply], llm=model or ScriptedLLM(SCRIPT), verbose=True)
    print(await agent.run("What is 1234 times 5678?"))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:2]))
