"""Runs that passed one of treadle's own objects to a call, and then failed.

`own-values-1.sqlite` was written by running this file at 055bd99. Its replies are one word
long, since that commit recognised a call with a reply only if it had come in one piece.
"""

import asyncio
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from treadle import (
    ChatMemoryBuffer,
    ChatMessage,
    Context,
    Document,
    FunctionAgent,
    FunctionTool,
    Memory,
    MockEmbedding,
    Passage,
    StartEvent,
    StopEvent,
    VectorStoreIndex,
    Workflow,
    cite,
    step,
)
from treadle.testing import ScriptedLLM

FILE = Path(__file__).with_name("own-values-1.sqlite")
sent = []


def send(value):
    sent.append(value)


async def values():
    llm, documents = ScriptedLLM(lambda _: "Moon."), [Document(text="The moon.", id_="a")]
    index = VectorStoreIndex.from_documents(documents, embed_model=MockEmbedding(8))
    response = await index.as_query_engine(llm=llm).aquery("Tides?")
    return [
        response,
        response.source_nodes[0],
        Passage.all_in(response.source_nodes[0]),
        cite("The moon.", response.source_nodes).citations,
        await llm.acomplete("Tides?"),
        await llm.achat([ChatMessage("Tides?")]),
        await FunctionAgent(llm=llm).run("Tides?"),
        FunctionTool.from_defaults(lambda: 1, name="one")(),
        Memory.from_defaults(session_id="s"),
        ChatMemoryBuffer.from_defaults(),
    ]


class Sending(Workflow):
    is_mended = True

    @step
    async def send_all(self, ctx: Context, ev: StartEvent) -> StopEvent:
        for value in await values():
            await ctx.call(send, value)
        if not self.is_mended:
            raise ConnectionError
        return StopEvent("sent")


async def fail():
    Sending.is_mended = False
    with suppress(ConnectionError):
        await Sending(journal=FILE).run(run_id="r")


if __name__ == "__main__":
    if FILE.exists():
        raise SystemExit(f"{FILE.name} exists, and today's treadle can't write its like.")
    asyncio.run(fail())
    with closing(sqlite3.connect(FILE, isolation_level=None)) as db:
        db.execute("DELETE FROM leases")  # it names this machine
        db.execute("VACUUM")
