"""Schedules: the rule for which occurrences start a run.

An occurrence's run has an id made of the schedule's name and the time. A journal takes an id once,
so any number of servers may try to start it, before or after a crash.
"""

import json
import re
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Any, Literal, get_args
from zoneinfo import ZoneInfo, available_timezones

from cronsim import CronSim, CronSimError
from pydantic_core import PydanticSerializationError, to_json

from treadle.journal.protocol import UNFINISHED, Journal, RunInfo, ScheduleInfo, UnknownRunError
from treadle.support.errors import InputError, did_you_mean

Missed = Literal["once", "skip", "all"]
Overlap = Literal["skip", "wait", "allow"]

LATE_SECONDS = 60.0
"""An occurrence that no server has started within this time was missed."""

_SHORTHANDS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}
_NEVER = 253_402_000_000.0  # the year 9999


@dataclass(frozen=True)
class Schedule:
    """A stored schedule, with the settings of `Runs.schedule`.

    `next` is when it is next due, and `last_run` the id of the run that it started last. `problem`
    says why it can't start one, if it can't.
    """

    name: str
    workflow: str
    cron: str
    timezone: str
    input: dict[str, Any]
    tags: list[str]
    priority: int
    missed: str
    overlap: str
    next: datetime
    last_run: str | None
    problem: str | None


def described(stored: ScheduleInfo) -> Schedule:
    facts = {name: getattr(stored, name, None) for name in Schedule.__dataclass_fields__}
    when = datetime.fromtimestamp(stored.next, ZoneInfo(stored.timezone))
    return Schedule(**facts | json.loads(stored.data) | {"workflow": stored.served, "next": when})


def new_schedule(
    name: str,
    served: str,
    cron: str,
    timezone: str,
    rules: tuple[Missed, Overlap],
    priority: int,
    input: Mapping[str, Any],
    tags: Collection[str],
) -> ScheduleInfo:
    if not (isinstance(name, str) and re.fullmatch(r"\w[\w.-]{0,89}", name)):
        raise InputError(
            f"A schedule's name is up to 90 letters, digits, _, - and ., not {name!r}."
        )
    for what, rule, kind in zip(("missed", "overlap"), rules, (Missed, Overlap), strict=True):
        if rule not in get_args(kind):
            raise InputError(f"{what} is {' or '.join(map(repr, get_args(kind)))}, not {rule!r}.")
    zones = {zone.lower(): zone for zone in available_timezones()}
    if (zone := zones.get(str(timezone).lower())) is None:
        hint = did_you_mean(str(timezone), zones.values()) or " Name one such as 'Europe/Paris'."
        raise InputError(f"There is no time zone {timezone!r:.80}.{hint}")
    try:
        data = to_json({"input": input, "tags": [*tags]})
    except PydanticSerializationError as error:
        raise InputError(f"A schedule's input must fit JSON: {error}.") from None
    cron = " ".join(str(cron).split())
    cron = _SHORTHANDS.get(cron.lower(), cron)
    schedule = ScheduleInfo(name, served, cron, zone, *rules, priority, data, next=0.0)
    try:
        first = _after(schedule, time.time())
    except CronSimError as error:
        raise InputError(
            f"{cron!r:.80} is no cron expression: {error}. Write minute, hour, day, month and "
            "weekday, as in '30 2 * * *' for 02:30 each day."
        ) from None
    if first == _NEVER:
        raise InputError(f"{cron!r} names no time in the next 50 years.")
    return replace(schedule, next=first)


def _times(schedule: ScheduleInfo, moment: float, *, reverse: bool = False) -> CronSim:
    local = datetime.fromtimestamp(moment, ZoneInfo(schedule.timezone))
    return CronSim(schedule.cron, local, reverse)


def _after(schedule: ScheduleInfo, moment: float) -> float:
    times = (each.timestamp() for each in _times(schedule, moment))
    return next((each for each in times if each > moment), _NEVER)


def _latest(schedule: ScheduleInfo, now: float) -> float:
    """The last occurrence that is due. Going back first saves going through a long downtime."""
    earlier = next(_times(schedule, now, reverse=True), None)
    found = earlier.timestamp() if earlier and earlier.timestamp() <= now else 0.0
    found = max(found, schedule.next)
    while (following := _after(schedule, found)) <= now:
        found = following
    return found


def _run_id(schedule: ScheduleInfo, occurrence: float) -> str:
    return f"{schedule.name}-{datetime.fromtimestamp(occurrence, UTC):%Y%m%dT%H%M%SZ}"


def _stored(journal: Journal, run_id: str | None) -> RunInfo | None:
    with suppress(UnknownRunError):
        return journal.info(run_id) if run_id else None
    return None


def take_next(journal: Journal, schedule: ScheduleInfo, start: Callable[[str], object]) -> bool:
    """Start a due schedule's occurrence, given its run's id, or skip it. False if it must wait."""
    now, due, run_id = time.time(), schedule.next, _run_id(schedule, schedule.next)
    if not _stored(journal, run_id):  # else whoever started it has yet to say so, or has died
        due = due if schedule.missed == "all" else _latest(schedule, now)
        last, run_id = _stored(journal, schedule.last_run), _run_id(schedule, due)
        is_skipped = schedule.missed == "skip" and now - due > LATE_SECONDS
        if last and last.status in UNFINISHED and schedule.overlap != "allow":
            # One that was made up late is not in the way of those that were missed with it.
            if schedule.overlap == "wait" or (schedule.missed == "all" and last.created > due):
                return False
            is_skipped = True
        if is_skipped:
            return journal.advance_schedule(schedule, _after(schedule, due), schedule.last_run)
        start(run_id)
    return journal.advance_schedule(schedule, _after(schedule, due), run_id)
