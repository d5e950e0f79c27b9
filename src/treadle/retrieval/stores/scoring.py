"""Every store turns its cosines and keyword scores into hits with these functions."""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray

from treadle.retrieval.nodes import NodeWithScore, TextNode
from treadle.retrieval.ranking import Floats, Mask, best, hybrid_scores, keyword_scores
from treadle.retrieval.stores.base import SearchRequest

Places = NDArray[np.intp]

_CANDIDATES = 1000
_LEADERS = 50  # the hits that give feedback; among fewer chunks there is none


def depth(search: SearchRequest) -> int:
    """How many of the best chunks by each measure take part in a ranking."""
    return max(search.count, _CANDIDATES)


def ranked(
    search: SearchRequest,
    kept: Mask,
    cosine: Floats,
    bm25: Floats,
    exact: Floats,
    feedback: Callable[[Floats, Places, Places], Floats],
) -> tuple[list[int], Floats]:
    """The places of the best of the `kept` chunks, which come oldest first, and their scores.

    `bm25` is for the query's terms and `exact` for its phrases. `feedback(vector, leaders, places)`
    gives the likeness of the chunks at `places` to the vector, once it is `moved` by the leaders.
    """
    if search.mode == "vector":
        kept = kept & ~np.isnan(cosine)
    elif search.mode == "keyword":
        bm25 = np.where(bm25 > 0, bm25, exact)
        kept = bm25 > 0
    if not kept.any():
        return [], cosine[kept]
    if search.mode == "vector":
        scores = cosine[kept]
    elif search.mode == "keyword":
        scores = keyword_scores(bm25[kept], exact[kept] > 0)
    else:
        scores = hybrid_scores(cosine[kept], bm25[kept], exact[kept] > 0, search.alpha)
        if len(scores) >= _LEADERS and search.vector is not None:
            # The worst chunk comes too, so that both scales keep their low ends.
            places = np.flatnonzero(kept)[[*best(scores, depth(search)), int(scores.argmin())]]
            if not np.isnan(cosine[places]).any():
                cosine, kept = cosine.copy(), np.zeros_like(kept)
                likeness = feedback(search.vector, places[:_LEADERS], places)
                cosine[places], kept[places] = likeness, True
                scores = hybrid_scores(cosine[kept], bm25[kept], exact[kept] > 0, search.alpha)
    top = best(scores, search.count)
    return np.flatnonzero(kept)[top].tolist(), scores[top]


def as_hits(nodes: Iterable[TextNode], scores: Floats, cosines: Floats) -> list[NodeWithScore]:
    """Each node with its score, and its cosine unless that is NaN."""
    return [
        NodeWithScore(
            node=node, score=float(score), similarity=None if np.isnan(cosine) else float(cosine)
        )
        for node, score, cosine in zip(nodes, scores, cosines, strict=True)
    ]
