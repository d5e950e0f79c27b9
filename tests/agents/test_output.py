"""Answers as objects."""

from datetime import date

import pytest
from pydantic import BaseModel, Field

from treadle import AgentWorkflow, FunctionAgent, InputError, ReActAgent, StructuredOutputError
from treadle.testing import ScriptedLLM, call

GOOD, BAD = '{"heightCm": 120, "day": "2026-03-01"}', '{"heightCm": "high", "day": "2026-03-01"}'


class Tide(BaseModel):
    height: int = Field(alias="heightCm")
    day: date


TIDE = Tide(heightCm=120, day=date(2026, 3, 1))


async def test_an_invalid_object_is_asked_for_again_with_the_error():
    def gauge():
        return "120 cm"

    llm = ScriptedLLM([call("gauge"), "High.", BAD, GOOD])
    result = await FunctionAgent(llm=llm, tools=[gauge], output_cls=Tide).run("How high?")
    assert (str(result), result.get_pydantic_model(Tide)) == ("High.", TIDE)
    assert result.structured_response == {"heightCm": 120, "day": TIDE.day}
    assert "120 cm" in str(llm.requests[2].messages)
    assert "heightCm: Input should be a valid integer" in llm.requests[3].messages[-1].content
    assert result.usage.completion_tokens == 1 + 1 + 4 + 4


async def test_the_last_error_holds_the_reply_and_the_run_can_be_resumed(tmp_path):
    llm = ScriptedLLM(["High.", BAD, BAD, "No idea", GOOD])
    agent = FunctionAgent(llm=llm, output_cls=Tide, journal=tmp_path / "runs.db")
    with pytest.raises(StructuredOutputError) as failure:
        await agent.run("How high?", run_id="r")
    assert failure.value.raw == "No idea"
    assert (await agent.resume("r")).get_pydantic_model(Tide) == TIDE
    stored = await agent.resume("r")
    assert (stored.get_pydantic_model(Tide), stored.usage.completion_tokens) == (TIDE, 15)


@pytest.mark.parametrize(("own", "teams"), [(Tide, None), (None, Tide), (BaseModel, Tide)])
async def test_an_answer_that_is_the_object_costs_no_further_call(own, teams):
    agent = ReActAgent(llm=ScriptedLLM([f"Answer: {GOOD}"]), output_cls=own)
    result = await AgentWorkflow([agent], output_cls=teams).run("How high?")
    assert result.get_pydantic_model(Tide) == TIDE


async def test_with_no_class_there_is_no_object():
    assert (await FunctionAgent(llm=ScriptedLLM([GOOD])).run("?")).get_pydantic_model(Tide) is None
    with pytest.raises(InputError, match="output_cls"):
        FunctionAgent(output_cls=dict)


async def test_a_function_can_make_the_structured_response_with_no_model_call():
    def structure(messages):
        return {"heightCm": messages[-1].content, "day": "2026-03-01"}

    agent = FunctionAgent(llm=ScriptedLLM(["120"]), structured_output_fn=structure)
    assert (await agent.run("How high?")).get_pydantic_model(Tide) == TIDE
