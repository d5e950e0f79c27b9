"""`StoredRun`: one run of a journal, read without its code."""

from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from treadle.journal.family import descendants
from treadle.journal.protocol import Journal, RunInfo, Status
from treadle.runs import history
from treadle.runs.questions import Question, open_questions
from treadle.runs.timeline import Timeline


class StoredRun:
    """A run as it stood when `Runs` gave it. Its data is read when first asked for, and is JSON's:
    an object appears as its fields."""

    def __init__(self, journal: Journal, info: RunInfo) -> None:
        self._journal, self._info = journal, info
        self.run_id: str = info.run_id
        """Its id."""
        self.workflow: str = info.served or info.workflow
        """The name that it is served under, or else its workflow's."""
        self.status: Status = info.status
        """One of "running", "waiting", "completed", "failed" or "cancelled"."""
        self.created: datetime = datetime.fromtimestamp(info.created, UTC)
        """When it was stored."""
        self.updated: datetime = datetime.fromtimestamp(info.updated, UTC)
        """When its status last changed."""
        self.tags: tuple[str, ...] = info.tags
        """Its tags."""
        self.caller: str | None = info.caller
        """The name of the caller for whom it runs."""
        self.session_id: str | None = info.session
        """The session of which it is a turn."""
        self.parent: str | None = info.parent
        """The id of the run that started it."""
        self.origin: str | None = info.origin
        """The id of the run that it was forked from."""
        self.problem: str | None = info.problem
        """Why a server can't go on with it, if it can't."""

    def __repr__(self) -> str:
        return f"StoredRun({self.run_id!r}, workflow={self.workflow!r}, status={self.status!r})"

    @cached_property
    def input(self) -> dict[str, Any]:
        """The fields of its start event."""
        return history.input_of(self._journal, self._info)

    @cached_property
    def _outcome(self) -> dict[str, Any]:
        return history.outcome(history.progress_of(self._journal, self.run_id))

    @property
    def result(self) -> Any:
        """What it gave, if it has completed. An agent's answer is under "text"."""
        return self._outcome["result"]

    @property
    def error(self) -> str | None:
        """Why it failed, if it has."""
        error: str | None = self._outcome["error"]
        return error

    @property
    def traceback(self) -> str | None:
        """That of the step that failed it, with its causes, and with no variable's value."""
        failure = Timeline(self._journal, self.run_id).failure()
        return failure["traceback"] if failure else None

    @cached_property
    def state(self) -> dict[str, Any]:
        """Its store."""
        return dict(history.store_of(history.state_of(self._journal, self.run_id)))

    @cached_property
    def questions(self) -> list[Question]:
        """What it and its children wait for. Each has an `id` for `Runs.answer`, and a `text`."""
        return open_questions(self._journal, self.run_id)

    def to_json(self, *, timeline: bool = False) -> dict[str, Any]:
        """All of it, as `treadle runs show --json` prints it if with its `timeline`."""
        questions = [question.to_json() for question in self.questions]
        data = history.facts(self._info) | self._outcome
        data |= {"input": self.input, "questions": questions, "state": self.state}
        if timeline:
            below = descendants(self._journal, self.run_id)
            data["children"] = [history.facts(child) for child in below]
            story = Timeline(self._journal, self.run_id)
            data |= {"failure": story.failure(), **story.to_json()}
        return data


def info_of(run: StoredRun) -> RunInfo:
    return run._info
