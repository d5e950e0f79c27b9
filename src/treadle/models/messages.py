"""These types hold what is sent to a language model and what comes back, for any provider."""

import json
from base64 import b64encode
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum
from pathlib import Path
from typing import Any, Literal, Self, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, model_validator

from treadle.models import images
from treadle.support.errors import InputError, did_you_mean
from treadle.support.json_values import is_nested_over

_MAX_NESTING = 50  # leaves room, below the journal's limit, for the events that hold a call
_is_untrusted = ContextVar("treadle_untrusted_messages", default=False)


@contextmanager
def untrusted_messages() -> Iterator[None]:
    """Treat messages made in the block as another machine's: they read no file or URL."""
    token = _is_untrusted.set(True)
    try:
        yield
    finally:
        _is_untrusted.reset(token)


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class MessageRole(StrEnum):
    """Who wrote a message. Each role equals its name in lower case."""

    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"
    TOOL = "tool"


class TextBlock(_Strict):
    """A piece of text in a message."""

    block_type: Literal["text"] = "text"
    text: str


class ImageBlock(_Strict):
    """A PNG, JPEG, GIF or WebP image of up to 20 MiB, from `image` (bytes), `path` or `url`.

    A file or a `data:` URL is read into `image` at once, so a stored message doesn't depend on it.
    Another URL goes to the provider, or is downloaded for one that takes only bytes. `detail` is
    OpenAI's `"low"`, `"high"` or `"auto"`.
    """

    model_config = ConfigDict(ser_json_bytes="base64")

    block_type: Literal["image"] = "image"
    image: bytes | None = Field(default=None, repr=False)
    path: Path | None = None
    url: str | None = None
    image_mimetype: str | None = None
    detail: str | None = None

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields | ({"url": str(fields["url"])} if fields.get("url") else {}))
        if _is_untrusted.get():
            self.path = None
            if not (self.url or "").startswith("data:"):
                self.url = None
            if self.image is None and self.url is None:
                raise InputError(
                    "An image that is sent over HTTP can't be a path or an address. "
                    "Give it as `image`, in base64, or as a data: `url`."
                )
        if self.image is not None:
            self.image, self.image_mimetype = images.identify(self.image, "The image")
        elif self.path is not None:
            data = images.read(self.path.expanduser())
            self.image, self.image_mimetype = images.identify(data, repr(str(self.path)))
        elif self.url and self.url.startswith("data:"):
            encoded, self.url = self.url.partition(",")[2], None
            self.image, self.image_mimetype = images.identify(encoded, "The data URL")
        elif not (self.url or "").lower().startswith(("http://", "https://")):
            raise InputError("An ImageBlock needs `image` (bytes), `path`, or an http(s) `url`.")

    async def load(self) -> tuple[bytes, str]:
        """The image's bytes and media type; downloaded, if only its URL is known."""
        data = self.image or await images.download(self.url or "")
        return images.identify(data, "The image")

    def as_url(self) -> str:
        """A `data:` URL that holds the image; or its own URL, if only that is known."""
        if self.image is None:
            return self.url or ""
        return f"data:{self.image_mimetype};base64,{b64encode(self.image).decode()}"


class ToolSelection(_Strict):
    """A model's request to call a tool.

    If what the model wrote for the arguments is not a JSON object, it is kept in `malformed`.
    Arguments nested over 50 levels deep are dropped, and `malformed` says so.
    """

    tool_id: str = ""
    tool_name: str
    tool_kwargs: dict[str, Any] = Field(default_factory=dict)
    malformed: str | None = None

    @model_validator(mode="after")
    def _drop_deep_arguments(self) -> Self:
        if is_nested_over(self.tool_kwargs, _MAX_NESTING):
            self.tool_kwargs, self.malformed = {}, f"(nested over {_MAX_NESTING} levels deep)"
        return self

    @classmethod
    def from_json(cls, tool_name: str, arguments: str, tool_id: str = "") -> Self:
        """Read a call whose arguments are JSON text, as a model wrote them."""
        try:
            given = json.loads(arguments or "{}")
            given = json.loads(given) if isinstance(given, str) else given  # encoded twice
            return cls(tool_id=tool_id, tool_name=tool_name, tool_kwargs=given)
        except (ValueError, RecursionError):
            return cls(tool_id=tool_id, tool_name=tool_name, malformed=arguments)


class WebCitation(_Strict):
    """A web page that the provider gives as the source of `content[start:end]` of a reply."""

    url: str
    title: str = ""
    start: int
    end: int


