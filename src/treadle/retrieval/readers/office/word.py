"""Reads `.docx` files, with their tracked changes accepted."""

import re
from itertools import groupby

from treadle.retrieval.readers.office.charts import chart_lines
from treadle.retrieval.readers.office.model import whole_document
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
from treadle.retrieval.readers.parts import Part, UnreadableFile, comment, power_mark

_MISREAD = re.compile(
    rb"superscript|vanish|Symbol|Wingdings|sym |noBreakHyphen|commentReference|ffData|ruby|"
    rb"textpath|chart |altChunk|rStyle"
)


def read_docx(data: bytes) -> list[Part]:
    """The body with its comments, then the notes, headers and footers."""
    package = Package(data)
    main = package.main()
    mender = _Mender(package, main)
    for name in [main, *package.linked(main, "footnotes", "endnotes")]:
        if _MISREAD.search(package.read(name)):
            mender.mend(package.edit(name), name)
    margins = []
    for name in package.linked(main, "header", "footer"):
        mender.mend(root := package.xml(name), name)
        for gap in find(root, "tab", "ptab", "br"):
            _write(gap, " ")
        margins += [" ".join(text.split()) for text in paragraphs_of(root)]
    return whole_document(package.saved(), (text for text in margins if not text.isdigit()))


class _Mender:
    """Rewrites as plain text what a person sees and anydoc doesn't, and removes what is hidden."""

    def __init__(self, package: Package, main: str) -> None:
        self._package, self._main = package, main
        self._comments = {
            value_of(each, "id"): comment(" ".join(paragraphs_of(each)), value_of(each, "author"))
            for name in package.linked(main, "comments")
            for each in find(package.xml(name), "comment")
        }
        self._styles: dict[str, Element] | None = None

    def mend(self, root: Element, name: str) -> None:
        for paragraph in find(root, "p"):
            self._mend_runs(paragraph.xpath("*[local-name()='r'] | */*[local-name()='r']"))
        for each in find(root, "sym"):
            _write(
                each, in_font(chr(int(value_of(each, "char") or "20", 16)), value_of(each, "font"))
            )
        for each in find(root, "noBreakHyphen"):
            _write(each, "-")
        for each in find(root, "commentReference"):
            _write(each, self._comments.get(value_of(each, "id"), ""))
        for each in find(root, "ruby"):
            _write(each, "".join(t.text or "" for t in each.iterfind("{*}rubyBase//{*}t")))
        for each in find(root, "ffData"):
            _say_before(each, _answer(each))
        for each in find(root, "textpath"):  # WordArt, and watermarks
            _say_before(each, value_of(each, "string"))
        links = self._package.links(name)
        for each in find(root, "chart"):
            chart = self._package.xml(links.get(value_of(each, "id"), ""))
            _say_before(each, *chart_lines(chart))
            each.getparent().remove(each)
        for each in find(root, "altChunk"):
            self._insert(each, links.get(value_of(each, "id"), ""))

    def _mend_runs(self, runs: list[Element]) -> None:
        for run in runs:
            hidden, font = (
                self._property(run, "vanish"),
                value_of(self._property(run, "rFonts"), "ascii"),
            )
            if hidden is not None and value_of(hidden, "val") not in ("0", "false", "off"):
                run[:] = run.findall("{*}fldChar")
            elif is_symbolic(font):
                for piece in run.iterfind("{*}t"):
                    piece.text = in_font(piece.text or "", font)
        for place, group in groupby(
            runs, lambda run: value_of(self._property(run, "vertAlign"), "val")
        ):
            pieces = [piece for run in group for piece in run.iterfind("{*}t")]
            if place == "superscript" and pieces:
                raised = "".join(piece.text or "" for piece in pieces)
                pieces[0].text = power_mark(raised) + (pieces[0].text or "")

    def _property(self, run: Element, name: str) -> Element | None:
        """A property of a run, its own or its character style's."""
        if not len(run) or name_of(run[0]) != "rPr":
            return None
        own, style = run[0].find(f"{{*}}{name}"), run[0].find("{*}rStyle")
        if own is not None or style is None:
            return own
        if self._styles is None:
            parts = map(self._package.xml, self._package.linked(self._main, "styles"))
            self._styles = {value_of(s, "styleId"): s for p in parts for s in find(p, "style")}
        found = self._styles.get(value_of(style, "val"))
        return None if found is None else found.find(f"{{*}}rPr/{{*}}{name}")

    def _insert(self, place: Element, name: str) -> None:
        """Put in the text of a whole file, such as a web page, that Word shows at this place."""
        from treadle.retrieval.readers.content import parse_inner

        place.tag = place.tag.replace("altChunk", "customXml")
        try:
            parts = parse_inner(name, self._package.read(name))
        except UnreadableFile as error:
            raise UnreadableFile(f"has an inserted file that {error}; save it from Word") from error
        for part in parts:
            for paragraph in part.text.split("\n\n"):
                _add_lines(add(place, "p/r"), paragraph.splitlines())


def _write(element: Element, text: str) -> None:
    """Turn an element of a run into plain text."""
    element.clear()
    element.tag, element.text = element.tag.removesuffix(name_of(element)) + "t", text


def _say_before(inner: Element, *lines: str) -> None:
    """Put text ahead of the run that holds `inner`."""
    for run in list(inner.iterancestors("{*}r"))[:1]:
        run.addprevious(said := run.makeelement(run.tag))
        _add_lines(said, [line for line in lines if line])


def _add_lines(run: Element, lines: list[str]) -> None:
    for line in lines:
        add(run, "t", line if len(lines) > 1 else f"{line} ")
        if len(lines) > 1:
            add(run, "br")


def _answer(field: Element) -> str:
    """What a form's check box or list shows."""
    chosen = find(field, "checked", "result") or find(field, "default")
    value = (value_of(chosen[0], "val") or "1") if chosen else "0"
    if find(field, "checkBox"):
        return "☐" if value in ("0", "false", "off") else "☒"
    entries = [value_of(each, "val") for each in find(field, "listEntry")]
    return "".join(entries[int(value) :][:1]) if entries else ""
