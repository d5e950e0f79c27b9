"""A Llama-like language model as an ONNX graph whose matrix products are all in 8-bit integers.

A CPU multiplies int8 four times as fast as floats, but only if a whole row shares one scale, and a
few values in each row of a language model are a hundred times the rest. So rows are first turned
by a Hadamard matrix, which spreads those values out and is undone in the weights (Ashkboos and
others, "QuaRot", 2024). Each token has its own scale, so no result depends on its batch.
"""

import json
import math
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from treadle.models.providers.local.networks.graphs import Graph
from treadle.models.providers.local.networks.safetensors import tensors_in
from treadle.support.errors import ModelUnavailableError
from treadle.support.progress import Bar

_ARCHITECTURES = ("llama", "smollm3", "granite")

_TURN = 128  # values that are turned together
_TURN_WHILE_RUNNING = 32  # where the turn can't be folded into weights, and so costs time
_ROWS_AT_ONCE = 8192  # bounds the memory that the vocabulary's matrix takes


def head_size(config: dict[str, Any]) -> int:
    """The width of one attention head."""
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def key_heads(config: dict[str, Any]) -> int:
    """How many heads have keys and values of their own."""
    return int(config.get("num_key_value_heads") or config["num_attention_heads"])


def rope(config: dict[str, Any]) -> dict[str, Any]:
    """The settings of the rotary position embedding."""
    return config.get("rope_parameters") or config


def require_known(config: dict[str, Any], architectures: Sequence[str]) -> None:
    """Refuse a model that a conversion would get wrong."""
    if (kind := config.get("model_type")) not in architectures:
        raise unconvertible(f"its architecture is {kind!r}, not {' or '.join(architectures)}")
    if config.get("rope_scaling") or rope(config).get("rope_type", "default") != "default":
        raise unconvertible("it uses RoPE scaling")


def unconvertible(reason: str) -> ModelUnavailableError:
    """The error for a model of another kind."""
    return ModelUnavailableError(
        f"The model can't be converted: {reason}. Name a GGUF copy of it instead."
    )


def build(source: Path, target: Path) -> None:
    """Write the graph of the model in `source` to the folder `target`.

    It reads `tokens` after `total` less their number of earlier ones, whose keys and values are in
    `keys.N` and `values.N` for layer N. It adds theirs there, and gives `logits` at `wanted`.
    """
    _Builder(source, Graph(target)).build()


