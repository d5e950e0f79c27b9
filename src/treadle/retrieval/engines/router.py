"""A router sends a question to the engines that its selector has a model choose."""

from collections.abc import Iterable, Sequence
from typing import Annotated, Any, Literal, Protocol, Self

from pydantic import BaseModel, Field, create_model

from treadle.models.llm import LLM
from treadle.models.registry import default_llm, llm_or_none
from treadle.models.window import Window
from treadle.retrieval.constructors import FromDefaults
from treadle.retrieval.engines import templates
from treadle.retrieval.engines.query import BaseQueryEngine, as_response, ask, require
from treadle.retrieval.engines.responses import NOTHING_FOUND, Answer, Response
from treadle.retrieval.engines.synthesis import BaseSynthesizer, delivered, streamed
from treadle.retrieval.engines.templates import Prompted, Template
from treadle.retrieval.engines.writer import CONCURRENT_CALLS, form_about
from treadle.retrieval.nodes import QueryBundle
from treadle.retrieval.search.retrievers import as_bundle
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError
from treadle.support.jobs import run_jobs
from treadle.support.unwrapped import refuse_unwrapped
from treadle.workflow.effects.calls import recorded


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
        self._templates = {
            "prompt": templates.checked("prompt", prompt_template_str, self._default)
        }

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
            prompt = templates.filled(self, "prompt", query_str=query, num_choices=len(labels))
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


class EngineTool(Protocol):
    """What a router reads of a `QueryEngineTool`, which is in the layer above."""

    @property
    def query_engine(self) -> object: ...

    @property
    def metadata(self) -> Described: ...


class RouterQueryEngine(BaseQueryEngine):
    """Asks the engine whose description suits the question. Each is given as a `QueryEngineTool`.

    If the selector chooses several, they are asked at once and `summarizer` joins their answers.
    A response's `metadata["selected"]` names the tools that were asked, and `verbose` prints them.
    `metadata["selector_result"]` has their indexes, as `inds`.
    """

    def __init__(
        self,
        selector: LLMSingleSelector,
        query_engine_tools: Iterable[EngineTool],
        llm: LLM | str | None = None,
        summarizer: BaseSynthesizer | None = None,
        verbose: bool = False,
    ) -> None:
        self._selector, self._tools = selector, checked_tools(query_engine_tools)
        self._llm, self._verbose = llm_or_none(llm), verbose
        self._summarizer = summarizer or BaseSynthesizer(self._llm, response_mode="tree_summarize")
        self._parts = {"selector": selector, "summarizer": self._summarizer}
        if not isinstance(selector, LLMSingleSelector):
            raise InputError("selector is an LLMSingleSelector or an LLMMultiSelector.")

    @classmethod
    def from_defaults(
        cls,
        query_engine_tools: Iterable[EngineTool],
        llm: LLM | str | None = None,
        selector: LLMSingleSelector | None = None,
        summarizer: BaseSynthesizer | None = None,
        select_multi: bool = False,
        verbose: bool = False,
    ) -> Self:
        """A router that chooses one engine, or with `select_multi` several."""
        selector = selector or (LLMMultiSelector() if select_multi else LLMSingleSelector())
        return cls(selector, query_engine_tools, llm, summarizer, verbose)

    async def _aquery(self, query_bundle: QueryBundle) -> Answer:
        about = [tool.metadata for tool in self._tools]
        result = await self._selector._select(about, query_bundle.query_str, self._llm)
        places = result.inds
        selected = [about[place].name for place in places]
        if self._verbose:
            print("Asking", ", ".join(map(repr, selected)))
        if len(places) == 1:
            response = await _ask(self._tools[places[0]], query_bundle)
        else:
            response = await self._joined(places, query_bundle)
        response.metadata.update(selected=selected, selector_result=result)
        return response

    async def _joined(self, places: Sequence[int], query: QueryBundle) -> Answer:
        answers = await answers_of([(self._tools[place], query) for place in places], places)
        hits = {(hit.node_id, hit.text): hit for answer in answers for hit in answer.source_nodes}
        texts = [str(answer) for answer in answers if str(answer) != NOTHING_FOUND]
        joined = streamed(self._summarizer, query.query_str, list(hits.values()), texts=texts)
        return await delivered(self._summarizer, joined)


def checked_tools(given: Iterable[EngineTool]) -> list[EngineTool]:
    refuse_unwrapped(tools := list(given))
    if not tools or not all(hasattr(tool, "query_engine") for tool in tools):
        raise InputError(
            "This engine needs one or more tools, each made by "
            "QueryEngineTool.from_defaults(engine, name=..., description=...)."
        )
    for tool in tools:
        require(tool.query_engine, "query", "index.as_query_engine()")
    return tools


async def _ask(tool: EngineTool, query: QueryBundle) -> Answer:
    asked = query if isinstance(tool.query_engine, BaseQueryEngine) else query.query_str
    return as_response(await ask(tool.query_engine, "query", asked), query.query_str)


async def answers_of(
    asked: Sequence[tuple[EngineTool, QueryBundle]], places: Sequence[int] = ()
) -> list[Response]:
    """Ask the tools at once. A journal knows each by its place, by default in `asked`."""

    async def apart(place: int, pair: tuple[EngineTool, QueryBundle]) -> Response:
        async def whole() -> Response:
            return await (await _ask(*pair)).aget_response()

        # Or a replay could mix up the engines' calls.
        return await recorded("tool", "query", [place, pair[1]], whole)

    jobs = map(apart, places or range(len(asked)), asked)
    return await run_jobs(jobs, workers=CONCURRENT_CALLS)
