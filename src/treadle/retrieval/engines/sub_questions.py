"""An engine that divides a question among other engines."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, Self

from pydantic import Field, create_model

from treadle.models.llm import LLM
from treadle.models.registry import llm_or_default, llm_or_none
from treadle.models.window import Window
from treadle.retrieval.engines import templates
from treadle.retrieval.engines.query import BaseQueryEngine
from treadle.retrieval.engines.responses import Answer
from treadle.retrieval.engines.router import EngineTool, answers_of, checked_tools
from treadle.retrieval.engines.synthesis import (
    BaseSynthesizer,
    delivered,
    streamed,
    synthesizer_for,
)
from treadle.retrieval.engines.writer import form_about
from treadle.retrieval.nodes import NodeWithScore, QueryBundle, TextNode
from treadle.support.errors import InputError

MAX_SUB_QUESTIONS = 20


class SubQuestionQueryEngine(BaseQueryEngine):
    """Has `llm` divide a question among `QueryEngineTool`s, and answers from their answers.

    `source_nodes` has each sub-question with its answer, and then their sources. `verbose` prints
    them. `use_async` has no effect: the tools are always asked at once.
    """

    def __init__(
        self,
        query_engine_tools: Iterable[EngineTool],
        llm: LLM | str | None = None,
        *,
        response_synthesizer: BaseSynthesizer | None = None,
        verbose: bool = True,
        use_async: bool = True,
    ) -> None:
        tools = checked_tools(query_engine_tools)
        self._tools = {tool.metadata.name: tool for tool in tools}
        if len(self._tools) < len(tools):
            raise InputError("The model chooses a tool by its name, so give each its own name.")
        self._llm, self._verbose = llm_or_none(llm), verbose
        writer = None if response_synthesizer else self._llm
        self._synthesizer = synthesizer_for(response_synthesizer, writer, {})
        self._templates = {"prompt": templates.DIVIDE}
        self._parts = {"response_synthesizer": self._synthesizer}

    @classmethod
    def from_defaults(
        cls,
        query_engine_tools: Iterable[EngineTool],
        llm: LLM | str | None = None,
        *,
        response_synthesizer: BaseSynthesizer | None = None,
        verbose: bool = True,
        use_async: bool = True,
    ) -> Self:
        """The same as calling the class."""
        return cls(
            query_engine_tools, llm, response_synthesizer=response_synthesizer, verbose=verbose
        )

    async def _aquery(self, query_bundle: QueryBundle) -> Answer:
        parts = await self._divided(query_bundle.query_str)
        asked = [(self._tools[part.tool_name], QueryBundle(part.sub_question)) for part in parts]
        answers = await answers_of(asked)
        texts = [
            f"Sub question: {part.sub_question}\nResponse: {answer}"
            for part, answer in zip(parts, answers, strict=True)
        ]
        for part, text in zip(parts, texts, strict=True) if self._verbose else ():
            print(f"[{part.tool_name}] {text!r:.500}")
        hits = [NodeWithScore(node=TextNode(text=t, id_=f"sub-{n}")) for n, t in enumerate(texts)]
        hits += [hit for answer in answers for hit in answer.source_nodes]
        joined = streamed(self._synthesizer, query_bundle.query_str, hits, texts=texts)
        return await delivered(self._synthesizer, joined)

    async def _divided(self, query: str) -> list[Any]:
        question: Any = Annotated[str, Field(min_length=1)]
        name: Any = Literal[tuple(self._tools)]
        part: Any = create_model("SubQuestion", sub_question=(question, ...), tool_name=(name, ...))
        parts = Annotated[list[part], Field(min_length=1, max_length=MAX_SUB_QUESTIONS)]
        form = create_model("SubQuestionList", items=(parts, ...))
        about = {name: tool.metadata.description for name, tool in self._tools.items()}
        prompt, blank = templates.filled(self, "prompt", query_str=query)
        window = Window.of(llm_or_default(self._llm))
        return list(vars(await form_about(window, form, prompt, blank, about))["items"])