class _Builder:
    def __init__(self, source: Path, graph: Graph) -> None:
        self._config = config = json.loads((source / "config.json").read_bytes())
        require_known(config, _ARCHITECTURES)
        self._tensors = {tensor.name: tensor for tensor in tensors_in(source)}
        self._graph, self._head = graph, head_size(config)
        self._total = graph.input("total", np.int32, [])
        self._last = graph.op("Sub", self._total, np.ones(1, np.int32))
        self._angles = [
            graph.input(n, np.float32, ["room", self._head // 2]) for n in ("cos", "sin")
        ]

    def build(self) -> None:
        graph, config = self._graph, self._config
        name = "model.embed_tokens"
        x = self._embedded(graph.input("tokens", np.int64, [1, "count"]), name)
        layers = config["num_hidden_layers"]
        for n in Bar(range(layers), desc="Converting", unit="layer", leave=False, disable=None):
            x = graph.op("Add", x, self._attention(x, n))
            if n == layers - 1:  # nothing more is needed of the other tokens
                x = graph.op("Gather", x, graph.input("wanted", np.int64, ["some"]), axis=1)
            x = graph.op("Add", x, self._feed_forward(x, f"model.layers.{n}"))
        weights = self._weight("lm_head" if "lm_head.weight" in self._tensors else name)
        weights *= self._weight("model.norm") / config.get("logits_scaling", 1)
        graph.output("logits", self._product(self._normalized(x), weights, _TURN))
        graph.save()

    def _embedded(self, tokens: str, name: str) -> str:
        graph = self._graph
        rows, scales = _as_int8(self._weight(name), _TURN)
        scales *= self._config.get("embedding_multiplier", 1)
        floats = graph.op("Cast", graph.op("Gather", rows, tokens), to=1)
        return graph.op("Mul", floats, graph.op("Gather", scales[:, None], tokens))

    def _attention(self, x: str, n: int) -> str:
        graph, config, name = self._graph, self._config, f"model.layers.{n}"
        turn = math.gcd(self._head, _TURN)
        queries, keys, values, out = (self._weight(f"{name}.self_attn.{p}_proj") for p in "qkvo")
        packed = np.vstack([queries, keys, _turned(values.T, turn).T])
        packed *= self._weight(f"{name}.input_layernorm")
        shape: list[int | str] = [1, key_heads(config), "room", self._head]
        mixed, *caches = graph.ops(
            3,
            "com.microsoft.GroupQueryAttention",
            *(self._product(self._normalized(x), packed, _TURN), "", ""),
            *(graph.input(f"{kind}.{n}", np.float32, shape) for kind in ("keys", "values")),
            *(self._last, self._total, *self._angles),
            num_heads=config["num_attention_heads"],
            kv_num_heads=key_heads(config),
            scale=float(config.get("attention_multiplier") or self._head**-0.5),
            do_rotary=config["no_rope_layers"][n] if "no_rope_layers" in config else 1,
        )
        for kind, cached in zip(("keys", "values"), caches, strict=True):
            graph.output(f"{kind}.{n}.after", cached)
        return self._product(self._as_bytes(mixed), self._into_stream(out), turn)

    def _feed_forward(self, x: str, name: str) -> str:
        graph, given = self._graph, self._normalized(x)
        gain = self._weight(f"{name}.post_attention_layernorm")
        gate, up = (
            self._product(given, self._weight(f"{name}.mlp.{part}_proj") * gain, _TURN)
            for part in ("gate", "up")
        )
        inner = graph.op("Mul", graph.op("com.microsoft.QuickGelu", gate, alpha=1.0), up)
        width = self._config["intermediate_size"]
        turn = math.gcd(width, _TURN_WHILE_RUNNING)
        blocks = graph.op("Reshape", inner, np.array([-1, turn]))
        blocks = graph.op("MatMul", blocks, _hadamard(turn))
        inner = graph.op("Reshape", blocks, np.array([1, -1, width]))
        down = self._into_stream(self._weight(f"{name}.mlp.down_proj"))
        return self._product(self._as_bytes(inner), down, turn)

    def _into_stream(self, weights: np.ndarray) -> np.ndarray:
        """Weights whose outputs are turned as the residual stream is."""
        scale = np.float32(self._config.get("residual_multiplier", 1))
        return np.asarray(_turned(weights.T, _TURN).T * scale)

    def _normalized(self, x: str) -> tuple[str, str]:
        """The norm's gain is in the next weights, since a turn keeps only a row's length."""
        ones, epsilon = (
            np.ones(self._config["hidden_size"], np.float32),
            self._config["rms_norm_eps"],
        )
        return self._as_bytes(
            self._graph.op("SimplifiedLayerNormalization", x, ones, epsilon=epsilon)
        )

    def _as_bytes(self, x: str) -> tuple[str, str]:
        """Rows in 8 bits, and each one's largest size."""
        graph = self._graph
        sizes = graph.op("ReduceMax", graph.op("Abs", x), np.array([-1]))
        sizes = graph.op("Add", sizes, np.array(1e-20, np.float32))
        return graph.op("QuantizeLinear", graph.op("Div", x, sizes), *_BYTE), sizes

    def _product(self, given: tuple[str, str], weights: np.ndarray, turn: int) -> str:
        """Rows that were turned in blocks of `turn`, through a dense layer."""
        (rows, sizes), (step, zero) = given, _BYTE
        whole, scales = _as_int8(weights, turn)
        kind = "com.microsoft.MatMulIntegerToFloat"
        return self._graph.op("Mul", self._graph.op(kind, rows, whole.T, step, scales, zero), sizes)

    def _weight(self, name: str) -> np.ndarray:
        if f"{name}.bias" in self._tensors:
            raise ValueError(f"a model of its kind has no tensor '{name}.bias'")
        return self._tensors[f"{name}.weight"].read()


_BYTE = np.array(1 / 127, np.float32), np.array(128, np.uint8)  # the step and the zero of -1 to 1


def _as_int8(weights: np.ndarray, turn: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows, turned and rounded, and each one's scale."""
    whole, scales = np.empty(weights.shape, np.int8), np.empty(len(weights), np.float32)
    for start in range(0, len(weights), _ROWS_AT_ONCE):
        some = slice(start, start + _ROWS_AT_ONCE)
        rows = _turned(weights[some], turn)
        scales[some] = np.abs(rows).max(axis=1) / 127 + 1e-20
        rows /= scales[some, None]
        whole[some] = np.rint(rows, out=rows)
    return whole, scales


def _turned(rows: np.ndarray, most: int) -> np.ndarray:
    turn = math.gcd(rows.shape[1], most)
    return np.asarray(rows.reshape(-1, turn) @ _hadamard(turn)).reshape(rows.shape)


@cache
def _hadamard(size: int) -> np.ndarray:
    if size == 1:
        return np.ones((1, 1), np.float32)
    return (np.kron([[1, 1], [1, -1]], _hadamard(size // 2)) / 2**0.5).astype(np.float32)
