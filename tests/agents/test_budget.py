"""What an agent sends fits its model's window, as a real tokenizer counts it."""

import json
from dataclasses import asdict

import pytest
from pydantic import BaseModel

from treadle import AgentWorkflow, ChatMessage, FunctionAgent, Memory, ReActAgent, Settings
from treadle.testing import ScriptedLLM, call

WINDOW, REPLY = 4096, 256
TEXTS = {
    "figures": " ".join(f"{n * 7919 % 1000},{n % 10}.{n % 7}" for n in range(60)),
    "hashes": " ".join(f"{n**9 * 2654435761 % 16**12:012x}" for n in range(40)),
    "chinese": "潮汐是由月球和太陽的引力造成的，漲落有其規律。" * 8,
    "georgian": "მოქცევას მთვარისა და მზის მიზიდულობა იწვევს. " * 4,
    "hindi": "ज्वार चंद्रमा और सूर्य के खिंचाव से आता है। " * 4,
    "emoji": "🌊🌒🦀🐚" * 30,
    "english": "The tide is raised by the pull of the moon and the sun. " * 8,
}
each_text = pytest.mark.parametrize("text", TEXTS.values(), ids=TEXTS)


@pytest.fixture(scope="module")
def tokenize():
    """OpenAI's cl100k, whose vocabulary comes with LlamaIndex."""
    return pytest.importorskip("llama_index.core.utils").get_tokenizer()


@pytest.fixture(params=["estimated", "counted by the model"])
def model(request, tokenize):
    def make(script):
        llm = ScriptedLLM(script, context_window=WINDOW)
        if request.param != "estimated":
            llm.count_tokens = lambda text: len(tokenize(text))
        return llm

    return make


def largest(llm, tokenize):
    """The tokens of the largest request, with its tools and calls as JSON."""

    def tokens(request):
        calls = [each.model_dump() for m in request.messages for each in m.tool_calls]
        parts = [json.dumps(p, ensure_ascii=False) for p in (*calls, *map(asdict, request.tools))]
        parts += [message.content for message in request.messages]
        return sum(len(tokenize(part)) + 4 for part in parts)

    return max(map(tokens, llm.requests))


def chat(text, rounds=60):
    return [ChatMessage(text, role) for role in ["user", "assistant"] * rounds]


@each_text
@pytest.mark.parametrize("kind", [FunctionAgent, ReActAgent])
async def test_tool_results_fit_whether_many_or_large(model, tokenize, kind, text):
    def read(copies: int):
        return text * copies

    calls = [call("read", copies=1)] * 12 + [[call("read", copies=n) for n in (200, 1, 90)]]
    llm = model([*calls, call("read", copies=2), "Done"])
    await kind(llm=llm, tools=[read], system_prompt=text).run("Read it all")
    assert WINDOW / 4 < largest(llm, tokenize) <= WINDOW - REPLY


@each_text
async def test_a_long_conversation_fits_in_a_turn_and_in_a_structured_answer(model, tokenize, text):
    class Summary(BaseModel):
        words: str

    llm = model(["Tides.", '{"words": "Tides."}'])
    await FunctionAgent(llm=llm, output_cls=Summary).run("Sum it up", chat(text))
    assert WINDOW / 4 < largest(llm, tokenize) <= WINDOW - REPLY


@each_text
def test_a_memory_keeps_within_its_limit(tokenize, text):
    kept = Memory.from_defaults(chat_history=chat(text), token_limit=3000).get()
    assert sum(len(tokenize(message.content)) for message in kept) <= 3000


async def test_an_agent_follows_the_settings_that_a_query_engine_does():
    llm = ScriptedLLM(["Yes"])
    with Settings.override(context_window=1000, tokenizer=list):
        await FunctionAgent(llm=llm).run("Well?", chat("x" * 100))
    assert len(llm.requests[0].messages) == 7


async def test_each_member_of_a_team_counts_with_its_own_models_tokenizer():
    words = ScriptedLLM([call("handoff", to_agent="B")], context_window=2000)
    letters = ScriptedLLM(["Done"], context_window=2000)
    words.count_tokens, letters.count_tokens = (lambda text: len(text.split())), len
    agents = [FunctionAgent("A", llm=words), FunctionAgent("B", llm=letters)]
    await AgentWorkflow(agents, root_agent="A").run("Go", chat("x" * 100, 40))
    assert len(words.requests[0].messages) == 81
    assert sum(len(message.content) for message in letters.requests[0].messages) < 2000 - REPLY


@pytest.mark.parametrize("is_journalled", [False, True])
async def test_a_turn_counts_only_what_is_new(tmp_path, is_journalled):
    def read():
        return "word " * 20

    counted, totals = [], []

    def reply(messages):
        totals.append(sum(counted))
        counted.clear()
        return call("read") if len(totals) < 100 else "Done"

    llm = ScriptedLLM(reply, context_window=WINDOW)
    llm.count_tokens = lambda text: counted.append(len(text)) or len(text)
    journal = tmp_path / "runs.db" if is_journalled else None
    agent = FunctionAgent(llm=llm, tools=[read], journal=journal)
    await agent.run("Read", chat("word " * 20, 500), max_iterations=100)
    assert totals[0] < 2 * WINDOW
    assert max(totals[1:]) < 300
