"""Conversations that outlast a run, and a process; and what their messages may hold."""

import asyncio
import subprocess
import sys

import pytest

from treadle import (
    ChatMessage,
    ContextStateError,
    FunctionAgent,
    HumanResponseEvent,
    ImageBlock,
    InputError,
    InputRequiredEvent,
    Memory,
    ModelUnavailableError,
    ReActAgent,
)
from treadle.testing import ScriptedLLM, call

CHAT = """
import asyncio, sys
from treadle import FunctionAgent
from treadle.testing import ScriptedLLM

async def main():
    llm = ScriptedLLM(lambda messages: "+".join(m.content for m in messages if m.role == "user"))
    print(await FunctionAgent(llm=llm, journal="runs.db").run(sys.argv[1], session_id="ada"))

asyncio.run(main())
"""
GIF = b"GIF89a\x01\x00\x01\x00\x00\x00\x00;"


def texts(messages):
    return [message.content for message in messages]


def heard(messages):
    return "+".join(m.content for m in messages if m.role == "user")


def down(messages):
    raise ModelUnavailableError("down")


@pytest.fixture
def agent(tmp_path):
    def make(script, **options):
        return FunctionAgent(llm=ScriptedLLM(script), journal=tmp_path / "runs.db", **options)

    return make


async def test_a_session_goes_on_in_another_process(agent, tmp_path):
    await agent(heard).run("one", session_id="ada")
    command = [sys.executable, "-c", CHAT, "two"]
    await asyncio.to_thread(subprocess.run, command, cwd=tmp_path, check=True)
    handler = agent(heard).run("three", session_id="ada")
    assert (str(await handler), handler.run_id) == ("one+two+three", "ada@3")


async def test_sessions_are_apart_and_each_keeps_its_store(agent):
    async def count(ctx, request):
        return str(await ctx.store.update("n", lambda n: n + 1, default=0))

    counter, names = agent([], before_turn=count), ["a", "a@1", "ab", "a"] + ["a"] * 10
    counts = [int(str(await counter.run("Go", session_id=name))) for name in names]
    assert counts == [1, 1, 1, *range(2, 13)]


@pytest.mark.parametrize(("message", "run_id"), [("two", "s@2"), ("other", "s@3")])
async def test_a_sessions_failed_run_is_continued_or_passed_over(agent, message, run_id):
    await agent(heard).run("one", session_id="s")
    with pytest.raises(ModelUnavailableError):
        await agent(down).run("two", session_id="s")
    handler = agent(heard).run(message, session_id="s")
    assert (str(await handler), handler.run_id) == (f"one+{message}", run_id)


async def test_a_session_takes_no_message_while_a_run_is_open(agent):
    async def ask(ctx):
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent())

    handler = agent([call("ask")], tools=[ask]).run("one", session_id="s")
    with pytest.raises(ContextStateError, match="s@1"):
        agent(heard).run("two", session_id="s")
    await handler.cancel_run()
    assert str(await agent(heard).run("two", session_id="s")) == "two"


async def test_a_session_needs_a_journal_and_no_other_conversation(agent):
    with pytest.raises(InputError, match="journal="):
        FunctionAgent().run("Go", session_id="s")
    with pytest.raises(InputError, match="without memory"):
        agent([]).run("Go", memory=Memory(messages=[ChatMessage("Hi")]), session_id="s")


async def test_resuming_gives_a_memory_the_run_once(agent):
    memory, flaky = Memory(), agent(["A", down, "B", "C"])
    await flaky.run("one", memory=memory)
    with pytest.raises(ModelUnavailableError):
        await flaky.run("two", memory=memory, run_id="r")
    await flaky.resume("r")
    assert texts(memory.messages) == ["one", "A", "two", "B"]
    await flaky.run("three", memory=memory)
    await flaky.resume("r", memory)
    assert texts(memory.messages) == ["one", "A", "two", "B", "three", "C"]
    await agent([]).resume("r", restored := Memory())
    assert texts(restored.messages) == ["one", "A", "two", "B"]


async def test_runs_that_share_a_memory_each_add_their_own_messages():
    memory, agent = Memory(), FunctionAgent(llm=ScriptedLLM(lambda _: "Hi"))
    await asyncio.gather(*(agent.run("Hello", memory=memory) for _ in "12"))
    assert texts(memory.messages) == ["Hello", "Hi"] * 2


@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
@pytest.mark.parametrize("text", ["What is this?", None])
async def test_an_image_reaches_the_model_beside_the_state_and_stays(kind, text, tmp_path):
    llm = ScriptedLLM(["A dot.", "Small."])
    agent = kind(llm=llm, initial_state={"n": 1}, journal=tmp_path / "runs.db")
    await agent.run(ChatMessage(text, blocks=[ImageBlock(image=GIF)]), session_id="s")
    await agent.run("How large?", session_id="s")
    assert [request.messages[0].images[0].image for request in llm.requests] == [GIF, GIF]


async def test_old_images_make_way_in_the_window():
    llm, memory = ScriptedLLM(lambda _: "A dot.", context_window=4000), Memory()
    for _ in range(4):
        await FunctionAgent(llm=llm).run(ChatMessage(blocks=[ImageBlock(image=GIF)]), None, memory)
    assert sum(len(message.images) for message in llm.requests[-1].messages) == 2
