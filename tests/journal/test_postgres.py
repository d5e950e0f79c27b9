"""What the Postgres journal has to survive: other processes, restarts, crashes, lost replies."""

import asyncio
import json
import math
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from treadle import InputError, JournalError, RunOwnedError
from treadle.journal import open_journal
from treadle.journal.postgres.journal import PostgresJournal
from treadle.journal.protocol import MissingJournalError, RunInfo, UnknownRunError
from treadle.support.errors import MissingExtraError
from treadle.workflow.effects.mail import event_message

from ..services import PgBouncer, Postgres, free_port, required, sql, until
from ..workflow import test_children, test_recovery
from ..workflow.stopping import YES, Scripted, ask

pytestmark = pytest.mark.timeout(180)

APP = """
import os, signal
from pathlib import Path
from treadle import *

def note(text):
    with open("notes", "a") as file:
        print(text, file=file)

class Flow(Workflow):
    @step
    async def work(self, ctx: Context, ev: StartEvent) -> StopEvent:
        await ctx.call(note, "charged")
        if (name := ev.get("signal")) and not Path("struck").exists():
            Path("struck").touch()
            os.kill(os.getpid(), getattr(signal, name))
        elif not name:
            await ctx.wait_for_event(HumanResponseEvent, InputRequiredEvent(prefix="Ship?"))
        return StopEvent("shipped")
"""


def create(journal, run_id="r", **facts):
    return journal.create(RunInfo(run_id, "flow", "input", **facts), b"first")


@pytest.fixture
def journal(postgres_url):
    """A second PostgresJournal on the same URL shares nothing with it, like another process's."""
    journal = PostgresJournal(postgres_url)
    yield journal
    for claim in list(journal._claims.values()):
        journal.release(claim)


@pytest.fixture
def treadle(tmp_path, postgres_url):
    (tmp_path / "app.py").write_text(APP)
    with ExitStack() as cleanup:

        def start(*words):
            command = [Path(sys.executable).with_name("treadle"), *words, "--journal", postgres_url]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            process = subprocess.Popen(
                command, cwd=tmp_path, stdin=subprocess.DEVNULL, text=True, **pipes
            )
            cleanup.enter_context(process)
            cleanup.callback(process.kill)
            return process

        yield start


# Opening


def test_many_make_the_journal_at_once_and_agree_on_its_identity(postgres_url):
    with pytest.raises(MissingJournalError, match="no journal in"):
        PostgresJournal(postgres_url).list()
    with ThreadPoolExecutor(8) as pool:
        identities = set(
            pool.map(PostgresJournal.identity, map(PostgresJournal, [postgres_url] * 8))
        )
    assert len(identities) == 1
    assert sql(postgres_url, "SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


def test_a_newer_format_is_refused_untouched(journal, postgres_url):
    journal.identity()
    sql(postgres_url, "UPDATE treadle_journal.format SET version = version + 1")
    with pytest.raises(JournalError, match=r"newer than this treadle's .* Upgrade"):
        create(PostgresJournal(postgres_url))
    assert sql(postgres_url, "SELECT * FROM treadle_journal.runs") == []


def test_each_way_to_miss_the_database_has_one_clear_line(postgres, postgres_url):
    sql(postgres_url, f"CREATE USER guest PASSWORD '{postgres.password}'")
    for url, words in {
        postgres_url.replace("@", "x@"): "password authentication failed.*PGPASSWORD",
        postgres_url + "x": "does not exist.*createdb",
        postgres_url.replace(str(postgres.port), str(free_port())): "refused.*host and port",
        postgres_url.replace("treadle:", "guest:"): "permission denied.*Grant",
    }.items():
        with pytest.raises(JournalError, match=words) as caught:
            create(open_journal(url))
        assert "\n" not in str(caught.value)
        assert postgres.password not in f"{caught.value} {caught.value.__cause__}"


@pytest.mark.parametrize(
    "rest",
    [
        "u:SEC@RET@h/d",
        "u:SEC/RET@h/d",
        "u:SEC%RET@h/d",
        "u:SEC/R?ET@h/d",
        "u:SECRET/d",
        "h?SECRET=1",
    ],
)
def test_a_malformed_url_is_refused_without_being_quoted(rest):
    with pytest.raises(InputError, match="URL can't be read") as caught:
        open_journal(f"postgresql://{rest}")
    assert "SEC" not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("u:a%40b?c@h:1/d", "u@h:1/d"),
        ("h/d?password=a@b&sslmode=require&sslpassword=c", "h/d?sslmode=require"),
        ("/d?host=/run&pass%77ord=a", "/d?host=/run"),
    ],
)
def test_its_name_has_no_password(given, shown):
    assert str(open_journal(f"postgres://{given}")) == f"postgres://{shown}"


