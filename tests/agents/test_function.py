"""One agent: its turns, its tools, its stream and its hook."""

import asyncio
import threading
import tracemalloc
from dataclasses import replace

import pytest

from treadle import (
    AgentInput,
    AgentOutput,
    AgentStream,
    ChatMessage,
    Context,
    FunctionAgent,
    FunctionTool,
    InputError,
    ModelUnavailableError,
    Settings,
    StateConflict,
    ToolCall,
    ToolCallResult,
    ToolMetadata,
    ToolSelection,
    Usage,
    WorkflowRuntimeError,
)
from treadle.testing import ScriptedLLM, call


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def last(messages):
    return messages[-1].content


async def test_an_agent_calls_a_tool_and_answers():
    llm = ScriptedLLM([call("add", a=2, b="3"), lambda messages: f"It is {last(messages)}"])
    result = await FunctionAgent(llm=llm, tools=[add], system_prompt="Count.").run("2+3?")
    assert str(result) == "It is 5"
    assert [m.role for m in llm.requests[1].messages] == ["system", "user", "assistant", "tool"]
    assert [c.tool_name for c in result.tool_calls] == ["add"]
    assert result.usage == Usage(prompt_tokens=6, completion_tokens=4)


@pytest.mark.parametrize("streaming", [True, False])
async def test_the_stream_tells_each_turn_and_call(streaming):
    llm = ScriptedLLM([call("add", a=2, b=3), "It's 5"])
    handler = FunctionAgent("Sum", llm=llm, tools=[add], streaming=streaming).run("2+3?")
    *events, _stop = [ev async for ev in handler.stream_events()]
    deltas = [AgentStream] * 2 if streaming else []
    first_turn = [AgentInput, *deltas[:1], AgentOutput, ToolCall, ToolCallResult]
    assert list(map(type, events)) == [*first_turn, AgentInput, *deltas, AgentOutput]
    assert {ev.current_agent_name for ev in events} == {"Sum"}
    assert events[3 + streaming].tool_output.raw_output == 5
    written = [(ev.delta, ev.response) for ev in events if isinstance(ev, AgentStream) and ev.delta]
    assert written == [("It's ", "It's "), ("5", "It's 5")][: len(deltas)]


async def test_calls_run_in_parallel_and_results_keep_their_order():
    done = [asyncio.Event() for _ in range(9)]
    done[8].set()

    async def relay(n: int):
        await done[n + 1].wait()
        done[n].set()
        return n

    llm = ScriptedLLM([[call("relay", n=n) for n in range(8)], "Done"])
    await FunctionAgent(llm=llm, tools=[relay], timeout=10).run("Go")
    assert [m.content for m in llm.requests[1].messages[2:]] == list("01234567")


@pytest.mark.parametrize(
    ("reply", "phrase"),
    [
        (call("add", a=1), "b: Field required"),
        (call("sum"), "Use one of: add, divide"),
        (ToolSelection.from_json("add", '{"a": '), "one JSON object"),
        (call("divide", a=1, b=0), "ZeroDivisionError"),
    ],
)
async def test_a_failed_call_goes_back_to_the_model_and_onto_the_result(reply, phrase):
    def divide(a: int, b: int):
        return a / b

    result = await FunctionAgent(llm=ScriptedLLM([reply, last]), tools=[add, divide]).run("Go")
    assert phrase in str(result)
    assert result.tool_errors == [str(result)]


@pytest.mark.parametrize("levels", [50, 51, 200, 5000])
async def test_arguments_nested_too_deep_go_back_to_the_model(levels, tmp_path):
    def keep(a: dict):
        return "kept"

    reply = ToolSelection.from_json("keep", '{"a":' * levels + "1" + "}" * levels)
    agent = FunctionAgent(llm=ScriptedLLM([reply, last]), tools=[keep], journal=tmp_path / "j.db")
    assert ("kept" if levels == 50 else "one JSON object") in str(await agent.run("Go"))


async def test_a_tools_exception_is_logged(caplog):
    def fetch():
        raise OSError("disk")

    await FunctionAgent(llm=ScriptedLLM([call("fetch"), "Sorry"]), tools=[fetch]).run("Go")
    assert "'fetch' raised OSError('disk')" in caplog.text


@pytest.mark.parametrize(
    "error", [NameError, AttributeError, TypeError, StateConflict, ModelUnavailableError]
)
async def test_what_no_model_can_put_right_fails_the_run(error):
    def broken():
        raise error("oops")

    with pytest.raises(error, match="oops"):
        await FunctionAgent(llm=ScriptedLLM([call("broken"), "Fine"]), tools=[broken]).run("Go")


