"""Reads the text that a web page shows, without its scripts and menus."""

import re
from collections.abc import Iterator
from itertools import takewhile, zip_longest

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from treadle.retrieval.readers.parts import MAX_TITLE, Part, opening_title, power_mark
from treadle.retrieval.readers.tables import table_text

_UNSEEN = {"script", "style", "template", "noscript", "svg", "nav", "iframe", "select"}
_LINES = {"li", "dt", "dd", "tr", "br"}
_PARAGRAPHS = {
    *("p", "div", "section", "article", "main", "aside", "header", "footer", "blockquote", "hr"),
    *("ul", "ol", "dl", "table", "td", "th", "caption", "figure", "figcaption", "form", "address"),
    *("details", "summary", "center", "fieldset"),
}
_HEADINGS = {f"h{level}": "#" * level for level in range(1, 7)}
_EMPTY_HEADING = re.compile(r"(?<=\n\n)#{1,6}(?=\n\n)")
_NO_DISPLAY = re.compile(r"display\s*:\s*none", re.IGNORECASE)
_NEXT_ITEM = re.compile(r"(?<![\s.,;:])\n+")
_MAX_SPAN = 100


def read_html(markup: str) -> list[Part]:
    """Paragraphs, Markdown-style headings, and tables with their headers."""
    try:
        page = LexborHTMLParser(markup)
    except SelectolaxError as error:  # any text is a page, so only allocation can fail
        raise MemoryError from error
    text = _text(page.body) if page.body else ""
    declared = page.css_first("head > title")
    title = " ".join(declared.text().split())[:MAX_TITLE] if declared else None
    return [Part(text, title=title or opening_title(text))]


def _text(root: LexborNode) -> str:
    pieces = ["\n"]
    # A stack, since unclosed tags nest deeper than Python can recurse.
    pending: list[LexborNode | str] = [*reversed(list(root.iter(include_text=True)))]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            pieces.append(item)
        elif item.is_text_node:
            words = re.sub(r"\s+", " ", item.text_content or "")
            if words := words.lstrip() if pieces[-1][-1:].isspace() else words:
                pieces.append(words)
        elif item.is_element_node and _is_shown(item):
            pending.extend(reversed(_contents(item)))
    lines = "\n".join(line.rstrip() for line in "".join(pieces).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", _EMPTY_HEADING.sub("", lines)).strip()


def _is_shown(element: LexborNode) -> bool:
    is_hidden = "hidden" in element.attrs or _NO_DISPLAY.search(element.attrs.get("style") or "")
    return element.tag not in _UNSEEN and not is_hidden


def _contents(element: LexborNode) -> list[LexborNode | str]:
    tag, children = element.tag or "", element.iter(include_text=True)
    if tag == "pre":
        for line_break in element.css("br"):
            line_break.replace_with("\n")
        return ["\n\n", element.text(), "\n\n"]
    if tag == "table" and not element.css_first(":is(td, th) :is(table, h1, h2, h3)"):
        return ["\n\n", _table(element), "\n\n"]  # other tables only lay the page out
    if tag == "sup" and (mark := power_mark(element.text())):
        return [mark, *children]
    if tag in _HEADINGS:
        return [f"\n\n{_HEADINGS[tag]} ", *children, "\n\n"]
    if tag in _PARAGRAPHS:
        return ["\n\n", *children, "\n\n"]
    return ["\n", *children] if tag in _LINES else list(children)


def _table(table: LexborNode) -> str:
    rows = [row.css("th, td") for row in table.css("tr")]
    shapes = [[cell.tag for cell in row] for row in rows if len(row) > 1]
    is_form = all(shape == ["th", "td"] for shape in shapes)
    captions = [_text(caption) for caption in table.css("caption")]
    stacked = len(list(takewhile(lambda row: {cell.tag for cell in row} == {"th"}, rows)))
    first = next((at for at, row in enumerate(rows) if len(row) > 1), 0)  # titles come before it
    grid = list(_grid(rows, labels=range(first, stacked) if stacked > first + 1 else range(0)))
    if len(rows) > stacked > first + 1:
        columns = zip_longest(*grid[first:stacked], fillvalue="")
        grid[first:stacked] = [[" ".join(dict.fromkeys(column)) for column in columns]]
    return "\n".join([*captions, table_text(grid, has_header=not is_form)])


def _grid(rows: list[list[LexborNode]], labels: range) -> Iterator[list[str]]:
    """The rows with every cell in its true column; one that spans rows is repeated in each.

    In the rows of `labels`, so is one that spans columns.
    """
    placed: dict[int, dict[int, str]] = {}
    for number, row in enumerate(rows):
        cells, column = placed.setdefault(number, {}), 0
        for cell in row:
            while column in cells:
                column += 1
            text = _NEXT_ITEM.sub(", ", _text(cell)) if cell.css_first("li") else _text(cell)
            beside = text if number in labels else ""
            for below in range(_span(cell, "rowspan")):
                for across in range(_span(cell, "colspan")):
                    spanned = placed.setdefault(number + below, {})
                    spanned[column + across] = beside if across else text
        yield [cells.get(column, "") for column in range(max(placed.pop(number), default=-1) + 1)]


def _span(cell: LexborNode, name: str) -> int:
    value = (cell.attrs.get(name) or "").strip()
    return min(max(int(value), 1), _MAX_SPAN) if value.isdecimal() else 1
