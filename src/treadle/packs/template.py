"""Writes a pack as a package of the user's own: a copy of another, or a new one."""

import json
import keyword
import re
import shutil
import sys
from dataclasses import replace
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from string import Template
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from treadle.packs import download_log
from treadle.packs.entry import NAME, Entry
from treadle.packs.loader import files_of, load, prefixes
from treadle.packs.sources import is_treadle, without_secrets
from treadle.support.errors import InputError

_SCAFFOLD = Path(__file__).with_name("scaffold")
_DESCRIPTIONS = ("pack.toml", "README.md", "example.py")


def check_empty(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} is not an empty folder, and nothing in it was changed. Name a new or an "
            "empty one."
        )


def origin(entry: Entry) -> str:
    """What a copy keeps as `copied-from`."""
    return f"{entry.name}:{entry.class_name}"


def write_copy(entry: Entry, folder: Path) -> None:
    """Copy a pack that is built in, installed or in another folder."""
    load(entry)
    module, example = entry.module, entry.example()
    if entry.status == "built-in":
        top, module = module, f"{module.rpartition('.')[2]}_pack"
        package, example = module, _importing_copy(example, top, module)
    else:
        modules = ((name, sys.modules.get(name)) for name in prefixes(module))
        top = package = next(name for name, found in modules if getattr(found, "__file__", None))
    first = Path(str(sys.modules[top].__file__))
    is_package = first.name == "__init__.py"
    path = Path(*package.split("."))
    path = path if is_package else path.with_name(first.name)
    inside = path if is_package else path.parent
    files = {inside / file.relative_to(first.parent): file.read_bytes() for file in files_of(first)}
    for name in _DESCRIPTIONS:
        files.pop(inside / name, None)
    texts = {"README.md": entry.readme() or f"# {entry.name}\n", "example.py": example}
    texts = {name: text for name, text in texts.items() if text}
    name = canonicalize_name(re.sub("[^A-Za-z0-9]+", "-", folder.resolve().name).strip("-"))
    if not re.match(NAME, name) or name in ("treadle", entry.name):
        name = f"my-{entry.name}"
    copy = replace(entry, name=name, module=module, copied_from=origin(entry))
    texts["pyproject.toml"] = _pyproject(copy, path, list(texts) if is_package else None)
    _write(folder, files | {Path(name): text.encode() for name, text in texts.items()})
    source = str(entry.source or entry.status)
    download_log.note(entry.package, entry.version, source, folder.resolve())


def write_new(folder: Path) -> Entry:
    """Write a small working pack, named after its folder."""
    name = folder.resolve().name
    module = re.sub("[-._]+", "_", name).lower()
    if not (re.match(NAME, name) and module.isidentifier()) or keyword.iskeyword(module):
        raise InputError(
            f"{name!r} can't name a package. Use letters, digits and hyphens, such as tide-tables."
        )
    check_empty(folder)
    taken = find_spec(module) if module != "__main__" else None
    if (taken and taken.origin) or module in ("example", "tests"):
        raise InputError(f"The module name {module} is taken. Try {name}-pack.")
    class_name = f"{module.title().replace('_', '').removesuffix('Pack')}Pack"
    class_name = "MyPack" if class_name == "Pack" else class_name
    entry = Entry(canonicalize_name(name), class_name, "folder", module, "Greets someone by name.")
    places = {
        "README.md": "README.md",
        "example.py": "example.py",
        "init.py": f"{module}/__init__.py",
        "pack.py": f"{module}/pack.py",
        "test.py": f"tests/test_{module}.py",
    }
    words = {"name": entry.name, "module": module, "Class": class_name}
    texts = {place: _filled(file, words) for file, place in places.items()}
    texts["pyproject.toml"] = _pyproject(entry, Path(module), ["README.md", "example.py"])
    _write(folder, {Path(place): text.encode() for place, text in texts.items()})
    return entry


def _importing_copy(example: str, original: str, copy: str) -> str:
    """A built-in pack's example, with the pack's own names taken from the copy."""
    own = sys.modules[original].__all__

    def split(found: re.Match[str]) -> str:
        names = [name.strip() for name in found[1].strip("()").split(",") if name.strip()]
        groups = {
            "treadle": [name for name in names if name not in own],
            copy: [name for name in names if name in own],
        }
        return "\n".join(f"from {at} import {', '.join(ns)}" for at, ns in groups.items() if ns)

    return re.sub(r"^from treadle import (\([^)]*\)|.*)", split, example, flags=re.M)


def _pyproject(entry: Entry, path: Path, beside: list[str] | None) -> str:
    """`beside` are the files that a wheel carries in the package, if `path` is one."""
    needed = [Requirement(text) for text in entry.dependencies]
    needed = [r for r in needed if not is_treadle(r) and "extra ==" not in str(r.marker)]
    values = {
        "name": entry.name,
        "description": " ".join(entry.description.split()),
        "python": entry.requires_python or ">=3.11",
        "treadle": entry.requires_treadle or f">={metadata.version('treadle')}",
        "dependencies": [without_secrets(str(requirement)) for requirement in needed],
        "Class": entry.class_name,
        "target": f"{entry.module}:{entry.class_name}",
        "path": path.as_posix(),
    }
    words = {key: _toml(value) for key, value in values.items()}
    words["origin"] = f"copied-from = {_toml(entry.copied_from)}\n" if entry.copied_from else ""
    carried = {} if beside is None else {"pyproject.toml": "pack.toml"} | {n: n for n in beside}
    words["carried"] = "".join(
        f"{_toml(file)} = {_toml((path / name).as_posix())}\n" for file, name in carried.items()
    )
    return _filled("pyproject.toml", words).rstrip() + "\n"


def _toml(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "")


def _filled(name: str, words: dict[str, str]) -> str:
    return Template((_SCAFFOLD / f"{name}.txt").read_text("utf-8")).substitute(words)


def _write(folder: Path, files: dict[Path, bytes]) -> None:
    """All of the files, or none. pyproject.toml, by which a copy is known, appears last."""
    check_empty(folder)
    is_new, moved = not folder.exists(), []
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with TemporaryDirectory(dir=folder) as scratch:
            for path, content in files.items():
                Path(scratch, path).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, path).write_bytes(content)
            for part in sorted(Path(scratch).iterdir(), key=lambda p: p.name == "pyproject.toml"):
                moved.append(part.rename(folder / part.name))
    except BaseException:
        for part in moved:
            shutil.rmtree(part) if part.is_dir() else part.unlink()
        if is_new:
            folder.rmdir()
        raise
