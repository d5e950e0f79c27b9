"""A memory's blocks, and a memory in a database."""

import pytest
from llama_index.vector_stores.qdrant import QdrantVectorStore
from qdrant_client import QdrantClient

from treadle import (
    BaseMemoryBlock,
    ChatMessage,
    Context,
    ContextSerdeError,
    FactExtractionMemoryBlock,
    FunctionAgent,
    Memory,
    MockEmbedding,
    StartEvent,
    StaticMemoryBlock,
    StopEvent,
    VectorMemoryBlock,
    Workflow,
    from_llama_index,
    step,
)
from treadle.testing import ScriptedLLM

FILLER = [ChatMessage(f"It rained on day {day}.") for day in range(40)]


class Counter(BaseMemoryBlock[str]):
    name: str = "count"
    seen: tuple[str, ...] = ()

    async def _aget(self, messages=None, **keywords):
        return f"{len(self.seen)} old messages"

    async def _aput(self, messages):
        self.seen += tuple(message.content for message in messages)


@pytest.mark.parametrize(("method", "at"), [("system", 0), ("user", -1)])
async def test_an_agent_is_shown_what_blocks_made_of_the_turns_that_no_longer_fit(
    method, at, tmp_path
):
    finder = ScriptedLLM(lambda sent: "- Has a cat" if "cat" in sent[0].content else "None")
    blocks = [
        StaticMemoryBlock(static_content="Lives in Oslo."),
        FactExtractionMemoryBlock(llm=finder, priority=1),
    ]
    memory = Memory.from_defaults(token_limit=300, memory_blocks=blocks, insert_method=method)
    memory.put_messages([ChatMessage("I have a cat."), *FILLER])
    llm = ScriptedLLM(lambda _: "Yes.")
    agent = FunctionAgent(llm=llm, system_prompt="Be kind.", journal=tmp_path / "runs.db")
    await agent.run("Any pets?", memory=memory)
    sent = llm.requests[0].messages
    assert "Lives in Oslo." in sent[at].content and "<fact>Has a cat</fact>" in sent[at].content
    assert "I have a cat." not in str(sent) and "<memory>" not in str(memory.get_all())


async def test_a_block_is_given_each_message_once_and_none_is_unseen_by_both():
    memory = Memory.from_defaults(token_limit=200, memory_blocks=[Counter()])
    for message in FILLER:
        await memory.aput(message)
    seen, (notes, *shown) = memory.memory_blocks[0].seen, memory.get()
    assert list(seen) == [message.content for message in FILLER[: len(seen)]]
    assert len(seen) + len(shown) >= len(FILLER) and f"{len(seen)} old messages" in notes.content


def test_the_least_important_block_is_cut_to_fit():
    blocks = [
        StaticMemoryBlock(name=name, static_content=f"{name} " * 60, priority=priority)
        for name, priority in (("minor", 2), ("vital", 0))
    ]
    [notes] = Memory.from_defaults(token_limit=150, memory_blocks=blocks).get()
    assert notes.content.count("vital ") == 60 and notes.content.count("minor ") < 60


async def test_a_vector_block_recalls_only_its_own_session():
    store = from_llama_index(QdrantVectorStore("old", client=QdrantClient(":memory:")))
    block = VectorMemoryBlock(vector_store=store, embed_model=MockEmbedding(256))
    for session in ("ann", "bob"):
        await block.aput([ChatMessage(f"The locker code is {session}4711.")], session_id=session)
    [notes] = await Memory.from_defaults("bob", memory_blocks=[block]).aget("The locker code?")
    assert "bob4711" in notes.content and "ann" not in notes.content


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
async def test_a_conversation_in_a_database_is_shared_by_its_session(database, tmp_path, request):
    address = f"sqlite+aiosqlite:///{tmp_path}/memory.db"
    if database == "postgres":
        address = request.getfixturevalue("postgres_url").replace("://", "+asyncpg://")

    def memory(session="ada"):
        return Memory.from_defaults(session, async_database_uri=address)

    first, second = memory(), memory()
    agent = FunctionAgent(llm=ScriptedLLM(lambda sent: f"{len(sent)} so far"))
    await agent.run("One", memory=first)
    assert str(await agent.run("Two", memory=second)) == "3 so far"
    assert [each.content for each in await first.aget()] == ["One", "1 so far", "Two", "3 so far"]
    assert memory("bob").get_all() == []
    second.reset()
    assert memory().get_all() == []


async def test_memories_with_no_session_recall_nothing_of_each_other():
    store = from_llama_index(QdrantVectorStore("old", client=QdrantClient(":memory:")))
    block = VectorMemoryBlock(vector_store=store, embed_model=MockEmbedding(256))
    ann, bob = (Memory(token_limit=300, memory_blocks=[block]) for _ in range(2))
    await ann.aput_messages([ChatMessage("My PIN is 4321."), *FILLER])
    assert "4321" in str(await ann.aget("My PIN?")) and "4321" not in str(await bob.aget("My PIN?"))


async def test_a_memory_that_is_opened_again_has_its_facts_and_seeks_them_no_more(tmp_path):
    finder = ScriptedLLM(["- Has a cat"])

    def memory():
        blocks = [FactExtractionMemoryBlock(llm=finder)]
        return Memory.from_defaults("s", None, 300, blocks, async_database_uri=f"{tmp_path}/m.db")

    await memory().aput_messages([ChatMessage("I have a cat."), *FILLER])
    assert "Has a cat" in (await memory().aget())[0].content


async def test_a_run_whose_memory_cannot_take_its_messages_raises():
    class Full(Memory):
        def put_messages(self, messages):
            raise OSError("The disk is full.")

    with pytest.raises(OSError, match="full"):
        await FunctionAgent(llm=ScriptedLLM(["Hi."])).run("Hi.", memory=Full())


async def test_a_durable_store_refuses_a_memory_that_is_in_a_database(tmp_path):
    class Keeps(Workflow):
        @step
        async def keep(self, ctx: Context, ev: StartEvent) -> StopEvent:
            await ctx.store.set("m", Memory.from_defaults(async_database_uri=f"{tmp_path}/m.db"))
            return StopEvent()

    with pytest.raises(ContextSerdeError):
        await Keeps(journal=tmp_path / "runs.db").run()


async def test_blocks_are_shown_in_a_session(tmp_path):
    llm, blocks = ScriptedLLM(["Hi."]), [StaticMemoryBlock(static_content="Is Ann.")]
    agent = FunctionAgent(llm=llm, journal=tmp_path / "runs.db")
    await agent.run("Hi.", memory=Memory(memory_blocks=blocks), session_id="s")
    assert "Is Ann." in llm.requests[0].messages[0].content
