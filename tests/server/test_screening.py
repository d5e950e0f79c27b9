"""Large input: a quick refusal if it is wrong, and no refusal if it is right."""

from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, RootModel

from treadle import ChatMessage, StartEvent, StopEvent, Workflow, WorkflowServer, step

from .shop import calling, run


class Cat(BaseModel):
    model_config = ConfigDict(validate_by_name=True)
    kind: Literal["cat"]
    lives: list[int] = Field(default_factory=list, alias="Lives")
    kittens: list["Cat"] = []


class Dog(BaseModel):
    kind: Literal["dog"]


@dataclass
class Point:
    x: int


class Bulk(StartEvent):
    numbers: list[int] = Field(default_factory=list)
    scores: dict[str, float] | None = None
    pets: list[Annotated[Cat | Dog, Field(discriminator="kind")]] = Field(default_factory=list)
    ordered: Annotated[set[int], AfterValidator(sorted)] | None = None
    words: Annotated[list[str], BeforeValidator(str.split)] | None = None
    messages: list[ChatMessage] | None = None
    points: list[Point] | None = None
    wrapped: RootModel[list[int]] | None = None


class Sum(Workflow):
    @step
    async def add(self, ev: Bulk) -> StopEvent:
        return StopEvent(sum(ev.numbers))


@pytest.fixture
async def http():
    server = WorkflowServer()
    server.add_workflow("sum", Sum())
    async with calling(server) as client:
        yield client


@pytest.mark.parametrize(
    ("given", "place"),
    [
        ({"numbers": [1] * 2000 + ["x"] * 20_000}, "numbers.2000"),
        ({"scores": dict.fromkeys(map(str, range(20_000)), "x")}, "scores.0"),
        ({"pets": [{"kind": "cat", "Lives": ["x"] * 20_000}]}, "pets.0.cat.Lives.0"),
        ({"ordered": ["x"] * 20_000}, "ordered.0"),
        ({"messages": [1] * 20_000}, "messages.0"),
        ({"points": [{"x": "x"}] * 20_000}, "points.0.x"),
        ({"wrapped": ["x"] * 20_000}, "wrapped.0"),
    ],
)
async def test_only_the_first_of_many_bad_items_is_looked_at(http, given, place):
    reply = await http.post("/workflows/sum/runs", json={"input": given})
    [problem] = reply.json()["detail"]
    assert (reply.status_code, ".".join(map(str, problem["loc"]))) == (422, f"body.input.{place}")


async def test_large_input_that_fits_is_taken(http):
    given = {
        "numbers": ["1"] * 2000,
        "pets": [{"kind": "cat", "lives": [9], "kittens": [{"kind": "cat"}]}, {"kind": "dog"}],
        "ordered": [2, 1],
        "words": "split here",
        "messages": [{"content": "Hello"}],
        "points": [{"x": 1}],
        "wrapped": [1],
    }
    assert (await run(http, "sum", **given))["result"] == 2000
