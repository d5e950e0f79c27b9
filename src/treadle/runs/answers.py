"""One answer to a question counts: the first that reaches the journal.

A sender posts its letter, and then looks whether another came before it. The run takes letters in
the same order, records the one that answered, and drops the rest.
"""

from treadle.journal.family import family
from treadle.journal.protocol import Journal, RunEndedError
from treadle.runs import history
from treadle.runs.history import Question
from treadle.support.errors import InputError
from treadle.workflow.core.commits import records_in
from treadle.workflow.core.records import QuestionAnswered
from treadle.workflow.effects import mail
from treadle.workflow.effects.questions import unanswered


class ConflictError(InputError):
    """The request is well formed, but at odds with what the journal already holds."""


def post(journal: Journal, question: Question, letter: bytes) -> str | None:
    """Store an answer, unsynced. Gives the id of the served run that is due because of it."""
    mine = mail.answer_in(letter)
    try:
        woken = journal.deliver(question.run_id, letter, sync=False)
    except RunEndedError:
        raise closed(journal, question.run_id, question.id) from None
    if mine and _first(journal, question.run_id, question.id) != mine:
        raise closed(journal, question.run_id, question.id)
    return woken


def closed(journal: Journal, run_id: str, question_id: str) -> ConflictError:
    """The refusal of an answer to a question of this run or its descendants."""
    said = outcome(journal, run_id, question_id)
    return ConflictError(f"Run {run_id!r} has no open question {question_id!r}. {said}".rstrip())


def outcome(journal: Journal, run_id: str, question_id: str) -> str:
    """Who answered, and how; empty unless a letter did."""
    for run in family(journal, run_id):
        if answer := _first(journal, run.run_id, question_id):
            by = f" by {answer.caller}" if answer.caller else ""
            return f"It was answered{by} with {answer.text}."
    return ""


def _first(journal: Journal, run_id: str, question_id: str) -> QuestionAnswered | None:
    # The inbox first: a letter that is read in between is then in the commits.
    unread = [mail.answer_in(letter) for _, letter in journal.inbox(run_id)]
    if question_id in unanswered(history.state_of(journal, run_id)):
        return next((each for each in unread if each and each.question_id == question_id), None)
    for is_whole in (False, True):
        for record in records_in(journal.read(run_id, whole=is_whole).commits):
            if type(record) is QuestionAnswered and record.question_id == question_id:
                return record
    return None
