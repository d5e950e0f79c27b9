"""Runs one query in a process of its own, where its time and memory can be limited.

SQLite computes in binary floats, so sums and operators are replaced by decimal ones. A number is
stored as the float whose shortest spelling is its value, which SQLite compares and sorts rightly.
This file is run as a script, and imports nothing of treadle's, so that it starts quickly.
"""

import faulthandler
import pickle
import re
import sqlite3
import sys
from collections.abc import Callable
from decimal import ROUND_HALF_UP, Context, Decimal, DecimalException, setcontext
from functools import lru_cache, partial
from typing import Any

MAX_ROWS, MAX_RESULT_CHARACTERS, MAX_CELL_BYTES = 1000, 1_000_000, 1_000_000
MAX_MEMORY_BYTES = 500_000_000  # beyond twice the tables' own
OPERATORS = {"+": "_add", "-": "_subtract", "*": "_multiply", "/": "_divide", "%": "_remainder"}
LONG = 10**13  # from here on, a float may lose the cents

Cell = int | float | str | None

_FUNCTIONS = """
    abs avg ceil ceiling coalesce concat count cume_dist current_date date datetime dense_rank
    first_value floor format glob group_concat ifnull iif instr julianday lag last_value lead length
    like ln log log10 lower ltrim max median min nth_value ntile nullif percent_rank pow power
    printf rank replace round row_number rtrim sign sqrt strftime string_agg substr substring sum
    time total trim typeof unixepoch upper year month day _number
"""
_ALLOWED = {*_FUNCTIONS.split(), *OPERATORS.values()}
_DECIMAL_BYTES = 200  # Python's memory is outside SQLite's limit
_DATE = re.compile(r"(?P<year>\d{4})-(?P<month>\d\d)-(?P<day>\d\d)")
_PLAIN_NUMBER = re.compile(r"[-+]?\d{1,50}(\.\d{1,50})?")


class Refusal(Exception):
    """Why a query gives no result, in words for the one who wrote it."""


class _Numbers:
    """Converts between cells and decimals, and remembers long results that no float holds."""

    def __init__(self) -> None:
        self._long: dict[float, Decimal] = {}
        self.refusal = ""  # sqlite3 drops what a function raises

    def refuse(self, reason: str) -> Refusal:
        self.refusal = reason
        return Refusal(reason)

    def exact(self, cell: Any) -> Decimal:
        if type(cell) is float:
            return self._long.get(cell) or Decimal(repr(cell))
        if type(cell) is int or (type(cell) is str and _PLAIN_NUMBER.fullmatch(cell)):
            return Decimal(cell)
        raise self.refuse(
            f"{cell!r:.60} is not a number. Compute with number columns only; count rows with "
            "COUNT(*), and subtract dates with julianday()."
        )

    def stored(self, value: Decimal, is_total: bool = False) -> int | float:
        if abs(value) < 2**63 and value == (whole := int(value)):
            return whole
        near = float(value)
        if abs(near) >= LONG or (is_total and Decimal(repr(near)) != value):
            is_taken = self._long.setdefault(near, value) != value and abs(near) >= LONG
            if is_taken or len(self._long) * _DECIMAL_BYTES > MAX_MEMORY_BYTES:
                raise self.refuse("The query makes too many long numbers to keep them exact.")
        return near

    def date_part(self, part: str) -> Callable[[Cell], Cell]:
        def call(cell: Cell) -> Cell:
            if not (found := _DATE.match(str(cell))) and cell is not None:
                raise self.refuse(f"{cell!r:.60} is not a date.")
            return int(found[part]) if found else None

        return call

    def function(self, compute: Callable[..., Decimal]) -> Callable[..., Cell]:
        def call(*cells: Cell) -> Cell:
            try:
                return None if None in cells else self.stored(compute(*map(self.exact, cells)))
            except DecimalException as error:
                raise self.refuse("The query makes a number that is too large.") from error

        return call


