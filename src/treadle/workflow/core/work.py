"""The data that a `State` keeps about unfinished work. Only its transitions change it.

The order of each class's fields is that of a stored snapshot: a new one goes last, with a default.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any
from zlib import crc32

from treadle.journal import codec
from treadle.support.pydantic_internals import fields_of

Scope = Sequence[int]
"""The numbers of the recorded calls that enclose an effect, outermost first."""

OPEN, RETURNED, RAISED = "open", "returned", "raised"


class LiveValue:
    """A live value and, in a durable run, its text as of the moment it was recorded."""

    __slots__ = ("text", "value")

    def __init__(self, value: Any, text: str | None = None) -> None:
        self.value, self.text = value, text

    def digest(self) -> int | None:
        return None if self.text is None else crc32(self.text.encode(errors="surrogatepass"))


Payload = LiveValue | str
"""Read back from a journal, a live value is its text, which is decoded only if it is needed."""


def text_of(payload: Payload, what: str = "value") -> str:
    if isinstance(payload, str):
        return payload
    return payload.text or codec.dumps(payload.value, f"The {what}", limit=inf)


@dataclass(slots=True)
class Reads:
    """What each read of one key gave: the first value, then the changes from read to read."""

    first: Any
    last: Any
    steps: list[Any] = field(default_factory=list)


@dataclass(slots=True)
class Log:
    """The effects made so far directly inside one unfinished step or call."""

    reads: dict[str, Reads] = field(default_factory=dict)
    marks: dict[str, list[int | str | None]] = field(default_factory=dict)
    """For each write and send, such as "set count", a digest of the value of each occurrence.

    One that was refused has the message of its conflict instead, or "" if it was invalid.
    """
    streamed: dict[str, int] = field(default_factory=dict)
    collects: list[list[Payload] | None] = field(default_factory=list)
    calls: list["Call"] = field(default_factory=list)
    edited: int = -1
    """How many calls it had when changes in place were last written."""
    has_failed: bool = False
    """Its run failed and was resumed. Its writes and sends aren't repeated, and aren't owed."""
    noted: dict[str, list[float]] = field(default_factory=dict)
    """The answers of `ctx.now` and `ctx.patched`. Like results, they outlast a retry."""

    def counts(self) -> list[dict[str, int]]:
        """How many reads of each key, marks of each kind and streamed events of each type."""
        reads = {key: len(reads.steps) + 1 for key, reads in self.reads.items()}
        return [reads, {mark: len(made) for mark, made in self.marks.items()}, dict(self.streamed)]


@dataclass(slots=True)
class Call:
    """An effect with a result: a recorded call, a model or tool call, a child run or a wait."""

    kind: str
    target: str
    digest: str | None
    outcome: str = OPEN
    result: Payload | None = None
    order: int = 0
    """Its place among the job's results."""
    kept: bool = False
    """Left by a failed attempt, and not yet made by this one, which need not make it."""
    abandoned: float | None = None
    """If the step gave up on it, as after a timeout: how many seconds into its attempt."""
    stream_end: list[dict[str, int]] | None = None
    """For a model's stream whose reader made effects for its deltas: the counts at its end."""
    ask: str | None = None
    log: Log | None = None

    @property
    def name(self) -> str:
        return f"{self.kind} {self.target}".strip()


@dataclass(slots=True)
class Job:
    """One call of a step, from the event that caused it until it finishes."""

    id: int
    step: str
    events: list[Payload]
    fan: int
    recoveries: dict[str, int] | None
    """How often the chain of events that led here has passed through each error handler."""
    log: Log | None = None
    results: int = 0
    concurrent: bool = False
    """Its effects came from more than one task or thread, so their order may vary."""
    span: float = 0.0
    """The seconds from the start of its attempt to its last call."""
    question: str | None = None
    retries: int = 0
    retry_at: float | None = None
    started: float | None = None
    failed_at: float | None = None
    failure: Payload | None = None
    slot: int | None = None


@dataclass(slots=True)
class Fan:
    """A fan-out whose branches have not all ended."""

    parent: int
    recoveries: dict[str, int] | None
    collected: dict[str, list[Payload]]
    """What each collector that has not yet run has been sent."""
    open: int = 1


@dataclass(slots=True)
class Ask:
    """An open question, an open wait, or both. A sleep is a wait for no event."""

    id: str
    question: Payload | None = None
    job: int = 0
    """The job that waits, if one does; `scope` and `number` then name its call."""
    scope: Scope = ()
    number: int = 0
    event_type: str = ""
    requirements: Payload | None = None
    deadline: float | None = None
    alias: str | None = None
    form: dict[str, str] | None = None
    is_for_a_person: bool = False

    @property
    def is_sleep(self) -> bool:
        return bool(self.job) and not self.event_type

    @property
    def stops_the_clock(self) -> bool:
        """Whether time in which only this is waited for counts against no timeout."""
        return bool(self.question or self.is_for_a_person or self.is_sleep)


def form_of(kind: Any) -> dict[str, str]:
    """The fields that an event class requires, with their types' names, for those who lack it."""
    required = {name: spec for name, spec in fields_of(kind).items() if spec.is_required()}
    return {name: getattr(spec.annotation, "__name__", "") for name, spec in required.items()}