def test_a_missing_driver_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(MissingExtraError, match="cluster"):
        open_journal("postgresql:///absent")


async def test_values_that_postgres_text_refuses_survive(postgres_url):
    async def body(ctx):
        return ["a\0b", math.nan]

    await Scripted(body, postgres_url).run(run_id="r")
    text, number = await Scripted(None, postgres_url).resume("r")
    assert text == "a\0b" and math.isnan(number)
    with pytest.raises(UnknownRunError):
        open_journal(postgres_url).info("r\0\ud800")


def test_a_missing_commit_is_reported(journal, postgres_url):
    claim = create(journal)
    journal.append(claim, b"2"), journal.append(claim, b"3")
    sql(postgres_url, "DELETE FROM treadle_journal.commits WHERE position = 1")
    with pytest.raises(JournalError, match=r"damaged \(commit 1"):
        journal.read("r")


@pytest.mark.parametrize(
    "test",
    [
        test_recovery.test_the_same_id_and_input_give_the_stored_result_and_store,
        test_recovery.test_a_run_has_one_owner_within_a_process,
        test_recovery.test_an_append_before_a_wait_is_made_once_over_many_restarts,
        test_recovery.test_finished_branches_do_not_run_again,
        test_recovery.test_effects_from_a_thread_are_committed_while_the_loop_is_blocked,
        test_recovery.test_a_cancelled_run_is_final,
        test_recovery.test_a_stream_can_be_read_again_from_any_number,
        test_recovery.test_a_snapshot_taken_inside_a_step_holds_its_effects,
        test_children.test_a_resumed_parent_finds_its_children_and_starts_none_twice,
        test_children.test_a_retry_reopens_a_failed_child_and_keeps_a_finished_one,
    ],
)
async def test_recovery_is_as_on_sqlite(test, postgres_url):
    await test(postgres_url)


# Other processes


def test_the_commands_work_and_print_no_password(treadle, postgres):
    def output(*words):
        text = treadle(*words).communicate()[0]
        assert postgres.password not in text
        return text

    assert "--journal postgresql://treadle@127" in output("run", "app.py:Flow", "--run-id", "r")
    assert "Ship?" in output("runs", "show", "r")
    output("runs", "respond", "r", "yes")
    assert "shipped" in output("runs", "resume", "r", "app.py:Flow")
    assert [run["status"] for run in json.loads(output("runs", "list", "--json"))] == ["completed"]


@pytest.mark.parametrize("is_driven", [False, True])
def test_the_cancel_command_ends_a_run(treadle, journal, is_driven):
    journal.identity()
    run = treadle("run", "app.py:Flow", "--run-id", "r", *(["--wait"] if is_driven else []))
    until(lambda: journal.list(status="waiting") if is_driven else run.poll())
    assert bool(journal.info("r").owner) == is_driven
    assert treadle("runs", "cancel", "r").communicate()[0] == "Cancelled r.\n"
    assert ("was cancelled" in run.communicate()[0]) == is_driven
    assert journal.info("r").status == "cancelled"


def test_a_killed_process_keeps_its_commits_and_loses_its_run_at_once(treadle, tmp_path):
    words = "run", "app.py:Flow", "--run-id", "r", "--input", '{"signal": "SIGKILL"}'
    assert treadle(*words).wait() == -signal.SIGKILL
    assert "shipped" in treadle(*words).communicate()[0]
    assert (tmp_path / "notes").read_text() == "charged\n"


def test_a_frozen_owner_holds_only_a_lease_and_is_refused_when_it_thaws(
    treadle, journal, postgres_url
):
    frozen = treadle("run", "app.py:Flow", "--run-id", "r", "--input", '{"signal": "SIGSTOP"}')
    until(lambda: psutil.Process(frozen.pid).status() == psutil.STATUS_STOPPED)
    with pytest.raises(RunOwnedError, match=f"process {frozen.pid}"):
        journal.claim("r")
    assert sql(postgres_url, "SELECT pid FROM pg_stat_activity WHERE state ~ 'in trans'") == []
    sql(postgres_url, "UPDATE treadle_journal.leases SET expires = now()")
    _, history = journal.claim("r")
    frozen.send_signal(signal.SIGCONT)
    assert "taken over" in frozen.communicate()[0]
    assert journal.read("r") == history


