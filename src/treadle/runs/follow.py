"""A run's stream, read from any process: stored events from the journal, live ones as published.

A reader holds little however slow it is, and loses no text however late. It reads the journal a
page at a time, and drops the live events for which it has no room. It asks for the missed part of a
reply again, or takes it from the reply's stored end. If it hears nothing, it looks now and then.
"""

import asyncio
import json
from collections import deque
from collections.abc import AsyncGenerator, Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, NamedTuple
from zlib import crc32

from treadle.journal.family import descendants
from treadle.journal.protocol import Journal, RunInfo, UnknownRunError
from treadle.runs.questions import open_questions
from treadle.runs.serving.relay import asking, shown
from treadle.support.concurrency import in_thread, on_loop
from treadle.workflow.core import plain
from treadle.workflow.core.commits import StoredStream, read_commits
from treadle.workflow.core.records import CallBegan, CallEnded, EventStreamed, Record
from treadle.workflow.core.work import text_of
from treadle.workflow.effects.questions import is_question_id

_POLL_SECONDS, _SOON_SECONDS = 0.5, 0.01
_PAGE = 100_000  # bytes of stored events, and again of live ones, that a reader holds
_PIECE = 50_000  # characters of a reply in one event
_CHILDREN_POLLED = 50


class Streamed(NamedTuple):
    """An event. A live one has the `number` of the last stored one. A `child`'s has its numbers."""

    number: int
    type: str
    data: dict[str, Any]
    is_stored: bool
    child: RunInfo | None = None


class _ChildEnded(NamedTuple):
    number: int
    run_id: str


