"""The CSV files and sheets of an index, as tables for one read-only SQL query at a time."""

import os
import pickle
import re
import subprocess
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from difflib import get_close_matches
from hashlib import sha256
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from treadle.retrieval.citations.cite import checked_sources
from treadle.retrieval.citations.passages import Passage
from treadle.retrieval.indexes.base import BaseIndex, ingester_of
from treadle.retrieval.nodes import NodeWithScore
from treadle.retrieval.readers import kinds
from treadle.retrieval.readers.content import true_reader
from treadle.retrieval.readers.parts import UnreadableFile
from treadle.retrieval.readers.sheets.separated import Rows, csv_rows
from treadle.retrieval.readers.sheets.workbooks import sheets_of
from treadle.retrieval.readers.source_file import File
from treadle.retrieval.stores.base import FileState
from treadle.retrieval.tables import exact_sql
from treadle.retrieval.tables.schema import schema
from treadle.retrieval.tables.sql_text import Query, sql_name
from treadle.retrieval.tables.table_data import TableData, load
from treadle.support.errors import InputError

MAX_TABLES = 8  # in one query, and kept loaded
_SHOWN_ROWS, _SHOWN_COLUMNS, _SHOWN_CHARACTERS = 10, 12, 100
# A synced file's hash: of its path and content, then its encoding if the user named one.
_HASH = re.compile(r"(?P<digest>\w{64})(?:-(?P<encoding>.+)-(?P<errors>\w+)|(?P<reader>-\w+))? \S*")

_loaded: dict[tuple[str, int], TableData] = {}  # the most lately used last
_loading = threading.Lock()


@dataclass(frozen=True)
class Table:
    """A CSV `file`, or a `sheet` of a workbook, and its `name` in SQL."""

    name: str
    file: str
    sheet: str | None = None
    _document: str = field(default="", repr=False)
    _path: str = field(default="", repr=False)
    _number: int = field(default=0, repr=False)  # among the workbook's sheets with text

    @property
    def source(self) -> str:
        """The file, with the sheet if it has several."""
        return self.file if self.sheet is None else f"{self.file}, sheet {self.sheet}"


@dataclass(frozen=True)
class QueryResult:
    """The `columns` and `rows` that `sql` gave from `tables`. A number is an int or a Decimal.

    `notes` name the rows and cells that were left out, such as a totals row.
    """

    sql: str
    columns: list[str]
    rows: list[tuple[Any, ...]]
    tables: list[Table]
    notes: list[str]

    @property
    def is_empty(self) -> bool:
        """Whether nothing matched. A sum of no rows is empty, and a count of them is 0."""
        return all(cell is None for row in self.rows for cell in row)

    @property
    def text(self) -> str:
        """The one value, or a line for each of the first rows; and then the notes."""
        if self.is_empty:
            lines = ["No rows match, or their cells are empty."]
        elif len(self.rows) == len(self.columns) == 1:
            lines = [_shown(self.rows[0][0])]
        else:
            names = self.columns[:_SHOWN_COLUMNS]
            lines = [
                "; ".join(f"{name}: {_shown(cell)}" for name, cell in zip(names, row, strict=False))
                + "; …" * (len(row) > len(names))
                for row in self.rows[:_SHOWN_ROWS]
            ]
            if len(self.rows) > _SHOWN_ROWS:
                lines.append(f"… {len(self.rows):,} rows in all")
        return "\n".join(lines + self.notes)


