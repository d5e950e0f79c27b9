"""Finds a page's tables of figures, such as financial statements and results in papers.

Their rows are known by their amounts, and their columns by where those stand. What is stacked over
the columns is the header, in which a label may span several. Other tables are left to `layout`.
"""

import re
from collections.abc import Iterator
from itertools import chain, pairwise
from statistics import median

from treadle.retrieval.readers.boxes import Box
from treadle.retrieval.readers.pdf.layout import (
    YEAR,
    Columns,
    Line,
    Phrase,
    Table,
    find_tables,
    lines_of,
)

_NUMBER = r"[-+−–(~<>$€£¥ ]*\.?\d[\d.,' ]*[)%×*†‡ ]*[A-Za-z]{0,2}"
_AMOUNT = re.compile(rf"{_NUMBER}(?: ?[(±]{_NUMBER})?|[$€£¥ ]*[-–—]+ ?%?|[Nn]/[AaMm]")
_SPACED_THOUSANDS = re.compile(r"\W*\d{1,3} \d{3}\b.*")
_LEADER = re.compile(r"[.…·_]+")
_CURRENCY, _CLOSING = re.compile(r"[$€£¥]\(?"), re.compile(r"[)%]+")
_DATE = re.compile(r"(?:[^\W\d]+\.? \d\d?,?|\d\d?\.? [^\W\d]+,?) ((?:19|20)\d\d)")
_LABEL_GAP, _HEADER_GAP, _ROW_GAP = 0.45, 1.5, 2.5  # in heights of the text
_LINES_BETWEEN, _HEADER_LINES = 8, 8


def find_figure_tables(
    phrases: list[Phrase], shapes: list[Box], before: Table | None
) -> list[Table]:
    """The tables of figures that have a header, or that go on from `before` or from each other."""
    lines = _drawn_lines(phrases)
    free = {id(phrase): phrase for line in lines for phrase in line}
    tables, continued = [], before
    for body in map(_top_down, _bodies(lines)):
        columns = _columns(body)
        inside = {id(phrase) for line in body for phrase in line}
        if not columns or not inside <= free.keys():
            continue
        above = _above(body, columns, [p for key, p in free.items() if key not in inside])
        header = [line for line in above if line[-1].box.right > columns[0][0]]
        if header:
            after = above.index(header[-1]) + 1
            header, body = above[:after], above[after:] + body
            labels, caption = _labels(header, columns)
        if len(header) > _HEADER_LINES // 2 + sum(map(_is_row, body)):
            continue  # so few rows under so much text are only notes that happen to line up
        rows = list(_rows(body, columns))
        if not (header and all(labels[1:]) and sum(map(_is_row, body)) + len(columns) > 2):
            if header or not (before and (labels := _inherited(columns, before))):
                continue
            caption = before.caption
        held = [free.pop(id(phrase)) for line in header + body for phrase in line]
        stub = (min(line[0].box.left for line in body), columns[0][0])
        before = Table(
            [labels, *rows], [w for p in held for w in p.words], [stub, *columns], caption
        )
        tables.append(before)
    wholes = find_tables(phrases, shapes, continued) if tables else []
    return [table for table in tables if not any(_is_piece(table, whole) for whole in wholes)]


def _is_piece(table: Table, whole: Table) -> bool:
    """Whether `whole` is a full grid with more cells in the same rows, drawn at another time."""
    cells = [cell for row in whole.rows for cell in row]
    own, held = set(table.words), set(whole.words)
    lines = {round(word.box.middle) for word in own & held if _AMOUNT.fullmatch(word.text)}
    beside = {round(word.box.middle) for word in held - own}
    return sum(map(bool, cells)) > 0.8 * len(cells) and 2 * len(lines & beside) > len(lines)


