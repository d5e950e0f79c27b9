"""Notes: passages of the documents or the web, and how they are laid out for a model."""

import re
from itertools import groupby
from typing import Any

from treadle import NodeWithScore, Passage

from .report import ResearchCitation

_PROSE = re.compile(r"""[^a-z`].{30,}[.!?]["'”’)*]*|.{10,}[。！？]""")


class ResearchNote(Passage, frozen=True):
    """A passage that may be a web page's, which has its `url`, and its title as `file`.

    If the search gave none of the page's own words, there is a `summary` in place of the quote.
    """

    url: str | None = None
    summary: str | None = None

    @classmethod
    def on_the_web(cls, hit: NodeWithScore) -> list["ResearchNote"]:
        """The passages of a search result, each a span of its snippet."""
        url = hit.metadata.get("url")
        page = {"url": url, "file": hit.metadata.get("title") or url} if url else {}
        return [passage.model_copy(update=page) for passage in cls.all_in(hit)]

    @property
    def text(self) -> str:
        """The quote or the summary, on one line."""
        return " ".join(self.summary.split()) if self.summary else super().text

    @property
    def is_prose(self) -> bool:
        """Whether it looks like a whole sentence."""
        return bool(_PROSE.fullmatch(self.text))

    def cited_as(self, n: int) -> ResearchCitation:
        """The citation with this number."""
        if self.url:
            title = None if self.file == self.url else self.file
            about: dict[str, Any] = {"url": self.url, "title": title, "summary": self.summary}
            return ResearchCitation(n=n, file=self.url, page=None, quote=self.quote, **about)
        return ResearchCitation(**dict(super().cited_as(n)))

    @property
    def source(self) -> str:
        """Where it is from, for a model, which has no use for a URL."""
        return f"the web page {self.file}" if self.url else self.cited_as(0).source


def as_prose(passages: list[ResearchNote]) -> str:
    """Passages for a small model to read: a paragraph for each topic."""
    paragraphs = []
    for topic, group in groupby(passages, key=lambda passage: passage.topic):
        text = "".join(p.text + (" " if p.text.endswith(".") else "\n") for p in group).strip()
        paragraphs.append(f"{topic}: {text}" if topic else text)
    return "\n".join(paragraphs)


def as_list(numbered: dict[int, ResearchNote]) -> str:
    """Passages for a model to refer to by number, under their sources."""
    lines = []
    by_source = groupby(numbered.items(), key=lambda item: (item[1].source, item[1].topic))
    for (source, topic), group in by_source:
        lines.append(f"From {source} ({topic}):" if topic else f"From {source}:")
        lines += [f"[{n}] {passage.text}" for n, passage in group]
    return "\n".join(lines)
