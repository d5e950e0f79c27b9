"""The calls that every model derives from its one method, and how models are named."""

import asyncio
import threading

import pytest

from treadle import (
    LLM,
    CallbackManager,
    ChatMessage,
    FunctionTool,
    InputError,
    LLMMetadata,
    MessageRole,
    MockEmbedding,
    ModelError,
    OpenAI,
    ReplyChunk,
    Settings,
    TokenCountingHandler,
    Usage,
)
from treadle.testing import ScriptedLLM, call


def test_a_message_round_trips_through_json():
    message = ChatMessage("Hi", role="assistant", tool_calls=[call("a", x=1)])
    assert ChatMessage.model_validate_json(message.model_dump_json()) == message
    assert (message.role, message.content) == (MessageRole.ASSISTANT, "Hi")
    assert str(message) == "assistant: Hi"


def test_misspelled_keywords_are_errors():
    with pytest.raises(ValueError, match="contnet"):
        ChatMessage(contnet="Hi")
    with pytest.raises(TypeError, match="max_token"):
        ScriptedLLM(["a"]).complete("x", max_token=3)


async def test_every_form_gives_the_same_reply_even_inside_a_running_loop():
    llm, asked = (
        ScriptedLLM(lambda messages: f"You said {messages[-1].content}"),
        [ChatMessage("x")],
    )
    replies = [
        llm.chat(asked).message.content,
        (await llm.achat(asked)).message.content,
        llm.complete("x").text,
        str(await llm.acomplete("x")),
        "".join(r.delta for r in llm.stream_chat(asked)),
        "".join([r.delta async for r in await llm.astream_chat(asked)]),
    ]
    assert replies == ["You said x"] * 6
    so_far = ["You ", "You said ", "You said x"]
    assert [r.text for r in llm.stream_complete("x")] == so_far
    assert [r.text async for r in await llm.astream_complete("x")] == so_far


def test_tools_are_offered_but_not_called():
    def search(q: str):
        pytest.fail("called")

    llm = ScriptedLLM([[call("search", q="a"), call("search", q="b")], "No."])
    tools = [FunctionTool.from_defaults(search)]
    first, second = llm.get_tool_calls_from_response(llm.chat_with_tools(tools, "Find"))
    assert (first.tool_kwargs, second.tool_kwargs) == ({"q": "a"}, {"q": "b"})
    assert first.tool_id != second.tool_id
    assert [tool.name for tool in llm.requests[0].tools] == ["search"]
    response = list(llm.stream_chat_with_tools(tools, "Find"))[-1]
    assert llm.get_tool_calls_from_response(response, error_on_no_tool_call=False) == []
    with pytest.raises(ModelError, match="called no tool"):
        llm.get_tool_calls_from_response(response)
    with pytest.raises(InputError, match="Did you mean 'search'"):
        llm.chat_with_tools(tools, "Find", tool_choice="serch")


def test_an_empty_reply_is_asked_for_once_more():
    response = ScriptedLLM(["", "Here."]).complete("x")
    assert (response.text, response.usage) == ("Here.", Usage(prompt_tokens=2, completion_tokens=2))
    with pytest.raises(ModelError, match="empty reply"):
        ScriptedLLM(["", ""]).complete("x")


def test_leaving_a_sync_stream_stops_the_provider():
    stopped = threading.Event()

    class Endless(LLM):
        metadata = LLMMetadata()

        async def generate(self, request):
            try:
                yield ReplyChunk("a")
                await asyncio.Event().wait()
            finally:
                stopped.set()

    stream = Endless().stream_complete("x")
    assert next(stream).text == "a"
    stream.close()
    assert stopped.wait(10)


def test_errors_reach_the_reader_of_a_sync_stream():
    with pytest.raises(InputError, match="script ends after 0"):
        list(ScriptedLLM([]).stream_complete("x"))


@pytest.mark.parametrize("messages", ["Hello", [], [{"role": "user"}]])
def test_chat_needs_messages(messages):
    with pytest.raises(InputError):
        ScriptedLLM(["a"]).chat(messages)


@pytest.mark.parametrize(
    ("name", "phrase"),
    [
        ("opnai:m", "Did you mean 'openai'"),
        ("gpt-4", "openai:NAME"),
        ("openai:", "NAME"),
        (3, "int"),
    ],
)
def test_an_unknown_model_is_a_clear_error(name, phrase):
    with Settings.override(llm=name), pytest.raises(InputError, match=phrase):
        Settings.llm.complete("x")


def test_the_environment_names_the_default_model(monkeypatch):
    monkeypatch.setenv("TREADLE_MODEL", "openai:some-model")
    with Settings.override(llm=None):
        assert Settings.llm.metadata.model_name == "some-model"


def test_a_key_alone_selects_no_remote_model(monkeypatch):
    monkeypatch.delenv("TREADLE_MODEL", raising=False)
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    with Settings.override(llm=None):
        assert "SmolLM3-3B" in Settings.llm.metadata.model_name


def test_predict_and_call_makes_the_calls_of_one_reply():
    tools = [FunctionTool.from_defaults(lambda n: 2 * n, "double")]
    both = [call("double", n=1), call("double", n=2)]
    llm = ScriptedLLM([both, both, "None needed.", [call("double", n=1), call("halve")]])
    result = llm.predict_and_call(tools, "Go", tool_required=True)
    assert (str(result), [out.raw_output for out in result.sources]) == ("2\n\n4", [2, 4])
    assert llm.requests[0].tool_choice == "required"
    assert llm.predict_and_call(tools, "Go", allow_parallel_tool_calls=False).response == "2"
    assert str(llm.predict_and_call(tools, "Go", error_on_no_tool_call=False)) == "None needed."
    with pytest.raises(ModelError, match="'halve'"):
        llm.predict_and_call(tools, "Go")


def test_a_models_own_callback_manager_hears_only_that_model():
    counter = TokenCountingHandler()
    manager = CallbackManager([counter])
    heard, embedder = ScriptedLLM(["One"]), MockEmbedding(4)
    heard.callback_manager = embedder.callback_manager = manager
    for llm in heard, ScriptedLLM(["Two"]):
        llm.complete("Count")
    embedder.get_text_embedding("a b")
    assert (len(counter.llm_token_counts), counter.total_embedding_token_count) == (1, 2)
    assert OpenAI(callback_manager=manager).callback_manager is manager