class _Sum:
    """`SUM`, or `AVG`, as an aggregate and over a window."""

    def __init__(self, numbers: _Numbers, is_average: bool) -> None:
        self._numbers, self._is_average = numbers, is_average
        self._total, self._count = Decimal(), 0

    def step(self, cell: Cell) -> None:
        if cell is not None:
            self._total += self._numbers.exact(cell)
            self._count += 1

    def inverse(self, cell: Cell) -> None:
        if cell is not None:
            self._total -= self._numbers.exact(cell)
            self._count -= 1

    def value(self) -> Cell:
        if not self._count:
            return None
        if self._is_average:
            return self._numbers.stored(self._total / self._count)
        return self._numbers.stored(self._total, is_total=True)

    finalize = value


class _Median:
    def __init__(self, numbers: _Numbers) -> None:
        self._numbers = numbers
        self._values: list[Decimal] = []

    def step(self, cell: Cell) -> None:
        if cell is not None:
            if len(self._values) * _DECIMAL_BYTES > MAX_MEMORY_BYTES:
                raise self._numbers.refuse("The query takes the median of too many values.")
            self._values.append(self._numbers.exact(cell))

    def finalize(self) -> Cell:
        values, middle = sorted(self._values), len(self._values) // 2
        return self._numbers.stored((values[middle] + values[~middle]) / 2) if values else None


def compare_folded(left: str, right: str) -> int:
    """Orders text without regard to case, in any script. SQLite's NOCASE knows only ASCII."""
    left, right = left.casefold(), right.casefold()
    return (left > right) - (left < right)


def compare_digits(left: str, right: str) -> int:
    """Orders whole numbers that are kept as text, for their length or their leading zeros."""
    a, b = left.lstrip("0"), right.lstrip("0")
    return len(a) - len(b) or compare_folded(a, b) or len(left) - len(right)


def connect() -> sqlite3.Connection:
    """An empty database in memory, which knows the orders that tables' columns use."""
    db = sqlite3.connect(":memory:", isolation_level=None)
    db.create_collation("folded", compare_folded)
    db.create_collation("digits", compare_digits)
    return db


@lru_cache(maxsize=100)
def _like_pattern(pattern: str) -> re.Pattern[str]:
    first, *rest = (re.escape(part).replace("_", ".") for part in pattern.casefold().split("%"))
    middle = "".join(f"(?>.*?{part})" for part in rest[:-1])  # atomic, so that time stays linear
    return re.compile(first + middle + (f".*{rest[-1]}" if rest else ""), re.DOTALL)


def _like(pattern: Cell, cell: Cell) -> bool | None:
    if pattern is None or cell is None:
        return None
    return bool(_like_pattern(str(pattern)).fullmatch(str(cell).casefold()))


def _round(value: Decimal, places: Decimal | int = 0) -> Decimal:
    return value.quantize(Decimal(1).scaleb(-int(places)))


def _add_functions(db: Any, numbers: _Numbers) -> None:
    def dividing(compute: Callable[[Decimal, Decimal], Decimal]) -> Callable[..., Cell]:
        call = numbers.function(compute)

        def divide(left: Cell, right: Cell) -> Cell:
            if right == 0 and left is not None:
                raise numbers.refuse("The query divides by zero. Use NULLIF(divisor, 0).")
            return call(left, right)

        return divide

    functions: list[tuple[str, int, Callable[..., object]]] = [
        ("_add", 2, numbers.function(Decimal.__add__)),
        ("_subtract", 2, numbers.function(Decimal.__sub__)),
        ("_multiply", 2, numbers.function(Decimal.__mul__)),
        ("_divide", 2, dividing(Decimal.__truediv__)),
        ("_remainder", 2, dividing(Decimal.__mod__)),
        ("_number", 1, numbers.function(Decimal)),
        ("abs", 1, numbers.function(Decimal.copy_abs)),
        ("round", 1, numbers.function(_round)),
        ("round", 2, numbers.function(_round)),
        ("lower", 1, lambda cell: cell.lower() if isinstance(cell, str) else cell),
        ("upper", 1, lambda cell: cell.upper() if isinstance(cell, str) else cell),
    ]
    functions += [(part, 1, numbers.date_part(part)) for part in ("year", "month", "day")]
    for name, arguments, compute in functions:
        db.create_function(name, arguments, compute, deterministic=True)
    db.create_function("like", 2, _like, deterministic=True)
    for name in ("sum", "total", "avg"):
        db.create_window_function(name, 1, partial(_Sum, numbers, name == "avg"))
    db.create_aggregate("median", 1, partial(_Median, numbers))


