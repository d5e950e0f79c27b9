"""The base of embedding models that a server runs."""

from abc import abstractmethod
from functools import partial

from treadle.models.embeddings import BaseEmbedding
from treadle.models.providers.service import Service
from treadle.support.concurrency import asyncio_run


class RemoteEmbedding(BaseEmbedding):
    """A provider sets `_service` and writes `_embed`; this adds batches and retries."""

    _service: Service

    @abstractmethod
    async def _embed(self, texts: list[str], query: bool) -> list[list[float]]:
        """Send one batch once. Raise what `self._service` makes of a failure."""

    async def _embed_all(self, texts: list[str], query: bool) -> list[list[float]]:
        vectors: list[list[float]] = []
        for start in range(0, len(texts), self.embed_batch_size):
            # Services refuse an empty text, and with it the whole batch.
            batch = [text or " " for text in texts[start : start + self.embed_batch_size]]
            found = await self._service.call(partial(self._embed, batch, query))
            if len(found) != len(batch) or not all(map(_is_vector, found)):
                raise self._service.garbled()
            vectors += found
        return vectors

    def _get_text_embeddings(self, texts: list[str]) -> list[list[float]]:
        return asyncio_run(self._embed_all(texts, query=False))

    def _get_text_embedding(self, text: str) -> list[float]:
        return self._get_text_embeddings([text])[0]

    def _get_query_embedding(self, query: str) -> list[float]:
        return asyncio_run(self._embed_all([query], query=True))[0]


def _is_vector(found: object) -> bool:
    return isinstance(found, list) and bool(found) and {*map(type, found)} <= {float, int}
