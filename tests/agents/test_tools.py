"""Functions as tools."""

import asyncio
import threading
from datetime import date
from functools import partial
from typing import Annotated

import pytest
from pydantic import BaseModel, Field

from treadle import Context, FunctionAgent, FunctionTool, InputError, ToolMetadata
from treadle.testing import ScriptedLLM, call

tool = FunctionTool.from_defaults


class Item(BaseModel):
    sku: str


def test_the_schema_comes_from_the_signature_without_the_context():
    def book(c: Context, city: Annotated[str, "note", Field(description="Where")], nights: int = 1):
        """Book a room."""

    made = tool(book)
    assert (made.metadata.get_name(), made.metadata.description) == ("book", "Book a room.")
    assert made.metadata.get_parameters_dict() == {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Where"},
            "nights": {"type": "integer", "default": 1},
        },
        "required": ["city"],
        "additionalProperties": False,
    }


def test_postponed_hints_resolve_and_any_spelling_of_the_context_is_hidden():
    def postponed(c: "Context[Missing] | None", item: "Item") -> "Missing": ...  # noqa: F821
    def bare(ctx, item): ...
    def optional(item: Item, c: Context | None = None): ...

    for fn in postponed, bare, optional:
        assert list(tool(fn).metadata.get_parameters_dict()["properties"]) == ["item"]


def test_arguments_arrive_as_their_hinted_types():
    def order(when: date, item: Item, n: int, note: str):
        return when, item, n, note

    output = tool(order).call(when="2026-03-01", item={"sku": "a"}, n="3", note=7)
    assert output.raw_output == (date(2026, 3, 1), Item(sku="a"), 3, "7")
    assert output.content == str(output.raw_output)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [({}, "n: Field required"), ({"n": "x"}, "integer"), ({"n": 1, "m": 2}, "m: Extra")],
)
def test_invalid_arguments_say_why(arguments, phrase):
    def count(n: int): ...

    with pytest.raises(InputError, match=phrase):
        tool(count)(**arguments)


def test_unusual_parameters_work():
    shared = []

    def odd(a, /, schema: str, _b: int, c: int = Field(4), into=shared, **rest):
        into.append((a, schema, _b, c, rest))

    tool(odd)(1, "s", _b="2", self=5)
    assert shared == [(1, "s", 2, 4, {"self": 5})]


def test_partials_methods_and_callable_objects_work():
    class Scale:
        async def __call__(self, n: int):
            return n * 2

        def by(self, n: int, factor: int):
            return n * factor

    tripled = tool(partial(Scale().by, factor=3))
    assert list(tripled.metadata.get_parameters_dict()["properties"]) == ["n"]
    assert (tripled.metadata.name, tripled(2).raw_output) == ("by", 6)
    assert tool(Scale())("4").raw_output == 8


def test_a_given_schema_supplies_defaults():
    class Arguments(BaseModel):
        n: int = 7

    assert tool(lambda n=1: n, name="echo", fn_schema=Arguments)().raw_output == 7


async def test_a_sync_function_runs_off_the_loop_and_async_fn_is_preferred():
    def where():
        return threading.get_ident()

    async def here():
        return threading.get_ident()

    assert (await tool(where).acall()).raw_output != threading.get_ident()
    assert (await tool(where, async_fn=here).acall()).raw_output == threading.get_ident()


def test_what_makes_no_tool_is_refused():
    def opaque(lock: threading.Thread): ...

    with pytest.raises(InputError, match="'opaque' make no JSON schema"):
        tool(opaque)
    with pytest.raises(InputError, match="name="):
        tool(lambda: 1)
    with pytest.raises(InputError, match="not 'search'"):
        tool("search")


@pytest.mark.parametrize(
    "docstring",
    [
        "Book.\n\nArgs:\n    city (str): Where\n        to stay.\n    a: No.\n    b: No.",
        "Book.\n\n:param city: Where to stay.\n:param a: No.\n:param b: No.",
        "Book.\n\nParameters\n----------\ncity : str\n    Where to stay.\na\n    No.\nb\n    No.",
    ],
)
def test_a_docstring_describes_the_arguments_that_their_hints_do_not(docstring):
    def book(city: str, a: Annotated[int, "Hinted"], b: int = Field(1, description="Field")): ...

    book.__doc__ = docstring
    properties = tool(book).metadata.get_parameters_dict()["properties"]
    assert [p["description"] for p in properties.values()] == ["Where to stay.", "Hinted", "Field"]


