import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle import (
    BaseOutputParser,
    ChatMessage,
    ChatPromptTemplate,
    ContextOverflowError,
    InputError,
    PromptHelper,
    PromptTemplate,
    Settings,
)
from treadle.testing import ScriptedLLM

QA = PromptTemplate("Context: {context_str}\nQuestion: {query_str}").partial_format(
    query_str="Why?"
)


class Upper(BaseOutputParser):
    def parse(self, output):
        return output.upper()

    def format(self, query):
        return f"{query} Be brief."


def test_only_given_variables_are_filled():
    template = PromptTemplate('{a} as {"n": 1}, {b} {c}')
    assert template.template_vars == ["a", "b", "c"]
    assert template.partial_format(a="{b}").format(b=2, other=3) == '{b} as {"n": 1}, 2 {c}'
    assert template.format() == template.template


def test_a_misspelled_variable_is_an_error():
    with pytest.raises(InputError, match="Did you mean 'topic'"):
        PromptTemplate("On {topic}").format(topik="tides")


def test_a_chat_template_fills_each_message_and_stays_as_it_was():
    messages = [("system", "Be {mood}."), ChatMessage("On {topic}")]
    template = ChatPromptTemplate.from_messages(messages, output_parser=Upper())
    for mood in ("kind", "curt"):
        filled = template.format_messages(mood=mood, topic="tides")
        assert list(map(str, filled)) == [f"system: Be {mood}. Be brief.", "user: On tides"]
    assert template.format(mood="a", topic="b").endswith("user: On b\nassistant: ")


def test_predict_applies_the_prompts_parser():
    llm = ScriptedLLM(lambda messages: messages[-1].content)
    assert llm.predict(PromptTemplate("On {x}.", output_parser=Upper()), x=1) == "ON 1. BE BRIEF."


SCRIPTS = st.sampled_from(
    ["tide ", "潮汐", "ज्वार", "👩‍👩‍👧", "e" + "\u0301" * 90, "\n\n", "1.", "x"]
)
CHUNKS = st.lists(st.text() | st.builds(str.__mul__, SCRIPTS, st.integers(0, 80)), max_size=5)
TOKENIZERS = st.sampled_from([None, list, str.encode, str.split])


@settings(deadline=None, max_examples=60)
@given(CHUNKS, st.integers(180, 400), st.sampled_from([0, 0.1, 0.5]), TOKENIZERS)
def test_no_prompt_overflows_the_window_and_repacking_loses_nothing(chunks, window, ratio, count):
    helper = PromptHelper(window, 50, ratio, tokenizer=count)
    packed = helper.repack(QA, chunks)
    cut = helper.truncate(QA, chunks)
    for context in [*packed, "\n\n".join(cut)]:
        assert len((count or Settings.tokenizer)(QA.format(context_str=context))) <= window - 50
    assert all(part in chunk for part, chunk in zip(cut, chunks, strict=True))
    kept = iter("".join(packed))
    assert all(character in kept for character in "".join("".join(chunks).split()))


def test_small_chunks_are_packed_into_one():
    assert PromptHelper().repack(QA, ["a", " ", "b"]) == ["a\n\nb"]


def test_pieces_end_at_sentences_and_overlap():
    text = " ".join(f"Tide {n} turns." for n in range(200))
    first, second, *_ = PromptHelper(500, 0, 0.2, tokenizer=list).repack(QA, [text])
    assert first.endswith("turns.")
    assert second[:30] in first


def test_text_with_no_boundaries_is_counted_a_bounded_number_of_times():
    counted = []

    def tokenizer(text):
        counted.append(len(text))
        return text

    PromptHelper(tokenizer=tokenizer).repack(QA, ["潮汐" * 50_000])
    assert sum(counted) < 20 * 100_000


def test_truncating_fills_the_room_however_early_the_first_boundary_comes():
    helper = PromptHelper(200, 0, tokenizer=list)
    [prose] = helper.truncate(QA, ["Title\n\n" + "seven " * 100])
    [blob] = helper.truncate(QA, ["See. " + "x" * 600])
    assert len(prose) > 100 < len(blob)
    assert prose.endswith(" seven")


def test_a_template_can_rename_and_compute_its_variables():
    options = {
        "template_var_mappings": {"context_str": "notes"},
        "function_mappings": {"size": lambda **values: len(values["context_str"])},
    }
    text = PromptTemplate("{notes} ({size})", **options)
    chat = ChatPromptTemplate.from_messages([("user", "{notes} ({size})")], **options)
    for template in text, chat:
        assert template.template_vars == ["context_str", "size"]
        for values in {"context_str": "ebb"}, {"notes": "ebb"}:
            assert template.format_messages(**values)[0].content == "ebb (3)"


def test_a_prompts_reply_can_be_streamed_as_text():
    llm = ScriptedLLM(lambda messages: messages[-1].content)
    assert list(llm.stream(PromptTemplate("On {x} now"), x=1)) == ["On ", "1 ", "now"]


def test_a_variable_used_twice_gets_half_the_room():
    template = PromptTemplate("{text} and again {text}")
    for piece in PromptHelper(300, 0, tokenizer=list).repack(template, ["word " * 200]):
        assert len(template.format(text=piece)) <= 300


def test_a_prompt_that_leaves_no_room_is_an_error():
    with pytest.raises(ContextOverflowError, match="no room"):
        PromptHelper(260, 256).repack(QA, ["a"])