class Tables:
    """The CSV files and workbook sheets that `index` has synced, to be queried exactly in SQL.

    A table is read from its file when first needed. A query may take `timeout` seconds.
    """

    def __init__(self, index: BaseIndex, *, timeout: float = 30) -> None:
        if not isinstance(index, BaseIndex):
            raise InputError(f"Tables takes an index, not a {type(index).__name__}.")
        if not (isinstance(timeout, int | float) and 0 < timeout <= 86_400):
            raise InputError(f"timeout is a number of seconds up to a day, not {timeout!r:.40}.")
        self._store, self._timeout = ingester_of(index).store, timeout
        self._listed: tuple[dict[str, FileState], list[Table]] = {}, []

    def among(self, hits: Iterable[NodeWithScore | Passage]) -> list[Table]:
        """The tables that hits or their passages come from, in their order. No file is opened."""
        found: list[Table] = []
        for hit in checked_sources(hits, NodeWithScore | Passage):
            file = hit.file if isinstance(hit, Passage) else str(hit.metadata.get("file"))
            own = [t for t in self._list()[1] if t.file == file] if _is_table(file) else []
            if isinstance(hit, Passage):  # its topic begins with its sheet's name, if that has one
                found += [t for t in own if f"{hit.topic}, ".startswith(f"{t.sheet}, ")] or own
            else:
                found += [table for table in own if table._document == hit.node.ref_doc_id]
        return list(dict.fromkeys(found))

    def describe(self, tables: Iterable[Table] | None = None, question: str = "") -> str:
        """The names, types and some values of the columns of `tables`, or of all, for a prompt.

        Values that `question` mentions are among them.
        """
        files, listed = self._list()
        chosen = listed if tables is None else list(tables)
        for table in chosen:
            if table not in listed:
                raise InputError(f"{table!r:.80} is no table of this index. `among` gives them.")
        return "\n\n".join(schema(t.name, _data(t, files[t.file]), question) for t in chosen)

    def query(self, sql: str) -> QueryResult:
        """Run one SELECT, in SQLite's dialect, with decimal arithmetic and case ignored.

        The result has `columns`, `rows`, `is_empty`, a short `text`, the `sql`, the `tables` that
        were read, and `notes`. An `InputError` says what to change in the query or the file.
        """
        query, (files, listed) = Query(sql), self._list()
        named = [table for table in listed if table.name in query.sources]
        if not named or len(named) > MAX_TABLES:
            names = [table.name for table in listed]
            near = get_close_matches(min(query.sources, default=""), names, MAX_TABLES, 0)
            raise InputError(
                f"A query reads from 1 to {MAX_TABLES} of these tables: {', '.join(near)}."
                if listed
                else "The index has no tables. Sync a folder with CSV files or workbooks."
            )
        data = {table: _data(table, files[table.file]) for table in named}
        columns = [(table, column) for table in named for column in data[table].columns]
        doubts = {
            (table.name, column.name): f"Can't use {column.name} of {table.source}: {column.doubt}"
            for table, column in columns
            if column.doubt
        }
        held = {column.name: column.kind for _, column in columns}
        held |= {column.name: "text" for _, column in columns if held[column.name] != column.kind}
        images = {table.name: data[table].image for table in named}
        outcome = self._run(*query.rewritten(held), images, doubts)
        if isinstance(outcome, str):
            if unknown := re.search(r"no such column: (.*)\.", outcome):
                near = get_close_matches(unknown[1].lower(), list(held), 12, 0)
                outcome += f" Text goes in 'single quotes'. Columns: {', '.join(near)}."
            raise InputError(outcome)
        names, rows, read = outcome
        tables = [table for table in named if any(name == table.name for name, _ in read)]
        notes = [data[table].note for table in tables]
        if both := query.with_ties_broken():
            first, last = (self._run(*each.rewritten(held), images, doubts) for each in both)
            if Counter(first[1]) != Counter(last[1]):
                notes.append("There is a tie: the limit leaves out rows that rank as high.")
        notes += [column.note for table, column in columns if (table.name, column.name) in read]
        return QueryResult(query.sql, names, rows, tables, list(filter(None, notes)))

    def _run(self, *request: object) -> Any:
        started = time.monotonic()
        done = subprocess.run(
            [sys.executable, "-I", "-S", exact_sql.__file__, str(self._timeout)],
            input=pickle.dumps(request),
            capture_output=True,
        )
        if not done.returncode:
            return pickle.loads(done.stdout)
        if time.monotonic() - started >= self._timeout:
            return f"The query takes over {self._timeout:g} seconds. Write a simpler one."
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return f"The query's process ended with code {done.returncode}. {cause:.200}"

    def _list(self) -> tuple[dict[str, FileState], list[Table]]:
        """The synced files that hold tables, and those tables."""
        synced = sorted(self._store.files().items())
        files = {name: state for name, state in synced if _is_table(name) and state.is_read}
        if files != self._listed[0]:
            chunks = self._store.documents()
            tables: dict[str, Table] = {}
            for file in files:
                own = set(self._store.file_documents(file))
                documents = [id_ for id_ in chunks if id_ in own] if len(own) > 1 else list(own)
                is_workbook = kinds.builtin_reader(file) == kinds.WORKBOOK
                for number, id_ in enumerate(documents):
                    for node in self._store.get_nodes(chunks.get(id_, [])[:1]).values():
                        stem, title = PurePath(file).stem, str(node.metadata.get("title"))
                        sheet = None
                        if is_workbook and len(own) > 1:
                            sheet = str(number + 1) if title == stem else title
                        name = sql_name(_label(stem, sheet), "table", tables)
                        path = str(node.metadata.get("file_path"))
                        tables[name] = Table(name, file, sheet, id_, path, number)
            self._listed = files, list(tables.values())
        return self._listed


