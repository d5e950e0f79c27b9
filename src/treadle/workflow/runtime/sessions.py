"""Finding a session in a journal, or beginning one."""

import os
from contextlib import suppress

from treadle.journal.protocol import Journal, MissingJournalError, RunInfo, SessionInfo
from treadle.support.errors import InputError

MAX_SESSION_ID = 180
MAX_TURNS, MAX_QUEUED = 100_000, 20


def check_session_id(id_: str) -> str:
    if not (isinstance(id_, str) and 0 < len(id_) <= MAX_SESSION_ID and id_.isprintable()):
        raise InputError(
            f'session_id is a name such as "ada", of 1 to {MAX_SESSION_ID} printable characters, '
            f"not {id_!r:.200}."
        )
    return id_


def find_session(journal: Journal, id_: str) -> SessionInfo | None:
    """The session with this id. In journal 1, one was only the runs `ID@1`, `ID@2` and so on."""
    with suppress(MissingJournalError):
        if not (found := journal.sessions(id=id_)):
            named = journal.list(prefix=f"{id_}@", top=True)
            runs = [r for r in named if r.run_id[len(id_) + 1 :].isdecimal() and _is_a_scripts(r)]
            if not runs:
                return None
            old = SessionInfo(id_, _new_key(), runs[0].workflow, created=runs[-1].created)
            journal.add_session(old, [run.run_id for run in runs])
            found = journal.sessions(id=id_)
        return found[0]
    return None


def open_session(
    journal: Journal, id_: str, workflow: str, served: str | None, caller: str | None
) -> SessionInfo:
    """The session with this id, which may be another's; or else a new one with these facts."""
    while (session := find_session(journal, check_session_id(id_))) is None:
        with journal.hold():
            journal.add_session(SessionInfo(id_, _new_key(), workflow, served, caller))
    return session


def open_turns(journal: Journal, session: SessionInfo) -> list[RunInfo]:
    """The turn that has not ended, and those that wait for it, oldest first."""
    newest = journal.list(session=session.id, limit=2 * MAX_QUEUED)
    return [run for run in reversed(newest) if run.status in ("running", "waiting")]


def check_length(journal: Journal, session: SessionInfo) -> None:
    if (journal.last_turn(session.key) or (0,))[0] >= MAX_TURNS:
        raise InputError(f"Session {session.id!r} has {MAX_TURNS:,} turns. Begin another.")


def _is_a_scripts(run: RunInfo) -> bool:
    return not (run.served or run.session or run.caller)


def _new_key() -> str:
    return os.urandom(8).hex()
