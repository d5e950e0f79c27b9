"""Long-term memory: an index of the messages that no longer fit a prompt, and what it finds."""

import threading
from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from typing import TYPE_CHECKING, Any

from treadle.agents.memory.history import Exchange, newest_within, surely_fits
from treadle.models.budget import Budget
from treadle.models.embedding_registry import default_embed_model
from treadle.models.embeddings import BaseEmbedding, MockEmbedding
from treadle.models.messages import ChatMessage, MessageRole, TextBlock
from treadle.settings import Settings

if TYPE_CHECKING:
    from treadle.retrieval.indexes.vector import VectorStoreIndex

_SHARE = 3  # what is recalled takes at most a third of the room
_NO_MODEL = MockEmbedding(1)
_FRAME = "From earlier in this conversation:\n\n{}\n\n---\n"


def with_recalled(question: ChatMessage, recalled: str) -> ChatMessage:
    """Put what was recalled for a question ahead of it."""
    if not recalled:
        return question
    return question.model_copy(update={"blocks": [TextBlock(text=recalled), *question.blocks]})


def old_rounds(
    history: Sequence[Exchange], question_at: int, room: int, budget: Budget, start: int = 0
) -> tuple[list[str], int]:
    """List the text of each round from `start` on that may not fit in `room` beside what is
    recalled, and give the position after them.

    A round is a user's message and all that followed it. None is old while everything fits.
    """
    if not start and (
        surely_fits(history, room)
        or not newest_within(history, range(len(history)), room, budget)[0]
    ):
        return [], 0
    oldest_shown, _ = newest_within(history, range(len(history)), room - room // _SHARE, budget)
    rounds: list[list[str]] = []
    at = start
    for at, exchange in enumerate(history[start : question_at + 1], start):
        if at == 0 and exchange.role == MessageRole.SYSTEM:
            continue  # it is always shown
        if exchange.role == MessageRole.USER or not rounds:
            if at >= min(oldest_shown, question_at):
                break
            rounds.append([])
        rounds[-1] += [line for message in exchange.messages for line in _lines(message)]
    return ["\n".join(lines).encode(errors="replace").decode() for lines in rounds], at


def _lines(message: ChatMessage) -> Iterator[str]:
    if message.content:
        yield str(message)
    for call in message.tool_calls:
        yield f"{message.role} called {call.tool_name} with {call.tool_kwargs}"


def recalled_text(passages: Sequence[tuple[int, str]], room: int, budget: Budget) -> str:
    """Join the best of the numbered passages that fit in their share of `room`, oldest first."""
    left = room // _SHARE - budget.count(_FRAME)
    kept: list[tuple[int, str]] = []
    for position, text in passages:
        if not kept:  # a part of the best is worth more than nothing
            text = budget.trim(text, left)
        elif budget.count(text) > left:
            continue
        left -= budget.count(text + "\n\n")
        kept.append((position, text))
    return _FRAME.format(body) if (body := "\n\n".join(text for _, text in sorted(kept))) else ""


@dataclass(init=False, repr=False)  # with no fields, so that it never makes two memories unequal
class Archive:
    """The index of a memory's old rounds. It is only a cache, which a copy builds again."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._model: BaseEmbedding | None = None
        self._index: VectorStoreIndex | None = None
        self._rounds: list[str] = []
        self._passages = 0
        self._vectors: dict[str, str] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Archive, ()

    def search(
        self,
        rounds: list[str],
        vectors: Mapping[str, str],
        query: str,
        count: int,
        by_meaning: bool = True,
    ) -> tuple[list[tuple[int, str]], dict[str, str]]:
        """Return the best passages of `rounds` with their numbers, and `vectors` with any new."""
        from treadle.retrieval.indexes.vector import VectorStoreIndex
        from treadle.retrieval.search.retrievers import MAX_QUERY

        model = Settings.embed_model if by_meaning else _NO_MODEL
        with self._lock:
            is_stale = model is not self._model or rounds[: len(self._rounds)] != self._rounds
            if self._index is None or is_stale:
                self._index, self._model = VectorStoreIndex(embed_model=model), model
                self._rounds, self._passages = [], 0
            self._vectors.update(vectors)
            self._add(self._index, model, rounds[len(self._rounds) :])
            retriever = self._index.as_retriever(
                similarity_top_k=count, alpha=None if by_meaning else 0
            )
            hits = retriever.retrieve(query.strip()[:MAX_QUERY])
            return [(int(hit.node_id), hit.text) for hit in hits], dict(self._vectors)

    def _add(self, index: "VectorStoreIndex", model: "BaseEmbedding", rounds: list[str]) -> None:
        from treadle.retrieval.ingest.splitter import SentenceSplitter
        from treadle.retrieval.nodes import TextNode

        with default_embed_model.override(model):
            texts = [text for each in rounds for text in SentenceSplitter().split_text(each)]
        keys = [_key(model, text) for text in texts]
        new = {key: text for key, text in zip(keys, texts, strict=True) if key not in self._vectors}
        embedded = model.get_text_embedding_batch(list(new.values())) if new else []
        for key, vector in zip(new, embedded, strict=True):
            self._vectors[key] = b64encode(array("f", vector)).decode()
        nodes = [
            TextNode(id_=str(n), text=text, embedding=list(array("f", b64decode(self._vectors[k]))))
            for n, (k, text) in enumerate(zip(keys, texts, strict=True), self._passages)
        ]
        index.insert_nodes(nodes)
        self._rounds += rounds
        self._passages += len(nodes)


def _key(model: "BaseEmbedding", text: str) -> str:
    return sha256(f"{model.model_name or type(model).__name__}\n{text}".encode()).hexdigest()[:32]
