"""What every provider does, through its own SDK: against scripted replies, then a real model.

The real model is a small one, in this process and behind llama.cpp's server. To ask a live service
instead, name its models: TREADLE_LIVE_MODELS="openai:gpt-5.5 anthropic:claude-haiku-4-5".
TREADLE_REAL_THINKER=1 puts SmolLM3 behind that server, with its thinking off and on.
"""

import asyncio
import gc
import json
import logging
import os
import re
import shutil
import socket
import traceback
from base64 import b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import date

import gguf
import pytest

from treadle import (
    AgentStream,
    ChatMessage,
    ContextOverflowError,
    FunctionAgent,
    ImageBlock,
    InputError,
    LocalLLM,
    ModelAuthError,
    ModelError,
    ModelUnavailableError,
    RateLimitError,
    ReplyCutOffError,
    Settings,
    StartEvent,
    StopEvent,
    ToolSelection,
    ToolSpec,
    Usage,
    Workflow,
    step,
)
from treadle.models.providers.local.hub import fetch
from treadle.models.providers.local.networks import conversion

from .wires import KEY, Reply, red_square, wires

WIRES = {type(wire).__name__: wire for wire in wires()}
LIVE = os.environ.get("TREADLE_LIVE_MODELS", "").split()
THINKER = bool(os.environ.get("TREADLE_REAL_THINKER"))
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
HELLO = [ChatMessage("Hello")]
CITY = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
    "required": ["city"],
}
TOOLS = [ToolSpec(name, f"The {name} in a city.", CITY) for name in ("weather", "time")]
CALLS = [("weather", '{"city": "São \\"P\\""}'), ("time", "{}")]


@pytest.fixture(params=WIRES)
def wire(request):
    return WIRES[request.param]


@pytest.fixture
def llm(wire, server):
    return wire.llm(server.url)


async def test_text_streams_in_deltas_with_usage_at_the_end(wire, server, llm):
    server.replies = [wire.says("Hi ", "yöu")]
    seen = [response async for response in await llm.astream_chat(HELLO)]
    assert [response.delta for response in seen if response.delta] == ["Hi ", "yöu"]
    assert (seen[-1].message.content, seen[-1].truncated) == ("Hi yöu", False)
    assert seen[-1].usage == Usage(prompt_tokens=9, completion_tokens=2)


async def test_an_agent_streams_reasoning_and_calls_as_they_are_written(wire, server, llm):
    def weather(city: str) -> str:
        return "Rain"

    server.replies = [wire.says(calls=[("weather", '{"city": "Oslo"}')]), wire.says("Wet.")]
    handler = FunctionAgent(llm=llm, tools=[weather]).run("Oslo?")
    pieces = [ev async for ev in handler.stream_events() if isinstance(ev, AgentStream)]
    assert "".join(ev.thinking_delta or "" for ev in pieces) == "Hm.Hm."
    assert "".join(ev.delta for ev in pieces) == str(await handler) == "Wet."
    written = [ev.tool_calls[0].tool_kwargs for ev in pieces if ev.tool_calls]
    assert written[-1] == {"city": "Oslo"}
    assert written[0] == {} or not wire.sends_arguments_as_text


async def test_a_reply_that_breaks_off_in_its_reasoning_is_asked_for_again(wire, server, llm):
    events = wire.events(["no"], (), False)
    thought = next(at for at, event in enumerate(events) if b"Hm." in event)
    server.replies = [wire.streams(events[: thought + 1], missing=9), wire.says("ok")]
    assert (await llm.acomplete("x")).text == "ok"


@pytest.mark.parametrize("sees", [True, False])
async def test_a_tools_image_goes_to_a_model_that_sees(wire, server, llm, sees):
    def photo() -> list:
        return ["The roof", ImageBlock(image=red_square())]

    refusal = [] if sees else [wire.fails(400, "This model does not support image input")]
    server.replies = [wire.says(calls=[("photo", "{}")]), *refusal, wire.says("Red.")]
    assert str(await FunctionAgent(llm=llm, tools=[photo]).run("Colour?")) == "Red."
    heard = wire.heard(server.bodies[-1])
    assert heard.images == [red_square()] * sees
    assert ("not shown" in heard.results[0][1]) != sees


