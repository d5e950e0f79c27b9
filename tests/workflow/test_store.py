import asyncio
import json
import sys
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Annotated

import pytest
from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from treadle import (
    Context,
    ContextStateError,
    DictState,
    Event,
    InputError,
    StartEvent,
    StateConflict,
    StopEvent,
    Workflow,
    step,
)


class Branch(Event):
    n: int


class Done(Event):
    pass


class Profile(BaseModel):
    name: str = ""
    age: int = Field(0, ge=0)
    tags: list[str] = []


@dataclass
class Basket:
    owner: str = ""
    items: list[str] = field(default_factory=list)


@pytest.fixture(params=["memory", "sqlite"])
def run(request, tmp_path):
    """Runs each function of a store as a parallel step, and gives the state at the end."""
    journal = tmp_path / "runs.db" if request.param == "sqlite" else None

    async def run(*branches, seed=None, model=DictState, **options):
        class Parallel(Workflow):
            @step
            async def split(self, ctx: Context[model], ev: StartEvent) -> list[Branch]:
                for key, value in (seed or {}).items():
                    await ctx.store.set(key, value)
                return [Branch(n=n) for n in range(len(branches))]

            @step(num_workers=100)
            async def work(self, ctx: Context, ev: Branch) -> Done:
                await branches[ev.n](ctx.store)
                return Done()

            @step
            async def join(self, ctx: Context, evs: list[Done]) -> StopEvent:
                return StopEvent(dict(await ctx.store.get_state()))

        return await Parallel(journal=journal, timeout=10, **options).run()

    return run


async def pause():
    """Lets every other branch come as far."""
    await asyncio.sleep(0.005)


def changing(key, change, default=None):
    async def branch(store):
        value = await store.get(key, default)
        await pause()
        change(value)
        await store.set(key, value)

    return branch


def replacing(key, change, default=None):
    async def branch(store):
        value = await store.get(key, default)
        await pause()
        await store.set(key, change(value))

    return branch


def later(action):
    """A branch that acts after the others have read and before they write."""

    async def branch(store):
        await asyncio.sleep(0)
        await action(store)

    return branch


add_one = replacing("count", lambda n: n + 1, 0)


# Reading and writing


async def test_paths_reach_into_dicts_lists_models_and_dataclasses(run):
    async def branch(store):
        await store.set("a.b.c", 1)
        await store.set("rows.1.x", 9)
        await store.set("user.name", "Ada")
        await store.set("basket.owner", "Bo")
        assert await store.get("a.b") == {"c": 1}
        assert await store.get("rows.-1.x") == 9
        assert await store.get("rows.5.x", "none") == "none"
        assert await store.get("a.b.c.d", default=None) is None

    seed = {"rows": [{"x": 1}, {"x": 2}], "user": Profile(), "basket": Basket()}
    assert await run(branch, seed=seed) == {
        "a": {"b": {"c": 1}},
        "rows": [{"x": 1}, {"x": 9}],
        "user": Profile(name="Ada"),
        "basket": Basket("Bo"),
    }


async def test_a_missing_key_is_a_value_error_that_suggests_the_nearest(run):
    with pytest.raises(ValueError, match=r"cuont.*Did you mean 'count'"):
        await run(lambda store: store.get("cuont"), seed={"count": 1})


@pytest.mark.parametrize("value", [None, 0, "", False, [], {}])
async def test_a_false_value_is_not_a_missing_one(run, value):
    async def branch(store):
        assert "key" in store
        assert await store.get("key", "default") == value

    assert await run(branch, seed={"key": value}) == {"key": value}


@pytest.mark.parametrize("path", ["", ".a", 3, "a." * 200 + "a", "count.x", "rows.7"])
async def test_a_path_that_cannot_be_written_is_refused(run, path):
    with pytest.raises(InputError):
        await run(lambda store: store.set(path, 1), seed={"count": 1, "rows": []})


async def test_items_work_without_await(run):
    async def branch(store):
        store["notes"] = ["a"]
        store["notes"].append("b")
        store["count"] += 1
        del store["old"]
        assert "old" not in store
        with pytest.raises(KeyError):
            store["old"]

    assert await run(branch, seed={"count": 1, "old": 1}) == {"count": 2, "notes": ["a", "b"]}


