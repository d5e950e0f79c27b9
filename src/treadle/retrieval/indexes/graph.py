"""An index of indexes, each chosen by its summary."""

from collections.abc import Iterable, Sequence
from typing import Self, Unpack

from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.engines.query import Index, SearchOptions, ask
from treadle.retrieval.indexes.base import BaseIndex, Queryable
from treadle.retrieval.nodes import NodeWithScore, QueryBundle, TextNode
from treadle.retrieval.search.retrievers import BaseRetriever
from treadle.support.errors import InputError
from treadle.support.jobs import run_jobs

_CLOSE = 0.75  # of the best summary's cosine: a runner-up as near as this is searched too


class ComposableGraph(Queryable):
    """An index whose entries are other indexes, or graphs. `from_indices` makes one.

    Its engines choose children afresh for every question, and write one answer from their hits.
    """

    root_index: BaseIndex
    """The index of the children's summaries."""
    _children: Sequence[Index]
    _child_top_k: int | None

    @classmethod
    def from_indices(
        cls,
        root_index_cls: type[BaseIndex],
        children_indices: Iterable[Index],
        index_summaries: Iterable[str],
        *,
        embed_model: BaseEmbedding | str | None = None,
        child_top_k: int | None = None,
    ) -> Self:
        """Put a summary of each child in a root index, which chooses the children to search.

        A `VectorStoreIndex` chooses the best summary, and the next if it is nearly as good; or
        else the `child_top_k` best. A `SummaryIndex` chooses them all.
        """
        children, summaries = list(children_indices), list(index_summaries)
        if not (isinstance(root_index_cls, type) and issubclass(root_index_cls, BaseIndex)):
            raise InputError("root_index_cls is the class VectorStoreIndex or SummaryIndex.")
        if not children or not all(hasattr(child, "as_retriever") for child in children):
            raise InputError("children_indices is a list of one or more indexes or graphs.")
        are_texts = all(isinstance(summary, str) and summary.strip() for summary in summaries)
        if isinstance(index_summaries, str) or len(summaries) != len(children) or not are_texts:
            raise InputError(
                f"index_summaries is a list of {len(children)} strings, one for each child, "
                "that say what it holds."
            )
        if child_top_k is not None and child_top_k < 1:
            raise InputError(f"child_top_k must be at least 1, not {child_top_k}.")
        nodes = [TextNode(text=summary, id_=str(at)) for at, summary in enumerate(summaries)]
        graph = cls()
        graph.root_index = root_index_cls(nodes, embed_model=embed_model)
        graph._children, graph._child_top_k = children, child_top_k
        return graph

    def as_retriever(self, **options: Unpack[SearchOptions]) -> BaseRetriever:
        """The hits of the chosen children. The keywords go to each child's `as_retriever`."""
        top = _GraphRetriever(self)
        made: dict[int, BaseRetriever] = {}  # by identity, since one child can be under many graphs
        unfilled = [(self, top)]  # a stack, since graphs nest deeper than Python can recurse
        while unfilled:
            graph, retriever = unfilled.pop()
            for child in graph._children:
                if id(child) not in made:
                    if isinstance(child, ComposableGraph):
                        made[id(child)] = inner = _GraphRetriever(child)
                        unfilled.append((child, inner))
                    else:
                        made[id(child)] = child.as_retriever(**options)
                retriever.children.append(made[id(child)])
        return top


class _GraphRetriever(BaseRetriever):
    def __init__(self, graph: ComposableGraph) -> None:
        self._root = graph.root_index.as_retriever(similarity_top_k=graph._child_top_k or 2)
        self._only_close = graph._child_top_k is None
        self.children: list[BaseRetriever] = []

    async def _aretrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        summaries = await ask(self._root, "retrieve", query_bundle)
        if self._only_close and summaries and (best := summaries[0].similarity) is not None:
            rest = (hit for hit in summaries[1:] if (hit.similarity or 0) >= _CLOSE * best)
            summaries = [summaries[0], *rest]
        chosen = (self.children[int(summary.node_id)] for summary in summaries)
        found = await run_jobs(ask(child, "retrieve", query_bundle) for child in chosen)
        # Two indexes may each have their own chunk under one id.
        return list({(hit.node_id, hit.text): hit for hits in found for hit in hits}.values())
