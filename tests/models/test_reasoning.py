"""Reasoning that a model writes into its text is never taken for its reply."""

import pytest

from treadle import (
    LLM,
    Answerer,
    Document,
    LLMMetadata,
    ReActAgent,
    ReplyChunk,
    ReplyCutOffError,
    SummaryIndex,
)


class Writes(LLM):
    """Each of its replies, a few characters at a time."""

    def __init__(self, *replies, step=1, name="m", truncated=False):
        self.replies, self.step, self.truncated = list(replies), step, truncated
        self.name = name

    @property
    def metadata(self):
        return LLMMetadata(model_name=self.name)

    async def generate(self, request):
        text = self.replies.pop(0)
        for at in range(0, len(text), self.step):
            yield ReplyChunk(text[at : at + self.step])
        yield ReplyChunk(truncated=self.truncated)


@pytest.mark.parametrize("step", [1, 3, 100])
@pytest.mark.parametrize(
    ("written", "thinking", "reply"),
    [
        ("\n<think>Hm < 3</think>\n\nYes", "Hm < 3", "Yes"),
        ("Hm</think>\nYes", "Hm", "Yes"),
        ("<think>Hm</think>It ends at </think>.", "Hm", "It ends at </think>."),
        ("Put it in <think> and </think>.", "", "Put it in <think> and </think>."),
        ("End with `</think>`.", "", "End with `</think>`."),
        ("It ends at the </think> tag.", "", "It ends at the </think> tag."),
        ('{"a": "b </think> C"}', "", '{"a": "b </think> C"}'),
        ("The </think> tag? Hm. </think> Yes", "The </think> tag? Hm. ", "Yes"),
        ("<th", "", "<th"),
        (" 1 </thi", "", " 1 </thi"),
    ],
)
def test_it_is_split_off_however_the_stream_is_cut(written, thinking, reply, step):
    response = Writes(written, step=step).complete("x")
    assert (response.thinking, response.text) == (thinking, reply)


def test_a_tag_that_is_quoted_from_the_prompt_is_text():
    assert (
        Writes("It says </think> there.").complete("A </think>").text == "It says </think> there."
    )


def test_a_model_that_is_known_to_begin_in_its_reasoning_streams_none_of_it_as_text():
    def streamed(llm):
        return "".join(part.delta for part in llm.stream_complete("x"))

    assert streamed(Writes("Hm</think>Yes", name="DeepSeek-R1-Distill")) == "Yes"
    llm = Writes("Hm</think>One", "Hm</think>Two", "Three")
    assert llm.complete("x").text == "One"
    assert [streamed(llm), streamed(llm)] == ["Two", "Three"]


def test_reasoning_that_is_cut_off_is_no_reply():
    with pytest.raises(ReplyCutOffError):
        Writes("<think>Perhaps 4", truncated=True).complete("x")


async def test_a_tool_that_the_model_decided_against_is_not_run():
    def wipe() -> str:
        raise AssertionError

    llm = Writes("Action: wipe\nAction Input: {}\nNo, wait.</think>Answer: Kept.")
    result = await ReActAgent(llm=llm, tools=[wipe]).run("Tidy up.")
    assert (str(result), result.tool_calls) == ("Kept.", [])


@pytest.mark.parametrize("streaming", [False, True])
def test_a_query_engines_answer_has_none_of_it(streaming):
    index = SummaryIndex.from_documents([Document(text="It is 4.")])
    engine = index.as_query_engine(llm=Writes("Maybe 5</think>4"), streaming=streaming)
    assert str(engine.query("What is it?")) == "4"


async def test_a_guided_model_that_must_think_is_given_the_tokens():
    class Ponders(Writes):
        async def generate(self, request):
            is_cut = (request.max_tokens or 1000) < 100
            yield ReplyChunk("<think>Hm" + "</think>fact" * (not is_cut), truncated=is_cut)

    assert await Answerer(Ponders(), guided=True).kind("Where is it?") == "fact"
