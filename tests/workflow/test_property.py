"""Random graphs, crashed at random commits, against a plain model of what they should do.

Set TREADLE_TEST_EXAMPLES for a longer search, with new draws.
"""

import asyncio
import itertools
import json
import os
from collections import Counter, defaultdict
from dataclasses import dataclass
from unittest.mock import patch

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from treadle import (
    Context,
    Event,
    HumanResponseEvent,
    InputRequiredEvent,
    JournalError,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.retry import retry_if_exception_type, retry_policy, stop_never, wait_none
from treadle.testing.crashes import Crash, MortalJournal, drive
from treadle.workflow.core.commits import records_in
from treadle.workflow.core.ledger import Ledger
from treadle.workflow.core.records import CallEnded, EventStreamed

EXAMPLES = os.environ.get("TREADLE_TEST_EXAMPLES")


@dataclass(frozen=True)
class Work:
    """A step that makes its effects, and fails after them on its first `failures` attempts."""

    effects: tuple
    failures: int


@dataclass(frozen=True)
class Pair:
    """Two graphs: one after the other, or side by side and then joined."""

    shape: str
    first: object
    second: object


@dataclass(frozen=True)
class Repeat:
    """A graph run several times: in a loop, as a fan-out, by `send_event`, or as child runs."""

    shape: str
    times: int
    body: object


class Flaky(Exception):
    pass


class Token(Event):
    path: tuple


class World:
    """What outlives a crash besides the journal."""

    def __init__(self):
        self.keys = defaultdict(set)
        self.journalled = set()
        self.repeated = []

    async def act(self, tag, pauses, idempotency_key):
        self.keys[tag].add(idempotency_key)
        if tag in self.journalled:
            self.repeated.append(tag)
        for _ in range(pauses):
            await asyncio.sleep(0)
        return tag


async def update(ctx, world, tag):
    await ctx.store.update("count", lambda n: n + 1, default=0)


async def append(ctx, world, tag):
    await ctx.store.append("log", tag)


async def call(ctx, world, tag, pauses=1):
    assert await ctx.call(world.act, tag, pauses) == tag


async def edit(ctx, world, tag):
    async with ctx.store.edit_state() as state:
        count = state.get("count", 0)
        await call(ctx, world, tag)
        state["count"] = count + 1


async def rewrite(ctx, world, tag):
    """Read, pass a barrier, and write back an entry of a dict that all steps share."""
    tally = await ctx.store.get("tally")
    await call(ctx, world, tag)
    tally[tag] = tally.get(tag, 0) + 1
    await ctx.store.set("tally", tally)


async def mutate(ctx, world, tag):
    ctx.store["log"].append(tag)
    await call(ctx, world, tag)


async def gather(ctx, world, tag):
    async def branch(number):
        await call(ctx, world, f"{tag}+{number}", pauses=6 - 3 * number)
        await append(ctx, world, f"{tag}+{number}")

    await asyncio.gather(*map(branch, range(3)))


async def nest(ctx, world, tag):
    async def inner(tag):
        await update(ctx, world, tag)
        await call(ctx, world, tag)

    await ctx.call(inner, tag)


async def rivals(ctx, world, tag):
    """Calls side by side, each with a block of its own."""

    async def rival(tag):
        await edit(ctx, world, tag)

    await asyncio.gather(*(ctx.call(rival, f"{tag}+{number}") for number in range(3)))


async def blocks(ctx, world, tag):
    """Blocks side by side, which are reached in another order than they were started in."""

    async def branch(number):
        await call(ctx, world, f"{tag}+{number}", pauses=6 - 3 * number)
        async with ctx.store.edit_state() as state:
            count = state.get("count", 0)
            await call(ctx, world, f"{tag}+{number}!")
            state["count"] = count + 1

    await asyncio.gather(*map(branch, range(3)))


async def wait(ctx, world, tag):
    answer = await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(tag=tag))
    assert answer.tag == tag


async def stream(ctx, world, tag):
    ctx.write_event_to_stream(Event(tag=tag))


