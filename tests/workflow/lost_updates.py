"""Random programs in which parallel steps each add one to a count, by any route and in any type."""

import asyncio
import random
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import numpy as np
from pydantic import BaseModel

from treadle import Context, DictState, Event, StartEvent, StateConflict, StopEvent, Workflow, step


@dataclass
class Box:
    n: int


class Sealed(BaseModel):
    _n: int = 0


def sealed(n):
    value = Sealed()
    value._n = n
    return value


def _add_in_place(array):
    array += 1


# How to make a value that stands for n, how to read n from it, and how to add one in place.
KINDS = {
    "int": (int, int, None),
    "decimal": (Decimal, int, None),
    "text": (lambda n: "x" * n, len, None),
    "tuple": (lambda n: (n,), lambda v: v[0], None),
    "list": (lambda n: [0] * n, len, lambda v: v.append(0)),
    "deque": (lambda n: deque([0] * n), len, lambda v: v.append(0)),
    "dict": (lambda n: {"n": n}, lambda v: v["n"], lambda v: v.update(n=v["n"] + 1)),
    "set": (lambda n: set(range(n)), len, lambda v: v.add(len(v))),
    "dataclass": (Box, lambda v: v.n, lambda v: setattr(v, "n", v.n + 1)),
    "private": (sealed, lambda v: v._n, lambda v: setattr(v, "_n", v._n + 1)),
    "array": (lambda n: np.full(2, n), lambda v: int(v[0]), _add_in_place),
}
READS = ("path", "parent", "whole", "call", "thread", "task")
ASIDES = ("none", "other", "update other", "again", "parent", "append", "call", "edit other")
WRITES = ("path", "call", "thread", "task", "in place", "entry", "update", "edit")


class Typed(BaseModel):
    state: dict[str, Any] = {}


class Go(Event):
    n: int


class Went(Event):
    pass


async def add_one(ctx, kind, read, aside, write, pauses):
    (make, count, in_place), store, parent = KINDS[kind], ctx.store, None
    if read in ("parent", "whole") or write == "entry":
        parent = (await store.get_state()).state if read == "whole" else await store.get("state")
        value = parent["value"]
    elif read == "path" or write == "in place":
        value = await store.get("state.value")
    else:
        n = await within(ctx, read, lambda: count(store["state.value"]))
        value = make(n)
    n = count(value)
    for _ in range(pauses):
        await asyncio.sleep(0)
    if aside in ("other", "again", "parent"):
        await store.get({"other": "state.other", "again": "state.value", "parent": "state"}[aside])
    elif aside == "update other":
        await store.update("state.other", lambda other: other + 1)
    elif aside == "append":
        await store.append("state.log", n)
    elif aside == "call":
        await ctx.call(int)
    elif aside == "edit other":
        async with store.edit_state() as state:
            state.state["other"] += 1
    if write == "update":
        await store.update("state.value", lambda old: make(count(old) + 1))
    elif write == "edit":
        async with store.edit_state() as state:
            state.state["value"] = make(count(state.state["value"]) + 1)
    elif write == "in place" and in_place and aside not in ("again", "parent"):
        in_place(value)
        await store.set("state.value", value)
    elif write == "entry" and aside not in ("again", "parent"):
        parent["value"] = make(n + 1)
        await store.set("state", parent)
    else:
        await within(ctx, write, lambda: store.__setitem__("state.value", make(n + 1)))


async def within(ctx, where, work):
    async def call():
        return work()

    if where == "call":
        return await ctx.call(call)
    if where == "thread":
        return await asyncio.to_thread(work)
    return await asyncio.create_task(call()) if where == "task" else work()


async def check(seed, journal=None):
    """Run one program. Gives whether it ended with no conflict, and so with every update."""
    chance = random.Random(seed)
    kind, model = chance.choice(list(KINDS)), chance.choice([DictState, Typed])
    plans = [
        (*map(chance.choice, (READS, ASIDES, WRITES)), chance.randrange(12))
        for _ in range(chance.randint(1, 3))
    ]
    make, count, _ = KINDS[kind]

    class Adding(Workflow):
        @step
        async def split(self, ctx: Context[model], ev: StartEvent) -> list[Go]:
            await ctx.store.set("state", {"value": make(0), "other": 0, "log": []})
            return [Go(n=n) for n in range(len(plans))]

        @step
        async def add(self, ctx: Context, ev: Go) -> Went:
            await add_one(ctx, kind, *plans[ev.n])
            return Went()

        @step
        async def total(self, ctx: Context, evs: list[Went]) -> StopEvent:
            return StopEvent(count(await ctx.store.get("state.value")))

    try:
        total = await Adding(journal=journal).run()
    except StateConflict:
        assert len(plans) > 1, f"A lone step had a conflict: {seed} {kind} {plans}"
        assert not all(plan[1] == "none" and plan[2] in ("update", "edit") for plan in plans)
        return False
    assert total == len(plans), f"An update was lost: {seed} {kind} {model.__name__} {plans}"
    return True
