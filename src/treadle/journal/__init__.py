"""Where runs are stored: commits, their encoding, and the journals."""

import os
import re
from pathlib import Path

from treadle.journal.protocol import Journal
from treadle.support.errors import InputError
from treadle.support.postgres import is_postgres_url

JournalSpec = str | os.PathLike[str] | Journal


def open_journal(spec: JournalSpec) -> Journal:
    """The journal that a path or a URL names. No file or server is touched until it is used."""
    if not isinstance(spec, str | os.PathLike):
        if isinstance(spec, Journal):
            return spec
        raise InputError(f"journal={spec!r} is not a path. Give one such as 'runs.db'.")
    from treadle.journal.base import journal_at  # here, so that a run in memory loads none of it

    if is_postgres_url(spec):
        from treadle.journal.postgres.journal import PostgresJournal

        return journal_at(str(spec), PostgresJournal)
    path = os.fspath(spec).removeprefix("sqlite:///")
    if "://" in path:  # only the scheme is shown: the rest may hold a password
        scheme = path.partition("://")[0][-30:]
        if scheme.lstrip("\"' ") != scheme:
            raise InputError("The journal's address begins with a quote or a space. Take it off.")
        raise InputError(
            f"There is no {scheme}:// journal. Give a file's path, such as 'runs.db', or a "
            "postgresql:// URL."
        )
    if re.search(r"(^|\s)(host|dbname|user|password) ?=", path):
        raise InputError("Give a Postgres journal as a URL: postgresql://USER@HOST:PORT/DATABASE.")
    if path in ("", ":memory:"):
        raise InputError("A journal needs a file's path. Leave it out to keep runs in memory.")
    from treadle.journal.sqlite.journal import SQLiteJournal

    return journal_at(Path(path).expanduser().resolve(), SQLiteJournal)
