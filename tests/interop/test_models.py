"""LlamaIndex's language and embedding models, written as its integrations write them."""

import asyncio
import io
import threading
import time
from typing import Any

import httpx2
import openai
import pytest
from llama_index.core.base.llms import types as li
from llama_index.core.embeddings import MockEmbedding
from llama_index.core.llms import CustomLLM, MockLLM
from llama_index.core.llms.function_calling import FunctionCallingLLM
from llama_index.core.llms.llm import ToolSelection
from llama_index.core.tools import FunctionTool
from PIL import Image
from pydantic import BaseModel

import treadle
from treadle import ChatMessage, FunctionAgent, ImageBlock, ReActAgent, from_llama_index

KEY = "sk-test-0123456789"


class Completer(CustomLLM):
    """Blocking, with no chat of its own and no stream."""

    reply: Any = None

    @property
    def metadata(self):
        return li.LLMMetadata(context_window=-1, num_output=-1)

    def complete(self, prompt, formatted=False, **kwargs):
        return li.CompletionResponse(text=self.reply(prompt, **kwargs))

    def stream_complete(self, prompt, formatted=False, **kwargs):
        raise NotImplementedError


class Chatter(FunctionCallingLLM):
    """Gives `replies` in turn: each a list of blocks, a response, or an error to raise."""

    api_key: str = KEY
    replies: list[Any]
    heard: list[Any] = []  # noqa: RUF012 (pydantic copies it)

    @property
    def metadata(self):
        return li.LLMMetadata(is_chat_model=True, is_function_calling_model=True, model_name="m1")

    def chat(self, messages, **kwargs):
        self.heard.append((messages, kwargs))
        reply = self.replies.pop(0)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, li.ChatResponse):
            return reply
        usage = {"usage": {"prompt_tokens": 9, "completion_tokens": 2}}
        return li.ChatResponse(message=li.ChatMessage(role="assistant", blocks=reply), raw=usage)

    def stream_chat(self, messages, **kwargs):
        whole = self.chat(messages, **kwargs)
        for letter in whole.message.content or "":
            yield li.ChatResponse(message=li.ChatMessage(role="assistant"), delta=letter)
        yield whole.model_copy(update={"delta": ""})

    def _prepare_chat_with_tools(self, tools, chat_history=None, tool_required=False, **kwargs):
        offered = [tool.metadata.to_openai_tool()["function"] for tool in tools]
        return {"messages": chat_history, "tools": offered, "required": tool_required}

    def get_tool_calls_from_response(self, response, error_on_no_tool_call=True):
        return [ToolSelection(**each) for each in response.message.additional_kwargs.get("do", [])]

    def lacking(self, *args, **kwargs):
        raise NotImplementedError

    complete = stream_complete = achat = acomplete = astream_chat = astream_complete = lacking


def says(text, **fields):
    return li.ChatResponse(message=li.ChatMessage(text, role="assistant"), **fields)


def calls(name, arguments, id_="c1"):
    return li.ToolCallBlock(tool_call_id=id_, tool_name=name, tool_kwargs=arguments)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def test_a_completion_model_gets_prompts_in_its_own_format():
    llm = from_llama_index(
        Completer(
            reply=lambda prompt, **options: f"{prompt} {options}",
            completion_to_prompt=lambda text: f"<{text}>",
            messages_to_prompt=lambda messages: "|".join(each.content for each in messages),
            system_prompt="Be brief.",
        )
    )
    assert llm.complete("Hi", max_tokens=5).text == "Be brief.\n\n<Hi> {'max_tokens': 5}"
    conversation = [ChatMessage("A"), ChatMessage("B", "assistant"), ChatMessage("C")]
    assert llm.chat(conversation).message.content == "Be brief.|A|B|C {}"
    assert next(llm.stream_chat(conversation)).delta == "Be brief.|A|B|C {}"
    assert llm.metadata == treadle.LLMMetadata(is_chat_model=False, model_name="Completer")


def test_a_reply_streams_as_it_is_written():
    is_read = threading.Event()

    class Slow(Completer):
        def stream_complete(self, prompt, **kwargs):
            yield li.CompletionResponse(text="One")
            assert is_read.wait(20)
            yield li.CompletionResponse(text="One two")

    stream = from_llama_index(Slow()).stream_complete("Count.")
    assert next(stream).delta == "One"
    is_read.set()
    assert [(part.delta, part.text) for part in stream if part.delta] == [(" two", "One two")]


def test_a_stream_left_unread_does_not_hold_up_the_next_call():
    llm = from_llama_index(MockLLM(max_tokens=3))
    stream = llm.stream_complete("Hi")
    next(stream)
    assert llm.complete("Hi").text == "text text text"


