"""Agents whose models ask for tools in plain text."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import (
    AgentWorkflow,
    CompletionResponse,
    CustomLLM,
    FunctionAgent,
    InputError,
    LLMMetadata,
    LocalLLM,
    PromptTemplate,
    ReActAgent,
    WorkflowRuntimeError,
    asyncio_run,
)
from treadle.testing import ScriptedLLM, call, check_recovery

DONE = "Thought: Enough.\nAnswer: Done"


def search(q: str = "all", deep: bool = False, limit: int | None = 5):
    """Search the library."""
    return f"Found {q}"


def action(written, name="search"):
    return f"Thought: Look.\nAction: {name}\nAction Input: {written}"


async def outcome(*replies):
    """The calls that were really made, the result, and the last request's texts."""
    made = []

    async def search(q: str = "all", deep: bool = False, limit: int | None = 5):
        made.append((q, deep, limit))
        return "Found"

    llm = ScriptedLLM([*replies, DONE])
    result = await ReActAgent(llm=llm, tools=[search]).run("Go")
    return made, result, [message.content for message in llm.requests[-1].messages]


async def test_an_action_is_met_by_an_observation():
    llm = ScriptedLLM([action('{"q": "tides"}'), DONE])
    result = await ReActAgent(llm=llm, tools=[search], system_prompt="Be brief.").run("Why?")
    system, *rest = llm.requests[1].messages
    assert system.content.startswith("Be brief.")
    assert "search: Search the library." in system.content
    assert [(m.role, m.content) for m in rest] == [
        ("user", "Why?"),
        ("assistant", action('{"q": "tides"}')),
        ("user", "Observation: Found tides"),
    ]
    assert not llm.requests[1].tools
    assert (str(result), result.tool_calls[0].tool_kwargs) == ("Done", {"q": "tides"})


@pytest.mark.parametrize(
    ("reply", "arguments"),
    [
        (action("{'deep': True, 'limit': None}"), ("all", True, None)),
        (action("{'deep': true, \"limit\": null,}"), ("all", True, None)),
        (action("""{'q': "it's } True"}"""), ("it's } True", False, 5)),
        (action('{"q": "a\nAnswer: b"}'), ("a\nAnswer: b", False, 5)),
        (action('\n```json\n{\n "q": "潮"\n}\n```'), ("潮", False, 5)),
        (action('{"q": "a"}\nObservation: made up\nAnswer: made up'), ("a", False, 5)),
        (action('{"q": "a"} Observation: made up'), ("a", False, 5)),
        (action('{"q": "a"}\n' + action('{"q": "b"}')), ("a", False, 5)),
        ('Thought: Hm. Action: search Action Input: {"q": "a"}', ("a", False, 5)),
        ('**Action:** `search`\r\n**Action Input:** {"q": "a"}', ("a", False, 5)),
        (f"```\n{action('{}')}\n```", ("all", False, 5)),
        (f"<think>\nAnswer: no</think>{action('{}')}", ("all", False, 5)),
    ],
)
async def test_an_action_is_read_as_models_write_it(reply, arguments):
    made, result, _ = await outcome(reply)
    assert (made, str(result)) == ([arguments], "Done")


@pytest.mark.parametrize(
    "reply",
    [
        action('{"q": "a", "deep": tr'),
        action("{'q': 'a', 'deep': yes}"),
        action('{"q": "a"}, {"deep": true}'),
        action('{"q": "a"}\n{"deep": true}'),
        action('q="a"'),
        action('["a"]'),
        action("{1, 2}"),
        action("{'q': print('x')}"),
        action(""),
        action('{"q":' * 5000 + "1" + "}" * 5000),
        'Thought: Look.\nAction: search(q="a")',
        "Thought: Look.\nAction: search",
    ],
    ids=lambda reply: reply[-30:],
)
async def test_arguments_that_are_not_whole_go_back_to_the_model(reply):
    made, result, seen = await outcome(reply)
    assert (made, str(result)) == ([], "Done")
    assert "must be one JSON object" in seen[-1]


@pytest.mark.parametrize("reply", ["Thought: Hm.", "Action:", "Answer: ", "Observation: 4"])
async def test_a_reply_of_no_known_form_goes_back_for_one_turn_only(reply):
    *_, seen = await outcome(reply)
    assert seen[-2].startswith(reply.strip())
    assert "not in the required form" in seen[-1]
    *_, later = await outcome(reply, action("{}"))
    assert "required form" not in str(later)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("It is 4.", "It is 4."),
        ("Our Call to Action: buy.", "Our Call to Action: buy."),
        ("Thought: Easy. Answer: 4", "4"),
        ("Thought: Easy.\nFinal Answer: 4\nand more", "4\nand more"),
        ("Thought: No.\nAction: None\nAction Input: None\nAnswer: 4", "4"),
        (
            "Answer: Write\nAction: search\nAction Input: {}",
            "Write\nAction: search\nAction Input: {}",
        ),
        ("```\nThought: Easy.\nAnswer: 4\n```", "4"),
        ("Answer: ```\nx\n```", "```\nx\n```"),
    ],
)
async def test_an_answer_is_read_as_models_write_it(reply, answer):
    made, result, _ = await outcome(reply)
    assert (made, str(result)) == ([], answer)


