"""The codec: values come back equal and of the same types, and stored data names no code to run."""

import enum
import json
import sys
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PureWindowsPath
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import uuid4
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, Field, HttpUrl, RootModel, field_validator

from treadle import (
    ChatMessage,
    ChatResponse,
    ContextSerdeError,
    Event,
    Memory,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.journal.codec import MAX_DEPTH, dumps, fingerprint, loads

T = TypeVar("T")


class Colour(enum.Enum):
    RED = (255, 0, 0)


class Level(enum.IntEnum):
    HIGH = 2


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Point(NamedTuple):
    x: int
    y: Any


@dataclass(frozen=True, slots=True)
class Frozen:
    name: str
    tags: list = field(default_factory=list)


class Order(BaseModel):
    sku: int = Field(alias="SKU")
    anything: Any = None

    @field_validator("sku")
    @classmethod
    def not_idempotent(cls, sku):
        return sku + 1


class Swapped(BaseModel):
    a: int = Field(alias="b")
    b: int = Field(alias="a")


class Box(BaseModel, Generic[T]):
    item: T


class Numbers(RootModel[list[int]]):
    pass


class Link(BaseModel):
    url: HttpUrl


class Private(Event):
    _attempts: int = 0


def again(value):
    return loads(dumps(value))


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 10**100, -0.0, float("nan"), float("-inf"), 1j, Decimal("1.10"), uuid4()),
        *("\x00 \ud800 é 🙂", b"\xff", bytearray(b"a"), Path("a/b"), PureWindowsPath("c:/a")),
        *(date(2020, 2, 29), time(1, 2, 3, 4, UTC), timedelta(-1, 2, 3), datetime(2020, 1, 1)),
        datetime(2021, 10, 31, 2, 30, fold=1, tzinfo=ZoneInfo("Europe/Paris")),
        *((), (1, [2, (3,)]), {1}, frozenset({(1, 2)}), deque([1], 3), range(1, 9, 2)),
        *({1: "a", "1": "b", None: 0, (1, 2): 3}, {"$": "tuple", "v": [1]}, {"b": 1, "a": 2}),
        *(OrderedDict(a=1), Counter("aab"), defaultdict(list, a=[1])),
        *(Colour.RED, Level.HIGH, Access.READ | Access.WRITE, Point(1, {2}), Frozen("a", [(1,)])),
        *(Order(SKU=1, anything=Order(SKU=2)), Swapped(a=1, b=2), Box[int](item=1), Numbers([1])),
        *(Link(url="https://example.com/a"), Event(**{"$": 1, "cls": (2,), "_fields_set": 3})),
        *(StopEvent({1: 2}), ChatMessage("Hello"), np.arange(6).reshape(2, 3), np.float32(1.5)),
        *(KeyError("k"), OSError(2, "No such file"), ValueError((1, 2), b"x")),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_the_same(value):
    assert type(again(value)) is type(value)
    assert repr(again(value)) == repr(value)
    json.loads(dumps(value), parse_constant=pytest.fail)


atoms = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(allow_nan=False), st.text("$v:a\ud800"),
    st.binary(), st.datetimes(), st.uuids(),
)  # fmt: skip
values = st.recursive(
    atoms | st.sets(atoms),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(atoms, inner),
    max_leaves=12,
)


@settings(derandomize=True, database=None, deadline=None)
@given(values)
def test_any_nesting_comes_back_equal(value):
    assert again(value) == value
    assert fingerprint(again(value)) == fingerprint(value)


async def test_awkward_text_survives_a_journal(tmp_path):
    class Echo(Workflow):
        @step
        async def echo(self, ev: StartEvent) -> StopEvent:
            return StopEvent(ev.text)

    text = "\x00 \ud800 \u2028 🙂"
    for _ in range(2):
        assert await Echo(journal=tmp_path / "runs.db").run(run_id="r", text=text) == text


def test_a_memory_comes_back():
    memory = Memory(token_limit=99)
    memory.messages.append(ChatMessage("Hello"))
    assert (again(memory).token_limit, again(memory).messages) == (99, memory.messages)


def test_a_model_remembers_which_fields_were_set():
    assert again(Order(SKU=1)).model_dump(exclude_unset=True) == {"sku": 2}