async def test_a_blocking_model_is_called_off_the_loop_one_call_at_a_time():
    inside, threads = [], set()

    def reply(prompt):
        inside.append(prompt)
        threads.add(threading.current_thread())
        time.sleep(0.02)
        return str(len(inside)) + inside.pop()

    llm = from_llama_index(Completer(reply=reply))
    replies = await asyncio.gather(*map(llm.acomplete, "abc"))
    assert [each.text for each in replies] == ["1a", "1b", "1c"]
    assert threading.current_thread() not in threads


def test_a_model_with_only_async_methods_works():
    class OnlyAsync(Chatter):
        chat = stream_chat = Chatter.lacking

        async def astream_chat(self, messages, **kwargs):
            async def parts():
                yield says("a", delta="a")
                yield says("ab", delta="b")

            return parts()

    assert from_llama_index(OnlyAsync(replies=[])).complete("Hi").text == "ab"


async def test_an_agent_calls_tools_and_the_model_gets_its_thinking_back():
    thought = li.ThinkingBlock(content="Hm.", additional_information={"signature": "s1"})
    both = [thought, calls("add", '{"a": 1, "b": 2}'), calls("add", {"a": 3, "b": 4}, None)]
    model = Chatter(replies=[both, [li.TextBlock(text="Ten")]])
    handler = FunctionAgent(tools=[add], llm=from_llama_index(model)).run("Sum them.")
    events = [event async for event in handler.stream_events()]
    assert str(await handler) == "Ten"
    assert [each.delta for each in events if isinstance(each, treadle.AgentStream)] == ["", *"Ten"]

    (tool,) = model.heard[0][1]["tools"]
    assert (tool["name"], tool["parameters"]["required"]) == ("add", ["a", "b"])
    *_, reply, three, seven = model.heard[1][0]
    assert reply.blocks[0] == thought
    assert [(each.role, each.content) for each in (three, seven)] == [("tool", "3"), ("tool", "7")]
    answered = [each.additional_kwargs["tool_call_id"] for each in (three, seven)]
    assert answered == [block.tool_call_id for block in reply.blocks[1:]]
    assert all(answered)


async def test_tool_calls_in_an_integrations_own_form_are_read_and_given_back():
    own = {"do": [{"tool_id": "c1", "tool_name": "add", "tool_kwargs": {"a": 1, "b": 2}}]}
    asks = li.ChatResponse(message=li.ChatMessage(role="assistant", additional_kwargs=own))
    model = Chatter(replies=[asks, says("Three")])
    await FunctionAgent(tools=[add], llm=from_llama_index(model)).run("Sum them.")
    *_, reply, result = model.heard[1][0]
    assert (reply.additional_kwargs, result.content) == (own, "3")


def test_arguments_that_were_cut_off_are_not_guessed():
    llm = from_llama_index(Chatter(replies=[[calls("add", '{"a": 1, "b": 2')]]))
    tool = treadle.FunctionTool.from_defaults(add)
    reply = llm.chat_with_tools([tool], "Sum.", tool_choice="add")
    assert reply.message.tool_calls[0].malformed == '{"a": 1, "b": 2'
    assert llm.heard[0][1]["required"]


async def test_a_model_without_tool_calls_drives_a_react_agent_and_structured_output():
    class Sum(BaseModel):
        total: int

    steps = ['Thought: t\nAction: add\nAction Input: {"a": 1, "b": 2}', "Thought: t\nAnswer: 3"]
    replies = iter([*steps, '{"total": 3}'])
    llm = from_llama_index(Completer(reply=lambda prompt, **_: next(replies)))
    assert str(await ReActAgent(tools=[add], llm=llm).run("1+2?")) == "3"
    assert await llm.astructured_predict(Sum, treadle.PromptTemplate("1+2?")) == Sum(total=3)
    with pytest.raises(treadle.InputError, match="ReActAgent"):
        await llm.achat_with_tools([treadle.FunctionTool.from_defaults(add)], "1+2?")


def test_images_and_messages_cross_both_ways():
    Image.new("RGB", (4, 4)).save(file := io.BytesIO(), "PNG")
    model = Chatter(replies=[says("Black.")])
    from_llama_index(model).chat([ChatMessage("What?", blocks=[ImageBlock(image=file.getvalue())])])
    (sent,) = model.heard[0][0]
    assert sent.blocks[1].resolve_image().read() == file.getvalue()
    back = from_llama_index(sent)
    assert (back.content, back.images[0].image) == ("What?", file.getvalue())


@pytest.mark.parametrize(
    "fields",
    [
        {
            "raw": {
                "usage": {"prompt_tokens": 9, "completion_tokens": 2},
                "choices": [{"finish_reason": "length"}],
            }
        },
        {"raw": {"usage": {"input_tokens": 9, "output_tokens": 2}, "stop_reason": "max_tokens"}},
        {
            "raw": {"stopReason": "max_tokens"},
            "additional_kwargs": {"prompt_tokens": 9, "completion_tokens": 2},
        },
    ],
)
def test_usage_and_a_cut_off_are_read_where_providers_put_them(fields):
    llm = from_llama_index(Chatter(replies=[says("Hi", **fields), says('"stop_reason": "length"')]))
    reply = llm.complete("Hi")
    assert (reply.usage, reply.truncated) == (
        treadle.Usage(prompt_tokens=9, completion_tokens=2),
        True,
    )
    assert not llm.complete("Hi").truncated


