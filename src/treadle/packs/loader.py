"""Imports a pack's class, from the environment or from a folder.

A folder's package is loaded under its own name, in place of an installed one of that name, so that
its absolute imports stay inside the copy.
"""

import sys
from importlib import import_module, invalidate_caches
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from treadle.packs.base import BaseLlamaPack
from treadle.packs.entry import Entry
from treadle.packs.installer import check_versions
from treadle.support.errors import InputError, did_you_mean

# The packages now loaded from folders, each with its files and their times of change.
_from_folders: dict[str, dict[Path, int]] = {}


def load(entry: Entry) -> type[Any]:
    """The class of a pack that is built in, installed or in a folder."""
    check_versions(entry.name, entry.requires_python, entry.requires_treadle)
    if not all(part.isidentifier() for part in entry.module.split(".")):
        raise InputError(f"{entry.name} names no module. Set `module` in [tool.treadle.pack].")
    if entry.status == "folder":
        _load_from_folder(entry)
    else:
        for name in _from_folders.keys() & set(prefixes(entry.module)):
            _forget(name)
    found = attribute(entry.module, entry.class_name)
    if not (isinstance(found, type) and issubclass(found, BaseLlamaPack)):
        raise InputError(
            f"{entry.module}.{entry.class_name} is not a pack: it must be a subclass of "
            "treadle.BaseLlamaPack."
        )
    return found


def attribute(module_name: str, name: str) -> Any:
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if error.name not in prefixes(module_name):
            raise
        raise InputError(f"There is no module {module_name!r} to import {name} from.") from None
    if not hasattr(module, name):
        raise InputError(f"{module_name} has no {name!r}.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def prefixes(module: str) -> list[str]:
    """`a`, `a.b` and `a.b.c` for `a.b.c`."""
    parts = module.split(".")
    return [".".join(parts[:end]) for end in range(1, len(parts) + 1)]


def files_of(first: Path) -> list[Path]:
    """All files of the package or the module that starts in the file `first`."""
    files = first.parent.rglob("*") if first.name == "__init__.py" else [first]
    return [file for file in files if file.is_file() and file.parent.name != "__pycache__"]


def _load_from_folder(entry: Entry) -> None:
    name, first = _top_package(entry)
    state = {file: file.stat().st_mtime_ns for file in files_of(first) if file.suffix == ".py"}
    if _from_folders.get(name) == state:
        return
    if name == "treadle" or name in sys.stdlib_module_names:
        raise InputError(f"The pack in {entry.folder} would hide the module {name}. Rename it.")
    _forget(name)
    invalidate_caches()
    spec = spec_from_file_location(name, first)
    assert spec and spec.loader
    module = sys.modules[name] = module_from_spec(spec)
    # Cached bytecode is dated in whole seconds, and would hide an edit made just after a load.
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        spec.loader.exec_module(module)
        attribute(entry.module, entry.class_name)
    except BaseException:
        _forget(name)
        raise
    finally:
        sys.dont_write_bytecode = before
    _from_folders[name] = state


def _top_package(entry: Entry) -> tuple[str, Path]:
    assert entry.folder
    for name in prefixes(entry.module):
        for root in (entry.folder, entry.folder / "src"):
            path = root.joinpath(*name.split("."))
            for first in (path / "__init__.py", path.with_suffix(".py")):
                if first.is_file():
                    return name, first
    raise InputError(f"{entry.folder} has no module {entry.module}, nor has its src folder.")


def _forget(package: str) -> None:
    _from_folders.pop(package, None)
    for name in [name for name in sys.modules if f"{name}.".startswith(f"{package}.")]:
        del sys.modules[name]
