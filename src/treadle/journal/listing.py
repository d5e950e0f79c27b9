"""Listing runs by their facts, and by their terms.

Terms are noted by whoever searches, and not as a run begins, so they cost a run nothing and older
runs have them too. The term 0 marks a run whose terms have been noted.
"""

import hashlib
import json
import re
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Unpack

from treadle.journal.protocol import Filters, RunIndex, RunInfo, Status
from treadle.journal.sealing import SealedTables
from treadle.journal.statements import Values

_OVERTAKEN = 2000
"""How many later runs may be stored while one is still on its way."""
_DISORDER = 200
"""How far the order of runs' numbers may be from that of their times, on machines' own clocks."""
_COMMON = 1000
"""A term that this many runs have is not counted any further."""
_EQUAL = ("parent", "origin", "session", "caller", "served", "status")  # the most telling first


class SQLListing(SealedTables, RunIndex):
    """Each filter has an index that gives runs newest first, so a page costs the same among any
    number of them."""

    _LEADING_FILTER = "{0} = %({0})s"
    """SQL that compares the column whose index is to give the order of a list."""
    _TERMS: str
    """SQL for a table whose column `value` has the numbers in the JSON list `terms`."""

    @abstractmethod
    def _select(self, condition: str, source: str = "runs") -> str: ...

    @abstractmethod
    def _info(self, row: tuple[Any, ...]) -> RunInfo: ...

    def lacking_terms(self, limit: int) -> Sequence[RunInfo]:
        self._unlock()
        recent = f"coalesce((SELECT max(run) FROM terms WHERE term = 0), 0) - {_OVERTAKEN}"
        is_noted = "EXISTS (SELECT 1 FROM terms WHERE term = 0 AND run = number)"
        query = f"{self._select(f'number > {recent} AND NOT {is_noted}')} ORDER BY number"
        return [*map(self._info, self._rows(f"{query} LIMIT %(limit)s", {"limit": limit}))]

    def add_terms(self, terms: Mapping[int, Collection[str]]) -> None:
        self._update_many(
            f"""INSERT INTO terms SELECT CAST(value AS bigint), number FROM runs, {self._TERMS}
            WHERE number = %(number)s ON CONFLICT DO NOTHING""",
            [
                {"number": number, "terms": json.dumps([0, *map(self._hash, its)])}
                for number, its in terms.items()
            ],
        )

    def _hash(self, term: str) -> int:
        salt, text = self._key.salt if self._key else b"", term.encode(errors="surrogatepass")
        return int.from_bytes(hashlib.blake2b(text, key=salt, digest_size=6).digest(), signed=True)

    def set_tags(self, run: RunInfo, tags: Sequence[str]) -> bool:
        change = """UPDATE runs SET tags = %(tags)s
            WHERE number = %(number)s AND coalesce(tags, '') = %(old)s"""
        values = {"number": run.number, "tags": "\n".join(tags), "old": "\n".join(run.tags)}
        return self._update(change, values)

    def counts(self) -> Sequence[tuple[str, Status, int]]:
        query = "SELECT served, status, count(*) FROM runs WHERE served IS NOT NULL GROUP BY 1, 2"
        return self._rows(query, {}, patient=False)

    def _rarest_first(self, terms: Collection[str]) -> Sequence[int]:
        some = f"SELECT 1 FROM terms WHERE term = %(term)s LIMIT {_COMMON}"
        query = f"SELECT count(*) FROM ({some}) AS few"
        return sorted({*map(self._hash, terms)}, key=lambda t: self._rows(query, {"term": t}))

    def _number_near(self, moment: float, *, is_after: bool) -> int | None:
        """The first number of the runs from `moment` on, or else the last of those before it."""
        end, side, order = ("min", ">=", "") if is_after else ("max", "<", "DESC")
        near = f"SELECT number FROM runs WHERE created {side} %(moment)s ORDER BY created {order}"
        query = f"SELECT {end}(number) FROM ({near} LIMIT {_DISORDER}) AS near"
        [(number,)] = self._rows(query, {"moment": moment})
        return None if number is None else int(number)

    def list(self, **filters: Unpack[Filters]) -> list[RunInfo]:
        self._unlock()
        values: Values = {name: value for name, value in filters.items() if value is not None}
        terms = self._rarest_first(filters.get("terms", ()))
        equal = [column for column in _EQUAL if column in values]
        leading = [] if terms or filters.get("stuck") else equal[:1]
        tests = [self._LEADING_FILTER.format(column) for column in leading]
        # The || keeps the query off a column's own index.
        plain = "{0} = %({0})s" if leading else "{0} || '' = %({0})s"
        tests += [plain.format(column) for column in equal[len(leading) :]]
        source, number = "runs", "number"
        if terms:
            source, number = "terms AS found CROSS JOIN runs", "found.run"
            tests.append("found.term = %(term0)s AND number = found.run")
            has = "EXISTS (SELECT 1 FROM terms WHERE term = %(term{})s AND run = found.run)"
            tests += map(has.format, range(1, len(terms)))
            values |= {f"term{place}": term for place, term in enumerate(terms)}
        if prefix := filters.get("prefix"):  # as a range, which the index of ids serves
            tests.append("run_id >= %(prefix)s AND run_id < %(after)s")
            values["after"] = prefix + chr(0x10FFFF)
        if part := filters.get("id_part"):
            tests.append("lower(run_id) LIKE %(pattern)s ESCAPE '!'")
            values["pattern"] = f"%{re.sub('[!%_]', lambda m: f'!{m[0]}', lowered(part))}%"
        if "since" in values:
            tests.append(f"created + 0 >= %(since)s AND {number} >= %(first)s")
            values["first"] = self._number_near(values["since"], is_after=True)
        if "until" in values:
            tests.append(f"created + 0 < %(until)s AND {number} <= %(last)s")
            values["last"] = self._number_near(values["until"], is_after=False)
        if None in values.values():  # no run is that old, or that new
            return []
        tests += ["parent || '' IS NULL"] * filters.get("top", False)
        tests += ["problem IS NOT NULL"] * filters.get("stuck", False)
        tests += [f"{number} < %(before)s"] * ("before" in values)
        is_falling = not filters.get("oldest_first")
        order = ", ".join(column + " DESC" * is_falling for column in [*leading, number])
        query = f"{self._select(' AND '.join(tests) or 'true', source)} ORDER BY {order}"
        query += " LIMIT %(limit)s" * ("limit" in values)
        # A page for each name, merged here: given all names, a database would sort all their runs.
        names = set(values.get("served", [None]))
        rows = (row for name in names for row in self._rows(query, values | {"served": name}))
        runs = sorted(map(self._info, rows), key=lambda run: run.number, reverse=is_falling)
        return runs[: filters.get("limit")]


def lowered(text: str) -> str:
    """As SQL's `lower` gives an id: only ASCII letters change."""
    return re.sub("[A-Z]+", lambda letters: letters[0].lower(), text)