async def test_return_direct_ends_the_run_unless_the_call_failed():
    llm = ScriptedLLM([call("add", a=1), call("add", a=1, b=2)])
    tool = FunctionTool.from_defaults(add, return_direct=True)
    assert str(await FunctionAgent(llm=llm, tools=[tool]).run("Go")) == "3"


async def test_a_run_stops_at_max_iterations():
    llm = ScriptedLLM(lambda _: call("add", a=1, b=1))
    with pytest.raises(WorkflowRuntimeError, match="max_iterations"):
        await FunctionAgent(llm=llm, tools=[add]).run("Go", max_iterations=3)
    assert len(llm.requests) == 3


async def test_each_prompt_shows_the_state_as_it_is_now():
    async def note(ctx: Context, text: str):
        state = await ctx.store.get("state")
        state["notes"].append(text)
        await ctx.store.set("state", state)

    initial = {"notes": []}
    llm = ScriptedLLM([[call("note", text="a"), call("note", text="b")], "Done"])
    prompt = "{msg} {state[notes]}"
    await FunctionAgent(llm=llm, tools=[note], initial_state=initial, state_prompt=prompt).run(
        "{x}"
    )
    assert [r.messages[0].content for r in llm.requests] == ["{x} []", "{x} ['a', 'b']"]
    assert initial == {"notes": []}


async def test_a_tools_keys_are_apart_from_the_agents_own():
    async def record_notes(ctx, notes):
        state = ctx.store.get("research_notes", {})
        state.update(notes)
        ctx.store["research_notes"] = state

    def clobber(ctx):
        for key in "memory", "max_iterations", "history", "pending", "agent":
            ctx.store[key] = 0

    llm = ScriptedLLM([call("record_notes", notes={"a": 1}), call("clobber"), "Done"])
    handler = FunctionAgent(llm=llm, tools=[record_notes, clobber]).run("Go")
    assert (await handler).tool_errors == []
    assert len(llm.requests[-1].messages) == 5
    assert handler.ctx.store["research_notes"] == {"a": 1}


async def test_concurrent_runs_each_use_their_own_default_model():
    agent = FunctionAgent()

    async def ask(reply):
        with Settings.override(llm=ScriptedLLM([reply])):
            return str(await agent.run("Go"))

    assert await asyncio.gather(ask("a"), ask("b")) == ["a", "b"]


async def test_the_hook_changes_one_turn_and_not_the_conversation():
    def before_turn(ctx, request):
        if len(request.messages) == 1:
            return replace(request, messages=[ChatMessage("Add!")], tool_choice="add", max_tokens=9)

    llm = ScriptedLLM([call("add", a=1, b=2), "3"])
    await FunctionAgent(llm=llm, tools=[add], before_turn=before_turn).run("1+2?")
    sent = [(r.messages[0].content, r.tool_choice, r.max_tokens) for r in llm.requests]
    assert sent == [("Add!", "add", 9), ("1+2?", "auto", None)]


async def test_a_tool_that_the_hook_withheld_is_not_called():
    llm = ScriptedLLM([call("add", a=1, b=2), last])
    agent = FunctionAgent(llm=llm, tools=[add], before_turn=lambda _, r: replace(r, tools=[]))
    assert "no tool 'add'" in str(await agent.run("Go"))


@pytest.mark.parametrize(
    "move",
    [
        call("add", a=1, b=2),
        [call("add", a=0, b=0), call("add", a=1, b=2)],
        ChatMessage("Adding", tool_calls=[call("add", a=1, b=2)]),
    ],
)
async def test_the_hook_can_supply_the_reply(move):
    async def before_turn(ctx, request):
        return move if len(request.messages) == 1 else f"It is {last(request.messages)}"

    result = await FunctionAgent(llm=ScriptedLLM([]), tools=[add], before_turn=before_turn).run("?")
    assert (str(result), result.usage) == ("It is 3", Usage())


async def test_after_turn_can_replace_a_reply_whose_usage_still_counts():
    def after_turn(ctx, reply):
        return call("add", a=1, b=2) if reply.content == "Dunno" else None

    llm = ScriptedLLM(["Dunno", last])
    result = await FunctionAgent(llm=llm, tools=[add], after_turn=after_turn).run("1+2?")
    assert (str(result), result.usage.completion_tokens) == ("3", 2)
    assert "Dunno" not in str(llm.requests[1].messages)


async def test_a_hook_that_returns_something_else_is_refused():
    with pytest.raises(InputError, match="before_turn returned dict"):
        await FunctionAgent(llm=ScriptedLLM([]), before_turn=lambda *_: {}).run("Go")


