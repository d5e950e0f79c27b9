"""Memory blocks: what a `Memory` shows a model beside the newest messages."""

import re
from abc import abstractmethod
from collections.abc import Sequence
from hashlib import sha256
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from treadle.models.messages import ChatMessage, TextBlock
from treadle.models.prompts.templates import PromptTemplate
from treadle.models.registry import llm_or_default
from treadle.models.window import Window

if TYPE_CHECKING:
    from treadle.retrieval.indexes.vector import VectorStoreIndex

T = TypeVar("T")

_FIND_FACTS = PromptTemplate(
    "Conversation:\n{said}\n\nList the lasting facts that the user has told about themselves or "
    'their work, each on a line that begins with "- ". If there are none, write "None".'
)
_FEWER_FACTS = PromptTemplate(
    "Facts, oldest first:\n{said}\n\nMerge them into at most {count}, each on a line that begins "
    'with "- ". Where two disagree, keep the later.'
)
_LISTED = re.compile(r"<fact>(.+?)</fact>|^\s*(?:[-*•]|\d+[.)]) +(.+)", re.MULTILINE)


class BaseMemoryBlock(BaseModel, Generic[T]):
    """Something that a `Memory` shows beside its messages. A subclass writes `_aget` and `_aput`.

    `_aput(messages)` is given the messages that no longer fit, unless `accept_short_term_memory` is
    false. `_aget(messages, **keywords)` is given the newest, and returns text, or a list of text
    blocks or messages. If all the blocks don't fit, that with the highest `priority` number is cut
    first, and one with 0 never is.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True, extra="forbid", defer_build=True)

    name: str
    description: str | None = None
    priority: int = 0
    accept_short_term_memory: bool = True

    @abstractmethod
    async def _aget(self, messages: list[ChatMessage] | None = None, **block_kwargs: Any) -> T: ...

    @abstractmethod
    async def _aput(self, messages: list[ChatMessage]) -> None: ...

    async def aget(self, messages: list[ChatMessage] | None = None, **block_kwargs: Any) -> T:
        """What the block has to show for these messages."""
        return await self._aget(messages, **block_kwargs)

    async def aput(
        self,
        messages: Sequence[ChatMessage],
        from_short_term_memory: bool = False,
        session_id: str | None = None,
    ) -> None:
        """Give it messages. They carry `session_id` in their `additional_kwargs`."""
        if self.accept_short_term_memory or not from_short_term_memory:
            copies = [message.model_copy(deep=True) for message in messages]
            for each in copies if session_id else ():
                each.additional_kwargs["session_id"] = session_id
            await self._aput(copies)

    async def atruncate(self, content: T, tokens_to_truncate: int) -> T | None:
        """`content`, shorter by that many tokens. Whatever is still too long loses its end."""
        return content


class StaticMemoryBlock(BaseMemoryBlock[str]):
    """A text that is always shown."""

    name: str = "StaticContent"
    static_content: str | list[TextBlock]

    async def _aget(self, messages: list[ChatMessage] | None = None, **block_kwargs: Any) -> str:
        return text_of(self.static_content)

    async def _aput(self, messages: list[ChatMessage]) -> None:
        """It learns nothing."""


class FactExtractionMemoryBlock(BaseMemoryBlock[str]):
    """The `facts` that `llm` finds in old messages. It merges them to keep within `max_facts`."""

    name: str = "ExtractedFacts"
    llm: Any = Field(default=None, exclude=True)
    facts: list[str] = Field(default_factory=list)
    max_facts: int = Field(default=50, ge=1)

    async def _aget(self, messages: list[ChatMessage] | None = None, **block_kwargs: Any) -> str:
        return "\n".join(f"<fact>{fact}</fact>" for fact in self.facts)

    async def _aput(self, messages: list[ChatMessage]) -> None:
        found = await self._listed(_FIND_FACTS, _said(messages))
        facts = list(dict.fromkeys([*self.facts, *found]))
        if len(facts) > self.max_facts:
            fewer = _FEWER_FACTS.partial_format(count=self.max_facts)
            facts = await self._listed(fewer, "\n".join(facts)) or facts
        self.facts = facts[-self.max_facts :]

    async def _listed(self, prompt: Any, text: str) -> list[str]:
        window = Window.of(llm_or_default(self.llm))
        parts = window.split(text, window.room(prompt)) if text else []
        replies = [await window.llm.apredict(prompt, said=part) for part in parts]
        return ["".join(pair).strip() for reply in replies for pair in _LISTED.findall(reply)]


class VectorMemoryBlock(BaseMemoryBlock[str]):
    """The passages of a session's old messages that best match its newest, from a `vector_store`.

    `retrieval_context_window` is how many of the newest are searched for.
    """

    name: str = "RetrievedMessages"
    vector_store: Any = Field(exclude=True)
    embed_model: Any = Field(default=None, exclude=True)
    similarity_top_k: int = 2
    retrieval_context_window: int = Field(default=5, ge=1)

    def _index(self) -> "VectorStoreIndex":
        from treadle.retrieval.indexes.vector import VectorStoreIndex

        return VectorStoreIndex.from_vector_store(self.vector_store, self.embed_model)

    async def _aget(self, messages: list[ChatMessage] | None = None, **block_kwargs: Any) -> str:
        from treadle.retrieval.filters import MetadataFilter, MetadataFilters
        from treadle.retrieval.search.retrievers import MAX_QUERY

        if not (query := _said((messages or [])[-self.retrieval_context_window :])):
            return ""
        own = MetadataFilter(key="session_id", value=block_kwargs.get("session_id") or "")
        retriever = self._index().as_retriever(
            similarity_top_k=self.similarity_top_k, filters=MetadataFilters(filters=[own])
        )
        return "\n\n".join(hit.text for hit in await retriever.aretrieve(query[-MAX_QUERY:]))

    async def _aput(self, messages: list[ChatMessage]) -> None:
        from treadle.retrieval.nodes import Document

        if text := _said(messages):
            session = messages[0].additional_kwargs.get("session_id", "")
            id_ = sha256(f"{session}\n{text}".encode(errors="replace")).hexdigest()
            await self._index().ainsert(
                Document(text=text, id_=id_, metadata={"session_id": session})
            )


def _said(messages: Sequence[ChatMessage]) -> str:
    return "\n".join(str(message) for message in messages if message.content.strip())


def text_of(content: Any) -> str:
    """What a block gave, as text."""
    if isinstance(content, list):
        return "\n".join(getattr(part, "text", None) or str(part) for part in content)
    return str(content or "")