def test_of_processes_that_claim_at_once_one_wins(journal, postgres_url):
    journal.release(create(journal))
    others = [PostgresJournal(postgres_url) for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        tries = {other: pool.submit(other.claim, "r") for other in others}
    [winner] = [o for o in others if not isinstance(tries[o].exception(), RunOwnedError)]
    winner.release(tries[winner].result()[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_has_its_own_connections_and_none_of_the_parents_runs(postgres_url):
    journal = open_journal(postgres_url)
    claim = create(journal)
    journal.sync().result()
    if (pid := os.fork()) == 0:
        try:
            with pytest.raises(RunOwnedError):
                journal.append(claim, b"not mine")
            journal.append(create(journal, "child"), b"2", "completed")
            journal.sync().result(60)
            os._exit(0)
        finally:
            os._exit(1)
    for _ in range(200):
        journal.append(claim, b"parent")
    assert os.waitpid(pid, 0)[1] == 0
    journal.release(claim)
    assert (len(journal.read("r").commits), journal.info("child").status) == (201, "completed")


async def test_many_runs_share_a_few_connections(postgres_url):
    async def body(ctx):
        return await ctx.call(lambda: 1)

    flow = Scripted(body, postgres_url)
    assert sum(await asyncio.gather(*(flow.run() for _ in range(100)))) == 100
    query = "SELECT application_name FROM pg_stat_activity WHERE datname = current_database()"
    assert 0 < sql(postgres_url, query).count(("treadle",)) <= 6


async def test_busy_runs_share_commits_and_begin_no_call_before_theirs_is_stored(postgres_url):
    other = PostgresJournal(postgres_url)

    async def body(ctx):
        async def stored():
            return len(other.read(ctx.run_id).commits)

        return [await ctx.call(stored) for _ in range(5)]

    flow = Scripted(body, postgres_url)
    results = await asyncio.gather(*(flow.run(run_id=str(n)) for n in range(20)))
    assert results == [[2, 4, 6, 8, 10]] * 20
    assert [await flow.resume(str(n)) for n in range(20)] == results


async def test_a_busy_run_that_is_taken_over_makes_no_more_calls_and_stops_no_other(
    journal, postgres_url
):
    calls = []

    async def body(ctx):
        async def note(n):
            calls.append((ctx.run_id, n))

        for n in range(5):
            if (ctx.run_id, n) == ("7", 3):
                journal.claim("7", force=True)
            await ctx.call(note, n)

    flow = Scripted(body, postgres_url)
    runs = [flow.run(run_id=str(n)) for n in range(20)]
    results = await asyncio.gather(*runs, return_exceptions=True)
    assert isinstance(results.pop(7), RunOwnedError) and results == [None] * 19
    assert [n for run_id, n in calls if run_id == "7"] == [0, 1, 2]


def test_live_events_of_any_size_reach_another_process_in_order(journal, postgres_url):
    heard, messages = [], [b"same", b"same", b"x" * 50_000, 'é\0"'.encode() * 9000, b"last"]
    with PostgresJournal(postgres_url).subscribe("r", heard.append):
        until(lambda: journal.publish("r", b"ready?") or heard)
        for message in messages:
            journal.publish("r", message), journal.publish("other", b"not for it")
        until(lambda: heard[-1] == b"last")
    assert [message for message in heard if message != b"ready?"] == messages


def test_a_due_run_is_handed_to_one_sender_until_its_time_is_up(journal):
    for run_id in "abc":
        journal.enqueue(RunInfo(run_id, "flow", "input", served="flow"), b"first")
    create(journal, "owned", served="flow")
    assert sorted(journal.take_unsent(["flow"], 2, 600, 9)) == [("a", "flow"), ("b", "flow")]
    assert journal.take_unsent(["other"], 9, 600, 9) == []
    assert journal.take_unsent(["flow"], 9, 600, 9) == [("c", "flow")]
    journal.acknowledge(["a"], -1), journal.postpone("b", time.time(), "its due time changes")
    assert sorted(journal.take_unsent(["flow"], 9, 600, 9)) == [("a", "flow"), ("b", "flow")]


def test_only_the_oldest_new_runs_of_each_name_are_sent_ahead(journal):
    for run_id, name in zip("abcd", ["flow", "flow", "other", "flow"], strict=True):
        journal.enqueue(RunInfo(run_id, name, "input", served=name), b"first")

    def sent():
        return sorted(run_id for run_id, _ in journal.take_unsent(["flow", "other"], 9, 600, 1))

    assert (sent(), sent()) == (["a", "c"], [])
    claim, _ = journal.claim("a")
    assert sent() == ["b"]
    journal.append(claim, b"second"), journal.release(claim)
    journal.postpone("a", time.time(), "it has begun, so it need not wait behind the others")
    assert sent() == ["a"]


# Lost replies


@contextmanager
def losing_replies(port, marks):
    """A relay to `port`. It hangs up in place of the reply to the first request with each mark."""

    def relay(client):
        is_doomed = False
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", port)) as server:
            while data := (source := select.select([client, server], [], [])[0][0]).recv(65536):
                if source is server and is_doomed:
                    return
                for mark in [mark for mark in marks if source is client and mark in data]:
                    is_doomed = True
                    marks.remove(mark)
                (client if source is server else server).sendall(data)

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=[door.accept()[0]], daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as door:
        threading.Thread(target=serve, daemon=True).start()
        yield door.getsockname()[1]


def test_a_write_whose_reply_is_lost_happens_once(postgres, postgres_url):
    marks = [b"<made>", b"<queued>", b"<plain>", b"<mail>", b"<end>"]
    with losing_replies(postgres.port, marks) as port:
        journal = PostgresJournal(postgres_url.replace(str(postgres.port), str(port)))
        claim = journal.create(RunInfo("r", "flow", "input"), b"<made>")
        assert journal.enqueue(RunInfo("q", "flow", "input"), b"<queued>")
        journal.append(claim, b"<plain>")
        journal.deliver("r", b"<mail>")
        journal.append(claim, b"<end>", "completed")
        journal.release(claim)
        assert journal.read("r").commits == [b"<made>", b"<plain>", b"<end>"]
        assert ([mail for _, mail in journal.inbox("r")], marks) == ([b"<mail>"], [])


# Restarts and crashes


@pytest.fixture(scope="module")
def own_server():
    with required(Postgres)(fsync="off", autovacuum="off") as server:
        yield server


@contextmanager
def lost_in_a_crash(server):
    """What the block commits without syncing is still in memory when the server is killed."""
    query = (
        "SELECT pid FROM pg_stat_activity WHERE backend_type IN ('walwriter', 'background writer')"
    )
    time.sleep(0.3)  # for the sync that a journal makes as it starts to listen
    for [pid] in sql(server.url(), query):
        os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        server.restart(crash=True)


async def test_a_run_goes_on_through_a_restart_and_misses_no_mail(own_server):
    url, calls = own_server.new_database(), []

    def charge():
        calls.append(own_server.stop())
        threading.Timer(0.3, own_server.start).start()

    async def body(ctx):
        await ctx.call(charge)
        return await ask(ctx)

    handler, other = Scripted(body, url).run(run_id="r"), PostgresJournal(url)
    await anext(aiter(handler.stream_events()))
    own_server.restart()
    other.deliver("r", event_message(YES))
    assert (await handler, len(calls)) == ("yes", 1)


def test_an_owner_notices_commits_lost_in_a_crash_and_leaves_no_gap(own_server):
    journal = PostgresJournal(own_server.new_database())
    writer, syncer, sleeper = (
        create(journal, run_id) for run_id in ("writer", "syncer", "sleeper")
    )
    sleeper.on_mail = (woken := threading.Event()).set
    journal.append(writer, b"synced")
    journal.sync().result()
    with lost_in_a_crash(own_server):
        for claim in (writer, syncer, sleeper):
            journal.append(claim, b"lost")
        unborn = create(journal, "unborn")
    for claim in (writer, unborn):
        with pytest.raises(JournalError, match=f"lost the last commits of run '{claim.run_id}'"):
            journal.append(claim, b"after a gap")
        journal.release(claim)
    for _ in range(2):
        with pytest.raises(JournalError, match="lost the last commits"):
            journal.sync().result()
    with pytest.raises(JournalError, match="lost the last commits of run 'syncer'"):
        journal.park(syncer, None, 0)
    assert woken.wait(60)
    with pytest.raises(JournalError, match="lost the last commits of run 'sleeper'"):
        journal.inbox("sleeper")
    journal.release(syncer), journal.release(sleeper)
    claim, history = journal.claim("writer")
    journal.append(claim, b"again")
    journal.sync().result()
    journal.release(claim)
    assert history.commits == [b"first", b"synced"]


def test_accepted_runs_and_mail_survive_a_crash_and_a_lost_claim_writes_nothing(own_server):
    journal, other = map(PostgresJournal, [own_server.new_database()] * 2)
    create(journal, "kept")
    with lost_in_a_crash(own_server):
        journal.enqueue(RunInfo("r", "flow", "input"), b"first")
        journal.deliver("r", b"mail")
        lost, _ = journal.claim("r")
    assert len(other.inbox("r")) == 1
    claim, _ = other.claim("r")
    with pytest.raises(RunOwnedError):
        journal.append(lost, b"stale")
    other.release(claim), journal.release(lost), journal.release(journal._claims["kept"])


def test_a_long_outage_is_reported_and_a_release_made_during_it_takes_effect(
    own_server, monkeypatch
):
    monkeypatch.setattr("treadle.journal.protocol.PATIENCE_SECONDS", 0.3)
    journal, other = map(PostgresJournal, [own_server.new_database()] * 2)
    claim, kept = create(journal), create(journal, "kept")
    own_server.stop()
    try:
        journal.append(claim, b"2")
        with pytest.raises(JournalError, match="Postgres is running"):
            journal.sync().result()
        journal.release(claim)
    finally:
        own_server.start()
    until(lambda: other.info("r").owner is None, 25)
    assert other.info("kept").owner
    journal.release(kept)


# Poolers and failovers


async def test_a_transaction_pooler_is_refused_with_nothing_left_to_its_clients(postgres_url):
    required(PgBouncer)
    with PgBouncer(postgres_url, "transaction") as pooler:
        with pytest.raises(JournalError, match="direct URL"):
            await Scripted(lambda ctx: ctx.call(int), pooler.url).run()
        assert sql(pooler.url, "SHOW synchronous_commit") == [("on",)]
        assert "treadle" not in sql(pooler.url, "SHOW search_path")[0][0]


async def test_a_session_pooler_works(postgres_url):
    required(PgBouncer)
    with PgBouncer(postgres_url, "session") as pooler:
        assert await Scripted(lambda ctx: ctx.call(int), pooler.url).run() == 0


def read_only(server, url):
    name = url.rpartition("/")[2]
    setting = f"ALTER DATABASE {name} SET default_transaction_read_only = "
    sql(server.url(), setting + "on")
    ending = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = %s"
    sql(server.url(), ending, name)
    return lambda: sql(server.url(), setting + "off")


def stopped(server, url):
    server.stop()
    return server.start


@pytest.mark.parametrize("outage", [read_only, stopped])
async def test_the_loop_stays_free_in_an_outage_and_every_run_goes_on(own_server, outage):
    url, is_away, calls = own_server.new_database(), asyncio.Event(), []

    async def work(ctx):
        await is_away.wait()
        return await ctx.call(lambda: calls.append(ctx.run_id))

    async def parent(ctx):
        await is_away.wait()
        return await Scripted(work).run()

    early = [Scripted(body, url).run() for body in (work, parent, ask)]
    await anext(aiter(early[2].stream_events()))
    recover = await asyncio.to_thread(outage, own_server, url)
    try:
        is_away.set()
        late = [Scripted(body, url).run(run_id=body.__name__) for body in (work, ask)]
        gone = Scripted(ask, url).run()
        early[2].ctx.send_event(YES), late[1].ctx.send_event(YES)
        cancelling = asyncio.ensure_future(gone.cancel_run())
        await asyncio.sleep(0.5)  # a blocked loop would get here only once the runs had failed
        assert not (calls or any(each.is_done() for each in (*early, *late)))
    finally:
        await asyncio.to_thread(recover)
    assert await asyncio.gather(*early, *late) == [None, None, "yes", None, "yes"]
    await cancelling
    assert gone.cancelled() and len(calls) == len(set(calls)) == 3
    assert {run.status for run in open_journal(url).list()} == {"completed", "cancelled"}
