"""`LLM` is the base of every language model. A provider writes `generate`; the rest is here."""

import logging
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import aclosing
from contextvars import ContextVar
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypedDict, Unpack, cast

from pydantic import BaseModel

from treadle.models import reasoning, requests
from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    ChatResponse,
    CompletionResponse,
    LLMMetadata,
    ReplyChunk,
    ToolSelection,
    ToolSpec,
    Usage,
)
from treadle.models.prompts.parsers import M, model_class
from treadle.models.prompts.templates import BasePromptTemplate, as_template
from treadle.models.structured.forms import (
    ATTEMPTS,
    Form,
    Structured,
    correction,
    failure,
    form_for,
    request_for,
)
from treadle.models.structured.partial import PartialReader
from treadle.models.tool_use import (
    Tool,
    ToolsResponse,
    conversation,
    decoded,
    first_call_only,
    is_about_images,
    make_calls,
    says_it_is_blind,
    specs,
    without_result_images,
)
from treadle.support import tracing
from treadle.support.concurrency import asyncio_run, iterate
from treadle.support.errors import InputError, ModelError, RefusalError, ReplyCutOffError
from treadle.support.tracing.callbacks import CallbackManager
from treadle.support.unwrapped import ModelPart, refuse_unwrapped
from treadle.workflow.effects.calls import recorded_stream
from treadle.workflow.effects.rates import Rate

ReplyCheck = Callable[[ChatResponse], object]

_NO_USAGE = Usage()

has_fallback: ContextVar[bool] = ContextVar("treadle_has_fallback", default=False)
"""Set while a model is asked that has another to fall back on, and so waits out no 429."""

_log = logging.getLogger("treadle")


class _ReplyOptions(TypedDict, total=False):
    tool_choice: str
    schema: Mapping[str, Any] | None
    max_tokens: int | None
    temperature: float | None


class Options(_ReplyOptions, total=False):
    """The keywords of a call: the fields of `ChatRequest`."""

    tools: Sequence[ToolSpec]


class ToolOptions(_ReplyOptions, total=False):
    """The keywords of a call that is given its tools."""

    tool_required: bool
    allow_parallel_tool_calls: bool


