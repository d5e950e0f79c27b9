"""Conversations across runs, and within a model's window."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import ChatMessage, Context, FunctionAgent, Memory, ToolSelection, WorkflowRuntimeError
from treadle.testing import ScriptedLLM, call


def texts(messages):
    return [message.content for message in messages]


async def test_a_memory_carries_the_conversation():
    llm, memory = ScriptedLLM(["Hi Ada", "Ada"]), Memory.from_defaults(session_id="s")
    await FunctionAgent(llm=llm).run("I am Ada", memory=memory)
    await FunctionAgent(llm=llm).run("Who am I?", memory=memory)
    assert texts(llm.requests[1].messages) == ["I am Ada", "Hi Ada", "Who am I?"]
    assert texts(await memory.aget_all()) == ["I am Ada", "Hi Ada", "Who am I?", "Ada"]
    await memory.areset()
    assert memory.get() == []


async def test_a_context_carries_the_conversation_even_through_a_dict():
    llm = ScriptedLLM(["Hi Ada", "Ada", "New"])
    agent = FunctionAgent(llm=llm)
    ctx = Context(agent)
    await agent.run("I am Ada", ctx=ctx)
    await agent.run("Who am I?", ctx=Context.from_dict(agent, ctx.to_dict()))
    await agent.run("Fresh")
    assert texts(llm.requests[1].messages) == ["I am Ada", "Hi Ada", "Who am I?"]
    assert texts(llm.requests[2].messages) == ["Fresh"]


async def test_chat_history_may_end_with_the_question():
    llm = ScriptedLLM(["4"])
    assert str(await FunctionAgent(llm=llm).run(chat_history=[ChatMessage("2+2?")])) == "4"
    assert texts(llm.requests[0].messages) == ["2+2?"]


async def test_a_failed_run_leaves_no_call_without_its_result():
    def broken():
        raise NameError("oops")

    llm = ScriptedLLM([call("broken"), "Fine"])
    agent = FunctionAgent(llm=llm, tools=[broken])
    ctx = Context(agent)
    with pytest.raises(NameError):
        await agent.run("One", ctx=ctx)
    await agent.run("Two", ctx=ctx)
    assert texts(llm.requests[1].messages) == ["One", "Two"]


async def test_old_turns_go_but_the_system_prompt_and_question_stay():
    def page(n: int):
        return f"page {n} " + "word " * 60

    llm = ScriptedLLM([*(call("page", n=n) for n in range(15)), "Done"], context_window=1000)
    await FunctionAgent(llm=llm, tools=[page], system_prompt="Be brief.").run("Read it all")
    system, question, *rest = llm.requests[-1].messages
    assert texts([system, question]) == ["Be brief.", "Read it all"]
    assert 2 <= len(rest) < 15
    assert [m.tool_calls[0].tool_id for m in rest[::2]] == [m.tool_id for m in rest[1::2]]
    assert rest[-1].content == page(14)


async def test_a_result_larger_than_the_window_is_cut_with_a_mark():
    def text(size: int):
        return "語" * size

    script = [[call("text", size=50_000), call("text", size=5)], call("text", size=6), "Done"]
    llm, memory = ScriptedLLM(script, context_window=2000), Memory()
    await FunctionAgent(llm=llm, tools=[text]).run("Read", memory=memory)
    for request in llm.requests[1:]:
        large, small = texts(request.messages[2:4])
        assert large.startswith("語" * 400)
        assert len(large.encode()) < 2000
        assert "was cut" in large
        assert small == text(5)
    assert memory.get_all()[2].content == text(50_000)


async def test_a_memorys_token_limit_bounds_what_is_sent():
    old = [ChatMessage("word " * 30, role) for role in ["user", "assistant"] * 10]
    llm = ScriptedLLM(["Yes"])
    memory = Memory.from_defaults(chat_history=old, token_limit=200)
    await FunctionAgent(llm=llm).run("Still there?", memory=memory)
    assert [m.role for m in llm.requests[0].messages] == ["user", "assistant", "user"]
    assert len(memory.get_all()) == 22


@settings(deadline=None, database=None)
@given(
    turns=st.lists(
        st.lists(st.lists(st.integers(0, 3000), min_size=1, max_size=3), max_size=4),
        min_size=1,
        max_size=4,
    ),
    limit=st.integers(150, 3000),
)
def test_any_conversation_is_fitted_with_its_calls_and_results_together(turns, limit):
    memory = Memory.from_defaults(chat_history=[ChatMessage("Rules", "system")], token_limit=limit)
    for n, replies in enumerate(turns):
        memory.put(ChatMessage(f"Question {n}"))
        for r, sizes in enumerate(replies):
            ids = [f"{n}.{r}.{c}" for c in range(len(sizes))]
            calls = [ToolSelection(tool_id=id, tool_name="t") for id in ids]
            memory.put(ChatMessage(role="assistant", tool_calls=calls))
            for id, size in zip(ids, sizes, strict=True):
                memory.put(ChatMessage("x" * size, "tool", tool_id=id))
    kept = memory.get()
    assert [kept[0].role, kept[1].role] == ["system", "user"]
    assert f"Question {len(turns) - 1}" in texts(kept)
    assert kept[-1].tool_id == memory.get_all()[-1].tool_id
    asked = [call.tool_id for message in kept for call in message.tool_calls]
    assert asked == [message.tool_id for message in kept if message.role == "tool"]
    assert sum(map(len, texts(kept))) <= 3 * limit


async def test_a_refused_run_leaves_the_memory_as_it_was():
    memory = Memory.from_defaults(chat_history=[ChatMessage("Keep this")])
    with pytest.raises(WorkflowRuntimeError, match="max_iterations"):
        FunctionAgent(llm=ScriptedLLM([])).run("Hi", [], memory, max_iterations=0)
    assert texts(memory.get_all()) == ["Keep this"]


async def test_a_state_larger_than_the_memorys_limit_leaves_room_for_results():
    found = "The moon pulls the sea. " * 40

    def search():
        return found

    llm = ScriptedLLM([call("search"), "The moon"])
    agent = FunctionAgent(llm=llm, tools=[search], initial_state={"draft": "word " * 3000})
    await agent.run("Why tides?", memory=Memory.from_defaults(token_limit=3000))
    assert llm.requests[1].messages[-1].content == found


async def test_a_history_sliced_after_a_call_is_sent_without_the_calls_result():
    llm = ScriptedLLM(["Fine"])
    sliced = [ChatMessage("42", "tool", tool_id="1"), ChatMessage("It is 42", "assistant")]
    await FunctionAgent(llm=llm).run("And you?", chat_history=[*sliced, ChatMessage("Thanks")])
    assert texts(llm.requests[0].messages) == ["Thanks", "And you?"]
