"""A memory's messages in a database, which is a journal: they are rows among its facts."""

import os
import re
from collections.abc import Sequence
from typing import Any, Self

from pydantic import TypeAdapter

from treadle.journal import open_journal
from treadle.models.messages import ChatMessage


class StoredMessages:
    """One session's. Each addition is a row, so that two processes lose none of each other's."""

    def __init__(self, address: str, table: str, session_id: str) -> None:
        self._journal = open_journal(re.sub(r"^(\w+)\+\w+://", r"\1://", address))  # less a driver
        self._owner = f"\t{table}\t{session_id}"  # no caller has such a name
        self._form = TypeAdapter(list[ChatMessage])
        self._read: dict[str, list[ChatMessage]] = {}

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def read(self) -> list[ChatMessage]:
        with self._journal.hold():
            rows = self._journal.facts(self._owner)
        self._read = {
            id_: self._read.get(id_) or self._form.validate_json(data) for id_, data in rows
        }
        return [message for row in self._read.values() for message in row]

    def add(self, messages: Sequence[ChatMessage], *, replacing: bool = False) -> None:
        """Old rows go last, so that a crash may repeat messages but loses none."""
        with self._journal.hold():
            old = self._journal.facts(self._owner) if replacing else []
            if messages:
                data = self._form.dump_json(list(messages))
                self._journal.set_fact(self._owner, os.urandom(8).hex(), data)
            for id_, _ in old:
                self._journal.set_fact(self._owner, id_, None)
            self._journal.sync().result()
