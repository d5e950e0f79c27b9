"""Describes a table to a model that is to query it, in few tokens."""

import re
from itertools import islice

from treadle.retrieval.tables.sql_text import quoted, tidy
from treadle.retrieval.tables.table_data import Column, TableData

MAX_COLUMNS = 30
_FEW_VALUES, _MOST_MENTIONED, _LONGEST_VALUE, _LONGEST_LIST = 8, 5, 60, 160
_WORD = re.compile(r"[^\W_]+")


def schema(name: str, table: TableData, question: str) -> str:
    """A line for the table and for each column; of a wide one, those that `question` bears on."""
    asked = tidy(question).casefold()
    words = set(_WORD.findall(asked))
    mentioned = {column.name: _mentioned(column, asked, words) for column in table.columns}

    def bearing(column: Column) -> float:
        parts = _WORD.findall(column.name)
        shared = sum(part in words or f"{part}s" in words for part in parts)
        return shared / max(len(parts), 1) + bool(mentioned[column.name])

    first, rest = table.columns[:3], sorted(table.columns[3:], key=bearing, reverse=True)
    shown = {column.name for column in (first + rest)[:MAX_COLUMNS]}
    lines = [f"Table {name} ({table.count} rows):"]
    lines += [
        _line(each, mentioned[each.name], table.count)
        for each in table.columns
        if each.name in shown
    ]
    if hidden := len(table.columns) - len(shown):
        lines.append(f"and {hidden} more columns")
    return "\n".join(lines)


def _mentioned(column: Column, asked: str, words: set[str]) -> list[str]:
    """The values that the question has whole, or else those that have a rare word of it."""
    if column.kind != "text" or not words:
        return []
    whole, partly = [], {word: list[str]() for word in words if len(word) > 3}
    for value in column.values:
        if len(value) <= _LONGEST_VALUE:
            parts = _WORD.findall(folded := value.casefold())
            # Some scripts put no spaces between words.
            if folded in asked and parts and (words.issuperset(parts) or not folded.isascii()):
                whole.append(value)
            for word in partly.keys() & parts:
                partly[word].append(value)
    rare = (value for word in sorted(partly) if len(partly[word]) <= 3 for value in partly[word])
    return list(islice(sorted(whole, key=len, reverse=True) or rare, _MOST_MENTIONED))


def _line(column: Column, mentioned: list[str], rows: int) -> str:
    line = f"{column.name} {column.kind}"
    if column.kind == "number":
        return f"{line} ({column.unit})" if column.unit else line
    if column.kind == "date":
        return f"{line} {' to '.join(map(_quoted, column.values))}".rstrip()
    values = _distinct(column.values[: 4 * _FEW_VALUES])
    room = _LONGEST_LIST if len(values) < rows else _LONGEST_VALUE // 2  # categories get more
    if len(values) <= _FEW_VALUES and sum(map(len, values)) <= room:
        return f"{line}: {', '.join(map(_quoted, values)) or 'empty'}"
    return f"{line}, e.g. {', '.join(map(_quoted, _distinct(tuple(mentioned)) or values[:1]))}"


def _distinct(values: tuple[str, ...]) -> list[str]:
    first: dict[str, str] = {}
    for value in values:
        first.setdefault(value.casefold(), value)
    return list(first.values())


def _quoted(value: str) -> str:
    cut = value if len(value) <= _LONGEST_VALUE else f"{value[: _LONGEST_VALUE // 2]}…"
    return quoted(cut)
