"""Synthesizers: the settings by which an answer is written from hits."""

import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum
from typing import Any, TypedDict, TypeVar

from pydantic import BaseModel, ValidationError

from treadle.models.llm import LLM, StructuredLLM
from treadle.models.messages import ChatMessage
from treadle.models.prompt_helper import PromptHelper, checked_chunks
from treadle.models.registry import default_llm, llm_or_none
from treadle.models.window import Window
from treadle.retrieval.citations.cite import checked_sources
from treadle.retrieval.engines import templates
from treadle.retrieval.engines.responses import (
    NOTHING_FOUND,
    Answer,
    PydanticResponse,
    Response,
    StreamingResponse,
)
from treadle.retrieval.engines.templates import Prompted, Template
from treadle.retrieval.engines.writer import Writer, whole
from treadle.retrieval.nodes import MetadataMode, NodeWithScore, QueryBundle
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError, did_you_mean
from treadle.support.unwrapped import refuse_unwrapped

Mode = TypeVar("Mode", bound=StrEnum)

logger = logging.getLogger(__name__)


class ResponseMode(StrEnum):
    """How hits become an answer. Each mode equals its name in lower case."""

    COMPACT = "compact"
    REFINE = "refine"
    TREE_SUMMARIZE = "tree_summarize"
    SIMPLE_SUMMARIZE = "simple_summarize"
    ACCUMULATE = "accumulate"
    COMPACT_ACCUMULATE = "compact_accumulate"
    NO_TEXT = "no_text"


class SynthesisOptions(TypedDict, total=False):
    """The keywords of `get_response_synthesizer`."""

    response_mode: str
    streaming: bool
    text_qa_template: Template | None
    refine_template: Template | None
    summary_template: Template | None
    system_prompt: str | None
    prompt_helper: PromptHelper | None
    output_cls: type[BaseModel] | None
    use_async: bool
    verbose: bool


def mode_named(modes: type[Mode], name: str, argument: str) -> Mode:
    """The mode, or an error that lists them."""
    if name not in list(modes):
        hint = did_you_mean(str(name), [mode.value for mode in modes])
        raise InputError(f"{argument} is one of {', '.join(modes)}, not {name!r}.{hint}")
    return modes(name)


class BaseSynthesizer(Prompted):
    """Writes an answer from hits. `get_response_synthesizer` is another name for this class.

    The default `response_mode`, `compact`, fills each prompt with as many hits as fit, and refines
    the answer with each next prompt; `refine` takes one hit a prompt; `tree_summarize` answers from
    all prompts at once, then merges the answers; `simple_summarize` cuts the hits to fit one
    prompt; `accumulate` lists an answer from each hit, and `compact_accumulate` from each full
    prompt; `no_text` asks no model. Templates take
    `context_str` and `query_str`, and `refine_template` also `existing_answer`. `llm` defaults to
    `Settings.llm`. With `streaming`, an answer is a `StreamingResponse`. With `output_cls`, or a
    structured `llm`, its `response` is an object of that class. `verbose` prints a line
    for each model call. `use_async` has no effect: calls that can overlap always do.
    """

    _usual_mode = ResponseMode.COMPACT

    def __init__(
        self,
        llm: LLM | str | None = None,
        *,
        response_mode: str | None = None,
        streaming: bool = False,
        text_qa_template: Template | None = None,
        refine_template: Template | None = None,
        summary_template: Template | None = None,
        system_prompt: str | None = None,
        prompt_helper: PromptHelper | None = None,
        output_cls: type[BaseModel] | None = None,
        use_async: bool = True,
        verbose: bool = False,
    ) -> None:
        self._verbose, self._output_cls = verbose, output_cls
        self._llm, self._helper, self._streaming = llm_or_none(llm), prompt_helper, streaming
        self._mode = mode_named(ResponseMode, response_mode or self._usual_mode, "response_mode")
        self._system = [ChatMessage(system_prompt, "system")] if system_prompt else []
        given = {
            "text_qa_template": (text_qa_template, templates.TEXT_QA),
            "refine_template": (refine_template, templates.REFINE),
        }
        if self._mode == ResponseMode.TREE_SUMMARIZE:
            given = {"summary_template": (summary_template or text_qa_template, templates.SUMMARY)}
        self._templates = {name: templates.checked(name, *pair) for name, pair in given.items()}

    async def asynthesize(self, query: str | QueryBundle, nodes: Sequence[NodeWithScore]) -> Answer:
        """The answer to `query` from `nodes`. With none, it says so, and no model is asked."""
        text = query if isinstance(query, str) else query.query_str
        answer = streamed(self, text, checked_sources(nodes, NodeWithScore))
        answer.metadata.update({hit.node_id: hit.metadata for hit in answer.source_nodes})
        return await delivered(self, answer)

    def synthesize(self, query: str | QueryBundle, nodes: Sequence[NodeWithScore]) -> Answer:
        """`asynthesize`, blocking."""
        return asyncio_run(self.asynthesize(query, nodes))

    async def aget_response(self, query_str: str, text_chunks: Sequence[str]) -> str:
        """The whole answer's text, from plain texts."""
        return await whole(self._deltas(query_str, checked_chunks(text_chunks)))

    def get_response(self, query_str: str, text_chunks: Sequence[str]) -> str:
        """`aget_response`, blocking."""
        return asyncio_run(self.aget_response(query_str, text_chunks))

    def _deltas(
        self, query: str, texts: Sequence[str], history: Sequence[ChatMessage] = ()
    ) -> AsyncGenerator[str, None]:
        texts = [stripped for text in texts if (stripped := text.strip())]
        if self._mode == ResponseMode.NO_TEXT:
            return Response().async_response_gen()
        if not texts:
            return Response(NOTHING_FOUND).async_response_gen()
        system = [*self._system, *(each for each in history if each.role == "system")]
        turns = [each for each in history if each.role != "system"]
        writer = Writer(self, self._verbose, window_of(self), query, system, turns)
        if self._mode == ResponseMode.TREE_SUMMARIZE:
            return writer.fitted().tree(texts)
        if self._mode == ResponseMode.SIMPLE_SUMMARIZE:
            return writer.fitted().at_once(texts)
        if self._mode in (ResponseMode.ACCUMULATE, ResponseMode.COMPACT_ACCUMULATE):
            return writer.fitted().each(texts, several=self._mode != ResponseMode.ACCUMULATE)
        return writer.fitted().refine(texts, several=self._mode == ResponseMode.COMPACT)