async def test_clear_removes_every_key(run):
    async def branch(store):
        (await store.get("rows")).append(2)
        await store.clear()
        await store.set("new", 1)

    assert await run(branch, seed={"a": 1, "rows": [1]}) == {"new": 1}


async def test_untyped_state_has_items_and_attributes_and_is_replaced_whole(run):
    async def branch(store):
        state = await store.get_state()
        assert isinstance(state, DictState)
        state.b = state["a"] + state.a
        del state["a"]
        await store.set_state(state)

    assert await run(branch, seed={"a": 1}) == {"b": 2}
    assert await run(lambda store: store.set_state(DictState(z=1)), seed={"a": 1}) == {"z": 1}


async def test_a_step_reads_its_own_writes_in_order(run):
    async def branch(store):
        rows = await store.get("rows")
        rows.append(1)
        await store.append("rows", 2)
        await store.update("rows", lambda rows: [*rows, 3])
        async with store.edit_state() as state:
            state["rows"].append(4)
        assert await store.get("rows") == [0, 1, 2, 3, 4]

    assert await run(branch, seed={"rows": [0]}) == {"rows": [0, 1, 2, 3, 4]}


async def test_a_value_can_be_set_back_to_what_was_read(run):
    async def branch(store):
        before = await store.get("mode")
        await store.set("mode", "busy")
        await store.set("mode", before)
        await store.get("rows")
        await store.append("rows", 1)
        await store.set("rows", [])

    assert await run(branch, seed={"mode": "idle", "rows": []}) == {"mode": "idle", "rows": []}


async def test_an_equal_value_of_another_type_or_order_is_a_change(run):
    state = await run(
        replacing("flag", bool),
        replacing("scores", lambda scores: dict(sorted(scores.items()))),
        seed={"flag": 1, "scores": {"b": 1, "a": 2}},
    )
    assert state["flag"] is True
    assert list(state["scores"]) == ["a", "b"]


async def test_one_object_set_under_two_keys_and_again_after_a_change(run):
    async def branch(store):
        rows = []
        for n in range(3):
            rows.append(n)
            await store.set("rows", rows)
        await store.set("copy", await store.get("rows"))

    assert await run(branch) == {"rows": [0, 1, 2], "copy": [0, 1, 2]}


async def test_a_value_that_was_read_outlives_its_replacement(run):
    async def branch(store):
        batch = await store.get("queue")
        await store.set("queue", [])
        await store.append("queue", 3)
        assert await store.get("queue") == [3]
        await store.set("taken", batch)

    assert await run(branch, seed={"queue": [1, 2]}) == {"queue": [3], "taken": [1, 2]}


async def test_an_awaited_operation_does_not_yield(run):
    async def branch(store):
        await store.set("count", await store.get("count", 0) + 1)

    assert await run(*[branch] * 100) == {"count": 100}


# Lost updates


async def test_parallel_increments_conflict_and_the_error_names_key_steps_and_fix(run):
    with pytest.raises(StateConflict, match=r"(?s)'work' read \"count\".*'work'.*update.*edit_st"):
        await run(*[add_one] * 100, seed={"count": 4})


async def test_increments_of_a_key_that_is_not_there_yet_conflict(run):
    with pytest.raises(StateConflict):
        await run(add_one, add_one)


async def test_update_and_edit_state_lose_nothing(run):
    async def update(store):
        await pause()
        await store.update("count", lambda n: n + 1, default=0)

    async def edit(store):
        async with store.edit_state() as state:
            count = state.get("count", 0)
            await asyncio.sleep(0)
            state["count"] = count + 1

    assert await run(*[update, edit] * 50) == {"count": 100}


async def test_overwrite_lets_the_last_write_win(run):
    assert await run(add_one, add_one, on_conflict="overwrite") == {"count": 1}


def bump(entry):
    entry["n"] = entry.get("n", 0) + 1