def test_an_events_private_attribute_comes_back():
    assert again(Private(_attempts=3))._attempts == 3


def test_an_error_keeps_its_type_and_message_whatever_its_constructor():
    with pytest.raises(ValueError) as caught:
        Order(SKU="four")
    missing = FileNotFoundError(2, "No such file", "a.txt")
    for error in (caught.value, missing, json.JSONDecodeError("bad", "{", 1)):
        copy = again(error)
        assert (type(copy).__name__, str(copy)) == (type(error).__name__, str(error))
    assert isinstance(again(missing), FileNotFoundError)
    assert again(missing).errno == 2


@pytest.mark.parametrize("value", [threading.Lock(), print, Order, iter([]), np.array([None])])
def test_a_live_object_is_refused_by_its_place(value):
    with pytest.raises(ContextSerdeError, match=r"The order can't be stored.*'anything'"):
        dumps(Order(SKU=1, anything=[value]), "The order")


def test_an_unstorable_raw_is_left_out():
    response = ChatResponse(message=ChatMessage("Hello"), raw=object())
    assert again(response) == response.model_copy(update={"raw": None})


def test_nesting_and_size_have_limits():
    nested = []
    for _ in range(MAX_DEPTH):
        nested = [nested]
    assert again(nested) == nested
    cycle = []
    cycle.append(cycle)
    for value in ([nested], cycle):
        with pytest.raises(ContextSerdeError, match=f"over {MAX_DEPTH} levels"):
            dumps(value)
    with pytest.raises(ContextSerdeError, match="over the limit of 64 MiB"):
        dumps("x" * 2**26)


def test_an_integer_too_long_for_json_is_a_clear_error():
    with pytest.raises(ContextSerdeError, match="can't be stored"):
        dumps(10**5000)


def test_stored_data_imports_and_calls_nothing(tmp_path, monkeypatch):
    (tmp_path / "unloaded.py").write_text("class Unseen: pass")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ContextSerdeError, match=r"unloaded\.Unseen, and no such class is loaded"):
        loads('{"$": "unloaded:Unseen", "v": {}}')
    assert "unloaded" not in sys.modules
    for name in ("builtins:open", "_io:FileIO"):
        with pytest.raises(ContextSerdeError):
            loads(json.dumps({"$": name, "v": [str(tmp_path / "made"), "w"]}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    "text",
    ["", "{", '{"$": "nothing", "v": 1}', '{"$": "uuid"}', '{"$": "uuid", "v": 1}', "[" * 10**5],
    ids=lambda text: text[:24],
)
def test_damaged_text_is_a_clear_error(text):
    with pytest.raises(ContextSerdeError, match="can't be read"):
        loads(text)


def test_a_class_may_gain_a_field_that_has_a_default():
    stored = json.loads(dumps(Order(SKU=1)))
    del stored["v"]["anything"]
    assert loads(json.dumps(stored)) == Order(SKU=1)
    del stored["v"]["sku"]
    with pytest.raises(ContextSerdeError, match="has no 'sku'"):
        loads(json.dumps(stored))


@dataclass(slots=True)
class Slotted:
    x: int
    y: int = 2


class Pair(NamedTuple):
    x: int
    y: int = 2


@pytest.mark.parametrize(("cls", "places"), [(Slotted, "yx"), (Pair, (1, 0))])
def test_a_dataclass_or_a_named_tuple_may_gain_one_too(cls, places):
    stored = json.loads(dumps(cls(1, 5)))
    del stored["v"][places[0]]
    assert loads(json.dumps(stored)) == cls(1, 2)
    del stored["v"][places[1]]
    with pytest.raises(ContextSerdeError, match="has no 'x'"):
        loads(json.dumps(stored))


def test_fingerprints_ignore_order_and_live_objects_but_not_values():
    assert fingerprint({"a": {1, 9}, "b": object()}) == fingerprint({"b": object(), "a": {9, 1}})
    assert fingerprint({1: "a", 2: "b"}) == fingerprint({2: "b", 1: "a"})
    assert len({fingerprint(value) for value in (1, "1", [1], (1,), {1: 1}, {"1": 1})}) == 6
