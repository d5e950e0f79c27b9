"""An evaluation as a durable run: each question is one recorded call."""

from collections.abc import Awaitable, Callable
from hashlib import sha256

from treadle.evaluation.questions import KnownQuestion
from treadle.evaluation.results import QuestionResult
from treadle.journal.protocol import FINAL, Journal, MissingJournalError, RunInfo
from treadle.runs import history
from treadle.support.errors import InputError
from treadle.workflow.context import Context
from treadle.workflow.definition.events import StartEvent, StopEvent
from treadle.workflow.definition.step import step
from treadle.workflow.effects.frame import unrecorded
from treadle.workflow.workflow import Workflow

NAME = "Evaluation"


class Exam(StartEvent):
    """The input of an evaluation. `model` is None where only retrieval is scored."""

    folder: str
    model: str | None
    questions: list[KnownQuestion]


class Evaluation(Workflow[list[QuestionResult]]):
    """Gets each question's result from `examine`, one at a time so that each has the machine."""

    def __init__(
        self, examine: Callable[[KnownQuestion], Awaitable[QuestionResult]], journal: Journal
    ) -> None:
        super().__init__(timeout=None, workflow_name=NAME, journal=journal)
        self._examine = examine

    @step
    async def ask_all(self, ctx: Context, ev: Exam) -> StopEvent:
        return StopEvent(result=[await ctx.call(self.ask, question) for question in ev.questions])

    async def ask(self, question: KnownQuestion) -> QuestionResult:
        """Ask one question. Its calls are not journalled, so if cut off it is timed afresh."""
        with unrecorded():
            return await self._examine(question)


def stored_runs(journal: Journal, prefix: str, limit: int | None = None) -> list[RunInfo]:
    """The runs whose ids begin with `prefix`, newest first. The journal need not exist yet."""
    try:
        return journal.list(prefix=prefix, top=True, limit=limit)
    except MissingJournalError:
        return []


def default_run_id(journal: Journal, exam: Exam) -> str:
    """The id of this exam's unfinished run, if it has one; otherwise a new id."""
    digest = sha256(repr((exam.folder, exam.model, exam.questions)).encode()).hexdigest()
    prefix = f"eval-{digest[:8]}-"
    runs = [run for run in stored_runs(journal, prefix) if run.run_id[len(prefix) :].isdecimal()]
    if runs and runs[0].status not in FINAL:
        return runs[0].run_id
    return f"{prefix}{max((int(run.run_id[len(prefix) :]) for run in runs), default=0) + 1}"


def stored_results(journal: Journal, run_id: str) -> list[QuestionResult]:
    """The results of a finished evaluation."""
    run = journal.info(run_id)
    if run.workflow != NAME:
        raise InputError(f"Run {run_id!r} is one of {run.workflow}. Name a run of `treadle eval`.")
    if run.status != "completed":
        raise InputError(f"Run {run_id!r} has not finished. Repeat its `treadle eval` command.")
    stored = history.outcome(history.state_of(journal, run_id))["result"]
    return list(map(QuestionResult.model_validate, stored))
