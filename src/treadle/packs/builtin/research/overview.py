"""An overview is written from excerpts spread over the files, or on request from all the text."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain
from pathlib import PurePath
from typing import Any, TypeVar

from pydantic import BaseModel

from treadle import Answerer, InputError, NodeWithScore, VectorStoreIndex

from . import prompts
from .passages import ResearchNote

T = TypeVar("T")

REWORDED = 6  # excerpts that a small model puts in its own words; the rest are quoted
_MOST_FILES = 30
_MOST_CHUNKS = 10_000  # that are read in full: about 3,000 pages
# Sizes are in bytes, which follow a model's tokens in any script better than characters do.
_SMALL_EXCERPT = 500
_EXCERPT = 1200
_SMALL_PART = 2400
_MOST_READ = 36_000


class Overview(BaseModel, frozen=True):
    """The `excerpts` of the `files` that were asked about, which may be their `whole` text.

    They are `in_full` if the user asked for every page to be read.
    """

    excerpts: list[list[ResearchNote]]
    files: int
    whole: bool
    in_full: bool = False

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
        if self.whole:
            return f"This covers the text of {files}."
        return f"This covers excerpts from {files}. Ask for every page to be read to cover it all."


async def scope_of(answerer: Answerer, request: str) -> tuple[list[str], bool]:
    """What a small model finds named in a request, and whether it asks for every page."""
    messages = prompts.name_the_documents(request)
    reply = await answerer.llm.achat(messages, max_tokens=40, temperature=0)
    names = {_plain(name) for name in reply.message.content.split(";")}
    words = set(_plain(request).split())  # it may copy names from its examples
    given = {name for name in names - {prompts.ALL, prompts.IN_FULL} if words & set(name.split())}
    return sorted(given), prompts.IN_FULL in names


def overview_of(
    answerer: Answerer, index: VectorStoreIndex, names: list[str], in_full: bool
) -> Overview | None:
    """Excerpts of the files with these names, or of all. None if a name fits no file."""
    chunks, titles = _contents(index)
    folder = index.folder.name if index.folder else ""
    named = [_files_called(_plain(name), titles, folder) for name in names]
    if not (chunks and all(named)):
        return None
    asked = {file: chunks[file] for file in sorted(set[str]().union(*named) or chunks)}
    return (_everything if in_full else _sample)(answerer, index, asked)


def parts(answerer: Answerer, passages: Iterable[ResearchNote]) -> list[list[ResearchNote]]:
    """The passages, in as many parts as a model needs. A small one reads one file at a time."""
    size, left = part_size(answerer), 0
    found: list[list[ResearchNote]] = []
    for passage in (piece for each in passages for piece in _pieces(each, size)):
        left -= len(passage.text.encode())
        if left < 0 or (answerer.guided and passage.file != found[-1][0].file):
            found.append([])
            left = size - len(passage.text.encode())
        found[-1].append(passage)
    return found


def part_size(answerer: Answerer) -> int:
    """The bytes that a model reads at once."""
    room = answerer.llm.metadata.context_window - answerer.llm.metadata.num_output
    return min(_SMALL_PART if answerer.guided else _MOST_READ, room)


def _sample(
    answerer: Answerer, index: VectorStoreIndex, chunks: dict[str, list[str]]
) -> Overview | None:
    guided, room = answerer.guided, part_size(answerer)
    most = _MOST_FILES if guided else min(_MOST_FILES, 1 + room // _SMALL_EXCERPT)
    files = _spread(list(chunks), most)
    places = _share(REWORDED if guided else room // _EXCERPT, [len(chunks[f]) for f in files])
    ids = [id_ for file, n in zip(files, places, strict=True) for id_ in _spread(chunks[file], n)]
    size, texts = _SMALL_EXCERPT if guided else room // len(ids), _passages(index, ids)
    excerpts: list[list[ResearchNote]] = []
    seen: set[ResearchNote] = set()  # chunks overlap
    for passages in texts:
        if excerpt := opening([passage for passage in passages if passage not in seen], size):
            excerpts.append(excerpt)
            seen.update(excerpt)
    whole = len(ids) == sum(map(len, chunks.values())) and all(map(seen.issuperset, texts))
    return Overview(excerpts=excerpts, files=len(chunks), whole=whole) if excerpts else None


def _everything(
    answerer: Answerer, index: VectorStoreIndex, chunks: dict[str, list[str]]
) -> Overview | None:
    ids = [id_ for each in chunks.values() for id_ in each]
    if len(ids) > _MOST_CHUNKS:
        raise InputError(
            f"That is {len(ids):,} chunks to read, and the limit is {_MOST_CHUNKS:,}. "
            "Name a file or a subfolder."
        )
    excerpts = parts(answerer, dict.fromkeys(chain.from_iterable(_passages(index, ids))))
    files = len({passage.file for excerpt in excerpts for passage in excerpt})
    return Overview(excerpts=excerpts, files=files, whole=True, in_full=True) if files else None


def _passages(index: VectorStoreIndex, ids: list[str]) -> list[list[ResearchNote]]:
    return [ResearchNote.all_in(NodeWithScore(node=n)) for n in index.docstore.get_nodes(ids)]


def _files_called(name: str, titles: dict[str, str], folder: str) -> set[str]:
    """By path or name; or else by title or folder; or else by some words of any of them."""
    exact, loose, partly = set[str](), set[str](), set[str]()
    for file, title in titles.items():
        path = PurePath(file)
        others = [path.stem, title, folder, str(path.parent), *path.parts[:-1]]
        if name in (_plain(file), _plain(path.name)):
            exact.add(file)
        elif name in map(_plain, others):
            loose.add(file)
        elif set(name.split()) <= set(_plain(f"{file} {title}").split()):
            partly.add(file)
    return exact or loose or partly


def _plain(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def _pieces(passage: ResearchNote, size: int) -> list[ResearchNote]:
    """A passage, cut up if it is too long, as one with no full stops may be."""
    if len(passage.text.encode()) <= size:
        return [passage]
    step = size // 4  # characters, of up to four bytes
    cuts = (passage.quote[at : at + step] for at in range(0, len(passage.quote), step))
    return [passage.model_copy(update={"quote": cut, "columns": ""}) for cut in cuts if cut.strip()]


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


def opening(passages: list[ResearchNote], size: int) -> list[ResearchNote]:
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
