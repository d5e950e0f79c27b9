"""The SQLite journal's file: what it refuses and leaves untouched, and what erasing removes."""

import multiprocessing
import sqlite3
from contextlib import closing

import pytest

from treadle import InputError, JournalError, RunOwnedError, StartEvent, StopEvent, Workflow, step
from treadle.journal import open_journal
from treadle.journal.protocol import History, RunInfo


class Flow(Workflow):
    @step
    async def only(self, ev: StartEvent) -> StopEvent:
        return StopEvent("done")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


def store(path, run_id="r", text=b"x" * 3000):
    journal = open_journal(path)
    claim = journal.create(RunInfo(run_id, "flow", "input"), text)
    for n in range(20):
        journal.append(claim, text + b"%d" % n, snapshot=text if n == 10 else None)
    journal.deliver(run_id, text)
    journal.release(claim)
    return journal


def execute(path, statement):
    with closing(sqlite3.connect(path)) as db, db:
        db.execute(statement)


def files(path):
    return {file.name: file.read_bytes() for file in path.parent.iterdir()}


def text_file(path):
    path.write_text("name,amount\n" * 100)


def one_byte(path):
    path.write_text("7")


def foreign(path):
    execute(path, "CREATE TABLE runs (distance)")


def newer(path):
    store(path)
    execute(path, "PRAGMA user_version = 1000")


def truncated(path):
    store(path)
    path.write_bytes(path.read_bytes()[:30_000])


def overwritten(path):
    store(path)
    data = path.read_bytes()
    path.write_bytes(data[:4096] + b"\xa5" * (len(data) - 4096))


def without_a_table(path):
    store(path)
    execute(path, "DROP TABLE commits")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (text_file, "not a database"),
        (one_byte, "not a database"),
        (foreign, "not a treadle journal"),
        (newer, "format 1000.*Upgrade"),
        (truncated, "damaged"),
        (overwritten, "damaged"),
        (without_a_table, "damaged"),
    ],
)
async def test_a_file_that_is_no_sound_journal_is_refused_and_untouched(path, spoil, message):
    spoil(path)
    before, flow = files(path), Flow(journal=path)
    for attempt in (flow.run, lambda: flow.resume("r"), lambda: open_journal(path).erase(["r"])):
        with pytest.raises(JournalError, match=message):
            await attempt()
        assert files(path) == before


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE commits SET data = CAST('y' || substr(data, 2) AS BLOB) WHERE id & 255 = 15",
        "DELETE FROM commits WHERE id & 255 = 15",
    ],
)
async def test_a_run_with_a_changed_or_missing_commit_is_refused_and_untouched(path, damage):
    store(path)
    execute(path, damage)
    before = files(path)
    with pytest.raises(JournalError, match=r"damaged \(commit 15"):
        Flow(journal=path).resume("r")
    assert files(path) == before


def test_a_damaged_snapshot_gives_way_to_the_commits(path):
    journal = store(path)
    execute(path, "UPDATE snapshots SET data = x'00'")
    assert journal.read("r") == History(None, journal.read("r", whole=True).commits)


async def test_an_empty_file_and_a_missing_folder_become_journals(path):
    path.touch()
    for spec in (path, path.parent / "new" / "runs.db", f"sqlite:///{path.parent}/a b?c#.db"):
        assert await Flow(journal=spec).run(run_id="r") == "done"
        assert open_journal(spec).info("r").status == "completed"


def test_reading_an_empty_file_leaves_it_empty(path):
    path.touch()
    with pytest.raises(JournalError):
        open_journal(path).info("r")
    assert files(path) == {"runs.db": b""}


async def test_a_folder_is_refused(tmp_path):
    with pytest.raises(JournalError, match="is a file"):
        await Flow(journal=tmp_path).run()


@pytest.mark.parametrize("spec", ["", ":memory:", 7, "mysql://me:secret@db/runs"])
def test_what_names_no_journal_is_refused_without_showing_a_password(spec):
    with pytest.raises(InputError) as caught:
        Flow(journal=spec)
    assert "secret" not in str(caught.value)


async def test_an_idle_journal_is_one_file(path):
    await Flow(journal=path).run()
    assert list(files(path)) == ["runs.db"]


@pytest.mark.parametrize("is_in_use", [False, True])
def test_erasing_leaves_no_byte_of_a_run(path, is_in_use):
    journal = store(path, "kept")
    busy = journal.create(RunInfo("busy", "flow", "input"), b"first") if is_in_use else None
    store(path, "secret-id", b"secret-data" * 1000)
    assert b"secret" in b"".join(files(path).values())
    journal.erase(["secret-id"])
    assert b"secret" not in b"".join(files(path).values())
    assert len(journal.read("kept", whole=True).commits) == 21
    if busy:
        journal.append(busy, b"goes on")
        journal.release(busy)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_is_another_owner(path):
    journal = store(path)
    processes = multiprocessing.get_context("fork")
    claimed, checked = processes.Event(), processes.Event()

    def own():
        journal.claim("r")
        claimed.set()
        checked.wait(30)

    child = processes.Process(target=own)
    child.start()
    try:
        assert claimed.wait(30)
        with pytest.raises(RunOwnedError, match=f"process {child.pid} "):
            journal.claim("r")
    finally:
        checked.set()
        child.join()
    journal.release(journal.claim("r")[0])
