"""Runs transformations, which may be the user's own, over documents."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from copy import deepcopy

from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.nodes import Document, TextNode
from treadle.support.errors import InputError
from treadle.support.settings import Settings
from treadle.support.unwrapped import refuse_unwrapped

Transformation = Callable[[list[TextNode]], Sequence[TextNode]]


def checked_stages(given: Sequence[Transformation] | None) -> list[Transformation]:
    """`given` as a list, or `Settings.transformations` for None."""
    if given is None:
        return list(Settings.transformations)
    refuse_unwrapped(given)
    if not isinstance(given, Sequence) or any(
        isinstance(stage, type) or not callable(stage) for stage in given
    ):
        raise InputError(
            f"transformations must be a list such as [SentenceSplitter()], not {given!r:.80}."
        )
    return list(given)


def checked_nodes(given: Iterable[TextNode], name: str) -> Iterator[TextNode]:
    """Each of `given`, which must be nodes. `name` is what they are called in the error."""
    if isinstance(given, TextNode | str) or not isinstance(given, Iterable):
        raise InputError(f"{name} must be a list of documents or nodes, not {given!r:.60}.")
    for node in given:
        if not isinstance(node, TextNode):
            refuse_unwrapped(node)
            raise InputError(
                f"{name} must hold treadle's documents or nodes, not {node!r:.60}. "
                "Wrap a text as Document(text=...)."
            )
        yield node


def transformed(
    sources: Sequence[TextNode], stages: Sequence[Transformation], model: BaseEmbedding | None
) -> list[TextNode]:
    """What `stages` make of copies of `sources`. A splitter counts tokens as `model` does."""
    nodes = [_copy(source) for source in sources]
    with Settings.override(embed_model=model) if model else nullcontext():
        for stage in stages:
            name = getattr(stage, "__name__", type(stage).__name__)
            nodes = list(checked_nodes(stage(nodes), f"What the transformation {name} returns"))
    known = {source.id_ for source in sources}
    for node in nodes:
        if len(sources) == 1:
            node.ref_doc_id = sources[0].ref_doc_id or sources[0].id_
        elif node.ref_doc_id is None and node.id_ in known:  # never split: its own chunk
            node.ref_doc_id = node.id_
    return nodes


def embedding_model_in(stages: Sequence[Transformation]) -> BaseEmbedding | None:
    """The last of `stages` that is an embedding model."""
    return next((stage for stage in reversed(stages) if isinstance(stage, BaseEmbedding)), None)


def as_chunk(node: TextNode) -> TextNode:
    """`node`; a document that stands as a chunk belongs to itself."""
    if isinstance(node, Document) and node.ref_doc_id is None:
        return node.model_copy(update={"ref_doc_id": node.id_})
    return node


def _copy(source: TextNode) -> TextNode:
    """A copy to change in place. Half a surrogate pair, which nothing can store, becomes `?`."""
    copy = deepcopy(source)
    copy.text = copy.text.encode(errors="replace").decode()
    return copy
