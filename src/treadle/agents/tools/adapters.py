"""Tools that put one question to a query engine, a retriever or another agent."""

import re
from collections.abc import Iterable, Mapping
from copy import copy
from typing import Any, Self

from pydantic import BaseModel
from pydantic_core import to_json

from treadle.agents.events import AgentOutput, ToolOutput
from treadle.agents.tools.base import BaseTool, TextInput, ToolMetadata
from treadle.journal.classes import Was
from treadle.retrieval.engines.query import Search, ask, require
from treadle.retrieval.engines.responses import StreamingResponse
from treadle.retrieval.filters import MetadataFilter, MetadataFilters
from treadle.retrieval.nodes import MetadataMode
from treadle.support.errors import InputError, WorkflowRuntimeError
from treadle.workflow.context import Context
from treadle.workflow.definition.caller import Caller, acting
from treadle.workflow.workflow import Workflow


class QueryEngineTool(BaseTool):
    """A query engine, or anything with `aquery` or `query`, as a tool that gives its answer.

    The model reads the answer's text; `raw_output` is the `Response`, with its sources.
    """

    def __init__(self, query_engine: Any, metadata: ToolMetadata) -> None:
        super().__init__(metadata)
        self.query_engine = query_engine

    @property
    def query_engine(self) -> Any:
        """The engine that is asked."""
        return self._query_engine

    @query_engine.setter
    def query_engine(self, engine: Any) -> None:
        require(engine, "query", "index.as_query_engine()")
        self._query_engine = engine

    @classmethod
    def from_defaults(
        cls,
        query_engine: Any,
        name: str | None = None,
        description: str | None = None,
        return_direct: bool = False,
        *,
        requires_approval: bool = False,
        approval_timeout: float | None = None,
        timeout: float | None = None,
        was: Was = (),
    ) -> Self:
        """Make the tool. The model chooses it by `description`, so say what the engine knows."""
        metadata = ToolMetadata(
            description or "Answer a question, in plain language, from a knowledge base.",
            name or "query_engine_tool",
            return_direct=return_direct,
            requires_approval=requires_approval,
            approval_timeout=approval_timeout,
            timeout=timeout,
            was=was,
        )
        return cls(query_engine, metadata)

    async def execute(self, arguments: BaseModel, ctx: Context[Any] | None) -> Any:
        answer = await ask(self.query_engine, "query", _text(arguments))
        return await answer.aget_response() if isinstance(answer, StreamingResponse) else answer


