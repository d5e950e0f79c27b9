"""Rewrites a query so that SQLite does what its writer meant, or refuses it with the reason.

Left alone, SQLite divides whole numbers without a remainder, takes a quoted unknown name for a
string, casts a word to 0, and finds that no number equals a string.
"""

import re
import unicodedata
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from treadle.retrieval.tables.exact_sql import OPERATORS
from treadle.support.errors import InputError

MAX_LENGTH, MAX_DEPTH = 10_000, 20

_RESERVED = """
    add all alter and as asc autoincrement between by case cast check collate commit constraint
    create cross current_date current_time current_timestamp default deferrable delete desc distinct
    drop else end escape except exists false foreign from full glob group having in index indexed
    inner insert intersect into is isnull join left like limit natural not nothing notnull null
    offset on or order outer over primary raise recursive references returning right select set
    table then to transaction true union unique update using values when where with
"""
_KEYWORDS = frozenset(_RESERVED.split())
_VALUES = ("null", "true", "false", "current_date")
_TOKEN = re.compile(
    r"""--[^\n]*|/\*.*?\*/|'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`|\[[^\]]*\]"""
    r"|(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?(?!\w)|[\w\x80-\U0010ffff]+|[<>!=]=|<>|\|\||\S",
    re.DOTALL | re.IGNORECASE,
)
_PLAINER = {
    **str.maketrans("‘’“”", "''\"\"", "\0\u00ad\u200b\ufeff"),
    **{code + 0xFEE0: code for code in range(0x21, 0x7F)},  # full-width forms
}
_ORDERINGS = ("<", "<=", ">", ">=", "between")
_COMPARISONS = (*_ORDERINGS, "=", "==", "!=", "<>", "in", "like")
_SPELLINGS = {
    "number": (r"-?\d+(\.\d+)?", "1234.5"),
    "date": (r"\d{4}-\d\d(-\d\d( \d\d:\d\d(:[\d.]+)?)?)?", "'2024-12-31'"),
}


def tidy(text: str) -> str:
    """Text without stray spaces, and with accents, quotes and wide letters spelled one way."""
    if not (text.isascii() and text.isprintable()):
        text = unicodedata.normalize("NFC", text.translate(_PLAINER))
    return " ".join(text.split())


def quoted(text: str) -> str:
    """`text` as a string in SQL."""
    return "'" + text.replace("'", "''") + "'"


def sql_name(label: str, kind: str, taken: Container[str]) -> str:
    """A name for a table or column that needs no quotes, and is not `taken`."""
    spelled = tidy(label).lower().replace("%", " pct ").replace("#", " no ")
    letters = (c if unicodedata.category(c)[0] in "LMN" else " " for c in spelled[:200])
    name = "_".join("".join(letters).split())[:40].rstrip("_") or kind
    if name[0].isdigit() or name.startswith(("sqlite_", "pragma_")):
        name = f"{kind[0]}_{name}"
    name += "_" * (name in _KEYWORDS)
    unique, number = name, 1
    while unique in taken:
        unique = f"{name.rstrip('_')}_{(number := number + 1)}"
    return unique


@dataclass(frozen=True)
class _Term:
    """A token, or an expression of several. `inner` has the terms between its brackets."""

    text: str
    is_value: bool = False
    inner: "list[_Term]" = field(default_factory=list)

    @property
    def word(self) -> str:
        return self.text.lower()


