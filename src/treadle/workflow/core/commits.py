"""Commits: records as a journal stores them, several at a time. This is their one reader.

A commit is the JSON list `[time, spent, records]`: the time of day, and how much of its timeout the
run has used, in milliseconds. A session's are compressed with zlib, since it is kept for long and
each of its turns holds its texts several times.
"""

import json
import time
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from treadle.journal import codec
from treadle.workflow.core.records import (
    KINDS,
    EventSent,
    EventStreamed,
    Output,
    Record,
    RunEnded,
    RunLoaded,
    RunReopened,
    StepFinished,
)
from treadle.workflow.core.work import Payload, text_of

_NAMES = {kind: name for name, kind in KINDS.items()}
_to_json = codec.json_writer(default=text_of)

_COMMON = Path(__file__).with_name("commits.dict").read_bytes()
"""zlib's preset dictionary: what most turns repeat. Stored data needs it, so it never changes."""


class Commit(NamedTuple):
    time: int
    spent: int
    records: list[Record]


def to_bytes(data: Any) -> bytes:
    """JSON in which each payload is its text."""
    return _to_json(data).encode(errors="surrogatepass")


def commit_of(records: Iterable[Record], spent: float = 0.0) -> bytes:
    rows = [(_NAMES[type(record)], *record) for record in records]
    return to_bytes([int(time.time() * 1000), int(spent * 1000), rows])


def compressed(data: bytes) -> bytes:
    if len(data) < 100:
        return data
    packer = zlib.compressobj(3, zdict=_COMMON)
    return packer.compress(data) + packer.flush()


def expanded(data: bytes) -> bytes:
    return data if data[:1] == b"[" else zlib.decompressobj(zdict=_COMMON).decompress(data)


def read_commits(commits: Iterable[bytes]) -> Iterator[Commit]:
    for commit in commits:
        moment, spent, rows = json.loads(expanded(commit))
        yield Commit(moment, spent, [_record(*row) for row in rows])


def records_in(commits: Iterable[bytes]) -> Iterator[Record]:
    return (record for commit in read_commits(commits) for record in commit.records)


def _record(name: str, *fields: Any) -> Record:
    record = KINDS[name](*fields)
    if type(record) is StepFinished:
        record.outputs[:] = [Output(*output) for output in record.outputs]
    elif type(record) is EventSent:
        return record._replace(output=Output(*record.output))
    return record


class StoredStream:
    """Numbers the events of a run's stream, as its commits are read from the first on."""

    def __init__(self) -> None:
        self.number = 0
        self.ending: Payload | None = None
        """The event that ended the run, unless it has since been reopened."""

    def read(self, commits: Iterable[bytes]) -> Iterator[tuple[int, EventStreamed]]:
        for record in records_in(commits):
            self.count(record)
            if type(record) is EventStreamed:
                yield self.number, record

    def count(self, record: Record) -> None:
        match record:
            case RunLoaded():
                self.number = record.snapshot["streamed"]
            case EventStreamed():
                self.number += 1
            case RunEnded():
                self.number, self.ending = self.number + 1, record.ending
            case RunReopened():
                self.ending = None
