import json
import signal

import pytest

CHAT = ("chat", "docs", "--session", "tax")


def test_a_follow_up_gets_the_conversation_even_after_a_restart(treadle, pack):
    pack.replies(
        {
            "Sales in 2021?": {"answer": "They were 5. [1][2]"},
            "and in 2022?": {"answer": "They were 7. [1]", "searched_for": "Sales in 2022?"},
        }
    )
    done = treadle("chat", "docs", stdin="Sales in 2021?\n\n  and in 2022?\n")
    assert done.stdout.split("\n\n")[:2] == ["They were 5. [1][2]", "They were 7. [1]"]
    again = done.stderr.partition("To resume: treadle ")[2].split()
    assert "They were 7." in treadle(*again, stdin="Why?").stderr
    first = ["user: Sales in 2021?", "assistant: They were 5."]
    second = ["user: Sales in 2022?", "assistant: They were 7."]
    assert [history for _, _, history in pack.asked] == [[], first, first + second]


def test_a_long_conversation_sends_only_its_end(treadle, pack):
    treadle(*CHAT, stdin="".join(f"q{n}\n" for n in range(12)))
    treadle(*CHAT, stdin="last")
    assert [history[::2] for _, _, history in pack.asked[-2:]] == [
        ["user: q8", "user: q9", "user: q10"],
        ["user: q9", "user: q10", "user: q11"],
    ]


def test_an_error_ends_one_question_and_not_the_chat(treadle, pack):
    done = treadle(*CHAT, stdin=f"one\n{'x' * 50_000}\ntwo\nthree\n", FAIL_ON="two", code=1)
    assert done.stderr.count("Error: ") == 2
    assert pack.asked[-1] == ["three", "docs", ["user: one", "assistant: Nothing was found."]]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_question_that_was_cut_off_is_dropped(treadle, pack, stop):
    process = treadle.start(*CHAT, HANG_ON="two")
    print("one\ntwo", file=process.stdin, flush=True)
    treadle.read_until(process, "hanging")
    process.send_signal(stop)
    assert process.wait() == (130 if stop == signal.SIGINT else -9)
    treadle(*CHAT, stdin="three")
    assert pack.asked[-1] == ["three", "docs", ["user: one", "assistant: Nothing was found."]]
    runs = json.loads(treadle("runs", "list", "--json").stdout)
    assert [run["status"] for run in runs] == ["completed", "cancelled", "completed"]


def test_a_session_belongs_to_its_folder_and_its_name(treadle, pack):
    treadle(*CHAT, stdin="one")
    refused = treadle("chat", "docs/coast.md", "--session", "tax", stdin="two", code=1)
    assert "about another folder" in refused.stderr
    assert "letters, digits" in treadle("chat", "docs", "--session", "a.b", code=1).stderr
    treadle("chat", "docs", "--session", "ta", stdin="three")
    assert pack.asked == [["one", "docs", []], ["three", "docs", []]]


def test_a_real_models_conversation_resumes(treadle):
    real = (*CHAT, "--model", "local:HuggingFaceTB/SmolLM2-135M-Instruct")
    answer = treadle(*real, stdin="When was the Skerry lighthouse built?").stdout.splitlines()[0]
    resumed = treadle(*real, stdin="and its colour?")
    assert answer in resumed.stderr
    assert resumed.stdout.strip()