class Query:
    """One SELECT: `sql` as it was written, and the `sources` that it names after FROM."""

    def __init__(self, sql: str) -> None:
        if not isinstance(sql, str) or len(sql) > MAX_LENGTH:
            raise InputError(f"A query is a string of at most {MAX_LENGTH:,} characters.")
        if re.search("[\0\ud800-\udfff]", sql):
            raise InputError("The query has a character that is not text.")
        self.sql = re.sub(r"\A```(?i:sql\w*)?|```\Z", "", sql.strip()).strip().rstrip("; \n")
        self._tokens, self._plain, end = [], "", 0
        for found in _TOKEN.finditer(self.sql):
            if (token := found[0]) in ("'", '"', "`", "["):
                raise InputError(f"The query has a {token} that is not closed.")
            if token[0] in '"[':  # a name in backticks is never taken for a string
                token = "`" + token[1:-1].replace('""', '"').replace("`", "``") + "`"
            if not token.startswith(("--", "/*")):
                self._tokens.append(token)
                self._plain += " " * (found.start() > end) + token
                end = found.end()
        if self._tokens[-1:] == [";"]:
            self._plain = self._plain[: -len(self._tokens.pop())]
        words = [token.strip("`").lower() for token in self._tokens]
        if words[:1] not in (["select"], ["with"]) or ";" in self._tokens:
            raise InputError("Tables can only be read. Write one SELECT statement.")
        start = words.index("from") if "from" in words else len(words)
        self.sources = {b for a, b in pairwise(words[start:]) if a in ("from", "join", ",", "(")}

    def rewritten(self, kinds: Mapping[str, str]) -> tuple[str, str]:
        """The query with names quoted strictly, and that with exact operators too.

        `kinds` says of a column that it holds a "number", a "date" or "text".
        """
        return self._plain, _joined(_terms(iter(self._tokens), "", 0, kinds))

    def with_ties_broken(self) -> "list[Query]":
        """If it keeps the first rows of a ranking, the query with ties settled each way."""
        words = [term.word for term in _terms(iter(self._tokens), "", 0, {})]
        if "order" not in words or words[-2:-1] != ["limit"]:
            return []
        ranking, _, limit = self._plain.rpartition(self._tokens[-2])
        return [Query(f"{ranking}, 1 {way} LIMIT {limit}") for way in ("ASC", "DESC")]


def _joined(terms: list[_Term]) -> str:
    return " ".join(term.text for term in terms)


def _terms(tokens: Iterator[str], closer: str, depth: int, kinds: Mapping[str, str]) -> list[_Term]:
    """The terms up to `closer`, with each arithmetic expression made one."""
    if depth > MAX_DEPTH:
        raise InputError(f"A query nests at most {MAX_DEPTH} brackets.")
    terms: list[_Term] = []
    for token in tokens:
        word = token.lower()
        if word == closer:
            break
        if token == ")":
            raise InputError("The query has a ) too many, or a CASE with no END.")
        if token == "(":
            term = _bracketed(terms, _terms(tokens, ")", depth + 1, kinds))
        elif word == "case":
            term = _Term(f"CASE {_joined(_terms(tokens, 'end', depth + 1, kinds))} END", True)
        else:
            is_name = word not in _KEYWORDS and re.match(r"[\w'`\x80-\U0010ffff]|\.\d", token)
            term = _Term(token, bool(is_name) or word in _VALUES)
        terms.append(term)
        # These bind tighter than any operator: a.b, a COLLATE b, f() OVER (), f() FILTER ().
        if len(terms) > 2 and terms[-2].word in (".", "collate", "over") and terms[-3].is_value:
            terms[-3:] = [_Term(_joined(terms[-3:]), True)]
        elif len(terms) > 1 and term.word.startswith("filter(where "):
            terms[-2:] = [_Term(_joined(terms[-2:]), True)]
    else:
        if closer:
            raise InputError(f"The query lacks a closing {closer.upper()}.")
    terms = _signed(terms)
    for operators in (["||"], ["*", "/", "%"], ["+", "-"]):
        terms = _operated(terms, operators)
    return _compared(terms, kinds)


