"""Retrievers: a query goes in, and the best chunks come out."""

from treadle.retrieval.nodes import NodeWithScore, QueryBundle
from treadle.support import tracing
from treadle.support.concurrency import asyncio_run, in_thread
from treadle.support.errors import InputError
from treadle.support.unwrapped import Part, refuse_unwrapped

MAX_QUERY = 10_000


def checked_query(text: str, what: str = "query") -> str:
    """`text`, if it can be searched for. `what` is its name in the error."""
    if not text.strip():
        raise InputError(f"The {what} is empty. Say what to look for.")
    if len(text) > MAX_QUERY:
        raise InputError(f"The {what} has {len(text):,} characters; the limit is {MAX_QUERY:,}.")
    return text.encode(errors="replace").decode()


class BaseRetriever(Part):
    """Finds the chunks that bear on a query.

    A subclass writes `_retrieve`, or `async def _aretrieve`, or both. Either serves both
    `retrieve` and `aretrieve`.
    """

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        if type(self)._aretrieve is BaseRetriever._aretrieve:
            raise InputError(f"{type(self).__name__} must define _retrieve or _aretrieve.")
        return asyncio_run(self._aretrieve(query_bundle))

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        hits: list[NodeWithScore] = await in_thread(self._retrieve, query_bundle)
        return hits

    def retrieve(self, query: str | QueryBundle) -> list[NodeWithScore]:
        """The hits for `query`, best first. An empty query is an `InputError`."""
        bundle = as_bundle(query)
        hits = tracing.called("retrieval", self, bundle.query_str, lambda: self._retrieve(bundle))
        return checked_hits(hits, self)

    async def aretrieve(self, query: str | QueryBundle) -> list[NodeWithScore]:
        """`retrieve`, without blocking the event loop."""
        bundle = as_bundle(query)
        hits = await tracing.awaiting(
            "retrieval", self, bundle.query_str, lambda: self._aretrieve(bundle)
        )
        return checked_hits(hits, self)


def as_bundle(query: str | QueryBundle) -> QueryBundle:
    """The query, if it can be searched for."""
    if isinstance(query, QueryBundle):
        return query.model_copy(update={"query_str": checked_query(query.query_str)})
    if not isinstance(query, str):
        refuse_unwrapped(query)
        raise InputError(f"A query is a string or a QueryBundle, not {type(query).__name__}.")
    return QueryBundle(checked_query(query))


def checked_hits(hits: list[NodeWithScore], source: object) -> list[NodeWithScore]:
    """What a user's retriever or postprocessor returned, if it is a list of hits."""
    for hit in hits if isinstance(hits, list | tuple) else [[hits]]:
        if not isinstance(hit, NodeWithScore):
            refuse_unwrapped(hit)
            raise InputError(
                f"{type(source).__name__} must return a list of NodeWithScore(node=…, score=…), "
                f"not {hits!r:.80}."
            )
    return list(hits)


def reported(query: str, hits: list[NodeWithScore]) -> list[NodeWithScore]:
    """`hits`, once they are printed with their query."""
    print(f"Retrieved {len(hits)} for {query!r:.200}")
    for hit in hits:
        score = "" if hit.score is None else f"{hit.score:.3f} "
        print(f"  {score}{hit.text!r:.90}")
    return hits
