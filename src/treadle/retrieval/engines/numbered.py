"""An engine whose model cites numbered sources."""

from collections.abc import Iterable, Sequence
from typing import Any, Self, Unpack, cast

from treadle.models.llm import LLM
from treadle.retrieval.engines import templates
from treadle.retrieval.engines.query import Index, QueryOptions, RetrieverQueryEngine, retriever_for
from treadle.retrieval.engines.responses import Answer
from treadle.retrieval.engines.synthesis import (
    BaseSynthesizer,
    delivered,
    streamed,
    synthesizer_for,
)
from treadle.retrieval.engines.templates import Template
from treadle.retrieval.ingest.node_parser import NodeParser
from treadle.retrieval.ingest.splitter import SentenceSplitter
from treadle.retrieval.nodes import MetadataMode, NodeWithScore, QueryBundle
from treadle.retrieval.search.postprocessors import BaseNodePostprocessor
from treadle.retrieval.search.retrievers import BaseRetriever, as_bundle
from treadle.support.concurrency import in_thread

_CITING = {"text_qa_template": templates.CITE, "refine_template": templates.CITE_MORE}


class CitationQueryEngine(RetrieverQueryEngine):
    """Cuts hits into sources of `citation_chunk_size` tokens, which the model cites as `[n]`.

    Source `n` is `response.source_nodes[n - 1]`. The model chooses the numbers, and nothing checks
    them: `response.cited` and `ResearchEngine` do check.
    """

    def __init__(
        self,
        retriever: BaseRetriever,
        llm: LLM | str | None = None,
        response_synthesizer: BaseSynthesizer | None = None,
        citation_chunk_size: int = 512,
        citation_chunk_overlap: int = 20,
        text_splitter: NodeParser | None = None,
        node_postprocessors: Iterable[BaseNodePostprocessor] | None = None,
        *,
        metadata_mode: MetadataMode = MetadataMode.NONE,
    ) -> None:
        prompts = {} if response_synthesizer else _CITING
        synthesizer = synthesizer_for(response_synthesizer, llm, prompts)
        super().__init__(retriever, synthesizer, node_postprocessors)
        self.text_splitter = text_splitter or SentenceSplitter(
            chunk_size=citation_chunk_size,
            chunk_overlap=min(citation_chunk_overlap, citation_chunk_size // 2),
        )
        self._metadata_mode = metadata_mode

    @classmethod
    def from_args(  # type: ignore[override]
        cls,
        index: Index,
        llm: LLM | str | None = None,
        *,
        citation_chunk_size: int = 512,
        citation_chunk_overlap: int = 20,
        text_splitter: NodeParser | None = None,
        citation_qa_template: Template = templates.CITE,
        citation_refine_template: Template = templates.CITE_MORE,
        retriever: BaseRetriever | None = None,
        metadata_mode: MetadataMode = MetadataMode.NONE,
        **options: Unpack[QueryOptions],
    ) -> Self:
        """An engine over `index`, or `retriever`. It takes the keywords of `as_query_engine`."""
        own: dict[str, Any] = dict(options)
        if retriever is None:
            retriever, own = retriever_for(index, own)
        postprocessors = own.pop("node_postprocessors", None)
        if not (given := own.pop("response_synthesizer", None)):
            own.setdefault("text_qa_template", citation_qa_template)
            own.setdefault("refine_template", citation_refine_template)
        sizes = citation_chunk_size, citation_chunk_overlap
        how = synthesizer_for(given, llm, own), *sizes, text_splitter, postprocessors
        return cls(retriever, None, *how, metadata_mode=metadata_mode)

    async def asynthesize(self, query: str | QueryBundle, nodes: Sequence[NodeWithScore]) -> Answer:
        """The answer from these hits, with no search."""
        sources = cast(list[NodeWithScore], await in_thread(self._numbered, nodes))
        texts = [source.get_content(self._metadata_mode) for source in sources]
        answer = streamed(
            self._response_synthesizer, as_bundle(query).query_str, sources, (), texts
        )
        return await delivered(self._response_synthesizer, answer)

    def _numbered(self, hits: Sequence[NodeWithScore]) -> list[NodeWithScore]:
        sources: list[NodeWithScore] = []
        for hit in hits:
            for part, text in enumerate(self.text_splitter.split_text(hit.text)):
                own = {"text": f"Source {len(sources) + 1}:\n{text}\n", "id_": f"{hit.id_}#{part}"}
                node = hit.node.model_copy(update=own, deep=True)
                node.start_char_idx = node.end_char_idx = None
                sources.append(hit.model_copy(update={"node": node}))
        return sources