def test_metadata_can_be_changed_but_not_to_nonsense():
    made = tool(lambda: 1, name="one")
    assert made.spec.description == ""
    made.metadata.description = "Gives 1."
    assert made.spec.description == "Gives 1."
    with pytest.raises(InputError, match="Did you mean 'requires_approval'"):
        made.metadata.require_approval = True
    with pytest.raises(InputError, match="above 0"):
        tool(lambda: 1, name="one", timeout=0)


async def test_a_turns_sync_calls_all_run_at_once():
    everyone = threading.Barrier(16, timeout=30)

    def meet(n: int):
        return everyone.wait()

    llm = ScriptedLLM([[call("meet", n=n) for n in range(16)], "Met"])
    result = await FunctionAgent(llm=llm, tools=[meet]).run("Meet")
    assert result.tool_errors == []


async def test_the_model_is_told_of_a_timeout_and_the_other_calls_stand():
    release = threading.Event()

    async def hang():
        await asyncio.Event().wait()

    def block():
        release.wait()

    def quick():
        return "fine"

    tools = [tool(hang, timeout=0.05), tool(block, timeout=0.05), tool(quick, timeout=60)]
    llm = ScriptedLLM([[call("hang"), call("block"), call("quick")], "Sorry"])
    try:
        await FunctionAgent(llm=llm, tools=tools).run("Go")
    finally:
        release.set()
    hung, blocked, done = llm.requests[1].messages[-3:]
    assert "hang timed out after 0.05 s" in hung.content
    assert (hung.is_error, blocked.is_error, done.content) == (True, True, "fine")


async def test_a_tools_own_timeout_error_is_not_taken_for_its_limit():
    async def fetch():
        raise TimeoutError("the site is slow")

    with pytest.raises(TimeoutError, match="the site is slow"):
        await tool(fetch, timeout=60).acall()


async def test_a_model_cannot_set_what_the_program_has_filled_in():
    def lookup(db, q: str, user: str, **filters):
        return f"{db} {user} {filters}"

    class Desk:
        def find(self, **filters):
            return filters

    calls = [call("lookup", q="x", **extra) for extra in [{"user": "root"}, {"db": 1}, {"year": 2}]]
    llm = ScriptedLLM([[*calls, call("find", **{"self": 1})], "Done"])
    tools = [partial(lookup, "main", user="ada"), Desk().find]
    await FunctionAgent(llm=llm, tools=tools).run("Look")
    assert [message.content for message in llm.requests[1].messages[2:]] == [
        "Invalid arguments for lookup: user can't be set.",
        "Invalid arguments for lookup: db can't be set.",
        "main ada {'year': 2}",
        "Invalid arguments for find: self can't be set.",
    ]


def test_a_generator_is_no_tool():
    def lines():
        yield "a"

    async def pages():
        yield "a"

    for generator in (lines, pages):
        with pytest.raises(InputError, match="Return a list"):
            FunctionAgent(tools=[generator])


def test_partial_params_are_hidden_from_the_model():
    def weather(city: str, unit: str):
        return f"20 {unit} in {city}"

    made = tool(weather, partial_params={"unit": "C"})
    assert (made.spec.name, list(made.spec.parameters["properties"])) == ("weather", ["city"])
    assert str(made("Oslo")) == "20 C in Oslo"
    with pytest.raises(InputError, match=r"partial_params.*'units'"):
        tool(weather, partial_params={"units": "C"})


def test_metadata_with_no_schema_gets_the_functions():
    def double(n: int):
        return 2 * n

    metadata = ToolMetadata(name="twice", description="Doubles.")
    for made in tool(double, tool_metadata=metadata), FunctionTool(double, metadata):
        assert (made.spec.name, made(n="4").raw_output) == ("twice", 8)
    with pytest.raises(InputError, match="not both"):
        tool(double, tool_metadata=metadata, requires_approval=True)
