"""A parser that makes a chunk of each section of a Markdown text."""

import re
from collections.abc import Iterator, Sequence

from treadle.retrieval.constructors import FromDefaults
from treadle.retrieval.ingest.node_parser import NodeParser
from treadle.retrieval.nodes import TextNode
from treadle.retrieval.structure import BETWEEN_HEADINGS, headings_in


class MarkdownNodeParser(NodeParser, FromDefaults):
    """Cuts at every heading, and nowhere else. Follow it with a `SentenceSplitter` to limit sizes.

    A chunk's `header_path` names the headings above its own, as in `/Guide/Install/`.
    `include_prev_next_rel` has no effect: a chunk's offsets give its neighbours.
    """

    def __init__(
        self,
        *,
        include_metadata: bool = True,
        include_prev_next_rel: bool = True,
        header_path_separator: str = "/",
    ) -> None:
        self.include_metadata, self.header_path_separator = include_metadata, header_path_separator

    def _parse_nodes(self, nodes: Sequence[TextNode]) -> list[TextNode]:
        return [section for source in nodes for section in self._sections(source.text)]

    def _sections(self, text: str) -> Iterator[TextNode]:
        heads = [(0, 7, ""), *headings_in(text)]  # what precedes the first is above no other
        ends = [*(start for start, _, _ in heads[1:]), len(text)]
        path: list[tuple[int, str]] = []
        for (start, level, words), end in zip(heads, ends, strict=True):
            path = [each for each in path if each[0] < level]
            names = [name for _, name in path]
            notes = {"header_path": self.header_path_separator.join(["", *names, ""])}
            notes |= {"headings": BETWEEN_HEADINGS.join(names)} if names else {}
            if section := text[start:end].strip():
                yield TextNode(text=section, metadata=notes if self.include_metadata else {})
            path.append((level, re.sub(r" +#+$", "", words)))
