"""Combines what vector and keyword search found into one score."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]


def default_alpha(terms: list[str]) -> float:
    """The cosine's share for a query with these terms: from 0.5 for two words to 0.7 for eight.

    A short query is often a name or a code, which must be matched. In a long one, many words are
    incidental. Numbers and words beyond ASCII don't count, as English models read those poorly.
    """
    words = sum(term.isascii() and term.isalpha() for term in terms)
    return float(np.interp(words, [2, 8], [0.5, 0.7]))


def hybrid_scores(cosine: Floats, bm25: Floats, is_exact: Mask, alpha: float) -> Floats:
    """A score from 0 to 1 for each chunk, of which `alpha` is the cosine's share.

    A chunk with no vector has NaN for its cosine, and gets none of that share.
    """
    scores = alpha * np.nan_to_num(_scaled(cosine)) + (1 - alpha) * _scaled(bm25)
    return _exact_first(scores, is_exact)


def moved(vector: Floats, windows: Floats, starts: NDArray[np.intp]) -> Floats:
    """A query's vector, moved toward the best three hits and away from the average hit.

    This is Rocchio's method. Without the second move, the query drifts to the collection's general
    subject. The hits come best first, and the vectors of each begin at its entry in `starts`.
    """
    hits = unit(np.add.reduceat(windows, starts))
    nearer: Floats = vector + 0.75 * hits[:3].mean(axis=0) - 0.5 * hits.mean(axis=0)
    return nearer


def keyword_scores(bm25: Floats, is_exact: Mask) -> Floats:
    """A score from 0 to 1 for each chunk that holds a keyword."""
    return _exact_first(bm25 / bm25.max(), is_exact)


def best(scores: Floats, count: int) -> list[int]:
    """The positions of the `count` highest scores, highest first, and earliest among equals."""
    lowest = np.partition(scores, -count)[-count] if count < len(scores) else -np.inf
    top = np.flatnonzero(scores >= lowest)
    return [int(position) for position in top[np.argsort(-scores[top], kind="stable")[:count]]]


def unit(vectors: Floats) -> Floats:
    """Each row scaled to length 1, so that a dot product is a cosine."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return (vectors / np.where(lengths > 0, lengths, 1)).astype(np.float32)


def _exact_first(scores: Floats, is_exact: Mask) -> Floats:
    """Exact matches of a phrase, if any, take the top half of the range."""
    return ((scores + is_exact) / 2 if is_exact.any() else scores).astype(np.float32)


def _scaled(scores: Floats) -> Floats:
    low, high = np.fmin.reduce(scores), np.fmax.reduce(scores)
    scaled: Floats = (scores - low) / (high - low) if high > low else np.sign(scores).clip(0)
    return scaled
