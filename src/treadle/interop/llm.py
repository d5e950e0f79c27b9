"""A LlamaIndex model, adapted onto `LLM.generate`.

Its blocking methods are preferred, in a thread. Many integrations' async ones block the loop, or
hold a client that is tied to the first loop that used it.
"""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, Generator, Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from llama_index.core.llms import CustomLLM

from treadle.interop.errors import model_errors
from treadle.interop.messages import ending, text_of, their_message, their_tool
from treadle.interop.wrapper import Wrapper, adapts, definer
from treadle.models.llm import LLM, ReplyCheck
from treadle.models.messages import ChatRequest, ChatResponse, LLMMetadata, MessageRole, ReplyChunk
from treadle.support.concurrency import asyncio_run, in_thread, iterate, on_loop
from treadle.support.errors import InputError


@dataclass(frozen=True)
class _Whole(ChatRequest):
    """A request whose caller reads no stream. Many models report usage only then."""


@adapts("BaseLLM")
class WrappedLLM(Wrapper, LLM):
    """A LlamaIndex model."""

    def __init__(self, wrapped: Any) -> None:
        # LlamaIndex never overlaps such a model's calls, and one in this process may crash if so.
        is_serial = all(definer(wrapped, name) is CustomLLM for name in ("achat", "acomplete"))
        self._lock = threading.Lock() if is_serial else nullcontext()
        super().__init__(wrapped)

    @property
    def metadata(self) -> LLMMetadata:
        told, usual = self.wrapped.metadata, LLMMetadata()
        is_named = told.model_name != usual.model_name
        return LLMMetadata(  # LlamaIndex writes -1 for a limit that it doesn't know
            context_window=told.context_window if told.context_window > 0 else usual.context_window,
            num_output=told.num_output if told.num_output > 0 else usual.num_output,
            is_chat_model=told.is_chat_model,
            is_function_calling_model=told.is_function_calling_model
            and hasattr(self.wrapped, "chat_with_tools"),
            model_name=told.model_name if is_named else type(self.wrapped).__name__,
        )

    async def _reply(self, request: ChatRequest, check: ReplyCheck | None = None) -> ChatResponse:
        return await super()._reply(_Whole(**vars(request)), check)

    async def generate(self, request: ChatRequest) -> AsyncGenerator[ReplyChunk, None]:
        """Read the model's reply in one thread, at its own pace, until nobody wants the rest."""
        loop, is_over = asyncio.get_running_loop(), threading.Event()
        chunks: asyncio.Queue[ReplyChunk | None] = asyncio.Queue()

        def pump() -> None:
            with self._lock, model_errors(self.wrapped), closing(self._chunks(request)) as produced:
                while not is_over.is_set() and (chunk := next(produced, None)):
                    on_loop(loop, chunks.put_nowait, chunk)

        pumping = asyncio.ensure_future(in_thread(pump))
        pumping.add_done_callback(lambda _: chunks.put_nowait(None))
        try:
            while chunk := await chunks.get():
                yield chunk
            await pumping
        finally:
            is_over.set()
            pumping.cancel()

    def _chunks(self, request: ChatRequest) -> Generator[ReplyChunk, None, None]:
        written, last = "", deque[Any](maxlen=2)  # usage may come after the reason for stopping
        for response in self._responses(request):
            last.append(response)
            if (delta := response.delta) is None:
                delta = text_of(response).removeprefix(written)
            written += delta
            thinking = response.additional_kwargs.get("thinking_delta") or ""
            if delta or thinking:
                yield ReplyChunk(delta, thinking=thinking)
        if last:
            end, text = ending(self.wrapped, list(last), request), text_of(last[-1])
            yield replace(end, text=text[len(written) :] if text.startswith(written) else "")

    def _responses(self, request: ChatRequest) -> Iterable[Any]:
        """What the first of the model's methods that is implemented gives."""
        ways = ["", "stream_", "a", "astream_"]
        if not isinstance(request, _Whole):
            ways = ["stream_", "", "astream_", "a"]
        for way in ways:
            method, args, keywords = self._invocation(request)
            has_begun = False
            try:
                reply = getattr(self.wrapped, way + method)(*args, **keywords)
                if way.startswith("a"):
                    reply = asyncio_run(reply)
                    reply = iterate(reply) if reply and "stream" in way else reply
                for response in () if reply is None else reply if "stream" in way else [reply]:
                    has_begun = True
                    yield response
            except NotImplementedError:
                if has_begun or way == ways[-1]:
                    raise
            if has_begun:
                return

    def _invocation(self, request: ChatRequest) -> tuple[str, list[Any], dict[str, Any]]:
        """The method to call, and its arguments. The model's own `system_prompt` leads them."""
        llm, about = self.wrapped, self.metadata
        limits = {"max_tokens": request.max_tokens, "temperature": request.temperature}
        keywords: dict[str, Any] = {name: each for name, each in limits.items() if each is not None}
        first, *rest = request.messages
        is_prompt = first.role == MessageRole.USER and not (rest or first.images)
        if is_prompt and not (about.is_chat_model or request.callable_tools):
            prompt = llm._extend_prompt(llm.completion_to_prompt(first.content))
            return "complete", [prompt], {"formatted": True, **keywords}
        messages = llm._extend_messages([their_message(each, llm) for each in request.messages])
        if not request.callable_tools:
            return "chat", [messages], keywords
        if not about.is_function_calling_model:
            raise InputError(
                f"{about.model_name} does not call tools (is_function_calling_model is False). "
                "Use ReActAgent, which describes them in the prompt."
            )
        keywords |= {
            "chat_history": messages,
            "allow_parallel_tool_calls": request.tool_choice in ("auto", "required"),
            "tool_required": request.tool_choice != "auto",
        }
        return "chat_with_tools", [[their_tool(each) for each in request.callable_tools]], keywords
