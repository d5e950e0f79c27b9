"""Encryption of what a journal stores, with the keys in `TREADLE_JOURNAL_KEY`.

A sealed value is the byte 0xFE, which begins no other value, then its key's id, a nonce, and the
value under AES-256-GCM. The table `keys` lists the ids of the keys that stored values may need, and
"" while some may be plain. Every process seals with the last key there, whatever the order of its
own. So a new key can be handed out before any value needs it.
"""

import base64
import hashlib
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from functools import lru_cache
from zlib import crc32

from treadle.journal.background import log
from treadle.journal.protocol import JournalKeyError
from treadle.journal.statements import Rows, Values
from treadle.support.errors import JournalError

VARIABLE = "TREADLE_JOURNAL_KEY"
TRUST_SECONDS = 1.0
"""How long a process goes by what it last read in `keys`."""

_MARK, _HEAD, _NONCE = b"\xfe", 5, 12
_BATCH = 200


class Key:
    """One key. What encrypts, what hashes and its public id are each derived from it."""

    def __init__(self, secret: bytes) -> None:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        def derived(use: bytes) -> bytes:
            return hashlib.blake2b(use, key=secret, digest_size=32).digest()

        self.head = _MARK + derived(b"id")[: _HEAD - 1]
        self.id, self.salt = self.head[1:].hex(), derived(b"terms")
        self.cipher = AESGCM(derived(b"values"))


@lru_cache(8)
def _keys_in(given: str) -> dict[str, Key]:
    keys = []
    for text in given.replace(",", " ").split():
        try:
            secret = base64.b64decode(text.rstrip("=") + "=", b"-_", validate=True)
        except ValueError:
            secret = b""
        if len(secret) != 32:
            raise JournalKeyError(
                f"{VARIABLE} is 32 random bytes in URL-safe base64, or several such keys with "
                "commas between them, and this is not. `openssl rand -base64 32` makes one."
            )
        keys.append(Key(secret))
    return {key.id: key for key in keys}


