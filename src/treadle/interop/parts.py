"""The adapters that are a few lines each. They call the original's blocking methods, which every
LlamaIndex part has, and treadle's bases move those off the event loop.
"""

from collections.abc import Iterable, Sequence
from copy import copy
from typing import Any, Self

from llama_index.core.readers.base import BaseReader as TheirReader

from treadle.interop.errors import model_errors
from treadle.interop.wrapper import Wrapper, adapted, adapts, definer
from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.engines.query import BaseQueryEngine
from treadle.retrieval.engines.responses import Response
from treadle.retrieval.ingest.node_parser import TransformComponent
from treadle.retrieval.nodes import Document, NodeWithScore, QueryBundle, TextNode
from treadle.retrieval.readers.base import BaseReader
from treadle.retrieval.search.postprocessors import BaseNodePostprocessor
from treadle.retrieval.search.retrievers import BaseRetriever
from treadle.support.concurrency import in_thread
from treadle.workflow.effects.calls import recorded

_USUAL_WINDOW = 512  # tokens, for an embedding model that doesn't tell its own


@adapts("BaseEmbedding")
class WrappedEmbedding(Wrapper, BaseEmbedding):
    """A LlamaIndex embedding model."""

    def __init__(self, wrapped: Any) -> None:
        is_named = wrapped.model_name not in ("", "unknown")
        self.model_name = wrapped.model_name if is_named else type(wrapped).__name__
        self.max_tokens = getattr(wrapped, "max_length", None) or _USUAL_WINDOW
        self.embed_batch_size = wrapped.embed_batch_size
        self.num_workers = wrapped.num_workers or 1
        super().__init__(wrapped)

    def _get_query_embedding(self, query: str) -> list[float]:
        with model_errors(self.wrapped):
            return list(map(float, self.wrapped.get_query_embedding(query)))

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        with model_errors(self.wrapped):
            return [list(map(float, each)) for each in self.wrapped.get_text_embedding_batch(texts)]


@adapts("BaseReader")
class WrappedReader(Wrapper, BaseReader):
    """A LlamaIndex reader. Its methods take their own arguments, and give treadle's documents."""

    def load_data(self, *args: Any, **kwargs: Any) -> list[Document]:
        return [adapted(each) for each in self._call("load_data", *args, **kwargs)]

    def lazy_load_data(self, *args: Any, **kwargs: Any) -> Iterable[Document]:
        method = "lazy_load_data" if self._defines("lazy_load_data") else "load_data"
        return map(adapted, self._call(method, *args, **kwargs))

    async def aload_data(self, *args: Any, **kwargs: Any) -> list[Document]:
        if self._defines("aload_data"):
            return list(await self._call("aload_data", *args, **kwargs))
        return await super().aload_data(*args, **kwargs)

    def _defines(self, method: str) -> bool:
        return definer(self.wrapped, method) is not TheirReader


@adapts("TransformComponent")
class WrappedTransformation(Wrapper, TransformComponent):
    """A LlamaIndex node parser, metadata extractor or other stage of ingestion."""

    def __call__(self, nodes: Sequence[TextNode], **kwargs: Any) -> list[TextNode]:
        return list(self._call("__call__", list(nodes), **kwargs))

    def __copy__(self) -> Self:  # setting `Settings.chunk_size` changes a copy of the parser
        return type(self)(copy(self.wrapped))


@adapts("BaseNodePostprocessor")
class WrappedPostprocessor(Wrapper, BaseNodePostprocessor):
    """A LlamaIndex reranker or other node postprocessor."""

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        cosines = {hit.node_id: hit.similarity for hit in nodes}
        hits: list[NodeWithScore] = self._call("postprocess_nodes", nodes, query_bundle)
        return [hit.model_copy(update={"similarity": cosines.get(hit.node_id)}) for hit in hits]


@adapts("BaseRetriever")
class WrappedRetriever(Wrapper, BaseRetriever):
    """A LlamaIndex retriever."""

    def _retrieve(self, query_bundle: QueryBundle) -> list[NodeWithScore]:
        return list(self._call("retrieve", query_bundle))


@adapts("BaseQueryEngine")
class WrappedQueryEngine(Wrapper, BaseQueryEngine):
    """A LlamaIndex query engine. Its model's calls are out of sight, so the answer is recorded."""

    async def _aquery(self, query_bundle: QueryBundle) -> Response:
        answer: Response = await recorded(
            "tool", "query", query_bundle, lambda: in_thread(self._call, "query", query_bundle)
        )
        return answer