async def test_an_object_written_as_json_text_is_read_and_a_root_union_is_flattened(
    wire, server, llm
):
    either = [
        {"properties": {"place": {"anyOf": [{"$ref": "#/$defs/City"}, {"type": "null"}]}}},
        {"properties": {"note": {"type": "string"}}},
    ]
    tool = ToolSpec("visit", "Go.", {"oneOf": either, "$defs": {"City": CITY}})
    written = json.dumps({"place": '{"city": "Oslo"}', "note": "[1]"})
    server.replies = [wire.says(calls=[("visit", written)])]
    [call] = (await llm.achat(HELLO, tools=[tool])).message.tool_calls
    assert call.tool_kwargs == {"place": {"city": "Oslo"}, "note": "[1]"}
    assert "'oneOf'" not in str(server.bodies[0])


async def test_a_calls_options_beat_the_models(wire, server):
    server.replies = [wire.says("a"), wire.says("b", truncated=True)]
    llm = wire.llm(server.url, temperature=0.5, max_tokens=50)
    await llm.achat([ChatMessage("Be brief.", "system"), *HELLO])
    assert (await llm.achat(HELLO, temperature=0, max_tokens=20)).truncated
    first, second = map(wire.heard, server.bodies)
    assert (first.texts, first.temperature, first.max_tokens) == (["Be brief.", "Hello"], 0.5, 50)
    assert (second.temperature, second.max_tokens) == (0, 20)


@pytest.mark.parametrize("second", WIRES.values(), ids=WIRES)
async def test_calls_made_on_one_provider_are_answered_on_any(wire, server, llm, second):
    server.replies = [wire.says("Looking.", calls=CALLS), second.says("Rain.")]
    asking = (await llm.achat(HELLO, tools=TOOLS)).message
    made = [(name, json.loads(arguments)) for name, arguments in CALLS]
    assert [(call.tool_name, call.tool_kwargs) for call in asking.tool_calls] == made

    results = [ChatMessage(f"{c.tool_name}!", "tool", tool_id=c.tool_id) for c in asking.tool_calls]
    stored = ChatMessage.model_validate_json(asking.model_dump_json())
    await second.llm(server.url).achat([*HELLO, stored, *results], tools=TOOLS)
    heard = second.heard(server.bodies[1])
    assert (heard.texts, heard.calls) == (["Hello", "Looking."], made)
    assert heard.results == [("weather", "weather!"), ("time", "time!")]
    assert second is wire or "sealed" not in str(server.bodies[1])


async def test_odd_and_repeated_call_ids_keep_their_results(wire, server, llm):
    server.replies, history = [wire.says("ok")], [*HELLO]
    for name, tool_id in ("weather", "fn.a:0"), ("time", "1"), ("weather", "1"):
        call = ToolSelection(tool_id=tool_id, tool_name=name)
        history.append(ChatMessage(role="assistant", tool_calls=[call]))
        history.append(ChatMessage(name, "tool", tool_id=tool_id))
    await llm.achat(history, tools=TOOLS)
    assert wire.heard(server.bodies[0]).results == [(n, n) for n in ("weather", "time", "weather")]


@pytest.mark.parametrize(
    ("choice", "names"), [("auto", ["weather", "time"]), ("time", ["time"]), ("none", [])]
)
async def test_tool_choice_limits_what_may_be_called(wire, server, llm, choice, names):
    server.replies = [wire.says("ok")]
    await llm.achat(HELLO, tools=TOOLS, tool_choice=choice)
    assert wire.heard(server.bodies[0]).tools == names


@pytest.mark.parametrize(
    "wire", [n for n in WIRES if WIRES[n].sends_arguments_as_text], indirect=True
)
@pytest.mark.parametrize(
    "arguments", ['{"city": ', "[1, 2]", "[" * 5000], ids=["cut", "list", "deep"]
)
async def test_malformed_arguments_are_kept_for_the_agent_to_report(wire, server, llm, arguments):
    server.replies = [wire.says(calls=[("time", arguments)])]
    [call] = (await llm.achat(HELLO, tools=TOOLS)).message.tool_calls
    assert (call.tool_name, call.malformed) == ("time", arguments)


