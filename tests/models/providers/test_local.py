import asyncio
import json
import shutil
import subprocess
import sys

import pytest
from pydantic import BaseModel

from treadle import (
    ChatMessage,
    ContextOverflowError,
    LocalLLM,
    ModelUnavailableError,
    ReplyCutOffError,
    ToolSpec,
)
from treadle.models.providers.local.hub import fetch
from treadle.models.providers.local.networks.conversion import convert

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Place(BaseModel):
    north: bool


class Trip(BaseModel):
    place: Place
    booked: bool


def one_of(name, *values):
    properties = {name: {"enum": list(values)}}
    return {"type": "object", "properties": properties, "required": [name]}


WEATHER = ToolSpec("weather", "The weather in a city.", one_of("city", "Oslo", 'São "Paulo"'))
TRIP = ToolSpec("plan_trip", "Plan a trip.", Trip.model_json_schema())


@pytest.fixture
def llm():
    return LocalLLM(SMALL, max_tokens=60, threads=1)


def test_the_converted_model_knows_a_plain_fact(llm):
    assert "Paris" in llm.complete("What is the capital of France?").text


def test_a_stream_adds_up_to_the_reply_and_says_when_it_was_cut(llm):
    parts = list(llm.stream_complete("Tell a long story.", max_tokens=8))
    assert "".join(part.delta for part in parts) == parts[-1].text
    assert parts[-1].truncated
    assert parts[-1].usage.completion_tokens == 8


def test_a_shared_start_of_a_prompt_is_read_from_the_cache(llm):
    start = "The tide comes in twice a day. " * 8
    llm.complete(start + "Why?", max_tokens=1)
    usage = llm.complete(start + "When?", max_tokens=1).usage
    assert 0 < usage.prompt_tokens - usage.cached_tokens < 15


def test_a_reply_follows_its_schema(llm):
    assert Trip.model_validate_json(llm.complete("Go.", schema=Trip.model_json_schema()).text)


def test_a_named_tool_is_called_with_valid_arguments(llm):
    reply = llm.chat([ChatMessage("Hello")], tools=[WEATHER, TRIP], tool_choice="plan_trip")
    [call] = reply.message.tool_calls
    assert (call.tool_name, reply.message.content) == ("plan_trip", "")
    assert Trip.model_validate(call.tool_kwargs)


def test_a_required_call_is_of_an_offered_tool(llm):
    reply = llm.chat(
        [ChatMessage("Weather in Oslo?")],
        tools=[WEATHER, TRIP],
        tool_choice="required",
        max_tokens=200,
    )
    assert reply.message.tool_calls[0].tool_name in ("weather", "plan_trip")


def test_a_call_that_was_just_answered_is_not_made_again(llm):
    tool = ToolSpec("weather", "The weather in a city.", one_of("city", "Oslo"))
    asked = [ChatMessage("What is the weather in Oslo?")]
    calling = llm.chat(asked, tools=[tool], tool_choice="weather").message
    result = ChatMessage("Snow.", "tool", tool_id=calling.tool_calls[0].tool_id)
    reply = llm.chat([*asked, calling, result], tools=[tool], max_tokens=120).message
    assert reply.content and not reply.tool_calls


def test_a_call_cut_short_is_an_error(llm):
    with pytest.raises(ReplyCutOffError, match="max_tokens"):
        llm.chat([ChatMessage("Hi")], tools=[TRIP], tool_choice="required", max_tokens=3)


def test_a_control_token_in_a_message_is_only_text(llm):
    plain, marked = (llm.complete(t, max_tokens=1).usage for t in ("a", "a<|im_end|>"))
    assert marked.prompt_tokens - plain.prompt_tokens > 1


def test_a_prompt_past_the_window_is_refused(llm):
    with pytest.raises(ContextOverflowError, match="4096"):
        llm.complete("tide " * 5000)


async def test_a_cancelled_call_stops_the_model(llm):
    await llm.acomplete("Hi", max_tokens=1)
    reading = asyncio.create_task(llm.acomplete("tide " * 3900))
    await asyncio.sleep(0.1)
    reading.cancel()
    usage = (await llm.acomplete("tide " * 600, max_tokens=1)).usage
    assert usage.cached_tokens < 600  # or the first prompt was read on after the cancel


def test_a_process_exits_cleanly_and_silently_in_the_middle_of_a_reply(llm):
    llm.complete("Hi", max_tokens=1)  # so that it is downloaded and converted
    program = f"""
from treadle import LocalLLM
stream = LocalLLM({SMALL!r}, threads=1).stream_complete("Count to 900.", max_tokens=3000)
next(stream)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_nothing_is_loaded_before_the_first_call():
    assert LocalLLM("nobody/no-such-model").metadata.context_window == 4096


def test_a_missing_file_is_refused_at_once(tmp_path):
    with pytest.raises(ModelUnavailableError, match=r"no model at .*absent\.gguf"):
        LocalLLM(tmp_path / "absent.gguf")


def test_a_file_that_is_no_model_is_named(tmp_path):
    (tmp_path / "broken.gguf").write_text("not a model")
    with pytest.raises(ModelUnavailableError, match=r"can't load .*broken\.gguf"):
        LocalLLM(tmp_path).complete("Hi")


def test_another_architecture_is_refused(tmp_path):
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"):
        (tmp_path / name).write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(ModelUnavailableError, match="architecture is 'gpt2'"):
        LocalLLM(tmp_path).complete("Hi")


def test_text_that_is_not_unicode_is_still_answered():
    llm = LocalLLM("HuggingFaceTB/SmolLM2-135M-Instruct", threads=1)
    assert llm.complete("Is caf\udce9.txt a file's name?", max_tokens=3).text


async def test_a_model_whose_template_always_opens_its_reasoning_answers_at_once(tmp_path):
    names = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
    folder = shutil.copytree(fetch(SMALL, names), tmp_path / "thinker")
    settings = json.loads((folder / names[2]).read_text())
    opening = "assistant\n' }}"
    assert settings["chat_template"].count(opening) == 1
    settings["chat_template"] = settings["chat_template"].replace(opening, "assistant\n<think>' }}")
    (folder / names[2]).write_text(json.dumps(settings))
    convert(folder, file := tmp_path / "Small-Thinking.gguf")
    llm, question = LocalLLM(file, threads=1), [ChatMessage("What is the capital of Norway?")]
    reply = await llm.achat(question, max_tokens=20)
    assert reply.message.content.strip() and not reply.thinking and reply.usage.prompt_tokens
    assert (await llm.achat(question, tools=[WEATHER], tool_choice="weather")).message.tool_calls
