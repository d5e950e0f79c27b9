"""What a journal keeps to explain a run: tracebacks, and the requests that were sent to models."""

import pytest

from treadle import (
    ChatMessage,
    Context,
    FunctionAgent,
    InputError,
    Recall,
    Runs,
    StartEvent,
    StopEvent,
    Workflow,
    step,
)
from treadle.journal import open_journal
from treadle.runs.history import request_of
from treadle.runs.timeline import Timeline
from treadle.testing import ScriptedLLM, call

from .test_deploys import ask, flow_of, leave_waiting


def requests_in(db, run_id):
    journal = open_journal(db)
    calls = (entry.call for entry in Timeline(journal, run_id).entries if entry.kind == "call")
    return [request_of(journal, run_id, call.place) for call in calls if call.kind == "model"]


def texts(messages):
    return [
        (m["role"], m["content"]) if isinstance(m, dict) else (m.role, m.content) for m in messages
    ]


def size(db):
    journal = open_journal(db)
    return sum(len(commit) for run in journal.list() for commit in journal.tail(run.run_id, 0))


async def test_each_request_of_a_long_session_is_kept_as_it_was_sent(db):
    def reply(messages):
        return "Noted. " * 20 if messages[-1].role == "tool" else call("look", n=len(messages))

    def look(n: int) -> str:
        """Look \0 "closely"."""
        return f"saw {n}"

    llm, sent = ScriptedLLM(reply, context_window=2500), []
    for number in range(25):
        agent = FunctionAgent(
            llm=llm,
            tools=[look],
            system_prompt="Be brief.",
            journal=db,
            recall=Recall(by_meaning=False),
        )
        agent.initial_state = {"mood": "calm"}
        await agent.run(f"Tell me about lighthouse {number % 3}, ünïcode 🙂. " * 5, session_id="s")
        sent += requests_in(db, f"s@{number + 1}")
    assert [texts(each["messages"]) for each in sent] == [
        texts(each.messages) for each in llm.requests
    ]
    assert len(llm.requests[-1].messages) < 60 and "Noted" in llm.requests[-1].messages[-3].content
    assert sent[-1]["tools"][0]["description"] == look.__doc__
    assert sent[-1]["messages"][-2]["tool_calls"][0]["tool_name"] == "look"


@pytest.mark.parametrize("grows", ["messages", "prompt"])
async def test_requests_that_grow_keep_the_journal_linear(tmp_path, grows):
    async def sized(count):
        async def body(ctx):
            said = []
            for number in range(count):
                said.append(ChatMessage(f"Note {number}: " + "lorem ipsum " * 20))
                joined = [ChatMessage(f"Notes: {[m.content for m in said]}. Go on.")]
                await llm.achat(said if grows == "messages" else joined)

        llm, db = ScriptedLLM(lambda _: "Yes."), tmp_path / f"{count}.db"
        await flow_of(body, db).run(run_id="r")
        last = request_of(open_journal(db), "r", [1, count - 1])
        assert texts(last["messages"]) == texts(llm.requests[-1].messages)
        return size(db)

    assert await sized(200) < 11 * await sized(20)


async def test_a_stored_traceback_has_its_causes_and_no_key(db):
    def connect(**settings):
        raise OSError("Can't reach https://user:" + "hunter2" + "@db.example/?token=" + "hunter2")

    async def body(ctx):
        try:
            connect(api_key="sk-hunter2")
        except OSError as error:
            raise RuntimeError("No database.") from error

    with pytest.raises(RuntimeError):
        await flow_of(body, db).run(run_id="r")
    lines = [
        line for line in Runs(db).get("r").traceback.splitlines() if "raise OSError" not in line
    ]
    assert "connect(api_key='***')" in str(lines) and "OSError: Can't reach" in str(lines)
    assert "hunter2" not in str(lines)


def test_runs_show_names_the_step_and_its_event_and_gives_the_traceback(treadle):
    (treadle.cwd / "bad.py").write_text(
        "from treadle import *\nclass Bad(Workflow):\n    @step\n"
        "    async def halve(self, ev: StartEvent) -> StopEvent:\n        return 1 / ev.n\n"
    )
    treadle.start("run", "bad.py:Bad", "--input", '{"n": 0}', "--run-id", "r").communicate()
    shown = treadle("runs", "show", "r").stdout
    assert "In step #1 'halve', on StartEvent(n=0):" in shown and "return 1 / ev.n" in shown


@pytest.mark.parametrize("has_acted", [False, True])
async def test_a_forks_change_reaches_a_parallel_step_that_is_under_way(db, has_acted):
    class Both(Workflow):
        @step
        async def slow(self, ctx: Context, ev: StartEvent) -> StopEvent:
            rate = await ctx.store.get("rate", 1)
            if has_acted:
                await ctx.store.set("billed", rate)
            await ask(ctx)
            return StopEvent(result=rate)

        @step
        async def quick(self, ctx: Context, ev: StartEvent) -> None:
            pass

    flow, runs = Both(journal=db), Runs(db)
    handler = flow.run(run_id="r")
    await leave_waiting(handler)
    if has_acted:
        with pytest.raises(InputError, match="'slow' has read \"rate\" and acted on it"):
            runs.fork("r", flow, after=2, values={"rate": 5})
        return
    runs.fork("r", flow, after=2, values={"rate": 5}, new_id="f")
    await leave_waiting(flow.resume("f"))
    runs.answer("f", "yes")
    assert await flow.resume("f") == 5