async def test_a_schema_and_an_image_are_sent(wire, server, llm):
    server.replies = [wire.says('{"city": "Oslo"}')]
    await llm.achat([ChatMessage("Where?", blocks=[ImageBlock(image=red_square())])], schema=CITY)
    heard = wire.heard(server.bodies[0])
    assert (heard.texts, heard.images) == (["Where?"], [red_square()])
    assert heard.schema["properties"]["city"]["enum"] == ["Oslo", "Lima"]


async def test_passing_failures_are_retried_after_the_wait_asked_for(
    wire, server, llm, monkeypatch
):
    waits, sleep = [], asyncio.sleep
    monkeypatch.setattr("asyncio.sleep", lambda seconds: waits.append(seconds) or sleep(0))
    past = "Wed, 21 Oct 2015 07:28:00 GMT"
    server.replies = [wire.fails(503, "Busy", past), wire.fails(429, "Slow", "7"), wire.says("ok")]
    assert (await llm.acomplete("x")).text == "ok"
    assert [seconds for seconds in waits if seconds] == [7]


async def test_a_wait_of_an_hour_is_reported_not_sat_out(wire, server, llm):
    server.replies = [wire.fails(429, "Quota", "3600")]
    with pytest.raises(RateLimitError, match="Wait 3600 s"):
        await llm.achat(HELLO)


@pytest.mark.parametrize(
    ("status", "said", "error", "requests"),
    [
        (401, "Bad key", ModelAuthError, 1),
        (429, "Slow down", RateLimitError, 3),
        (400, "The prompt is too long", ContextOverflowError, 1),
        (404, "No such model", ModelUnavailableError, 1),
        (500, "Out of memory", ModelUnavailableError, 3),
        (400, "Odd", ModelError, 1),
    ],
)
async def test_a_failure_is_a_clear_error(wire, server, llm, status, said, error, requests):
    server.replies = [wire.fails(status, f"{said}\x1b[2J: {KEY}")] * 3
    with pytest.raises(ModelError, match=said) as caught:
        await llm.achat(HELLO)
    assert (caught.type, len(server.bodies)) == (error, requests)
    assert KEY in str(server.headers[0])
    shown = "".join(traceback.format_exception(caught.value)) + repr(vars(llm))
    assert KEY not in shown and "\x1b" not in shown


@pytest.mark.parametrize("missing", [0, 9], ids=["ended", "dropped"])
async def test_a_stream_cut_midway_is_an_error_not_half_a_reply(wire, server, llm, missing):
    server.replies = [wire.streams(wire.events(["Hal", "f"], (), False)[:-2], missing=missing)]
    with pytest.raises(ReplyCutOffError, match="midway"):
        await llm.achat(HELLO)


async def test_an_empty_reply_is_asked_for_once_more(wire, server, llm):
    server.replies = [wire.says(), wire.says("ok"), wire.says(), wire.says()]
    assert (await llm.acomplete("x")).text == "ok"
    with pytest.raises(ModelError, match="empty reply"):
        await llm.acomplete("x")


@pytest.mark.parametrize(
    ("reply", "phrase"),
    [(Reply(silent=True), "in time"), (Reply(b"<html>Welcome</html>"), "did not send")],
    ids=["silent", "web page"],
)
async def test_a_server_that_gives_no_reply_is_named(wire, server, reply, phrase):
    server.replies = [reply]
    llm = wire.llm(server.url, timeout=0.1 if reply.silent else 30, max_retries=0)
    with pytest.raises(ModelUnavailableError, match=f"{server.url}.*{phrase}"):
        await llm.achat(HELLO)


async def test_an_unreachable_server_is_named_without_its_password(wire):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ModelUnavailableError, match=f"http://{address}.* can't be reached"):
            await wire.llm(f"http://me:pw@{address}", max_retries=0).achat(HELLO)


