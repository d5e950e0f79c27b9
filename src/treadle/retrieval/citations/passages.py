"""Passages: the sentences, list items and table rows of a search hit, each an exact span of it."""

import re
from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel

from treadle.retrieval.citations.wording import Wording
from treadle.retrieval.nodes import NodeWithScore

_BLOCK = re.compile(r"^```(?s:.+?)^```|^#{1,6} .*|.*\S.*(?:\n(?!```|#{1,6} ).*\S.*)*", re.MULTILINE)
# Atomic, or a wide row is tried at every three of its cells.
_ROW = r"(?:(?>.*?: )(?>.*?; )(?>.*?: )|(?>.*?; )(?>.*?: )(?=\W{0,3}\d))"
_ITEM = re.compile(rf"\n(?=\s*(?:[-*+•|]|\d+[.)])\s|{_ROW})")  # of a list, or a table's row
_LINES_A_SENTENCE = 4  # a block with more is a table or a list, whose lines stand alone


class Citation(BaseModel):
    """What `[n]` in an answer rests on: `quote`, an exact span of the extracted text of `file`.

    `page` counts from 1, and is None for a file with no pages. `part` is the message or attachment
    within the file, if it has those. With `ocr`, the text was read from a picture, and may err.
    """

    __incidental__ = ("part", "ocr")

    n: int
    file: str
    page: int | None
    quote: str
    part: str | None = None
    ocr: bool = False

    @property
    def source(self) -> str:
        """The file, with the part and page if it has them, and a mark if it was read by OCR."""
        page = None if self.page is None else f"page {self.page}"
        return ", ".join(filter(None, [self.file, self.part, page])) + " (OCR)" * self.ocr


class Passage(BaseModel, frozen=True):
    """A sentence, list item or table row that `cite` can cite. `all_in` cuts them from a hit.

    `quote` is its exact text, `topic` its title, headings and table's caption, and `columns` its
    table's header, unless the row names its columns itself.
    """

    __incidental__ = Citation.__incidental__

    file: str
    page: int | None
    topic: str
    quote: str
    columns: str = ""
    part: str | None = None
    ocr: bool = False

    @classmethod
    def all_in(cls, hit: NodeWithScore) -> list[Self]:
        """A hit's passages, in order."""
        about, (file, page) = hit.metadata, origin(hit)
        title, above, caption, columns = (
            str(about.get(key) or "")
            for key in ("title", "headings", "table_caption", "table_header")
        )
        place: dict[str, Any] = {"file": file, "page": page, "ocr": about.get("ocr") is True}
        place["part"] = str(about["part"]) if about.get("part") and "file_path" in about else None
        heading = ""
        passages: list[Self] = []
        for block in _BLOCK.findall(hit.text):
            if re.match(r"#{1,6} ", block):
                heading = block.lstrip("# ")
                if passages:  # the caption is that of the table in which the hit begins
                    caption = ""
                continue
            topic = ", ".join(dict.fromkeys(filter(None, (title, above, heading, caption))))
            for quote in filter(None, map(str.strip, _pieces(block))):
                if passages and re.fullmatch(r"\|[-:| ]+", quote):
                    columns = passages.pop().quote
                elif any(map(str.isalnum, quote)):
                    named = columns if quote.startswith("|") else ""
                    passages.append(cls(**place, topic=topic, quote=quote, columns=named))
        return passages

    @property
    def text(self) -> str:
        """The quote on one line, with each cell of a table's row after its column's name."""
        if not self.columns:
            return " ".join(self.quote.split())
        cells = zip(_cells(self.columns), _cells(self.quote), strict=False)
        return "; ".join(f"{name}: {value}" if name else value for name, value in cells)

    def cited_as(self, n: int) -> Citation:
        """The citation with this number."""
        return Citation(n=n, **self.model_dump(include=set(Citation.model_fields)))


def origin(hit: NodeWithScore) -> tuple[str, int | None]:
    """A hit's file, or else its document's id, and its page if that is a number."""
    about = hit.metadata
    file = about.get("file") or about.get("file_name") or hit.node.ref_doc_id or hit.node_id
    page = str(about.get("page") or about.get("page_label"))
    return str(file), int(page) if page.isdecimal() else None


def _pieces(block: str) -> Iterator[str]:
    if block.startswith("```"):
        yield block
        return
    for item in _ITEM.split(block):
        if item.lstrip().startswith("|") or re.fullmatch(rf"{_ROW}.*[^.]", item):
            yield from item.splitlines()
            continue
        for sentence in Wording(item).sentences:
            lines = sentence.strip().splitlines()
            tabular = len(lines) > _LINES_A_SENTENCE
            yield from re.split(r"\n(?![a-z])", sentence) if tabular else [sentence]


def _cells(row: str) -> list[str]:
    return [cell.strip() for cell in re.split(r"(?<!\\)\|", row.strip().strip("|"))]
