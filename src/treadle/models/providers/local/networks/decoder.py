"""A converted language model on ONNX Runtime, with the keys and values of what it has read."""

import json
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from treadle.models.providers.local.networks.decoder_graph import head_size, key_heads, rope
from treadle.models.providers.local.networks.graphs import GRAPH, session

_BLOCK = 16  # tokens whose keys and values are kept together
_KEPT_BYTES = 400_000_000  # of blocks, for prompts that begin as an earlier one did


class Decoder:
    """The model in a folder that `decoder_graph.build` wrote. `tokens` are what it has read."""

    def __init__(self, folder: Path, room: int, threads: int | None) -> None:
        config = json.loads((folder / "config.json").read_bytes())
        self.tokens: list[int] = []
        self.vocabulary: int = config["vocab_size"]
        # A token takes hundreds of short operations, too many for threads to sleep between.
        waiting = {"intra_op.allow_spinning": "1", "force_spinning_stop": "1"}
        self._session = session(folder / GRAPH, threads, **waiting)
        self._binding = self._session.io_binding()
        self._kept: OrderedDict[int, np.ndarray] = OrderedDict()

        head = head_size(config)
        speeds = rope(config).get("rope_theta", 10_000) ** -(np.arange(0, head, 2) / head)
        angles = np.outer(np.arange(room), speeds)
        self._angles = {"cos": np.cos(angles).astype("f"), "sin": np.sin(angles).astype("f")}
        for name, values in self._angles.items():
            self._binding.bind_cpu_input(name, values)
        shape = (config["num_hidden_layers"], 2, 1, key_heads(config), room, head)
        self._cache = np.zeros(shape, np.float32)
        for n, layer in enumerate(self._cache):
            for kind, part in zip(("keys", "values"), layer, strict=True):
                place = ("cpu", 0, np.float32, part.shape, part.ctypes.data)
                self._binding.bind_input(f"{kind}.{n}", *place)
                self._binding.bind_output(f"{kind}.{n}.after", *place)

    def read(self, tokens: Sequence[int], last: int = 1) -> np.ndarray:
        """Read on. Gives the logits of what follows each of the `last` tokens."""
        logits = np.empty((1, last, self.vocabulary), np.float32)
        inputs = {
            "tokens": np.array([tokens], np.int64),
            "total": np.array(len(self.tokens) + len(tokens), np.int32),
            "wanted": np.arange(len(tokens) - last, len(tokens), dtype=np.int64),
        }
        for name, values in inputs.items():
            self._binding.bind_cpu_input(name, values)
        self._binding.bind_output("logits", "cpu", 0, np.float32, logits.shape, logits.ctypes.data)
        self._session.run_with_iobinding(self._binding)
        self.tokens += tokens
        return np.asarray(logits[0])

    def forget(self, count: int) -> None:
        """Take back the last `count` tokens."""
        del self.tokens[len(self.tokens) - count :]

    def start_at(self, prompt: Sequence[int]) -> None:
        """Have read as much of the start of `prompt` as an earlier prompt shared, and no more."""
        pairs = enumerate(zip(self.tokens, prompt, strict=False))
        shared = next((n for n, (a, b) in pairs if a != b), min(len(self.tokens), len(prompt)))
        for key, span in _blocks(self.tokens):
            if key not in self._kept:
                self._kept[key] = self._cache[..., span, :].copy()
        for key, span in _blocks(prompt):
            if span.stop > shared:
                if key not in self._kept:
                    break
                self._cache[..., span, :], shared = self._kept[key], span.stop
        # A block is of use only with those before it, so a prompt's last is the first to go.
        for key, _ in reversed([*_blocks(prompt[:shared]), *_blocks(self.tokens)]):
            self._kept.move_to_end(key)
        while len(self._kept) * self._cache[..., :_BLOCK, :].nbytes > _KEPT_BYTES:
            self._kept.popitem(last=False)
        self.tokens = list(prompt[:shared])


def _blocks(tokens: Sequence[int]) -> Iterator[tuple[int, slice]]:
    """Each whole block, with a hash of its tokens and of all before them."""
    key = 0
    for end in range(_BLOCK, len(tokens) + 1, _BLOCK):
        key = hash((key, *tokens[end - _BLOCK : end]))
        yield key, slice(end - _BLOCK, end)