def refusal(status, message=f"No, {KEY}"):
    response = httpx2.Response(status, request=httpx2.Request("POST", "http://127.0.0.1"))
    return openai.APIStatusError(message, response=response, body={"message": message})


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (refusal(401), treadle.ModelAuthError),
        (refusal(429), treadle.RateLimitError),
        (refusal(400, "maximum context length is 8"), treadle.ContextOverflowError),
        (refusal(400), treadle.ModelError),
        (refusal(503), treadle.ModelUnavailableError),
        (httpx2.ConnectError("refused"), treadle.ModelUnavailableError),
        (KeyError("a bug"), KeyError),
        (KeyError(KEY), RuntimeError),
    ],
)
def test_failures_become_treadles_errors_without_the_key(error, kind):
    with pytest.raises(kind) as raised:
        from_llama_index(Chatter(replies=[error])).complete("Hi")
    assert raised.type is kind
    assert KEY not in str(raised.value)


async def test_a_resumed_run_repeats_no_call_and_its_journal_holds_no_key(tmp_path):
    charged = []

    class Shop:
        api_key = "shop-key-0123456789"

        def charge(self, amount: int) -> str:
            charged.append(amount)
            return "paid"

        def look(self) -> str:
            raise ValueError(f"404 for /look?key={self.api_key}")

    def agent(*replies):
        tools = [FunctionTool.from_defaults(each) for each in (Shop().charge, Shop().look)]
        llm = from_llama_index(Chatter(replies=list(replies)))
        return FunctionAgent(tools=from_llama_index(tools), llm=llm, journal=tmp_path / "runs.db")

    both = [calls("charge", {"amount": 5}), calls("look", {}, "c2")]
    with pytest.raises(treadle.ModelAuthError):
        await agent(both, refusal(401)).run("Pay.", run_id="r")
    resumed = agent(says("Done", raw={"request": {"x-api-key": KEY}}))
    assert str(await resumed.resume("r")) == "Done"
    assert charged == [5]
    heard = [each.content for each in resumed.llm.heard[0][0][-2:]]
    assert heard == ["paid", "look raised RuntimeError: ValueError: 404 for /look?key=[key]"]
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("runs.db*"))
    assert b"paid" in stored
    assert b"0123456789" not in stored


async def test_calls_in_a_step_are_replayed(tmp_path):
    asked, charged = [], []
    llm = from_llama_index(Completer(reply=lambda prompt: asked.append(prompt) or "Five"))
    tool = from_llama_index(FunctionTool.from_defaults(lambda what: charged.append(what), "charge"))

    class Flow(treadle.Workflow):
        @treadle.step
        async def pay(self, ctx: treadle.Context, ev: treadle.StartEvent) -> treadle.StopEvent:
            price = (await llm.acomplete("How much?")).text
            await tool.acall(price)
            if not paid.is_set():
                paid.set()
                await asyncio.Event().wait()
            return treadle.StopEvent(result=price)

    paid = asyncio.Event()
    handler = Flow().run()
    await paid.wait()
    saved = handler.ctx.to_dict()
    await handler.cancel_run()
    assert await (flow := Flow()).run(ctx=treadle.Context.from_dict(flow, saved)) == "Five"
    assert (asked, charged) == (["How much?"], ["Five"])


def test_the_originals_attributes_are_read_and_set_but_never_shown():
    llm = from_llama_index(model := Chatter(replies=[]))
    llm.system_prompt = "Be brief."
    assert (model.system_prompt, llm.class_name()) == ("Be brief.", model.class_name())
    assert repr(llm) == "from_llama_index(Chatter(...))"
    with pytest.raises(AttributeError, match="nothing"):
        _ = llm.nothing


async def test_an_embedding_model_keeps_its_name_batches_and_two_kinds_of_vector():
    class Sided(MockEmbedding):
        def _get_query_embedding(self, query):
            if not query:
                raise refusal(429)
            return [1, 0]

    model = from_llama_index(Sided(2, embed_batch_size=3, model_name="sided"))
    assert (model.model_name, model.embed_batch_size, model.embed_dim) == ("sided", 3, 2)
    assert await model.aget_query_embedding("q") == [1.0, 0.0]
    assert model.get_text_embedding_batch(["a"] * 4) == [[0.5, 0.5]] * 4
    with pytest.raises(treadle.RateLimitError):
        model.get_query_embedding("")