def _drawn_lines(phrases: list[Phrase]) -> list[Line]:
    """Lines in the order of drawing, which keeps a table apart from what stands beside it."""
    lines: list[Line] = []
    for phrase in chain.from_iterable(map(_cells, phrases)):
        last, box = lines[-1][-1] if lines else None, phrase.box
        if (
            not last
            or abs(last.box.middle - box.middle) > box.height * 0.7
            or box.left < last.box.left
        ):
            lines.append([phrase])
        elif _CURRENCY.fullmatch(last.text) or _CLOSING.fullmatch(phrase.text):
            lines[-1][-1] = Phrase(last.words + phrase.words, last.order)
        else:
            lines[-1].append(phrase)
    return lines


def _cells(phrase: Phrase) -> Iterator[Phrase]:
    """The phrase, cut between amounts that stand close, and after a row of dots."""
    is_figures = not any(map(str.isalpha, phrase.text))
    start = 0
    for at, (a, b) in enumerate(pairwise(phrase.words), 1):
        are_two = (
            is_figures
            and a.text[-1] in "0123456789%)"
            and (b.text[0].isdigit() or _CURRENCY.match(b.text))
            and not _SPACED_THOUSANDS.fullmatch(f"{a.text} {b.text}")
        )
        is_led = at > 1 and (a.text.endswith("...") or a.text == phrase.words[at - 2].text == ".")
        if are_two or (is_led and not _LEADER.fullmatch(b.text)):
            yield Phrase(phrase.words[start:at], phrase.order)
            start = at
    yield Phrase(phrase.words[start:], phrase.order) if start else phrase


def _is_amount(phrase: Phrase) -> bool:
    return bool(_AMOUNT.fullmatch(phrase.text)) and not YEAR.fullmatch(phrase.text)


def _is_row(line: Line) -> bool:
    return len(line) > 1 and 2 * sum(map(_is_amount, line[1:])) >= len(line) - 1


def _bodies(lines: list[Line]) -> Iterator[list[Line]]:
    """Runs of rows, with the subheadings and wrapped labels that stand to their left."""
    body: list[Line] = []
    between: list[Line] = []
    for line in lines:
        if not _is_row(line):
            between.append(line)
            continue
        if body and _goes_on(body[-1], between, line):
            body += between
        elif body:
            yield body
            body = []
        body.append(line)
        between = []
    if body:
        yield body


def _top_down(body: list[Line]) -> list[Line]:
    """The lines as they are seen, if the rows were drawn in pieces or in another order."""
    rows = [line[-1].box for line in body if _is_row(line)]
    if all(a.middle < b.top for a, b in pairwise(rows)):
        return body
    return lines_of([phrase for line in body for phrase in line])


def _goes_on(last: Line, between: list[Line], row: Line) -> bool:
    edge = max(last[1].box.left, row[1].box.left)
    return (
        len(between) <= _LINES_BETWEEN
        and all(line[-1].box.right < edge for line in between)
        and all(
            -1.5 * b[0].box.height
            < b[0].box.middle - a[0].box.middle
            < (_ROW_GAP + 1) * b[0].box.height
            for a, b in pairwise([last, *between, row])
        )
        and row[0].box.left < last[-1].box.right
        and last[0].box.left < row[-1].box.right
    )


def _columns(body: list[Line]) -> Columns:
    """The stretches that the cells after the rows' labels cover."""
    columns: Columns = []
    for left, _, right, _ in sorted(p.box for line in body if _is_row(line) for p in line[1:]):
        if columns and left < columns[-1][1]:
            columns[-1] = (columns[-1][0], max(right, columns[-1][1]))
        else:
            columns.append((left, right))
    return columns


def _under(box: Box, columns: Columns) -> list[int]:
    return [at for at, (left, right) in enumerate(columns) if left < box.right and box.left < right]


def _nearest(box: Box, columns: Columns) -> int:
    gaps = [max(left, box.left) - min(right, box.right) for left, right in columns]
    return gaps.index(min(gaps))


