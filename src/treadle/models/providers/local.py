"""A chat model that runs on this machine, on llama.cpp."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from os import PathLike, fspath

from treadle.models.llm import LLM
from treadle.models.messages import ChatRequest, LLMMetadata, ReplyChunk, ToolSpec, Usage
from treadle.models.providers import local_images, local_tools
from treadle.models.providers.llama_server import Json, shared_server
from treadle.models.providers.weights import local_path
from treadle.support.callbacks import CallbackManager
from treadle.support.errors import ContextOverflowError, InputError, ModelError


class LocalLLM(LLM):
    """A model that needs no key and sends nothing anywhere. It loads on its first call.

    `model` is a GGUF file, or a folder or Hugging Face repo of GGUF files or of a Llama or SmolVLM
    model's safetensors, which are converted once. SmolVLM takes images, as does a folder or repo
    with an mmproj file. Tool calls and `schema` replies are held to their JSON schemas while they
    are decoded. `threads` is one for each core unless it is given.
    """

    def __init__(
        self,
        model: str | PathLike[str] = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        *,
        context_window: int = 4096,
        max_tokens: int = 512,
        temperature: float = 0.0,
        threads: int | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        if not 0 < max_tokens < context_window:
            raise InputError(
                f"max_tokens ({max_tokens}) must be above 0 and below context_window "
                f"({context_window})."
            )
        self.model, self.temperature = fspath(model), temperature
        self.callback_manager = callback_manager
        local_path(self.model)  # a wrong path is refused now, before any other work
        self._server = shared_server(self.model, context_window, threads)
        self._metadata = LLMMetadata(
            context_window=context_window,
            num_output=max_tokens,
            is_function_calling_model=True,
            model_name=self.model,
        )

    @property
    def metadata(self) -> LLMMetadata:
        return self._metadata

    async def generate(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        tools = list(request.callable_tools)
        calling, usage = "", Usage()
        speaking = not tools
        async with aclosing(self._chunks(request, tools)) as chunks:
            async for chunk in chunks:
                # The grammar lets only a call begin with "<".
                speaking = speaking or (not calling and chunk.text[:1] not in ("", "<"))
                if speaking:
                    yield chunk
                else:
                    calling, usage = calling + chunk.text, chunk.usage or usage
        if speaking:
            return
        calls = local_tools.read_calls(calling)
        if request.tool_choice == "auto":
            calls = local_tools.not_just_made(calls, request.messages)
        if calls:
            yield ReplyChunk(tool_calls=calls, usage=usage)
            return
        # A small model repeats a call rather than use its result, until the tools are taken away.
        async with aclosing(self._chunks(request, [])) as chunks:
            async for chunk in chunks:
                yield replace(chunk, usage=usage + chunk.usage) if chunk.usage else chunk

    async def _chunks(
        self, request: ChatRequest, tools: list[ToolSpec]
    ) -> AsyncGenerator[ReplyChunk, None]:
        body = {
            "messages": [
                {"role": role, "content": await local_images.content(pieces)}
                for role, pieces in local_tools.as_turns(request.messages, tools)
            ],
            "max_tokens": request.max_tokens or self._metadata.num_output,
            "temperature": self.temperature if request.temperature is None else request.temperature,
            "stream_options": {"include_usage": True},
        }
        if tools or request.schema:
            body["grammar"] = local_tools.grammar(tools, request.tool_choice, request.schema)
        images = any(message.images for message in request.messages)
        async with aclosing(self._server.stream(body, images)) as parts:
            async for part in parts:
                if chunk := self._read(part):
                    yield chunk

    def _read(self, part: Json) -> ReplyChunk | None:
        if "choices" not in part:
            error = part.get("error", part)
            if error.get("type") == "exceed_context_size_error":
                raise ContextOverflowError(
                    f"The prompt has {error['n_prompt_tokens']} tokens, and {self.model} has room "
                    f"for {error['n_ctx']}. Shorten it, or raise LocalLLM's context_window."
                )
            raise ModelError(f"{self.model} failed: {error.get('message')}")
        if counts := part.get("usage"):
            usage = Usage(
                prompt_tokens=counts["prompt_tokens"],
                cached_tokens=counts["prompt_tokens_details"]["cached_tokens"],
                completion_tokens=counts["completion_tokens"],
            )
            return ReplyChunk(usage=usage, raw=part)
        choice = part["choices"][0]
        text, truncated = choice["delta"].get("content"), choice["finish_reason"] == "length"
        return ReplyChunk(text or "", truncated=truncated) if text or truncated else None
