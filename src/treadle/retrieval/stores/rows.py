"""A chunk as a row of a table, and what every store checks before it takes one."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from treadle.retrieval.filters import as_json
from treadle.retrieval.keywords import searchable
from treadle.retrieval.nodes import TextNode, lead_of
from treadle.retrieval.ranking import Floats
from treadle.support.errors import InputError

NODES = "SELECT node_id, document, metadata, other_fields, text FROM chunks"
_OTHER_FIELDS = set(TextNode.model_fields) - {"id_", "ref_doc_id", "metadata", "text", "embedding"}


def row_of(node: TextNode) -> list[str | None]:
    """The columns of `NODES`."""
    try:
        metadata = json.dumps(as_json(node.metadata))
    except ValueError as error:
        owner = node.ref_doc_id or node.id_
        raise InputError(f"The metadata of {owner!r} must fit JSON: {error}") from error
    fields = node.model_dump_json(include=_OTHER_FIELDS, exclude_defaults=True)
    return [node.id_, node.ref_doc_id, metadata, fields, node.text]


def node_of(row: Sequence[Any]) -> TextNode:
    """The node that `row_of` was given, without its embedding."""
    id_, document, metadata, fields, text = row
    return TextNode(
        id_=id_, ref_doc_id=document, metadata=json.loads(metadata), text=text, **json.loads(fields)
    )


def keywords_of(node: TextNode) -> tuple[str, str]:
    """What keyword search reads: the chunk's lead with its file's name, and its body."""
    return searchable(f"{lead_of(node)}{node.metadata.get('file', '')}"), searchable(node.text)


def check_format(index: str, found: int, known: int) -> None:
    """Refuse another version's layout. `index` is what the index is called in the error."""
    if found != known:
        raise InputError(
            f"{index} has format {found}, and this treadle reads format {known}. "
            "Upgrade treadle, or delete the index to build it anew."
        )


def check_model(index: str, stored: str | None, given: str | None) -> None:
    """Refuse another embedding model, if both are known."""
    if stored and given and stored != given:
        raise InputError(
            f"{index} was built with the embedding model {stored!r}, not "
            f"{given!r}. Use that model, or delete the index to build it anew."
        )


def check_finite(vectors: Floats) -> None:
    """Refuse vectors that have no cosine with any other."""
    if not (vectors.size and np.isfinite(vectors).all()):
        raise InputError("An embedding is empty, or holds NaN or infinity. Check its model.")


def check_vectors(index: str, dimensions: int, vectors: Floats) -> None:
    """Refuse vectors that can't be compared with the stored ones, if there are any."""
    check_finite(vectors)
    if dimensions and vectors.shape[-1] != dimensions:
        raise InputError(
            f"{index} holds vectors of {dimensions} numbers, but was given one of "
            f"{vectors.shape[-1]}. Use the embedding model that built it."
        )


@contextmanager
def whole_characters() -> Iterator[None]:
    """Explain the failure to encode half of a surrogate pair."""
    try:
        yield
    except UnicodeEncodeError as error:
        near = error.object[max(error.start - 20, 0) : error.end]
        raise InputError(
            f"The text {near!a} ends in half of a character. Decode its source again."
        ) from error
