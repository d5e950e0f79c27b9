"""Text, metadata, filters and vectors in the forms that Postgres stores and compares."""

import json
import math
import sqlite3
from collections.abc import Sequence
from contextlib import closing
from hashlib import sha256
from typing import Any

from pydantic_core import to_json

from treadle.retrieval.filters import FilterOperator, MetadataFilter, MetadataFilters
from treadle.retrieval.ranking import Floats
from treadle.retrieval.stores.sqlite import TOKENIZER

_LONGEST_TERM = 100  # bytes; a longer one is kept as its hash, which fits an index entry


def escaped(value: Any) -> Any:
    """A parameter with no NUL in its text, which Postgres refuses. Texts keep their order."""
    if isinstance(value, list):
        return list(map(escaped, value))
    if isinstance(value, str):
        return value.replace("\1", "\1\2").replace("\0", "\1\1")
    return value


def unescaped(value: Any) -> Any:
    """A column as it was before it was `escaped`."""
    return value.replace("\1\1", "\0").replace("\1\2", "\1") if isinstance(value, str) else value


def as_vector(vector: Floats) -> str:
    """pgvector's text for a vector."""
    return to_json(vector.tolist()).decode()


def as_terms(texts: Sequence[str]) -> list[str]:
    """Each text's terms, each between spaces of its own, so that a phrase is a substring.

    They are cut and stemmed by SQLite, so that both stores match the same words. Postgres's own
    parser depends on the server's locale, and a tsvector forgets positions past the 16,383rd.
    """
    terms: list[list[bytes]] = [[] for _ in texts]
    with closing(sqlite3.connect(":memory:")) as db:
        db.text_factory = bytes  # stemming may cut a letter in two
        db.execute(f'CREATE VIRTUAL TABLE texts USING fts5(text, tokenize = "{TOKENIZER}")')
        db.execute("CREATE VIRTUAL TABLE terms USING fts5vocab(texts, instance)")
        db.executemany("INSERT INTO texts (rowid, text) VALUES (?, ?)", enumerate(texts))
        for at, term in db.execute("SELECT doc, term FROM terms ORDER BY doc, offset"):
            is_long = len(term) > _LONGEST_TERM
            terms[at].append(sha256(term).hexdigest().encode() if is_long else term)
    return [(b" %b " % b"  ".join(each)).decode(errors="replace") if each else "" for each in terms]


def as_jsonb(value: Any, nan: str = "stored") -> str:
    """JSON data as `jsonb` can hold it and compare it as Python does."""

    def fitted(value: Any) -> Any:
        if isinstance(value, dict):
            return {escaped(key): fitted(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(fitted, value))
        if not isinstance(value, float):
            return escaped(value)
        if math.isnan(value):
            return {"\1": nan}  # no escaped key is this, and the two `nan`s differ
        if math.isinf(value):
            return 10**400 if value > 0 else -(10**400)
        return int(value) if value.is_integer() else value

    return json.dumps(fitted(value), ensure_ascii=False)


def condition(test: MetadataFilter | MetadataFilters | None, values: dict[str, Any]) -> str:
    """SQL that is true of the chunks that pass `test`. Its parameters are added to `values`."""
    if not isinstance(test, MetadataFilter):
        if test is None or not test.filters:
            return "true"
        return f" {test.condition} ".join(f"({condition(each, values)})" for each in test.filters)
    at = len(values)
    values[f"key{at}"], values[f"value{at}"] = test.key, as_jsonb(test.value, nan="wanted")
    found, value = f"coalesce(filterable -> %(key{at})s::text, 'null')", f"%(value{at})s::jsonb"
    match test.operator:
        case FilterOperator.EQ:
            return f"{found} = {value}"
        case FilterOperator.NE:
            return f"{found} <> {value}"
        case FilterOperator.IN:
            return f"{found} IN (SELECT jsonb_array_elements({value}))"
        case FilterOperator.NIN:
            return f"NOT {found} IN (SELECT jsonb_array_elements({value}))"
        case FilterOperator.CONTAINS:
            among = f"{value} IN (SELECT jsonb_array_elements({found}))"
            return f"CASE jsonb_typeof({found}) WHEN 'array' THEN {among} ELSE false END"
    if isinstance(test.value, str):  # by code point, whatever the database's locale
        order = f"({found} #>> '{{}}') COLLATE \"C\" {test.operator} ({value} #>> '{{}}')"
        return f"jsonb_typeof({found}) = 'string' AND {order}"
    numbers = f"jsonb_typeof({found}) = 'number' AND jsonb_typeof({value}) = 'number'"
    return f"{numbers} AND {found} {test.operator} {value}"
