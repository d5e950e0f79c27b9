"""`Structure` tells under which headings, and in which table, a span of a document lies."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from textwrap import shorten

BETWEEN_HEADINGS = " > "
CODE_BLOCK = r"^[ \t]*(?P<fence>`{3,}|~{3,})[^`\n]*\n(?s:.*?)(?:^[ \t]*(?P=fence)[`~]*[ \t]*$|\Z)"
_HEADING_OR_CODE = re.compile(rf"{CODE_BLOCK}|^(#{{1,6}}) +(\S.*)", re.MULTILINE)
_MARKDOWN_TABLE = re.compile(r"^(?=.*\|)(.+)\n(?=.*-)[-:| ]+\n((?:(?=.*\|).+\n?)+)", re.MULTILINE)
_WRITTEN_TABLE = re.compile(
    r"^(?=.* \| )(?:.+ \| )([^|\n]+)\n(?=(?:.+\n){0,4}?.*\1: )(?:.+\n?)+", re.MULTILINE
)
_NUMBERED_CAPTION = re.compile(r"\W*Tab\w*\.? [\w.]*\w[:.] .+?(?=\. |$)", re.IGNORECASE)
_MOST_HEADINGS, _LONGEST_NOTE, _LOOK_AROUND = 2, 160, 1000  # the last two in characters

_Path = tuple[tuple[int, str], ...]


@dataclass(frozen=True)
class _Table:
    start: int
    end: int
    caption: list[str]
    header: str = ""  # unless each row names its columns


class Structure:
    """The headings and tables of `text`, which has a `title` and starts under `headings`."""

    def __init__(self, text: str, title: str = "", headings: str = "") -> None:
        self._text, self._title = text, title
        self._starts = [-1]
        self._paths: list[_Path] = [
            tuple(enumerate(filter(None, headings.split(BETWEEN_HEADINGS)), 1))
        ]
        for start, level, words in headings_in(text):
            above = (heading for heading in self._paths[-1] if heading[0] < level)
            self._starts.append(start)
            self._paths.append((*above, (level, _short(words.rstrip("# ")))))
        self._tables = [
            _Table(found.start(), found.end(), _caption(text, *found.span()), found[1])
            for found in _MARKDOWN_TABLE.finditer(text)
        ] or [
            _Table(found.start(), found.end(), _caption(text, *found.span()))
            for found in _WRITTEN_TABLE.finditer(text)
        ]

    def around(self, start: int, end: int) -> dict[str, str]:
        """The `headings`, `table_caption` and `table_header` that a span doesn't itself show."""
        first = self._paths[bisect_left(self._starts, start) - 1]
        middle = self._paths[bisect_right(self._starts, (start + end) // 2) - 1]
        notes = {"headings": self._joined(tuple(each for each in first if each in middle))}
        shown = self._text[start:end]
        for table in self._tables_in(start, end)[:1]:
            notes["table_caption"] = " ".join(line for line in table.caption if line not in shown)
            notes["table_header"] = table.header if table.start < start else ""
        return {key: note for key, note in notes.items() if note}

    def longest_within(self, start: int, end: int) -> str:
        """The most that `around` says of any span between `start` and `end`."""
        paths = self._paths[bisect_left(self._starts, start) - 1 : bisect_left(self._starts, end)]
        tables = (" ".join([*table.caption, table.header]) for table in self._tables_in(start, end))
        return (
            f"{max(map(self._joined, paths), key=len)} {max(tables, key=len, default='')}".strip()
        )

    def _tables_in(self, start: int, end: int) -> list[_Table]:
        first = bisect_right(self._tables, start, key=lambda table: table.end)
        return self._tables[first : bisect_left(self._tables, end, key=lambda table: table.start)]

    def _joined(self, path: _Path) -> str:
        names = dict.fromkeys(name for _, name in path if name not in self._title)
        return BETWEEN_HEADINGS.join(list(names)[-_MOST_HEADINGS:])


def headings_in(text: str) -> Iterator[tuple[int, int, str]]:
    """The offset, level and words of each Markdown heading."""
    for found in _HEADING_OR_CODE.finditer(text):
        if found[2]:
            yield found.start(), len(found[2]), found[3].strip()


def _caption(text: str, start: int, end: int) -> list[str]:
    """What introduces the table at `start:end`, and the lines that stand right on top of it."""
    *earlier, on_top = text[max(start - _LOOK_AROUND, 0) : start].split("\n\n")
    before = " ".join(earlier[-1].split()) if earlier else ""
    after = " ".join(text[end : end + _LOOK_AROUND].strip().partition("\n\n")[0].split())
    lines = [line for line in on_top.splitlines()[-2:] if not line.startswith("#")]
    if numbered := _NUMBERED_CAPTION.match(before) or _NUMBERED_CAPTION.match(after):
        lines.insert(0, numbered[0])
    elif before.endswith(":"):
        lines.insert(0, before.rpartition(". ")[2])
    elif len(before) <= _LONGEST_NOTE and not re.search(r"^#|\.$| \| ", before):
        lines.insert(0, before)
    return list(filter(None, map(_short, lines)))


def _short(note: str) -> str:
    return shorten(note[:_LOOK_AROUND], _LONGEST_NOTE, placeholder="")
