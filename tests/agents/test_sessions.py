"""Long sessions, sessions in steps, and callers in scripts."""

import pytest

from treadle import (
    Caller,
    Context,
    Document,
    FunctionAgent,
    InputError,
    MockEmbedding,
    Recall,
    RetrieverTool,
    Settings,
    StartEvent,
    StopEvent,
    VectorStoreIndex,
    Workflow,
    WorkflowRuntimeError,
    step,
)
from treadle.journal import open_journal
from treadle.testing import ScriptedLLM, call, check_recovery

FILLER = "Nothing much happened on that day at all. " * 8


async def test_a_turn_stores_only_what_it_adds_and_old_runs_can_be_erased(tmp_path):
    agent = FunctionAgent(
        llm=ScriptedLLM(lambda m: f"{len(m)} {FILLER}"), journal=tmp_path / "a.db"
    )
    for _ in range(30):
        await agent.run(FILLER, session_id="s")
    journal = open_journal(tmp_path / "a.db")
    early, late = (sum(map(len, journal.tail(f"s@{n}", 0))) for n in (3, 30))
    assert late < 1.05 * early
    journal.erase([f"s@{n}" for n in range(1, 30)])
    assert str(await agent.run("Hi", session_id="s")).startswith("61 ")


@pytest.mark.parametrize("recall", [None, Recall()])
async def test_an_old_turn_is_recalled(tmp_path, recall):
    llm = ScriptedLLM(lambda _: "Noted.", context_window=2000)
    agent = FunctionAgent(llm=llm, journal=tmp_path / "a.db", recall=recall)
    with Settings.override(embed_model=MockEmbedding(16)):
        for text in ["My locker code is 4711.", *[FILLER] * 25, "What is my locker code?"]:
            await agent.run(text, session_id="s")
    *earlier, asked = llm.requests[-1].messages
    assert "4711" in asked.content and all("4711" not in each.content for each in earlier)


async def test_a_summary_of_old_turns_is_made_now_and_then(tmp_path):
    def script(messages):
        return "Ada has a cat." if messages[-1].content.endswith("New summary:") else "Noted."

    llm = ScriptedLLM(script, context_window=2000)
    agent = FunctionAgent(llm=llm, journal=tmp_path / "a.db", recall=Recall(0, summarize=True))
    for _ in range(30):
        await agent.run(FILLER, session_id="s")
    assert "Ada has a cat." in llm.requests[-1].messages[-1].content
    assert 30 < len(llm.requests) < 40


class Interview(Workflow):
    @step
    async def ask(self, ev: StartEvent) -> StopEvent:
        agent = FunctionAgent(llm=ScriptedLLM(lambda messages: str(len(messages))))
        return StopEvent([str(await agent.run("Next?", session_id="s")) for _ in range(2)])


async def test_a_session_in_a_step_is_kept_in_its_runs_journal(tmp_path):
    flow = Interview(journal=tmp_path / "a.db")
    assert [await flow.run(), await flow.run()] == [["1", "3"], ["5", "7"]]


async def test_a_session_in_a_step_takes_each_turn_once_after_any_crash():
    await check_recovery(Interview)


class Who(Workflow):
    @step
    async def tell(self, ctx: Context, ev: StartEvent) -> StopEvent:
        return StopEvent(ctx.caller)


async def test_a_caller_comes_from_its_block_and_never_from_input_or_a_context():
    ctx = Context(flow := Who())
    with Caller("ann", tenant="acme") as ann:
        assert await flow.run(ctx=ctx) == ann
    assert await flow.run(ctx=ctx, caller="ann") is None
    with pytest.raises(InputError, match="JSON"):
        Caller("ann", key=object())


async def test_a_bound_retriever_finds_only_the_callers_documents():
    pages = [Document(text=f"Page of {name}", metadata={"tenant": name}) for name in "abc"]
    index = VectorStoreIndex.from_documents(pages, embed_model=MockEmbedding(8))
    tool = RetrieverTool.from_defaults(
        index.as_retriever(similarity_top_k=9), "find", claims=["tenant"]
    )
    llm = ScriptedLLM(
        lambda m: m[-1].content if m[-1].role == "tool" else call("find", input="Page of c")
    )
    agent = FunctionAgent(llm=llm, tools=[tool])
    for claim in ("a", ["a", "b"], []):
        with Caller("ann", tenant=claim):
            found = str(await agent.run("Go"))
        assert [name for name in "abc" if f"Page of {name}" in found] == list(claim)
    with pytest.raises(WorkflowRuntimeError, match="tenant"):
        await agent.run("Go")