PIECES = ["Thought:", "Action:", "Action Input:", "Answer:", "search", *"{}'\"\\\n :`q\0"]


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.sampled_from(PIECES), min_size=1, max_size=14).map("".join))
def test_no_reply_breaks_a_run(reply):
    assert str(asyncio_run(outcome(reply))[1])


async def test_unreadable_replies_count_as_turns():
    llm = ScriptedLLM(lambda _: "Thought: Hm.")
    with pytest.raises(WorkflowRuntimeError, match="last message was 'Thought: Hm"):
        await ReActAgent(llm=llm, tools=[search]).run("Go", max_iterations=3)
    assert len(llm.requests) == 3


def mixed_team():
    reader = ScriptedLLM(
        [action('{"q": "moon"}'), "Thought: Hm.", action('{"to_agent": "Writer"}', "handoff"), DONE]
    )
    both = [call("search", q="sun"), call("handoff", to_agent="Reader")]
    agents = [
        ReActAgent("Reader", tools=[search], llm=reader),
        FunctionAgent("Writer", tools=[search], llm=ScriptedLLM([both])),
    ]
    return AgentWorkflow(agents, root_agent="Reader")


async def test_each_kind_of_agent_sees_what_the_other_found():
    team = mixed_team()
    assert str(await team.run("Go")) == "Done"
    _, asked, found, *_ = team.agents["Writer"].llm.requests[0].messages
    assert (found.role, found.content) == ("tool", "Found moon")
    assert found.tool_id == asked.tool_calls[0].tool_id
    seen = team.agents["Reader"].llm.requests[-1].messages
    assert "Observation: Found sun" in [message.content for message in seen]
    assert [message.role for message in seen[1:]] == [*["user", "assistant"] * 4, "user"]


async def test_a_mixed_team_survives_any_crash():
    assert await check_recovery(mixed_team, {"user_msg": "Go"}) > 10


class TextOnly(CustomLLM):
    metadata = LLMMetadata(model_name="text-only")

    def complete(self, prompt, **_):
        return CompletionResponse(text=DONE if "Found all" in prompt else action("{}"))

    def stream_complete(self, prompt, **_):
        yield self.complete(prompt)


async def test_the_kind_of_agent_is_picked_by_the_model():
    team = AgentWorkflow.from_tools_or_functions([search], TextOnly())
    assert str(await team.run("Go")) == "Done"
    native = AgentWorkflow.from_tools_or_functions([search], ScriptedLLM([]))
    assert [type(t.agents["Agent"]) for t in (team, native)] == [ReActAgent, FunctionAgent]
    with pytest.raises(InputError, match="Use a ReActAgent"):
        await FunctionAgent(llm=TextOnly(), tools=[search]).run("Go")


async def test_a_long_run_stays_within_the_window():
    def page(n: int):
        return "word " * (5000 if n == 40 else 1)

    script = [action(f'{{"n": {n}}}', "page") for n in range(41)]
    llm = ScriptedLLM([*script, DONE], context_window=1200)
    await ReActAgent(llm=llm, tools=[page]).run("Read it all", max_iterations=50)
    for request in llm.requests:
        assert request.messages[1].content == "Read it all"
        assert sum(len(message.content) for message in request.messages) <= 3 * (1200 - 256)
    assert "was cut" in llm.requests[-1].messages[-1].content


async def test_a_very_small_real_model_gets_to_an_answer():
    def briefly(ctx, request):
        return replace(request, max_tokens=40, temperature=0)

    llm = LocalLLM("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1)
    agent = ReActAgent(llm=llm, tools=[search], before_turn=briefly)
    result = await agent.run("Search the library for tides.")
    assert str(result)
    assert result.usage.prompt_tokens > 100


@pytest.mark.parametrize(
    "reply",
    [
        'action: add\naction input: {"a": 1}',
        'Action : add\nAction Input : {"a": 1}',
        '1. Action: add\n2. Action Input: {"a": 1}',
        'Sure. Action: add Action Input: {"a": 1}',
    ],
)
async def test_a_call_in_another_layout_is_not_taken_for_the_answer(reply):
    llm = ScriptedLLM([reply, "Answer: 1"])
    assert str(await ReActAgent(llm=llm).run("Add")) == "1"
    assert "required form" in llm.requests[1].messages[-1].content


async def test_the_header_can_be_replaced():
    agent = ReActAgent(llm=ScriptedLLM([DONE]), tools=[search])
    assert "{tool_desc}" in agent.get_prompts()["react_header"].template
    header = 'Use {tool_names} as {{"q": 1}}. {tool_desc}'
    agent.update_prompts({"react_header": PromptTemplate(header)})
    await agent.run("Go")
    assert agent.llm.requests[0].messages[0].content.startswith('Use search as {"q": 1}. search:')
    assert agent.get_prompts()["react_header"].template == header
    for wrong in {"header": header}, {"react_header": "{tools}"}:
        with pytest.raises(InputError, match="react_header"):
            agent.update_prompts(wrong)
