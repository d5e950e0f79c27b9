"""Documents, hits, filters and answers are converted here between LlamaIndex and treadle."""

from copy import deepcopy
from typing import Any

from llama_index.core import schema
from llama_index.core.vector_stores import types
from pydantic import ValidationError

from treadle.retrieval.engines.responses import Response
from treadle.retrieval.filters import FilterCondition, FilterOperator, MetadataFilters
from treadle.retrieval.nodes import Document, NodeWithScore, QueryBundle, TextNode
from treadle.retrieval.stores.vector_store import VectorStoreQuery
from treadle.support.errors import InputError

_SHARED = ("metadata", "excluded_embed_metadata_keys", "excluded_llm_metadata_keys")
_OFFSETS = ("start_char_idx", "end_char_idx")


def our_node(node: Any) -> TextNode:
    """A copy of a document or node. Of its relationships, treadle's have only the source."""
    kind: type[TextNode] = Document if isinstance(node, schema.Document) else TextNode
    fields: dict[str, Any] = {name: deepcopy(getattr(node, name)) for name in _SHARED}
    fields |= {name: getattr(node, name, None) for name in _OFFSETS}
    ours = kind(
        text=node.get_content(schema.MetadataMode.NONE),
        id_=node.id_,
        ref_doc_id=node.ref_doc_id,
        embedding=node.embedding,
        **fields,
    )
    if "id_" not in node.model_fields_set:  # a random id, which a folder's reader makes stable
        ours.model_fields_set.discard("id_")
    return ours


def their_node(node: TextNode) -> Any:
    """A copy of a document or node, as LlamaIndex's."""
    fields = {name: deepcopy(getattr(node, name)) for name in _SHARED}
    fields |= {"text": node.text, "id_": node.id_, "embedding": node.embedding}
    if node.ref_doc_id is not None:
        source = schema.RelatedNodeInfo(node_id=node.ref_doc_id)
        fields["relationships"] = {schema.NodeRelationship.SOURCE: source}
    if isinstance(node, Document):
        return schema.Document(**fields)
    return schema.TextNode(**fields, **{name: getattr(node, name) for name in _OFFSETS})


def our_hit(hit: Any) -> NodeWithScore:
    """A search hit, as treadle's."""
    return NodeWithScore(node=our_node(hit.node), score=hit.score)


def our_response(response: Any) -> Response:
    """A query engine's answer, whole, with its sources."""
    return Response(str(response), source_nodes=[our_hit(hit) for hit in response.source_nodes])


def our_filters(filters: Any) -> MetadataFilters:
    """The same conditions, if treadle has their operators."""
    try:
        return MetadataFilters.model_validate(filters.model_dump(mode="json"))
    except ValidationError:
        raise InputError(
            f"treadle's filters have the operators {', '.join(FilterOperator)}, joined by 'and' or "
            "'or'. Write these filters with those."
        ) from None


def their_filters(filters: MetadataFilters | None) -> Any:
    """The same conditions; None if they keep every chunk, which stores can't all be told."""
    if filters is None:
        return None
    parts = [
        their_filters(each)
        if isinstance(each, MetadataFilters)
        else types.MetadataFilter.model_construct(  # whose check refuses True, though stores don't
            key=each.key, value=each.value, operator=types.FilterOperator(each.operator.value)
        )
        for each in filters.filters
    ]
    kept = [part for part in parts if part is not None]
    if not kept or (filters.condition is FilterCondition.OR and len(kept) < len(parts)):
        return None
    return types.MetadataFilters(filters=kept, condition=filters.condition.value)


def theirs(value: Any) -> Any:
    """`value` as LlamaIndex's, if it is one of treadle's values; otherwise itself."""
    match value:
        case TextNode():
            return their_node(value)
        case NodeWithScore():
            return schema.NodeWithScore(node=their_node(value.node), score=value.score)
        case QueryBundle():
            return schema.QueryBundle(value.query_str, embedding=value.embedding)
        case MetadataFilters():
            return their_filters(value)
        case VectorStoreQuery():
            return types.VectorStoreQuery(**vars(value) | {"filters": their_filters(value.filters)})
    return value