async def test_a_password_in_the_address_is_sent_but_not_logged_or_quoted(wire, server, caplog):
    caplog.set_level(logging.DEBUG)
    token = b64encode(b"me:hunter@2").decode()
    sent = f"Bearer {KEY}" if wire is WIRES["OllamaChat"] else f"Basic {token}"  # its own header
    server.replies = [wire.fails(401, f"Wrong: hunter@2, {sent}")]
    llm = wire.llm(server.url.replace("//", "//me:hunter%402@"))
    with pytest.raises(ModelAuthError) as caught:
        await llm.achat(HELLO)
    shown = f"{caplog.text} {caught.value} {vars(llm)}"
    assert server.url in caplog.text and "hunter" not in shown and token not in shown
    assert server.headers[0].get_all("Authorization") == [sent]


def spoiled(data):
    """Copies of some JSON, each with one part of it replaced by a number."""
    yield 5
    if isinstance(data, dict):
        yield from (data | {key: bad} for key in data for bad in spoiled(data[key]))
    elif isinstance(data, list) and data:
        yield from ([bad, *data[1:]] for bad in spoiled(data[0]))


async def test_a_reply_of_any_wrong_shape_is_read_or_is_a_model_error(wire, server):
    llm, events = wire.llm(server.url, max_retries=0), wire.events(["a"], CALLS[1:], False)
    for n, event in enumerate(events):
        data = re.search(rb"\{.*\}", event)[0]
        for bad in spoiled(json.loads(data)):
            changed = event.replace(data, json.dumps(bad).encode())
            server.replies = [wire.streams([*events[:n], changed, *events[n + 1 :]])] * 2
            with suppress(ModelError):
                message = (await llm.achat(HELLO)).message
                assert message.content or message.tool_calls


async def test_a_tool_loop_written_by_hand_for_llamaindex_is_understood(wire, server, llm):
    server.replies = [wire.says("ok")]
    call = ToolSelection(tool_id="c1", tool_name="time", tool_kwargs={"day": date(2030, 1, 2)})
    result = ChatMessage(role="tool", content="Noon", additional_kwargs={"tool_call_id": "c1"})
    await llm.achat([*HELLO, ChatMessage(role="assistant", tool_calls=[call]), result], tools=TOOLS)
    heard = wire.heard(server.bodies[0])
    assert (heard.calls, heard.results) == ([("time", {"day": "2030-01-02"})], [("time", "Noon")])


async def test_a_system_prompt_leads_a_conversation_given_as_an_iterator(wire, server):
    server.replies = [wire.says("ok")]
    await wire.llm(server.url, system_prompt="Be brief.", timeout=None).achat(iter(HELLO))
    assert wire.heard(server.bodies[0]).texts == ["Be brief.", "Hello"]


async def test_text_that_is_not_unicode_is_sent_escaped_or_refused_clearly(wire, server, llm):
    server.replies = [wire.says("ok")]
    try:
        await llm.acomplete("a\udcff")
    except InputError as error:
        assert "Unicode" in str(error)
    else:
        assert wire.heard(server.bodies[0]).texts[0].startswith("a")


def test_a_wrong_argument_is_refused_at_once(wire, server):
    with pytest.raises(TypeError, match="temprature"):
        wire.llm(server.url, temprature=0)
    with pytest.raises(InputError, match="max_retries"):
        wire.llm(server.url, max_retries=-1)
    with pytest.raises(InputError, match="timeout"):
        wire.llm(server.url, timeout=-1)
    with pytest.raises(InputError, match="max_tokens"):
        wire.llm(server.url, max_tokens=0)
    with pytest.raises(InputError, match="max_tokens"):
        wire.llm(server.url).complete("x", max_tokens=-1)
    with pytest.raises(InputError, match="takes a string, not NoneType"):
        wire.llm(server.url).complete(None)


def test_one_model_serves_sync_calls_threads_and_several_loops(wire, server, llm):
    server.replies = [wire.says("o", "k")] * 12
    assert asyncio.run(llm.acomplete("x")).text == "ok"
    assert next(part for part in llm.stream_complete("x") if part.text).text == "o"
    with ThreadPoolExecutor(4) as pool:
        assert {reply.text for reply in pool.map(llm.complete, "abcdefgh")} == {"ok"}
    assert asyncio.run(llm.acomplete("x")).text == "ok"
    assert list(llm.stream_complete("x"))[-1].text == "ok"


