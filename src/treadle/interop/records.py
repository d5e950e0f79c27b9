"""Chunks as a LlamaIndex vector store keeps them, in a form that both frameworks read.

What a store can't hold as it is, is changed, and a note in the metadata says how to undo that.
"""

import json
from collections.abc import Sequence
from itertools import pairwise
from typing import Any
from uuid import NAMESPACE_URL, UUID, uuid5

from llama_index.core.schema import NodeRelationship, RelatedNodeInfo

from treadle.interop.values import our_node, their_node
from treadle.retrieval.filters import as_json
from treadle.retrieval.nodes import TextNode

_NOTE = "_treadle_1"  # the number is its format's version
_EXCLUDED = ("excluded_embed_metadata_keys", "excluded_llm_metadata_keys")


def as_records(nodes: Sequence[TextNode], *, is_flat: bool, needs_uuids: bool) -> list[Any]:
    """LlamaIndex's nodes, each linked to its neighbours in its document."""
    records = [_record(node, is_flat, needs_uuids) for node in nodes]
    for one, after in pairwise(records):
        starts = one.start_char_idx, after.start_char_idx
        if one.ref_doc_id == after.ref_doc_id and None not in starts and starts[0] < starts[1]:
            one.relationships[NodeRelationship.NEXT] = RelatedNodeInfo(node_id=after.id_)
            after.relationships[NodeRelationship.PREVIOUS] = RelatedNodeInfo(node_id=one.id_)
    return records


def from_record(record: Any) -> TextNode:
    """The chunk that was stored."""
    node = our_node(record)
    note = json.loads(node.metadata.pop(_NOTE, "{}"))
    node.id_ = note.get("id", node.id_)
    for key in note.get("json", ()):
        node.metadata[key] = json.loads(node.metadata[key])
    for name in _EXCLUDED:
        setattr(node, name, [key for key in getattr(node, name) if key != _NOTE])
    return node


def _record(node: TextNode, is_flat: bool, needs_uuids: bool) -> Any:
    chunk = TextNode(**dict(node) | {"metadata": as_json(node.metadata)})  # never a Document
    note: dict[str, Any] = {}
    if needs_uuids and not _is_uuid(node.id_):
        note["id"], chunk.id_ = node.id_, str(uuid5(NAMESPACE_URL, node.id_))
    for key, value in chunk.metadata.items():
        if is_flat and isinstance(value, list | dict):
            chunk.metadata[key] = json.dumps(value, ensure_ascii=False)
            note.setdefault("json", []).append(key)
    if note:
        chunk.metadata[_NOTE] = json.dumps(note)
        for name in _EXCLUDED:
            setattr(chunk, name, [*getattr(chunk, name), _NOTE])
    return their_node(chunk)


def _is_uuid(id_: str) -> bool:
    try:
        return str(UUID(id_)) == id_
    except ValueError:
        return False