class _Reader:
    """The stored events of one run after the first `after`, and how far its reply has been read."""

    def __init__(self, journal: Journal, run_id: str, after: int, child: RunInfo | None) -> None:
        self._journal, self.run_id, self.after, self.child = journal, run_id, after, child
        self.stream, self.unread = StoredStream(), deque[Streamed | _ChildEnded]()
        self._commits, self._count, self._records = 0, 8, 0
        self.has_children = self.has_more = False
        self.reply, self.length, self.checksum, self.asked_from = "", 0, 0, -1

    def read_page(self) -> None:
        """Read on in the journal, until `unread` is full."""
        commits = self._journal.tail(self.run_id, self._commits, self._count)
        self.has_more, room = len(commits) == self._count, _PAGE
        if commits:
            self._count = min(max(_PAGE * len(commits) // sum(map(len, commits)), 1), 1000)
        for commit in read_commits(commits):
            for record in commit.records[self._records :]:
                if room < 0:
                    self.has_more = True
                    return
                self._records += 1
                room -= self._take(record)
            self._commits, self._records = self._commits + 1, 0
        if self.stream.ending and not self.has_more and self.stream.number > self.after:
            last = self.unread[-1].number if self.unread else 0
            if last < self.stream.number and not self.child:
                ending = shown(plain.read(self.stream.ending), None)
                self.unread.append(Streamed(self.stream.number, *ending, True))

    def _take(self, record: Record) -> int:
        self.stream.count(record)
        number = self.stream.number
        if type(record) is EventStreamed and number > self.after:
            event = shown(plain.read(record.event), record.question_id)
            self.unread.append(Streamed(number, *event, True, self.child))
            return len(text_of(record.event)) + 500
        if type(record) is CallBegan and record.kind == "child":
            self.has_children = True
        elif type(record) is CallEnded and self.has_children and number >= self.after:
            text = text_of(record.result or "")
            if len(text) < 2000 and text.startswith('"'):
                self.unread.append(_ChildEnded(number, json.loads(text)))  # if it is a child's id
                return 500
        return 0

    def piece(self, agent: str, text: str) -> Streamed:
        """The next piece of the reply, as an event."""
        data = {"delta": text, "offset": self.length, "current_agent_name": agent}
        self.length += len(text)
        self.checksum = crc32(text.encode(errors="surrogatepass"), self.checksum)
        return Streamed(self.after, "AgentStream", data, False, self.child)

    def ask_for_the_rest(self) -> None:
        if self.asked_from != self.length:
            self.asked_from = self.length
            self._journal.publish(asking(self.run_id), b"%d" % self.length)

    def new_reply(self, id_: str = "") -> None:
        self.reply, self.length, self.checksum, self.asked_from = id_, 0, 0, -1


class _Follower:
    """One reader of a run and, if it wants them, of its children."""

    def __init__(
        self, journal: Journal, run_id: str, after: int, children: bool, silent: Collection[str]
    ) -> None:
        self._journal, self._wants_children, self._silent = journal, children, silent
        self.top = _Reader(journal, run_id, after, None)
        self._open: dict[str, _Reader] = {}
        self._ended: set[str] = set()

    async def stored(
        self, reader: _Reader, upto: float = inf, until_child: str | None = None
    ) -> AsyncGenerator[Streamed, None]:
        """A run's stored events up to a number, with each child's before what followed its end."""
        has_looked = False
        while True:
            if not reader.unread:
                if (has_looked and not reader.has_more) or reader.after >= upto:
                    return
                await in_thread(reader.read_page)
                has_looked = True
                continue
            first = reader.unread[0]
            if first.number > upto or (
                isinstance(first, _ChildEnded) and first.run_id == until_child
            ):
                return
            reader.unread.popleft()
            if isinstance(first, Streamed):
                for piece in self._rest_of_reply(reader, first):
                    yield piece
                reader.after = first.number
                yield first
            elif child := await self._reader_of(first.run_id, reader.run_id):
                async for event in self.stored(child):
                    yield event
                self._ended.add(self._open.pop(first.run_id).run_id)

    def _rest_of_reply(self, reader: _Reader, event: Streamed) -> Iterator[Streamed]:
        agent = event.data.get("current_agent_name", "")
        if event.type != "AgentOutput" or agent in self._silent:
            return
        text = "\n".join(b["text"] for b in event.data["response"]["blocks"] if "text" in b)
        read = text[: reader.length].encode(errors="surrogatepass")
        if crc32(read) == reader.checksum:  # or it streamed something else, such as its thoughts
            for at in range(reader.length, len(text), _PIECE):
                yield reader.piece(agent, text[at : at + _PIECE])
        reader.new_reply()

    async def _reader_of(self, run_id: str, parent: str | None = None) -> _Reader | None:
        if not self._wants_children or run_id in self._ended:
            return None
        if run_id not in self._open:
            try:
                child = await in_thread(self._journal.info, run_id)
            except UnknownRunError:
                return None
            if parent not in (None, child.parent):
                return None
            self._open[run_id] = _Reader(self._journal, run_id, 0, child)
        return self._open[run_id]

    async def heard(self, run_id: str, number: int, *live: Any) -> AsyncGenerator[Streamed, None]:
        """What a published message brings."""
        reader: _Reader | None = self.top
        if run_id != self.top.run_id:
            is_new = run_id not in self._open
            if (reader := await self._reader_of(run_id)) and is_new:
                async for event in self.stored(self.top, until_child=run_id):
                    yield event
        if reader is None or run_id in self._ended:
            return
        async for event in self.stored(reader, number):
            yield event
        if live and number >= reader.after:
            name, data = live
            if name != "AgentStream" or "reply" not in data:
                data |= {"offset": reader.length} if name == "AgentStream" else {}
                yield Streamed(number, name, data, False, reader.child)
                return
            if data["reply"] != reader.reply:
                reader.new_reply(data["reply"])
            if data["offset"] > reader.length:
                reader.ask_for_the_rest()
            while data["offset"] <= reader.length < data["offset"] + len(data["delta"]):
                text = data["delta"][reader.length - data["offset"] :][:_PIECE]
                yield reader.piece(data["current_agent_name"], text)

    async def looked_up(self) -> AsyncGenerator[Streamed, None]:
        """All that is stored, the open children's too."""
        async for event in self.stored(self.top):
            yield event
        if self._wants_children and self.top.has_children:
            below = await in_thread(descendants, self._journal, self.top.run_id, unfinished=True)
            for child in below[:_CHILDREN_POLLED]:
                if reader := await self._reader_of(child.run_id):
                    async for event in self.stored(reader):
                        yield event

    def ask_for_replies(self) -> None:
        """A model that pauses sends no next piece, which would show that some were missed."""
        for reader in (self.top, *self._open.values()):
            if not reader.reply:
                reader.ask_for_the_rest()

    def asked_below(self) -> list[Streamed]:
        """The open questions of the run's descendants, which its own records don't hold."""
        return [
            Streamed(self.top.after, *shown(question.event, question.id), False)
            for child in reversed(self._journal.list(parent=self.top.run_id))
            if child.status in ("running", "waiting")
            for question in open_questions(self._journal, child.run_id)
            if question.event is not None and not question.is_answered
        ]


class _Inbox:
    """The published messages that a reader has yet to take. Past a size, more are dropped."""

    def __init__(self) -> None:
        self.messages, self._size, self._news = deque[bytes](), 0, asyncio.Event()
        self.has_dropped = False

    def put(self, message: bytes) -> None:
        if self._size > _PAGE:
            self.has_dropped = True
            return
        self.messages.append(message)
        self._size += len(message) + 50
        self._news.set()

    async def take(self, seconds: float) -> list[Any] | None:
        if not self.messages:
            self._news.clear()
            with suppress(TimeoutError):
                async with asyncio.timeout(0 if self.has_dropped else seconds):
                    await self._news.wait()
            self.has_dropped = False
        if not self.messages:
            return None
        self._size -= len(message := self.messages.popleft()) + 50
        return parsed if (parsed := json.loads(message))[0] else None


async def follow(
    journal: Journal,
    run_id: str,
    after: int = 0,
    *,
    children: bool = False,
    is_discreet: bool = False,
    silent: Collection[str] = (),
    until: Callable[[], bool] | None = None,
) -> AsyncGenerator[Streamed, None]:
    """A run's events after its first `after` stored ones, wherever it is driven, to its end.

    With `children`, theirs come too. Their open questions come anyway, unless the run
    `is_discreet`. The agents named in `silent` stream no text. It stops early once all is read and
    `until`, which may block, is true.
    """
    follower = _Follower(journal, run_id, after, children and not is_discreet, silent)
    inbox, asked, top = _Inbox(), set[str](), follower.top
    message: list[Any] | None = None
    looked, pause = None, _POLL_SECONDS

    def is_to_show(event: Streamed) -> bool:
        nonlocal pause
        if not is_question_id(question := event.data.get("question_id")):
            return True
        pause = _SOON_SECONDS  # the run is about to wait
        is_new = question not in asked
        asked.add(str(question))
        return is_new and (event.is_stored or not is_discreet)

    with journal.subscribe(run_id, partial(on_loop, asyncio.get_running_loop(), inbox.put)):
        while True:
            is_over = message is None and until is not None and await in_thread(until)
            async for event in follower.heard(*message) if message else follower.looked_up():
                if is_to_show(event):
                    yield event
            if top.stream.ending and not (top.unread or top.has_more):
                return
            if message is None and top.has_children and not is_discreet:
                run = await in_thread(journal.info, run_id)
                if looked != (looked := (run.updated, run.due, run.letters)):
                    for event in filter(is_to_show, await in_thread(follower.asked_below)):
                        yield event
            if is_over:
                return
            if not (message := await inbox.take(pause)):
                follower.ask_for_replies()
            pause = pause if message else min(2 * pause, _POLL_SECONDS)
