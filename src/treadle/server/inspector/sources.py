"""What a citation rests on, for the page: a page's picture, or the text or rows around the quote.

No file is sent. Text comes from the index, and a picture is made only of a file that the index has,
and only while its content is what was indexed.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from fastapi import HTTPException
from pydantic import BaseModel, Field

if TYPE_CHECKING:
    from treadle.retrieval.indexes.vector import VectorStoreIndex
    from treadle.retrieval.nodes import TextNode
    from treadle.retrieval.stores.base import IndexStore

_SMALL_FILE = 2_000_000  # bytes of a file with no pages, all of whose chunks are looked through
_AROUND = 2500  # characters that are shown on each side of a quote
_CELL = re.compile(r"(?:^|; )([^;:\n]{1,120}): ")


class Library(Protocol):
    """The folder that a served workflow answers from."""

    index: "VectorStoreIndex"

    def status(self) -> dict[str, Any]: ...


class Cited(BaseModel):
    file: str = Field(max_length=5000)
    page: int | None = Field(default=None, ge=1, le=10**6)
    part: str | None = None
    quote: str = Field(default="", max_length=100_000)


def source_of(index: "VectorStoreIndex", cited: Cited) -> dict[str, Any]:
    """`blocks` of text and tables, with the quote marked; and a `picture` with `marks`, if it
    can."""
    from treadle.retrieval.indexes.base import ingester_of

    store = ingester_of(index).store
    if not (index.folder and (state := store.files().get(cited.file)) and state.is_read):
        raise HTTPException(404, f"{cited.file!r:.200} is not among the documents now.")
    size = int(state.stamp.partition(" ")[0] or 0)
    text = _surroundings(_chunks(store, cited, size), cited.quote)
    at = text.find(cited.quote)
    found = {"blocks": [*_blocks(text, range(at, at + len(cited.quote)))], "has_changed": at < 0}
    if at >= 0 and not cited.part:
        path = index.folder / cited.file if index.folder.is_dir() else index.folder
        found |= _picture(path, state.hash, cited)
    return found


def _chunks(store: "IndexStore", cited: Cited, size: int) -> "list[TextNode]":
    from treadle.retrieval.filters import MetadataFilter, MetadataFilters
    from treadle.retrieval.stores.base import SearchRequest

    place = cited.model_dump(exclude={"quote"}, exclude_none=True)
    among = MetadataFilters(filters=[MetadataFilter(key=k, value=v) for k, v in place.items()])
    if size < _SMALL_FILE or cited.page or not cited.quote:
        return store.nodes(among)
    hits = store.search(SearchRequest(cited.quote[:1000], None, 50, "keyword", filters=among))
    return [hit.node for hit in hits]


def _surroundings(chunks: "Sequence[TextNode]", quote: str) -> str:
    """The quote's chunk, joined to those that adjoin it, and cut at lines near the quote."""
    if (own := next((chunk for chunk in chunks if quote in chunk.text), None)) is None:
        return ""
    text, start = own.text, own.start_char_idx or 0
    near = [c for c in chunks if c.ref_doc_id == own.ref_doc_id and c is not own]
    for chunk in sorted(near, key=lambda chunk: abs((chunk.start_char_idx or 0) - start))[:20]:
        begins = chunk.start_char_idx or 0
        is_later = begins > start
        first, second = (text, chunk.text) if is_later else (chunk.text, text)
        if (gap := abs(begins - start) - len(first)) <= 4:  # only white space is between chunks
            text, start = first + "\n" * max(gap, 0) + second[max(-gap, 0) :], min(start, begins)
    at = text.find(quote)
    low, high = max(at - _AROUND, 0), at + len(quote) + _AROUND
    low = (text.find("\n", low, at) + 1 or low) if low else 0
    end = text.rfind("\n", at + len(quote), high) if high < len(text) else -1
    return text[low : high if end < 0 else end]


def _cells(line: str) -> dict[str, str]:
    """The cells of a table's row, which a reader writes as `Team: Blues; Cups: 1`."""
    before, *parts = _CELL.split(line)
    cells = dict(zip(parts[::2], parts[1::2], strict=True))
    return cells if not before and len(cells) == len(parts) // 2 > 1 else {}


def _blocks(text: str, quoted: range) -> Iterator[dict[str, Any]]:
    """A table is `columns` and `rows`. Text is `parts`: before the quote, in it, and after it."""
    headers = {" | ".join(_cells(line)) for line in text.split("\n")}  # a table shows its own
    shown = (line for line in re.finditer(".+", text) if line[0] not in headers)
    for is_table, group in groupby(shown, lambda line: bool(_cells(line[0]))):
        lines = list(group)
        if is_table:
            rows = [_cells(line[0]) for line in lines]
            columns = [*dict.fromkeys(name for row in rows for name in row)]
            marked = [m.start() < quoted.stop and quoted.start < m.end() for m in lines]
            cells = ([row.get(name, "") for name in columns] for row in rows)
            yield {"columns": columns, "rows": [*zip(cells, marked, strict=True)]}
        else:
            start, end = lines[0].start(), lines[-1].end()
            low, high = (min(max(at, start), end) for at in (quoted.start, quoted.stop))
            yield {"parts": [text[start:low], text[low:high], text[high:end]]}


def _picture(path: Path, indexed: str, cited: Cited) -> dict[str, Any]:
    from treadle.retrieval.ingest.sync import content_hash
    from treadle.retrieval.readers import kinds
    from treadle.retrieval.readers.isolation import call_apart
    from treadle.retrieval.readers.parts import UnreadableFile
    from treadle.retrieval.readers.source_file import File

    family = (kinds.builtin_reader(cited.file) or "").partition(".")[0]
    with suppress(UnreadableFile):  # the text is shown alone
        if family in ("pdf", "ocr") and path.is_file():
            data = File(path, cited.file, is_named=True).read_bytes()
            if indexed.startswith(content_hash(path, data)):
                # A page has a row's values, and not its labels beside them.
                quote = " ".join(_cells(cited.quote).values()) or cited.quote
                how = data, family == "pdf", cited.page or 1, quote
                [part] = call_apart(cited.file, False, "pdf.showing:show_page", len(data), *how)
                return dict(json.loads(part.text))
    return {}
