"""What is particular to Anthropic's protocol. The rest is in test_contract.py."""

import pytest
from pydantic import BaseModel

from treadle import (
    Anthropic,
    ChatMessage,
    InputError,
    ModelAuthError,
    ModelError,
    ModelUnavailableError,
    RefusalError,
    Settings,
    ToolSelection,
    ToolSpec,
    Usage,
)

from .wires import sse
from .wires.anthropic import AnthropicMessages, block, message

HELLO = [ChatMessage("Hello")]
TOOLS = [ToolSpec(name, "A tool.", {"type": "object", "properties": {}}) for name in "ab"]
wire = AnthropicMessages()


async def test_a_named_model_counts_cached_tokens_in_its_prompt(server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
    monkeypatch.setenv("ANTHROPIC_API_KEY", "from-the-environment\n")
    cache = {"cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    events = message(block(0, {"type": "text", "text": "Hi"}), "end_turn", **cache)
    server.replies = [wire.streams(events)]
    with Settings.override(llm="anthropic:claude-haiku-4-5"):
        reply = await Settings.llm.acomplete("x")
    assert reply.usage == Usage(prompt_tokens=129, cached_tokens=100, completion_tokens=2)
    assert reply.text == "Hi" and "from-the-environment" in str(server.headers[0])


def test_a_missing_key_is_refused_before_any_request(monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.delenv("ANTHROPIC_BASE_URL", raising=False)
    monkeypatch.setattr("anthropic.AsyncAnthropic", lambda **_: pytest.fail("a client was made"))
    with pytest.raises(ModelAuthError, match="set ANTHROPIC_API_KEY"):
        Anthropic("m").complete("x")


@pytest.mark.parametrize(
    ("model", "window"),
    [
        ("claude-sonnet-4-20250514", 200_000),
        ("claude-haiku-4-5-20251001", 200_000),
        ("claude-opus-4-6", 1_000_000),
        ("claude-sonnet-5-5", 1_000_000),
    ],
)
def test_the_window_follows_the_models_name(model, window):
    assert Anthropic(model).metadata.context_window == window


async def test_thinking_goes_back_in_place_and_is_dropped_if_refused(server):
    stale = wire.fails(400, "messages.1.content.0: Invalid `signature` in `thinking` block")
    server.replies = [wire.says(calls=[("a", '{"x": 1}')]), stale, wire.says("ok")]
    thinking = {"type": "enabled", "budget_tokens": 2000}
    llm = wire.llm(server.url, thinking_dict=thinking, max_tokens=100)
    asking = (await llm.achat(HELLO, tools=TOOLS)).message
    await llm.achat([*HELLO, asking, ChatMessage("7", "tool", tool_id="toolu_2")], tools=TOOLS)
    call = {"type": "tool_use", "id": "toolu_2", "name": "a", "input": {"x": 1}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "sealed"}
    first, echoed, bare = server.bodies
    assert (first["thinking"], first["max_tokens"]) == (thinking, 2100)
    assert echoed["messages"][1]["content"] == [thought, call]
    assert bare["messages"][1]["content"] == [call]


async def test_turns_alternate_with_results_first_and_no_blank_text(server):
    server.replies = [wire.says("ok")]
    calls = [ToolSelection(tool_id=name, tool_name=name) for name in "ab"]
    history = [
        *HELLO,
        ChatMessage(" ", "assistant", tool_calls=calls),
        ChatMessage("", "tool", tool_id="a"),
        ChatMessage("Hurry."),
        ChatMessage("Be brief.", "system"),
        ChatMessage("Broken", "tool", tool_id="b", is_error=True),
    ]
    await wire.llm(server.url).achat(history, tools=TOOLS)
    turns = server.bodies[0]["messages"]
    kinds = [[part["type"] for part in turn["content"]] for turn in turns]
    assert kinds == [["text"], ["tool_use"] * 2, ["tool_result", "tool_result", "text"]]
    assert (turns[2]["content"][1]["is_error"], server.bodies[0]["system"]) == (True, "Be brief.")


async def test_a_model_that_cannot_be_forced_to_call_is_asked_to(server):
    server.replies = [
        wire.fails(400, "`temperature` is deprecated for this model."),
        wire.fails(400, "Thinking may not be enabled when tool_choice forces tool use."),
        wire.says(calls=[("b", "{}")]),
    ]
    await wire.llm(server.url, temperature=0).achat(HELLO, tools=TOOLS, tool_choice="b")
    assert [body["tool_choice"]["type"] for body in server.bodies] == ["any", "any", "auto"]
    heard = wire.heard(server.bodies[2])
    assert (heard.tools, heard.temperature) == (["b"], None)
    assert heard.texts[-1] == "Reply by calling a tool: b."


async def test_a_schema_with_free_keys_is_given_in_words_not_closed(server):
    class Counts(BaseModel):
        counts: dict[str, int]

    server.replies = [wire.says("{}")]
    await wire.llm(server.url).achat(HELLO, schema=Counts.model_json_schema())
    heard = wire.heard(server.bodies[0])
    assert heard.schema is None and '"additionalProperties": {"type": "integer"}' in heard.texts[1]


async def test_an_event_of_the_wrong_shape_or_a_negative_timeout_is_a_clear_error(server):
    server.replies = [wire.streams([sse({"type": "message_start"}, True)])]
    with pytest.raises(ModelUnavailableError, match="did not send"):
        await wire.llm(server.url).achat(HELLO)
    with pytest.raises(InputError, match="positive"):
        wire.llm(server.url, timeout=-1)


async def test_an_overload_inside_the_stream_is_retried_and_a_refusal_is_not(server):
    overload = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    server.replies = [wire.streams([sse(overload, True)]), wire.streams(message([], "refusal"))]
    with pytest.raises(RefusalError):
        await wire.llm(server.url).achat(HELLO)
    assert len(server.bodies) == 2


def text(said):
    return block(0, {"type": "text", "text": ""}, {"type": "text_delta", "text": said})


async def test_a_paused_turn_goes_on_and_its_server_tools_are_sent_back(server):
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    paused = [*text("Looking. "), *block(1, search)]
    server.replies = [
        wire.streams(message(paused, "pause_turn")),
        wire.streams(message(text("Found."), "end_turn")),
    ]
    reply = await wire.llm(server.url).achat(HELLO)
    assert (reply.message.content, reply.usage.prompt_tokens) == ("Looking. Found.", 18)
    assert server.bodies[1]["messages"][-1]["content"][-1] == search


async def test_a_reply_that_failed_its_schema_is_discarded(server):
    spoiled = wire.streams(message(text("{bad"), "schema_enforcement_failed"))
    server.replies = [spoiled, wire.says("{}"), spoiled, spoiled]
    llm = wire.llm(server.url, max_retries=1)
    assert (await llm.acomplete("x")).text == "{}"
    with pytest.raises(ModelError, match="could not keep to the schema"):
        await llm.acomplete("x")


@pytest.mark.parametrize(
    "complaint",
    ["Schemas contains too many optional parameters", "The compiled grammar is too large"],
)
async def test_a_schema_that_is_too_large_goes_in_the_prompt(server, complaint):
    server.replies = [wire.fails(400, complaint), wire.says("{}")]
    await wire.llm(server.url).acomplete("x", schema={"type": "object", "properties": {}})
    assert "output_config" not in server.bodies[1] and "only JSON" in str(server.bodies[1])


async def test_a_token_in_the_environment_is_the_key(server, monkeypatch):
    monkeypatch.delenv("ANTHROPIC_API_KEY", raising=False)
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "t0ken")
    server.replies = [wire.says("ok")]
    await Anthropic("m", base_url=server.url).achat(HELLO)
    sent = server.headers[0]
    assert (sent["authorization"], sent["x-api-key"]) == ("Bearer t0ken", None)