def _above(body: list[Line], columns: Columns, others: list[Phrase]) -> list[Line]:
    """The lines from the top of the header down to the first row."""
    left, top = min(line[0].box.left for line in body), body[0][0].box
    edge, slack = columns[0][0], 2 * top.height
    near = [
        phrase
        for phrase in others
        if top.top - 3 * _HEADER_LINES * top.height < phrase.box.middle < top.top
        and left - slack < phrase.box.right
        and phrase.box.left < columns[-1][1]
    ]
    found: list[Line] = []
    reach, is_header_seen = top.top, False
    for line in reversed(lines_of(near)[-_HEADER_LINES - _LINES_BETWEEN :]):
        first, is_over = line[0].box, line[-1].box.right > edge
        is_prose = first.right > edge and first.left < (left + edge) / 2 and len(line[0].words) > 2
        is_far = reach - first.bottom > (_HEADER_GAP if is_header_seen else _ROW_GAP) * first.height
        is_title = is_header_seen and not is_over and reach - first.bottom > 0
        is_data = len(line) > 1 and _is_row(line) and not any(p.text[0] == "(" for p in line[1:])
        if is_prose or is_far or is_title or is_data or (is_over and line[-1].text[-1] == ":"):
            break
        found.append(line)
        reach, is_header_seen = min(p.box.top for p in line), is_header_seen or is_over
    return found[::-1]


def _labels(header: list[Line], columns: Columns) -> tuple[list[str], str]:
    """A label for the rows' names and for each column, and what is said of all the columns."""
    stacks: list[list[str]] = [[] for _ in columns]
    corner: list[str] = []
    notes: list[str] = []
    for line in reversed(header):
        if len(line) == 1 < len(line[0].words) and re.fullmatch(r"\(.*\)", line[0].text):
            notes.insert(0, line[0].text)
            continue
        cells = [cell for phrase in line for cell in _parted(phrase, columns)]
        if _is_corner(cells, columns):
            corner.insert(0, cells.pop(0).text)
        spans = _spans(cells, columns, stacks)
        years = [YEAR.search(cell.text) for cell in cells]
        are_periods = len({YEAR.sub("", cell.text) for cell in cells}) == 1 < len(cells)
        for cell, span, year in zip(cells, spans, years, strict=True):
            text, below = cell.text, [" ".join(stacks[at]) for at in span]
            are_dated = all(YEAR.fullmatch(x) and stacks.count([x]) == 1 for x in below)
            if len(span) > 1 and all(below) and (len(span) == len(columns) or are_dated):
                notes.insert(0, text)
                continue
            if len(span) > 1 and are_periods and year and text != year[0]:
                notes.append(text)
                text = year[0]
            for at in span[1:]:
                stacks[at] = stacks[at] or list(stacks[at - 1])
            for at in span:
                stacks[at].insert(0, text)
    labels, name = [" ".join(stack) for stack in stacks], " ".join(corner)
    if not re.fullmatch(r"([^\W\d]+ ?){0,2}", name):  # too long to say in each row
        notes.insert(0, name)
        name = ""
    dated = [date[1] for date in map(_DATE.fullmatch, labels) if date]
    if len(set(dated)) == len(labels) > 1:
        notes.append(" / ".join(labels))
        labels = dated
    return [name, *labels], " ".join(notes)


def _is_corner(cells: Line, columns: Columns) -> bool:
    """Whether the first cell is over the rows' names, and not a label to the left of its column."""
    box, (left, right) = cells[0].box, columns[0]
    if box.right > left:
        return False
    is_taken = len(cells) > 1 and _nearest(cells[1].box, columns) == 0
    return is_taken or left - box.right > right - left


def _parted(phrase: Phrase, columns: Columns) -> list[Phrase]:
    """A phrase over several columns, cut where its words stand further apart than a space."""
    if len(_under(phrase.box, columns)) < 2:
        return [phrase]
    groups = [phrase.words[:1]]
    for a, b in pairwise(phrase.words):
        if b.box.left - a.box.right > _LABEL_GAP * b.box.height:
            groups.append([])
        groups[-1].append(b)
    return [Phrase(group, phrase.order) for group in groups]