@pytest.mark.parametrize(
    ("seed", "branch"),
    [
        ({"d": {"n": 0}}, changing("d", bump)),
        ({"d": {}}, changing("d", bump)),
        ({}, replacing("d", lambda d: {"n": d["n"] + 1}, {"n": 0})),
        ({"d": {"n": 0}}, replacing("d.n", lambda n: n + 1)),
        ({"d": [{"n": 0}]}, changing("d", lambda rows: bump(rows[0]))),
        ({"d": [1, 2, 3]}, changing("d", list.pop)),
        ({"d": [1, 1, 1]}, changing("d", lambda rows: rows.pop(0))),
        ({"d": {"job": 1}}, changing("d", lambda jobs: jobs.pop("job"))),
        ({"d": "a"}, replacing("d", lambda text: text + "b")),
        ({"d": (1,)}, replacing("d", lambda pair: (*pair, 2))),
        ({"d": Profile()}, changing("d", lambda user: setattr(user, "age", user.age + 1))),
    ],
)
async def test_two_changes_to_one_part_conflict_at_any_depth(run, seed, branch):
    with pytest.raises(StateConflict, match='"d'):
        await run(branch, branch, seed=seed)


@pytest.mark.parametrize(
    "other",
    [
        lambda store: store.set("d", {"n": 7}),
        lambda store: store.set("d.n", 7),
        lambda store: store.update("d.n", lambda n: n + 1),
        lambda store: store.set("d", None),
        lambda store: store.clear(),
    ],
)
async def test_any_kind_of_write_in_between_is_noticed(run, other):
    with pytest.raises(StateConflict):
        await run(changing("d", bump), later(other), seed={"d": {"n": 0}})


async def test_an_update_made_in_place_is_not_lost_either(run):
    async def branch(store):
        entry = await store.get("d")
        await pause()
        bump(entry)

    with pytest.raises(StateConflict):
        await run(branch, branch, seed={"d": {"n": 0}})


@pytest.mark.parametrize(
    "look",
    [
        lambda store: "count" in store,
        lambda store: store["other"],
    ],
)
async def test_a_look_that_gives_no_value_does_not_hide_a_stale_read(run, look):
    async def branch(store):
        count = await store.get("count")
        await pause()
        look(store)
        await store.set("count", count + 1)

    with pytest.raises(StateConflict):
        await run(branch, branch, seed={"count": 0, "other": 0})


async def test_reading_a_sibling_path_does_not_hide_a_stale_read(run):
    async def branch(store):
        count = await store.get("d.n")
        await pause()
        await store.get("d.step")
        await store.set("d.n", count + 1)

    with pytest.raises(StateConflict):
        await run(branch, branch, seed={"d": {"n": 0, "step": 1}})


async def test_a_stale_read_is_noticed_when_written_back_by_set_state(run):
    async def branch(store):
        state = await store.get_state()
        await pause()
        state["count"] += 1
        await store.set_state(state)

    with pytest.raises(StateConflict):
        await run(branch, branch, seed={"count": 0})


async def test_tasks_of_one_step_lose_no_update(run):
    async def branch(store):
        await asyncio.gather(add_one(store), add_one(store))

    with pytest.raises(StateConflict):
        await run(branch, seed={"count": 0})


async def test_threads_lose_no_update(run):
    async def branch(store):
        def work():
            for _ in range(20):
                asyncio.run(store.update("count", lambda n: n + 1, default=0))

        await asyncio.gather(asyncio.to_thread(work), asyncio.to_thread(work))

    assert await run(branch, branch) == {"count": 80}


@pytest.mark.parametrize(
    ("seed", "read", "written"),
    [({"a": {"n": 0}}, "a", "a.n"), ({"a": {"n": 0}}, "a.n", "a"), ({}, "a", "a.n")],
)
async def test_a_stale_read_is_noticed_when_written_by_another_path(run, seed, read, written):
    async def add(store):
        found = await store.get(read, {"n": 0})
        count = found["n"] if read == "a" else found
        await pause()
        await store.set(written, {"n": count + 1} if written == "a" else count + 1)

    with pytest.raises(StateConflict):
        await run(add, add, seed=seed)


async def test_a_second_write_from_one_read_does_not_erase_a_change_in_between(run):
    async def branch(store):
        count = await store.get("count")
        await store.set("count", count + 1)
        await pause()
        await store.set("count", count + 2)

    with pytest.raises(StateConflict):
        await run(
            branch, later(lambda store: store.update("count", lambda n: n + 1)), seed={"count": 0}
        )


async def test_emptying_a_list_does_not_erase_what_was_appended_since_the_read(run):
    with pytest.raises(StateConflict):
        await run(
            replacing("queue", lambda queue: []),
            later(lambda store: store.append("queue", 2)),
            seed={"queue": [1]},
        )


