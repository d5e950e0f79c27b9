"""A memory's messages in a database, which is a journal.

They are rows of its table of callers' facts, under names that no caller has, so that encryption and
backups cover them.
"""

import json
import os
import re
from collections.abc import Sequence
from typing import Any, Self

from treadle.journal import open_journal
from treadle.models.messages import ChatMessage


class StoredMessages:
    """The messages of one session. Each addition is a row, so that two processes lose none."""

    def __init__(self, address: str, table: str, session_id: str) -> None:
        self._journal = open_journal(re.sub(r"^(\w+)\+\w+://", r"\1://", address))  # less a driver
        self._messages = f"\t{table}\t{session_id}"
        self._progress = f"\t{self._messages}"
        self._read: dict[str, list[ChatMessage]] = {}

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def read(self) -> tuple[list[ChatMessage], dict[str, Any]]:
        """The messages, and the last that was noted of how far the blocks have come."""
        with self._journal.hold():
            rows, noted = self._journal.facts(self._messages), self._journal.facts(self._progress)
        self._read = {
            id_: self._read.get(id_) or [ChatMessage(**each) for each in json.loads(data)]
            for id_, data in rows
        }
        messages = [message for row in self._read.values() for message in row]
        return messages, json.loads(noted[-1][1]) if noted else {}

    def add(self, messages: Sequence[ChatMessage], *, replacing: bool = False) -> None:
        plain = [message.model_dump(mode="json", fallback=repr) for message in messages]
        if replacing:
            self.note({})
        self._write(self._messages, plain, replacing=replacing)

    def note(self, progress: dict[str, Any]) -> None:
        self._write(self._progress, progress, replacing=True)

    def _write(self, owner: str, value: object, *, replacing: bool) -> None:
        """Old rows go last, so that a crash may repeat messages but loses none."""
        with self._journal.hold():
            old = self._journal.facts(owner) if replacing else []
            if value:
                self._journal.set_fact(owner, os.urandom(8).hex(), json.dumps(value).encode())
            for id_, _ in old:
                self._journal.set_fact(owner, id_, None)
            self._journal.sync().result()
