"""LlamaIndex's tools, and the specs that make lists of them."""

import inspect
import re
from collections.abc import Iterator
from typing import Any

from llama_index.core.tools import AsyncBaseTool, QueryEngineTool, RetrieverTool
from llama_index.core.tools.types import DefaultToolFnSchema
from pydantic import BaseModel

from treadle.agents.events import ToolOutput
from treadle.agents.tools.base import BaseTool, InvalidArguments, TextInput, ToolMetadata
from treadle.interop.keys import hiding_keys, without_keys
from treadle.interop.wrapper import Wrapper, adapted, adapts
from treadle.support.concurrency import in_thread
from treadle.workflow.context import Context

_OVER_STORES = (QueryEngineTool, RetrieverTool)


@adapts("BaseTool")
class WrappedTool(Wrapper, BaseTool):
    """A LlamaIndex tool. It gets its arguments as JSON values, as in a LlamaIndex agent."""

    def __init__(self, wrapped: Any) -> None:
        told, function = wrapped.metadata, getattr(wrapped, "real_fn", None)
        name = re.sub(r"[^A-Za-z0-9_-]", "_", told.name or "tool")[:64]
        schema = _schema(told.fn_schema, function)
        BaseTool.__init__(self, ToolMetadata(told.description, name, schema, told.return_direct))
        self._key_holders = {"tool": wrapped, "spec": getattr(function, "__self__", None)}
        super().__init__(wrapped)

    async def execute(self, arguments: BaseModel, ctx: Context[Any] | None) -> ToolOutput:
        tool, name = self.wrapped, self.metadata.name
        given = arguments.model_dump(mode="json", by_alias=True, exclude_unset=True)
        if fixed := getattr(tool, "partial_params", {}).keys() & (arguments.model_extra or {}):
            raise InvalidArguments(f"Invalid arguments for {name}: {min(fixed)} can't be set.")
        args, keywords = ([given["input"]], {}) if type(arguments) is TextInput else ([], given)
        if getattr(tool, "requires_context", False):
            keywords = keywords | {tool.ctx_param_name: ctx or Context.get_step_context()}
        # An engine's async path needs an async client, which many stores are not given.
        is_async = isinstance(tool, AsyncBaseTool) and not isinstance(tool, _OVER_STORES)
        with hiding_keys(self._key_holders):
            output = await (
                tool.acall(*args, **keywords) if is_async else in_thread(tool, *args, **keywords)
            )
        if output.is_error:
            problem = without_keys(output.content, self._key_holders)
            return ToolOutput(content=problem, tool_name=name, raw_input=given, is_error=True)
        raw = adapted(output.raw_output)
        return ToolOutput(content=output.content, tool_name=name, raw_input=given, raw_output=raw)


@adapts("BaseToolSpec")
class WrappedToolSpec(Wrapper):
    """A LlamaIndex tool spec. It can stand for the list of its tools."""

    def to_tool_list(self, *args: Any, **kwargs: Any) -> list[WrappedTool]:
        """Its tools, as treadle's."""
        return list(self._call("to_tool_list", *args, **kwargs))

    def __iter__(self) -> Iterator[WrappedTool]:
        return iter(self.to_tool_list())


def _schema(theirs: type[BaseModel] | None, function: Any) -> type[BaseModel]:
    """Adapt a LlamaIndex tool's schema so that it doesn't drop unknown arguments in silence."""
    if theirs is None or theirs is DefaultToolFnSchema:
        return TextInput
    if "extra" in theirs.model_config:
        return theirs
    parameters = inspect.signature(function).parameters.values() if function else ()
    is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    config = {"extra": "allow" if is_open else "forbid"}
    return type(theirs.__name__, (theirs,), {"model_config": config, "__module__": __name__})
