import json
import random
import signal

import pytest

BUILT = "The Skerry lighthouse was built in 1871."
COAST = {"n": 1, "file": "coast.md", "page": None, "quote": f"{BUILT} It is painted red."}
BREAD = {"n": 1, "file": "bread.txt", "page": None, "quote": "Yeast makes dough rise."}
EVAL = ("eval", "docs", "questions.jsonl")


def write(treadle, *questions):
    lines = (json.dumps(q if isinstance(q, dict) else {"question": q}) for q in questions)
    (treadle.cwd / "questions.jsonl").write_text("\n".join(lines))


def scores(treadle, *options):
    return json.loads(treadle(*EVAL, "--json", *options).stdout)


def test_answers_are_scored_and_each_failure_has_its_cause(treadle, pack):
    year = {"answers": ["1871"], "evidence": [BUILT], "kind": "text"}
    red = {"answers": ["red"], "files": ["coast.md"], "kind": "text"}
    absent = {"unanswerable": True, "kind": "absent"}
    cases = {
        "right": (year, {"answer": "In 1871 [1].", "evidence": [COAST]}, None),
        "wrong": (year, {"answer": "In 1900 \x1b[2J", "evidence": [COAST]}, "model"),
        "withheld": (year, {"omitted": ["In 1871."], "evidence": [COAST]}, "check"),
        "not found": (year, {"evidence": [BREAD]}, "retrieval"),
        "other chunk": (red, {"evidence": [COAST | {"quote": BUILT}]}, "retrieval"),
        "no passage": (year | {"evidence": ["Keepers left the rock."]}, {}, "reading"),
        "no page": (red | {"pages": [2]}, {"evidence": [COAST]}, "reading"),
        "refused": (absent, {}, None),
        "made up": (absent, {"answer": "Ada."}, "model"),
        "no gold": ({}, {"answer": "Who knows?"}, None),
    }
    write(treadle, *({"id": name, "question": name} | case[0] for name, case in cases.items()))
    pack.replies({name: case[1] for name, case in cases.items()})

    found = scores(treadle, "--run-id", "first")
    causes = {each["id"]: each["cause"] for each in found["questions"]}
    assert causes == {name: case[2] for name, case in cases.items()}
    shares = {k: (v["count"], v["of"]) for k, v in found["totals"].items() if "of" in str(v)}
    assert shares == {
        "evidence_retrieved": (4, 7),
        "some_evidence_retrieved": (4, 7),
        "answers_right": (1, 7),
        "unanswerable_refused": (1, 2),
        "wrongly_refused": (5, 7),
        "given_answers_right": (1, 3),
    }
    assert found["totals"]["tokens"]["prompt_tokens"] == 1000
    kinds = {kind: totals["questions"] for kind, totals in found["kinds"].items()}
    assert kinds == {"absent": 2, "no kind": 1, "text": 7}

    assert scores(treadle, "--run-id", "first") == found
    text = treadle(*EVAL, "--run-id", "first").stdout
    assert "Check: a right answer was withheld\n  withheld: withheld\n    expected: 1871" in text
    assert "answers right         14% (1/7)" in text
    assert "\x1b" not in text
    assert len(pack.asked) == len(cases)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL, None])
def test_the_same_command_goes_on_and_asks_no_finished_question_again(treadle, pack, stop):
    write(treadle, "one", "two", "three")
    if stop:
        process = treadle.start(*EVAL, HANG_ON="two")
        treadle.read_until(process, "hanging")
        process.send_signal(stop)
        assert process.wait() == (130 if stop == signal.SIGINT else -9)
    else:
        assert "The model is away." in treadle(*EVAL, FAIL_ON="two", code=1).stderr
    found = scores(treadle)
    assert [each["question"] for each in found["questions"]] == ["one", "two", "three"]
    assert [asked[0] for asked in pack.asked] == ["one", "two", "two", "three"]


def test_a_finished_run_is_not_reused_and_can_be_compared(treadle, pack):
    write(treadle, *({"question": name, "answer": "red"} for name in ("same", "better", "gone")))
    pack.replies({"same": {"answer": "Red."}, "better": {"answer": "Blue."}})
    first = scores(treadle)["run_id"]
    pack.replies({"same": {"answer": "It is red."}, "better": {"answer": "Red."}})
    compared = scores(treadle, "--compare", first)["compared"]
    assert [each["after"]["question"] for each in compared["changed"]] == ["better"]

    write(treadle, {"question": "better", "answer": "red"}, "new")
    text = treadle(*EVAL, "--run-id", "third", "--compare", first).stdout
    assert "better\n    was: wrong: Blue.\n    now: right: Red." in text
    assert "answers right 0% (0/1) 100% (1/1)" in " ".join(text.split())
    assert "no run 'nope'" in treadle(*EVAL, "--compare", "nope", code=1).stderr


def test_a_collection_is_a_subfolder_or_the_folder_itself(treadle, pack):
    (treadle.cwd / "docs/sea").mkdir()
    (treadle.cwd / "docs/sea/tides.txt").write_text("Tides turn twice a day.")
    write(treadle, *({"question": name, "collection": name} for name in ("sea", "land", "..")))
    assert "no subfolder 'land'" in treadle(*EVAL).stderr
    treadle("eval", "docs/sea", "questions.jsonl")
    places = [(question, folder) for question, folder, _ in pack.asked]
    assert places == [("sea", "sea"), ("land", "docs"), ("..", "docs"), ("sea", "sea")]


def test_a_sample_is_seeded_and_keeps_the_files_order(treadle, pack):
    names = [f"q{n:02}" for n in range(30)]
    write(treadle, *names)
    treadle(*EVAL, "--sample", "4", "--seed", "7")
    assert [asked[0] for asked in pack.asked] == sorted(random.Random(7).sample(names, 4))
    assert "only 30 questions" in treadle(*EVAL, "--sample", "31", code=1).stderr


def test_a_bad_row_stops_the_command_before_any_question(treadle, pack):
    write(treadle, "fine", {"answers": ["red"]})
    assert "line 2: there is no `question`" in treadle(*EVAL, code=1).stderr
    assert pack.asked == []


def test_questions_among_the_documents_are_warned_of(treadle, pack):
    (treadle.cwd / "docs/quiz.csv").write_text("question,answer\nWho?,Ada\n")
    assert "quiz.csv is among the documents" in treadle("eval", "docs", "docs/quiz.csv").stderr


def test_retrieval_is_scored_with_no_language_model(treadle):
    write(
        treadle,
        {"question": "When was Skerry built?", "evidence": [BUILT, "Keepers left the rock."]},
        {"question": "What makes dough rise?", "file": "docs\\Bread.txt"},
    )
    done = treadle(*EVAL, "--retrieval-only", "--json", TREADLE_MODEL="no:such")
    results = json.loads(done.stdout)["questions"]
    verdicts = [(each["status"], each["retrieved"], each["cause"]) for each in results]
    assert verdicts == [(None, 0.5, "reading"), (None, 1, None)]


def test_a_real_model_is_scored(treadle):
    write(treadle, {"question": "When was Skerry built?", "answer": 1871, "evidence": BUILT})
    found = scores(treadle, "--model", "local:HuggingFaceTB/SmolLM2-135M-Instruct")
    (result,) = found["questions"]
    assert result["right"] == (result["status"] == "answered" and "1871" in result["answer"])
    assert result["tokens"]["prompt_tokens"] > 0
