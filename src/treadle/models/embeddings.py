"""The base of embedding models, and a stand-in for tests."""

import asyncio
import math
import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

from treadle.support import tracing
from treadle.support.errors import InputError
from treadle.support.parallel import in_order
from treadle.support.tracing.callbacks import CallbackManager
from treadle.support.unwrapped import ModelPart

Node = TypeVar("Node", bound=Any)

_ROUGH_TOKEN = re.compile(r"[A-Za-z]{1,8}|\d{1,3}|\S")


class BaseEmbedding(ModelPart, ABC):
    """Turns text into vectors.

    A subclass writes `_get_text_embedding` and `_get_query_embedding`. An index records
    `model_name` (by default the class's name) and refuses a model with another. It never gives the
    model a passage of more than `max_tokens`, as counted by `tokenize`. It embeds
    `embed_batch_size` chunks a call, and makes `num_workers` calls at once (None: one a core). The
    handlers of `callback_manager` hear its calls, beside those of `Settings`.

    As a transformation, it sets the `embedding` of each node.
    """

    model_name: str = ""
    max_tokens: int = 254
    embed_batch_size: int = 16
    num_workers: int | None = 1
    callback_manager: CallbackManager | None = None

    def __init__(
        self,
        *,
        model_name: str | None = None,
        embed_batch_size: int | None = None,
        num_workers: int | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        self.callback_manager = callback_manager
        if model_name is not None:
            self.model_name = model_name
        for name, count in {
            "embed_batch_size": embed_batch_size,
            "num_workers": num_workers,
        }.items():
            if count is not None:
                if count < 1:
                    raise InputError(f"{name} must be at least 1, not {count}.")
                setattr(self, name, count)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.model_name!r})"

    def __call__(
        self, nodes: Sequence[Node], *, show_progress: bool = False, num_workers: int | None = None
    ) -> list[Node]:
        """Set the `embedding` of each node, and return the nodes."""
        texts = [node.get_content("embed") for node in nodes]
        vectors = self._in_batches(texts, show_progress, num_workers)
        for node, vector in zip(nodes, vectors, strict=True):
            node.embedding = list(vector)
        return list(nodes)

    def _in_batches(
        self, texts: Sequence[str], show_progress: bool, num_workers: int | None = None
    ) -> Iterable[list[float]]:
        from treadle.support.progress import Bar

        size = self.embed_batch_size
        batches = (texts[start : start + size] for start in range(0, len(texts), size))
        embedded = in_order(self.get_text_embedding_batch, batches, num_workers or self.num_workers)
        vectors = (vector for batch in embedded for vector in batch)
        return Bar(vectors, "Embedding", len(texts), unit="chunk", disable=not show_progress)

    @abstractmethod
    def _get_text_embedding(self, text: str) -> list[float]: ...

    @abstractmethod
    def _get_query_embedding(self, query: str) -> list[float]: ...

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return [self._get_text_embedding(text) for text in texts]

    def tokenize(self, text: str) -> Sequence[object]:
        """The tokens of `text`: an estimate, unless the subclass has its model's own tokenizer."""
        return _ROUGH_TOKEN.findall(text)

    def get_text_embedding(self, text: str) -> list[float]:
        """The vector of a passage."""
        return self._traced([text], lambda: [self._get_text_embedding(text)])[0]

    def get_query_embedding(self, query: str) -> list[float]:
        """The vector of a query."""
        return self._traced([query], lambda: [self._get_query_embedding(query)])[0]

    def get_text_embedding_batch(
        self, texts: Sequence[str], show_progress: bool = False
    ) -> list[list[float]]:
        """The vectors of several passages, in their order."""
        batch = list(texts)
        if show_progress:
            return list(self._in_batches(batch, show_progress))
        vectors = self._traced(batch, lambda: self._get_text_embeddings(batch))
        if len(vectors) != len(batch):
            raise InputError(
                f"{type(self).__name__} gave {len(vectors)} vectors for {len(batch)} texts. "
                "Its _get_text_embeddings must return one for each."
            )
        return vectors

    def similarity(self, embedding1: Sequence[float], embedding2: Sequence[float]) -> float:
        """The cosine of two vectors, from -1 to 1; 0 if either is all zeros."""
        product = sum(a * b for a, b in zip(embedding1, embedding2, strict=True))
        return product / (math.hypot(*embedding1) * math.hypot(*embedding2) or 1)

    def _traced(self, texts: list[str], work: Callable[[], list[list[float]]]) -> list[list[float]]:
        return tracing.called("embedding", self, texts, work)

    async def aget_text_embedding(self, text: str) -> list[float]:
        """`get_text_embedding`, off the event loop."""
        return await asyncio.to_thread(self.get_text_embedding, text)

    async def aget_query_embedding(self, query: str) -> list[float]:
        """`get_query_embedding`, off the event loop."""
        return await asyncio.to_thread(self.get_query_embedding, query)

    async def aget_text_embedding_batch(
        self, texts: Sequence[str], show_progress: bool = False
    ) -> list[list[float]]:
        """`get_text_embedding_batch`, off the event loop."""
        return await asyncio.to_thread(self.get_text_embedding_batch, texts, show_progress)


class MockEmbedding(BaseEmbedding):
    """A model for tests, with nothing to download: texts that share words get similar vectors."""

    def __init__(self, embed_dim: int) -> None:
        if embed_dim < 1:
            raise InputError(f"embed_dim must be at least 1, not {embed_dim}.")
        super().__init__(model_name=f"mock-{embed_dim}")
        self.embed_dim = embed_dim

    def _get_text_embedding(self, text: str) -> list[float]:
        vector = [0.0] * self.embed_dim
        for word in re.findall(r"\w+", text.casefold()):
            vector[zlib.crc32(word.encode()) % self.embed_dim] += 1
        return vector

    def _get_query_embedding(self, query: str) -> list[float]:
        return self._get_text_embedding(query)
