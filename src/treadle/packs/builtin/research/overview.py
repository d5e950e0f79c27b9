"""What an overview is written from: excerpts spread over the files, of a bounded size in all."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

from pydantic import BaseModel

from treadle import LLM, NodeWithScore, VectorStoreIndex

from .intent import files_to_cover, may_be_overview
from .passages import ResearchNote

T = TypeVar("T")

REWORDED = 6  # excerpts that a small model puts in its own words; the rest are quoted
_MOST_FILES = 30
# Sizes are in bytes, which follow a model's tokens in any script better than characters do.
_SMALL_EXCERPT = 500
_EXCERPT = 1200
_MOST_READ = 36_000


class Overview(BaseModel, frozen=True):
    """The `excerpts` of the `files` that were asked about, which may be their `whole` text."""

    excerpts: list[list[ResearchNote]]
    files: int
    whole: bool

    @property
    def notes(self) -> list[ResearchNote]:
        """Every passage of the excerpts."""
        return [passage for excerpt in self.excerpts for passage in excerpt]

    @property
    def coverage(self) -> str:
        """A sentence that says how much was read."""
        read = {passage.file for passage in self.notes}
        if len(read) < self.files:
            return (
                f"This covers excerpts from {len(read)} of the {self.files:,} files. "
                "Name a file or a subfolder for an overview of it."
            )
        files = min(read) if self.files == 1 else f"all {self.files} files"
        return f"This covers {'the text of' if self.whole else 'excerpts from'} {files}."


def skim(index: VectorStoreIndex, llm: LLM, guided: bool, question: str) -> Overview | None:
    """The excerpts for a request for an overview, or None if the question is not one."""
    if not may_be_overview(question):
        return None
    chunks, titles = _contents(index)
    if not (asked := files_to_cover(question, titles, index.folder.name if index.folder else "")):
        return None
    room = min(_MOST_READ, llm.metadata.context_window - llm.metadata.num_output)
    files = _spread(asked, _MOST_FILES if guided else min(_MOST_FILES, 1 + room // _SMALL_EXCERPT))
    places = _share(REWORDED if guided else room // _EXCERPT, [len(chunks[f]) for f in files])
    ids = [id_ for file, n in zip(files, places, strict=True) for id_ in _spread(chunks[file], n)]
    size = _SMALL_EXCERPT if guided else room // len(ids)
    texts = [
        ResearchNote.all_in(NodeWithScore(node=node)) for node in index.docstore.get_nodes(ids)
    ]
    excerpts: list[list[ResearchNote]] = []
    seen: set[ResearchNote] = set()  # chunks overlap
    for passages in texts:
        if excerpt := _opening([passage for passage in passages if passage not in seen], size):
            excerpts.append(excerpt)
            seen.update(excerpt)
    whole = len(ids) == sum(len(chunks[file]) for file in asked) and all(
        map(seen.issuperset, texts)
    )
    return Overview(excerpts=excerpts, files=len(asked), whole=whole) if excerpts else None


def _contents(index: VectorStoreIndex) -> tuple[dict[str, list[str]], dict[str, str]]:
    """The ids of each file's chunks, in order, and each file's title."""
    chunks: dict[str, list[str]] = defaultdict(list)
    titles: dict[str, str] = {}
    documents = index.ref_doc_info.items()
    for id_, document in sorted(documents, key=lambda pair: _page(pair[1].metadata)):
        if document.node_ids:
            about = document.metadata
            file = str(about.get("file") or about.get("file_name") or id_)
            chunks[file] += document.node_ids
            titles.setdefault(file, str(about.get("title") or ""))
    return chunks, titles


def _page(metadata: dict[str, Any]) -> int:
    """The documents of an index that the user filled may have any value for it."""
    page = str(metadata.get("page"))
    return int(page) if page.isdecimal() else 0


def _spread(items: Sequence[T], most: int) -> list[T]:
    """The first item, and others at even steps."""
    count = min(most, len(items))
    return [items[n * len(items) // count] for n in range(count)]


def _share(total: int, wanted: list[int]) -> list[int]:
    """Equal shares of at least one. What one doesn't want goes to the others."""
    most = 1
    while most < max(wanted) and sum(min(n, most + 1) for n in wanted) <= total:
        most += 1
    return [min(n, most) for n in wanted]


def _opening(passages: list[ResearchNote], size: int) -> list[ResearchNote]:
    """All that fit; failing that the first full sentences, rather than bylines or code."""
    if sum(len(passage.text.encode()) for passage in passages) <= size:
        return passages
    chosen: list[ResearchNote] = []
    for passage in [passage for passage in passages if passage.is_prose] or passages:
        if len(passage.text.encode()) > size:
            start = passage.quote.encode()[:size].decode(errors="ignore")
            return chosen or [passage.model_copy(update={"quote": start.rsplit(" ", 1)[0]})]
        chosen.append(passage)
        size -= len(passage.text.encode())
    return chosen
