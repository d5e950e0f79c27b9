"""Large dicts and lists in the store are copied and validated only where they are touched."""

import copy
import json
import random

import pytest
from pydantic import BaseModel, ValidationError, field_validator

from treadle import Context, StartEvent, StopEvent, Workflow, step

from .stopping import Scripted


def mark(entry):
    entry["seen"].append(1)


DICT_EDITS = [
    lambda d: mark(d["5"]),
    lambda d: mark(d.get("6")),
    lambda d: mark(d.setdefault("7", None)),
    lambda d: d.update(moved=d.pop("8", {"seen": []})),
    lambda d: mark(d.popitem()[1]),
    lambda d: [mark(each) for each in d.values()],
    lambda d: [mark(each) for _, each in d.items()],
    lambda d: mark(dict(d)["9"]),
    lambda d: mark({**d}["9"]),
    lambda d: mark((d | {})["10"]),
    lambda d: mark(({} | d)["10"]),
    lambda d: mark(copy.copy(d)["11"]),
    lambda d: mark(copy.deepcopy(d)["11"]),
    lambda d: d.update(new={"seen": [len(json.dumps(d))]}),
]
LIST_EDITS = [
    lambda items: mark(items[5]),
    lambda items: mark(items[-2]),
    lambda items: mark(items[3:9][0]),
    lambda items: items.append({"seen": []}),
    lambda items: items.insert(0, {"seen": []}),
    lambda items: items.__setitem__(4, {"seen": [4]}),
    lambda items: items.__delitem__(1),
    lambda items: mark(items.pop()),
    lambda items: items.reverse(),
    lambda items: items.sort(key=lambda each: -len(each["seen"])),
    lambda items: [mark(each) for each in items],
    lambda items: mark(next(reversed(items))),
    lambda items: mark(list(items)[7]),
    lambda items: mark(([] + items)[8]),  # noqa: RUF005
]


@pytest.mark.parametrize("is_undone", [False, True])
async def test_a_block_changes_a_large_value_as_plain_python_would(db, is_undone):
    def start():
        entries = {str(n): {"seen": [n]} for n in range(40)}
        return {"dict": entries, "list": [{"seen": [n]} for n in range(40)]}

    async def body(ctx, seed):
        chance, expected = random.Random(seed), start()
        await ctx.store.set("big", start())
        try:
            async with ctx.store.edit_state() as state:
                for key, edits in [("dict", DICT_EDITS), ("list", LIST_EDITS)] * 3:
                    edit = chance.choice(edits)
                    edit(state.big[key]), edit(expected[key])
                assert state.big == expected
                if is_undone:
                    raise KeyError
        except KeyError:
            return start()
        return expected

    for seed in range(60):
        expected = await Scripted(body, db).run(run_id=str(seed), seed=seed)
        stored = Scripted(body, db).resume(str(seed))
        assert await stored.ctx.store.get("big") == expected


async def test_typed_state_validates_the_entry_that_is_added_and_no_other():
    checked = []

    class Entry(BaseModel, revalidate_instances="always"):
        n: int

        @field_validator("n")
        @classmethod
        def note(cls, n):
            checked.append(n)
            return n

    class Results(BaseModel):
        by_name: dict[str, Entry] = {}
        in_order: list[Entry] = []

    class Adding(Workflow):
        @step
        async def add(self, ctx: Context[Results], ev: StartEvent) -> StopEvent:
            for n in range(50):
                await ctx.store.set(f"by_name.set{n}", {"n": str(n)})
                async with ctx.store.edit_state() as state:
                    state.by_name[f"edit{n}"] = {"n": n}
                    state.in_order.append({"n": n})
            assert len(checked) == 150
            with pytest.raises(ValidationError, match=r"by_name\.bad\.n"):
                await ctx.store.set("by_name.bad", {"n": "x"})
            return StopEvent(await ctx.store.get_state())

    state = await Adding().run()
    assert [each.n for each in state.by_name.values()] == [n // 2 for n in range(100)]
    assert [each.n for each in state.in_order] == list(range(50))
