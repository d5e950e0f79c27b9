"""The entailment model: it reads a premise and a claim, and says whether the claim follows."""

import json
import math
import threading
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import numpy as np

from treadle.models.providers.local.cross_encoder import FILES
from treadle.models.providers.local.hub import fetch
from treadle.models.providers.local.networks import deberta
from treadle.models.providers.local.networks.bert import tokenizer_in
from treadle.models.providers.local.networks.graphs import session

_MODEL = "cross-encoder/nli-deberta-v3-small"
_LOADING = threading.Lock()  # so that threads which start together load the model once


@dataclass(frozen=True)
class Inference:
    """The probabilities that a premise entails a claim, and that it contradicts it."""

    entailment: float
    contradiction: float


@lru_cache(256)
def infer(premise: str, claim: str) -> Inference:
    """What the model, which knows English only, makes of a pair. It is loaded on first use.

    The premise is cut to fit the window. A claim of over half the window follows from nothing.
    """
    model, tokenizer, labels = _model()
    *first, separator = tokenizer.encode(premise).ids
    second = [separator, *tokenizer.encode(claim, add_special_tokens=False).ids, separator]
    if len(second) > deberta.WINDOW // 2:
        return Inference(0.0, 0.0)
    ids = first[: deberta.WINDOW - len(second)] + second
    odds = np.exp(model.run(None, deberta.inputs_for(ids))[0].ravel())
    chances = (odds / odds.sum()).tolist()
    return Inference(chances[labels["entailment"]], chances[labels["contradiction"]])


def rarity(word: str) -> float:
    """A word's rank by frequency in the model's English vocabulary, or infinity if it is absent."""
    ids = _model()[1].encode(word, add_special_tokens=False).ids
    return float(ids[0]) if len(ids) == 1 else math.inf


def _model() -> tuple[Any, Any, dict[str, int]]:
    with _LOADING:
        return _loaded()


@cache
def _loaded() -> tuple[Any, Any, dict[str, int]]:
    folder = fetch(_MODEL, FILES)
    labels = json.loads((folder / "config.json").read_bytes())["label2id"]
    return session(deberta.classifier_graph(folder)), tokenizer_in(folder), labels