async def test_a_key_that_was_found_absent_is_claimed_once(run):
    async def claim(store):
        if "owner" not in store:
            await pause()
            store["owner"] = "me"

    with pytest.raises(StateConflict):
        await run(claim, claim)


# What is no conflict


async def test_blind_writes_never_conflict(run):
    async def branch(store):
        await pause()
        await store.set("last", {"n": 1})
        await pause()
        await store.set("last", {"n": 2})

    assert await run(*[branch] * 5) == {"last": {"n": 2}}


async def test_writing_back_an_unchanged_container_changes_nothing(run):
    writer = later(lambda store: store.set("d.n", 5))
    assert await run(changing("d", len), writer, seed={"d": {"n": 0}}) == {"d": {"n": 5}}


async def test_setting_a_number_back_to_what_was_read_is_a_write(run):
    with pytest.raises(StateConflict):
        await run(replacing("n", int), later(lambda store: store.set("n", 5)), seed={"n": 0})


@pytest.mark.parametrize("seed", [{}, {"d": {}}, {"d": {"notes": {}}}])
async def test_different_entries_merge_at_any_depth(run, seed):
    def note(name):
        return replacing("d", lambda d: {"notes": {**d.get("notes", {}), name: 1}}, {})

    assert await run(note("a"), note("b"), seed=seed) == {"d": {"notes": {"a": 1, "b": 1}}}


@pytest.mark.parametrize("seed", [{}, {"log": []}])
async def test_appends_merge_however_they_are_written(run, seed):
    state = await run(
        replacing("log", lambda log: [*log, "same"], []),
        replacing("log", lambda log: [*log, "same"], []),
        changing("log", lambda log: log.append("changed"), []),
        later(lambda store: store.append("log", "appended")),
        seed=seed,
    )
    assert sorted(state["log"]) == ["appended", "changed", "same", "same"]


async def test_fields_of_models_and_dataclasses_and_additions_to_sets_merge(run):
    state = await run(
        changing("user", lambda user: setattr(user, "name", "Ada")),
        replacing("user", lambda user: user.model_copy(update={"age": 36})),
        changing("basket", lambda basket: basket.items.append("tea")),
        changing("basket", lambda basket: setattr(basket, "owner", "Bo")),
        changing("seen", lambda seen: seen.add(1)),
        changing("seen", lambda seen: seen.add(2)),
        seed={"user": Profile(), "basket": Basket(), "seen": set()},
    )
    assert state == {
        "user": Profile(name="Ada", age=36),
        "basket": Basket("Bo", ["tea"]),
        "seen": {1, 2},
    }


async def test_a_removal_merges_with_a_change_to_another_entry(run):
    branches = changing("d", lambda d: d.pop("a")), changing("d", lambda d: d.update(b=2))
    assert await run(*branches, seed={"d": {"a": 1, "b": 1}}) == {"d": {"b": 2}}


async def test_changes_to_different_items_of_a_list_merge(run):
    branches = [changing("rows", lambda rows, n=n: bump(rows[n])) for n in range(3)]
    assert await run(*branches, seed={"rows": [{}, {}, {}]}) == {"rows": [{"n": 1}] * 3}


async def test_a_change_to_an_item_merges_with_an_append(run):
    edit, grow = (
        changing("rows", lambda rows: bump(rows[0])),
        changing("rows", lambda r: r.append(2)),
    )
    assert await run(edit, grow, seed={"rows": [{}]}) == {"rows": [{"n": 1}, 2]}
    assert await run(grow, edit, seed={"rows": [{}]}) == {"rows": [{"n": 1}, 2]}


async def test_whole_states_with_different_keys_merge(run):
    def adding(key):
        async def branch(store):
            state = await store.get_state()
            await pause()
            state[key] = 1
            await store.set_state(state)

        return branch

    assert await run(adding("a"), adding("b"), seed={"c": 1}) == {"a": 1, "b": 1, "c": 1}


async def test_replacing_a_value_that_was_seen_in_two_versions_conflicts(run):
    async def branch(store):
        await store.get("count")
        await pause()
        await store.set("count", await store.get("count") + 1)

    with pytest.raises(StateConflict):
        await run(*[branch] * 5, seed={"count": 0})


async def test_a_step_can_catch_a_conflict_and_try_again(run):
    async def branch(store):
        for _ in range(3):
            try:
                return await changing("d", bump)(store)
            except StateConflict:
                continue

    assert await run(*[branch] * 3, seed={"d": {"n": 0}}) == {"d": {"n": 3}}