def model_effect(effect, tag, attempts, expected):
    """A retry writes and streams afresh, but keeps its calls and answers."""
    is_split = effect in (gather, rivals, blocks)
    for name in [f"{tag}+{number}" for number in range(3)] if is_split else [tag]:
        if is_split or effect in (call, edit, rewrite, mutate, nest):
            expected["call", name] += 1
        expected["call", f"{name}!"] += effect is blocks
        if effect in (append, mutate, gather):
            expected["log", name] += attempts
    added = {update: attempts, edit: attempts, blocks: 3 * attempts, nest: 1, rivals: 3}
    expected["count"] += added.get(effect, 0)
    expected["tally", tag] += attempts * (effect is rewrite)
    expected["stream", tag] += {stream: attempts, wait: 1}.get(effect, 0)


def model(node, name, path, expected):
    if isinstance(node, Work):
        for place, effect in enumerate(node.effects):
            model_effect(effect, tag_of(name, path, place), node.failures + 1, expected)
    elif isinstance(node, Pair):
        model(node.first, name + "a", path, expected)
        model(node.second, name + "b", path, expected)
    else:
        for turn in range(node.times):
            model(node.body, name + "r", (*path, turn), expected)
    return +expected


def tag_of(name, path, place):
    return "-".join(map(str, (name, *path, place)))


class Builder:
    """Gives each node steps and events of its own, so that a drawn graph is a real one."""

    def __init__(self, world, workers):
        self.world, self.workers, self.numbers, self.steps = world, workers, itertools.count(), {}

    def event(self):
        return type(f"Token{next(self.numbers)}", (Token,), {"__module__": __name__})

    def add(self, function, returns, **takes):
        function.__name__ = f"{function.__name__}{next(self.numbers)}"
        function.__annotations__ = {"ctx": Context, **takes, "return": returns}
        policy = retry_policy(retry_if_exception_type(Flaky), wait_none(), stop_never())
        self.steps[function.__name__] = step(num_workers=self.workers, retry_policy=policy)(
            function
        )

    def workflow(self, node, name):
        first, last = self.event(), self.event()

        async def begin(self, ctx, ev):
            ctx.store["log"], ctx.store["tally"], ctx.store["count"] = [], {}, 0
            return first(path=ev.path)

        async def finish(self, ctx, ev):
            return StopEvent([ctx.store[key] for key in ("count", "log", "tally")])

        self.add(begin, first, ev=StartEvent)
        self.add(finish, StopEvent, ev=last)
        self.build(node, name, first, last, in_fan=False)
        return type(f"Graph{name}", (Workflow,), self.steps)

    def build(self, node, name, given, gives, in_fan):
        shape = "work" if isinstance(node, Work) else node.shape
        if shape == "sent" and in_fan:  # a sent event leaves its fan-out
            shape = "fan"
        getattr(self, shape)(node, name, given, gives, in_fan)

    def work(self, node, name, given, gives, in_fan):
        world = self.world

        async def work(self, ctx, ev):
            for place, effect in enumerate(node.effects):
                await effect(ctx, world, tag_of(name, ev.path, place))
            if ctx.retry_info().retry_number < node.failures:
                raise Flaky
            return gives(path=ev.path)

        self.add(work, gives, ev=given)

    def chain(self, node, name, given, gives, in_fan):
        between = self.event()
        self.build(node.first, name + "a", given, between, in_fan)
        self.build(node.second, name + "b", between, gives, in_fan)

    def join(self, node, name, given, gives, in_fan):
        left, right = self.event(), self.event()
        self.build(node.first, name + "a", given, left, in_fan)
        self.build(node.second, name + "b", given, right, in_fan)

        async def join(self, ctx, a, b):
            return gives(path=a.path)

        self.add(join, gives, a=left, b=right)

    def body(self, node, name, in_fan):
        entry, done = self.event(), self.event()
        self.build(node.body, name + "r", entry, done, in_fan)
        return entry, done

    def loop(self, node, name, given, gives, in_fan):
        entry, done = self.body(node, name, in_fan)

        async def turn(self, ctx, ev):
            *path, last = (*ev.path, -1) if isinstance(ev, given) else ev.path
            return entry(path=(*path, last + 1)) if last + 1 < node.times else gives(path=path)

        self.add(turn, entry | gives, ev=given | done)

    def fan(self, node, name, given, gives, in_fan):
        entry, done = self.body(node, name, in_fan=True)

        async def split(self, ctx, ev):
            return [entry(path=(*ev.path, turn)) for turn in range(node.times)]

        async def collect(self, ctx, evs):
            assert sorted(ev.path[-1] for ev in evs) == list(range(node.times))
            return gives(path=evs[0].path[:-1])

        self.add(split, list[entry], ev=given)
        self.add(collect, gives, evs=list[done])

    def sent(self, node, name, given, gives, in_fan):
        entry, done = self.body(node, name, in_fan)

        async def send(self, ctx, ev):
            for turn in range(node.times):
                ctx.send_event(entry(path=(*ev.path, turn)))

        async def collect(self, ctx, ev):
            if ctx.collect_events(ev, [done] * node.times, buffer_id=str(ev.path[:-1])):
                return gives(path=ev.path[:-1])

        self.add(send, entry | None, ev=given)
        self.add(collect, gives | None, ev=done)

    def children(self, node, name, given, gives, in_fan):
        child = Builder(self.world, self.workers).workflow(node.body, name + "r")

        async def adopt(self, ctx, ev):
            runs = [child().run(path=(*ev.path, turn)) for turn in range(node.times)]
            for count, log, tally in await asyncio.gather(*runs):
                async with ctx.store.edit_state() as state:
                    state["count"] += count
                    state["log"] += log
                    state["tally"] |= tally
            return gives(path=ev.path)

        self.add(adopt, gives, ev=given)


