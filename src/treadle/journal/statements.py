"""The SQL that the SQLite and Postgres journals share."""

import re
from collections.abc import Collection
from typing import Any

Rows = list[tuple[Any, ...]]
Values = dict[str, Any]

IS_QUEUED = "served IS NOT NULL AND status IN ('running', 'waiting')"

ADD_RUN = """
INSERT INTO runs
    (run_id, workflow, input, parent, status, created, updated, owner, epoch, served, due,
    caller, session)
VALUES (%(run_id)s, %(workflow)s, %(input)s, %(parent)s, %(status)s, %(now)s, %(now)s, %(me)s,
    %(epoch)s, %(served)s, %(due)s, %(caller)s, %(session)s)"""

MAKE_DUE = f"""
due = CASE WHEN NOT ({IS_QUEUED}) THEN NULL WHEN due < %(now)s THEN due ELSE %(now)s END"""

TAKE_OVER = f"UPDATE runs SET owner = %(me)s, epoch = %(epoch)s, problem = NULL, {MAKE_DUE}"

_STATUS = "CAST(%(status)s AS text)"  # null leaves the run as it is
SET_STATUS = f"""
status = coalesce({_STATUS}, status),
updated = CASE WHEN {_STATUS} IS NULL THEN updated ELSE %(now)s END,
due = CASE WHEN {_STATUS} IS NULL THEN due
    WHEN served IS NOT NULL AND {_STATUS} IN ('running', 'waiting') THEN coalesce(due, %(now)s) END
"""

RELEASE = "UPDATE runs SET owner = NULL WHERE number = %(number)s AND epoch = %(epoch)s"

POSTPONE = """
UPDATE runs SET due = %(until)s, problem = coalesce(%(problem)s, problem)
WHERE run_id = %(run_id)s AND due IS NOT NULL
    AND (CAST(%(letters)s AS bigint) IS NULL OR (due = %(due)s AND letters = %(letters)s))"""

INBOX = """
SELECT id, data FROM runs LEFT JOIN inbox ON run = number AND data IS NOT NULL
WHERE run_id = %(run_id)s ORDER BY id"""

IS_ITS_TURN = """(session IS NULL OR NOT EXISTS (
    SELECT 1 FROM runs earlier WHERE earlier.session = runs.session
        AND earlier.number < runs.number AND earlier.status IN ('running', 'waiting')))"""


def upgrades(serial: str, blob: str) -> dict[int, list[str]]:
    """What brings a journal to each format from the one before, in a database with these types."""
    return {
        2: [
            "ALTER TABLE runs ADD COLUMN caller text",
            "ALTER TABLE runs ADD COLUMN session text",
            "CREATE INDEX runs_by_caller ON runs (caller, number) WHERE caller IS NOT NULL",
            "CREATE INDEX runs_by_session ON runs (session, number) WHERE session IS NOT NULL",
            """CREATE INDEX open_turns ON runs (session, number)
                WHERE session IS NOT NULL AND status IN ('running', 'waiting')""",
            f"""CREATE TABLE sessions (
                number {serial}, id text NOT NULL UNIQUE, key text NOT NULL, workflow text NOT NULL,
                served text, caller text, created float8 NOT NULL)""",
            "CREATE INDEX sessions_by_caller ON sessions (caller, number)",
            f"""CREATE TABLE turns (
                session text, position integer, run_id text NOT NULL, data {blob} NOT NULL,
                PRIMARY KEY (session, position))""",
            f"""CREATE TABLE facts (
                number {serial}, caller text NOT NULL, id text NOT NULL, data {blob} NOT NULL,
                UNIQUE (caller, id))""",
        ]
    }


_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def is_due(names: Collection[str], now: float) -> tuple[str, Values]:
    """The condition that a run is served under one of these names and is due, with its values."""
    values = {f"name{position}": name for position, name in enumerate(names)}
    marks = ", ".join(f"%({key})s" for key in values) or "NULL"
    # The || keeps the query on the index of due times.
    return f"due <= %(now)s AND served || '' IN ({marks})", {**values, "now": now}


def storable(values: Values) -> Values:
    """The values without the characters that a database refuses in text. No run's id has one."""
    return {
        name: _NOT_TEXT.sub("\x1a", value) if type(value) is str else value
        for name, value in values.items()
    }
