"""Tools that need a person's yes."""

import asyncio
import json
import os
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

import pytest

from treadle import (
    AgentTool,
    ApprovalRequiredEvent,
    Context,
    ContextStateError,
    FunctionAgent,
    FunctionTool,
    HumanResponseEvent,
    InputRequiredEvent,
)
from treadle.testing import ScriptedLLM, call, check_recovery

from ..workflow.stopping import questions


def cleaner(*paths, name="Cleaner", also=(), **options):
    """An agent that asks to delete all of `paths` at once, and the list of those deleted."""
    deleted = []

    async def delete(path: str):
        deleted.append(path)
        return "Deleted."

    calls = [*(call(fn.__name__) for fn in also), *(call("delete", path=path) for path in paths)]
    llm = ScriptedLLM(lambda messages: "Done" if messages[-1].role == "tool" else calls)
    tool = FunctionTool.from_defaults(delete, requires_approval=True, **options)
    return FunctionAgent(name, llm=llm, tools=[tool, *also]), deleted


def boss(*agents, **options):
    calls = [call(agent.name, input="Tidy") for agent in agents]
    llm = ScriptedLLM(lambda messages: "All done" if messages[-1].role == "tool" else calls)
    return FunctionAgent(llm=llm, tools=[AgentTool.from_defaults(a, **options) for a in agents])


def answer(question, response):
    return HumanResponseEvent(response=response, question_id=question.question_id)


async def test_of_three_calls_only_the_approved_one_runs():
    agent, deleted = cleaner("a", "b", "c")
    handler = agent.run("Tidy")
    asked = await questions(handler, 3)
    assert len({question.question_id for question in asked}) == 3
    assert all(isinstance(question, ApprovalRequiredEvent) for question in asked)
    for question in reversed(asked):
        is_b = question.tool_kwargs == {"path": "b"}
        await handler.send_event(answer(question, " Yes! " if is_b else "No, I need that"))
    result = await handler
    assert deleted == ["b"]
    assert ["I need that" in error for error in result.tool_errors] == [True, True]


async def test_the_question_shows_the_arguments_that_the_tool_will_get():
    def refund(amounts: Iterable[float], json: bool = False):
        return sum(amounts)

    llm = ScriptedLLM([call("refund", amounts=["40", 2]), lambda messages: messages[-1].content])
    tool = FunctionTool.from_defaults(refund, requires_approval=True)
    handler = FunctionAgent(llm=llm, tools=[tool]).run("Refund")
    [question] = await questions(handler, 1)
    assert question.tool_kwargs == {"amounts": [40.0, 2.0], "json": False}
    assert question.prefix == "Allow refund(amounts=[40.0, 2.0], json=False)? [yes/no] "
    await handler.send_event(answer(question, "yes"))
    assert str(await handler) == "42.0"


async def test_an_answer_with_no_id_settles_only_the_oldest_question():
    agent, deleted = cleaner("a", "b", "c")
    handler = agent.run("Tidy")
    first, *_ = await questions(handler, 3)
    for response in "yes", "no", "no":
        await handler.send_event(HumanResponseEvent(response=response))
    await handler
    assert deleted == [first.tool_kwargs["path"]]


async def test_a_yes_sent_early_or_to_another_question_approves_nothing():
    async def offer_tea(ctx: Context):
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Tea?"))

    agent, deleted = cleaner("a", also=[offer_tea])
    handler = agent.run("Tidy")
    _, approval = await questions(handler, 2)
    await handler.send_event(HumanResponseEvent(response="yes"))
    await handler.send_event(answer(approval, "no"))
    await handler
    assert deleted == []

    agent, deleted = cleaner("a")
    handler = agent.run("Tidy")
    await handler.send_event(HumanResponseEvent(response="yes"))
    await handler.send_event(answer(*await questions(handler, 1), "no"))
    await handler
    assert deleted == []


