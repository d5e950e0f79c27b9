"""Reads `.pptx` files, a slide at a time, with each slide's boxes in the order of reading."""

import re
from functools import cache
from itertools import groupby

from treadle.retrieval.readers.boxes import Box, in_reading_order
from treadle.retrieval.readers.ocr.pictures import read_illustrations
from treadle.retrieval.readers.office.charts import chart_lines
from treadle.retrieval.readers.office.model import Writer, document_of
from treadle.retrieval.readers.office.package import (
    Element,
    Package,
    add,
    find,
    name_of,
    paragraphs_of,
    value_of,
)
from treadle.retrieval.readers.office.symbols import in_font, is_symbolic
from treadle.retrieval.readers.parts import MAX_TITLE, Part, comment, power_mark

NEW_SLIDE = "\ue7ad slide \ue7ad"
"""anydoc runs the slides together, so each is given this as its first text."""

_SHAPES = {"sp", "cxnSp", "grpSp", "graphicFrame", "pic", "AlternateContent"}


def read_pptx(data: bytes) -> list[Part]:
    """One part a slide: its shapes, tables, charts, comments and speaker's notes."""
    package = Package(data)
    main = package.main()
    links, templates = package.links(main), _Templates(package)
    numbers = []
    for number, entry in enumerate(package.xml(main).iterfind("{*}sldIdLst/{*}sldId"), 1):
        if name := links.get(value_of(entry, "id")):
            for tree in find(package.edit(name), "spTree")[:1]:
                _mend(tree, package, name, templates)
                numbers.append(number)
    return slides_of(package.saved(), numbers) if numbers else []


def slides_of(data: bytes, numbers: list[int]) -> list[Part]:
    """The slides with these `numbers`, in a file in which each begins with `NEW_SLIDE`."""
    document = document_of(data)
    writer, texts, pictures = Writer(document), list[list[str]](), list[list[bytes]]()
    title = None
    for block in document.blocks:
        text = writer.text([block])
        if NEW_SLIDE in text:
            texts.append([])
            writer.pictures = []
            pictures.append(writer.pictures)
        elif text and texts:
            if block.kind == "heading":
                text = text.lstrip("# ")
                title = title or (text[:MAX_TITLE] if len(texts) == 1 else None)
            texts[-1].append(text)
    slides = [Part("\n\n".join(text), n, title) for n, text in zip(numbers, texts, strict=False)]
    parts = [*slides, *read_illustrations(list(zip(slides, pictures, strict=False)))]
    return sorted(parts, key=lambda part: part.page or 0)


class _Templates:
    """The layouts and masters, from which a placeholder takes its place."""

    def __init__(self, package: Package) -> None:
        self._package = package
        self._places = cache(self._read)

    def above(self, slide: str) -> dict[str, Box]:
        """The places for a slide's placeholders, by index and by type."""
        layouts = self._package.linked(slide, "slideLayout")
        return self._places(layouts[0]) if layouts else {}

    def _read(self, name: str) -> dict[str, Box]:
        masters = self._package.linked(name, "slideMaster")
        inherited = self._places(masters[0]) if masters else {}
        places = dict(inherited)
        for shape in find(self._package.xml(name), "sp"):
            for holder in find(shape, "ph"):
                kind = holder.get("type", "body")
                if box := _place(shape, {}) or inherited.get(kind):
                    places |= {kind: box, holder.get("idx", kind): box}
        return places


def _mend(tree: Element, package: Package, name: str, templates: _Templates) -> None:
    for paragraph in find(tree, "p"):
        _mend_runs(paragraph.findall("{*}r"))
    links = package.links(name)
    for frame in find(tree, "graphicFrame"):
        for chart in find(frame, "chart"):
            lines = chart_lines(package.xml(links.get(value_of(chart, "id"), "")))
            frame[:] = frame.findall("{*}xfrm")
            frame.tag = frame.tag.replace("graphicFrame", "sp")
            _fill(frame, tree, lines)
    _sort(tree, templates.above(name))
    for holder in find(tree, "ph"):
        if holder.get("type") in ("ftr", "dt"):  # which anydoc leaves out
            holder.getparent().remove(holder)
    tree.insert(0, _fill(add(tree, "sp"), tree, [NEW_SLIDE]))
    for part in package.linked(name, "comments"):
        root = package.xml(part)
        for text in [*(each.text or "" for each in find(root, "text")), *paragraphs_of(root)]:
            _fill(add(tree, "sp"), tree, [comment(text)])


def _mend_runs(runs: list[Element]) -> None:
    def is_raised(run: Element) -> bool:
        return bool(re.match("[1-9]", value_of(run.find("{*}rPr"), "baseline")))

    for run in runs:
        for piece in run.iterfind("{*}t"):
            font, symbols = (
                value_of(run.find(f"*/{{*}}{n}"), "typeface") for n in ("latin", "sym")
            )
            text = piece.text or ""
            if is_symbolic(font):
                piece.text = in_font(text, font)
            elif is_symbolic(symbols):
                piece.text = "".join(in_font(c, symbols) if c >= "\uf000" else c for c in text)
    for are_raised, group in groupby(runs, is_raised):
        pieces = [piece for run in group for piece in run.iterfind("{*}t")]
        if are_raised and pieces:
            raised = "".join(piece.text or "" for piece in pieces)
            pieces[0].text = power_mark(raised) + (pieces[0].text or "")


def _fill(shape: Element, tree: Element, lines: list[str]) -> Element:
    """Give a shape one paragraph of these lines."""
    drawing = tree.makeelement(tree.tag.replace("presentationml", "drawingml"))
    paragraph = add(add(shape, "txBody"), "p", like=drawing)
    for line in filter(None, lines):
        add(paragraph, "r/t", line)
        add(paragraph, "br")
    return shape


def _sort(group: Element, inherited: dict[str, Box]) -> None:
    """Put a group's shapes in order: the title, those with text as they are read, and the rest."""
    shapes = [each for each in group if name_of(each) in _SHAPES]
    first, placed, last = [], [], []
    for shape in shapes:
        group.remove(shape)
        if name_of(shape) == "grpSp":
            _sort(shape, inherited)
        if any(each.get("hidden") in ("1", "true") for each in find(shape, "cNvPr")[:1]):
            continue
        kinds = {holder.get("type") for holder in find(shape, "ph")}
        if kinds & {"title", "ctrTitle"}:
            first.append(shape)
        elif find(shape, "t", "relIds") and (box := _place(shape, inherited)):
            placed.append((box, shape))
        else:
            last.append(shape)
    group.extend([*first, *in_reading_order(placed), *last])


def _place(shape: Element, inherited: dict[str, Box]) -> Box | None:
    for frame in find(shape, "xfrm")[:1]:
        corner, size = frame.find("{*}off"), frame.find("{*}ext")
        if corner is not None and size is not None:
            x, y = float(corner.get("x", 0)), float(corner.get("y", 0))
            return Box(x, y, x + float(size.get("cx", 0)), y + float(size.get("cy", 0)))
    for holder in find(shape, "ph"):
        return inherited.get(holder.get("idx")) or inherited.get(holder.get("type", "body"))
    return None
