"""Reads OpenDocument's texts and slides."""

import re

from treadle.retrieval.readers.boxes import Box, in_reading_order
from treadle.retrieval.readers.office.model import whole_document
from treadle.retrieval.readers.office.package import Element, Package, add, find, name_of, value_of
from treadle.retrieval.readers.office.slides import NEW_SLIDE, slides_of
from treadle.retrieval.readers.office.symbols import in_font, is_symbolic
from treadle.retrieval.readers.parts import Part, comment, power_mark
from treadle.retrieval.readers.tables.writing import table_text

_SPACE = "{urn:oasis:names:tc:opendocument:xmlns:%s:1.0}"
_POINTS = {"cm": 28.35, "mm": 2.835, "in": 72, "pc": 12, "px": 0.75}


def read_odt(data: bytes) -> list[Part]:
    """The body with its comments, then the notes, headers and footers."""
    package = Package(data)
    styles = package.xml("styles.xml")
    _mend(package, package.edit("content.xml"), styles)
    kinds = [f"{edge}{side}" for edge in ("header", "footer") for side in ("", "-left", "-first")]
    margins = (text for holder in find(styles, *kinds) for text in _paragraphs(holder))
    return whole_document(package.saved(), (text for text in margins if not text.isdigit()))


def read_odp(data: bytes) -> list[Part]:
    """One part a slide: its shapes, tables, charts, comments and speaker's notes."""
    package = Package(data)
    content = package.edit("content.xml")
    pages = find(content, "page")
    for page in pages:
        for remark in page.findall("{*}annotation"):
            _add_box(page, _comment(remark))
            page.remove(remark)
        for number in find(page, "page-number"):
            _write(number, "")
        _sort(page)
        page.insert(0, first := _add_box(page, NEW_SLIDE))
        first.set(_SPACE % "presentation" + "class", "title")
    _mend(package, content, package.xml("styles.xml"))
    return slides_of(package.saved(), list(range(1, len(pages) + 1)))


def _mend(package: Package, content: Element, styles: Element) -> None:
    """Rewrite as plain text what a person sees and anydoc doesn't, and remove what is hidden."""
    fonts = {
        value_of(font.getparent(), "name"): font
        for root in (styles, content)
        for font in find(root, "text-properties")
    }
    raised_up_to = None
    for span in find(content, "span"):
        font = fonts.get(value_of(span, "style-name"))
        if value_of(font, "display") == "none":
            _write(span, "")
        elif is_symbolic(name := value_of(font, "font-name").rstrip("123456789")):
            _write(span, in_font("".join(span.itertext()), name))
        if re.match(r"super|[1-9]", value_of(font, "text-position")):
            if raised_up_to is None or span.getprevious() is not raised_up_to or raised_up_to.tail:
                span.text = power_mark("".join(span.itertext())) + (span.text or "")
            raised_up_to = span
    ends = {value_of(end, "name"): end for end in find(content, "annotation-end")}
    for remark in find(content, "annotation"):
        text, end = _comment(remark), ends.get(value_of(remark, "name"))
        _write(remark, "")
        _write(remark if end is None else end, text)
    for each in find(content, "object"):
        chart = package.xml(f"{value_of(each, 'href').strip('./')}/content.xml")
        if find(chart, "chart"):
            rows = [
                [" ".join(_paragraphs(cell)) for cell in row] for row in find(chart, "table-row")
            ]
            titles = [text for title in find(chart, "title") for text in _paragraphs(title)]
            frame = each.getparent()
            frame[:] = []
            _fill(frame, "\n".join([*titles, table_text(rows, header_rows=1)]))


def _write(element: Element, text: str) -> None:
    element.clear(keep_tail=True)
    element.tag, element.text = _SPACE % "text" + "span", text


def _paragraphs(holder: Element) -> list[str]:
    for gap in find(holder, "s", "tab", "line-break"):
        gap.text = " "
    texts = (" ".join("".join(each.itertext()).split()) for each in find(holder, "p"))
    return list(filter(None, texts))


def _comment(remark: Element) -> str:
    return comment(" ".join(_paragraphs(remark)), remark.findtext("{*}creator") or "")


def _add_box(page: Element, text: str) -> Element:
    return _fill(add(page, "frame"), text)


def _fill(frame: Element, text: str) -> Element:
    paragraph = add(add(frame, "text-box"), "p", like=frame.makeelement(_SPACE % "text" + "p"))
    for line in text.splitlines():
        add(paragraph, "span", line)
        add(paragraph, "line-break")
    return frame


def _sort(group: Element) -> Box | None:
    """Put a group's shapes with text in the order of reading, and give the place of them all."""
    placed = []
    for shape in group:
        has_text = any(text.strip() for text in shape.itertext())
        if box := _sort(shape) if name_of(shape) == "g" else has_text and _place(shape):
            placed.append((box, shape))
    for shape in reversed(in_reading_order(placed)):
        group.insert(0, shape)
    if not placed:
        return None
    left, top, right, bottom = zip(*(box for box, _ in placed), strict=True)
    return Box(min(left), min(top), max(right), max(bottom))


def _place(shape: Element) -> Box | None:
    sizes = (value_of(shape, name) for name in ("x", "y", "width", "height"))
    found = [size for text in sizes if (size := re.fullmatch(r"(-?[\d.]+)(\w\w)", text))]
    if len(found) < 4:
        return None
    x, y, width, height = (float(size[1]) * _POINTS.get(size[2], 1) for size in found)
    return Box(x, y, x + width, y + height)
