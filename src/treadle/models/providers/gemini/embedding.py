"""Google's embedding models, through the google-genai SDK."""

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from treadle.models.providers.remote_embedding import RemoteEmbedding
from treadle.support import tracing
from treadle.support.tracing.callbacks import CallbackManager

if TYPE_CHECKING:
    from google.genai import types

# Later models take no `task_type`, and read their task from the start of the text.
_TAKES_TASK_TYPE = re.compile(r"embedding-(00\d|exp)")


@tracing.provider("gcp.gemini")
class GoogleGenAIEmbedding(RemoteEmbedding):
    """A Gemini embedding model, with `GoogleGenAI`'s key, address, timeout and Vertex AI.

    `embedding_config` is the SDK's `EmbedContentConfig`, or a dict of its fields, such as
    `output_dimensionality`. Unless it names a `task_type`, texts are embedded for retrieval.
    """

    max_tokens = 1024  # by an estimate; the models take 2,048 or more

    def __init__(
        self,
        model_name: str = "gemini-embedding-001",
        *,
        api_key: str | None = None,
        embed_batch_size: int = 100,
        max_retries: int = 2,
        timeout: float | None = 60.0,
        embedding_config: "types.EmbedContentConfig | Mapping[str, Any] | None" = None,
        http_options: "types.HttpOptions | Mapping[str, Any] | None" = None,
        vertexai_config: Mapping[str, Any] | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        from treadle.models.providers.gemini.service import Gemini, types, validated

        self._service = Gemini(
            model_name, api_key, http_options, timeout, max_retries, vertexai_config
        )
        if vertexai_config is not None:  # which takes one text a request for Gemini's models
            embed_batch_size = 1 if "gemini" in model_name else embed_batch_size
        self._config = validated(types.EmbedContentConfig, embedding_config, "embedding_config")
        # An index must refuse vectors of another size or task, and it goes by the name.
        parts = [model_name, self._config.output_dimensionality, self._config.task_type]
        name = ":".join(map(str, filter(None, parts)))
        super().__init__(
            model_name=name, embed_batch_size=embed_batch_size, callback_manager=callback_manager
        )

    async def _embed(self, texts: list[str], query: bool) -> list[list[float]]:
        from google.genai import types

        model, config, lead = self._service.model, self._config.model_copy(), ""
        if config.task_type is None and _TAKES_TASK_TYPE.search(model):
            config.task_type = "RETRIEVAL_QUERY" if query else "RETRIEVAL_DOCUMENT"
        elif config.task_type is None:
            lead = "task: search result | query: " if query else "title: none | text: "
        # Plain strings would be taken for the parts of one content, and get one vector.
        contents = [types.Content(parts=[types.Part(text=lead + text)]) for text in texts]
        async with self._service.client() as client:
            with self._service.reading():
                reply = await client.models.embed_content(
                    model=model, contents=contents, config=config
                )
        return [embedding.values or [] for embedding in reply.embeddings or []]
