"""Query engines: a question goes in, and an answer with its sources comes out."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, Self, TypedDict, Unpack

from pydantic import BaseModel, ConfigDict

from treadle.models.llm import LLM
from treadle.retrieval.engines.responses import Answer, Response, StreamingResponse, traced
from treadle.retrieval.engines.synthesis import BaseSynthesizer, SynthesisOptions, synthesizer_for
from treadle.retrieval.engines.templates import Prompted
from treadle.retrieval.filters import MetadataFilters
from treadle.retrieval.nodes import NodeWithScore, QueryBundle
from treadle.retrieval.search.postprocessors import BaseNodePostprocessor
from treadle.retrieval.search.retrievers import BaseRetriever, as_bundle
from treadle.support.concurrency import asyncio_run, in_thread
from treadle.support.errors import InputError, did_you_mean
from treadle.support.unwrapped import refuse_unwrapped
from treadle.workflow.effects.calls import recorded


class Index(Protocol):
    """An index, or a graph of them."""

    def as_retriever(self, *args: Any, **options: Any) -> BaseRetriever: ...


class SearchOptions(TypedDict, total=False):
    """The keywords of `VectorStoreIndex.as_retriever`, but for `verbose`."""

    similarity_top_k: int
    filters: MetadataFilters | None
    vector_store_query_mode: str
    alpha: float | None


class QueryOptions(SynthesisOptions, SearchOptions, total=False):
    """The keywords of `as_query_engine`. Those that are not an engine's go to `as_retriever`."""

    node_postprocessors: Iterable[BaseNodePostprocessor] | None
    response_synthesizer: BaseSynthesizer | None


class BaseQueryEngine(Prompted):
    """Answers questions. A subclass writes `_query` or `_aquery`, given a `QueryBundle`."""

    def _query(self, query_bundle: QueryBundle) -> Answer | str:
        raise NotImplementedError(f"{type(self).__name__} needs a method _query or _aquery.")

    async def _aquery(self, query_bundle: QueryBundle) -> Answer | str:
        answer: Answer | str = await in_thread(self._query, query_bundle)
        return answer

    async def aquery(self, query: str | QueryBundle) -> Answer:
        """The answer, with its sources. An empty question is an `InputError`."""
        bundle = as_bundle(query)

        async def answer() -> Answer:
            return as_response(await self._aquery(bundle), bundle.query_str)

        return await traced(self, bundle.query_str, answer)

    def query(self, query: str | QueryBundle) -> Answer:
        """`aquery`, blocking."""
        return asyncio_run(self.aquery(query))


class CustomQueryEngine(BaseModel, BaseQueryEngine):
    """An engine whose parts are declared as fields. Write `custom_query` or `acustom_query`."""

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid")

    def custom_query(self, query_str: str) -> Answer | str:
        """Write this to answer `query_str`, with a `Response` or a string. It runs in a thread."""
        raise NotImplementedError(f"{type(self).__name__} needs custom_query or acustom_query.")

    async def acustom_query(self, query_str: str) -> Answer | str:
        """Write this in place of `custom_query` for an engine that awaits."""
        answer: Answer | str = await in_thread(self.custom_query, query_str)
        return answer

    async def _aquery(self, query_bundle: QueryBundle) -> Answer | str:
        return await self.acustom_query(query_bundle.query_str)


class Search:
    """A retriever, and the postprocessors that its hits pass through."""

    def __init__(
        self, retriever: BaseRetriever, postprocessors: Iterable[BaseNodePostprocessor] | None = ()
    ) -> None:
        if hasattr(postprocessors, "postprocess_nodes"):
            raise InputError("node_postprocessors takes a list. Write [postprocessor].")
        self.retriever, self.postprocessors = retriever, list(postprocessors or ())
        require(retriever, "retrieve", "index.as_retriever()")
        for postprocessor in self.postprocessors:
            require(postprocessor, "postprocess_nodes", "a reranker")

    async def hits(self, query: str | QueryBundle) -> list[NodeWithScore]:
        hits = await ask(self.retriever, "retrieve", query)
        for postprocessor in self.postprocessors:
            hits = await ask(postprocessor, "postprocess_nodes", hits, as_bundle(query))
        return list(hits)

    async def recorded_hits(self, query: str | QueryBundle) -> list[NodeWithScore]:
        """The hits, recorded so that a replayed answer keeps its sources if the index changes."""
        return await recorded("tool", "retrieve", query, lambda: self.hits(query))


