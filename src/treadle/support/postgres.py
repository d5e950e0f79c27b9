"""Reaching Postgres: its URLs, a few shared connections, and errors that never hold a password."""

import os
import re
import selectors
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote

from treadle.support.errors import InputError, MissingExtraError, TreadleError

if TYPE_CHECKING:
    import psycopg

    Connection = psycopg.Connection[tuple[Any, ...]]

_URL = re.compile(r"(\w+://)(?:([^:@/]*)(?::[^@/]*)?@)?([^?@]*)(?:\?(.*))?", re.S)
_DEFAULTS = {  # a peer that has gone silent is given up in about half a minute
    "fallback_application_name": "treadle",
    "connect_timeout": "10",
    "keepalives_idle": "10",
    "keepalives_interval": "5",
    "keepalives_count": "4",
    "tcp_user_timeout": "30000",
}
_ADVICE = {
    r"password": "Check the user, and give the password in the URL or in PGPASSWORD.",
    r'database ".*" does not exist': "Check its name, or make it with `createdb`.",
    r'role ".*" does not exist': "Check the user's name.",
    r"permission denied": "Grant that to this user, or connect as the database's owner.",
    r"read-only": "Give the primary's address, or try again once a failover has ended.",
    r"too many|connection slots": "Raise its max_connections, or run fewer processes.",
}


def is_postgres_url(spec: object) -> bool:
    return isinstance(spec, str) and spec.startswith(("postgresql://", "postgres://"))


def _masked(url: str) -> str:
    """The URL with no password in it. It still works where PGPASSWORD or ~/.pgpass has one."""
    if not (parts := _URL.fullmatch(url)):
        raise _malformed()
    scheme, user, place, query = parts.groups("")
    kept = [
        pair
        for pair in query.split("&")
        if pair and not re.search("password|secret|_key", unquote(pair.partition("=")[0]))
    ]
    return scheme + (f"{user}@" if user else "") + place + ("?" + "&".join(kept) if kept else "")


def _malformed() -> InputError:
    return InputError(  # nothing is quoted: any part of such a URL may be a part of its password
        "That Postgres URL can't be read. Write postgresql://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with only libpq's options after a ?, and with @ / % in a password as %40 %2F %25."
    )


class Pool:
    """Lends at most `size` autocommit connections, opened when needed, to any thread of any fork.

    psycopg's errors leave as `error`s, whose `__cause__` is the original. `prepare` is given each
    new connection before anything else is.

    A connection is made by the thread that needs it. psycopg-pool makes them in the background, so
    that a wrong password and an outage look alike, as a timeout, and it does not notice a fork.
    """

    def __init__(
        self,
        url: str,
        *,
        error: Callable[[str], TreadleError],
        size: int = 4,
        prepare: "Callable[[Connection], object] | None" = None,
    ) -> None:
        try:
            import psycopg
        except ImportError:
            raise MissingExtraError("cluster") from None
        self.name = _masked(url)
        try:
            given = psycopg.conninfo.conninfo_to_dict(url)
        except (psycopg.Error, UnicodeError):
            given = None
        if given is None or not re.fullmatch(r"[\d,]*", str(given.get("port", ""))):
            raise _malformed()
        self._options: dict[str, Any] = _DEFAULTS | given | {"client_encoding": "utf8"}
        self._error, self._size, self._prepare = error, size, prepare
        self._has_sessions = False
        self._idle: list[Connection] = []
        self._pid, self._room = os.getpid(), threading.Semaphore(size)
        weakref.finalize(self, _close, self._idle, self._pid)

    def connect(self) -> "Connection":
        """Open a connection outside the pool, as for LISTEN. It raises psycopg's own errors."""
        import psycopg

        db = psycopg.connect(autocommit=True, **self._options)
        try:
            if not self._has_sessions:
                self._require_sessions(db)
            if self._prepare:
                self._prepare(db)
        except BaseException:
            db.close()
            raise
        return db

    def _require_sessions(self, db: "Connection") -> None:
        """Refuse a transaction pooler, before it can pass our settings on to other clients."""
        import psycopg

        def backend(of: "Connection") -> object:
            [(pid,)] = of.execute("SELECT pg_backend_pid()", prepare=False)
            return pid

        if backend(db) != db.info.backend_pid:  # a pooler makes up the id that it tells clients
            with psycopg.connect(autocommit=True, **self._options) as other:
                seen = {(backend(db), backend(other)) for _ in range(5)}
            if len(seen) > 1 or len(set(*seen)) == 1:
                raise self._error(
                    f"{self.name} is a pooler in transaction mode, and treadle needs sessions of "
                    "its own. Give the database's direct URL, or one that pools by session."
                )
        self._has_sessions = True

    @contextmanager
    def connection(self) -> "Iterator[Connection]":
        """Borrow a connection, waiting if all are in use. Never borrow two at once."""
        import psycopg

        if self._pid != os.getpid():
            self._idle.clear()  # not closed: the parent is still using their sockets
            self._pid, self._room = os.getpid(), threading.Semaphore(self._size)
            weakref.finalize(self, _close, self._idle, self._pid)
        with self._room:
            db = None
            try:
                db = self._spare() or self.connect()
                yield db
            except psycopg.Error as error:
                if db and isinstance(error, psycopg.errors.ReadOnlySqlTransaction):
                    db.close()  # it may lead to what is now a standby
                raise self.explain(error) from error
            finally:
                if db and db.pgconn.transaction_status == psycopg.pq.TransactionStatus.IDLE:
                    self._idle.append(db)
                elif db:
                    db.close()

    def _spare(self) -> "Connection | None":
        while True:
            try:
                db = self._idle.pop()
            except IndexError:
                return None
            if not has_news(db, 0):  # all that a server says unasked is goodbye
                return db
            db.close()

    def explain(self, error: "psycopg.Error") -> TreadleError:
        """Put an error in one line that names the database, what went wrong, and the fix."""
        line = str(error).strip().partition("\n")[0]
        cause = re.split(r"failed: |FATAL: |fe_sendauth: ", line)[-1].strip().rstrip(".")
        advice = next((fix for sign, fix in _ADVICE.items() if re.search(sign, cause)), "")
        if not advice and is_outage(error):
            advice = "Check the host and port, and that Postgres is running."
        return self._error(f"Can't use {self.name}: {cause}. {advice}".rstrip())


def is_outage(error: BaseException | None) -> bool:
    """Whether the server is away, as in a restart, rather than refusing what it was asked."""
    import psycopg

    if not isinstance(error, psycopg.OperationalError):
        return isinstance(error, psycopg.errors.ReadOnlySqlTransaction)  # as in a failover
    if error.sqlstate:
        return error.sqlstate.startswith(("08", "57P"))
    return not any(re.search(sign, str(error)) for sign in _ADVICE)


def has_news(db: "Connection", timeout: float | None) -> bool:
    """Whether the server has sent something, or hung up, within `timeout` seconds."""
    with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
        selector.register(db.fileno(), selectors.EVENT_READ)
        return bool(selector.select(timeout))


def _close(idle: "list[Connection]", pid: int) -> None:
    while idle and pid == os.getpid():
        idle.pop().close()
