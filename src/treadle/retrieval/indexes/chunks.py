"""`Chunks` is the `docstore` of an index or a storage context: it gives chunks by id."""

from collections.abc import Callable, Iterable, Sequence

from treadle.retrieval.nodes import TextNode, checked_nodes
from treadle.retrieval.stores.base import IndexStore
from treadle.support.errors import InputError


class Chunks:
    """The chunks in `stores`, and those `added` beside them. Changing one changes no index."""

    def __init__(self, stores: Callable[[], list[IndexStore]], added: dict[str, TextNode]) -> None:
        self._stores, self._added = stores, added

    @property
    def docs(self) -> dict[str, TextNode]:
        """Every chunk, in order."""
        return self._added | {node.id_: node for store in self._stores() for node in store.nodes()}

    def get_nodes(self, node_ids: Sequence[str]) -> list[TextNode]:
        """The chunks with these ids, in their order."""
        found = {id_: self._added[id_] for id_ in node_ids if id_ in self._added}
        for store in self._stores():
            found |= store.get_nodes(node_ids)
        if missing := [id_ for id_ in node_ids if id_ not in found]:
            raise InputError(f"There is no chunk {missing[0]!r}. `docs` lists them.")
        return [found[id_] for id_ in node_ids]

    def get_node(self, node_id: str) -> TextNode:
        """The chunk with this id."""
        return self.get_nodes([node_id])[0]

    get_document = get_node

    def add_documents(self, docs: Iterable[TextNode]) -> None:
        """Hold nodes in memory, for look-up by id. Only those in an index are searched or saved."""
        self._added.update((node.id_, node) for node in checked_nodes(docs, "What is added"))