get_response_synthesizer = BaseSynthesizer


class CompactAndRefine(BaseSynthesizer):
    """A `BaseSynthesizer` in the mode `compact`: as few model calls as the hits fit in."""


class Refine(BaseSynthesizer):
    """A `BaseSynthesizer` in the mode `refine`: a model call for each hit, in turn."""

    _usual_mode = ResponseMode.REFINE


class TreeSummarize(BaseSynthesizer):
    """A `BaseSynthesizer` in the mode `tree_summarize`, which suits an overview of much text."""

    _usual_mode = ResponseMode.TREE_SUMMARIZE


class Accumulate(BaseSynthesizer):
    """A `BaseSynthesizer` in the mode `accumulate`: an answer from each hit, one below another."""

    _usual_mode = ResponseMode.ACCUMULATE


def synthesizer_for(
    given: BaseSynthesizer | None, llm: LLM | str | None, options: Mapping[str, Any]
) -> BaseSynthesizer:
    """The user's own synthesizer, or one made from an engine's keywords."""
    if given is None:
        return BaseSynthesizer(llm, **options)
    if not isinstance(given, BaseSynthesizer):
        refuse_unwrapped(given)
        raise InputError(
            f"response_synthesizer is made by treadle's get_response_synthesizer, and this "
            f"{type(given).__name__} was not. To give a model, use RetrieverQueryEngine.from_args."
        )
    if idle := sorted(options.keys() - {"verbose"}):
        raise InputError(
            f"With a response_synthesizer, {', '.join(idle)} would have no effect. "
            "Pass that to get_response_synthesizer."
        )
    if llm is not None and llm is not given._llm:  # no error, since LlamaIndex programs give both
        logger.warning("With a response_synthesizer, llm has no effect: that has its own model.")
    return given


def streamed(
    synthesizer: BaseSynthesizer,
    query: str,
    hits: Sequence[NodeWithScore],
    history: Sequence[ChatMessage] = (),
    texts: Sequence[str] | None = None,
) -> StreamingResponse:
    """The answer as a stream. It is written from `texts` if they are given, and else the hits."""
    texts = [hit.get_content(MetadataMode.LLM) for hit in hits] if texts is None else texts
    return StreamingResponse(synthesizer._deltas(query, texts, history), hits, query_str=query)


async def delivered(synthesizer: BaseSynthesizer, response: StreamingResponse) -> Answer:
    """The stream itself if the synthesizer is `streaming`, and else the whole answer."""
    if synthesizer._streaming:
        return response
    done, llm = await response.aget_response(), synthesizer._llm
    if form := synthesizer._output_cls or (isinstance(llm, StructuredLLM) and llm.output_cls):
        with suppress(ValidationError):  # nothing was found, or the mode lists several answers
            made = form.model_validate_json(done.response)
            return PydanticResponse(
                made, done.source_nodes, done.metadata, query_str=done.query_str
            )
    return done


def window_of(synthesizer: BaseSynthesizer) -> Window:
    """The context window of the synthesizer's model."""
    llm, form = synthesizer._llm or default_llm(), synthesizer._output_cls
    return Window.of(llm.as_structured_llm(form) if form else llm, synthesizer._helper)