@pytest.mark.parametrize("response", ["", "maybe", "yes, but only b", "not yes", False])
async def test_anything_but_a_clear_yes_is_a_refusal_and_no_direct_answer(response):
    agent, deleted = cleaner("a", return_direct=True)
    handler = agent.run("Tidy")
    await handler.send_event(answer(*await questions(handler, 1), response))
    assert (str(await handler), deleted) == ("Done", [])
    assert "was not approved" in agent.llm.requests[1].messages[-1].content


async def test_a_repeated_call_is_asked_about_again_and_an_invalid_one_never():
    agent, deleted = cleaner()
    again = [call("delete", path="a\nOK?"), call("delete", path="a\nOK?")]
    agent.llm = ScriptedLLM([call("delete", path="a", requires_approval=False), *again, "Done"])
    handler, responses = agent.run("Tidy"), ["no", "yes"]
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            assert event.prefix == "Allow delete(path='a\\nOK?')? [yes/no] "
            await handler.send_event(answer(event, responses.pop()))
    assert (deleted, responses) == (["a\nOK?"], [])


async def test_a_saved_context_takes_the_answer():
    agent, deleted = cleaner("a")
    handler = agent.run("Tidy")
    await questions(handler, 1)
    saved = json.dumps(handler.ctx.to_dict())
    await handler.cancel_run()
    handler = agent.run(ctx=Context.from_dict(agent, json.loads(saved)))
    handler.ctx.send_event(HumanResponseEvent(response="yes"))
    assert (str(await handler), deleted) == ("Done", ["a"])


def test_outside_a_run_such_a_tool_is_not_called():
    agent, deleted = cleaner()
    with pytest.raises(ContextStateError, match="no one to ask"):
        agent.tools[0]("a")
    assert deleted == []


async def test_a_timeout_does_not_count_the_wait_for_a_person():
    async def ask(ctx: Context):
        await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Tea?"))

    child, deleted = cleaner("a", timeout=0.5)
    tools = [FunctionTool.from_defaults(ask, timeout=0.5), *boss(child, timeout=0.5).tools]
    llm = ScriptedLLM([[call("ask"), call("Cleaner", input="Tidy")], "Done"])
    handler = FunctionAgent(llm=llm, tools=tools).run("Go")
    asked = await questions(handler, 2)
    await asyncio.sleep(0.8)
    for question in asked:
        await handler.send_event(answer(question, "yes"))
    assert ((await handler).tool_errors, deleted) == ([], ["a"])


async def test_one_yes_never_approves_the_calls_of_two_child_agents(caplog):
    (one, first), (two, second) = cleaner("a", name="One"), cleaner("b", name="Two")
    handler = boss(one, two).run("Tidy")
    a, b = await questions(handler, 2)
    await handler.send_event(HumanResponseEvent(response="yes"))
    assert "question_id" in caplog.text
    await handler.send_event(answer(a, "no"))
    await handler.send_event(HumanResponseEvent(response="yes"))  # only one is open now
    await handler
    assert first + second == [b.tool_kwargs["path"]]


@pytest.mark.parametrize("depth", [1, 2])
async def test_a_restored_run_passes_a_plain_yes_to_its_one_child_agent(depth):
    agent, deleted = cleaner("a")
    for _ in range(depth):
        agent = boss(agent)
    handler = agent.run("Tidy")
    await questions(handler, 1)
    saved = handler.ctx.to_dict()
    await handler.cancel_run()
    handler = agent.run(ctx=Context.from_dict(agent, saved))
    handler.ctx.send_event(HumanResponseEvent(response="yes"))
    assert (str(await asyncio.wait_for(handler, 20)), deleted) == ("All done", ["a"])


def test_a_resumed_run_passes_a_plain_yes_to_its_one_child_agent(tmp_path):
    child, deleted = cleaner("a")
    parent = boss(child)
    agent = FunctionAgent(llm=parent.llm, tools=parent.tools, journal=tmp_path / "runs.db")

    async def ask():
        await questions(agent.run("Tidy", run_id="tidy"), 1)

    async def approve():
        handler = agent.resume("tidy")
        handler.ctx.send_event(HumanResponseEvent(response="yes"))
        return await asyncio.wait_for(handler, 20)

    asyncio.run(ask())  # the end of its loop suspends the run
    assert (str(asyncio.run(approve())), deleted) == ("All done", ["a"])


