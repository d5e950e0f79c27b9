"""The research runs of the stored sample. Run under release 055bd99, this file wrote it."""

import asyncio
import sqlite3
from contextlib import closing
from pathlib import Path

from treadle import (
    BaseRetriever,
    Document,
    HumanResponseEvent,
    InputRequiredEvent,
    MockEmbedding,
    NodeWithScore,
    ResearchPack,
    TextNode,
    VectorStoreIndex,
)
from treadle.testing import ScriptedLLM, call

BUILT = "The Skerry lighthouse was built in 1874 by Ada Brandt."
QUESTION, OVERVIEW = "Who built the Skerry lighthouse?", "Summarize these documents"
ANSWER = "Ada Brandt built the Skerry lighthouse."
FREE = [call("record_notes", passages=[1]), call("handoff", to_agent="WriteAgent"), ANSWER]


class Web(BaseRetriever):
    def _retrieve(self, query_bundle):
        about = {"url": "https://lights.example", "title": "Lights"}
        return [NodeWithScore(node=TextNode(text="The lamp is red.", metadata=about), score=1)]


RUNS = {
    "guided": (QUESTION, {"guided": True}, ["Ada Brandt", ANSWER]),
    "guided-review": (QUESTION, {"guided": True, "review": True}, ["Ada Brandt", ANSWER]),
    "guided-overview": (OVERVIEW, {"guided": True}, [ANSWER]),
    "guided-web": (QUESTION, {"guided": True, "search": Web()}, ["Ada Brandt", ANSWER]),
    "free": (QUESTION, {}, FREE),
    "free-review": (QUESTION, {"review": True}, FREE),
    "free-overview": (OVERVIEW, {"review": True}, [ANSWER]),
    "free-web": (QUESTION, {"search": Web()}, FREE),
}


async def finish(name, llm, journal):
    question, options, _ = RUNS[name]
    document = Document(text=BUILT, metadata={"file": "coast.md"})
    index = VectorStoreIndex.from_documents([document], embed_model=MockEmbedding(8))
    handler = ResearchPack(index, llm, journal, **options).start(question, name)
    async for event in handler.stream_events():
        if isinstance(event, InputRequiredEvent):
            await handler.send_event(HumanResponseEvent(response="yes"))
    return await handler


if __name__ == "__main__":
    path = Path(__file__).with_name("research-1.sqlite")
    if path.exists():
        raise SystemExit(f"{path.name} exists. Samples of a released format are kept as they are.")
    for name, (_, _, replies) in RUNS.items():
        assert asyncio.run(finish(name, ScriptedLLM(replies), path)).status == "answered"
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        db.execute("DELETE FROM leases")  # it names this machine
        db.execute("VACUUM")
