"""Local sentence embeddings on the CPU: an ONNX export, or a BERT's safetensors."""

import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.models.embeddings import BaseEmbedding
from treadle.support import tracing
from treadle.support.errors import InputError, ModelUnavailableError
from treadle.support.tracing.callbacks import CallbackManager

if TYPE_CHECKING:
    import numpy as np

    from treadle.models.providers.local.sentence_model import SentenceModel

Encoder = Callable[[list[int]], "np.ndarray"]  # token ids in, a vector for each out

_DEFAULT = "Xenova/all-MiniLM-L6-v2"
_ONNX_EXPORTS = {"sentence-transformers/all-MiniLM-L6-v2": _DEFAULT}
_LOADING = threading.RLock()  # so that threads which start together load a model once


@tracing.provider("local")
class HuggingFaceEmbedding(BaseEmbedding):
    """A sentence model that runs on this machine, downloaded on first use.

    `model_name` is a hub repo or a folder, with an ONNX export or a BERT model's safetensors.
    `max_length` is the window in tokens: a longer text gets the mean over its windows, so that all
    of it counts. `query_instruction` and `text_instruction` go ahead of each query and passage.
    All three default to the model's own. It runs on the CPU; another `device` gets a warning.
    """

    num_workers = None

    def __init__(
        self,
        model_name: str = _DEFAULT,
        *,
        max_length: int | None = None,
        query_instruction: str | None = None,
        text_instruction: str | None = None,
        embed_batch_size: int | None = None,
        device: str | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        super().__init__(
            model_name=_ONNX_EXPORTS.get(model_name, model_name),
            embed_batch_size=embed_batch_size,
            callback_manager=callback_manager,
        )
        if device not in (None, "cpu"):
            logging.getLogger("treadle").warning("%s runs on the CPU, not %r.", model_name, device)
        self.max_length = max_length
        self.query_instruction, self.text_instruction = query_instruction, text_instruction
        self._found: SentenceModel | None = None

    @cached_property
    def max_tokens(self) -> int:  # type: ignore[override]
        """The most tokens of a passage that one window holds."""
        return self._room(self._prefix(self.text_instruction, self._model.text_prefix))

    def tokenize(self, text: str) -> list[int]:
        """The model's own token ids for `text`, without the markers."""
        return list(self._model.tokenizer.encode(text, add_special_tokens=False).ids)

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._embed(self._prefix(self.text_instruction, self._model.text_prefix), text)

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._embed(self._prefix(self.query_instruction, self._model.query_prefix), query)

    def _prefix(self, given: str | None, usual: str) -> list[int]:
        return self.tokenize((usual if given is None else given).strip())

    def _room(self, prefix: list[int]) -> int:
        asked = self._model.window if self.max_length is None else self.max_length
        window, taken = min(asked, self._model.positions), len(prefix) + 2
        if window <= taken:
            raise InputError(
                f"A window of {window} tokens has no room for text: the markers and instruction "
                f"take {taken}. Raise max_length, or shorten the instruction."
            )
        return window - taken

    def _embed(self, prefix: list[int], text: str) -> list[float]:
        import numpy as np

        with _LOADING:
            encode = _encoder(self._model.weights, self.model_name == _DEFAULT)
        first, *tokens, last = self._model.tokenizer.encode(text).ids
        total, room = np.zeros(1, dtype=np.float32), self._room(prefix)
        # One text a run: int8 scales are set per batch, so a batch's texts would alter each other.
        for start in range(0, len(tokens) or 1, room):
            each = encode([first, *prefix, *tokens[start : start + room], last])
            total = total + (each[0] * len(each) if self._model.pooling == "cls" else each.sum(0))
        vector: list[float] = (total / np.linalg.norm(total)).tolist()
        return vector

    @property
    def _model(self) -> "SentenceModel":
        if self._found is None:
            from treadle.models.providers.local.sentence_model import sentence_model

            with _LOADING:
                self._found = self._found or sentence_model(self.model_name)
        return self._found


@cache
def _encoder(weights: Path, is_default: bool) -> Encoder:
    import numpy as np

    from treadle.models.providers.local.networks import bert, graphs

    graph = weights if weights.suffix == ".onnx" else bert.encoder_graph(weights.parent)
    if is_default and weights.name == "model_quantized.onnx":
        with suppress(ModelUnavailableError):  # with a read-only cache, the export runs as it is
            graph = bert.rebuilt_graph(weights.parents[1], weights)
    session = graphs.session(graph, threads=1)  # batches share the cores better than one text does

    def encode(tokens: list[int]) -> np.ndarray:
        ids = np.array([tokens], np.int64)
        known = {
            "input_ids": ids,
            "attention_mask": np.ones_like(ids),
            "token_type_ids": np.zeros_like(ids),
        }
        inputs = {wanted.name: known[wanted.name] for wanted in session.get_inputs()}
        return np.asarray(session.run(None, inputs)[0][0])

    return encode
