"""A query engine and a chat engine that give checked answers, as `treadle research` does."""

from collections.abc import Sequence

from treadle.models.llm import LLM
from treadle.models.messages import ChatMessage
from treadle.retrieval.answers.answerer import Answerer
from treadle.retrieval.answers.checker import NOTHING
from treadle.retrieval.answers.evidence import EvidenceRetriever
from treadle.retrieval.citations.passages import Passage
from treadle.retrieval.engines.chat import BaseChatEngine, Conversation
from treadle.retrieval.engines.query import BaseQueryEngine, Search
from treadle.retrieval.engines.responses import Answer, Response, plain
from treadle.retrieval.indexes.vector import VectorStoreIndex
from treadle.retrieval.nodes import NodeWithScore, QueryBundle


class ResearchEngine(BaseQueryEngine):
    """A query engine that works out figures in code and withholds what no source supports.

    If the model finds no answer in the hits, it searches once more, for what is missing. A
    response's `cited` is the `Finding`, whose `text` is empty if nothing was found. `llm` and
    `guided` are as for `Answerer`.
    """

    def __init__(
        self, index: VectorStoreIndex, llm: LLM | str | None = None, *, guided: bool | None = None
    ) -> None:
        self._answerer = Answerer(llm, index, guided=guided)
        self._search = Search(EvidenceRetriever(index, tokens=self._answerer.tokens))
        self._further = Search(EvidenceRetriever(index, tokens=self._answerer.tokens // 2 + 1))

    def as_chat_engine(self, memory: Conversation | None = None) -> BaseChatEngine:
        """A conversation with this engine, in which a follow-up is restated to stand alone."""
        return _Chat(self, self._answerer, memory)

    async def _aquery(self, query_bundle: QueryBundle) -> Answer:
        answerer, question = self._answerer, query_bundle.query_str
        kind = await answerer.kind(question) if answerer.guided else "fact"
        hits = await self._search.recorded_hits(query_bundle)

        async def search(query: str) -> list[Passage]:
            more, known = await self._further.recorded_hits(query), {hit.id_ for hit in hits}
            hits.extend(hit for hit in more if hit.id_ not in known)
            return _passages(more)

        is_there = await answerer.has_answer(question, _passages(hits))
        if hits and not is_there:
            await search(await answerer.missing(question, _passages(hits)))
            is_there = await answerer.has_answer(question, _passages(hits))
        found = NOTHING
        if is_there:
            found = await answerer.answer(question, _passages(hits), kind, search=search)
        return Response(plain(found), hits, {"cited": found})


class _Chat(BaseChatEngine):
    def __init__(
        self, engine: ResearchEngine, answerer: Answerer, memory: Conversation | None
    ) -> None:
        super().__init__(memory)
        self._engine, self._answerer = engine, answerer

    async def _areply(self, message: str, history: Sequence[ChatMessage]) -> Answer:
        question = await self._answerer.restated(message, history)
        reply = await self._engine.aquery(question)
        reply.metadata["searched_for"] = question
        return reply


def _passages(hits: Sequence[NodeWithScore]) -> list[Passage]:
    return list(dict.fromkeys(each for hit in hits for each in Passage.all_in(hit)))
