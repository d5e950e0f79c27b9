"""A DeBERTa-v3 classifier as an ONNX graph, built from safetensors."""

from pathlib import Path

import numpy as np

from treadle.models.providers.local.networks.bert import Layers, built

WINDOW = 512
_BUCKETS = 256
_BLOCK = 128  # weights and activations that share a scale


def classifier_graph(folder: Path) -> Path:
    """The graph that gives the logits for what `inputs_for` makes of some tokens."""
    return built(folder, ".classifier1", lambda graph: _Deberta(graph, folder).classifier())


def inputs_for(ids: list[int]) -> dict[str, np.ndarray]:
    """The tokens, and the bucket of each pair's distance: exact if near, and logarithmic if far."""
    distances, near = np.arange(1 - len(ids), len(ids)), _BUCKETS // 2
    far = np.log(np.maximum(abs(distances), near) / near) / np.log((WINDOW - 1) / near)
    size = np.minimum(abs(distances), near + np.ceil(far * (near - 1)).astype(np.int64))
    buckets = np.sign(distances) * size + _BUCKETS
    places = np.arange(len(ids))
    return {
        "input_ids": np.array([ids], np.int64),
        "used": np.arange(buckets[0], buckets[-1] + 1, dtype=np.int64),
        "buckets": (buckets - buckets[0])[places[:, None] - places + len(ids) - 1].astype(np.int64),
    }


class _Deberta(Layers):
    def classifier(self) -> None:
        graph, op, layers = self.graph, self.graph.op, self.config["num_hidden_layers"]
        x = self._embedded(graph.input("input_ids", np.int64, [1, "tokens"]))
        used = graph.input("used", np.int64, ["used"])
        buckets = graph.input("buckets", np.int64, ["tokens", "tokens"])
        heads = self.config["num_attention_heads"]
        buckets = op("Expand", buckets, np.array([1, heads, 1, 1]))
        scale = (3 * self.config["hidden_size"] / heads) ** -0.5
        for n in range(layers):
            name = f"encoder.layer.{n}"
            query, key, value = (
                f"{name}.attention.self.{p}_proj" for p in ("query", "key", "value")
            )
            keys, values = self.dense(x, key), self.dense(x, value)
            if n == layers - 1:
                x, buckets = self.first_token(x), op("Gather", buckets, np.array([0]), axis=2)
            queries = self.dense(x, query)
            # Attention also weighs each query, and each key, against the distance between the two.
            by_query = self._against_distances(queries, key, used, scale)
            by_key = op(
                "Transpose", self._against_distances(keys, query, used, scale), perm=[0, 1, 3, 2]
            )
            bias = op(
                "Add",
                op("GatherElements", by_query, buckets, axis=3),
                op("GatherElements", by_key, buckets, axis=2),
            )
            inputs = (queries, keys, values, "", "", bias)
            mixed = op("com.microsoft.MultiHeadAttention", *inputs, num_heads=heads, scale=scale)
            x = self.after_attention(x, mixed, name)
        pooled = op("com.microsoft.Gelu", Layers.dense(self, x, "pooler.dense"))
        graph.output("logits", Layers.dense(self, pooled, "classifier"))

    def dense(self, x: str, name: str) -> str:
        """A dense layer in int8, scaled by block: one scale can't hold DeBERTa's outliers."""
        weights = self.weight(f"{name}.weight")
        outputs, inputs = weights.shape
        whole, scales = _in_bytes(weights.reshape(outputs, -1, _BLOCK))
        shape = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}
        stored = (whole.view(np.uint8) ^ 128, scales[..., 0], "", "", self.weight(f"{name}.bias"))
        return self.graph.op("com.microsoft.MatMulNBits", x, *stored, **shape)

    def _embedded(self, ids: str) -> str:
        op = self.graph.op
        whole, scales = _in_bytes(self.weight("embeddings.word_embeddings.weight"))
        rows = op("Cast", op("Gather", whole, ids), to=1)  # ONNX's number for float32
        return self.normalized(op("Mul", rows, op("Gather", scales, ids)), "embeddings")

    def _against_distances(self, x: str, projection: str, used: str, scale: float) -> str:
        """For each head, each token's product with each distance that occurs."""
        op, heads = self.graph.op, self.config["num_attention_heads"]
        table = self.weight("encoder.rel_embeddings.weight")
        spread = np.sqrt(table.var(-1, keepdims=True) + self.config["layer_norm_eps"])
        table = (table - table.mean(-1, keepdims=True)) / spread
        table = table * self.weight("encoder.LayerNorm.weight") + self.weight(
            "encoder.LayerNorm.bias"
        )
        table = table @ self.weight(f"{projection}.weight").T + self.weight(f"{projection}.bias")
        table = (table * scale).reshape(len(table), heads, -1).swapaxes(0, 1)
        distances = op("Transpose", op("Gather", table, used, axis=1), perm=[0, 2, 1])
        by_head = op("Transpose", op("Reshape", x, np.array([0, 0, heads, -1])), perm=[0, 2, 1, 3])
        return op("MatMul", by_head, distances)


def _in_bytes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`values`, which this overwrites, as int8 with a scale for each row."""
    largest = np.maximum(values.max(-1, keepdims=True), -values.min(-1, keepdims=True))
    scales = np.maximum(largest, 1e-12) / 127
    values /= scales
    return np.rint(values, out=values).astype(np.int8), scales
