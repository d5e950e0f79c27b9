"""The chat and embedding models of an Ollama server, through its SDK."""

import json
import os
import weakref
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from treadle.models.messages import ChatRequest, ReplyChunk, ToolSelection, ToolSpec, Usage
from treadle.models.providers.remote import Json, RemoteLLM, choice_in_words, plain_arguments
from treadle.models.providers.remote_embedding import RemoteEmbedding
from treadle.models.providers.service import Service
from treadle.support import tracing
from treadle.support.errors import InputError, MissingExtraError, ModelUnavailableError
from treadle.support.tracing.callbacks import CallbackManager

if TYPE_CHECKING:
    from httpx import Response
    from ollama import AsyncClient

_WINDOW = 8192
_KEPT_BY_SDK = ("type", "items", "description", "enum")


class _OllamaService(Service):
    _sdk = "ollama"

    def __init__(
        self,
        model: str,
        host: str | None,
        max_retries: int,
        timeout: float | None,
        headers: Mapping[str, str] | None,
    ) -> None:
        if find_spec("ollama") is None:
            raise MissingExtraError("ollama")
        host = (host or os.environ.get("OLLAMA_HOST") or "127.0.0.1:11434").strip()
        self._has_scheme = "://" in host  # without one, the SDK's default port is Ollama's
        super().__init__(
            model,
            host if self._has_scheme else f"http://{host}",
            "the address (OLLAMA_HOST or base_url)",
            "OLLAMA_API_KEY",
            os.environ.get("OLLAMA_API_KEY"),
            max_retries,
            timeout,
            headers,
        )

    def _connect(self) -> "AsyncClient":
        import httpx
        import ollama

        return ollama.AsyncClient(
            self.url if self._has_scheme else self.url.removeprefix("http://"),
            timeout=httpx.Timeout(self.timeout, connect=self.connect_timeout),
            headers=self.headers,
            event_hooks={"response": [partial(_OllamaService._check, weakref.proxy(self))]},
        )

    async def _check(self, response: "Response") -> None:
        """Raise before the SDK does, since its error leaves out `Retry-After`."""
        if not response.is_error:
            return
        await response.aread()
        try:
            said = response.json()["error"]
        except (ValueError, LookupError, TypeError):
            said = response.text
        error = self.rejected(response.status_code, said, response.headers)
        if response.status_code == 404:
            raise ModelUnavailableError(f"{error} To get it: `ollama pull {self.model}`.")
        raise error

    def _explain(self, error: Exception) -> Exception | None:
        import httpx
        import ollama

        if isinstance(error, httpx.TimeoutException):
            return self.timed_out()
        if isinstance(error, httpx.RequestError | ConnectionError):
            return self.disconnected()
        return self.rejected(None, error.error) if isinstance(error, ollama.ResponseError) else None


