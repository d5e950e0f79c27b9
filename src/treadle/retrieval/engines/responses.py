"""A response is a query's answer with its sources, whole or as it is written."""

from abc import ABC, abstractmethod
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Awaitable,
    Callable,
    Iterable,
    Iterator,
    Sequence,
)
from contextlib import aclosing
from copy import deepcopy
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeAlias, cast

from pydantic import BaseModel, ConfigDict, Field

from treadle.retrieval.citations.cite import CitedAnswer, cite
from treadle.retrieval.citations.passages import Citation, Passage, origin
from treadle.retrieval.citations.wording import Wording
from treadle.retrieval.nodes import NodeWithScore
from treadle.support import tracing
from treadle.support.concurrency import asyncio_run, in_thread, iterate
from treadle.support.errors import InputError
from treadle.support.inert import inert

NOTHING_FOUND = "Nothing was found in the documents for this question."

# Kept by content, outside the response: one can be changed, and is compared and stored by field.
_cited = lru_cache(64)(cite)


class Afresh(str):
    """A piece of an answer that replaces all before it, which proved to be the model's
    reasoning."""


def extended(so_far: str, delta: str) -> str:
    return str(delta) if isinstance(delta, Afresh) else so_far + delta


def plain(answer: CitedAnswer) -> str:
    """A checked answer as a response gives it: without its marks."""
    return Wording(answer.text).unmarked.strip() or NOTHING_FOUND


class _Readable(ABC):
    """What a whole answer and a streamed one share."""

    if TYPE_CHECKING:
        source_nodes: list[NodeWithScore]
        metadata: dict[str, Any]
        query_str: str

    @property
    def cited(self) -> CitedAnswer:
        """What `cite` makes of the answer: its `text` with `[n]` marks, and the `unsupported`."""
        checked = self.metadata.get("cited")  # by the engine; it holds unless the text is changed
        if isinstance(checked, CitedAnswer) and str(self) == plain(checked):
            return deepcopy(checked)
        passages = tuple(each for hit in self.source_nodes for each in Passage.all_in(hit))
        return deepcopy(_cited(str(self), passages, self.query_str))

    @property
    def citations(self) -> list[Citation]:
        """The file, page and exact quote of each passage that the answer rests on."""
        return self.cited.citations

    def get_formatted_sources(self, length: int = 100) -> str:
        """Each source's file and page, and the first `length` characters of its text."""
        lines = []
        for hit in self.source_nodes:
            (file, page), text = origin(hit), " ".join(hit.text.split())
            where = Citation(n=0, file=file, page=page, quote="").source
            lines.append(f"> Source ({where}): {text[:length]}{'...' * (len(text) > length)}")
        return "\n\n".join(lines)

    @abstractmethod
    def async_response_gen(self) -> AsyncGenerator[str, None]:
        """The answer's text, in pieces as they are written if it is streamed."""

    @property
    def response_gen(self) -> Iterator[str]:
        """`async_response_gen`, blocking."""
        return iterate(self.async_response_gen())

    def print_response_stream(self) -> None:
        """Print the answer as it is written. Its control characters are shown, not obeyed."""
        for delta in self.response_gen:
            print(inert(delta), end="", flush=True)

    @abstractmethod
    async def aget_response(self) -> "Response":
        """The whole answer, once it is written, in a form that a journal can store."""

    def get_response(self) -> "Response":
        """`aget_response`, blocking."""
        return asyncio_run(self.aget_response())


class Response(_Readable, BaseModel):
    """The answer to `query_str`, and the hits that it was written from. `str()` is the answer."""

    model_config = ConfigDict(extra="forbid")

    response: str = ""
    source_nodes: list[NodeWithScore] = Field(default_factory=list)
    metadata: dict[str, Any] = Field(default_factory=dict)
    query_str: str = ""

    def __init__(
        self,
        response: str | None = "",
        source_nodes: Sequence[NodeWithScore] = (),
        metadata: dict[str, Any] | None = None,
        *,
        query_str: str = "",
    ) -> None:
        about = {"source_nodes": source_nodes, "metadata": metadata or {}, "query_str": query_str}
        super().__init__(response=response or "", **about)

    def __str__(self) -> str:
        return self.response

    def __known_by__(self) -> dict[str, Any]:
        hits = {hit.node_id for hit in self.source_nodes}  # their entries only repeat them
        return {"metadata": {key: v for key, v in self.metadata.items() if key not in hits}}

    async def async_response_gen(self) -> AsyncGenerator[str, None]:
        """The answer's text, in one piece."""
        yield self.response

    async def aget_response(self) -> "Response":
        """This response, which is whole already."""
        return self


