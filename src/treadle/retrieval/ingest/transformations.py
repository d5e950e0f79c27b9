"""Transformations, which may be the user's own, turn documents into chunks."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from copy import deepcopy

from treadle.models.embedding_registry import default_embed_model
from treadle.models.embeddings import BaseEmbedding
from treadle.retrieval.ingest.splitter import SentenceSplitter
from treadle.retrieval.nodes import Document, TextNode, checked_nodes
from treadle.support.errors import InputError
from treadle.support.settings import Setting, current_choice
from treadle.support.unwrapped import refuse_unwrapped

Transformation = Callable[[list[TextNode]], Sequence[TextNode]]


def resolve_node_parser(given: Transformation | None) -> Transformation:
    """`given`, or a `SentenceSplitter` for None."""
    return SentenceSplitter() if given is None else given


def default_transformations() -> list[Transformation]:
    """`Settings.transformations`, which by default holds only `Settings.node_parser`."""
    given: list[Transformation] | None = current_choice("transformations").given
    return _parser_alone() if given is None else given


# The list is kept with its parser, so that what a user appends to it stays.
_node_parser = Setting("node_parser", resolve_node_parser)
_parser_alone = Setting("node_parser", lambda _: [_node_parser()])


def checked_stages(given: Sequence[Transformation] | None) -> list[Transformation]:
    """`given` as a list, or `Settings.transformations` for None."""
    if given is None:
        return list(default_transformations())
    refuse_unwrapped(given)
    if not isinstance(given, Sequence) or any(
        isinstance(stage, type) or not callable(stage) for stage in given
    ):
        raise InputError(
            f"transformations must be a list such as [SentenceSplitter()], not {given!r:.80}."
        )
    return list(given)


def transformed(
    sources: Sequence[TextNode], stages: Sequence[Transformation], model: BaseEmbedding | None
) -> list[TextNode]:
    """What `stages` make of copies of `sources`. A splitter counts tokens as `model` does."""
    nodes = [_copy(source) for source in sources]
    with default_embed_model.override(model) if model else nullcontext():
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