def run(
    sql: str, exact_sql: str, images: dict[str, bytes], doubts: dict[tuple[str, str], str]
) -> tuple[list[str], list[tuple[Any, ...]], set[tuple[str, str]]]:
    """The columns' names and the rows, and each table and column that was read.

    `images` are serialized databases of one table each. A column with a doubt is not to be read.
    """
    db, numbers = connect(), _Numbers()
    read: set[tuple[str, str]] = set()

    def authorize(action: int, first: str | None, second: str | None, *_: object) -> int:
        if action == sqlite3.SQLITE_READ:
            read.add(column := (str(first).lower(), str(second)))
            refusal = doubts.get(column, "")
            if column[0].startswith(("sqlite_", "pragma_")):
                refusal = f"There is no table {first}."
        elif action == sqlite3.SQLITE_FUNCTION:
            refusal = "" if str(second).lower() in _ALLOWED else f"There is no function {second}."
        else:
            refusal = "" if action == sqlite3.SQLITE_SELECT else "Write a plain SELECT."
        numbers.refusal = numbers.refusal or refusal
        return sqlite3.SQLITE_DENY if refusal else sqlite3.SQLITE_OK

    try:
        memory = MAX_MEMORY_BYTES + 2 * sum(map(len, images.values()))
        db.executescript(f"PRAGMA hard_heap_limit = {memory}; PRAGMA temp_store = MEMORY")
        for at, image in enumerate(images.values()):
            db.execute(f"ATTACH ':memory:' AS _{at}")
            db.deserialize(image, name=f"_{at}")
        for at, name in enumerate(images):
            db.execute(f"ALTER TABLE _{at}._rows RENAME TO {name}")
        db.execute("PRAGMA query_only = ON")
        db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, MAX_CELL_BYTES)
        _add_functions(db, numbers)
        db.set_authorizer(authorize)
        names = [name for name, *_ in db.execute(f"SELECT * FROM ({sql}) LIMIT 0").description]
        rows: list[tuple[Any, ...]] = []
        size = 0
        for row in db.execute(exact_sql):
            rows.append(tuple(numbers.exact(c) if type(c) is float else c for c in row))
            size += sum(len(str(cell)) for cell in row)
            if len(rows) > MAX_ROWS or size > MAX_RESULT_CHARACTERS:
                raise Refusal(
                    f"The result has over {MAX_ROWS:,} rows or {MAX_RESULT_CHARACTERS:,} "
                    "characters. Use COUNT, SUM or LIMIT."
                )
    except MemoryError as error:
        raise Refusal("The query needs too much memory. Write a simpler one.") from error
    except sqlite3.Error as error:
        raise Refusal(numbers.refusal or f"The query failed: {error!s:.200}.") from error
    return names, rows, read


if __name__ == "__main__":
    setcontext(Context(prec=100, Emax=300, rounding=ROUND_HALF_UP))
    # This timer needs neither the interpreter's lock nor a living parent.
    faulthandler.dump_traceback_later(float(sys.argv[1]), exit=True)
    try:
        outcome: object = run(*pickle.load(sys.stdin.buffer))
    except Refusal as refusal:
        outcome = str(refusal)
    pickle.dump(outcome, sys.stdout.buffer)
