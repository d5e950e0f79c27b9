"""The tables of schedules and of rate limits, which are the same in both databases."""

import time
from collections.abc import Sequence
from dataclasses import asdict, fields, replace

from treadle.journal.protocol import ScheduleInfo, Timetable
from treadle.journal.sealing import SealedTables

_COLUMNS = [field.name for field in fields(ScheduleInfo)]
_SETTINGS = ("served", "cron", "timezone", "missed", "overlap", "priority", "data", "problem")
_SET_SCHEDULE = f"""
INSERT INTO schedules VALUES ({", ".join(f"%({name})s" for name in _COLUMNS)})
ON CONFLICT (name) DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _SETTINGS)},
    next = CASE WHEN schedules.cron = excluded.cron AND schedules.timezone = excluded.timezone
        THEN schedules.next ELSE excluded.next END"""

_NEXT_TICKET = """
SELECT ticket, (SELECT at FROM bookings WHERE name = %(name)s AND ticket = next.ticket - %(calls)s)
FROM (SELECT coalesce(max(ticket), 0) + 1 AS ticket FROM bookings WHERE name = %(name)s) AS next"""
_SPARE_TICKETS = 100


class SQLTimetable(SealedTables, Timetable):
    def set_schedule(self, schedule: ScheduleInfo) -> None:
        with self.hold():
            self._unlock(to_write=True)
            self._rows(_SET_SCHEDULE, asdict(schedule) | {"data": self._seal(schedule.data)})

    def drop_schedule(self, name: str) -> bool:
        self._unlock()
        return self._update("DELETE FROM schedules WHERE name = %(name)s", {"name": name})

    def schedules(self, due_by: float | None = None) -> Sequence[ScheduleInfo]:
        self._unlock(patient=False)
        query = f"SELECT {', '.join(_COLUMNS)} FROM schedules WHERE next <= %(due)s"
        rows = self._rows(query, {"due": 1e300 if due_by is None else due_by}, patient=False)
        found = (ScheduleInfo(*row) for row in sorted(rows))
        return [replace(each, data=self._unseal(each.data)) for each in found]

    def advance_schedule(
        self, seen: ScheduleInfo, next: float, last_run: str | None, problem: str | None = None
    ) -> bool:
        return self._update(
            """UPDATE schedules SET next = %(next)s, last_run = %(run)s, problem = %(problem)s
            WHERE name = %(name)s AND next = %(was)s""",
            {"name": seen.name, "was": seen.next, "next": next, "run": last_run}
            | {"problem": problem},
        )

    def reserve(self, limit: str, calls: int, per: float) -> float:
        """Calls take numbered tickets. Each is `per` seconds after the one `calls` before it."""
        book = "INSERT INTO bookings VALUES (%(name)s, %(ticket)s, %(at)s) ON CONFLICT DO NOTHING"
        while True:
            [(ticket, earlier)] = self._rows(_NEXT_TICKET, {"name": limit, "calls": calls})
            at = time.time() if earlier is None else max(time.time(), earlier + per)
            if self._update(book, {"name": limit, "ticket": ticket, "at": at}):
                break
        if ticket % _SPARE_TICKETS == 0:
            used = {"name": limit, "ticket": ticket - calls - _SPARE_TICKETS}
            self._rows("DELETE FROM bookings WHERE name = %(name)s AND ticket < %(ticket)s", used)
        return at
