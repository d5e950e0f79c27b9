"""Documents, the chunks cut from them, and search hits."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from textwrap import shorten
from types import MappingProxyType
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from treadle.support.errors import InputError
from treadle.support.unwrapped import explain_missing, refuse_unwrapped

_LEAD_KEYS: tuple[str, ...] = ("title", "headings", "table_caption", "table_header")
_LEAD_KEYS += ("document_title", "section_summary", "excerpt_keywords")  # what extractors note
_LEAD_KEYS += ("questions_this_excerpt_can_answer",)
_REPEATS_OF_FILE = ("file_name", "file_path", "page_label")


class MetadataMode(StrEnum):
    """The metadata that `get_content` adds: none, what is embedded, what an LLM sees, or all."""

    NONE = "none"
    EMBED = "embed"
    LLM = "llm"
    ALL = "all"


class NodeRelationship(StrEnum):
    """The keys of `TextNode.relationships`. A chunk's neighbours are found by its offsets."""

    SOURCE = "source"


@dataclass(frozen=True)
class RelatedNodeInfo:
    """A chunk's document: its id, and the metadata that the chunk has of it."""

    node_id: str
    metadata: dict[str, Any]


class TextNode(BaseModel):
    """A chunk: the span `start_char_idx:end_char_idx` of the document `ref_doc_id`.

    `id_` is random unless you give one. An index embeds the text unless it has an `embedding`, led
    by the `title`, `headings`, `table_caption` and `table_header` of its `metadata`, and by what
    extractors note there, unless `excluded_embed_metadata_keys` has them. An LLM is shown its
    metadata, but for `excluded_llm_metadata_keys`.
    """

    model_config = ConfigDict(extra="forbid")

    text: str = ""
    metadata: dict[str, Any] = Field(
        default_factory=dict, validation_alias=AliasChoices("metadata", "extra_info")
    )
    id_: str = Field(
        default_factory=lambda: str(uuid4()), validation_alias=AliasChoices("id_", "doc_id")
    )
    ref_doc_id: str | None = None
    start_char_idx: int | None = None
    end_char_idx: int | None = None
    embedding: list[float] | None = Field(default=None, repr=False)
    excluded_embed_metadata_keys: list[str] = Field(default_factory=list, repr=False)
    excluded_llm_metadata_keys: list[str] = Field(default_factory=list, repr=False)

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            explain_missing(self, name)
            return super().__getattr__(name)

    def __str__(self) -> str:
        return f"Node ID: {self.id_}\nText: {shorten(self.text[:1000], 350, placeholder='...')}"

    @property
    def node_id(self) -> str:
        """The same as `id_`."""
        return self.id_

    @node_id.setter
    def node_id(self, value: str) -> None:
        self.id_ = value

    @property
    def extra_info(self) -> dict[str, Any]:
        """The same as `metadata`."""
        return self.metadata

    @extra_info.setter
    def extra_info(self, value: dict[str, Any]) -> None:
        self.metadata = value

    @property
    def source_node(self) -> RelatedNodeInfo | None:
        """The `node_id` and `metadata` of the chunk's document, if it has one."""
        return None if self.ref_doc_id is None else RelatedNodeInfo(self.ref_doc_id, self.metadata)

    @property
    def relationships(self) -> Mapping[NodeRelationship, RelatedNodeInfo]:
        """`source_node`, under `NodeRelationship.SOURCE`. To change it, set `ref_doc_id`."""
        source = self.source_node
        return MappingProxyType({NodeRelationship.SOURCE: source} if source else {})

    def get_text(self) -> str:
        """The text alone."""
        return self.text

    def get_content(self, metadata_mode: MetadataMode = MetadataMode.NONE) -> str:
        """The text, led by where it stands (`EMBED`) or by its metadata (`LLM`, `ALL`)."""
        if metadata_mode == MetadataMode.NONE:
            return self.text
        if metadata_mode == MetadataMode.EMBED:
            return lead_of(self) + self.text
        lines = self.get_metadata_str(metadata_mode)
        return f"{lines}\n\n{self.text}" if lines else self.text

    def set_content(self, value: str) -> None:
        """Replace the text."""
        self.text = value

    def get_embedding(self) -> list[float]:
        """`embedding`, which must be set."""
        if self.embedding is None:
            raise InputError(f"The node {self.id_!r} has no embedding. Embed it first.")
        return self.embedding

    def get_metadata_str(self, mode: MetadataMode = MetadataMode.ALL) -> str:
        """The lines that `get_content` puts before the text."""
        if mode in (MetadataMode.NONE, MetadataMode.EMBED):
            return lead_of(self).rstrip("\n") if mode == MetadataMode.EMBED else ""
        hidden = self._hidden_from_llm() if mode == MetadataMode.LLM else ()
        shown = (pair for pair in self.metadata.items() if pair[0] not in hidden)
        return "\n".join(f"{key}: {value}" for key, value in shown if value is not None)

    def _hidden_from_llm(self) -> set[str]:
        """The excluded keys, and what a reader notes that only repeats `file` and `page`."""
        hidden = set(self.excluded_llm_metadata_keys)
        if "file" in self.metadata:
            if "file_name" in hidden:  # which is how a LlamaIndex program hides the file
                hidden.add("file")
            if "page_label" in hidden:
                hidden.add("page")
            if "title" in self.excluded_embed_metadata_keys and self._is_titled_by_file():
                hidden.add("title")
            hidden.update(_REPEATS_OF_FILE)
        return hidden

    def _is_titled_by_file(self) -> bool:
        return str(self.metadata.get("title")) in str(self.metadata["file"])


