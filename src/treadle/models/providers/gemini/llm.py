"""Google's Gemini models, through the google-genai SDK."""

import re
from collections.abc import AsyncGenerator, Mapping
from contextlib import aclosing
from copy import copy
from typing import TYPE_CHECKING, Any, Self

from treadle.models.messages import ChatRequest, ReplyChunk
from treadle.models.providers.remote import RemoteLLM
from treadle.support import tracing
from treadle.support.errors import InputError
from treadle.support.tracing.callbacks import CallbackManager

if TYPE_CHECKING:
    from google.genai import types

_TRUNCATED = ("MAX_TOKENS", "CONTINUATION")
_REFUSED = re.compile("SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|LANGUAGE|ARMOR|ESCALATION|PUP_")
_BEFORE_GEMINI_3 = re.compile(r"(models/)?gemini-[12]\b")


@tracing.provider("gcp.gemini")
class GoogleGenAI(RemoteLLM):
    """A Gemini model. The key is `api_key`, `GOOGLE_API_KEY` or `GEMINI_API_KEY`.

    `generation_config` and `http_options` are the SDK's `GenerateContentConfig` and `HttpOptions`,
    or dicts of their fields. Built-in tools in the first, such as Google Search, are offered beside
    a request's own, and the pages that a search found are the reply's `message.citations`.

    With `vertexai_config`, the model is Vertex AI's. That is a dict of `project`, `location` and
    `credentials`, each by default as Google's SDK finds it.

    `timeout` is in seconds. A request that fails before its reply starts is sent again up to
    `max_retries` times. Agents keep their prompts within `context_window`.
    """

    _provider = "gemini"

    def __init__(
        self,
        model: str = "gemini-flash-latest",
        *,
        api_key: str | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        max_retries: int = 2,
        timeout: float | None = 300.0,
        context_window: int = 1_048_576,
        system_prompt: str | None = None,
        generation_config: "types.GenerateContentConfig | Mapping[str, Any] | None" = None,
        http_options: "types.HttpOptions | Mapping[str, Any] | None" = None,
        vertexai_config: Mapping[str, Any] | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        from treadle.models.providers.gemini.service import Gemini, types, validated

        service = Gemini(model, api_key, http_options, timeout, max_retries, vertexai_config)
        self._is_vertex = vertexai_config is not None
        config = validated(types.GenerateContentConfig, generation_config, "generation_config")
        self._tools = [tool for tool in config.tools or [] if isinstance(tool, types.Tool)]
        if len(self._tools) < len(config.tools or []):
            raise InputError(
                "generation_config takes Gemini's own tools, each a types.Tool. "
                "Give functions to the agent, as FunctionAgent(tools=[...])."
            )
        config.automatic_function_calling = types.AutomaticFunctionCallingConfig(disable=True)
        self._config = config
        super().__init__(
            service,
            context_window=context_window,
            num_output=8192,
            temperature=config.temperature if temperature is None else temperature,
            max_tokens=config.max_output_tokens if max_tokens is None else max_tokens,
            system_prompt=system_prompt,
            additional_kwargs=None,
            callback_manager=callback_manager,
        )

    def with_google_search(self) -> Self:
        """A copy of this model that can use Google Search."""
        from google.genai import types

        searching = copy(self)
        if not any(tool.google_search for tool in self._tools):
            searching._tools = [*self._tools, types.Tool(google_search=types.GoogleSearch())]
        return searching

    async def _attempt(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        from treadle.models.providers.gemini import parts as gemini_parts

        service, config = self._service, self._configured(request)
        turns = await gemini_parts.contents(request.messages, self._kept, bool(self._tools))
        if not turns:
            raise InputError("Gemini needs a user's message with some text or an image in it.")
        reply, counts, ending, response = gemini_parts.Reply(), None, None, None
        async with service.client() as client:
            with service.reading():
                stream = await client.models.generate_content_stream(
                    model=self.model, contents=turns, config=config
                )
                async with aclosing(stream):
                    async for response in stream:
                        counts = response.usage_metadata or counts  # running totals
                        if (feedback := response.prompt_feedback) and feedback.block_reason:
                            raise service.refused(feedback.block_reason.value)
                        for candidate in response.candidates or []:
                            if not candidate.index:
                                ending = candidate if candidate.finish_reason else ending
                                if (news := reply.add(candidate)).text or news.thinking:
                                    yield news
        if response is None:
            raise service.garbled()
        if ending is None or ending.finish_reason is None:
            raise service.cut_off()
        reason = ending.finish_reason.value
        said = ": ".join(filter(None, [reason, ending.finish_message]))
        if _REFUSED.search(reason):
            raise service.refused(said)
        if reason not in ("STOP", *_TRUNCATED):  # a malformed call, say: another try may be whole
            raise service.rejected(None, said)
        yield ReplyChunk(
            tool_calls=reply.tool_calls(),
            usage=gemini_parts.usage(counts) if counts else None,
            truncated=reason in _TRUNCATED,
            additional_kwargs=reply.extras(self._keep),
            raw=response.model_dump(mode="json", exclude_none=True, exclude={"sdk_http_response"}),
        )

    def _configured(self, request: ChatRequest) -> "types.GenerateContentConfig":
        config = self._config.model_copy()
        config.max_output_tokens, config.temperature = request.max_tokens, request.temperature
        if system := [m.content for m in request.messages if m.role == "system" and m.content]:
            given: Any = config.system_instruction or []
            parts = getattr(given, "parts", given)
            config.system_instruction = [*(parts if isinstance(parts, list) else [parts]), *system]
        if request.schema is not None:
            config.response_mime_type = "application/json"
            config.response_schema, config.response_json_schema = None, dict(request.schema)
        config.tools = [*self._tools] or None
        if request.callable_tools:
            self._offer_functions(config, request)
        return config

    def _offer_functions(self, config: "types.GenerateContentConfig", request: ChatRequest) -> None:
        from google.genai import types

        functions = [
            types.FunctionDeclaration(
                name=tool.name,
                description=tool.description,
                parameters_json_schema={"type": "object", **tool.parameters},
            )
            for tool in request.callable_tools
        ]
        config.tools = [*self._tools, types.Tool(function_declarations=functions)]
        config.tool_config = (config.tool_config or types.ToolConfig()).model_copy()
        if request.tool_choice != "auto":
            mode = types.FunctionCallingConfigMode.ANY
            config.tool_config.function_calling_config = types.FunctionCallingConfig(mode=mode)
        if any(not tool.function_declarations for tool in self._tools):
            if _BEFORE_GEMINI_3.match(self.model):
                raise InputError(
                    f"{self.model} can't take built-in tools, such as Google Search, together with "
                    "function tools. Use Gemini 3 or later, or search in a model of its own that "
                    "a function tool calls."
                )
            if not self._is_vertex:  # which has no such field
                config.tool_config.include_server_side_tool_invocations = True


def on_vertex(model: str) -> GoogleGenAI:
    """What `vertex:MODEL` names."""
    return GoogleGenAI(model, vertexai_config={})