effects = st.sampled_from(
    [update, append, call, edit, rewrite, mutate, gather, nest, rivals, blocks, wait, stream]
)
works = st.builds(Work, st.lists(effects, min_size=1, max_size=4).map(tuple), st.integers(0, 1))


def graphs(depth):
    if not depth:
        return works
    inner = graphs(depth - 1)
    repeats = st.sampled_from(["loop", "fan", "sent", "children"])
    pairs = st.builds(Pair, st.sampled_from(["chain", "join"]), inner, inner)
    return st.builds(Repeat, repeats, st.integers(1, 3), inner) | pairs | works


def payloads(journal, kind, field):
    for run in journal.list():
        for record in records_in(journal.read(run.run_id, whole=True).commits):
            if type(record) is kind and (text := getattr(record, field)):
                yield json.loads(text)


async def run_through(workflow, world, crashes):
    journal = MortalJournal(None, lambda: None)
    for gap, is_stored in [*crashes, (0, False)]:
        journal.crash, journal.fatal = Crash(journal.commits + gap, is_stored), None
        try:
            async with asyncio.timeout(20):
                result, _ = await drive(
                    workflow, journal, {"path": ()}, lambda ev: HumanResponseEvent(tag=ev.tag)
                )
        except JournalError:
            if journal.fatal is None:
                raise
        journal.restart()
        world.journalled = {
            tag for tag in payloads(journal, CallEnded, "result") if isinstance(tag, str)
        }
    return result, journal


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("snapshot_every", [None, 1, 3])
@settings(
    max_examples=int(EXAMPLES or 40),
    derandomize=not EXAMPLES,
    database=None,
    deadline=None,
    report_multiple_bugs=False,
    suppress_health_check=[HealthCheck.too_slow],
)
@given(
    graph=graphs(3),
    workers=st.sampled_from([4, 1]),
    crashes=st.lists(st.tuples(st.integers(1, 12), st.booleans()), min_size=1, max_size=12),
)
def test_every_journalled_effect_happens_once(snapshot_every, graph, workers, crashes):
    def is_snapshot_due(ledger):
        return snapshot_every and ledger.claim.commits % snapshot_every == 0

    world = World()
    workflow = Builder(world, workers).workflow(graph, "n")
    with patch.object(Ledger, "_is_snapshot_due", is_snapshot_due):
        (count, log, tally), journal = asyncio.run(run_through(workflow, world, crashes))

    actual = Counter({"count": count})
    actual.update(("log", tag) for tag in log)
    actual.update({("tally", tag): times for tag, times in tally.items()})
    actual.update({("call", tag): len(keys) for tag, keys in world.keys.items()})
    actual.update(
        ("stream", dict(event["x"])["tag"]) for event in payloads(journal, EventStreamed, "event")
    )
    assert +actual == model(graph, "n", (), Counter())
    assert not world.repeated
    assert len(set().union(*world.keys.values())) == len(world.keys)
    assert {run.status for run in journal.list()} == {"completed"}
