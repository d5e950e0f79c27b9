"""A chat model that runs on this machine."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from os import PathLike, fspath

from treadle.models.llm import LLM
from treadle.models.messages import ChatRequest, LLMMetadata, ReplyChunk, ToolSpec, Usage
from treadle.models.providers.local import images
from treadle.models.providers.local import tools as local_tools
from treadle.models.providers.local.request import LocalRequest
from treadle.models.providers.local.runner import shared_runner
from treadle.models.providers.local.weights import local_path
from treadle.support import tracing
from treadle.support.errors import InputError
from treadle.support.tracing.callbacks import CallbackManager


@tracing.provider("local")
class LocalLLM(LLM):
    """A model that needs no key and sends nothing anywhere. It loads on its first call.

    `model` is a GGUF file, or a folder or Hugging Face repo of GGUF files or of the safetensors of
    a Llama, SmolLM3, Granite or SmolVLM model, which are converted once. SmolVLM takes images, as
    does a folder or repo with an mmproj file. Tool calls and `schema` replies are held to their
    JSON schemas while they are decoded. `threads` is one for each core unless it is given.
    """

    begins_in_reasoning = False  # its runtime closes the reasoning that a template opens
    _FIXED = ("model",)

    def __init__(
        self,
        model: str | PathLike[str] = "HuggingFaceTB/SmolLM3-3B",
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
        self._runner = shared_runner(self.model, context_window, threads)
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
        async with aclosing(await self._chunks(request, tools)) as chunks:
            async for chunk in chunks:
                # The grammar lets only a call begin with "<".
                speaking = speaking or (not calling and chunk.text[:1] not in ("", "<"))
                if speaking or (chunk.thinking and not chunk.text):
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
        async with aclosing(await self._chunks(request, [])) as chunks:
            async for chunk in chunks:
                yield replace(chunk, usage=usage + chunk.usage) if chunk.usage else chunk

    async def _chunks(
        self, request: ChatRequest, tools: list[ToolSpec]
    ) -> AsyncGenerator[ReplyChunk, None]:
        is_held = tools or request.schema
        asked = LocalRequest(
            [
                {"role": role, "content": await images.content(pieces)}
                for role, pieces in local_tools.as_turns(request.messages, tools)
            ],
            request.max_tokens or self._metadata.num_output,
            self.temperature if request.temperature is None else request.temperature,
            local_tools.grammar(tools, request.tool_choice, request.schema) if is_held else None,
        )
        return self._runner.stream(asked)