class RetrieverQueryEngine(BaseQueryEngine):
    """Retrieves hits, passes them through `node_postprocessors`, and answers from what is left."""

    def __init__(
        self,
        retriever: BaseRetriever,
        response_synthesizer: BaseSynthesizer | None = None,
        node_postprocessors: Iterable[BaseNodePostprocessor] | None = None,
    ) -> None:
        search = Search(retriever, node_postprocessors)
        self._retriever, self._node_postprocessors = retriever, search.postprocessors
        self._response_synthesizer = synthesizer_for(response_synthesizer, None, {})

    @property
    def _parts(self) -> Mapping[str, Prompted]:  # type: ignore[override]
        return {"response_synthesizer": self._response_synthesizer}

    @classmethod
    def from_args(
        cls,
        retriever: BaseRetriever,
        llm: LLM | str | None = None,
        response_synthesizer: BaseSynthesizer | None = None,
        node_postprocessors: Iterable[BaseNodePostprocessor] | None = None,
        **options: Unpack[SynthesisOptions],
    ) -> Self:
        """An engine whose synthesizer is `get_response_synthesizer(llm, **options)`."""
        synthesizer = synthesizer_for(response_synthesizer, llm, options)
        return cls(retriever, synthesizer, node_postprocessors)

    @property
    def retriever(self) -> BaseRetriever:
        """The retriever that it was given."""
        return self._retriever

    async def aretrieve(self, query: str | QueryBundle) -> list[NodeWithScore]:
        """The hits that an answer would be written from."""
        return await Search(self._retriever, self._node_postprocessors).recorded_hits(
            as_bundle(query)
        )

    def retrieve(self, query: str | QueryBundle) -> list[NodeWithScore]:
        """`aretrieve`, blocking."""
        return asyncio_run(self.aretrieve(query))

    async def asynthesize(self, query: str | QueryBundle, nodes: Sequence[NodeWithScore]) -> Answer:
        """The answer from these hits, with no search."""
        return await self._response_synthesizer.asynthesize(query, nodes)

    def synthesize(self, query: str | QueryBundle, nodes: Sequence[NodeWithScore]) -> Answer:
        """`asynthesize`, blocking."""
        return asyncio_run(self.asynthesize(query, nodes))

    async def _aquery(self, query_bundle: QueryBundle) -> Answer:
        return await self.asynthesize(query_bundle, await self.aretrieve(query_bundle))


def retriever_for(
    index: Index, options: Mapping[str, Any], *names: str
) -> tuple[BaseRetriever, dict[str, Any]]:
    """The index's retriever, made with the options that are not an engine's, and those that are."""
    names = (
        *names,
        "response_synthesizer",
        "node_postprocessors",
        *SynthesisOptions.__annotations__,
    )
    rest = {name: value for name, value in options.items() if name not in names}
    for name in rest.keys() - QueryOptions.__annotations__.keys():
        if hint := did_you_mean(name, [*names, *QueryOptions.__annotations__], 0.8):
            raise TypeError(f"There is no keyword argument {name!r}.{hint}")
    return index.as_retriever(**rest), {name: options[name] for name in options.keys() - rest}


def as_response(answer: object, query: str) -> Answer:
    """What an engine of the user's own returned, as a `Response`."""
    if isinstance(answer, Response | StreamingResponse):
        answer.query_str = answer.query_str or query
        return answer
    if answer is None:
        raise InputError("The query engine returned None. Return a Response or a string.")
    return Response(str(answer), query_str=query)


def require(source: object, method: str, example: str) -> None:
    """Refuse an object that `ask` could not call."""
    refuse_unwrapped(source)
    if not (hasattr(source, f"a{method}") or hasattr(source, method)):
        raise InputError(
            f"A {type(source).__name__} has no a{method} or {method} method. Pass {example}."
        )


async def ask(source: Any, method: str, *args: Any) -> Any:
    """Call a method's async form, or else its sync form in a thread."""
    if hasattr(source, f"a{method}"):
        return await getattr(source, f"a{method}")(*args)
    return await in_thread(getattr(source, method), *args)
