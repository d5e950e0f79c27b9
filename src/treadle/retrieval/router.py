"""Sending a question to the engine, or engines, that a model chooses by their descriptions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, create_model

from treadle.models.llm import LLM
from treadle.models.parsers import PydanticOutputParser
from treadle.models.prompt_helper import Window
from treadle.models.prompts import BasePromptTemplate
from treadle.models.structured import structured
from treadle.retrieval import templates
from treadle.retrieval.engines import BaseQueryEngine, as_response, ask, require
from treadle.retrieval.nodes import QueryBundle
from treadle.retrieval.responses import NOTHING_FOUND, Answer, Response, StreamingResponse
from treadle.retrieval.synthesis import CONCURRENT_CALLS, BaseSynthesizer, chosen
from treadle.retrieval.templates import Prompted, Template
from treadle.support.errors import InputError
from treadle.support.jobs import run_jobs
from treadle.support.settings import Settings
from treadle.support.unwrapped import refuse_unwrapped
from treadle.workflow.calls import recorded


class LLMSingleSelector(Prompted):
    """Has a model choose one engine. The reply is held to the choices, or asked for again.

    The template takes `context_list` and `query_str`.
    """

    _default = templates.SELECT

    def __init__(self, llm: LLM | str | None = None, prompt_template_str: Template | None = None):
        self._llm = chosen(llm)
        self._prompts = {"prompt": templates.checked("prompt", prompt_template_str, self._default)}

    @classmethod
    def from_defaults(cls, *args: Any, **keywords: Any) -> Self:
        """The same as calling the class."""
        return cls(*args, **keywords)

    def _templates(self) -> dict[str, BasePromptTemplate]:
        return self._prompts

    def _form(self, label: Any, count: int) -> type[BaseModel]:
        return create_model("Choice", source=(label, ...))

    async def _select(self, choices: Mapping[str, str], query: str, llm: LLM | None) -> list[int]:
        """The places of the chosen among `choices`, which maps labels to descriptions."""
        labels = list(choices)
        if len(labels) == 1:
            return [0]
        window = Window.of(self._llm or llm or Settings.llm)
        form = self._form(Literal[tuple(labels)], len(labels))
        prompt, blank = self._filled("prompt", query_str=query, num_choices=len(labels))
        lines = [f"- {label}: {' '.join(about.split())}" for label, about in choices.items()]
        room = window.room(prompt) - window.count(PydanticOutputParser(form).format(""))
        messages = prompt.format_messages(**{blank: window.shared(lines, room)})
        reply = await structured(window.llm, form, messages, max_tokens=window.max_tokens)
        [picked] = reply.output.model_dump().values()
        return sorted(map(labels.index, {picked} if isinstance(picked, str) else set(picked)))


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


class RouterQueryEngine(BaseQueryEngine):
    """Asks the engine whose description suits the question. Each is given as a `QueryEngineTool`.

    If the selector chooses several, they are asked at once and `summarizer` joins their answers.
    A response's `metadata["selected"]` names the tools that were asked, and `verbose` prints them.
    """

    def __init__(
        self,
        selector: LLMSingleSelector,
        query_engine_tools: Iterable[Any],
        llm: LLM | str | None = None,
        summarizer: BaseSynthesizer | None = None,
        verbose: bool = False,
    ) -> None:
        self._verbose = verbose
        self._selector, self._tools, self._llm = selector, list(query_engine_tools), chosen(llm)
        self._summarizer = summarizer or BaseSynthesizer(self._llm, response_mode="tree_summarize")
        if not isinstance(selector, LLMSingleSelector):
            raise InputError("selector is an LLMSingleSelector or an LLMMultiSelector.")
        refuse_unwrapped(self._tools)
        if not self._tools or not all(hasattr(tool, "query_engine") for tool in self._tools):
            raise InputError(
                "A router needs one or more tools, each made by "
                "QueryEngineTool.from_defaults(engine, name=..., description=...)."
            )
        for tool in self._tools:
            require(tool.query_engine, "query", "index.as_query_engine()")

    @classmethod
    def from_defaults(
        cls,
        query_engine_tools: Iterable[Any],
        llm: LLM | str | None = None,
        selector: LLMSingleSelector | None = None,
        summarizer: BaseSynthesizer | None = None,
        select_multi: bool = False,
        verbose: bool = False,
    ) -> Self:
        """A router that chooses one engine, or with `select_multi` several."""
        selector = selector or (LLMMultiSelector() if select_multi else LLMSingleSelector())
        return cls(selector, query_engine_tools, llm, summarizer, verbose)

    def _parts(self) -> Mapping[str, Prompted]:
        return {"selector": self._selector, "summarizer": self._summarizer}

    async def _aquery(self, query_bundle: QueryBundle) -> Answer:
        query, about = query_bundle.query_str, [tool.metadata for tool in self._tools]
        labels = [each.name for each in about]
        if len(set(labels)) < len(labels):
            labels = [str(number) for number in range(1, len(labels) + 1)]
        choices = {label: each.description for label, each in zip(labels, about, strict=True)}
        places = await self._selector._select(choices, query, self._llm)
        selected = [about[place].name for place in places]
        if self._verbose:
            print("Asking", ", ".join(map(repr, selected)))
        if len(places) == 1:
            response = await self._ask(places[0], query_bundle)
        else:
            response = await self._joined(places, query_bundle)
        response.metadata["selected"] = selected
        return response

    async def _ask(self, place: int, query: QueryBundle) -> Answer:
        engine = self._tools[place].query_engine
        asked = query if isinstance(engine, BaseQueryEngine) else query.query_str
        return as_response(await ask(engine, "query", asked), query.query_str)

    async def _joined(self, places: Sequence[int], query: QueryBundle) -> Answer:
        async def whole(place: int) -> Response:
            return await (await self._ask(place, query)).aget_response()

        async def apart(place: int) -> Response:  # or a replay could mix up the engines' calls
            return await recorded("tool", "query", [place, query], lambda: whole(place))

        answers = await run_jobs(map(apart, places), workers=CONCURRENT_CALLS)
        hits = {(hit.node_id, hit.text): hit for answer in answers for hit in answer.source_nodes}
        texts = [str(answer) for answer in answers if str(answer) != NOTHING_FOUND]
        about = Response(source_nodes=list(hits.values()), query_str=query.query_str)
        deltas = self._summarizer._deltas(query.query_str, texts)
        return await self._summarizer._delivered(StreamingResponse(deltas, about))
