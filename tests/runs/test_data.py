"""Encryption, backups, and erasing a caller."""

import asyncio
import base64
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from treadle import Caller, FunctionAgent, InputError, JournalError, Recall, Runs
from treadle.journal import sealing
from treadle.testing import ScriptedLLM, call

from ..services import sql
from ..workflow.test_formats import SAMPLES, check_resuming, sample  # noqa: F401 (a fixture)
from .test_deploys import ask, flow_of, leave_waiting

KEY = "TREADLE_JOURNAL_KEY"
OLD, NEW = (base64.urlsafe_b64encode(bytes([n]) * 32).decode() for n in (0xFB, 0xFC))

DIE_AFTER = """
import os, sys
from treadle import Runs
from treadle.journal import sealing

sealing.TRUST_SECONDS, sealing._BATCH = 0, 5
left, seal = int(sys.argv[2]), sealing.SealedTables._seal

def dying(self, data):
    global left
    if (left := left - 1) < 0:
        os.kill(os.getpid(), 9)
    return seal(self, data)

sealing.SealedTables._seal = dying
Runs(sys.argv[1]).encrypt()
"""


@pytest.fixture(autouse=True)
def _no_pause(monkeypatch):
    monkeypatch.setattr(sealing, "TRUST_SECONDS", 0.05)


def contents(journal):
    """All that someone with the files, or with the database, could read."""
    if not str(journal).startswith("postgresql:"):
        return b"".join(file.read_bytes() for file in Path(journal).parent.glob("runs.db*"))
    tables = sql(journal, "SELECT tablename FROM pg_tables WHERE schemaname = 'treadle_journal'")
    rows = [
        sql(journal, f"SELECT * FROM treadle_journal.{name}")
        for [name] in tables
        if name != "leases"
    ]
    return repr(rows).encode()


def remembering(journal):
    def reply(messages):
        last = messages[-1]
        return "Noted." if last.role == "tool" else call("remember", fact=last.content[-20:])

    return FunctionAgent(
        llm=ScriptedLLM(reply), recall=Recall(facts=True, by_meaning=False), journal=journal
    )


async def fill(journal, word="xyzzy"):
    """Put the word in a commit, a snapshot, a message, a turn, a fact and a schedule."""

    async def body(ctx):
        for number in range(140):
            await ctx.store.set("word", await ctx.call(str, f"{word} {number}"))
        return await ask(ctx, f"{word}?")

    flow = flow_of(body, journal)
    await leave_waiting(flow.run(run_id=f"r{len(word)}", secret=word))
    Runs(journal).answer(f"r{len(word)}", word)
    for _ in range(2):
        await remembering(journal).run(f"I am {word}", session_id=f"s{len(word)}")
    assert len(Runs(journal).list(input=word)) == 3
    return flow


async def test_a_journal_made_with_a_key_holds_nothing_in_the_clear(journal, monkeypatch):
    monkeypatch.setenv(KEY, OLD)
    with Caller("ann"):
        flow = await fill(journal)
    Runs(journal).schedule("job", "Flow", "@daily", input={"secret": "xyzzy"})
    assert b"xyzzy" not in contents(journal) and OLD.encode() not in contents(journal)
    assert await flow.resume("r5") == "xyzzy"


@pytest.mark.parametrize(
    ("given", "said"),
    [("", "is encrypted. Set"), (NEW, "a key that is not in"), ("hunter2", "32 random bytes")],
)
async def test_a_missing_or_wrong_key_is_an_error_that_changes_nothing(
    journal, monkeypatch, given, said
):
    monkeypatch.setenv(KEY, OLD)
    flow, runs = flow_of(ask, journal), Runs(journal)
    await leave_waiting(flow.run(run_id="r"))
    before = contents(journal)
    monkeypatch.setenv(KEY, given)
    for attempt in (
        *(runs.list, runs.encrypt, flow.run, lambda: flow.resume("r"), lambda: runs.erase("r")),
        *(lambda: runs.answer("r", "yes"), lambda: runs.schedule("job", "Flow", "@daily")),
    ):
        with pytest.raises(JournalError, match=said) as caught:
            attempt()
        assert not given or given not in str(caught.value)
    assert contents(journal) == before


