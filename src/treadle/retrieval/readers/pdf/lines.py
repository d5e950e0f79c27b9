"""Gathers the positioned words of a page, typed or scanned, into its lines and tables."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from statistics import median_low

from treadle.retrieval.readers.boxes import Box
from treadle.retrieval.readers.pdf.figures import find_figure_tables
from treadle.retrieval.readers.pdf.layout import Table, Word, find_tables, phrases_of
from treadle.retrieval.readers.pdf.typeset import TextLine, Type
from treadle.retrieval.readers.tables.writing import labelled_text, table_text

_MARGIN_WORDS = 30  # as many as a running header or footer has
_PARAGRAPH_GAP = 0.3  # in heights of the text, beyond the usual gap between lines


def lines_and_tables(
    words: list[Word], shapes: list[Box], before: Table | None, type_of: Callable[[Word], Type]
) -> tuple[list[TextLine], Table | None]:
    """The page's lines and tables in the order of `words`, and the table it ends with, if any."""
    phrases = phrases_of(words, shapes)
    figures = find_figure_tables(phrases, shapes, before)
    rest = _outside(figures, words)
    others = find_tables(phrases_of(rest, shapes) if figures else phrases, shapes, before)
    order = {word.start: at for at, word in enumerate(words)}
    placed = dict(_lines(_outside(others, rest), order, type_of))
    for tables, write in ((figures, labelled_text), (others, table_text)):
        for table in tables:
            written = f"{table.caption}\n{write(table.rows)}".lstrip().replace("\x02 ", "\x02")
            placed[min(order[word.start] for word in table.words)] = TextLine(written)
    lines = [placed[at] for at in sorted(placed)]
    if not figures + others:
        return lines, None
    bottom, last = max(
        ((word.box.bottom, table) for table in figures + others for word in table.words),
        key=lambda pair: pair[0],
    )
    return lines, last if sum(word.box.top > bottom for word in words) <= _MARGIN_WORDS else None


def _outside(tables: list[Table], words: list[Word]) -> list[Word]:
    held = {word.start for table in tables for word in table.words}
    return [word for word in words if word.start not in held] if held else words


def _lines(
    words: list[Word], order: dict[int, int], type_of: Callable[[Word], Type]
) -> Iterator[tuple[int, TextLine]]:
    """Each line, and its place in `order`. One that ends in a broken word takes the next."""
    lines = [words[:1]] if words else []
    written = [word.text for word in words[:1]]
    for a, b in pairwise(words):
        between = b.before if order[b.start] == order[a.start] + 1 else "\n"
        if between == " " and a.text[-1] != "\x02":
            written[-1] += f" {b.text}"
            lines[-1].append(b)
            continue
        is_beside = a.box.top < b.box.middle < a.box.bottom and a.box.left < b.box.left
        if is_beside and b.text == "-" and b.box.left - a.box.right < 1 and "\n" in between:
            written[-1] += "\x02"  # a hyphen that was drawn apart from its word
        elif written[-1][-1] == "\x02" or (not between and len(a.text) == 1):
            written[-1] += b.text
        elif is_beside or (between and "\n" not in between):
            written[-1] += f" {b.text}"
        else:
            lines.append([])
            written.append(b.text)
        lines[-1].append(b)
    gaps = [b[0].box.top - a[-1].box.bottom for a, b in pairwise(lines)]
    usual = median_low(sorted(gaps)[: len(gaps) * 2 // 3 + 1] or [0])
    for line, string, gap in zip(lines, written, [math.inf, *gaps], strict=False):
        height = line[0].box.height
        is_apart = gap > max(usual, 0) + _PARAGRAPH_GAP * height or gap < -2 * height
        types = [type_of(line[at]) for at in {0, len(line) // 2, len(line) - 1}]
        size, is_bold = median_low(t.size for t in types), all(t.is_bold for t in types)
        if string.strip("\x02"):
            string = string.replace("~~ ~~", " ")
            yield (
                order[line[0].start],
                TextLine(string, Type(size, is_bold, string.isupper()), is_apart),
            )
