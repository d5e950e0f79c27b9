"""Measures of a ranking, each from the ranks of its relevant hits."""

from collections.abc import Callable, Sequence
from math import log2


def _gain(ranks: Sequence[int]) -> float:
    return sum(1 / log2(rank + 1) for rank in ranks)


# From the relevant hits' ranks, how many chunks were retrieved, and how many were expected.
METRICS: dict[str, Callable[[Sequence[int], int, int], float]] = {
    "hit_rate": lambda ranks, got, wanted: float(bool(ranks)),
    "mrr": lambda ranks, got, wanted: 1 / ranks[0] if ranks else 0.0,
    "precision": lambda ranks, got, wanted: len(ranks) / got if got else 0.0,
    "recall": lambda ranks, got, wanted: len(ranks) / wanted,
    "ap": lambda ranks, got, wanted: sum(n / rank for n, rank in enumerate(ranks, 1)) / wanted,
    "ndcg": lambda ranks, got, wanted: _gain(ranks) / _gain(range(1, wanted + 1)),
}


def measured(names: Sequence[str], retrieved: list[str], expected: list[str]) -> dict[str, float]:
    """The named measures of the `retrieved` ids. An id counts once, at its best rank."""
    got, wanted = dict.fromkeys(retrieved), set(expected)
    ranks = [rank for rank, id_ in enumerate(got, 1) if id_ in wanted]
    return {name: METRICS[name](ranks, len(got), len(wanted)) for name in names}
