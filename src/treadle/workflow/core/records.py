"""The records: every kind of fact that a run consists of. `state` says what each one changes.

A record is stored as a JSON list: its name in `KINDS`, then its fields in order. Those names and
that order are the journal's format, so a new field goes last, and has a default.

`job` is the number of a call of a step, or 0 for code outside the steps. `scope` and `number`
together are the place of a recorded call in that job's log.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from treadle.workflow.core.work import Payload, Scope

Plan = dict[str, dict[str, Any]]
"""A workflow's graph as data. `steps` maps a name to its `workers`, `was`, `join`, `take` and
`collectors`, where it has them. `routes` maps an event's name to the steps that take it, each with
the parameters that it fits. `outside` maps each event that steps take from outside to its form."""


class Output(NamedTuple):
    """An event on its way to steps. Those in `passed_over` had it as the answer to a wait."""

    name: str
    event: Payload
    passed_over: Sequence[str]


# The run


class RunBegan(NamedTuple):
    uid: str


class RunLoaded(NamedTuple):
    """A fork, or a run from `Context.from_dict`, begins with a whole state."""

    snapshot: dict[str, Any]


class Planned(NamedTuple):
    plan: Plan


class StepsRenamed(NamedTuple):
    """The open work of each step passes to its new name. A `Planned` follows."""

    names: dict[str, str]


class RunForked(NamedTuple):
    """Follows a fork's `RunLoaded`. `changes` has `[path, old, new]` for each value that was
    set."""

    origin: str
    step: int
    before: bool
    changes: Payload


class RunEnded(NamedTuple):
    """`job` is the one that completed or failed the run."""

    status: str
    ending: Payload
    job: int


class RunReopened(NamedTuple):
    """A failed run goes on. In journal 1 the failed step then made its effects afresh."""

    keeps_effects: bool = False


class RunParked(NamedTuple):
    """The run left memory while its timeout was running."""

    until: float


class SessionJoined(NamedTuple):
    """The store takes all that the turns before this `position` of a session left in theirs."""

    key: str
    position: int


# Events and jobs


class EventSent(NamedTuple):
    """An event goes to every step that takes it, or to `step` alone."""

    job: int
    scope: Scope
    digest: int | None
    output: Output
    step: str | None


class StepFinished(NamedTuple):
    job: int
    outputs: list[Output]
    fans_out: bool


class StepRaised(NamedTuple):
    """Comes before the record of what followed: a retry, a handler, or the run's end."""

    job: int
    traceback: str


class StepRetried(NamedTuple):
    job: int
    error: Payload
    started: float
    failed_at: float
    retry_at: float


class StepCaught(NamedTuple):
    """A step's failure goes to an error handler."""

    job: int
    handler: str
    failure: Payload


class StepFailed(NamedTuple):
    """A step failed while the run was already failing."""

    job: int


class StepWentConcurrent(NamedTuple):
    """The step's effects now come from more than one task or thread."""

    job: int


class EventStreamed(NamedTuple):
    """`job` is 0 unless the job wrote this event itself. A question has a `question_id`."""

    job: int
    scope: Scope
    event: Payload
    question_id: str | None
    name: str


class EventCollected(NamedTuple):
    """`event`, or else the job's own, joins a buffer as `name`. One leaves for each of `taken`."""

    job: int
    scope: Scope
    buffer: str
    name: str | None
    event: Payload | None
    taken: list[str] | None


class ValueNoted(NamedTuple):
    """What the engine told a step, to tell it again: the time, or whether it is patched."""

    job: int
    scope: Scope
    name: str
    value: float


# The store


class KeyRead(NamedTuple):
    """A read needs no value: its place among the writes says which version was read."""

    job: int
    scope: Scope
    key: str


class StoreWritten(NamedTuple):
    """`mark` is None for changes made in place, which stand or fall with the next barrier."""

    job: int
    scope: Scope
    mark: str | None
    digest: int | None
    changes: Payload


