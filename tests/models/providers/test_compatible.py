"""What servers that speak OpenAI's protocol add to it, and what they insist on."""

import pytest

from treadle import (
    ChatMessage,
    ModelError,
    ModelUnavailableError,
    OpenAI,
    RateLimitError,
    ToolSelection,
    ToolSpec,
)

from .wires import sse
from .wires.openai import OpenAIChat, OpenAIResponses, delta

wire = OpenAIChat()
HELLO, TOOLS = [ChatMessage("Hello")], [ToolSpec("time", "The time.", {"type": "object"})]
CALL = {"index": 0, "id": "c1", "function": {"name": "time", "arguments": "{}"}}
IN_CODE = [
    *HELLO,
    ChatMessage(role="assistant", tool_calls=[ToolSelection(tool_id="c1", tool_name="time")]),
    ChatMessage("Noon", "tool", tool_id="c1"),
    ChatMessage("And?"),
]


def stream(*deltas, finish="stop"):
    return wire.streams([sse(each) for each in (*deltas, delta(finish))])


def thought(text):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}]}


def detail(**fields):
    return {"reasoning_details": [{"type": "reasoning.text", "index": 0, **fields}]}


@pytest.mark.parametrize(
    ("pieces", "echo"),
    [
        ([{"reasoning_content": "H"}, {"reasoning_content": "m."}], {"reasoning_content": "Hm."}),
        ([{"reasoning": "H"}, {"reasoning": "m."}], {"reasoning": "Hm."}),
        (
            [{"content": [thought("H")]}, {"content": [thought("m.")]}],
            {"content": [thought("Hm.")]},
        ),
        (
            [detail(text="H"), detail(text="m."), detail(signature="s")],
            detail(text="Hm.", signature="s"),
        ),
    ],
    ids=["DeepSeek", "vLLM", "Mistral", "OpenRouter"],
)
async def test_reasoning_is_read_and_goes_back_as_it_came(server, pieces, echo):
    signed = CALL | {"extra_content": {"google": {"thought_signature": "s"}}}
    deltas = [delta(**piece) for piece in pieces]
    server.replies = [stream(*deltas, delta(tool_calls=[signed])), wire.says("ok")]
    llm = wire.llm(server.url)
    reply = await llm.achat(HELLO, tools=TOOLS)
    assert (reply.thinking, reply.message.content) == ("Hm.", "")
    await llm.achat([*HELLO, reply.message, IN_CODE[2]], tools=TOOLS)
    sent = server.bodies[1]["messages"][1]
    assert {name: sent[name] for name in echo} == echo
    assert sent["tool_calls"][0]["extra_content"] == signed["extra_content"]


async def test_text_that_comes_as_a_list_is_read(server):
    server.replies = [stream(delta(content=[thought("Hm."), {"type": "text", "text": "Hi"}]))]
    assert (await wire.llm(server.url).acomplete("x")).text == "Hi"


def roles(body):
    return [message["role"] for message in body["messages"]]


@pytest.mark.parametrize(
    ("complaint", "is_met"),
    [
        (
            "The `reasoning_content` in the thinking mode must be passed back to the API.",
            lambda body: body["messages"][2]["reasoning_content"] == "",
        ),
        (
            "Tool call id was c1 but must be a-z, A-Z, 0-9, with a length of 9.",
            lambda body: len(body["messages"][3]["tool_call_id"]) == 9,
        ),
        (
            "Unexpected role 'user' after role 'tool'",
            lambda body: roles(body)[-3:] == ["tool", "assistant", "user"],
        ),
        ("System role not supported", lambda body: roles(body)[:2] == ["user", "assistant"]),
        ("Unknown parameter: stream_options", lambda body: "stream_options" not in body),
        (
            "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead.",
            lambda body: body["max_completion_tokens"] == 50 and "max_tokens" not in body,
        ),
    ],
    ids=["DeepSeek", "Mistral's ids", "Mistral's roles", "Gemma", "no options", "Azure"],
)
async def test_what_a_server_insists_on_is_learned_once(server, complaint, is_met):
    server.replies = [wire.fails(400, complaint), wire.says("ok"), wire.says("ok")]
    llm = wire.llm(server.url, system_prompt="Be brief.", max_tokens=50)
    for _ in range(2):
        await llm.achat(IN_CODE, tools=TOOLS)
    assert is_met(server.bodies[1]) and is_met(server.bodies[2])
    server.replies = [wire.fails(400, complaint)] * 2
    with pytest.raises(ModelError):
        await llm.achat(IN_CODE, tools=TOOLS)


async def test_fields_that_a_server_sends_and_then_refuses_are_left_out(server):
    refusal = wire.fails(400, "messages.1: property 'reasoning' is unsupported")
    server.replies = [wire.says(calls=[("time", "{}")]), refusal, wire.says("ok")]
    llm = wire.llm(server.url)
    await llm.achat([*HELLO, (await llm.achat(HELLO, tools=TOOLS)).message], tools=TOOLS)
    assert "Hm." in str(server.bodies[1]) and "Hm." not in str(server.bodies[2])


async def test_system_messages_are_merged_at_the_start(server):
    server.replies = [wire.says("ok")]
    await wire.llm(server.url, system_prompt="A").achat([*HELLO, ChatMessage("B", "system")])
    assert [each["content"] for each in server.bodies[0]["messages"]] == ["A\n\nB", "Hello"]


@pytest.mark.parametrize("protocol", [wire, OpenAIResponses()], ids=["chat", "responses"])
async def test_a_servers_own_tools_are_offered_beside_the_requests(server, protocol):
    server.replies = [protocol.says("ok")]
    llm = protocol.llm(server.url, additional_kwargs={"tools": [{"type": "web_search"}]})
    await llm.achat(HELLO, tools=TOOLS)
    assert [tool["type"] for tool in server.bodies[0]["tools"]] == ["function", "web_search"]


@pytest.mark.parametrize(
    ("code", "error", "requests"),
    [
        ("invalid_image", ModelError, 1),
        ("insufficient_quota", RateLimitError, 1),
        ("server_error", ModelUnavailableError, 2),
    ],
)
async def test_a_failed_response_is_retried_only_if_that_may_help(server, code, error, requests):
    failed = {"status": "failed", "error": {"code": code, "message": "No."}}
    server.replies = [
        wire.streams([sse({"type": "response.failed", "response": failed}, True)])
    ] * 2
    with pytest.raises(ModelError) as caught:
        await OpenAI("gpt-5.5", api_base=server.url, max_retries=1).achat(HELLO)
    assert (caught.type, len(server.bodies)) == (error, requests)


async def test_a_reply_that_the_server_gave_up_on_is_no_answer(server):
    server.replies = [stream(delta(content="Hal"), finish="insufficient_system_resource")]
    with pytest.raises(ModelUnavailableError):
        await wire.llm(server.url).achat(HELLO)


@pytest.mark.parametrize("choice", ["time", "auto"])
async def test_a_required_call_that_the_server_left_in_the_text_is_read(server, choice):
    server.replies = [wire.says('{"name": "time", ', '"arguments": {"at": 1}} It is noon.')]
    message = (await wire.llm(server.url).achat(HELLO, tools=TOOLS, tool_choice=choice)).message
    calls = [call.tool_kwargs for call in message.tool_calls]
    assert (calls, bool(message.content)) == (
        ([{"at": 1}], False) if choice == "time" else ([], True)
    )