def _bracketed(before: list[_Term], inner: list[_Term]) -> _Term:
    """The brackets, as one term with the function's name if that is the last of `before`."""
    name = before[-1].word if before else ""
    if name == "in":
        inner = [_tidied(term) for term in inner]
    if name == "cast" and len(inner) > 2 and inner[-2].word == "as":
        before.pop()
        value, kind = _joined(inner[:-2]), inner[-1].word
        if re.match("real|float|double|dec|num", kind):
            return _Term(f"CAST(_number({value}) AS NUMERIC)", True)
        if "int" in kind:
            return _Term(f"CAST(_number({value}) AS INTEGER)", True)
        if kind in ("date", "datetime", "timestamp"):
            return _Term(f"{'date' if kind == 'date' else 'datetime'}({value})", True)
        return _Term(f"CAST({_joined(inner)})", True)
    is_call = name in ("exists", "cast") or (name.isidentifier() and before[-1].is_value)
    return _Term(f"{before.pop().text if is_call else ''}({_joined(inner)})", True, inner)


def _signed(terms: list[_Term]) -> list[_Term]:
    done: list[_Term] = []
    for term in terms:
        while term.is_value and done and done[-1].text in ("+", "-"):
            if len(done) > 1 and done[-2].is_value:
                break
            is_literal = re.fullmatch(r"[\d.]+", term.text)
            sign = done.pop().text
            text = sign + term.text if is_literal else f"{OPERATORS[sign]}(0, {term.text})"
            term = _Term(text, True)
        done.append(term)
    return done


def _operated(terms: list[_Term], operators: list[str]) -> list[_Term]:
    done: list[_Term] = []
    for term in terms:
        done.append(term)
        if len(done) > 2 and term.is_value and done[-2].text in operators and done[-3].is_value:
            function = OPERATORS.get(done[-2].text)
            text = f"{function}({done[-3].text}, {term.text})" if function else _joined(done[-3:])
            done[-3:] = [_Term(text, True)]
    return done


def _is_string(term: _Term) -> bool:
    return bool(re.fullmatch(r"'(?:[^']|'')*'", term.text))


def _tidied(term: _Term) -> _Term:
    if not _is_string(term):
        return term
    return _Term(quoted(tidy(term.text[1:-1].replace("''", "'"))), True)


def _compared(terms: list[_Term], kinds: Mapping[str, str]) -> list[_Term]:
    """`terms`, with both sides of each comparison of one kind."""
    for at, term in enumerate(terms[1:-1], 1):
        left_at = at - 1 - (at > 1 and terms[at - 1].word == "not")
        if term.word not in _COMPARISONS or not terms[left_at].is_value:
            continue
        left, right = terms[left_at], _tidied(terms[at + 1])
        values = right.inner if term.word == "in" else [right]
        values = values + terms[at + 3 : at + 4] * (term.word == "between")
        column = left.word.rpartition(" . ")[2].strip("`")
        terms[at + 1] = right
        if term.word == "like":
            continue
        if kinds.get(column) in _SPELLINGS:
            _check_values(column, kinds[column], values)
            lengths = {len(v.text) - 2 if _is_string(v) else 0 for v in values if v.is_value}
            if kinds[column] == "date" and lengths in ({7}, {10}):  # all of that month or day
                terms[left_at] = _Term(f"substr({left.text}, 1, {lengths.pop()})", True)
        elif kinds.get(column) and term.word in _ORDERINGS and re.match(r"-?\d", right.text):
            terms[left_at] = _Term(f"_number({left.text})", True)
        elif re.match(
            r"strftime\('%\w' ,|(year|month|day|sum|avg|count|round|_[a-z]+)\(", left.word
        ):
            # A cast makes SQLite take '03' and 3 for the same.
            terms[left_at] = _Term(f"CAST({left.text} AS NUMERIC)", True)
        elif left.word.startswith(("lower(", "upper(", "trim(")):
            terms[left_at] = _Term(f"{left.text} COLLATE folded", True)
    return terms


def _check_values(column: str, kind: str, values: list[_Term]) -> None:
    pattern, example = _SPELLINGS[kind]
    if values and values[0].word in ("select", "with"):
        return
    for value in values:
        is_literal = _is_string(value) or (kind == "date" and value.text.isdecimal())
        if is_literal and not re.fullmatch(pattern, value.text.strip("'")):
            raise InputError(
                f"The column {column} holds {kind}s, and {value.text:.60} is not written as one. "
                f"Write it like {example}, or use IS NULL for an empty cell."
            )
