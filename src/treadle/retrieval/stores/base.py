"""`IndexStore` is what an index needs of the database that holds it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from treadle.retrieval.filters import MetadataFilters
from treadle.retrieval.nodes import NodeWithScore, TextNode
from treadle.retrieval.ranking import Floats

PARTLY = "partly: "


@dataclass(frozen=True)
class FileState:
    """A synced file. `stamp` tells cheaply that it is unchanged; `hash` tells for certain.

    A file that was skipped has a `reason`, which starts with `PARTLY` if the rest of it was read.
    """

    name: str
    stamp: str
    hash: str
    reason: str | None = None

    @property
    def is_read(self) -> bool:
        """Whether the index holds the file, or some of it."""
        return not self.reason or self.reason.startswith(PARTLY)


@dataclass(frozen=True)
class Chunk:
    """A node with a unit vector for each of its windows, and the hash of what was embedded.

    One with no vectors is found by keyword only.
    """

    node: TextNode
    hash: str = ""
    vectors: Floats | None = None


@dataclass(frozen=True)
class SearchRequest:
    """A request for the `count` best chunks among those that pass `filters`.

    `vector` has length 1, and is None in keyword mode. `alpha` is its weight in hybrid mode.
    `embedding` is that vector as the model gave it, for a database that measures distance.
    """

    text: str
    vector: Floats | None
    count: int
    mode: Literal["hybrid", "vector", "keyword"] = "hybrid"
    alpha: float = 0.5
    filters: MetadataFilters | None = None
    embedding: list[float] | None = None


class IndexStore(Protocol):
    """Files, their documents, and the documents' chunks. Each call is one transaction."""

    def search(self, search: SearchRequest) -> list[NodeWithScore]:
        """The hits, best first, and oldest first among equals."""

    def sole_writer(self) -> AbstractContextManager[object]:
        """Hold off other processes' syncs, which would embed the same files. Searches go on."""

    def files(self) -> dict[str, FileState]:
        """The synced files, skipped ones too, by name."""

    def documents(self) -> dict[str, list[str]]:
        """The ids of each document's chunks, in order, by the document's id."""

    def file_documents(self, name: str) -> list[str]:
        """The ids of a file's documents."""

    def document_hash(self, id_: str) -> str | None:
        """The hash with which a document was written."""

    def nodes(self, filters: MetadataFilters | None = None) -> list[TextNode]:
        """The chunks that pass `filters`, in the order written, without their embeddings."""

    def get_nodes(self, ids: Sequence[str]) -> dict[str, TextNode]:
        """Those of these chunks that are there, by node id."""

    def vectors(self, content_hash: str) -> Floats | None:
        """The vectors of any chunk with this hash."""

    def write(
        self, chunks: Sequence[Chunk], documents: Mapping[str, str], file: FileState | None = None
    ) -> None:
        """Store chunks in place of those of `documents` and `file`, and those with the same ids.

        `documents` maps ids to content hashes.
        """

    def restamp(self, file: FileState) -> None:
        """Note that a file was touched, but has the same content."""

    def delete_file(self, name: str) -> None:
        """Remove a file, with its documents and chunks."""

    def delete_document(self, id_: str) -> None:
        """Remove a document and every chunk that names it.

        Its file, if any, loses its stamp and hash, as it does when `write` replaces the document.
        """

    def delete_nodes(self, ids: Sequence[str]) -> None:
        """Remove the chunks with these node ids."""

    def copy_to(self, file: Path) -> None:
        """Write the store, as it is at one moment, to a new, self-contained SQLite file."""
