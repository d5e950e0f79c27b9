"""A form is a way to ask a model for an object, to read its reply, and to correct a bad one."""

import re
from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from pydantic import ValidationError

from treadle.models.messages import (
    ChatMessage,
    ChatRequest,
    ChatResponse,
    LLMMetadata,
    MessageRole,
    ToolSelection,
    ToolSpec,
    Usage,
)
from treadle.models.prompts.parsers import BaseOutputParser, M, PydanticOutputParser, model_class
from treadle.models.prompts.templates import BasePromptTemplate, as_template
from treadle.support.errors import InputError, StructuredOutputError, faults_of
from treadle.support.json_values import as_json_text
from treadle.support.settings import Setting

T = TypeVar("T")

_program_mode = Setting[str]("pydantic_program_mode", lambda given: given or "default")

ATTEMPTS = 3
_QUOTED = 2000  # characters of a bad reply, or of its faults, that are repeated


@dataclass(frozen=True)
class Structured(Generic[T]):
    """An `output`, the `response` that held it, and the `usage` of all the attempts."""

    output: T
    response: ChatResponse
    usage: Usage
    is_valid: bool = True


@dataclass(frozen=True)
class TextForm:
    """The parser's instructions go in the prompt; if `enforced`, the provider gets the schema."""

    output_cls: type[Any]
    parser: BaseOutputParser
    enforced: bool

    def ask(self, request: ChatRequest) -> ChatRequest:
        *earlier, last = request.messages
        if last.role != MessageRole.USER:
            earlier, last = [*earlier, last], ChatMessage("Give your answer.")
        schema = self.output_cls.model_json_schema() if self.enforced else request.schema
        messages = (*earlier, *self.parser.format_messages([last]))
        return replace(request, messages=messages, schema=schema)

    def read(self, reply: ChatMessage) -> Any:
        output = self.parser.parse(_written(reply))
        if not isinstance(output, self.output_cls):
            raise TypeError(
                f"{type(self.parser).__name__}.parse returned a {type(output).__name__}, "
                f"but the program's output_cls is {self.output_cls.__name__}."
            )
        return output


@dataclass(frozen=True)
class ToolForm:
    """The model must call a tool whose arguments are the object; with `many`, once for each."""

    output_cls: type[Any]
    many: bool = False

    def ask(self, request: ChatRequest) -> ChatRequest:
        schema = self.output_cls.model_json_schema()
        if "$ref" in schema:  # a model that contains itself; a tool's root must be spelled out
            schema |= schema["$defs"][schema.pop("$ref").rpartition("/")[2]]
        if schema.get("type") != "object":
            raise InputError(
                f"A tool's arguments are an object, and {self.output_cls.__name__} is not one. "
                'Put it in a field of a model, or use pydantic_program_mode="default".'
            )
        name = re.sub(r"[^A-Za-z0-9_-]", "_", self.output_cls.__name__)[:64]
        tool = ToolSpec(name, f"Give the answer as a {name}.", schema)
        return replace(request, tools=[tool], tool_choice="required" if self.many else name)

    def read(self, reply: ChatMessage) -> Any:
        parse = PydanticOutputParser(self.output_cls).parse
        if not self.many:
            return parse(_written(reply))
        return [parse(text) for text in [*map(_arguments, reply.tool_calls)] or [reply.content]]


Form = TextForm | ToolForm
"""A form's `read` gives the reply's object, or raises a `ValueError` that the model can act on."""


def form_for(model: LLMMetadata, output_cls: type[M], *, streaming: bool = False) -> Form:
    """The form that `pydantic_program_mode` chooses. A tool call can't stream: it comes whole."""
    if _program_mode() == "function" and not streaming:
        return tool_form(model, output_cls)
    return text_form(output_cls)


def text_form(output_cls: type[M]) -> TextForm:
    """JSON as text, which the provider holds to the schema unless the mode is `"llm"`."""
    enforced = _program_mode() != "llm"
    return TextForm(output_cls, PydanticOutputParser(output_cls), enforced)


def tool_form(model: LLMMetadata, output_cls: type[M], *, many: bool = False) -> ToolForm:
    """A `ToolForm`, if the model calls tools."""
    if not model.is_function_calling_model:
        raise InputError(
            f"{model.model_name} does not call tools (is_function_calling_model is False). "
            'Use LLMTextCompletionProgram, or pydantic_program_mode="default".'
        )
    return ToolForm(model_class(output_cls), many)


def request_for(
    prompt: BasePromptTemplate, variables: Mapping[str, Any], options: Mapping[str, Any] | None
) -> ChatRequest:
    """The request that a prompt makes, less its parser's instructions: a form adds its own."""
    plain = copy(as_template(prompt))
    plain.output_parser = None
    return ChatRequest(tuple(plain.format_messages(**variables)), **(options or {}))


def _arguments(call: ToolSelection) -> str:
    return as_json_text(call.tool_kwargs) if call.malformed is None else call.malformed


def _written(reply: ChatMessage) -> str:
    """Some servers answer a forced call with text, and some models a schema with a call."""
    return _arguments(reply.tool_calls[0]) if reply.tool_calls else reply.content


def _faults(error: ValueError) -> str:
    return (faults_of(error) if isinstance(error, ValidationError) else str(error))[:_QUOTED]


def correction(response: ChatResponse, error: ValueError) -> list[ChatMessage]:
    """The messages that tell the model what was wrong with its reply."""
    reply = response.message
    text = f"That reply is not valid. {_faults(error)}\nGive it again in full, corrected."
    if response.truncated:
        text += " It was cut off, so make it shorter."
    if not reply.tool_calls:
        return [ChatMessage(reply.content[:_QUOTED], "assistant"), ChatMessage(text)]
    results = [
        ChatMessage(text, "tool", tool_id=c.tool_id, is_error=True) for c in reply.tool_calls
    ]
    return [reply, *results]


def failure(
    model: LLMMetadata, form: Form, response: ChatResponse, error: ValueError
) -> StructuredOutputError:
    """The error for a model whose last attempt was not valid either."""
    reply = response.message
    raw = "\n".join(map(_arguments, reply.tool_calls)) or reply.content
    fix = (
        "It reached its token limit: raise max_tokens, or limit the lengths in the class."
        if response.truncated
        else "Describe the fields, simplify the class or use a stronger model."
    )
    return StructuredOutputError(
        f"{model.model_name} gave no valid {form.output_cls.__name__} in {ATTEMPTS} "
        f"attempts. {_faults(error)}\n{fix}\nIts last reply (whole in `.raw`): {raw[:_QUOTED]!r}",
        raw,
    )