class EffectRefused(NamedTuple):
    """A write or a send raised `StateConflict` with this message or, for "", was invalid."""

    job: int
    scope: Scope
    mark: str
    conflict: str


class EditOpened(NamedTuple):
    job: int
    scope: Scope


class EditClosed(NamedTuple):
    pass


# Recorded calls


class CallBegan(NamedTuple):
    """`seconds` is how far into its attempt the step was."""

    job: int
    scope: Scope
    kind: str
    target: str
    digest: str | None
    seconds: float


class ModelAsked(NamedTuple):
    """What a model call sent, in the form that `models.requests` writes and reads."""

    job: int
    scope: Scope
    number: int
    request: list[Any]


class CallEnded(NamedTuple):
    job: int
    scope: Scope
    number: int
    outcome: str
    result: Payload | None


class CallAbandoned(NamedTuple):
    """The step gave up on the call, as after a timeout."""

    job: int
    scope: Scope
    number: int
    seconds: float


class CallReused(NamedTuple):
    """This attempt has come to a call that an earlier one left."""

    job: int
    scope: Scope
    number: int


class CallVaried(NamedTuple):
    """The call changed these traits of its own, so they don't tell it from another."""

    job: int
    scope: Scope
    number: int
    places: list[str]


class CallDropped(NamedTuple):
    """The step now asks something else, in the call that is recorded next."""

    job: int
    scope: Scope
    number: int


class CallStreamEnded(NamedTuple):
    """A model's stream ends here, and its reader made effects for its deltas."""

    job: int
    scope: Scope
    number: int


# Questions and waits


class WaitOpened(NamedTuple):
    job: int
    scope: Scope
    number: int
    id: str
    event_type: str
    requirements: Payload
    deadline: float | None
    alias: str | None
    form: dict[str, str]
    is_for_a_person: bool


class SleepBegan(NamedTuple):
    job: int
    scope: Scope
    number: int
    id: str
    deadline: float


class AskClosed(NamedTuple):
    id: str


class EventHeld(NamedTuple):
    """An event is kept for a wait that has yet to open: see `State.early` and `State.passing`."""

    event: Payload
    is_passing: bool


class EventReleased(NamedTuple):
    position: int
    is_passing: bool


class CallerNamed(NamedTuple):
    """Who sent the event from outside that the next records take."""

    name: str
    event_type: str


class QuestionAnswered(NamedTuple):
    """The answer that the records before this one took. `text` is the start of its fields."""

    question_id: str
    sent: float
    caller: str | None
    text: str


Record = tuple[Any, ...]

KINDS: dict[str, type[Record]] = {
    "begin": RunBegan,
    "state": RunLoaded,
    "plan": Planned,
    "rename": StepsRenamed,
    "fork": RunForked,
    "end": RunEnded,
    "reopen": RunReopened,
    "park": RunParked,
    "join": SessionJoined,
    "send": EventSent,
    "done": StepFinished,
    "raised": StepRaised,
    "retry": StepRetried,
    "caught": StepCaught,
    "failed": StepFailed,
    "concurrent": StepWentConcurrent,
    "stream": EventStreamed,
    "collect": EventCollected,
    "value": ValueNoted,
    "read": KeyRead,
    "write": StoreWritten,
    "refused": EffectRefused,
    "lock": EditOpened,
    "unlock": EditClosed,
    "call": CallBegan,
    "request": ModelAsked,
    "result": CallEnded,
    "abandon": CallAbandoned,
    "reuse": CallReused,
    "varies": CallVaried,
    "drop": CallDropped,
    "fence": CallStreamEnded,
    "wait": WaitOpened,
    "sleep": SleepBegan,
    "close": AskClosed,
    "hold": EventHeld,
    "unhold": EventReleased,
    "caller": CallerNamed,
    "answer": QuestionAnswered,
}