async def test_a_step_that_sets_twice_keeps_what_others_added(run):
    def writer(name):
        async def branch(store):
            state = await store.get("state")
            for n in range(2):
                await pause()
                state["log"].append(f"{name}{n}")
                state[name] = n
                await store.set("state", state)

        return branch

    state = (await run(writer("a"), writer("b"), seed={"state": {"log": []}}))["state"]
    assert (sorted(state.pop("log")), state) == (["a0", "a1", "b0", "b1"], {"a": 1, "b": 1})


async def test_first_items_of_a_list_that_both_steps_make_merge(run):
    def noting(name):
        return changing("d", lambda d: d.setdefault("log", []).append(name))

    assert await run(noting("a"), noting("b"), seed={"d": {}}) == {"d": {"log": ["a", "b"]}}


async def test_setting_one_path_after_reading_another_is_a_blind_write(run):
    async def branch(store):
        await store.get("d.config")
        await pause()
        await store.set("d.last", "me")

    state = await run(branch, branch, seed={"d": {"config": 1, "last": ""}})
    assert state == {"d": {"config": 1, "last": "me"}}


async def test_a_blind_write_of_a_dict_replaces_it_whole(run):
    async def branch(store):
        await store.set("d", {"a": 1})
        await pause()
        await store.set("d", {"a": 2})

    assert await run(branch, later(lambda store: store.set("d.b", 1))) == {"d": {"a": 2}}


async def test_a_write_after_a_steps_own_update_or_block_is_no_conflict(run):
    async def branch(store):
        await store.get("count")
        await store.update("count", lambda n: n + 1)
        await store.set("count", 10)
        async with store.edit_state() as state:
            state["count"] += 1
        await store.set("count", 10)

    assert await run(branch, seed={"count": 0}) == {"count": 10}


# Private copies


async def test_an_object_that_was_set_is_not_shared_with_other_steps(run):
    shared = {"rows": []}

    async def writer(store):
        await store.set("d", shared)

    async def reader(store):
        await pause()
        (await store.get("d"))["rows"].append(1)

    assert (await run(writer, reader), shared) == ({"d": {"rows": [1]}}, {"rows": []})


async def test_a_value_copied_to_another_key_does_not_follow_later_writes(run):
    async def branch(store):
        await store.set("backup", await store.get("rows"))
        await store.append("rows", 2)
        assert await store.get("rows") == [1, 2]

    assert await run(branch, seed={"rows": [1]}) == {"rows": [1, 2], "backup": [1]}


async def test_an_item_that_was_read_stays_itself_when_the_list_is_read_again(run):
    async def branch(store):
        first = (await store.get("jobs"))[0]
        await pause()
        await store.get("jobs")
        assert first == {"id": 1}

    take = later(lambda store: store.update("jobs", lambda jobs: jobs[1:]))
    assert await run(branch, take, seed={"jobs": [{"id": 1}, {"id": 2}]}) == {"jobs": [{"id": 2}]}


async def test_reads_share_one_copy_that_is_written_when_the_step_ends(run):
    async def writer(store):
        (await store.get("d"))["rows"].append(1)
        assert await store.get("d") is store["d"]
        assert await store.get("d.rows") == [1]
        await pause()

    async def reader(store):
        await store.set("seen", len(await store.get("d.rows")))

    assert await run(writer, reader, seed={"d": {"rows": []}}) == {"d": {"rows": [1]}, "seen": 0}


async def test_changes_in_place_are_written_before_an_event_is_sent():
    class Flow(Workflow):
        @step
        async def send(self, ctx: Context, ev: StartEvent) -> Done | None:
            ctx.store["rows"] = []
            ctx.store["rows"].append(1)
            ctx.send_event(Done())
            await asyncio.Event().wait()

        @step
        async def read(self, ctx: Context, ev: Done) -> StopEvent:
            return StopEvent(await ctx.store.get("rows"))

    assert await Flow().run() == [1]


async def test_each_send_sees_the_changes_before_it_however_large_the_value():
    class Flow(Workflow):
        @step
        async def send(self, ctx: Context, ev: StartEvent) -> Branch | None:
            ctx.store["big"] = big = {"rows": list(range(3000)), "ready": False}
            for n in range(50):
                big["ready"] = n == 49
                ctx.send_event(Branch(n=n))
            await asyncio.Event().wait()

        @step
        async def read(self, ctx: Context, ev: Branch) -> StopEvent | None:
            return StopEvent(ctx.store["big.ready"]) if ev.n == 49 else None

    assert await Flow().run() is True


