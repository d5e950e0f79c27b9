"""The catalogue: built-in packs, those in catalogue files, and installed ones. None is imported."""

import os
import time
import tomllib
import warnings
from collections.abc import Sequence
from dataclasses import replace
from difflib import get_close_matches
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel, Field

from treadle.packs.entry import NAME, Entry, Table, as_installed, described_in, packs_of, reading
from treadle.packs.installer import installed_from
from treadle.packs.sources import Source, is_path, parse_source, without_secrets
from treadle.support.errors import InputError

Place = str | os.PathLike[str]
_MAX_BYTES = 5_000_000
_SECONDS = 30


def built_in() -> list[Entry]:
    return [
        replace(
            entry,
            status="built-in",
            module=f"treadle.packs.builtin.{file.parent.name}",
            package="treadle",
            version=metadata.version("treadle"),
        )
        for file in sorted(Path(__file__).with_name("builtin").glob("*/pack.toml"))
        for entry in described_in(file)
    ]


def installed() -> list[Entry]:
    found: dict[tuple[str, str], Entry] = {}
    for package in metadata.distributions():
        try:
            packs = packs_of(package)
        except InputError as error:  # one broken package must not hide the others
            warnings.warn(f"Skipped the packs of {package.name}: {error}", stacklevel=2)
            continue
        for entry in packs:
            found.setdefault((entry.package, entry.class_name), entry)
    return [entry for entry in found.values() if entry.package != "treadle"]


def everything(files: Sequence[Place] = ()) -> list[Entry]:
    """Every pack. Of those with one name, the first counts."""
    found: dict[str, Entry] = {}
    for entry in [*built_in(), *_listed(files), *installed()]:
        found.setdefault(entry.name.lower(), entry)
    return list(found.values())


def find(name: str, files: Sequence[Place] = ()) -> Entry | Source:
    """The pack with this name or class, or in this folder; or the source that `name` spells out."""
    if not isinstance(name, str):
        raise InputError(f'Name a pack with a string, such as "ResearchPack", not {name!r:.80}.')
    if not name.strip():
        raise InputError("The pack's name is empty. `treadle packs list` shows the names.")
    if _is_word(name):
        if entry := _named(name, files):
            return entry
        if not Path(name, "pyproject.toml").is_file():
            raise _unknown(name, everything(files))
        name = f"./{name}"
    source = parse_source(name)
    if source.path and source.path.is_dir():
        return only(described_in(source.path / "pyproject.toml"), source)
    if source.path and not source.path.exists():
        raise InputError(f"There is no folder or file {source}.")
    return source


def how_to_continue(workflow_name: str, run_id: str) -> str | None:
    """What the pack of this name tells a person to do to continue a run, if it says."""
    for entry in [*built_in(), *installed()]:
        if entry.class_name == workflow_name and entry.to_continue:
            return entry.to_continue.replace("{run_id}", run_id)
    return None


def only(packs: list[Entry], source: Source) -> Entry:
    """The first pack of a source, which must have one."""
    if not packs:
        raise InputError(
            f"{source} holds no pack. A pack's pyproject.toml has a `treadle.packs` entry point, "
            "[tool.treadle.pack] or [tool.llamahub]; `treadle packs new` writes one."
        )
    return replace(packs[0], source=source)


def within(entry: Entry, package: metadata.Distribution) -> Entry | None:
    """A catalogue file's entry as `package` supplies it, if it does."""
    for own in packs_of(package):
        if own.class_name == entry.class_name:
            description = entry.description or own.description
            return replace(own, name=entry.name, description=description, source=entry.source)
    return as_installed(entry, package) if entry.module else None


def _is_word(name: str) -> bool:
    return not is_path(name) and name[0] != "-" and all(c.isalnum() or c in "._- " for c in name)


def _named(name: str, files: Sequence[Place]) -> Entry | None:
    for entry in built_in():
        if entry.is_called(name):
            return entry
    try:
        found = [entry for entry in everything(files) if entry.is_called(name)]
    except InputError as error:  # an installed pack goes on working offline
        if not (found := [entry for entry in installed() if entry.is_called(name)]):
            raise
        warnings.warn(f"{error} Using the installed pack.", stacklevel=2)
    found = [entry for entry in found if entry.name == name] or found
    if len({entry.package or entry.name for entry in found}) > 1:
        names = ", ".join(entry.name for entry in found)
        raise InputError(f"Several packs are called {name}. Name one of them: {names}.")
    return found[0] if found else None


def _unknown(name: str, known: list[Entry]) -> InputError:
    names = {word.lower(): word for entry in known for word in (entry.name, entry.class_name)}
    nearest = ", ".join(names[word] for word in get_close_matches(name.lower(), names, cutoff=0))
    return InputError(
        f"There is no pack {name!r:.100}, and nothing was installed. The nearest names: {nearest}. "
        "For another, name a catalogue that has it, or spell out its source: a requirement with "
        "a version (tides>=1), a git URL or a folder."
    )


def _listed(files: Sequence[Place]) -> list[Entry]:
    from_settings = map(str.strip, os.environ.get("TREADLE_CATALOGUES", "").split(","))
    places = dict.fromkeys(filter(None, [*(os.fspath(f) for f in files), *from_settings]))
    entries = []
    for entry in (entry for place in places for entry in _listed_in(place)):
        package = entry.source and installed_from(entry.source)
        entries.append((within(entry, package) if package else None) or entry)
    return entries


class _Listed(Table):
    name: str = Field(pattern=NAME)
    class_name: str = Field(alias="class", pattern=r"^[^\W\d]\w*$")
    source: str


class _File(BaseModel, extra="forbid"):
    format: int
    pack: list[_Listed] = []


def _listed_in(place: str) -> list[Entry]:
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