def _is_table(file: str) -> bool:
    return kinds.builtin_reader(file) in (kinds.CSV, kinds.WORKBOOK)


def _label(stem: str, sheet: str | None) -> str:
    if sheet is None:
        return stem
    is_repeated = f"{sql_name(sheet, 'table', ())}_".startswith(f"{sql_name(stem, 'table', ())}_")
    return sheet if is_repeated else f"{stem:.24} {sheet}"


def _data(table: Table, state: FileState) -> TableData:
    """The table, if its file is still the one that was synced. So no stored path opens another."""
    path, synced = Path(table._path), _HASH.fullmatch(state.hash)
    try:
        if not os.path.isfile(path):  # noqa: PTH113 (Path's raises on some names)
            raise UnreadableFile("is no longer where it was synced from; sync its folder again")
        content = File(path, table.file, is_named=True).read_bytes()
        digest = sha256(os.fsencode(path))
        digest.update(content)
        if not synced or digest.hexdigest() != synced["digest"]:
            raise UnreadableFile("has changed since it was synced; sync its folder again")
        key = state.hash.rpartition(" ")[0], table._number
        with _loading:
            _loaded[key] = data = _loaded.pop(key, None) or _read(table, content, synced)
            if len(_loaded) > MAX_TABLES:
                del _loaded[next(iter(_loaded))]
        return data
    except UnreadableFile as error:
        raise InputError(f"Can't query {table.source}, which {error}.") from error


def _read(table: Table, content: bytes, synced: re.Match[str]) -> TableData:
    from treadle.retrieval.readers.text import decode

    if synced["reader"]:
        raise UnreadableFile("was synced with a reader of your own; sync it without one")
    reader = true_reader(kinds.builtin_reader(table.file) or kinds.CSV, content)
    if reader == kinds.WORKBOOK:
        filled = (sheet for sheet in sheets_of(content) if not sheet.is_empty)
        sheet = next(islice(filled, table._number, None), None)
        return load(sheet.filled() if sheet else [], point=".", is_sheet=True)
    if reader != kinds.CSV:
        raise UnreadableFile("is not the workbook that its name says; save it as .xlsx or .csv")
    encoding = synced["encoding"] if synced["encoding"] != "None" else None
    text = decode(content, encoding, synced["errors"] or "replace")
    rows, delimiter = csv_rows(text + "\n\n")
    return load(_closed(rows), point="." if delimiter == "," else None, is_sheet=False)


def _closed(rows: Rows) -> Rows:
    """The rows of a text that ends in an empty line, which an open quote would swallow."""
    number, row = 0, list[str]()
    for number, row in enumerate(rows, 1):  # noqa: B007
        yield row
    if row:
        raise UnreadableFile(f"has a quote in row {number} that is never closed; close it")


def _shown(cell: object) -> str:
    if isinstance(cell, Decimal):
        _, digits, exponent = cell.as_tuple()
        is_endless = len(digits) > 14 and int(exponent) < -8  # as most quotients are
        return f"{cell:.{max(4, 3 - cell.adjusted())}f}" if is_endless else f"{cell:f}"
    text = "empty" if cell is None else str(cell)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"
