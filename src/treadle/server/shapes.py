"""The JSON that the routes take and give."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field

from treadle.journal.protocol import MAX_PRIORITY, MAX_RUN_ID, Status
from treadle.runs.schedules import Schedule
from treadle.runs.search import MAX_TAG, MAX_TAGS, checked_tags
from treadle.workflow.runtime.sessions import MAX_SESSION_ID, check_session_id
from treadle.workflow.runtime.start import check_run_id


def addressable(run_id: str) -> str:
    if run_id in (".", ".."):
        raise ValueError(f"No URL can name the run {run_id!r}. Choose another id.")
    return check_run_id(run_id)


RunId = Annotated[str, Field(min_length=1, max_length=MAX_RUN_ID), AfterValidator(addressable)]


def _nameable(session_id: str) -> str:
    return check_session_id(addressable(session_id))


SessionId = Annotated[
    str, Field(min_length=1, max_length=MAX_SESSION_ID), AfterValidator(_nameable)
]


Tag = Annotated[
    str, Field(min_length=1, max_length=MAX_TAG), AfterValidator(lambda tag: checked_tags(tag)[0])
]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Start(_Body):
    """A run to start. The same `run_id` and `input` again start nothing, and give that run.

    With a `session_id`, the run is that conversation's next turn. It begins no earlier than
    `start_at`, and when runs queue, the highest `priority` goes first.
    """

    input: dict[str, Any] = Field(default_factory=dict)
    session_id: SessionId | None = None
    run_id: RunId | None = None
    start_at: Annotated[AwareDatetime, Field(strict=False)] | None = None
    priority: int = Field(default=0, ge=-MAX_PRIORITY, le=MAX_PRIORITY)
    tags: list[Tag] = Field(default_factory=list, max_length=MAX_TAGS)


class Send(_Body):
    """An event for a run. With a `question_id`, it answers that question alone."""

    type: str
    data: dict[str, Any] = Field(default_factory=dict)
    question_id: str | None = None


class Fork(_Body):
    """A copy of a run as it was after, or `before`, a step, with `values` set in its store."""

    step: int = Field(ge=1)
    before: bool = False
    values: dict[str, Any] = Field(default_factory=dict)
    run_id: RunId | None = None


class ServedRun(BaseModel):
    """A run as it is listed, and as `authorize` is given it. Times are in seconds since 1970.

    `workflow` is the name that it is served under. A run that doesn't exist, such as one about to
    be started, has no `status` or times. `problem` is why it can't go on for now, `starts` the time
    that it was to begin at, and `origin` the run that it was forked from.
    """

    run_id: str
    workflow: str
    status: Status | None = None
    parent: str | None = None
    created: float | None = None
    updated: float | None = None
    caller: str | None = None
    session_id: str | None = None
    problem: str | None = None
    tags: list[str] = []
    priority: int = 0
    starts: float | None = None
    origin: str | None = None


class StreamEvent(BaseModel):
    """An event, by the name of its class."""

    type: str
    data: dict[str, Any]


class Question(BaseModel):
    """What a run, or one of its children, waits for. `schemas` has the events that answer it."""

    id: str
    run_id: str
    step: str | None
    text: str
    event: StreamEvent | None
    answers: dict[str, dict[str, str]]
    schemas: dict[str, dict[str, Any]]
    requirements: dict[str, Any]
    deadline: float | None
    is_for_a_person: bool
    is_answered: bool


class Run(ServedRun):
    """A run and how it stands. `result_type` names the result's class, if it is an object.

    `error` is why it failed.
    """

    result: Any
    result_type: str | None
    error: str | None
    questions: list[Question]


class Runs(BaseModel):
    """A page of runs, newest first. `next` is the `cursor` of the next page."""

    runs: list[ServedRun]
    next: str | None


class ListedSession(BaseModel):
    """A conversation, as it is listed."""

    session_id: str
    workflow: str
    caller: str | None
    created: float


class Session(ListedSession):
    """A conversation with the messages of its completed turns, and the runs of those still open."""

    messages: list[dict[str, Any]]
    open_runs: list[str]


class Sessions(BaseModel):
    """A page of sessions, newest first. `next` is the `cursor` of the next page."""

    sessions: list[ListedSession]
    next: str | None


class Schedules(BaseModel):
    """The schedules of the workflows that are served here."""

    schedules: list[Schedule]


class Erased(BaseModel):
    """The ids of the runs that were erased."""

    erased: list[str]


class Memories(BaseModel):
    """The facts that are kept about a caller, by their ids."""

    memories: dict[str, str]


class ServedWorkflow(BaseModel):
    """A workflow, with the JSON schemas of its input and of the events that it takes."""

    name: str
    description: str
    input: dict[str, Any]
    events: dict[str, dict[str, Any]]
    graph: dict[str, Any]
    chat: Literal["agent", "documents"] | None = Field(description="What a `user_msg` is put to.")


class Workflows(BaseModel):
    workflows: list[ServedWorkflow]


class Refusal(BaseModel):
    """Why a request was refused, and what to do about it."""

    detail: str