async def test_a_dropped_model_has_its_connections_closed_by_their_loop(wire, server, recwarn):
    gc.collect()  # what other tests have left
    await asyncio.sleep(0.05)
    recwarn.clear()
    server.replies = [wire.says("ok")] * 5
    for _ in range(5):
        await wire.llm(server.url).acomplete("x")
    gc.collect()
    await asyncio.sleep(0.05)
    assert [each.message for each in recwarn if each.category is ResourceWarning] == []


async def test_a_failed_run_resumes_without_repeating_a_finished_call(wire, server, llm, tmp_path):
    def weather(city: str) -> str:
        """The weather in a city."""
        asked.append(city)
        return "Rain"

    class Forecast(Workflow):
        @step
        async def ask(self, event: StartEvent) -> StopEvent:
            return StopEvent(result=str(await FunctionAgent(tools=[weather], llm=llm).run("Oslo?")))

    asked, flow = [], Forecast(journal=tmp_path / "runs.db")
    cut = wire.streams(wire.events(["It", " r"], (), False)[:-2])
    server.replies = [wire.says(calls=[("weather", '{"city": "Oslo"}')]), cut, wire.says("Wet.")]
    with pytest.raises(ReplyCutOffError):
        await flow.run(run_id="r")
    assert await flow.resume("r") == "Wet."
    assert asked == ["Oslo"]
    assert server.bodies[1] == server.bodies[2]


@pytest.fixture(scope="module")
def gguf_file(tmp_path_factory, request):
    model = tmp_path_factory.mktemp("gguf") / "model.gguf"
    names = ["config.json", "tokenizer.json", "tokenizer_config.json"]
    if not THINKER:
        conversion.convert(fetch(SMALL, [*names, "model.safetensors"]), model)
        return model
    if (kept := request.config.cache.mkdir("gguf") / "SmolLM3.gguf").exists():
        return kept
    names += [f"model-0000{n}-of-00002.safetensors" for n in (1, 2)]
    with pytest.MonkeyPatch.context() as patch:  # treadle itself runs this model on ONNX Runtime
        patch.setattr(gguf, "GGUFWriter", lambda file, _, new=gguf.GGUFWriter: new(file, "smollm3"))
        patch.setattr(conversion, "_pre_tokenizer", lambda _: "smaug-bpe")
        folder = fetch("HuggingFaceTB/SmolLM3-3B", names)
        patch.setattr(
            conversion, "_text_config", lambda _: json.loads((folder / names[0]).read_text())
        )
        conversion.convert(folder, model)
    return shutil.move(model, kept)


@pytest.fixture(scope="module", params=["off", "on", "in-text"] if THINKER else ["off"])
def thinking(request):
    """ "in-text" is a server that leaves the reasoning in the reply, with no opening tag."""
    return request.param


@pytest.fixture(scope="module")
def llama_cpp(gguf_file, thinking):
    import xllamacpp

    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    params = xllamacpp.CommonParams()
    params.model.path = str(gguf_file)
    params.n_ctx, params.verbosity, params.api_keys = 1024, -1, [KEY]
    params.warmup = params.fit_params = params.ui = False
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = 1 + THINKER
    opening = "<think>\n" + "\n</think>\n" * (thinking == "off") if THINKER else ""
    lead = LEAD.replace("MODE", "no_think" if thinking == "off" else "think") if THINKER else ""
    params.chat_template = lead + TEMPLATE.replace("OPENING", json.dumps(opening))
    params.sampling.reasoning_budget_message = "\n\nI will answer now.\n"
    params.sampling.reasoning_budget_tokens = 25 if THINKER else -1
    if thinking == "in-text":
        params.reasoning_format = xllamacpp.common_reasoning_format.COMMON_REASONING_FORMAT_NONE
    running = xllamacpp.Server(params)
    yield running.listening_address
    del running


