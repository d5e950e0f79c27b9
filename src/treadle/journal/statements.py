"""The SQL that the SQLite and Postgres journals share."""

import re
from collections.abc import Collection
from typing import Any

Rows = list[tuple[Any, ...]]
Values = dict[str, Any]

IS_QUEUED = "served IS NOT NULL AND status IN ('running', 'waiting')"

ADD_RUN = """
INSERT INTO runs
    (run_id, workflow, input, parent, status, created, updated, owner, epoch, served, due)
VALUES (%(run_id)s, %(workflow)s, %(input)s, %(parent)s, %(status)s, %(now)s, %(now)s, %(me)s,
    %(epoch)s, %(served)s, %(due)s)"""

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
