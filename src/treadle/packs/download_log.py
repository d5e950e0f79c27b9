"""Downloads are logged in a file of JSON lines in `TREADLE_HOME`, which is sent nowhere."""

import sys
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ValidationError

from treadle.support.paths import home


class Download(BaseModel):
    """A package that was installed or, with a `folder`, copied there."""

    format: Literal[1] = 1
    name: str
    version: str
    source: str
    time: datetime
    environment: str
    folder: str | None = None


def _file() -> Path:
    return home() / "downloads.jsonl"


def note(name: str, version: str, source: str, folder: Path | None = None) -> None:
    download = Download(
        name=name,
        version=version,
        source=source,
        time=datetime.now(UTC).replace(microsecond=0),
        environment=sys.prefix,
        folder=str(folder) if folder else None,
    )
    home().mkdir(parents=True, exist_ok=True)
    with _file().open("a", encoding="utf-8") as file:
        file.write(f"{download.model_dump_json()}\n")


def downloads() -> list[Download]:
    """The downloads made from the running environment, oldest first."""
    found = []
    for line in _file().read_bytes().splitlines() if _file().exists() else ():
        with suppress(ValidationError):  # cut short by a crash, or of a later format
            found.append(Download.model_validate_json(line))
    return [download for download in found if download.environment == sys.prefix]
