"""An `Entry` is what is known of a pack without importing it, read from its metadata."""

import json
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit
from urllib.request import url2pathname

from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from pydantic import AfterValidator, BaseModel, Field, ValidationError

from treadle.packs.sources import Source, without_secrets
from treadle.support.errors import InputError

GROUP = "treadle.packs"
NAME = r"^[A-Za-z0-9]([A-Za-z0-9._-]{0,98}[A-Za-z0-9])?$"

_Specifier = Annotated[str, AfterValidator(lambda text: str(SpecifierSet(text)))]


class Table(BaseModel, extra="forbid"):
    """The keys of `[tool.treadle.pack]`."""

    name: str = Field("", pattern=NAME)
    class_name: str = Field("", alias="class", pattern=r"^[^\W\d]\w*$")
    module: str = Field("", pattern=r"^[^\W\d]\w*(\.[^\W\d]\w*)*$")
    description: str = ""
    requires_python: _Specifier = Field("", alias="requires-python")
    requires_treadle: _Specifier = Field("", alias="requires-treadle")
    copied_from: str = Field("", alias="copied-from")
    to_continue: str = Field("", alias="to-continue")


@dataclass(frozen=True)
class Entry:
    """A pack. `folder` holds its README.md and example.py; `source` installs it."""

    name: str
    class_name: str
    status: Literal["built-in", "installed", "available", "folder"]
    module: str = ""
    description: str = ""
    requires_python: str = ""
    requires_treadle: str = ""
    copied_from: str = ""
    package: str = ""
    version: str = ""
    dependencies: tuple[str, ...] = ()
    folder: Path | None = None
    source: Source | None = None
    to_continue: str = ""

    def is_called(self, name: str) -> bool:
        return name == self.class_name or canonicalize_name(name) == canonicalize_name(self.name)

    def readme(self) -> str:
        if (text := self._text("README.md")) or self.status != "installed":
            return text
        return str(metadata.metadata(self.package).json.get("description", ""))

    def example(self) -> str:
        return self._text("example.py")

    def _text(self, name: str) -> str:
        if self.folder and (self.folder / name).is_file():
            return (self.folder / name).read_text("utf-8-sig", errors="replace")
        return ""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turns what is wrong with a TOML file into one line that names it."""
    try:
        yield
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(at + 1 if isinstance(at, int) else at) for at in problem["loc"])
        message = f"{what} has a wrong {key}: {problem['msg']}."
        raise InputError(without_secrets(message)) from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise InputError(f"{what} is not TOML in UTF-8 ({error}).") from None


class _Project(BaseModel):
    name: str = ""
    version: str = ""
    description: str = ""
    requires_python: _Specifier = Field("", alias="requires-python")
    dependencies: tuple[str, ...] = ()
    entry_points: dict[str, dict[str, str]] = Field({}, alias="entry-points")


class _LlamaHub(BaseModel):
    import_path: str = ""
    class_authors: dict[str, Any] = {}


class _Treadle(BaseModel):
    pack: Table = Table.model_validate({})


class _Tool(BaseModel):
    treadle: _Treadle = _Treadle()
    llamahub: _LlamaHub = _LlamaHub()


class _Description(BaseModel):
    project: _Project = _Project.model_validate({})
    tool: _Tool = _Tool()


def described_in(file: Path) -> list[Entry]:
    """The packs that a pyproject.toml or a pack.toml describes; none if there is no such file."""
    if not file.is_file():
        return []
    with reading(file):
        read = _Description.model_validate(tomllib.loads(file.read_text("utf-8-sig")))
    project, table, hub = read.project, read.tool.treadle.pack, read.tool.llamahub
    modules = dict.fromkeys(hub.class_authors, hub.import_path)
    for target in project.entry_points.get(GROUP, {}).values():
        module, _, class_name = target.partition(":")
        modules[class_name.strip()] = module.strip()
    if table.class_name:
        modules[table.class_name] = table.module or modules.get(table.class_name, "")
    main = table.class_name or next(iter(modules), "")
    return [
        Entry(
            (table.name or project.name or class_name) if class_name == main else class_name,
            class_name,
            "folder",
            module,
            table.description or project.description,
            table.requires_python or project.requires_python,
            table.requires_treadle,
            table.copied_from if class_name == main else "",
            canonicalize_name(project.name),
            project.version,
            project.dependencies,
            file.parent,
            to_continue=table.to_continue if class_name == main else "",
        )
        for class_name, module in modules.items()
    ]


def packs_of(package: metadata.Distribution) -> list[Entry]:
    """A package's packs: its entry points, or else what the folder that it came from describes."""
    origin = json.loads(package.read_text("direct_url.json") or "{}")
    points = package.entry_points.select(group=GROUP)
    project = None
    if "dir_info" in origin and (not points or origin["dir_info"].get("editable")):
        project = Path(url2pathname(urlsplit(origin["url"]).path), "pyproject.toml")
    found = described_in(project) if project and not points else []
    for point in points:
        parts = point.module.split(".")
        folders = [Path(*parts[:end]) for end in range(len(parts), 0, -1)]
        files = [project] if project else [package.locate_file(f / "pack.toml") for f in folders]
        described = (entry for file in files for entry in described_in(Path(str(file))))
        plain = Entry(package.name if len(points) == 1 else point.name, point.attr, "installed")
        entry = next((entry for entry in described if entry.class_name == point.attr), plain)
        found.append(replace(entry, module=point.module))
    return [as_installed(entry, package) for entry in found]


def as_installed(entry: Entry, package: metadata.Distribution) -> Entry:
    facts = package.metadata.json
    return replace(
        entry,
        status="installed",
        description=entry.description or str(facts.get("summary", "")),
        requires_python=str(facts.get("requires_python", "")),
        package=canonicalize_name(package.name),
        version=package.version,
        dependencies=tuple(package.requires or ()),
    )