class LLM(ModelPart, ABC):
    """A language model. A provider writes `metadata` and `generate`.

    Every call takes the fields of `ChatRequest` as keywords (`max_tokens`, `temperature`, `schema`,
    `tool_choice`). A call made inside a step is recorded, so a resumed run doesn't repeat it.
    The handlers of `callback_manager` hear this model's calls, beside those of `Settings`.
    """

    callback_manager: CallbackManager | None = None
    count_tokens: Any = None
    """A function or a method that counts a text's tokens as this model does, if it has one."""
    begins_in_reasoning: bool | None = None
    """Whether its replies begin with reasoning that has only a closing tag. None finds out."""
    _last_began_in_reasoning: bool | None = None
    _rates: tuple[Rate, ...] = ()
    _fallbacks: tuple["LLM", ...] = ()
    _sees_results = True

    @property
    @abstractmethod
    def metadata(self) -> LLMMetadata:
        """The model's name and limits."""

    @abstractmethod
    def generate(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        """Ask the model and yield its reply in chunks; raise a `ModelError` if that fails.

        Write it as an async generator. It may be called from any event loop, and closed early.
        """

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.metadata.model_name!r})"

    def with_rate_limit(self, calls: int, per: float = 1.0, *, name: str | None = None) -> Self:
        """A copy of this model, of which at most `calls` calls begin in any `per` seconds.

        Further calls wait their turn. The limit is shared by all the runs and processes of a
        journal, and by all that has the same `name`, which is by default the model's.
        """
        limited = copy(self)
        limited._rates += (Rate(calls, per, name or f"{self.metadata.model_name} per {per}"),)
        return limited

    def with_fallbacks(self, *models: "LLM") -> Self:
        """A copy of this model, which asks each of `models` in turn when it fails.

        That is any `ModelError` before the reply has begun, except a refusal. Requests are fitted
        to this model's window.
        """
        refuse_unwrapped(models)
        if not all(isinstance(model, LLM) for model in models):
            raise InputError("with_fallbacks takes models: llm.with_fallbacks(second, third).")
        backed = copy(self)
        backed._fallbacks += tuple(each for m in models for each in (m, *m._fallbacks))
        return backed

    def _respond(
        self, request: ChatRequest, *, key: object = None, check: ReplyCheck | None = None
    ) -> AsyncGenerator[ChatResponse, None]:
        """Stream the reply to a request; the last response is the whole of it.

        `key` stands for the request in the journal, where reading all of it would be wasteful.
        If `check` raises on the whole reply, the call has failed, and a resumed run makes it again.
        """
        if not request.messages:
            raise InputError("A model needs at least one message to reply to.")

        def stream() -> AsyncIterator[ChatResponse]:
            responses = tracing.streamed("model", self, request, self._accumulate(request))
            return _checked(responses, check) if check else responses

        return recorded_stream(
            type(self).__name__,
            request if key is None else key,
            stream,
            _in_one_piece,
            partial(requests.difference, request, self),
        )

    async def _reply(self, request: ChatRequest, check: ReplyCheck | None = None) -> ChatResponse:
        """`_respond`, for a caller that wants only the whole reply."""
        async for response in self._respond(request, check=check):
            last = response
        return _in_one_piece(last)

    async def _accumulate(self, request: ChatRequest) -> AsyncGenerator[ChatResponse, None]:
        text, thinking, usage, truncated, raw = "", "", _NO_USAGE, False, None
        calls: list[ToolSelection] = []
        extras: dict[str, Any] = {}
        generate = self._generate_or_fall_back if self._fallbacks else self._generate_nonempty
        async with aclosing(generate(request)) as chunks:
            async for chunk in chunks:
                text = chunk.text if chunk.withdraws else text + chunk.text
                thinking += chunk.thinking
                for call in chunk.tool_calls:
                    calls.append(_identified(decoded(call, request.tools), calls))
                extras.update(chunk.additional_kwargs)
                usage = usage + chunk.usage if chunk.usage else usage
                truncated |= chunk.truncated
                raw = raw if chunk.raw is None else chunk.raw
                so_far = calls or chunk.partial_calls
                yield ChatResponse(
                    message=ChatMessage(
                        text or None, "assistant", tool_calls=so_far, additional_kwargs=extras
                    ),
                    delta=chunk.text,
                    thinking=thinking,
                    thinking_delta=chunk.thinking,
                    usage=usage,
                    truncated=truncated,
                    raw=raw,
                )

    async def _generate_or_fall_back(
        self, request: ChatRequest
    ) -> AsyncGenerator[ReplyChunk, None]:
        for left, model in enumerate((self, *self._fallbacks), -len(self._fallbacks)):
            has_begun = False
            async with aclosing(model._generate_nonempty(request)) as chunks:
                while True:
                    token = has_fallback.set(bool(left))
                    try:
                        chunk = await anext(chunks, None)
                    except ModelError as error:
                        if has_begun or not left or isinstance(error, RefusalError):
                            raise
                        _log.warning("A model failed, and its fallback is asked. %s", error)
                        break
                    finally:
                        has_fallback.reset(token)
                    if chunk is None:
                        return
                    has_begun |= bool(chunk.text or chunk.tool_calls)
                    yield chunk

    def _generate_as_able(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        """`generate`, without the images in tools' results if the model proves not to see."""

        async def trying(plainer: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
            for sent in (request, plainer) if self._sees_results else (plainer,):
                try:
                    async with aclosing(self.generate(sent)) as chunks:
                        async for chunk in chunks:
                            yield chunk
                    return
                except (InputError, ModelError) as error:
                    if sent is plainer or not is_about_images(error):
                        raise
                    _log.warning("A tool's images are left out of the request. %s", error)
                    self._sees_results = not says_it_is_blind(error)

        plainer = without_result_images(request)
        return self.generate(request) if plainer is None else trying(plainer)

    async def _generate_nonempty(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        """Refuse an empty reply before it is recorded, so that a resumed run asks again."""
        for _attempt in range(2):
            for rate in self._rates:
                await rate.wait()
            empty, truncated = True, False
            given = self._generate_as_able(request)
            async with aclosing(reasoning.split(given, self, request)) as chunks:
                async for chunk in chunks:
                    empty = (empty or chunk.withdraws) and not chunk.text and not chunk.tool_calls
                    truncated |= chunk.truncated
                    if chunk.usage:
                        self._count(chunk.usage)
                    yield chunk
            if not empty:
                return
            if truncated:
                raise ReplyCutOffError(
                    f"{self.metadata.model_name} reached its token limit before it wrote anything. "
                    "Raise max_tokens."
                )
        raise ModelError(
            f"{self.metadata.model_name} gave an empty reply twice. "
            "Try again, reword the prompt or use another model."
        )

    def _count(self, usage: Usage) -> None:
        name = self.metadata.model_name
        tracing.counts["model_prompt_tokens", name] += usage.prompt_tokens
        tracing.counts["model_completion_tokens", name] += usage.completion_tokens

    async def achat(
        self, messages: Sequence[ChatMessage], **options: Unpack[Options]
    ) -> ChatResponse:
        """Reply to a conversation."""
        return await self._reply(_request(messages, options))

    async def astream_chat(
        self, messages: Sequence[ChatMessage], **options: Unpack[Options]
    ) -> AsyncIterator[ChatResponse]:
        """Await this, then iterate it for the reply as it is written."""
        return self._respond(_request(messages, options))

    async def acomplete(self, prompt: str, **options: Unpack[Options]) -> CompletionResponse:
        """Reply to one prompt."""
        return as_completion(await self.achat(_as_messages(prompt), **options))

    async def astream_complete(
        self, prompt: str, **options: Unpack[Options]
    ) -> AsyncIterator[CompletionResponse]:
        """Await this, then iterate it for the reply to one prompt as it is written."""
        stream = await self.astream_chat(_as_messages(prompt), **options)
        return (as_completion(response) async for response in stream)

    def chat(self, messages: Sequence[ChatMessage], **options: Unpack[Options]) -> ChatResponse:
        """`achat`, blocking."""
        return asyncio_run(self.achat(messages, **options))

    def stream_chat(
        self, messages: Sequence[ChatMessage], **options: Unpack[Options]
    ) -> Iterator[ChatResponse]:
        """`astream_chat`, blocking."""
        return iterate(asyncio_run(self.astream_chat(messages, **options)))

    def complete(self, prompt: str, **options: Unpack[Options]) -> CompletionResponse:
        """`acomplete`, blocking."""
        return asyncio_run(self.acomplete(prompt, **options))

    def stream_complete(
        self, prompt: str, **options: Unpack[Options]
    ) -> Iterator[CompletionResponse]:
        """`astream_complete`, blocking."""
        return iterate(asyncio_run(self.astream_complete(prompt, **options)))

    async def apredict(self, prompt: BasePromptTemplate, **variables: Any) -> str:
        """Fill in a prompt, and return the reply's text, as the prompt's parser reads it if any."""
        prompt = as_template(prompt)
        text = (await self.achat(prompt.format_messages(**variables))).message.content
        return str(prompt.output_parser.parse(text)) if prompt.output_parser else text

    def predict(self, prompt: BasePromptTemplate, **variables: Any) -> str:
        """`apredict`, blocking."""
        return asyncio_run(self.apredict(prompt, **variables))

    async def astream(self, prompt: BasePromptTemplate, **variables: Any) -> AsyncIterator[str]:
        """Fill in a prompt. Await this, then iterate it for each new piece of the reply's text."""
        stream = await self.astream_chat(as_template(prompt).format_messages(**variables))
        return (response.delta async for response in stream if response.delta)

    def stream(self, prompt: BasePromptTemplate, **variables: Any) -> Iterator[str]:
        """`astream`, blocking."""
        return iterate(asyncio_run(self.astream(prompt, **variables)))

    async def astructured_predict(
        self,
        output_cls: type[M],
        prompt: BasePromptTemplate,
        llm_kwargs: Options | None = None,
        **variables: Any,
    ) -> M:
        """Fill in a prompt, and return the reply as a validated `output_cls`.

        A reply that doesn't validate is asked for again with the error; the third such reply
        raises `StructuredOutputError`. `llm_kwargs` holds keywords of `chat`.
        """
        request = request_for(prompt, variables, llm_kwargs)
        return cast(
            M, (await valid_output(self, form_for(self.metadata, output_cls), request)).output
        )

    async def astream_structured_predict(
        self,
        output_cls: type[M],
        prompt: BasePromptTemplate,
        llm_kwargs: Options | None = None,
        **variables: Any,
    ) -> AsyncIterator[M]:
        """Await this, then iterate it for the object so far. Only the last one is validated."""
        form = form_for(self.metadata, output_cls, streaming=True)
        return partial_outputs(self, form, request_for(prompt, variables, llm_kwargs))

    def structured_predict(
        self,
        output_cls: type[M],
        prompt: BasePromptTemplate,
        llm_kwargs: Options | None = None,
        **variables: Any,
    ) -> M:
        """`astructured_predict`, blocking."""
        return asyncio_run(self.astructured_predict(output_cls, prompt, llm_kwargs, **variables))

    def stream_structured_predict(
        self,
        output_cls: type[M],
        prompt: BasePromptTemplate,
        llm_kwargs: Options | None = None,
        **variables: Any,
    ) -> Iterator[M]:
        """`astream_structured_predict`, blocking."""
        stream = self.astream_structured_predict(output_cls, prompt, llm_kwargs, **variables)
        return iterate(asyncio_run(stream))

    def as_structured_llm(self, output_cls: type[BaseModel]) -> "LLM":
        """This model, with every reply a validated `output_cls`, in the response's `raw`."""
        return StructuredLLM(self, output_cls)

    async def achat_with_tools(
        self,
        tools: Sequence[Tool],
        user_msg: str | ChatMessage | None = None,
        chat_history: Sequence[ChatMessage] | None = None,
        **options: Unpack[ToolOptions],
    ) -> ChatResponse:
        """Offer tools for one reply, and call none. See `get_tool_calls_from_response`.

        `tool_required=True` makes the model ask for one. With `allow_parallel_tool_calls=False`,
        the reply keeps only its first call.
        """
        offer, kept = _offering(tools, options)
        return kept(await self.achat(conversation(chat_history, user_msg), **offer))

    async def astream_chat_with_tools(
        self,
        tools: Sequence[Tool],
        user_msg: str | ChatMessage | None = None,
        chat_history: Sequence[ChatMessage] | None = None,
        **options: Unpack[ToolOptions],
    ) -> AsyncIterator[ChatResponse]:
        """`achat_with_tools` as a stream: await it, then iterate it."""
        offer, kept = _offering(tools, options)
        stream = await self.astream_chat(conversation(chat_history, user_msg), **offer)
        return (kept(response) async for response in stream)

    def chat_with_tools(
        self,
        tools: Sequence[Tool],
        user_msg: str | ChatMessage | None = None,
        chat_history: Sequence[ChatMessage] | None = None,
        **options: Unpack[ToolOptions],
    ) -> ChatResponse:
        """`achat_with_tools`, blocking."""
        return asyncio_run(self.achat_with_tools(tools, user_msg, chat_history, **options))

    def stream_chat_with_tools(
        self,
        tools: Sequence[Tool],
        user_msg: str | ChatMessage | None = None,
        chat_history: Sequence[ChatMessage] | None = None,
        **options: Unpack[ToolOptions],
    ) -> Iterator[ChatResponse]:
        """`astream_chat_with_tools`, blocking."""
        stream = self.astream_chat_with_tools(tools, user_msg, chat_history, **options)
        return iterate(asyncio_run(stream))

    async def apredict_and_call(
        self,
        tools: Sequence[Tool],
        user_msg: str | ChatMessage | None = None,
        chat_history: Sequence[ChatMessage] | None = None,
        verbose: bool = False,
        *,
        error_on_no_tool_call: bool = True,
        **options: Unpack[ToolOptions],
    ) -> ToolsResponse:
        """Offer tools for one reply, and make its calls. What a tool raises is raised.

        The result's `response`, and its `str()`, is the tools' text; `sources` has their
        `ToolOutput`s, and `source_nodes` the passages behind them. With
        `error_on_no_tool_call=False`, a reply with no call gives its own text.
        """
        reply = await self.achat_with_tools(tools, user_msg, chat_history, **options)
        if calls := self.get_tool_calls_from_response(reply, error_on_no_tool_call):
            return await make_calls(tools, calls, verbose)
        return ToolsResponse(reply.message.content, [])

    def predict_and_call(
        self,
        tools: Sequence[Tool],
        user_msg: str | ChatMessage | None = None,
        chat_history: Sequence[ChatMessage] | None = None,
        verbose: bool = False,
        *,
        error_on_no_tool_call: bool = True,
        **options: Unpack[ToolOptions],
    ) -> ToolsResponse:
        """`apredict_and_call`, blocking."""
        given = tools, user_msg, chat_history, verbose
        work = self.apredict_and_call(
            *given, error_on_no_tool_call=error_on_no_tool_call, **options
        )
        return asyncio_run(work)

    def get_tool_calls_from_response(
        self, response: ChatResponse, error_on_no_tool_call: bool = True
    ) -> list[ToolSelection]:
        """The calls that a reply asks for. By default, a reply with none raises `ModelError`."""
        if error_on_no_tool_call and not response.message.tool_calls:
            raise ModelError(
                f"The model called no tool; it wrote {response.message.content[:200]!r}. "
                'Pass tool_choice="required", or error_on_no_tool_call=False to accept that.'
            )
        return response.message.tool_calls


FunctionCallingLLM = LLM


class StructuredLLM(LLM):
    """What `as_structured_llm` gives. A response's `raw` is the object, and its text the JSON."""

    def __init__(self, llm: LLM, output_cls: type[BaseModel]) -> None:
        self.llm, self.output_cls = llm, model_class(output_cls)

    @property
    def metadata(self) -> LLMMetadata:
        return self.llm.metadata.model_copy(update={"is_function_calling_model": False})

    async def generate(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        response = await self._reply(request)
        yield ReplyChunk(response.message.content, usage=response.usage, raw=response.raw)

    def with_rate_limit(self, calls: int, per: float = 1.0, *, name: str | None = None) -> Self:
        return type(self)(self.llm.with_rate_limit(calls, per, name=name), self.output_cls)

    def with_fallbacks(self, *models: LLM) -> Self:
        return type(self)(self.llm.with_fallbacks(*models), self.output_cls)

    # These two pass over the base's recording and tracing, which the inner model does.

    async def _reply(self, request: ChatRequest, check: ReplyCheck | None = None) -> ChatResponse:
        form = form_for(self.llm.metadata, self.output_cls)
        return _as_response(await valid_output(self.llm, form, request))

    async def _respond(self, request: ChatRequest, **_: Any) -> AsyncGenerator[ChatResponse, None]:
        form = form_for(self.llm.metadata, self.output_cls, streaming=True)
        async with aclosing(attempts(self.llm, form, request, streaming=True)) as results:
            async for result in results:
                yield _as_response(result)


def stream_reply(
    llm: LLM, request: ChatRequest, *, key: object = None
) -> AsyncGenerator[ChatResponse, None]:
    """Stream the reply to a ready request, recorded under `key` if there is one."""
    return llm._respond(request, key=key)


async def structured(
    llm: LLM, output_cls: type[M], messages: Sequence[ChatMessage], **options: Any
) -> Structured[M]:
    """Get an `output_cls` in reply to `messages`, or raise `StructuredOutputError`."""
    form = form_for(llm.metadata, output_cls)
    return await valid_output(llm, form, ChatRequest(tuple(messages), **options))


async def valid_output(llm: LLM, form: Form, request: ChatRequest) -> Structured[Any]:
    """The valid result of `attempts`."""
    [result] = [each async for each in attempts(llm, form, request, streaming=False)]
    return result


async def partial_outputs(llm: LLM, form: Form, request: ChatRequest) -> AsyncIterator[Any]:
    """The object as it grows, and last the valid one."""
    async with aclosing(attempts(llm, form, request, streaming=True)) as results:
        async for result in results:
            yield result.output


async def attempts(
    llm: LLM, form: Form, request: ChatRequest, *, streaming: bool
) -> AsyncGenerator[Structured[Any], None]:
    """Ask until a reply is valid, and yield it; if `streaming`, partial objects before it."""
    if not request.messages:
        raise InputError("A model needs at least one message to reply to.")

    def refuse_if_bad(response: ChatResponse) -> None:
        try:
            form.read(response.message)
        except ValueError as error:
            raise failure(llm.metadata, form, response, error) from error

    first = request = form.ask(request)
    usage = Usage()
    for attempt in range(1, ATTEMPTS + 1):
        # The last bad reply is recorded as a failed call, so a resumed run asks the model again.
        check = refuse_if_bad if attempt == ATTEMPTS else None
        if streaming:
            reader = PartialReader(form.output_cls)
            async with aclosing(llm._respond(request, check=check)) as stream:
                async for response in stream:
                    if (so_far := reader.read(response.message.content)) is not None:
                        yield Structured(so_far, response, usage, is_valid=False)
        else:
            response = await llm._reply(request, check)
        usage += response.usage
        try:
            output = form.read(response.message)
        except ValueError as error:
            if check:
                raise failure(llm.metadata, form, response, error) from error
            request = replace(first, messages=(*first.messages, *correction(response, error)))
        else:
            yield Structured(output, response, usage)
            return


def _as_response(result: Structured[Any]) -> ChatResponse:
    if result.is_valid:
        text = delta = result.output.model_dump_json(by_alias=True)
    else:
        text, delta = result.response.message.content, ""  # it may yet be withdrawn
    message = ChatMessage(text, "assistant")
    return ChatResponse(message=message, delta=delta, usage=result.usage, raw=result.output)


def _identified(call: ToolSelection, earlier: Sequence[ToolSelection]) -> ToolSelection:
    """The call, with an id that no earlier call of its reply has."""
    if call.tool_id and all(call.tool_id != other.tool_id for other in earlier):
        return call
    return call.model_copy(update={"tool_id": f"call_{secrets.token_hex(8)}"})


async def _checked(
    responses: AsyncGenerator[ChatResponse, None], check: ReplyCheck
) -> AsyncIterator[ChatResponse]:
    async with aclosing(responses):
        async for response in responses:
            yield response
    check(response)


def _request(messages: Sequence[ChatMessage], options: Options) -> ChatRequest:
    listed = tuple(messages)
    if isinstance(messages, str) or not all(isinstance(m, ChatMessage) for m in listed):
        refuse_unwrapped(listed)
        raise InputError("chat takes a list of ChatMessage. For a plain prompt, use complete.")
    if not all(isinstance(tool, ToolSpec) for tool in options.get("tools") or ()):
        raise InputError("`tools` takes ToolSpecs. For FunctionTools, use chat_with_tools.")
    if not isinstance(options.get("schema"), Mapping | None):
        raise InputError("`schema` takes a JSON schema. For a class, use structured_predict.")
    return ChatRequest(listed, **options)


def _as_messages(prompt: str) -> list[ChatMessage]:
    if not isinstance(prompt, str):
        raise InputError(
            f"complete takes a string, not {type(prompt).__name__}. For messages, use chat; for a "
            "template, predict."
        )
    return [ChatMessage(prompt)]


def _offering(
    tools: Sequence[Tool], options: ToolOptions
) -> tuple[Options, Callable[[ChatResponse], ChatResponse]]:
    """The keywords of the chat that offers the tools, and what is kept of its reply."""
    offer: dict[str, Any] = {**options, "tools": specs(tools)}
    if offer.pop("tool_required", False):
        offer.setdefault("tool_choice", "required")
    keeps_all = offer.pop("allow_parallel_tool_calls", True)
    return cast(Options, offer), (lambda reply: reply) if keeps_all else first_call_only


def _in_one_piece(last: ChatResponse) -> ChatResponse:
    """A finished reply, as a replay gives it."""
    return last.model_copy(update={"delta": last.message.content})


def as_completion(response: ChatResponse) -> CompletionResponse:
    """A chat's response in the form that `complete` gives."""
    return CompletionResponse(
        text=response.message.content,
        delta=response.delta,
        thinking=response.thinking,
        thinking_delta=response.thinking_delta,
        usage=response.usage,
        truncated=response.truncated,
        raw=response.raw,
    )
