"""An embedding model's name becomes a model here, without loading the language models."""

from treadle.models.embeddings import BaseEmbedding
from treadle.models.providers import from_entry_point
from treadle.support.errors import InputError
from treadle.support.settings import Setting
from treadle.support.unwrapped import refuse_unwrapped


def resolve_embed_model(given: BaseEmbedding | str | None) -> BaseEmbedding:
    """The model that `given` stands for: itself, `PREFIX:NAME`, or the local MiniLM for None.

    A prefix is an entry point in the group `treadle.embeddings`, which is called with the name.
    """
    if isinstance(given, BaseEmbedding):
        return given
    refuse_unwrapped(given)
    if given is None or given == "local":
        from treadle.models.providers.local.embedding import HuggingFaceEmbedding

        return HuggingFaceEmbedding()
    if not isinstance(given, str):
        raise InputError(
            f"{type(given).__name__} is not an embedding model. "
            "Give a BaseEmbedding, or a name such as 'local:REPO_OR_PATH'."
        )
    model: BaseEmbedding = from_entry_point(
        given, "treadle.embeddings", f"embedding model {given!r}"
    )
    return model


default_embed_model = Setting("embed_model", resolve_embed_model)
