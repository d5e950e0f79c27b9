"""An agent that waits in a hook, after a request whose tool result was cut to fit the window.

`long-result.sqlite` was written by running this file when agents took three bytes for a token.
"""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

from treadle import FunctionAgent, HumanResponseEvent, InputRequiredEvent
from treadle.testing import ScriptedLLM, call

FILE = Path(__file__).with_name("long-result.sqlite")


def figures(page: int) -> str:
    return "1,2 " * 800


async def review(ctx, message):
    if [each.tool_kwargs for each in message.tool_calls] == [{"page": 2}]:
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(), timeout=None)


def agent(replies, journal):
    llm = ScriptedLLM(replies, context_window=1000)
    return FunctionAgent(llm=llm, tools=[figures], after_turn=review, journal=journal)


async def run_until_asked():
    reader = agent([call("figures", page=1), call("figures", page=2)], FILE)
    async for event in reader.run("Add them up.", run_id="sum").stream_events():
        if isinstance(event, InputRequiredEvent):
            return


if __name__ == "__main__":
    if FILE.exists():
        raise SystemExit(f"{FILE.name} exists, and today's treadle can't write its like.")
    asyncio.run(run_until_asked())
    with closing(sqlite3.connect(FILE, isolation_level=None)) as db:
        db.execute("DELETE FROM leases")  # it names this machine
        db.execute("VACUUM")