class Document(TextNode):
    """A text to index: a whole file, one page of it, or any text of your own.

    Give it an `id_` (or `doc_id`), so that a later version takes its place. Its chunks get its
    `metadata` (or `extra_info`), which must fit JSON.
    """

    if TYPE_CHECKING:  # which can't see the fields' other names

        def __init__(
            self,
            *,
            text: str = ...,
            metadata: dict[str, Any] = ...,
            extra_info: dict[str, Any] = ...,
            id_: str = ...,
            doc_id: str = ...,
            embedding: list[float] | None = ...,
            excluded_embed_metadata_keys: list[str] = ...,
            excluded_llm_metadata_keys: list[str] = ...,
        ) -> None: ...

    @property
    def doc_id(self) -> str:
        """The same as `id_`."""
        return self.id_

    @doc_id.setter
    def doc_id(self, value: str) -> None:
        self.id_ = value

    def get_doc_id(self) -> str:
        """The same as `id_`."""
        return self.id_

    def __str__(self) -> str:
        return super().__str__().replace("Node", "Doc", 1)


class NodeWithScore(BaseModel):
    """A search hit. `score` ranks the hits of one query; `similarity` is the plain cosine."""

    model_config = ConfigDict(extra="forbid")

    node: TextNode
    score: float | None = None
    similarity: float | None = None

    def __str__(self) -> str:
        return f"{self.node}\nScore: {'None' if self.score is None else f'{self.score:.3f}'}\n"

    def get_score(self, raise_error: bool = False) -> float:
        """`score`. If there is none: 0, or with `raise_error` an error."""
        if self.score is None and raise_error:
            raise InputError(f"The hit {self.node_id!r} has no score.")
        return self.score or 0.0

    def get_text(self) -> str:
        """The chunk's text."""
        return self.node.text

    @property
    def id_(self) -> str:
        """The chunk's id."""
        return self.node.id_

    @property
    def node_id(self) -> str:
        """The chunk's id."""
        return self.node.node_id

    @property
    def text(self) -> str:
        """The chunk's text."""
        return self.node.text

    @property
    def metadata(self) -> dict[str, Any]:
        """The chunk's metadata."""
        return self.node.metadata

    def get_content(self, metadata_mode: MetadataMode = MetadataMode.NONE) -> str:
        """The chunk's `get_content`."""
        return self.node.get_content(metadata_mode)


class QueryBundle(BaseModel):
    """What a retriever is asked. `embedding`, if given, is used as the query's vector."""

    model_config = ConfigDict(extra="forbid")

    query_str: str
    embedding: list[float] | None = None

    def __init__(self, query_str: str, *, embedding: list[float] | None = None) -> None:
        super().__init__(query_str=query_str, embedding=embedding)


def lead_of(node: TextNode) -> str:
    """The lines that are embedded ahead of a chunk's text, and say where it stands."""
    keys = (key for key in _LEAD_KEYS if key not in node.excluded_embed_metadata_keys)
    lines = (f"{node.metadata[key]}\n" for key in keys if node.metadata.get(key))
    return "".join(line for line in lines if not node.text.startswith(f"# {line}"))


def checked_nodes(given: Iterable[TextNode], name: str) -> Iterator[TextNode]:
    """Each of `given`, which must be nodes. `name` is what they are called in the error."""
    if isinstance(given, TextNode | str) or not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list of documents or nodes, not {given!r:.60}.")
    for node in given:
        if not isinstance(node, TextNode):
            refuse_unwrapped(node)
            raise InputError(
                f"{name} must hold treadle's documents or nodes, not {node!r:.60}. "
                "Wrap a text as Document(text=...)."
            )
        yield node
