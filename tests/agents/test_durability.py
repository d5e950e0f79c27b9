"""Agents in a journal: killed processes, failed runs and waits."""

import json
import signal
import sqlite3
import subprocess
import sys
from base64 import b64encode
from contextlib import closing

import pytest

from treadle import (
    Context,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputRequiredEvent,
    Memory,
    ModelUnavailableError,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.testing import ScriptedLLM, call, check_recovery

TEAM = """
import asyncio, json, os, signal, sys
from treadle import AgentWorkflow, FunctionAgent, HumanResponseEvent, InputRequiredEvent
from treadle.testing import ScriptedLLM, call

def reach(point):
    if point == sys.argv[1]:
        os.kill(os.getpid(), signal.SIGKILL)
    print(point, file=sys.stderr)

def model(messages):
    turn = sum(message.role == "assistant" for message in messages)
    reach(f"model {turn}")
    moves = [call("note", text="a"), call("note", text="b"), call("handoff", to_agent="Writer")]
    return moves[turn] if turn < len(moves) else messages[0].content

async def note(ctx, text):
    async with ctx.store.edit_state() as store:
        store["state"]["notes"].append(text)
    if text == "b":
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(), timeout=None)
    reach(f"tool {text}")

async def main():
    llm = ScriptedLLM(model)
    team = AgentWorkflow(
        [FunctionAgent("Reader", tools=[note], llm=llm), FunctionAgent("Writer", llm=llm)],
        root_agent="Reader",
        initial_state={"notes": []},
        state_prompt="{msg} {state[notes]}",
        journal="runs.db",
    )
    handler = team.run("Notes:", run_id="r")
    async for ev in handler.stream_events():
        if isinstance(ev, InputRequiredEvent):
            reach("question")
            await handler.send_event(HumanResponseEvent())
    result = await handler
    print(json.dumps([str(result), result.current_agent_name, result.usage.prompt_tokens]))

asyncio.run(main())
"""
CALLS = ["model 0", "tool a", "model 1", "tool b", "model 2", "model 3"]


@pytest.mark.parametrize("point", ["model 0", "model 1", "question", "model 3"])
def test_a_killed_team_ends_the_same_and_repeats_no_finished_call(tmp_path, point):
    def run(kill_at):
        command = [sys.executable, "-c", TEAM, kill_at]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)

    killed, resumed = run(point), run("never")
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert resumed.returncode == 0, resumed.stderr
    assert json.loads(resumed.stdout) == ["Notes: ['a', 'b']", "Writer", 1 + 3 + 5 + 7]
    made = (killed.stderr + resumed.stderr).splitlines()
    assert [line for line in made if line != "question"] == CALLS


async def test_a_run_that_lost_its_model_resumes_where_it_was(tmp_path):
    charges = []

    def charge():
        charges.append(1)
        return object()  # the journal can't store this, and needs only its text

    def down(messages):
        raise ModelUnavailableError("down")

    def agent(script):
        return FunctionAgent(llm=ScriptedLLM(script), tools=[charge], journal=tmp_path / "runs.db")

    with pytest.raises(ModelUnavailableError):
        await agent([call("charge"), down]).run("Pay", run_id="r")
    assert str(await agent(["Paid"]).resume("r")) == "Paid"
    assert str(await agent([]).run("Pay", run_id="r")) == "Paid"
    assert charges == [1]


async def test_a_resumed_run_adds_its_whole_conversation_to_the_memory(tmp_path):
    fixed = False

    def tool():
        return "ok" if fixed else undefined  # noqa: F821

    llm, memory = ScriptedLLM([call("tool"), "Done"]), Memory()
    agent = FunctionAgent(llm=llm, tools=[tool], journal=tmp_path / "runs.db")
    with pytest.raises(NameError):
        await agent.run("Go", memory=memory, run_id="r")
    fixed = True
    await agent.run("Go", memory=memory, run_id="r")
    assert [message.content for message in memory.get_all()] == ["Go", "", "ok", "Done"]


async def test_a_tool_can_ask_a_person():
    async def confirm(ctx: Context):
        answer = await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Sure?"))
        return answer.response

    llm = ScriptedLLM([call("confirm"), lambda messages: messages[-1].content])
    handler = FunctionAgent(llm=llm, tools=[confirm]).run("Go")
    async for ev in handler.stream_events():
        if isinstance(ev, InputRequiredEvent):
            await handler.send_event(HumanResponseEvent(response="yes"))
    assert str(await handler) == "yes"


async def test_the_journal_grows_linearly(tmp_path):
    async def page():
        return "word " * 100

    async def stored_bytes(turns):
        llm, path = ScriptedLLM([*[call("page")] * turns, "Done"]), tmp_path / f"{turns}.db"
        await FunctionAgent(llm=llm, tools=[page], journal=path).run("Go", max_iterations=999)
        with closing(sqlite3.connect(path)) as db:
            return len(db.serialize())

    assert await stored_bytes(120) < 4.5 * await stored_bytes(30)


async def test_a_tools_object_outlives_a_failure_and_passes_through_no_step_event(tmp_path):
    def down(messages):
        raise ModelUnavailableError("down")

    def agent(script):
        tool = FunctionTool.from_defaults(lambda: b"tide", "fetch")
        return FunctionAgent(llm=ScriptedLLM(script), tools=[tool], journal=tmp_path / "runs.db")

    with pytest.raises(ModelUnavailableError):
        await agent([call("fetch"), down]).run("Go", run_id="r")
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
        # The recorded call, the stream, and the list from which the result is made.
        assert db.serialize().count(b64encode(b"tide")) == 3
    [made] = (await agent(["Done"]).resume("r")).tool_calls
    assert made.tool_output.raw_output == b"tide"


async def test_a_step_that_blocks_on_a_model_then_runs_an_agent_survives_any_crash():
    def make():
        llm = ScriptedLLM(["Tides", call("len_of", text="Tides"), "Five"])

        def len_of(text: str):
            return len(text)

        class Plan(Workflow):
            @step
            async def plan(self, ev: StartEvent) -> StopEvent:
                topic = llm.complete("Name a topic.").text
                return StopEvent(str(await FunctionAgent(llm=llm, tools=[len_of]).run(topic)))

        return Plan()

    assert await check_recovery(make) > 10
