"""Stages of ingestion that have a model add notes to each chunk's metadata."""

from abc import abstractmethod
from collections.abc import Sequence
from copy import deepcopy
from typing import Any

from treadle.models.llm import LLM
from treadle.models.prompts.templates import BasePromptTemplate, as_template
from treadle.models.registry import llm_or_default, llm_or_none
from treadle.models.window import Window
from treadle.retrieval.ingest.node_parser import TransformComponent
from treadle.retrieval.nodes import MetadataMode, TextNode, checked_nodes
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError
from treadle.support.jobs import run_jobs

Notes = list[dict[str, Any]]
Prompt = BasePromptTemplate | str

_PASSAGE = "Passage:\n{context_str}\n\n"
_SUMMARIES = {"prev": ("prev_", -1), "self": ("", 0), "next": ("next_", 1)}


class BaseExtractor(TransformComponent):
    """Adds to each chunk's metadata. A subclass writes `aextract`.

    A model reads a chunk with the metadata of `metadata_mode`, and `num_workers` chunks at a time.
    With `in_place=False`, copies are changed.
    """

    metadata_mode: MetadataMode = MetadataMode.LLM
    num_workers: int = 4
    in_place: bool = True
    show_progress: bool = False

    @abstractmethod
    async def aextract(self, nodes: Sequence[TextNode]) -> Notes:
        """The metadata to add to each of `nodes`."""

    def extract(self, nodes: Sequence[TextNode]) -> Notes:
        """`aextract`, blocking."""
        return asyncio_run(self.aextract(nodes))

    async def acall(self, nodes: Sequence[TextNode]) -> list[TextNode]:
        """The nodes, with what `aextract` gives added."""
        nodes = list(checked_nodes(nodes if self.in_place else deepcopy(nodes), "nodes"))
        for node, notes in zip(nodes, await self.aextract(nodes), strict=True):
            node.metadata.update(notes)
        return nodes

    def __call__(self, nodes: Sequence[TextNode]) -> list[TextNode]:
        """`acall`, blocking."""
        return asyncio_run(self.acall(nodes))


class _ModelExtractor(BaseExtractor):
    def __init__(self, llm: LLM | str | None, **fields: Any) -> None:
        super().__init__(**fields)
        self.llm = llm_or_none(llm)

    def _texts(self, nodes: Sequence[TextNode]) -> list[str]:
        return [node.get_content(self.metadata_mode) for node in nodes]

    async def _ask(self, template: Prompt, texts: Sequence[str], **values: object) -> list[str]:
        """The model's reply about each text, which is cut to fit its window."""
        window = Window.of(llm_or_default(self.llm))
        prompt = as_template(template).partial_format(**values)
        room = window.room(prompt)

        async def about(text: str) -> str:
            return (await window.llm.apredict(prompt, context_str=window.cut(text, room))).strip()

        jobs = [*map(about, texts)]
        return await run_jobs(jobs, workers=self.num_workers, show_progress=self.show_progress)


class TitleExtractor(_ModelExtractor):
    """Gives each chunk the `document_title` that a model finds in its document's first `nodes`.

    That is one call a document. With a `node_template`, each of those chunks first gets a title of
    its own, and `combine_template` is given these.
    """

    def __init__(
        self,
        llm: LLM | str | None = None,
        *,
        nodes: int = 5,
        node_template: Prompt | None = None,
        combine_template: Prompt = _PASSAGE + "Write a title for its document, and nothing else.",
        **fields: Any,
    ) -> None:
        super().__init__(llm, **fields)
        if nodes < 1:
            raise InputError(f"nodes must be at least 1, not {nodes}.")
        self.nodes, self.node_template = nodes, node_template
        self.combine_template = combine_template

    async def aextract(self, nodes: Sequence[TextNode]) -> Notes:
        documents: dict[str, list[TextNode]] = {}
        for node in nodes:
            documents.setdefault(node.ref_doc_id or node.id_, []).append(node)
        openings = [self._texts(chunks[: self.nodes]) for chunks in documents.values()]
        if self.node_template:
            openings = [await self._ask(self.node_template, texts) for texts in openings]
        found = await self._ask(self.combine_template, [*map("\n\n".join, openings)])
        titles = dict(zip(documents, found, strict=True))
        return [{"document_title": titles[node.ref_doc_id or node.id_]} for node in nodes]


class SummaryExtractor(_ModelExtractor):
    """Gives each chunk a `section_summary`.

    With "prev" or "next" among `summaries`, it gets those of its neighbours in its document, as
    `prev_section_summary` and `next_section_summary`.
    """

    def __init__(
        self,
        llm: LLM | str | None = None,
        *,
        summaries: Sequence[str] = ("self",),
        prompt_template: Prompt = _PASSAGE + "Sum it up in a sentence or two, with its key names.",
        **fields: Any,
    ) -> None:
        super().__init__(llm, **fields)
        if not set(summaries) <= _SUMMARIES.keys():
            raise InputError(f'summaries is a list of "self", "prev" or "next", not {summaries!r}.')
        self.summaries, self.prompt_template = list(summaries), prompt_template

    async def aextract(self, nodes: Sequence[TextNode]) -> Notes:
        found = await self._ask(self.prompt_template, self._texts(nodes))
        documents = [node.ref_doc_id or node.id_ for node in nodes]
        return [
            {
                f"{prefix}section_summary": found[at + step]
                for prefix, step in map(_SUMMARIES.__getitem__, self.summaries)
                if 0 <= at + step < len(nodes) and documents[at + step] == documents[at]
            }
            for at in range(len(nodes))
        ]


class KeywordExtractor(_ModelExtractor):
    """Gives each chunk that many `keywords`, as `excerpt_keywords`."""

    def __init__(
        self,
        llm: LLM | str | None = None,
        *,
        keywords: int = 5,
        prompt_template: Prompt = _PASSAGE + "Write {keywords} keywords for it, between commas.",
        **fields: Any,
    ) -> None:
        super().__init__(llm, **fields)
        self.keywords, self.prompt_template = keywords, prompt_template

    async def aextract(self, nodes: Sequence[TextNode]) -> Notes:
        found = await self._ask(self.prompt_template, self._texts(nodes), keywords=self.keywords)
        return [{"excerpt_keywords": text} for text in found]


class QuestionsAnsweredExtractor(_ModelExtractor):
    """Gives each chunk that many `questions`, as `questions_this_excerpt_can_answer`."""

    def __init__(
        self,
        llm: LLM | str | None = None,
        *,
        questions: int = 5,
        prompt_template: Prompt = _PASSAGE + "Write {num_questions} questions that it answers.",
        **fields: Any,
    ) -> None:
        super().__init__(llm, **fields)
        self.questions, self.prompt_template = questions, prompt_template

    async def aextract(self, nodes: Sequence[TextNode]) -> Notes:
        texts = self._texts(nodes)
        found = await self._ask(self.prompt_template, texts, num_questions=self.questions)
        return [{"questions_this_excerpt_can_answer": text} for text in found]
