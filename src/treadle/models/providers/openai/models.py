"""OpenAI's models, and those of any server that speaks its protocols, through its SDK."""

import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from typing import Any, Literal

from treadle.models.messages import ChatRequest, ReplyChunk
from treadle.models.providers.openai import chat, chat_stream, responses
from treadle.models.providers.openai.chat import Quirk
from treadle.models.providers.remote import Json, RemoteLLM
from treadle.models.providers.remote_embedding import RemoteEmbedding
from treadle.models.providers.sdk import OPENAI, VendorService
from treadle.support import tracing
from treadle.support.errors import InputError
from treadle.support.tracing.callbacks import CallbackManager

# The start of a name, its window, and the part of that kept for the reply. The first match counts.
_WINDOWS = [
    (r"gpt-3\.5", 16_385, 4096),
    (r"gpt-4-32k", 32_768, 4096),
    (r"gpt-4($|:|-0314|-0613)", 8192, 2048),
    (r"gpt-4\.1", 1_047_576, 4096),
    (r"gpt-[\d.]+-chat|gpt-5\.3$|o1-(mini|preview)", 128_000, 4096),
    (r"gpt-5(\.[1-3])?($|[-:])|gpt-5\.4-(mini|nano)", 400_000, 128_000),
    (r"gpt-[56]", 1_050_000, 128_000),
    (r"o\d|codex-mini", 200_000, 25_000),
    (r"", 128_000, 4096),
]
_REASONING = re.compile(r"(?!.*-(chat|search))(o\d|gpt-[5-9]|codex-|computer-use)")


@tracing.provider("openai")
class OpenAI(RemoteLLM):
    """A model of OpenAI's, or of the compatible server at `api_base` or `OPENAI_BASE_URL`.

    The key is `api_key` or `OPENAI_API_KEY`; a compatible server may need none. `timeout` is the
    longest silence from the server, in seconds. `api` is `"responses"` for OpenAI's reasoning
    models and `"chat"` for the rest. `additional_kwargs` go into each request's body.
    """

    _provider = "openai"
    _service: VendorService

    def __init__(
        self,
        model: str = "gpt-5.4-mini",
        *,
        api_key: str | None = None,
        api_base: str | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        max_retries: int = 2,
        timeout: float | None = 300.0,
        context_window: int | None = None,
        api: Literal["chat", "responses"] | None = None,
        reasoning_effort: str | None = None,
        system_prompt: str | None = None,
        additional_kwargs: Mapping[str, Any] | None = None,
        default_headers: Mapping[str, str] | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        if api not in (None, "chat", "responses"):
            raise InputError(f'api must be "chat" or "responses", not {api!r}.')
        family = str(model).removeprefix("ft:")
        _, window, reply = next(row for row in _WINDOWS if re.match(row[0], family))
        super().__init__(
            VendorService(OPENAI, model, api_base, api_key, max_retries, timeout, default_headers),
            context_window=window if context_window is None else context_window,
            num_output=reply,
            temperature=temperature,
            max_tokens=max_tokens,
            system_prompt=system_prompt,
            additional_kwargs=additional_kwargs,
            callback_manager=callback_manager,
        )
        self.api_base = self._service.url
        self.reasoning_effort = reasoning_effort
        reasons = bool(_REASONING.match(family))
        is_openais = reasons or self._service.is_official
        self._quirks = {Quirk.COMPLETION_TOKENS} if is_openais else set()
        self._seals_reasoning = True
        self.api = api or ("responses" if reasons else "chat")

    async def _attempt(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        async with self._service.client() as client:
            if self.api == "responses":
                body = responses.body(request, self._kept, self.reasoning_effort)
                stream = await self._create_response(client, body)
                reply = responses.read(stream, self._service, self._keep)
            else:
                how = self.reasoning_effort, self._quirks, self._service.is_official
                body = chat.body(request, self._kept, *how)
                stream = await self._create(client.chat.completions, body)
                reply = chat_stream.read(stream, self._service, self._keep)
            async with stream, aclosing(reply):
                with self._service.reading():
                    async for chunk in reply:
                        yield chunk

    def _adapt_to(self, complaint: str) -> str | None:
        quirk = next((each for each in Quirk if re.search(each.value, complaint)), None)
        if quirk is None or self.api != "chat":
            return None
        self._quirks |= (
            {quirk, Quirk.ALTERNATING_ROLES} if quirk is Quirk.NO_SYSTEM_ROLE else {quirk}
        )
        return quirk.name

    async def _create_response(self, client: Any, body: Json) -> Any:
        """Ask for the reasoning too, until the model refuses that because it has none."""
        from openai import BadRequestError

        if self._seals_reasoning:
            try:
                return await self._create(client.responses, body | responses.WITH_REASONING)
            except BadRequestError as error:
                if error.param != "include":
                    raise
                self._seals_reasoning = False
        return await self._create(client.responses, body)

    async def _create(self, endpoint: Any, body: Json) -> Any:
        given = {name: value for name, value in body.items() if value is not None}
        extra = self._extra_body(given)
        return await endpoint.create(model=self.model, stream=True, extra_body=extra, **given)


class OpenAILike(OpenAI):
    """A model on a server of your own that speaks Chat Completions: vLLM, llama.cpp, LM Studio.

    It takes `OpenAI`'s arguments, but never falls back on OpenAI's own service.
    """

    def __init__(
        self,
        model: str,
        *,
        api_base: str | None = None,
        context_window: int = 8192,
        is_chat_model: bool = True,
        is_function_calling_model: bool = True,
        **options: Any,
    ) -> None:
        if not (api_base or OPENAI.address_from_environment()):
            raise InputError("OpenAILike needs its server's address: pass api_base.")
        if not is_chat_model:
            raise InputError("OpenAILike speaks to chat models only: pass is_chat_model=True.")
        options.setdefault("api", "chat")
        super().__init__(model, api_base=api_base, context_window=context_window, **options)
        self._metadata.is_function_calling_model = is_function_calling_model


@tracing.provider("openai")
class OpenAIEmbedding(RemoteEmbedding):
    """An embedding model of OpenAI's, or of a compatible server. See `OpenAI` for the arguments.

    `dimensions` shortens the vectors, for models that allow it. `model_name` is `model`.
    """

    max_tokens = 1024  # well below the window: a passage of 8,000 tokens is found by nothing in it

    def __init__(
        self,
        model: str = "text-embedding-ada-002",
        *,
        model_name: str | None = None,
        dimensions: int | None = None,
        embed_batch_size: int = 100,
        api_key: str | None = None,
        api_base: str | None = None,
        max_retries: int = 6,
        timeout: float | None = 60.0,
        default_headers: Mapping[str, str] | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        model = model_name or model
        self._service = VendorService(
            OPENAI, model, api_base, api_key, max_retries, timeout, default_headers
        )
        super().__init__(
            model_name=model, embed_batch_size=embed_batch_size, callback_manager=callback_manager
        )
        self.dimensions = dimensions

    async def _embed(self, texts: list[str], query: bool) -> list[list[float]]:
        size = {} if self.dimensions is None else {"dimensions": self.dimensions}
        async with self._service.client() as client:
            with self._service.reading():
                reply = await client.embeddings.create(
                    model=self.model_name, input=texts, encoding_format="float", **size
                )
                if tokens := getattr(reply.usage, "prompt_tokens", None):
                    tracing.embedded(tokens)
                return [row.embedding for row in sorted(reply.data, key=lambda row: row.index or 0)]