class RetrieverTool(BaseTool):
    """A retriever as a tool. The model reads each hit and its metadata; `raw_output` has them.

    With `claims=["tenant"]`, it finds only chunks whose metadata has the `tenant` of `ctx.caller`,
    or one of them if that claim is a list. A dict gives the claim for each key of the metadata;
    "name" is the caller's own. A run whose caller lacks one fails.
    """

    def __init__(
        self,
        retriever: Any,
        metadata: ToolMetadata,
        node_postprocessors: Iterable[Any] | None = None,
        claims: Iterable[str] | Mapping[str, str] = (),
    ) -> None:
        super().__init__(metadata)
        self._search = Search(retriever, node_postprocessors)
        self.retriever = retriever
        keys = [claims] if isinstance(claims, str) else claims
        self._claims = dict(claims) if isinstance(claims, Mapping) else {key: key for key in keys}
        if self._claims and not hasattr(retriever, "within"):
            raise InputError(
                f"claims needs an index's as_retriever(), not a {type(retriever).__name__}. "
                "Or write a tool that filters by ctx.caller."
            )

    @classmethod
    def from_defaults(
        cls,
        retriever: Any,
        name: str | None = None,
        description: str | None = None,
        *,
        node_postprocessors: Iterable[Any] | None = None,
        claims: Iterable[str] | Mapping[str, str] = (),
        requires_approval: bool = False,
        approval_timeout: float | None = None,
        timeout: float | None = None,
        was: Was = (),
    ) -> Self:
        """Make the tool. The model chooses it by `description`, so say what the documents are."""
        metadata = ToolMetadata(
            description or "Search a knowledge base for the passages that bear on a question.",
            name or "retriever_tool",
            requires_approval=requires_approval,
            approval_timeout=approval_timeout,
            timeout=timeout,
            was=was,
        )
        return cls(retriever, metadata, node_postprocessors, claims)

    async def execute(self, arguments: BaseModel, ctx: Context[Any] | None) -> ToolOutput:
        search = copy(self._search)
        if self._claims:
            search.retriever = self.retriever.within(self._filters(ctx.caller if ctx else acting()))
        hits = await search.hits(_text(arguments))
        content = "\n\n".join(hit.get_content(MetadataMode.LLM) for hit in hits)
        return _output(self, arguments, content or "Nothing was found.", hits)

    def _filters(self, caller: Caller | None) -> MetadataFilters:
        known, filters = {**caller.claims, "name": caller.name} if caller else {}, []
        for key, claim in self._claims.items():
            if (value := known.get(claim)) is None:
                raise WorkflowRuntimeError(
                    f"{self.metadata.name} searches by the caller's {claim!r}, which this run "
                    f"lacks. Have authorize return Caller(name, {claim}=...)."
                )
            operator = "in" if isinstance(value, list) else "=="
            filters.append(MetadataFilter(key=key, value=value, operator=operator))
        return MetadataFilters(filters=filters)


class AgentTool(BaseTool):
    """An agent or a team as a tool. Each call is a child run with a conversation of its own.

    The child is journalled with its parent, and its questions appear on the parent's stream. The
    model reads its answer, which is JSON if it has an `output_cls`.
    """

    def __init__(
        self, agent: Workflow, metadata: ToolMetadata, *, max_iterations: int | None = None
    ) -> None:
        super().__init__(metadata)
        self._limit: dict[str, Any] = (
            {} if max_iterations is None else {"max_iterations": max_iterations}
        )
        if not isinstance(agent, Workflow):
            raise InputError(f"AgentTool takes an agent or a team, not {agent!r}.")
        self.agent = agent

    @classmethod
    def from_defaults(
        cls,
        agent: Workflow,
        name: str | None = None,
        description: str | None = None,
        return_direct: bool = False,
        *,
        requires_approval: bool = False,
        approval_timeout: float | None = None,
        timeout: float | None = None,
        was: Was = (),
        max_iterations: int | None = None,
    ) -> Self:
        """Make the tool. `name` and `description` default to the agent's own.

        `max_iterations` limits the agent's turns in each call.
        """
        own_name = re.sub(r"[^\w-]+", "_", getattr(agent, "name", type(agent).__name__))
        about = description or getattr(agent, "description", "") or f"Give {own_name} a task."
        metadata = ToolMetadata(
            about,
            name or own_name,
            return_direct=return_direct,
            requires_approval=requires_approval,
            approval_timeout=approval_timeout,
            timeout=timeout,
            was=was,
        )
        return cls(agent, metadata, max_iterations=max_iterations)

    async def execute(self, arguments: BaseModel, ctx: Context[Any] | None) -> Any:
        result = await self.agent.run(user_msg=_text(arguments), **self._limit)
        if not isinstance(result, AgentOutput) or result.structured_response is None:
            return result
        content = to_json(result.structured_response, serialize_unknown=True).decode()
        return _output(self, arguments, content, result)


def _output(tool: BaseTool, arguments: BaseModel, content: str, raw: object) -> ToolOutput:
    name, given = tool.metadata.name, arguments.model_dump()
    return ToolOutput(content=content, tool_name=name, raw_input=given, raw_output=raw)


def _text(arguments: BaseModel) -> str:
    """The question: `input`, or with a schema of the user's own, the arguments as JSON."""
    return arguments.input if isinstance(arguments, TextInput) else arguments.model_dump_json()
