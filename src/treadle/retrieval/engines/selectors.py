"""A selector has a model choose among described things, such as a router's engines."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Protocol

from pydantic import BaseModel, Field, create_model

from treadle.models.llm import LLM
from treadle.models.prompts.templates import BasePromptTemplate
from treadle.models.registry import default_llm, llm_or_none
from treadle.models.window import Window
from treadle.retrieval.constructors import FromDefaults
from treadle.retrieval.engines import templates
from treadle.retrieval.engines.templates import Prompted, Template
from treadle.retrieval.engines.writer import form_about
from treadle.retrieval.nodes import QueryBundle
from treadle.retrieval.search.retrievers import as_bundle
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError


class Described(Protocol):
    """A choice, such as a `ToolMetadata`."""

    @property
    def name(self) -> str: ...

    @property
    def description(self) -> str: ...


class Selection(BaseModel, frozen=True):
    """A choice's `index`, from 0. The model writes no `reason`, so that is its description."""

    index: int
    reason: str


class SelectorResult(BaseModel, frozen=True):
    """What a selector chose."""

    selections: list[Selection]

    @property
    def inds(self) -> list[int]:
        """The index of each choice."""
        return [selection.index for selection in self.selections]

    @property
    def ind(self) -> int:
        """The index of the only choice."""
        if len(self.selections) != 1:
            raise InputError(f"{len(self.selections)} were chosen. Use inds.")
        return self.inds[0]


class LLMSingleSelector(Prompted, FromDefaults):
    """Has a model choose one engine. The reply is held to the choices, or asked for again.

    `llm` defaults to the router's, or `Settings.llm`. The template takes `context_list` and
    `query_str`.
    """

    _default = templates.SELECT

    def __init__(
        self, llm: LLM | str | None = None, prompt_template_str: Template | None = None
    ) -> None:
        self._llm = llm_or_none(llm)
        self._prompts = {"prompt": templates.checked("prompt", prompt_template_str, self._default)}

    async def aselect(
        self, choices: Sequence[Described | str], query: str | QueryBundle
    ) -> SelectorResult:
        """Choose among `ToolMetadata`s or descriptions. The result's `inds` are their indexes."""
        return await self._select(choices, as_bundle(query).query_str, None)

    def select(
        self, choices: Sequence[Described | str], query: str | QueryBundle
    ) -> SelectorResult:
        """`aselect`, blocking."""
        return asyncio_run(self.aselect(choices, query))

    def _templates(self) -> dict[str, BasePromptTemplate]:
        return self._prompts

    def _form(self, label: Any, count: int) -> type[BaseModel]:
        return create_model("Choice", source=(label, ...))

    async def _select(
        self, choices: Sequence[Described | str], query: str, llm: LLM | None
    ) -> SelectorResult:
        if isinstance(choices, str) or not choices:
            raise InputError("choices is a list of one or more descriptions or ToolMetadata.")
        about = [each if isinstance(each, str) else each.description for each in choices]
        labels = [each.name for each in choices if not isinstance(each, str)]
        if len(set(labels)) < len(choices):
            labels = [str(number) for number in range(1, len(choices) + 1)]
        picked = labels[0]
        if len(labels) > 1:
            form = self._form(Literal[tuple(labels)], len(labels))
            prompt = self._filled("prompt", query_str=query, num_choices=len(labels))
            window = Window.of(self._llm or llm or default_llm())
            reply = await form_about(window, form, *prompt, dict(zip(labels, about, strict=True)))
            [picked] = reply.model_dump().values()
        places = sorted(map(labels.index, {picked} if isinstance(picked, str) else set(picked)))
        return SelectorResult(selections=[Selection(index=at, reason=about[at]) for at in places])


class LLMMultiSelector(LLMSingleSelector):
    """Has a model choose the engines that a question needs, `max_outputs` at most."""

    _default = templates.SELECT_SEVERAL

    def __init__(
        self,
        llm: LLM | str | None = None,
        prompt_template_str: Template | None = None,
        *,
        max_outputs: int | None = None,
    ) -> None:
        super().__init__(llm, prompt_template_str)
        if max_outputs is not None and max_outputs < 1:
            raise InputError(f"max_outputs must be at least 1, not {max_outputs}.")
        self._most = max_outputs

    def _form(self, label: Any, count: int) -> type[BaseModel]:
        labels = Annotated[list[label], Field(min_length=1, max_length=self._most or count)]
        return create_model("Choice", sources=(labels, ...))
