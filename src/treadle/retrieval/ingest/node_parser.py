"""The bases of a user's own transformations and splitters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

from treadle.retrieval.constructors import Declared
from treadle.retrieval.nodes import TextNode, checked_nodes
from treadle.support.concurrency import in_thread

_LONGEST_GAP = 20  # characters that a parser may drop between two chunks


class TransformComponent(Declared, ABC):
    """A stage of ingestion. A subclass writes `__call__(nodes)`, which returns nodes.

    Attributes that the subclass annotates are its constructor's keywords.
    """

    @abstractmethod
    def __call__(self, nodes: Sequence[TextNode]) -> Sequence[TextNode]:
        """The nodes to go on with. Those given are copies, which can be changed in place."""

    async def acall(self, nodes: Sequence[TextNode]) -> Sequence[TextNode]:
        """The same as calling it, without blocking the event loop."""
        transformed: Sequence[TextNode] = await in_thread(self, nodes)
        return transformed


class NodeParser(TransformComponent):
    """Cuts documents into chunks. Define `split_text`, or `_parse_nodes` to make whole nodes.

    Each chunk is given its document's id and metadata, and its offsets if it is a span of it.
    """

    include_metadata: bool = True

    def split_text(self, text: str) -> list[str]:
        """The chunks of `text`."""
        if type(self)._parse_nodes is NodeParser._parse_nodes:
            raise NotImplementedError(
                f"Define split_text or _parse_nodes on {type(self).__name__}."
            )
        return [node.text for node in self._parse_nodes([TextNode(text=text)])]

    def _parse_nodes(self, nodes: Sequence[TextNode]) -> Sequence[TextNode]:
        return [TextNode(text=text) for node in nodes for text in self.split_text(node.text)]

    def get_nodes_from_documents(
        self, documents: Sequence[TextNode], show_progress: bool = False
    ) -> list[TextNode]:
        """The chunks of `documents`, each with its offsets and its document's metadata."""
        documents = list(checked_nodes(documents, "documents"))
        if show_progress:
            from treadle.support.progress import Bar

            return [node for one in Bar(documents, "Splitting") for node in self._chunks(one)]
        return [node for document in documents for node in self._chunks(document)]

    async def aget_nodes_from_documents(
        self, documents: Sequence[TextNode], show_progress: bool = False
    ) -> list[TextNode]:
        """`get_nodes_from_documents`, without blocking the event loop."""
        return list(await in_thread(self.get_nodes_from_documents, documents, show_progress))

    def __call__(self, nodes: Sequence[TextNode], show_progress: bool = False) -> list[TextNode]:
        """The same as `get_nodes_from_documents`."""
        return self.get_nodes_from_documents(nodes, show_progress)

    def _chunks(self, source: TextNode) -> Iterator[TextNode]:
        base, start, end = source.start_char_idx or 0, -1, 0
        for node in self._parse_nodes([source]):
            if node.start_char_idx is None:
                # Just past the last chunk, or else overlapping it, or anywhere later.
                found = source.text.find(node.text, end, end + len(node.text) + _LONGEST_GAP)
                if found >= 0 or (found := source.text.find(node.text, start + 1)) >= 0:
                    start, end = found, found + len(node.text)
                    node.start_char_idx, node.end_char_idx = base + start, base + end
            node.ref_doc_id = node.ref_doc_id or source.ref_doc_id or source.id_
            if self.include_metadata:
                node.metadata = source.metadata | node.metadata
            for name in ("excluded_embed_metadata_keys", "excluded_llm_metadata_keys"):
                setattr(node, name, getattr(node, name) or list(getattr(source, name)))
            yield node
