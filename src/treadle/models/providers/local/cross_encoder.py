"""A BERT cross-encoder: it reads a query and a text together and scores the match."""

import json
import threading
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from treadle.models.providers.local.hub import fetch
from treadle.models.providers.local.networks.bert import is_bert, scorer_graph, tokenizer_in
from treadle.models.providers.local.networks.graphs import session
from treadle.support.errors import ModelUnavailableError

DEFAULT = "cross-encoder/ms-marco-MiniLM-L6-v2"
FILES = ("config.json", "tokenizer.json", "model.safetensors")
_LOADING = threading.Lock()  # so that threads which start together load a model once


class CrossEncoder:
    """`model` is a hub repo or a folder with a one-label BERT classifier.

    It is loaded on first use, once in a process.
    """

    def __init__(self, model: str) -> None:
        self.model = model

    def score(self, query: str, texts: Sequence[str]) -> list[float]:
        """A logit for each text: above 0, it likely answers. Text past the window is not read."""
        if not texts:
            return []
        with _LOADING:
            logit = _scorer(self.model)
        # One text a run: int8 scales are set per batch, so a batch's texts would alter each other.
        return [logit(query, text) for text in texts]


@cache
def _scorer(model: str) -> Callable[[str, str], float]:
    folder = Path(model).expanduser()
    if not folder.is_dir():
        folder = fetch(model, FILES)
    elif missing := [name for name in FILES if not (folder / name).is_file()]:
        raise ModelUnavailableError(f"The reranker in {folder} lacks {', '.join(missing)}.")
    config = json.loads((folder / "config.json").read_bytes())
    kind = (config.get("architectures"), len(config.get("id2label", "")))
    if kind != (["BertForSequenceClassification"], 1) or not is_bert(config):
        raise ModelUnavailableError(
            f"{model!r} is not a BERT cross-encoder with one label. Name one such as {DEFAULT!r}."
        )
    network, tokenizer = session(scorer_graph(folder)), tokenizer_in(folder)
    window = config["max_position_embeddings"]

    def logit(query: str, text: str) -> float:
        *first, separator = tokenizer.encode(query).ids
        first = [*first[: window // 2], separator]
        second = tokenizer.encode(text, add_special_tokens=False).ids
        second = [*second[: window - len(first) - 1], separator]
        inputs = {
            "input_ids": np.array([first + second], np.int64),
            "token_type_ids": np.array([[0] * len(first) + [1] * len(second)], np.int64),
        }
        return float(network.run(None, inputs)[0].item())

    return logit
