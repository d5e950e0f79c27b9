"""What a served workflow takes from callers: the types, their schemas, and their validation."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any, TypeVar, get_args

from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from treadle.agents.react import ReActAgent
from treadle.agents.step_events import AgentStart
from treadle.models.messages import ChatMessage, untrusted_messages
from treadle.runs.questions import Form
from treadle.server.guard import invalid
from treadle.server.inspector.sources import Library
from treadle.server.screening import screen
from treadle.support.pydantic_internals import private_names_of
from treadle.workflow.core.work import form_of
from treadle.workflow.definition.base import graph_of
from treadle.workflow.definition.events import Event, HumanResponseEvent, StartEvent, StopEvent
from treadle.workflow.workflow import Workflow

M = TypeVar("M", bound=BaseModel)

_MOST_ERRORS = 10_000
_NO_SYSTEM = (
    "A caller can't add a system message. Leave it out, or start the server with "
    "--allow-system-messages."
)
_FROM_MEMORY = ("token_limit", "recall")
"""The fields of an agent's start event that `run` fills from a `Memory`."""


class Contract:
    """A workflow as its callers see it."""

    def __init__(self, name: str, workflow: Workflow, allows_system: bool = False) -> None:
        self._allows_system = allows_system
        self.name, self.workflow, self.graph = name, workflow, graph_of(workflow)
        self.is_agent = issubclass(self.graph.start, AgentStart)
        kinds = [*self.graph.outside, *self.graph.awaited]
        kinds += [HumanResponseEvent] if self.is_agent else []  # any tool may ask
        self.events = {
            kind.__name__: kind for kind in kinds if not issubclass(kind, StartEvent | StopEvent)
        }

        self.library: Library | None = getattr(workflow, "__library__", None)
        takes_messages = "user_msg" in self.graph.start.model_fields
        self.chat = "documents" if self.library else "agent" if takes_messages else None

        members = getattr(workflow, "agents", {}) if self.is_agent else {}
        self.silent_agents = {name for name, agent in members.items() if not agent.streaming}
        self.thinking_agents = {
            name for name, agent in members.items() if isinstance(agent, ReActAgent)
        }
        """Those whose streamed text is their working, and not their reply."""

    def chat_input(self, message: ChatMessage, earlier: list[ChatMessage]) -> dict[str, Any]:
        """A chat's message as input: for `user_msg`, or else for the one field that it must
        have."""
        fields = self.graph.start.model_fields
        needed = [name for name, field in fields.items() if field.is_required()]
        name = "user_msg" if "user_msg" in fields or not fields else "".join(needed[:1])
        if not name or len(needed) > 1:
            raise invalid(f"{self.name} takes no chat: its input has no single text.", "body")
        takes_message = name in fields and ChatMessage in get_args(fields[name].annotation)
        given: dict[str, Any] = {name: message if takes_message else message.content}
        return given | ({"chat_history": earlier} if earlier and "chat_history" in fields else {})

    @cached_property
    def description(self) -> str:
        said = getattr(self.workflow, "description", None) if self.is_agent else None
        return inspect.cleandoc(said or (not self.is_agent and type(self.workflow).__doc__) or "")

    def input_schema(self, schema: dict[str, Any]) -> dict[str, Any]:
        """The start event's schema, as far as it is for callers."""
        if not self.is_agent:
            return schema
        fields = {k: v for k, v in schema["properties"].items() if k not in _FROM_MEMORY}
        return {**schema, "properties": fields}

    def start_event(self, data: dict[str, Any]) -> StartEvent:
        event = checked(self.graph.start, data, "body", "input")
        for name, value in () if self._allows_system else vars(event).items():
            for message in value if isinstance(value, list) else [value]:
                if isinstance(message, ChatMessage) and message.role == "system":
                    raise invalid(_NO_SYSTEM, "body", "input", name)
        if isinstance(event, AgentStart):
            for name in data.keys() & _FROM_MEMORY:
                raise invalid("Extra inputs are not permitted", "body", "input", name)
            said = event.user_msg.strip() if isinstance(event.user_msg, str) else event.user_msg
            if not said and (said is not None or not event.chat_history):
                raise invalid("Give the agent a message.", "body", "input", "user_msg")
        return event


def checked(kind: type[M], data: Any, *place: str) -> M:
    """A caller's data as a `kind`, or the 422 that names what is wrong at `place`."""
    with checking(kind, data, *place):
        screen(kind, data)
        return kind.model_validate(data)


@contextmanager
def checking(kind: type[BaseModel], data: Any, *place: str) -> Iterator[None]:
    """For a block in which a caller's data is validated."""
    if not isinstance(data, dict):
        raise invalid("Input should be a JSON object", *place)
    for name in data.keys() & {*private_names_of(kind), "_question_id"}:
        raise invalid("A private attribute can't be given.", *place, name)
    try:
        with untrusted_messages():
            yield
    except ValidationError as error:
        if (count := error.error_count()) > _MOST_ERRORS:  # listing them would take far more memory
            raise invalid(f"{count:,} values don't fit {kind.__name__}.", *place) from None
        problems = error.errors(include_url=False, include_context=False, include_input=False)
        found = [{**problem, "loc": (*place, *problem["loc"])} for problem in problems[:100]]
        raise RequestValidationError(found) from None
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        # A validator or constructor that met data of a shape that it did not expect.
        raise invalid(f"This doesn't fit: {error}", *place) from None


class AnySchema(GenerateJsonSchema):
    """Describes a field that JSON can't express as any value, where pydantic would give up."""

    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> JsonSchemaValue:
        return {}


@cache
def schema_of(kind: type[BaseModel]) -> dict[str, Any]:
    """A JSON schema that holds its own definitions."""
    return kind.model_json_schema(schema_generator=AnySchema)


def taken_by(workflow_name: str, answers: Mapping[str, Form]) -> Iterator[type[Event]]:
    """The loaded classes that a child run's steps take, which its journal knows by name and form.

    Among namesakes, the one from the child's own module is chosen.
    """
    loaded = [Event]
    for kind in loaded:
        loaded += kind.__subclasses__()
    for name, form in answers.items():
        fitting = {kind for kind in loaded if kind.__name__ == name and form_of(kind) == form}
        own = {kind for kind in fitting if workflow_name.startswith(f"{kind.__module__}.")}
        if len(own or fitting) == 1:
            yield from own or fitting