async def test_a_restored_run_passes_a_plain_yes_to_neither_of_two_child_agents():
    (one, first), (two, second) = cleaner("a", name="One"), cleaner("b", name="Two")
    agent = boss(one, two)
    handler = agent.run("Tidy")
    asked = await questions(handler, 2)
    saved = handler.ctx.to_dict()
    await handler.cancel_run()
    handler = agent.run(ctx=Context.from_dict(agent, saved))
    for response in [HumanResponseEvent(response="yes"), *(answer(q, "no") for q in asked)]:
        handler.ctx.send_event(response)
    await asyncio.wait_for(handler, 20)
    assert first + second == []


async def test_approvals_in_a_child_agent_survive_a_crash_at_any_barrier():
    def decide(question):
        return answer(question, "yes" if question.tool_kwargs["path"] == "b" else "no")

    def make():
        return boss(cleaner("a", "b")[0], timeout=60)

    assert await check_recovery(make, {"user_msg": "Tidy"}, answer=decide) > 10


PROGRAM = """
from treadle import FunctionAgent, FunctionTool
from treadle.testing import ScriptedLLM, call

def note(line):
    with open("log.txt", "a") as log:
        print(line, file=log)

def look():
    note("look")

def delete(path: str):
    note(f"delete {path}")

def reply(messages):
    note("model")
    turn = sum(message.role == "assistant" for message in messages)
    return [call("look"), [call("delete", path="a"), call("delete", path="b")], "Tidied"][turn]

tools = [look, FunctionTool.from_defaults(delete, requires_approval=True)]
agent = FunctionAgent(llm=ScriptedLLM(reply), tools=tools)
"""


def test_a_killed_run_is_approved_from_the_command_line_and_repeats_nothing(tmp_path):
    (tmp_path / "tidy.py").write_text(PROGRAM)
    program = Path(sys.executable).with_name("treadle")
    where = {"cwd": tmp_path, "env": os.environ | {"TREADLE_HOME": str(tmp_path)}, "text": True}

    def treadle(*words, typed=""):
        return subprocess.check_output([program, *words], input=typed, **where)

    start = [program, "run", "tidy.py:agent", "--input", '{"user_msg": "Tidy"}', "--run-id", "t"]
    with subprocess.Popen(start, stdin=subprocess.PIPE, stderr=subprocess.PIPE, **where) as first:
        shown = ""
        while not shown.endswith("[yes/no]"):
            shown += first.stderr.read(1) or pytest.fail(shown)
        first.kill()
    asked = json.loads(treadle("runs", "show", "t", "--json"))["questions"]
    about_a = next(question["id"] for question in asked if "'a'" in question["text"])
    treadle("runs", "respond", "t", "no", "--question", about_a)
    assert treadle("runs", "resume", "t", "tidy.py:agent", typed="y\n") == "Tidied\n"
    log = (tmp_path / "log.txt").read_text().splitlines()
    assert log == ["model", "look", "model", "delete b", "model"]


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        ([{"response": "yes", "tool_kwargs": {"path": "b"}}], ["b"]),
        ([{"approved": True}], ["a"]),
        ([{"approved": False}], []),
        ([{"response": "yes", "tool_kwargs": {"path": []}}, {"response": "no"}], []),
        ([{"response": "no", "approved": True}, {"ok": 1}, {"response": "yes"}], ["a"]),
    ],
)
async def test_an_answer_approves_refuses_or_edits_and_is_never_guessed_at(answers, expected):
    agent, deleted = cleaner("a")
    handler, left = agent.run("Tidy"), list(answers)
    async for event in handler.stream_events():
        if isinstance(event, ApprovalRequiredEvent):
            await handler.send_event(
                HumanResponseEvent(**left.pop(0), question_id=event.question_id)
            )
    await handler
    assert (deleted, left) == (expected, [])
