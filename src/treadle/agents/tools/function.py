"""A plain function as a tool."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

from pydantic import BaseModel, PydanticUserError

from treadle.agents.tools.base import BaseTool, InvalidArguments, TextInput, ToolMetadata
from treadle.agents.tools.signature import Signature
from treadle.journal.classes import Was
from treadle.support.concurrency import in_thread
from treadle.support.errors import InputError
from treadle.support.secrets import hold_back
from treadle.support.unwrapped import refuse_unwrapped
from treadle.workflow.context import Context
from treadle.workflow.workflow import Workflow


class FunctionTool(BaseTool):
    """A function as a tool. A sync one runs in a thread.

    Its hints are the schema of the arguments, and its docstring the description. A parameter of
    type `Context`, or one named `ctx` with no hint, gets the run's context and is hidden from the
    model.
    """

    def __init__(
        self,
        fn: Callable[..., Any] | None,
        metadata: ToolMetadata,
        async_fn: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(metadata)
        if not callable(fn := async_fn or fn):
            raise InputError(f"A FunctionTool needs a function, not {fn!r}.")
        self.fn = fn
        self._signature = Signature(fn)
        if self._signature.is_generator:
            raise InputError(
                f"The tool {metadata.name!r} yields, but a tool has one result. Return a list, and "
                "report progress with ctx.write_event_to_stream."
            )
        if metadata.fn_schema is TextInput:  # the default, which says nothing of this function
            self.metadata = replace(metadata, fn_schema=_schema(self._signature, metadata.name))

    @classmethod
    def from_defaults(
        cls,
        fn: Callable[..., Any] | None = None,
        name: str | None = None,
        description: str | None = None,
        return_direct: bool = False,
        fn_schema: type[BaseModel] | None = None,
        async_fn: Callable[..., Any] | None = None,
        tool_metadata: ToolMetadata | None = None,
        *,
        partial_params: Mapping[str, Any] | None = None,
        requires_approval: bool = False,
        approval_timeout: float | None = None,
        timeout: float | None = None,
        was: Was = (),
    ) -> Self:
        """Make a tool, reading from the function whatever isn't given. `async_fn` is preferred.

        `partial_params` fills parameters now, and hides them from the model. The other options are
        fields of a `ToolMetadata`, which may be given whole as `tool_metadata`.
        """
        chosen = async_fn or fn
        refuse_unwrapped(chosen)
        if isinstance(chosen, Workflow):
            raise InputError("To use an agent as a tool, wrap it: AgentTool.from_defaults(agent).")
        if not callable(chosen):
            raise InputError(f"A tool is a function or a BaseTool, not {chosen!r}.")
        described = fn or chosen
        if partial_params:
            chosen, described = _filled(chosen, partial_params), _filled(described, partial_params)
        if tool_metadata is not None:
            options = (return_direct, fn_schema, requires_approval, approval_timeout, timeout)
            if any((name, description, was, *options)):
                raise InputError("Give a tool's options in tool_metadata or beside it, not both.")
            return cls(chosen, tool_metadata)
        signature = Signature(described)
        name = name or signature.name
        metadata = ToolMetadata(
            description or signature.description,
            name,
            _schema(signature, name, fn_schema),
            return_direct,
            requires_approval=requires_approval,
            approval_timeout=approval_timeout,
            timeout=timeout,
            was=was,
        )
        return cls(chosen, metadata)

    async def execute(self, arguments: BaseModel, ctx: Context[Any] | None) -> Any:
        if ctx is None and self._signature.context:
            ctx = Context.get_step_context()
        if taken := self._signature.hidden.intersection(arguments.model_extra or ()):
            raise InvalidArguments(
                f"Invalid arguments for {self.metadata.name}: {min(taken)} can't be set."
            )
        args, kwargs = self._signature.bind(arguments, ctx)
        try:
            if inspect.iscoroutinefunction(self.fn):
                return await self.fn(*args, **kwargs)
            return await in_thread(self.fn, *args, **kwargs)
        except Exception as error:
            hold_back(error, self.fn.keywords.values() if isinstance(self.fn, partial) else ())
            raise


def _filled(fn: Callable[..., Any], values: Mapping[str, Any]) -> Callable[..., Any]:
    try:
        inspect.signature(fn).bind_partial(**values)
    except TypeError as error:
        raise InputError(f"partial_params doesn't fit the function: {error}.") from None
    return partial(fn, **values)


def _schema(
    signature: Signature, name: str, given: type[BaseModel] | None = None
) -> type[BaseModel]:
    try:
        schema = given or signature.model(name)
        schema.model_json_schema()
    except (NameError, PydanticUserError) as error:
        raise InputError(
            f"The hints of the tool {name!r} make no JSON schema: {str(error).splitlines()[0]} "
            "Use JSON types or pydantic models defined at module level, or pass fn_schema."
        ) from error
    return schema
