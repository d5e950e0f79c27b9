"""All that is known of one stored run, as JSON data."""

from typing import Any

from treadle.journal.protocol import Journal
from treadle.runs.history import facts, outcome, state_of, store_of
from treadle.runs.questions import open_questions


def summary_of(journal: Journal, run_id: str) -> dict[str, Any]:
    """A run's facts, its `result` or `error`, its `questions` and its `state`."""
    run, state = journal.info(run_id), state_of(journal, run_id)
    return {
        **facts(run),
        **outcome(state),
        "questions": [question.to_json() for question in open_questions(journal, run_id)],
        "state": store_of(state),
    }