class SealedTables(ABC):
    """A journal's tables: how their statements are run, and how their `data` is encrypted."""

    _SEALED: Mapping[str, Sequence[str]] = {
        "turns": ("session", "position"),
        "facts": ("number",),
        "schedules": ("name",),
    }
    """The tables that have a column `data`, each with its primary key."""
    _CHECKSUMMED: Sequence[str] = ()

    _given, _trusted_until = "", 0.0
    _keys: Mapping[str, Key] = {}
    _key: Key | None = None
    _refusal: str | None = None
    _has_warned = False

    @abstractmethod
    def hold(self, *, create: bool = True) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _rows(self, query: str, values: Values, *, patient: bool = True) -> Rows:
        """Run a query. If `patient`, wait for a database that is away."""

    @abstractmethod
    def _update(self, statement: str, values: Values) -> bool:
        """Run a change without waiting out an outage, and say whether it touched a row."""

    @abstractmethod
    def _update_many(self, statement: str, rows: Sequence[Values]) -> int:
        """Run a change for each of `rows`, and say how many rows it touched."""

    @abstractmethod
    def scrub(self, *, thoroughly: bool = False) -> None:
        """Remove what lingers of old rows. `thoroughly` does so however long it takes."""

    def _unlock(self, *, to_write: bool = False, patient: bool = True) -> None:
        """Raise unless this process has all the keys that the journal needs.

        The first process that writes with a key makes it the journal's.
        """
        given = os.environ.get(VARIABLE, "")
        if given != self._given or time.monotonic() > self._trusted_until:
            self._read_keys(given, patient)
        if to_write and self._keys and not self._key:
            plain = "INSERT INTO keys SELECT 0, '' FROM runs WHERE true LIMIT 1"
            self._rows(f"{plain} ON CONFLICT DO NOTHING", {})
            self._add_key(1)

    def _read_keys(self, given: str, patient: bool = True) -> None:
        keys, began = _keys_in(given), time.monotonic()
        rows = self._rows("SELECT id FROM keys ORDER BY position", {}, patient=patient)
        needed = [id_ for [id_] in rows if id_]
        if not keys.keys() >= set(needed):
            self._refusal, self._trusted_until = self._lacking(), 0.0
            raise JournalKeyError(self._refusal)
        self._keys, self._key, self._refusal = keys, keys[needed[-1]] if needed else None, None
        self._given, self._trusted_until = given, began + TRUST_SECONDS
        if len(needed) < len(rows) and not self._has_warned:
            self._has_warned = True
            log.warning("%s has older data in the clear: run `treadle runs encrypt`.", self)

    def _add_key(self, position: int) -> None:
        values = {"position": position, "id": next(iter(self._keys))}
        self._rows("INSERT INTO keys VALUES (%(position)s, %(id)s) ON CONFLICT DO NOTHING", values)
        self._read_keys(self._given)
        self._rows("DELETE FROM terms", {})  # their hashes depend on the key

    def _lacking(self) -> str:
        if not os.environ.get(VARIABLE, "").strip():
            return f"{self} is encrypted. Set {VARIABLE} to its key. Nothing was changed."
        return (
            f"{self} is encrypted with a key that is not in {VARIABLE}. Set the right one or, "
            "while keys are being changed, NEW,OLD. Nothing was changed."
        )

    def _seal(self, data: bytes) -> bytes:
        if self._refusal:
            raise JournalKeyError(self._refusal)
        if (key := self._key) is None:
            return data
        nonce = os.urandom(_NONCE)
        return key.head + nonce + key.cipher.encrypt(nonce, data, None)

    def _unseal(self, data: bytes) -> bytes:
        if data[:1] != _MARK:
            return data
        from cryptography.exceptions import InvalidTag

        if (key := self._keys.get(data[1:_HEAD].hex())) is None:
            raise JournalKeyError(self._lacking())
        try:
            return key.cipher.decrypt(data[_HEAD : _HEAD + _NONCE], data[_HEAD + _NONCE :], None)
        except InvalidTag:
            raise JournalError(
                f"The journal {self} has an encrypted value that was altered or damaged. Restore "
                "it from a backup."
            ) from None

    def encrypt(self) -> int:
        """Each row changes by itself, and old keys stay listed until the last has. So this can run
        beside servers, and be killed and run again."""
        self._unlock()
        if not self._keys:
            raise JournalKeyError(
                f"Set {VARIABLE} to the key to encrypt with. `openssl rand -base64 32` makes one."
            )
        self._has_warned = True
        with self.hold():
            self._unlock(to_write=True)
            [(last,)] = self._rows("SELECT max(position) FROM keys", {})
            if self._key is not (key := next(iter(self._keys.values()))):
                self._add_key(last := last + 1)
            time.sleep(1.5 * TRUST_SECONDS)  # until every other process seals with it too
            changed = sum(self._reseal(table, key) for table in self._SEALED)
            self._rows("DELETE FROM terms", {})
            self.scrub(thoroughly=True)
            self._rows("DELETE FROM keys WHERE position < %(last)s", {"last": last})
        return changed

    def _reseal(self, table: str, key: Key) -> int:
        names = self._SEALED[table]
        place, marks = ", ".join(names), ", ".join(f"%({name})s" for name in names)
        query = f"SELECT data, {place} FROM {table} WHERE substr(data, 1, {_HEAD}) <> %(head)s"
        crc, is_intact = (", crc = %(crc)s", "AND crc = %(was)s")
        if table not in self._CHECKSUMMED:
            crc = is_intact = ""
        change = f"""UPDATE {table} SET data = %(new)s{crc}
            WHERE ({place}) = ({marks}) AND data = %(old)s {is_intact}"""
        changed, after, batch = 0, "", [Values()]
        while rows := self._rows(
            f"{query} {after} ORDER BY {place} LIMIT {_BATCH}", batch[-1] | {"head": key.head}
        ):
            after, batch = f"AND ({place}) > ({marks})", []
            for old, *where in rows:
                new = self._seal(self._unseal(old))
                values = {"old": old, "new": new, "was": crc32(old), "crc": crc32(new)}
                batch.append(values | dict(zip(names, where, strict=True)))
            changed += self._update_many(change, batch)
        return changed
