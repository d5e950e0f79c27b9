"""`RemoteLLM` is the base of chat models on a server. The functions fit a request to one."""

import json
import re
from abc import abstractmethod
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from pydantic_core import to_jsonable_python

from treadle.models.llm import LLM
from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    LLMMetadata,
    ReplyChunk,
    ToolSelection,
)
from treadle.models.providers.schemas import without_union
from treadle.models.providers.service import Service
from treadle.models.providers.written_calls import calls_left_in_text
from treadle.support.errors import InputError, ModelError
from treadle.support.tracing.callbacks import CallbackManager

Json = dict[str, Any]

_NO_TEMPERATURE = re.compile(r"(?=.*temperature).*(support|deprecated|only be set)")
_STALE_REASONING = re.compile(r"signature|thinking.{0,3}block|encrypted.content|type .reasoning")
_NO_SCHEMA = re.compile(
    r"response_format|output_config\.format|output format|text\.format|compiled grammar"
    r"|too many (optional )?parameters|schema is too complex",
    re.IGNORECASE,
)


class RemoteLLM(LLM):
    """A provider writes `_attempt`; this adds retries, and does without what a model rejects."""

    _FIXED = ("model", "api_base")
    _provider: ClassVar[str]
    """The key in a message's `additional_kwargs` for what must be sent back to this provider."""

    def __init__(
        self,
        service: Service,
        *,
        context_window: int,
        num_output: int,
        temperature: float | None,
        max_tokens: int | None,
        system_prompt: str | None,
        additional_kwargs: Mapping[str, Any] | None,
        callback_manager: CallbackManager | None,
    ) -> None:
        for name, limit in ("context_window", context_window), ("max_tokens", max_tokens):
            if limit is not None and limit < 1:
                raise InputError(f"{name} must be at least 1, not {limit}.")
        self.model = service.model
        self.temperature = temperature
        self.max_tokens = max_tokens
        self.system_prompt = system_prompt
        self.additional_kwargs = dict(additional_kwargs or {})
        self.callback_manager = callback_manager
        self._service = service
        self.begins_in_reasoning = False if service.is_official else None
        self._takes_temperature = True
        self._metadata = LLMMetadata(
            context_window=context_window,
            num_output=max_tokens or min(num_output, context_window // 3),
            is_function_calling_model=True,
            model_name=self.model,
        )

    @property
    def metadata(self) -> LLMMetadata:
        return self._metadata

    @abstractmethod
    def _attempt(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        """Send the request once. Raise what `self._service` makes of a failure."""

    async def generate(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        request, tried = self._with_defaults(request), set[str | None]([None])
        must_call = request.must_call  # also if the call comes to be asked for in words
        while True:
            try:
                attempts = self._service.stream(partial(self._attempt, request), self._rates)
                written = []
                async with aclosing(attempts) as reply:
                    async for chunk in reply:
                        if not (isinstance(chunk.text, str) and isinstance(chunk.thinking, str)):
                            raise self._service.garbled()
                        if must_call:
                            written.append(chunk)
                        yield chunk
                if must_call and (calls := calls_left_in_text(written, request.callable_tools)):
                    yield ReplyChunk(tool_calls=calls, withdraws=True)
                return
            except ModelError as error:
                # Only a request rejected outright, before any reply, raises the base class.
                if type(error) is not ModelError:
                    raise
                if (change := self._adapt_to(str(error))) not in tried:
                    tried.add(change)
                elif plainer := self._without_rejected_part(request, str(error)):
                    request = plainer
                else:
                    raise

    def _adapt_to(self, complaint: str) -> str | None:
        """Write requests from now on as the server's complaint asks, and name that change."""
        return None

    def _with_defaults(self, request: ChatRequest) -> ChatRequest:
        temperature = self.temperature if request.temperature is None else request.temperature
        system = [ChatMessage(self.system_prompt, "system")] if self.system_prompt else []
        return replace(
            request,
            messages=[*system, *request.messages],
            tools=[*map(without_union, request.tools)],
            max_tokens=request.max_tokens or self.max_tokens,
            temperature=temperature if self._takes_temperature else None,
        )

    def _without_rejected_part(self, request: ChatRequest, complaint: str) -> ChatRequest | None:
        """The request without the part complained of. What a model takes changes every release."""
        if request.temperature is not None and _NO_TEMPERATURE.match(complaint):
            self._takes_temperature = False
            return replace(request, temperature=None)
        if request.must_call and "tool_choice" in complaint:
            return choice_in_words(request)
        if request.schema is not None and _NO_SCHEMA.search(complaint):
            return schema_in_words(request)
        if _STALE_REASONING.search(complaint) and any(map(self._kept, request.messages)):
            bare = [m.model_copy(update={"additional_kwargs": {}}) for m in request.messages]
            return replace(request, messages=bare)
        return None

    def _keep(self, **parts: Any) -> Json:
        """The `additional_kwargs` of a reply whose `parts` must go back with it."""
        return {self._provider: {"model": self.model, **parts}} if any(parts.values()) else {}

    def _kept(self, message: ChatMessage) -> Json:
        """What `_keep` put in a message, if this model wrote it: no other could read it."""
        kept = message.additional_kwargs.get(self._provider)
        return kept if isinstance(kept, dict) and kept.get("model") == self.model else {}

    def _extra_body(self, body: Json) -> Json:
        """`additional_kwargs`, added to the objects and lists of the same names in the body."""
        extra = dict(self.additional_kwargs)
        for name, value in extra.items():
            if isinstance(body.get(name), dict):
                extra[name] = body[name] | value
            elif name in ("tools", "include"):
                extra[name] = [*body.get(name, ()), *value]
        return extra


def choice_in_words(request: ChatRequest) -> ChatRequest:
    """Ask for a tool call in the prompt, of a model that can't be forced to make one."""
    if not request.must_call:
        return request
    tools = request.callable_tools
    wish = ChatMessage(f"Reply by calling a tool: {' or '.join(tool.name for tool in tools)}.")
    return replace(request, messages=[*request.messages, wish], tools=tools, tool_choice="auto")


def schema_in_words(request: ChatRequest) -> ChatRequest:
    """Ask for JSON in the prompt, of a model that can't be held to this schema."""
    schema = json.dumps(dict(request.schema or {}), ensure_ascii=False)
    wish = ChatMessage(f"Reply with only JSON, and no code fence, that matches:\n{schema}")
    return replace(request, messages=[*request.messages, wish], schema=None)


def plain_arguments(call: ToolSelection) -> Json:
    """A call's arguments as JSON values, which those of a call written by hand may not be."""
    return dict(to_jsonable_python(call.tool_kwargs, fallback=str))


def is_unedited(message: ChatMessage, texts: Sequence[str], tool_ids: Sequence[str]) -> bool:
    """Whether a reply still has the text and calls that its provider's own parts hold."""
    calls = [call.tool_id for call in message.tool_calls]
    return message.content == "".join(texts) and calls == list(tool_ids)


def with_portable_ids(messages: Sequence[ChatMessage], valid: str) -> Iterator[ChatMessage]:
    """The messages, with each call id unique and matching `valid`, whichever provider made it."""
    used: set[str] = set()
    renamed: dict[str, str] = {}
    for message in messages:
        calls = []
        for call in message.tool_calls:
            is_fit = call.tool_id not in used and re.fullmatch(valid, call.tool_id)
            new = renamed[call.tool_id] = call.tool_id if is_fit else f"call{len(used):05}"
            used.add(new)
            calls.append(call if is_fit else call.model_copy(update={"tool_id": new}))
        tool_id = renamed.get(message.tool_id or "", message.tool_id) if message.tool_id else None
        if calls != message.tool_calls or tool_id != message.tool_id:
            message = message.model_copy(update={"tool_calls": calls, "tool_id": tool_id})
        yield message
