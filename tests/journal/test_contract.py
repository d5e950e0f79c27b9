"""What every journal does. A new kind of journal is added to the `journal` fixture."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest

from treadle import JournalError, RunOwnedError
from treadle.journal import open_journal
from treadle.journal.memory import MemoryJournal
from treadle.journal.protocol import History, Journal, RunInfo


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def journal(request, tmp_path):
    if request.param == "postgres":
        return open_journal(request.getfixturevalue("postgres_url"))
    return MemoryJournal() if request.param == "memory" else open_journal(tmp_path / "runs.db")


@pytest.fixture
def create(journal):
    claims = []

    def create(run_id="r", parent=None):
        claims.append(journal.create(RunInfo(run_id, "flow", "input", parent), b"first"))
        return claims[-1]

    yield create
    for claim in filter(None, claims):
        journal.release(claim)


def test_a_new_run_has_its_facts_an_owner_and_its_first_commit(journal, create):
    assert isinstance(journal, Journal)
    create('it\'s 100% "r"; --', parent="p")
    [run] = journal.list()
    assert (run.workflow, run.input, run.parent, run.status) == ("flow", "input", "p", "running")
    assert run.owner and run.created == run.updated > 0
    assert journal.info(run.run_id) == run
    assert journal.read(run.run_id) == History(None, [b"first"])


def test_an_id_that_is_taken_is_not_created_again(journal, create):
    journal.release(create())
    assert create() is None
    assert journal.read("r").commits == [b"first"]


def test_commits_come_back_in_order_and_apart_from_other_runs(journal, create):
    claims = [create("a"), create("b")]
    commits = [bytes([n]) * n for n in range(256)]
    for commit in commits:
        for claim in claims:
            journal.append(claim, claim.run_id.encode() + commit)
    assert journal.sync().result(30) is None
    assert journal.read("b").commits == [b"first", *(b"b" + commit for commit in commits)]


def test_a_snapshot_stands_for_the_commits_up_to_its_own(journal, create):
    claim = create()
    journal.append(claim, b"2", snapshot=b"old")
    journal.append(claim, b"3", snapshot=b"new")
    assert journal.read("r") == History(b"new", [])
    journal.release(claim)
    claim, history = journal.claim("r")
    assert (claim.commits, history) == (3, History(b"new", []))
    journal.append(claim, b"4")
    journal.release(claim)
    assert journal.read("r") == History(b"new", [b"4"])
    assert journal.read("r", whole=True) == History(None, [b"first", b"2", b"3", b"4"])


def test_an_owned_run_can_be_claimed_only_once_it_is_released(journal, create):
    claim = create()
    with pytest.raises(RunOwnedError, match="'r' is owned by"):
        journal.claim("r")
    journal.release(claim)
    assert journal.info("r").owner is None
    later, _ = journal.claim("r")
    assert later.epoch > claim.epoch
    journal.release(later)


def test_an_older_claim_can_neither_append_nor_release(journal, create):
    old = create()
    journal.release(old)
    new, _ = journal.claim("r")
    with pytest.raises(RunOwnedError, match="taken over"):
        journal.append(old, b"stale", "completed", b"snapshot")
    journal.release(old)
    journal.append(new, b"fresh")
    journal.release(new)
    assert journal.read("r") == History(None, [b"first", b"fresh"])
    assert journal.info("r").status == "running"


def test_of_threads_that_claim_at_once_one_wins(journal, create):
    journal.release(create())
    with ThreadPoolExecutor(8) as pool:
        tries = [pool.submit(journal.claim, "r") for _ in range(8)]
    [winner] = [each for each in tries if not isinstance(each.exception(), RunOwnedError)]
    journal.release(winner.result()[0])


def test_threads_append_to_their_runs_at_once(journal, create):
    def fill(run_id):
        claim = create(run_id)
        for n in range(50):
            journal.append(claim, b"%d" % n)
        journal.sync().result(30)
        journal.release(claim)
        return journal.read(run_id).commits[1:]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(fill, "abcdefgh")) == [[b"%d" % n for n in range(50)]] * 8


def test_mail_is_announced_and_stays_until_a_commit_has_read_it(journal, create):
    claim, has_mail = create(), threading.Event()
    claim.on_mail = has_mail.set
    journal.deliver("r", b"one")
    journal.deliver("r", b"two")
    assert has_mail.wait(30)
    [(first, one), (second, two)] = journal.inbox("r")
    assert (one, two) == (b"one", b"two")
    journal.append(claim, b"read one", read_mail=first)
    assert journal.inbox("r") == [(second, b"two")]
    journal.append(claim, b"read two", read_mail=second)
    journal.deliver("r", b"three")
    assert journal.inbox("r")[0][0] > second


@pytest.mark.parametrize("status", ["waiting", "failed", "completed", "cancelled"])
def test_only_a_final_run_refuses_mail(journal, create, status):
    claim = create()
    journal.append(claim, b"end", status)
    journal.release(claim)
    if status in ("completed", "cancelled"):
        with pytest.raises(JournalError, match=f"is {status}"):
            journal.deliver("r", b"mail")
    else:
        journal.deliver("r", b"mail")
        assert len(journal.inbox("r")) == 1


def test_runs_are_listed_newest_first_by_status_and_parent(journal, create):
    def listed(**filters):
        return "".join(run.run_id for run in journal.list(**filters))

    create("a"), create("b", parent="a")
    journal.append(create("c", parent="a"), b"end", "failed")
    assert (listed(), listed(limit=2), listed(limit=0)) == ("cba", "cb", "")
    assert (listed(status="running"), listed(parent="a")) == ("ba", "cb")
    assert listed(status="running", parent="a", limit=1) == "b"
    create("a%"), create("ab")
    assert (listed(prefix="a"), listed(prefix="a%")) == ("aba%a", "a%")


def test_an_unknown_run_is_named(journal, create):
    create()
    methods = [journal.claim, journal.read, journal.info, journal.inbox]
    for method in (*methods, lambda r: journal.deliver(r, b""), lambda r: journal.erase([r])):
        with pytest.raises(JournalError, match="no run 'other'"):
            method("other")


def test_text_that_a_database_refuses_is_no_id_and_can_be_a_problem(journal):
    enqueue(journal, "a")
    with pytest.raises(JournalError, match="no run"):
        journal.info("a\0\ud800")
    assert journal.postpone("a", time.time(), "No file \udcff.")
    assert journal.info("a").problem.startswith("No file")


def test_erasing_takes_all_or_none_and_frees_the_id(journal, create):
    claim = create("a")
    journal.append(claim, b"2", snapshot=b"snapshot")
    journal.deliver("a", b"mail")
    journal.release(claim)
    create("b")
    with pytest.raises(RunOwnedError):
        journal.erase(["a", "b"])
    assert journal.read("a").snapshot == b"snapshot"
    journal.erase(["a", "a"])
    assert [run.run_id for run in journal.list()] == ["b"]
    create("a")
    assert (journal.read("a"), journal.inbox("a")) == (History(None, [b"first"]), [])


def enqueue(journal, run_id, served="flow", parent=None):
    return journal.enqueue(RunInfo(run_id, "flow", "input", parent, served=served), b"first")


def due(journal, names=("flow",), ahead=1, limit=9):
    return "".join(run.run_id for run in journal.due(names, time.time() + ahead, limit))


def test_a_served_run_is_due_from_its_start_to_its_end_unless_it_has_an_owner(journal):
    assert [enqueue(journal, run_id) for run_id in "aba"] == [True, True, False]
    enqueue(journal, "c", "other"), enqueue(journal, "d", None)
    assert (due(journal), due(journal, limit=1), due(journal, ahead=-60)) == ("ab", "a", "")
    assert (due(journal, ["other", "flow"]), due(journal, [])) == ("abc", "")
    claim, history = journal.claim("a")
    assert (history.commits, due(journal, limit=1)) == ([b"first"], "b")
    assert journal.backlog(["flow"], time.time() + 1) == 2
    journal.append(claim, b"end", "failed")
    assert journal.deliver("a", b"mail") is None and journal.info("a").due is None
    journal.append(claim, b"reopen", "running")
    journal.release(claim)
    assert due(journal) == "ba"


def test_a_parked_run_is_due_at_its_time_or_with_mail_for_its_family(journal):
    enqueue(journal, "a"), enqueue(journal, "b", None, "a"), enqueue(journal, "c", None, "b")
    enqueue(journal, "d", "other", "a")
    claim, _ = journal.claim("a")
    assert journal.deliver("c", b"mail", sync=False) == "a"
    assert not journal.park(claim, None, 0)
    assert journal.park(claim, time.time() + 100, journal.info("a").letters)
    journal.release(claim)
    assert journal.deliver("d", b"mail") == "d"
    assert (due(journal), due(journal, ahead=200)) == ("", "a")
    journal.deliver("b", b"mail")
    assert due(journal) == "a"


def test_claiming_a_parked_run_makes_it_due_and_force_fences_its_owner(journal):
    enqueue(journal, "a")
    old, _ = journal.claim("a")
    assert journal.park(old, None, 0) and journal.info("a").due is None
    new, _ = journal.claim("a", force=True)
    for write in (lambda: journal.park(old, None, 0), lambda: journal.append(old, b"stale")):
        with pytest.raises(RunOwnedError):
            write()
    journal.release(old)
    assert journal.info("a").owner
    journal.release(new)
    assert due(journal) == "a"


def test_a_postponed_run_has_its_problem_until_it_is_claimed(journal):
    enqueue(journal, "a"), enqueue(journal, "b", None)
    seen, later = journal.info("a"), time.time() + 100
    journal.deliver("a", b"mail")
    assert not journal.postpone("a", later, seen=seen) and not journal.postpone("b", later)
    assert journal.postpone("a", later, "Why.", seen=journal.info("a"))
    assert (due(journal), journal.info("a").problem) == ("", "Why.")
    journal.release(journal.claim("a")[0])
    assert (due(journal), journal.info("a").problem) == ("a", None)


def test_served_runs_are_listed_in_pages(journal):
    def listed(**filters):
        return "".join(run.run_id for run in journal.list(**filters))

    enqueue(journal, "a"), enqueue(journal, "b", "other"), enqueue(journal, "c", None)
    enqueue(journal, "d", parent="a"), enqueue(journal, "e")
    assert (listed(served=["flow"]), listed(served=[]), listed(top=True)) == ("eda", "", "ecba")
    both = {"served": ["flow", "other"], "top": True, "status": "running", "limit": 2}
    assert (listed(**both), listed(**both, before=journal.info("b").number)) == ("eb", "a")


def test_commits_are_read_from_any_point(journal, create):
    journal.append(create(), b"2", snapshot=b"snapshot")
    assert [journal.tail("r", start) for start in range(3)] == [[b"first", b"2"], [b"2"], []]


def test_subscribers_get_what_is_published_for_their_run_in_order(journal):
    heard = SimpleQueue()
    with journal.hold(), journal.subscribe("r", heard.put):
        assert journal.list() == [] and journal.sync().result(30) is None
        journal.publish("other", b"[0]")
        for number in range(1, 4):
            journal.publish("r", b"[%d]" % number)
        assert [heard.get(timeout=30) for _ in range(3)] == [b"[1]", b"[2]", b"[3]"]
