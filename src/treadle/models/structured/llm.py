"""A model whose every reply is an object of one class."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from pydantic import BaseModel

from treadle.models.llm import LLM
from treadle.models.messages import ChatMessage, ChatRequest, ChatResponse, LLMMetadata, ReplyChunk
from treadle.models.prompts.parsers import model_class
from treadle.models.structured.output import Structured, attempts, form_for, settle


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

    # These two pass over the base's recording and tracing, which the inner model does.

    async def _reply(
        self, request: ChatRequest, check: Callable[[ChatResponse], object] | None = None
    ) -> ChatResponse:
        return _response(await settle(self.llm, form_for(self.llm, self.output_cls), request))

    async def _respond(self, request: ChatRequest, **_: Any) -> AsyncGenerator[ChatResponse, None]:
        form = form_for(self.llm, self.output_cls, streaming=True)
        async with aclosing(attempts(self.llm, form, request, streaming=True)) as results:
            async for result in results:
                yield _response(result)


def _response(result: Structured[Any]) -> ChatResponse:
    if result.is_valid:
        text = delta = result.output.model_dump_json(by_alias=True)
    else:
        text, delta = result.response.message.content, ""  # it may yet be withdrawn
    message = ChatMessage(text, "assistant")
    return ChatResponse(message=message, delta=delta, usage=result.usage, raw=result.output)
