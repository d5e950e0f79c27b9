"""The team of the stored agent samples. Run this file to write those of the present format.

An agent's journal names treadle's own steps, events and classes, so these samples hold them still.
"""

import asyncio
import sqlite3
from contextlib import closing
from datetime import date
from pathlib import Path

from treadle import (
    AgentWorkflow,
    ApprovalRequiredEvent,
    FunctionAgent,
    FunctionTool,
    Limits,
    Memory,
)
from treadle.testing import ScriptedLLM, call
from treadle.workflow.core.snapshot import FORMAT

DAY = date(2026, 3, 1)
called = []


def first_free_day() -> date:
    called.append("first_free_day")
    return DAY


def book(day: date) -> str:
    called.append("book")
    return f"Booked for {day:%A}."


def team(replies, journal):
    llm = ScriptedLLM(replies)
    tools = [first_free_day, FunctionTool.from_defaults(book, requires_approval=True)]
    agents = [FunctionAgent("Desk", llm=llm), FunctionAgent("Clerk", tools=tools, llm=llm)]
    return AgentWorkflow(agents, {"guests": 2}, "Desk", limits=Limits(tokens=999), journal=journal)


async def run_until_asked(journal):
    """A session with one run answered, and the next with one call made and one to approve."""
    calls = [call("first_free_day"), call("book", day=str(DAY))]
    hotel = team(["Hello, Ada.", call("handoff", to_agent="Clerk"), calls], journal)
    await hotel.run("I am Ada.", session_id="ada")
    async for event in hotel.run("A room, please.", session_id="ada").stream_events():
        if isinstance(event, ApprovalRequiredEvent):
            await asyncio.sleep(1)  # for the other call to end
            return Memory(messages=[*hotel.agents["Desk"].llm.requests[-1].messages])


if __name__ == "__main__":
    path = Path(__file__).with_name(f"team-{FORMAT}.sqlite")
    if path.exists():
        raise SystemExit(f"{path.name} exists. Samples of a released format are kept as they are.")
    memory = asyncio.run(run_until_asked(path))
    path.with_name(f"memory-{FORMAT}.json").write_text(memory.model_dump_json(indent=1) + "\n")
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("DELETE FROM leases")  # it names this machine
        db.execute("VACUUM")