class ChatMessage(_Strict):
    """One message of a conversation: `ChatMessage("Hello", role="user")`.

    An assistant's message may hold `tool_calls`. The result of each is a message with the role
    `tool`, that call's `tool_id`, and `is_error` if it failed. `additional_kwargs` holds what only
    one provider understands; a `tool_call_id` there, as LlamaIndex writes it, sets `tool_id`.
    """

    role: MessageRole = MessageRole.USER
    blocks: list[TextBlock | ImageBlock] = Field(default_factory=list, fail_fast=True)
    tool_calls: list[ToolSelection] = Field(default_factory=list, fail_fast=True)
    tool_id: str | None = None
    is_error: bool = False
    additional_kwargs: dict[str, Any] = Field(default_factory=dict)

    def __init__(self, content: str | None = None, role: str = "user", **fields: Any) -> None:
        if content is not None:
            fields["blocks"] = [TextBlock(text=content), *fields.get("blocks", ())]
        fields["role"] = role
        super().__init__(**fields)
        if _is_untrusted.get():  # a provider's own parts go to it as they are, and may hold URLs
            given = self.additional_kwargs.items()
            self.additional_kwargs = {k: v for k, v in given if not isinstance(v, dict)}
        if self.tool_id is None and role == MessageRole.TOOL:
            self.tool_id = self.additional_kwargs.get("tool_call_id")

    @classmethod
    def from_str(cls, content: str, role: str = "user", **fields: Any) -> Self:
        """The same as calling the class."""
        return cls(content, role, **fields)

    @property
    def content(self) -> str:
        """The message's text; empty if it has none."""
        return "\n".join([block.text for block in self.blocks if isinstance(block, TextBlock)])

    @content.setter
    def content(self, text: str) -> None:
        self.blocks = [TextBlock(text=text), *self.images]

    @property
    def images(self) -> list[ImageBlock]:
        """The message's images. Setting `content` keeps them."""
        return [block for block in self.blocks if isinstance(block, ImageBlock)]

    @property
    def citations(self) -> list[WebCitation]:
        """The web pages that the provider's own search found to support parts of the text."""
        return [WebCitation(**each) for each in self.additional_kwargs.get("citations", ())]

    def __str__(self) -> str:
        return f"{self.role}: {self.content}"


class Usage(_Strict):
    """Tokens spent. `cached_tokens` is the part of `prompt_tokens` read from a cache. Adds up."""

    model_config = ConfigDict(frozen=True)

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            prompt_tokens=self.prompt_tokens + other.prompt_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            completion_tokens=self.completion_tokens + other.completion_tokens,
        )


class ChatResponse(_Strict):
    """A model's reply. In a stream, `message` is the reply so far and `delta` its newest text.

    A model's reasoning is never in `message`: `thinking` has it, and `thinking_delta` its newest
    text. `truncated` says that the reply stopped at the token limit.
    """

    __incidental__ = ("thinking", "thinking_delta")

    message: ChatMessage
    delta: str = ""
    thinking: str = ""
    thinking_delta: str = ""
    usage: Usage = Usage()
    truncated: bool = False
    raw: Any = None

    def __known_by__(self) -> dict[str, Any]:
        return {"delta": self.message.content}  # as a replay gives it

    def __str__(self) -> str:
        return str(self.message)


class CompletionResponse(_Strict):
    """A model's reply to one prompt; `str()` is its text. See `ChatResponse` for the fields."""

    __incidental__ = ChatResponse.__incidental__

    text: str
    delta: str = ""
    thinking: str = ""
    thinking_delta: str = ""
    usage: Usage = Usage()
    truncated: bool = False
    raw: Any = None

    def __known_by__(self) -> dict[str, Any]:
        return {"delta": self.text}  # as a replay gives it

    def __str__(self) -> str:
        return self.text


CompletionResponseGen: TypeAlias = Generator[CompletionResponse, None, None]
"""What a `CustomLLM`'s `stream_complete` returns."""


class LLMMetadata(_Strict):
    """A model's name and limits. `num_output` tokens of the window are kept free for the reply.

    Only a model with `is_function_calling_model` is offered tools by an agent.
    """

    context_window: int = 3900
    num_output: int = 256
    is_chat_model: bool = True
    is_function_calling_model: bool = False
    model_name: str = "unknown"


@dataclass(frozen=True)
class ToolSpec:
    """A tool as a model sees it. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str
    parameters: Mapping[str, Any]


_TOOL_MODES = ("auto", "required", "none")


@dataclass(frozen=True)
class ChatRequest:
    """Everything that a model is asked in one call. Change one with `dataclasses.replace`.

    `tool_choice` is `"auto"`, `"required"`, `"none"` or the name of the tool to call. `schema` is
    a JSON schema that the reply's text must match. A limit left as None is the model's own.
    """

    messages: Sequence[ChatMessage]
    tools: Sequence[ToolSpec] = ()
    tool_choice: str = "auto"
    schema: Mapping[str, Any] | None = None
    max_tokens: int | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"max_tokens must be at least 1, not {self.max_tokens}.")
        if not self.must_call:
            return
        choices = [*_TOOL_MODES, *(tool.name for tool in self.tools)]
        if not self.tools or self.tool_choice not in choices:
            hint = did_you_mean(self.tool_choice, choices) if self.tools else " It offers none."
            raise InputError(
                f"tool_choice={self.tool_choice!r} needs a tool that the request offers.{hint}"
            )

    @property
    def must_call(self) -> bool:
        """Whether the reply has to call a tool."""
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> Sequence[ToolSpec]:
        """The tools that `tool_choice` lets the model call."""
        if self.tool_choice in ("auto", "required"):
            return self.tools
        return [tool for tool in self.tools if tool.name == self.tool_choice]


@dataclass(frozen=True)
class ReplyChunk:
    """What a provider's `generate` adds to its reply: new text, whole tool calls, tokens spent.

    `truncated` says that the reply stopped at the token limit. `additional_kwargs` join the
    message's, and the last `raw` becomes the response's. `thinking` is new reasoning.
    `partial_calls` are the calls as far as they are written, which a later chunk gives whole.
    `withdraws` takes back the text of the earlier chunks.
    """

    text: str = ""
    tool_calls: Sequence[ToolSelection] = ()
    usage: Usage | None = None
    truncated: bool = False
    additional_kwargs: Mapping[str, Any] = field(default_factory=dict)
    raw: Any = None
    thinking: str = ""
    partial_calls: Sequence[ToolSelection] = ()
    withdraws: bool = False