@pytest.mark.parametrize(
    ("value", "change", "expected"),
    [
        (defaultdict(list), lambda d: d["a"].append(1), {"a": [1]}),
        (Counter(a=1), lambda counts: counts.update("ab"), Counter(a=2, b=1)),
        (deque([1, 2], maxlen=2), lambda queue: queue.append(3), deque([2, 3])),
        (([], 1), lambda pair: pair[0].append(1), ([1], 1)),
        ([3, 1, 2], list.sort, [1, 2, 3]),
        ({1, 2}, lambda seen: seen.discard(1), {2}),
    ],
)
async def test_other_containers_keep_their_type_and_their_changes(run, value, change, expected):
    async def branch(store):
        change(await store.get("value"))

    found = (await run(branch, seed={"value": value}))["value"]
    assert (type(found), found) == (type(value), expected)


class Alone(Workflow):
    @step
    async def work(self, ctx: Context, ev: StartEvent) -> StopEvent:
        return StopEvent(await ev.work(ctx.store))


async def test_a_memory_run_shares_other_objects_by_reference():
    lock, ring = threading.Lock(), {}
    ring["self"] = ring

    async def work(store):
        await store.set("tools", {"lock": lock})
        await store.set("ring", ring)
        return await store.get("tools.lock"), await store.get("ring")

    found, circle = await Alone().run(work=work)
    assert found is lock
    assert circle["self"]["self"] is circle["self"]


async def test_a_path_sets_an_attribute_of_a_shared_object():
    client = SimpleNamespace(retries=0)

    async def work(store):
        await store.set("client", client)
        await store.set("client.retries", 3)
        return await store.get("client.retries")

    assert await Alone().run(work=work) == client.retries == 3


async def test_a_change_in_place_outside_a_step_reaches_the_next_run():
    ctx = Context(Alone())
    await ctx.store.set("state", {"items": []})
    (await ctx.store.get("state"))["items"].append(1)
    assert await ctx.store.get("state.items") == [1]
    assert await Alone().run(ctx=ctx, work=lambda store: store.get("state.items")) == [1]


# get without await


async def test_a_dict_or_list_can_be_used_without_await(run):
    def record(notes):
        async def tool(store):
            state = store.get("research_notes", {})
            await pause()
            state.update(notes)
            store["research_notes"] = state
            store.get("log").append(json.dumps(store.get("settings")))

        return tool

    state = await run(record({"a": 1}), record({"b": 2}), seed={"log": [], "settings": {"k": 1}})
    assert state["research_notes"] == {"a": 1, "b": 2}
    assert type(state["research_notes"]) is dict
    assert state["log"] == ['{"k": 1}'] * 2


async def test_a_default_can_be_filled_without_await_at_any_depth(run):
    async def branch(store):
        state = store.get("notes", {})
        state.setdefault("tea", []).append("green")
        state["count"] = 1
        store["notes"] = state

    assert await run(branch) == {"notes": {"tea": ["green"], "count": 1}}


@pytest.mark.parametrize("use", [bool, str, lambda n: n + 1, lambda n: n == 1, lambda n: n.real])
async def test_another_value_used_without_await_says_what_to_write(run, use):
    async def branch(store):
        use(store.get("count"))

    with pytest.raises(ContextStateError, match=r'await.*ctx\.store\["count"\]'):
        await run(branch, seed={"count": 1})


async def test_reads_can_be_gathered(run):
    async def branch(store):
        found = await asyncio.gather(store.get("a"), store.get("b"), store.get("b"), store.get("a"))
        await store.set("found", [*found, await asyncio.wait_for(store.get("a"), 5)])

    assert (await run(branch, seed={"a": 1, "b": [2]}))["found"] == [1, [2], [2], 1, 1]


# update, append and edit_state


