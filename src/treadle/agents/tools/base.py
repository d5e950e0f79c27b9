"""What every tool has: its metadata, and the one way in which it is called."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, partial
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, field_validator
from pydantic.json_schema import GenerateJsonSchema

from treadle.agents.events import ToolOutput
from treadle.agents.tools.approval import needs_review, reviewed
from treadle.journal.classes import Was, names_in
from treadle.models.messages import ImageBlock, TextBlock, ToolSpec
from treadle.support import tracing
from treadle.support.concurrency import asyncio_run
from treadle.support.errors import InputError, did_you_mean, faults_of
from treadle.support.unwrapped import Part
from treadle.workflow.context import Context
from treadle.workflow.effects.calls import logged_call, recorded
from treadle.workflow.effects.time_limit import within

NAME = re.compile(r"[A-Za-z0-9_-]{1,64}")

invoked: ContextVar["BaseTool | None"] = ContextVar("treadle_tool", default=None)
"""The tool whose call this task began last."""


class InvalidArguments(InputError):
    """A tool was not called, because the arguments don't fit it."""


class _Untitled(GenerateJsonSchema):
    """Leaves out titles, which repeat each name at a cost in tokens."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


class TextInput(BaseModel):
    # The arguments of a tool that takes one text. A docstring here would be sent to the model.
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, defer_build=True)

    input: str

    @field_validator("input")
    @classmethod
    def _has_text(cls, text: str) -> str:
        if not text.strip():
            raise ValueError("it is empty")
        return text


@dataclass
class ToolMetadata:
    """A tool's name, what it is for, and the pydantic model of its arguments.

    With `return_direct`, the tool's result ends the run as its answer. With `requires_approval`,
    a person is asked about each call, which is refused if no answer comes in `approval_timeout`
    seconds. A call may take `timeout` seconds, waits for a person aside. `was` is a name that the
    tool had, or a list of them, which stored runs follow.
    """

    description: str
    name: str = "tool"
    fn_schema: type[BaseModel] = TextInput
    return_direct: bool = False
    _: KW_ONLY
    requires_approval: bool = False
    approval_timeout: float | None = None
    timeout: float | None = None
    was: Was = ()

    def __setattr__(self, field: str, value: Any) -> None:
        if field not in (known := self.__dataclass_fields__):
            raise InputError(f"ToolMetadata has no field {field!r}.{did_you_mean(field, known)}")
        if field == "name" and not (isinstance(value, str) and NAME.fullmatch(value)):
            raise InputError(
                f"A tool can't be named {value!r}: providers take up to 64 letters, digits, "
                "'_' and '-'. Pass another as name=..."
            )
        if field in ("timeout", "approval_timeout") and not (
            value is None or (isinstance(value, int | float) and value > 0)
        ):
            raise InputError(f"A tool's {field} is a number of seconds above 0, not {value!r}.")
        if field == "fn_schema":
            value = TextInput if value is None else value
            if not (isinstance(value, type) and issubclass(value, BaseModel)):
                raise InputError(
                    f"fn_schema is a subclass of pydantic.BaseModel, not {value!r:.100}."
                )
        super().__setattr__(field, names_in(value) if field == "was" else value)
        vars(self).pop("_spec", None)

    @cached_property
    def _spec(self) -> ToolSpec:
        return ToolSpec(self.name, self.description, self.get_parameters_dict())

    def get_name(self) -> str:
        """The name that the model calls the tool by."""
        return self.name

    def get_parameters_dict(self) -> dict[str, Any]:
        """The JSON schema of the arguments."""
        schema = self.fn_schema.model_json_schema(schema_generator=_Untitled)
        schema.pop("title", None)
        return schema

    @property
    def fn_schema_str(self) -> str:
        """That schema as JSON text, for a prompt."""
        return json.dumps(self.get_parameters_dict(), ensure_ascii=False)


class BaseTool(Part, ABC):
    """Something that a model can call. A subclass passes its metadata and writes `execute`."""

    def __init__(self, metadata: ToolMetadata) -> None:
        if not isinstance(metadata, ToolMetadata):
            raise InputError(
                f"metadata is a ToolMetadata(name=..., description=...), not {metadata!r}."
            )
        self.metadata = metadata

    def __repr__(self) -> str:
        arguments = ", ".join(self.spec.parameters.get("properties", ()))
        return f"<{type(self).__name__} {self.metadata.name}({arguments})>"

    @abstractmethod
    async def execute(self, arguments: BaseModel, ctx: Context[Any] | None) -> Any:
        """Do the work, given an instance of `metadata.fn_schema`, and in a run its context.

        The model reads `str()` of the result, and is shown an `ImageBlock`, alone or in a list.
        Return a `ToolOutput` to choose what it reads.
        """

    @property
    def spec(self) -> ToolSpec:
        """The tool as a model sees it."""
        return self.metadata._spec

    async def acall(self, /, *args: Any, **kwargs: Any) -> ToolOutput:
        """Call the tool yourself, with its own arguments. What it raises is raised."""
        return await invoke(self, *_by_name(self.metadata, args, kwargs))

    def call(self, /, *args: Any, **kwargs: Any) -> ToolOutput:
        """`acall`, blocking."""
        return asyncio_run(self.acall(*args, **kwargs))

    __call__ = call


async def invoke(
    tool: BaseTool, arguments: Mapping[str, Any], ctx: Context[Any] | None
) -> ToolOutput:
    """Validate the arguments, get any approval, and run the tool as a recorded call."""
    name, timeout, schema = tool.metadata.name, tool.metadata.timeout, tool.metadata.fn_schema
    try:
        valid = schema.model_validate(arguments)
    except ValidationError as error:
        raise InvalidArguments(f"Invalid arguments for {name}: {faults_of(error)}.") from None

    note = ""
    names, shown = (name, *tool.metadata.was), partial(_as_received, schema)
    if needs_review(names, arguments, shown, tool.metadata.requires_approval):
        approved = await reviewed(names, arguments, shown, tool.metadata.approval_timeout)
        if isinstance(approved, str):
            return ToolOutput(
                content=approved, tool_name=name, raw_input=dict(arguments), is_error=True
            )
        if approved is not arguments:
            arguments, valid = approved, schema.model_validate(approved)
            note = f"The reviewer changed the arguments to {shown(approved)}.\n"

    async def call() -> ToolOutput:
        work = tool.execute(valid, ctx)
        if timeout is not None:
            overdue = f"{name} timed out after {timeout:g} s. It may still have had an effect."
            work = within(timeout, work, overdue)
        result = await work
        if isinstance(result, ToolOutput):
            return result
        return ToolOutput(
            **_for_the_model(result), tool_name=name, raw_input=dict(arguments), raw_output=result
        )

    invoked.set(tool)
    logged = logged_call("tool", names, arguments)
    traced = partial(tracing.awaiting, "tool", tool, arguments, call)
    output = await recorded("tool", logged.target if logged else name, arguments, traced)
    return output.model_copy(update={"content": note + output.content}) if note else output


def _for_the_model(result: object) -> dict[str, Any]:
    parts = result if isinstance(result, list | tuple) else [result]
    if not any(isinstance(part, ImageBlock | TextBlock) for part in parts):
        return {"content": str(result)}
    images = [part for part in parts if isinstance(part, ImageBlock)]
    texts = [str(getattr(part, "text", part)) for part in parts if not isinstance(part, ImageBlock)]
    return {"content": "\n".join(texts) or "The result is an image.", "images": images}


def _as_received(schema: type[BaseModel], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Show the arguments as the tool will get them. Dumping drains iterators, so use a copy."""
    valid = schema.model_validate(arguments)
    made = {name for name, field in type(valid).model_fields.items() if field.default_factory}
    unknown = made - valid.model_fields_set
    converted = valid.model_dump(
        mode="json", by_alias=True, exclude=unknown, fallback=repr, warnings=False
    )
    return {**arguments, **converted}


def _by_name(
    metadata: ToolMetadata, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[dict[str, Any], Context[Any] | None]:
    """Name the arguments of a direct call, and take out the context if it is among them."""
    contexts = [value for value in (*args, *kwargs.values()) if isinstance(value, Context)]
    values = [value for value in args if not isinstance(value, Context)]
    named = {name: value for name, value in kwargs.items() if not isinstance(value, Context)}
    fields = metadata.fn_schema.model_fields
    names = [info.alias or field for field, info in fields.items()][: len(values)]
    if len(names) < len(values) or not named.keys().isdisjoint(names):
        raise InvalidArguments(f"Too many arguments for {metadata.name}.")
    return dict(zip(names, values, strict=True)) | named, next(iter(contexts), None)