async def test_a_journal_is_encrypted_in_place_and_its_key_changed(journal, monkeypatch):
    with Caller("ann"):
        flow, runs = await fill(journal), Runs(journal)
    assert b"xyzzy" in contents(journal)
    monkeypatch.setenv(KEY, OLD)
    assert runs.encrypt() > 280 and runs.encrypt() == 0
    assert b"xyzzy" not in contents(journal)
    monkeypatch.setenv(KEY, f"{NEW},{OLD}")
    await fill(journal, "plugh!")
    monkeypatch.setenv(KEY, OLD)  # a process that has yet to be given the new key
    assert runs.get("r6").input == {"secret": "plugh!"}
    monkeypatch.setenv(KEY, f"{NEW}, {OLD}")
    runs.encrypt()
    monkeypatch.setenv(KEY, NEW)
    assert len(runs.list(input="xyzzy")) == 3 and await flow.resume("r5") == "xyzzy"
    assert str(await remembering(journal).run("Again", session_id="s5")) == "Noted."
    monkeypatch.setenv(KEY, OLD)
    with pytest.raises(JournalError, match="not in"):
        runs.list()


async def test_a_run_that_is_under_way_follows_a_change_of_key(journal, monkeypatch):
    async def body(ctx):
        while not changed.done():
            await ctx.call(asyncio.sleep, 0.01)

    monkeypatch.setenv(KEY, f"{OLD},{NEW}")
    command = [Path(sys.executable).with_name("treadle"), "runs", "encrypt", "--journal", journal]
    env = os.environ | {KEY: f"{NEW},{OLD}"}
    handler = flow_of(body, journal).run(run_id="r")
    changed = asyncio.create_task(asyncio.to_thread(subprocess.check_call, command, env=env))
    await asyncio.gather(handler, changed)
    monkeypatch.setenv(KEY, NEW)
    assert Runs(journal).get("r").to_json(timeline=True)["status"] == "completed"


async def test_a_released_journal_is_encrypted_through_kills(journal, monkeypatch, sample):  # noqa: F811
    if journal.startswith("postgresql:"):
        sql(journal, (SAMPLES / "journal-1.sql").read_text("utf-8"))
    else:
        shutil.copy(SAMPLES / "journal-1.sqlite", journal)
    assert b"gold" in contents(journal)
    whole = Runs(journal).get("order").to_json(timeline=True)
    monkeypatch.setenv(KEY, OLD)
    for rows in (0, 7, 100):
        assert (
            subprocess.run([sys.executable, "-c", DIE_AFTER, journal, str(rows)]).returncode == -9
        )
        assert Runs(journal).get("order").to_json(timeline=True) == whole
    Runs(journal).encrypt()
    assert b"gold" not in contents(journal)
    await check_resuming(sample, journal)


@pytest.mark.parametrize("to", ["file", "postgres"])
async def test_a_backup_of_a_journal_in_use_is_whole(journal, to, tmp_path, monkeypatch, request):
    monkeypatch.setenv(KEY, OLD)
    with Caller("ann"):
        flow = await fill(journal)
    Runs(journal).schedule("job", "Flow", "@daily")
    live = flow_of(ask, journal).run(run_id="live")
    await anext(live.stream_events())
    copy = (
        tmp_path / "new/copy.db"
        if to == "file"
        else request.getfixturevalue("postgres").new_database()
    )
    Runs(journal).backup(copy)
    await live.cancel_run()
    with pytest.raises(InputError, match="already"):
        Runs(journal).backup(copy)

    Runs(copy).answer("live", "restored")
    assert await flow_of(ask, copy).resume("live") == "restored"
    assert await type(flow)(journal=copy).resume("r5") == "xyzzy"
    with Caller("ann"):
        agent = remembering(copy)
        await agent.run("Who am I?", session_id="s5")
    assert [m.content for m in agent.llm.requests[0].messages].count("I am xyzzy") == 2
    assert "xyzzy" in agent.llm.requests[0].messages[-1].content  # the fact
    assert [each.name for each in Runs(copy).schedules()] == ["job"]


async def test_erasing_a_caller_leaves_no_trace_of_them_and_all_of_the_others(journal):
    with Caller("zelda"):
        flow = await fill(journal)
    with Caller("bob"):
        await fill(journal, "plugh!")
    runs = Runs(journal)
    runs.fork(runs.fork("r5", flow, before=1).run_id, flow, before=1)
    assert len(runs.erase_caller("zelda")) == 5
    assert b"xyzzy" not in contents(journal) and b"zelda" not in contents(journal)
    assert [run.caller for run in runs.list(input="plugh")] == ["bob"] * 3