async def test_update_gives_the_new_value_and_a_failed_one_changes_nothing(run):
    async def branch(store):
        assert await store.update("d.n", lambda n: n + 1, default=4) == 5
        with pytest.raises(ZeroDivisionError):
            await store.update("d", lambda d: d.clear() or 1 / 0)
        with pytest.raises(ValueError, match="absent"):
            await store.update("absent", str)
        with pytest.raises(InputError, match="edit_state"):
            await store.update("d.n", asyncio.sleep)
        with pytest.raises(InputError, match="not a list"):
            await store.append("d", 1)

    assert await run(branch) == {"d": {"n": 5}}


async def test_a_block_is_undone_on_error(run):
    async def branch(store):
        with pytest.raises(ZeroDivisionError):
            async with store.edit_state() as state:
                state["rows"].append(2)
                state["new"] = 1
                state["count"] = 1 / 0
        await store.set("after", 1)

    assert await run(branch, seed={"rows": [1]}) == {"rows": [1], "after": 1}


async def holding(store):
    async with store.edit_state() as state:
        state["a"] = state["count"] = state["count"] + 1
        await pause()
        state["b"] = 1


async def test_a_block_is_one_write_and_awaited_writers_queue_behind_it(run):
    async def reader(store):
        assert "a" not in store
        assert await store.get("count") == 0

    state = await run(holding, reader, lambda store: store.set("count", 9), seed={"count": 0})
    assert state == {"count": 9, "a": 1, "b": 1}


async def test_an_item_write_raises_only_if_it_overlaps_an_open_block(run):
    def writing(key):
        async def branch(store):
            store[key] = 7

        return branch

    assert (await run(holding, writing("other"), seed={"count": 0}))["other"] == 7
    with pytest.raises(StateConflict, match="edit_state"):
        await run(holding, writing("count"), seed={"count": 0})


async def test_a_block_can_neither_wait_for_an_event_nor_nest(run):
    async def branch(store):
        async with store.edit_state() as state:
            with pytest.raises(ContextStateError, match="edit_state"):
                await Context.get_step_context().wait_for_event(Done)
            with pytest.raises(ContextStateError, match="nest"):
                await holding(store)
            state["done"] = True

    assert await run(branch) == {"done": True}


async def test_a_cancelled_block_frees_the_store(run):
    async def impatient(store):
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.005), store.edit_state() as state:
                state["count"] = -1
                await asyncio.Event().wait()

    assert (await run(impatient, holding, seed={"count": 0}))["count"] == 1


async def test_tasks_of_one_step_take_turns_at_blocks(run):
    async def branch(store):
        await asyncio.gather(holding(store), holding(store), holding(store))

    assert (await run(branch, seed={"count": 0}))["count"] == 3


async def test_inside_a_block_the_store_and_the_state_agree(run):
    async def branch(store):
        async with store.edit_state() as state:
            state["a"] = 1
            await store.set("b", 2)
            state["c"] = state["b"] + 1

    assert await run(branch) == {"a": 1, "b": 2, "c": 3}


# Typed state


class Base(BaseModel):
    count: int = 0


class Typed(Base):
    user: Profile = Profile()
    rows: list[int] = []
    low: int = 0
    high: int = 0

    @model_validator(mode="after")
    def ordered(self):
        assert self.low <= self.high
        return self


async def test_typed_state_has_defaults_and_coerces(run):
    async def branch(store):
        assert await store.get_state() == Typed()
        await store.set("count", "3")
        await store.append("rows", "4")
        assert await store.get("count") == 3

    assert await run(branch, model=Typed) == dict(Typed(count=3, rows=[4]))


async def bad_edit(store):
    async with store.edit_state() as state:
        state.user.age = -1


async def bad_change_in_place(store):
    store["rows"].append("x")


@pytest.mark.parametrize(
    "write",
    [
        lambda store: store.set("count", "many"),
        lambda store: store.set("cuont", 1),
        lambda store: store.set("user.age", -1),
        lambda store: store.set("user.agee", 1),
        lambda store: store.set("low", 5),
        lambda store: store.append("rows", "x"),
        lambda store: store.update("count", lambda n: None),
        bad_edit,
        bad_change_in_place,
    ],
)
async def test_typed_state_validates_every_kind_of_write(run, write):
    with pytest.raises(ValidationError):
        await run(write, model=Typed)


async def test_a_refused_write_leaves_typed_state_as_it_was(run):
    async def branch(store):
        with pytest.raises(ValidationError):
            await store.set("user.age", -1)
        assert await store.get("user.age") == 0

    assert await run(branch, model=Typed) == dict(Typed())


