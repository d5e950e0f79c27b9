"""Anthropic's models, and those of any server that speaks its Messages protocol, by its SDK."""

import re
from base64 import b64encode
from collections.abc import AsyncGenerator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    ReplyChunk,
    TextBlock,
    ToolSelection,
    Usage,
)
from treadle.models.providers.remote import (
    Json,
    RemoteLLM,
    is_unedited,
    plain_arguments,
    schema_in_words,
    with_portable_ids,
)
from treadle.models.providers.schemas import is_open, subschemas
from treadle.models.providers.sdk import ANTHROPIC, VendorService
from treadle.models.providers.written_calls import WrittenCall, partial_calls
from treadle.support import tracing
from treadle.support.errors import ModelUnavailableError, ReplyCutOffError
from treadle.support.tracing.callbacks import CallbackManager

_MILLION_TOKENS = re.compile(r"claude-[a-z]+-(4-[6-9]|[5-9])\b")
_REPLY_TOKENS = 16_384
_MOST_REQUESTS = 20
_PLAIN = ("text", "tool_use", "thinking")  # a reply of only these needs no copy of its blocks


@tracing.provider("anthropic")
class Anthropic(RemoteLLM):
    """A model of Anthropic's, or of the compatible server at `base_url` or `ANTHROPIC_BASE_URL`.

    The key is `api_key`, `ANTHROPIC_API_KEY` or `ANTHROPIC_AUTH_TOKEN`. `timeout` is the longest
    silence from the server, in seconds. `thinking_dict` is the API's `thinking`, such as `{"type":
    "adaptive"}`. `additional_kwargs` go into each request's body.
    """

    _provider = "anthropic"
    _service: VendorService

    def __init__(
        self,
        model: str,
        *,
        api_key: str | None = None,
        base_url: str | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        max_retries: int = 2,
        timeout: float | None = 300.0,
        context_window: int | None = None,
        thinking_dict: Mapping[str, Any] | None = None,
        system_prompt: str | None = None,
        additional_kwargs: Mapping[str, Any] | None = None,
        default_headers: Mapping[str, str] | None = None,
        callback_manager: CallbackManager | None = None,
    ) -> None:
        self.thinking_dict = dict(thinking_dict or {})
        window = 1_000_000 if _MILLION_TOKENS.match(str(model)) else 200_000
        super().__init__(
            VendorService(
                ANTHROPIC, model, base_url, api_key, max_retries, timeout, default_headers
            ),
            context_window=window if context_window is None else context_window,
            num_output=_REPLY_TOKENS,
            temperature=temperature,
            max_tokens=max_tokens,
            system_prompt=system_prompt,
            additional_kwargs=additional_kwargs,
            callback_manager=callback_manager,
        )

    async def _attempt(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        """One turn, which takes several requests if the server pauses it or spoils it."""
        body, spoiled = self._body(request), 0
        blocks: list[Json] = []
        for _ in range(_MOST_REQUESTS):
            reply, so_far = _Reply(), [{"role": "assistant", "content": blocks}] if blocks else []
            async with self._service.client() as client:
                sent = body | {"messages": [*body["messages"], *so_far]}
                async with await client.messages.create(**sent) as stream:
                    with self._service.reading():
                        async for event in stream:
                            if news := reply.add(event.to_dict(exclude_none=True, warnings=False)):
                                yield news
                        stop, calls, usage = self._stop_of(reply), reply.calls(), reply.usage()
                        blocks += [each for each in reply.blocks.values() if each.get("text") != ""]
            if stop == "pause_turn":
                yield ReplyChunk(usage=usage)
            elif stop == "schema_enforcement_failed":
                yield ReplyChunk(usage=usage, withdraws=True)
                blocks, spoiled = [], spoiled + 1
                if spoiled > self._service.max_retries:
                    raise ModelUnavailableError(
                        f"{self.model} could not keep to the schema ({stop}). Simplify the schema."
                    )
            else:
                is_plain = all(
                    each["type"] in _PLAIN and not each.get("signature") for each in blocks
                )
                yield ReplyChunk(
                    tool_calls=calls,
                    usage=usage,
                    truncated=stop in ("max_tokens", "model_context_window_exceeded"),
                    additional_kwargs=self._keep(blocks=None if is_plain else blocks),
                    raw=reply.raw,
                )
                return
        raise ReplyCutOffError(
            f"{self.model} paused its turn {_MOST_REQUESTS} times. Limit its tools' max_uses."
        )

    def _stop_of(self, reply: "_Reply") -> str:
        if not reply.raw:
            raise self._service.garbled()
        if (stop := reply.raw.get("stop_reason")) is None:
            raise self._service.cut_off()
        if stop == "refusal":
            raise self._service.refused(reply.raw.get("stop_details", {}).get("explanation", stop))
        return str(stop)

    def _body(self, request: ChatRequest) -> Json:
        from anthropic import transform_schema

        if request.schema is not None and any(map(is_open, subschemas(dict(request.schema)))):
            request = schema_in_words(request)  # the SDK would close a dict, to no keys at all
        limit = request.max_tokens or self.metadata.num_output
        if limit <= (budget := self.thinking_dict.get("budget_tokens", 0)):
            limit += budget  # thinking counts towards the limit, which must exceed it
        body: Json = {
            "model": self.model,
            "max_tokens": limit,
            "messages": self._turns(request),
            "stream": True,
            **_tools(request, self._service.is_official),
        }
        if system := "\n\n".join(m.content for m in request.messages if m.role == "system").strip():
            body["system"] = system
        if self.thinking_dict:
            body["thinking"] = self.thinking_dict
        if request.schema is not None:
            schema = transform_schema(dict(request.schema))
            body["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
        sampling = {} if request.temperature is None else {"temperature": request.temperature}
        return body | {"extra_body": sampling | self._extra_body(body)}

    def _turns(self, request: ChatRequest) -> list[Json]:
        """The messages as turns that alternate, with tool results first in theirs."""
        turns: list[Json] = []
        for message in with_portable_ids(request.messages, r"[A-Za-z0-9_-]+"):
            if message.role == "system" or not (blocks := list(self._blocks(message))):
                continue
            role = "assistant" if message.role == "assistant" else "user"
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"] += blocks
        for turn in turns:
            turn["content"].sort(key=lambda block: block["type"] != "tool_result")
        return turns

    def _blocks(self, message: ChatMessage) -> Iterator[Json]:
        if own := self._kept(message).get("blocks"):
            ids = [block["id"] for block in own if block["type"] == "tool_use"]
            if is_unedited(message, [block.get("text", "") for block in own], ids):
                yield from own
                return
        if message.tool_id:
            yield {
                "type": "tool_result",
                "tool_use_id": message.tool_id,
                "content": list(_content(message)) or "",
                "is_error": message.is_error,
            }
            return
        yield from _content(message)
        for call in message.tool_calls:
            yield {
                "type": "tool_use",
                "id": call.tool_id,
                "name": call.tool_name,
                "input": plain_arguments(call),
            }


def _content(message: ChatMessage) -> Iterator[Json]:
    for block in message.blocks:
        if isinstance(block, TextBlock):
            if block.text.strip():  # the API refuses a blank one
                yield {"type": "text", "text": block.text}
        elif block.image is None:
            yield {"type": "image", "source": {"type": "url", "url": block.url}}
        else:
            data = b64encode(block.image).decode()
            source = {"type": "base64", "media_type": block.image_mimetype, "data": data}
            yield {"type": "image", "source": source}


def _tools(request: ChatRequest, obeys_none: bool) -> Json:
    """With `"none"`, Anthropic keeps the tools that the history names; other servers call them."""
    tools = request.callable_tools or (request.tools if obeys_none else ())
    if not tools:
        return {}
    return {
        "tools": [
            {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
            for tool in tools
        ],
        "tool_choice": {"type": "any" if request.must_call else request.tool_choice},
    }


def _shown(part: Json) -> ReplyChunk | None:
    text, thinking = part.get("text", ""), part.get("thinking", "")
    return ReplyChunk(text, thinking=thinking) if text or thinking else None


@dataclass
class _Reply:
    """A reply, put together from its stream. The SDK's own collector fails on broken arguments."""

    raw: Json = field(default_factory=dict)
    blocks: dict[int, Json] = field(default_factory=dict)
    written: dict[int, WrittenCall] = field(default_factory=dict)

    def add(self, event: Json) -> ReplyChunk | None:
        """Take in an event, and return what it adds to show."""
        index, delta = event.get("index", 0), event.get("delta", {})
        match event.get("type"):
            case "message_start":
                self.raw = event["message"]
            case "message_delta":
                self.raw |= delta | {"usage": self.raw.get("usage", {}) | event.get("usage", {})}
            case "content_block_start":
                self.blocks[index] = block = event["content_block"]
                if block["type"].endswith("tool_use"):
                    self.written[index] = WrittenCall(block["id"], block["name"])
                return _shown(block)
            case "content_block_delta" if "partial_json" in delta:
                self.written[index].arguments += delta["partial_json"]
                own = [c for at, c in self.written.items() if self.blocks[at]["type"] == "tool_use"]
                return ReplyChunk(partial_calls=calls) if (calls := partial_calls(own)) else None
            case "content_block_delta" if block := self.blocks.get(index):
                for name in delta.keys() & {"text", "thinking", "signature"}:
                    block[name] = block.get(name, "") + delta[name]
                if "citation" in delta:
                    block.setdefault("citations", []).append(delta["citation"])
                return _shown(delta)
        return None

    def calls(self) -> list[ToolSelection]:
        """The calls of the user's tools. Each block that has arguments gets them as its `input`."""
        calls = []
        for index, written in self.written.items():
            block, call = self.blocks[index], written.whole()
            call.tool_kwargs = call.tool_kwargs or dict(block.get("input", {}))
            block["input"] = dict(call.tool_kwargs)
            if block["type"] == "tool_use":
                calls.append(call)
        return calls

    def usage(self) -> Usage:
        """The tokens spent. Anthropic counts those read from and written to its cache apart."""
        counts = self.raw.get("usage", {})
        cached = counts.get("cache_read_input_tokens", 0)
        fresh = counts.get("input_tokens", 0) + counts.get("cache_creation_input_tokens", 0)
        return Usage(
            prompt_tokens=fresh + cached,
            cached_tokens=cached,
            completion_tokens=counts.get("output_tokens", 0),
        )
