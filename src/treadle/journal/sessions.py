"""The tables of sessions and facts, which are the same in both databases."""

import time
from collections.abc import Collection, Iterable
from dataclasses import asdict, fields

from treadle.journal.protocol import SessionInfo, SessionLog
from treadle.journal.sealing import SealedTables
from treadle.journal.statements import Values

_COLUMNS = ", ".join(field.name for field in fields(SessionInfo))
_HAS_NO_RUNS = "id = %(id)s AND NOT EXISTS (SELECT 1 FROM runs WHERE session = %(id)s)"


class SQLSessions(SealedTables, SessionLog):
    """Each change is one statement, which may be sent twice."""

    def add_session(self, session: SessionInfo, adopting: Collection[str] = ()) -> None:
        self._unlock()
        for run_id in adopting:
            change = "UPDATE runs SET session = %(id)s WHERE run_id = %(run_id)s"
            self._rows(change, {"id": session.id, "run_id": run_id})
        self._rows(
            """INSERT INTO sessions (id, key, workflow, served, caller, created)
            VALUES (%(id)s, %(key)s, %(workflow)s, %(served)s, %(caller)s, %(created)s)
            ON CONFLICT DO NOTHING""",
            asdict(session) | {"created": session.created or time.time()},
        )

    def sessions(
        self,
        *,
        id: str | None = None,
        caller: str | None = None,
        before: int | None = None,
        limit: int | None = None,
    ) -> list[SessionInfo]:
        self._unlock()
        values: Values = {"id": id, "caller": caller}
        tests = [f"{name} = %({name})s" for name, value in values.items() if value is not None]
        tests.append("number < %(before)s")
        query = f"SELECT {_COLUMNS} FROM sessions WHERE {' AND '.join(tests)}"
        values |= {"before": 2**62 if before is None else before, "limit": limit or 2**62}
        rows = self._rows(f"{query} ORDER BY number DESC LIMIT %(limit)s", values)
        return [SessionInfo(*row) for row in rows]

    def add_turn(self, key: str, position: int, run_id: str, changes: bytes) -> None:
        self._unlock(to_write=True)
        self._rows(
            """INSERT INTO turns VALUES (%(key)s, %(position)s, %(run_id)s, %(data)s)
            ON CONFLICT DO NOTHING""",
            {"key": key, "position": position, "run_id": run_id, "data": self._seal(changes)},
        )

    def last_turn(self, key: str) -> tuple[int, str] | None:
        query = "SELECT position, run_id FROM turns WHERE session = %(key)s"
        rows = self._rows(f"{query} ORDER BY position DESC LIMIT 1", {"key": key})
        return rows[0] if rows else None

    def changes(self, key: str, after: int, upto: int) -> list[bytes]:
        query = """SELECT data FROM turns
            WHERE session = %(key)s AND position > %(after)s AND position <= %(upto)s
            ORDER BY position"""
        self._unlock()
        rows = self._rows(query, {"key": key, "after": after, "upto": upto})
        return [self._unseal(data) for [data] in rows]

    def _drop_sessions(self, ids: Iterable[str | None]) -> None:
        """Remove those of these sessions that have no run left."""
        for id_ in filter(None, set(ids)):
            keys = f"SELECT key FROM sessions WHERE {_HAS_NO_RUNS}"
            self._rows(f"DELETE FROM turns WHERE session IN ({keys})", {"id": id_})
            self._rows(f"DELETE FROM sessions WHERE {_HAS_NO_RUNS}", {"id": id_})

    def set_fact(self, caller: str, id: str, text: bytes | None) -> None:
        self._unlock(to_write=True)
        values = {"caller": caller, "id": id, "data": text and self._seal(text)}
        if text is None:
            self._rows("DELETE FROM facts WHERE caller = %(caller)s AND id = %(id)s", values)
            return self.scrub()
        self._rows(
            """INSERT INTO facts (caller, id, data) VALUES (%(caller)s, %(id)s, %(data)s)
            ON CONFLICT DO NOTHING""",
            values,
        )

    def facts(self, caller: str) -> list[tuple[str, bytes]]:
        query = "SELECT id, data FROM facts WHERE caller = %(caller)s ORDER BY number"
        self._unlock()
        return [(id_, self._unseal(data)) for id_, data in self._rows(query, {"caller": caller})]

    def erase_caller(self, caller: str) -> None:
        self._drop_sessions(session.id for session in self.sessions(caller=caller))
        self._rows("DELETE FROM facts WHERE caller = %(caller)s", {"caller": caller})
        self.scrub(thoroughly=True)
