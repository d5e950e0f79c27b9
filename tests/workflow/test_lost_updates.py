import asyncio
import threading
from decimal import Decimal

import numpy as np
import pytest
from pydantic import BaseModel, PrivateAttr

from treadle import ContextSerdeError, ContextStateError, StateConflict
from treadle.testing import check_recovery

from .lost_updates import Box, check, sealed
from .stopping import Scripted, ask, park
from .test_store import changing, pause, run  # noqa: F401 (a fixture)


@pytest.mark.parametrize("is_durable", [False, True])
async def test_a_random_program_keeps_every_update_or_raises(is_durable, db):
    seeds = range(1000, 1150) if is_durable else range(1000)
    finished = [await check(seed, db if is_durable else None) for seed in seeds]
    assert 0.3 < sum(finished) / len(finished) < 1


async def test_llamaindexs_idioms_get_no_conflict(run):  # noqa: F811
    def tool(name):
        async def branch(store):
            await store.get("count")
            state = await store.get("state")
            await pause()
            state["notes"][name] = 1
            await store.set("state", state)
            async with store.edit_state() as edited:
                edited["count"] += 1

        return branch

    state = await run(*map(tool, "abcd"), seed={"state": {"notes": {}}, "count": 0})
    assert state == {"state": {"notes": dict.fromkeys("abcd", 1)}, "count": 4}


async def test_steps_may_take_turns_at_one_value(run):  # noqa: F811
    async def branch(store):
        for _ in range(5):
            await store.set("state.n", (await store.get("state"))["n"] + 1)
            await store.set("n", await store.get("n") + 1)
            await asyncio.sleep(0)

    assert await run(*[branch] * 3, seed={"n": 0, "state": {"n": 0}}) == {
        "n": 15,
        "state": {"n": 15},
    }


async def test_a_change_in_place_to_the_copy_read_last_is_kept(run):  # noqa: F811
    async def branch(store):
        await store.get("d")
        await pause()
        (await store.get("d"))["n"] += 1
        await store.set("d", await store.get("d"))

    assert await run(*[branch] * 4, seed={"d": {"n": 0}}) == {"d": {"n": 4}}


async def test_one_seat_is_sold_once(run):  # noqa: F811
    with pytest.raises(StateConflict):
        await run(*[changing("sold", lambda sold: sold.add("1A"))] * 2, seed={"sold": set()})


@pytest.mark.parametrize(
    ("first", "more"),
    [([], lambda v: [*v, 1]), ({}, lambda v: {**v, len(v): 1}), (Decimal(0), lambda v: v + 1)],
)
async def test_tasks_of_one_step_conflict_too(run, first, more):  # noqa: F811
    async def add(store):
        value = more(await store.get("v"))
        await pause()
        await store.set("v", value)

    with pytest.raises(StateConflict, match="own tasks"):
        await run(lambda store: asyncio.gather(add(store), add(store)), seed={"v": first})


async def test_a_call_that_timed_out_cannot_write():
    may_go, errors = threading.Event(), []

    async def body(ctx):
        def slow():
            total = ctx.store["total"]
            may_go.wait(30)
            try:
                ctx.store["total"] = total + 1
            except ContextStateError as error:
                errors.append(error)

        ctx.store["total"] = 0
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(ctx.call(slow), 0.1)
        await ctx.store.update("total", lambda total: total + 100)
        may_go.set()
        while not errors and ctx.store["total"] == 100:
            await asyncio.sleep(0.01)
        return ctx.store["total"]

    assert await Scripted(body).run() == 100


async def test_arrays_and_hidden_attributes_survive_a_crash():
    async def body(ctx):
        box = Box(1)
        box.label = "extra"
        ctx.store["all"] = {"array": np.zeros(2), "sealed": sealed(1), "box": box}
        await ctx.call(int)
        array = await ctx.store.get("all.array")
        array += 5
        await ctx.store.set("all.array", array)
        ctx.store["all.sealed"]._n += 1
        await ctx.call(int)

    def observe(_, store):
        held = store["all"]
        assert (held["array"].tolist(), held["sealed"]._n, held["box"].label) == (
            [5, 5],
            2,
            "extra",
        )

    assert await check_recovery(lambda: Scripted(body), observe=observe)


class Client(BaseModel):
    _api_key: str = ""
    _lock: object = PrivateAttr(default_factory=threading.Lock)


async def test_a_private_key_is_refused_and_a_lock_that_is_made_again_is_not(db):
    async def body(ctx):
        ctx.store["plain"] = Client()
        client = Client()
        client._api_key = "sk-123456"
        with pytest.raises(ContextSerdeError, match="_api_key"):
            ctx.store["keyed"] = client
        await ask(ctx)

    await park(Scripted(body, db))
    assert not any(b"sk-123456" in file.read_bytes() for file in db.parent.iterdir())
