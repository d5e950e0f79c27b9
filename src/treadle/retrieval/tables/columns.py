"""Tells whether a column holds numbers, dates or text, from how people spell its cells."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from decimal import Decimal
from functools import lru_cache
from itertools import islice
from typing import Literal

from treadle.retrieval.tables.exact_sql import LONG, Cell

_SAMPLE = 200  # distinct cells, which are enough to see that a column is text
_MISSING = re.compile(r"[-–—.?*\s]*|#?n[/.]?a\.?|nan|null|none|\\n", re.IGNORECASE)
_CURRENCY = r"[A-Z]{0,2}[$¢-¥\u20a0-\u20c0]"
_PLAIN = re.compile(r"-?(?:0|[1-9]\d{0,12})(\.\d\d?)?")
_CODE = re.compile(r"0\d+|\d{19,}")
_SIGN_OR_MARK = re.compile(r"-\d+$|\d+[.,]\d+$")
_AMOUNT = re.compile(
    rf"""(?P<before>[-−–+(]?)\ ?(?P<prefix>{_CURRENCY}|[A-Z]{{3}}\ )?\ ?(?P<inside>[-−–(]?)
    (?P<digits>[.,]?\d(?:[\d.,'’]|\ (?=\d))*)(?P<power>[eE][-+]\d\d?)?(?P<close>\)?)
    (?P<suffix>\ ?(?:%|{_CURRENCY})|\ [^\W\d]{{1,4}}\.?)?(?P<after>[-)]?)""",
    re.VERBOSE,
)
_DIGITS = {
    point: re.compile(
        rf"(0|[1-9]\d*|[1-9]\d{{0,2}}([{group} '’])(?:\d{{2,3}}\2)*\d{{3}}|)(?:[{point}](\d+))?"
    )
    for point, group in (".,", ",.")
}
_MOMENT = re.compile(
    r"(?P<day>.{5,30}?)(?:(?:T|,? )(?P<time>\d\d?:\d\d(?::\d\d)?)(?P<fraction>\.\d+)?"
    r" ?(?P<half>[AP]M)? ?(?:Z|UTC|[-+]\d\d:?\d\d)?)?",
    re.IGNORECASE,
)
_NUMERIC_DAY = re.compile(r"(\d\d?)([-/.])(\d\d?)\2(\d{4})|(\d\d?)([-/])(\d\d?)\6(\d\d)")
_DOTTED_DAY = re.compile(r"(\d\d)(\.)(\d\d)\.(\d\d)")
_NAMED_DAYS = [
    f"{weekday}{order.replace('M', month)} {year}"
    for weekday in ("", "%a ", "%A ")
    for order in ("%d M", "M %d")
    for month in ("%b", "%B")
    for year in ("%Y", "%y")
]

Kind = Literal["number", "date", "text"]
_Values = dict[str, Cell]


@dataclass
class Spellings:
    """What a column's cells are under each way of reading them that fits best.

    Numbers are read with a decimal "." or ","; dates with the "day" or the "month" first.
    """

    kind: Kind
    ways: dict[str, _Values] = field(default_factory=dict)
    units: list[str] = field(default_factory=list)

    @property
    def proven(self) -> str | None:
        """The way of reading, if the cells allow only one."""
        return next(iter(self.ways)) if len(self.ways) == 1 else None


def is_missing(cell: str) -> bool:
    """Whether a cell among numbers or dates only marks that there is none."""
    return bool(_MISSING.fullmatch(cell))


def has_digit(cell: str) -> bool:
    """Whether `cell` has a digit of any script."""
    return any(map(str.isdecimal, cell))


def spellings(counts: Mapping[str, int]) -> Spellings:
    """How a column with these counts of cells can be read. Half of them decide its kind."""
    cells = {cell: count for cell, count in counts.items() if not is_missing(cell)}
    sample = list(islice(filter(has_digit, cells), _SAMPLE))
    if ways := _best(cells, sample, _date, ("day", "month")):
        return Spellings("date", ways)
    is_code = any(map(_CODE.fullmatch, cells)) and not any(map(_SIGN_OR_MARK.match, cells))
    if is_code or not (ways := _best(cells, sample, _number, (".", ","))):
        return Spellings("text")
    units = Counter(map(_unit, next(iter(ways.values()))))
    del units[""]
    if len(units) > 1 and not all(re.fullmatch(rf"%|{_CURRENCY}|[A-Z]{{3}}", u) for u in units):
        return Spellings("text")
    return Spellings("number", ways, list(units))


def _best(
    cells: dict[str, int],
    sample: list[str],
    read: Callable[[str, str], Cell],
    ways: tuple[str, str],
) -> dict[str, _Values]:
    if all(read(cell, way) is None for cell in sample for way in ways):
        return {}
    found: dict[str, _Values] = {}
    most = 0
    for way in ways:
        values: _Values = {}
        failed, allowed = 0, sum(cells.values()) - most
        for cell, count in cells.items():
            if (value := read(cell, way)) is not None:
                values[cell] = value
            elif (failed := failed + count) > allowed:
                break
        else:
            fitting = sum(cells.values()) - failed
            found = {way: values} | (found if fitting == most else {})
            most = fitting
    return found if 2 * most >= sum(cells.values()) else {}


def _number(cell: str, point: str) -> Cell:
    if (plain := _PLAIN.fullmatch(cell)) and (point == "." or not plain[1]):
        return float(cell) if plain[1] else int(cell)
    if len(cell) > 60 or not (found := _AMOUNT.fullmatch(cell)):
        return None
    signs = "".join(found.group("before", "inside", "close", "after"))
    digits = _DIGITS[point].fullmatch(found["digits"])
    if not digits or signs not in ("", "+", "-", "−", "–", "()"):
        return None
    whole = re.sub(r"\D", "", digits[1]) or "0"
    sign = "" if signs in ("", "+") else "-"
    value = Decimal(f"{sign}{whole}.{digits[3] or ''}{found['power'] or ''}")
    if abs(value) < 2**63 and value == int(value):
        return int(value)
    is_kept = abs(value) < LONG or (Decimal(repr(float(value))) == value and not cell.isdecimal())
    return float(value) if is_kept else None


def _unit(cell: str) -> str:
    found = None if _PLAIN.fullmatch(cell) else _AMOUNT.fullmatch(cell)
    return ((found["prefix"] or "") + (found["suffix"] or "")).strip() if found else ""


def _date(cell: str, first: str) -> Cell:
    """In ISO's spelling, with the time as written: an offset from UTC is dropped."""
    if not (found := _MOMENT.fullmatch(cell)) or not (day := _day(found["day"], first)):
        return None
    if not found["time"]:
        return day
    hour, minute, second, *_ = *map(int, found["time"].split(":")), 0
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"].upper() == "PM")
    time = f" {hour:02}:{minute:02}:{second:02}{(found['fraction'] or '').rstrip('.0')}"
    return day + time.removesuffix(" 00:00:00") if hour < 24 and minute < 60 else None


@lru_cache(maxsize=50_000)
def _day(text: str, first: str) -> str | None:
    if found := re.fullmatch(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)", text):
        text, formats = " ".join(found.group(1, 3, 4)), ["%Y %m %d"]
    elif found := _NUMERIC_DAY.fullmatch(text) or _DOTTED_DAY.fullmatch(text):
        one, _, other, year = filter(None, found.groups())
        text = f"{one} {other} {year}" if first == "day" else f"{other} {one} {year}"
        formats = ["%d %m %Y", "%d %m %y"]
    elif re.search(r"[A-Za-z]{3}", text) and len(re.findall(r"\d+", text)) == 2:
        text = re.sub(r"(?<=\d)(st|nd|rd|th)\b|(?<=Sep)t\b", "", text)
        text, formats = " ".join(re.split(r"[-/., ]+", text)), _NAMED_DAYS
    else:
        return None
    for format_ in formats:
        with suppress(ValueError):
            return datetime.strptime(text, format_).date().isoformat()
    return None
