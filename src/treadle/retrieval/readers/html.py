"""Reads the text that a web page shows, without its scripts and menus."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile

from selectolax.lexbor import LexborHTMLParser, LexborNode, SelectolaxError

from treadle.retrieval.readers.parts import (
    MAX_TITLE,
    Part,
    numbered,
    opening_title,
    power_mark,
    struck_out,
)
from treadle.retrieval.readers.tables.cells import Merged, Prominent
from treadle.retrieval.readers.tables.writing import table_text

_UNSEEN = {
    "script",
    "style",
    "template",
    "noscript",
    "svg",
    "nav",
    "iframe",
    "datalist",
    "rp",
    "title",
}
_LINES = {"li", "dt", "dd", "tr", "br"}
_PARAGRAPHS = {
    *("p", "div", "section", "article", "main", "aside", "header", "footer", "blockquote", "hr"),
    *("ul", "ol", "dl", "table", "td", "th", "caption", "figure", "figcaption", "form", "address"),
    *("details", "summary", "center", "fieldset"),
}
_HEADINGS = {f"h{level}": "#" * level for level in range(1, 7)}
_EMPTY_HEADING = re.compile(r"(?<=\n\n)#{1,6}(?=\n\n)")
_NO_DISPLAY = re.compile(r"display\s*:\s*none|visibility\s*:\s*hidden", re.IGNORECASE)
_LINE_THROUGH = re.compile(r"text-decoration[-\w]*\s*:[^;]*line-through", re.IGNORECASE)
_RAISED = re.compile(r"vertical-align\s*:\s*super", re.IGNORECASE)
_CSS_RULE = re.compile(r"(?<![^{}])([^{}]+)\{([^{}]*)\}")
# XHTML closes any element so. In HTML, these would swallow all that follows.
_SELF_CLOSED = re.compile(
    r"<(title|script|style|textarea|iframe|noscript|select|del|s|a)\b([^<>]*)/>"
)
_NEXT_ITEM = re.compile(r"(?<![\s.,;:])\n+")
_MAX_SPAN = 100


def read_html(markup: str) -> list[Part]:
    """Paragraphs, Markdown-style headings, and tables with their headers."""
    try:
        page = LexborHTMLParser(
            _SELF_CLOSED.sub(r"<\1\2></\1>", markup) if "xmlns" in markup[:2000] else markup
        )
    except SelectolaxError as error:  # any text is a page, so only allocation can fail
        raise MemoryError from error
    _apply_styles(page)
    text = _text(page.body) if page.body else ""
    declared = page.css_first("head > title")
    title = " ".join(declared.text().split())[:MAX_TITLE] if declared else None
    return [Part(text, title=title or opening_title(text))]


def _apply_styles(page: LexborHTMLParser) -> None:
    """Copy to the elements those rules of the page's style sheets that change what text means."""
    for sheet in page.css("style"):
        for selector, style in _CSS_RULE.findall(re.sub(r"(?s)/\*.*?\*/", "", sheet.text())):
            if _LINE_THROUGH.search(style) or _RAISED.search(style):
                with suppress(SelectolaxError):  # a selector that it doesn't know
                    for element in page.css(selector.strip()):
                        element.attrs["style"] = f"{element.attrs.get('style') or ''};{style}"


def _text(root: LexborNode) -> str:
    pieces = ["\n"]
    # A stack, since unclosed tags nest deeper than Python can recurse.
    pending: list[LexborNode | str] = [*reversed(list(root.iter(include_text=True)))]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            if item != " " or not pieces[-1][-1:].isspace():
                pieces.append(item)
        elif item.is_text_node:
            words = re.sub(r"\s+", " ", item.text_content or "")
            if words := words.lstrip() if pieces[-1][-1:].isspace() else words:
                pieces.append(words)
        elif item.is_element_node and _is_shown(item):
            pending.extend(reversed(_marked(item, _contents(item))))
    whole = re.sub(r"\x03\s*", "", "".join(pieces))  # an item's text stays beside its number
    lines = "\n".join(line.rstrip() for line in _struck(whole).split("\n"))
    return re.sub(r"\n{3,}", "\n\n", _EMPTY_HEADING.sub("", lines)).strip()


def _marked(element: LexborNode, contents: list[LexborNode | str]) -> list[LexborNode | str]:
    """`contents`, with a caret if they are raised, and between two marks if they are struck out."""
    style = element.attrs.get("style") or ""
    if element.tag == "sup" or _RAISED.search(style):
        return [power_mark(element.text()), *contents]
    return ["\x01", *contents, "\x02"] if _is_struck(element) else contents


