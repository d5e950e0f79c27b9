"""The SQL that the SQLite and Postgres journals share."""

import re
from collections.abc import Collection
from typing import Any

from treadle.journal.protocol import MAX_PRIORITY

Rows = list[tuple[Any, ...]]
Values = dict[str, Any]

IS_QUEUED = "served IS NOT NULL AND status IN ('running', 'waiting')"

ADD_RUN = """
INSERT INTO runs
    (run_id, workflow, input, parent, status, created, updated, owner, epoch, served, due,
    caller, session, priority, starts, origin, tags)
VALUES (%(run_id)s, %(workflow)s, %(input)s, %(parent)s, %(status)s, %(now)s, %(now)s, %(me)s,
    %(epoch)s, %(served)s, %(due)s, %(caller)s, %(session)s, %(priority)s, %(starts)s,
    %(origin)s, %(tags)s)"""

# Naming each priority lets the index be read from each one's first due time, and no further.
IS_DUE = f"priority IN {(*range(-MAX_PRIORITY, MAX_PRIORITY + 1),)} AND due <= %(now)s"
BY_TURN = "ORDER BY priority DESC, due"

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

NOTE_PROBLEM = """
UPDATE runs SET problem = %(problem)s
WHERE number = %(number)s AND updated = %(updated)s AND letters = %(letters)s"""

INBOX = """
SELECT id, data FROM runs LEFT JOIN inbox ON run = number AND data IS NOT NULL
WHERE run_id = %(run_id)s ORDER BY id"""

IS_ITS_TURN = """(session IS NULL OR NOT EXISTS (
    SELECT 1 FROM runs earlier WHERE earlier.session = runs.session
        AND earlier.number < runs.number AND earlier.status IN ('running', 'waiting')))"""


def upgrades(serial: str, blob: str, due_index: str, compact: str = "") -> dict[int, list[str]]:
    """What brings a journal to each format from the one before, in a database with these words."""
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
            "ALTER TABLE runs ADD COLUMN priority integer NOT NULL DEFAULT 0",
            "ALTER TABLE runs ADD COLUMN starts float8",
            "ALTER TABLE runs ADD COLUMN origin text",
            "ALTER TABLE runs ADD COLUMN tags text",
            f"DROP INDEX {due_index}",
            "CREATE INDEX due_runs ON runs (priority DESC, due, served) WHERE due IS NOT NULL",
            "CREATE INDEX stuck_runs ON runs (number) WHERE problem IS NOT NULL",
            "CREATE INDEX runs_by_origin ON runs (origin, number) WHERE origin IS NOT NULL",
            "CREATE INDEX runs_by_time ON runs (created)",
            f"CREATE TABLE terms (term bigint, run bigint, PRIMARY KEY (term, run)) {compact}",
            "CREATE INDEX terms_by_run ON terms (run)",
            "CREATE TABLE keys (position integer PRIMARY KEY, id text NOT NULL)",
            f"""CREATE TABLE schedules (
                name text PRIMARY KEY, served text NOT NULL, cron text NOT NULL,
                timezone text NOT NULL, missed text NOT NULL, overlap text NOT NULL,
                priority integer NOT NULL, data {blob} NOT NULL, next float8 NOT NULL,
                last_run text, problem text)""",
            "CREATE INDEX schedules_by_time ON schedules (next)",
            f"""CREATE TABLE bookings (
                name text, ticket bigint, at float8 NOT NULL, PRIMARY KEY (name, ticket)
            ) {compact}""",
        ]
    }


_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def is_due(names: Collection[str], now: float) -> tuple[str, Values]:
    """The condition that a run is served under one of these names and is due, with its values."""
    values = {f"name{position}": name for position, name in enumerate(names)}
    marks = ", ".join(f"%({key})s" for key in values) or "NULL"
    # The || keeps the query on the index of due times.
    return f"{IS_DUE} AND served || '' IN ({marks})", {**values, "now": now}


def storable(values: Values) -> Values:
    """The values without the characters that a database refuses in text. No run's id has one."""
    return {
        name: _NOT_TEXT.sub("\x1a", value) if type(value) is str else value
        for name, value in values.items()
    }
