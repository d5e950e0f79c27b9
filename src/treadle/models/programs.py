"""Programs: a prompt and a model, called like a function that returns a pydantic object."""

import sys
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from typing import Any, Generic, Self, cast

from treadle.models.llm import LLM, Options, partial_outputs, valid_output
from treadle.models.messages import ChatRequest
from treadle.models.prompts.parsers import BaseOutputParser, M, PydanticOutputParser, model_class
from treadle.models.prompts.templates import BasePromptTemplate, as_template
from treadle.models.registry import default_llm, llm_or_none
from treadle.models.structured.forms import Form, TextForm, request_for, text_form, tool_form
from treadle.support.concurrency import asyncio_run, in_thread, iterate
from treadle.support.errors import InputError
from treadle.support.unwrapped import Part


class BasePydanticProgram(Part, ABC, Generic[M]):
    """Called with a prompt's variables, it returns an `output_cls`.

    A subclass writes `output_cls` and `__call__`; the other three calls then work too.
    """

    @property
    @abstractmethod
    def output_cls(self) -> type[M]:
        """The class of the result."""

    @abstractmethod
    def __call__(self, *args: Any, **variables: Any) -> M:
        """The validated object."""

    async def acall(self, *args: Any, **variables: Any) -> M:
        """The validated object, without blocking the event loop."""
        return cast(M, await in_thread(self, *args, **variables))

    async def astream_call(self, *args: Any, **variables: Any) -> AsyncIterator[M]:
        """Await this, then iterate it for the object so far. Only the last one is validated."""

        async def whole() -> AsyncIterator[M]:
            yield await self.acall(*args, **variables)

        return whole()

    def stream_call(self, *args: Any, **variables: Any) -> Iterator[M]:
        """`astream_call`, blocking."""
        return iterate(asyncio_run(self.astream_call(*args, **variables)))


class _Program(BasePydanticProgram[M]):
    def __init__(
        self,
        *,
        output_cls: type[M],
        prompt: BasePromptTemplate,
        llm: LLM | str | None = None,
        verbose: bool = False,
    ) -> None:
        self._output_cls = model_class(output_cls)
        self._llm = llm_or_none(llm)
        self.prompt, self._verbose = prompt, verbose

    @property
    def output_cls(self) -> type[M]:
        return self._output_cls

    @abstractmethod
    def _form(self, llm: LLM, streaming: bool) -> Form: ...

    def __call__(self, /, llm_kwargs: Options | None = None, **variables: Any) -> M:
        return asyncio_run(self.acall(llm_kwargs, **variables))

    async def acall(self, /, llm_kwargs: Options | None = None, **variables: Any) -> M:
        result = await valid_output(*self._job(llm_kwargs, variables, streaming=False))
        if self._verbose:
            print(f"{type(self).__name__}: {result.output!r}", file=sys.stderr)
        return cast(M, result.output)

    async def astream_call(
        self, /, llm_kwargs: Options | None = None, **variables: Any
    ) -> AsyncIterator[M]:
        return partial_outputs(*self._job(llm_kwargs, variables, streaming=True))

    def _job(
        self, options: Options | None, variables: dict[str, Any], *, streaming: bool
    ) -> tuple[LLM, Form, ChatRequest]:
        llm = self._llm or default_llm()
        return llm, self._form(llm, streaming), request_for(self.prompt, variables, options)


class LLMTextCompletionProgram(_Program[M]):
    """Asks for the object as text, which any model can write. Make one with `from_defaults`."""

    _parser: BaseOutputParser | None = None

    @classmethod
    def from_defaults(
        cls,
        output_parser: BaseOutputParser | None = None,
        output_cls: type[M] | None = None,
        prompt_template_str: str | None = None,
        prompt: BasePromptTemplate | None = None,
        llm: LLM | str | None = None,
        verbose: bool = False,
    ) -> Self:
        """Make the program, with `prompt` or its text. `llm` defaults to `Settings.llm`.

        An `output_parser` of your own replaces JSON. `verbose` prints each result.
        """
        if isinstance(output_parser, type):
            raise InputError(
                f"output_parser is the class {output_parser.__name__}. Pass a parser object, or "
                "a pydantic class as output_cls=."
            )
        template = _template(prompt_template_str, prompt)
        parser = output_parser or template.output_parser
        output_cls = output_cls or getattr(parser, "output_cls", None)
        program = cls(
            output_cls=cast(type[M], output_cls), prompt=template, llm=llm, verbose=verbose
        )
        program._parser = None if type(parser) is PydanticOutputParser else parser
        return program

    def _form(self, llm: LLM, streaming: bool) -> Form:
        if self._parser is None:
            return text_form(self.output_cls)
        return TextForm(self.output_cls, self._parser, enforced=False)


class FunctionCallingProgram(_Program[M]):
    """Has the model call a tool whose arguments are the object. Make one with `from_defaults`."""

    _many = False

    @classmethod
    def from_defaults(
        cls,
        output_cls: type[M],
        prompt_template_str: str | None = None,
        prompt: BasePromptTemplate | None = None,
        llm: LLM | str | None = None,
        verbose: bool = False,
        allow_parallel_tool_calls: bool = False,
    ) -> Self:
        """Make the program, with `prompt` or its text. `llm` defaults to `Settings.llm`.

        With `allow_parallel_tool_calls`, the result is a list, with an object for each call.
        """
        template = _template(prompt_template_str, prompt)
        program = cls(output_cls=output_cls, prompt=template, llm=llm, verbose=verbose)
        program._many = allow_parallel_tool_calls
        if program._llm:
            program._form(program._llm, streaming=False)  # refuses a model that calls no tools
        return program

    def _form(self, llm: LLM, streaming: bool) -> Form:
        if streaming and not self._many:  # a tool call comes whole
            return text_form(self.output_cls)
        return tool_form(llm.metadata, self.output_cls, many=self._many)


def _template(text: str | None, prompt: BasePromptTemplate | None) -> BasePromptTemplate:
    given = [each for each in (text, prompt) if each is not None]
    if len(given) != 1:
        raise InputError("Give a program either prompt or prompt_template_str, and not both.")
    return as_template(given[0])
