"""Reads a catalogue file, from a path or a URL."""

import time
import tomllib
from pathlib import Path

from pydantic import BaseModel, Field

from treadle.packs.entry import NAME, Entry, Table, reading
from treadle.packs.sources import parse_source, without_secrets
from treadle.support.errors import InputError

_MAX_BYTES = 5_000_000
_SECONDS = 30


class _Listed(Table):
    name: str = Field(pattern=NAME)
    class_name: str = Field(alias="class", pattern=r"^[^\W\d]\w*$")
    source: str


class _File(BaseModel, extra="forbid"):
    format: int
    pack: list[_Listed] = []


def listed_in(place: str) -> list[Entry]:
    """The packs that the file offers."""
    what = f"The catalogue {without_secrets(place)}"
    path = None if "://" in place else Path(place).expanduser()
    data = _from_disk(path, what) if path else _from_server(place, what)
    if len(data) > _MAX_BYTES:
        raise InputError(f"{what} is over {_MAX_BYTES // 10**6} MB. Split it into several.")
    with reading(what):
        content = tomllib.loads(data.decode("utf-8-sig"))
        if content.get("format") != 1:
            raise InputError(f"{what} must start with `format = 1`, which this treadle reads.")
        packs = _File.model_validate(content).pack
    entries = []
    for pack in packs:
        try:
            source = parse_source(pack.source, path.parent if path else Path())
            if not path and (source.path or "file:" in source.argument):
                raise InputError("A catalogue on a server can't name a folder on this machine.")
        except InputError as error:
            raise InputError(f"{what} has a wrong source for {pack.name}. {error}") from None
        facts = pack.model_dump(exclude={"source"})
        entries.append(Entry(**facts, status="available", source=source))
    return entries


def _from_disk(path: Path, what: str) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"{what} can't be read: {error.strerror}.") from None


def _from_server(address: str, what: str) -> bytes:
    import httpx2

    data, deadline = bytearray(), time.monotonic() + _SECONDS
    try:
        url = httpx2.URL(address)
        login = (url.username, url.password) if url.userinfo else None
        url = url.copy_with(username=None, password=None)  # the client logs its URLs
        with httpx2.stream("GET", url, auth=login, follow_redirects=True, timeout=_SECONDS) as got:
            for part in got.raise_for_status().iter_bytes():
                data += part
                if len(data) > _MAX_BYTES:
                    break
                if time.monotonic() > deadline:
                    raise httpx2.ReadTimeout("")
    except httpx2.HTTPStatusError as error:
        raise InputError(f"{what} can't be read: status {error.response.status_code}.") from None
    except (httpx2.HTTPError, httpx2.InvalidURL) as error:
        raise InputError(f"{what} can't be read: {type(error).__name__}.") from None
    return bytes(data)