@tracing.provider("ollama")
class Ollama(RemoteLLM):
    """A model of the Ollama server at `base_url` or `OLLAMA_HOST`, by default on this machine.

    The server is told to use `context_window` tokens. `request_timeout` is the longest silence
    from it, in seconds. `additional_kwargs` are the model's options, such as `seed` and `top_p`.
    """

    _provider = "ollama"

    def __init__(
        self,
        model: str,
        base_url: str | None = None,
        *,
        temperature: float | None = None,
        max_tokens: int | None = None,
        max_retries: int = 2,
        request_timeout: float | None = 300.0,
        context_window: int = _WINDOW,
        json_mode: bool = False,
        thinking: bool | str | None = None,
        keep_alive: float | str | None = None,
        is_function_calling_model: bool = True,
        system_prompt: str | None = None,
        additional_kwargs: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        window = _WINDOW if context_window == -1 else context_window  # LlamaIndex's "not given"
        super().__init__(
            _OllamaService(model, base_url, max_retries, request_timeout, headers),
            context_window=(additional_kwargs or {}).get("num_ctx", window),
            num_output=2048,
            temperature=temperature,
            max_tokens=max_tokens,
            system_prompt=system_prompt,
            additional_kwargs=additional_kwargs,
            callback_manager=callback_manager,
        )
        self._metadata.is_function_calling_model = is_function_calling_model
        self.json_mode, self.thinking, self.keep_alive = json_mode, thinking, keep_alive

    async def _attempt(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        body = await self._body(choice_in_words(request))
        part, thinking = None, ""
        calls: list[ToolSelection] = []
        async with self._service.client() as client:
            try:
                parts: Any = await client.chat(self.model, stream=True, **body)  # not yet sent
            except ValidationError as error:
                problem = error.errors()[0]
                raise InputError(
                    f"Ollama can't take this request's {problem['loc'][0]!r}: {problem['msg']}."
                ) from None
            async with aclosing(parts):
                with self._service.reading():
                    async for part in parts:
                        thinking += part.message.thinking or ""
                        calls += [
                            ToolSelection(
                                tool_name=c.function.name, tool_kwargs=c.function.arguments
                            )
                            for c in part.message.tool_calls or ()
                        ]
                        if part.message.content or part.message.thinking:
                            text, thought = part.message.content or "", part.message.thinking or ""
                            yield ReplyChunk(text, thinking=thought)
        if part is None:
            raise self._service.garbled()
        if not part.done:
            raise self._service.cut_off()
        yield ReplyChunk(
            tool_calls=calls,
            usage=Usage(
                prompt_tokens=part.prompt_eval_count or 0, completion_tokens=part.eval_count or 0
            ),
            truncated=part.done_reason == "length",
            additional_kwargs=self._keep(thinking=thinking),
            raw=part.model_dump(exclude_none=True, exclude={"message"}),
        )

    async def _body(self, request: ChatRequest) -> Json:
        names: dict[str | None, str] = {}  # a result names its tool, since calls have no ids here
        messages = []
        for message in request.messages:
            names |= {call.tool_id: call.tool_name for call in message.tool_calls}
            wire = {
                "role": message.role.value,
                "content": message.content,
                "images": [(await image.load())[0] for image in message.images],
                "thinking": self._kept(message).get("thinking"),
                "tool_name": names.get(message.tool_id),
                "tool_calls": [
                    {"function": {"name": call.tool_name, "arguments": plain_arguments(call)}}
                    for call in message.tool_calls
                ],
            }
            messages.append(wire)
        asked = {"temperature": request.temperature, "num_predict": request.max_tokens}
        options = {name: value for name, value in asked.items() if value is not None}
        plain = "json" if self.json_mode else None
        return {
            "messages": messages,
            "tools": list(map(_tool, request.callable_tools)),
            "format": plain if request.schema is None else dict(request.schema),
            "options": {"num_ctx": self.metadata.context_window} | self.additional_kwargs | options,
            "think": self.thinking,
            "keep_alive": self.keep_alive,
        }


def _tool(tool: ToolSpec) -> Json:
    definitions = tool.parameters.get("$defs", {})
    properties = tool.parameters.get("properties", {})
    described = {name: _parameter(schema, definitions) for name, schema in properties.items()}
    parameters = {**tool.parameters, "properties": described}
    return {"type": "function", "function": vars(tool) | {"parameters": parameters}}


def _parameter(schema: Json | bool, definitions: Json) -> Json:
    """A parameter's schema, with the keywords that the SDK would drop put in its description."""

    def resolved(schema: Json | bool) -> Json:
        own = dict(schema) if isinstance(schema, dict) else {}
        named = definitions.get(own.pop("$ref", "").rpartition("/")[2], {})
        return {key: value for key, value in (named | own).items() if key != "title"}

    whole = resolved(schema)
    kept = {key: whole.pop(key) for key in _KEPT_BY_SDK if key in whole}
    if "anyOf" in whole:
        whole["anyOf"] = choices = list(map(resolved, whole["anyOf"]))
        kept.setdefault("type", [c["type"] for c in choices if isinstance(c.get("type"), str)])
    if whole:
        rest = json.dumps(whole, ensure_ascii=False)
        kept["description"] = f"{kept.get('description', '')} JSON schema: {rest}".strip()
    return kept


@tracing.provider("ollama")
class OllamaEmbedding(RemoteEmbedding):
    """An embedding model of the Ollama server at `base_url` or `OLLAMA_HOST`.

    Some models want `query_instruction` and `text_instruction`, which lead each query and passage.
    `ollama_additional_kwargs` are the model's options.
    """

    def __init__(
        self,
        model_name: str,
        base_url: str | None = None,
        *,
        embed_batch_size: int = 32,
        query_instruction: str | None = None,
        text_instruction: str | None = None,
        ollama_additional_kwargs: Mapping[str, Any] | None = None,
        keep_alive: float | str | None = None,
        max_retries: int = 2,
        request_timeout: float | None = 300.0,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        self._service = _OllamaService(model_name, base_url, max_retries, request_timeout, None)
        super().__init__(
            model_name=model_name,
            embed_batch_size=embed_batch_size,
            callback_manager=callback_manager,
        )
        self.query_instruction, self.text_instruction = query_instruction, text_instruction
        self._options, self.keep_alive = ollama_additional_kwargs, keep_alive

    async def _embed(self, texts: list[str], query: bool) -> list[list[float]]:
        if lead := self.query_instruction if query else self.text_instruction:
            texts = [f"{lead.strip()} {text}" for text in texts]
        async with self._service.client() as client:
            with self._service.reading():
                reply = await client.embed(
                    self.model_name, texts, options=self._options, keep_alive=self.keep_alive
                )
        if reply.prompt_eval_count:
            tracing.embedded(reply.prompt_eval_count)
        return [list(vector) for vector in reply.embeddings]
