"""A router sends a question to the engines that a model chooses by their descriptions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol, Self

from treadle.models.llm import LLM
from treadle.models.registry import llm_or_none
from treadle.retrieval.engines.query import BaseQueryEngine, as_response, ask, require
from treadle.retrieval.engines.responses import NOTHING_FOUND, Answer, Response, StreamingResponse
from treadle.retrieval.engines.selectors import Described, LLMMultiSelector, LLMSingleSelector
from treadle.retrieval.engines.synthesis import BaseSynthesizer
from treadle.retrieval.engines.templates import Prompted
from treadle.retrieval.engines.writer import CONCURRENT_CALLS
from treadle.retrieval.nodes import QueryBundle
from treadle.support.errors import InputError
from treadle.support.jobs import run_jobs
from treadle.support.unwrapped import refuse_unwrapped
from treadle.workflow.effects.calls import recorded


class EngineTool(Protocol):
    """What a router reads of a `QueryEngineTool`, which is in the layer above."""

    @property
    def query_engine(self) -> object: ...

    @property
    def metadata(self) -> Described: ...


class RouterQueryEngine(BaseQueryEngine):
    """Asks the engine whose description suits the question. Each is given as a `QueryEngineTool`.

    If the selector chooses several, they are asked at once and `summarizer` joins their answers.
    A response's `metadata["selected"]` names the tools that were asked, and `verbose` prints them.
    `metadata["selector_result"]` has their indexes, as `inds`.
    """

    def __init__(
        self,
        selector: LLMSingleSelector,
        query_engine_tools: Iterable[EngineTool],
        llm: LLM | str | None = None,
        summarizer: BaseSynthesizer | None = None,
        verbose: bool = False,
    ) -> None:
        self._verbose = verbose
        self._selector, self._tools, self._llm = (
            selector,
            list(query_engine_tools),
            llm_or_none(llm),
        )
        self._summarizer = summarizer or BaseSynthesizer(self._llm, response_mode="tree_summarize")
        if not isinstance(selector, LLMSingleSelector):
            raise InputError("selector is an LLMSingleSelector or an LLMMultiSelector.")
        refuse_unwrapped(self._tools)
        if not self._tools or not all(hasattr(tool, "query_engine") for tool in self._tools):
            raise InputError(
                "A router needs one or more tools, each made by "
                "QueryEngineTool.from_defaults(engine, name=..., description=...)."
            )
        for tool in self._tools:
            require(tool.query_engine, "query", "index.as_query_engine()")

    @classmethod
    def from_defaults(
        cls,
        query_engine_tools: Iterable[EngineTool],
        llm: LLM | str | None = None,
        selector: LLMSingleSelector | None = None,
        summarizer: BaseSynthesizer | None = None,
        select_multi: bool = False,
        verbose: bool = False,
    ) -> Self:
        """A router that chooses one engine, or with `select_multi` several."""
        selector = selector or (LLMMultiSelector() if select_multi else LLMSingleSelector())
        return cls(selector, query_engine_tools, llm, summarizer, verbose)

    def _parts(self) -> Mapping[str, Prompted]:
        return {"selector": self._selector, "summarizer": self._summarizer}

    async def _aquery(self, query_bundle: QueryBundle) -> Answer:
        about = [tool.metadata for tool in self._tools]
        result = await self._selector._select(about, query_bundle.query_str, self._llm)
        places = result.inds
        selected = [about[place].name for place in places]
        if self._verbose:
            print("Asking", ", ".join(map(repr, selected)))
        if len(places) == 1:
            response = await self._ask(places[0], query_bundle)
        else:
            response = await self._joined(places, query_bundle)
        response.metadata.update(selected=selected, selector_result=result)
        return response

    async def _ask(self, place: int, query: QueryBundle) -> Answer:
        engine = self._tools[place].query_engine
        asked = query if isinstance(engine, BaseQueryEngine) else query.query_str
        return as_response(await ask(engine, "query", asked), query.query_str)

    async def _joined(self, places: Sequence[int], query: QueryBundle) -> Answer:
        async def whole(place: int) -> Response:
            return await (await self._ask(place, query)).aget_response()

        async def apart(place: int) -> Response:  # or a replay could mix up the engines' calls
            return await recorded("tool", "query", [place, query], lambda: whole(place))

        answers = await run_jobs(map(apart, places), workers=CONCURRENT_CALLS)
        hits = {(hit.node_id, hit.text): hit for answer in answers for hit in answer.source_nodes}
        texts = [str(answer) for answer in answers if str(answer) != NOTHING_FOUND]
        deltas = self._summarizer._deltas(query.query_str, texts)
        joined = StreamingResponse(deltas, list(hits.values()), query_str=query.query_str)
        return await self._summarizer._delivered(joined)
