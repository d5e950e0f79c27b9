"""BERT as an ONNX graph, built from safetensors: the reranker, and embedding models."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from treadle.models.providers.local.networks.exports import weights_in
from treadle.models.providers.local.networks.graphs import GRAPH, Graph, cached_as, convert_once
from treadle.models.providers.local.networks.safetensors import tensors_in


def is_bert(config: dict[str, Any]) -> bool:
    """Whether a config.json describes a model that this module can build."""
    positions = config.get("position_embedding_type", "absolute")
    kind = (config.get("model_type"), config.get("hidden_act"), positions)
    return kind == ("bert", "gelu", "absolute")


def tokenizer_in(folder: Path) -> Any:
    """A model's tokenizer, set neither to pad nor to cut a text."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.padding = tokenizer.truncation = None
    return tokenizer.compile()


def encoder_graph(folder: Path) -> Path:
    """The graph that gives a vector for each token. It is in float, as stored vectors were."""
    return built(folder, ".encoder1", lambda graph: _Bert(graph, folder).encoder())


def rebuilt_graph(folder: Path, export: Path) -> Path:
    """The same in int8, with the weights of an ONNX export."""
    return built(
        folder, ".rebuilt1", lambda graph: _Int8Bert(graph, folder, weights_in(export)).encoder()
    )


def scorer_graph(folder: Path) -> Path:
    """The graph that gives a classifier's logits for a pair of texts, in int8."""
    return built(folder, ".scorer1", lambda graph: _Int8Bert(graph, folder).classifier())


def built(folder: Path, suffix: str, build: Callable[[Graph], None]) -> Path:
    """The file of the graph that `build` makes of the model in `folder`, built on first use."""

    def convert(partial: Path) -> None:
        partial.mkdir()
        build(graph := Graph(partial))
        graph.save()

    if not (target := cached_as(folder, suffix)).exists():
        convert_once(folder, target, convert)
    return target / GRAPH


class Layers:
    """The layers that BERT and its descendants share, added to a graph by their weights' names."""

    def __init__(
        self, graph: Graph, folder: Path, given: Mapping[str, np.ndarray] | None = None
    ) -> None:
        self.graph, self.config = graph, json.loads((folder / "config.json").read_bytes())
        prefix = self.config["model_type"].partition("-")[0] + "."
        self._given, tensors = given, () if given else tensors_in(folder)
        self._tensors = {each.name.removeprefix(prefix): each for each in tensors}

    def weight(self, name: str) -> np.ndarray:
        """A tensor's values."""
        return self._given[name] if self._given else self._tensors[name].read()

    def dense(self, x: str, name: str) -> str:
        """A dense layer."""
        product = self.graph.op("MatMul", x, self.weight(f"{name}.weight").T)
        return self.graph.op("Add", product, self.weight(f"{name}.bias"))

    def normalized(self, x: str, name: str) -> str:
        """The layer normalisation that ends the part with this name."""
        scale, shift = (self.weight(f"{name}.LayerNorm.{part}") for part in ("weight", "bias"))
        epsilon = float(self.config["layer_norm_eps"])
        return self.graph.op("LayerNormalization", x, scale, shift, epsilon=epsilon)

    def after_attention(self, x: str, attended: str, name: str) -> str:
        """The rest of a layer, from its input and what its attention made of that."""
        op = self.graph.op
        x = op("Add", x, self.dense(attended, f"{name}.attention.output.dense"))
        x = self.normalized(x, f"{name}.attention.output")
        inner = op("com.microsoft.Gelu", self.dense(x, f"{name}.intermediate.dense"))
        x = op("Add", x, self.dense(inner, f"{name}.output.dense"))
        return self.normalized(x, f"{name}.output")

    def first_token(self, x: str) -> str:
        """The first token's part of `x`, which is all that a classifier reads of the last layer."""
        return self.graph.op("Gather", x, np.array([0]), axis=1)


class _Bert(Layers):
    def encoder(self) -> None:
        self.graph.output("vectors", self._encoded(first_only=False))

    def classifier(self) -> None:
        pooled = self.graph.op("Tanh", Layers.dense(self, self._encoded(True), "pooler.dense"))
        self.graph.output("logits", Layers.dense(self, pooled, "classifier"))

    def _encoded(self, first_only: bool) -> str:
        op, layers = self.graph.op, self.config["num_hidden_layers"]
        x, heads = self._embedded(), self.config["num_attention_heads"]
        for n in range(layers):
            name = f"encoder.layer.{n}"
            keys, values = (self.dense(x, f"{name}.attention.self.{p}") for p in ("key", "value"))
            if first_only and n == layers - 1:
                x = self.first_token(x)
            queries = self.dense(x, f"{name}.attention.self.query")
            mixed = op("com.microsoft.MultiHeadAttention", queries, keys, values, num_heads=heads)
            x = self.after_attention(x, mixed, name)
        return x

    def _embedded(self) -> str:
        op = self.graph.op
        ids = self.graph.input("input_ids", np.int64, [1, "tokens"])
        segments = self.graph.input("token_type_ids", np.int64, [1, "tokens"])
        words, kinds, places = (
            self.weight(f"embeddings.{table}_embeddings.weight")
            for table in ("word", "token_type", "position")
        )
        x = op("Add", op("Gather", words, ids), op("Gather", kinds, segments))
        x = op("Add", x, op("Slice", places, np.array([0]), op("Shape", ids, start=1)))
        return self.normalized(x, "embeddings")


class _Int8Bert(_Bert):
    def dense(self, x: str, name: str) -> str:
        weights = self.weight(f"{name}.weight").T
        # Seven bits: with eight, sums of products overflow on x86 processors that lack VNNI.
        scales = np.maximum(np.abs(weights).max(0), 1e-12) / 63
        whole, bias = np.rint(weights / scales).astype(np.int8), self.weight(f"{name}.bias")
        return self.graph.op("com.microsoft.DynamicQuantizeMatMul", x, whole, scales, "", bias)