# These models' own templates leave tools, or their calls, out.
LEAD = """<|im_start|>system
Reasoning Mode: /MODE

You are a helpful assistant.{% if tools %} You know no weather yourself. Reply only with a call:
<tool_call>
{"name": <function-name>, "arguments": <args-json-object>}
</tool_call>{%- endif %}<|im_end|>
"""
TEMPLATE = """{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}<|im_end|>
{% endif %}{%- for message in messages %}<|im_start|>{{ message.role }}
{% if message.reasoning_content %}<think>
{{ message.reasoning_content }}
</think>
{% endif %}{{ message.content or '' }}{%- for call in message.tool_calls or [] %}<tool_call>
{"name": "{{ call.function.name }}", "arguments": {{ call.function.arguments | tojson }}}
</tool_call>{%- endfor %}<|im_end|>
{% endfor %}{%- if add_generation_prompt %}<|im_start|>assistant
{{ OPENING }}{% endif %}"""


@pytest.fixture(params=LIVE or ["local", *(n for n in WIRES if WIRES[n].llama_cpp_speaks_it)])
def real(request, thinking):
    if LIVE:
        with Settings.override(llm=request.param):
            return Settings.llm
    if request.param == "local":
        if THINKER:
            pytest.skip("the local model never thinks")
        return LocalLLM(SMALL, max_tokens=60, threads=1)
    if thinking == "in-text" and request.param != "OpenAIChat":
        pytest.skip("the other protocols have a place for reasoning")
    url = request.getfixturevalue("llama_cpp")
    return WIRES[request.param].llm(url, max_tokens=60 + 100 * THINKER, temperature=0)


async def test_real_model_streams_an_answer_and_counts_its_tokens(real, thinking):
    seen = [part async for part in await real.astream_complete("What is the capital of France?")]
    assert "Paris" in seen[-1].text and "think>" not in seen[-1].text
    assert "".join(part.delta for part in seen).endswith(seen[-1].text)
    assert thinking == "in-text" or "".join(part.delta for part in seen) == seen[-1].text
    assert LIVE or bool(seen[-1].thinking.strip()) == (thinking != "off")
    assert seen[-1].usage.prompt_tokens > 5 and seen[-1].usage.completion_tokens > 0


async def test_real_model_calls_a_tool_and_reads_its_result(real):
    example = ToolSelection(tool_id="1", tool_name="weather", tool_kwargs={"city": "Lima"})
    history = [
        ChatMessage("What is the weather in Lima?"),
        ChatMessage(role="assistant", tool_calls=[example]),
        ChatMessage("Sun", "tool", tool_id="1"),
        ChatMessage("What is the weather in Oslo?"),
    ]
    asking = (await real.achat(history, tools=TOOLS, tool_choice="weather")).message
    assert asking.tool_calls, asking.content
    call = asking.tool_calls[0]
    assert call.tool_name == "weather" and call.tool_kwargs["city"] in ("Oslo", "Lima")
    results = [ChatMessage("Snow", "tool", tool_id=call.tool_id) for call in asking.tool_calls]
    answer = await real.achat([*history, asking, *results], tools=TOOLS, tool_choice="none")
    assert answer.message.content and not answer.message.tool_calls


async def test_real_model_keeps_to_a_schema(real, request):
    if request.node.callspec.params["real"] in ("AnthropicMessages", "OpenAIResponses"):
        pytest.skip("llama.cpp's server reads a schema only in Chat Completions")
    reply = await real.acomplete("Name the capital of Norway.", schema=CITY)
    assert json.loads(reply.text)["city"] in ("Oslo", "Lima")


@pytest.mark.skipif(bool(LIVE), reason="it would cost a whole window of tokens")
async def test_real_model_refuses_a_prompt_beyond_its_window(real):
    with pytest.raises(ContextOverflowError):
        await real.acomplete("tide " * 10_000)


@pytest.mark.skipif(not LIVE, reason="the small model has no vision")
async def test_real_model_sees_an_image(real):
    question = ChatMessage("What colour is this?", blocks=[ImageBlock(image=red_square())])
    assert "red" in (await real.achat([question])).message.content.lower()
