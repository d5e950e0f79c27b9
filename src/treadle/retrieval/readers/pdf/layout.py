"""Finds the tables among a page's positioned words.

Words that follow each other closely make a phrase. Phrases that flow down the page as prose are
set aside, and the rest are gathered into lines. Neighbouring lines whose phrases stand in the same
columns make a table. In doubt there is no table, and the text stays in its reading order.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median, median_high
from typing import NamedTuple

from treadle.retrieval.readers.boxes import Box

_FIGURE = re.compile(r"\W{0,3}\d[\d\W]*\w{0,3}")  # an amount, a date, a measure
YEAR = re.compile(r"(19|20)\d\d")
_LIST_MARK = re.compile(r"[^\w#%№]|\(?(\d{1,3}|[a-z]|[ivx]+)[.)]|\[\d+\]")
_CELL_GAP, _ROW_GAP = 0.75, 2.0  # in heights of the text
_PROSE_LINES, _WRAPPED_LINES = 6, 8


class Word(NamedTuple):
    """A word, the white space `before` it, and a `start` that no other on its page has."""

    text: str
    start: int
    box: Box
    before: str = " "


class Phrase:
    """Words that follow each other closely. `order` is its place among those drawn."""

    def __init__(self, words: list[Word], order: int) -> None:
        self.words, self.order = words, order
        self.text = " ".join(word.text for word in words)
        left, top, right, bottom = zip(*(word.box for word in words), strict=True)
        self.box = Box(min(left), median(top), max(right), median(bottom))


Line = list[Phrase]
Columns = list[tuple[float, float]]


@dataclass(frozen=True)
class Table:
    """The rows of a table, its header first, and the words that they stand for."""

    rows: list[list[str]]
    words: list[Word]
    columns: Columns
    caption: str = ""


def find_tables(phrases: list[Phrase], shapes: list[Box], before: Table | None) -> list[Table]:
    """The tables of a page. The edges of `shapes` are its rules; `before` ended the last page."""
    stretches = _between_prose(phrases)
    tables = []
    for block in (block for stretch in stretches for block in _blocks(lines_of(stretch))):
        columns = _columns(block)
        if len(columns) < 2:
            continue
        bands = _bands(block, shapes)
        rows = list(_rows(bands, columns))
        is_ruled = len(bands) > 2
        if before and _continues(rows, columns, before):
            rows.insert(0, before.rows[0])
        elif not _is_table(rows, block, is_ruled):
            continue
        held = [word for line in block for phrase in line for word in phrase.words]
        tables.append(Table(rows, held, columns))
        before = None
    return tables


def phrases_of(words: list[Word], shapes: list[Box]) -> list[Phrase]:
    """The words, grouped where neither a gap nor a rule parts them."""
    rules = sorted((x, box) for box in shapes if box.height > 4 for x in (box.left, box.right))
    places = [x for x, _ in rules]

    def are_joined(first: Box, second: Box) -> bool:
        height = max(first.height, second.height)
        gap = max(second.left - first.right, first.left - second.right)
        if abs(first.middle - second.middle) > height / 2 or gap > _CELL_GAP * height:
            return False
        between = rules[bisect_left(places, first.right) : bisect_right(places, second.left)]
        return not any(box.top < first.middle < box.bottom for _, box in between)

    groups: list[list[Word]] = []
    for word in words:
        if not groups or not are_joined(groups[-1][-1].box, word.box):
            groups.append([])
        groups[-1].append(word)
    return [Phrase(group, order) for order, group in enumerate(groups)]


def _between_prose(phrases: list[Phrase]) -> list[list[Phrase]]:
    """What is drawn before, between and after the long stacks of phrases that run on."""
    stacks: list[list[Phrase]] = []
    for phrase in phrases:
        last, box = stacks[-1][-1].box if stacks else None, phrase.box
        if not (
            last and last.middle < box.top < last.bottom + last.height and box.left < last.right
        ):
            stacks.append([])
        stacks[-1].append(phrase)
    stretches: list[list[Phrase]] = [[]]
    for stack in stacks:
        run_on = sum(len(p.text) > 15 and p.text[0].isalpha() > p.text[0].isupper() for p in stack)
        if len(stack) < _PROSE_LINES or run_on < len(stack) / 3:
            stretches[-1] += stack
        else:  # its ends may be cells of the tables above and below it
            first, last_cell = (
                [end] if len(end.words) < 5 else [] for end in (stack[0], stack[-1])
            )
            stretches[-1] += first
            stretches.append(last_cell)
    return stretches


def lines_of(phrases: list[Phrase]) -> list[Line]:
    """The phrases as they stand on the page, from top to bottom and left to right."""
    lines: list[Line] = []
    for phrase in sorted(phrases, key=lambda phrase: phrase.box.middle):
        if not lines or phrase.box.middle - lines[-1][0].box.middle > 0.4 * phrase.box.height:
            lines.append([])
        lines[-1].append(phrase)
    return [sorted(line, key=lambda phrase: phrase.box.left) for line in lines]


def _blocks(lines: list[Line]) -> Iterator[list[Line]]:
    """Runs of close lines with several phrases each, and the wrapped lines of their cells."""
    block: list[Line] = []
    for line in lines:
        if block and not _extends(block, line):
            yield _trimmed(block)
            block = []
        if block or len(line) > 1:
            block.append(line)
    if block:
        yield _trimmed(block)


def _trimmed(block: list[Line]) -> list[Line]:
    """Without the text that follows close under the first column."""
    last = max(at for at, line in enumerate(block) if len(line) > 1)
    first = block[last][0].box
    for at, (phrase,) in enumerate(block[last + 1 :], last + 1):
        is_wrapped = abs(phrase.box.left - first.left) < 1 and phrase.text[-1] not in ".:"
        if phrase.box.left < first.right and not is_wrapped:
            return block[:at]
    return block


def _extends(block: list[Line], line: Line) -> bool:
    box, last = line[0].box, block[-1][0].box
    gap = (box.top - last.bottom) / max(box.height, 1)
    cells = max(reversed(block[-_WRAPPED_LINES:]), key=len)
    if len(line) > 1:
        spans = [len(_meeting(a, b)) - 1 for one, b in ((line, cells), (cells, line)) for a in one]
        is_reshaped = len(block) > 2 and sum(span for span in spans if span > 0) > 1
        return gap < _ROW_GAP and not is_reshaped
    under = _meeting(line[0], cells)
    if len(cells) < 2 or len(under) > 1:
        return False
    return gap < (0.8 if under and under[0] is not cells[0] else 0.35)


def _meeting(phrase: Phrase, line: Line) -> Line:
    return [p for p in line if p.box.left < phrase.box.right and phrase.box.left < p.box.right]


def _columns(block: list[Line]) -> Columns:
    """The stretches that the fuller lines cover. A line with spanning cells has fewer phrases."""
    usual = median_high(len(line) for line in block if len(line) > 1)
    spans = sorted((p.box.left, p.box.right) for line in block if len(line) >= usual for p in line)
    columns = spans[:1]
    for left, right in spans:
        if left < columns[-1][1]:
            columns[-1] = (columns[-1][0], max(right, columns[-1][1]))
        else:
            columns.append((left, right))
    # A header set to the left of its figures is still their column: no line has both.
    filled = list(zip(*(_cells(line, columns) for line in block), strict=True))
    for at in reversed(range(1, len(columns))):
        if not any(map(all, zip(filled[at - 1], filled[at], strict=True))):
            columns[at - 1 : at + 1] = [(columns[at - 1][0], columns[at][1])]
            filled[at - 1] = tuple(map(max, filled[at - 1], filled[at]))
    return columns


def _bands(block: list[Line], shapes: list[Box]) -> list[list[Line]]:
    """The lines, grouped by the horizontal rules between them."""
    first = block[0][0].box
    across = (box for box in shapes if box.left < first.right and first.left < box.right)
    rules = sorted(y for box in across for y in (box.top, box.bottom))
    bands = groupby(block, key=lambda line: bisect_left(rules, line[0].box.middle))
    return [list(band) for _, band in bands]


def _rows(bands: list[list[Line]], columns: Columns) -> Iterator[list[str]]:
    for number, band in enumerate(bands):
        lines = [_cells(line, columns) for line in band]
        is_boxed = len(bands) > (2 if number else 1) and len(band) <= _WRAPPED_LINES
        if is_boxed and all(_figures(cells) < 2 for cells in zip(*lines, strict=True)):
            yield _merged(lines)
            continue
        row = lines[0]
        for cells in lines[1:]:
            if sum(map(bool, cells)) <= len(cells) / 2 and not _figures(cells):
                row = _merged([row, cells])
            else:
                yield row
                row = cells
        yield row


def _cells(line: Line, columns: Columns) -> list[str]:
    cells: list[list[str]] = [[] for _ in columns]

    def overlaps(box: Box) -> list[float]:
        return [min(right, box.right) - max(left, box.left) for left, right in columns]

    for phrase in line:
        is_spanning = sum(overlap > 0 for overlap in overlaps(phrase.box)) > 1
        pieces: Sequence[Word | Phrase] = phrase.words if is_spanning else [phrase]
        for piece in pieces:
            shares = overlaps(piece.box)
            cells[shares.index(max(shares))].append(piece.text)
    return [" ".join(cell) for cell in cells]


def _merged(lines: list[list[str]]) -> list[str]:
    return [" ".join(filter(None, cells)) for cells in zip(*lines, strict=True)]


def _figures(cells: Sequence[str]) -> int:
    return sum(bool(_FIGURE.fullmatch(cell)) for cell in cells)


def _is_header(row: list[str]) -> bool:
    """Whether `row` has names, and is no data, item of a list, formula or broken sentence."""
    names = [cell for cell in row if cell]
    return (
        len(names) > len(row) / 2
        and not _LIST_MARK.fullmatch(row[0])
        and not _figures([name for name in names if not YEAR.fullmatch(name)])
        and any(re.search(r"\w\w", name) for name in names)
        and not any(name[-1] in ",\x02" or " = " in name for name in names)
    )


def _has_figures(rows: list[list[str]]) -> bool:
    return any(_figures(column) > len(rows) / 2 for column in zip(*rows, strict=True))


def _continues(rows: list[list[str]], columns: Columns, before: Table) -> bool:
    """Whether these are more rows of `before`, with no header of their own."""
    if len(columns) != len(before.columns) or rows[0] == before.rows[0]:
        return False
    pairs = zip(columns, before.columns, strict=True)
    is_aligned = all(new[0] < old[1] and old[0] < new[1] for new, old in pairs)
    return is_aligned and bool(_figures(rows[0])) == _has_figures(before.rows[1:])


def _is_table(rows: list[list[str]], block: list[Line], is_ruled: bool) -> bool:
    has_figures = _has_figures(rows[1:])
    if len(rows) < (2 if has_figures and len(rows[0]) > 2 else 3):
        return False
    if not _is_header(rows[0]) or median(sum(map(bool, row)) for row in rows) < 2:
        return False
    if is_ruled or has_figures:
        return True
    # With neither, this may be text set in columns, which is drawn column by column.
    steps = [b.order - a.order for line in block for a, b in pairwise(line)]
    is_terse = any(
        median(len(c.split()) for c in column) <= 3 for column in zip(*rows, strict=True)
    )
    return len(rows[0]) > 2 and is_terse and steps.count(1) > 0.8 * len(steps)
