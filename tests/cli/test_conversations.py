"""Sessions from the command line, and a folder served to a desktop assistant."""

import json

from mcp import Client, StdioServerParameters

SMALL = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
COUNTER = """
from treadle import FunctionAgent
from treadle.testing import ScriptedLLM

agent = FunctionAgent(llm=ScriptedLLM(lambda messages: f"That makes {len(messages)}."))
"""


def test_a_session_goes_on_from_one_command_to_the_next_until_it_is_erased(treadle):
    (treadle.cwd / "counter.py").write_text(COUNTER)

    def say(text):
        given = json.dumps({"user_msg": text})
        return treadle("run", "counter.py:agent", "--session", "ada", "--input", given).stdout

    assert "That makes 1." in say("one") and "That makes 3." in say("two")
    assert treadle("sessions", "list").stdout.startswith("ada ")
    shown = treadle("sessions", "show", "ada").stdout.splitlines()
    assert shown == [
        "user: one",
        "assistant: That makes 1.",
        "user: two",
        "assistant: That makes 3.",
    ]
    assert "its 2 runs" in treadle("sessions", "erase", "ada").stdout
    assert "no session 'ada'" in treadle("sessions", "show", "ada", code=1).stderr
    assert "That makes 1." in say("three")


async def test_a_desktop_assistant_searches_a_folder_that_changes(treadle):
    words = ["mcp", "docs", "--model", SMALL]
    server = StdioServerParameters(
        command=str(treadle.program[0]), args=words, cwd=treadle.cwd, env=treadle.env
    )
    async with Client(server) as client:

        async def ask(tool, **arguments):
            return (await client.call_tool(tool, arguments)).content[0].text

        assert {tool.name for tool in (await client.list_tools()).tools} == {"search", "research"}
        assert "coast.md" in await ask("search", query="lighthouse", k=1)
        (treadle.cwd / "docs/bees.txt").write_text("Bees keep the hive warm.")
        assert "hive warm" in await ask("search", query="bees", k=1)
        assert (await client.call_tool("research", {"question": " "})).is_error
        assert not (await client.call_tool("research", {"question": "When was it built?"})).is_error