async def test_appending_to_a_typed_list_checks_only_the_new_item(run):
    checked = []

    class Log(BaseModel):
        rows: list[Annotated[int, AfterValidator(lambda n: checked.append(n) or n)]] = []

    async def branch(store):
        for text in "123":
            await store.append("rows", text)
        assert checked == [1, 2, 3]
        with pytest.raises(ValidationError, match=r"rows\.3"):
            await store.append("rows", "four")

    assert await run(branch, model=Log) == {"rows": [1, 2, 3]}


class Bounded(BaseModel):
    rows: list[int] = Field([], max_length=1)


class Distinct(BaseModel):
    rows: list[int] = []

    @field_validator("rows")
    @classmethod
    def check(cls, rows):
        assert len(set(rows)) == len(rows)
        return rows


class Budgeted(BaseModel):
    rows: list[int] = []

    @model_validator(mode="after")
    def check(self):
        assert sum(self.rows) < 10
        return self


@pytest.mark.parametrize("model", [Bounded, Distinct, Budgeted])
async def test_an_append_obeys_a_rule_about_the_whole_list(run, model):
    async def branch(store):
        await store.append("rows", 7)
        with pytest.raises(ValidationError):
            await store.append("rows", 7)

    assert await run(branch, model=model) == {"rows": [7]}


async def test_fields_that_are_valid_only_together_change_in_one_block(run):
    async def branch(store):
        async with store.edit_state() as state:
            state.low, state.high = 5, 9

    assert await run(branch, model=Typed) == dict(Typed(low=5, high=9))


async def test_a_base_model_sets_only_its_fields_and_clear_restores_defaults(run):
    state = await run(lambda store: store.set_state(Base(count=2)), seed={"rows": [1]}, model=Typed)
    assert state == dict(Typed(count=2, rows=[1]))
    assert await run(lambda store: store.clear(), seed={"rows": [1]}, model=Typed) == dict(Typed())
    with pytest.raises(ValueError, match="Profile"):
        await run(lambda store: store.set_state(Profile()), model=Typed)


async def test_fields_of_typed_state_merge(run):
    def editing(change):
        async def branch(store):
            state = await store.get_state()
            await pause()
            change(state)
            await store.set_state(state)

        return branch

    branches = editing(lambda s: s.rows.append(1)), editing(lambda s: setattr(s, "count", 1))
    assert await run(*branches, model=Typed) == dict(Typed(count=1, rows=[1]))


# Cost, counted in function calls so that it is the same on any machine


class Loop(Workflow):
    @step
    async def turn(self, ctx: Context, ev: StartEvent | Branch) -> Branch | StopEvent:
        n = ev.n
        await self.work(ctx.store, n)
        return Branch(n=n - 1) if n else StopEvent()


class TypedLoop(Loop):
    @step
    async def unused(self, ctx: Context[Typed], ev: StartEvent) -> None:
        pass


async def calls_made(flow, turns):
    calls = 0

    def count(*_):
        nonlocal calls
        calls += 1

    sys.setprofile(count)
    try:
        await flow.run(n=turns)
    finally:
        sys.setprofile(None)
    return calls


async def add_by_block(store, n):
    async with store.edit_state() as state:
        state[f"key{n}"] = {"n": n}


async def set_then_get(store, n):
    await store.set(f"results.item{n}", {"n": n})
    await store.get(f"results.item{n}")


@pytest.mark.parametrize(
    ("kind", "work"),
    [
        (Loop, lambda store, n: store.append("log", {"n": n})),
        (Loop, lambda store, n: store.append("state.log", {"n": n})),
        (Loop, lambda store, n: store.set(f"key{n}", {"n": n})),
        (Loop, lambda store, n: store.set(f"results.item{n}", {"n": n})),
        (Loop, lambda store, n: store.update(f"counts.item{n}", lambda c: c + 1, default=0)),
        (Loop, add_by_block),
        (Loop, set_then_get),
        (TypedLoop, lambda store, n: store.append("rows", n)),
    ],
    ids=["append", "append-path", "set", "set-path", "update-path", "block", "get-path", "typed"],
)
async def test_a_small_write_costs_the_same_however_much_is_stored(kind, work):
    flow = kind()
    flow.work = work
    await flow.run(n=1)
    assert await calls_made(flow, 160) < 4.5 * await calls_made(flow, 40)
