"""Events: what steps take and return, and what a run's stream carries."""

from collections.abc import Iterator
from datetime import datetime
from enum import Enum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer

from treadle.journal.classes import Was, note_rename
from treadle.support.pydantic_internals import extras_of, private_names_of, validator_of


class Event(BaseModel):
    """A message between steps. Declare fields in a subclass; other keywords become extras.

    Extras are read and set as `ev.name` or `ev["name"]`. `get`, `in`, `len`, `iter`, `keys`,
    `values`, `items` and `to_dict` see the extras only. An event that a run streams as a question
    has a `question_id`; give it to the answer to answer that question alone.

    `class Paid(Event, was="Charged")` declares a rename, which stored runs follow.
    """

    __slots__ = ("_question_id",)
    __live_only__: ClassVar[bool] = False
    """True for an event that is streamed but never journalled, such as a token."""

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True, defer_build=True)

    def __init_subclass__(cls, *, was: Was = (), **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        note_rename(cls, was)

    def __init__(self, /, **fields: Any) -> None:
        if not private_names_of(self):
            validator_of(self).validate_python(fields, self_instance=self)
            return
        private = {name: fields.pop(name) for name in private_names_of(self) if name in fields}
        super().__init__(**fields)
        for name, value in private.items():
            setattr(self, name, value)

    def __getattr__(self, name: str) -> Any:
        # These are no class attributes, so that a field or an extra may have the same name.
        if name in ("keys", "values", "items") and name not in self._data:
            return getattr(self._data, name)
        if name == "question_id" and name not in self._data:
            return getattr(self, "_question_id", None)
        return super().__getattr__(name)  # type: ignore[misc]

    if TYPE_CHECKING:

        def __setattr__(self, name: str, value: Any) -> None: ...

    @property
    def _data(self) -> dict[str, Any]:
        return {} if (extras := extras_of(self)) is None else extras

    def __getitem__(self, name: str) -> Any:
        return self._data[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._data[name] = value

    def __contains__(self, name: str) -> bool:
        return name in self._data

    def __len__(self) -> int:
        return len(self._data)

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        return iter(self._data)

    def __bool__(self) -> bool:
        return True

    def get(self, key: str, default: Any = None) -> Any:
        """The extra called `key`, or `default`."""
        return self._data.get(key, default)

    def to_dict(self) -> dict[str, Any]:
        """The extras."""
        return self._data


def stamped(question: Event, question_id: str | None) -> Event:
    """A copy of a question that has its id, as a run's stream shows it."""
    if question_id:
        question = question.model_copy()
        object.__setattr__(question, "_question_id", question_id)
    return question


def asked_as(event: Event) -> str | None:
    """The id that a run gave this question. A field called `question_id` doesn't hide it."""
    return getattr(event, "_question_id", None)


class StartEvent(Event):
    """The event that begins a run. It holds the keywords given to `run`."""

    if TYPE_CHECKING:  # a type checker would otherwise allow no extras

        def __init__(self, /, **fields: Any) -> None: ...


class StopEvent(Event):
    """The event that ends a run. Awaiting the run gives `result`, or a subclass's whole event."""

    result: Any = Field(default=None, exclude_if=lambda result: result is None)

    def __init__(self, /, result: Any = ..., **fields: Any) -> None:
        if result is not ...:
            fields["result"] = result
        super().__init__(**fields)

    def __eq__(self, other: object) -> bool:
        """A result of None equals no result."""
        if type(other) is not type(self):
            return NotImplemented
        return (self.__dict__, self._data) == (other.__dict__, other._data)

    def __repr_args__(self) -> Any:
        others = [pair for pair in super().__repr_args__() if pair[0] != "result"]
        return others if self.result is None else [*others, ("result", self.result)]

    def __str__(self) -> str:
        return str(self.result) if type(self) is StopEvent else super().__str__()


class InputRequiredEvent(Event):
    """A question for a person. A step that returns one puts it on the stream."""

    __needs_own_answer__: ClassVar[bool] = False
    """True for a question, such as an approval, that shares its answer with no other."""

    if TYPE_CHECKING:  # a type checker would otherwise allow no extras

        def __init__(self, /, **fields: Any) -> None: ...


class HumanResponseEvent(Event):
    """A person's answer, sent with `handler.send_event`."""

    if TYPE_CHECKING:  # a type checker would otherwise allow no extras
        question_id: Any = None

        def __init__(self, /, **fields: Any) -> None: ...


def _describe(error: BaseException) -> dict[str, str]:
    kind = f"{type(error).__module__}.{type(error).__qualname__}"
    return {"exception_type": kind, "exception_message": str(error)}


_Exception = Annotated[Exception, PlainSerializer(_describe)]


class WorkflowFailedEvent(StopEvent):
    """Ends the stream of a run that failed."""

    step_name: str
    exception: _Exception
    attempts: int
    elapsed_seconds: float


class WorkflowTimedOutEvent(StopEvent):
    """Ends the stream of a run that passed its timeout."""

    timeout: float
    active_steps: list[str]


class WorkflowCancelledEvent(StopEvent):
    """Ends the stream of a run that was cancelled."""


class StepFailedEvent(Event):
    """What a `catch_error` step gets once another step has spent its retries."""

    step_name: str
    input_event: Event
    exception: _Exception
    attempts: int
    elapsed_seconds: float
    failed_at: datetime


class StepState(Enum):
    """Whether a step holds a worker slot, in a `StepStateChanged`."""

    RUNNING = "running"
    NOT_RUNNING = "not_running"


class StepStateChanged(Event):
    """A step took or left a worker slot. Streamed with `expose_internal=True`."""

    __live_only__ = True

    name: str
    step_state: StepState
    worker_id: str
