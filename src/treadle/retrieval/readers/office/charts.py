"""Writes the figures that a chart shows as a table."""

from openpyxl.styles.numbers import is_date_format
from openpyxl.utils.datetime import from_excel

from treadle.retrieval.readers.office.package import Element, find, paragraphs_of, value_of
from treadle.retrieval.readers.sheets.number_formats import shown
from treadle.retrieval.readers.tables.writing import labelled_text


def chart_lines(chart: Element) -> list[str]:
    """The titles of a chart and its axes, and then a line for each category."""
    lines = [" ".join(paragraphs_of(title)) for title in find(chart, "title")]
    names, rows = [""], dict[tuple[int, str], dict[int, str]]()
    for column, series in enumerate(find(chart, "ser"), 1):
        names.append("".join(each.text or "" for each in series.iterfind("{*}tx//{*}v")))
        categories = _points(series, "cat", "xVal")
        for at, value in _points(series, "val", "yVal").items():
            rows.setdefault((at, categories.get(at, "")), {})[column] = value
    body = [
        [category, *(values.get(column, "") for column in range(1, len(names)))]
        for (_, category), values in sorted(rows.items())
    ]
    return [*lines, *labelled_text([names, *body]).splitlines()]


def _points(series: Element, *names: str) -> dict[int, str]:
    """A series' values by their places, of which some may be left out."""
    points: dict[int, str] = {}
    for holder in find(series, *names):
        pattern = holder.findtext(".//{*}formatCode")
        for level in find(holder, "lvl") or [holder]:  # the narrowest categories come first
            texts = {
                int(value_of(point, "idx") or 0): _shown(point.findtext("{*}v") or "", pattern)
                for point in find(level, "pt")
            }
            group = ""
            for at in sorted(points):
                group = texts.get(at, group)
                points[at] = f"{group} {points[at]}".strip()
            points = points or texts
    return points


def _shown(text: str, pattern: str | None) -> str:
    try:
        value = float(text)
    except ValueError:
        return text
    if pattern is None:
        return text
    return shown(from_excel(value) if is_date_format(pattern) else value, pattern)
