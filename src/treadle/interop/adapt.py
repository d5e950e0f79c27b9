"""`from_llama_index` is the way in for a LlamaIndex object, and gives its adapter.

The adapters import LlamaIndex, so they are loaded only when such an object is given.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, overload

from treadle.support.errors import InputError
from treadle.support.unwrapped import is_ours, llama_index_bases

if TYPE_CHECKING:
    from treadle.agents.tools.base import BaseTool
    from treadle.interop.llm import WrappedLLM
    from treadle.interop.parts import WrappedEmbedding, WrappedReader
    from treadle.interop.tools import WrappedTool, WrappedToolSpec
    from treadle.interop.vector_store import WrappedVectorStore
    from treadle.models.embeddings import BaseEmbedding
    from treadle.models.llm import LLM
    from treadle.retrieval.nodes import Document, TextNode
    from treadle.retrieval.readers.base import BaseReader

Own = TypeVar("Own", bound="LLM | BaseEmbedding | BaseReader | BaseTool | TextNode")


# Each is known by a method that only its kind has, so that type checkers need no LlamaIndex.
class _LLM(Protocol):
    def convert_chat_messages(self, *args: Any, **kwargs: Any) -> Any: ...


class _Embedding(Protocol):
    def get_agg_embedding_from_queries(self, *args: Any, **kwargs: Any) -> Any: ...


class _VectorStore(Protocol):
    stores_text: bool


class _Reader(Protocol):
    def load_langchain_documents(self, *args: Any, **kwargs: Any) -> Any: ...


class _Tool(Protocol):
    def to_langchain_tool(self, *args: Any, **kwargs: Any) -> Any: ...


class _ToolSpec(Protocol):
    def to_tool_list(self, *args: Any, **kwargs: Any) -> Any: ...


class _Document(Protocol):
    def to_langchain_format(self) -> Any: ...


@overload
def from_llama_index(obj: Own) -> Own: ...
@overload
def from_llama_index(obj: _LLM) -> WrappedLLM: ...
@overload
def from_llama_index(obj: _Embedding) -> WrappedEmbedding: ...
@overload
def from_llama_index(obj: _VectorStore) -> WrappedVectorStore: ...
@overload
def from_llama_index(obj: _Reader) -> WrappedReader: ...
@overload
def from_llama_index(obj: _Tool) -> WrappedTool: ...
@overload
def from_llama_index(obj: _ToolSpec) -> WrappedToolSpec: ...
@overload
def from_llama_index(obj: _Document) -> Document: ...
@overload
def from_llama_index(obj: Sequence[_Tool]) -> list[WrappedTool]: ...
@overload
def from_llama_index(obj: Sequence[_Document]) -> list[Document]: ...
@overload
def from_llama_index(obj: object) -> Any: ...
def from_llama_index(obj: object) -> Any:
    """Make a treadle part of a LlamaIndex vector store, LLM, embedding model, reader or tool.

    It also takes a tool spec, node parser, postprocessor, retriever, query engine, document, node
    or message, and a list of any of these. treadle's own objects are returned as they are. A part
    passes attributes that it lacks on to the original, which is its `wrapped`.
    """
    if isinstance(obj, list | tuple):  # a list of tools may hold plain functions
        return [_adapted(each) if callable(each) else from_llama_index(each) for each in obj]
    if (part := _adapted(obj)) is not obj or any(map(is_ours, type(obj).__mro__)):
        return part
    if isinstance(obj, type):
        raise InputError(
            f"from_llama_index takes an object, not a class. Give {obj.__name__}(...)."
        )
    raise InputError(
        "from_llama_index takes a LlamaIndex vector store, LLM, embedding model, reader, tool, "
        "tool spec, node parser, postprocessor, retriever, query engine, document or message, "
        f"not a {type(obj).__name__}."
        + (" Use treadle's class for that job." if llama_index_bases(obj) else "")
    )


def _adapted(value: object) -> Any:
    if not llama_index_bases(value):
        return value
    # Each of these modules registers its adapters as it is imported.
    from treadle.interop import llm, parts, tools, vector_store, wrapper  # noqa: F401

    return wrapper.adapted(value)