class PydanticResponse(Response):
    """The answer of an engine with an `output_cls`. `response` is the object, `str()` its JSON."""

    response: Any = None

    def __init__(
        self,
        response: BaseModel,
        source_nodes: Sequence[NodeWithScore] = (),
        metadata: dict[str, Any] | None = None,
        *,
        query_str: str = "",
    ) -> None:
        super().__init__(cast(str, response), source_nodes, metadata, query_str=query_str)

    def __getattr__(self, name: str) -> Any:
        held = vars(self).get("response")
        is_field = name in getattr(type(held), "model_fields", ())
        return getattr(held, name) if is_field else object.__getattribute__(self, name)

    def __str__(self) -> str:
        return str(self.response.model_dump_json(by_alias=True))

    async def async_response_gen(self) -> AsyncGenerator[str, None]:
        """The object's JSON, in one piece."""
        yield str(self)


class StreamingResponse(_Readable):
    """An answer that is written as you read it. `source_nodes` are there from the start.

    `response` is the text read so far. `str()` of one that has not been read waits for all of it.
    To stream from an engine of your own, give the text's pieces as `response_gen`, sync or async.
    """

    def __init__(
        self,
        response_gen: Iterable[str] | AsyncIterable[str],
        source_nodes: Sequence[NodeWithScore] = (),
        metadata: dict[str, Any] | None = None,
        *,
        query_str: str = "",
    ) -> None:
        self.response, self.source_nodes, self.query_str = "", list(source_nodes), query_str
        self.metadata = {} if metadata is None else metadata
        self._unread: AsyncGenerator[str, None] | None = (
            response_gen if isinstance(response_gen, AsyncGenerator) else _generated(response_gen)
        )
        self._is_cut_short = False

    def __str__(self) -> str:
        return self.get_response().response if self._unread else self.response

    async def async_response_gen(self) -> AsyncGenerator[str, None]:
        """The answer's text, in pieces as they are written. One reader can have it at a time."""
        if self._is_cut_short:
            raise InputError(
                "This answer is being read elsewhere, or its stream was left before the end. "
                "`response` has the text so far; ask again for all of it."
            )
        if self._unread is None:
            yield self.response
            return
        deltas, self._unread, self._is_cut_short = self._unread, None, True
        async with aclosing(deltas):
            async for delta in deltas:
                self.response = extended(self.response, delta)
                yield delta
        self._is_cut_short = False

    async def aget_response(self) -> Response:
        """The whole answer, once it is written, in a form that a journal can store."""
        async for _ in self.async_response_gen():
            pass
        return Response(self.response, self.source_nodes, self.metadata, query_str=self.query_str)


Answer: TypeAlias = Response | StreamingResponse


def relayed(deltas: AsyncGenerator[str, None], answer: Answer) -> StreamingResponse:
    """`answer`, read through `deltas`."""
    hits = answer.source_nodes
    return StreamingResponse(deltas, hits, answer.metadata, query_str=answer.query_str)


async def _generated(deltas: Iterable[str] | AsyncIterable[str]) -> AsyncGenerator[str, None]:
    if isinstance(deltas, AsyncIterable):
        async for delta in deltas:
            yield delta
    else:
        rest = iter(deltas)
        while (piece := await in_thread(next, rest, None)) is not None:
            yield piece


async def traced(engine: object, query: str, answer: Callable[[], Awaitable[Answer]]) -> Answer:
    """`await answer()`, in a span that lasts until a streamed answer has been read."""
    if not (tracing.audience and tracing.audience(engine)):
        return await answer()

    async def stages() -> AsyncGenerator[Any, None]:
        yield (response := await answer())
        if isinstance(response, StreamingResponse):
            async with aclosing(response.async_response_gen()) as written:
                async for delta in written:
                    yield delta
            yield await response.aget_response()

    async def deltas() -> AsyncGenerator[str, None]:
        item = None
        async with aclosing(items):
            async for item in items:
                if isinstance(item, str):
                    yield item
        if item is None:
            raise InputError("Read a streamed answer before the event loop that asked for it ends.")

    items = tracing.streamed("query", engine, query, stages())
    first: Answer = await anext(items)
    if isinstance(first, StreamingResponse):
        return relayed(deltas(), first)
    await anext(items, None)
    return first