def _is_struck(element: LexborNode) -> bool:
    is_styled = _LINE_THROUGH.search(element.attrs.get("style") or "")
    return element.tag in ("s", "del", "strike") or bool(is_styled)


def _struck(text: str) -> str:
    """`text`, with each line of what stands between the marks struck out."""
    pieces, depth = [""], 0
    for piece in re.split(r"([\x01\x02])", text):
        if piece in ("\x01", "\x02"):
            depth = max(depth + (1 if piece == "\x01" else -1), 0)
        else:
            pieces.append("\n".join(map(struck_out, piece.split("\n"))) if depth else piece)
    return re.sub(r"(?m)^ (?=~~)|(?<= ) (?=~~)|(?<=~~ ) +", "", "".join(pieces))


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
    if tag == "ol":
        return ["\n\n", *_numbered_items(element), "\n\n"]
    if tag in ("input", "select", "img", "math"):
        return [" ", shown, " "] if (shown := " ".join(_stand_in(element).split())) else []
    if tag in ("rt", "textarea", "button"):
        return [" ", *children, " "]
    if tag in _HEADINGS:
        return [f"\n\n{_HEADINGS[tag]} ", *children, "\n\n"]
    if tag in _PARAGRAPHS:
        return ["\n\n", *children, "\n\n"]
    return ["\n", *children] if tag in _LINES else list(children)


def _numbered_items(items: LexborNode) -> Iterator[LexborNode | str]:
    children = [
        child
        for child in items.iter(include_text=True)
        if child.is_text_node or child.is_element_node
    ]
    step = -1 if "reversed" in items.attrs else 1
    number = _whole(items, "start", 1 if step > 0 else sum(c.tag == "li" for c in children))
    for child in children:
        if child.tag == "li" and _is_shown(child):
            number = _whole(child, "value", number)
            yield f"\n{numbered(number, items.attrs.get('type') or '1')}. \x03"
            yield from _marked(child, list(child.iter(include_text=True)))
            number += step
        else:
            yield child


def _stand_in(element: LexborNode) -> str:
    """What a field shows, a picture's description, or a formula."""
    attributes = element.attrs
    if element.tag == "select":
        return ", ".join(option.text() for option in element.css("option[selected]"))
    if element.tag == "math":
        source = element.css_first("annotation[encoding*=tex]")
        return attributes.get("alttext") or (source or element).text(separator=" ")
    if element.tag == "img":
        description = attributes.get("alt") or ""
        return f"[Picture: {description}]" if " " in description.strip() else ""
    kind = (attributes.get("type") or "").lower()
    if kind in ("checkbox", "radio"):
        return "☒" if "checked" in attributes else "☐"
    return (
        "" if kind in ("hidden", "password", "submit", "button") else attributes.get("value") or ""
    )


def _table(table: LexborNode) -> str:
    shown = [row for row in table.css("tr") if _is_shown(row)]
    rows = [list(filter(_is_shown, row.css("th, td"))) for row in shown]
    shapes = [[cell.tag for cell in row] for row in rows if len(row) > 1]
    is_form = all(shape == ["th", "td"] for shape in shapes)
    captions = [_text(caption) for caption in table.css("caption")]
    stacked = len(list(takewhile(lambda row: {cell.tag for cell in row} == {"th"}, rows)))
    marked = max(stacked, len(table.css("thead tr")))
    return "\n".join(
        [*captions, table_text(_grid(rows), has_header=not is_form, header_rows=marked)]
    )


def _grid(rows: list[list[LexborNode]]) -> Iterator[list[str]]:
    """The rows with every cell in its true column, and a merged one in each place it covers."""
    placed: dict[int, dict[int, str]] = {}
    for number, row in enumerate(rows):
        cells, column = placed.setdefault(number, {}), 0
        for cell in row:
            while column in cells:
                column += 1
            text = _NEXT_ITEM.sub(", ", _text(cell)) if cell.css_first("li") else _text(cell)
            if _is_struck(cell) or (cell.parent and _is_struck(cell.parent)):
                text = struck_out(text)
            for below in range(_span(cell, "rowspan")):
                for across in range(_span(cell, "colspan")):
                    placed.setdefault(number + below, {})[column + across] = Merged(text)
            cells[column] = Prominent(text) if cell.tag == "th" else text
        yield [cells.get(column, "") for column in range(max(placed.pop(number), default=-1) + 1)]


def _span(cell: LexborNode, name: str) -> int:
    return min(max(_whole(cell, name, 1), 1), _MAX_SPAN)


def _whole(element: LexborNode, name: str, default: int) -> int:
    value = (element.attrs.get(name) or "").strip()
    return int(value) if value.isdecimal() and len(value) < 10 else default
