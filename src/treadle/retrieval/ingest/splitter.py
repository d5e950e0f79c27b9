"""Cuts documents into chunks at the largest natural boundary that fits."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence, Sized
from functools import cache, partial
from itertools import pairwise
from numbers import Integral

from treadle.models.cutting import LONGEST_TOKEN, Cutter, Span
from treadle.models.embedding_registry import default_embed_model
from treadle.retrieval.constructors import FromDefaults
from treadle.retrieval.ingest.node_parser import NodeParser
from treadle.retrieval.nodes import TextNode, lead_of
from treadle.retrieval.readers import kinds
from treadle.retrieval.structure import CODE_BLOCK, Structure
from treadle.support.errors import InputError
from treadle.support.settings import default_tokenizer
from treadle.support.tokens import estimate_tokens

_HEADING = re.compile(r"^(?:#{1,6} .*\n+)+", re.MULTILINE)
_CODE_BLOCK = re.compile(CODE_BLOCK, re.MULTILINE)
_WRAPPED_LINE = re.compile(r"(?<=[^\n])\n(?=[a-zß-ÿа-я])")
_AFTER_COLON = re.compile(r"(?<=:)\n\n")
_CODE_BREAK = re.compile(r"\n[ \t]*\n(?=([ \t]*)[^\s)\]}])")
_DEEPEST_INDENT = 24
_SHORTEST_SECTION = 200  # characters; a shorter one joins the next


class SentenceSplitter(NodeParser, FromDefaults):
    """Cuts at headings, then paragraphs, lines, sentences and words, as far as needed to fit.

    Source code is cut between definitions. Sizes are in tokens, counted by `tokenizer`, by
    `Settings.tokenizer` if you have set it, or else by the embedding model. By default a chunk,
    with its title, headings and table's caption, fits that model's window.
    `paragraph_separator` and `separator` name text
    of your own after which to cut first. `id_func(number, document)` names each chunk.
    `include_prev_next_rel` has no effect: a chunk's offsets give its neighbours.
    """

    def __init__(
        self,
        *,
        chunk_size: int | None = None,
        chunk_overlap: int = 0,
        tokenizer: Callable[[str], Sized] | None = None,
        separator: str = " ",
        paragraph_separator: str = "\n\n",
        include_metadata: bool = True,
        include_prev_next_rel: bool = True,
        id_func: Callable[[int, TextNode], str] | None = None,
    ) -> None:
        self.chunk_size, self.chunk_overlap, self._tokenizer = chunk_size, chunk_overlap, tokenizer
        self.separator, self.paragraph_separator = separator, paragraph_separator
        self.include_metadata, self._id_func = include_metadata, id_func
        for name, tokens in {"chunk_size": chunk_size or 0, "chunk_overlap": chunk_overlap}.items():
            if not isinstance(tokens, Integral):
                raise InputError(f"{name} is a whole number of tokens, not {tokens!r}.")
        if chunk_size is not None:
            self._check(chunk_size)

    def _parse_nodes(self, nodes: Sequence[TextNode]) -> list[TextNode]:
        return [node for source in nodes for node in self._split(source)]

    def _check(self, size: int) -> None:
        if not 0 <= self.chunk_overlap < size:
            raise InputError(
                f"chunk_overlap ({self.chunk_overlap}) must be at least 0, "
                f"and smaller than chunk_size ({size})."
            )

    def _count(self, text: str) -> int:
        # A tokenizer makes one "unknown" token of a blob, however long.
        tokens = (self._tokenizer or self._default_tokenizer())(text)
        return max(len(tokens), len(text) // LONGEST_TOKEN)

    def _default_tokenizer(self) -> Callable[[str], Sized]:
        if self.chunk_size is None or default_tokenizer() is estimate_tokens:
            return default_embed_model().tokenize
        return default_tokenizer()

    def _split(self, source: TextNode) -> Iterator[TextNode]:
        text, base = source.text, source.start_char_idx or 0
        title, above = (str(source.metadata.get(key) or "") for key in ("title", "headings"))
        reader = kinds.builtin_reader(str(source.metadata.get("file_name", ""))) or kinds.PROSE
        structure = Structure("" if reader == kinds.CODE else text, title, above)
        for number, (start, end) in enumerate(self._spans(source, reader, structure)):
            node = TextNode(
                text=text[start:end], start_char_idx=base + start, end_char_idx=base + end
            )
            node.metadata = ({"headings": None} if above else {}) | structure.around(start, end)
            if self._id_func:
                node.id_ = self._id_func(number, source)
            yield node

    def _spans(self, source: TextNode, reader: str, structure: Structure) -> Iterator[Span]:
        text = source.text
        lead = lead_of(source.model_copy(update={"metadata": source.metadata | {"headings": None}}))

        @cache
        def cutter(notes: str) -> _Cutter:
            size = self.chunk_size
            if size is None:
                window = default_embed_model().max_tokens
                size = max(window - self._count(lead + notes), window // 2)
            self._check(size)
            return _Cutter(self._count, size, self.chunk_overlap)

        if reader == kinds.CODE:
            yield from cutter("").code(text, 0, len(text))
            return

        def in_one_piece(block: re.Match[str]) -> str:
            """A block of code with no heading in it, nor a boundary unless it is too long."""
            fits = cutter("").count(block[0]) <= 0.8 * cutter("").size
            code = re.sub(r"(?m)^#", "=", block[0])
            return code.replace("\n", "\t") if fits else re.sub(r"\n(?=[^\W\dA-Z])", "\r", code)

        text = _CODE_BLOCK.sub(in_one_piece, text)
        cuts = [0]
        for heading in _HEADING.finditer(text):
            if heading.start() - cuts[-1] >= _SHORTEST_SECTION:
                cuts.append(heading.start())
        # A line break after a heading or inside a sentence is no boundary. Spaces keep the offsets.
        joined = _HEADING.sub(lambda heading: heading[0].replace("\n", " "), text)
        joined = _AFTER_COLON.sub(" \n", joined)  # a list stays with what introduces it
        if reader == kinds.PROSE:  # other readers end a line only where a row or an item ends
            joined = _WRAPPED_LINE.sub(" ", joined)
        for start, end in pairwise([*cuts, len(text)]):
            section = cutter(structure.longest_within(start, end))
            yield from section.separated(joined, start, end, self._separators())

    def _separators(self) -> list[str]:
        """Those that the user named, apart from white space, which is a boundary anyway."""
        return [mark for mark in (self.paragraph_separator, self.separator) if mark.strip()]


class _Cutter(Cutter):
    """Also cuts code, and at separators of the user's own."""

    def separated(self, text: str, start: int, end: int, marks: list[str]) -> Iterator[Span]:
        """Cut after the first of `marks`, then after the next, and last as prose."""
        if not marks:
            return self.prose(text, start, end)
        cuts = [mark.end() for mark in re.compile(re.escape(marks[0])).finditer(text, start, end)]
        return self._packed(text, [start, *cuts, end], partial(self.separated, marks=marks[1:]))

    def code(self, text: str, start: int, end: int, indent: int = 0) -> Iterator[Span]:
        """Cut at the blank lines that come before the least indented code."""
        breaks = [(len(found[1]), found.end()) for found in _CODE_BREAK.finditer(text, start, end)]
        least = min((depth for depth, _ in breaks if indent <= depth), default=_DEEPEST_INDENT)
        if least >= _DEEPEST_INDENT:
            return self.prose(text, start, end)
        cuts = [cut for depth, cut in breaks if depth == least]
        return self._packed(text, [start, *cuts, end], partial(self.code, indent=least + 1))

    def _packed(
        self, text: str, cuts: list[int], finer: Callable[[str, int, int], Iterator[Span]]
    ) -> Iterator[Span]:
        """As many whole pieces as fit in each span. A piece that is too large goes to `finer`."""
        at = 0
        while at < len(cuts) - 1:
            start = cuts[at]
            within = range(at + 1, bisect_right(cuts, start + self.reach))
            fitting = bisect_right(
                within,
                self.size,
                key=lambda n: self.count(text[start : cuts[n]].strip()),
            )
            at += max(fitting, 1)
            piece = text[start : cuts[at]]
            if not fitting:
                yield from finer(text, start, cuts[at])
            elif piece.strip():
                yield cuts[at] - len(piece.lstrip()), start + len(piece.rstrip())
