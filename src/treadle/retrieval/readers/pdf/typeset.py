"""Turns a PDF's lines back into paragraphs, and finds the headings by their type."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from treadle.retrieval.readers.parts import MAX_TITLE, Part, opening_title
from treadle.retrieval.structure import BETWEEN_HEADINGS

_BROKEN_WORD = re.compile(r"\b(\w*)\x02(\w*)")  # the mark for a hyphen that ends a line
_LARGER = 1.15  # than the body's type, for a heading that is not bold
_LONGEST_SENTENCE = 8  # words, in a heading that ends with a full stop


class Type(NamedTuple):
    """How a line is set. A greater one makes a higher heading."""

    size: float
    is_bold: bool
    is_capitals: bool = False


@dataclass(frozen=True)
class TextLine:
    """A line, or with no `type` a whole table. `is_apart` says that there is space above it."""

    text: str
    type: Type | None = None
    is_apart: bool = True
    is_heading: bool = False


def parts_of(pages: list[list[TextLine]]) -> list[Part]:
    """One part a page, with Markdown headings, and those of earlier pages that it starts under."""
    pages = _mended(pages)
    lengths: Counter[Type] = Counter()
    for line in (line for page in pages for line in page):
        if line.type:
            lengths[line.type._replace(is_capitals=False)] += len(line.text)
    body = max(lengths, key=lengths.__getitem__, default=Type(0, False))
    counts = Counter(text for page in pages for text in {_unnumbered(line) for line in page})
    running = {text for text, count in counts.items() if count > max(len(pages) / 3, 2)}
    pages = [list(_with_headings(page, body, running)) for page in pages]
    pages_set_in = Counter(t for page in pages for t in {x.type for x in page if x.is_heading})

    parts: list[Part] = []
    path: list[TextLine] = []
    for number, page in enumerate(pages, 1):
        # Type that is seen on one page only is a cover's or a figure's.
        path = [heading for heading in path if pages_set_in[heading.type] > 1]
        above, blocks = BETWEEN_HEADINGS.join(heading.text for heading in path), []
        for is_prose, lines in groupby(page, lambda line: bool(line.type) and not line.is_heading):
            if is_prose:
                blocks.append(_reflowed(list(lines), _full_width(page)))
                continue
            for line in lines:
                if line.is_heading:
                    path = [*(h for h in path[:5] if _rank(h) > _rank(line)), line]
                blocks.append(f"{'#' * len(path)} {line.text}" if line.is_heading else line.text)
        parts.append(Part("\n\n".join(blocks), number, headings=above))
    cover = (line for line in pages[0] if line.is_heading and _size(line) > body.size)
    largest = max(cover, key=_size, default=None)
    is_title = largest and pages_set_in[largest.type] == 1
    title = largest.text if largest and is_title else opening_title(parts[0].text)
    return [replace(part, title=title) for part in parts]


def _mended(pages: list[list[TextLine]]) -> list[list[TextLine]]:
    """The lines with their broken words joined. A hyphen stays between two words of the text."""
    whole = " ".join(line.text for page in pages for line in page if "\x02" not in line.text)
    broken = " ".join(line.text for page in pages for line in page if "\x02" in line.text)
    if not broken:
        return pages
    words = set(re.findall(r"\w+", f"{whole} {_BROKEN_WORD.sub(' ', broken)}".lower()))

    def mend(word: re.Match[str]) -> str:
        left, right = word[1].lower(), word[2].lower()
        is_compound = left + right not in words and left in words and right in words
        return word[0].replace("\x02", "-" if is_compound else "")

    return [
        [replace(x, text=_BROKEN_WORD.sub(mend, x.text)) if "\x02" in x.text else x for x in page]
        for page in pages
    ]


def _rank(line: TextLine) -> Type:
    return line.type or Type(0, False)


def _size(line: TextLine) -> float:
    return _rank(line).size


def _unnumbered(line: TextLine) -> str:
    return re.sub(r"\d+", "", line.text)


def _with_headings(page: list[TextLine], body: Type, running: set[str]) -> Iterator[TextLine]:
    """The lines, with those of each heading joined. A running header is no heading."""
    runs: list[list[TextLine]] = []
    for line in page:
        last = runs[-1][-1] if runs else None
        is_same = last and _rank(last)[:2] == _rank(line)[:2]
        if not is_same or (line.is_apart and not line.text[0].islower()):
            runs.append([])
        runs[-1].append(line)
    for run, following in pairwise([*runs, [TextLine("")]]):
        size, is_bold, _ = _rank(run[0])
        text = " ".join(line.text for line in run)
        stands_out = size >= _LARGER * body.size or (is_bold > body.is_bold and size >= body.size)
        runs_on = not following[0].is_apart and following[0].text[0].islower()
        is_text = runs_on or not run[0].type or _unnumbered(run[0]) in running
        if stands_out and not is_text and _reads_as_heading(text):
            yield replace(run[0], text=text, is_heading=True)
        else:
            yield from run


def _reads_as_heading(text: str) -> bool:
    return (
        len(text) <= MAX_TITLE
        and text[0].isalnum()
        and not text[0].islower()
        and text[-1] not in ",;"
        and 2 * sum(map(str.isalpha, text)) > max(len(text), 3)
        and (text[-1] != "." or len(text.split()) <= _LONGEST_SENTENCE)
    )


def _full_width(page: list[TextLine]) -> float:
    lengths = sorted(len(line.text) for line in page if line.type)
    return 0.8 * lengths[len(lengths) * 3 // 4]


def _reflowed(lines: list[TextLine], full_width: float) -> str:
    """Join the lines of a sentence, and put a blank line where a paragraph ends."""
    pieces = [lines[0].text]
    for before, line in pairwise(lines):
        previous, first = before.text, line.text[0]
        is_full, last_word = len(previous) >= full_width, previous.split()[-1]
        if previous[-1] in ".!?。":
            gap = " " if is_full and not line.is_apart else "\n\n"
        elif first.islower():
            gap = " "
        elif line.is_apart:
            gap = "\n\n"
        else:
            gap = " " if is_full and (last_word.islower() or last_word[-1] == ",") else "\n"
        pieces += [gap, line.text]
    return "".join(pieces)
