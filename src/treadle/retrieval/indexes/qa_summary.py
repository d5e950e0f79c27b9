"""This builder makes one engine that searches for a fact and reads everything for an overview."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace

from treadle.models.embeddings import BaseEmbedding
from treadle.models.llm import LLM
from treadle.models.registry import llm_or_none
from treadle.retrieval.engines.router import RouterQueryEngine
from treadle.retrieval.indexes.summary import SummaryIndex
from treadle.retrieval.indexes.vector import VectorStoreIndex
from treadle.retrieval.ingest.transformations import Transformation
from treadle.retrieval.nodes import Document


class QASummaryQueryEngineBuilder:
    """Builds a router over a search and a summary of the same documents.

    The model chooses between them by `qa_text` and `summary_text`.
    """

    def __init__(
        self,
        llm: LLM | str | None = None,
        embed_model: BaseEmbedding | str | None = None,
        *,
        transformations: Sequence[Transformation] | None = None,
        summary_text: str = "For a summary, an overview or the main themes of all the documents.",
        qa_text: str = "For a specific question: who, what, when, where, why, how or how many.",
    ) -> None:
        self._llm, self._embed_model = llm_or_none(llm), embed_model
        self._transformations, self._summary_text = transformations, summary_text
        self._qa_text = qa_text

    def build_from_documents(self, documents: Iterable[Document]) -> RouterQueryEngine:
        """The engine. A response's `metadata["selected"]` is `["search"]` or `["summary"]`."""
        documents, stages = list(documents), self._transformations
        vectors = VectorStoreIndex.from_documents(
            documents, embed_model=self._embed_model, transformations=stages
        )
        everything = SummaryIndex.from_documents(documents, transformations=stages)
        summarizing = everything.as_query_engine(llm=self._llm, response_mode="tree_summarize")
        tools = [
            _tool(vectors.as_query_engine(llm=self._llm), "search", self._qa_text),
            _tool(summarizing, "summary", self._summary_text),
        ]
        return RouterQueryEngine.from_defaults(tools, self._llm)


def _tool(engine: object, name: str, description: str) -> SimpleNamespace:
    about = SimpleNamespace(name=name, description=description)
    return SimpleNamespace(query_engine=engine, metadata=about)
