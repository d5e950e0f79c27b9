import asyncio
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import (
    ChatPromptTemplate,
    CompactAndRefine,
    ContextOverflowError,
    InputError,
    PromptHelper,
    PromptTemplate,
    Refine,
    Settings,
    StartEvent,
    StopEvent,
    TreeSummarize,
    Workflow,
    get_response_synthesizer,
    step,
)
from treadle.testing import ScriptedLLM

from .answering import hits, sent

MODES = ["compact", "refine", "tree_summarize"]
WORDS = ["tide ", "潮汐", "прилив ", "🌊", "ज्वार ", "x", "{query_str} ", "end.\n\n"]
LONG = [f"Fact {n}. " + "The tide turns at noon. " * 8 for n in range(24)]


class Strict(ScriptedLLM):
    """Refuses a prompt that leaves no room for the reply, by a count of its own."""

    def __init__(self, reply, window, count):
        super().__init__(lambda _: reply, context_window=window)
        self.count, self.refused = count, 0

    async def generate(self, request):
        size = sum(self.count(message.content) + 4 for message in request.messages)
        if size + (request.max_tokens or self.metadata.num_output) > self.metadata.context_window:
            self.refused += 1
            raise ContextOverflowError("Too long.")
        async for chunk in super().generate(request):
            yield chunk


def text(most):
    return st.builds(lambda word, n: word * n, st.sampled_from(WORDS), st.integers(1, most))


@settings(derandomize=True, deadline=None, max_examples=90)
@given(
    mode=st.sampled_from(MODES),
    window=st.integers(900, 2500),
    texts=st.lists(text(200), min_size=1, max_size=6),
    query=text(15),
    system=text(15),
    reply=st.builds(lambda word, n: word.strip() * n, st.sampled_from(WORDS), st.integers(1, 400)),
    counts=st.sampled_from(["as estimated", "its own, told", "its own, untold"]),
)
def test_no_prompt_overflows_and_every_hit_is_read(
    mode, window, texts, query, system, reply, counts
):
    estimate = Settings.tokenizer
    count = (
        (lambda t: len(estimate(t))) if counts == "as estimated" else (lambda t: len(t.encode()))
    )
    llm = Strict(reply, window + count(query + system), count)
    if counts == "its own, told":
        llm.count_tokens = count
    marked = hits(*(f"{chr(0x391 + n)} {each}" for n, each in enumerate(texts)))
    synthesizer = get_response_synthesizer(llm, response_mode=mode, system_prompt=system)
    assert str(synthesizer.synthesize(query, marked)) == reply
    assert llm.refused == 0 or counts == "its own, untold"
    assert all(hit.text[0] in "".join(sent(llm)) for hit in marked)


@pytest.mark.parametrize("mode", MODES)
def test_a_model_that_counts_far_more_than_the_estimate_still_reads_everything(mode):
    llm = Strict("So far so good.", 1500, lambda text: 3 * len(text))
    whole = "\n".join(LONG[:6])
    response = get_response_synthesizer(llm, response_mode=mode, streaming=True).synthesize(
        "When?", hits(whole)
    )
    assert "".join(response.response_gen) == "So far so good."
    assert llm.refused
    assert set(re.findall(r"Fact (\d+)", "".join(sent(llm)))) == set("012345")


@pytest.mark.parametrize("mode", MODES)
def test_a_model_that_refuses_everything_is_given_up_on(mode):
    llm = Strict("", 1000, lambda _: 1000)
    with pytest.raises(ContextOverflowError, match="Too long"):
        get_response_synthesizer(llm, response_mode=mode).synthesize("When?", hits(*LONG[:3]))
    assert llm.refused < 50


def test_a_question_that_fills_the_window_is_refused_before_any_call():
    llm = ScriptedLLM([], context_window=600)
    with pytest.raises(ContextOverflowError, match="no room"):
        get_response_synthesizer(llm).synthesize("why " * 600, hits("Because."))