def _spans(cells: Line, columns: Columns, below: list[list[str]]) -> list[range]:
    """The columns of each label. One that spans takes the most over which it is centred."""
    unders = [_under(cell.box, columns) for cell in cells]
    own = [under or [_nearest(c.box, columns)] for c, under in zip(cells, unders, strict=True)]
    pitch = median([b[1] - a[1] for a, b in pairwise(columns)] or [0])
    narrow, wide = [range(mine[0], mine[-1] + 1) for mine in own], list[range]()
    for number, (cell, mine) in enumerate(zip(cells, narrow, strict=True)):
        first = min(wide[-1].stop, mine.start) if wide else 0
        stop = narrow[number + 1].start if number + 1 < len(cells) else len(columns)
        centre = (cell.box.left + cell.box.right) / 2
        centred = (
            range(a, b + 1)
            for a in range(first, mine.start + 1)
            for b in range(mine[-1], stop)
            if abs((columns[a][0] + columns[b][1]) / 2 - centre) < 0.4 * pitch
        )
        wide.append(max(centred, key=len, default=mine))
    is_sparse = any(below) and 2 * len(cells) <= len(columns)
    # Labels that repeat need one above them, and then each group of them has its own.
    are_groups = sum(map(len, wide)) == len(columns) > len(set(map(tuple, below))) and all(
        below[span.start] not in below[span.start + 1 : span.stop] for span in wide
    )

    def is_spanning(under: list[int]) -> bool:
        if len(under) != 1:
            return bool(under) or is_sparse
        stack = below[under[0]]
        return is_sparse and (are_groups or bool(stack and YEAR.search(stack[0])))

    return [w if is_spanning(u) else n for u, n, w in zip(unders, narrow, wide, strict=True)]


def _inherited(columns: Columns, before: Table) -> list[str]:
    """The labels of `before`, if these columns stand under its own."""
    unders = [_under(Box(left, 0, right, 0), before.columns[1:]) for left, right in columns]
    return before.rows[0] if unders == [[at] for at in range(len(before.columns) - 1)] else []


def _rows(body: list[Line], columns: Columns) -> list[list[str]]:
    rows: list[list[str]] = []
    for above, line, below in zip([body[0], *body], body, [*body[1:], body[-1]], strict=False):
        row = [""] * (len(columns) + 1)
        for cell in line:
            is_placed = cell is not line[0] or cell.box.left >= columns[0][0] - cell.box.height
            at = 1 + _nearest(cell.box, columns) if is_placed and _is_row(line) else 0
            text = re.sub(r"(?: ?[.…·]){3,}|(?<=[$€£¥]) | (?=[%)])", "", cell.text)
            row[at] = f"{row[at]} {text}".strip()
        last = rows[-1] if rows else None
        first = line[0].words[0].box
        # Had there been room for this line's first word, it would stand in the line above.
        is_full = above[0].box.right + first.right - first.left > columns[0][0] - 2 * first.height
        is_nearer = first.top - above[0].box.top < 0.9 * (below[0].box.top - first.top)
        if last and _is_wrapped(last, row, is_full, is_nearer):
            rows[-1] = [f"{a} {b}".strip() for a, b in zip(last, row, strict=True)]
            continue
        if last and not row[0] and (YEAR.fullmatch(row[1]) or row[1][:1].isalpha()):
            row[0] = last[0]  # a name that is given once for several years or kinds
        rows.append(row)
    return rows


def _is_wrapped(last: list[str], row: list[str], is_full: bool, is_nearer: bool) -> bool:
    """Whether two lines are one row, of which only one has the figures.

    `is_full` says that `last` had no more room, and `is_nearer` that `row` is nearer to it than to
    the next line.
    """
    if any(last[1:]):
        return not any(row[1:]) and (row[0][:1].islower() or (is_full and is_nearer))
    runs_on = is_full or not row[0] or row[0][0].islower() or row[0][0] == "("
    return runs_on and not last[0].endswith(":")
