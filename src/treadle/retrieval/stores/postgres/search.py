"""A search in Postgres: it measures every chunk, and sends back those that can affect the ranking.

Those are the best by keyword, the best of the rest by cosine, and the ones at the low end of each
scale. So the hits and scores are those that all the chunks would give.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from treadle.retrieval.keywords import query_phrases, query_terms
from treadle.retrieval.nodes import NodeWithScore
from treadle.retrieval.ranking import Floats, moved
from treadle.retrieval.stores.base import SearchRequest
from treadle.retrieval.stores.postgres.values import as_terms, as_vector, condition
from treadle.retrieval.stores.rows import NODES, node_of
from treadle.retrieval.stores.scoring import Places, as_hits, depth, ranked

Query = Callable[..., list[tuple[Any, ...]]]  # SQL and its named parameters, to its rows

# As SQLite's FTS5 computes it, with k1 = 1.2 and b = 0.75. Rarity is counted before any filter.
# It has no joins, which the planner, guessing at the filter, could make quadratic.
_BM25 = """
WITH found AS (
    SELECT chunk, length, times, count(*) OVER (PARTITION BY at)::float8 AS holders
    FROM unnest(%(phrases)s::text[]) WITH ORDINALITY wanted (phrase, at), LATERAL (
        SELECT chunk, length,
            (octet_length({text}) - octet_length(replace({text}, phrase, '')))
            / octet_length(phrase) AS times
        FROM keywords
        WHERE string_to_array(trim(terms), '  ') @> string_to_array(trim(phrase), '  ') OFFSET 0
    ) holding WHERE times > 0
)
SELECT chunk, sum(
    greatest(ln((%(total)s - holders + 0.5) / (holders + 0.5)), 1e-6)
    * times * 2.2 / (times + 1.2 * (0.25 + 0.75 * (length / %(mean)s)))
)::real
FROM found GROUP BY chunk HAVING count(*) >= %(needed)s AND {kept}
ORDER BY 2 DESC, chunk LIMIT %(depth)s
"""
_COSINES = "SELECT chunk, -min(data <#> %(vector)s::vector) AS cosine FROM vectors"
_CANDIDATES = f"""
WITH scored AS MATERIALIZED ({_COSINES} WHERE {{kept}} GROUP BY chunk),
rest AS MATERIALIZED (SELECT * FROM scored WHERE chunk <> ALL(%(matched)s::bigint[]))
SELECT * FROM scored WHERE chunk = ANY(%(matched)s::bigint[])
UNION (SELECT * FROM rest ORDER BY cosine DESC NULLS LAST, chunk LIMIT %(depth)s)
UNION (SELECT * FROM rest ORDER BY cosine NULLS LAST, chunk LIMIT 1)
UNION (SELECT * FROM rest WHERE cosine IS NULL ORDER BY chunk LIMIT %(depth)s)
"""
# In pgvector's binary form, which is far quicker to read: four bytes, then big-endian floats.
_WINDOWS = """
SELECT array_position(%(ids)s::bigint[], chunk), vector_send(data) FROM vectors
WHERE chunk = ANY(%(ids)s::bigint[]) ORDER BY 1, part
"""


def searched(query: Query, search: SearchRequest) -> list[NodeWithScore]:
    """The hits. Every `query` must see the same snapshot."""
    values: dict[str, Any] = {"depth": min(depth(search), 2**62)}
    passing = condition(search.filters, values)
    bm25, exact = ({}, {}) if search.mode == "vector" else _matches(query, search, passing, values)
    cosines: dict[int, float | None] = dict.fromkeys(bm25 | exact)
    if search.vector is not None:
        kept = "true" if passing == "true" else f"chunk IN (SELECT id FROM chunks WHERE {passing})"
        sql, vector = _CANDIDATES.format(kept=kept), as_vector(search.vector)
        cosines = dict(query(sql, vector=vector, matched=list(cosines), **values))
    ids = np.array(sorted(cosines), np.int64)

    def feedback(vector: Floats, leaders: Places, places: Places) -> Floats:
        ranks, data = zip(*query(_WINDOWS, ids=ids[leaders].tolist()), strict=True)
        windows = np.array([np.frombuffer(each, ">f4", offset=4) for each in data], np.float32)
        nearer = as_vector(moved(vector, windows, np.unique(ranks, return_index=True)[1]))
        sql = f"{_COSINES} WHERE chunk = ANY(%(ids)s) GROUP BY chunk"
        return _column(dict(query(sql, vector=nearer, ids=ids[places].tolist())), ids[places])

    cosine, by_term, by_phrase = (_column(each, ids) for each in (cosines, bm25, exact))
    places, scores = ranked(search, np.ones(len(ids), bool), cosine, by_term, by_phrase, feedback)
    sql = f"{NODES} JOIN unnest(%(ids)s::bigint[]) WITH ORDINALITY top (id, at) USING (id)"
    rows = query(f"{sql} ORDER BY at", ids=ids[places].tolist())
    return as_hits(map(node_of, rows), scores, cosine[places])


def _matches(
    query: Query, search: SearchRequest, passing: str, values: dict[str, Any]
) -> tuple[dict[int, float], dict[int, float]]:
    """The best chunks' BM25 by id: for any of the search's terms, and for all of its phrases."""
    ((total, mean),) = query("SELECT count(*), avg(length)::float8 FROM keywords")
    kept = "true" if passing == "true" else f"(SELECT {passing} FROM chunks WHERE id = chunk)"

    def bm25(texts: list[str], text: str, needs_all: bool) -> dict[int, float]:
        if not (phrases := list(filter(None, as_terms(texts)))):
            return {}
        sql, needed = _BM25.format(text=text, kept=kept), len(phrases) if needs_all else 1
        return dict(query(sql, phrases=phrases, needed=needed, total=total, mean=mean, **values))

    # The planner can't tell what it costs to split every chunk's terms, and would at times do so.
    query("SET LOCAL enable_seqscan = off")
    by_term = bm25(query_terms(search.text), "terms", needs_all=False)
    by_phrase = bm25(query_phrases(search.text), "split_part(terms, '|', 2)", needs_all=True)
    query("SET LOCAL enable_seqscan = on")
    return by_term, by_phrase


def _column(measures: dict[int, Any], ids: Any) -> Floats:
    """The measure of each of `ids`: 0 if it is absent, and NaN if it is NULL."""
    return np.array([measures.get(id_, 0) for id_ in ids.tolist()], np.float32)