@pytest.mark.parametrize("message", [None, " "])
async def test_a_run_needs_a_message(message):
    with pytest.raises(InputError, match="user_msg"):
        await FunctionAgent(llm=ScriptedLLM([])).run(message)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        ({"system_promt": "x"}, "Did you mean 'system_prompt'"),
        ({"jornal": "x"}, "Did you mean 'journal'"),
        ({"tools": [add, add]}, "two tools named 'add'"),
        ({"tools": add}, "a list"),
        ({"can_handoff_to": "Writer"}, "a list"),
        ({"state_prompt": "{stat} {msg}"}, "'stat'"),
        ({"llm": "nowhere:x"}, "Unknown model"),
    ],
)
def test_mistakes_are_refused_at_construction(arguments, phrase):
    with pytest.raises(InputError, match=phrase):
        FunctionAgent(**arguments)


@pytest.mark.parametrize("verbose", [True, False])
async def test_verbose_prints_each_call_and_answer_as_plain_text(verbose, capsys):
    llm = ScriptedLLM([call("add", a=1, b=2), "\x1b[2J3"])
    await FunctionAgent("Sum", llm=llm, tools=[add], verbose=verbose).run("Go")
    lines = ["Sum calls 'add' {'a': 1, 'b': 2}", "Sum is told '3'", r"Sum answers '\x1b[2J3'"]
    assert capsys.readouterr().out.splitlines() == lines * verbose


async def test_a_tool_that_changes_its_arguments_changes_no_conversation():
    def drain(items):
        items.clear()

    llm = ScriptedLLM([call("drain", items=[1]), "Done"])
    await FunctionAgent(llm=llm, tools=[drain]).run("Go")
    assert llm.requests[1].messages[1].tool_calls[0].tool_kwargs == {"items": [1]}


@pytest.mark.parametrize("is_durable", [False, True])
async def test_the_result_has_what_each_tool_returned(is_durable, tmp_path):
    def tides(port: str):
        return {"Leith": {"high": 6}, "Oban": "none today", "Ayr": threading.Lock()}[port]

    ports = ["Leith", "Oban", "Ayr", "Nowhere"]
    llm = ScriptedLLM([[call("tides", port=port) for port in ports], "Done.", "Bye."])
    journal = tmp_path / "runs.db" if is_durable else None
    agent = FunctionAgent(llm=llm, tools=[tides], journal=journal)
    handler = agent.run("Tides?", run_id="r")
    result = await handler
    leith, oban, ayr, nowhere = (c.tool_output for c in result.tool_calls)
    assert (leith.raw_output, leith.raw_input) == ({"high": 6}, {"port": "Leith"})
    assert (oban.raw_output, "lock" in ayr.content, nowhere.is_error) == ("none today", True, True)
    if is_durable:
        assert (await agent.resume("r")).tool_calls[0].tool_output == leith
    assert (await agent.run("Thanks.", ctx=handler.ctx)).tool_calls == []


async def test_each_call_keeps_its_own_output_when_a_server_repeats_ids():
    calls = [call("add", a=n, b=n).model_copy(update={"tool_id": "call_0"}) for n in (1, 2)]
    result = await FunctionAgent(llm=ScriptedLLM([*calls, "Done"]), tools=[add]).run("Add")
    outputs = [each.tool_output for each in result.tool_calls]
    assert [(output.content, output.raw_output) for output in outputs] == [("2", 2), ("4", 4)]


async def test_the_first_turn_can_be_made_to_call_one_tool_once():
    llm = ScriptedLLM([[call("add", a=1, b=1), call("add", a=2, b=2)], "Done"])
    options = {"initial_tool_choice": "add", "allow_parallel_tool_calls": False}
    result = await FunctionAgent(llm=llm, tools=[add], **options).run("Add")
    assert [request.tool_choice for request in llm.requests] == ["add", "auto"]
    assert [each.tool_output.raw_output for each in result.tool_calls] == [2]


async def test_a_long_reply_is_kept_once_and_each_piece_still_has_the_text_so_far():
    reply = "tide " * 3000
    tracemalloc.start()
    try:
        handler = FunctionAgent(llm=ScriptedLLM([reply])).run("Go on and on.")
        await handler
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept < 8_000_000  # a copy for each piece takes 22 MB
    so_far = ""
    async for event in handler.stream_events():
        if isinstance(event, AgentStream):
            so_far += event.delta
            assert event.response == so_far
    assert so_far == reply


def test_a_schema_of_none_is_the_default_and_another_kind_is_refused():
    tool = FunctionTool(add, ToolMetadata("Adds.", "add", fn_schema=None))
    assert tool(2, 3).raw_output == 5
    with pytest.raises(InputError, match="fn_schema is a subclass"):
        ToolMetadata("Adds.", "add", fn_schema={"type": "object"})