@pytest.mark.parametrize(("mode", "calls"), [("compact", 1), ("refine", 3), ("tree_summarize", 1)])
def test_hits_that_fit_take_one_call_unless_each_refines(mode, calls):
    llm = ScriptedLLM(["first", "second", "third"])
    response = get_response_synthesizer(llm, response_mode=mode).synthesize("?", hits(*"ABC"))
    assert (len(llm.requests), str(response)) == (calls, ["first", "second", "third"][calls - 1])


def test_refining_passes_the_answer_on_through_the_users_templates():
    llm = ScriptedLLM(["one", "two"])
    synthesizer = get_response_synthesizer(
        llm,
        response_mode="refine",
        text_qa_template=PromptTemplate("{context_str}|{query_str}|{tone}", tone="dry"),
        refine_template=ChatPromptTemplate(
            [("system", "{existing_answer}"), ("user", "{context_msg}|{query_str}|{json}")]
        ),
    )
    assert synthesizer.get_response("Q {context_str}", ["A {query_str}", "B"]) == "two"
    assert sent(llm) == ["A {query_str}|Q {context_str}|dry", "one\nB|Q {context_str}|{json}"]


def test_a_tree_summarizes_its_groups_at_once():
    running = most = 0

    async def reply(_):
        nonlocal running, most
        running += 1
        most = max(most, running)
        await asyncio.sleep(0.05)
        running -= 1
        return "Tides."

    llm = ScriptedLLM(reply, context_window=700)
    get_response_synthesizer(llm, response_mode="tree_summarize").synthesize("Sum up", hits(*LONG))
    assert most > 2
    assert sent(llm)[-1].count("Tides.") == len(llm.requests) - 1


def test_smaller_limits_than_the_models_are_kept_and_larger_ones_are_not():
    llm = ScriptedLLM(lambda _: "Yes.")
    with Settings.override(context_window=700, num_output=50):
        get_response_synthesizer(llm).synthesize("?", hits(*LONG))
    assert len(llm.requests) > 2
    assert {request.max_tokens for request in llm.requests} == {50}
    strict = Strict("Yes.", 700, lambda text: len(Settings.tokenizer(text)))
    get_response_synthesizer(strict, prompt_helper=PromptHelper(10**6)).synthesize("?", hits(*LONG))
    assert strict.refused == 0


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"response_mode": "tree_summarise"}, InputError, "tree_summarize"),
        ({"text_qa_template": "{context} {query_str}"}, InputError, "context_str"),
        ({"streamin": True}, TypeError, "streamin"),
    ],
)
def test_a_wrong_option_is_named(options, error, words):
    with pytest.raises(error, match=words):
        get_response_synthesizer(**options)


@pytest.mark.parametrize("mode", MODES)
def test_a_limit_on_pieces_does_not_cut_answers(mode):
    answer = "The tide turns, " * 30 + "at noon."
    llm, helper = ScriptedLLM(lambda _: answer), PromptHelper(chunk_size_limit=100)
    get_response_synthesizer(llm, response_mode=mode, prompt_helper=helper).synthesize(
        "When?", hits(*LONG[:2])
    )
    assert answer in sent(llm)[-1]


@pytest.mark.parametrize(
    ("kind", "calls", "word"),
    [(CompactAndRefine, 1, "Question"), (Refine, 2, "Question"), (TreeSummarize, 1, "Request")],
)
def test_each_named_synthesizer_has_its_mode(kind, calls, word):
    llm = ScriptedLLM(lambda _: "Noon.")
    assert kind(llm=llm).get_response("When?", ["One.", "Two."]) == "Noon."
    assert len(sent(llm)) == calls and f"{word}: When?" in sent(llm)[0]


async def test_a_stream_that_a_run_returns_is_read_after_its_end():
    class Answering(Workflow):
        @step
        async def answer(self, ev: StartEvent) -> StopEvent:
            writer = CompactAndRefine(llm=ScriptedLLM(["At noon."]), streaming=True)
            return StopEvent(result=await writer.asynthesize("When?", nodes=hits("Tides.")))

    response = await Answering().run()
    assert "".join([delta async for delta in response.async_response_gen()]) == "At noon."
