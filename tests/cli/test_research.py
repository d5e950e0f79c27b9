import json
import re
import shlex
import signal
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

QUESTION = "When was the Skerry lighthouse built?"
RESEARCH = ("research", "docs", QUESTION, "--model", "openai:scripted")
FACT = "The Skerry lighthouse was built in 1871."


class Model(ThreadingHTTPServer):
    """A Chat Completions server that plays the team's three turns, and can hang in one."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Turn)
        self.turns, self.prompts, self.notes, self.hang_in = [], [], [1], None
        self.hanging, self.released = threading.Event(), threading.Event()


class Turn(BaseHTTPRequestHandler):
    def do_POST(self):
        model = self.server
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        last = request["messages"][-1]["content"]
        if "tools" not in request:
            turn, delta = "write", {"content": FACT}
        else:
            turn = "handoff" if last == "Recorded." else "record_notes"
            given = {"to_agent": "WriteAgent"} if turn == "handoff" else {"passages": model.notes}
            function = {"name": turn, "arguments": json.dumps(given)}
            delta = {"tool_calls": [{"index": 0, "id": turn, "function": function}]}
        model.turns.append(turn)
        model.prompts.append(last)
        if turn == model.hang_in:
            model.hang_in = None
            model.hanging.set()
            model.released.wait()
            return
        chunk = {
            "choices": [{"index": 0, "delta": delta, "finish_reason": "stop"}],
            "usage": {"prompt_tokens": 100, "completion_tokens": 10},
        }
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write(f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n".encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model(treadle):
    with Model() as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        treadle.env["OPENAI_BASE_URL"] = f"http://127.0.0.1:{server.server_port}/v1"
        treadle.env["OPENAI_API_KEY"] = "test"
        yield server
        server.released.set()
        server.shutdown()


def test_research_prints_a_cited_answer_and_saves_the_report(treadle, model, tmp_path):
    done = treadle(*RESEARCH, "--run-id", "r", "--output", "report.md")
    assert done.stdout == f"{FACT} [1]\n\n[1] coast.md\n    {FACT}\n"
    assert f"search({QUESTION!r})" in done.stderr
    assert "WriteAgent" in done.stderr
    assert f"> {FACT}" in (tmp_path / "report.md").read_text()

    report = json.loads(treadle(*RESEARCH, "--run-id", "r", "--json").stdout)
    assert (report["run_id"], report["status"]) == ("r", "answered")
    assert report["citations"] == [
        {"n": 1, "file": "coast.md", "page": None, "quote": FACT}
        | {"part": None, "ocr": False, "url": None, "title": None, "summary": None}
    ]
    assert report["usage"] == {"prompt_tokens": 300, "cached_tokens": 0, "completion_tokens": 30}

    for other in [("docs", "Why?"), ("docs/coast.md", QUESTION)]:
        refused = treadle("research", *other, *RESEARCH[3:], "--run-id", "r", code=1)
        assert "input" in refused.stderr.splitlines()[-1]
    assert model.turns == ["record_notes", "handoff", "write"]


def test_finding_nothing_is_a_success(treadle, model):
    model.notes = []
    report = json.loads(treadle(*RESEARCH, "--json").stdout)
    assert (report["status"], report["citations"]) == ("not_found", [])


def interrupt(process, how, arguments, seen=""):
    """Stop a run with a signal, and give the arguments that continue it."""
    process.send_signal(how)
    assert process.wait(timeout=30) == (130 if how == signal.SIGINT else -how)
    said = seen + process.stderr.read()
    assert "Traceback" not in said
    again = [*arguments, "--run-id", re.search(r"Run (\w+)", said)[1]]
    if how == signal.SIGINT:
        assert said.endswith(f"To continue: treadle {shlex.join(again)}\n")
    return again


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_run_stopped_in_a_model_call_repeats_only_that_call(treadle, model, how):
    model.hang_in = "write"
    process = treadle.start(*RESEARCH)
    assert model.hanging.wait(120)
    assert treadle(*interrupt(process, how, RESEARCH)).stdout.startswith(f"{FACT} [1]")
    assert model.turns == ["record_notes", "handoff", "write", "write"]


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_review_survives_a_restart(treadle, model, how):
    process = treadle.start(*RESEARCH, "--review")
    seen = treadle.read_until(process, "for the writer) ")
    assert FACT in seen
    done = treadle(*interrupt(process, how, [*RESEARCH, "--review"], seen), stdin="Be brief.\n")
    assert FACT in done.stderr
    assert done.stdout.startswith(f"{FACT} [1]")
    assert model.turns == ["record_notes", "handoff", "write"]
    assert "Be brief." in model.prompts[-1]


def test_a_review_with_no_input_keeps_waiting_and_can_be_declined(treadle, model):
    waiting = treadle(*RESEARCH, "--review", "--json", code=1)
    assert waiting.stdout == ""
    again = shlex.split(waiting.stderr.rpartition("To continue: treadle")[2])
    assert json.loads(treadle(*again, stdin="no\n").stdout)["status"] == "declined"
    assert model.turns == ["record_notes", "handoff"]


def test_an_unreachable_server_is_one_message_and_the_run_continues_later(treadle, model):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"http://127.0.0.1:{deaf.getsockname()[1]}/v1"
        failed = treadle(*RESEARCH, "--run-id", "r", code=1, OPENAI_BASE_URL=address)
    assert failed.stderr.splitlines()[-1].startswith(f"Error: The server at {address} can't be")
    assert treadle(*RESEARCH, "--run-id", "r").stdout.startswith(FACT)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere", QUESTION], "no file or folder"),
        (["docs", "  "], "question"),
        (["docs", QUESTION, "--model", "gpt"], "Unknown model 'gpt'"),
        (["docs", QUESTION, "--output", "nowhere/report.md"], "no folder nowhere"),
        (["docs", QUESTION, "--output", "docs"], "is a folder"),
        (["docs", QUESTION, "--run-id", ""], "--run-id"),
    ],
)
def test_bad_input_is_refused_before_any_work(treadle, tmp_path, arguments, message):
    (line,) = treadle("research", *arguments, code=1).stderr.splitlines()
    assert message in line
    assert not (tmp_path / "home").exists()


def test_a_real_local_model_reads_the_passage_and_invents_no_source(treadle):
    small = "local:HuggingFaceTB/SmolLM2-135M-Instruct"
    report = json.loads(treadle("research", "docs", QUESTION, "--model", small, "--json").stdout)
    assert report["usage"]["prompt_tokens"] > report["usage"]["completion_tokens"] > 0
    # A model this small may decline to answer; the pack's tests and benchmark judge answers.
    quotes = [citation["quote"] for citation in report["citations"]]
    assert (report["status"], quotes) in [("answered", [FACT]), ("not_found", [])]


def test_web_cites_a_url_and_says_whose_words_it_shows(gemini, treadle):
    fact, url = "The Skerry lighthouse was automated in 1987.", "https://lights.example/skerry"
    gemini.says(fact, sources={fact: url})
    gemini.says("I have enough.")
    gemini.says(fact)
    command = ("research", "docs", "When was it automated?", "--web", "--run-id", "w")
    shown = treadle(*command, "--model", "gemini:gemini-3-flash").stdout
    assert shown == f"{fact} [1]\n\n[1] lights.example, {url}\n    In the model's words: {fact}\n"
    report = json.loads(treadle(*command, "--json", "--model", "gemini:gemini-3-flash").stdout)
    assert report["citations"][0].items() >= {"file": url, "page": None, "quote": ""}.items()


def test_search_names_the_provider_for_a_model_with_no_search_of_its_own(web, model, treadle):
    web.pages = [("https://lights.example", "Lights", FACT)]
    (treadle.cwd / "docs/coast.md").unlink()
    model.notes = [2]
    shown = treadle(*RESEARCH, "--search", web.named("searxng")).stdout
    assert shown == f"{FACT} [1]\n\n[1] Lights, https://lights.example\n    {FACT}\n"


def test_web_with_no_provider_is_refused_before_anything_is_indexed(treadle):
    assert "TREADLE_SEARCH" in treadle("research", "docs", QUESTION, "--web", code=1).stderr
    assert not (treadle.cwd / "home").exists()
